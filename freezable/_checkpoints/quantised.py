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
from .names import parent

_SCALE = re.compile(r"[^.]*(scale|zero)[^.]*")
#: What libraries call the other keys that belong to the codes beside them.
SCALE_NAMES: list[str] = []


def scales_by_codes(state: Mapping[str, Any]) -> dict[str, list[str]]:
    """For each key that holds codes, the keys beside it that give them their meaning."""
    found: dict[str, list[str]] = {}
    for key in state:
        for codes in _codes_of(key, state):
            found.setdefault(codes, []).append(key)
    return found


def _codes_of(key: str, state: Mapping[str, Any]) -> Iterator[str]:
    """The keys of the codes for which this key is a scale, if it is one."""
    module, dot, last = key.rpartition(".")
    if _SCALE.fullmatch(last) or last in SCALE_NAMES:
        for name in (f"{module}{dot}weight", f"{module}{dot}qweight"):
            codes = state.get(name)
            # Codes take one byte, or are packed into int32. Any other weight is not quantised.
            if isinstance(codes, Tensor) and (codes.itemsize == 1 or codes.dtype is torch.int32):
                yield name
    else:  # below the weight's own name, as in `weight.absmax`
        for name in (module, parent(module)):
            if isinstance(state.get(name), Tensor):
                yield name


def parted_from_scales(
    state: Mapping[str, Any], loaded: set[str], kept: Container[str]
) -> Iterator[str]:
    """Report each quantised weight that would end up with scales from another checkpoint.

    `state` has the entries of both the model and the source. `loaded` has the keys that get new
    values, and `kept` those that `allow_mismatched` skips.
    """
    for codes, scales in scales_by_codes(state).items():
        apart = [name for name in scales if (name in loaded) != (codes in loaded)]
        # Scales may load alone, as when only they have trained, unless the source's codes have
        # another shape.
        if apart and (codes in loaded or codes in kept):
            yield (
                f"{codes!r} is quantised, and would not match {listing(apart)}. Load all of "
                "them into a model that is quantised in the same way, or exclude the layer."
            )
