"""The exceptions, the warning, and the wording that their messages share."""

import difflib
import os
import sys
import warnings
from collections.abc import Iterable
from types import FrameType

_PACKAGE = os.path.dirname(__file__) + os.sep


class FreezableError(ValueError):
    """A call was refused, and has changed nothing.

    >>> try:
    ...     freezable.freeze(model, "Head")
    ... except freezable.FreezableError as error:
    ...     print(error)
    The selector 'Head' matches nothing. Did you mean 'head'?
    """


class VerificationError(AssertionError):
    """`verify` found faults in a training step. The message lists them all.

    >>> try:
    ...     with freezable.verify(model):
    ...         model.head(torch.ones(8)).sum().backward()
    ... except freezable.VerificationError as error:
    ...     print("got no gradient" in str(error))
    True
    """


class FreezableWarning(UserWarning):
    """A call worked, but probably not as its author meant.

    >>> import warnings
    >>> with warnings.catch_warnings(record=True) as caught:
    ...     warnings.simplefilter("always")
    ...     for epoch in range(3):
    ...         _ = freezable.freeze(model, "encoder")
    >>> [warning.category.__name__ for warning in caught]
    ['FreezableWarning']
    """


def _caller() -> tuple[FrameType, int]:
    """The nearest frame outside this package, and its `stacklevel` for our caller."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    return frame, level


def call_site() -> tuple[str, int]:
    frame, _ = _caller()
    return frame.f_code.co_filename, frame.f_lineno


def warn(message: str) -> None:
    warnings.warn(message, FreezableWarning, stacklevel=_caller()[1])


def listing(names: Iterable[object], limit: int | None = 8) -> str:
    names = list(names)
    shown = ", ".join(map(repr, names[:limit]))
    return (
        shown if limit is None or len(names) <= limit else f"{shown} and {len(names) - limit} more"
    )


def closest(wanted: str, names: Iterable[str]) -> list[str]:
    """The few names that `wanted` most likely misspells."""
    # difflib's time grows with the square of the length. So a huge model offers only the names of
    # about the right length, and the fewer the longer they are.
    count = min(2000, 4_000_000 // (len(wanted) ** 2 + 1))
    near = sorted(names, key=lambda name: abs(len(name) - len(wanted)))[:count]
    return difflib.get_close_matches(wanted, near, n=3)


def check_version(stored: str, version: int, newest: int) -> None:
    if version > newest:
        raise FreezableError(
            f"{stored} by a newer freezable, in format {version}; this one reads up to format "
            f"{newest}. Upgrade torch-freezable."
        )


def check_type(name: str, value: object, *kinds: type) -> None:
    if not isinstance(value, kinds) or (isinstance(value, bool) and bool not in kinds):
        expected = " or ".join("None" if k is type(None) else k.__name__ for k in kinds)
        raise TypeError(f"`{name}` must be {expected}, not {type(value).__name__}.")
