"""Keeping held modules in eval mode when somebody calls `train()`.

A *held* module is one that a freeze keeps in eval mode, and its `Hold` has that state. A hold
`watches_train_calls` if its module is not held now, but may need to be by the next `train()`. It
`is_lasting` if its module stays held once all `as_frozen()` blocks have ended.

No hook of torch's sees `train()`, so we replace the method, in one of two ways:

- A class derived from `FreezableModule` gets a `train` of ours, when the class is defined.
- Any other module gets its `Guard` as `train`, on the instance. It has that only while it is held,
  or while its hold `watches_train_calls`.

Both lead to `_train`. So in a plain model with a frozen encoder, `model.train()` is torch's own
method until its recursion reaches the encoder.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..._errors import FreezableError
from ..._torch.extension_points import extension_point
from ..._torch.hooks import on_any_submodule_assigned
from ..._torch.overrides import Override
from ..._torch.tree import Tree, own_buffers, own_modules, own_parameters
from ..grad_map import ensure_records_outside_functional_call
from ..record import record_of
from ..tokens import share_freeze_ownership
from ..transaction import LOCK, transaction
from .copies import CopyableHold
from .hold import HOLD, Hold, Holds, hold_of, idle_holds, is_held
from .own_train import (
    REPLACED_TRAIN,
    inside_train,
    is_freezable_class,
    mode_argument,
    modules_running_train,
    original_train,
    overrides_train,
)
from .policies import EXEMPTING_ATTRIBUTES
from .switch import train_subtree
from .update import update_before_train


class Guard(CopyableHold):
    """A hold that can be called in place of `module.train`, as an `Override` of that method.

    Every hold that is attached to a module is one.
    """

    def _bind(self, module: nn.Module) -> None:
        """Become a new hold for this module, and see that BatchNorms can pass their holds on."""
        super()._bind(module)
        on_any_submodule_assigned(_pass_hold_on)  # process-wide, and added only once

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Answer a call of `module.train`."""
        module = self.module_ref()
        if module is None:
            raise FreezableError(
                "This part of a frozen model was freed before its train() could run. Assign the "
                "part to a variable first."
            )
        # The user may have run `module.train = wrap(module.train)` while this guard was in place.
        is_wrapped_by_user = not isinstance(module.__dict__.get("train"), Override)
        if is_wrapped_by_user:
            # The user's function would only lead back here, so go on with what this guard replaced.
            return _train(module, self.original(module), args, kwargs)
        train_without_our_overrides = original_train(module)
        return _train(module, train_without_our_overrides, args, kwargs)


def intercept_train_of_class(cls: Any) -> None:
    """Make a class's `train` respect holds, so that its instances need no override."""
    if is_freezable_class(cls):  # it has inherited our `train`, and defines none of its own
        return
    own_method = vars(cls).get("train")

    @functools.wraps(cls.train)
    def train(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        next_train = own_method.__get__(self) if own_method else super(cls, self).train
        return _train(self, next_train, args, kwargs)

    # This marks the method as ours, and lets `defines_train` see whether the class had its own.
    setattr(train, REPLACED_TRAIN, own_method)
    cls.train = train


def _train(
    module: nn.Module, next_train: Callable[..., Any], args: tuple[Any, ...], kwargs: Any
) -> Any:
    """Answer a call of `module.train`, which without us would have reached `next_train`."""
    mode = mode_argument(args, kwargs)
    if torch.compiler.is_compiling():
        return _train_traced(module, mode) if is_held(module) else next_train(*args, **kwargs)
    if not isinstance(mode, bool):
        return next_train(*args, **kwargs)  # torch's own method words the error
    if module in modules_running_train.get():
        return next_train(*args, **kwargs)  # the module's own `train` is calling `super().train()`

    if not mode:
        on_eval_call()
    _update_holds_before_train(module, mode)
    if _needs_own_train(module, args, kwargs):
        with inside_train(module):
            return next_train(*args, **kwargs)
    train_subtree(module, mode)
    return module


def _update_holds_before_train(module: nn.Module, mode: bool) -> None:
    """Begin or end the holds that are out of date, before a `train(mode)` acts on them.

    Since our last call on this module, the user may have frozen a submodule, set a flag by hand, or
    replaced a parameter.
    """
    if modules_running_train.get():
        return  # this is inside another `train`, which has brought the whole tree up to date
    if not _is_still_wholly_frozen(module):
        refreeze_flags_set_by_libraries(module)
        _recompute_which_modules_are_held(module, mode)


def _needs_own_train(module: nn.Module, args: tuple[Any, ...], kwargs: Any) -> bool:
    """Whether a `train` that the user wrote has to get this call, in place of `train_subtree`."""
    has_unknown_arguments = len(args) > 1 or list(kwargs) not in ([], ["mode"])
    if has_unknown_arguments:
        return True
    return not is_held(module) and overrides_train(type(module), vars(module))


def _train_traced(module: nn.Module, mode: bool) -> nn.Module:
    """`train` on a held module, in terms that a compiler can trace."""
    module.training = False
    for child in module.children():
        child.train(mode)
    return module


def _is_still_wholly_frozen(root: nn.Module) -> bool:
    """Whether every module is held and every parameter frozen, so that no update is needed.

    Trainers call `train()` in every step, and this test is much quicker than the update.
    """
    stack = [root]
    seen: set[Any] = {root, None}  # None stands in `_modules` for a child that was left out
    while stack:
        module = stack.pop()
        hold = hold_of(module)
        if hold is None or not hold.is_lasting:
            return False
        # Such an attribute, as NEFTune's, may be set after the freeze, and then ends the hold.
        for name in EXEMPTING_ATTRIBUTES:
            if name in module.__dict__:
                return False
        for param in own_parameters(module).values():
            if param is None:
                continue
            record = record_of(param)
            if record is None or not record.is_frozen_with_eval(param):
                return False
        for child in own_modules(module).values():
            if child not in seen:
                seen.add(child)
                stack.append(child)
    return True


@transaction
def _recompute_which_modules_are_held(module: nn.Module, mode: bool) -> None:
    """Apply the rules for holds to all under `module`. What is released goes to `mode`."""
    tree = Tree(module)
    with LOCK:
        recorded = ensure_records_outside_functional_call(tree)
        if recorded is None:  # `functional_call` has put other tensors in the parameters' places
            return
        update_before_train(tree, recorded, ensure_holds(tree), mode)


@extension_point
def refreeze_flags_set_by_libraries(module: nn.Module) -> None:
    """Switch off frozen flags that a library has switched on just before it calls `train()`.

    peft does that when it activates an adapter, so its integration registers a function here.
    """


@extension_point
def on_eval_call() -> None:
    """Runs at each `eval()` that we intercept.

    Lightning's integration registers a function here. After a validation, Lightning restores the
    modes with no call of `train()`, so the integration has to tell the holds.
    """


def ensure_holds(tree: Tree) -> Holds:
    """The hold of each module, made where it is missing. Call this under the lock.

    A hold is an attribute of its module, or lies in `idle_holds` while it has nothing to remember.
    """
    return {
        module: idle_holds.get(id(module)) or _ensure_attached_hold(module)
        for module in tree.modules
    }


def _ensure_attached_hold(module: nn.Module) -> Hold:
    hold = hold_of(module)
    if hold is not None and hold.module_ref() is module:
        return hold
    # It has no hold, or it is a shallow copy that came with the hold of its original.
    return Guard.attach_to(module, original=hold)


def _pass_hold_on(parent: nn.Module, name: str, new: nn.Module) -> None:
    """A module that takes over a held BatchNorm's tensors, as `SyncBatchNorm` does, is held too.

    This runs whenever `new` is about to become the child `name` of `parent`.
    """
    if name not in own_modules(parent):
        return
    old = own_modules(parent)[name]
    if old is None or not _takes_over_held_batch_norm(old, new):
        return
    with LOCK:
        # Enter the parameters' records in the map of `new`, so that its copies get their freezes.
        ensure_records_outside_functional_call(Tree(new))
        share_freeze_ownership(old, new)  # what was called on `old` counts as called on `new`
        old_hold = getattr(old, HOLD)
        hold = Guard.attach_to(new, original=old_hold)
        new.training = False
        keeps_module_alive = old_hold.keepalive_ref is not None
        hold.keepalive_ref = new if keeps_module_alive else None
        hold.intercept_train(new)


def _takes_over_held_batch_norm(old: nn.Module, new: nn.Module) -> bool:
    """Whether `old` is a held BatchNorm, and `new` has some of its tensors but no hold yet."""
    if not is_held(old) or "running_mean" not in own_buffers(old):
        return False
    return hold_of(new) is None and not _tensors_of(old).isdisjoint(_tensors_of(new))


def _tensors_of(module: nn.Module) -> set[object]:
    return {*module.parameters(recurse=False), *module.buffers(recurse=False)}
