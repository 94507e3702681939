"""Refusing the DDP training passes that would let the ranks drift apart.

DDP synchronises the parameters that were trainable when it wrapped the model, and says nothing
when that set changes. The refusal comes at the wrapper's forward pass rather than at the freeze
or unfreeze, so that wrapping again remains possible.
"""

import functools
import gc
import weakref

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from .._errors import FreezableError, listing

_checks: "weakref.WeakKeyDictionary[DistributedDataParallel, Check]" = weakref.WeakKeyDictionary()


@functools.cache
def watch_wrappers() -> None:
    """From now on, check every DDP wrapper. The hook is global, so it waits for a first freeze."""
    register_module_module_registration_hook(_on_registration)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        for candidate in gc.get_objects():  # nothing else leads from a model to its wrapper
            if DistributedDataParallel in type(candidate).__mro__ and hasattr(candidate, "module"):
                _on_registration(candidate, "module", candidate.module)


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "module" and child is not None and isinstance(parent, DistributedDataParallel):
        ignored = parent.parameters_to_ignore
        named = [(name, p) for name, p in child.named_parameters() if name not in ignored]
        _checks[parent] = Check(named)
        parent.register_forward_pre_hook(_checks[parent])


def average_like(params: list[nn.Parameter], gradient: Tensor) -> Tensor:
    """Average a gradient that has bypassed DDP, if DDP has just averaged those of `params`."""
    reached = {id(param) for param in params if param.grad is not None} if _checks else set()
    for wrapper, check in reversed(list(_checks.items())):
        if not reached.isdisjoint(map(id, check.synchronised.values())):
            if wrapper.require_backward_grad_sync:
                gradient = gradient / wrapper.process_group.size()
                torch.distributed.all_reduce(gradient, group=wrapper.process_group)
            break
    return gradient


class Check:
    """A forward pre-hook that remembers what was trainable when its wrapper was built."""

    def __init__(self, named: list[tuple[str, nn.Parameter]]) -> None:
        self.synchronised = {name: p for name, p in named if p.requires_grad}
        self.left_out = {name: p for name, p in named if not p.requires_grad}

    def __reduce__(self) -> tuple[object, ...]:
        # A copy of a wrapper synchronises what is trainable at the time of the copy.
        return Check, ([*self.synchronised.items(), *self.left_out.items()],)

    def __call__(self, wrapper: DistributedDataParallel, _: object) -> None:
        if not torch.is_grad_enabled():
            return
        if late := [name for name, p in self.left_out.items() if p.requires_grad]:
            raise FreezableError(
                f"{listing(late)} were frozen when DistributedDataParallel wrapped the model, so "
                "their gradients would not be synchronised and the ranks would drift apart. Wrap "
                "the model again after unfreezing, or wrap it before freezing, with "
                "find_unused_parameters=True."
            )
        if wrapper.find_unused_parameters or wrapper.static_graph:
            return
        frozen = [name for name, p in self.synchronised.items() if not p.requires_grad]
        if wrapper.require_backward_grad_sync and 0 < len(frozen) < len(self.synchronised):
            raise FreezableError(
                f"{listing(frozen)} were frozen after DistributedDataParallel wrapped the model. "
                "It would wait for their gradients and synchronise none. Wrap the model again, or "
                "with find_unused_parameters=True; run an evaluation pass under torch.no_grad()."
            )
