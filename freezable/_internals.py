"""What torch offers only under private names, apart from the dicts that `_tree` walks.

Optional parts of torch are known by name or looked up in `sys.modules`: importing them takes
seconds, and an instance of a class cannot exist before its module has been imported.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

F = TypeVar("F", bound=Callable[..., Any])

#: Under which name each of torch's wrappers keeps its module.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}
WRAPPER_NAMES = tuple(set(_WRAPPERS.values()))


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def wrapped_name(cls: type) -> str | None:
    """Under which name a wrapper of this class keeps its module; None for other classes."""
    for base in cls.__mro__:
        if base.__name__ in _WRAPPERS and base.__module__.startswith("torch."):
            return _WRAPPERS[base.__name__]
    return None


def is_sharded(tensor: object) -> bool:
    return _loaded("torch.distributed.tensor", "DTensor") in type(tensor).__mro__


def gathered_parameters() -> dict[nn.Parameter, nn.Parameter]:
    """FSDP2's temporary parameters that now stand in modules, each with the real, sharded one.

    They stay in place after a forward pass that has no backward pass, and whatever is set on
    them is lost at the next resharding.
    """
    gathered = {}
    for reference in (
        _loaded("torch.distributed._composable_state", "_module_state_mapping") or {}
    ).values():
        state = reference()
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in groups if groups is not None else [getattr(state, "_fsdp_param_group", None)]:
            if group is not None and group.is_unsharded:
                gathered.update({p.unsharded_param: p.sharded_param for p in group.fsdp_params})
    return gathered


def storage_users(tensor: torch.Tensor) -> int:
    """A count that goes up with each tensor that shares this one's storage."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def is_replica(module: nn.Module) -> bool:
    """Whether `DataParallel` made this module for one forward pass."""
    return "_is_replica" in vars(module)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` at the very end of this backward pass, after DDP has written its results."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


def constant_when_compiled(function: F) -> F:
    """`torch.compiler.assume_constant_result`, which would import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def has_custom_loading(module: nn.Module) -> bool:
    """Whether loading this module is more than copying its tensors."""
    cls = type(module)
    return (
        bool(module._load_state_dict_pre_hooks)
        or cls._load_from_state_dict is not nn.Module._load_from_state_dict
        or has_extra_state(module)
    )


def has_extra_state(module: nn.Module) -> bool:
    return type(module).set_extra_state is not nn.Module.set_extra_state


def load_own_state(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: Mapping[str, Any]
) -> tuple[list[str], list[str], list[str]]:
    """Let one module load itself, hooks included. Returns missing, unexpected, errors."""
    reports: tuple[list[str], list[str], list[str]] = ([], [], [])
    module._load_from_state_dict(state, prefix, dict(metadata), True, *reports)
    return reports


def run_load_post_hooks(module: nn.Module, missing: list[str], unexpected: list[str]) -> None:
    for hook in module._load_state_dict_post_hooks.values():
        hook(module, nn.modules.module._IncompatibleKeys(missing, unexpected))
