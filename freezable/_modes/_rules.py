"""Which modules are held in eval mode.

A module that owns parameters is held while every parameter under it is frozen. Any other module
is held by a `Claim`, which a call leaves on each module that it selects. A claim lapses as soon
as a parameter under its module may train. A *bare* module, one with no buffers and no parameters
under it, has nothing of its own to go by, so unless it was picked directly its claim lapses with
its parent's.
"""

import operator
from collections.abc import Callable, Sequence
from itertools import compress, count
from typing import NamedTuple

from torch import nn

from .._tree import Tree, own_buffers, present


class Claim(NamedTuple):
    """One call's selection of one module. Claims stack and are undone as freezes are."""

    owner: object
    #: A claim without it holds nothing, and is there for `unfreeze` to take off.
    eval: bool
    direct: bool


Claims = tuple[Claim, ...]


def find_held(
    tree: Tree, frozen: Sequence[object], claims: list[Claims], lost: dict[int, Claims]
) -> set[int]:
    """Return the held modules, and remove the lapsed claims from `claims`.

    `frozen` is parallel to `tree.params`. `lost` has the claims that the caller just took off.
    """
    claimed = set(compress(count(), claims))
    if not claimed and not any(frozen):
        return set()
    loose = tree.above(compress(tree.owners, map(operator.not_, frozen)))
    lapsed = {i: claims[i] for i in claimed & loose}
    for i in lapsed:
        claims[i] = ()
    claimed -= loose
    if lost or lapsed:
        _lapse_with_parents(
            tree,
            claims,
            claimed,
            {i: lost.get(i, ()) + lapsed.get(i, ()) for i in {*lost, *lapsed}},
        )
    held = set(tree.owners) - loose
    held.update([i for i in claimed - held if (c := claims[i]) and (c[-1].eval or _holds(c))])
    return held


def _holds(claims: Claims) -> bool:
    return any(claim.eval for claim in claims)


def _lapse_with_parents(
    tree: Tree, claims: list[Claims], claimed: set[int], lost: dict[int, Claims]
) -> None:
    pending = sorted(claimed - tree.above(tree.owners), reverse=True)
    while pending:
        i = pending.pop()
        parents = tree.parents_of(i)
        if any(_holds(claims[p]) for p in parents) or present(own_buffers(tree.modules[i])):
            continue
        gone = {claim.owner for p in parents for claim in lost.get(p, ())}
        lapses = [not claim.direct and claim.owner in gone for claim in claims[i]]
        if any(lapses):
            lost[i] = lost.get(i, ()) + claims[i]
            # Beside other claims a lapsed one keeps its place, or its undo would take theirs.
            kept = (c._replace(eval=False) if lapse else c for c, lapse in zip(claims[i], lapses))
            claims[i] = () if all(lapses) else tuple(kept)


def _is_encoder_layer(cls: type[nn.Module]) -> bool:
    return issubclass(cls, nn.TransformerEncoderLayer)


def spare_encoder_layers(tree: Tree, held: set[int], was_held: Callable[[int], bool]) -> None:
    """Remove from `held` each `TransformerEncoderLayer` whose encoder is not held.

    The layer's own flag does nothing but open torch's inference fast path, which passes nested
    tensors on to layers that cannot train with them. Its children stay held.
    """
    for layer in sorted(tree.of_class(_is_encoder_layer)):
        host = tree.parents[layer]
        if host >= 0 and type(tree.modules[host]) is nn.ModuleList:
            host = tree.parents[host]
        if not (host in held if host >= 0 else was_held(layer)):
            held.discard(layer)


def holds_everything(root: nn.Module) -> bool:
    """Whether freezing and claiming all of `root` is sure to hold every module in it."""
    return type(root) is not nn.ModuleList and not isinstance(root, nn.TransformerEncoderLayer)
