"""The one lock that guards all records and holds."""

import os
import threading

#: Reentrant, because a `train()` override may freeze.
LOCK = threading.RLock()


def _free_in_child() -> None:
    """A forked process has none of the other threads, so a lock that one held is never released."""
    if LOCK.acquire(blocking=False):
        LOCK.release()
    else:
        LOCK._at_fork_reinit()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_in_child)
