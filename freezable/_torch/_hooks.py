"""The dicts in which a module keeps its forward hooks."""

from typing import Any

import torch
from torch import nn

#: Older compilers turn them into plain dicts, on which no later hook can be registered.
COMPILER_KEEPS_HOOK_DICTS = torch.__version__ >= "2.14"


def hook_entries(before: object, after: object, with_kwargs: bool) -> dict[str, Any]:
    """What to put in each dict, by its name. `after` also runs if `forward` raises."""
    entries: dict[str, Any] = {}
    if after is not None:
        entries["_forward_hooks"], entries["_forward_hooks_always_called"] = after, True
    if with_kwargs:
        entries["_forward_pre_hooks_with_kwargs"] = True
    if before is not None:
        entries["_forward_pre_hooks"] = before
    return entries


def pre_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_pre_hooks


def post_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def global_forward_hooks() -> list[Any]:
    """The hooks that run before or after the `forward` of every module."""
    home = nn.modules.module
    return [*home._global_forward_pre_hooks.values(), *home._global_forward_hooks.values()]
