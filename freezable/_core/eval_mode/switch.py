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
from .hold import Hold, Holds, attach_or_detach_holds, hold_of, idle_holds
from .own_train import (
    call_own_train,
    call_pending_train,
    has_own_train,
    inside_train,
    modules_running_train,
    original_train,
    schedule_own_train,
    set_training_attribute,
)
from .policy_hooks import sync_eval_hooks
from .statistics import notice_reset


def switch(tree: Tree, holds: Holds, held: set[nn.Module]) -> None:
    """Begin and end holds, so that exactly the modules in `held` are held.

    This runs under the lock. A module's own `train` is called later in the transaction. Each step
    is one that the next `switch` can complete or reverse, should a Ctrl-C come in between.
    """
    wrapped_modes = {wrapper: inner.training for wrapper, inner in tree.wrappers.items()}
    for module, hold in holds.items():
        if module not in held:
            if hold.mode_after_hold is not None:
                _end_hold(module, hold, hold.mode_after_hold)
        elif hold.mode_after_hold is None:
            _begin_hold(module, hold)
        # It stays held. A pending `train`, or a hook during a call, may leave `training` on.
        elif module.training and hold.pending_mode is None and not has_replaced_attributes(module):
            set_training_attribute(module, False)  # somebody has assigned `training` by hand
        policy = hold.policy
        if policy.pre_hook or policy.methods_in_doubt:
            sync_eval_hooks(module, hold)
        if hold.pending_mode is not None:
            defer(call_pending_train, module, hold)
    attach_or_detach_holds(holds)
    if wrapped_modes:
        defer(_switch_wrappers, tree, wrapped_modes)


def _begin_hold(module: nn.Module, hold: Hold) -> None:
    """Remember the module's mode, put it in eval mode, and intercept its `train`."""
    attributes = module.__dict__
    if has_own_train(type(module), attributes):
        # Another call may be about to put it in training mode.
        mode = module.training or bool(hold.pending_mode or hold.running_mode)
        hold.mode_after_hold = hold.requested_mode = mode
        schedule_own_train(module, hold, False, is_change=mode)
    else:
        hold.mode_after_hold = hold.requested_mode = attributes["training"]
        attributes["training"] = False
    hold.install(module)


def _end_hold(module: nn.Module, hold: Hold, mode: bool) -> None:
    """Give the module its `train` back, and put it in `mode`."""
    if hold.policy.pre_hook:
        restore_attributes(
            module, for_all=True
        )  # a Ctrl-C may have skipped the hook that does this
    if not hold.is_watching:  # a watching hold goes on intercepting `train()`
        hold.remove(module)
    attributes = module.__dict__
    if has_own_train(type(module), attributes):
        schedule_own_train(module, hold, mode, is_change=mode)  # it is in eval mode now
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
            overriding = _write_modes(stack, seen, mode)
        if overriding is not None:  # its `train` is the user's code, which must not hold the lock
            with inside_train(overriding):
                original_train(overriding)(mode)


def _write_modes(stack: list[nn.Module], seen: set[Any], mode: bool) -> nn.Module | None:
    """Go on with `train_subtree`'s walk, giving `mode` to each module that is not held.

    It stops at the next such module that has its own `train`, and returns it, or None at the end.
    `stack` has the modules yet to visit, and `seen` all that were ever put on it.
    """
    while stack:
        module = stack.pop()
        hold = hold_of(module)
        if hold is not None and hold.mode_after_hold is not None:
            set_training_attribute(module, False)
            # A block restores the modes that it found, so only a lasting hold notes a `train()`.
            if mode and hold.is_lasting:
                hold.mode_after_hold = True
            if mode and hold.statistics_version is not None:
                notice_reset(module, hold)  # `update_bn` may have just reset this BatchNorm
            if hold.policy.pre_hook or hold.policy.methods_in_doubt:
                hold.requested_mode = mode
                sync_eval_hooks(module, hold)
        elif has_own_train(type(module), module.__dict__):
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


def set_mode_now_or_after_hold(module: nn.Module, mode: bool) -> None:
    """Set the mode of this one module or, if it is held, the mode that it returns to.

    Call this without the lock.
    """
    with LOCK:
        hold = hold_of(module)
        if hold is not None and hold.mode_after_hold is not None:
            hold.mode_after_hold = mode
            sync_eval_hooks(module, hold)
            return
        is_plain = not has_own_train(type(module), module.__dict__)
        # Its own `train` is called only for a real change, and never from inside itself.
        if is_plain or module.training == mode or module in modules_running_train.get():
            set_training_attribute(module, mode)
            return
    # `call_own_train` keeps a note in the hold, so a module without one gets a throwaway one.
    hold = hold or idle_holds.get(id(module)) or Hold(module, None, is_freezable_module=False)
    call_own_train(module, hold, mode)
