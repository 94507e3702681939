"""What a function does, as far as that can be read off its code and the variables that it names."""

import dataclasses
import dis
import functools
import hashlib
import inspect
import numbers
import os
import sys
import types
from typing import Any

from torch import Tensor, nn

from .._modes import identifiers
from ._batches import PLAIN


def code_of(function: Any) -> bytes:
    """A hash of a function's code and that of the functions it wraps. Empty for other objects."""
    if (function := _function_in(function)) is None:
        return b""
    return hash_code(function.__code__) + code_of(getattr(function, "__wrapped__", None))


def _function_in(member: Any) -> Any:
    """The function of a method or a property, or None for other objects."""
    if isinstance(member, property):
        return _function_in(member.fget)
    if isinstance(member, staticmethod | classmethod):
        return _function_in(member.__func__)
    return member if isinstance(member, types.FunctionType) else None


def names_reached(cls: type, method: str) -> set[str]:
    """The names in a method's code, and in the user's own methods and properties that it names."""
    found, pending = set[str](), [method]
    while pending:
        function = _function_in(inspect.getattr_static(cls, name := pending.pop(), None))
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
    """The settings that one of the user's own functions reads from outside itself.

    Lists and dicts are left out, because they are as often logs and registries.
    """
    function = inspect.unwrap(_function_in(function))
    if not isinstance(function, types.FunctionType) or not is_users_own(function):
        return []
    outside = function.__globals__
    values = [outside.get(name) for name in _global_names(function.__code__)]
    values += [cell.cell_contents for cell in function.__closure__ or ()]
    # A function from another file counts by its code alone, which keeps the search short.
    values = [
        code_of(v) if type(v) is types.FunctionType and _is_elsewhere(v, outside) else v
        for v in values
    ]
    return [value if _is_a_setting(value) else None for value in values]


def _is_elsewhere(function: Any, variables: dict[str, Any]) -> bool:
    return getattr(inspect.unwrap(function), "__globals__", None) is not variables


def is_users_own(definition: Any) -> bool:
    """Whether a function or a class comes from no installed package."""
    home = str(definition.__module__)
    if isinstance(definition, types.FunctionType):
        file = definition.__code__.co_filename
    else:
        file = str(getattr(sys.modules.get(home), "__file__", ""))
    package = home.partition(".")[0]
    is_library = package == "freezable" or package in sys.stdlib_module_names
    return not is_library and f"-packages{os.sep}" not in file


def _is_a_setting(value: object) -> bool:
    kind = type(value)
    return (
        kind in PLAIN
        or kind.__name__ in ("Namespace", "SimpleNamespace", "ndarray")
        or issubclass(kind, tuple | numbers.Number | Tensor | nn.Module | types.FunctionType)
        or dataclasses.is_dataclass(kind)
        or is_users_own(value if issubclass(kind, type) else kind)
    )


@functools.lru_cache(4096)
def _global_names(code: types.CodeType) -> list[str]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    inner = [c for c in code.co_consts if isinstance(c, types.CodeType)]
    return [*dict.fromkeys(names), *(name for c in inner for name in _global_names(c))]
