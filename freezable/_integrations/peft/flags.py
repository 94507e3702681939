"""peft switches adapters on and off by writing `requires_grad`, which would undo a freeze.

Under a freeze, what peft writes has to apply only once the freeze has ended::

    freeze(model)
    model.set_adapter("other")  # everything stays frozen
    unfreeze(model)  # and now "other" trains

So peft's *setters*, the methods that write flags, are overridden wherever something is frozen. So
is the method with which peft wraps a model, since that switches off the flags of the base weights.

A *flag* is a parameter's `requires_grad`. A parameter's `Record` lists the freezes on it, and keeps
the flag that it gets back when they have ended.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import nn

from ..._core.eval_mode.guard import reclaim_flags
from ..._core.eval_mode.policies import register_surveyed
from ..._core.grad_map import ensure_records
from ..._core.listeners import Change, listener, notify, on_first_use
from ..._core.record import Record, record_of, set_requires_grad
from ..._core.transaction import LOCK
from ..._torch.extension_points import package_of
from ..._torch.hooks import on_any_submodule_assigned
from ..._torch.overrides import Override, overrides_of, toggle_override
from ..._torch.tree import Tree

#: The classes of the layers that hold adapters, and their methods that write flags.
_LAYERS = ("BaseTunerLayer", "AuxiliaryTrainingWrapper")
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
    return any(name in _LAYERS for name in _bases_in_peft(cls))


def _wrapping_method(cls: type) -> str | None:
    """The name of the method with which this class wraps a model, if it is one of peft's."""
    for name in _bases_in_peft(cls):
        if name in _WRAPPING_METHODS:
            return _WRAPPING_METHODS[name]
    return None


def _is_frozen(param: nn.Parameter) -> bool:
    """Whether a freeze or an `as_frozen` block covers it, whatever its flag says."""
    record = record_of(param)
    return bool(record and (record.freezes or record.blocks))


def _frozen_in(tree: Tree) -> dict[nn.Parameter, Record]:
    """The tree's frozen parameters, each with its record."""
    with LOCK:
        recorded = ensure_records(tree) or ()
        return {param: record for _, param, record in recorded if _is_frozen(param)}


@listener
def _override_setters(change: Change) -> None:
    """Override the setters of the layers that have something frozen, and restore the others'."""
    if "peft" not in sys.modules:
        return
    tree = change.tree
    classes = set(map(type, tree.modules))
    layer_classes = set(filter(_is_adapter_layer, classes))
    if not layer_classes:
        return
    with LOCK:
        # These are the modules that have a frozen parameter, at any depth.
        with_frozen = tree.with_ancestors(
            owner for owner, _, param in tree.slots if _is_frozen(param)
        )
        for module in tree.modules:
            if type(module) in layer_classes:
                for name in _SETTERS:
                    toggle_override(module, name, under_the_freeze, module in with_frozen)


def under_the_freeze(
    module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call a method so that the flags that it writes apply only once the freezes have ended."""
    if _in_setter.get():  # the outer call has lifted the freezes already
        return method(*args, **kwargs)
    # While peft adds a further adapter, it activates the active ones again, and then puts back the
    # flags that it found. It does that from a module above, which we may not be able to override.
    is_repeat = _activates_active_adapters(module, method, args, kwargs)
    return _without_freezes(module, lambda: method(*args, **kwargs), keep=not is_repeat)


def _activates_active_adapters(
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


def _without_freezes(module: nn.Module, call: Callable[[], Any], keep: bool) -> Any:
    """Run `call` with the flags as they would be without the freezes, and then put them back.

    With `keep`, the frozen parameters get the flags that `call` wrote once their freezes end.
    Without it, or for one that the user has switched on by hand, what `call` wrote is forgotten.
    """
    tree = Tree(module)
    was_in_setter = _in_setter.get()
    frozen = _frozen_in(tree)
    # A frozen parameter has its flag on only if the user has switched it on by hand.
    on_by_hand = {param: param.requires_grad for param in frozen}
    try:
        _in_setter.set(True)
        for param, record in frozen.items():
            set_requires_grad(param, record.trains_once_unfrozen(param))
        return call()
    finally:
        _in_setter.set(was_in_setter)
        with LOCK:
            for param, record in frozen.items():
                written = param.requires_grad
                param.requires_grad = on_by_hand[param]
                if keep and not on_by_hand[param]:
                    record.set_trains_once_unfrozen(param, written)
        notify(Change(tree))  # `call` may have changed the flags of the other parameters


@reclaim_flags.register
def _reclaim_from_layer_above(module: nn.Module) -> None:
    """Switch off the frozen parameters that a setter of a layer above has just switched on.

    A freeze that was called on a part of an adapter cannot override the layer's setters. But those
    call the part's `train()` once they have written its flags, which brings us here. A flag that a
    user has switched on by hand overrules a freeze, and only the call stack tells the two apart.
    """
    if "peft" not in sys.modules or _in_setter.get() or not _is_setter_on_stack():
        return
    with LOCK:
        for param, record in _frozen_in(Tree(module)).items():
            if param.requires_grad:
                param.requires_grad = False
                record.set_trains_once_unfrozen(param, True)


def _is_setter_on_stack() -> bool:
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_name in _SETTERS and _is_adapter_layer(type(frame.f_locals.get("self"))):
            return True
        frame = frame.f_back
    return False


@on_first_use
def _watch_for_wrapping() -> None:
    on_any_submodule_assigned(_before_wrapping)


def _before_wrapping(parent: nn.Module, name: str, child: nn.Module) -> None:
    """Catch the moment at which peft begins to build its model around one that has a freeze.

    torch calls this whenever any module is given a submodule.
    """
    if "peft" not in sys.modules:
        return
    method_name = _wrapping_method(type(parent))
    if method_name is None:
        return
    is_overridden = bool(overrides_of(parent, method_name))
    if not is_overridden and any(map(_is_frozen, child.parameters())):
        Override(parent, method_name, _wrap).install(parent)


def _wrap(module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Let peft wrap a model that has a freeze, and apply peft's flags once the freeze ends."""
    # The override serves for one call, since `unfreeze` on the inner model could not remove it.
    method_name = _wrapping_method(type(module)) or ""
    for override in overrides_of(module, method_name):
        override.remove(module)
    return _without_freezes(module, lambda: method(*args, **kwargs), keep=True)
