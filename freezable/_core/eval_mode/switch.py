"""Beginning and ending holds, and changing the modes of modules around them.

For most modules, a change of mode is one write of `training`. Those that override `train()` take
the slower way through `own_train`.

A module is *held* while it is kept in eval mode, whatever `train()` asks for, and its `Hold` has
that state. A hold is *lasting* if it does not depend on a *block*, which is a `with as_frozen()`
statement. A hold's `resume_mode` is the mode to return to, or None if the module is not held. Its
`policy` may give the module hooks while it is held, which `sync_eval_hooks` adds and removes.
"""

from typing import Any

from torch import nn

from ..._torch.tree import Tree, own_modules
from ..transaction import LOCK, afterwards
from .for_call import is_in_call, put_back
from .hold import Hold, Holds, hold_of, idle_holds, store_holds
from .own_train import (
    call_own_train,
    call_pending_train,
    has_own_train,
    inside_train,
    modules_in_train,
    original_train,
    schedule_own_train,
    write_flag,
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
            if hold.resume_mode is not None:
                _end_hold(module, hold, hold.resume_mode)
        elif hold.resume_mode is None:
            _begin_hold(module, hold)
        # It stays held. A pending `train`, or a hook during a call, may leave `training` on.
        elif module.training and hold.pending_mode is None and not is_in_call(module):
            write_flag(module, False)  # somebody has assigned `training` by hand
        policy = hold.policy
        if policy.hook or policy.mode_readers:
            sync_eval_hooks(module, hold)
        if hold.pending_mode is not None:
            afterwards(call_pending_train, module, hold)
    store_holds(holds)
    if wrapped_modes:
        afterwards(_switch_wrappers, tree, wrapped_modes)


def _begin_hold(module: nn.Module, hold: Hold) -> None:
    """Remember the module's mode, put it in eval mode, and intercept its `train`."""
    attributes = module.__dict__
    if has_own_train(type(module), attributes):
        # Another call may be about to put it in training mode.
        mode = module.training or bool(hold.pending_mode or hold.running_mode)
        hold.resume_mode = hold.requested_mode = mode
        schedule_own_train(module, hold, False, is_change=mode)
    else:
        hold.resume_mode = hold.requested_mode = attributes["training"]
        attributes["training"] = False
    hold.install(module)


def _end_hold(module: nn.Module, hold: Hold, mode: bool) -> None:
    """Give the module its `train` back, and put it in `mode`."""
    if hold.policy.hook:
        put_back(module, for_all=True)  # a Ctrl-C may have skipped the hook that does this
    if not hold.is_watching:  # a watching hold goes on intercepting `train()`
        hold.remove(module)
    attributes = module.__dict__
    if has_own_train(type(module), attributes):
        schedule_own_train(module, hold, mode, is_change=mode)  # it is in eval mode now
    else:
        attributes["training"] = mode
    hold.resume_mode = None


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
        if hold is not None and hold.resume_mode is not None:
            write_flag(module, False)
            # A block restores the modes that it found, so only a lasting hold notes a `train()`.
            if mode and hold.is_lasting:
                hold.resume_mode = True
            if mode and hold.statistics_version is not None:
                notice_reset(module, hold)  # `update_bn` may have just reset this BatchNorm
            if hold.policy.hook or hold.policy.mode_readers:
                hold.requested_mode = mode
                sync_eval_hooks(module, hold)
        elif has_own_train(type(module), module.__dict__):
            return module
        else:
            write_flag(module, mode)
        children = own_modules(module)
        if children:
            for child in reversed(children.values()):
                if child not in seen:
                    seen.add(child)
                    stack.append(child)
    return None


def change_mode(module: nn.Module, mode: bool) -> None:
    """Set the mode of this one module or, if it is held, the mode that it returns to.

    Call this without the lock.
    """
    with LOCK:
        hold = hold_of(module)
        if hold is not None and hold.resume_mode is not None:
            hold.resume_mode = mode
            sync_eval_hooks(module, hold)
            return
        is_plain = not has_own_train(type(module), module.__dict__)
        # Its own `train` is called only for a real change, and never from inside itself.
        if is_plain or module.training == mode or module in modules_in_train.get():
            write_flag(module, mode)
            return
    # `call_own_train` keeps a note in the hold, so a module without one gets a throwaway one.
    hold = hold or idle_holds.get(id(module)) or Hold(module, None, is_gated=False)
    call_own_train(module, hold, mode)
