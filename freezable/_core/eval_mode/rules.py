"""Which modules are held in eval mode.

A module that owns parameters is held while every parameter under it is frozen. Any other module
is held by a `Claim`, which a call leaves on each module that it selects. A claim lapses as soon
as a parameter under its module may train.

A *bare* module, such as a dropout layer, has no buffers and no parameters under it. Its claim
lapses together with its parent's, unless a selector picked it directly.
"""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import TypeAlias

from torch import nn

from ..._torch.private.compiler import constant_when_compiled
from ..._torch.questions import package_of
from ..._torch.tree import Tree, own_buffers, present
from ..record import Claim, holds_eval
from .policies import MODE_KEEPING_ATTRIBUTES, TABLE

Claims: TypeAlias = dict[nn.Module, tuple[Claim, ...]]


def find_held(
    tree: Tree, may_train: list[nn.Module], claims: Claims, lost: Claims
) -> tuple[set[nn.Module], Claims]:
    """Return the held modules, and what is left on the modules where a claim has lapsed.

    Args:
        may_train: The owners of the parameters that nothing that holds eval mode keeps off.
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
        kept = [_lapsed(claim) if lapse else claim for claim, lapse in zip(stack, lapses)]
        left[module] = () if all(lapses) else tuple(kept)


def _lapsed(claim: Claim) -> Claim:
    return Claim(claim.by, False, claim.direct, has_lapsed=claim.eval is not False)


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


def without_those_that_keep_mode(
    tree: Tree,
    held: set[nn.Module],
    networks: dict[nn.Module, str],
    was_held: Callable[[nn.Module], bool],
) -> set[nn.Module]:
    """Leave out the modules that keep their mode by the table.

    Args:
        networks: Each such module, with the `network` of its row.
        was_held: Decides for a module whose network is not in the tree, and so may lie above it.
    """
    attributes = MODE_KEEPING_ATTRIBUTES if held else []
    free = [module for name in attributes for module in tree.modules if name in module.__dict__]
    for module, glob in networks.items():
        network = _ancestor(tree, module, glob) if glob else None
        if glob and network is None:  # the user may have built a network around the module
            network = _ancestor(tree, module, None)
        if not (was_held(module) if network is None else network in held):
            free.append(module)
    kept = set(held)
    for module in free:
        kept.discard(module)
    return kept


def _ancestor(tree: Tree, module: nn.Module, glob: str | None) -> nn.Module | None:
    """The nearest one whose class matches the glob or, given None, is one of the user's own."""
    ancestor = tree.parent(module)
    while ancestor is not None and not _matches(type(ancestor), glob):
        ancestor = tree.parent(ancestor)
    return ancestor


@constant_when_compiled
def _matches(cls: type[nn.Module], glob: str | None) -> bool:
    if cls in (nn.ModuleList, nn.ModuleDict):  # these call nothing
        return False
    if glob is None:
        return cls is nn.Module or all(package_of(cls) != package for package, _ in TABLE)
    return any(fnmatchcase(base.__name__, glob) for base in cls.__mro__)
