"""What the callback for Lightning has to know about Lightning's own callbacks.

Classes go by their names, since `pytorch_lightning` has a copy of each.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from torch import Tensor, nn

from .._errors import FreezableError
from .._model._tree import saved_buffers
from .._modes import statistics_of
from .._precision import HALF
from .._state._hold import is_held

#: Modules with the name and a copy of one of their buffers.
Statistics: TypeAlias = Sequence[tuple[nn.Module, str, Tensor]]


def is_a(value: object, *names: str) -> bool:
    return any(base.__name__ in names for base in type(value).__mro__)


def callbacks_of(trainer: Any, *names: str) -> list[Any]:
    return [callback for callback in trainer.callbacks if is_a(callback, *names)]


def check_can_upcast(trainer: Any, module: nn.Module) -> None:
    if trainer.precision in ("16-true", "bf16-true"):
        raise FreezableError(
            f"precision={trainer.precision!r} would undo upcast=True. Build the model in half "
            f"precision, and pass precision={trainer.precision[:-4] + 'mixed'!r}."
        )
    averagers = callbacks_of(trainer, "WeightAveraging", "StochasticWeightAveraging")
    if averagers and any(param.dtype in HALF for param in module.parameters()):
        raise FreezableError(
            f"{type(averagers[0]).__name__} copies the model before upcast=True acts, so it would "
            "average in half precision and lose what was learned. Drop upcast=True. Build the "
            "model in float32, or before fit() call float() on all that any stage trains."
        )


def is_averaging_epoch(trainer: Any, ahead: int = 0) -> bool:
    """Whether this is the epoch that weight averaging adds to gather the statistics anew."""
    averagers = callbacks_of(trainer, "StochasticWeightAveraging")
    return any(trainer.current_epoch + ahead > averager.swa_end for averager in averagers)


def progress(trainer: Any) -> tuple[int, int]:
    """The epoch and the step. No stage begins in the averaging epoch, since nothing trains."""
    back = int(is_averaging_epoch(trainer))
    return max(trainer.current_epoch - back, 0), max(trainer.global_step - back, 0)


def copy_statistics(trainer: Any, module: nn.Module) -> Statistics:
    """Copy the running statistics if the averaging epoch, which resets them all, may come next."""
    parts = filter(statistics_of, module.modules()) if is_averaging_epoch(trainer, 1) else ()
    return [(part, name, b.clone()) for part in parts for name, b in saved_buffers(part).items()]


def restore_statistics(copies: Statistics) -> None:
    """Put back those of held modules, which gather no new ones."""
    for part, name, copy in copies:
        if is_held(part):
            part.get_buffer(name).copy_(copy)
