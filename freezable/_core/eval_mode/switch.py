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
from .hold import Hold, Holds, attach_only_holds_in_use, attached_or_idle_hold_of, hold_of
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
from .statistics import watch_for_update_bn, watch_for_update_bn_in_block


def set_held_modules(tree: Tree, holds: Holds, held: set[nn.Module]) -> None:
    """Begin and end holds, so that exactly the modules in `held` are held.

    `holds` has a hold for each module, whether it is held or not. If a Ctrl-C interrupts this
    function, the next call of it can finish or reverse what was done.

    This runs under the lock, where the user's code must not run. So calls of a module's own `train`
    go to `defer`, which runs them later in the transaction, without the lock.
    """
    # Note the mode of the module inside each wrapper, such as DDP's, to see later if it changed.
    wrapped_modes = {wrapper: inner.training for wrapper, inner in tree.wrappers.items()}
    for module, hold in holds.items():
        should_be_held = module in held
        is_held = hold.mode_after_hold is not None
        if should_be_held and not is_held:
            _begin_hold(module, hold)
        elif is_held and not should_be_held:
            _end_hold(module, hold)
        elif is_held and module.training and not _is_training_on_for_our_reasons(module, hold):
            set_training_attribute(module, False)  # somebody has assigned `training` by hand

        if hold.has_eval_hooks:
            sync_eval_hooks(module, hold)
        if hold.pending_mode is not None:  # the module's own `train` is yet to be called
            defer(call_pending_train, module, hold)
    attach_only_holds_in_use(holds)  # a module that is released keeps no attribute of ours
    if wrapped_modes:
        defer(_switch_wrappers, tree, wrapped_modes)


def _is_training_on_for_our_reasons(module: nn.Module, hold: Hold) -> bool:
    """Whether one of our own steps explains why a held module is in training mode just now."""
    own_train_is_yet_to_run = hold.pending_mode is not None
    # One of our pre-hooks may have set `training` for the length of a forward call.
    return own_train_is_yet_to_run or has_replaced_attributes(module)


def _begin_hold(module: nn.Module, hold: Hold) -> None:
    """Remember the module's mode, put it in eval mode, and intercept its `train`.

    If the module has a `train` of its own, we only schedule the call of `train(False)` here.

    The mode is remembered twice. `mode_after_hold` is the mode to return to. `last_requested_mode`
    tells the policy's hooks whether the user wants training or evaluation at the moment.
    """
    attributes = module.__dict__
    if overrides_train(type(module), attributes):
        # An earlier unfreeze may have scheduled the module's `train(True)`, or still be running it.
        # The module then counts as training, although `module.training` may not show that yet.
        is_about_to_train = hold.pending_mode is True or hold.running_mode is True
        was_training = module.training or is_about_to_train
        hold.mode_after_hold = hold.last_requested_mode = was_training
        schedule_own_train(module, hold, from_mode=was_training, to_mode=False)
    else:
        hold.mode_after_hold = hold.last_requested_mode = attributes["training"]
        attributes["training"] = False
    hold.intercept_train(module)


def _end_hold(module: nn.Module, hold: Hold) -> None:
    """Put a held module in its `mode_after_hold`, and stop intercepting `train` if we can."""
    mode = hold.mode_after_hold
    assert mode is not None
    if hold.policy.pre_hook:
        # The policy's pre-hook changes attributes of the module for the length of one forward call.
        # Put them back, in case a Ctrl-C has kept such a call from doing so.
        restore_attributes(module, for_all_threads=True)
    # Go on intercepting `train()` if the module may need holding again. Say that its own parameters
    # stay frozen, and only its child trains. A later `freeze(child)` cannot see this module, so the
    # module's next `train()` has to begin the new hold.
    if not hold.watches_train_calls:
        hold.restore_train(module)
    attributes = module.__dict__
    if overrides_train(type(module), attributes):
        schedule_own_train(module, hold, from_mode=False, to_mode=mode)
    else:
        attributes["training"] = mode
    hold.mode_after_hold = None


def _switch_wrappers(tree: Tree, modes_before: dict[nn.Module, bool]) -> None:
    """A wrapper such as DDP's takes on the mode of its module, if that has changed."""
    for wrapper, inner in tree.wrappers.items():
        if inner.training != modes_before[wrapper]:
            wrapper.training = inner.training


def train_subtree(root: nn.Module, mode: bool) -> None:
    """`nn.Module.train`, with held modules left in eval mode.

    We set the modes ourselves, under the lock. When the walk meets a module that has a `train` of
    its own, we release the lock and call that method, which also deals with the module's children.
    """
    stack = [root]
    seen: set[Any] = {root, None}  # None stands in `_modules` for a child that was left out
    while stack:
        with LOCK:
            overriding = _walk_until_own_train(stack, seen, mode)
        if overriding is not None:
            # Mark that this `train` is running, so that a `freeze()` in it does not call it again.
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
    """What `train(mode)` does to a held module: it stays in eval mode, and notes the request.

    Under a lasting hold, `train(True)` sets the mode to return to, but `eval()` does not. Lightning
    calls `eval()` for a validation, and then restores the modes by assigning `training`, which a
    hold does not see. If that `eval()` counted, a module that is unfrozen after a validation would
    stay in eval mode.

    `swa_utils.update_bn` resets a BatchNorm's statistics and then calls `train()`. If this is that
    call, the module may gather new statistics although it is held.
    """
    set_training_attribute(module, False)
    if mode and hold.is_lasting:
        hold.mode_after_hold = True
        is_batch_norm = hold.statistics_version is not None
        if is_batch_norm:
            watch_for_update_bn(module, hold)
    elif mode:  # only a block holds the module, and will restore the mode from before the block
        watch_for_update_bn_in_block(module)
    if hold.has_eval_hooks:  # the policy has hooks, and they depend on the requested mode
        hold.last_requested_mode = mode
        sync_eval_hooks(module, hold)


def set_mode_now_or_after_hold(module: nn.Module, mode: bool) -> None:
    """Set the mode of a module, but not of its children. If it is held, set the mode to return to.

    Call this without the lock, since it may run the module's own `train`, which is the user's code.
    """
    with LOCK:
        hold = attached_or_idle_hold_of(module)  # a module that is not held may have a hold too
        if hold is not None and hold.is_held:
            hold.mode_after_hold = mode
            sync_eval_hooks(module, hold)
            return
        has_own_train = overrides_train(type(module), module.__dict__)
        # Call the module's own `train` only if the mode changes, and never from inside that method.
        if not has_own_train or module.training == mode or module in modules_running_train.get():
            set_training_attribute(module, mode)
            return
    # `call_own_train` runs the module's `train`, and makes the children ignore that call. It needs
    # a hold only to keep a note in, so a throwaway hold will do if the module has none.
    if hold is None:
        hold = Hold(module, policy=ORDINARY, is_freezable_module=False)
    call_own_train(module, hold, mode)
