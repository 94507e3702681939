"""torch's wrappers around modules, and its compiler."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

F = TypeVar("F", bound=Callable[..., Any])

#: Under which name each wrapper keeps its module.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "DeepSpeedEngine": "module",
}
WRAPPER_NAMES = tuple(set(_WRAPPERS.values()))


def wrapped_name(cls: type) -> str | None:
    """Under which name a wrapper of this class keeps its module; None for other classes."""
    for base in cls.__mro__:
        if base.__name__ in _WRAPPERS and base.__module__.startswith(("torch.", "deepspeed.")):
            return _WRAPPERS[base.__name__]
    return None


def is_replica(module: nn.Module) -> bool:
    """Whether `DataParallel` made this module for one forward pass."""
    return hasattr(module, "_is_replica")


def constant_when_compiled(function: F) -> F:
    """`torch.compiler.assume_constant_result`, which would import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
