"""Stages for Hugging Face's `Trainer`. Needs the `transformers` extra."""

from typing import Any, Literal

from ._schedule import Driver, FreezeSchedule, Stages, make_schedule, needs_extra
from ._select import Selector

with needs_extra("transformers"):
    from transformers import TrainerCallback, TrainerState, logging

__all__ = ["FreezeCallback"]

# Under this name it follows `TrainingArguments.log_level`, and is quiet on the other ranks.
_logger = logging.get_logger("transformers.freezable")


class FreezeCallback(TrainerCallback):
    """Train in stages. Pass it in `Trainer(callbacks=[...])`.

    >>> from freezable.transformers import FreezeCallback
    >>> callback = FreezeCallback({0: "classifier", 500: "*"}, unit="step")

    All that any stage trains is released until training begins, so the optimizer that `Trainer`
    builds serves every stage. A parameter that is in no optimizer is refused. Each change is
    logged at the level "info".

    Args:
        stages: A `FreezeSchedule`, or its `stages`.
        unit: Whether the stages count epochs or optimizer steps.
        exclude: What stays frozen in every stage.
        eval: What to hold in eval mode while it is frozen, as in `train_only`.
        partial: With False, each stage trains whatever had stopped it, as in `train_only`.
    """

    def __init__(
        self,
        stages: FreezeSchedule | Stages,
        *,
        unit: Literal["epoch", "step"],
        exclude: Selector | None = (),
        eval: bool | Selector = True,
        partial: bool = True,
    ) -> None:
        self._driver = Driver(make_schedule(stages, exclude, eval, partial), unit, _logger.info)
        self._epoch = 0  # `state.epoch` lags after an epoch that has ended early

    def on_init_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self._driver.before_optimizers(kwargs["model"])

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self._epoch = int(state.epoch or 0)
        self._driver.start(kwargs["model"], [kwargs["optimizer"]])
        self.on_step_begin(args, state, control, **kwargs)

    def on_step_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self._driver.advance(kwargs["model"], [kwargs["optimizer"]], self._epoch, state.global_step)

    def on_epoch_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self._epoch += 1
