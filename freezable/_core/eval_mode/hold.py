"""Whether and why one module is held in eval mode.

Every module that a call has reached has a `Hold`, whether or not it is held right now. The module
is held exactly while `mode_after_hold` is not None. A hold with nothing to remember is *idle*: it
is kept outside its module, so that the module copies and pickles as if this package were not there.

A *lasting* freeze comes from `freeze` or `train_only`, and a *block* from `with as_frozen()`. A
*claim* records that one of those has selected the module. A class's *policy* says what special care
it needs in eval mode.
"""

from typing import Any, TypeAlias

from torch import nn

from ..._torch.overrides import Override
from ..grad_map import ByModule
from ..record import Claim

#: The attribute under which a module has its hold.
HOLD = "_freezable_hold"


class Hold(Override):
    """The mode state of one module. While the module is held, it also overrides its `train`."""

    name = "train"
    survives_copy = True

    def __init__(self, module: nn.Module, policy: Any, is_freezable_module: bool) -> None:
        # `Override.__init__` is skipped, since it would store a `function`, which a hold lacks, and
        # a plain weak reference. This one also drops the module's entry from `idle_holds` when the
        # module is freed.
        self.module_ref = idle_holds.weakref_that_evicts(module)
        self.module_id = id(module)
        #: The `EvalModePolicy` of the module's class.
        self.policy = policy
        #: Whether that policy gives the module hooks or overrides while it is held.
        self.has_eval_hooks = bool(policy.pre_hook or policy.methods_needing_explicit_eval)
        self.is_freezable_module = is_freezable_module

        # Why it may be held, besides having only frozen parameters.
        #: One claim for each lasting call, and for each open block, that has selected the module.
        self.claims: tuple[Claim, ...] = ()
        self.block_claims: tuple[Claim, ...] = ()
        #: Whether `freeze_stats` holds the module, whatever its parameters do.
        self.has_frozen_stats = False

        # Whether it is held.
        #: The mode to return to when the hold ends, or None if the module is not held. `train()`
        #: sets it to True. `eval()` leaves it alone, since Lightning calls that for a validation
        #: and never calls `train()` afterwards.
        self.mode_after_hold: bool | None = None
        #: The mode that the latest `train()` or `eval()` asked for. The policy's hooks and
        #: overrides need it, so it is kept up to date only if the hold `has_eval_hooks`.
        self.last_requested_mode = True
        #: Whether the module stays held once all blocks have ended.
        self.is_lasting = False
        #: Whether `train()` is intercepted although the module is not held. That is so if the
        #: module may need holding by the next `train()`, as after a freeze of its child.
        self.watches_train_calls = False
        #: The module itself, if the hold has to keep it alive. When the hold stands in for `train`,
        #: a weak reference alone would let `make_model().train()` free the model before the call.
        self.keepalive_ref: nn.Module | None = None

        # Only for a BatchNorm.
        #: Under a lasting hold, the version of its statistics when we last looked. A new version
        #: tells `train()` that `swa_utils.update_bn` may have reset the statistics.
        self.statistics_version: int | None = None

        # Only for a module that overrides `train`. `own_train.py` uses these.
        #: The mode with which we have yet to call that method.
        self.pending_mode: bool | None = None
        #: The mode with which we are calling that method now.
        self.running_mode: bool | None = None
        #: An object that identifies the run of `call_pending_train` which is making that call.
        self.running_call: object = None
        #: Whether we switched `training` off because the method ignored a `train(False)`. If so, we
        #: have to switch it back on when the hold ends.
        self.we_switched_training_off = False

    @property
    def is_held(self) -> bool:
        return self.mode_after_hold is not None

    def intercept_train(self, module: nn.Module) -> None:
        """Make `module.train()` call this hold, by installing the hold as an instance attribute.

        A `FreezableModule` needs no such attribute, since its class already has our `train`. The
        exception is one whose instance has a `train` attribute, which hides the class's method.
        """
        class_intercepts = self.is_freezable_module and "train" not in module.__dict__
        if not class_intercepts:
            self.install(module)

    #: Gives the module its own `train` back.
    restore_train = Override.remove


Holds: TypeAlias = dict[nn.Module, Hold]
#: The holds that have nothing to remember, by the `id` of their modules.
idle_holds: ByModule[Hold] = ByModule()


def hold_of(module: nn.Module) -> Hold | None:
    """The module's hold, unless that is idle."""
    hold = module.__dict__.get(HOLD)
    return hold if isinstance(hold, Hold) else None


def is_held(module: nn.Module) -> bool:
    hold = hold_of(module)
    return hold is not None and hold.mode_after_hold is not None


def attach_only_holds_in_use(holds: Holds) -> None:
    """Put the holds that are in use on their modules, and make the others idle.

    A hold is in use if its module is held or claimed, if the hold watches for calls of `train`, or
    if we have yet to call the module's own `train`.
    """
    for module, hold in holds.items():
        attributes = module.__dict__
        if (
            hold.mode_after_hold is not None
            or hold.claims
            or hold.block_claims
            or hold.watches_train_calls
            or hold.pending_mode is not None
        ):
            if HOLD not in attributes:
                idle_holds.pop(hold.module_id, None)
                attributes[HOLD] = hold
        elif HOLD in attributes and attributes[HOLD] is hold:
            idle_holds[hold.module_id] = hold
            del attributes[HOLD]


def detach_hold_if_unused(module: nn.Module, hold: Hold) -> None:
    """Make one hold idle if it has nothing to remember. Otherwise see that it is on its module."""
    attach_only_holds_in_use({module: hold})


def attached_or_idle_hold_of(module: nn.Module) -> Hold | None:
    """The module's hold, even if that is idle."""
    return hold_of(module) or idle_holds.get(id(module))
