"""Forward pre-hooks that restore what eval mode takes from a held module, other than its noise.

torch's quantisation moves hooks to its own layers, and then calls them without keyword arguments.
"""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch.hooks import HOLD_HOOKS, has_hooks
from ..._torch.private.modules import hook_entries
from .for_call import gradients_pass, is_in_call, put_back, replace_for_call
from .hold import HOLD
from .source import reads_mode

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def let_cudnn_run_backward(rnn: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> None:
    """cuDNN has no backward pass in eval mode. Training mode without dropout computes the same."""
    in_eval = not rnn.training or is_in_call(rnn)
    # A subclass may draw noise of its own, and a quantised layer may have got our hook.
    is_plain = isinstance(rnn, nn.RNNBase) and not reads_mode(type(rnn))
    if in_eval and is_plain and gradients_pass(args, kwargs):
        replace_for_call(rnn, {"dropout": 0.0, "training": True})


def keep_attention_finite(
    attention: nn.Module, args: tuple[Any, ...], kwargs: Any = None
) -> Arguments | None:
    """The inference kernel gives NaN where all keys are masked. It is not used with float masks.

    The mere presence of a hook keeps a `TransformerEncoderLayer` from its own such kernel.
    """
    if attention.training or type(attention).forward is not nn.MultiheadAttention.forward:
        return None
    query = args[0] if args else kwargs["query"]

    def additive(mask: Any) -> Any:
        if isinstance(mask, Tensor) and mask.dtype == torch.bool:
            return torch.zeros_like(mask, dtype=query.dtype).masked_fill_(mask, -torch.inf)
        return mask

    return tuple(additive(arg) for arg in args), {k: additive(v) for k, v in kwargs.items()}


def let_gradients_pass(module: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> None:
    """A quantiser passes gradients only in training mode, which a frozen network may need too."""
    if (not module.training or is_in_call(module)) and gradients_pass(args, kwargs):
        replace_for_call(module, {"training": True})


def was_asked_for(module: nn.Module, mode: bool) -> bool:
    """Whether a freeze holds this module, and the latest `train()` or `eval()` was for `mode`."""
    hold = getattr(module, HOLD, None)
    return getattr(hold, "lasting", False) and getattr(hold, "requested", None) is mode


_HOOK_DICTS = tuple(hook_entries(before=True, after=True, with_kwargs=False))


def open_fused_kernel(encoder: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> None:
    """Give a frozen `TransformerEncoder` torch's inference paths only when it is evaluated.

    One path turns padded positions into zeros. The other is a fused kernel, which the layers avoid
    while their attention has our hook. So that hook is taken off for one call at a time, where the
    kernel computes what training mode would.
    """
    if torch.compiler.is_compiling():
        return
    close_fused_kernel(encoder)  # a Ctrl-C may have left it open
    if torch.is_grad_enabled() or not was_asked_for(encoder, False):
        if getattr(getattr(encoder, HOLD, None), "lasting", False):
            replace_for_call(encoder, {"use_nested_tensor": False})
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
    for part in () if torch.compiler.is_compiling() else [encoder, *_attention_in(encoder)]:
        put_back(part)


def _attention_in(encoder: nn.Module) -> list[nn.Module]:
    return [part for part in encoder.modules() if type(part) is nn.MultiheadAttention]


def _others(module: nn.Module, name: str) -> OrderedDict[int, Any]:
    return OrderedDict(item for item in getattr(module, name).items() if item[0] != HOLD_HOOKS)


def _is_plain(padding: Tensor | None) -> bool:
    """The kernel reads a float mask as a boolean one, and gives NaN where all is padding."""
    return padding is None or (padding.dtype == torch.bool and not padding.all(-1).any())
