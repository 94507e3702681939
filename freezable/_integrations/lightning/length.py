"""How many epochs and steps a run of Lightning's `Trainer` will take, as its callback counts."""

import math
from typing import Any


def length_of_run(trainer: Any) -> tuple[float, float]:
    """The epochs and the steps, each of which is infinite if it is not known."""
    if trainer.fast_dev_run:
        return math.inf, math.inf
    epochs, steps = _limit(trainer.max_epochs), _limit(trainer.max_steps)
    batches = trainer.num_training_batches
    if not 0 < batches < math.inf:
        return epochs, steps
    if not trainer.lightning_module.automatic_optimization:
        return epochs, steps  # `global_step` counts each `step()`, and a batch may have many
    steps_per_epoch = math.ceil(batches / trainer.accumulate_grad_batches)
    steps = min(steps, epochs * steps_per_epoch)
    if steps < math.inf:
        epochs = math.ceil(steps / steps_per_epoch)
    return epochs, steps


def _limit(value: int | None) -> float:
    return math.inf if value is None or value < 0 else value
