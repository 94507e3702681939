"""Finding DDP wrappers, and giving each the hooks through which it follows its flags."""

import functools
import gc
from weakref import WeakKeyDictionary, finalize

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from .._internals import _reducer as reducer
from ._follower import Follower
from ._ranks import average

_followers: WeakKeyDictionary[DistributedDataParallel, Follower] = WeakKeyDictionary()


@functools.cache
def watch_wrappers() -> None:
    """From now on, every DDP wrapper follows. The hook is global, so it waits for a first use."""
    register_module_module_registration_hook(_on_registration)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        for candidate in gc.get_objects():  # nothing else leads from a model to its wrapper
            if DistributedDataParallel in type(candidate).__mro__ and hasattr(candidate, "module"):
                Check().attach(candidate)


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "module" and child is not None and isinstance(parent, DistributedDataParallel):
        Check().attach(parent)
        _add_follower(parent, child, _trainable(child), False)


def _trainable(module: nn.Module) -> list[nn.Parameter]:
    return [param for param in module.parameters() if param.requires_grad]


def _add_follower(
    wrapper: DistributedDataParallel,
    module: nn.Module,
    reduced: list[nn.Parameter],
    unsynchronised: bool,
) -> Follower:
    ignored = wrapper.parameters_to_ignore
    params = {name: p for name, p in module.named_parameters() if name not in ignored}
    follower = _followers[wrapper] = Follower(params, reduced, unsynchronised)
    finalize(wrapper, follower.missed.stop)
    return follower


def average_like(params: list[nn.Parameter], gradient: Tensor) -> Tensor:
    """Average a gradient that has bypassed DDP, if DDP has just averaged those of `params`."""
    reached = {param for param in params if param.grad is not None} if _followers else set()
    for wrapper, follower in reversed(list(_followers.items())):
        if not reached.isdisjoint(follower.reduced):
            if wrapper.require_backward_grad_sync:
                gradient = average(gradient, wrapper.process_group)
            break
    return gradient


class Check:
    """The hook before and after a wrapper's forward pass. It has no state for copies to take."""

    __module__ = "freezable._ddp"

    def __init__(self, named: object = None) -> None:  # pickles of 0.1 pass their parameters
        self._run = torch.compiler.disable(_run_hook)  # type: ignore[no-untyped-call]

    def __reduce__(self) -> tuple[object, ...]:
        return Check, ()

    def __call__(self, wrapper: DistributedDataParallel, _: object, *output: object) -> None:
        self._run(wrapper, *output)

    def attach(self, wrapper: nn.Module) -> None:
        wrapper.register_forward_pre_hook(self)
        wrapper.register_forward_hook(self, always_call=True)


def _run_hook(wrapper: DistributedDataParallel, *output: object) -> None:
    if not torch.is_grad_enabled():
        return
    if not output:
        (_followers.get(wrapper) or _adopt(wrapper)).before_forward(wrapper)
    elif wrapper in _followers:
        _followers[wrapper].after_forward(wrapper, *output)


def _adopt(wrapper: DistributedDataParallel) -> Follower:
    """Follow a wrapper that we did not see being built: a copy, or one older than our hook."""
    if not any(isinstance(hook, Check) for hook in reducer.forward_hooks(wrapper)):
        wrapper.register_forward_hook(Check(), always_call=True)  # pickles of 0.1 have none
    reduced = reducer.reduced_parameters(wrapper)
    if reduced is None:  # "nothing" gets it a new reducer, if it can have one
        reduced = _trainable(wrapper) if reducer.obstacle(wrapper) else []
    return _add_follower(wrapper, wrapper.module, reduced, not wrapper.require_forward_param_sync)
