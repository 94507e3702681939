"""The wrappers that torch, DeepSpeed and Lightning's Fabric put around a module."""

from torch import nn

FABRIC = "_forward_module"
_PACKAGES = ("torch.", "deepspeed.", "lightning.fabric.", "lightning_fabric.")
#: Under which name each wrapper keeps its module.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "DeepSpeedEngine": "module",
    "_FabricModule": FABRIC,
}
WRAPPER_NAMES = tuple(set(_WRAPPERS.values()))


def wrapped_name(cls: type) -> str | None:
    """Under which name a wrapper of this class keeps its module; None for other classes."""
    for base in cls.__mro__:
        if base.__name__ in _WRAPPERS and base.__module__.startswith(_PACKAGES):
            return _WRAPPERS[base.__name__]
    return None


def is_replica(module: nn.Module) -> bool:
    """Whether `DataParallel` made this module for one forward pass."""
    return hasattr(module, "_is_replica")
