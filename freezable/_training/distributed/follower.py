"""Keeping one DDP wrapper in step with the flags of its parameters.

DDP averages the gradients of what was trainable when it wrapped the model. So each pass compares
the flags with those that the ranks last agreed on, and after a change the wrapper gets a new
reducer. Frozen entries are compared too, though they need no new reducer.

If the change comes in the middle of a gradient accumulation, the new reducer is built at the next
pass that synchronises, and the gradients so far are averaged first. If it comes before one, the
reducer is built at once. Waiting would add an average, which rounds differently, so a resumed run,
whose first step is always a change, would not match the original.

A parameter's *flag* is 0 if it is frozen, 1 if it trains, and a larger number that stands for its
frozen entries if it has some. The *reducer* is the part of DDP that averages. A pass *synchronises*
(`syncs`) unless it is under `no_sync()`. A *block* is a `with as_frozen()` statement.
"""

import contextlib
from collections.abc import Iterable, Iterator

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..._core.record import trains_outside_blocks
from ..._errors import FreezableError, listing
from ..._torch.private.compiler import MISSES_FLAGS, touch_parameters
from . import reducer
from .agreement import agree, what_trains
from .missed import BETWEEN_STEPS, MissedGradients


class Follower:
    """Follows one wrapper. It has no reference to it, which would keep the wrapper alive.

    `params` are the wrapper's parameters by name, and `reduced` those that its reducer averages
    now. `unsynchronised` says whether there may be gradients that have not been averaged yet.
    """

    def __init__(
        self, params: dict[str, nn.Parameter], reduced: Iterable[nn.Parameter], unsynchronised: bool
    ) -> None:
        self._params = params
        #: What the reducer averages. Nothing, while it is stopped.
        self.reduced = set(reduced)
        #: What any reducer of this wrapper has averaged.
        self.ever_reduced = set(self.reduced)
        #: The flags of the latest pass, and at first those that DDP found.
        self._latest = [int(param in self.reduced) for param in params.values()]
        #: The flags that the reducer is right for, or None if the ranks have to agree anew.
        self._agreed: list[int] | None = self._latest
        #: The wrapper's `delayed_parameters`, from the first pass on.
        self._delayed: dict[str, nn.Parameter] | None = None
        #: Whether there may be gradients that differ from rank to rank.
        self._unsynchronised = unsynchronised
        #: Watches for gradients of the parameters that the reducer does not average.
        self.missed = MissedGradients(params)
        #: Whether a parameter in the reducer has changed its dtype, which disconnects it.
        self.has_new_dtypes = False
        #: Whether `_follow` has run yet.
        self._started = False
        #: Whether `before_forward` has run to its end, and `after_forward` has yet to follow.
        self._in_forward = False

    def before_forward(self, wrapper: DistributedDataParallel) -> None:
        """Compare the flags with those of the last pass, and follow a change or refuse it."""
        flags = self._flags()
        syncs = wrapper.require_backward_grad_sync  # False inside `no_sync()`
        self._refuse_frozen_delayed(wrapper, flags)
        if self.has_new_dtypes:
            self._stop_for_new_dtypes(wrapper)
        if self.missed.found:  # a pass under `no_sync()` left gradients that the reducer lacks
            self._agreed = None
            self._unsynchronised = True
            self.missed.found = False
        if not self._started or flags != self._agreed or flags != self._latest:
            obstacle = reducer.obstacle(wrapper)  # why it cannot get a new reducer, or None
            if obstacle:
                self._refuse_change(wrapper, obstacle)
                return
            self._follow(wrapper, flags, syncs)
            if MISSES_FLAGS:  # this torch's compiler would miss flags that were set by hand
                touch_parameters(wrapper.modules())
        self._latest = flags
        self._in_forward = True
        self.missed.begin_forward(syncs)

    def after_forward(self, wrapper: DistributedDataParallel, output: object) -> None:
        """Note whether this pass will synchronise, and refuse a freeze that came during it."""
        if not self._in_forward:
            return
        self._in_forward = False
        self.missed.end_forward(output)
        if any(self._latest):  # a pass in which nothing trains leaves the gradients as they are
            # A trainer may run the backward pass inside `forward`, and then clear this.
            self._unsynchronised = not wrapper.require_backward_grad_sync
            if wrapper.require_backward_grad_sync and not _finds_unused(wrapper):
                self._refuse_freeze_in_forward()

    def _flags(self) -> list[int]:
        return list(map(what_trains, self._params.values()))

    def _follow(self, wrapper: DistributedDataParallel, flags: list[int], syncs: bool) -> None:
        """Make the reducer right for these flags, or stop it until a pass that synchronises."""
        if not self._started:
            self._started = True
            self.missed.watch_all_but(self.reduced)
            if reducer.awaits_its_graph(wrapper) and not (syncs and any(flags)):
                self._stop(wrapper)  # a static graph cannot be learnt from this pass
        if not any(flags):  # nothing trains, as in a GAN's frozen critic, so the reducer is idle
            if syncs and self._unsynchronised:
                self._agree(wrapper, flags)
                if self.reduced and _finds_unused(wrapper):  # to clear DDP's marks of used ones
                    self._restart(wrapper, self.reduced)
            return
        if not syncs and flags != self._latest:
            self._stop(wrapper)
        # In the middle of an accumulation, or with a static graph to learn, the new reducer is
        # built in the next pass that synchronises.
        must_wait = not syncs and (self._unsynchronised or wrapper.static_graph)
        if must_wait or flags == self._agreed:
            return
        wanted = self._to_reduce(wrapper)
        has_averaged = self._agree(wrapper, flags)
        if has_averaged or wanted != self.reduced:
            self._restart(wrapper, wanted)
        self._agreed = flags

    def _to_reduce(self, wrapper: DistributedDataParallel) -> set[nn.Parameter]:
        """The parameters that a reducer should average now."""
        wanted = {param for param in self._params.values() if param.requires_grad}
        if _finds_unused(wrapper):  # DDP skips frozen ones, and `forward` may unfreeze them
            wanted |= self.ever_reduced - reducer.sparse_parameters(wrapper)
        return wanted

    def _agree(self, wrapper: DistributedDataParallel, flags: list[int]) -> bool:
        """Compare with the other ranks. Returns whether accumulated gradients were averaged."""
        before = self._agreed or self._latest
        changed = [name for name, old, new in zip(self._params, before, flags) if old != new]
        averaged = agree(wrapper, self._params, changed, self._unsynchronised)
        self._unsynchronised = False
        return averaged

    def _stop(self, wrapper: DistributedDataParallel) -> None:
        """Stop the reducer. Until there is a new one, every gradient counts as missed."""
        reducer.stop_reducer(wrapper)
        self._agreed = None
        self.reduced = set()
        self.missed.watch_all_but(self.reduced)

    def _stop_for_new_dtypes(self, wrapper: DistributedDataParallel) -> None:
        """Stop the reducer, whose buckets have the old dtypes, so that a new one is built."""
        obstacle = reducer.obstacle(wrapper)
        if obstacle:
            raise FreezableError(
                "Parameters changed their dtype after DistributedDataParallel wrapped the model, "
                f"and it cannot follow, because {obstacle}. Wrap the model again, or the ranks "
                "would drift apart."
            )
        self._stop(wrapper)
        self.has_new_dtypes = False

    def _restart(self, wrapper: DistributedDataParallel, wanted: set[nn.Parameter]) -> None:
        """Replace the reducer by one that averages `wanted`."""
        if not reducer.is_finished(wrapper):
            raise FreezableError(
                "The last backward pass gave some trainable parameters no gradient, so "
                "DistributedDataParallel did not finish averaging the others. If `forward` skips "
                "parameters, or has an as_frozen() block, wrap with find_unused_parameters=True."
            )
        reducer.stop_reducer(wrapper)
        # If building the new one raises, these two lines leave it on record that there is none.
        self._agreed = None
        self.reduced = set()
        with _switched_on(wanted):
            reducer.start_reducer(wrapper)
        self.reduced = wanted
        self.ever_reduced |= wanted
        self.missed.watch_all_but(wanted)

    def _refuse_freeze_in_forward(self) -> None:
        """Raise if a parameter that trained when the forward pass began is frozen now."""
        flags = self._flags()
        if flags == self._latest:
            return
        changes = zip(self._params, self._latest, flags)
        frozen = [name for name, old, new in changes if old and not new]
        if frozen:
            raise FreezableError(
                f"{listing(frozen)} were frozen during the forward pass, so "
                f"DistributedDataParallel would never get their gradients. {BETWEEN_STEPS}"
            )

    def _refuse_frozen_delayed(self, wrapper: DistributedDataParallel, flags: list[int]) -> None:
        """Refuse a freeze of a parameter whose all-reduce is delayed.

        DDP gives those a gradient whatever their flags are, and no new reducer changes that.
        """
        if self._delayed is None:
            self._delayed = reducer.delayed_parameters(wrapper)
        frozen = [name for name, param in self._delayed.items() if what_trains(param) != 1]
        if not frozen:
            return
        delayed = self._delayed.values()
        # They are off only because of a block if their flags will be on again when it ends.
        in_block = all(
            trains_outside_blocks(param) and not param.requires_grad for param in delayed
        )
        if any(flags) or not in_block:  # a block over the whole model does no harm
            raise FreezableError(
                f"{listing(frozen)} are frozen, wholly or in part, and DistributedDataParallel "
                "cannot follow, because it delays their all-reduce or starts it from their "
                "gradient. Wrap the model again, without them in delay_all_reduce_named_params "
                "and param_to_hook_all_reduce."
            )

    def _refuse_change(self, wrapper: DistributedDataParallel, obstacle: str) -> None:
        """For a wrapper that cannot get a new reducer, refuse the changes that would need one.

        `obstacle` is the reason why it cannot, in words for the error.
        """
        changed = [
            name
            for name, param in self._params.items()
            if param.requires_grad != (param in self.reduced)
        ]
        # An unfreeze always needs one. A freeze does only if DDP would wait for that gradient.
        waits_for_all = wrapper.require_backward_grad_sync and not _finds_unused(wrapper)
        if not (waits_for_all and any(self._flags())):
            changed = [name for name in changed if self._params[name].requires_grad]
        if changed:
            raise FreezableError(
                f"{listing(changed)} were frozen or unfrozen after DistributedDataParallel wrapped "
                f"the model, and it cannot follow, because {obstacle}. Wrap the model again, or "
                "the ranks would drift apart."
            )


def _finds_unused(wrapper: DistributedDataParallel) -> bool:
    """Whether DDP looks, in each pass, for the parameters that will get no gradient."""
    return wrapper.find_unused_parameters and not wrapper.static_graph


@contextlib.contextmanager
def _switched_on(params: Iterable[nn.Parameter]) -> Iterator[None]:
    """Turn `requires_grad` on for a moment, since DDP builds a reducer for what has it on."""
    off = [param for param in params if not param.requires_grad]
    try:
        for param in off:
            param.requires_grad = True
        yield
    finally:
        for param in off:
            param.requires_grad = False
