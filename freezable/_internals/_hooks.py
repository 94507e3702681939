"""One pair of forward hooks under a key of ours, which needs no handle and survives a pickle."""

from collections.abc import Callable
from typing import Any

from torch import nn

_KEY = -1  # torch counts its own up from 0


def has_hooks(module: nn.Module) -> bool:
    return _KEY in module._forward_pre_hooks


def add_hooks(module: nn.Module, before: Callable[..., Any], after: Callable[..., Any]) -> None:
    """`before` gets the keyword arguments too, and `after` also runs if `forward` raises."""
    module._forward_hooks[_KEY], module._forward_hooks_always_called[_KEY] = after, True
    module._forward_pre_hooks_with_kwargs[_KEY], module._forward_pre_hooks[_KEY] = True, before


def remove_hooks(module: nn.Module) -> None:
    module._forward_pre_hooks.pop(_KEY, None)
    module._forward_pre_hooks_with_kwargs.pop(_KEY, None)
    module._forward_hooks.pop(_KEY, None)
    module._forward_hooks_always_called.pop(_KEY, None)
