"""What a function does, as far as that can be read off its code and the variables that it names."""

import dataclasses
import functools
import hashlib
import inspect
import numbers
import types
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from .._model._code import function_in, identifiers
from .._model._variables import is_users_own, outside_of
from ._batches import PLAIN


def code_of(function: Any) -> bytes:
    """A hash of a function's code and that of the functions it wraps. Empty for other objects."""
    if (function := function_in(function)) is None:
        return b""
    return hash_code(function.__code__) + code_of(getattr(function, "__wrapped__", None))


def names_reached(cls: type, method: str) -> set[str]:
    """The names in a method's code, and in the user's own methods and properties that it names."""
    found, pending = set[str](), [method]
    while pending:
        function = function_in(inspect.getattr_static(cls, name := pending.pop(), None))
        if function and (name == method or is_users_own(inspect.unwrap(function))):
            pending += set(identifiers(function)) - found
            found.update(pending)
    return found


@functools.lru_cache(4096)
def hash_code(code: types.CodeType) -> bytes:
    constants = [hash_code(c) if isinstance(c, types.CodeType) else c for c in code.co_consts]
    constants = [sorted(c, key=repr) if isinstance(c, frozenset) else c for c in constants]
    described = code.co_code, code.co_names, code.co_varnames, constants
    return hashlib.sha256(repr(described).encode()).digest()[:16]


def variables_of(function: Any) -> list[object]:
    """The settings that one of the user's own functions reads from outside itself."""
    function, values = inspect.unwrap(function_in(function)), []
    for value, is_added_to in outside_of(function):
        if type(value) is types.FunctionType and _is_elsewhere(value, function.__globals__):
            value = code_of(value)  # without its variables, which keeps the search short
        elif issubclass(type(value), Mapping | list | set):
            value = None if is_added_to else value  # a log or a memo is no setting
        elif not _is_a_setting(value):
            value = None
        values.append(value)
    return values


def _is_elsewhere(function: Any, variables: dict[str, Any]) -> bool:
    return getattr(inspect.unwrap(function), "__globals__", None) is not variables


def _is_a_setting(value: object) -> bool:
    kind = type(value)
    return (
        kind in PLAIN
        or kind.__name__ in ("Namespace", "SimpleNamespace", "ndarray")
        or issubclass(kind, tuple | numbers.Number | Tensor | nn.Module | types.FunctionType)
        or dataclasses.is_dataclass(kind)
        or is_users_own(value if issubclass(kind, type) else kind)
    )
