"""Making the holds agree with the records and claims, which is the last step of every change.

Each `update_` function works out which modules `rules` wants held, and passes that set to `switch`,
which changes their modes. The lasting holds are worked out first and by themselves, since those are
what a copy gets and what is left when the blocks end. The holds of the open blocks come on top.

A module is *held* while it is kept in eval mode, whatever `train()` asks for, and its `Hold` has
that state. A parameter's *record* has its stack of freezes. A *claim* records that one call has
selected one module, so that it may be held. It *lapses* when a parameter under its module may
train. A *block* is a `with as_frozen()` statement, and a hold is *lasting* if it depends on no
block.
"""

from torch import nn

from ..._torch.tree import Tree
from ..record import Block, Recorded, any_with_eval
from .hold import Holds, attach_or_detach_holds, is_held
from .lasting import mark_as_lasting, marked_as_lasting
from .rules import Claims, find_held, find_held_by_blocks, without_exempt
from .switch import switch


def update_after_lasting_call(
    tree: Tree, recorded: Recorded, holds: Holds, ended_claims: Claims, release_into_eval: bool
) -> None:
    """Update the holds after a call such as `freeze` or `unfreeze`.

    `ended_claims` has the claims that the call took off. With `release_into_eval`, a module whose
    hold ends stays in eval mode.
    """
    lasting = _apply_rules_to_freezes(tree, recorded, holds, ended_claims)
    if release_into_eval:
        released = marked_as_lasting(holds) - lasting
        for module in released:
            holds[module].mode_after_hold = False  # eval mode
    mark_as_lasting(tree, recorded, holds, lasting)
    held = apply_rules_to_blocks(tree, recorded, holds, lasting)
    switch(tree, holds, held)


def update_after_block(tree: Tree, recorded: Recorded, holds: Holds) -> None:
    """After a block has begun or ended. Lasting holds stay as they are, even if out of date."""
    held = apply_rules_to_blocks(tree, recorded, holds, marked_as_lasting(holds))
    switch(tree, holds, held)


def update_before_train(tree: Tree, recorded: Recorded, holds: Holds, mode: bool) -> None:
    """Catch up with calls on parts of the tree, with flags set by hand, and with new parameters.

    A module whose hold ends here goes to `mode`, which is what `train()` is about to ask of it.
    """
    lasting = _apply_rules_to_freezes(tree, recorded, holds, ended_claims={})
    if lasting != marked_as_lasting(holds):
        mark_as_lasting(tree, recorded, holds, lasting)
        attach_or_detach_holds(holds)
    held = apply_rules_to_blocks(tree, recorded, holds, lasting)
    were_held = {module for module, hold in holds.items() if hold.is_held}
    if held != were_held:
        for module in were_held - held:
            holds[module].mode_after_hold = mode
        switch(tree, holds, held)


def _apply_rules_to_freezes(
    tree: Tree, recorded: Recorded, holds: Holds, ended_claims: Claims
) -> set[nn.Module]:
    """Take off the claims that have lapsed, and return the modules that lasting calls hold."""
    may_train = [
        owner for owner, param, record in recorded if not record.is_frozen_with_eval(param)
    ]
    claims = {module: hold.claims for module, hold in holds.items() if hold.claims}
    # `freeze_stats` holds these, whatever their parameters do.
    with_frozen_stats = {module for module, hold in holds.items() if hold.has_frozen_stats}
    if not claims and len(may_train) == len(recorded):  # nothing else is frozen
        return with_frozen_stats

    held, new_stacks = find_held(tree, may_train, claims, ended_claims)
    for module, stack in new_stacks.items():
        holds[module].claims = stack
    held = without_exempt(
        tree, held, _exemptions(holds), was_held=lambda module: holds[module].is_lasting
    )
    return held | with_frozen_stats


def apply_rules_to_blocks(
    tree: Tree, recorded: Recorded, holds: Holds, lasting: set[nn.Module]
) -> set[nn.Module]:
    """Take off the claims of blocks that have lapsed, and return all modules that are to be held.

    Those are the modules in `lasting`, and those that the open blocks hold.
    """
    # Most parameters are under the same blocks, so each distinct tuple is looked at once.
    block_tuples = {record.blocks for _, _, record in recorded if record.blocks}
    claims = {module: hold.block_claims for module, hold in holds.items() if hold.block_claims}
    if not block_tuples and not claims:
        return lasting
    for blocks in block_tuples:
        for block in blocks:
            block.update_when_it_ends(tree.root)

    tuples_with_eval = {blocks for blocks in block_tuples if any_with_eval(blocks)}
    under_blocks, may_train = _owners_by_state(recorded, tuples_with_eval)
    held, new_stacks = find_held_by_blocks(tree, under_blocks, may_train, claims)
    for module, stack in new_stacks.items():
        holds[module].block_claims = stack
    return without_exempt(tree, held | lasting, _exemptions(holds), was_held=is_held)


def _owners_by_state(
    recorded: Recorded, tuples_with_eval: set[tuple[Block, ...]]
) -> tuple[list[nn.Module], list[nn.Module]]:
    """Two lists of the modules that own parameters, with one entry for each parameter.

    The first is for the parameters under a block with `eval=True`, whose `record.blocks` is among
    `tuples_with_eval`. The second is for those that no freeze keeps in eval mode either.
    """
    under_blocks, may_train = [], []
    for owner, param, record in recorded:
        if record.blocks in tuples_with_eval:
            under_blocks.append(owner)
        elif not record.is_frozen_with_eval(param):
            may_train.append(owner)
    return under_blocks, may_train


def _exemptions(holds: Holds) -> dict[nn.Module, str]:
    """The modules whose class is exempt from eval mode, as a detection head is for its losses.

    Each comes with a glob for the class of an ancestor, such as the whole detector. If that is
    held, the exemption ends.
    """
    return {
        module: hold.policy.unless_inside for module, hold in holds.items() if hold.policy.is_exempt
    }
