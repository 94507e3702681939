"""Making the holds agree with the records and claims, which is the last step of every change.

Each function here works out which modules `rules` wants held, and passes that set to `switch`. The
lasting holds are worked out first and by themselves, since those are what a copy gets and what is
left when the blocks end. The holds of the open blocks come on top.

A module is *held* while it is kept in eval mode, whatever `train()` asks for, and its `Hold` has
that state. A parameter's *record* has its stack of freezes. A *claim* records that one call has
selected one module, so that it may be held. A *block* is a `with as_frozen()` statement, and a hold
is *lasting* if it depends on no block. A hold's `mode_after_hold` is the mode to return to, or None
if the module is not held. A claim *lapses* when a parameter under its module may train.
"""

from typing import NamedTuple

from torch import nn

from ..._torch.tree import Tree, own_modules
from ..record import Claim, Recorded, any_with_eval
from ..transaction import LOCK, defer, on_rollback
from .hold import Holds, attach_or_detach_holds, is_held
from .own_train import set_training_attribute
from .rules import Claims, find_held, find_held_by_blocks, without_exempt
from .statistics import statistics_version
from .switch import set_mode_now_or_after_hold, switch


def update_after_call(
    tree: Tree, recorded: Recorded, holds: Holds, removed: Claims, release_into_eval: bool
) -> None:
    """Update the holds after a call such as `freeze` or `unfreeze`.

    `removed` has the claims that the call took off. With `release_into_eval`, a module whose hold
    ends stays in eval mode.
    """
    lasting = _find_lasting(tree, recorded, holds, removed)
    if release_into_eval:
        for module in _lasting_now(holds) - lasting:
            holds[module].mode_after_hold = False
    _mark_lasting(tree, recorded, holds, lasting)
    switch(tree, holds, _with_blocks(tree, recorded, holds, lasting))


def update_after_block(tree: Tree, recorded: Recorded, holds: Holds) -> None:
    """After a block has begun or ended. Lasting holds stay as they are, even if out of date."""
    switch(tree, holds, _with_blocks(tree, recorded, holds, _lasting_now(holds)))


def update_before_train(tree: Tree, recorded: Recorded, holds: Holds, mode: bool) -> None:
    """Catch up with calls on parts of the tree, with flags set by hand, and with new parameters.

    A module whose hold ends here goes to `mode`, which is what `train()` is about to ask of it.
    """
    lasting = _find_lasting(tree, recorded, holds, {})
    if lasting != _lasting_now(holds):
        _mark_lasting(tree, recorded, holds, lasting)
        attach_or_detach_holds(holds)
    held = _with_blocks(tree, recorded, holds, lasting)
    were_held = {module for module, hold in holds.items() if hold.mode_after_hold is not None}
    if held != were_held:
        for module in were_held - held:
            holds[module].mode_after_hold = mode
        switch(tree, holds, held)


def _lasting_now(holds: Holds) -> set[nn.Module]:
    return {module for module, hold in holds.items() if hold.is_lasting}


def _find_lasting(tree: Tree, recorded: Recorded, holds: Holds, removed: Claims) -> set[nn.Module]:
    """The modules that lasting calls hold. This also takes off the claims that have lapsed."""
    may_train = [
        owner for owner, param, record in recorded if not record.is_frozen_with_eval(param)
    ]
    claims = {module: hold.claims for module, hold in holds.items() if hold.claims}
    # `freeze_stats` holds these, whatever their parameters do.
    for_statistics = {module for module, hold in holds.items() if hold.has_frozen_stats}
    if not claims and len(may_train) == len(recorded):  # nothing is frozen
        return for_statistics
    held, after_lapses = find_held(tree, may_train, claims, removed)
    for module, stack in after_lapses.items():
        holds[module].claims = stack
    held = without_exempt(
        tree, held, _networks(holds), was_held=lambda module: holds[module].is_lasting
    )
    return held | for_statistics


def _with_blocks(
    tree: Tree, recorded: Recorded, holds: Holds, lasting: set[nn.Module]
) -> set[nn.Module]:
    """The modules in `lasting`, together with those that open blocks hold."""
    # Most parameters are under the same blocks, so each distinct stack is looked at once.
    stacks = {record.blocks for _, _, record in recorded if record.blocks}
    claims = {module: hold.block_claims for module, hold in holds.items() if hold.block_claims}
    if not stacks and not claims:
        return lasting
    for stack in stacks:
        for block in stack:
            block.roots[tree.root] = None  # so that this tree is updated when the block ends

    holding_stacks = {stack for stack in stacks if any_with_eval(stack)}
    blocked, may_train = [], []
    for owner, param, record in recorded:
        if record.blocks in holding_stacks:
            blocked.append(owner)
        elif not record.is_frozen_with_eval(param):
            may_train.append(owner)
    held, after_lapses = find_held_by_blocks(tree, blocked, may_train, claims)
    for module, remaining in after_lapses.items():
        holds[module].block_claims = remaining
    return without_exempt(tree, held | lasting, _networks(holds), was_held=is_held)


def _networks(holds: Holds) -> dict[nn.Module, str]:
    """The modules that are not held by themselves, each with a glob for the class of its network.

    Such a module is held only if that network around it is held too. An empty glob names none.
    """
    return {
        module: hold.policy.unless_inside for module, hold in holds.items() if hold.policy.is_exempt
    }


def _mark_lasting(tree: Tree, recorded: Recorded, holds: Holds, lasting: set[nn.Module]) -> None:
    """Bring each hold's `is_lasting`, `is_watching` and `strong_ref` up to date.

    A hold that begins or stops watching also has its `train` put on its module or taken off.
    """
    watching: set[nn.Module] = set()
    if len(lasting) < len(holds):  # otherwise all are held, and none needs watching
        watching = _find_watching(recorded) - lasting
    # `strong_ref` is a hold's strong reference to its module. Under a held `FreezableModule`, which
    # is what `is_freezable_module` marks, it is left unset, so that `del` frees the model.
    in_held_freezable = tree.with_descendants(
        [module for module in lasting if holds[module].is_freezable_module]
    )
    root_is_held = tree.root in lasting

    for module, hold in holds.items():
        was_lasting, was_watching = hold.is_lasting, hold.is_watching
        hold.is_lasting = module in lasting
        hold.is_watching = module in watching and not hold.is_freezable_module
        if hold.is_lasting and not was_lasting:
            hold.statistics_version = statistics_version(module)

        if hold.is_watching:
            hold.strong_ref = module
            hold.install(module)
            continue
        if not hold.is_lasting or module in in_held_freezable:
            hold.strong_ref = None
        elif not (was_lasting and root_is_held):
            # A tree that was wholly held before this call keeps the references that it has. It may
            # be a part of a held `FreezableModule`, and a new cycle would keep `del` from working.
            hold.strong_ref = module
        if was_watching and not hold.is_lasting and hold.mode_after_hold is None:
            hold.remove(module)


def _find_watching(recorded: Recorded) -> set[nn.Module]:
    """The modules whose `train()` must be intercepted even when they are not held."""
    frozen = [(owner, record) for owner, _, record in recorded if record.freezes]
    # `train()` is the only sign that a loader has replaced their parameters.
    on_meta = {owner for owner, record in frozen if record.frozen_on_meta}
    # If a parent's own parameters are all frozen, a call on its child can make it wholly frozen.
    parents = {owner for owner, _ in frozen if own_modules(owner)}
    if parents:
        for owner, param, record in recorded:
            if owner in parents and not record.is_frozen_with_eval(param):
                parents.remove(owner)
    return on_meta | parents


# Rolling back


class _Saved(NamedTuple):
    """The state of one hold and its module before a call."""

    claims: tuple[Claim, ...]
    has_frozen_stats: bool
    is_lasting: bool
    mode_after_hold: bool | None
    requested_mode: bool
    training: bool


def save_modes(tree: Tree, recorded: Recorded, holds: Holds) -> None:
    """Have a rollback restore these holds and the modes of their modules."""
    # These are the fields of `_Saved`. Every call pays for this, and a plain tuple is much faster.
    saved = [
        (
            h.claims,
            h.has_frozen_stats,
            h.is_lasting,
            h.mode_after_hold,
            h.requested_mode,
            m.training,
        )
        for m, h in holds.items()
    ]
    wrapper_modes = {wrapper: wrapper.training for wrapper in tree.wrappers}
    on_rollback(_restore_modes, tree, recorded, holds, saved, wrapper_modes)


def _restore_modes(
    tree: Tree,
    recorded: Recorded,
    holds: Holds,
    fields: list[tuple[object, ...]],
    wrapper_modes: dict[nn.Module, bool],
) -> None:
    """Roll a failed call back: `fields` has each hold's state from before it, as `_Saved`."""
    saved = dict(zip(holds, map(_Saved._make, fields)))
    lasting = {module for module, state in saved.items() if state.is_lasting}
    #: The mode that each module would have had without a hold.
    modes = dict(wrapper_modes)
    with LOCK:
        for module, state in saved.items():
            hold = holds[module]
            hold.claims = state.claims
            hold.has_frozen_stats = state.has_frozen_stats
            modes[module] = (
                state.training if state.mode_after_hold is None else state.mode_after_hold
            )
            if hold.mode_after_hold is not None:
                hold.mode_after_hold = modes[module]
        _mark_lasting(tree, recorded, holds, lasting)

        # Another thread's block may have begun or ended meanwhile. Nothing else is held anew.
        held = {
            module
            for module in _with_blocks(tree, recorded, holds, lasting)
            if saved[module].mode_after_hold is not None
            or holds[module].mode_after_hold is not None
        }
        switch(tree, holds, held)

        for module, hold in holds.items():
            hold.requested_mode = saved[module].requested_mode
            if hold.mode_after_hold is not None or hold.is_watching:
                hold.install(module)
            else:
                hold.remove(module)
    for module, mode in modes.items():
        defer(_force_mode, module, mode)


def _force_mode(module: nn.Module, mode: bool) -> None:
    try:
        set_mode_now_or_after_hold(module, mode)
    finally:  # the module's own `train` may refuse this too
        set_training_attribute(module, mode and not is_held(module))
