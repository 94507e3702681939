"""Trial releases: unfreezing that is not meant for training.

To *release* a parameter is to unfreeze it. A schedule releases all its stages at the start of a
run, to check them and so that a trainer puts them in its optimizer. Features that take memory for
what is released, such as an upcast, must ignore that release.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_on_trial = ContextVar("on_trial", default=False)


@contextlib.contextmanager
def on_trial() -> Iterator[None]:
    """Within this block, any unfreezing is a trial release, and `is_on_trial` says so."""
    token = _on_trial.set(True)
    try:
        yield
    finally:
        _on_trial.reset(token)


def is_on_trial() -> bool:
    """Whether the change of flags that is being reported to listeners is a trial release."""
    return _on_trial.get()
