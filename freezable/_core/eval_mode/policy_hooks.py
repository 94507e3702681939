"""Giving a held module the hooks that its policy asks for, and taking them off again.

A module is *held* while it is kept in eval mode, whatever `train()` asks for, and its `Hold` has
that state. The *policy* of its class names the hooks that make up for unwanted effects of eval
mode.
"""

from typing import Any

from torch import nn

from ..._torch.hooks import HOLD_HOOKS_KEY, add_hooks, has_hooks, remove_hooks, swap_in_hooks
from ..._torch.private.compiler import constant_when_compiled
from .doubt import sync_asking_overrides
from .for_call import restore_attributes
from .hold import Hold
from .policies import PRE_HOOKS_BY_NAME, policy_for


def sync_eval_hooks(module: nn.Module, hold: Hold) -> None:
    """Add or remove the hooks and method overrides that the module needs while it is held."""
    policy = hold.policy
    if policy.pre_hook is not None:
        _sync_forward_hooks(module, hold)
    if policy.methods_needing_explicit_eval:
        # These methods read `training`, so in eval mode they may skip a loss or a gradient. While a
        # freeze with no `eval=` holds the module, they raise an error that asks for an `eval=`.
        sync_asking_overrides(module, hold)


def _sync_forward_hooks(module: nn.Module, hold: Hold) -> None:
    """Give the module its policy's forward hooks if it needs them now, or else take them off."""
    wanted_hook = None
    if hold.mode_after_hold is not None:  # the module is held
        # Some policies need their hook only if the module would be training without the hold.
        wanted_hook = hold.policy.pre_hook_while_held(would_train=hold.mode_after_hold)
    is_hooked = has_hooks(module, HOLD_HOOKS_KEY)
    if wanted_hook and not is_hooked:
        add_hooks(module, HOLD_HOOKS_KEY, wanted_hook, hold.policy.post_hook, with_kwargs=True)
    elif is_hooked and not wanted_hook:
        remove_hooks(module, HOLD_HOOKS_KEY)


def add_eval_hooks_while_traced(module: nn.Module, mode: bool) -> dict[str, Any]:
    """Give a module its policy's hooks for an `as_frozen()` block under a compiler.

    `mode` is the module's mode before the block. A compiler cannot trace a write into a module's
    dicts of hooks, so this replaces those dicts with extended copies. It returns the old dicts,
    each under its attribute's name, for the block to put back when it ends. The result is empty if
    no hook was added, as when the module needs none or has them already.
    """
    hook_name = _pre_hook_name(type(module), mode)
    if not hook_name or has_hooks(module, HOLD_HOOKS_KEY):
        return {}
    pre_hook = PRE_HOOKS_BY_NAME[hook_name]
    # The pre-hook may change attributes for one call, and `restore_attributes` changes them back.
    return swap_in_hooks(module, HOLD_HOOKS_KEY, before=pre_hook, after=restore_attributes)


@constant_when_compiled
def _pre_hook_name(cls: type[nn.Module], mode: bool) -> str:
    """The name of the pre-hook that a compiled block gives a module of this class, or "" for none.

    `mode` is the module's mode before the block. This returns a name and not the hook itself,
    because a compiler takes only literals as constants.
    """
    policy = policy_for(cls)
    hook = policy.pre_hook_while_held(would_train=mode)
    # The caller always adds `restore_attributes` as the post-hook. Only `TransformerEncoder` needs
    # another post-hook, and its hooks act only under a lasting freeze, so it gets none.
    if hook is None or policy.post_hook is not restore_attributes:
        return ""
    return hook.__name__
