"""Forward pre-hooks that restore what eval mode takes from a held module, other than its noise.

torch's quantisation moves hooks to its own layers, and then calls them without keyword arguments.
"""

import inspect
import threading
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .._model._code import identifiers
from .._state._hold import HOLD
from .._state._lock import LOCK
from .._torch._compiler import constant_when_compiled

_REPLACED = "_freezable_replaced"

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def let_cudnn_run_backward(rnn: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> None:
    """cuDNN has no backward pass in eval mode. Training mode without dropout computes the same."""
    in_eval = not rnn.training or is_in_call(rnn)
    if in_eval and _is_plain_rnn(type(rnn)) and _gradients_pass(args, kwargs):
        replace_for_call(rnn, {"dropout": 0.0, "training": True})


@constant_when_compiled
def _is_plain_rnn(cls: type[nn.Module]) -> bool:
    """False for a subclass that reads `training`, and for a quantised layer that got our hook."""
    own = [base for base in cls.__mro__ if base.__module__ != nn.RNNBase.__module__]
    return issubclass(cls, nn.RNNBase) and not any(
        "training" in identifiers(vars(base).get("forward")) for base in own
    )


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


def keep_checkpointing(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A Hugging Face layer checkpoints only in training mode, so it is in it until then."""
    if layer.training or not layer.gradient_checkpointing or not _gradients_pass(args, kwargs):
        return
    # Older releases of transformers decide in `__call__`, before any hook runs. With a cache, the
    # recomputation would add each token to it a second time.
    if type(layer).__call__ is not nn.Module.__call__ or _has_cache(args, kwargs):
        return
    options = getattr(layer._gradient_checkpointing_func, "keywords", {})
    if was_asked_for(layer, False) and options.get("use_reentrant"):
        return  # after `eval()` the caller may use `autograd.grad`, which this kind forbids

    def checkpoint(*args: Any, **kwargs: Any) -> Any:
        put_back(layer)
        return layer._gradient_checkpointing_func(*args, **kwargs)

    replace_for_call(layer, {"_gradient_checkpointing_func": checkpoint, "training": True})


def let_gradients_pass(module: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> None:
    """A quantiser passes gradients only in training mode, which a frozen network may need too."""
    if (not module.training or is_in_call(module)) and _gradients_pass(args, kwargs or {}):
        replace_for_call(module, {"training": True})


def prepare_for_backward(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments | None:
    """Give a held Hugging Face model the kernels and the cache setting of training mode."""
    # A compiler cannot trace a change of kernels.
    if not torch.compiler.is_compiling() and getattr(model, "use_kernels", False):
        _fit_kernels(model, _gradients_pass(args, kwargs))
    return keep_cache_off(model, args, kwargs)


def _fit_kernels(model: Any, gradients_pass: bool) -> None:
    """Eval mode picks kernels for inference, which may have no backward pass.

    A change is slow, and a checkpointed layer must be recomputed with the kernels that it first ran
    with. So those for training stay until a call without gradients that comes after `eval()`.
    """
    mode: Any = getattr(model, "kernels_mode", None)
    if mode is None:
        return
    for_training = type(mode).TRAINING in mode
    if gradients_pass and not for_training:
        model.kernels_mode = type(mode).TRAINING
    elif for_training and not torch.is_grad_enabled() and was_asked_for(model, False):
        model.kernels_mode = type(mode).INFERENCE


def keep_cache_off(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    """Switch off the cache of a held Hugging Face model that checkpoints, as training mode does.

    The model may also be generating text, which needs the cache. A call of `train()` is one sign
    that it is not, and inputs that need gradients are another. It takes both signs to overrule
    `use_cache=True`, which some models pass to their own parts.
    """
    if not torch.is_grad_enabled() or not _takes_use_cache(type(model), len(args)):
        return None
    signs = [was_asked_for(model, True), _gradients_pass(args, kwargs)]
    trains = all(signs) if kwargs.get("use_cache") else any(signs)
    checkpoints = [getattr(m, "gradient_checkpointing", False) for m in [model, *model.children()]]
    if trains and any(checkpoints) and not _has_cache(args, kwargs):
        return args, {**kwargs, "use_cache": False}
    return None


@constant_when_compiled
def _takes_use_cache(cls: type[nn.Module], positional: int) -> bool:
    return "use_cache" in list(inspect.signature(cls.forward).parameters)[1 + positional :]


def was_asked_for(module: nn.Module, mode: bool) -> bool:
    """Whether the latest `train()` or `eval()` on a held module asked for this mode.

    That is only a hint, because Lightning returns to training after `eval()` without any call.
    """
    hold = getattr(module, HOLD, None)
    return getattr(hold, "lasting", False) and getattr(hold, "requested", None) is mode


def _has_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(hasattr(value, "get_seq_length") for value in [*args, *kwargs.values()])


def _gradients_pass(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    pending = [*args, *kwargs.values()] if torch.is_grad_enabled() else []
    while pending:
        value = pending.pop()
        if isinstance(value, (tuple, list)):
            pending += list(value)
        elif isinstance(value, Tensor) and value.requires_grad:
            return True
    return False


def replace_for_call(module: nn.Module, attributes: dict[str, Any]) -> None:
    """Set attributes for one forward pass. The originals return when no thread is in one."""
    lock, thread = _lock_and_thread()
    with lock:
        originals, threads = getattr(module, _REPLACED, None) or (None, ())
        originals = originals or [(name, getattr(module, name)) for name in attributes]
        setattr(module, _REPLACED, (originals, (*threads, thread)))
        for name, value in attributes.items():
            setattr(module, name, value)


def is_in_call(module: nn.Module) -> bool:
    """Whether `replace_for_call` is in force."""
    return getattr(module, _REPLACED, None) is not None


def put_back(module: nn.Module, *_: object, for_all: bool = False) -> None:
    """The forward hook that ends `replace_for_call`. torch does not run it after a Ctrl-C."""
    if module.__dict__.get(_REPLACED) is None and not torch.compiler.is_compiling():
        return
    lock, thread = _lock_and_thread()
    with lock:
        originals, threads = getattr(module, _REPLACED, None) or ([], ())
        others = () if for_all else tuple(other for other in threads if other != thread)
        for name, value in [] if others else originals[::-1]:
            setattr(module, name, value)
        if originals:
            setattr(module, _REPLACED, (originals, others) if others else None)
        if not others and not torch.compiler.is_compiling():
            module.__dict__.pop(_REPLACED, None)


def _lock_and_thread() -> tuple[Any, int]:
    return (nullcontext(), 0) if torch.compiler.is_compiling() else (LOCK, threading.get_ident())
