"""Finding the DDP wrappers of the models that we touch, and giving each a `Follower`.

A model has no reference to its wrapper. So wrappers are noted as they are built, and one search of
the heap finds those that are older than our first use. A wrapper gets hooks only once one of our
calls has reached its parameters, or if it has a `FreezableModule` in it.

A wrapper's *reducer* averages the gradients of a fixed list of parameters. Its *follower* gives it
a new reducer when that list has to change. A *flag* is a parameter's `requires_grad`.
"""

from collections.abc import Collection
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet, finalize

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..._core.eval_mode.own_train import is_freezable_class
from ..._core.listeners import Change, listener, on_first_use
from ..._core.record import record_of, trains_outside_blocks
from ..._torch.hooks import DDP_HOOKS, add_hooks, on_any_submodule_assigned
from ..._torch.private.compiler import untraced
from ..._torch.private.heap import instances_of
from ..._torch.private.modules import post_hooks, pre_hooks
from ..._torch.tree import Tree
from . import reducer
from .agreement import average
from .follower import Follower


class _Untouched(NamedTuple):
    """What we know of a wrapper that none of our calls has reached yet."""

    #: The `id` of each of its parameters.
    params: set[int]
    #: The `id` of those that it averages, or None if we did not see it being built.
    reduced: set[int] | None


_followers: WeakKeyDictionary[DistributedDataParallel, Follower] = WeakKeyDictionary()
_untouched: WeakKeyDictionary[DistributedDataParallel, _Untouched] = WeakKeyDictionary()
#: The modules that our calls have been made on.
_touched: WeakSet[nn.Module] = WeakSet()


@on_first_use
def _look_for_wrappers() -> None:
    """Note the wrappers that exist already, and watch for new ones."""
    on_any_submodule_assigned(_on_registration)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        for wrapper in instances_of(DistributedDataParallel):
            # One with no `module` is not built yet, and one with our hooks needs no noting.
            if hasattr(wrapper, "module") and not _has_hooks(wrapper):
                _untouched[wrapper] = _Untouched(set(map(id, wrapper.parameters())), None)


def _on_registration(parent: nn.Module, name: str, child: nn.Module) -> None:
    """Notice a wrapper that is being built, by the `self.module = module` in its `__init__`."""
    if name != "module" or not isinstance(parent, DistributedDataParallel):
        return
    params = list(child.parameters())
    ids = set(map(id, params))
    # Follow it at once if the model has freezes, has a `FreezableModule` (a gated class) in it, or
    # shares a parameter with a module that our calls have been made on.
    if (
        any(map(_has_freezes, params))
        or any(is_freezable_class(type(module)) for module in child.modules())
        or any(_has_any_of(ids, Tree(module)) for module in list(_touched))
    ):
        _follow(parent, child, _trainable(child), unsynchronised=False)
    else:
        _untouched[parent] = _Untouched(ids, set(map(id, _trainable(child))))


@listener
def _on_change(change: Change) -> None:
    """Give a follower to each wrapper that this change is the first to reach.

    A follower compares the flags itself, at each pass, so it need not hear of later changes.
    """
    _touched.add(change.tree.root)
    if not _untouched:
        return
    for wrapper, (params, reduced) in list(_untouched.items()):
        if not _has_any_of(params, change.tree):
            continue
        del _untouched[wrapper]
        if reduced is None:
            # We did not see it being built, so ask its reducer, or else go by the earlier flags.
            known = reducer.reduced_parameters(wrapper)
            if known is None:
                known = _trainable_before(wrapper, change)
            reduced = set(map(id, known))
        averaged = [param for param in wrapper.parameters() if id(param) in reduced]
        _follow(wrapper, wrapper.module, averaged, _last_pass_was_unsynchronised(wrapper))


def _last_pass_was_unsynchronised(wrapper: DistributedDataParallel) -> bool:
    """DDP clears `require_forward_param_sync` in a pass that does not synchronise."""
    return not wrapper.require_forward_param_sync


def _has_any_of(ids: set[int], tree: Tree) -> bool:
    """Whether the tree has a parameter with one of these `id`s."""
    return not ids.isdisjoint([id(param) for _, _, param in tree.slots])


def _has_freezes(param: nn.Parameter) -> bool:
    record = record_of(param)
    return record is not None and bool(record.freezes or record.blocks or record.entry_freezes)


def _trainable(module: nn.Module) -> list[nn.Parameter]:
    return [param for param in module.parameters() if param.requires_grad]


def _trainable_before(module: nn.Module, change: Change) -> list[nn.Parameter]:
    """The parameters that were trainable before this change."""
    switched = change.new_flags()
    # That is, those that are on and were not switched, and those that were switched off.
    return [
        param
        for param in module.parameters()
        if trains_outside_blocks(param) != (param in switched)
    ]


def _follow(
    wrapper: DistributedDataParallel,
    module: nn.Module,
    reduced: list[nn.Parameter],
    unsynchronised: bool,
) -> Follower:
    """Give a wrapper our hooks and a new follower. `reduced` is what its reducer averages now.

    `unsynchronised` says whether there may be gradients that have not been averaged yet.
    `module` is the model, which a wrapper that is still being built does not have as an attribute.
    """
    if not _has_hooks(wrapper):
        add_hooks(wrapper, DDP_HOOKS, PassHook(), PassHook())
    ignored = wrapper.parameters_to_ignore
    params = {name: param for name, param in module.named_parameters() if name not in ignored}
    follower = Follower(params, reduced, unsynchronised)
    _followers[wrapper] = follower
    finalize(wrapper, follower.missed.stop)
    return follower


def _has_hooks(wrapper: nn.Module) -> bool:
    return any(isinstance(hook, PassHook) for hook in pre_hooks(wrapper).values())


def note_new_dtypes(params: Collection[Tensor]) -> None:
    """Have these parameters' reducers rebuilt, even if the dtypes change back before a pass."""
    for follower in list(_followers.values()):
        if not follower.reduced.isdisjoint(params):
            follower.has_new_dtypes = True


def give_up_buckets(params: Collection[Tensor]) -> None:
    """Leave these frozen parameters out of later reducers, which then need no memory for them.

    With `find_unused_parameters`, a new reducer would otherwise keep what earlier ones averaged.
    """
    for follower in list(_followers.values()):
        follower.ever_reduced.difference_update(params)


def average_like(params: list[nn.Parameter], gradient: Tensor) -> Tensor:
    """Average a gradient that has bypassed DDP, if DDP has just averaged those of `params`."""
    if not _followers:
        return gradient
    reached = {param for param in params if param.grad is not None}
    # If several wrappers have these parameters, the one that we followed last decides.
    for wrapper, follower in reversed(list(_followers.items())):
        if not reached.isdisjoint(follower.reduced):
            if wrapper.require_backward_grad_sync:
                gradient = average(gradient, wrapper.process_group)
            break
    return gradient


class PassHook:
    """The hook before and after a wrapper's forward pass. It has no state, so it can be copied."""

    def __init__(self, named: object = None) -> None:  # pickles of 0.1 pass their parameters
        self._run = untraced(_run_hook)

    def __reduce__(self) -> tuple[object, ...]:
        return PassHook, ()

    def __call__(self, wrapper: DistributedDataParallel, _: object, *output: object) -> None:
        self._run(wrapper, *output)


def _run_hook(wrapper: DistributedDataParallel, *output: object) -> None:
    """Pass a hook's call on to the follower. Only the hook after the pass has an `output`."""
    if not torch.is_grad_enabled():  # no backward pass will follow
        return
    if not output:
        follower = _followers.get(wrapper) or _follow_copy(wrapper)
        follower.before_forward(wrapper)
    elif wrapper in _followers:
        _followers[wrapper].after_forward(wrapper, *output)


def _follow_copy(wrapper: DistributedDataParallel) -> Follower:
    """Make a follower for a copy or a pickle of a wrapper, which brings only our hooks along."""
    if not any(isinstance(hook, PassHook) for hook in post_hooks(wrapper).values()):
        add_hooks(wrapper, DDP_HOOKS, None, PassHook())  # pickles of 0.1 have only the pre-hook
    reduced = reducer.reduced_parameters(wrapper)
    if reduced is None:  # an empty list makes the follower build a new reducer, where it can
        reduced = _trainable(wrapper) if reducer.obstacle(wrapper) else []
    return _follow(wrapper, wrapper.module, reduced, _last_pass_was_unsynchronised(wrapper))
