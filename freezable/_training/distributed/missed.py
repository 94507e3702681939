"""Noticing gradients that DDP does not average.

DDP's *reducer* averages the gradients of a fixed list of parameters, which we update as a forward
pass begins. A parameter that is unfrozen after that, inside `forward`, gets a gradient that the
reducer knows nothing of, and each rank would step by its own.

A pass *synchronises* (`syncs`) unless it is under `no_sync()`.
"""

import functools
from collections.abc import Container

from torch import nn

from ..._core.record import can_train
from ..._errors import FreezableError, listing
from ..._torch.hooks import Handle, add_gradient_hook
from ..._torch.private.autograd import after_backward
from .reducer import outputs_of

BETWEEN_STEPS = "Freeze and unfreeze between steps, as in a trainer's on_train_batch_start."


class MissedGradients:
    """Watches for gradients of the parameters that the reducer does not average.

    They are refused in a pass that synchronises, and noted in `found` in any other.
    Gradients from a call of the model without its wrapper are ignored.
    """

    def __init__(self, params: dict[str, nn.Parameter]) -> None:
        self.found = False
        self._params = params
        self._hooks = Handle()
        self._is_watching = False
        #: The watched parameters that have got a gradient in this backward pass.
        self._names: set[str] = set()
        #: While the wrapper's forward or backward pass runs, whether it synchronises. Else None.
        self._syncs: bool | None = None

    def watch_all_but(self, reduced: Container[nn.Parameter]) -> None:
        """Move the gradient hooks to the parameters that could train and are not in `reduced`."""
        self.stop()
        for name, param in self._params.items():
            if param not in reduced and can_train(param) and not param.is_inference():
                add_gradient_hook(param, self._hooks, functools.partial(self._on_gradient, name))
                self._is_watching = True

    def stop(self) -> None:
        self._hooks.remove()
        self._is_watching = False

    def begin_forward(self, syncs: bool) -> None:
        self._syncs = syncs
        self._names = set()

    def end_forward(self, output: object) -> None:
        """Put hooks on the outputs, to learn when a backward pass goes through the wrapper."""
        syncs = self._syncs
        self._syncs = None
        if not self._is_watching:
            return
        for tensor in outputs_of(output):
            if tensor.grad_fn:
                tensor.grad_fn.register_prehook(functools.partial(self._begin_backward, syncs))

    def _begin_backward(self, syncs: bool | None, _: object) -> None:
        """The hook on each output. The backward pass synchronises if any output's pass did."""
        if self._syncs is None:
            after_backward(self._end_backward)
        self._syncs = self._syncs or syncs

    def _end_backward(self) -> None:
        self._judge()
        self._syncs = None

    def _on_gradient(self, name: str, _: object) -> None:
        if not self._names:  # only the end of a pass shows whether it goes through the wrapper
            after_backward(self._judge)
        self._names.add(name)

    def _judge(self) -> None:
        """At the end of a backward pass, ignore, note or refuse the gradients that were missed."""
        names = self._names
        self._names = set()
        if not names or self._syncs is None:  # None if the pass did not go through the wrapper
            return
        self.found = True
        if self._syncs:
            self._syncs = None  # the error keeps `_end_backward` from doing this
            raise FreezableError(
                f"{listing(name for name in self._params if name in names)} got gradients, but "
                "were frozen when DistributedDataParallel began its forward pass, so the ranks "
                f"would drift apart. {BETWEEN_STEPS}"
            )
