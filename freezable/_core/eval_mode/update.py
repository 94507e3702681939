"""Making the holds fit the records and claims, which is the last step of every edit."""

from typing import Any

from torch import nn

from ..._torch.tree import Tree, own_modules
from ..record import Recorded, holds_eval
from ..transaction import LOCK, afterwards, on_rollback
from .hold import Holds, is_held, store_holds
from .rules import Claims, find_held, find_held_by_blocks, without_those_that_keep_mode
from .statistics import statistics_version
from .switch import change_mode, switch, write_flag


def update_after_call(
    tree: Tree, recorded: Recorded, holds: Holds, lost: Claims, release_into_eval: bool
) -> None:
    """After a lasting call, which has taken off the claims in `lost`."""
    lasting = _find_lasting(tree, recorded, holds, lost)
    if release_into_eval:
        for module, hold in holds.items():
            if hold.lasting and module not in lasting:
                hold.mode = False
    _mark_lasting(tree, recorded, holds, lasting)
    switch(tree, holds, _with_blocks(tree, recorded, holds, lasting))


def update_after_block(tree: Tree, recorded: Recorded, holds: Holds) -> None:
    """After a block has begun or ended. Lasting holds stay as they are, even if out of date."""
    lasting = {module for module, hold in holds.items() if hold.lasting}
    switch(tree, holds, _with_blocks(tree, recorded, holds, lasting))


def catch_up(tree: Tree, recorded: Recorded, holds: Holds, mode: bool) -> None:
    """Catch up with calls on parts of the tree, with flags set by hand, and with new parameters.

    A module whose hold ends goes to `mode`, and not to the one that it had.
    """
    lasting = _find_lasting(tree, recorded, holds, {})
    if lasting != {module for module, hold in holds.items() if hold.lasting}:
        _mark_lasting(tree, recorded, holds, lasting)
        store_holds(holds)
    held = _with_blocks(tree, recorded, holds, lasting)
    were_held = {module for module, hold in holds.items() if hold.mode is not None}
    if held != were_held:
        for module in were_held - held:
            holds[module].mode = mode
        switch(tree, holds, held)


def save_modes(tree: Tree, recorded: Recorded, holds: Holds) -> None:
    """Have a rollback restore these holds and the modes of their modules."""
    saved = [
        (h.claims, h.stats, h.lasting, h.mode, h.requested, m.training) for m, h in holds.items()
    ]
    wrappers = {wrapper: wrapper.training for wrapper in tree.wrappers}
    on_rollback(_restore_modes, tree, recorded, holds, saved, wrappers)


def _restore_modes(
    tree: Tree, recorded: Recorded, holds: Holds, saved: list[Any], wrappers: dict[nn.Module, bool]
) -> None:
    lasting, modes = set(), dict(wrappers)
    were_held = {module for module, (_, _, _, mode, _, _) in zip(holds, saved) if mode is not None}
    with LOCK:
        for (module, hold), state in zip(holds.items(), saved):
            hold.claims, hold.stats, was_lasting, mode, _, training = state
            modes[module] = training if mode is None else mode
            if was_lasting:
                lasting.add(module)
            if hold.mode is not None:
                hold.mode = modes[module]
        _mark_lasting(tree, recorded, holds, lasting)
        # Another thread's block may have begun or ended meanwhile. Nothing else is held anew.
        held = _with_blocks(tree, recorded, holds, lasting)
        switch(tree, holds, {m for m in held if m in were_held or holds[m].mode is not None})
        for (module, hold), (*_, requested, _) in zip(holds.items(), saved):
            hold.requested = requested
            if hold.mode is not None or hold.watching:
                hold.install(module)
            else:
                hold.remove(module)
    for module, mode in modes.items():
        afterwards(_force_mode, module, mode)


def _force_mode(module: nn.Module, mode: bool) -> None:
    try:
        change_mode(module, mode)
    finally:  # the module's own `train` may refuse this too
        write_flag(module, mode and not is_held(module))


def _networks(holds: Holds) -> dict[nn.Module, str]:
    return {module: hold.known.network for module, hold in holds.items() if hold.known.keeps_mode}


def _find_lasting(tree: Tree, recorded: Recorded, holds: Holds, lost: Claims) -> set[nn.Module]:
    may_train = [owner for owner, param, record in recorded if not record.freeze_holds_eval(param)]
    claims = {module: hold.claims for module, hold in holds.items() if hold.claims}
    for_statistics = {module for module, hold in holds.items() if hold.stats}
    if not claims and len(may_train) == len(recorded):
        return for_statistics
    held, left = find_held(tree, may_train, claims, lost)
    for module, stack in left.items():
        holds[module].claims = stack
    return for_statistics | without_those_that_keep_mode(
        tree, held, _networks(holds), lambda m: holds[m].lasting
    )


def _with_blocks(
    tree: Tree, recorded: Recorded, holds: Holds, lasting: set[nn.Module]
) -> set[nn.Module]:
    """The lasting holds together with those of the open blocks."""
    stacks = {record.blocks for _, _, record in recorded if record.blocks}
    claims = {module: hold.block_claims for module, hold in holds.items() if hold.block_claims}
    if not stacks and not claims:
        return lasting
    for stack in stacks:
        for block in stack:
            block.roots[tree.root] = None
    holding = {stack for stack in stacks if holds_eval(stack)}
    blocked, may_train = [], []
    for owner, param, record in recorded:
        if record.blocks in holding:
            blocked.append(owner)
        elif not record.freeze_holds_eval(param):
            may_train.append(owner)
    held, left = find_held_by_blocks(tree, blocked, may_train, claims)
    for module, claims_left in left.items():
        holds[module].block_claims = claims_left
    return without_those_that_keep_mode(tree, held | lasting, _networks(holds), is_held)


def _mark_lasting(tree: Tree, recorded: Recorded, holds: Holds, lasting: set[nn.Module]) -> None:
    """Note which holds are lasting, and which modules must stay alive for their `train`."""
    watching = _find_watching(recorded) - lasting if len(lasting) < len(holds) else set()
    in_freezable = tree.below([module for module in lasting if holds[module].is_gated])
    for module, hold in holds.items():
        was_lasting, was_watching = hold.lasting, hold.watching
        hold.lasting = module in lasting
        if hold.lasting and not was_lasting:
            hold.statistics_version = statistics_version(module)
        hold.watching = module in watching and not hold.is_gated
        if module in in_freezable or not (hold.lasting or hold.watching):
            hold.keep_alive = module if hold.watching else None
        elif not (was_lasting and tree.root in lasting):
            # A tree that was wholly held before this call keeps the references that it has. It may
            # be a part of a held `FreezableModule`, and a new cycle would keep `del` from working.
            hold.keep_alive = module
        if hold.watching:
            hold.install(module)
        elif was_watching and not hold.lasting and hold.mode is None:
            hold.remove(module)


def _find_watching(recorded: Recorded) -> set[nn.Module]:
    """The modules whose `train()` must be intercepted even when they are not held."""
    frozen = [slot for slot in recorded if slot[2].freezes]
    # `train()` is the only sign that a loader has replaced their parameters.
    on_meta = {owner for owner, _, record in frozen if record.on_meta}
    # These have frozen parameters of their own, so a call on a child can make them wholly frozen.
    parents = {owner for owner, _, _ in frozen if own_modules(owner)}
    for owner, param, record in recorded if parents else ():
        if owner in parents and not record.freeze_holds_eval(param):
            parents.remove(owner)
    return on_meta | parents
