"""One forward pre-hook under a key of its own, which needs no handle and survives a pickle."""

from collections.abc import Callable

from torch import nn

_KEY = -2  # torch counts its own up from 0, and a hold's hooks have -1


def has_watcher(module: nn.Module) -> bool:
    return _KEY in module._forward_pre_hooks


def set_watcher(module: nn.Module, hook: Callable[..., None]) -> None:
    module._forward_pre_hooks[_KEY] = hook


def remove_watcher(module: nn.Module) -> None:
    module._forward_pre_hooks.pop(_KEY, None)
