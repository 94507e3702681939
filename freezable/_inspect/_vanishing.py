"""The check for updates that half precision rounds away."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._hooks._global import add_global_hook
from .._hooks._handle import Handle
from .._model._optimizers import trained_by
from .._model._random import random_state
from .._model._tensors import is_wrapper
from .._precision import compensates
from .._torch._fsdp2 import is_sharded
from ._checks import Check
from ._snapshot import Snapshot

#: How many entries of each tensor are watched, and over how many rows at most.
_ENTRIES, _ROWS = 1024, 64


class _Sample(NamedTuple):
    positions: Tensor
    values: Tensor
    #: None if the step has yet to compute it, in a closure.
    gradient: Tensor | None


class UpdatesVanish(Check):
    warns = True
    message = (
        "The optimizer stepped {} in half precision, and most entries that had a gradient did not "
        "move, since their updates rounded away. Call upcast_trainable(model), and run the forward "
        "pass under autocast. Under FSDP, load the model in float32 and use its mixed precision."
    )

    def watch(self, handle: Handle) -> None:
        self._half = {
            name: param
            for name, param in self.before.params.items()
            if param.dtype in (torch.float16, torch.bfloat16)
        }
        self._found: set[str] = set()
        self._steps: dict[Optimizer, tuple[dict[str, _Sample], bytes]] = {}
        if self._half:
            add_global_hook("before step", handle, self._before_step)
            add_global_hook("after step", handle, self._after_step)

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        groups = trained_by(optimizer)
        samples = {
            name: _sample(param)
            for name, param in self._half.items()
            if param in groups and groups[param].get("lr") != 0 and _can_sample(param)
        }
        self._steps[optimizer] = samples, self._random_state()

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling() or optimizer not in self._steps:
            return
        samples, state = self._steps.pop(optimizer)
        # An optimizer that draws random numbers is taken to round stochastically. With torch's
        # own, it can only have been the closure that drew them.
        drew = state != self._random_state()
        if compensates(optimizer) or (drew and not optimizer.__module__.startswith("torch.")):
            return
        self._found.update(n for n, sample in samples.items() if _is_still(self._half[n], sample))

    def _random_state(self) -> bytes:
        return random_state(dict.fromkeys(param.device for param in self._half.values()))

    def find(self, after: Snapshot) -> Iterable[str]:
        return [name for name in self._half if name in self._found]


def _can_sample(param: Tensor) -> bool:
    if not param.requires_grad or param.dtype == torch.float32 or torch.nn.parameter.is_lazy(param):
        return False
    return (is_sharded(param) or not is_wrapper(param)) and _local(param).numel() > 0


def _local(tensor: Any) -> Any:
    return (tensor.to_local() if is_sharded(tensor) else tensor).detach().to_dense()


def _sample(param: Tensor) -> _Sample:
    """Entries from the rows that have a gradient, which in an embedding are few."""
    values = _local(param)
    height = len(values) if values.dim() > 1 else 1
    width = values.numel() // height
    rows, gradient = torch.arange(height, device=values.device), None
    if param.grad is not None and (used := _local(param.grad).reshape(height, -1).any(1)).any():
        rows, gradient = rows[used], _local(param.grad)
    rows = rows[:: len(rows) // _ROWS + 1]
    columns = torch.arange(0, width, width * len(rows) // _ENTRIES + 1, device=values.device)
    positions = (rows[:, None] * width + columns).flatten()
    gradient = None if gradient is None else gradient.take(positions)
    return _Sample(positions, values.take(positions), gradient)


def _is_still(param: Tensor, sample: _Sample) -> bool:
    gradient = sample.gradient
    if gradient is None and param.grad is not None:
        gradient = _local(param.grad).take(sample.positions)
    if gradient is None:
        return False
    still = _local(param).take(sample.positions) == sample.values
    return bool(2 * still[gradient != 0].sum() > (gradient != 0).sum())
