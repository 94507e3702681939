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

from .._model._code import function_in, with_inner
from .._model._variables import is_users_own, outside_of
from ._batches import PLAIN


def code_of(function: Any) -> bytes:
    """A hash of a function's code and that of the functions it wraps. Empty for other objects."""
    if (function := function_in(function)) is None:
        return b""
    return hash_code(function.__code__) + code_of(getattr(function, "__wrapped__", None))


def names_reached(cls: type, names: set[str]) -> set[str]:
    """These names, those in `forward`, and those in the user's own methods that they lead to."""
    members = {name: member for base in cls.__mro__[::-1] for name, member in vars(base).items()}
    found = {"forward", *names}
    pending = list(found & members.keys())
    while pending:
        function = inspect.unwrap(function_in(members[name := pending.pop()]))
        if type(function) is types.FunctionType and (name == "forward" or is_users_own(function)):
            new = {name for code in with_inner(function.__code__) for name in code.co_names} - found
            found |= new
            pending += new & members.keys()
    return found


@functools.lru_cache(4096)
def hash_code(code: types.CodeType) -> bytes:
    constants = [hash_code(c) if isinstance(c, types.CodeType) else c for c in code.co_consts]
    constants = [sorted(c, key=repr) if isinstance(c, frozenset) else c for c in constants]
    described = code.co_code, code.co_names, code.co_varnames, constants
    return hashlib.sha256(repr(described).encode()).digest()[:16]


def variables_of(member: Any, is_called: bool = True) -> list[object]:
    """The settings that one of the user's own functions reads from outside itself.

    Lists and dicts count only with `is_called`, which says that a forward pass seems to call the
    function. Those that other methods name are as often histories and registries as settings.
    """
    if (function := function_in(member)) is None:
        return []
    values, wrapped = [], getattr(function, "__wrapped__", None)
    for value, is_added_to, is_item in outside_of(function):
        is_container = issubclass(type(value), Mapping | list | set)
        if (is_container and is_added_to) or ((is_container or is_item) and not is_called):
            value = None
        elif type(value) is types.FunctionType and _is_elsewhere(value, function.__globals__):
            value = code_of(value)  # without its variables, which keeps the search short
        elif type(value) is types.BuiltinFunctionType:
            value = value.__qualname__
        elif value is wrapped or not (is_container or _is_a_setting(value)):
            value = None
        values.append(value)
    return values + variables_of(wrapped, is_called)


def constants_in(module: types.ModuleType) -> dict[str, object]:
    """The plain values in one of the user's own Python modules, such as a file of settings."""
    names = vars(module) if is_users_own(module) else {}
    kinds = (*PLAIN, tuple, list, dict)
    return {name: v for name, v in names.items() if type(v) in kinds and not name.startswith("_")}


def _is_elsewhere(function: Any, variables: dict[str, Any]) -> bool:
    return getattr(inspect.unwrap(function), "__globals__", None) is not variables


def _is_a_setting(value: object) -> bool:
    kind = type(value)
    return (
        kind in PLAIN
        or kind.__name__ in ("Namespace", "SimpleNamespace", "ndarray")
        or issubclass(kind, tuple | numbers.Number | Tensor | nn.Module | types.FunctionType)
        or kind in (functools.partial, types.ModuleType)
        or dataclasses.is_dataclass(kind)
        or is_users_own(value if issubclass(kind, type) else kind)
    )
