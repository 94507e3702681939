"""Releases under which nothing will train.

A schedule releases all its stages at the start of a run, to check them and so that a trainer puts
them in its optimizer. Features that follow a release by taking memory must ignore that one.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_on_trial = ContextVar("on_trial", default=False)


@contextlib.contextmanager
def on_trial() -> Iterator[None]:
    """A block in which `is_on_trial` is true."""
    token = _on_trial.set(True)
    try:
        yield
    finally:
        _on_trial.reset(token)


def is_on_trial() -> bool:
    """For a listener: whether the change that it hears of is such a release."""
    return _on_trial.get()
