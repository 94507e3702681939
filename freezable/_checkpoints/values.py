"""Whether one saved value can be copied into one of the model's tensors.

`copy_` takes too much: it broadcasts a wrong shape, truncates floats to integers and overflows to
infinity, all without a word. Where it does raise, a part of the model has been loaded already. So
each value is checked before any is copied.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .._torch.private.fsdp import is_sharded
from .._torch.tensors import has_no_values, is_ordinary, is_wrapper_subclass


def allow_writes_to(*targets: Tensor) -> AbstractContextManager[object]:
    """A context in which `targets` may be written to. Inference tensors need inference mode."""
    if any(target.is_inference() for target in targets):
        return torch.inference_mode()
    return nullcontext()


def copy_into(target: Tensor, value: Tensor) -> None:
    with allow_writes_to(target), torch.no_grad():
        target.copy_(value)


def sharded_like(target: Any, value: Tensor) -> Tensor:
    """This rank's part of a whole value, sharded as the `DTensor` `target` is."""
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value.detach(), target.device_mesh, target.placements)


def is_misshapen(target: Tensor, value: object) -> bool:
    """Whether `value` is a tensor of the wrong shape. A lazy tensor has no shape to be wrong."""
    if not isinstance(value, Tensor) or any(map(nn.parameter.is_lazy, (target, value))):
        return False
    if target.dim() == 0 and value.shape == (1,):  # `load_state_dict` takes this for a scalar too
        return False
    return value.shape != target.shape


def why_not_copyable(target: Tensor, value: object) -> str | None:
    """Why `value` cannot be copied into `target`, their shapes aside, or None if it can."""
    if not isinstance(value, Tensor):
        return f"is a {type(value).__name__} in the source. Make it a tensor."
    if has_no_values(value):
        return (
            "has no data in the source, being lazy, offloaded or on the meta device. Initialise "
            "the source, or read it before it is offloaded."
        )
    if target.is_meta:
        return "is on the meta device in the model. Call model.to_empty(device=...) first."
    # A wrapper is a subclass that keeps its data in other tensors, as a quantised tensor does. A
    # sharded target is a wrapper too, but counts as plain, since the value will be sharded for it.
    is_target_wrapped = is_wrapper_subclass(target) and not is_sharded(target)
    if is_target_wrapped or is_wrapper_subclass(value):
        return _why_trial_copy_fails(target, value)
    return _why_plain_copy_fails(target, value)


def _why_plain_copy_fails(target: Tensor, value: Tensor) -> str | None:
    """Why the dtype of `value` or the layout of `target` rules out a copy, or None."""
    if value.dtype != target.dtype and not _survives_conversion(value, target.dtype):
        return (
            f"is {value.dtype} in the source, and its values do not fit the model's "
            f"{target.dtype}. Convert it yourself, or skip it with exclude=."
        )
    if nn.parameter.is_lazy(target):  # it has no memory yet, so the checks below do not apply
        return None
    if target.layout is not torch.strided:
        return _why_trial_copy_fails(target, value)
    if _is_expanded(target):
        return "is an expanded view in the model, which cannot be written to. Clone it there."
    return None


def _is_expanded(tensor: Tensor) -> bool:
    """Whether several of the tensor's elements are one place in memory, as after `expand`."""
    if tensor.numel() == 0:
        return False
    return any(length > 1 and stride == 0 for length, stride in zip(tensor.shape, tensor.stride()))


def _why_trial_copy_fails(target: Tensor, value: Tensor) -> str | None:
    """Why `value` cannot be copied into `target`, or None if it can.

    Only a subclass or a sparse tensor knows what it can take, so we try the copy on a clone.
    """
    try:
        copy_into(target.detach().clone(), value)
    except Exception:  # each subclass raises what it likes
        return (
            f"is a {_kind_for_message(value)} in the source, which the model's "
            f"{_kind_for_message(target)} cannot take. "
            "Load before quantising or converting the model, or do that to both with the same "
            "settings and dtype."
        )
    return None


def _kind_for_message(tensor: Tensor) -> str:
    """What to call a tensor in a message, such as "sparse_coo tensor"."""
    if is_wrapper_subclass(tensor):
        return type(tensor).__name__
    if tensor.layout is torch.strided:
        return "plain tensor"
    return str(tensor.layout).removeprefix("torch.") + " tensor"


def _survives_conversion(value: Tensor, dtype: torch.dtype) -> bool:
    """Whether `value` keeps its meaning in `dtype`.

    A float may be rounded to another float, but must not overflow. An integer or bool `dtype` must
    hold the values exactly. A quantised tensor is refused, since its codes need their scales.
    """
    would_lose_imaginary_part = value.is_complex() and not dtype.is_complex
    if value.is_quantized or would_lose_imaginary_part:
        return False
    is_target_int_or_bool = not (dtype.is_floating_point or dtype.is_complex)
    if is_target_int_or_bool:  # the values must survive a round trip exactly
        return torch.equal(value.to(dtype).to(value.dtype), value)
    if value.dtype in (torch.int8, torch.uint8):  # these are probably quantised codes too
        return False
    return not _overflows(value, dtype)


def _overflows(value: Tensor, dtype: torch.dtype) -> bool:
    """Whether any finite element of `value` is too large for `dtype`, which is not an integer."""
    largest = torch.finfo(dtype).max
    is_float = value.is_floating_point() or value.is_complex()
    if is_float and torch.finfo(value.dtype).max <= largest:  # then we need not read the values
        return False
    if not is_float or value.itemsize == 1:  # some integer and float8 dtypes lack operators
        value = value.float()
    has_infinity = dtype.itemsize > 1  # most float8 dtypes have none that would show an overflow
    is_too_large = value.to(dtype).isinf() if has_infinity else value.abs() > largest
    return bool((is_too_large & value.isfinite()).any())


def is_same_view(a: object, b: object) -> bool:
    """Whether two tensors are known to be the same elements of the same memory."""
    if a is b:
        return True
    # `is_ordinary` rules out whatever is not a dense tensor with its values in its own memory.
    return is_ordinary(a) and is_ordinary(b) and a.device == b.device and a.is_set_to(b)
