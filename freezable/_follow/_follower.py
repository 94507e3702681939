"""Keeping one DDP wrapper in step with the flags of its parameters.

DDP averages the gradients of what was trainable when it wrapped the model. So each pass compares
the flags with those that the ranks last agreed on, and after a change the wrapper gets a new
reducer. That waits for a pass that synchronises: under `no_sync`, gradients just add up.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._errors import FreezableError, listing
from .._internals import _reducer as reducer
from .._internals._autograd import after_backward
from .._internals._compiler import MISSES_FLAGS, touch_parameters
from .._record import can_train
from ._ranks import agree

_BETWEEN_STEPS = (
    "Freeze and unfreeze between steps; under Lightning, in a hook such as on_train_batch_start."
)


class Follower:
    """It keeps no reference to its wrapper, which the hooks on parameters would keep alive."""

    def __init__(
        self, params: dict[str, nn.Parameter], reduced: Iterable[nn.Parameter], unsynchronised: bool
    ) -> None:
        self._params = params
        #: What the reducer averages. Nothing, while it is stopped.
        self.reduced = set(reduced)
        self._ever_reduced = set(self.reduced)
        #: The flags of the latest pass, and those that the reducer is right for.
        self._latest = [param in self.reduced for param in params.values()]
        self._agreed: list[bool] | None = self._latest
        #: Whether there may be gradients that differ from rank to rank.
        self._unsynchronised = unsynchronised
        #: While a forward or backward pass of the wrapper runs, whether it synchronises.
        self._in_pass: bool | None = None
        self._guards: list[Any] = []
        self._missed: list[str] = []
        self._started = False

    def before_forward(self, wrapper: DistributedDataParallel) -> None:
        self._in_pass, self._missed = None, []
        flags, syncs = self._flags(), wrapper.require_backward_grad_sync
        if not self._started or flags != self._agreed or flags != self._latest:
            if obstacle := reducer.obstacle(wrapper):
                return self._refuse_change(wrapper, obstacle)
            self._follow(wrapper, flags, syncs)
            if MISSES_FLAGS:  # for flags that were set by hand
                touch_parameters(wrapper.modules())
        self._latest, self._in_pass = flags, syncs

    def after_forward(self, wrapper: DistributedDataParallel, output: object) -> None:
        syncs, self._in_pass = self._in_pass, None
        if syncs is None:
            return
        if self._guards:
            for tensor in reducer.tensors_in(output):
                if tensor.grad_fn:
                    tensor.grad_fn.register_prehook(functools.partial(self._begin_backward, syncs))
        if any(self._latest):
            # Lightning's manual optimization has switched this off by now, its backward being done.
            self._unsynchronised = not wrapper.require_backward_grad_sync
            if wrapper.require_backward_grad_sync and not _finds_unused(wrapper):
                self._refuse_freeze_in_forward()

    def remove_guards(self) -> None:
        while self._guards:
            self._guards.pop().remove()

    def _flags(self) -> list[bool]:
        return [param.requires_grad for param in self._params.values()]

    def _follow(self, wrapper: DistributedDataParallel, flags: list[bool], syncs: bool) -> None:
        if not self._started:
            self._started = True
            self._guard_all_but(self.reduced)
            if reducer.awaits_its_graph(wrapper) and not (syncs and any(flags)):
                self._stop(wrapper)  # a static graph cannot be learnt from this pass
        if not any(flags):  # as under a GAN's block: the reducer sits this pass out
            if syncs and self._unsynchronised:
                self._agree(wrapper, flags)
        elif not syncs:
            if flags != self._latest:
                self._stop(wrapper)
        elif flags != self._agreed:
            wanted = {param for param in self._params.values() if param.requires_grad}
            if _finds_unused(wrapper):  # it skips frozen ones, and `forward` may release them again
                wanted |= self._ever_reduced
            if self._agree(wrapper, flags) or wanted != self.reduced:
                self._stop(wrapper)
                with _switched_on(wanted):
                    reducer.start_reducer(wrapper)
                self._guard_all_but(wanted)
            self._agreed = flags

    def _agree(self, wrapper: DistributedDataParallel, flags: list[bool]) -> bool:
        before = self._agreed or self._latest
        changed = [name for name, old, new in zip(self._params, before, flags) if old != new]
        averaged = agree(wrapper, self._params, changed, self._unsynchronised)
        self._unsynchronised = False
        return averaged

    def _stop(self, wrapper: DistributedDataParallel) -> None:
        if not reducer.is_finished(wrapper):
            raise FreezableError(
                "The last backward pass gave some trainable parameters no gradient, so "
                "DistributedDataParallel did not finish averaging the others. If `forward` skips "
                "parameters, or has an as_frozen() block, wrap with find_unused_parameters=True."
            )
        reducer.stop_reducer(wrapper)
        self._agreed = None
        self._guard_all_but(set())

    def _guard_all_but(self, reduced: set[nn.Parameter]) -> None:
        """Watch for gradients that the reducer would miss."""
        self.reduced = reduced
        self._ever_reduced |= reduced
        self.remove_guards()
        left_out = {
            n: p
            for n, p in self._params.items()
            if p not in reduced and can_train(p) and not p.is_inference()
        }
        with _switched_on(left_out.values()):  # else torch refuses a hook
            for name, param in left_out.items():
                guard = functools.partial(self._on_missed_gradient, name)
                self._guards.append(param.register_post_accumulate_grad_hook(guard))  # type: ignore[no-untyped-call]

    def _begin_backward(self, syncs: bool, _: object) -> None:
        if self._in_pass is None:
            after_backward(self._end_backward)
        self._in_pass = self._in_pass or syncs

    def _end_backward(self) -> None:
        self._check_missed()
        self._in_pass = None

    def _on_missed_gradient(self, name: str, _: object) -> None:
        if not self._missed:
            after_backward(self._check_missed)
        self._missed.append(name)

    def _check_missed(self) -> None:
        missed, self._missed = set(self._missed), []
        if not missed or self._in_pass is None:  # the model may be called without its wrapper
            return
        self._agreed, self._unsynchronised = None, True
        if self._in_pass:
            self._in_pass = None
            raise FreezableError(
                f"{listing(name for name in self._params if name in missed)} got gradients, but "
                "were frozen when DistributedDataParallel began its forward pass, so the ranks "
                f"would drift apart. {_BETWEEN_STEPS}"
            )

    def _refuse_freeze_in_forward(self) -> None:
        flags = self._flags()
        if flags == self._latest:
            return
        if frozen := [n for n, old, new in zip(self._params, self._latest, flags) if old > new]:
            raise FreezableError(
                f"{listing(frozen)} were frozen during the forward pass, so "
                f"DistributedDataParallel would wait for their gradients in vain. {_BETWEEN_STEPS}"
            )

    def _refuse_change(self, wrapper: DistributedDataParallel, obstacle: str) -> None:
        changed = [n for n, p in self._params.items() if p.requires_grad != (p in self.reduced)]
        if _finds_unused(wrapper) or not (
            wrapper.require_backward_grad_sync and any(self._flags())
        ):
            changed = [name for name in changed if self._params[name].requires_grad]
        if changed:
            raise FreezableError(
                f"{listing(changed)} were frozen or unfrozen after DistributedDataParallel wrapped "
                f"the model, and it cannot follow, because {obstacle}. Wrap the model again, or "
                "the ranks would drift apart."
            )


def _finds_unused(wrapper: DistributedDataParallel) -> bool:
    return wrapper.find_unused_parameters and not wrapper.static_graph


@contextlib.contextmanager
def _switched_on(params: Iterable[nn.Parameter]) -> Iterator[None]:
    off = [param for param in params if not param.requires_grad]
    try:
        for param in off:
            param.requires_grad = True
        yield
    finally:
        for param in off:
            param.requires_grad = False
