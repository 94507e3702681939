"""Which modules are held in eval mode. These functions change nothing.

A *held* module stays in eval mode, whatever `train()` asks for. A *block* is the freeze of a `with
as_frozen()` statement. A parameter's *owner* is a module in which it is registered.

1. A module that owns parameters is held while every parameter under it is frozen.
2. Any other module, such as a `Sequential`, is held by a `Claim`, which a call leaves on each
   module that it selects. A claim *lapses* as soon as a parameter under its module may train.
3. A *bare* module, such as a dropout layer, has no buffers and no parameters under it. Its claim
   lapses together with its parent's, unless a selector picked it directly.

So after `freeze(model)` and `unfreeze(model, "*.bias")`, a `Sequential` of a linear layer and its
dropout is in training mode again, although the second call selected no module.

`torch.compile` traces this file for `as_frozen`, so it keeps to what torch 2.6 can trace.
"""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import TypeAlias

from torch import nn

from ..._torch.extension_points import package_of
from ..._torch.private.compiler import constant_when_compiled
from ..._torch.tree import Tree, own_buffers, without_none
from ..record import Claim, any_with_eval
from .policies import EXEMPTING_ATTRIBUTES, POLICIES

Claims: TypeAlias = dict[nn.Module, tuple[Claim, ...]]


def find_held(
    tree: Tree, may_train: list[nn.Module], claims: Claims, removed: Claims
) -> tuple[set[nn.Module], Claims]:
    """Return the held modules, and the new stack of each module on which a claim has lapsed.

    Args:
        may_train: The owners of the parameters that train, or are frozen with `eval=False`.
        claims: The claims on each module that has any.
        removed: The claims that the caller has just taken off.
    """
    owners = [owner for owner, _, _ in tree.slots]
    contain_trainable = tree.with_ancestors(may_train)
    after_lapses: Claims = {module: () for module in claims if module in contain_trainable}

    # A bare module's claim ends only when its parent's does. It is not enough that the parent has
    # none: that may be a new `Sequential` of a frozen model's layers.
    if removed or after_lapses:
        ended = {**removed}
        for module in after_lapses:
            ended[module] = removed.get(module, ()) + claims[module]
        with_parameters = tree.with_ancestors(owners)
        for module in tree.modules:  # parents come first, so a lapse passes all the way down
            if module in claims and module not in with_parameters:
                _lapse_if_bare(module, tree.parents[module], claims, after_lapses, ended)

    held = {module for module in owners if module not in contain_trainable}
    for module, stack in claims.items():
        if module not in held and any_with_eval(after_lapses.get(module, stack)):
            held.add(module)
    return held, after_lapses


def _lapse_if_bare(
    module: nn.Module, parents: list[nn.Module], claims: Claims, after_lapses: Claims, ended: Claims
) -> None:
    """Apply the third rule to one module, and add the outcome to `after_lapses` and `ended`.

    `after_lapses` has the new stack of each module on which a claim has lapsed so far. `ended` has
    the claims that count as ended on each module, for its children to follow.
    """
    ended_above = [claim.by for parent in parents for claim in ended.get(parent, ())]
    # No claim has ended on a parent, or the module has buffers and so is not bare.
    if not ended_above or without_none(own_buffers(module)):
        return
    # A parent that another claim still holds keeps its bare children held too.
    if any(any_with_eval(after_lapses.get(parent, claims.get(parent, ()))) for parent in parents):
        return
    stack = claims[module]
    lapses = [not claim.picked_directly and claim.by in ended_above for claim in stack]
    if not any(lapses):
        return
    ended[module] = ended.get(module, ()) + stack
    if all(lapses):
        after_lapses[module] = ()
    else:
        # A lapsed claim keeps its place in the stack, or `unfreeze` would take off another instead.
        kept = [_lapsed(claim) if lapse else claim for claim, lapse in zip(stack, lapses)]
        after_lapses[module] = tuple(kept)


def _lapsed(claim: Claim) -> Claim:
    return Claim(claim.by, False, claim.picked_directly, has_lapsed=claim.eval is not False)


def find_held_by_blocks(
    tree: Tree, blocked: list[nn.Module], may_train: list[nn.Module], claims: Claims
) -> tuple[set[nn.Module], Claims]:
    """`find_held`, for only those modules that a block has a part in.

    Args:
        blocked: The owners of the parameters under a block with `eval=True`.
        claims: The claims of blocks alone.
    """
    held, after_lapses = find_held(tree, may_train, claims, {})
    # Unless blocks cover every parameter, `held` may have modules that only a `freeze` holds.
    if len(blocked) < len(tree.slots):
        touched = tree.with_ancestors(blocked)
        held = {
            module
            for module in held
            if module in touched or after_lapses.get(module, claims.get(module, ()))
        }
    return held, after_lapses


def without_exempt(
    tree: Tree,
    held: set[nn.Module],
    networks: dict[nn.Module, str],
    was_held: Callable[[nn.Module], bool],
) -> set[nn.Module]:
    """Leave out the modules whose policy exempts them, unless their whole network is held.

    A *policy* says how to hold one class. Its `network` is a glob for the class of an ancestor,
    such as the detector around a detection head.

    Args:
        networks: Each module with such a policy, and the `network` that the policy names.
        was_held: Whether a module was held before. That decides for a module whose network is not
            in the tree, and so may lie above it.
    """
    if not held:
        return set()
    kept = set(held)
    # Such an attribute asks for training mode in any class, as NEFTune's does for its noise.
    for name in EXEMPTING_ATTRIBUTES:
        for module in tree.modules:
            if name in module.__dict__:
                kept.discard(module)
    for module, glob in networks.items():
        network = _network_around(tree, module, glob)
        network_is_held = was_held(module) if network is None else network in held
        if not network_is_held:
            kept.discard(module)
    return kept


def _network_around(tree: Tree, module: nn.Module, glob: str) -> nn.Module | None:
    """The ancestor together with which the module is held. An empty glob names none."""
    if not glob:
        return None
    network = _ancestor(tree, module, glob)
    if network is None:  # the user may have built a network around the module
        network = _ancestor(tree, module, None)
    return network


def _ancestor(tree: Tree, module: nn.Module, glob: str | None) -> nn.Module | None:
    """The nearest ancestor whose class matches the glob or, given None, is the user's own."""
    ancestor = tree.parent(module)
    while ancestor is not None and not _matches(type(ancestor), glob):
        ancestor = tree.parent(ancestor)
    return ancestor


@constant_when_compiled
def _matches(cls: type[nn.Module], glob: str | None) -> bool:
    if cls in (nn.ModuleList, nn.ModuleDict):  # these call nothing, so they are no network
        return False
    if glob is None:
        # A class counts as the user's own if it is from no package that has policies.
        return cls is nn.Module or all(package_of(cls) != package for package, _ in POLICIES)
    return any(fnmatchcase(base.__name__, glob) for base in cls.__mro__)
