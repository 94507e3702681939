"""bitsandbytes: weights that hold codes, with scales that are neither parameters nor buffers.

A quantised layer's `weight` has integer codes. The scales that give those their meaning are
attributes of the weight: `quant_state` for 4 bits, and `SCB` for 8. A state dict has them under
keys of their own, and loading has to replace the codes and the scales together.
"""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .._checkpoints.plan import Plan, plan_other_keys
from .._checkpoints.quantised import SCALE_NAMES
from .._checkpoints.values import is_misshapen
from .._core.eval_mode.policies import NEVER_HELD, register_policy
from .._inspection.measure.flops import FORMULAS, matrix_product
from .._inspection.measure.measure import scales_of
from .._memory.cache.trace import scratch_of
from .._memory.precision.rounding import ROUND_TO_NEAREST
from .._schedules.rotation import why_state_stays
from .._torch.extension_points import is_a
from .._torch.tensors import is_quantised, tensors_in, whole_size
from .._torch.tree import own_parameters

#: The keys of the scales in a layer's state dict.
_SCALES = re.compile(r"weight\..*|SCB|weight_format")

ROUND_TO_NEAREST.add("bitsandbytes")
SCALE_NAMES.extend(["SCB", "weight_format"])
# On some CPUs, it repacks its weight in eval mode for a kernel that has no backward pass.
register_policy("bitsandbytes", "Linear4bit", NEVER_HELD)
FORMULAS["bitsandbytes::gemm_4bit"] = matrix_product
FORMULAS["bitsandbytes::int8_scaled_mm"] = matrix_product


@is_quantised.register
def _holds_codes(tensor: object) -> bool | None:
    if hasattr(tensor, "quant_state") or hasattr(tensor, "SCB"):
        return True
    return None  # another library may know it


@whole_size.register
def _unpacked_size(param: Tensor) -> int | None:
    """How many weights a 4-bit parameter stands for. It packs two codes into each byte."""
    state = getattr(param, "quant_state", None)
    return math.prod(state.shape) if state else None


@scales_of.register
def _scales(param: Tensor) -> list[Tensor]:
    state = getattr(param, "quant_state", None)
    nested_state = getattr(state, "state2", None)  # the scales may be quantised in turn
    candidates = [
        getattr(param, "SCB", None),
        getattr(state, "absmax", None),
        getattr(nested_state, "absmax", None),
    ]
    return tensors_in(candidates)


@scratch_of.register
def _outlier_columns(module: Any) -> list[Tensor] | None:
    """The indices of the input's outlier columns, which an 8-bit layer keeps from its last call."""
    if not is_a(module, "Linear8bitLt"):
        return None
    columns = getattr(module.state, "idx", None)
    return None if columns is None else [columns]


@why_state_stays.register
def _paged_state(optimizer: Optimizer) -> str | None:
    """Why a `Rotation`, which trains layers in turns, cannot free this optimizer's state."""
    # bitsandbytes (0.51) allocates paged state outside torch, and has no call that frees it.
    if is_a(optimizer, "Optimizer8bit") and getattr(optimizer, "is_paged", False):
        return (
            "never frees its paged state, so each turn would add to it. Use the same optimizer "
            "without paging, since a rotation keeps state for only one turn."
        )
    return None


@plan_other_keys.register
def _plan_scales(plan: Plan, module: nn.Module, prefix: str, state: dict[str, Any]) -> None:
    """Take a quantised layer's scales out of `state`, and plan to load them after its codes.

    `state` has the saved values under this layer, and `prefix` is what their keys begin with.
    """
    weight: Any = dict(own_parameters(module).items()).get("weight")
    if not _holds_codes(weight):
        return
    name = prefix + "weight"
    scales = _take_scales(state, prefix)
    if weight not in plan.selection:
        return  # its scales are out of `state`, so they do not count as unexpected keys
    if name not in state:
        if scales:
            plan.problems.append(f"The source has the scales of {name!r}, but not its codes.")
        return
    # This is a function that loads the scales, or a string that says why they do not fit.
    finish = _prepare_scales(module, state[name], scales)
    if scales and is_misshapen(weight, state[name]):
        return  # the shape of the codes is reported
    if isinstance(finish, str):
        plan.problems.append(f"{name!r} {finish}")
        state[name] = weight.detach()  # so that the codes are not reported too
    else:
        plan.finishes.append(finish)
    plan.loaded += [prefix + key for key in scales]


def _take_scales(state: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Remove a layer's scales from `state`, and return them by their keys without `prefix`."""
    keys = [key for key in state if _SCALES.fullmatch(key[len(prefix) :])]
    return {key[len(prefix) :]: state.pop(key) for key in keys}


def _prepare_scales(module: Any, codes: Any, saved: dict[str, Any]) -> Callable[[], object] | str:
    """A function that gives a layer the saved scales, or why it cannot take them.

    `codes` is the saved weight, and `saved` has the scales that were saved with it.
    """
    own = _take_scales(module.state_dict(), "")
    # `weight_format` only names the layout of 8-bit codes, so either side may lack it.
    if own.keys() - {"weight_format"} != saved.keys() - {"weight_format"}:
        return (
            f"has the scales {sorted(saved)} in the source, and {sorted(own)} in the model. Load "
            "float weights before quantising, or quantise both in the same way."
        )
    if "SCB" in own:
        return _prepare_8bit_scales(own, saved)
    if not own:  # not quantised yet
        return lambda: None
    return _prepare_4bit_scales(module, codes, saved)


def _prepare_8bit_scales(own: dict[str, Any], saved: dict[str, Any]) -> Callable[[], object] | str:
    """As `_prepare_scales`, for a layer that has one scale for each row. `own` has its scales."""
    if saved.get("weight_format", 0) != 0 or saved["SCB"].shape != own["SCB"].shape:
        return "has scales in another layout in the source. Quantise it again."
    return partial(own["SCB"].copy_, saved["SCB"])


def _prepare_4bit_scales(
    module: Any, codes: Any, saved: dict[str, Any]
) -> Callable[[], object] | str:
    """As `_prepare_scales`, for a layer that has a `quant_state`."""
    weight = module.weight
    if codes.dtype != weight.dtype:
        return f"is packed as {codes.dtype} in the source. Give the model that quant_storage."
    # The layer must not share memory with the source.
    copies = {key: value.clone() for key, value in saved.items()}
    new = weight.quant_state.from_dict(copies, weight.device)
    if new.shape != weight.quant_state.shape:
        return (
            f"has shape {tuple(new.shape)} in the source and {tuple(weight.quant_state.shape)} in "
            "the model. Skip it with exclude=."
        )

    def assign() -> None:
        weight.quant_state = new
        module.quant_state = new
        weight.blocksize = new.blocksize

    return assign
