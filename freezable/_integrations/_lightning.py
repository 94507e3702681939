"""Lightning: its wrapper, and what our callback has to know of its callbacks and strategies.

Classes go by their names, since `pytorch_lightning` has a copy of each.
"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias
from weakref import WeakSet

import torch
from torch import Tensor, nn

from .._errors import FreezableError
from .._hooks import watch_submodules
from .._model._paths import Paths
from .._model._tensors import HALF
from .._model._tree import Tree, saved_buffers, statistics_of
from .._modes._switch import change_mode
from .._modes._table import add_surveyed
from .._overrides import set_override
from .._questions import is_a
from .._state._hold import is_held
from .._state._listeners import Change, listener
from .._state._record import set_flag
from .._torch._heap import instances_of
from .._torch._modules import add_wrapper

#: Modules with the name and a copy of one of their buffers.
Statistics: TypeAlias = Sequence[tuple[nn.Module, str, Tensor]]
#: The live `LightningModule`s. Once a class has been searched for, new ones report themselves.
_known: WeakSet[nn.Module] = WeakSet()
_classes: list[type] = []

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
