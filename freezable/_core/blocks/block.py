"""`as_frozen`: a freeze that lasts for a `with` block or a function call.

A block does not go on the stack of lasting freezes, since blocks may overlap and end in any order.
Each record and hold just lists the blocks that are open over it, and the last to end restores it.

*Lasting* freezes are those of `freeze` and `train_only`. A *record* has the freeze state of one
parameter. A *hold* can keep one module in eval mode, and a *claim* on it says that a call has
selected that module. A *target* is the parameters and modules to freeze with one value of `eval`.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import torch
from torch import nn

from ..._errors import FreezableError
from ..._selectors import Selection, Selector, parse, select_in_each
from ..._torch.private.modules import is_replica
from ..._torch.tree import Tree, check_module
from ..arguments import Target, parse_eval, selected_targets
from ..eval_mode.guard import ensure_holds
from ..eval_mode.hold import Holds
from ..eval_mode.update import update_after_block
from ..grad_map import (
    attach_only_maps_in_use,
    ensure_records,
    ensure_records_outside_functional_call,
)
from ..listeners import Change, notify
from ..record import Block, Recorded, enter_block, leave_block
from ..transaction import LOCK, defer, transaction
from .recompute import ActivationCheckpoints
from .traced import TracedBlock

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
            False, which stops gradients only. A selector means True for the parts that it selects,
            and False for the rest.
    """
    roots: list[Any] = [module]
    # A `Sequential` is iterable, but is one root. A tensor is kept whole, to be refused below.
    if not isinstance(module, (nn.Module, torch.Tensor)) and isinstance(module, Iterable):
        roots = list(module)
    for root in roots:
        check_module(root)
    exclude = () if exclude is None else exclude
    parsed_eval = parse_eval(eval)
    if parsed_eval is None:  # the user passed `eval=None`, which means the default
        parsed_eval = True
    return FrozenBlock(module, roots, [parse(one) for one in include], parse(exclude), parsed_eval)


class FrozenBlock(Generic[T]):
    """What `as_frozen` returns. It can be entered many times, and selects anew each time.

    >>> block = freezable.as_frozen(model, "encoder")
    >>> for _ in range(2):
    ...     with block:
    ...         print(model.num_trainable)
    18
    18
    """

    def __init__(
        self,
        given: T,
        roots: list[nn.Module],
        include: Sequence[object],
        exclude: object,
        eval: bool | list[Any],
    ) -> None:
        #: What the user passed, which the `with` statement yields.
        self._given = given
        self._roots = roots
        self._include = include
        self._exclude = exclude
        self._eval = eval
        #: One item for each open `with` statement on this object: its blocks, one for each target.
        self._entered: list[Sequence[_FlagBlock | TracedBlock]] = []

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _entered=[])  # a copy is inside no `with`

    def __enter__(self) -> T:
        targets = self._find_targets()
        if not torch.compiler.is_compiling():
            blocks = self._make_flag_blocks(targets)
            if blocks is not None:
                return self._open(blocks)
        # Flags cannot change under a compiler or in `functional_call`, so swap in detached tensors.
        return self._open([TracedBlock(tree, target) for tree, target in targets])

    def __exit__(self, *exception: object) -> None:
        blocks = self._entered[-1]
        try:
            self._entered.pop()
            _close(blocks)
        except BaseException:
            # A Ctrl-C, or an error in a module's own `train`, may leave a block half closed.
            # Closing a block again finishes that, and otherwise does no harm.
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
            # Each call gets its own object, so that overlapping calls share no `_entered`.
            with FrozenBlock(self._given, self._roots, self._include, self._exclude, self._eval):
                return function(*args, **kwargs)

        return frozen

    def _find_targets(self) -> list[tuple[Tree, Target]]:
        """What to freeze in each module that `as_frozen` was given.

        A module has one target, or two if `eval` is a selector: one with `eval=True` for what that
        selector covers, and one with `eval=False` for the rest.
        """
        trees = [Tree(root) for root in self._roots]
        _refuse_replicas(trees)
        selections = select_in_each(trees, self._include, self._exclude)
        targets = []
        for tree, selection, eval in zip(trees, selections, self._eval_for_each(trees)):
            params = selection.filter([param for _, _, param in tree.slots])
            for target in selected_targets(tree, selection, params, eval):
                targets.append((tree, target))
        return targets

    def _eval_for_each(self, trees: list[Tree]) -> Sequence[bool | Selection]:
        """For each tree, `eval` if that is a bool, or else what it selects there."""
        if isinstance(self._eval, bool):
            return [self._eval for _ in trees]
        return select_in_each(trees, include=[self._eval], exclude=())

    def _make_flag_blocks(self, targets: list[tuple[Tree, Target]]) -> list["_FlagBlock"] | None:
        """One unopened block for each target, or None inside `functional_call`."""
        blocks = []
        with LOCK:
            for tree, target in targets:
                recorded = ensure_records_outside_functional_call(tree)
                if recorded is None:  # `functional_call` has put in tensors that take no record
                    return None
                blocks.append(_FlagBlock(tree, target, recorded, manager=self))
        return blocks

    def _open(self, blocks: Sequence["_FlagBlock | TracedBlock"]) -> T:
        """Open all the blocks or none, and return what the `with` statement yields."""
        try:
            for block in blocks:
                block.open()
            # Not `append`: a Ctrl-C can come as a call returns, and would leave a stale item here.
            self._entered += [blocks]
        except BaseException:
            _close(blocks)
            raise
        return self._given


def _refuse_replicas(trees: list[Tree]) -> None:
    if any(is_replica(tree.root) for tree in trees):
        raise FreezableError(
            "as_frozen() cannot run inside a DataParallel replica, which has no parameters of its "
            "own. Put the block around the call of the wrapper, or use DistributedDataParallel."
        )


def _close(blocks: Sequence["_FlagBlock | TracedBlock"]) -> None:
    """Close all of them, the last one first, even if one raises."""
    if blocks:
        try:
            blocks[-1].close()
        finally:  # a module's own `train` may raise
            _close(blocks[:-1])


class _Scope(NamedTuple):
    """The modules under one root, with the records of their parameters and with their holds."""

    tree: Tree
    recorded: Recorded
    holds: Holds


def _scope_of(root: nn.Module) -> _Scope:
    """Walk the module now. Inside `functional_call` its tensors have no records."""
    tree = Tree(root)
    return _Scope(tree, ensure_records_outside_functional_call(tree) or [], ensure_holds(tree))


class _FlagBlock(Block):
    """A block over one model, which switches the parameters' own flags off.

    `close` is also what undoes a failed `open`, so it has to work on a block that is half open.
    """

    def __init__(self, tree: Tree, target: Target, recorded: Recorded, manager: object) -> None:
        super().__init__(bool(target.eval))
        #: The `FrozenBlock` whose `with` statement will close this one.
        self.manager = weakref.ref(manager)
        self._tree = tree
        self._target = target
        self._recorded = recorded
        self._holds = ensure_holds(tree) if target.eval else {}
        self._checkpoints = ActivationCheckpoints(tree)

    @transaction
    def open(self) -> None:
        """Switch the target's parameters off and, with `eval`, hold its modules in eval mode."""
        covered = self._records_of_target()
        with LOCK:
            enter_block(covered, self)
            # Activation checkpointing may run a forward pass again after the block has ended. Make
            # that second run use the flags and modes of the first.
            self._checkpoints.enter()
            if self.eval:
                # This only notes the claims. The last line puts the modules in eval mode.
                for module, claim in self._target.claims(self):
                    self._holds[module].block_claims += (claim,)
            self._update_modes_and_notify(self._tree, self._recorded, self._holds)

    def _records_of_target(self) -> Recorded:
        """The records of the parameters that this block freezes."""
        # Both lists have a tied parameter once for each place that holds it. So equal lengths mean
        # that the target has all the parameters of the tree.
        if len(self._target.params) == len(self._recorded):
            return self._recorded
        chosen = set(map(id, self._target.params))
        return [(owner, p, record) for owner, p, record in self._recorded if id(p) in chosen]

    @transaction
    def close(self) -> None:
        """Take this block off all that it covers. Other blocks and lasting freezes stay."""
        with LOCK:
            self._checkpoints.leave()
            scopes = [_Scope(self._tree, self._recorded, self._holds), *self._further_scopes()]
            self._remove_claims()
            for tree, recorded, holds in scopes:
                leave_block(recorded, self)
                self._update_modes_and_notify(tree, recorded, holds)

    def _further_scopes(self) -> list[_Scope]:
        """What `close` has to update besides `self._tree`, which it always updates.

        Say that the block is over `model.encoder`, which has all the parameters of `model`. A call
        of `model.train()` inside the block finds that `model` is wholly frozen, and so holds it in
        eval mode too. That hold has to end with the block, so the call adds `model` to this block's
        `roots_to_update_on_exit`.

        The block's own module needs a second scope only if one of its parameters has been replaced.
        The new parameter inherits this block, but `self._tree` still lists the old parameter.
        """
        own_root = self._tree.root
        roots = [root for root in self.roots_to_update_on_exit if root is not own_root]
        if self._tree.has_replaced_parameters():
            roots.append(own_root)
        return [_scope_of(root) for root in roots]

    def _remove_claims(self) -> None:
        """Take off the claims that `open` has added."""
        for hold in self._holds.values():
            claims = hold.block_claims
            if len(claims) == 1 and claims[0].by is self:  # the usual case, kept quick
                hold.block_claims = ()
            elif claims:
                hold.block_claims = tuple(claim for claim in claims if claim.by is not self)

    def _update_modes_and_notify(self, tree: Tree, recorded: Recorded, holds: Holds) -> None:
        """Bring modules and listeners up to date, after this block has opened or closed."""
        # A copy of the model that is made inside the block needs the records to restore its flags.
        # So store the records on the modules that have frozen parameters, and take them off others.
        attach_only_maps_in_use(tree, recorded)
        if self.eval:
            update_after_block(tree, recorded, holds)  # puts modules in or out of eval mode
        defer(notify, Change(tree))  # the listeners are called once `open` or `close` is done


def end_blocks_left_open_by_ctrl_c(tree: Tree) -> None:
    """Close the blocks over this tree that their `with` statement has failed to close.

    A Ctrl-C can come just as `__enter__` returns or `__exit__` starts, where no `try` can catch
    it. The block then stays open. We recognise such a block once its `FrozenBlock` has been freed,
    since a `with` statement that is still running would keep that object alive.
    """
    blocks: set[object] = set()
    with LOCK:
        for _, _, record in ensure_records(tree):
            blocks.update(record.blocks)
        for hold in ensure_holds(tree).values():
            blocks.update(claim.by for claim in hold.block_claims)
    for block in blocks:
        # `manager` is a weak reference to the `FrozenBlock`.
        if isinstance(block, _FlagBlock) and block.manager() is None:
            block.close()
