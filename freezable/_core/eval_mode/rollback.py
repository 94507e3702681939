"""Putting holds and modes back when a call such as `freeze` fails half way.

A module is *held* while it is kept in eval mode, whatever `train()` asks for, and its `Hold` has
that state. A hold is *lasting* if it depends on no `with as_frozen()` *block*.
"""

from typing import NamedTuple

from torch import nn

from ..._torch.tree import Tree
from ..record import Claim, Recorded
from ..transaction import LOCK, defer, on_rollback
from .hold import Holds, is_held
from .lasting import set_lasting_holds
from .own_train import set_training_attribute
from .switch import set_held_modules, set_mode_now_or_after_hold
from .update import work_out_all_holds


class _Saved(NamedTuple):
    """The attributes of one hold before a call, and its module's `training`."""

    claims: tuple[Claim, ...]
    has_frozen_stats: bool
    is_lasting: bool
    mode_after_hold: bool | None
    last_requested_mode: bool
    training: bool

    @property
    def was_held(self) -> bool:
        return self.mode_after_hold is not None

    @property
    def mode_without_hold(self) -> bool:
        """The mode that the module had or, if it was held, the mode that it was to return to."""
        return self.training if self.mode_after_hold is None else self.mode_after_hold


def restore_modes_on_rollback(tree: Tree, recorded: Recorded, holds: Holds) -> None:
    """Save these holds and their modules' modes, and restore them if the running call fails."""
    # Each tuple has the fields of a `_Saved`. Most calls succeed and never read them, so we build
    # plain tuples, which is much faster.
    fields = [
        (
            h.claims,
            h.has_frozen_stats,
            h.is_lasting,
            h.mode_after_hold,
            h.last_requested_mode,
            m.training,
        )
        for m, h in holds.items()
    ]
    # A wrapper, such as DDP, has no entry in `holds`, but has a `training` flag of its own.
    wrapper_modes = {wrapper: wrapper.training for wrapper in tree.wrappers}
    on_rollback(_restore, tree, recorded, holds, fields, wrapper_modes)


def _restore(
    tree: Tree,
    recorded: Recorded,
    holds: Holds,
    fields: list[tuple[object, ...]],
    wrapper_modes: dict[nn.Module, bool],
) -> None:
    """Put the holds and the modes back as they were before the call that has failed.

    `fields` has a `_Saved`, as a plain tuple, for each hold.
    """
    saved = dict(zip(holds, map(_Saved._make, fields)))
    with LOCK:
        _restore_reasons_to_hold(holds, saved)
        _restore_which_are_held(tree, recorded, holds, saved)
        _intercept_train_where_needed(holds)
    # Setting a mode may run a user's `train`, which must not happen under the lock. `defer` runs
    # these steps once this function has returned, and goes on to the next step if one raises.
    for wrapper, mode in wrapper_modes.items():
        defer(_force_mode, wrapper, mode)
    for module, state in saved.items():
        defer(_force_mode, module, state.mode_without_hold)


def _restore_reasons_to_hold(holds: Holds, saved: dict[nn.Module, _Saved]) -> None:
    """Put back why each module is held, and the mode to which each held module will return.

    A module may be held because it `has_frozen_stats`, or because it has `claims`. A *claim*
    records that a call such as `freeze` has selected the module.
    """
    for module, state in saved.items():
        hold = holds[module]
        hold.claims = state.claims
        hold.has_frozen_stats = state.has_frozen_stats
        if hold.is_held:  # giving another module a `mode_after_hold` would mark it as held
            hold.mode_after_hold = state.mode_without_hold


def _restore_which_are_held(
    tree: Tree, recorded: Recorded, holds: Holds, saved: dict[nn.Module, _Saved]
) -> None:
    """End the holds that the call has begun, and begin again those that it has ended.

    `recorded` has the parameters with their freezes, which have been restored already.
    """
    lasting = {module for module, state in saved.items() if state.is_lasting}
    set_lasting_holds(tree, recorded, holds, lasting)  # marks them as lasting, but changes no mode
    # Add the modules that open blocks hold. We cannot take those from `saved`, because another
    # thread may have begun or ended a block during the call.
    wanted = work_out_all_holds(tree, recorded, holds, lasting)
    # `wanted` may have a module that was not held and is not held now. For example, a block over
    # `model.encoder` may have left all of `model` frozen. A rollback must not begin such a hold.
    held = {module for module in wanted if saved[module].was_held or holds[module].is_held}
    set_held_modules(tree, holds, held)
    # Restore `last_requested_mode` last, since `set_held_modules` overwrites it as a hold begins.
    for module, state in saved.items():
        holds[module].last_requested_mode = state.last_requested_mode


def _intercept_train_where_needed(holds: Holds) -> None:
    """Intercept `train` on exactly the modules that need it. A Ctrl-C may have left that half done.

    A held module needs it. So does a module whose hold `watches_train_calls`. That module is not
    held, but at each `train()` we check whether it has become wholly frozen and should be held.
    """
    for module, hold in holds.items():
        if hold.is_held or hold.watches_train_calls:
            hold.intercept_train(module)
        else:
            hold.restore_train(module)


def _force_mode(module: nn.Module, mode: bool) -> None:
    """Give a module this mode, even if its own `train` raises, as it may have done in the call.

    A held module stays in eval mode, and gets `mode` when its hold ends.
    """
    try:
        set_mode_now_or_after_hold(module, mode)
    finally:
        set_training_attribute(module, mode and not is_held(module))
