"""Keeping one DDP wrapper in step with what is frozen in its model.

DDP averages the gradients of what was trainable when it wrapped the model. So each pass compares
what trains with what the ranks last agreed on, and after a change the wrapper gets a new reducer.
Frozen entries are compared too, though they need no new reducer.

If the change comes in the middle of a gradient accumulation, the new reducer is built at the next
pass that synchronises, and the gradients so far are averaged first. If it comes before one, the
reducer is built at once. Waiting would add an average, which rounds differently, so a resumed run,
whose first step is always a change, would not match the original.

The *reducer* is the part of DDP that averages. A pass *synchronises* (`syncs`) unless it is under
`no_sync()`. A *block* is a `with as_frozen()` statement.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..._core.record import trains_outside_blocks
from ..._errors import FreezableError, listing
from ..._torch.private.compiler import COMPILER_MISSES_FLAG_CHANGES, touch_parameters
from . import reducer
from .agreement import FROZEN, TRAINS_WHOLE, compare_ranks_and_average, freeze_code
from .missed import BETWEEN_STEPS_ADVICE, MissedGradients

#: One number for each of a wrapper's parameters: `FROZEN`, `TRAINS_WHOLE`, or a larger one that
#: identifies its frozen entries.
Codes: TypeAlias = list[int]


class Follower:
    """Follows one wrapper. It has no reference to it, which would keep the wrapper alive.

    `params` are the wrapper's parameters by name, and `reduced` those that its reducer averages
    now.
    """

    def __init__(
        self,
        params: dict[str, nn.Parameter],
        reduced: Iterable[nn.Parameter],
        *,
        may_have_unaveraged_gradients: bool,
    ) -> None:
        self._params = params
        #: What the reducer averages. Nothing, while it is stopped.
        self.reduced = set(reduced)
        #: What any reducer of this wrapper has averaged.
        self.ever_reduced = set(self.reduced)
        #: Whether a parameter in the reducer has changed its dtype, which disconnects it.
        self.has_new_dtypes = False

        as_wrapped = [
            TRAINS_WHOLE if param in self.reduced else FROZEN for param in params.values()
        ]
        #: The codes with which the latest forward pass began.
        self._latest_codes = as_wrapped
        #: The codes for which the ranks last made their reducers right.
        self._agreed_codes = as_wrapped
        #: Whether that agreement is void, because the reducer was stopped or missed a gradient.
        self._must_agree_again = False

        self._may_have_unaveraged_gradients = may_have_unaveraged_gradients
        self._missed_gradients = MissedGradients(params)
        #: The parameters whose all-reduce DDP delays. They are looked up in the first pass.
        self._delayed: dict[str, nn.Parameter] | None = None
        self._is_set_up = False
        self._is_in_followed_forward = False

    def before_forward(self, wrapper: DistributedDataParallel) -> None:
        """Follow any change since the last pass, or raise if DDP needs to follow and cannot."""
        codes = self._current_codes()
        syncs = wrapper.require_backward_grad_sync  # False inside `no_sync()`
        self._refuse_frozen_delayed_parameters(wrapper, codes)
        if self.has_new_dtypes:
            self._stop_reducer_for_new_dtypes(wrapper)
        self._note_missed_gradients()
        if not self._is_up_to_date(codes):
            why_not = reducer.why_cannot_rebuild(wrapper)
            if why_not:
                self._raise_if_new_reducer_is_needed(wrapper, why_not)
                return  # the old reducer will do for this pass, and the next is checked afresh
            self._update_reducer(wrapper, codes, syncs=syncs)
            if (
                COMPILER_MISSES_FLAG_CHANGES
            ):  # older compilers miss a `requires_grad` that was set by hand
                touch_parameters(wrapper.modules())
        self._latest_codes = codes
        self._is_in_followed_forward = True
        self._missed_gradients.begin_forward(syncs=syncs)

    def after_forward(self, wrapper: DistributedDataParallel, output: object) -> None:
        """Note whether this pass will synchronise, and refuse a freeze that came during it."""
        if not self._is_in_followed_forward:
            return
        self._is_in_followed_forward = False
        self._missed_gradients.end_forward(output)
        if _nothing_trains(self._latest_codes):
            return  # this pass leaves the gradients as they are
        # This may have changed during `forward`. Lightning's manual optimisation runs its backward
        # passes in there, and then sets `require_backward_grad_sync` to False.
        syncs = wrapper.require_backward_grad_sync
        self._may_have_unaveraged_gradients = not syncs
        if _waits_for_every_gradient(wrapper):
            self._refuse_freeze_in_forward()

    def remove_gradient_hooks(self) -> None:
        """Take our hooks off the parameters, which may outlive the wrapper."""
        self._missed_gradients.stop_watching()

    def _current_codes(self) -> Codes:
        return list(map(freeze_code, self._params.values()))

    def _is_up_to_date(self, codes: Codes) -> bool:
        """Whether a pass with these codes can run with the reducer as it is."""
        return self._is_set_up and self._ranks_have_agreed_on(codes) and codes == self._latest_codes

    def _ranks_have_agreed_on(self, codes: Codes) -> bool:
        return not self._must_agree_again and codes == self._agreed_codes

    def _note_missed_gradients(self) -> None:
        """If a pass under `no_sync()` left gradients that the reducer lacks, plan their average."""
        if self._missed_gradients.has_missed_some:
            self._must_agree_again = True
            self._may_have_unaveraged_gradients = True
            self._missed_gradients.has_missed_some = False

    def _update_reducer(
        self, wrapper: DistributedDataParallel, codes: Codes, *, syncs: bool
    ) -> None:
        """Make the reducer right for these codes, or stop it until a pass that synchronises."""
        if not self._is_set_up:
            self._set_up(wrapper, codes, syncs=syncs)
        if _nothing_trains(codes):  # as in a GAN's frozen critic, so the reducer will be idle
            if syncs and self._may_have_unaveraged_gradients:
                self._finish_accumulation(wrapper, codes)
            return
        if not syncs:
            if codes != self._latest_codes:
                self._stop_reducer(wrapper)
            # In the middle of an accumulation, or with a static graph to learn, the new reducer is
            # built in the next pass that synchronises.
            if self._may_have_unaveraged_gradients or wrapper.static_graph:
                return
        if not self._ranks_have_agreed_on(codes):
            self._agree_and_rebuild(wrapper, codes)

    def _set_up(self, wrapper: DistributedDataParallel, codes: Codes, *, syncs: bool) -> None:
        """In the first pass, begin to watch for gradients that the reducer misses.

        If DDP would record this pass as its static graph and the pass averages nothing, the reducer
        is also stopped. A later one then records a pass that does.
        """
        self._is_set_up = True
        self._missed_gradients.watch_all_but(self.reduced)
        averages_nothing = not syncs or _nothing_trains(codes)
        if averages_nothing and reducer.will_record_static_graph(wrapper):
            self._stop_reducer(wrapper)

    def _finish_accumulation(self, wrapper: DistributedDataParallel, codes: Codes) -> None:
        """Average the accumulated gradients, for a last pass in which DDP will average nothing."""
        self._compare_ranks_and_average(wrapper, codes)
        # With `find_unused_parameters`, a reducer remembers which parameters got gradients under
        # `no_sync()`, and would expect those in the next step. A new one remembers none.
        if self.reduced and _finds_unused(wrapper):
            self._rebuild_reducer(wrapper, self.reduced)

    def _agree_and_rebuild(self, wrapper: DistributedDataParallel, codes: Codes) -> None:
        """Check that all ranks have these codes, and build a new reducer if they need one."""
        wanted = self._params_to_reduce(wrapper)
        was_accumulating = self._compare_ranks_and_average(wrapper, codes)
        # A reducer with `find_unused_parameters` remembers which parameters got gradients earlier
        # in an accumulation, and fails if a freeze has dropped one. A new one remembers none.
        if was_accumulating or wanted != self.reduced:
            self._rebuild_reducer(wrapper, wanted)
        self._agreed_codes = codes
        self._must_agree_again = False

    def _params_to_reduce(self, wrapper: DistributedDataParallel) -> set[nn.Parameter]:
        """The parameters that a reducer should average now."""
        trainable = {param for param in self._params.values() if param.requires_grad}
        if not _finds_unused(wrapper):
            return trainable
        # DDP will skip frozen parameters as unused, so those that once trained can stay in, and
        # `forward` may unfreeze them. It cannot skip one whose gradient is sparse.
        return trainable | (self.ever_reduced - reducer.sparse_parameters(wrapper))

    def _compare_ranks_and_average(self, wrapper: DistributedDataParallel, codes: Codes) -> bool:
        """Raise unless all ranks have these codes, and average any accumulated gradients.

        Returns whether some rank was in the middle of an accumulation.
        """
        old_codes = self._latest_codes if self._must_agree_again else self._agreed_codes
        changed_names = [
            name for name, old, new in zip(self._params, old_codes, codes) if old != new
        ]
        was_accumulating = compare_ranks_and_average(
            wrapper,
            self._params,
            changed_names,
            may_have_unaveraged_gradients=self._may_have_unaveraged_gradients,
        )
        self._may_have_unaveraged_gradients = False
        return was_accumulating

    def _stop_reducer(self, wrapper: DistributedDataParallel) -> None:
        """Stop the reducer. Until there is a new one, every gradient counts as missed."""
        reducer.stop_reducer(wrapper)
        self._must_agree_again = True
        self.reduced = set()
        self._missed_gradients.watch_all_but(self.reduced)

    def _stop_reducer_for_new_dtypes(self, wrapper: DistributedDataParallel) -> None:
        """Stop the reducer, whose buckets have the old dtypes, so that a new one is built."""
        why_not = reducer.why_cannot_rebuild(wrapper)
        if why_not:
            raise FreezableError(
                "Parameters changed their dtype after DistributedDataParallel wrapped the model, "
                f"and it cannot follow, because {why_not}. Wrap the model again, or the ranks "
                "would drift apart."
            )
        self._stop_reducer(wrapper)
        self.has_new_dtypes = False

    def _rebuild_reducer(self, wrapper: DistributedDataParallel, wanted: set[nn.Parameter]) -> None:
        """Replace the reducer by one that averages `wanted`."""
        if not reducer.has_finished_last_backward(wrapper):
            raise FreezableError(
                "The last backward pass gave some trainable parameters no gradient, so "
                "DistributedDataParallel did not finish averaging the others. If `forward` skips "
                "parameters, or has an as_frozen() block, wrap with find_unused_parameters=True."
            )
        reducer.stop_reducer(wrapper)
        # If building the new one raises, these two lines leave it on record that there is none.
        self._must_agree_again = True
        self.reduced = set()
        with _temporarily_trainable(wanted):
            reducer.build_reducer(wrapper)
        self.reduced = wanted
        self.ever_reduced |= wanted
        self._missed_gradients.watch_all_but(wanted)

    def _refuse_freeze_in_forward(self) -> None:
        """Raise if a parameter that trained when the forward pass began is frozen now."""
        codes = self._current_codes()
        if codes == self._latest_codes:
            return
        changes = zip(self._params, self._latest_codes, codes)
        frozen = [name for name, old, new in changes if old != FROZEN and new == FROZEN]
        if frozen:
            raise FreezableError(
                f"{listing(frozen)} were frozen during the forward pass, so "
                f"DistributedDataParallel would never get their gradients. {BETWEEN_STEPS_ADVICE}"
            )

    def _refuse_frozen_delayed_parameters(
        self, wrapper: DistributedDataParallel, codes: Codes
    ) -> None:
        """Refuse a freeze of a parameter whose all-reduce is delayed.

        DDP gives those a gradient even if they are frozen, and no new reducer changes that.
        """
        if self._delayed is None:
            self._delayed = reducer.delayed_parameters(wrapper)
        frozen = [
            name for name, param in self._delayed.items() if freeze_code(param) != TRAINS_WHOLE
        ]
        if not frozen:
            return
        if _nothing_trains(codes) and all(map(_is_frozen_only_by_block, self._delayed.values())):
            return  # a block over the whole model does no harm
        raise FreezableError(
            f"{listing(frozen)} are frozen, wholly or in part, and DistributedDataParallel "
            "cannot follow, because it delays their all-reduce or starts it from their "
            "gradient. Wrap the model again, without them in delay_all_reduce_named_params "
            "and param_to_hook_all_reduce."
        )

    def _raise_if_new_reducer_is_needed(
        self, wrapper: DistributedDataParallel, why_cannot_rebuild: str
    ) -> None:
        """For a wrapper that cannot get a new reducer, refuse the changes that would need one.

        An unfreeze always needs one. A freeze does only if DDP would wait for that gradient, and it
        waits for none in a pass in which nothing trains.
        """
        params = self._params
        anything_trains = any(param.requires_grad for param in params.values())
        would_wait = anything_trains and _waits_for_every_gradient(wrapper)
        refused = []
        for name, param in params.items():
            was_unfrozen = param.requires_grad and param not in self.reduced
            was_frozen = not param.requires_grad and param in self.reduced
            if was_unfrozen or (was_frozen and would_wait):
                refused.append(name)
        if refused:
            raise FreezableError(
                f"{listing(refused)} were frozen or unfrozen after DistributedDataParallel wrapped "
                f"the model, and it cannot follow, because {why_cannot_rebuild}. Wrap the model "
                "again, or the ranks would drift apart."
            )


def _nothing_trains(codes: Codes) -> bool:
    return codes.count(FROZEN) == len(codes)


def _is_frozen_only_by_block(param: nn.Parameter) -> bool:
    return trains_outside_blocks(param) and not param.requires_grad


def _finds_unused(wrapper: DistributedDataParallel) -> bool:
    """Whether DDP looks, in each pass, for the parameters that will get no gradient."""
    return wrapper.find_unused_parameters and not wrapper.static_graph


def _waits_for_every_gradient(wrapper: DistributedDataParallel) -> bool:
    """Whether this pass can only finish once each parameter in the reducer has got a gradient."""
    return wrapper.require_backward_grad_sync and not _finds_unused(wrapper)


@contextlib.contextmanager
def _temporarily_trainable(params: Iterable[nn.Parameter]) -> Iterator[None]:
    """Turn `requires_grad` on for a moment, since DDP builds a reducer for what has it on."""
    frozen = [param for param in params if not param.requires_grad]
    try:
        for param in frozen:
            param.requires_grad = True
        yield
    finally:
        for param in frozen:
            param.requires_grad = False
