"""The one lock that guards all records and holds."""

import os
import threading

#: A user's code never runs under it: no selector, no `train()`, and no handler of warnings.
LOCK = threading.RLock()


def _free_in_child() -> None:
    """A forked process lacks the other threads, so a lock that one of them held would stay shut."""
    if LOCK.acquire(blocking=False):
        LOCK.release()
    else:
        LOCK._at_fork_reinit()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_in_child)
