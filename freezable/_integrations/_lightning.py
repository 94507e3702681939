"""Lightning: its wrapper, and what our callback has to know of its callbacks and strategies.

Classes go by their names, since `pytorch_lightning` has a copy of each.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from .._errors import FreezableError
from .._hooks import Handle, add_global_hook, watch_submodules
from .._model._paths import Paths
from .._model._tensors import HALF
from .._model._tree import Tree, own_buffers, present
from .._modes._switch import change_mode
from .._modes._table import add_surveyed
from .._overrides import set_override
from .._questions import is_a
from .._state._hold import is_held
from .._state._listeners import Change, listener, on_first_use
from .._state._record import set_flag
from .._torch._heap import instances_of
from .._torch._modules import add_wrapper

#: The live `LightningModule`s. Once a class has been searched for, new ones report themselves.
_known: WeakSet[nn.Module] = WeakSet()
_classes: list[type] = []
#: The hook that sees buffers being assigned, once there is one, and the ones that it has saved.
_on_buffer: list[Handle] = []
_statistics: WeakKeyDictionary[nn.Module, dict[str, Tensor]] = WeakKeyDictionary()

add_surveyed("lightning", "pytorch_lightning")
add_wrapper("lightning", "_FabricModule", "_forward_module")
add_wrapper("lightning_fabric", "_FabricModule", "_forward_module")


@listener
def _outlast_evaluation(change: Change) -> None:
    """After an evaluation, Lightning assigns each module the mode that it had before.

    That would undo the modes of a freeze or a release in one of its hooks.
    """
    for module in _lightning_modules(change.tree) if change.before else ():
        trainer = vars(module).get("_trainer")
        modes = getattr(getattr(trainer, "_active_loop", None), "_module_mode", None)
        if modes and not set(module.modules()).isdisjoint(change.tree.modules):
            set_override(modes, "restore", _restore_modes, True)


def _lightning_modules(tree: Tree) -> list[nn.Module]:
    """A call on a part cannot see the module above it, which alone knows the trainer."""
    for package in ("lightning.pytorch", "pytorch_lightning"):
        if cls := getattr(sys.modules.get(package), "LightningModule", None):
            if cls not in _classes and not torch.is_grad_enabled():  # as in any evaluation
                _classes.append(cls)
                _known.update(instances_of(cls))
                watch_submodules(_note_parent)
            _known.update(module for module in tree.modules if isinstance(module, cls))
    return list(_known)


def _note_parent(parent: nn.Module, name: str, child: nn.Module) -> None:
    if isinstance(parent, tuple(_classes)):
        _known.add(parent)


def _restore_modes(modes: Any, restore: Callable[[nn.Module], None], module: nn.Module) -> None:
    set_override(modes, "restore", _restore_modes, False)
    for name, part in module.named_modules():
        if is_held(part):
            if modes.mode.pop(name, False):  # it was frozen meanwhile, while in eval mode
                change_mode(part, True)
        elif part.training:  # it was released meanwhile
            modes.mode[name] = True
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
    if not _on_buffer and ("lightning" in sys.modules or "pytorch_lightning" in sys.modules):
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
