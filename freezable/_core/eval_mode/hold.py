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
        # `ref`, `previous_method` and `_copier` are `Override`'s, whose `__init__` is not called.
        self.module_ref = idle_holds.reference(module)
        self.previous_method = self._copier = None
        self.key = id(module)
        #: The `EvalModePolicy` of the module's class.
        self.policy = policy
        #: Whether the class is a `FreezableModule`, whose `train` needs no override.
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
        #: Whether the module stays held once all blocks have ended.
        self.is_lasting = False
        #: Whether `train()` is intercepted although the module is not held. That is so if the
        #: module may need holding by the next `train()`, as after a freeze of its child.
        self.is_watching = False
        #: A strong reference to the module, so that `make_model().train()` finds it alive. It is a
        #: reference cycle, so it is not set inside a held `FreezableModule`, for `del` to work.
        self.strong_ref: nn.Module | None = None

        # The rest matters only for special kinds of modules.
        #: The mode that the latest `train()` or `eval()` asked for. It is kept up to date only if
        #: the policy has a hook or `methods_in_doubt`.
        self.requested_mode = True
        #: For a BatchNorm with a lasting hold, the version of its statistics when we last looked.
        self.statistics_version: int | None = None
        #: If the module overrides `train`: the mode with which that is yet to be called, and the
        #: mode with which it is running now.
        self.pending_mode: bool | None = None
        self.running_mode: bool | None = None
        #: Whether we wrote `training = False`, because that override did not.
        self.wrote_flag = False

    @property
    def is_held(self) -> bool:
        return self.mode_after_hold is not None


Holds: TypeAlias = dict[nn.Module, Hold]
idle_holds: ByModule[Hold] = ByModule()


def hold_of(module: nn.Module) -> Hold | None:
    """The module's hold, unless that is idle."""
    hold = module.__dict__.get(HOLD)
    return hold if isinstance(hold, Hold) else None


def is_held(module: nn.Module) -> bool:
    hold = hold_of(module)
    return hold is not None and hold.mode_after_hold is not None


def attach_or_detach_holds(holds: Holds) -> None:
    """Put the holds that are in use on their modules, and make the others idle."""
    for module, hold in holds.items():
        attributes = module.__dict__
        if (
            hold.mode_after_hold is not None
            or hold.claims
            or hold.block_claims
            or hold.is_watching
            or hold.pending_mode is not None
        ):
            if HOLD not in attributes:
                idle_holds.pop(hold.key, None)
                attributes[HOLD] = hold
        elif HOLD in attributes and attributes[HOLD] is hold:
            idle_holds[hold.key] = hold
            del attributes[HOLD]
