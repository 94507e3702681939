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
from .reducer import tensors_in_output

BETWEEN_STEPS_ADVICE = "Freeze and unfreeze between steps, as in a trainer's on_train_batch_start."


class MissedGradients:
    """Watches for gradients of the parameters that the reducer does not average.

    Such a gradient raises an error in a pass that synchronises, and sets `has_missed_some` in any
    other pass. Gradients from a call of the model without its wrapper are ignored.
    """

    def __init__(self, params: dict[str, nn.Parameter]) -> None:
        #: Whether the reducer has missed a gradient in a pass. The `Follower`, which owns this
        #: object, resets the flag when it arranges for the ranks to average such gradients later.
        self.has_missed_some = False
        self._params = params
        self._hooks = Handle()
        self._is_watching = False
        #: The watched parameters that have got a gradient since the last check.
        self._unchecked_names: set[str] = set()
        #: Whether a forward or backward pass through the wrapper is running. The forward pass
        #: counts because a trainer may call `backward()` inside it.
        self._is_in_pass = False
        self._pass_syncs = False

    def watch_all_but(self, reduced: Container[nn.Parameter]) -> None:
        """From now on, watch only the parameters that the reducer does not average.

        `reduced` has those that it does average. A frozen parameter is watched, since it may be
        unfrozen later. We skip the parameters that would not train even then: those whose dtype
        allows no gradient, and those that were made under `inference_mode`.
        """
        self.stop_watching()
        for name, param in self._params.items():
            if param not in reduced and can_train(param) and not param.is_inference():
                add_gradient_hook(param, self._hooks, functools.partial(self._on_gradient, name))
                self._is_watching = True

    def stop_watching(self) -> None:
        self._hooks.remove()
        self._is_watching = False

    def begin_forward(self, *, syncs: bool) -> None:
        self._is_in_pass = True
        self._pass_syncs = syncs
        self._unchecked_names = set()

    def end_forward(self, output: object) -> None:
        """Note that the forward pass has ended, and put hooks on its outputs.

        The hooks tell us when a backward pass goes through the wrapper.
        """
        # `forward` may have called `backward()`, and caught the error that `_check_gradients`
        # raised. That error has ended the pass, so there is nothing left to follow.
        pass_ended_by_error = not self._is_in_pass
        if pass_ended_by_error:
            return
        forward_synced = self._pass_syncs  # `_leave_pass` resets this
        self._leave_pass()
        if not self._is_watching:
            return
        on_backward = functools.partial(self._begin_backward, forward_synced=forward_synced)
        for tensor in tensors_in_output(output):
            if tensor.grad_fn:
                tensor.grad_fn.register_prehook(on_backward)

    def _begin_backward(self, _gradients: object, *, forward_synced: bool) -> None:
        """Note that a backward pass has reached one of the wrapper's outputs.

        One backward pass may reach the outputs of several forward passes. It synchronises if any
        of those forward passes did.
        """
        if not self._is_in_pass:
            after_backward(self._end_backward)
            self._is_in_pass = True
        if forward_synced:
            self._pass_syncs = True

    def _end_backward(self) -> None:
        """Check the missed gradients, and note that the backward pass has ended.

        `_on_gradient` also queues a check, but autograd may run that check after this callback. It
        would then find `_is_in_pass` False, and ignore the gradients.
        """
        self._check_gradients()
        self._leave_pass()

    def _leave_pass(self) -> None:
        self._is_in_pass = False
        self._pass_syncs = False

    def _on_gradient(self, name: str, _param: object) -> None:
        """Note a watched parameter's gradient, to be checked when this backward pass ends.

        Only then is it known whether the pass has gone through the wrapper.
        """
        is_check_queued = bool(self._unchecked_names)
        if not is_check_queued:
            after_backward(self._check_gradients)
        self._unchecked_names.add(name)

    def _check_gradients(self) -> None:
        """Ignore, note or refuse the gradients that have been missed since the last check."""
        names = self._unchecked_names
        self._unchecked_names = set()
        if not names:
            return
        if not self._is_in_pass:  # the model was called without its wrapper
            return
        self.has_missed_some = True
        if self._pass_syncs:
            self._leave_pass()  # after an error, autograd runs no more of its queued callbacks
            raise FreezableError(
                f"{listing(name for name in self._params if name in names)} got gradients, but "
                "were frozen when DistributedDataParallel began its forward pass, so the ranks "
                f"would drift apart. {BETWEEN_STEPS_ADVICE}"
            )
