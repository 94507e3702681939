"""Beginning and ending holds, and changing the modes of modules around them.

For most modules, a change of mode is one write of `training`. Those that override `train()` take
the slower way through `own_train`.

A module is *held* while it is kept in eval mode, whatever `train()` asks for, and its `Hold` has
that state. A hold is *lasting* if it does not depend on a *block*, which is a `with as_frozen()`
statement. A hold's `mode_after_hold` is the mode to return to, or None if the module is not held.
Its `policy` may give the module hooks while it is held, which `sync_eval_hooks` adds and removes.
"""

from typing import Any

from torch import nn

from ..._torch.tree import Tree, own_modules
from ..transaction import LOCK, defer
from .for_call import has_replaced_attributes, restore_attributes
from .hold import Hold, Holds, any_hold_of, attach_or_detach_holds, hold_of
from .own_train import (
    call_own_train,
    call_pending_train,
    inside_train,
    modules_running_train,
    original_train,
    overrides_train,
    schedule_own_train,
    set_training_attribute,
)
from .policies import ORDINARY
from .policy_hooks import sync_eval_hooks
from .statistics import watch_for_update_bn


def switch(tree: Tree, holds: Holds, held: set[nn.Module]) -> None:
    """Begin and end holds, so that exactly the modules in `held` are held.

    This runs under the lock. A module's own `train` is called later in the transaction. Each step
    is one that the next `switch` can complete or reverse, should a Ctrl-C come in between.
    """
    wrapped_modes = {wrapper: inner.training for wrapper, inner in tree.wrappers.items()}
    for module, hold in holds.items():
        mode_after_hold = hold.mode_after_hold  # None if the module is not held so far
        if module not in held:
            if mode_after_hold is not None:
                _end_hold(module, hold, mode_after_hold)
        elif mode_after_hold is None:
            _begin_hold(module, hold)
        elif module.training and _was_switched_on_by_hand(module, hold):
            set_training_attribute(module, False)

        if hold.has_eval_hooks:
            sync_eval_hooks(module, hold)
        if hold.pending_mode is not None:  # the module's own `train` is yet to be called
            defer(call_pending_train, module, hold)
    attach_or_detach_holds(holds)
    if wrapped_modes:
        defer(_switch_wrappers, tree, wrapped_modes)


def _was_switched_on_by_hand(module: nn.Module, hold: Hold) -> bool:
    """Of a held module that is in training mode, whether somebody has assigned `training`.

    Otherwise its own `train(False)` is yet to be called, or our hook has switched it on for a call.
    """
    return hold.pending_mode is None and not has_replaced_attributes(module)


def _begin_hold(module: nn.Module, hold: Hold) -> None:
    """Remember the module's mode, put it in eval mode, and intercept its `train`."""
    attributes = module.__dict__
    if overrides_train(type(module), attributes):
        # Another call of ours may be about to run its `train(True)`, or be running it now.
        is_about_to_train = bool(hold.pending_mode or hold.running_mode)
        was_training = module.training or is_about_to_train
        hold.mode_after_hold = hold.last_requested_mode = was_training
        schedule_own_train(module, hold, mode=False, is_change=was_training)
    else:
        hold.mode_after_hold = hold.last_requested_mode = attributes["training"]
        attributes["training"] = False
    hold.install(module)


def _end_hold(module: nn.Module, hold: Hold, mode: bool) -> None:
    """Give the module its `train` back, and put it in `mode`."""
    if hold.policy.pre_hook:
        # That hook changes attributes for one call. A Ctrl-C may have skipped putting them back.
        restore_attributes(module, for_all_threads=True)
    if not hold.is_watching:  # a watching hold goes on intercepting `train()`
        hold.remove(module)
    attributes = module.__dict__
    if overrides_train(type(module), attributes):
        leaves_eval_mode = mode
        schedule_own_train(module, hold, mode, is_change=leaves_eval_mode)
    else:
        attributes["training"] = mode
    hold.mode_after_hold = None


def _switch_wrappers(tree: Tree, modes_before: dict[nn.Module, bool]) -> None:
    """A wrapper such as DDP's takes on the mode of its module, if that has changed."""
    for wrapper, inner in tree.wrappers.items():
        if inner.training != modes_before[wrapper]:
            wrapper.training = inner.training


def train_subtree(root: nn.Module, mode: bool) -> None:
    """`nn.Module.train`, with held modules left in eval mode."""
    stack = [root]
    seen: set[Any] = {root, None}  # None stands in `_modules` for a child that was left out
    while stack:
        with LOCK:
            overriding = _walk_until_own_train(stack, seen, mode)
        if overriding is not None:  # its `train` is the user's code, which must not hold the lock
            with inside_train(overriding):
                original_train(overriding)(mode)


def _walk_until_own_train(stack: list[nn.Module], seen: set[Any], mode: bool) -> nn.Module | None:
    """Go on with `train_subtree`'s walk, until a module that is not held has a `train` of its own.

    Returns that module, or None at the end. `stack` has the modules yet to visit, and `seen` all
    that were ever put on it. Both are updated, so that the next call goes on from there.
    """
    while stack:
        module = stack.pop()
        hold = hold_of(module)
        if hold is not None and hold.mode_after_hold is not None:
            _train_held(module, hold, mode)
        elif overrides_train(type(module), module.__dict__):
            return module
        else:
            set_training_attribute(module, mode)
        children = own_modules(module)
        if children:
            for child in reversed(children.values()):
                if child not in seen:
                    seen.add(child)
                    stack.append(child)
    return None


def _train_held(module: nn.Module, hold: Hold, mode: bool) -> None:
    """What `train(mode)` does to a held module: it stays in eval mode, and notes the request."""
    set_training_attribute(module, False)
    # A block restores the modes that it found, so only a lasting hold notes a `train()`.
    if mode and hold.is_lasting:
        hold.mode_after_hold = True
    if mode and hold.statistics_version is not None:  # it is a BatchNorm
        watch_for_update_bn(module, hold)
    if hold.has_eval_hooks:  # only those read `last_requested_mode`
        hold.last_requested_mode = mode
        sync_eval_hooks(module, hold)


def set_mode_now_or_after_hold(module: nn.Module, mode: bool) -> None:
    """Set the mode of this one module or, if it is held, the mode that it returns to.

    Call this without the lock.
    """
    with LOCK:
        hold = any_hold_of(module)
        if hold is not None and hold.is_held:
            hold.mode_after_hold = mode
            sync_eval_hooks(module, hold)
            return
        is_plain = not overrides_train(type(module), module.__dict__)
        # Its own `train` is called only for a real change, and never from inside itself.
        if is_plain or module.training == mode or module in modules_running_train.get():
            set_training_attribute(module, mode)
            return
    if hold is None:  # `call_own_train` needs one to keep a note in, so give it a throwaway one
        hold = Hold(module, policy=ORDINARY, is_freezable_module=False)
    call_own_train(module, hold, mode)
