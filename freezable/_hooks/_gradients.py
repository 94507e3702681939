"""Hooks that run when autograd has accumulated a parameter's gradient.

They can be added while the parameter is frozen. No copy or pickle keeps them.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._torch._autograd import gradient_hooks, set_gradient_hooks
from ._handle import Handle, key_of, on_remove

MASK_GRADIENT, FLAT_GRADIENT, FSDP2_GRADIENT = -1, -2, -3


def add_gradient_hook(
    param: Tensor, key: int | Handle, hook: Callable[[Any], object], *, first: bool = False
) -> None:
    """Add a hook, or replace the one with this key. A handle's `remove()` takes its own off."""
    if isinstance(key, Handle):
        on_remove(key, remove_gradient_hook, param, key_of(key))
        key = key_of(key)
    hooks = gradient_hooks(param) or OrderedDict()
    hooks[key] = hook
    hooks.move_to_end(key, last=not first)
    set_gradient_hooks(param, hooks)  # every time, because `swap_tensors` disconnects the dict


def remove_gradient_hook(param: Tensor, key: int) -> None:
    if hooks := gradient_hooks(param):
        hooks.pop(key, None)
