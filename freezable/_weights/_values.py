"""Whether and how one saved value goes into one tensor of a model."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .._model._tensors import is_wrapper
from .._torch._fsdp2 import is_sharded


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
    if nn.parameter.is_lazy(value) or value.is_meta:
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
    """Only a subclass knows what it can take, so try it on a spare."""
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
