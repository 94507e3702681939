"""The tensors whose dtype is not ours to change."""

from collections.abc import Iterable, Mapping

from torch import Tensor

from .._errors import FreezableError, listing
from .._flat import flattened
from .._model._paths import Paths
from .._model._tensors import sharing_memory
from .._model._tree import Tree
from .._torch._engines import wrapped_by
from .._torch._fsdp2 import is_sharded

_BY_ENGINE = {
    "fully_shard": "Load the model in float32, and shard it with "
    "mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16).",
    "FullyShardedDataParallel": "Load the model in float32, and wrap it with "
    "mixed_precision=MixedPrecision(param_dtype=torch.bfloat16).",
    "DeepSpeed": 'Set "bf16": {"enabled": true} in its config, or "fp16", and it keeps float32 '
    "master weights itself.",
}
_FLAT = (
    "they are part of a flat vector, which has one dtype. Call upcast_trainable() first, and then "
    "flatten only what trains."
)
_SHARED = (
    "they share memory with other tensors, and would be separated from them. Tie them by assigning "
    "one Parameter to both, or give each its own with p.data = p.data.clone()."
)


def engine_of(tensor: Tensor) -> str | None:
    return "fully_shard" if is_sharded(tensor) else wrapped_by(tensor)


def obstacles(tensors: Iterable[Tensor]) -> dict[Tensor, str]:
    """Those of a model's tensors that must keep their dtype, each with the cause and a remedy."""
    engines = {tensor: engine_of(tensor) for tensor in tensors}
    ordinary = [tensor for tensor, engine in engines.items() if not engine]
    found = {tensor: _SHARED for pair in sharing_memory(ordinary) for tensor in pair}
    found.update(dict.fromkeys(flattened(), _FLAT))
    for tensor, engine in engines.items():
        if engine:
            found[tensor] = (
                f"{engine} keeps their dtypes. Do without the upcast. {_BY_ENGINE[engine]}"
            )
    return found


def refuse_upcast(tree: Tree, tensors: Iterable[Tensor], causes: Mapping[Tensor, str]) -> None:
    if stuck := [tensor for tensor in tensors if tensor in causes]:
        paths, cause = Paths.of_tree(tree), causes[stuck[0]]
        names = [paths.name_of(tensor) for tensor in stuck if causes[tensor] == cause]
        raise FreezableError(f"Cannot upcast {listing(names)} to float32: {cause}")
