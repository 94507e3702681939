"""Rounding to half precision without bias, and optimizers that let small updates round away.

In bfloat16, the next number after 1.0 is 1.0078. A weight that has moved from 1.0 to 1.002 would go
back to 1.0 with an ordinary cast. `round_stochastically` sends about a quarter of such weights to
1.0078.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._errors import listing, warn_once, was_warned
from ..._torch.extension_points import package_of
from ..._torch.tensors import engine_that_took_over
from ..._training.optim.groups import model_params_in_groups_of, with_wrapped_optimizers

#: The packages whose optimizers all add an update straight to a half-precision weight.
PACKAGES_ROUNDING_TO_NEAREST = {"torch"}
_WARNING_KEY = "bfloat16 without master weights"
#: Elements to round at a time, on a CPU and on any other device.
_CPU_CHUNK = 1 << 16
_DEVICE_CHUNK = 1 << 20


def round_stochastically(values: Tensor, dtype: torch.dtype, seed: int = 0) -> Tensor:
    """Round float32 values to half precision, so that an update survives on average.

    Each value goes to one of its two neighbours in `dtype`, and the nearer neighbour is the more
    likely. The choice is a hash of the value, its index and `seed`. So it needs no random state,
    and all ranks choose alike. The result has the shape and the memory format of `values`.
    """
    flat = values.detach().reshape(-1)
    chunk_size = _CPU_CHUNK if values.is_cpu else _DEVICE_CHUNK
    result = torch.empty_like(flat, dtype=dtype)
    index_in_chunk = torch.arange(min(chunk_size, len(flat)), dtype=torch.int32, device=flat.device)
    for start in range(0, len(flat), chunk_size):
        exact = flat[start : start + chunk_size]
        # Each element is hashed with its index in `flat` plus a shift that depends on `seed`. The
        # large factor gives seeds 1 and 2 distant shifts. The modulus keeps the sum within int32.
        shifted_start = (start + seed * 0x9E3779B1) % (1 << 30)
        draws = _hash_to_unit_interval(exact, seeds=index_in_chunk[: len(exact)] + shifted_start)
        _round_into(result[start : start + chunk_size], exact, draws)
    result = result.view(values.shape)
    if values.is_contiguous():
        return result
    with_same_strides = torch.empty_like(values, dtype=dtype)
    return with_same_strides.copy_(result)


def _hash_to_unit_interval(values: Tensor, seeds: Tensor) -> Tensor:
    """For each value, a number between 0 and 1 that is a hash of its bits and its int32 seed.

    The factors are odd constants that spread each bit over the others. This overwrites `seeds`.
    """

    def scramble(bits: Tensor, factor: int) -> Tensor:
        bits.mul_(factor)
        return bits.bitwise_xor_(bits >> 15)

    mixed = scramble(seeds, 0x2C1B3C6D).add_(values.view(torch.int32))
    mixed = scramble(mixed, 0x297A2D39)
    mixed = scramble(mixed, 0x7FEB352D)
    return (mixed & 0xFFFF).float().add_(0.5).div_(1 << 16)


def _round_into(result: Tensor, exact: Tensor, draws: Tensor) -> None:
    """Fill the half-precision `result` with one of the two neighbours of each `exact` value.

    `draws` has a number from 0 to 1 for each value. A value that lies a quarter of the way from its
    nearest neighbour to the other one goes to the other one if its draw is below 0.25.
    """
    result.copy_(exact)  # an ordinary cast, which gives the nearest neighbour
    nearest_magnitude = result.float().abs_()
    error = exact.abs().sub_(nearest_magnitude)
    # Adding 1 to a float's bits gives the next float away from zero, and -1 the next towards it.
    bits = result.view(torch.int16)
    step_to_other = error.sign().short()
    other_neighbour = (bits + step_to_other).view(result.dtype)
    gap = other_neighbour.float().abs_().sub_(nearest_magnitude)
    # The chance is NaN if the cast was exact, or gave infinity or NaN. No draw is below NaN, so the
    # result of such a cast stays.
    chance_of_other = error.div_(gap)
    bits += step_to_other * (draws < chance_of_other)  # `bits` is a view, so this changes `result`


def rounds_to_nearest(optimizer: Optimizer) -> bool:
    """Whether the optimizer is known to lose small updates to a half-precision weight.

    An optimizer that we do not know may carry such updates over, or round them at random.
    """
    return package_of(type(optimizer).step) in PACKAGES_ROUNDING_TO_NEAREST


def _has_master_weights(param: Tensor) -> bool:
    """Whether an engine such as DeepSpeed steps a float32 copy of this parameter."""
    engine = engine_that_took_over(param)
    return engine is not None and engine.has_master_weights


def warn_of_rounding(module: nn.Module, optimizers: Iterable[Optimizer]) -> None:
    """Warn, once for each model, if these optimizers would round its bfloat16 updates away.

    A `FreezeCallback` runs this check when a stage of its schedule begins, since the stage may have
    unfrozen bfloat16 parameters.
    """
    if was_warned(module, _WARNING_KEY):
        return
    at_risk = {
        name: param
        for name, param in module.named_parameters()
        if param.requires_grad and param.dtype == torch.bfloat16
        if not _has_master_weights(param)
    }
    if not at_risk:
        return
    rounding_optimizers = filter(rounds_to_nearest, with_wrapped_optimizers(optimizers))
    stepped = model_params_in_groups_of(*rounding_optimizers)
    names = [name for name, param in at_risk.items() if param in stepped]
    if names:
        warn_once(
            [module],
            _WARNING_KEY,
            f"This stage trains {listing(names, 4)} in bfloat16 with no master weights, so small "
            "updates will round away. Pass upcast=True to FreezeCallback, and train with autocast: "
            "bf16=True for Hugging Face, precision='bf16-mixed' for Lightning. Under FSDP, load "
            "the model in float32 and use its mixed precision.",
        )
