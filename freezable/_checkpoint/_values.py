"""Whether and how one saved value goes into one tensor of a model."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .._paths import Paths


def writing_to(*targets: Tensor) -> AbstractContextManager[object]:
    return torch.inference_mode() if any(t.is_inference() for t in targets) else nullcontext()


def copy_into(target: Tensor, value: Tensor) -> None:
    with writing_to(target), torch.no_grad():
        target.copy_(value)


def apart_from(paths: Paths, values: dict[str, Any]) -> dict[str, Any]:
    """Copy the values that are the model's own tensors, since loading may overwrite them first."""
    own = dict(zip(paths.names, paths.objects))
    storages = set(map(_storage, own.values())) - {0}
    overlapping = {
        name: value.clone()
        for name, value in values.items()
        if _storage(value) in storages
        and not (_storage(own.get(name)) and value.is_set_to(own[name]))
    }
    return {**values, **overlapping}


def _storage(tensor: Any) -> int:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return tensor.untyped_storage().data_ptr() if plain else 0


def sharded_like(target: Any, value: Tensor) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value.detach(), target.device_mesh, target.placements)


def unfit(target: Tensor, value: object, any_shape: bool) -> str | None:
    """Why `value` cannot be copied into `target`."""
    if not isinstance(value, Tensor):
        return f"is a {type(value).__name__} in the source. Make it a tensor."
    if nn.parameter.is_lazy(value) or value.is_meta:
        return "has no data in the source, being lazy or on the meta device. Initialise the source."
    if target.is_meta:
        return "is on the meta device in the model. Call model.to_empty(device=...) first."
    any_shape = any_shape or nn.parameter.is_lazy(target)
    if not any_shape and value.shape not in (target.shape, target.shape or (1,)):
        return (
            f"has shape {tuple(value.shape)} in the source and {tuple(target.shape)} in the "
            "model. Skip it with exclude=."
        )
    if value.dtype != target.dtype and not _converts(value, target.dtype):
        return (
            f"is {value.dtype} in the source, and its values do not fit the model's "
            f"{target.dtype}. Convert it yourself, or skip it with exclude=."
        )
    return None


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
