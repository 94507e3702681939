"""Undoing what a rerun writes outside the copy, such as a loss in a global list."""

import contextlib
import dis
import operator
from collections import deque
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from .._model._variables import is_users_own, outside_of
from ._code import functions_of

#: How far containers are looked for. It is enough to reach the list in `manager.losses[key]`.
_DEPTH = 4
_KINDS = (list, dict, set, deque)


@contextlib.contextmanager
def keeping_surroundings(module: nn.Module) -> Iterator[None]:
    """Restore the variables and the containers that the user's code under a module can reach."""
    classes = set(filter(is_users_own, set(map(type, module.modules()))))
    functions = [f for cls in classes for f in functions_of(cls) if is_users_own(f)]
    containers: dict[int, Any] = {}
    level = [*classes, *(one.value for f in functions for one in outside_of(f))]
    for _ in range(_DEPTH):
        level = [one for one in {id(v): v for v in level}.values() if id(one) not in containers]
        containers.update({id(one): one for one in level if issubclass(type(one), _KINDS)})
        level = [member for one in level for member in _members(one)]
    with contextlib.ExitStack() as stack:
        for function in functions:
            stack.callback(function.__globals__.update, _assigned_globals(function))
        for container in containers.values():
            stack.callback(_put_back, container, _items(container))
        yield


def _assigned_globals(function: FunctionType) -> dict[str, object]:
    steps = dis.get_instructions(function)
    names = {step.argval for step in steps if step.opname == "STORE_GLOBAL"}
    return {name: function.__globals__[name] for name in names & function.__globals__.keys()}


def _members(value: Any) -> list[object]:
    kind = type(value)
    if issubclass(kind, _KINDS):
        return [*value.values()] if isinstance(value, dict) else [*value]
    if issubclass(kind, type):
        return [m for base in value.__mro__ if is_users_own(base) for m in vars(base).values()]
    is_plain = not issubclass(kind, Tensor | nn.Module | FunctionType | ModuleType)
    return [vars(value)] if is_plain and is_users_own(kind) and hasattr(value, "__dict__") else []


def _items(container: Any) -> list[Any]:
    """For a dict, its keys and then its values."""
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _put_back(container: Any, items: list[Any]) -> None:
    now = _items(container)
    if len(now) == len(items) and all(map(operator.is_, now, items)):
        return
    if not isinstance(container, dict):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)
        return
    saved = dict(zip(items, items[len(items) // 2 :]))
    for key in container.keys() - saved.keys():
        del container[key]
    for key, value in saved.items():  # a `Counter` would add them up in `update`
        container[key] = value
