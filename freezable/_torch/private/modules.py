"""The private parts of a module: its dicts of hooks, the steps of loading it, and its wrappers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

#: The attributes of every module that say nothing about what its `forward` computes.
BOOKKEEPING = {*vars(nn.Module()), "_compiled_call_impl"} - {"training", "_buffers"}
#: The method with which `DataParallel` makes a shallow copy of a module for each device.
REPLICATE = "_replicate_for_data_parallel"


#: Whether traced code may replace a module's dicts of hooks. Before torch 2.14 the compiler turns
#: them into plain dicts, on which no later hook can be registered.
COMPILER_KEEPS_HOOK_DICTS = torch.__version__ >= "2.14"


def entries_for_hook_dicts(before: object, after: object, with_kwargs: bool) -> dict[str, Any]:
    """Say what to write into a module's dicts of hooks in order to register `before` and `after`.

    A module keeps a hook in one dict, and each of the hook's options in another, all under one id.
    We recognise our hooks by their ids, but `register_forward_hook` does not let us choose an id.
    So the caller runs `getattr(module, name)[hook_id] = value` for each item of the result in turn.

    `before` is a forward pre-hook and `after` a forward hook, and either may be None. `after` also
    runs if `forward` raises. `with_kwargs` says whether `before` gets the keyword arguments.
    """
    values: dict[str, Any] = {}
    if after is not None:
        values["_forward_hooks"] = after
        values["_forward_hooks_always_called"] = True
    if before is not None:
        # The option goes in first, or another thread might call the hook without keyword arguments.
        if with_kwargs:
            values["_forward_pre_hooks_with_kwargs"] = True
        values["_forward_pre_hooks"] = before
    return values


def pre_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_pre_hooks


def post_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def global_forward_hooks() -> list[Any]:
    """The hooks that run before or after the `forward` of every module."""
    home = nn.modules.module
    return [*home._global_forward_pre_hooks.values(), *home._global_forward_hooks.values()]


#: The method that `to`, `half`, `cuda` and the like call on each module.
CONVERT_METHOD = "_apply"
#: The method that `load_state_dict` calls on each module.
LOAD_METHOD = "_load_from_state_dict"


def is_assigning(metadata: Mapping[str, Any]) -> bool:
    """Whether `LOAD_METHOD` has been told to replace the tensors, by `assign=True`."""
    return bool(metadata.get("assign_to_params_buffers"))


def has_custom_loading(module: nn.Module) -> bool:
    """Whether the module has code of its own that reads or edits the state dict during a load.

    Its load post-hooks do not count, because they run afterwards and are not given the state dict.
    """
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
    """Run one module's load pre-hooks, and load its own entries of `state`, but not its children's.

    Returns the missing keys, the unexpected keys and the error messages.
    """
    missing: list[str] = []
    unexpected: list[str] = []
    errors: list[str] = []
    strict = True  # this only makes torch list the missing and unexpected keys; it does not raise
    module._load_from_state_dict(state, prefix, dict(metadata), strict, missing, unexpected, errors)
    return missing, unexpected, errors


def run_load_post_hooks(module: nn.Module, missing: list[str], unexpected: list[str]) -> None:
    """Run the hooks that `load_state_dict` runs last. They may change the two lists."""
    for hook in module._load_state_dict_post_hooks.values():
        hook(module, nn.modules.module._IncompatibleKeys(missing, unexpected))


#: By package and class, the name under which each wrapper keeps its module.
_WRAPPERS: dict[tuple[str, str], str] = {}
#: Those names, each once. A module that has no such child is no wrapper.
WRAPPED_CHILD_NAMES: list[str] = []


def add_wrapper(package: str, cls: str, name: str) -> None:
    """Register the class `cls` of `package` as a wrapper, whose child `name` is the real module.

    Code that walks a model's modules then skips such a wrapper, and goes straight to that child.
    """
    _WRAPPERS[package, cls] = name
    if name not in WRAPPED_CHILD_NAMES:
        WRAPPED_CHILD_NAMES.append(name)


add_wrapper("torch", "DistributedDataParallel", "module")
add_wrapper("torch", "DataParallel", "module")
add_wrapper("torch", "OptimizedModule", "_orig_mod")
add_wrapper("torch", "ActivationWrapper", "_checkpoint_wrapped_module")
add_wrapper("torch", "FullyShardedDataParallel", "_fsdp_wrapped_module")


def wrapped_name(cls: type) -> str | None:
    """Under which name a wrapper of this class keeps its module; None for other classes."""
    for base in cls.__mro__:
        package = base.__module__.partition(".")[0]
        name = _WRAPPERS.get((package, base.__name__))
        if name:
            return name
    return None


def is_replica(module: nn.Module) -> bool:
    """Whether `DataParallel` made this module for one forward pass."""
    return hasattr(module, "_is_replica")
