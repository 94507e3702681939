"""Whether and how saved values go into a model's tensors, of which some may share memory."""

from collections.abc import Container, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .._core.transaction import on_rollback
from .._errors import listing
from .._memory.hashes.digest import digest
from .._torch.paths import Paths
from .._torch.private.fsdp import is_sharded
from .._torch.tensors import is_blank, is_ordinary, is_wrapper, memory_groups


def writing_to(*targets: Tensor) -> AbstractContextManager[object]:
    return torch.inference_mode() if any(t.is_inference() for t in targets) else nullcontext()


def copy_into(target: Tensor, value: Tensor) -> None:
    with writing_to(target), torch.no_grad():
        target.copy_(value)


def sharded_like(target: Any, value: Tensor) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value.detach(), target.device_mesh, target.placements)


def is_misshapen(target: Tensor, value: object) -> bool:
    if not isinstance(value, Tensor) or any(map(nn.parameter.is_lazy, (target, value))):
        return False
    return value.shape not in (target.shape, target.shape or (1,))


def unfit(target: Tensor, value: object) -> str | None:
    """Why `value` cannot be copied into `target`, their shapes aside."""
    if not isinstance(value, Tensor):
        return f"is a {type(value).__name__} in the source. Make it a tensor."
    if is_blank(value):
        return (
            "has no data in the source, being lazy, offloaded or on the meta device. Initialise "
            "the source, or read it before it is offloaded."
        )
    if target.is_meta:
        return "is on the meta device in the model. Call model.to_empty(device=...) first."
    if is_wrapper(value) or (is_wrapper(target) and not is_sharded(target)):
        return _try_copy(target, value)
    if value.dtype != target.dtype and not _converts(value, target.dtype):
        return (
            f"is {value.dtype} in the source, and its values do not fit the model's "
            f"{target.dtype}. Convert it yourself, or skip it with exclude=."
        )
    if nn.parameter.is_lazy(target):
        return None
    if target.layout is not torch.strided:
        return _try_copy(target, value)
    if target.numel() and any(
        n > 1 and not stride for n, stride in zip(target.shape, target.stride())
    ):
        return "is an expanded view in the model, which cannot be written to. Clone it there."
    return None


def _try_copy(target: Tensor, value: Tensor) -> str | None:
    """Only a subclass knows what it can take, so try it on a copy."""
    try:
        copy_into(target.detach().clone(), value)
    except Exception:  # each subclass raises what it likes
        return (
            f"is a {_kind(value)} in the source, which the model's {_kind(target)} cannot take. "
            "Load before quantising or converting the model, or do that to both with the same "
            "settings and dtype."
        )
    return None


def _kind(tensor: Tensor) -> str:
    layout = str(tensor.layout).removeprefix("torch.").replace("strided", "plain")
    return type(tensor).__name__ if is_wrapper(tensor) else f"{layout} tensor"


def _converts(value: Tensor, dtype: torch.dtype) -> bool:
    """Rounding between floats is fine. Overflow, truncation and quantised codes are not."""
    if value.is_quantized or (value.is_complex() and not dtype.is_complex):
        return False
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.equal(value.to(dtype).to(value.dtype), value)
    if not (value.is_floating_point() or value.is_complex()):
        return value.dtype not in (torch.int8, torch.uint8)
    if torch.finfo(dtype).max >= torch.finfo(value.dtype).max:
        return True
    return not (value.to(dtype).isinf() & value.isfinite()).any()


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
    return a is b or (is_ordinary(a) and is_ordinary(b) and a.device == b.device and a.is_set_to(b))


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
