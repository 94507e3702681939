"""Noticing the gradients that a DDP wrapper's pass gives to parameters outside its reducer."""

import functools
from collections.abc import Container

from torch import nn

from .._errors import FreezableError, listing
from .._hooks._gradients import add_gradient_hook
from .._hooks._handle import Handle
from .._state._record import can_train
from .._torch._autograd import after_backward
from .._torch._reducer import tensors_in

BETWEEN_STEPS = (
    "Freeze and unfreeze between steps; under Lightning, in a hook such as on_train_batch_start."
)


class MissedGradients:
    """Such gradients are refused in a pass that synchronises, and noted in `found` in any other.

    Gradients from a call of the model without its wrapper are ignored.
    """

    def __init__(self, params: dict[str, nn.Parameter]) -> None:
        self.found = False
        self._params = params
        self._hooks, self._is_watching = Handle(), False
        self._names: set[str] = set()
        #: While the wrapper's forward or backward pass runs, whether it synchronises.
        self._syncs: bool | None = None

    def watch_all_but(self, reduced: Container[nn.Parameter]) -> None:
        self.stop()
        for name, param in self._params.items():
            if param not in reduced and can_train(param) and not param.is_inference():
                add_gradient_hook(param, self._hooks, functools.partial(self._on_gradient, name))
                self._is_watching = True

    def stop(self) -> None:
        self._hooks.remove()
        self._is_watching = False

    def begin_forward(self, syncs: bool) -> None:
        self._syncs, self._names = syncs, set()

    def end_forward(self, output: object) -> None:
        syncs, self._syncs = self._syncs, None
        for tensor in tensors_in(output) if self._is_watching else ():
            if tensor.grad_fn:
                tensor.grad_fn.register_prehook(functools.partial(self._begin_backward, syncs))

    def _begin_backward(self, syncs: bool | None, _: object) -> None:
        if self._syncs is None:
            after_backward(self._end_backward)
        self._syncs = self._syncs or syncs

    def _end_backward(self) -> None:
        self._judge()
        self._syncs = None

    def _on_gradient(self, name: str, _: object) -> None:
        if (
            not self._names
        ):  # whether this backward pass goes through the wrapper shows only at its end
            after_backward(self._judge)
        self._names.add(name)

    def _judge(self) -> None:
        names, self._names = self._names, set()
        if names and self._syncs is not None:
            self.found = True
        if names and self._syncs:
            self._syncs = None
            raise FreezableError(
                f"{listing(name for name in self._params if name in names)} got gradients, but "
                "were frozen when DistributedDataParallel began its forward pass, so the ranks "
                f"would drift apart. {BETWEEN_STEPS}"
            )
