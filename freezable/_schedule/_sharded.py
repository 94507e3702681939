"""Resuming a staged run under Lightning's `ModelParallelStrategy`.

That strategy loads optimizer state for exactly the parameters that require a gradient. In a staged
run those are the wrong ones: a frozen parameter may have state from an earlier stage, and one that
was just released has none. So just those that have state are switched on while it loads.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._hooks._methods import set_override
from .._model._paths import Paths
from .._model._tree import Tree
from .._state._record import set_flag


def load_all_optimizer_state(strategy: Any, on: bool) -> None:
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
