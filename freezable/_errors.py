"""The exceptions, the warning, and the wording that their messages share.

A warning should point at the user's line, however deep in this package it arises, and should not
come again at each step of a training loop. `warn` sees to the first, and `warn_once` to both.
"""

import contextlib
import difflib
import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from types import FrameType
from weakref import WeakKeyDictionary

#: A `with` statement reaches some of our code through contextlib.
_NOT_THE_CALLER = (os.path.dirname(__file__) + os.sep, contextlib.__file__)
#: For each module or other object, the causes that the user has been warned of.
_warned: WeakKeyDictionary[object, set[str]] = WeakKeyDictionary()


class FreezableError(ValueError):
    """Raised when freezable refuses a call. The call has then changed nothing.

    >>> try:
    ...     freezable.freeze(model, "Head")
    ... except freezable.FreezableError as error:
    ...     print(error)
    The selector 'Head' matches nothing. Did you mean 'head'?
    """


class VerificationError(AssertionError):
    """Raised when `verify` finds faults in a training step. The message lists them all.

    >>> try:
    ...     with freezable.verify(model):
    ...         model.head(torch.ones(8)).sum().backward()
    ... except freezable.VerificationError as error:
    ...     print("got no gradient" in str(error))
    True
    """


class FreezableWarning(UserWarning):
    """Warns that a call worked, but probably did not do what you meant.

    >>> import warnings
    >>> with warnings.catch_warnings(record=True) as caught:
    ...     warnings.simplefilter("always")
    ...     for epoch in range(3):
    ...         _ = freezable.freeze(model, "encoder")
    >>> [warning.category.__name__ for warning in caught]
    ['FreezableWarning']
    """


def _caller() -> tuple[FrameType, int]:
    """The nearest frame outside this package and contextlib, and the level of that frame.

    Levels count as the `stacklevel` of `warnings.warn` does: the function that calls this one is 1.
    """
    frame = sys._getframe(1)
    level = 1
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
        frame = frame.f_back
        level += 1
    return frame, level


def call_site() -> tuple[str, int]:
    """The file and the line from which the user has called this package."""
    frame, _ = _caller()
    return frame.f_code.co_filename, frame.f_lineno


def warn(message: str) -> None:
    """Give a `FreezableWarning` that points at the user's line."""
    _, level = _caller()
    warnings.warn(message, FreezableWarning, stacklevel=level)


def warn_once(subjects: Sequence[object], cause: str, message: str) -> None:
    """Warn, unless the user has been warned of this cause for all these objects before.

    `cause` is any string that tells this warning from others about the same `subjects`.
    """
    if not all(was_warned(subject, cause) for subject in subjects):
        warn(message)
        silence(subjects, cause)


def was_warned(subject: object, cause: str) -> bool:
    return cause in _warned.get(subject, ())


def silence(subjects: Iterable[object], cause: str) -> None:
    """Count these objects as already warned of `cause`, so that `warn_once` skips them."""
    for subject in subjects:
        _warned.setdefault(subject, set()).add(cause)


def listing(names: Iterable[object], limit: int | None = 8) -> str:
    """Names for a message, as in "'a', 'b' and 3 more"."""
    names = list(names)
    shown = ", ".join(map(repr, names[:limit]))
    if limit is None or len(names) <= limit:
        return shown
    return f"{shown} and {len(names) - limit} more"


def closest(wanted: str, names: Iterable[str]) -> list[str]:
    """The few names that `wanted` most likely misspells."""
    # difflib's time grows with the square of a name's length. To stay quick on a huge model, it
    # gets only the names that are nearest in length, and fewer of them if `wanted` is long.
    count = min(2000, 4_000_000 // (len(wanted) ** 2 + 1))
    near = sorted(names, key=lambda name: abs(len(name) - len(wanted)))[:count]
    return difflib.get_close_matches(wanted, near, n=3)


def check_version(stored: str, version: int, newest: int) -> None:
    """Refuse a format that is too new. `stored` starts the message: "This file was saved"."""
    if version > newest:
        raise FreezableError(
            f"{stored} by a newer freezable, in format {version}; this one reads up to format "
            f"{newest}. Upgrade torch-freezable."
        )


def check_type(name: str, value: object, *kinds: type) -> None:
    """Refuse an argument that is of none of these types. A bool does not pass for an int."""
    is_unwanted_bool = isinstance(value, bool) and bool not in kinds
    if is_unwanted_bool or not isinstance(value, kinds):
        expected = " or ".join("None" if kind is type(None) else kind.__name__ for kind in kinds)
        raise TypeError(f"`{name}` must be {expected}, not {type(value).__name__}.")
