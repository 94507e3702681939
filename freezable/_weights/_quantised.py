"""Quantised weights whose codes and scales have keys of their own, and must stay together."""

import re
from collections.abc import Callable, Container, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import listing
from .._model._tree import own_parameters, present
from ._names import parent

_BITSANDBYTES = re.compile(r"weight\..*|SCB|weight_format")
_SCALE = re.compile(r"[^.]*(scale|zero)[^.]*")


def scales_by_codes(state: Mapping[str, Any]) -> dict[str, list[str]]:
    """For each key that holds codes, the keys beside it that give them their meaning."""
    found: dict[str, list[str]] = {}
    for key in state:
        for codes in _codes_of(key, state):
            found.setdefault(codes, []).append(key)
    return found


def _codes_of(key: str, state: Mapping[str, Any]) -> Iterator[str]:
    module, dot, last = key.rpartition(".")
    if _SCALE.fullmatch(last) or last in ("SCB", "weight_format"):
        for name in (f"{module}{dot}weight", f"{module}{dot}qweight"):
            codes = state.get(name)
            if isinstance(codes, Tensor) and (codes.itemsize == 1 or codes.dtype is torch.int32):
                yield name
    else:  # below the weight's own name, as in `weight.absmax`
        yield from (
            name for name in (module, parent(module)) if isinstance(state.get(name), Tensor)
        )


def without_scales(
    state: Mapping[str, Any], loaded: set[str], kept: Container[str]
) -> Iterator[str]:
    """Report each quantised weight that would end up with scales from another checkpoint."""
    for codes, scales in scales_by_codes(state).items():
        apart = [name for name in scales if (name in loaded) != (codes in loaded)]
        if apart and (codes in loaded or codes in kept):
            yield (
                f"{codes!r} is quantised, and would not match {listing(apart)}. Load all of "
                "them into a model that is quantised in the same way, or exclude the layer."
            )


def keeps_scales_aside(module: nn.Module) -> bool:
    """Whether this is a layer of bitsandbytes, whose scales are neither parameters nor buffers."""
    weight = present(own_parameters(module)).get("weight")
    return type(weight) is not nn.Parameter and (
        hasattr(weight, "quant_state") or hasattr(weight, "SCB")
    )


def take_scales(state: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Move such a layer's scales out of `state`."""
    keys = [key for key in state if _BITSANDBYTES.fullmatch(key[len(prefix) :])]
    return {key[len(prefix) :]: state.pop(key) for key in keys}


def prepare_scales(module: Any, codes: Any, saved: dict[str, Any]) -> Callable[[], object] | str:
    """A function that gives such a layer the saved scales, or why it cannot take them."""
    own = take_scales(module.state_dict(), "")
    if own.keys() - {"weight_format"} != saved.keys() - {"weight_format"}:
        return (
            f"has the scales {sorted(saved)} in the source, and {sorted(own)} in the model. Load "
            "float weights before quantising, or quantise both in the same way."
        )
    if "SCB" in own:
        if saved.get("weight_format", 0) != 0 or saved["SCB"].shape != own["SCB"].shape:
            return "has scales in another layout in the source. Quantise it again."
        return partial(own["SCB"].copy_, saved["SCB"])
    if not own:  # not quantised yet
        return lambda: None
    weight = module.weight
    if codes.dtype != weight.dtype:
        return f"is packed as {codes.dtype} in the source. Give the model that quant_storage."
    new = weight.quant_state.from_dict({k: v.clone() for k, v in saved.items()}, weight.device)
    if new.shape != weight.quant_state.shape:
        return (
            f"has shape {tuple(new.shape)} in the source and {tuple(weight.quant_state.shape)} in "
            "the model. Skip it with exclude=."
        )

    def assign() -> None:
        weight.quant_state = module.quant_state = new
        weight.blocksize = new.blocksize

    return assign
