"""Forward hooks under keys of ours, which need no handle and survive a pickle."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

#: For the pair that a hold adds, and for the pre-hook of frozen entries. torch counts up from 0.
_KEY, _WATCHER_KEY = -1, -2
#: torch 2.6 turns them into plain dicts, on which no later hook can be registered.
_COMPILER_KEEPS_HOOK_DICTS = torch.__version__ >= "2.14"


def _entries(before: object, after: object) -> dict[str, Any]:
    """`before` gets the keyword arguments too, and `after` also runs if `forward` raises."""
    return {
        "_forward_hooks": after,
        "_forward_hooks_always_called": True,
        "_forward_pre_hooks_with_kwargs": True,
        "_forward_pre_hooks": before,
    }


def has_hooks(module: nn.Module) -> bool:
    return _KEY in module._forward_pre_hooks


def add_hooks(module: nn.Module, before: Callable[..., Any], after: Callable[..., Any]) -> None:
    for name, value in _entries(before, after).items():
        module.__dict__[name][_KEY] = value


def remove_hooks(module: nn.Module) -> None:
    for name in _entries(None, None):
        module.__dict__[name].pop(_KEY, None)


def swap_in_hooks(module: nn.Module, before: object, after: object) -> dict[str, Any]:
    """`add_hooks` for a compiler, which cannot write to these dicts. Returns the old ones."""
    if torch.compiler.is_dynamo_compiling() and not _COMPILER_KEEPS_HOOK_DICTS:
        return {}
    entries = _entries(before, after)
    originals = {name: getattr(module, name) for name in entries}
    for name, value in entries.items():
        setattr(module, name, OrderedDict([*originals[name].items(), (_KEY, value)]))
    return originals


def has_watcher(module: nn.Module) -> bool:
    return _WATCHER_KEY in module._forward_pre_hooks


def set_watcher(module: nn.Module, hook: Callable[..., None]) -> None:
    module._forward_pre_hooks[_WATCHER_KEY] = hook


def remove_watcher(module: nn.Module) -> None:
    module._forward_pre_hooks.pop(_WATCHER_KEY, None)
