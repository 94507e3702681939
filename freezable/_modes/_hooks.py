"""Forward pre-hooks that give a held module back what eval mode takes away, but not its noise.

Stored pickles name these functions.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from .._internals._wrappers import constant_when_compiled

_REPLACED = "_freezable_replaced"

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def let_cudnn_run_backward(rnn: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """cuDNN has no backward pass in eval mode. Training mode without dropout computes the same."""
    if not rnn.training and _gradients_pass(args, kwargs):
        _replace_for_call(rnn, {"dropout": 0.0, "training": True})


def keep_attention_finite(
    attention: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    """The inference kernel gives NaN where all keys are masked. It is not used with float masks.

    The mere presence of a hook keeps a `TransformerEncoderLayer` from its own such kernel.
    """
    query = args[0] if args else kwargs.get("query")

    def additive(mask: Any) -> Any:
        if isinstance(query, Tensor) and isinstance(mask, Tensor) and mask.dtype == torch.bool:
            return torch.zeros_like(mask, dtype=query.dtype).masked_fill_(mask, -torch.inf)
        return mask

    if attention.training or type(attention).forward is not nn.MultiheadAttention.forward:
        return args, kwargs
    return tuple(additive(arg) for arg in args), {k: additive(v) for k, v in kwargs.items()}


def keep_checkpointing(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A Hugging Face layer checkpoints only in training mode, so it is in it until it has begun."""
    if layer.training or not layer.gradient_checkpointing or not _gradients_pass(args, kwargs):
        return
    # Older releases decide in `__call__`, before any hook. A cache would be written to twice.
    if type(layer).__call__ is not nn.Module.__call__ or any(
        _is_cache(value) for value in [*args, *kwargs.values()]
    ):
        return

    def checkpoint(*args: Any, **kwargs: Any) -> Any:
        put_back(layer)
        return layer._gradient_checkpointing_func(*args, **kwargs)

    _replace_for_call(layer, {"_gradient_checkpointing_func": checkpoint, "training": True})


def keep_cache_off(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """A Hugging Face model that checkpoints goes without a cache, but only in training mode."""
    checkpoints = getattr(model, "gradient_checkpointing", False) and torch.is_grad_enabled()
    if checkpoints and _takes_use_cache(type(model), len(args)):
        return args, {**kwargs, "use_cache": False}
    return args, kwargs


@constant_when_compiled
def _takes_use_cache(cls: type[nn.Module], positional: int) -> bool:
    return "use_cache" in list(inspect.signature(cls.forward).parameters)[1 + positional :]


def _is_cache(value: object) -> bool:
    return hasattr(value, "get_seq_length")


def _gradients_pass(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    pending = [*args, *kwargs.values()] if torch.is_grad_enabled() else []
    while pending:
        value = pending.pop()
        if isinstance(value, (tuple, list)):
            pending += list(value)
        elif isinstance(value, Tensor) and value.requires_grad:
            return True
    return False


def _replace_for_call(module: nn.Module, attributes: dict[str, Any]) -> None:
    setattr(module, _REPLACED, [(name, getattr(module, name)) for name in attributes])
    for name, value in attributes.items():
        setattr(module, name, value)


def put_back(module: nn.Module, *_: object) -> None:
    """The forward hook that ends `_replace_for_call`."""
    if replaced := getattr(module, _REPLACED, None):
        for name, value in replaced[::-1]:
            setattr(module, name, value)
        setattr(module, _REPLACED, None)
