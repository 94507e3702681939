"""Stages and saved freezes for Lightning's `Trainer`. Needs the `lightning` extra."""

from typing import Any, Literal

from ._errors import FreezableError, listing
from ._schedule import Driver, FreezeSchedule, Stages, make_schedule, needs_extra, options_given
from ._select import Selector
from ._weights import check_omit, freeze_state, load_freeze_state, set_up_omission

with needs_extra("lightning"):
    from lightning import Callback, LightningModule, Trainer
    from lightning.pytorch.utilities import rank_zero_info

__all__ = ["FreezeCallback"]

_KEY = "freezable"


class FreezeCallback(Callback):
    """Train in stages, and keep the model's freezes in its checkpoints.

    >>> from lightning import Trainer
    >>> from freezable.lightning import FreezeCallback
    >>> trainer = Trainer(callbacks=[FreezeCallback({0: "head", 2: "*"}, unit="epoch")])

    All that any stage trains is released while `configure_optimizers` runs, and a parameter that
    it leaves out is refused. Each change is logged.

    Args:
        stages: A `FreezeSchedule`, or its `stages`. With none, it only saves and restores freezes.
        unit: Whether the stages go by `trainer.current_epoch` or by `trainer.global_step`.
        exclude: What stays frozen in every stage.
        eval: What to hold in eval mode while it is frozen, as in `train_only`.
        partial: With False, each stage trains whatever had stopped it, as in `train_only`.
        omit: What the program rebuilds identically at each start. Checkpoints leave out those of
            its tensors that have not changed, and load only where they are the same again.
    """

    _omit: Selector | None = None  # pickles of version 0.2 lack it

    def __init__(
        self,
        stages: FreezeSchedule | Stages | None = None,  # LightningCLI tries them in this order
        *,
        unit: Literal["epoch", "step"] | None = None,
        exclude: Selector | None = (),
        eval: bool | Selector = True,
        partial: bool = True,
        omit: Selector = (),
    ) -> None:
        self._omit = check_omit(omit)
        self._driver: Driver | None = None
        if stages is not None:
            schedule = make_schedule(stages, exclude, eval, partial)
            self._driver = Driver(schedule, unit, rank_zero_info)
        elif unit is not None:
            raise FreezableError("There are no stages for `unit` to count. Pass some, or drop it.")
        elif given := options_given(exclude, eval, partial):
            raise FreezableError(
                f"There are no stages for {listing(given)} to act on. Pass some, or drop it."
            )
        self._saved: dict[str, Any] | None = None
        self._is_starting = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._omit is not None:
            set_up_omission(self, self._omit, trainer, pl_module)
        self._saved, self._is_starting = None, stage == "fit"
        if self._driver and self._is_starting:
            self._driver.before_optimizers(pl_module)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[_KEY] = self._saved or freeze_state(pl_module)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._is_starting:  # the optimizers must first be built as they were in the saved run
            self._saved = checkpoint.get(_KEY)
        elif _KEY in checkpoint:
            load_freeze_state(pl_module, checkpoint[_KEY])

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer, pl_module)
        if self._driver and not self._saved:  # for the model summary, which comes next
            position = self._driver.position(trainer.current_epoch, trainer.global_step)
            self._driver.schedule.apply(pl_module, position)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._advance(trainer, pl_module)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._advance(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_starting:  # resumed after the epoch's last batch
            self._advance(trainer, pl_module)

    def _start(self, trainer: Trainer, module: LightningModule) -> None:
        if self._driver:
            self._driver.start(module, trainer.optimizers)
        if self._saved:
            load_freeze_state(module, self._saved)

    def _advance(self, trainer: Trainer, module: LightningModule) -> None:
        if self._is_starting:
            # Once more, or what the module has frozen in `on_train_start` would stack on top.
            self._start(trainer, module)
            self._saved, self._is_starting = None, False
        if self._driver:
            epoch, step = trainer.current_epoch, trainer.global_step
            self._driver.advance(module, trainer.optimizers, epoch, step)
