"""Copies of modules and their arguments, which can be run without any effect on the originals.

`deepcopy` alone would not do. It refuses a tensor that is part of a graph, and it keeps hooks. It
also does not copy functions, so a `lambda` that uses `self` would still act on the original module.
"""

import copy
import functools
from collections.abc import Callable, Iterable
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, TypeVar

from torch import Tensor, nn

from .._hooks._methods import Override
from .._model._tree import unwrap
from .._model._variables import is_users_own
from .._torch._fsdp2 import is_sharded

T = TypeVar("T")

MAX_BYTES = 2**29
_MAX_OBJECTS = 200_000
_NOT_COPIED = (type, ModuleType, str, int, float, type(None))
#: What an instance has under these names may well call the original module.
_CALLS = ("forward", "_compiled_call_impl", "__reduce_ex__")


def reachable_tensors(value: object) -> list[Tensor]:
    """Each tensor once, in a fixed order, from containers and from the attributes of objects."""
    return [part for part in reachable(value) if isinstance(part, Tensor)]


def duplicate(value: T, clone: Callable[[Tensor], Tensor]) -> T:
    """A deep copy, in which modules have no hooks, holds or wrappers. Raises if it is too large."""
    parts = reachable(value)
    tensors = [part for part in parts if isinstance(part, Tensor)]
    if any(map(is_sharded, tensors)) or size_of(tensors) > MAX_BYTES:
        raise ValueError("These tensors are sharded, or too large to copy.")
    memo: dict[int, Any] = {id(tensor): clone(tensor) for tensor in tensors}
    modules = [part for part in parts if isinstance(part, nn.Module)]
    twins = {inner: object.__new__(type(inner)) for inner in map(unwrap, modules)}
    memo.update({id(module): twins[unwrap(module)] for module in modules})
    closures = [part for part in parts if _cells(part)]
    cells = {id(cell): (cell, CellType()) for function in closures for cell in _cells(function)}
    for function in closures:
        memo[id(function)] = _with_cells(function, [cells[id(c)][1] for c in _cells(function)])
    for old, new in cells.values():
        try:
            new.cell_contents = copy.deepcopy(old.cell_contents, memo)
        except TypeError:  # an open file or a lock, which the function may share
            new.cell_contents = old.cell_contents
    for module, twin in twins.items():
        vars(twin).update(vars(nn.Module()), **copy.deepcopy(_attributes(module), memo))
    return copy.deepcopy(value, memo)


def _cells(part: object) -> tuple[CellType, ...]:
    """The enclosing variables of one of the user's own functions."""
    return part.__closure__ or () if type(part) is FunctionType and is_users_own(part) else ()


def _with_cells(function: Any, cells: list[CellType]) -> FunctionType:
    code, defaults = function.__code__, function.__defaults__
    twin = FunctionType(code, function.__globals__, None, defaults, tuple(cells))
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def size_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors)


def reachable(value: object) -> list[object]:
    found: dict[int, object] = {}
    pending = [value]
    while pending:
        part = pending.pop()
        if id(part) not in found and not isinstance(part, _NOT_COPIED):
            found[id(part)] = part
            pending += _members(part)[::-1]
            if len(found) + len(pending) > _MAX_OBJECTS:
                raise ValueError("This refers to too many objects to copy.")
    return list(found.values())


def _members(part: object) -> list[object]:
    if isinstance(part, Tensor):
        return []
    if isinstance(part, nn.Module):
        return [unwrap(part), *_attributes(unwrap(part)).values()]
    if isinstance(part, FunctionType):
        return [cell.cell_contents for cell in _cells(part)]
    if isinstance(part, MethodType):
        return [part.__self__]
    if isinstance(part, functools.partial):
        return [part.func, part.args, part.keywords]
    if isinstance(part, list | tuple | set):
        return list(part)
    values = part.values() if isinstance(part, dict) else ()
    slotted = [vars(cls) for cls in type(part).__mro__ if "__slots__" in vars(cls)]
    declared = [member for members in slotted for member in members.values()]
    slots = [getattr(part, m.__name__, None) for m in declared if type(m) is MemberDescriptorType]
    return [*values, *slots, *getattr(part, "__dict__", {}).values()]


@functools.cache
def _hook_names() -> set[str]:
    return {name for name in vars(nn.Module()) if "hook" in name}


def _attributes(module: nn.Module) -> dict[str, Any]:
    kept = {
        name: value
        for name, value in vars(module).items()
        if not (name in _CALLS or name.startswith("_freezable") or isinstance(value, Override))
    }
    return {name: value for name, value in kept.items() if name not in _hook_names()}
