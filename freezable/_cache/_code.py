"""What a function does, as far as that can be read off its code and the variables that it names."""

import dataclasses
import dis
import functools
import hashlib
import inspect
import itertools
import numbers
import os
import sys
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._model._code import function_in, identifiers, with_inner
from ._batches import PLAIN

_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD"}
_ADDING = {"append", "extend", "update", "setdefault"}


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
    function = inspect.unwrap(function_in(function))
    if not isinstance(function, types.FunctionType) or not is_users_own(function):
        return []
    code, outside = function.__code__, function.__globals__
    cells = dict(zip(code.co_freevars, function.__closure__ or ()))
    values = []
    for (name, *attributes), is_added_to in _variables_in(code):
        value = cells[name].cell_contents if name in cells else outside.get(name)
        while attributes and isinstance(value, types.ModuleType) and is_users_own(value):
            value = vars(value).get(attributes.pop(0))
        if type(value) is types.FunctionType and _is_elsewhere(value, outside):
            value = code_of(value)  # without its variables, which keeps the search short
        elif issubclass(type(value), Mapping | list | set):
            value = None if is_added_to else value  # a log or a memo is no setting
        elif not _is_a_setting(value):
            value = None
        values.append(value)
    return values


def _is_elsewhere(function: Any, variables: dict[str, Any]) -> bool:
    return getattr(inspect.unwrap(function), "__globals__", None) is not variables


def is_users_own(definition: Any) -> bool:
    """Whether a function, a class or a Python module comes from no installed package."""
    is_module = isinstance(definition, types.ModuleType)
    home = str(definition.__name__ if is_module else definition.__module__)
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


class _Variable(NamedTuple):
    #: Its name and the attributes that follow, as in `config.model.width`.
    path: tuple[str, ...]
    is_added_to: bool


@functools.lru_cache(4096)
def _variables_in(code: types.CodeType) -> list[_Variable]:
    """The global and the enclosing variables that a function reads."""
    paths, added_to = dict[tuple[str, ...], None](), set()
    steps = [step for part in with_inner(code) for step in dis.get_instructions(part)]
    steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
    for i, step in enumerate(steps):
        is_enclosing = step.opname == "LOAD_DEREF" and step.argval in code.co_freevars
        if is_enclosing or step.opname == "LOAD_GLOBAL":
            attributes = itertools.takewhile(_is_part_of_a_path, steps[i + 1 :])
            path = (step.argval, *(attribute.argval for attribute in attributes))
            paths[path] = None
            if _adds_to_it(steps[i + len(path) :]):
                added_to.add(path)
    return [_Variable(path, any(path[: len(log)] == log for log in added_to)) for path in paths]


def _is_part_of_a_path(step: dis.Instruction) -> bool:
    return step.opname in _ATTRIBUTES and step.argval not in _ADDING


def _adds_to_it(steps: list[dis.Instruction]) -> bool:
    """Whether these steps write to the value that has just been loaded, or to an item of it.

    They do in `logs[key].append(x)`, `memo[key] = x` and `counts[key] += 1`, but not in
    `x[indices] = 0`. The number of values that lie on top of it on the stack tells those apart.
    """
    on_top = 0
    for step in steps:
        # `+=` on an item begins by copying the container and the key.
        copies_two = step.opname == "DUP_TOP_TWO" or (step.opname == "COPY" and step.arg == 2)
        sets_item = copies_two or step.opname == "STORE_SUBSCR"
        calls = step.opname in _ATTRIBUTES and step.argval in _ADDING
        if (sets_item and on_top == 1) or (calls and on_top == 0):
            return True
        on_top += dis.stack_effect(step.opcode, step.arg)
        if on_top < 0:
            break
    return False
