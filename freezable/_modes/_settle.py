"""Beginning and ending holds, so that they fit the freezes."""

from collections.abc import Callable, Sequence
from itertools import chain, compress, count

from torch import nn

from .._grad_map import Record
from .._tree import Tree
from ._hold import Hold, is_gated
from ._rules import Claims, find_held, spare_encoder_layers
from ._switch import switch

#: Work that has to be done before the next `settle`, by whose it is.
deferred: dict[object, Callable[[], None]] = {}


def settle(
    tree: Tree,
    records: list[Record],
    holds: Sequence[Hold],
    *,
    lasting: bool = True,
    lost: dict[int, Claims] | None = None,
    resume: bool | None = None,
) -> int:
    """Begin and end holds, so that they fit the records and claims. Returns what `switch` does.

    Args:
        lasting: False if only blocks have changed.
        lost: From a lasting call, the claims that it has taken off.
        resume: The mode for modules whose hold ends, in place of the one that they remember.
    """
    while deferred:
        deferred.popitem()[1]()
    held = _settle_lasting(tree, records, holds, lost) if lasting else _lasting(holds)
    if by_blocks := _held_by_blocks(tree, records, holds):
        held |= by_blocks
        spare_encoder_layers(tree, held, lambda i: holds[i].mode is not None)
    ending = [i for i, hold in enumerate(holds) if hold.mode is not None and i not in held]
    if resume is not None:
        for i in ending:
            holds[i].mode = resume
    return switch(tree, holds, sorted(held), ending)


def _settle_lasting(
    tree: Tree, records: list[Record], holds: Sequence[Hold], lost: dict[int, Claims] | None
) -> set[int]:
    frozen = [r.freezes and r.holds_eval(p) for r, p in zip(records, tree.params)]
    claims = [hold.claims for hold in holds]
    held = find_held(tree, frozen, claims, lost or {})
    if held:
        spare_encoder_layers(tree, held, lambda i: holds[i].lasting)
    for hold, stack in zip(holds, claims):
        hold.claims = stack
    if lost is not None or held != _lasting(holds):
        _mark(tree, holds, held, _watchers(tree, records, frozen))
    return held


def _lasting(holds: Sequence[Hold]) -> set[int]:
    return set(compress(count(), [hold.lasting for hold in holds]))


def _watchers(tree: Tree, records: list[Record], frozen: Sequence[object]) -> set[int]:
    """The modules that must hear of `train()` even when they are not held."""
    # `train()` is the only sign that `from_pretrained` has replaced their parameters.
    found = {tree.owners[i] for i, r in enumerate(records) if r.on_meta and r.freezes}
    if any(frozen) and not all(frozen):  # a call made below these can complete their hold
        loose = {owner for owner, off in zip(tree.owners, frozen) if not off}
        found |= set(tree.owners).intersection(tree.parents) - loose
    return found


def _mark(tree: Tree, holds: Sequence[Hold], held: set[int], watchers: set[int]) -> None:
    """Note which holds are lasting, and keep the guards alive that have to outlive this call."""
    sheltered: set[int] = set()
    encoders: set[int] = set()
    if held:
        sheltered = tree.below(held.intersection(tree.of_class(is_gated)))
        encoders = held.intersection(tree.of_class(lambda c: issubclass(c, nn.TransformerEncoder)))
    if encoders:
        for i in sorted(tree.below(encoders)):
            holds[i].encoder = holds[i].ref if i in encoders else holds[tree.parents[i]].encoder
    for i, (module, hold) in enumerate(zip(tree.modules, holds)):
        if i in held:
            if i in sheltered:
                hold.pin = None
            elif not hold.lasting or 0 not in held:  # else its shelter may lie above this tree
                hold.pin = module
            hold.lasting = True
            continue
        hold.lasting, hold.encoder = False, None
        if i in watchers and not is_gated(type(module)):
            hold.pin = module
            hold.guard(module.__dict__)
        elif hold.pin is not None:
            hold.pin = None
            if hold.mode is None:
                hold.unguard(module.__dict__)


def _held_by_blocks(tree: Tree, records: list[Record], holds: Sequence[Hold]) -> set[int]:
    stacks = [record.blocks for record in records]
    claims = [hold.blocks for hold in holds]
    if not any(stacks) and not any(claims):
        return set()
    for block in chain.from_iterable(set(stacks)):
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
