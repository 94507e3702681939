"""What the callbacks for Lightning and for Hugging Face's `Trainer` have in common."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .._core.counts import num_frozen, num_trainable
from .._errors import FreezableError, check_type, listing, warn_once
from .._memory.precision.rounding import warn_of_rounding
from .._memory.precision.upcast import is_upcast, prepare_upcast, upcast_trainable
from .._selectors import Selector, parse, select
from .._torch.hooks import Handle, on_remove
from .._torch.overrides import Override, stack_of
from .._torch.tree import unwrap
from .._training.optim.elsewhere import stepped_elsewhere
from .._training.optim.groups import trained_by
from .._training.optim.keep_still import keep_frozen_still
from .rotation import Rotation, as_one_stage, warn_of_long_round
from .stages import FreezeSchedule, Stages, is_known_ahead, release


def make_schedule(
    stages: FreezeSchedule | Rotation | Stages,
    exclude: Selector | None,
    eval: bool | Selector | None,
    partial: bool,
) -> FreezeSchedule | Rotation:
    """The schedule that a callback's arguments describe."""
    if not isinstance(stages, FreezeSchedule | Rotation):
        return FreezeSchedule(stages, exclude=exclude, eval=eval, partial=partial)
    if given := options_given(exclude, eval, partial):
        name = type(stages).__name__
        raise FreezableError(
            f"This {name} has its own options, so the callback cannot apply {listing(given)}. "
            f"Write {name}(..., {given[0]}=...)."
        )
    return stages


def options_given(
    exclude: Selector | None, eval: bool | Selector | None, partial: bool
) -> list[str]:
    """The names of those options for a schedule that do not have their default values."""
    is_given = {
        "exclude": exclude is not None and bool(parse(exclude)),
        "eval": eval is not None,
        "partial": partial is not True,
    }
    return [name for name in is_given if is_given[name]]


class Driver:
    """Takes a model through a schedule, inside a training loop that is somebody else's."""

    _rotation: Rotation | None = None

    def __init__(
        self, schedule: FreezeSchedule | Rotation, unit: str | None, log: Callable[[str], object]
    ) -> None:
        if isinstance(schedule, Rotation):
            self._rotation, schedule = schedule, as_one_stage(schedule)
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
        keep_frozen_still(module.modules())
        if is_known_ahead(self.schedule):
            check_optimized(module, optimizers)

    def check_length(self, module: nn.Module, epochs: float, steps: float) -> None:
        """Call this after the first `advance`, with the length of the whole run or infinity."""
        if self._rotation:
            length = epochs if self.counts_epochs else steps
            warn_of_long_round(self._rotation, unwrap(module), length, self._unit)

    def apply(self, module: nn.Module, optimizers: Iterable[Optimizer], position: int) -> bool:
        if self._rotation:
            return self._rotation.apply(module, position, optimizers)
        return self.schedule.apply(module, position)

    def advance(
        self, module: nn.Module, optimizers: Iterable[Optimizer], epoch: int, step: int
    ) -> None:
        position = self.position(epoch, step)
        if self.apply(module, optimizers, position):
            check_optimized(module, optimizers)
            if not is_upcast(module):
                warn_of_rounding(module, optimizers)
            trains, frozen = num_trainable(module), num_frozen(module)
            counts = f"{trains:,} parameters train, {frozen:,} are frozen"
            self._log(f"From {self._unit} {position}: {counts}")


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


def check_optimized(module: nn.Module, optimizers: Iterable[Optimizer]) -> None:
    optimizers, params = list(optimizers), select(module)
    optimized = trained_by(*optimizers)
    missing = {name: p for name, p in params.items() if p.requires_grad and p not in optimized}
    if missing:
        elsewhere = stepped_elsewhere(set(params.values()), optimizers)
        missing = {name: param for name, param in missing.items() if param not in elsewhere}
    if missing:
        raise FreezableError(
            f"A stage trains {listing(missing)}, but no optimizer has them, so they would never "
            "move. Build the optimizer from freezable.param_groups(model), which includes what is "
            "frozen for now, or leave them out with exclude=."
        )


def expect_upcast(module: nn.Module, is_resumed: bool) -> None:
    """Call this before the first stage, for a model that the trainer may have only just made."""
    if is_resumed and not is_upcast(module):
        raise FreezableError(
            "The trainer made this model and loaded the checkpoint before the callback saw it, so "
            "float32 weights were rounded. Pass the trainer a model in place of model_init, or "
            "call upcast_trainable(model) inside model_init."
        )
    prepare_upcast(module)


def begin_upcast(module: nn.Module, missing_setting: str | None) -> Handle:
    """`missing_setting` is how to switch the trainer's autocast on, or None if it is on."""
    handle = upcast_trainable(module)
    dtypes = {param.dtype for param in module.parameters()}
    if missing_setting and torch.float32 in dtypes and dtypes & {torch.float16, torch.bfloat16}:
        warn_once(
            [module],
            "upcast without autocast",
            "With upcast=True this model mixes float32 and half precision, so its forward pass "
            f"needs autocast, which the trainer has off. Pass it {missing_setting}.",
        )
    return handle


def generate_under_autocast(
    module: nn.Module, upcast: Handle, device: str, dtype: torch.dtype
) -> None:
    """Run the module's `generate` under autocast until the upcast is removed.

    `Trainer` puts autocast only around `forward`, but `generate` calls an encoder directly.
    """

    def generate(module: nn.Module, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device, dtype):
            return original(*args, **kwargs)

    if not stack_of(vars(module).get("generate")):
        override = Override(module, "generate", generate)
        on_remove(upcast, override.remove_if_alive)
        override.install(module)
