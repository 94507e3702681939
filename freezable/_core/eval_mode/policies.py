"""Known classes in which eval mode does more than stop noise and statistics.

To *hold* a frozen module is to keep it in eval mode, whatever `train()` asks for.

A detector's head computes its losses only in training mode, and cuDNN refuses the backward pass of
an RNN in eval mode. An `EvalModePolicy` says how to hold such a class without that harm.

Policies go by the names of classes, so that no library is imported. Those for torch are here, and
the others in `_integrations`. `tests/support/census.txt` says why some such classes have none.
"""

import weakref
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

from ..._torch.extension_points import package_of
from ..._torch.private.compiler import constant_when_compiled
from . import repairs
from .for_call import restore_attributes
from .source import SURVEYED, methods_needing_explicit_eval


class EvalModePolicy(NamedTuple):
    """How to hold the modules of one class. A subclass goes by the nearest base that has one."""

    #: Whether a hold leaves the module's own mode alone. Its children are held all the same.
    is_exempt: bool = False
    #: With `is_exempt`, a glob for the class of the whole network around the module. If that is
    #: held, the module is too, so that a frozen network predicts. An empty glob names none.
    unless_inside: str = ""
    #: Forward hooks for while it is held, in a model that would otherwise train.
    pre_hook: Callable[..., Any] | None = None
    post_hook: Callable[..., Any] = restore_attributes
    #: Whether the hooks are there in a model in eval mode too.
    hook_in_eval: bool = False
    #: Whether it can take no forward hook, or would lose a fast path to one and give other outputs.
    takes_no_hooks: bool = False
    #: The methods that may use `training` for more than dropout. `doubt.py` makes them raise until
    #: the user chooses an `eval=`. This is never registered: it comes from the class's code.
    methods_needing_explicit_eval: tuple[str, ...] = ()

    def pre_hook_while_held(self, would_train: bool) -> Callable[..., Any] | None:
        """The pre-hook for a held module, if any. `would_train` is its mode without the hold."""
        if would_train or self.hook_in_eval:
            return self.pre_hook
        return None


#: It is held like any other module.
ORDINARY = EvalModePolicy()
#: It is never held.
NEVER_HELD = EvalModePolicy(is_exempt=True)
#: It is held only together with the module that calls it.
FOLLOWS_PARENT = EvalModePolicy(is_exempt=True, unless_inside="*")

#: By the package, and the pattern for the name of the class.
POLICIES: dict[tuple[str, str], EvalModePolicy] = {}
#: The policies' pre-hooks by name. Traced code can be handed a name as a constant, but no function.
PRE_HOOKS_BY_NAME: dict[str, Callable[..., Any]] = {}
#: A module of any class that has one of these attributes is never held.
EXEMPTING_ATTRIBUTES: list[str] = []
_policy_cache: weakref.WeakKeyDictionary[type[nn.Module], EvalModePolicy] = (
    weakref.WeakKeyDictionary()
)


def register_policy(package: str, names: str, policy: EvalModePolicy) -> None:
    """Use `policy` for the classes of the top-level `package` that have these names.

    `names` are separated by spaces. Each may be a glob. "Attention" names every class of that name
    in the package, and "levit.Attention" names only the one in `levit.py`.

    Call this at import time, because `policy_for` caches each class's policy and never updates it.
    """
    for name in names.split():
        POLICIES[package, name] = policy
    if policy.pre_hook:  # code that `torch.compile` traces has to look the hook up by its name
        PRE_HOOKS_BY_NAME[policy.pre_hook.__name__] = policy.pre_hook


def register_surveyed(*packages: str) -> None:
    """Declare that every class in these packages which needs a policy has one.

    In other packages, we search a class's code for uses of `training` beyond dropout, and ask the
    user to choose an `eval=` if we find any. We skip that search for the code of these packages.
    """
    SURVEYED.update(packages)


def policy_for(cls: type[nn.Module]) -> EvalModePolicy:
    """The registered policy of a class, with `methods_needing_explicit_eval` filled in."""
    policy = _policy_cache.get(cls)
    if policy is None:
        policy = _registered_for(cls)
        # Search the class's code for methods that may use `training` for more than dropout.
        method_names = methods_needing_explicit_eval(cls)
        if method_names:
            policy = policy._replace(methods_needing_explicit_eval=method_names)
        _policy_cache[cls] = policy
    return policy


@constant_when_compiled
def exemption_of(cls: type[nn.Module]) -> tuple[bool, str]:
    """The `is_exempt` and `unless_inside` of a class's policy, for code that is being compiled.

    `torch.compile` runs this function without tracing it, and treats the result as a constant. So
    the result is a plain bool and string, and not the whole policy with its hooks.
    """
    policy = policy_for(cls)
    return policy.is_exempt, policy.unless_inside


def _registered_for(cls: type) -> EvalModePolicy:
    """The policy of the class or of its nearest base that has one, or else `ORDINARY`."""
    for base in cls.__mro__:
        own_package = package_of(base)
        # A pattern matches the end of this name, as "RNNBase" does "torch.nn.modules.rnn.RNNBase".
        full_name = f"{base.__module__}.{base.__name__}"
        for (package, pattern), policy in POLICIES.items():
            if package == own_package and fnmatchcase(full_name, f"*.{pattern}"):
                return policy
    return ORDINARY


# In eval mode these two take an inference path, after which later layers cannot train.
register_policy(
    "torch",
    "TransformerEncoder",
    EvalModePolicy(
        pre_hook=repairs.choose_inference_paths, post_hook=repairs.restore_inference_paths
    ),
)
register_policy("torch", "TransformerEncoderLayer", FOLLOWS_PARENT._replace(takes_no_hooks=True))
register_policy("torch", "ScriptModule", EvalModePolicy(takes_no_hooks=True))
register_policy(
    "torch", "MultiheadAttention", EvalModePolicy(pre_hook=repairs.keep_attention_finite)
)
register_policy(
    "torch", "RNNBase", EvalModePolicy(pre_hook=repairs.let_cudnn_run_backward, hook_in_eval=True)
)
