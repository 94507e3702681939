"""`as_frozen`: a freeze that lasts for a `with` block or a function call."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import nn

from ._errors import FreezableError, check_type
from ._follow._changed import flags_changed
from ._grad_map import Links, link
from ._internals._wrappers import is_replica
from ._lock import LOCK
from ._modes import Claim, Holds, holds_of, update_after_block
from ._record import Block
from ._select import Selection, Selector, parse, select_in_each
from ._traced_block import TracedBlock
from ._tree import Tree, check_module

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T", bound=nn.Module | Iterable[nn.Module])


def as_frozen(
    module: T, *include: Selector, exclude: Selector = (), eval: bool = True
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
            False, which stops gradients only.
    """
    check_type("eval", eval, bool)
    roots: list[Any] = [module]
    if not isinstance(module, (nn.Module, torch.Tensor)) and isinstance(module, Iterable):
        roots = list(module)
    for root in roots:
        check_module(root)
    return FrozenBlock(module, roots, [parse(one) for one in include], parse(exclude), eval)


class FrozenBlock(Generic[T]):
    """What `as_frozen` returns. It can be entered many times, and selects anew each time."""

    def __init__(
        self,
        given: T,
        roots: list[nn.Module],
        include: Sequence[object],
        exclude: object,
        eval: bool,
    ) -> None:
        self._given, self._roots = given, roots
        self._include, self._exclude, self._eval = include, exclude, eval
        #: The blocks that each open `with` has made.
        self._entered: list[Sequence[_FlagBlock | TracedBlock]] = []

    def __enter__(self) -> T:
        if torch.compiler.is_compiling():
            return self._open([TracedBlock(*picked, self._eval) for picked in self._select()])
        with LOCK:
            selected = self._select()
            linked = [link(tree) for tree, _ in selected]
            if None in linked:  # inside `functional_call`
                return self._open([TracedBlock(*picked, self._eval) for picked in selected])
            return self._open(
                [
                    _FlagBlock(*picked, links or [], self._eval, self)
                    for picked, links in zip(selected, linked)
                ]
            )

    def __exit__(self, *exception: object) -> None:
        _close(self._entered.pop())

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

    def _select(self) -> list[tuple[Tree, Selection]]:
        trees = [Tree(root) for root in self._roots]
        if any(is_replica(tree.root) for tree in trees):
            raise FreezableError(
                "as_frozen() cannot run inside a DataParallel replica, which has no parameters of "
                "its own. Put the block around the call of the wrapper, or use "
                "DistributedDataParallel."
            )
        return list(zip(trees, select_in_each(trees, self._include, self._exclude)))

    def _open(self, blocks: Sequence["_FlagBlock | TracedBlock"]) -> T:
        try:
            for block in blocks:
                block.open()
        except BaseException:
            _close(blocks)
            raise
        self._entered.append(blocks)
        return self._given


def _close(blocks: Sequence["_FlagBlock | TracedBlock"]) -> None:
    try:
        for block in blocks[::-1]:
            block.close()
    except BaseException:  # Ctrl-C, or a module's own `train`. Closing twice does no harm.
        for block in blocks[::-1]:
            block.close()
        raise


class _FlagBlock(Block):
    """A block over one model, which switches the parameters' own flags off."""

    def __init__(
        self, tree: Tree, selection: Selection, links: Links, eval: bool, manager: object
    ) -> None:
        super().__init__(eval)
        self.manager = weakref.ref(manager)
        self._tree, self._links, self._holds = tree, links, holds_of(tree) if eval else {}
        self._selection = selection
        self._modules = selection.among(tree.modules) if eval else []
        self._direct = selection.direct(tree.root)

    def open(self) -> None:
        for _, param, record in self._links:
            if param in self._selection:
                record.enter(param, self)
        flags_changed(self._tree)
        if self.eval:
            by_directness = [(Claim(self, True, flag),) for flag in (False, True)]
            for module in self._modules:
                self._holds[module].block_claims += by_directness[module in self._direct]
            update_after_block(self._tree, self._links, self._holds)

    def close(self) -> None:
        with LOCK:
            # The block also covers parameters that have replaced ours, and modules above it or
            # tied to it whose `train()` has seen it.
            roots = [root for root in self.roots if root is not self._tree.root]
            if self._tree.has_lost_parameters():
                roots.append(self._tree.root)
            others = [(tree, link(tree) or [], holds_of(tree)) for tree in map(Tree, roots)]
            for module in self._modules:
                hold = self._holds[module]
                hold.block_claims = _without(self, hold.block_claims)
            for tree, links, holds in [(self._tree, self._links, self._holds), *others]:
                for _, param, record in links:
                    record.leave(param, self)
                flags_changed(tree)
                if self.eval:
                    update_after_block(tree, links, holds)


def _without(block: Block, claims: tuple[Claim, ...]) -> tuple[Claim, ...]:
    if len(claims) == 1 and claims[0].owner is block:
        return ()
    return tuple(claim for claim in claims if claim.owner is not block)


def end_abandoned_blocks(links: Links, holds: Holds) -> None:
    """End the blocks that nothing can end any more, as when a Ctrl-C has cut `__exit__` short."""
    blocks: set[object] = {block for _, _, record in links for block in record.blocks}
    blocks.update(claim.owner for hold in holds.values() for claim in hold.block_claims)
    for block in blocks:
        if isinstance(block, _FlagBlock) and block.manager() is None:
            block.close()
