"""What the callbacks for Lightning and for Hugging Face's `Trainer` have in common.

A trainer builds its optimizers and its DDP wrapper once, from the parameters that require a
gradient at that moment. A later stage would thus never train. So a callback tells its `Driver` of
three moments::

    driver.unfreeze_all_stages_for_optimizers(model)  # unfreeze all that any stage trains
    driver.unfreeze_and_check_stages(model, optimizers)  # check that the optimizers have it all
    driver.advance(model, optimizers, epoch, step)  # before each step: apply the current stage

A *stage* is all that trains from one epoch or step on. In a `Rotation` the layers train one after
another, each for one *turn*.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator

from torch import nn
from torch.optim import Optimizer

from .._core.counts import num_frozen, num_trainable
from .._errors import FreezableError, check_type, listing
from .._memory.precision.rounding import warn_of_rounding
from .._memory.precision.upcast import is_prepared_for_upcast
from .._selectors import Selector, parse, select
from .._torch.tree import unwrap
from .._training.optim.elsewhere import maybe_trained_outside_groups
from .._training.optim.groups import model_params_in_groups_of
from .._training.optim.keep_still import install_step_guard_for_frozen
from .rotation import Rotation, schedule_of_all_turns, warn_if_round_outlasts_run
from .stages import FreezeSchedule, Stages, has_listed_stages, unfreeze_all_stages


def make_schedule(
    stages: FreezeSchedule | Rotation | Stages,
    exclude: Selector | None,
    eval: bool | Selector | None,
    partial: bool,
) -> FreezeSchedule | Rotation:
    """The schedule that a callback's arguments describe. A ready-made schedule takes no options."""
    if not isinstance(stages, FreezeSchedule | Rotation):
        return FreezeSchedule(stages, exclude=exclude, eval=eval, partial=partial)
    given = options_given(exclude, eval, partial)
    if given:
        name = type(stages).__name__
        raise FreezableError(
            f"This {name} has its own options, so the callback cannot apply {listing(given)}. "
            f"Write {name}(..., {given[0]}=...)."
        )
    return stages


def options_given(
    exclude: Selector | None, eval: bool | Selector | None, partial: bool
) -> list[str]:
    """The names of the options that the user has changed from a schedule's defaults."""
    given = []
    # `parse` flattens nested selectors into one list, so an empty `exclude` counts as not given.
    excluded_selectors = [] if exclude is None else parse(exclude)
    if excluded_selectors:
        given.append("exclude")
    if eval is not None:
        given.append("eval")
    if partial is not True:
        given.append("partial")
    return given


class Driver:
    """Takes a model through a schedule, inside a training loop that is somebody else's."""

    #: The rotation, if one was given. `schedule` then has one stage, with all that any turn trains.
    _rotation: Rotation | None = None

    def __init__(
        self, schedule: FreezeSchedule | Rotation, unit: str | None, log: Callable[[str], object]
    ) -> None:
        """`unit` is "epoch" or "step". `log` is called with one line for each change of stage."""
        if isinstance(schedule, Rotation):
            self._rotation = schedule
            schedule = schedule_of_all_turns(schedule)
        self.schedule = schedule
        # None means that the user has left `unit` out. It gets the more helpful error below.
        check_type("unit", unit, str, type(None))
        if unit not in ("epoch", "step"):
            raise FreezableError(
                f"Say what the stages count with unit='epoch' or unit='step', not unit={unit!r}."
            )
        self._unit = unit
        self._log = log

    @property
    def counts_epochs(self) -> bool:
        return self._unit == "epoch"

    def position(self, epoch: int, step: int) -> int:
        return epoch if self.counts_epochs else step

    def unfreeze_all_stages_for_optimizers(self, module: nn.Module) -> None:
        """Unfreeze every stage, since optimizers and DDP take in only what trains."""
        # Ignore errors for now, since the model may not have built its layers yet. If a selector is
        # really wrong, `unfreeze_and_check_stages` raises later.
        with contextlib.suppress(FreezableError):
            unfreeze_all_stages(self.schedule, module)

    def unfreeze_and_check_stages(self, module: nn.Module, optimizers: Iterable[Optimizer]) -> None:
        """Unfreeze what any stage trains, and check that the optimizers have all of it.

        Call this before the first step of a new or resumed run.
        """
        unfreeze_all_stages(self.schedule, module)
        # Some optimizers move even a parameter with no gradient. Keep them off the frozen ones.
        install_step_guard_for_frozen(module.modules())
        # The user may give a function of the epoch or step in place of a mapping of stages. Then we
        # cannot know the stages yet, and `advance` checks each stage as it begins.
        if has_listed_stages(self.schedule):
            _check_optimizers_have_trainable(module, optimizers)

    def warn_if_run_is_too_short(self, module: nn.Module, epochs: float, steps: float) -> None:
        """Warn if the run is too short to give each layer of a rotation a turn.

        Call this after the first `advance`, in which the rotation finds its layers.
        `epochs` and `steps` give the length of the whole run, or are infinite if it is not known.
        """
        if self._rotation:
            length = epochs if self.counts_epochs else steps
            warn_if_round_outlasts_run(self._rotation, unwrap(module), length, self._unit)

    def apply(self, module: nn.Module, optimizers: Iterable[Optimizer], position: int) -> bool:
        """Apply the stage or the turn at this position, and say if that is a change."""
        if self._rotation:
            return self._rotation.apply(module, position, optimizers)
        return self.schedule.apply(module, position)

    def advance(
        self, module: nn.Module, optimizers: Iterable[Optimizer], epoch: int, step: int
    ) -> None:
        """Apply the current stage. If it is new, check the optimizers against it, and log it."""
        position = self.position(epoch, step)
        has_changed = self.apply(module, optimizers, position)
        if not has_changed:
            return
        _check_optimizers_have_trainable(module, optimizers)
        # Small updates to bfloat16 weights round away, unless an upcast trains them in float32.
        if not is_prepared_for_upcast(module):
            warn_of_rounding(module, optimizers)
        counts = f"{num_trainable(module):,} parameters train, {num_frozen(module):,} are frozen"
        self._log(f"From {self._unit} {position}: {counts}")


@contextlib.contextmanager
def needs_extra(name: str) -> Iterator[None]:
    """If an import inside the `with` statement fails, say which extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"freezable.{name} needs {error.name}. Install the extra torch-freezable[{name}]: in "
            f"a clone, run `pip install '.[{name}]'`.",
            name=error.name,
        ) from error


def _check_optimizers_have_trainable(module: nn.Module, optimizers: Iterable[Optimizer]) -> None:
    """Refuse a stage that trains a parameter which none of these optimizers would step."""
    optimizers = list(optimizers)
    params = select(module)  # all the parameters, by name
    optimized = model_params_in_groups_of(*optimizers)
    missing = {name: p for name, p in params.items() if p.requires_grad and p not in optimized}
    if missing:
        # Some optimizers step parameters that are not in their groups, as during the backward pass.
        elsewhere = maybe_trained_outside_groups(set(params.values()), optimizers)
        missing = {name: param for name, param in missing.items() if param not in elsewhere}
    if missing:
        raise FreezableError(
            f"A stage trains {listing(missing)}, but no optimizer has them, so they would never "
            "move. Build the optimizer from freezable.param_groups(model), which includes what is "
            "frozen for now, or leave them out with exclude=."
        )
