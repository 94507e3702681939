"""Which modules are held in eval mode. These functions change nothing.

A *held* module stays in eval mode, whatever `train()` asks for. A *block* is the freeze of a `with
as_frozen()` statement. A parameter's *owner* is a module in which it is registered.

1. A module that owns parameters is held while every parameter under it is frozen.
2. Any other module, such as a `Sequential`, is held by a `Claim`, which a call leaves on each
   module that it selects. A module's claims form its *stack*. They *lapse*, and so hold it no
   longer, as soon as a parameter under the module may train.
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
from ..record import Claim, any_keeps_eval_mode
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
    held = {module for module in owners if module not in contain_trainable}  # rule 1

    lapses = _Lapses(claims, ended)
    for module in claims:  # rule 2
        if module in contain_trainable:
            lapses.replace_stack(module, new_stack=())
    some_claim_is_gone = len(ended) > 0 or len(lapses.claims_after_lapse) > 0
    if some_claim_is_gone:  # rule 3
        lapses.pass_down_to_bare_modules(tree, with_parameters=tree.with_ancestors(owners))

    for module in claims:  # the claims that are left hold their modules
        if module not in held and any_keeps_eval_mode(lapses.claims_on(module)):
            held.add(module)
    return held, lapses.claims_after_lapse


class _Lapses:
    """The claims that lapse in one run of `find_held`. This changes none of the given stacks."""

    def __init__(self, claims: Claims, ended: Claims) -> None:
        self._claims = claims
        #: The claims that are gone from each module. At first these are the claims that the caller
        #: took off, and `replace_stack` adds to them. Rule 3 ends the same claims on bare children.
        self._ended = {**ended}
        #: The new stack of each module on which a claim has lapsed.
        self.claims_after_lapse: Claims = {}

    def claims_on(self, module: nn.Module) -> tuple[Claim, ...]:
        """The module's claims, after the lapses so far."""
        if module in self.claims_after_lapse:
            return self.claims_after_lapse[module]
        return self._claims.get(module, ())

    def replace_stack(self, module: nn.Module, new_stack: tuple[Claim, ...]) -> None:
        """Give the module a new stack, in which some or all of its claims have lapsed.

        The whole old stack goes into `_ended`, even any claim that still holds the module. That is
        harmless, since `_follow_parents` ends no child's claim while a claim holds the parent.
        """
        self.claims_after_lapse[module] = new_stack
        self._ended[module] = self._ended.get(module, ()) + self._claims[module]

    def pass_down_to_bare_modules(self, tree: Tree, with_parameters: set[nn.Module]) -> None:
        """Apply rule 3: let the claims on each bare module lapse together with its parent's.

        `with_parameters` are the modules that have any parameter under them, and so are not bare.
        """
        for module in tree.modules:  # parents come first, so a lapse passes all the way down
            if module in with_parameters or module not in self._claims:
                continue
            buffers = without_none(own_buffers(module))  # a buffer may be registered as None
            if not buffers:
                self._follow_parents(module, tree.parents[module])

    def _follow_parents(self, module: nn.Module, parents: list[nn.Module]) -> None:
        """Let a bare module's claim lapse if a claim of the same origin has ended on its parent.

        A claim's *origin*, `claim.by`, stands for the block, or for the module that `freeze` was
        called on. So all the claims that `freeze(model)` leaves have one origin.

        If the user moves frozen layers into a new `Sequential`, their dropout stays held, because
        its new parent has no claim that could end.
        """
        ended_origins = [claim.by for parent in parents for claim in self._ended.get(parent, ())]
        if not ended_origins:
            return
        if any(any_keeps_eval_mode(self.claims_on(parent)) for parent in parents):
            return  # another claim still holds the parent, and so its bare children too
        stack = self._claims[module]
        must_lapse = [claim.by in ended_origins and not claim.picked_directly for claim in stack]
        if any(must_lapse):
            self.replace_stack(module, _after_lapses(stack, must_lapse))


def _after_lapses(stack: tuple[Claim, ...], must_lapse: list[bool]) -> tuple[Claim, ...]:
    """The stack once those claims have lapsed for which `must_lapse` is True.

    If all the claims lapse, the stack is emptied. If only some lapse, they stay in the stack as
    placeholders that hold nothing. Each `unfreeze` takes one claim off a module, so without its
    placeholder, the `unfreeze` for a lapsed claim would take off a live claim.
    """
    if all(must_lapse):
        return ()
    claims = [_lapsed(claim) if lapse else claim for claim, lapse in zip(stack, must_lapse)]
    return tuple(claims)


def _lapsed(claim: Claim) -> Claim:
    """The claim with `eval=False`, so that it holds nothing."""
    # A claim with `eval=False` holds nothing already. Its `has_lapsed` has to stay as it is, since
    # that tells `load_freeze_state` whether the False is the user's own choice.
    if claim.eval is False:
        return claim
    return Claim(claim.by, eval=False, picked_directly=claim.picked_directly, has_lapsed=True)


def find_held_by_blocks(
    tree: Tree, under_blocks: list[nn.Module], may_train: list[nn.Module], claims: Claims
) -> tuple[set[nn.Module], Claims]:
    """Return the modules that blocks hold, and the new stack of each module with a lapsed claim.

    A held module counts only if a block covers a parameter under the module, or has a claim on the
    module that has not lapsed.

    Args:
        under_blocks: For each parameter under a block with `eval=True`, its owner.
        may_train: The owners of the parameters that train, or are frozen with `eval=False`.
        claims: The claims of blocks alone.
    """
    held, claims_after_lapse = find_held(tree, may_train, claims, ended={})
    # `tree.slots` has an entry for each parameter of each module, and `under_blocks` has one for
    # each slot that a block covers.
    blocks_cover_every_parameter = len(under_blocks) >= len(tree.slots)
    if blocks_cover_every_parameter:  # then there is nothing to leave out
        return held, claims_after_lapse

    # `held` also has the modules that are held only because of a call such as `freeze`. Drop those.
    above_blocked_params = tree.with_ancestors(under_blocks)
    claims_left = {**claims, **claims_after_lapse}
    affected = {
        module for module in held if module in above_blocked_params or claims_left.get(module)
    }
    return affected, claims_after_lapse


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
        exemptions: Maps each module that may be exempt to a glob for its network's class name.
        was_held: Tells whether a module was held before this call. That decides for a module whose
            network is not in the tree. So `freeze(detector.head)` starts no hold on the head, but
            keeps the hold from an earlier `freeze(detector)`.
    """
    if not held:
        return set()
    still_held = set(held)
    for module, network_glob in exemptions.items():
        network = _network_around(tree, module, network_glob)
        network_is_held = was_held(module) if network is None else network in held
        if not network_is_held:
            still_held.discard(module)
    # An attribute can exempt a module too. For example, NEFTune sets "neftune_noise_alpha" on an
    # embedding, and adds its noise only while that embedding is in training mode.
    for name in EXEMPTING_ATTRIBUTES:
        for module in tree.modules:
            if name in module.__dict__:
                still_held.discard(module)
    return still_held


def _network_around(tree: Tree, module: nn.Module, glob: str) -> nn.Module | None:
    """Find the network that an exempt module is part of, such as the detector around a head.

    That is the nearest ancestor whose class matches `glob` or, if none does, the nearest ancestor
    whose class is the user's own. An empty glob means that the module has no network.
    """
    if not glob:
        return None
    ancestors = _ancestors_that_call(tree, module)
    for ancestor in ancestors:
        if _class_matches(type(ancestor), glob):
            return ancestor
    for ancestor in ancestors:  # the user may have built a network of their own around the module
        if _is_users_class(type(ancestor)):
            return ancestor
    return None


def _ancestors_that_call(tree: Tree, module: nn.Module) -> list[nn.Module]:
    """The module's ancestors, nearest first, apart from lists and dicts, which call nothing."""
    ancestors = []
    ancestor = tree.parent(module)
    while ancestor is not None:
        if not _is_list_or_dict(type(ancestor)):
            ancestors.append(ancestor)
        ancestor = tree.parent(ancestor)
    return ancestors


@constant_when_compiled
def _is_list_or_dict(cls: type[nn.Module]) -> bool:
    return cls in (nn.ModuleList, nn.ModuleDict)


@constant_when_compiled
def _class_matches(cls: type[nn.Module], glob: str) -> bool:
    """Whether the name of the class, or of one of its bases, matches the glob."""
    return any(fnmatchcase(base.__name__, glob) for base in cls.__mro__)


@constant_when_compiled
def _is_users_class(cls: type[nn.Module]) -> bool:
    """Whether the class seems to be the user's own, since it is from no library that we know.

    We know a library, such as torch, if `POLICIES` says how to hold any of its classes.
    """
    if cls is nn.Module:  # users hang their parts on a plain `nn.Module()` too
        return True
    return all(package_of(cls) != package for package, _ in POLICIES)
