"""Giving a held module the hooks that its policy asks for, and taking them off again.

A module is *held* while it is kept in eval mode, whatever `train()` asks for, and its `Hold` has
that state. The *policy* of its class names the hooks that make up for unwanted effects of eval
mode. The *question* is an error that asks the user to choose an `eval=`, for a class whose code
reads `training`.
"""

from typing import Any

from torch import nn

from ..._torch.hooks import HOLD_HOOKS_KEY, add_hooks, has_hooks, remove_hooks, swap_in_hooks
from ..._torch.private.compiler import constant_when_compiled
from .doubt import sync_question
from .for_call import restore_attributes
from .hold import Hold
from .policies import PRE_HOOKS_BY_NAME, policy_for


def sync_eval_hooks(module: nn.Module, hold: Hold) -> None:
    """Add or remove the hooks, and the question about eval mode, as the hold now requires."""
    policy = hold.policy
    pre_hook = None
    if hold.mode_after_hold is not None:  # the module is held
        pre_hook = policy.pre_hook_while_held(would_train=hold.mode_after_hold)
    if pre_hook:
        if not has_hooks(module, HOLD_HOOKS_KEY):
            add_hooks(module, HOLD_HOOKS_KEY, pre_hook, policy.post_hook, with_kwargs=True)
    elif policy.pre_hook and has_hooks(module, HOLD_HOOKS_KEY):
        remove_hooks(module, HOLD_HOOKS_KEY)
    if policy.methods_that_ask:  # the class may use `training` for more than dropout
        sync_question(module, hold)


def add_eval_hooks_while_traced(module: nn.Module, mode: bool) -> dict[str, Any]:
    """Give a module its policy's hooks for an `as_frozen()` block under a compiler.

    `mode` is the module's mode before the block. Traced code has to replace the module's dicts of
    hooks, so this returns the old ones by name, for the block to put back when it ends.
    """
    name = _pre_hook_name(type(module), mode)
    if not name or has_hooks(module, HOLD_HOOKS_KEY):
        return {}
    return swap_in_hooks(
        module, HOLD_HOOKS_KEY, before=PRE_HOOKS_BY_NAME[name], after=restore_attributes
    )


@constant_when_compiled
def _pre_hook_name(cls: type[nn.Module], mode: bool) -> str:
    """The name of the hook, since a compiler takes only literals as constants. "" means none."""
    policy = policy_for(cls)
    hook = policy.pre_hook_while_held(would_train=mode)
    # Hooks with a custom post-hook cannot be traced, so compiled blocks skip them.
    if hook is None or policy.post_hook is not restore_attributes:
        return ""
    return hook.__name__
