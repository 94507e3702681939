"""Which modules are held in eval mode.

A module that owns parameters is held while every parameter under it is frozen. Any other module
is held by a `Claim`, which a call leaves on each module that it selects. A claim lapses as soon
as a parameter under its module may train.

A *bare* module, such as a dropout layer, has no buffers and no parameters under it. Its claim
lapses together with its parent's, unless a selector picked it directly.
"""

from typing import TypeAlias

from torch import nn

from .._model._tree import Tree, own_buffers, present
from .._state._record import Claim, holds_eval

Claims: TypeAlias = dict[nn.Module, tuple[Claim, ...]]


def find_held(
    tree: Tree, may_train: list[nn.Module], claims: Claims, lost: Claims
) -> tuple[set[nn.Module], Claims]:
    """Return the held modules, and what is left on the modules where a claim has lapsed.

    Args:
        may_train: The owners of the parameters that nothing with `eval=True` keeps off.
        claims: The claims on each module that has any.
        lost: The claims that the caller has just taken off. A parent that merely has no claim is
            not enough to end its child's: it may be a new `Sequential` of a frozen model's layers.
    """
    busy = tree.above(may_train)
    owners = [owner for owner, _, _ in tree.slots]
    left: Claims = {module: () for module in claims if module in busy}
    if lost or left:
        lost = {**lost, **{module: lost.get(module, ()) + claims[module] for module in left}}
        with_parameters = tree.above(owners)
        for module in tree.modules:  # parents first
            if module in claims and module not in with_parameters:
                _lapse_if_bare(module, tree.parents[module], claims, left, lost)
    held = {module for module in owners if module not in busy}
    for module, stack in claims.items():
        if module not in held and holds_eval(left.get(module, stack)):
            held.add(module)
    return held, left


def _lapse_if_bare(
    module: nn.Module, parents: list[nn.Module], claims: Claims, left: Claims, lost: Claims
) -> None:
    gone = [claim.by for parent in parents for claim in lost.get(parent, ())]
    if not gone or present(own_buffers(module)):
        return
    if any(holds_eval(left.get(parent, claims.get(parent, ()))) for parent in parents):
        return
    stack = claims[module]
    lapses = [not claim.direct and claim.by in gone for claim in stack]
    if any(lapses):
        lost[module] = lost.get(module, ()) + stack
        # A lapsed claim keeps its place in the stack, or `unfreeze` would take off another instead.
        kept = [Claim(c.by, c.eval and not lapse, c.direct) for c, lapse in zip(stack, lapses)]
        left[module] = () if all(lapses) else tuple(kept)


def find_held_by_blocks(
    tree: Tree, blocked: list[nn.Module], may_train: list[nn.Module], claims: Claims
) -> tuple[set[nn.Module], Claims]:
    """`find_held`, for only those modules that a block has a part in.

    Args:
        blocked: The owners of the parameters under a block with `eval=True`.
    """
    held, left = find_held(tree, may_train, claims, {})
    if len(blocked) < len(tree.slots):
        touched = tree.above(blocked)
        held = {m for m in held if m in touched or left.get(m, claims.get(m, ()))}
    return held, left
