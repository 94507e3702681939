"""Lightning: its wrapper, and what our callback has to know of its callbacks and strategies.

Classes go by their names, since `pytorch_lightning` has a copy of each.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..._core.eval_mode.guard import before_eval
from ..._core.eval_mode.hold import hold_of, is_held
from ..._core.eval_mode.policies import register_surveyed
from ..._core.eval_mode.switch import change_mode
from ..._core.listeners import Change, listener, on_first_use
from ..._core.record import set_flag
from ..._errors import FreezableError
from ..._torch.hooks import Handle, add_global_hook
from ..._torch.overrides import set_override
from ..._torch.paths import Paths
from ..._torch.private.modules import add_wrapper
from ..._torch.private.stack import running_frame
from ..._torch.questions import is_a
from ..._torch.tensors import HALF
from ..._torch.tree import Tree, own_buffers, present


class _HeldMode(NamedTuple):
    """`Hold.mode` and `Hold.requested` of a held module."""

    returns_to: bool
    requested: bool


#: By Lightning's record of the modes from before an evaluation, ours of the held modules.
_holds_before: WeakKeyDictionary[object, dict[nn.Module, _HeldMode]] = WeakKeyDictionary()
#: The hook that sees buffers being assigned, once there is one, and the ones that it has saved.
_on_buffer: list[Handle] = []
_statistics: WeakKeyDictionary[nn.Module, dict[str, Tensor]] = WeakKeyDictionary()

register_surveyed("lightning", "pytorch_lightning")
add_wrapper("lightning", "_FabricModule", "_forward_module")
add_wrapper("lightning_fabric", "_FabricModule", "_forward_module")


@before_eval.answer
def _outlast_evaluation() -> None:
    """After an evaluation, Lightning assigns each module the mode that it had, without `train()`.

    A held module would never hear that its model trains again. And the assignment would undo the
    modes of a freeze or a release in one of the evaluation's hooks.
    """
    if not _is_imported():
        return
    for name in ("evaluation_loop", "prediction_loop"):
        frame = running_frame(f".loops.{name}", "run")
        if frame is None:
            continue
        loop = frame.f_locals["self"]
        modes = getattr(loop, "_module_mode", None)  # older prediction loops restore nothing
        if modes is not None and modes not in _holds_before:
            _holds_before[modes] = _held_modes(loop.trainer.lightning_module)
            set_override(modes, "restore", _restore_modes, True)


@listener
def _outlast_evaluation_after(change: Change) -> None:
    if change.before:
        _outlast_evaluation()


def _is_imported() -> bool:
    return "lightning" in sys.modules or "pytorch_lightning" in sys.modules


def _held_modes(module: nn.Module) -> dict[nn.Module, _HeldMode]:
    found = {}
    for part in module.modules():
        hold = hold_of(part)
        if hold is not None and hold.resume_mode is not None:
            found[part] = _HeldMode(hold.resume_mode, hold.requested_mode)
    return found


def _restore_modes(modes: Any, restore: Callable[[nn.Module], None], module: nn.Module) -> None:
    set_override(modes, "restore", _restore_modes, False)
    before = _holds_before.pop(modes)
    for name, part in module.named_modules():
        hold = hold_of(part)
        if hold is not None and hold.resume_mode is not None:
            if modes.mode.pop(name, False):  # it was frozen meanwhile, while in eval mode
                hold.requested_mode = True
                change_mode(part, True)
            elif part in before:
                hold.requested_mode = before[part].requested
        elif part.training or (part in before and before[part].returns_to):
            modes.mode[name] = True  # it was released meanwhile
            change_mode(part, True)
    restore(module)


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


def progress(trainer: Any) -> tuple[int, int]:
    """The epoch and the step. No stage begins in the epoch that weight averaging adds."""
    averagers = callbacks_of(trainer, "StochasticWeightAveraging")
    back = any(trainer.current_epoch > averager.swa_end for averager in averagers)
    return max(trainer.current_epoch - back, 0), max(trainer.global_step - back, 0)


def keep_held_statistics(*_: object) -> None:
    """`StochasticWeightAveraging` resets every BatchNorm, but a held one gathers nothing new."""
    if not _on_buffer and _is_imported():
        _on_buffer.append(Handle())
        add_global_hook("buffer", _on_buffer[0], _undo_reset)


listener(keep_held_statistics)
on_first_use(keep_held_statistics)  # a spawned process only unpickles its freezes


def _undo_reset(module: nn.Module, name: str, new: Tensor | None) -> Tensor | None:
    """It assigns a mean and a variance, clears `momentum`, and multiplies the count by 0."""
    if torch.compiler.is_compiling() or not is_held(module):
        return None
    buffers = own_buffers(module)
    if name == "running_mean":
        _statistics[module] = {key: old.clone() for key, old in present(buffers).items()}
    before = _statistics.pop(module, None) if name == "num_batches_tracked" else None
    if before and new is buffers[name] and vars(module).get("momentum", 0) is None:
        buffers.update(before)
        return before[name]
    return None


def load_all_optimizer_state(strategy: Any, on: bool) -> None:
    """Have `ModelParallelStrategy` load the optimizer state of a staged run.

    It loads state for exactly the parameters that require a gradient. But a frozen one may have
    state from an earlier stage, and one that was just released has none. So just those that have
    state are switched on while it loads.
    """
    set_override(strategy, "load_checkpoint", _load_checkpoint, on)


def _load_checkpoint(
    strategy: Any, original: Callable[..., object], checkpoint_path: str | Path, **options: Any
) -> object:
    module, path = strategy.lightning_module, Path(strategy.broadcast(checkpoint_path))
    stepped = _with_state(module, path, options.get("weights_only"))
    flags = {} if stepped is None else {p: p.requires_grad for p in module.parameters()}
    try:
        for param in flags:
            set_flag(param, param in (stepped or ()))
        return original(checkpoint_path, **options)
    finally:
        for param, flag in flags.items():
            set_flag(param, flag)


def _with_state(module: nn.Module, path: Path, weights_only: bool | None) -> set[Any] | None:
    """The parameters that have optimizer state, or None if this path is no checkpoint."""
    from torch.distributed.checkpoint.filesystem import FileSystemReader

    if path.is_file():
        saved = torch.load(path, mmap=True, map_location="cpu", weights_only=weights_only)
        keys = [key for state in saved.get("optimizer_states", ()) for key in state["state"]]
    elif (path / ".metadata").is_file():
        places = FileSystemReader(path).read_metadata().planner_data.values()
        keys = [at[2] for at in places if at[0].startswith("optimizer_") and at[1] == "state"]
    else:
        return None
    paths = Paths.of_tree(Tree(module))
    # A single file numbers the parameters in the model's order, and a folder names them.
    by_key: dict[object, Any] = dict(enumerate(module.parameters()))
    by_key.update(zip(paths.names, paths.objects))
    return {by_key[key] for key in keys if key in by_key}
