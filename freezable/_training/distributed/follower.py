"""Keeping one DDP wrapper in step with the flags of its parameters.

DDP averages the gradients of what was trainable when it wrapped the model. So each pass compares
the flags with those that the ranks last agreed on, and after a change the wrapper gets a new
reducer. Frozen entries are compared too, though they need no new reducer.

If the change comes in the middle of a gradient accumulation, the new reducer is built at the next
pass that synchronises, and the gradients so far are averaged first. If it comes before one, the
reducer is built at once. Waiting would add an average, which rounds differently, so a resumed run,
whose first step is always a change, would not match the original.
"""

import contextlib
import functools
from collections.abc import Container, Iterable, Iterator

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..._core.record import can_train, lasting_flag, record_of
from ..._errors import FreezableError, listing
from ..._torch.hooks import Handle, add_gradient_hook
from ..._torch.private.autograd import after_backward
from ..._torch.private.compiler import MISSES_FLAGS, touch_parameters
from . import reducer
from .reducer import outputs_of, some_rank_has_joined, store_of


class Follower:
    """Follows one wrapper. It has no reference to it, which would keep the wrapper alive."""

    def __init__(
        self, params: dict[str, nn.Parameter], reduced: Iterable[nn.Parameter], unsynchronised: bool
    ) -> None:
        self._params = params
        #: What the reducer averages. Nothing, while it is stopped.
        self.reduced = set(reduced)
        self.ever_reduced = set(self.reduced)
        #: The flags of the latest pass, and those that the reducer is right for, by `what_trains`.
        self._latest = [int(param in self.reduced) for param in params.values()]
        self._agreed: list[int] | None = self._latest
        self._delayed: dict[str, nn.Parameter] | None = None
        #: Whether there may be gradients that differ from rank to rank.
        self._unsynchronised = unsynchronised
        self.missed = MissedGradients(params)
        #: Whether a parameter in the reducer has changed its dtype, which disconnects it.
        self.has_new_dtypes = False
        self._started = self._in_forward = False

    def before_forward(self, wrapper: DistributedDataParallel) -> None:
        flags, syncs = self._flags(), wrapper.require_backward_grad_sync
        self._refuse_frozen_delayed(wrapper, flags)
        if self.has_new_dtypes:
            self._stop_for_new_dtypes(wrapper)
        if self.missed.found:
            self._agreed, self._unsynchronised, self.missed.found = None, True, False
        if not self._started or flags != self._agreed or flags != self._latest:
            if obstacle := reducer.obstacle(wrapper):
                return self._refuse_change(wrapper, obstacle)
            self._follow(wrapper, flags, syncs)
            if MISSES_FLAGS:  # for flags that were set by hand
                touch_parameters(wrapper.modules())
        self._latest, self._in_forward = flags, True
        self.missed.begin_forward(syncs)

    def after_forward(self, wrapper: DistributedDataParallel, output: object) -> None:
        if not self._in_forward:
            return
        self._in_forward = False
        self.missed.end_forward(output)
        if any(self._latest):
            # A trainer may run the backward pass inside `forward`, and then clear this.
            self._unsynchronised = not wrapper.require_backward_grad_sync
            if wrapper.require_backward_grad_sync and not _finds_unused(wrapper):
                self._refuse_freeze_in_forward()

    def _flags(self) -> list[int]:
        return list(map(what_trains, self._params.values()))

    def _follow(self, wrapper: DistributedDataParallel, flags: list[int], syncs: bool) -> None:
        if not self._started:
            self._started = True
            self.missed.watch_all_but(self.reduced)
            if reducer.awaits_its_graph(wrapper) and not (syncs and any(flags)):
                self._stop(wrapper)  # a static graph cannot be learnt from this pass
        if not any(flags):  # nothing trains, as under a GAN's block, so the reducer has no work
            if syncs and self._unsynchronised:
                self._agree(wrapper, flags)
                if self.reduced and _finds_unused(wrapper):  # it has marked parameters as used
                    self._restart(wrapper, self.reduced)
            return
        if not syncs and flags != self._latest:
            self._stop(wrapper)
        must_wait = not syncs and (self._unsynchronised or wrapper.static_graph)
        if flags != self._agreed and not must_wait:
            wanted = {param for param in self._params.values() if param.requires_grad}
            if _finds_unused(wrapper):  # DDP skips frozen ones, and `forward` may unfreeze them
                wanted |= self.ever_reduced - reducer.sparse_parameters(wrapper)
            if self._agree(wrapper, flags) or wanted != self.reduced:
                self._restart(wrapper, wanted)
            self._agreed = flags

    def _agree(self, wrapper: DistributedDataParallel, flags: list[int]) -> bool:
        before = self._agreed or self._latest
        changed = [name for name, old, new in zip(self._params, before, flags) if old != new]
        averaged = agree(wrapper, self._params, changed, self._unsynchronised)
        self._unsynchronised = False
        return averaged

    def _stop(self, wrapper: DistributedDataParallel) -> None:
        reducer.stop_reducer(wrapper)
        self._agreed, self.reduced = None, set()
        self.missed.watch_all_but(self.reduced)

    def _stop_for_new_dtypes(self, wrapper: DistributedDataParallel) -> None:
        if obstacle := reducer.obstacle(wrapper):
            raise FreezableError(
                "Parameters changed their dtype after DistributedDataParallel wrapped the model, "
                f"and it cannot follow, because {obstacle}. Wrap the model again, or the ranks "
                "would drift apart."
            )
        self._stop(wrapper)
        self.has_new_dtypes = False

    def _restart(self, wrapper: DistributedDataParallel, wanted: set[nn.Parameter]) -> None:
        if not reducer.is_finished(wrapper):
            raise FreezableError(
                "The last backward pass gave some trainable parameters no gradient, so "
                "DistributedDataParallel did not finish averaging the others. If `forward` skips "
                "parameters, or has an as_frozen() block, wrap with find_unused_parameters=True."
            )
        reducer.stop_reducer(wrapper)
        self._agreed, self.reduced = None, set()
        with _switched_on(wanted):
            reducer.start_reducer(wrapper)
        self.reduced = wanted
        self.ever_reduced |= wanted
        self.missed.watch_all_but(wanted)

    def _refuse_freeze_in_forward(self) -> None:
        flags = self._flags()
        if flags == self._latest:
            return
        changes = zip(self._params, self._latest, flags)
        if frozen := [name for name, old, new in changes if old and not new]:
            raise FreezableError(
                f"{listing(frozen)} were frozen during the forward pass, so "
                f"DistributedDataParallel would never get their gradients. {BETWEEN_STEPS}"
            )

    def _refuse_frozen_delayed(self, wrapper: DistributedDataParallel, flags: list[int]) -> None:
        """DDP gives these a gradient whatever their flags are, and no new reducer changes that."""
        if self._delayed is None:
            self._delayed = reducer.delayed_parameters(wrapper)
        if not (frozen := [name for name, p in self._delayed.items() if what_trains(p) != 1]):
            return
        in_block = all(lasting_flag(p) and not p.requires_grad for p in self._delayed.values())
        if any(flags) or not in_block:  # a block over the whole model does no harm
            raise FreezableError(
                f"{listing(frozen)} are frozen, wholly or in part, and DistributedDataParallel "
                "cannot follow, because it delays their all-reduce or starts it from their "
                "gradient. Wrap the model again, without them in delay_all_reduce_named_params "
                "and param_to_hook_all_reduce."
            )

    def _refuse_change(self, wrapper: DistributedDataParallel, obstacle: str) -> None:
        changed = [n for n, p in self._params.items() if p.requires_grad != (p in self.reduced)]
        waits_for_all = wrapper.require_backward_grad_sync and not _finds_unused(wrapper)
        if not (waits_for_all and any(self._flags())):  # then a freeze does no harm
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


BETWEEN_STEPS = "Freeze and unfreeze between steps, as in a trainer's on_train_batch_start."


class MissedGradients:
    """Watches for gradients of the parameters that the reducer does not average.

    They are refused in a pass that synchronises, and noted in `found` in any other.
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
        for tensor in outputs_of(output) if self._is_watching else ():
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
        if not self._names:  # only its end shows whether this pass goes through the wrapper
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


_SAME_CALLS = "Make the same change on every rank, before the same step."


def what_trains(param: nn.Parameter) -> int:
    """0 for nothing, 1 for all of it, and otherwise a number that stands for its frozen entries."""
    if not param.requires_grad:
        return 0
    record = record_of(param)
    return 1 + record.entries.digest if record and record.entries else 1


def agree(
    wrapper: DistributedDataParallel,
    params: dict[str, nn.Parameter],
    changed: list[str],
    unsynchronised: bool,
) -> bool:
    """Check that all ranks train the same entries, and average the gradients gathered so far.

    Returns whether any rank had `unsynchronised` gradients.
    """
    group = wrapper.process_group
    if some_rank_has_joined(wrapper):
        raise FreezableError(
            f"Rank {dist.get_rank()} froze or unfroze {listing(changed) or 'parameters'} inside "
            "join(), after another rank had run out of batches, and that rank cannot follow. "
            "Make changes between two join() blocks, and give every rank at least one batch."
        )
    if not _all_arrive(group):
        raise FreezableError(
            f"Rank {dist.get_rank()} froze or unfroze {listing(changed) or 'parameters'} and "
            f"waited for the other ranks to do the same, but not all of them did. {_SAME_CALLS}"
        )
    mine = [
        (trains, trains**2, p.grad is not None, p.grad is not None and p.grad.is_sparse)
        for p in params.values()
        for trains in [what_trains(p)]
    ]
    counts = torch.tensor([*mine, (unsynchronised,) * 4], dtype=torch.int64, device=wrapper.device)
    dist.all_reduce(counts, group=group)
    *totals, (any_unsynchronised, *_) = counts.tolist()

    # The ranks' numbers are all equal if and only if their variance is zero.
    if split := [name for name, row in zip(params, totals) if row[0] ** 2 != row[1] * group.size()]:
        raise FreezableError(
            f"{listing(split)} are trainable on some ranks and frozen on others, wholly or in some "
            f"entries, so the ranks would drift apart. {_SAME_CALLS}"
        )
    if any_unsynchronised:
        for param, (_, _, has_gradient, is_sparse) in zip(params.values(), totals):
            if has_gradient:
                if param.grad is None:
                    zeros = torch.zeros_like(param)
                    param.grad = zeros.to_sparse(1) if is_sparse else zeros
                param.grad = average(param.grad, group)
    return bool(any_unsynchronised)


def average(gradient: torch.Tensor, group: "dist.ProcessGroup") -> torch.Tensor:
    share = gradient.detach() / group.size()
    dist.all_reduce(share, group=group)
    return share


def _all_arrive(group: "dist.ProcessGroup") -> bool:
    """A barrier that gives up just before the group's own timeout would end the job.

    It goes through the store: a collective would pair up with the gradients of a rank that has
    changed nothing.
    """
    store = store_of(group)
    meeting, place = divmod(store.add("freezable/arrivals", 1) - 1, group.size())
    if place == group.size() - 1:
        store.delete_key(f"freezable/met/{meeting - 1}")
        store.set(f"freezable/met/{meeting}", "")
    try:
        store.wait([f"freezable/met/{meeting}"], store.timeout * 0.9)
    except RuntimeError:
        store.add("freezable/arrivals", -1)
        return False
    return True
