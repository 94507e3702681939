"""DeepSpeed and FSDP1, which cannot follow: they settle what trains when they wrap a model."""

from torch import nn

from .._errors import FreezableError, listing
from .._internals._partitions import is_partitioned


def check_whole(module: nn.Module) -> None:
    """Refuse a call that would read or write this rank's pieces as if they were the weights."""
    if pieces := [name for name, param in module.named_parameters() if is_partitioned(param)]:
        raise FreezableError(
            f"{listing(pieces)} are partitioned over the ranks, and this call needs whole tensors. "
            "Make it before wrapping the model, or gather them: with "
            "deepspeed.zero.GatheredParameters(list(model.parameters())), or with "
            "FullyShardedDataParallel.summon_full_params(model)."
        )
