"""Finding the DDP wrappers of the models that we touch, and giving each a `Follower`.

A model has no reference to its wrapper. So wrappers are noted as they are built, and one search of
the heap finds the wrappers that are older than our first use. A wrapper gets hooks only once one of
our calls has reached its parameters, or if it contains a `FreezableModule`.

A wrapper's *reducer* averages the gradients of a fixed list of parameters. The wrapper's
*follower* builds a new reducer when that list has to change.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet, finalize

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..._core.eval_mode.own_train import is_freezable_class
from ..._core.listeners import Change, listener, on_first_use
from ..._core.record import record_of, trains_outside_as_frozen
from ..._torch.hooks import DDP_HOOKS_KEY, add_hooks, on_any_submodule_assigned
from ..._torch.private.compiler import untraced
from ..._torch.private.heap import instances_of
from ..._torch.private.modules import post_hooks, pre_hooks
from ..._torch.tree import Tree
from . import reducer
from .agreement import mean_over_ranks
from .follower import Follower


class _Untouched(NamedTuple):
    """What we know of a wrapper that none of our calls has reached yet."""

    param_ids: set[int]
    #: The `id` of each parameter that it averages, or None if we did not see it being built.
    reduced_ids: set[int] | None


_followers: WeakKeyDictionary[DistributedDataParallel, Follower] = WeakKeyDictionary()
_untouched_wrappers: WeakKeyDictionary[DistributedDataParallel, _Untouched] = WeakKeyDictionary()
#: The modules that our calls have been made on.
_touched_modules: WeakSet[nn.Module] = WeakSet()


@on_first_use
def _look_for_wrappers() -> None:
    """Note the wrappers that exist already, and watch for new ones."""
    on_any_submodule_assigned(_notice_new_wrapper)
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    for wrapper in instances_of(DistributedDataParallel):
        is_built = hasattr(wrapper, "module")  # False if its `__init__` has raised early
        # An unpickled wrapper may have our hooks already. `_run_hook` gives that one its follower.
        if is_built and not _has_our_pre_hook(wrapper):
            _untouched_wrappers[wrapper] = _Untouched(_ids(wrapper.parameters()), reduced_ids=None)


def _notice_new_wrapper(parent: nn.Module, name: str, child: nn.Module) -> None:
    """Notice a wrapper that is being built, by the `self.module = module` in its `__init__`."""
    if name != "module" or not isinstance(parent, DistributedDataParallel):
        return
    reduced = _trainable(child)
    if _uses_freezable(child):
        _attach_follower(parent, child, reduced, may_have_unaveraged_gradients=False)
    else:
        _untouched_wrappers[parent] = _Untouched(_ids(child.parameters()), _ids(reduced))


def _uses_freezable(model: nn.Module) -> bool:
    """Whether a model has freezes, a `FreezableModule`, or parameters that our calls reached."""
    params = list(model.parameters())
    if any(map(_has_freezes, params)):
        return True
    if any(is_freezable_class(type(module)) for module in model.modules()):
        return True
    param_ids = _ids(params)
    return any(_has_any_parameter(Tree(module), param_ids) for module in list(_touched_modules))


@listener
def _follow_newly_reached_wrappers(change: Change) -> None:
    """Give a follower to each untouched wrapper that shares a parameter with the changed module.

    This runs after each of our calls, such as `freeze`. `change.tree` has the module of that call.
    A follower reads the parameters' flags before each pass, so it need not hear of later changes.
    """
    _touched_modules.add(change.tree.root)
    if not _untouched_wrappers:
        return
    for wrapper, untouched in list(_untouched_wrappers.items()):
        if not _has_any_parameter(change.tree, untouched.param_ids):
            continue
        del _untouched_wrappers[wrapper]
        reduced_ids = untouched.reduced_ids
        if reduced_ids is None:
            reduced_ids = _ids(_reduced_by_older_wrapper(wrapper, change))
        reduced = [param for param in wrapper.parameters() if id(param) in reduced_ids]
        _attach_follower_to_built_wrapper(wrapper, reduced)


def _reduced_by_older_wrapper(
    wrapper: DistributedDataParallel, first_change: Change
) -> list[nn.Parameter]:
    """The parameters that a wrapper averages, if we did not see the wrapper being built.

    `first_change` is the first of our calls to reach the wrapper, and has been applied already. If
    the reducer cannot list its parameters, we assume that it averages the parameters that trained
    before that call.
    """
    reduced = reducer.reduced_parameters(wrapper)
    if reduced is not None:
        return reduced
    flipped_by_change = first_change.switched_params()

    def trained_before_change(param: nn.Parameter) -> bool:
        trains_now = trains_outside_as_frozen(param)
        return not trains_now if param in flipped_by_change else trains_now

    return [param for param in wrapper.parameters() if trained_before_change(param)]


def _ids(params: Iterable[nn.Parameter]) -> set[int]:
    return set(map(id, params))


def _has_any_parameter(tree: Tree, param_ids: set[int]) -> bool:
    return not param_ids.isdisjoint([id(param) for _, _, param in tree.slots])


def _has_freezes(param: nn.Parameter) -> bool:
    record = record_of(param)
    return record is not None and bool(record.freezes or record.blocks or record.entry_freezes)


def _trainable(module: nn.Module) -> list[nn.Parameter]:
    return [param for param in module.parameters() if param.requires_grad]


def _attach_follower_to_built_wrapper(
    wrapper: DistributedDataParallel, reduced: list[nn.Parameter]
) -> Follower:
    """Give a follower to a wrapper that may be in the middle of a gradient accumulation."""
    # DDP clears `require_forward_param_sync` in a pass under `no_sync()`.
    is_accumulating = not wrapper.require_forward_param_sync
    return _attach_follower(
        wrapper, wrapper.module, reduced, may_have_unaveraged_gradients=is_accumulating
    )


def _attach_follower(
    wrapper: DistributedDataParallel,
    model: nn.Module,
    reduced: list[nn.Parameter],
    *,
    may_have_unaveraged_gradients: bool,
) -> Follower:
    """Give a wrapper our hooks and a new follower. `reduced` is what its reducer averages now.

    `model` is passed because a wrapper that is still being built has no `module` yet.
    `may_have_unaveraged_gradients` says that the latest pass ran under `no_sync()`. The follower
    then has to average the accumulated gradients before it replaces the reducer.
    """
    if not _has_our_pre_hook(wrapper):
        add_hooks(wrapper, DDP_HOOKS_KEY, before=PassHook(), after=PassHook())
    ignored = wrapper.parameters_to_ignore
    params = {name: param for name, param in model.named_parameters() if name not in ignored}
    follower = Follower(
        params, reduced, may_have_unaveraged_gradients=may_have_unaveraged_gradients
    )
    _followers[wrapper] = follower
    finalize(wrapper, follower.remove_gradient_hooks)
    return follower


def _has_our_pre_hook(wrapper: nn.Module) -> bool:
    return any(isinstance(hook, PassHook) for hook in pre_hooks(wrapper).values())


def _has_our_post_hook(wrapper: nn.Module) -> bool:
    return any(isinstance(hook, PassHook) for hook in post_hooks(wrapper).values())


def mark_ddp_reducers_stale(params: Collection[Tensor]) -> None:
    """Have each reducer that averages one of these parameters replaced at the next pass.

    Casting a parameter, or swapping its data, disconnects the parameter from its reducer, and
    casting it back does not reconnect it. The flag `has_new_dtypes` serves for both cases.
    """
    for follower in list(_followers.values()):
        if not follower.reduced.isdisjoint(params):
            follower.has_new_dtypes = True


def leave_out_of_next_ddp_reducer(params: Collection[Tensor]) -> None:
    """Leave these frozen parameters out of later reducers, which then need no memory for them.

    With `find_unused_parameters`, a new reducer would otherwise include every parameter that an
    earlier reducer averaged.
    """
    for follower in list(_followers.values()):
        follower.ever_reduced.difference_update(params)


def average_if_ddp_averaged(flat_gradient: Tensor, *, parts: list[nn.Parameter]) -> Tensor:
    """Average `flat_gradient` over the ranks if DDP has just averaged the gradients of `parts`.

    `flatten_params` has moved the parameters `parts` into one vector. A loss that uses the vector
    itself gives it `flat_gradient`. DDP sees only `parts`, and so never averages that gradient.
    """
    wrapper = _find_wrapper_with_gradients_of(parts)
    if wrapper is None:
        return flat_gradient
    is_under_no_sync = not wrapper.require_backward_grad_sync
    # The caller adds the result to the gradients of `parts`. Under `no_sync()` those accumulate,
    # and DDP averages the whole sum in the next pass that syncs.
    if is_under_no_sync:
        return flat_gradient
    return mean_over_ranks(flat_gradient, wrapper.process_group)


def _find_wrapper_with_gradients_of(params: list[nn.Parameter]) -> DistributedDataParallel | None:
    """Find the wrapper that averages any of these parameters, or return None.

    Only a parameter with a gradient counts, since DDP has averaged nothing for the others. If
    several wrappers qualify, the result is the wrapper that got its follower last.
    """
    if not _followers:
        return None
    with_gradients = {param for param in params if param.grad is not None}
    for wrapper, follower in reversed(list(_followers.items())):
        if not with_gradients.isdisjoint(follower.reduced):
            return wrapper
    return None


class PassHook:
    """The hook before and after a wrapper's forward pass. It has no state, so it can be copied."""

    def __init__(self, _legacy_parameters: object = None) -> None:
        """The argument is ignored. Pickles that freezable 0.1 wrote still pass it."""
        self._run = untraced(_run_hook)

    def __reduce__(self) -> tuple[object, ...]:
        return PassHook, ()

    def __call__(self, wrapper: DistributedDataParallel, _inputs: object, *output: object) -> None:
        """torch calls a pre-hook with no `output`, and a post-hook with one."""
        self._run(wrapper, *output)


def _run_hook(wrapper: DistributedDataParallel, *output: object) -> None:
    """Pass a hook's call on to the follower. Only the hook after the pass has an `output`."""
    if not torch.is_grad_enabled():  # no backward pass will follow
        return
    follower = _followers.get(wrapper)
    is_before_forward = not output
    if is_before_forward:
        if follower is None:
            follower = _attach_follower_to_copy(wrapper)
        follower.before_forward(wrapper)
    elif follower is not None:
        follower.after_forward(wrapper, *output)


def _attach_follower_to_copy(wrapper: DistributedDataParallel) -> Follower:
    """Make a follower for a copied or unpickled wrapper, which has our hooks but no follower."""
    if not _has_our_post_hook(wrapper):  # freezable 0.1 added only the pre-hook
        add_hooks(wrapper, DDP_HOOKS_KEY, before=None, after=PassHook())
    return _attach_follower_to_built_wrapper(wrapper, _reduced_by_copy(wrapper))


def _reduced_by_copy(wrapper: DistributedDataParallel) -> list[nn.Parameter]:
    """The parameters that we can count on a copied wrapper's reducer to average.

    A reducer cannot always list its parameters, for example if some have sparse gradients. We then
    return an empty list, which makes the follower build a new reducer for the trainable parameters.

    If the wrapper cannot get a new reducer, an empty list would make the follower raise. So in that
    case we assume that the reducer averages the parameters that train now.
    """
    reduced = reducer.reduced_parameters(wrapper)
    if reduced is not None:
        return reduced
    can_rebuild = reducer.why_cannot_rebuild(wrapper) is None
    return [] if can_rebuild else _trainable(wrapper)
