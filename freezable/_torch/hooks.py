"""Adding hooks to modules, to gradients and to the whole process, and the handle that ends them.

torch's `register_*_hook` picks a new key each time, so a copy of a module could not tell our hooks
from the user's. We write into torch's dicts of hooks ourselves, under negative keys:

- A constant key, such as `HOLD_HOOKS_KEY`, is for hooks that copies and pickles of the module keep.
- Each `Handle` has a key of its own. Copies and pickles lack those hooks.
"""

import functools
import itertools
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_forward_pre_hook,
    register_module_module_registration_hook,
)
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from typing_extensions import Self

from .overrides import toggle_override
from .private.autograd import gradient_hooks, set_gradient_hooks
from .private.modules import COMPILER_KEEPS_HOOK_DICTS, entries_for_hook_dicts, pre_hooks

#: torch numbers its own hooks upwards from 0, so negative keys are ours. Those from here down
#: belong to handles, and the ones above are constants.
FIRST_HANDLE_KEY = -100
_keys = itertools.count(FIRST_HANDLE_KEY, -1)


class Handle:
    """Switches off a feature, such as `trim_activations`, that returned it.

    >>> with freezable.trim_activations(model) as handle:
    ...     isinstance(handle, freezable.Handle)
    True

    The feature stays on until you call `remove()`, or leave the handle's `with` statement.
    """

    def __init__(self) -> None:
        #: The key of this handle's hooks, in any dict of hooks.
        self._key = next(_keys)
        self._removals: list[Callable[[], object]] = []

    def remove(self) -> None:
        """Undo the call. A second `remove()` does nothing.

        >>> handle = freezable.upcast_trainable(model.bfloat16())
        >>> handle.remove()
        >>> model.head.weight.dtype
        torch.bfloat16
        """
        while self._removals:
            undo = self._removals.pop()
            undo()

    def __reduce__(self) -> tuple[object, ...]:
        """A model may keep its handle. Copies lack the feature, so their handle does nothing."""
        return Handle, ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def on_remove(handle: Handle, function: Callable[..., object], *args: object) -> None:
    """Have `handle.remove()` call a function. The latest one is called first."""
    handle._removals.append(functools.partial(function, *args))


def key_of(handle: Handle) -> int:
    return handle._key


def _is_handle_key(key: int) -> bool:
    return key <= FIRST_HANDLE_KEY


def is_ours(key: int) -> bool:
    """Whether the hook under this key, in any dict of hooks, is one of this package's."""
    return key < 0


#: The constant keys. They are for the hooks on a module that a freeze holds in eval mode, on one
#: with a partly frozen parameter, and on a DDP wrapper. Stored pickles have these numbers. If a
#: module with a new key can be scripted, add it to `_sync_script_override` and
#: `strip_hooks_for_script` too.
HOLD_HOOKS_KEY = -1
ENTRIES_HOOKS_KEY = -2
DDP_HOOKS_KEY = -3
#: The names of all the dicts in which `add_hooks` may put something.
_ALL_DICTS = tuple(entries_for_hook_dicts(before=True, after=True, with_kwargs=True))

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
    """Add `before` as a forward pre-hook, and `after` as a forward hook. Either may be None.

    `after` runs even if `forward` raises an `Exception`. `with_kwargs` says whether `before` gets
    the call's keyword arguments. If `key` is a handle, its `remove()` takes the hooks off.
    """
    if isinstance(key, Handle):
        on_remove(key, _remove_if_alive, weakref.ref(module), key_of(key))
        key = key_of(key)
    # torch keeps a hook and its options in several dicts of the module, all under one key.
    for dict_name, value in entries_for_hook_dicts(before, after, with_kwargs).items():
        hooks = module.__dict__[dict_name]
        hooks[key] = value
        if _is_handle_key(key):
            _hide_hooks_of_handles_from_copies(hooks)
    _sync_script_override(module)  # TorchScript cannot compile our hooks, and has to drop them


def _hide_hooks_of_handles_from_copies(hooks: dict[int, Any]) -> None:
    """Give this dict its own `__reduce_ex__`, which copy and pickle look up on the instance."""
    vars(hooks)["__reduce_ex__"] = functools.partial(_without_handles, weakref.ref(hooks))


def remove_hooks(module: nn.Module, key: int) -> None:
    """Take off the hooks that `add_hooks` has put under this key, if there are any."""
    for name in _ALL_DICTS:
        hooks = module.__dict__[name]
        removed = hooks.pop(key, None)
        if removed and _is_handle_key(key) and not any(map(_is_handle_key, hooks)):
            # No handle's hook is left, so copies of this dict need no filter any more.
            vars(hooks).pop("__reduce_ex__", None)
    _sync_script_override(module)


def swap_in_hooks(module: nn.Module, key: int, before: Hook, after: Hook) -> dict[str, Any]:
    """Add hooks from traced code, by replacing the module's dicts of hooks with extended copies.

    `add_hooks` writes into those dicts. A compiler cannot trace such a write, but it can trace an
    assignment to a module's attribute. Returns the old dicts by name, for the caller to put back.

    Before torch 2.14, `torch.compile` would turn the copies into plain dicts, on which no later
    hook can be registered. So there this adds no hooks, and returns an empty dict. It is a known
    limit that the module then runs without them.
    """
    if torch.compiler.is_dynamo_compiling() and not COMPILER_KEEPS_HOOK_DICTS:
        return {}
    entries = entries_for_hook_dicts(before, after, with_kwargs=True)
    originals = {name: getattr(module, name) for name in entries}
    for name, value in entries.items():
        setattr(module, name, OrderedDict([*originals[name].items(), (key, value)]))
    return originals


def _remove_if_alive(reference: Callable[[], nn.Module | None], key: int) -> None:
    module = reference()
    if module is not None:
        remove_hooks(module, key)


def _without_handles(reference: Callable[[], Any], protocol: object) -> tuple[Any, ...]:
    """The `__reduce_ex__` of a dict of hooks. It leaves out the hooks of handles."""
    kept = [(key, hook) for key, hook in reference().items() if not _is_handle_key(key)]
    # This tuple tells `pickle` and `copy` to make an empty `OrderedDict` and fill it from `kept`.
    return OrderedDict, (), None, None, iter(kept)


def _sync_script_override(module: nn.Module) -> None:
    """Have `torch.jit.script` strip the hooks of holds and of entries, while there are any."""
    has_any = has_hooks(module, HOLD_HOOKS_KEY) or has_hooks(module, ENTRIES_HOOKS_KEY)
    toggle_override(module, "__prepare_scriptable__", strip_hooks_for_script, on=has_any)


def strip_hooks_for_script(module: nn.Module, original: Callable[[], Any] | None) -> Any:
    """Take off the hooks that TorchScript cannot compile, as a module's `__prepare_scriptable__`.

    `original` is the module's own method of that name, if it has one. A module that a freeze holds
    in eval mode gets its hooks back at the next `train()`. A module with a partly frozen parameter
    gets its hook back at the next freeze or unfreeze on that module.
    """
    remove_hooks(module, HOLD_HOOKS_KEY)
    remove_hooks(module, ENTRIES_HOOKS_KEY)
    return original() if original else module


#: The keys of the gradient hooks that belong to no handle.
MASK_GRADIENT = -1
FLAT_GRADIENT = -2
FSDP2_GRADIENT = -3


def add_gradient_hook(
    param: Tensor, key: int | Handle, hook: Callable[[Any], object], *, first: bool = False
) -> None:
    """Call `hook(param)` once a gradient has been accumulated.

    It runs after the parameter's other hooks, or before them if `first` is set. It replaces any
    hook with this key. With a handle as the key, its `remove()` takes the hook off.
    """
    if isinstance(key, Handle):
        on_remove(key, remove_gradient_hook, param, key_of(key))
        key = key_of(key)
    hooks = gradient_hooks(param) or OrderedDict()
    hooks[key] = hook
    # Autograd runs hooks in the order of insertion, and ignores `move_to_end`. So we move a hook to
    # the end by inserting it again. To put this hook first, we move all the others.
    to_the_end = [other for other in hooks if other != key] if first else [key]
    for moved in to_the_end:
        hooks[moved] = hooks.pop(moved)
    # Give the dict to autograd even if the parameter already had it. After
    # `torch.utils.swap_tensors`, a parameter keeps its dict, but autograd no longer runs the hooks.
    set_gradient_hooks(param, hooks)


def remove_gradient_hook(param: Tensor, key: int) -> None:
    hooks = gradient_hooks(param)
    if hooks:
        hooks.pop(key, None)


# Importing this package registers no global hook. A feature asks for one when it is first used,
# and that hook has to return at once for an object that the feature is not used on.

_REGISTER: dict[str, Callable[[Any], Any]] = {
    "forward": register_module_forward_pre_hook,
    "buffer": register_module_buffer_registration_hook,
    "before step": register_optimizer_step_pre_hook,
    "after step": register_optimizer_step_post_hook,
}
_on_submodule: list[Hook] = []


def on_any_submodule_assigned(function: Callable[[nn.Module, str, Any], None]) -> None:
    """From now on, call `function(parent, name, child)` before any module gets a submodule."""
    if not _on_submodule:  # one hook of torch's serves all these functions
        register_module_module_registration_hook(_tell_of_submodule)
    if function not in _on_submodule:
        _on_submodule.append(function)


def _tell_of_submodule(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is not None and not torch.compiler.is_compiling():
        for function in _on_submodule:
            function(parent, name, child)


def add_global_hook(event: str, handle: Handle, hook: Hook) -> None:
    """Register one of torch's hooks that see every module or optimizer, until `handle.remove()`.

    `event` says when the hook runs: "forward" is before a module's forward pass, "buffer" is when a
    module is given a buffer, and "before step" and "after step" are around an optimizer's step.
    """
    torch_handle = _REGISTER[event](hook)
    on_remove(handle, torch_handle.remove)
    if event == "forward":  # torch warns of global hooks, but ours do nothing in compiled code
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
