"""Resuming a run that unfreezes in stages, under Lightning's `ModelParallelStrategy`.

The strategy loads optimizer state for exactly the parameters that require a gradient. But a frozen
parameter may have state from an earlier stage, and a parameter that was just unfrozen has none. So
while the strategy loads, we make exactly the parameters with saved state require a gradient.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..._core.record import set_requires_grad
from ..._torch.overrides import toggle_override
from ..._torch.paths import Paths
from ..._torch.tree import Tree


def patch_optimizer_loading(strategy: Any) -> None:
    """Have the strategy's later loads restore all the optimizer state that was saved."""
    toggle_override(strategy, "load_checkpoint", _load_checkpoint, on=True)


def unpatch_optimizer_loading(strategy: Any) -> None:
    """Undo `patch_optimizer_loading`. This does nothing to a strategy that is not patched."""
    toggle_override(strategy, "load_checkpoint", _load_checkpoint, on=False)


def _load_checkpoint(
    strategy: Any, original: Callable[..., object], checkpoint_path: str | Path, **options: Any
) -> object:
    """Load a checkpoint while exactly the parameters with saved state require a gradient."""
    module = strategy.lightning_module
    # The strategy loads from rank 0's path on every rank, so we have to read that path too.
    path = Path(strategy.broadcast(checkpoint_path))
    keys = _keys_with_state(path, options.get("weights_only"))
    if keys is None:
        return original(checkpoint_path, **options)

    with_state = _params_for(module, keys)
    flags_before = {param: param.requires_grad for param in module.parameters()}
    try:
        for param in flags_before:
            set_requires_grad(param, param in with_state)
        return original(checkpoint_path, **options)
    finally:
        for param, flag in flags_before.items():
            set_requires_grad(param, flag)


def _keys_with_state(path: Path, weights_only: bool | None) -> list[int | str] | None:
    """The keys of the parameters that have optimizer state in the checkpoint at `path`.

    A key is a parameter's number in a single file, and its name in a distributed checkpoint.
    Returns None if `path` is neither kind of checkpoint.
    """
    if path.is_file():
        saved = torch.load(path, mmap=True, map_location="cpu", weights_only=weights_only)
        optimizers = saved.get("optimizer_states", ())
        return [key for optimizer in optimizers for key in optimizer["state"]]
    if (path / ".metadata").is_file():  # this file marks the folder of a distributed checkpoint
        return _keys_with_state_in_shards(path)
    return None


def _keys_with_state_in_shards(folder: Path) -> list[int | str]:
    """The names of the parameters that have optimizer state in a distributed checkpoint."""
    from torch.distributed.checkpoint.filesystem import FileSystemReader

    # Each place is a path in the nested checkpoint, such as
    # ("optimizer_0", "state", "head.weight", "exp_avg").
    places = FileSystemReader(folder).read_metadata().planner_data.values()
    in_optimizers = [place for place in places if place[0].startswith("optimizer_")]
    return [place[2] for place in in_optimizers if place[1] == "state"]


def _params_for(module: nn.Module, keys: list[int | str]) -> set[Any]:
    """The module's parameters that a checkpoint means by these keys."""
    # `paths` has the dotted name of each parameter. Like a checkpoint, it leaves wrappers such as
    # `torch.compile`'s out of the names. It also lists the submodules, which no key refers to.
    paths = Paths.of_tree(Tree(module))
    # In a single file, a key is a position in `module.parameters()`. The strategy saves those in
    # place of the optimizer's own numbers. In a distributed checkpoint, a key is a name.
    by_key: dict[object, Any] = dict(enumerate(module.parameters()))
    by_key.update(zip(paths.names, paths.objects))
    return {by_key[key] for key in keys if key in by_key}
