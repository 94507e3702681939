"""Keeping one DDP wrapper in step with what is frozen in its model.

DDP averages the gradients of what was trainable when it wrapped the model. So each pass compares
what trains with what the ranks last agreed on, and after a change the wrapper gets a new reducer.
Frozen entries are compared too, though they need no new reducer.

If the change comes in the middle of a gradient accumulation, the new reducer is built at the next
pass that synchronises, and the gradients so far are averaged first. If the change comes before an
accumulation begins, the reducer is built at once. Waiting would add an average, which rounds
differently. A resumed run always begins with a change, and so would not match the original run.

The *reducer* is the part of DDP that averages. A pass *synchronises* (`syncs`) unless it is under
`no_sync()`. A *block* is a `with as_frozen()` statement.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..._core.record import trains_outside_as_frozen
from ..._errors import FreezableError, listing
from ..._torch.private.compiler import (
    COMPILER_MISSES_FLAG_CHANGES,
    make_compiled_code_recheck_flags,
)
from . import reducer
from .agreement import FROZEN, TRAINS_WHOLE, compare_ranks_and_average, freeze_code
from .missed import BETWEEN_STEPS_ADVICE, MissedGradients

#: One number for each of a wrapper's parameters: `FROZEN`, `TRAINS_WHOLE`, or a larger one that
#: identifies its frozen entries.
Codes: TypeAlias = list[int]


class Follower:
    """Keeps the reducer of one wrapper up to date.

    Each method is given the wrapper, because a stored reference would keep the wrapper alive.
    `params` are the wrapper's parameters by name, and `reduced` are the parameters that its reducer
    averages now.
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
        #: What any reducer of this wrapper has averaged. With `find_unused_parameters`, new
        #: reducers keep these parameters, so that `forward` may unfreeze them.
        self.ever_reduced = set(self.reduced)
        #: Whether a parameter has changed its dtype, which disconnects it from the reducer.
        self.has_new_dtypes = False

        as_wrapped = [
            TRAINS_WHOLE if param in self.reduced else FROZEN for param in params.values()
        ]
        #: The codes with which the latest forward pass began.
        self._latest_codes = as_wrapped
        #: The codes that the ranks last compared, and brought their reducers into line with.
        self._agreed_codes = as_wrapped
        #: Whether that agreement is void, because the reducer was stopped or missed a gradient.
        self._must_agree_again = False

        #: Whether each rank may have gradients of its own, as in the middle of an accumulation.
        self._may_have_unaveraged_gradients = may_have_unaveraged_gradients
        self._missed_gradients = MissedGradients(params)
        #: The parameters whose all-reduce DDP delays. They are looked up in the first pass.
        self._delayed: dict[str, nn.Parameter] | None = None
        self._is_set_up = False
        #: Whether a forward pass is running whose beginning `before_forward` has recorded.
        self._is_in_followed_forward = False

    def before_forward(self, wrapper: DistributedDataParallel) -> None:
        """Adapt the reducer to what has been frozen, unfrozen or cast since the last pass.

        Raise if a change needs a new reducer, and this wrapper cannot get one.
        """
        codes = self._current_codes()
        syncs = wrapper.require_backward_grad_sync  # False inside `no_sync()`
        self._refuse_frozen_delayed_parameters(wrapper, codes)
        if self.has_new_dtypes:
            self._stop_reducer_for_new_dtypes(wrapper)
        self._note_missed_gradients()
        if self._is_up_to_date(codes):
            self._begin_followed_forward(codes, syncs=syncs)
            return
        why_not = reducer.why_cannot_rebuild(wrapper)
        if why_not:
            # If this does not raise, DDP runs the pass by itself with its old reducer. We record
            # nothing of the pass, so the next pass is checked in the same way.
            self._raise_if_new_reducer_is_needed(wrapper, why_not)
            return
        self._update_reducer(wrapper, codes, syncs=syncs)
        _make_compiled_code_reread_flags(wrapper)
        self._begin_followed_forward(codes, syncs=syncs)

    def _begin_followed_forward(self, codes: Codes, *, syncs: bool) -> None:
        """Record how this pass begins, for `after_forward` and the next pass to compare with."""
        self._latest_codes = codes
        self._is_in_followed_forward = True
        self._missed_gradients.begin_forward(syncs=syncs)

    def after_forward(self, wrapper: DistributedDataParallel, output: object) -> None:
        """Note whether this pass will leave its gradients unaveraged.

        Raise if `forward` has frozen a parameter whose gradient DDP is going to wait for.
        """
        if not self._is_in_followed_forward:
            return
        self._is_in_followed_forward = False
        # This hooks the output, to notice if its backward pass makes gradients that DDP misses.
        self._missed_gradients.end_forward(output)
        if _nothing_trains(self._latest_codes):
            return  # this pass leaves the gradients as they are
        # Read `syncs` again, as DDP does after `forward`. Lightning's manual optimisation runs its
        # backward passes inside `forward`, and then switches this flag off. We cannot tell whether
        # those passes were averaged, so we treat them like passes under `no_sync()`.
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
        """Whether a pass with these codes needs no update to the reducer or to compiled code.

        It is not enough that the ranks have agreed on the codes. Say that the wrapper holds a GAN's
        critic, which was frozen for the last pass and now trains again. A pass in which nothing
        trains leaves the agreed codes as they are, so the agreed codes are right again now. But
        each `requires_grad` has changed since the last pass, and compiled code has to reread it.
        """
        changed_since_last_pass = codes != self._latest_codes
        return self._is_set_up and self._ranks_have_agreed_on(codes) and not changed_since_last_pass

    def _ranks_have_agreed_on(self, codes: Codes) -> bool:
        return not self._must_agree_again and codes == self._agreed_codes

    def _note_missed_gradients(self) -> None:
        """If the reducer has missed gradients, have the ranks average them when they next agree.

        It misses the gradient of a parameter that it does not cover, such as one that `forward`
        unfroze under `no_sync()`.
        """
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
        if _nothing_trains(codes):
            # Keep the old reducer, since this pass gives it no gradients. But if this pass ends an
            # accumulation, the gradients of the earlier passes still have to be averaged.
            ends_accumulation = syncs and self._may_have_unaveraged_gradients
            if ends_accumulation:
                self._finish_accumulation(wrapper, codes)
        elif not syncs:
            self._update_reducer_under_no_sync(wrapper, codes)
        elif not self._ranks_have_agreed_on(codes):
            self._agree_and_rebuild(wrapper, codes)

    def _update_reducer_under_no_sync(self, wrapper: DistributedDataParallel, codes: Codes) -> None:
        """Stop the reducer if the codes have changed, and build a new one now if that is possible.

        The stop ensures that a new reducer is built, even if a freeze is undone later in the same
        accumulation. With `find_unused_parameters`, the old reducer would still expect any gradient
        that the freeze has dropped.

        In the middle of an accumulation, the new reducer has to wait for a pass that synchronises.
        It also has to wait under `static_graph=True`. It would otherwise record this pass, which
        averages nothing, as the pattern for all later passes.
        """
        changed_since_last_pass = codes != self._latest_codes
        if changed_since_last_pass:
            self._stop_reducer(wrapper)
        must_wait_for_sync = self._may_have_unaveraged_gradients or wrapper.static_graph
        if not must_wait_for_sync and not self._ranks_have_agreed_on(codes):
            self._agree_and_rebuild(wrapper, codes)

    def _set_up(self, wrapper: DistributedDataParallel, codes: Codes, *, syncs: bool) -> None:
        """In the first pass, begin to watch for gradients that the reducer misses.

        With `static_graph=True`, DDP records the first pass as the pattern for all later passes.
        If this pass averages nothing, we stop the reducer, so that a new reducer records a pass
        that does average.
        """
        self._is_set_up = True
        self._missed_gradients.watch_all_but(self.reduced)
        averages_nothing = not syncs or _nothing_trains(codes)
        if averages_nothing and reducer.will_record_static_graph(wrapper):
            self._stop_reducer(wrapper)

    def _finish_accumulation(self, wrapper: DistributedDataParallel, codes: Codes) -> None:
        """Average the accumulated gradients ourselves, because nothing trains in the last pass.

        DDP averages only in a backward pass that gives its parameters new gradients.
        """
        self._compare_ranks_and_average(wrapper, codes)
        # Replace a reducer with `find_unused_parameters`. It remembers which parameters got
        # gradients under `no_sync()`, and would expect those gradients in the next step.
        if self.reduced and _finds_unused(wrapper):
            self._rebuild_reducer(wrapper, self.reduced)

    def _agree_and_rebuild(self, wrapper: DistributedDataParallel, codes: Codes) -> None:
        """Check that all ranks have these codes, and average any accumulated gradients.

        Then build a new reducer, unless the old one will do.
        """
        wanted = self._params_to_reduce(wrapper)
        was_accumulating = self._compare_ranks_and_average(wrapper, codes)
        # The reducer is replaced after an accumulation even if its parameters are right. With
        # `find_unused_parameters` it remembers which parameters got gradients earlier in the
        # accumulation, and fails if a freeze has dropped one of those gradients.
        if was_accumulating or wanted != self.reduced:
            self._rebuild_reducer(wrapper, wanted)
        self._agreed_codes = codes
        self._must_agree_again = False

    def _params_to_reduce(self, wrapper: DistributedDataParallel) -> set[nn.Parameter]:
        """The parameters that a reducer should average now."""
        trainable = {param for param in self._params.values() if param.requires_grad}
        if not _finds_unused(wrapper):
            return trainable
        # Parameters that once trained stay in the reducer, so that `forward` may unfreeze them.
        # While they are frozen, DDP skips them as unused. But DDP cannot skip a parameter with a
        # sparse gradient, so such a parameter is left out.
        return trainable | (self.ever_reduced - reducer.sparse_parameters(wrapper))

    def _compare_ranks_and_average(self, wrapper: DistributedDataParallel, codes: Codes) -> bool:
        """Raise unless all ranks train the same entries, and average any accumulated gradients.

        `codes` are this rank's current codes. Returns whether some rank was in the middle of an
        accumulation.
        """
        was_accumulating = compare_ranks_and_average(
            wrapper,
            self._params,
            names_for_error=self._names_of_changed_params(codes),
            may_have_unaveraged_gradients=self._may_have_unaveraged_gradients,
        )
        self._may_have_unaveraged_gradients = False
        return was_accumulating

    def _names_of_changed_params(self, codes: Codes) -> list[str]:
        """For an error message, the parameters that this rank has lately frozen or unfrozen.

        We usually compare `codes` with the agreed codes. If the agreement is void, we compare them
        with those of the last pass, since the agreed codes may show no change. That happens when a
        parameter was frozen for a pass under `no_sync()`, and now trains again.
        """
        old_codes = self._latest_codes if self._must_agree_again else self._agreed_codes
        return [name for name, old, new in zip(self._params, old_codes, codes) if old != new]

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
        # Record that there is no reducer, in case building the new reducer raises.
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

        DDP averages its `delay_all_reduce_named_params` outside the reducer, and gives them
        gradients even if they are frozen. A freeze of `param_to_hook_all_reduce` is refused too,
        since the gradient of that parameter is what starts the delayed all-reduce.
        """
        if self._delayed is None:
            self._delayed = reducer.delayed_parameters(wrapper)
        frozen = [
            name for name, param in self._delayed.items() if freeze_code(param) != TRAINS_WHOLE
        ]
        if not frozen:
            return
        # Allow an `as_frozen()` of the whole model, since such a pass has nothing to average. DDP
        # still sets each delayed parameter's `grad`, but they all train again after the block.
        if _nothing_trains(codes) and all(map(_is_frozen_only_by_block, self._delayed.values())):
            return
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

        An unfreeze always needs a new reducer. A freeze needs one only if DDP would wait for the
        frozen parameter's gradient. DDP waits for no gradient in a pass in which nothing trains.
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


def _make_compiled_code_reread_flags(wrapper: DistributedDataParallel) -> None:
    """Keep an older torch's compiler from missing a `requires_grad` that was set by hand."""
    if COMPILER_MISSES_FLAG_CHANGES:
        make_compiled_code_recheck_flags(wrapper.modules())


def _nothing_trains(codes: Codes) -> bool:
    return codes.count(FROZEN) == len(codes)


def _is_frozen_only_by_block(param: nn.Parameter) -> bool:
    return trains_outside_as_frozen(param) and not param.requires_grad


def _finds_unused(wrapper: DistributedDataParallel) -> bool:
    """Whether DDP looks, in each pass, for the parameters that will get no gradient."""
    return wrapper.find_unused_parameters and not wrapper.static_graph


def _waits_for_every_gradient(wrapper: DistributedDataParallel) -> bool:
    """Whether this pass can only finish once each parameter in the reducer has got a gradient."""
    return wrapper.require_backward_grad_sync and not _finds_unused(wrapper)


@contextlib.contextmanager
def _temporarily_trainable(params: Iterable[nn.Parameter]) -> Iterator[None]:
    """Turn `requires_grad` on for a moment, since a new reducer takes only trainable parameters."""
    frozen = [param for param in params if not param.requires_grad]
    try:
        for param in frozen:
            param.requires_grad = True
        yield
    finally:
        for param in frozen:
            param.requires_grad = False
