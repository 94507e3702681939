"""Making the holds fit the records and claims: the last step of every call."""

from torch import nn

from .._errors import listing, warn
from .._grad_map import Links
from .._paths import Paths
from .._tree import Tree, own_modules
from ._hold import Holds, is_gated, is_held
from ._known import host_of, without_spared
from ._rules import Claims, find_held, find_held_by_blocks
from ._switch import switch


def update_after_call(tree: Tree, links: Links, holds: Holds, lost: Claims) -> None:
    """After a lasting call, which has taken off the claims in `lost`."""
    lasting = _find_lasting(tree, links, holds, lost)
    _mark_lasting(tree, links, holds, lasting)
    _apply(tree, holds, _with_blocks(tree, links, holds, lasting))


def update_after_block(tree: Tree, links: Links, holds: Holds) -> None:
    """After a block has begun or ended. Lasting holds stay as they are, even outdated ones."""
    lasting = {module for module, hold in holds.items() if hold.lasting}
    _apply(tree, holds, _with_blocks(tree, links, holds, lasting))


def catch_up(tree: Tree, links: Links, holds: Holds, mode: bool | None) -> None:
    """After what no call here has seen: calls on parts, flags set by hand, new parameters.

    A module whose hold ends goes to `mode`, if that is given, and not to the one that it had.
    """
    lasting = _find_lasting(tree, links, holds, {})
    if lasting != {module for module, hold in holds.items() if hold.lasting}:
        _mark_lasting(tree, links, holds, lasting)
    held = _with_blocks(tree, links, holds, lasting)
    were_held = {module for module, hold in holds.items() if hold.mode is not None}
    if held != were_held:
        for module in were_held - held if mode is not None else ():
            holds[module].mode = mode
        _apply(tree, holds, held)


def _apply(tree: Tree, holds: Holds, held: set[nn.Module]) -> None:
    switch(tree, holds, held)
    doubtful = [
        module
        for module, hold in (holds.items() if held else ())
        if hold.known.may_drop_loss and module in held and not (hold.warned or hold.stats)
        if (host := host_of(tree, module)) is not None and host not in held
    ]
    if doubtful:
        paths = listing(map(Paths.of_tree(tree).name_of, doubtful))
        warn(
            f"Holding {paths} in eval mode may drop a loss, which its forward() seems to compute "
            "only while training. To hold just the statistics and dropout in it, pass "
            "eval='optional:class:*Norm*, optional:class:*Drop*'. If eval mode is what you want, "
            "name the module in eval=."
        )
        for module in doubtful:
            holds[module].warned = True


def _spared(holds: Holds) -> dict[nn.Module, str]:
    return {module: hold.known.spared for module, hold in holds.items() if hold.known.spared}


def _find_lasting(tree: Tree, links: Links, holds: Holds, lost: Claims) -> set[nn.Module]:
    may_train = [owner for owner, param, record in links if not record.freeze_holds_eval(param)]
    claims = {module: hold.claims for module, hold in holds.items() if hold.claims}
    for_statistics = {module for module, hold in holds.items() if hold.stats}
    if not claims and len(may_train) == len(links):
        return for_statistics
    held, left = find_held(tree, may_train, claims, lost)
    for module, stack in left.items():
        holds[module].claims = stack
    return for_statistics | without_spared(tree, held, _spared(holds), lambda m: holds[m].lasting)


def _with_blocks(tree: Tree, links: Links, holds: Holds, lasting: set[nn.Module]) -> set[nn.Module]:
    """The lasting holds together with those of the open blocks."""
    stacks = {record.blocks for _, _, record in links if record.blocks}
    claims = {module: hold.block_claims for module, hold in holds.items() if hold.block_claims}
    if not stacks and not claims:
        return lasting
    for stack in stacks:
        for block in stack:
            block.roots[tree.root] = None
    blocked, may_train = [], []
    for owner, param, record in links:
        if record.block_holds_eval():
            blocked.append(owner)
        elif not record.freeze_holds_eval(param):
            may_train.append(owner)
    held, left = find_held_by_blocks(tree, blocked, may_train, claims)
    for module, claims_left in left.items():
        holds[module].block_claims = claims_left
    return without_spared(tree, held | lasting, _spared(holds), is_held)


def _mark_lasting(tree: Tree, links: Links, holds: Holds, lasting: set[nn.Module]) -> None:
    """Note which holds are lasting, and keep the guards working that outlive this call."""
    watching = _find_watching(links) - lasting if len(lasting) < len(holds) else set()
    in_freezable = tree.below([module for module in lasting if is_gated(type(module))])
    for module, hold in holds.items():
        was_lasting, was_watching = hold.lasting, hold.watching
        hold.lasting = module in lasting
        hold.watching = module in watching and not is_gated(type(module))
        if module in in_freezable or not (hold.lasting or hold.watching):
            hold.keep_alive = module if hold.watching else None
        elif not (was_lasting and tree.root in lasting):  # else a held one may lie above this tree
            hold.keep_alive = module
        if hold.watching:
            hold.guard(module)
        elif was_watching and not hold.lasting and hold.mode is None:
            hold.unguard(module)
        if not hold.lasting:
            hold.encoder = None
    encoders = [module for module in lasting if isinstance(module, nn.TransformerEncoder)]
    for encoder in encoders:
        holds[encoder].encoder = holds[encoder].ref
    for module in tree.modules[1:] if encoders else ():  # parents first
        if module in lasting:
            holds[module].encoder = holds[tree.parents[module][0]].encoder or holds[module].encoder


def _find_watching(links: Links) -> set[nn.Module]:
    """The modules that must hear of `train()` even when they are not held."""
    frozen = [link for link in links if link[2].freezes]
    # `train()` is the only sign that `from_pretrained` has replaced their parameters.
    on_meta = {owner for owner, _, record in frozen if record.on_meta}
    # A call on their children can complete their hold.
    parents = {owner for owner, _, _ in frozen if own_modules(owner)}
    for owner, param, record in links if parents else ():
        if owner in parents and not record.freeze_holds_eval(param):
            parents.remove(owner)
    return on_meta | parents
