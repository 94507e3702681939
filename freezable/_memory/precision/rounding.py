"""Rounding to half precision without bias, and optimizers that let small updates round away."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._errors import listing, warn_once, was_warned
from ..._torch.questions import package_of
from ..._torch.tensors import wrapped_by
from ..._training.optim.groups import trained_by, with_inner

#: The packages whose optimizers all add an update straight to a half-precision weight.
ROUND_TO_NEAREST = {"torch"}
_ROUNDING = "bfloat16 without master weights"
#: Elements to round at a time, on a CPU and on any other device.
_CPU_CHUNK, _CHUNK = 1 << 16, 1 << 20


def rounded(values: Tensor, dtype: torch.dtype, turn: int = 0) -> Tensor:
    """Round float32 values to half precision, so that an update survives on average.

    Each goes to one of its two neighbours, with odds by its distance from them. The choice is a
    hash of the value, its index and `turn`, so it needs no random state, and ranks agree.
    """
    flat, step = values.detach().reshape(-1), _CPU_CHUNK if values.is_cpu else _CHUNK
    result = torch.empty_like(flat, dtype=dtype)
    index = torch.arange(min(step, len(flat)), dtype=torch.int32, device=flat.device)
    for start in range(0, len(flat), step):
        exact, near = flat[start : start + step], result[start : start + step]
        mixed = index[: len(exact)] + (start + turn * 0x9E3779B1) % (1 << 30)
        for factor, more in (
            (0x2C1B3C6D, exact.view(torch.int32)),
            (0x297A2D39, 0),
            (0x7FEB352D, 0),
        ):
            mixed.mul_(factor).bitwise_xor_(mixed >> 15).add_(more)
        draw = (mixed & 0xFFFF).float().add_(0.5).div_(1 << 16)
        size, bits = near.copy_(exact).float().abs_(), near.view(torch.int16)
        error = exact.abs().sub_(size)
        outwards = error.sign().short()  # one step in the bits is one step in size
        gap = (bits + outwards).view(dtype).float().abs_().sub_(size)
        bits += outwards * (draw < error.div_(gap))
    result = result.view(values.shape)
    return result if values.is_contiguous() else torch.empty_like(values, dtype=dtype).copy_(result)


def rounds_to_nearest(optimizer: Optimizer) -> bool:
    """Whether it is known to lose small updates. Others may carry them over, or round at random."""
    return package_of(type(optimizer).step) in ROUND_TO_NEAREST


def warn_of_rounding(module: nn.Module, optimizers: Iterable[Optimizer]) -> None:
    """A callback's warning, once for each model, of a stage that trains in bfloat16."""
    if was_warned(module, _ROUNDING):
        return
    half = {
        name: param
        for name, param in module.named_parameters()
        if param.requires_grad and param.dtype == torch.bfloat16
        if not ((engine := wrapped_by(param)) and engine.has_master_weights)
    }
    stepped = trained_by(*filter(rounds_to_nearest, with_inner(optimizers))) if half else {}
    if names := [name for name, param in half.items() if param in stepped]:
        warn_once(
            [module],
            _ROUNDING,
            f"This stage trains {listing(names, 4)} in bfloat16 with no master weights, so small "
            "updates will round away. Pass upcast=True to FreezeCallback, and train with autocast: "
            "bf16=True for Hugging Face, precision='bf16-mixed' for Lightning. Under FSDP, load "
            "the model in float32 and use its mixed precision.",
        )
