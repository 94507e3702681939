"""The checks for trainable parameters that learn nothing, or learn from wrong gradients.

The loss still falls as long as any other parameter learns, so these mistakes are easy to miss.

`verify` runs each check around one training step. Before the step it calls `watch`, which adds
hooks. After the step it calls `faulty_paths`, which returns the names of what was wrong.
`self.before` and `after` are snapshots of the model from before and after the step.

A parameter's *flag* is its `requires_grad`. A *block* is a `with as_frozen()` statement, which
switches flags off until it ends.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._memory.precision.rounding import rounds_to_nearest
from ..._torch.hooks import Handle, add_global_hook, add_gradient_hook
from ..._torch.private.autograd import in_backward
from ..._torch.private.fsdp import is_sharded
from ..._torch.tensors import HALF
from ..._torch.tree import own_parameters, without_none
from ..._training.optim.groups import model_params_in_groups_of
from .check import Check, is_in_block
from .snapshot import Snapshot


class InNoOptimizer(Check):
    message = (
        "Trainable parameters are in none of the optimizers: {}. Build the optimizer from "
        "param_groups(model), which includes frozen parameters, or freeze these."
    )

    def faulty_paths(self, after: Snapshot) -> Iterable[str]:
        # A user who passes no optimizer has not asked for this check.
        if not self.optimizers:
            return []
        trained = model_params_in_groups_of(*self.optimizers)
        return [name for name, param in after.trainable_params.items() if param not in trained]


class NoGradient(Check):
    message = (
        "Trainable parameters got no gradient: {}. Check that the loss uses them, with no "
        "detach(), no_grad(), reentrant checkpoint or freeze on the way. If they are unused, "
        "freeze them or name them in ignore=."
    )

    def watch(self, handle: Handle) -> None:
        #: The trainable parameters that have got no gradient so far.
        self._waiting = dict(self.before.trainable_params)
        for name, param in self._waiting.items():
            if not nn.parameter.is_lazy(param):
                add_gradient_hook(param, handle, functools.partial(self._on_gradient, name))
        # The hooks above miss some gradients: those of lazy parameters, those that FSDP2 assigns,
        # and those that the user assigns to the vector from `flatten_params`. Look for such
        # gradients after each optimizer's step, since `zero_grad` may drop them later.
        add_global_hook("after step", handle, self._tick_off_existing_gradients)

    def _on_gradient(self, name: str, param: Tensor) -> None:
        """Stop waiting for a parameter that the backward pass has reached."""
        gradient_is_kept = param.requires_grad  # with the flag off, torch drops it
        left_to_other_check = is_in_block(param)  # `DroppedByBlock` has a better message for it
        if gradient_is_kept or left_to_other_check:
            self._waiting.pop(name, None)

    def _tick_off_existing_gradients(self, *_: object) -> None:
        """Stop waiting for the parameters that have a gradient by now."""
        # In a compiled optimizer step, reading the gradients' values would break the graph.
        if torch.compiler.is_compiling():
            return
        for name, param in list(self._waiting.items()):
            if _may_have_nonzero_gradient(param):
                del self._waiting[name]

    def faulty_paths(self, after: Snapshot) -> Iterable[str]:
        self._tick_off_existing_gradients()
        return [name for name in self._waiting if name in after.trainable_params]


def _may_have_nonzero_gradient(param: Tensor) -> bool:
    """Whether `.grad` exists, and is not known to be all zeros.

    Zeros do not count, since `zero_grad(set_to_none=False)` leaves zeros from an earlier step. A
    sharded gradient is assumed to be nonzero, since searching it would need all ranks.
    """
    grad = param.grad
    if grad is None:
        return False
    if is_sharded(grad):
        return True
    values = grad.coalesce().values() if grad.is_sparse else grad
    return bool(values.any())


class DroppedByBlock(Check):
    """Gradients that torch drops because `backward()` runs while a block has the flag off.

    Older releases of torch call no hook for a dropped gradient. With those releases, `NoGradient`
    reports the parameter instead.
    """

    message = (
        "Gradients of trainable parameters were dropped: {}. The forward pass ran outside an "
        "as_frozen() block, and backward() inside it. Call backward() after the block, or put the "
        "forward pass inside it too."
    )

    def watch(self, handle: Handle) -> None:
        self._faulty: list[str] = []
        # A lazy parameter gets no hook. If its gradient is dropped, `NoGradient` reports it.
        for name, param in self.before.trainable_params.items():
            if not nn.parameter.is_lazy(param):
                add_gradient_hook(param, handle, functools.partial(self._on_gradient, name))

    def _on_gradient(self, name: str, param: Tensor) -> None:
        if not param.requires_grad and is_in_block(param):
            self._faulty.append(name)

    def faulty_paths(self, after: Snapshot) -> Iterable[str]:
        return [name for name in after.trainable_params if name in self._faulty]


class _RunState(NamedTuple):
    """How a module was set when it was called."""

    training: bool
    #: For each of its own parameters, whether a block covered it.
    in_block: tuple[bool, ...]


class Recomputed(Check):
    """Modules that activation checkpointing runs again in another mode, or under other blocks."""

    message = (
        "Activation checkpointing ran {} again with other flags or modes than in the forward pass, "
        "so the gradients may be wrong. Call backward() inside the as_frozen() block, or put the "
        "block inside the checkpointed function."
    )

    def watch(self, handle: Handle) -> None:
        #: For each module, every combination of mode and flags in which a forward pass has run it.
        self._states: dict[nn.Module, set[_RunState]] = {}
        self._faulty: list[str] = []
        # This hook is global, because a hook on a module would switch off the module's fast paths.
        add_global_hook("forward", handle, self._on_forward)

    def _on_forward(self, module: nn.Module, _: object) -> None:
        """Record the module's state in a forward pass. Report a recomputation in any new state."""
        if torch.compiler.is_compiling():
            return  # keep this bookkeeping out of the trace, so compiled modules go unchecked
        if not self.before.has_module(module):
            return  # the hook is global, so it sees the modules of other models too
        params = without_none(own_parameters(module)).values()
        state = _RunState(module.training, in_block=tuple(map(is_in_block, params)))
        is_recomputation = in_backward()  # checkpointing calls `forward` during the backward pass
        if not is_recomputation:
            self._states.setdefault(module, set()).add(state)
        elif module in self._states and state not in self._states[module]:
            self._faulty.append(self.before.paths.name_of(module))

    def faulty_paths(self, after: Snapshot) -> Iterable[str]:
        return self._faulty


class UpdatesVanish(Check):
    warns = True
    message = (
        "The optimizer stepped {} in half precision, so small updates are rounded away. Call "
        "upcast_trainable(model), and run the forward pass under autocast. Under FSDP, load the "
        "model in float32 and use its mixed precision."
    )

    def watch(self, handle: Handle) -> None:
        self._stepped_in_half: set[Tensor] = set()
        add_global_hook("after step", handle, self._after_step)

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        """Note the optimizer's half-precision parameters, if it is known to round to nearest.

        Such rounding loses small updates. Other optimizers may carry those updates over, or round
        them at random.
        """
        if torch.compiler.is_compiling():
            return  # keep this bookkeeping out of the trace, so a compiled step goes unchecked
        if rounds_to_nearest(optimizer):
            self._stepped_in_half.update(
                param for param in model_params_in_groups_of(optimizer) if param.dtype in HALF
            )

    def faulty_paths(self, after: Snapshot) -> Iterable[str]:
        return [
            name for name, param in after.trainable_params.items() if param in self._stepped_in_half
        ]
