"""Stages and saved freezes for Lightning's `Trainer`. Needs the `lightning` extra.

Lightning saves no `requires_grad` flags, and builds its optimizers only once. `FreezeCallback`
stores the freezes in each checkpoint, and sees to it that the optimizers serve every stage.

A *finder* is Lightning's `LearningRateFinder` or `BatchSizeFinder`, and its *sweep* is the trial
run in which it tries out values. A finder saves a checkpoint before its sweep, and loads that
checkpoint afterwards to undo the sweep. The callback's hooks usually run in this order:

1. `setup`, and then `on_load_checkpoint` if the run resumes.
2. `on_save_checkpoint` and `on_load_checkpoint` for each finder.
3. `on_fit_start` and `on_train_start`.
4. The hooks of the first epoch or batch, which call `_begin_training`.
"""

from pathlib import Path
from typing import Any, Literal

from ._checkpoints.freeze_state import freeze_state
from ._checkpoints.omit import checked_base, checked_omit
from ._errors import FreezableError, check_type, listing
from ._integrations.lightning.averaging import (
    check_can_upcast,
    epoch_and_step_for_schedule,
    protect_held_statistics_globally,
)
from ._integrations.lightning.checkpoints import (
    install_omitting_hooks,
    note_which_weights_base_has,
    refuse_if_omitted_weights_are_missing,
)
from ._integrations.lightning.sharded import patch_optimizer_loading, unpatch_optimizer_loading
from ._integrations.lightning.trainer import callbacks_of, length_of_run
from ._memory.precision.upcast import is_prepared_for_upcast, prepare_for_upcast
from ._schedules.driver import Driver, make_schedule, needs_extra, options_given
from ._schedules.restore import restore_freeze_state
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
_FREEZE_STATE_KEY = "freezable"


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
    #: How many finders have begun their sweep. `on_fit_start` sets this to None, since no finder
    #: runs after that hook.
    _sweeps: int | None = None
    #: Whether `on_save_checkpoint` has run since the latest `setup` or `on_load_checkpoint`.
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
        self._omit = checked_omit(omit)
        self._base = checked_base(base, self._omit)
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

    @property
    def _is_resuming(self) -> bool:
        """Whether `fit` has loaded a checkpoint with a freeze state, and has yet to train."""
        return bool(self._saved)

    @property
    def _is_time_for_finders(self) -> bool:
        """Whether a `fit` is past `setup` but not `on_fit_start`, which is when finders run."""
        has_on_fit_start_run = self._sweeps is None
        return self._is_starting and not has_on_fit_start_run

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Prepare the model before its optimizers are built and a checkpoint is loaded."""
        is_fit = stage == "fit"
        if self._omit is not None:
            # Have saves leave out the unchanged weights, and have loads put them back.
            install_omitting_hooks(self, self._omit, self._base, trainer, pl_module)
        self._reset_for_new_run(is_fit=is_fit)
        # `StochasticWeightAveraging` resets every BatchNorm. Undo that for the frozen ones.
        protect_held_statistics_globally()
        if self._upcast:
            _prepare_to_load_float32(trainer, pl_module, is_fit=is_fit)
        if self._driver and is_fit:
            self._driver.unfreeze_all_stages_for_optimizers(pl_module)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Store the freezes in the checkpoint.

        A finder saves a checkpoint just before its sweep, and a callback gets no other sign of the
        finder. So during a finder's save, this first gives the model the freezes for the sweep.
        """
        if self._is_time_for_finders:
            self._prepare_for_next_finder(trainer, pl_module)
        self._has_saved = True  # `on_load_checkpoint` needs this to recognise a finder's load
        if self._is_resuming:  # the model may not have the freezes of the loaded checkpoint yet
            freezes_to_resume = self._saved
            checkpoint[_FREEZE_STATE_KEY] = freezes_to_resume
        else:
            checkpoint[_FREEZE_STATE_KEY] = freeze_state(pl_module)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Restore the checkpoint's freezes, or keep them for later if `fit` is resuming."""
        refuse_if_omitted_weights_are_missing(checkpoint)
        # Each `fit`, `test` and so on clears `_has_saved` in `setup`, and loads its `ckpt_path`
        # before it saves anything. Within one such call, only a finder loads after a save.
        is_finder_undoing_sweep = self._has_saved
        self._has_saved = False
        resumes_fit = self._is_starting and not is_finder_undoing_sweep
        if resumes_fit:
            # Keep the freezes for later. Lightning usually builds the optimizers after this hook,
            # and they need every stage unfrozen, as it was when the saved run built its own.
            self._saved = checkpoint.get(_FREEZE_STATE_KEY)
        elif _FREEZE_STATE_KEY in checkpoint:
            # This is a finder's load, or the load of an evaluation or prediction. Some stages may
            # be frozen here, so pass no schedule: given one, the restore needs them all unfrozen.
            log = _log_nothing if is_finder_undoing_sweep else rank_zero_info
            restore_freeze_state(pl_module, checkpoint[_FREEZE_STATE_KEY], schedule=None, log=log)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Check the stages, and give the model the freezes that its summary should show."""
        self._sweeps = None  # no finder runs from here on
        if self._omit is not None:
            # Search the file in `base=` for the weights to omit now, and not during the first save.
            note_which_weights_base_has(pl_module)
        self._unfreeze_and_check_stages(trainer, pl_module)
        if self._is_resuming:
            self._restore_resumed_freezes(pl_module)
        else:
            self._apply_stage_quietly(trainer, pl_module)
        # `ModelParallelStrategy` loads the checkpoint after this hook, and loads optimizer state
        # only for what trains at that time. The patch makes it load all the state that was saved.
        if is_a(trainer.strategy, "ModelParallelStrategy"):
            patch_optimizer_loading(trainer.strategy)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Any checkpoint has been loaded by now, so remove the patch that `on_fit_start` may add.
        unpatch_optimizer_loading(trainer.strategy)
        # The module's own `on_train_start` runs next, and may freeze something. In a resumed run,
        # restore the checkpoint's freezes again as soon as that method returns.
        if self._is_resuming:
            override = AfterNextCall(pl_module, "on_train_start", self._overrule_module_freezes)
            override.install(pl_module)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._before_epoch_or_batch(trainer, pl_module)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._before_epoch_or_batch(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_starting:  # the run has resumed after the epoch's last batch
            self._begin_training(trainer, pl_module)

    def _reset_for_new_run(self, *, is_fit: bool) -> None:
        """Forget what an earlier `fit`, evaluation or prediction has left in this callback."""
        self._saved = None
        self._is_starting = is_fit
        self._sweeps = 0
        self._has_saved = False

    def _prepare_for_next_finder(self, trainer: Trainer, module: LightningModule) -> None:
        """Prepare the model for the next of Lightning's finders, if one is still to run.

        A finder switches the callbacks off during its sweep, so no stage would be applied there.
        """
        assert self._sweeps is not None
        finders = callbacks_of(trainer, "LearningRateFinder", "BatchSizeFinder")
        if not self._driver or self._sweeps >= len(finders):
            return
        next_finder = finders[self._sweeps]
        self._sweeps += 1
        self._unfreeze_and_check_stages(trainer, module)
        # A learning rate has to suit the first stage. A batch size has to suit every stage, so for
        # a `BatchSizeFinder` all that any stage trains stays unfrozen.
        if is_a(next_finder, "LearningRateFinder"):
            self._apply_stage_quietly(trainer, module)
        if self._upcast:
            _upcast_what_trains(trainer, module)

    def _unfreeze_and_check_stages(self, trainer: Trainer, module: LightningModule) -> None:
        """Unfreeze all that any stage trains, and raise if the optimizers lack some of it."""
        if self._driver:
            self._driver.unfreeze_and_check_stages(module, trainer.optimizers)

    def _restore_resumed_freezes(self, module: LightningModule) -> None:
        """Give the model the freezes of the checkpoint that `fit` resumes from."""
        assert self._saved is not None
        schedule = self._driver.schedule if self._driver else None
        restore_freeze_state(module, self._saved, schedule, rank_zero_info)

    def _overrule_module_freezes(self, module: LightningModule) -> None:
        """Restore the checkpoint's freezes over any that the module's `on_train_start` made.

        This runs straight after the module's `on_train_start`, so before any callback acts on the
        first batch. It first unfreezes and checks all stages, since `restore_freeze_state` expects
        them to be unfrozen.
        """
        # If a run fails before the module's `on_train_start`, the override that calls this stays on
        # the module. It then fires in the next run, which may not resume or may lack this callback.
        if self._is_resuming and self in module.trainer.callbacks:  # type: ignore[attr-defined]
            self._unfreeze_and_check_stages(module.trainer, module)
            self._restore_resumed_freezes(module)

    def _apply_stage_quietly(self, trainer: Trainer, module: LightningModule) -> None:
        """Apply the current stage, without checking or logging it."""
        if self._driver:
            position = self._driver.position(trainer.current_epoch, trainer.global_step)
            self._driver.apply(module, trainer.optimizers, position)

    def _apply_stage(self, trainer: Trainer, module: LightningModule) -> None:
        """Apply the current stage. If it is a new one, check it and log it."""
        if self._driver:
            # These are the trainer's own counts, except in the last epoch that
            # `StochasticWeightAveraging` adds, where no new stage should begin.
            epoch, step = epoch_and_step_for_schedule(trainer)
            self._driver.advance(module, trainer.optimizers, epoch, step)

    def _before_epoch_or_batch(self, trainer: Trainer, module: LightningModule) -> None:
        if self._is_starting:
            self._begin_training(trainer, module)
        else:
            self._apply_stage(trainer, module)

    def _begin_training(self, trainer: Trainer, module: LightningModule) -> None:
        """Apply the stage in which this run starts, and upcast what trains if `upcast=True`.

        Every hook that prepares the model has run by now. This also warns if the run is too short
        for its stages.
        """
        # Check the stages again, since the module's `on_train_start` may have frozen something
        # after our check in `on_fit_start`. In a resumed run, `_overrule_module_freezes` has made
        # the second check already.
        if not self._is_resuming:
            self._unfreeze_and_check_stages(trainer, module)
        self._stop_starting_and_resuming()
        self._apply_stage(trainer, module)
        if self._driver:
            epochs, steps = length_of_run(trainer)
            self._driver.warn_if_run_is_too_short(module, epochs, steps)
        if self._upcast:
            _upcast_what_trains(trainer, module)

    def _stop_starting_and_resuming(self) -> None:
        """Make `_is_resuming` and `_is_starting` false, since training is now under way."""
        self._saved = None
        self._is_starting = False


def _prepare_to_load_float32(trainer: Trainer, module: LightningModule, *, is_fit: bool) -> None:
    """Under `upcast=True`, keep a checkpoint's float32 weights from being rounded as they load.

    A half-precision model that keeps those weights in float32 can run only under autocast. So an
    evaluation or prediction without autocast lets the weights be rounded.
    """
    if is_fit:
        check_can_upcast(trainer, module)
        prepare_for_upcast(module)
    elif _has_autocast(trainer) and not is_prepared_for_upcast(module):
        # A model that is prepared already, as after a `fit`, is left alone. Preparing it again
        # would stop `unfreeze` from upcasting parameters until the next `fit` begins to train.
        prepare_for_upcast(module)


def _upcast_what_trains(trainer: Trainer, module: LightningModule) -> None:
    """Put what trains in float32, and warn if the model then needs autocast and has none."""
    if _has_autocast(trainer):
        begin_upcast(module, missing_setting=None)
    else:
        begin_upcast(module, missing_setting="precision='bf16-mixed' or '16-mixed'")


def _has_autocast(trainer: Trainer) -> bool:
    return trainer.precision.endswith("mixed")


def _log_nothing(line: str) -> None:
    pass
