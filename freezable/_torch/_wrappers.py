"""The wrappers that torch and DeepSpeed put around a module."""

from torch import nn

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
