"""Forward pre-hooks that restore what eval mode takes from a held module, other than its noise.

A *held* module is one that a freeze keeps in eval mode, whatever `train()` asks for.

torch's quantisation moves hooks to its own layers, and then calls them without keyword arguments.
"""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch.hooks import HOLD_HOOKS_KEY, has_hooks
from ..._torch.private.modules import entries_for_hook_dicts
from .for_call import (
    any_input_needs_grad,
    has_replaced_attributes,
    replace_for_call,
    restore_attributes,
)
from .hold import HOLD
from .source import reads_training_flag

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def let_cudnn_run_backward(rnn: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> None:
    """Run an RNN in training mode without dropout for this call, if an input needs a gradient.

    The output is the same as in eval mode, but cuDNN refuses a backward pass after eval mode.
    """
    # torch's quantisation may have moved our hook to another class, and a subclass that reads
    # `training` may draw noise of its own.
    is_plain_rnn = isinstance(rnn, nn.RNNBase) and not reads_training_flag(type(rnn))
    if is_plain_rnn and _is_in_eval_apart_from_our_hook(rnn) and any_input_needs_grad(args, kwargs):
        replace_for_call(rnn, {"dropout": 0.0, "training": True})


def _is_in_eval_apart_from_our_hook(module: nn.Module) -> bool:
    """Whether the module is in eval mode, or in training mode only because our hook has set that.

    The second case arises while another thread is calling the module. This thread must then call
    `replace_for_call` too, or `training` would be switched off as soon as the other call ends.
    """
    return not module.training or has_replaced_attributes(module)


def keep_attention_finite(
    attention: nn.Module, args: tuple[Any, ...], kwargs: Any = None
) -> Arguments | None:
    """Turn boolean masks into float ones, so that attention avoids torch's inference kernel.

    That kernel gives NaN where all keys are masked, and torch does not use it with a float mask.

    A `TransformerEncoderLayer` has a fused kernel with the same fault. The layer avoids its kernel
    if any child has a hook, so the mere presence of this hook protects the layer too.
    """
    # Training mode avoids that kernel anyway, and we know only the arguments of torch's `forward`.
    if attention.training or type(attention).forward is not nn.MultiheadAttention.forward:
        return None
    # `kwargs` is None only on a layer from torch's quantisation, which has its own `forward`.
    query = args[0] if args else kwargs["query"]

    def additive(mask: Any) -> Any:
        if isinstance(mask, Tensor) and mask.dtype == torch.bool:
            return torch.zeros_like(mask, dtype=query.dtype).masked_fill_(mask, -torch.inf)
        return mask

    new_args = tuple(additive(value) for value in args)
    new_kwargs = {name: additive(value) for name, value in kwargs.items()}
    return new_args, new_kwargs


def let_gradients_pass(module: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> None:
    """Run the module in training mode for this call, if a backward pass may go through it.

    This is for quantisers, which pass gradients to their inputs only in training mode.
    """
    if _is_in_eval_apart_from_our_hook(module) and any_input_needs_grad(args, kwargs):
        replace_for_call(module, {"training": True})


def is_held_in_training(module: nn.Module) -> bool:
    """Whether a freeze holds this module, though the user's latest call was `train()`."""
    return _has_lasting_hold(module) and getattr(module, HOLD).last_requested_mode is True


def is_held_in_evaluation(module: nn.Module) -> bool:
    """Whether a freeze holds this module, and the user's latest call was `eval()` anyway."""
    return _has_lasting_hold(module) and getattr(module, HOLD).last_requested_mode is False


def _has_lasting_hold(module: nn.Module) -> bool:
    """Whether the module stays held once all `as_frozen()` blocks have ended."""
    hold = getattr(module, HOLD, None)  # compiled code would not notice a new key in `__dict__`
    return getattr(hold, "is_lasting", False)


#: The attributes in which a module keeps its forward hooks, such as "_forward_pre_hooks".
_HOOK_DICT_NAMES = tuple(entries_for_hook_dicts(before=True, after=True, with_kwargs=False))


def choose_inference_paths(encoder: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> None:
    """Let a frozen `TransformerEncoder` take torch's two inference paths only in an evaluation.

    An *evaluation* is a call without gradients, after the user has called `eval()`. A freeze puts
    the encoder in eval mode, so torch could take these paths during training too, where they can
    change the encoder's output.

    - One path is a fused kernel, which our hook on each attention blocks. In an evaluation we take
      those hooks off, provided that the kernel gives the right result.
    - The other path uses nested tensors, which turn padded positions into zeros. Our hooks do not
      block that path, so outside an evaluation we switch it off.
    """
    restore_inference_paths(encoder)  # a Ctrl-C may have kept the last call from cleaning up
    is_being_evaluated = not torch.is_grad_enabled() and is_held_in_evaluation(encoder)
    if is_being_evaluated:
        # A compiler cannot trace the test of the arguments, so in compiled code the hooks stay on.
        is_eager = not torch.compiler.is_compiling()
        if is_eager and _fused_kernel_computes_the_same(encoder, args, kwargs or {}):
            _allow_fused_kernel_for_call(encoder)
    elif _has_lasting_hold(encoder):  # it is frozen, and this call is not an evaluation
        replace_for_call(encoder, {"use_nested_tensor": False})


def _fused_kernel_computes_the_same(
    encoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> bool:
    """Whether, for this call, the kernel gives what the layers' own code would."""
    arguments = dict(zip(("src", "mask", "src_key_padding_mask"), args)) | kwargs
    padding = arguments.get("src_key_padding_mask")
    # The kernel may misread an attention mask, such as one of floats, so any `mask` rules it out.
    if arguments.get("mask") is not None or not _kernel_can_take(padding):
        return False
    # The kernel reads the weights directly, so it would skip an adapter or a subclass's code.
    return all(type(part).__module__.startswith("torch.nn.modules.") for part in encoder.modules())


def _allow_fused_kernel_for_call(encoder: nn.Module) -> None:
    """Take our hook off each attention for this call, as a layer with hooks avoids the kernel."""
    for attention in _attention_in(encoder):
        if has_hooks(attention, HOLD_HOOKS_KEY):
            dicts = {name: _without_our_hook(getattr(attention, name)) for name in _HOOK_DICT_NAMES}
            replace_for_call(attention, dicts)


def restore_inference_paths(encoder: nn.Module, *_: object) -> None:
    """Undo `choose_inference_paths` after the call."""
    restore_attributes(encoder)
    if torch.compiler.is_compiling():  # in compiled code, no attention has had its hook taken off
        return
    for attention in _attention_in(encoder):
        restore_attributes(attention)


def _attention_in(encoder: nn.Module) -> list[nn.Module]:
    return [part for part in encoder.modules() if type(part) is nn.MultiheadAttention]


def _without_our_hook(hooks: dict[int, Any]) -> OrderedDict[int, Any]:
    return OrderedDict((key, hook) for key, hook in hooks.items() if key != HOLD_HOOKS_KEY)


def _kernel_can_take(padding: Tensor | None) -> bool:
    """Whether the fused kernel handles this padding mask correctly.

    The kernel reads a float mask as a boolean one, and gives NaN for a sample that is all padding.
    """
    return padding is None or (padding.dtype == torch.bool and not padding.all(-1).any())
