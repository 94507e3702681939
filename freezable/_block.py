"""`as_frozen`: a freeze that lasts for a `with` block or a function call."""

import functools
import gc
import inspect
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import nn

from ._errors import FreezableError
from ._follow import Checkpoints, flags_changed
from ._grad_map import Links, link
from ._internals._wrappers import is_replica
from ._lock import LOCK
from ._modes import Claim, Holds, holds_of, protect_flags, update_after_block
from ._record import Block
from ._select import Selector, parse, select_in_each
from ._targets import Target, parse_eval, split_by_eval
from ._traced_block import TracedBlock
from ._tree import Tree, check_module

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T", bound=nn.Module | Iterable[nn.Module])


def as_frozen(
    module: T, *include: Selector, exclude: Selector | None = (), eval: bool | Selector = True
) -> "FrozenBlock[T]":
    """Freeze the selection for a `with` block, or for each call of a decorated function.

    >>> with freezable.as_frozen(model):
    ...     print(freezable.num_trainable(model), model.training)
    0 False
    >>> print(freezable.num_trainable(model), model.training)
    74 True

    Blocks may nest, overlap and end in any order, from any thread. When the last one ends, flags
    and modes are as before the first. A block leaves `.grad` and the grad mode alone, and
    gradients flow through it to its inputs.

    Args:
        module: Any module, or a list of modules. The block yields it.
        include: What to freeze, relative to each module. With none, everything.
        exclude: What to leave alone. An excluded object may lie outside the model.
        eval: Whether to hold wholly frozen modules in eval mode. A GAN's generator step wants
            False, which stops gradients only. A selector stands for True in what it covers.
    """
    roots: list[Any] = [module]
    if not isinstance(module, (nn.Module, torch.Tensor)) and isinstance(module, Iterable):
        roots = list(module)
    for root in roots:
        check_module(root)
    exclude = () if exclude is None else exclude
    return FrozenBlock(
        module, roots, [parse(one) for one in include], parse(exclude), parse_eval(eval)
    )


class FrozenBlock(Generic[T]):
    """What `as_frozen` returns. It can be entered many times, and selects anew each time."""

    def __init__(
        self,
        given: T,
        roots: list[nn.Module],
        include: Sequence[object],
        exclude: object,
        eval: bool | list[Any],
    ) -> None:
        self._given, self._roots = given, roots
        self._include, self._exclude, self._eval = include, exclude, eval
        #: The blocks that each open `with` has made.
        self._entered: list[Sequence[_FlagBlock | TracedBlock]] = []

    def __enter__(self) -> T:
        if torch.compiler.is_compiling():
            return self._open([TracedBlock(tree, target) for tree, target in self._select()])
        with LOCK:
            selected = [(tree, target, link(tree)) for tree, target in self._select()]
            if any(links is None for _, _, links in selected):  # inside `functional_call`
                return self._open([TracedBlock(tree, target) for tree, target, _ in selected])
            return self._open(
                [_FlagBlock(tree, target, links or [], self) for tree, target, links in selected]
            )

    def __exit__(self, *exception: object) -> None:
        blocks = self._entered[-1]
        try:
            self._entered.pop()
            _close(blocks)
        except BaseException:  # Ctrl-C, or a module's own `train`. Closing twice does no harm.
            _close(blocks)
            raise

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        if (
            inspect.isgeneratorfunction(function)
            or inspect.iscoroutinefunction(function)
            or inspect.isasyncgenfunction(function)
        ):
            raise TypeError(
                f"as_frozen() cannot decorate {function.__name__}: its body runs after the call "
                "has returned. Put `with as_frozen(...):` inside it."
            )

        @functools.wraps(function)
        def frozen(*args: P.args, **kwargs: P.kwargs) -> R:
            with FrozenBlock(self._given, self._roots, self._include, self._exclude, self._eval):
                return function(*args, **kwargs)

        return frozen

    def _select(self) -> list[tuple[Tree, Target]]:
        trees = [Tree(root) for root in self._roots]
        if any(is_replica(tree.root) for tree in trees):
            raise FreezableError(
                "as_frozen() cannot run inside a DataParallel replica, which has no parameters of "
                "its own. Put the block around the call of the wrapper, or use "
                "DistributedDataParallel."
            )
        evals: list[Any] = [self._eval for _ in trees]
        if not isinstance(self._eval, bool):
            evals = select_in_each(trees, [self._eval], ())
        found = []
        for tree, picks, eval in zip(
            trees, select_in_each(trees, self._include, self._exclude), evals
        ):
            params, modules = picks.among([p for _, _, p in tree.slots]), picks.among(tree.modules)
            targets = split_by_eval(tree, params, modules, picks.direct(tree.root), eval)
            found += [(tree, target) for target in targets]
        return found

    def _open(self, blocks: Sequence["_FlagBlock | TracedBlock"]) -> T:
        try:
            for block in blocks:
                block.open()
            self._entered += [blocks]
        except BaseException:
            _close(blocks)
            raise
        return self._given


def _close(blocks: Sequence["_FlagBlock | TracedBlock"]) -> None:
    for block in blocks[::-1]:
        block.close()


class _FlagBlock(Block):
    """A block over one model, which switches the parameters' own flags off."""

    def __init__(self, tree: Tree, target: Target, links: Links, manager: object) -> None:
        super().__init__(target.eval)
        self.manager = weakref.ref(manager)
        self._tree, self._target, self._links = tree, target, links
        self._holds = holds_of(tree) if target.eval else {}
        self._checkpoints = Checkpoints(tree)

    def open(self) -> None:
        target, holds = self._target, self._holds
        chosen = set(map(id, target.params))
        for _, param, record in self._links:
            if id(param) in chosen:
                record.enter(param, self)
        self._checkpoints.enter()
        if self.eval:
            by_directness = [(Claim(self, True, flag),) for flag in (False, True)]
            for module in target.modules:
                holds[module].block_claims += by_directness[module in target.direct]
            for module in target.picked_for_eval:
                holds[module].warned = True
        self._finish(self._tree, self._links, holds)

    def _finish(self, tree: Tree, links: Links, holds: Holds) -> None:
        flags_changed(tree)
        protect_flags(tree, links)
        if self.eval:
            update_after_block(tree, links, holds)

    def close(self) -> None:
        with LOCK:
            self._checkpoints.leave()
            # The block also covers parameters that have replaced ours, and modules above it or
            # tied to it whose `train()` has seen it.
            roots = [root for root in self.roots if root is not self._tree.root]
            if self._tree.has_lost_parameters():
                roots.append(self._tree.root)
            others = [(tree, link(tree) or [], holds_of(tree)) for tree in map(Tree, roots)]
            for hold in self._holds.values():
                hold.block_claims = _without(self, hold.block_claims)
            for tree, links, holds in [(self._tree, self._links, self._holds), *others]:
                for _, param, record in links:
                    record.leave(param, self)
                self._finish(tree, links, holds)


def _without(block: Block, claims: tuple[Claim, ...]) -> tuple[Claim, ...]:
    if not claims or (len(claims) == 1 and claims[0].owner is block):
        return ()
    return tuple(claim for claim in claims if claim.owner is not block)


def end_abandoned_blocks(links: Links, holds: Holds) -> None:
    """End the blocks that nothing will end any more.

    A Ctrl-C can strike as `__enter__` returns or `__exit__` starts, where no `try` helps. The
    block's object is then either gone, or kept alive by that frame in the traceback.
    """
    edges = (FrozenBlock.__enter__.__code__, FrozenBlock.__exit__.__code__)
    blocks: set[object] = {block for _, _, record in links for block in record.blocks}
    blocks.update(claim.owner for hold in holds.values() for claim in hold.block_claims)
    for block in blocks:
        if isinstance(block, _FlagBlock):
            manager = block.manager()
            frames = () if manager is None else filter(inspect.isframe, gc.get_referrers(manager))
            if manager is None or any(frame.f_code in edges for frame in frames):
                block.close()
