"""Reentrant checkpointing in a model whose embeddings' output requires no gradient.

It gives a layer's parameters their gradients only if a positional input requires one too. So the
input of the first layer that trains is marked, and the frozen layers before it are not
checkpointed. Where we cannot reach the checkpoint, the model keeps the marks that it came with.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn

from .._hooks._methods import without_overrides
from .._model._code import identifiers
from .._modes import LAYERS_CHECKPOINT, WRAPPERS_CHECKPOINT, replace_for_call
from .._torch._wrappers import is_replica
from ._walk import tensors_in

#: The functions that may run layers without a graph, and run them again in the backward pass.
_RECOMPUTES = re.compile(r"checkpoint(_seq\w*)?|\w*(Checkpoint|Reversible)Function")
_FLAGS = ("gradient_checkpointing", "grad_checkpointing")
#: The attribute of a marked tensor whose gradient nothing needs, not even a checkpoint.
_IDLE = "_freezable_idle"


def is_layer(module: nn.Module) -> bool:
    """Whether it is one of the layers that transformers checkpoints."""
    return any(base.__name__ == "GradientCheckpointingLayer" for base in type(module).__mro__)


def is_reentrant(layer: Any) -> bool:
    """Also true if we cannot tell, as when another library has replaced `forward`."""
    if "forward" in layer.__dict__:
        return True
    return bool(layer.gradient_checkpointing) and _may_be_reentrant(layer, LAYERS_CHECKPOINT)


def _may_be_reentrant(module: nn.Module, attribute: str) -> bool:
    function = without_overrides(getattr(module, attribute, None))
    return getattr(function, "keywords", {}).get("use_reentrant") is not False


def calls_checkpoint(module: nn.Module) -> bool:
    """Whether its own `forward` seems to checkpoint something."""
    names = identifiers(getattr(type(module), "forward", None))
    return any(
        name in (LAYERS_CHECKPOINT, WRAPPERS_CHECKPOINT) or _RECOMPUTES.fullmatch(name)
        for name in names
    )


def needs_marks(module: nn.Module) -> bool:
    """Whether a module for which `calls_checkpoint` is true may now do so reentrantly."""
    flags = [getattr(module, name) for name in _FLAGS if hasattr(module, name)]
    if flags and not any(flags):
        return False
    attribute = WRAPPERS_CHECKPOINT if hasattr(module, WRAPPERS_CHECKPOINT) else LAYERS_CHECKPOINT
    return _may_be_reentrant(module, attribute)


def trains(layer: nn.Module) -> bool:
    """A replica that `DataParallel` has made does not list its parameters."""
    return is_replica(layer) or any(param.requires_grad for param in layer.parameters())


def idle_mark(tensor: Tensor) -> Tensor:
    marked = tensor.detach().requires_grad_()
    setattr(marked, _IDLE, True)
    return marked


def wants_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and not getattr(tensor, _IDLE, False)


def before_layer(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not torch.is_grad_enabled() or not is_reentrant(layer):
        return None
    floats = [i for i, a in enumerate(args) if isinstance(a, Tensor) and a.is_floating_point()]
    if not floats or any(wants_gradient(args[i]) for i in floats):
        return None
    inputs, first = list(args), floats[0]
    if trains(layer) or any(wants_gradient(tensor) for tensor in tensors_in([args, kwargs])):
        inputs[first] = args[first].detach().requires_grad_()
    elif not (layer.training and layer.gradient_checkpointing):
        return None
    elif passes_bias_on(layer):  # it must run as it would have, and is cut off afterwards
        inputs[first] = idle_mark(args[first])
    else:
        replace_for_call(layer, {"gradient_checkpointing": False})
    return tuple(inputs), kwargs


def passes_bias_on(layer: nn.Module) -> bool:
    """True for T5 and its relatives, whose attention has a checkpointing flag of its own."""
    return any("gradient_checkpointing" in vars(m) and not is_layer(m) for m in layer.modules())
