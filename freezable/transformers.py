"""Stages for Hugging Face's `Trainer`, and a shorter backward pass. Needs `transformers`.

`Trainer` builds its optimizer once, from the parameters that require a gradient. `FreezeCallback`
sees to it that this optimizer serves every stage. Activation checkpointing sends the backward pass
through frozen lower layers, and `trim_backward` keeps it out of them.
"""

import math
import os
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ._checkpoints.omit import checked_base, checked_omit
from ._errors import FreezableError, check_type
from ._integrations.peft import saving as _peft
from ._integrations.transformers import backward as _transformers_backward
from ._integrations.transformers import checkpoints as _transformers_checkpoints
from ._memory.precision.upcast import prepare_for_upcast
from ._schedules.driver import Driver, make_schedule, needs_extra
from ._schedules.rotation import Rotation
from ._schedules.stages import FreezeSchedule, Stages
from ._schedules.upcast import (
    begin_upcast,
    generate_under_autocast,
    prepare_upcast_or_refuse_resume,
)
from ._selectors import Selector
from ._torch.hooks import Handle
from ._torch.tree import unwrap

with needs_extra("transformers"):
    from transformers import TrainerCallback, TrainerState, logging
    from transformers.trainer_utils import has_length

__all__ = ["FreezeCallback", "trim_backward"]

# A logger with this name follows `TrainingArguments.log_level`, and is quiet on the other ranks.
_logger = logging.get_logger("transformers.freezable")
#: For each callback that is training, the handle of its `trim_backward`. It is not kept in the
#: callback, which must pickle.
_trims: WeakKeyDictionary[object, Handle] = WeakKeyDictionary()


def trim_backward(model: nn.Module) -> Handle:
    """End a Hugging Face model's backward pass at the first thing that trains.

    >>> import freezable, torch, transformers
    >>> from freezable.transformers import trim_backward
    >>> config = transformers.GPT2Config(n_layer=4, n_embd=8, n_head=2)
    >>> gpt = freezable.train_only(transformers.GPT2Model(config), "h[-1]")
    >>> gpt.enable_input_require_grads()  # as activation checkpointing does
    >>> with trim_backward(gpt):
    ...     output = gpt(torch.tensor([[1, 2]]), output_hidden_states=True)
    >>> loss, states = output.last_hidden_state.sum(), output.hidden_states[:-1]
    >>> [grad is not None for grad in torch.autograd.grad(loss, states, allow_unused=True)]
    [False, False, False, True]

    Checkpointing and `enable_input_require_grads()` make the embeddings' output require a
    gradient, so that every frozen layer is recomputed and runs backward for nothing. After this
    call, the frozen lower layers run without a graph. Their output still requires a gradient,
    since a reentrant checkpoint in the next layer needs such an input.

    Checkpointing may be switched on before this call or later. Each forward pass checks anew which
    parameters are frozen. Every parameter's gradient is bit for bit the same as without this call,
    and inputs of your own that require a gradient still get it.

    Copies of the model are not trimmed, and neither is compiled code. Before transformers 5.23, a
    layer that is checkpointed with `use_reentrant=True` is not trimmed either.

    Args:
        model: A model of transformers, or any module that contains one, such as peft's.

    Returns:
        A handle. Its `remove()`, or the end of its `with` block, restores the model. Forward
        passes that have already run can still be differentiated.

    Raises:
        FreezableError: If the module contains no model of transformers.
    """
    return _transformers_backward.trim_backward(model)


class FreezeCallback(TrainerCallback):
    """Train in stages. Pass it in `Trainer(callbacks=[...])`.

    >>> from freezable.transformers import FreezeCallback
    >>> callback = FreezeCallback({0: "classifier", 500: "*"}, unit="step")

    Until training begins, every parameter that any stage trains is unfrozen, so the optimizer that
    `Trainer` builds serves all stages. It is an error if the optimizer lacks one. Each change of
    stage is logged at the level "info". On a peft model, base weights that a stage trains are
    saved beside the adapters.

    Args:
        stages: A `FreezeSchedule` or its `stages`, or a `Rotation`.
        unit: Whether the stages count epochs or optimizer steps.
        exclude: What stays frozen in every stage.
        eval: Which frozen modules to keep in eval mode. `freeze` explains the default, None.
        partial: With False, what a stage selects trains even if it was switched off by hand or
            frozen by another call. See `train_only`.
        upcast: Whether to keep what trains in float32, as `upcast_trainable` does, from the first
            stage on. It needs `bf16=True` or `fp16=True`. Nothing is rounded back at the end.
        trim_backward: Whether to apply `trim_backward` to the model while it trains.
        omit: What checkpoints leave out for as long as it has not changed, usually "*". Whatever
            of that is not in `base` is written once, to a shared file in `output_dir`.
            `load_weights` reads such checkpoints, and `save_model()` still writes the whole model.
        base: The path of weights that you keep, in any form that `load_weights` reads. By default
            it is the files that `from_pretrained` read, unless they lie in `output_dir`.
    """

    _trim_backward = True  # for a callback that an earlier release has pickled
    _upcast = False
    _omit: Selector | None = None
    _base: str | None = None

    def __init__(
        self,
        stages: FreezeSchedule | Rotation | Stages,
        *,
        unit: Literal["epoch", "step"],
        exclude: Selector | None = (),
        eval: bool | Selector | None = None,
        partial: bool = True,
        upcast: bool = False,
        trim_backward: bool = True,
        omit: Selector | None = (),
        base: str | os.PathLike[str] | None = None,
    ) -> None:
        self._omit = checked_omit(omit)
        self._base = checked_base(base, self._omit)
        check_type("upcast", upcast, bool)
        self._upcast = upcast
        check_type("trim_backward", trim_backward, bool)
        self._trim_backward = trim_backward
        schedule = make_schedule(stages, exclude, eval, partial)
        self._driver = Driver(schedule, unit, _logger.info)
        self._epoch = 0  # `state.epoch` lags after an epoch that has ended early

    def on_init_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        """Prepare the model before the optimizer is built and a checkpoint is loaded."""
        model = kwargs["model"]
        if self._upcast:
            prepare_for_upcast(model)  # so that a resume does not round float32 weights
        inner = unwrap(model)  # without a wrapper such as that of `torch.compile`
        is_peft = _peft.saves_only_adapters(inner)
        # peft saves only adapters, so we have to save any other weights that a stage trains. That
        # is not needed under FSDP or DeepSpeed, which do the saving themselves.
        if is_peft and not _transformers_checkpoints.is_sharded(model, args):
            self._unfreeze_stages_of_peft_model(inner, args, state)
        else:
            self._driver.unfreeze_all_stages_for_optimizers(model)
        # A peft model needs no hooks for `omit=`, since its checkpoints already leave out the base
        # weights that have not changed.
        if self._omit is not None and not is_peft:
            _transformers_checkpoints.install_omitting_hooks(
                self, self._omit, self._base, model, args
            )

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        """Check the stages, and apply the one in which this run starts or resumes."""
        model = kwargs["model"]
        is_resumed = state.global_step > 0
        self._catch_up_on_peft_model(unwrap(model), args, state)
        self._locate_weights_to_leave_out(unwrap(model), args, state, control)

        self._epoch = int(state.epoch or 0)
        if is_resumed and self._driver.counts_epochs:
            self._epoch = _epoch_on_resume(args, state, kwargs["train_dataloader"])

        if self._upcast:
            # This raises if a resume has already rounded the checkpoint's float32 weights.
            prepare_upcast_or_refuse_resume(model, is_resumed)
        self._apply_first_stage(args, state, control, **kwargs)
        if self._upcast:
            _upcast_what_trains(model, args)
        self._restart_trimming(model)

    def on_step_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self._driver.advance(kwargs["model"], [kwargs["optimizer"]], self._epoch, state.global_step)

    def on_epoch_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self._epoch += 1

    def on_save(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        """Under `omit=`, take the omitted weights out of a checkpoint that was saved whole."""
        if self._omit is not None:
            _transformers_checkpoints.shrink_last_checkpoint_unless_pretrained(kwargs["model"])

    def on_train_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self._stop_trimming()

    def _catch_up_on_peft_model(self, model: nn.Module, args: Any, state: TrainerState) -> None:
        """Prepare a peft model as `on_init_end` does, if that hook has not seen the model.

        `on_init_end` misses the model if the user has called `trainer.add_callback`, or if
        `Trainer` has built a new model from `model_init`.
        """
        if not _peft.saves_only_adapters(model):
            return
        if _transformers_checkpoints.is_sharded(model, args):  # FSDP or DeepSpeed does the saving
            return
        if not _peft.is_saving_set_up(model):
            self._unfreeze_stages_of_peft_model(model, args, state)

    def _locate_weights_to_leave_out(
        self, model: nn.Module, args: Any, state: TrainerState, control: Any
    ) -> None:
        """Find out which weights are in files already, so that checkpoints can leave them out."""
        if _peft.saves_only_adapters(model):
            _peft.note_which_weights_pretrained_files_have(model)
        elif self._omit is not None:
            # Search the files of `base=` or `from_pretrained`. The call also remembers `args`,
            # `state` and `control`. Our saving hook reads them to tell a checkpoint, which omits
            # weights, from `save_model()`, which writes the whole model.
            _transformers_checkpoints.search_base_and_watch_run(self, model, args, state, control)

    def _unfreeze_stages_of_peft_model(
        self, model: nn.Module, args: Any, state: TrainerState
    ) -> None:
        """Unfreeze all that any stage trains, and have it saved even if it is in no adapter."""
        options = _peft.SaveOptions(args, base=self._base, has_omit=self._omit is not None)
        # Unfreezing a base weight would warn that peft does not save it, though here it is saved.
        _peft.silence_warning_of_unsaved_weights(model)
        self._driver.unfreeze_all_stages_for_optimizers(model)
        _peft.save_base_weights_with_adapters(model, options, is_resumed=state.global_step > 0)

    def _apply_first_stage(
        self, args: Any, state: TrainerState, control: Any, **kwargs: Any
    ) -> None:
        """Check that the optimizer serves every stage, and then apply the run's first stage.

        This also warns if the run is too short for a `Rotation`.
        """
        model = kwargs["model"]
        # Unfreeze what any stage trains, and raise if the optimizer lacks one of those parameters.
        self._driver.unfreeze_and_check_stages(model, [kwargs["optimizer"]])
        self.on_step_begin(args, state, control, **kwargs)  # applies the stage for this step
        self._driver.warn_if_run_is_too_short(model, state.num_train_epochs, state.max_steps)

    def _restart_trimming(self, model: nn.Module) -> None:
        """Apply `trim_backward` for this run, if it is asked for and suits the model."""
        self._stop_trimming()  # an earlier run that ended with an exception had no `on_train_end`
        if self._trim_backward and _transformers_backward.can_trim_backward(model):
            _trims[self] = trim_backward(model)

    def _stop_trimming(self) -> None:
        handle = _trims.pop(self, None)
        if handle:
            handle.remove()


def _epoch_on_resume(args: Any, state: TrainerState, dataloader: Any) -> int:
    """Work out the epoch from the step, as `Trainer` does, which ignores the saved epoch."""
    if not has_length(dataloader):
        raise FreezableError(
            "Trainer loses count of the epochs when it resumes on data that has no length, so "
            "this run would be in another stage than the one that was saved. Use unit='step'."
        )
    steps_per_epoch: int = math.ceil(len(dataloader) / args.gradient_accumulation_steps)
    return state.global_step // max(steps_per_epoch, 1)


def _upcast_what_trains(model: nn.Module, args: Any) -> None:
    """Put what trains in float32. Warn if the model then needs autocast, and autocast is off."""
    autocast_dtype = _autocast_dtype(args)
    if autocast_dtype is None:
        # This upcasts. If the dtypes are then mixed, it warns the user to pass `missing_setting`.
        begin_upcast(model, missing_setting="bf16=True or fp16=True")
        return
    upcast_handle = begin_upcast(model, missing_setting=None)
    if getattr(args, "predict_with_generate", False):
        # `Trainer`'s autocast covers only `forward`. Cover `generate` too, while the upcast lasts.
        generate_under_autocast(model, upcast_handle, args.device.type, autocast_dtype)


def _autocast_dtype(args: Any) -> torch.dtype | None:
    """The dtype of `Trainer`'s autocast, or None if autocast is off."""
    if args.fp16:
        return torch.float16
    if args.bf16:
        return torch.bfloat16
    # `accelerate launch` can switch autocast on without the arguments saying so.
    launched_with = os.environ.get("ACCELERATE_MIXED_PRECISION", "")
    return {"fp16": torch.float16, "bf16": torch.bfloat16}.get(launched_with)
