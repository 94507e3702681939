"""Stages and saved freezes for Lightning's `Trainer`. Needs the `lightning` extra.

Lightning saves no `requires_grad` flags, and builds its optimizers only once. `FreezeCallback`
stores the freezes in each checkpoint, and sees to it that the optimizers serve every stage.

A *finder* is Lightning's `LearningRateFinder` or `BatchSizeFinder`, and its *sweep* is the trial
run in which it tries out values.
"""

from pathlib import Path
from typing import Any, Literal

from ._checkpoints.freeze_state import freeze_state
from ._checkpoints.omit import check_base, check_omit
from ._errors import FreezableError, check_type, listing
from ._integrations.lightning.averaging import check_can_upcast, keep_held_statistics, progress
from ._integrations.lightning.checkpoints import begin_run, refuse_if_incomplete, set_up_omission
from ._integrations.lightning.sharded import load_all_optimizer_state
from ._integrations.lightning.trainer import callbacks_of, length_of_run
from ._memory.precision.upcast import is_upcast, prepare_upcast
from ._schedules.driver import Driver, make_schedule, needs_extra, options_given
from ._schedules.restore import restore
from ._schedules.rotation import Rotation
from ._schedules.stages import FreezeSchedule, Stages
from ._schedules.upcast import begin_upcast
from ._selectors import Selector
from ._torch.extension_points import is_a
from ._torch.overrides import AfterNextCall

with needs_extra("lightning"):
    from lightning import Callback, LightningModule, Trainer
    from lightning.pytorch.utilities import rank_zero_info

__all__ = ["FreezeCallback"]

#: The entry of a checkpoint that has the freeze state.
_KEY = "freezable"


class FreezeCallback(Callback):
    """Train in stages, and keep the model's freezes in its checkpoints.

    >>> from lightning import Trainer
    >>> from freezable.lightning import FreezeCallback
    >>> trainer = Trainer(callbacks=[FreezeCallback({0: "head", 2: "*"}, unit="epoch")])

    While `configure_optimizers` runs, every parameter that any stage trains is unfrozen, so that
    the optimizers serve all stages. It is an error if they leave one out. Each change of stage is
    logged.

    Args:
        stages: A `FreezeSchedule` or its `stages`, or a `Rotation`. With none, it only saves and
            restores freezes.
        unit: Whether the stages go by `trainer.current_epoch` or by `trainer.global_step`.
        exclude: What stays frozen in every stage.
        eval: Which frozen modules to keep in eval mode. `freeze` explains the default, None.
        partial: With False, what a stage selects trains even if it was switched off by hand or
            frozen by another call. See `train_only`.
        upcast: Whether to keep what trains in float32, as `upcast_trainable` does, from the first
            stage on. It needs a mixed `precision`. Nothing is rounded back at the end.
        omit: What checkpoints leave out for as long as it has not changed, usually "*". Whatever
            of that is not in `base` is written once, to a shared file beside the checkpoints.
        base: The path of weights that you keep, such as the pretrained ones, in any form that
            `load_weights` reads.
    """

    _omit: Selector | None = None  # pickles of version 0.2 lack it
    _base: str | None = None
    #: How many finders have begun their sweep. They all run before `on_fit_start`, which sets this
    #: to None.
    _sweeps: int | None = None
    #: Whether this run has saved since it last loaded. Only a finder loads then, to undo its sweep.
    _has_saved = False
    _upcast = False

    def __init__(
        self,
        stages: FreezeSchedule | Rotation | Stages | None = None,  # LightningCLI tries each in turn
        *,
        unit: Literal["epoch", "step"] | None = None,
        exclude: Selector | None = (),
        eval: bool | Selector | None = None,
        partial: bool = True,
        upcast: bool = False,
        omit: Selector | None = (),
        base: str | Path | None = None,
    ) -> None:
        check_type("upcast", upcast, bool)
        self._upcast = upcast
        self._omit = check_omit(omit)
        self._base = check_base(base, self._omit)
        self._driver: Driver | None = None
        if stages is not None:
            schedule = make_schedule(stages, exclude, eval, partial)
            self._driver = Driver(schedule, unit, rank_zero_info)
        elif unit is not None:
            raise FreezableError("There are no stages for `unit` to count. Pass some, or drop it.")
        else:
            given = options_given(exclude, eval, partial)
            if given:
                raise FreezableError(
                    f"There are no stages for {listing(given)} to act on. Pass some, or drop it."
                )
        #: The freeze state of the checkpoint that `fit` resumes from, until training has begun.
        self._saved: dict[str, Any] | None = None
        #: True from the `setup` of a `fit` until its first epoch or batch begins.
        self._is_starting = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Prepare the model before its optimizers are built and a checkpoint is loaded."""
        if self._omit is not None:
            set_up_omission(self, self._omit, self._base, trainer, pl_module)
        self._saved = None
        self._is_starting = stage == "fit"
        self._sweeps = 0
        self._has_saved = False
        keep_held_statistics()  # or weight averaging would reset frozen BatchNorms
        if self._upcast and self._is_starting:
            check_can_upcast(trainer, pl_module)
            prepare_upcast(pl_module)  # so that a resume does not round float32 weights
        elif self._upcast and trainer.precision.endswith("mixed") and not is_upcast(pl_module):
            prepare_upcast(pl_module)  # so that a checkpoint is evaluated as it was saved
        if self._driver and self._is_starting:
            self._driver.before_optimizers(pl_module)  # unfreezes all that any stage trains

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # A save before `on_fit_start` may be the first act of a finder.
        if self._is_starting and self._sweeps is not None:
            self._before_sweep(trainer, pl_module, self._sweeps)
        self._has_saved = True
        # Until a resumed run begins to train, the state that it loaded is the one that counts.
        checkpoint[_KEY] = self._saved or freeze_state(pl_module)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Restore the checkpoint's freezes, or keep them for later if `fit` is resuming."""
        refuse_if_incomplete(checkpoint)
        ends_sweep = self._has_saved  # only a finder loads after a save, to undo its sweep
        self._has_saved = False
        if self._is_starting and not ends_sweep:
            self._saved = checkpoint.get(_KEY)  # the optimizers must first be built as they were
        elif _KEY in checkpoint:
            log = _ignore if ends_sweep else rank_zero_info
            restore(pl_module, checkpoint[_KEY], None, log)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._sweeps = None
        if self._omit is not None:
            begin_run(pl_module)  # compares the weights with `base` ahead of the first save
        self._start(trainer, pl_module)
        if not self._saved:  # for the model summary, which comes next
            self._apply(trainer, pl_module)
        if is_a(trainer.strategy, "ModelParallelStrategy"):  # which restores after this hook
            load_all_optimizer_state(trainer.strategy, on=True)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        load_all_optimizer_state(trainer.strategy, on=False)  # any resume has loaded it by now
        # The module's own `on_train_start` comes next, and must not change a resumed run's freezes.
        if self._saved:
            AfterNextCall(pl_module, "on_train_start", self._restore_again).install(pl_module)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._advance(trainer, pl_module)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._advance(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_starting:  # resumed after the epoch's last batch
            self._advance(trainer, pl_module)

    def _before_sweep(self, trainer: Trainer, module: LightningModule, sweeps: int) -> None:
        """Prepare the model for the next of Lightning's finders, if one is still to run.

        A finder runs before `on_fit_start` and with no callbacks. The checkpoint that it saves
        first is the only sign of it that a callback gets. `sweeps` is how many have run so far.
        """
        finders = callbacks_of(trainer, "LearningRateFinder", "BatchSizeFinder")
        if self._driver and sweeps < len(finders):
            self._sweeps = sweeps + 1
            self._driver.start(module, trainer.optimizers)  # unfreezes every stage
            # The rate is for the first stage. The batch size has to suit every stage.
            if is_a(finders[sweeps], "LearningRateFinder"):
                self._apply(trainer, module)
            self._begin_upcast(trainer, module)

    def _start(self, trainer: Trainer, module: LightningModule) -> None:
        """Unfreeze and check every stage. In a resumed run, then restore the saved freezes."""
        if self._driver:
            self._driver.start(module, trainer.optimizers)
        if self._saved:
            schedule = self._driver.schedule if self._driver else None
            restore(module, self._saved, schedule, rank_zero_info)

    def _restore_again(self, module: LightningModule) -> None:
        """Restore the checkpoint's freezes over any that the module's `on_train_start` made.

        This runs straight after that hook, so before any callback acts on the first batch.
        """
        # The override that calls this may have outlived the run that installed it.
        if self._saved and self in module.trainer.callbacks:  # type: ignore[attr-defined]
            self._start(module.trainer, module)

    def _apply(self, trainer: Trainer, module: LightningModule) -> None:
        """Apply the current stage, without the checks and the log line of `_advance`."""
        if self._driver:
            position = self._driver.position(trainer.current_epoch, trainer.global_step)
            self._driver.apply(module, trainer.optimizers, position)

    def _advance(self, trainer: Trainer, module: LightningModule) -> None:
        """Apply the current stage before an epoch or a batch."""
        if self._is_starting:
            self._begin_training(trainer, module)
        elif self._driver:
            self._driver.advance(module, trainer.optimizers, *progress(trainer))

    def _begin_training(self, trainer: Trainer, module: LightningModule) -> None:
        """Apply the run's first stage, now that every hook which prepares the model has run."""
        # The module may have frozen something in `on_train_start`. In a resumed run,
        # `_restore_again` has already dealt with that.
        if not self._saved:
            self._start(trainer, module)
        self._saved = None
        self._is_starting = False
        if self._driver:
            self._driver.advance(module, trainer.optimizers, *progress(trainer))
            self._driver.check_length(module, *length_of_run(trainer))  # may warn of a short run
        self._begin_upcast(trainer, module)

    def _begin_upcast(self, trainer: Trainer, module: LightningModule) -> None:
        """Under `upcast=True`, put what trains in float32, and warn if autocast is missing."""
        if self._upcast:
            is_mixed = trainer.precision.endswith("mixed")
            missing_setting = None if is_mixed else "precision='bf16-mixed' or '16-mixed'"
            begin_upcast(module, missing_setting)


def _ignore(line: str) -> None:
    """Log nothing."""
