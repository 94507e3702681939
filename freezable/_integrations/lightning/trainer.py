"""What the other files have to know of Lightning's `Trainer`, without importing it."""

import math
import sys
from typing import Any

from ..._core.eval_mode.policies import register_surveyed
from ..._torch.extension_points import is_a
from ..._torch.private.modules import add_wrapper

register_surveyed("lightning", "pytorch_lightning")
add_wrapper("lightning", "_FabricModule", "_forward_module")
add_wrapper("lightning_fabric", "_FabricModule", "_forward_module")


def is_lightning_imported() -> bool:
    """Whether the program has imported Lightning, under either of its names."""
    return "lightning" in sys.modules or "pytorch_lightning" in sys.modules


def callbacks_of(trainer: Any, *class_names: str) -> list[Any]:
    """The trainer's callbacks that are instances of one of these classes."""
    return [callback for callback in trainer.callbacks if is_a(callback, *class_names)]


def length_of_run(trainer: Any) -> tuple[float, float]:
    """The most epochs and the most steps that the run can take. Infinity means no known limit.

    The caller uses these to warn if the run is too short for a schedule. A `fast_dev_run` is short
    on purpose, so it counts as having no limits.
    """
    if trainer.fast_dev_run:
        return math.inf, math.inf
    epochs = _limit_or_infinity(trainer.max_epochs)
    steps = _limit_or_infinity(trainer.max_steps)
    batches = trainer.num_training_batches
    if not 0 < batches < math.inf:  # the length of an epoch is unknown
        return epochs, steps
    # Under manual optimisation, a batch may call `optimizer.step()` any number of times, and
    # Lightning counts each call as a step. So the number of steps in an epoch is unknown.
    if not trainer.lightning_module.automatic_optimization:
        return epochs, steps
    # The run ends at whichever limit comes first. Express that end in both steps and epochs.
    steps_per_epoch = math.ceil(batches / trainer.accumulate_grad_batches)
    steps = min(steps, epochs * steps_per_epoch)
    if steps < math.inf:
        epochs = math.ceil(steps / steps_per_epoch)
    return epochs, steps


def _limit_or_infinity(value: int | None) -> float:
    """The limit as a number. Lightning writes "no limit" as None or -1, which gives infinity."""
    return math.inf if value is None or value < 0 else value
