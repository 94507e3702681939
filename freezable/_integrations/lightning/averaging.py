"""Lightning's callbacks that average weights, and what they would do to a frozen model.

These callbacks copy the model before training, in whatever precision the model has then.
`StochasticWeightAveraging` also adds a last epoch, in which it resets every BatchNorm and gathers
the statistics again. A held BatchNorm gathers nothing, so it would be left with a mean of 0 and a
variance of 1.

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
from .trainer import callbacks_of, is_lightning_imported

#: Whether `_on_buffer_assigned` is registered. The hook then stays for the life of the process.
_is_watching_buffers = False
#: For each held module that may be in the middle of a reset, its buffers from before.
_buffers_before_reset: WeakKeyDictionary[nn.Module, dict[str, Tensor]] = WeakKeyDictionary()


def check_can_upcast(trainer: Any, module: nn.Module) -> None:
    """Raise if the trainer's precision, or weight averaging, would undo `upcast=True`.

    With that option, our callback keeps what trains in float32, in a half-precision model.
    """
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


def epoch_and_step_for_schedule(trainer: Any) -> tuple[int, int]:
    """The epoch and the step by which a schedule picks its stage.

    `StochasticWeightAveraging` adds a last epoch that only gathers statistics. No new stage should
    begin there, so in that epoch this returns the last epoch and the last step that trained.
    """
    averagers = callbacks_of(trainer, "StochasticWeightAveraging")
    epoch = trainer.current_epoch
    step = trainer.global_step
    is_added_epoch = any(epoch > averager.swa_end for averager in averagers)
    if is_added_epoch:
        return max(epoch - 1, 0), max(step - 1, 0)
    return epoch, step


# The decorator runs this when the process first freezes anything or unpickles a frozen model. A
# spawned worker may only unpickle one, and then `_protect_after_change` would never run.
@on_first_use
def protect_held_statistics_globally() -> None:
    """From now on, undo the reset of any held BatchNorm, if the program uses Lightning."""
    global _is_watching_buffers
    if _is_watching_buffers or not is_lightning_imported():
        return
    _is_watching_buffers = True
    never_removed = Handle()
    add_global_hook("buffer", never_removed, _on_buffer_assigned)


@listener
def _protect_after_change(change: Change) -> None:
    """Install the protection after each freeze, unless it is installed already.

    A program may import Lightning after its first freeze, so one attempt is not enough.
    """
    protect_held_statistics_globally()


def _on_buffer_assigned(module: nn.Module, name: str, new: Tensor | None) -> Tensor | None:
    """Put back a held module's statistics when `StochasticWeightAveraging` has reset them.

    That callback assigns `running_mean` and `running_var`, sets `momentum` to None, and then runs
    `num_batches_tracked *= 0`. torch calls this hook before each assignment of a buffer. If the
    hook returns a tensor, torch assigns the returned tensor in place of `new`.
    """
    if torch.compiler.is_compiling() or not is_held(module):
        return None
    if name == "running_mean":  # this may be the first step of a reset
        _remember_buffers(module)
    elif name == "num_batches_tracked":  # this may be the last step of a reset
        return _restore_buffers_if_reset(module, new)
    return None


def _remember_buffers(module: nn.Module) -> None:
    buffers = without_none(own_buffers(module))
    _buffers_before_reset[module] = {name: buffer.clone() for name, buffer in buffers.items()}


def _restore_buffers_if_reset(module: nn.Module, new_count: Tensor | None) -> Tensor | None:
    """If assigning `new_count` ends a reset, put the old buffers back and return the old count."""
    old_buffers = _buffers_before_reset.pop(module, None)
    if not old_buffers or not _is_last_step_of_reset(module, new_count):
        return None
    own_buffers(module).update(old_buffers)  # this is the dict in which torch keeps the buffers
    return old_buffers["num_batches_tracked"]


def _is_last_step_of_reset(module: nn.Module, new_count: Tensor | None) -> bool:
    """Whether `StochasticWeightAveraging` seems to be assigning `new_count` to this BatchNorm.

    That callback ends its reset with these two statements::

        module.momentum = None
        module.num_batches_tracked *= 0

    The first puts None into the module's `__dict__`. The second changes the count in place, and
    then assigns the very tensor that the module has already.
    """
    attributes = vars(module)
    was_momentum_set_to_none = "momentum" in attributes and attributes["momentum"] is None
    was_count_changed_in_place = new_count is own_buffers(module)["num_batches_tracked"]
    return was_momentum_set_to_none and was_count_changed_in_place
