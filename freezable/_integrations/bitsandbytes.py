"""bitsandbytes: weights that hold codes, with scales that are neither parameters nor buffers.

A quantised layer's `weight` has integer codes, and scales turn the codes into floats. The scales
are attributes of the weight: `quant_state` for 4 bits, and `SCB` for 8. A state dict has the scales
under keys of their own, and loading has to replace the codes and the scales together.
"""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .._checkpoints.plan import Plan, take_library_keys
from .._checkpoints.quantised import SCALE_NAMES
from .._checkpoints.values import is_misshapen
from .._core.eval_mode.policies import NEVER_HELD, register_policy
from .._inspection.measure.extension_points import quantisation_scales_of
from .._inspection.measure.flops import FORMULAS, matrix_product
from .._memory.cache.extension_points import scratch_tensors_of
from .._memory.precision.rounding import PACKAGES_ROUNDING_TO_NEAREST
from .._schedules.rotation import why_state_cannot_be_freed
from .._torch.extension_points import is_a
from .._torch.tensors import is_quantised, tensors_in, whole_size
from .._torch.tree import own_parameters

#: The keys of the scales in a layer's state dict.
_SCALE_KEY = re.compile(r"weight\..*|SCB|weight_format")

PACKAGES_ROUNDING_TO_NEAREST.add("bitsandbytes")
SCALE_NAMES.extend(["SCB", "weight_format"])
# On some CPUs, this layer repacks its weight in eval mode for a kernel that has no backward pass.
register_policy("bitsandbytes", "Linear4bit", NEVER_HELD)
FORMULAS["bitsandbytes::gemm_4bit"] = matrix_product
FORMULAS["bitsandbytes::int8_scaled_mm"] = matrix_product


@is_quantised.register
def _holds_codes(tensor: object) -> bool | None:
    """True for a 4-bit or 8-bit weight of bitsandbytes, and None for anything else."""
    if hasattr(tensor, "quant_state") or hasattr(tensor, "SCB"):
        return True
    return None  # another library may have quantised the tensor


@whole_size.register
def _unpacked_size(param: Tensor) -> int | None:
    """How many weights a 4-bit parameter stands for. It packs two codes into each byte."""
    state = getattr(param, "quant_state", None)
    return math.prod(state.shape) if state else None


@quantisation_scales_of.register
def _scale_tensors(param: Tensor) -> list[Tensor]:
    """The tensors in which an 8-bit or 4-bit weight keeps its scales. Other weights have none."""
    state = getattr(param, "quant_state", None)
    nested_state = getattr(state, "state2", None)  # the scales may be quantised in turn
    candidates = [
        getattr(param, "SCB", None),
        getattr(state, "absmax", None),
        getattr(nested_state, "absmax", None),
    ]
    return tensors_in(candidates)


@scratch_tensors_of.register
def _outlier_columns(module: Any) -> list[Tensor] | None:
    """The indices of the input's outlier columns, which an 8-bit layer keeps from its last call.

    The output cache refuses a call that leaves a tensor behind, since a cache hit would not make
    that tensor. Nothing reads these indices again, so this tells the cache to overlook them.
    """
    if not is_a(module, "Linear8bitLt"):
        return None
    columns = getattr(module.state, "idx", None)
    return None if columns is None else [columns]


@why_state_cannot_be_freed.register
def _why_paged_state_stays(optimizer: Optimizer) -> str | None:
    """Why a `Rotation`, which trains layers in turns, cannot free this optimizer's state."""
    # bitsandbytes (0.51) allocates paged state outside torch, and has no call that frees it.
    if is_a(optimizer, "Optimizer8bit") and getattr(optimizer, "is_paged", False):
        return (
            "never frees its paged state, so each turn would add to it. Use the same optimizer "
            "without paging, since a rotation keeps state for only one turn."
        )
    return None


class _ScalesDoNotFit(Exception):
    """A layer cannot take the saved scales. The message is a sentence that lacks its subject."""


@take_library_keys.register
def _plan_scales(plan: Plan, module: nn.Module, prefix: str, state: dict[str, Any]) -> None:
    """Take a quantised layer's scales out of `state`, and plan to load them after its codes.

    `state` has the saved values under this layer, and `prefix` is what their keys begin with.
    `plan` collects the steps and the problems of a load. After this call, `plan` itself checks and
    loads the codes, and reports any key that is left in `state` as unexpected.
    """
    weight = _quantised_weight_of(module)
    if weight is None:
        return
    scales = _pop_scales(state, prefix)
    if weight not in plan.selection:  # the user does not want to load this layer
        return
    codes_key = prefix + "weight"
    if codes_key not in state:
        if scales:
            plan.problems.append(f"The source has the scales of {codes_key!r}, but not its codes.")
        return
    # `plan` will report codes of the wrong shape, and one report is enough. But a saved weight with
    # no scales goes on to `_scale_loader`, whose message says that the scales are missing.
    if scales and is_misshapen(weight, state[codes_key]):
        return
    try:
        plan.after_copies.append(_scale_loader(module, state[codes_key], scales))
    except _ScalesDoNotFit as reason:
        plan.problems.append(f"{codes_key!r} {reason}")
        # Replace the saved codes with the layer's own, which always fit. Otherwise `plan` might
        # report this layer a second time, for its codes.
        state[codes_key] = weight.detach()
    # Scales that do not fit are listed too. That does no harm, since the whole load then fails.
    plan.loaded += [prefix + key for key in scales]


def _quantised_weight_of(module: nn.Module) -> Tensor | None:
    """The module's own `weight` if that is a 4-bit or 8-bit weight of bitsandbytes, else None."""
    params = dict(own_parameters(module).items())  # a scripted module's table has no `get`
    weight: Any = params.get("weight")
    return weight if _holds_codes(weight) else None


def _pop_scales(state: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Remove a layer's scales from `state`, and return them by their keys without `prefix`."""
    keys = [key for key in state if _SCALE_KEY.fullmatch(key[len(prefix) :])]
    return {key[len(prefix) :]: state.pop(key) for key in keys}


def _scale_loader(module: Any, codes: Any, saved: dict[str, Any]) -> Callable[[], object]:
    """A function that gives a layer the saved scales.

    `codes` is the saved weight, and `saved` has the scales that were saved with the codes. This
    raises `_ScalesDoNotFit` if the layer cannot take the scales.
    """
    own = _pop_scales(module.state_dict(), prefix="")
    # `weight_format` only names the layout of 8-bit codes, so either side may lack it.
    if own.keys() - {"weight_format"} != saved.keys() - {"weight_format"}:
        raise _ScalesDoNotFit(
            f"has the scales {sorted(saved)} in the source, and {sorted(own)} in the model. Load "
            "float weights before quantising, or quantise both in the same way."
        )
    if not own:  # the layer is not quantised yet, so there is nothing to load
        return lambda: None
    if "SCB" in own:
        return _8bit_scale_loader(own["SCB"], saved)
    return _4bit_scale_loader(module, codes, saved)


def _8bit_scale_loader(row_scales: Tensor, saved: dict[str, Any]) -> Callable[[], object]:
    """A function that copies the saved scales into `row_scales`, which is an 8-bit layer's SCB."""
    is_row_major = saved.get("weight_format", 0) == 0
    if not is_row_major or saved["SCB"].shape != row_scales.shape:
        raise _ScalesDoNotFit("has scales in another layout in the source. Quantise it again.")
    return partial(row_scales.copy_, saved["SCB"])


def _4bit_scale_loader(module: Any, codes: Any, saved: dict[str, Any]) -> Callable[[], object]:
    """A function that gives a 4-bit layer a new `quant_state`, made from the saved scales."""
    weight = module.weight
    if codes.dtype != weight.dtype:
        raise _ScalesDoNotFit(
            f"is packed as {codes.dtype} in the source. Give the model that quant_storage."
        )
    # The layer must not share memory with the source.
    copies = {key: value.clone() for key, value in saved.items()}
    new = weight.quant_state.from_dict(copies, weight.device)
    if new.shape != weight.quant_state.shape:
        raise _ScalesDoNotFit(
            f"has shape {tuple(new.shape)} in the source and {tuple(weight.quant_state.shape)} in "
            "the model. Skip it with exclude=."
        )

    def assign() -> None:
        weight.quant_state = new
        module.quant_state = new  # the layer's spare, for when FSDP strips the weight's attributes
        weight.blocksize = new.blocksize  # the source may have been quantised with another size

    return assign
