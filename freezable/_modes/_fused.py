"""Letting a held `TransformerEncoder` use torch's fused kernel after `eval()`.

Its layers avoid that kernel while their attention has our hook. The hook has to outlast `eval()`,
because Lightning goes back to training without a call. So it is taken off for one call at a time,
and only for calls in which the kernel computes what training mode would.
"""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from .._hooks._forward import HOLD_HOOKS, has_hooks
from .._torch._hooks import hook_entries
from ._repairs import put_back, replace_for_call, was_asked_for

_HOOK_DICTS = tuple(hook_entries(print, print, False))


def open_fused_kernel(encoder: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> None:
    if torch.compiler.is_compiling():
        return
    close_fused_kernel(encoder)  # a Ctrl-C may have left it open
    if torch.is_grad_enabled() or not was_asked_for(encoder, False):
        return
    arguments = dict(zip(("src", "mask", "src_key_padding_mask"), args)) | (kwargs or {})
    if arguments.get("mask") is not None or not _is_plain(arguments.get("src_key_padding_mask")):
        return
    # The kernel reads the weights directly, so it would skip an adapter or a subclass's code.
    parts = list(encoder.modules())
    if all(type(part).__module__.startswith("torch.nn.modules.") for part in parts):
        for attention in _attention_in(encoder):
            if has_hooks(attention, HOLD_HOOKS):
                replace_for_call(
                    attention, {name: _others(attention, name) for name in _HOOK_DICTS}
                )


def close_fused_kernel(encoder: nn.Module, *_: object) -> None:
    for attention in () if torch.compiler.is_compiling() else _attention_in(encoder):
        put_back(attention)


def _attention_in(encoder: nn.Module) -> list[nn.Module]:
    return [part for part in encoder.modules() if type(part) is nn.MultiheadAttention]


def _others(module: nn.Module, name: str) -> OrderedDict[int, Any]:
    return OrderedDict(item for item in getattr(module, name).items() if item[0] != HOLD_HOOKS)


def _is_plain(padding: Tensor | None) -> bool:
    """The kernel reads a float mask as a boolean one, and gives NaN where all is padding."""
    return padding is None or (padding.dtype == torch.bool and not padding.all(-1).any())
