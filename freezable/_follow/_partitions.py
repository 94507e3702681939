"""DeepSpeed and FSDP1, which cannot follow: they settle what trains when they wrap a model."""

import torch
from torch import nn

from .._errors import FreezableError, listing, warn
from .._internals._partitions import is_partitioned, wrapped_by
from .._record import lasting_flag
from .._tree import Tree

_WARNED = "_freezable_warned_of_change"


def check_whole(module: nn.Module) -> None:
    """Refuse a call that would read or write this rank's pieces as if they were the weights."""
    if pieces := [name for name, param in module.named_parameters() if is_partitioned(param)]:
        raise FreezableError(
            f"{listing(pieces)} are partitioned over the ranks, and this call needs whole tensors. "
            "Make it before wrapping the model, or gather them: with "
            "deepspeed.zero.GatheredParameters(list(model.parameters())), or with "
            "FullyShardedDataParallel.summon_full_params(model)."
        )


def settled_flags(tree: Tree) -> dict[nn.Parameter, bool]:
    """The flags that should not change any more, for `warn_of_late_change`."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return {}
    return {p: lasting_flag(p) for p in tree.params if wrapped_by(p) and _WARNED not in vars(p)}


def warn_of_late_change(tree: Tree, settled: dict[nn.Parameter, bool]) -> None:
    changed = {param for param, flag in settled.items() if lasting_flag(param) != flag}
    if changed:
        for param in settled:
            vars(param)[_WARNED] = True
        names = [name for name, param in tree.root.named_parameters() if param in changed]
        warn(
            f"{listing(names)} were frozen or unfrozen after {wrapped_by(changed.pop())} wrapped "
            "the model, and it goes by what was trainable then. Make the change on a new model, "
            "with these weights, and wrap that. DistributedDataParallel and fully_shard follow "
            "such changes."
        )
