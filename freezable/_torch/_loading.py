"""The steps of `load_state_dict`, one module at a time."""

from collections.abc import Mapping
from typing import Any

from torch import nn

#: The method that `load_state_dict` calls on each module.
LOAD_METHOD = "_load_from_state_dict"


def is_assigning(metadata: Mapping[str, Any]) -> bool:
    """Whether that method has been told to replace the tensors, by `assign=True`."""
    return bool(metadata.get("assign_to_params_buffers"))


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
