"""Making the holds agree with the records and claims, which is the last step of every change.

Each `update_` function works out which modules `rules` wants held, and passes that set to
`set_held_modules`, which changes their modes. The lasting holds are worked out first and by
themselves, since those are what a copy gets and what is left when the blocks end. The holds of the
open blocks come on top.

A module is *held* while it is kept in eval mode, whatever `train()` asks for, and its `Hold` has
that state. A parameter's *record* has its stack of freezes. A *claim* records that one call has
selected one module, so that it may be held. It *lapses* when a parameter under its module may
train. A *block* is a `with as_frozen()` statement, and a hold is *lasting* if it depends on no
block.
"""

from typing import NamedTuple

from torch import nn

from ..._torch.tree import Tree
from ..record import Block, Recorded, any_keeps_eval_mode
from .hold import Holds, attach_only_holds_in_use, is_held
from .lasting import modules_with_lasting_holds, set_lasting_holds
from .rules import Claims, find_held, find_held_by_blocks, without_exempt
from .switch import set_held_modules


def update_after_lasting_call(
    tree: Tree, recorded: Recorded, holds: Holds, ended_claims: Claims, release_into_eval: bool
) -> None:
    """Update the holds after a call such as `freeze` or `unfreeze`.

    `ended_claims` has the claims that the call took off. We need them because the claim on a module
    such as a dropout layer lapses when its parent's claim ends. With `release_into_eval`, a module
    whose lasting hold ends stays in eval mode.
    """
    lasting = _work_out_lasting_holds(tree, recorded, holds, ended_claims)
    if release_into_eval:
        lasting_before = modules_with_lasting_holds(holds)
        for module in lasting_before - lasting:
            holds[module].mode_after_hold = False  # `training` will be False once it is released
    set_lasting_holds(tree, recorded, holds, lasting)  # sets `is_lasting`, but changes no mode
    held = work_out_all_holds(tree, recorded, holds, lasting)
    set_held_modules(tree, holds, held)


def update_after_block(tree: Tree, recorded: Recorded, holds: Holds) -> None:
    """After a block has begun or ended. Lasting holds stay as they are, even if out of date."""
    held = work_out_all_holds(tree, recorded, holds, modules_with_lasting_holds(holds))
    set_held_modules(tree, holds, held)


def update_before_train(tree: Tree, recorded: Recorded, holds: Holds, mode: bool) -> None:
    """Update the holds just before `train(mode)`. A module whose hold ends here goes to `mode`.

    The holds may be out of date, because the user may have frozen or unfrozen a submodule, set
    `requires_grad` by hand, or added parameters.
    """
    lasting = _work_out_lasting_holds(tree, recorded, holds, ended_claims={})
    if lasting != modules_with_lasting_holds(holds):
        set_lasting_holds(tree, recorded, holds, lasting)
        # Store each `Hold` that has any state as an attribute of its module, and take the others
        # off their modules. `set_held_modules` does this too, but is not always called below.
        attach_only_holds_in_use(holds)
    held = work_out_all_holds(tree, recorded, holds, lasting)
    were_held = {module for module, hold in holds.items() if hold.is_held}
    if held != were_held:
        for module in were_held - held:
            holds[module].mode_after_hold = mode
        set_held_modules(tree, holds, held)


def _work_out_lasting_holds(
    tree: Tree, recorded: Recorded, holds: Holds, ended_claims: Claims
) -> set[nn.Module]:
    """Take off the claims that have lapsed, and return the modules that should have lasting holds.

    `ended_claims` has the claims that the caller has just taken off. When a module's claim ends,
    the matching claim on a child with no parameters or buffers, such as a dropout, lapses too.
    """
    # This has one item for each parameter that trains, or that is frozen with `eval=False`.
    owners_that_may_train = [
        owner for owner, param, record in recorded if not record.is_frozen_with_eval(param)
    ]
    claims = {module: hold.claims for module, hold in holds.items() if hold.claims}
    # `freeze_stats` holds these, whatever their parameters do.
    with_frozen_stats = {module for module, hold in holds.items() if hold.has_frozen_stats}
    no_freeze_asks_for_eval_mode = not claims and len(owners_that_may_train) == len(recorded)
    if no_freeze_asks_for_eval_mode:
        return with_frozen_stats

    # A module is held if it owns a parameter or has a claim, and nothing under it may train.
    held, claims_after_lapse = find_held(tree, owners_that_may_train, claims, ended_claims)
    for module, remaining_claims in claims_after_lapse.items():
        holds[module].claims = remaining_claims
    # Leave out the modules that need training mode even while frozen, such as a detection head.
    # The head is held only if its whole detector is held. In `freeze(detector.head)` the detector
    # is not in the tree, so the head is held only if it had a lasting hold before.
    held = without_exempt(
        tree, held, _exemptions(holds), was_held=lambda module: holds[module].is_lasting
    )
    return held | with_frozen_stats


def work_out_all_holds(
    tree: Tree, recorded: Recorded, holds: Holds, lasting: set[nn.Module]
) -> set[nn.Module]:
    """Return all modules to be held: those in `lasting`, and those that the open blocks hold.

    Modules that need training mode even while frozen are left out. This also takes off any lapsed
    claim that a block has made.
    """
    # A combination is the tuple of blocks over one parameter. Most parameters share the same one.
    combinations = {record.blocks for _, _, record in recorded if record.blocks}
    claims = {module: hold.block_claims for module, hold in holds.items() if hold.block_claims}
    if not combinations and not claims:
        return lasting
    # Ask each block to update this tree's holds again when the block ends. Say that a block is over
    # `model.encoder`, which has all the parameters of `model`. Then `model.train()` holds `model`
    # too, and the block would never release it, since the block knows only the encoder.
    for blocks in combinations:
        for block in blocks:
            block.update_holds_of_on_exit(tree.root)

    owners = _sort_owners(recorded, combinations)
    held, claims_after_lapse = find_held_by_blocks(
        tree, owners.under_eval_block, owners.may_train, claims
    )
    for module, remaining_claims in claims_after_lapse.items():
        holds[module].block_claims = remaining_claims
    return without_exempt(tree, held | lasting, _exemptions(holds), was_held=is_held)


class _Owners(NamedTuple):
    """Modules that own parameters. A module is listed once for each of its parameters."""

    #: For the parameters under a block with `eval=True`.
    under_eval_block: list[nn.Module]
    #: For the parameters that neither a block nor a lasting freeze keeps in eval mode.
    may_train: list[nn.Module]


def _sort_owners(recorded: Recorded, combinations: set[tuple[Block, ...]]) -> _Owners:
    """Sort the parameters' owners. `combinations` has each distinct value of `record.blocks`."""
    combinations_with_eval = {blocks for blocks in combinations if any_keeps_eval_mode(blocks)}
    under_eval_block, may_train = [], []
    for owner, param, record in recorded:
        if record.blocks in combinations_with_eval:
            under_eval_block.append(owner)
        elif not record.is_frozen_with_eval(param):
            may_train.append(owner)
    return _Owners(under_eval_block, may_train)


def _exemptions(holds: Holds) -> dict[nn.Module, str]:
    """Map each module that is *exempt* from being held to a glob for an ancestor's class name.

    A detection head, for example, is exempt because it computes its losses only in training mode.
    Its glob matches the whole detector. If the detector is held, the head is held after all.
    """
    return {
        module: hold.policy.unless_inside for module, hold in holds.items() if hold.policy.is_exempt
    }
