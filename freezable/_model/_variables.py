"""The variables outside itself that one of the user's own functions reads or adds to."""

import dis
import functools
import itertools
import os
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from ._code import with_inner

_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD"}
_ADDING = {"append", "extend", "update", "setdefault"}


def outside_of(function: object) -> Iterator[tuple[Any, bool]]:
    """The value of each variable, and whether the function adds to it. Nothing for a library's."""
    if not isinstance(function, types.FunctionType) or not is_users_own(function):
        return
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    for (name, *attributes), is_added_to in _variables_in(function.__code__):
        try:
            value = cells[name].cell_contents if name in cells else function.__globals__.get(name)
        except ValueError:  # the enclosing function has not assigned it
            value = None
        while attributes and isinstance(value, types.ModuleType) and is_users_own(value):
            value = vars(value).get(attributes.pop(0))
        yield value, is_added_to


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
