"""`as_frozen`: a freeze that lasts for a `with` block or a function call."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from itertools import chain, compress
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import nn

from ._errors import FreezableError, check_type
from ._follow import watch_wrappers
from ._grad_map import LOCK, Block, Record, attached, link, publish_flags, switch_on
from ._internals._wrappers import is_replica
from ._modes import Claim, deferred, holds_everything, holds_of, is_latest, settle, switch
from ._select import Selection, Selector, no_match, parse
from ._traced_block import open_detached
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
    if torch.compiler.is_compiling():
        return FrozenBlock(module, roots, include, exclude, eval)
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
        self._exits: list[Callable[[], object]] = []

    def __enter__(self) -> T:
        self._exits.append(self._open())
        return self._given

    def __exit__(self, *exception: object) -> None:
        self._exits.pop()()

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
            close = self._open()
            try:
                return function(*args, **kwargs)
            finally:
                close()

        return frozen

    def _open(self) -> Callable[[], object]:
        if not torch.compiler.is_compiling():
            with LOCK:
                selected = _select(self._roots, self._include, self._exclude)
                linked = [link(tree) for tree, _ in selected]
                if None not in linked:
                    watch_wrappers()
                    with ExitStack() as stack:
                        for (tree, selection), records in zip(selected, linked):
                            block = _LiveBlock(tree, selection, records or [], self._eval)
                            stack.callback(block.close)
                            block.open()
                        return stack.pop_all().close
        return open_detached(self._roots, self._include, self._exclude, self._eval)


def _select(
    roots: list[nn.Module], include: Sequence[object], exclude: object
) -> list[tuple[Tree, Selection]]:
    """Select in each root. A selector has to match in one of them."""
    trees = [Tree(root) for root in roots]
    if any(is_replica(tree.root) for tree in trees):
        raise FreezableError(
            "as_frozen() cannot run inside a DataParallel replica, which has no parameters of its "
            "own. Put the block around the call of the wrapper, or use DistributedDataParallel."
        )
    selections = [Selection(tree, include, exclude, strict=False) for tree in trees]
    for matches in zip(*(selection.included + selection.excluded for selection in selections)):
        if not any(found.found for found in matches):
            raise no_match(selections[0].paths, matches[0].selector)
    return list(zip(trees, selections))


class _LiveBlock(Block):
    """A block that switches the parameters' own flags off."""

    def __init__(self, tree: Tree, selection: Selection, records: list[Record], eval: bool) -> None:
        super().__init__(eval)
        self._tree, self._selection, self._all_records = tree, selection, records
        self._records, self._params = records, tree.params
        if not selection.is_everything:
            chosen = [param in selection for param in tree.params]
            self._records = list(compress(records, chosen))
            self._params = list(compress(tree.params, chosen))
        self._holds = holds_of(tree) if eval else []
        #: The modules whose holds this block began, and the count of switches just after.
        self._begun: list[int] = []
        self._count = -1

    def open(self) -> None:
        tree, holds, alone = self._tree, self._holds, (self,)
        for record, param in zip(self._records, self._params):
            if not record.blocks:
                record.blocks, record.flag = alone, param.requires_grad
            elif self not in record.blocks:  # a tied parameter comes up again
                record.blocks = alone + record.blocks if self.eval else record.blocks + alone
            param.requires_grad = False
        publish_flags()
        if self.eval:
            # Claims matter only to `settle`, and most blocks end before it ever runs.
            deferred[self] = self._claim
            free = [i for i, hold in enumerate(holds) if hold.mode is None]
            if self._selection.is_everything and holds_everything(tree.root):
                self._begun, self._count = free, switch(tree, holds, range(len(holds)), ())
            else:
                self._count = settle(tree, self._all_records, holds, lasting=False)
                self._begun = [i for i in free if holds[i].mode is not None]

    def _claim(self) -> None:
        tree, selection = self._tree, self._selection
        picked = selection.direct_ids(tree.root)
        claims = [(Claim(self, True, direct),) for direct in (False, True)]
        for module, hold in zip(tree.modules, self._holds):
            if module in selection:
                hold.blocks += claims[id(module) in picked]

    def close(self) -> None:
        with LOCK:
            if not deferred.pop(self, None):
                for hold in self._holds:
                    hold.blocks = tuple([claim for claim in hold.blocks if claim.owner is not self])
            self._restore_flags()
            if is_latest(self._count):  # nothing has happened since, so there is nothing to decide
                switch(self._tree, self._holds, (), self._begun)
            elif self.eval:
                others = [Tree(root) for root in self.roots if root is not self._tree.root]
                for tree in (self._tree, *others):
                    settle(tree, link(tree) or [], holds_of(tree), lasting=False)

    def _restore_flags(self) -> None:
        pairs: Iterable[tuple[Record, nn.Parameter]] = zip(self._records, self._params)
        if attached(self._tree.current_parameters()) != self._all_records:
            tree = self._tree = Tree(self._tree.root)  # the heirs of replaced ones are in the block
            pairs, self._count = chain(pairs, zip(link(tree) or (), tree.params)), -1
        alone = (self,)
        for record, param in pairs:
            if record.blocks != alone:
                record.blocks = tuple(block for block in record.blocks if block is not self)
                continue
            record.blocks = ()
            try:
                param.requires_grad = record.flag
            except RuntimeError:
                switch_on(param)
        publish_flags()
