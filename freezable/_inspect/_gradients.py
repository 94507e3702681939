"""The checks for a gradient that reached a parameter, and yet trains nothing."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .._hooks._global import add_global_hook
from .._hooks._gradients import add_gradient_hook
from .._hooks._handle import Handle
from .._state._record import record_of
from .._torch._fsdp2 import is_sharded
from ._checks import Check
from ._snapshot import Snapshot


class DroppedByBlock(Check):
    """Older releases of torch call no hook in this case, so there `NoGradient` finds it."""

    message = (
        "Gradients of trainable parameters were dropped: {}. The forward pass ran outside an "
        "as_frozen() block, and backward() inside it. Call backward() after the block, or put the "
        "forward pass inside it too."
    )

    def watch(self, handle: Handle) -> None:
        self._found: list[str] = []
        for name, param in self.before.trainable.items():
            if not nn.parameter.is_lazy(param):
                add_gradient_hook(param, handle, functools.partial(self._on_gradient, name))

    def _on_gradient(self, name: str, param: Tensor) -> None:
        if not param.requires_grad and (record := record_of(param)) and record.blocks:
            self._found.append(name)

    def find(self, after: Snapshot) -> Iterable[str]:
        return [name for name in after.trainable if name in self._found]


class UnusedEntries(Check):
    warns = True
    message = (
        "The entries that train in {} got a gradient of zero, so this step did not use them. That "
        "is in order if only this batch lacks them, as it may lack new tokens. Otherwise check the "
        "index that picks them. To silence this, name them in ignore=."
    )

    def watch(self, handle: Handle) -> None:
        #: For each parameter that has had a gradient, whether any of that was other than zero.
        self._used: dict[str, bool] = {}
        for name in self.before.regions:
            # The hook that zeroes the gradient of the frozen entries runs before this one.
            add_gradient_hook(self.before.params[name], handle, functools.partial(self._look, name))
        if self.before.regions:
            add_global_hook("before step", handle, self._look_again)

    def _look(self, name: str, param: Tensor) -> None:
        grad = param.grad
        if grad is not None and not self._used.get(name):
            grad = grad.coalesce().values() if grad.is_sparse else grad
            self._used[name] = grad.is_meta or is_sharded(grad) or bool(grad.any())

    def _look_again(self, *_: object) -> None:
        """DDP adds the gradients of the other ranks only after the hooks have run."""
        for name in () if torch.compiler.is_compiling() else self._used:
            self._look(name, self.before.params[name])

    def find(self, after: Snapshot) -> Iterable[str]:
        self._look_again()
        return [name for name in after.regions if not self._used.get(name, True)]
