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

    `ended_claims` has the claims that the call took off. With `release_into_eval`, a module whose
    hold ends stays in eval mode.
    """
    lasting = _work_out_lasting_holds(tree, recorded, holds, ended_claims)
    if release_into_eval:
        lasting_before = modules_with_lasting_holds(holds)
        for module in lasting_before - lasting:
            holds[module].mode_after_hold = False  # eval mode
    set_lasting_holds(tree, recorded, holds, lasting)
    held = work_out_all_holds(tree, recorded, holds, lasting)
    set_held_modules(tree, holds, held)


def update_after_block(tree: Tree, recorded: Recorded, holds: Holds) -> None:
    """After a block has begun or ended. Lasting holds stay as they are, even if out of date."""
    held = work_out_all_holds(tree, recorded, holds, modules_with_lasting_holds(holds))
    set_held_modules(tree, holds, held)


def update_before_train(tree: Tree, recorded: Recorded, holds: Holds, mode: bool) -> None:
    """Catch up with calls on parts of the tree, with flags set by hand, and with new parameters.

    A module whose hold ends here goes to `mode`, which is what `train()` is about to ask of it.
    """
    lasting = _work_out_lasting_holds(tree, recorded, holds, ended_claims={})
    if lasting != modules_with_lasting_holds(holds):
        set_lasting_holds(tree, recorded, holds, lasting)
        attach_only_holds_in_use(holds)  # `set_held_modules` does this too, but may be skipped
    held = work_out_all_holds(tree, recorded, holds, lasting)
    were_held = {module for module, hold in holds.items() if hold.is_held}
    if held != were_held:
        for module in were_held - held:
            holds[module].mode_after_hold = mode
        set_held_modules(tree, holds, held)


def _work_out_lasting_holds(
    tree: Tree, recorded: Recorded, holds: Holds, ended_claims: Claims
) -> set[nn.Module]:
    """Take off the claims that have lapsed, and return the modules that lasting calls hold."""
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

    held, claims_after_lapse = find_held(tree, owners_that_may_train, claims, ended_claims)
    for module, stack in claims_after_lapse.items():
        holds[module].claims = stack
    held = without_exempt(
        tree, held, _exemptions(holds), was_held=lambda module: holds[module].is_lasting
    )
    return held | with_frozen_stats


def work_out_all_holds(
    tree: Tree, recorded: Recorded, holds: Holds, lasting: set[nn.Module]
) -> set[nn.Module]:
    """Take off the claims of blocks that have lapsed, and return all modules that are to be held.

    Those are the modules in `lasting`, and those that the open blocks hold. Each open block is also
    told to update this tree again when it ends.
    """
    # Most parameters are under the same blocks, so each distinct combination is looked at once.
    combinations = {record.blocks for _, _, record in recorded if record.blocks}
    claims = {module: hold.block_claims for module, hold in holds.items() if hold.block_claims}
    if not combinations and not claims:
        return lasting
    for blocks in combinations:
        for block in blocks:
            block.update_holds_of_on_exit(tree.root)

    owners = _sort_owners(recorded, combinations)
    held, claims_after_lapse = find_held_by_blocks(
        tree, owners.under_eval_block, owners.may_train, claims
    )
    for module, stack in claims_after_lapse.items():
        holds[module].block_claims = stack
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
    """The modules whose class is exempt from eval mode, as a detection head is for its losses.

    Each comes with a glob for the class of an ancestor, such as the whole detector. If that is
    held, the exemption ends.
    """
    return {
        module: hold.policy.unless_inside for module, hold in holds.items() if hold.policy.is_exempt
    }
