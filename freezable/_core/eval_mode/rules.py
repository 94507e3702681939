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
    tree: Tree, may_train: list[nn.Module], claims: Claims, ended: Claims
) -> tuple[set[nn.Module], Claims]:
    """Return the held modules, and the new stack of each module on which a claim has lapsed.

    Args:
        may_train: The owners of the parameters that train, or are frozen with `eval=False`.
        claims: The claims on each module that has any.
        ended: The claims that the caller has just taken off.
    """
    owners = [owner for owner, _, _ in tree.slots]
    contain_trainable = tree.with_ancestors(may_train)

    lapses = _Lapses(claims, ended)
    for module in claims:  # rule 2
        if module in contain_trainable:
            lapses.lapse(module, remaining=())
    if ended or lapses.new_stacks:  # rule 3
        lapses.pass_down_to_bare_modules(tree, with_parameters=tree.with_ancestors(owners))

    held = {module for module in owners if module not in contain_trainable}  # rule 1
    for module in claims:
        if module not in held and any_with_eval(lapses.claims_on(module)):
            held.add(module)
    return held, lapses.new_stacks


class _Lapses:
    """The claims that lapse in one run of `find_held`. This changes none of the given stacks."""

    def __init__(self, claims: Claims, ended: Claims) -> None:
        self._claims = claims
        #: For each module, the claims that its bare children are to follow into lapsing.
        self._ended = {**ended}
        #: The new stack of each module on which a claim has lapsed.
        self.new_stacks: Claims = {}

    def claims_on(self, module: nn.Module) -> tuple[Claim, ...]:
        """The module's claims, after the lapses so far."""
        if module in self.new_stacks:
            return self.new_stacks[module]
        return self._claims.get(module, ())

    def lapse(self, module: nn.Module, remaining: tuple[Claim, ...]) -> None:
        """Give the module `remaining` as its new stack."""
        self.new_stacks[module] = remaining
        # All of the old stack counts as ended. Children go by that only if nothing holds the
        # module.
        self._ended[module] = self._ended.get(module, ()) + self._claims[module]

    def pass_down_to_bare_modules(self, tree: Tree, with_parameters: set[nn.Module]) -> None:
        """Apply the third rule. `with_parameters` has the modules with any parameter under them."""
        for module in tree.modules:  # parents come first, so a lapse passes all the way down
            if module in with_parameters or module not in self._claims:
                continue
            if not without_none(own_buffers(module)):
                self._follow_parents(module, tree.parents[module])

    def _follow_parents(self, module: nn.Module, parents: list[nn.Module]) -> None:
        """Let those claims on a bare module lapse whose call's claim on a parent has ended.

        It is not enough that the parent has no claim: it may be a new `Sequential` of frozen
        layers.
        """
        ended_calls = [claim.by for parent in parents for claim in self._ended.get(parent, ())]
        if not ended_calls:
            return
        if any(any_with_eval(self.claims_on(parent)) for parent in parents):
            return  # another claim still holds the parent, and so its bare children too
        stack = self._claims[module]
        lapses = [claim.by in ended_calls and not claim.picked_directly for claim in stack]
        if all(lapses):
            self.lapse(module, remaining=())
        elif any(lapses):
            # A lapsed claim keeps its place, or `unfreeze` would take off another instead.
            remaining = [_lapsed(claim) if lapse else claim for claim, lapse in zip(stack, lapses)]
            self.lapse(module, tuple(remaining))


def _lapsed(claim: Claim) -> Claim:
    """The claim with `eval=False`, so that it holds nothing."""
    if claim.eval is False:
        return claim
    return Claim(claim.by, eval=False, picked_directly=claim.picked_directly, has_lapsed=True)


def find_held_by_blocks(
    tree: Tree, under_blocks: list[nn.Module], may_train: list[nn.Module], claims: Claims
) -> tuple[set[nn.Module], Claims]:
    """As `find_held`, but leave out the modules that no `as_frozen()` block helps to hold.

    Args:
        under_blocks: For each parameter under a block with `eval=True`, its owner.
        may_train: As in `find_held`.
        claims: The claims of blocks alone.
    """
    held, new_stacks = find_held(tree, may_train, claims, ended={})
    blocks_cover_every_parameter = len(under_blocks) >= len(tree.slots)
    if blocks_cover_every_parameter:
        return held, new_stacks
    # Other parameters may be under a `freeze`, and then `held` has their owners too.
    above_blocks = tree.with_ancestors(under_blocks)
    stacks = {**claims, **new_stacks}
    return {module for module in held if module in above_blocks or stacks.get(module)}, new_stacks


def without_exempt(
    tree: Tree,
    held: set[nn.Module],
    exemptions: dict[nn.Module, str],
    was_held: Callable[[nn.Module], bool],
) -> set[nn.Module]:
    """The modules in `held`, less those that have to stay in training mode though they are frozen.

    A detection head, for example, computes its losses only in training mode. So it is exempt,
    unless its *network*, the whole detector around it, is held too.

    Args:
        exemptions: Each module of such a class, with a glob for the class of its network.
        was_held: Whether a module was held before. That decides for a module whose network is not
            in the tree, and so may lie above it.
    """
    if not held:
        return set()
    still_held = set(held)
    for module, network_glob in exemptions.items():
        network = _network_around(tree, module, network_glob)
        network_is_held = was_held(module) if network is None else network in held
        if not network_is_held:
            still_held.discard(module)
    # Some attributes exempt a module of any class, as NEFTune's does for the sake of its noise.
    for name in EXEMPTING_ATTRIBUTES:
        for module in tree.modules:
            if name in module.__dict__:
                still_held.discard(module)
    return still_held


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
