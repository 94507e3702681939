"""peft switches adapters on and off by writing `requires_grad`, which would undo a freeze.

Under a freeze, what peft writes has to apply only once the freeze has ended::

    freeze(model)
    model.set_adapter("other")  # everything stays frozen
    unfreeze(model)  # and now "other" trains

So we override peft's *setters*, the methods that write flags, wherever something is frozen. We also
override the method with which peft wraps a model, since it switches off the base weights' flags.

A *flag* is a parameter's `requires_grad`. A parameter's `Record` lists the freezes on it, and keeps
the flag that the parameter gets back when the freezes have ended.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import nn

from ..._core.eval_mode.guard import refreeze_flags_set_by_libraries
from ..._core.eval_mode.policies import register_surveyed
from ..._core.grad_map import ensure_records_outside_functional_call
from ..._core.listeners import Change, announce_model_to_listeners, listener, on_first_use
from ..._core.record import Record, record_of, set_requires_grad
from ..._core.transaction import LOCK
from ..._torch.extension_points import package_of
from ..._torch.hooks import on_any_submodule_assigned
from ..._torch.overrides import ensure_override, find_override, remove_override, toggle_override
from ..._torch.tree import Tree

#: The classes of the layers that hold adapters, and their methods that write flags.
_LAYER_CLASSES = ("BaseTunerLayer", "AuxiliaryTrainingWrapper")
_SETTERS = ("set_adapter", "enable_adapters", "set_requires_grad")
#: By class, the method that switches off the flags of the model which it is built around.
_WRAPPING_METHODS = {
    "BaseTuner": "inject_adapter",
    "AdaptionPromptModel": "_mark_only_adaption_prompts_as_trainable",
    "PeftModel": "_setup_prompt_encoder",
}
#: Set while a method that writes flags runs, since one such method may call another.
_in_setter = ContextVar("in_setter", default=False)

register_surveyed("peft")


@functools.lru_cache(1024)
def _bases_in_peft(cls: type) -> list[str]:
    """The names of the class and its bases, as far as peft defines them."""
    return [base.__name__ for base in cls.__mro__ if package_of(base) == "peft"]


def _is_adapter_layer(cls: type) -> bool:
    return any(name in _LAYER_CLASSES for name in _bases_in_peft(cls))


def _wrapping_method_name(cls: type) -> str | None:
    """The name of the method with which this class wraps a model, if it is one of peft's."""
    for name in _bases_in_peft(cls):
        if name in _WRAPPING_METHODS:
            return _WRAPPING_METHODS[name]
    return None


def _is_frozen(param: nn.Parameter) -> bool:
    """Whether a freeze or an `as_frozen` block covers the parameter, whatever its flag says."""
    record = record_of(param)
    return bool(record and (record.freezes or record.blocks))


def _frozen_in(tree: Tree) -> dict[nn.Parameter, Record]:
    """The tree's frozen parameters, each with its record."""
    with LOCK:
        # A parameter that has replaced a frozen one, as in `to_empty`, is frozen too, but has no
        # record until this call makes it. The result is None while `functional_call` has put plain
        # tensors in the parameters' places, and then nothing counts as frozen.
        recorded = ensure_records_outside_functional_call(tree) or ()
        return {param: record for _, param, record in recorded if _is_frozen(param)}


@listener
def _sync_setter_overrides(change: Change) -> None:
    """Override the setters of each adapter layer that has a frozen parameter, and of no other.

    This runs after each change to any model, such as a `freeze` or an `unfreeze`.
    """
    if "peft" not in sys.modules:
        return
    tree = change.tree
    classes = set(map(type, tree.modules))
    layer_classes = set(filter(_is_adapter_layer, classes))
    if not layer_classes:
        return
    with LOCK:
        owners = (owner for owner, _, param in tree.slots if _is_frozen(param))
        contain_frozen = tree.with_ancestors(owners)
        for module in tree.modules:
            if type(module) in layer_classes:
                for name in _SETTERS:
                    toggle_override(module, name, defer_flag_writes, on=module in contain_frozen)


def defer_flag_writes(
    module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Run `method`, one of peft's setters, without letting it change a frozen parameter's flag.

    When its freezes have ended, the parameter gets the flag that the setter wrote. That flag is
    forgotten instead if the call is a `set_adapter` with the adapters that are active already.
    """
    call = functools.partial(method, *args, **kwargs)
    if _in_setter.get():  # the override of an outer setter is deferring the writes already
        return call()
    if _is_redundant_set_adapter(module, method, args, kwargs):
        # While peft adds a second adapter, it calls `set_adapter` with the active one. It then
        # undoes that call's writes, but outside any setter, so our records would miss the undoing.
        # We therefore forget the writes, or `unfreeze` would apply flags that peft has undone.
        return _call_as_if_unfrozen(module, call, apply_after_unfreeze=False)
    return _call_as_if_unfrozen(module, call, apply_after_unfreeze=True)


def _is_redundant_set_adapter(
    layer: nn.Module, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> bool:
    """Whether this is a call of `set_adapter` with the adapters that are active already."""
    function = getattr(method, "func", method)  # it may be a `functools.partial`
    if getattr(function, "__name__", "") != "set_adapter":
        return False
    names = args[0] if args else kwargs.get("adapter_names")
    if isinstance(names, str):
        names = [names]
    return bool(names == layer.active_adapters)


def _call_as_if_unfrozen(
    module: nn.Module, call: Callable[[], Any], *, apply_after_unfreeze: bool
) -> Any:
    """Run `call` with the flags as they would be without the freezes, and then put them back.

    With `apply_after_unfreeze`, the frozen parameters get the flags that `call` wrote once their
    freezes end. Without it, what `call` wrote to them is forgotten.
    """
    tree = Tree(module)
    was_in_setter = _in_setter.get()
    frozen = _frozen_in(tree)
    flags_before = {param: param.requires_grad for param in frozen}
    try:
        _in_setter.set(True)
        # We cannot tell which flags `call` writes, so every flag will count as written. A flag that
        # `call` leaves alone must therefore already have the value that is due after the freezes.
        for param, record in frozen.items():
            set_requires_grad(param, record.trains_once_unfrozen(param))
        return call()
    finally:
        _in_setter.set(was_in_setter)
        _restore_flags(frozen, flags_before, apply_after_unfreeze=apply_after_unfreeze)
        # `call` may have changed the flags of parameters that are not frozen, and those changes
        # stay. Tell the parts of the package that follow flags, such as the support for DDP.
        announce_model_to_listeners(tree)


def _restore_flags(
    frozen: dict[nn.Parameter, Record],
    flags_before: dict[nn.Parameter, bool],
    *,
    apply_after_unfreeze: bool,
) -> None:
    """Give the frozen parameters the flags that they had before peft wrote to them.

    With `apply_after_unfreeze`, a parameter gets the flag that peft wrote once its freezes end. The
    exception is a parameter whose freeze the user has overruled, by switching its flag on by hand.
    Such a parameter keeps the user's flag, and its record is left as it was.
    """
    with LOCK:
        for param, record in frozen.items():
            written_by_peft = param.requires_grad
            param.requires_grad = flags_before[param]
            # A freeze switches the flag off, so only the user can have switched it on again.
            user_overruled_freeze = flags_before[param]
            if apply_after_unfreeze and not user_overruled_freeze:
                record.set_trains_once_unfrozen(param, written_by_peft)


@refreeze_flags_set_by_libraries.register
def _refreeze_after_setter_of_enclosing_layer(module: nn.Module) -> None:
    """Switch off the module's frozen parameters that a setter of peft has just switched on.

    This runs when `train()` is called on a module that has a freeze. Suppose that the user has
    called `freeze(layer.lora_A)`. That call does not see `layer`, so it overrides no setter, and
    `layer.set_adapter()` switches the frozen flags on. But the setter then calls `train()` on the
    adapter's modules, which gives us the chance to switch the flags off again.

    A flag that the user has switched on by hand overrules a freeze, and has to stay on. Only the
    call stack shows whether peft or the user has switched a flag on.
    """
    if "peft" not in sys.modules:
        return
    if _in_setter.get():  # the setter is overridden, so its override will put the flags back
        return
    if not _is_setter_on_stack():
        return
    with LOCK:
        for param, record in _frozen_in(Tree(module)).items():
            if param.requires_grad:
                param.requires_grad = False
                record.set_trains_once_unfrozen(param, True)


def _is_setter_on_stack() -> bool:
    """Whether this thread is inside a setter of one of peft's layers, such as `set_adapter`."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_name in _SETTERS and _is_adapter_layer(type(frame.f_locals.get("self"))):
            return True
        frame = frame.f_back
    return False


@on_first_use
def _watch_for_wrapping() -> None:
    """From the process's first freeze on, watch for peft wrapping a frozen model."""
    on_any_submodule_assigned(_override_wrapping_method)


def _override_wrapping_method(parent: nn.Module, name: str, child: nn.Module) -> None:
    """If peft is building `parent` around a model with a freeze, defer the flags that it writes.

    torch calls this whenever any module is given a submodule.
    """
    if "peft" not in sys.modules:
        return
    method_name = _wrapping_method_name(type(parent))
    if method_name is None:
        return
    if find_override(parent, method_name, _wrap_with_deferred_flags):
        return  # an earlier child of `parent` had a freeze too
    if any(map(_is_frozen, child.parameters())):
        ensure_override(parent, method_name, _wrap_with_deferred_flags)


def _wrap_with_deferred_flags(
    module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Let peft wrap a model that has a freeze, and apply peft's flags once the freeze ends."""
    method_name = _wrapping_method_name(type(module))
    assert method_name is not None
    # Remove this override now, or it would stay for good. It is on peft's wrapper, which an
    # `unfreeze` of the model inside that wrapper does not reach.
    remove_override(module, method_name, _wrap_with_deferred_flags)
    return _call_as_if_unfrozen(module, lambda: method(*args, **kwargs), apply_after_unfreeze=True)
