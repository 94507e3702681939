"""`as_frozen`: a freeze that lasts for a `with` block or a function call."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import nn

from ._ddp import watch_wrappers
from ._errors import FreezableError, check_type
from ._grad_map import LOCK, Block, Record, link, publish_flags, switch_on
from ._internals import constant_when_compiled, is_replica
from ._modes import Claim, find_held, holds_of, settle, spare_encoder_layers
from ._select import Selection, Selector, no_match, parse
from ._tree import Tree, check_module, own_modules, own_parameters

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
                            _open_live(stack, tree, selection, records or [], self._eval)
                        return stack.pop_all().close
        return _open_detached(self._roots, self._include, self._exclude, self._eval)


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


def _claims(tree: Tree, selection: Selection, owner: object) -> list[tuple[Claim, ...]]:
    """The claim that a block makes on each module."""
    indirect: tuple[Claim, ...] = (Claim(owner, True, False),)
    direct: tuple[Claim, ...] = (Claim(owner, True, True),)
    if selection.is_everything:
        return [direct] + [indirect] * (len(tree.modules) - 1)
    picked = selection.direct_ids() if selection.arguments else {id(tree.root)}
    return [
        (direct if id(m) in picked else indirect) if m in selection else () for m in tree.modules
    ]


def _open_live(
    stack: ExitStack, tree: Tree, selection: Selection, records: list[Record], eval: bool
) -> None:
    """Switch the parameters' own flags off, and leave it to `stack` to end the block."""
    block = Block(eval)
    alone = (block,)
    params = dict(zip(records, tree.params))
    if not selection.is_everything:
        params = {record: param for record, param in params.items() if param in selection}
    holds = holds_of(tree.modules) if eval else []

    @stack.callback
    def close() -> None:
        with LOCK:
            tree.read_parameters()
            current = link(tree) or []
            if current != records:  # parameters were replaced, and their heirs are in the block
                params.update({r: p for r, p in zip(current, tree.params) if block in r.blocks})
            for record, param in params.items():
                if record.blocks != alone:
                    record.blocks = tuple(other for other in record.blocks if other is not block)
                    continue
                record.blocks = ()
                if record.flag:
                    switch_on(param)
                else:
                    param.requires_grad = False
            publish_flags(tree)
            if eval:
                for hold in holds:
                    if len(hold.blocks) == 1 and hold.blocks[0].owner is block:
                        hold.blocks = ()
                    elif hold.blocks:
                        hold.blocks = tuple(c for c in hold.blocks if c.owner is not block)
                settle(tree, current, holds, lasting=False)
                for root in block.roots.keys() - {tree.root}:
                    other = Tree(root)
                    settle(other, link(other) or [], holds_of(other.modules), lasting=False)

    for record, param in params.items():
        if record.blocks:
            record.blocks = alone + record.blocks if eval else record.blocks + alone
        else:
            record.blocks, record.flag = alone, param.requires_grad
        param.requires_grad = False
    publish_flags(tree)
    if eval:
        for hold, claim in zip(holds, _claims(tree, selection, block)):
            hold.blocks += claim
        settle(tree, records, holds, lasting=False)


def _open_detached(
    roots: list[nn.Module], include: Sequence[object], exclude: object, eval: bool
) -> Callable[[], None]:
    """Put detached tensors in the parameters' places.

    This is the block for a compiler, which cannot trace a change of flags, and for the tensors of
    `functional_call`, which have no flags of their own to change.
    """
    params, modes = [], []
    for route, names, held in _plan(roots, include, exclude, eval):
        module = roots[route[0]]
        for name in route[1:]:
            module = own_modules(module)[name]
        for name in names:
            params.append((module, name, own_parameters(module)[name]))
        if held:
            modes.append((module, module.training))
    for module, name, param in params:
        own_parameters(module)[name] = param.detach()
    for module, _ in modes:
        module.training = False

    def close() -> None:
        for module, name, param in params:
            own_parameters(module)[name] = param
        for module, mode in modes:
            module.training = mode

    return close


@constant_when_compiled
def _plan(
    roots: list[nn.Module], include: Sequence[object], exclude: object, eval: bool
) -> tuple[tuple[tuple[Any, ...], tuple[str, ...], bool], ...]:
    """For each module: the way to it, which parameters to detach, and whether to hold it."""
    plan = []
    for number, (tree, selection) in enumerate(_select(roots, include, exclude)):
        frozen = [param in selection for param in tree.params]
        held = find_held(tree, frozen, _claims(tree, selection, None), {}) if eval else set()
        spare_encoder_layers(tree, held, lambda _: False)
        routes: list[tuple[nn.Module, tuple[Any, ...]]] = [(roots[number], (number,))]
        seen = set()
        for module, route in routes:
            if module is not None and module not in seen:
                seen.add(module)
                routes += [(child, (*route, name)) for name, child in own_modules(module).items()]
                owned = own_parameters(module).items()
                names = tuple(name for name, p in owned if p is not None and p in selection)
                plan.append((route, names, tree.index.get(module) in held))
    return tuple(plan)
