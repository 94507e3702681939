"""What the callbacks for Lightning and for Hugging Face's `Trainer` have in common."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

from torch import nn
from torch.optim import Optimizer

from .._errors import FreezableError, check_type, listing
from .._inspect import num_frozen, num_trainable
from .._precision import is_upcast, warn_of_rounding
from .._select import Selector, parse
from ._optimized import check_optimized
from ._stages import (
    FreezeSchedule,
    Stages,
    is_known_ahead,
    release,
    stage_in_force,
    why_stage_is_frozen,
)


def make_schedule(
    stages: FreezeSchedule | Stages, exclude: Selector | None, eval: bool | Selector, partial: bool
) -> FreezeSchedule:
    """The schedule that a callback's arguments describe."""
    if not isinstance(stages, FreezeSchedule):
        return FreezeSchedule(stages, exclude=exclude, eval=eval, partial=partial)
    if given := options_given(exclude, eval, partial):
        raise FreezableError(
            f"This FreezeSchedule has its own options, so the callback cannot apply "
            f"{listing(given)}. Write FreezeSchedule(stages, {given[0]}=...), or pass the callback "
            "the stages themselves."
        )
    return stages


def options_given(exclude: Selector | None, eval: bool | Selector, partial: bool) -> list[str]:
    """The names of those options for a schedule that do not have their default values."""
    is_given = {
        "exclude": exclude is not None and bool(parse(exclude)),
        "eval": eval is not True,
        "partial": partial is not True,
    }
    return [name for name in is_given if is_given[name]]


class Driver:
    """Takes a model through a schedule, inside a training loop that is somebody else's."""

    #: What the latest line of the log said about parameters that stay frozen.
    _note = ""

    def __init__(
        self, schedule: FreezeSchedule, unit: str | None, log: Callable[[str], object]
    ) -> None:
        self.schedule = schedule
        check_type("unit", unit, str, type(None))
        if unit not in ("epoch", "step"):
            raise FreezableError(
                f"Say what the stages count with unit='epoch' or unit='step', not unit={unit!r}."
            )
        self._unit, self._log = unit, log

    @property
    def counts_epochs(self) -> bool:
        return self._unit == "epoch"

    def position(self, epoch: int, step: int) -> int:
        return epoch if self.counts_epochs else step

    def before_optimizers(self, module: nn.Module) -> None:
        """Release every stage, since optimizers and DDP take in only what trains."""
        # The model may not have built its layers yet. If a selector is wrong, `start` refuses it.
        with contextlib.suppress(FreezableError):
            release(self.schedule, module)

    def start(self, module: nn.Module, optimizers: Iterable[Optimizer]) -> None:
        """Check every stage, before the first step of a new or resumed run."""
        release(self.schedule, module)
        if is_known_ahead(self.schedule):
            check_optimized(module, optimizers)

    def advance(
        self, module: nn.Module, optimizers: Iterable[Optimizer], epoch: int, step: int
    ) -> None:
        position = self.position(epoch, step)
        latest = stage_in_force(self.schedule, module)
        has_changed = self.schedule.apply(module, position)
        if stage_in_force(self.schedule, module) is latest:
            return
        before, self._note = self._note, why_stage_is_frozen(self.schedule, module)
        if has_changed or self._note != before:
            check_optimized(module, optimizers)
            if not is_upcast(module):
                warn_of_rounding(module, optimizers)
            counts = (
                f"{num_trainable(module):,} parameters train, {num_frozen(module):,} are frozen"
            )
            note = self._note and f". {self._note}"
            self._log(f"From {self._unit} {position}: {counts}{note}")


@contextlib.contextmanager
def needs_extra(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"freezable.{name} needs {error.name}. Install the extra torch-freezable[{name}]: in "
            f"a clone, run `pip install '.[{name}]'`.",
            name=error.name,
        ) from error
