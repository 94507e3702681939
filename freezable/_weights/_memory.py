"""Loading where tensors lie in the same memory, so that writing one changes another."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import listing
from .._model._digest import digest
from .._model._paths import Paths
from .._model._tensors import is_wrapper, memory_groups
from .._state._transaction import on_rollback
from .._torch._fsdp2 import is_sharded
from ._values import copy_into, is_misshapen


class SharedTensors:
    """The model's tensors that overlap. They load during the check, which then reads them back."""

    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._groups = memory_groups([t for t in paths.tensors().values() if not is_sharded(t)])
        self._before = {t: t.detach().clone() for group in self._groups for t in group}
        for tensor, saved in self._before.items():
            on_rollback(copy_into, tensor, saved)

    def conflicts(
        self, values: Mapping[int, Tensor], selection: Container[object], kept: set[int]
    ) -> Iterator[str]:
        """Write `values`, by their targets' ids. What is unselected or `kept` must not change."""
        wanted = {t: old for t, old in self._before.items() if t not in selection or id(t) in kept}
        new = {}
        for tensor, old in self._before.items():
            if id(tensor) in values and not is_misshapen(tensor, value := values[id(tensor)]):
                new[tensor] = old.clone()
                copy_into(new[tensor], value if tensor.dim() else value.reshape(()))
        for tensor, value in new.items():
            copy_into(tensor, value)
        wanted.update(new)
        for group in self._groups:
            if any(digest(t.detach()) != digest(wanted[t]) for t in group if t in wanted):
                yield (
                    f"{listing(map(self._paths.name_of, group))} share memory in the model, but "
                    "would get different values. Give each its own with p.data = p.data.clone(), "
                    "or load them all from a source in which they agree."
                )


def is_same_view(a: object, b: object) -> bool:
    """Whether two tensors are known to be the same elements of the same memory."""
    return a is b or (
        is_plain(a) and is_plain(b) and a.device == b.device and a.is_set_to(b)  # type: ignore[attr-defined]
    )


def is_plain(tensor: Any) -> bool:
    """Whether this is a tensor whose values lie in its own memory, in the usual layout."""
    return (
        isinstance(tensor, Tensor)
        and not nn.parameter.is_lazy(tensor)
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_quantized or is_wrapper(tensor))
    )


def apart_from(paths: Paths, values: dict[str, Any]) -> dict[str, Any]:
    """Copy the values that lie in the model's memory, since loading may overwrite them first."""
    own = {name: t for name, t in zip(paths.names, paths.objects) if isinstance(t, Tensor)}
    others = {
        name: value.detach() if isinstance(value, Tensor) and value in paths.by_object else value
        for name, value in values.items()
        if isinstance(value, Tensor)
        and not nn.parameter.is_lazy(value)
        and not is_same_view(value, own.get(name))
    }
    groups = memory_groups([*own.values(), *others.values()])
    inside = {id(t) for group in groups if any(t in paths.by_object for t in group) for t in group}
    return {**values, **{name: v.clone() for name, v in others.items() if id(v) in inside}}
