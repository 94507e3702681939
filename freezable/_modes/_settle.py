"""Beginning and ending holds, so that they fit the freezes."""

from collections.abc import Sequence
from itertools import chain

from torch import nn

from .._grad_map import Record
from .._tree import Tree
from ._hold import Hold, is_gated, overrides
from ._rules import Claims, find_held, spare_encoder_layers
from ._switch import tell


def settle(
    tree: Tree,
    records: list[Record],
    holds: Sequence[Hold],
    *,
    lasting: bool = True,
    lost: dict[int, Claims] | None = None,
    resume: bool | None = None,
) -> None:
    """Begin and end holds, so that they fit the records and claims.

    Args:
        lasting: False if only blocks have changed.
        lost: The lasting claims that the caller has taken off.
        resume: The mode for modules whose hold ends, in place of the one that they remember.
    """
    if lasting:
        _settle_lasting(tree, records, holds, lost or {})
    held = {i for i, hold in enumerate(holds) if hold.lasting}
    if by_blocks := _held_by_blocks(tree, records, holds):
        held |= by_blocks
        spare_encoder_layers(tree, held, lambda i: holds[i].mode is not None)

    custom, gated = set(filter(overrides, tree.classes)), set(filter(is_gated, tree.classes))
    before = [inner.training for inner in tree.wrappers.values()]
    to_tell = []
    for i, (module, hold) in enumerate(zip(tree.modules, holds)):
        attributes = module.__dict__
        if i in held:
            if hold.mode is None:
                hold.mode = module.training
                if "train" in attributes or type(module) not in gated:
                    hold.guard(attributes)
                if hold.mode and (hold.shadowed or type(module) in custom):
                    to_tell.append((module, False))
                    continue
            mode = False
        elif hold.mode is not None:
            mode, hold.mode = hold.mode if resume is None else resume, None
            has_own_train = hold.shadowed or type(module) in custom
            if hold.pin is None:
                hold.unguard(attributes)
            if mode and has_own_train:
                to_tell.append((module, True))
                continue
        else:
            continue
        if "training" in attributes:
            attributes["training"] = mode
    for module, mode in to_tell:
        tell(module, mode)
    for (wrapper, inner), mode in zip(tree.wrappers.items(), before):
        if inner.training != mode:
            wrapper.training = inner.training


def _settle_lasting(
    tree: Tree, records: list[Record], holds: Sequence[Hold], lost: dict[int, Claims]
) -> None:
    frozen = [r.freezes and r.holds_eval(p) for r, p in zip(records, tree.params)]
    claims = [hold.claims for hold in holds]
    held = find_held(tree, frozen, claims, lost)
    watching = {owner for owner, r in zip(tree.owners, records) if r.on_meta and r.freezes}
    sheltered: set[int] = set()
    if held or any(frozen):
        # These are not held yet, but a call made below them can change that unseen.
        watching |= (set(tree.owners) & set(tree.parents)) - {
            owner for owner, off in zip(tree.owners, frozen) if not off
        }
        spare_encoder_layers(tree, held, lambda i: holds[i].lasting)
        sheltered = tree.below(held.intersection(tree.of_class(is_gated)))
        encoders = tree.of_class(lambda cls: issubclass(cls, nn.TransformerEncoder))
        for i in encoders:
            holds[i].encoder = holds[i].ref
        for hold, parent in zip(holds[1:], tree.parents[1:]) if encoders else ():
            hold.encoder = hold.encoder or holds[parent].encoder

    gated = set(filter(is_gated, tree.classes))
    for i, (module, hold, stack) in enumerate(zip(tree.modules, holds, claims)):
        hold.claims = stack
        if i in held:
            if i in sheltered:
                hold.pin = None
            elif not hold.lasting or 0 not in held:  # else its shelter may lie above this tree
                hold.pin = module
            hold.lasting = True
            continue
        hold.lasting, hold.encoder = False, None
        if i in watching and type(module) not in gated:
            hold.pin = module
            hold.guard(module.__dict__)
        elif hold.pin is not None:
            hold.pin = None
            if hold.mode is None:
                hold.unguard(module.__dict__)


def _held_by_blocks(tree: Tree, records: list[Record], holds: Sequence[Hold]) -> set[int]:
    stacks = {record.blocks for record in records}
    claims = [hold.blocks for hold in holds]
    if not any(stacks) and not any(claims):
        return set()
    for block in chain.from_iterable(stacks):
        block.roots[tree.root] = None
    blocked = frozen = [r.blocks and r.blocks[0].eval for r in records]
    if not all(blocked):
        frozen = [off or r.holds_eval(p) for off, r, p in zip(blocked, records, tree.params)]
    held = find_held(tree, frozen, claims, {})
    if frozen is not blocked:  # only then can a claim have lapsed
        for hold, stack in zip(holds, claims):
            hold.blocks = stack
        touched = tree.above(owner for owner, off in zip(tree.owners, blocked) if off)
        held = {i for i in held if i in touched or claims[i]}
    return held
