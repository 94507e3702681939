"""DeepSpeed and FSDP1, which decide what trains when they wrap a model, once and for all."""

import torch
from torch import nn

from .._errors import FreezableError, listing, warn_once, was_warned
from .._state._listeners import Change, listener
from .._torch._engines import is_partitioned, wrapped_by

_LATE_CHANGE = "change after wrapping"


def check_whole(module: nn.Module) -> None:
    """Refuse a call that would read or write this rank's pieces as if they were the weights."""
    if pieces := [name for name, param in module.named_parameters() if is_partitioned(param)]:
        raise FreezableError(
            f"{listing(pieces)} are partitioned over the ranks, and this call needs whole tensors. "
            "Make it before wrapping the model, or gather them: with "
            "deepspeed.zero.GatheredParameters(list(model.parameters())), or with "
            "FullyShardedDataParallel.summon_full_params(model)."
        )


@listener
def _warn_of_late_change(change: Change) -> None:
    if not (
        change.before and torch.distributed.is_available() and torch.distributed.is_initialized()
    ):
        return
    late = {param: engine for param in change.switched() if (engine := wrapped_by(param))}
    owners = [owner for owner, param, _ in change.recorded if param in late]
    if not all(was_warned(owner, _LATE_CHANGE) for owner in owners):
        names = [name for name, param in change.tree.root.named_parameters() if param in late]
        warn_once(
            change.tree.modules,
            _LATE_CHANGE,
            f"{listing(names)} were frozen or unfrozen after {late.popitem()[1]} wrapped the "
            "model, and it goes by what was trainable then. Make the change on a new model, with "
            "these weights, and wrap that. DistributedDataParallel and fully_shard follow such "
            "changes.",
        )
