"""The variables outside itself that one of the user's own functions reads or adds to."""

import dis
import functools
import itertools
import os
import sys
import types
from typing import Any, NamedTuple, TypeAlias

from ._code import with_inner

_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD"}
_CALLS = {"PRECALL", "CALL", "CALL_METHOD"}
_ADDING = {"append", "extend", "update", "setdefault"}
#: A name, with the attributes and the constant keys that follow it. Each key is in a tuple, so
#: `config.SIZES["width"]` is `("config", "SIZES", ("width",))`.
_Path: TypeAlias = tuple[Any, ...]


class Variable(NamedTuple):
    value: Any
    #: Whether the function adds to it, as to a log or a memo.
    is_added_to: bool
    #: Whether the function takes it out of a dict, by a constant key.
    is_item: bool


def outside_of(function: object) -> list[Variable]:
    """The global and the enclosing variables of a function. A library's function has none."""
    if not isinstance(function, types.FunctionType) or not is_users_own(function):
        return []
    paths = _paths_in(function.__code__)
    logs = {id(_follow(function, path, set()).value) for path in paths if paths[path]}
    return [_follow(function, path, logs) for path in paths]


def _value_of(name: str, function: types.FunctionType) -> Any:
    enclosing = function.__code__.co_freevars
    if name not in enclosing:
        return function.__globals__.get(name)
    try:
        return (function.__closure__ or ())[enclosing.index(name)].cell_contents
    except ValueError:  # the enclosing function has not assigned it
        return None


def _follow(function: types.FunctionType, path: _Path, logs: set[int]) -> Variable:
    """Look up the value at the end of a path, through the user's own Python modules and dicts.

    `logs` has the ids of the containers that the function adds to. The lookup stops at those.
    """
    value, is_item = _value_of(path[0], function), False
    for part in path[1:]:
        is_key = type(value) is dict and type(part) is tuple and part[0] in value
        if type(value) is types.ModuleType and is_users_own(value) and part in vars(value):
            value = vars(value)[part]
        elif is_key and id(value) not in logs:
            value, is_item = value[part[0]], True
        else:
            break
    return Variable(value, id(value) in logs, is_item)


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


@functools.lru_cache(4096)
def _paths_in(code: types.CodeType) -> dict[_Path, bool]:
    """Each path that begins outside a function, and whether the function adds to its end."""
    paths: dict[_Path, bool] = {}
    steps = [step for part in with_inner(code) for step in dis.get_instructions(part)]
    steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
    for i, step in enumerate(steps):
        is_enclosing = step.opname == "LOAD_DEREF" and step.argval in code.co_freevars
        if is_enclosing or step.opname == "LOAD_GLOBAL":
            path, rest = _read_path((step.argval,), steps[i + 1 :])
            paths[path] = paths.get(path, False) or _adds_to_it(rest)
    return paths


def _read_path(path: _Path, steps: list[dis.Instruction]) -> tuple[_Path, list[dis.Instruction]]:
    """Lengthen a path by as many of these steps as belong to it, and return the others too."""
    match [step.opname for step in steps[:4]]:
        case ["LOAD_CONST", "BINARY_SUBSCR", *_]:
            return _read_path((*path, (steps[0].argval,)), steps[2:])
        case [load, "LOAD_CONST", "LOAD_CONST", call] | [load, "LOAD_CONST", call, *_] if (
            load in _ATTRIBUTES and steps[0].argval == "get" and call in _CALLS
        ):
            return (*path, (steps[1].argval,)), []
        case [load, *_] if load in _ATTRIBUTES and steps[0].argval not in _ADDING:
            return _read_path((*path, steps[0].argval), steps[1:])
    return path, steps


def _adds_to_it(steps: list[dis.Instruction]) -> bool:
    """Whether these steps write to the value that has just been loaded, or to an item of it.

    They do in `logs[key].append(x)`, `memo[key] = x` and `counts[key] += 1`, but not in
    `x[indices] = 0`. The number of values that lie on top of it on the stack tells those apart.
    """
    on_top = 0
    for step, following in itertools.pairwise(steps):
        # `+=` on an item begins by copying the container and the key.
        copies_two = step.opname == "DUP_TOP_TWO" or step.opname == following.opname == "COPY"
        sets_item = copies_two or step.opname == "STORE_SUBSCR"
        calls = step.opname in _ATTRIBUTES and step.argval in _ADDING
        if (sets_item and on_top == 1) or (calls and on_top == 0):
            return True
        on_top += dis.stack_effect(step.opcode, step.arg)
        if on_top < 0 or step.opname in ("COPY", "DUP_TOP_TWO"):  # what follows reorders the stack
            break
    return False
