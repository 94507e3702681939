"""Telling an unfreeze that only sets a run up from one that is meant for training.

A schedule unfreezes all its stages at the start of a run, to check the stages and so that a trainer
puts their parameters in its optimizer. Features that take memory for what is unfrozen, such as an
upcast, must ignore such an unfreeze.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_is_for_setup = ContextVar("unfreezing_for_setup", default=False)


@contextlib.contextmanager
def unfreezing_for_setup() -> Iterator[None]:
    """Within this `with` statement, `is_unfreeze_for_setup` is true."""
    token = _is_for_setup.set(True)
    try:
        yield
    finally:
        _is_for_setup.reset(token)


def is_unfreeze_for_setup() -> bool:
    """Whether the change of flags that is being reported to listeners only sets a run up."""
    return _is_for_setup.get()
