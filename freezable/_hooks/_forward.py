"""Hooks around a module's `forward`.

They stand in torch's own dicts, under negative keys. The key says what a copy or a pickle of the
module keeps: hooks under the three constants stay, and those of a handle do not.
"""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import nn

from .._torch._hooks import COMPILER_KEEPS_HOOK_DICTS, hook_entries, pre_hooks
from ._handle import FIRST_HANDLE_KEY, Handle, key_of, on_remove
from ._methods import set_override

#: Stored pickles have these keys. If a module with a new one can be scripted, add that to
#: `_fit_scripting` and `without_hooks` too.
HOLD_HOOKS, ENTRIES_HOOKS, DDP_HOOKS = -1, -2, -3
_ALL_DICTS = tuple(hook_entries(print, print, True))

Hook: TypeAlias = Callable[..., Any]


def has_hooks(module: nn.Module, key: int) -> bool:
    return key in pre_hooks(module)


def add_hooks(
    module: nn.Module,
    key: int | Handle,
    before: Hook | None,
    after: Hook | None = None,
    *,
    with_kwargs: bool = False,
) -> None:
    """Add a pre-hook, and a hook that runs after `forward` has returned or raised an `Exception`.

    With a handle as the key, its `remove()` takes them off. `with_kwargs` applies to `before`.
    """
    if isinstance(key, Handle):
        on_remove(key, _remove_if_alive, weakref.ref(module), key_of(key))
        key = key_of(key)
    for name, value in hook_entries(before, after, with_kwargs).items():
        hooks = module.__dict__[name]
        hooks[key] = value
        if key <= FIRST_HANDLE_KEY:  # copy and pickle look this method up on the instance
            vars(hooks)["__reduce_ex__"] = functools.partial(_without_handles, weakref.ref(hooks))
    _fit_scripting(module)


def remove_hooks(module: nn.Module, key: int) -> None:
    for name in _ALL_DICTS:
        hooks = module.__dict__[name]
        if hooks.pop(key, None) and key <= FIRST_HANDLE_KEY < min(hooks, default=0):
            vars(hooks).pop("__reduce_ex__", None)
    _fit_scripting(module)


def swap_in_hooks(module: nn.Module, key: int, before: Hook, after: Hook) -> dict[str, Any]:
    """`add_hooks` for a compiler, which cannot write to these dicts. Returns the old dicts."""
    if torch.compiler.is_dynamo_compiling() and not COMPILER_KEEPS_HOOK_DICTS:
        return {}
    entries = hook_entries(before, after, True)
    originals = {name: getattr(module, name) for name in entries}
    for name, value in entries.items():
        setattr(module, name, OrderedDict([*originals[name].items(), (key, value)]))
    return originals


def _remove_if_alive(reference: Callable[[], nn.Module | None], key: int) -> None:
    if (module := reference()) is not None:
        remove_hooks(module, key)


def _without_handles(reference: Callable[[], Any], protocol: object) -> tuple[Any, ...]:
    kept = [(key, hook) for key, hook in reference().items() if key > FIRST_HANDLE_KEY]
    return OrderedDict, (), None, None, iter(kept)


def _fit_scripting(module: nn.Module) -> None:
    has_any = has_hooks(module, HOLD_HOOKS) or has_hooks(module, ENTRIES_HOOKS)
    set_override(module, "__prepare_scriptable__", without_hooks, has_any)


def without_hooks(module: nn.Module, original: Callable[[], Any] | None) -> Any:
    """Take off the hooks that TorchScript cannot compile. The next `train()` restores a hold's."""
    remove_hooks(module, HOLD_HOOKS)
    remove_hooks(module, ENTRIES_HOOKS)
    return original() if original else module
