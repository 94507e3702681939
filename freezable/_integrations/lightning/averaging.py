"""Lightning's callbacks that average weights, and what they would do to a frozen model.

They copy the model before training, in whatever precision it has then. `StochasticWeightAveraging`
also adds a last epoch, in which it resets every BatchNorm and gathers the statistics again. A held
BatchNorm gathers nothing, so it would be left with a mean of 0 and a variance of 1.

A *held* module is one that a freeze keeps in eval mode, whatever `train()` asks for.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..._core.eval_mode.hold import is_held
from ..._core.listeners import Change, listener, on_first_use
from ..._errors import FreezableError
from ..._torch.hooks import Handle, add_global_hook
from ..._torch.tensors import HALF
from ..._torch.tree import own_buffers, without_none
from .trainer import callbacks_of, is_imported

#: Whether `_undo_reset` is registered. It then stays for the life of the process.
_is_watching_buffers = False
#: For each held module that may be in the middle of a reset, its buffers from before.
_statistics: WeakKeyDictionary[nn.Module, dict[str, Tensor]] = WeakKeyDictionary()


def check_can_upcast(trainer: Any, module: nn.Module) -> None:
    """Raise if the trainer's precision, or weight averaging, would undo `upcast=True`."""
    if trainer.precision in ("16-true", "bf16-true"):
        mixed = trainer.precision.replace("true", "mixed")
        raise FreezableError(
            f"precision={trainer.precision!r} would undo upcast=True. Build the model in half "
            f"precision, and pass precision={mixed!r}."
        )
    averagers = callbacks_of(trainer, "WeightAveraging", "StochasticWeightAveraging")
    if averagers and any(param.dtype in HALF for param in module.parameters()):
        raise FreezableError(
            f"{type(averagers[0]).__name__} copies the model before upcast=True acts, so it would "
            "average in half precision and lose what was learned. Drop upcast=True. Build the "
            "model in float32, or before fit() call float() on all that any stage trains."
        )


def progress(trainer: Any) -> tuple[int, int]:
    """The epoch and the step by which a schedule picks its stage.

    In the epoch that weight averaging adds, both are one less, so that no new stage begins there.
    """
    averagers = callbacks_of(trainer, "StochasticWeightAveraging")
    epoch = trainer.current_epoch
    step = trainer.global_step
    is_added_epoch = any(epoch > averager.swa_end for averager in averagers)
    if is_added_epoch:
        return max(epoch - 1, 0), max(step - 1, 0)
    return epoch, step


def keep_held_statistics(change: Change | None = None) -> None:
    """From now on, undo the reset of any held BatchNorm, if the program uses Lightning.

    `change` is ignored. It is there so that this function can be a listener.
    """
    global _is_watching_buffers
    if not _is_watching_buffers and is_imported():
        _is_watching_buffers = True
        add_global_hook("buffer", Handle(), _undo_reset)


listener(keep_held_statistics)
on_first_use(keep_held_statistics)  # a spawned process only unpickles its freezes


def _undo_reset(module: nn.Module, name: str, new: Tensor | None) -> Tensor | None:
    """See each assignment of a buffer, and put back a held module's statistics after a reset.

    `StochasticWeightAveraging` assigns a mean and a variance, sets `momentum` to None, and then
    runs `num_batches_tracked *= 0`. So the buffers are copied at the first of those steps, and put
    back at the last. A tensor that this hook returns is assigned in place of `new`.
    """
    if torch.compiler.is_compiling() or not is_held(module):
        return None
    buffers = own_buffers(module)
    if name == "running_mean":
        _statistics[module] = {key: old.clone() for key, old in without_none(buffers).items()}
    if name != "num_batches_tracked":
        return None

    before = _statistics.pop(module, None)
    if not before:
        return None
    # `*= 0` assigns the same tensor again.
    is_reset = new is buffers[name] and vars(module).get("momentum", 0) is None
    if not is_reset:
        return None
    buffers.update(before)
    return before[name]
