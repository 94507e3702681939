"""Whether and why one module is held in eval mode."""

from typing import Any, TypeAlias

from torch import nn

from ..._torch.overrides import Override
from ..grad_map import ByModule
from ..record import Claim

HOLD = "_freezable_hold"


class Hold(Override):
    """The mode state of one module. While the module is held, it also overrides its `train`."""

    def __init__(self, module: nn.Module, known: Any, is_gated: bool) -> None:
        self.name, self.stored, self.ref = "train", True, idle_holds.reference(module)
        self.shadowed = self._copier = None
        self.key = id(module)
        #: The row of the module's class in the table of known classes.
        self.known = known
        self.is_gated = is_gated
        #: Whether this is the module's attribute, and not idle.
        self.is_attached = False
        self.claims: tuple[Claim, ...] = ()
        self.block_claims: tuple[Claim, ...] = ()
        #: Whether `freeze_stats` holds the module, whatever its parameters do.
        self.stats = False
        #: The mode to return to, or None if the module is not held.
        self.mode: bool | None = None
        #: The mode that the latest `train()` or `eval()` asked for while the module was held.
        self.requested = True
        #: Whether the module stays held once all blocks have ended.
        self.lasting = False
        #: Whether `train()` is intercepted although no lasting freeze holds the module.
        self.watching = False
        #: If the module has its own `train`: the mode with which that is yet to be called, and the
        #: mode with which it is running now.
        self.pending: bool | None = None
        self.running: bool | None = None
        #: For a BatchNorm with a lasting hold, the version of its statistics when we last looked.
        self.statistics_version: int | None = None
        #: Whether we wrote `training = False`, because the module's own `train` did not.
        self.wrote_flag = False
        #: A strong reference to the module, so that `make_model().train()` finds it alive. It is a
        #: reference cycle, so it is not set inside a held `FreezableModule`, for `del` to work.
        self.keep_alive: nn.Module | None = None


Holds: TypeAlias = dict[nn.Module, Hold]
#: The holds of the modules that are not held, and have no claim.
idle_holds: ByModule[Hold] = ByModule()


def hold_of(module: nn.Module) -> Hold | None:
    hold = module.__dict__.get(HOLD)
    return hold if isinstance(hold, Hold) else None


def is_held(module: nn.Module) -> bool:
    hold = hold_of(module)
    return hold is not None and hold.mode is not None


def store_holds(holds: Holds) -> None:
    """Put the holds that are in use on their modules, and take the others off."""
    for module, hold in holds.items():
        if (
            hold.mode is not None
            or hold.claims
            or hold.block_claims
            or hold.watching
            or hold.pending is not None
        ):
            if not hold.is_attached:
                idle_holds.pop(hold.key, None)
                module.__dict__[HOLD], hold.is_attached = hold, True
        elif hold.is_attached:
            module.__dict__.pop(HOLD, None)
            idle_holds[hold.key], hold.is_attached = hold, False
