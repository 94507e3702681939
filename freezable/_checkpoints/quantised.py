"""Keeping a quantised weight together with its scales.

A quantised weight is stored as *codes*, small numbers that mean nothing without their scales. The
two often have separate keys, such as `weight` and `weight_scale`. Saving or loading one without the
other would give wrong weights and no error.
"""

import re
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._errors import listing
from .names import parent_path

_SCALE = re.compile(r"[^.]*(scale|zero)[^.]*")
#: Further names of keys that belong to the codes beside them, such as bitsandbytes' "SCB".
SCALE_NAMES: list[str] = []


def scales_by_codes(state: Mapping[str, Any]) -> dict[str, list[str]]:
    """For the key of each quantised weight in `state`, the keys of that weight's scales.

    A key counts as a scale in two cases. It may be named like a scale and lie beside the codes,
    which gives {"fc.weight": ["fc.weight_scale"]}. Or it may have any other name and lie under the
    key of the codes, which gives {"fc.weight": ["fc.weight.absmax"]}.
    """
    found: dict[str, list[str]] = {}
    for key in state:
        if _is_named_like_scale(key):
            codes_keys = _codes_beside(key, state)
        else:
            codes_keys = _codes_above(key, state)
        for codes in codes_keys:
            found.setdefault(codes, []).append(key)
    return found


def _is_named_like_scale(key: str) -> bool:
    last_part = key.rpartition(".")[2]
    return bool(_SCALE.fullmatch(last_part)) or last_part in SCALE_NAMES


def _codes_beside(key: str, state: Mapping[str, Any]) -> list[str]:
    """The keys of the quantised weights in the same module: "fc.weight" for "fc.weight_scale"."""
    module_path, dot, _ = key.rpartition(".")
    weight_keys = [f"{module_path}{dot}{name}" for name in ("weight", "qweight")]
    return [weight_key for weight_key in weight_keys if _can_be_codes(state.get(weight_key))]


def _can_be_codes(value: object) -> bool:
    """Whether a weight has a dtype in which codes are stored: one byte, or packed into int32."""
    return isinstance(value, Tensor) and (value.itemsize == 1 or value.dtype is torch.int32)


def _codes_above(key: str, state: Mapping[str, Any]) -> list[str]:
    """The keys of the tensors one or two levels above: "fc.weight" for "fc.weight.absmax".

    bitsandbytes saves 4-bit scales in this way, and its "fc.weight.quant_state.bitsandbytes__nf4"
    lies two levels down. Above an ordinary key there are only modules, which `state` has no tensor
    for, so the result is then empty.
    """
    parent = parent_path(key)
    return [path for path in (parent, parent_path(parent)) if isinstance(state.get(path), Tensor)]


def problems_with_scales(
    state: Mapping[str, Any], loaded: Container[str], mismatched: Container[str]
) -> Iterator[str]:
    """A message for each quantised weight that would end up with scales from another checkpoint.

    `state` has the entries of both the model and the source. `loaded` has the keys that get new
    values, and `mismatched` has the keys that `allow_mismatched` skips for their shape.
    """
    for codes, scales in scales_by_codes(state).items():
        if codes in loaded:  # new codes need all their new scales
            wrong_scales = [scale for scale in scales if scale not in loaded]
        elif codes in mismatched:  # the source's scales are for codes of another shape
            wrong_scales = [scale for scale in scales if scale in loaded]
        else:  # scales may load alone, as when only they have trained
            wrong_scales = []
        if wrong_scales:
            yield (
                f"{codes!r} is quantised, and would not match {listing(wrong_scales)}. Load all of "
                "them into a model that is quantised in the same way, or exclude the layer."
            )
