"""Changing a tensor's dtype in place, where it is ours to change, and remembering the old one."""

import inspect
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import ClassVar, TypeAlias
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from ..._errors import FreezableError, listing
from ..._torch.paths import Paths
from ..._torch.private.fsdp import is_sharded
from ..._torch.questions import package_of
from ..._torch.tensors import HALF, Engine, is_blank, is_ordinary, sharing_memory, wrapped_by
from ..._torch.tree import Tree, own_buffers, present, statistics_of
from ..._training.distributed.ddp import note_new_dtypes
from ..._training.flat.parameter import flattened
from .rounding import rounded

#: A parameter or a buffer, with its owner and its name there.
Place: TypeAlias = tuple[nn.Module, str, Tensor]
#: On the owner of upcast tensors, so that copies and pickles have it: their old dtypes, by name.
_OLD_DTYPES = "_freezable_old_dtypes"
_CHUNK = 2**20


class History:
    """What has been cast. It goes by owners, since torch may replace their tensors."""

    owners: ClassVar[WeakSet[nn.Module]] = WeakSet()
    #: How often any dtype has changed.
    changes: ClassVar[int] = 0


def places_in(tree: Tree) -> list[Place]:
    statistics = [(m, name, b) for m in tree.modules for name, b in statistics_of(m).items()]
    vectors = [place for owner, name, _ in tree.slots for place in singular_vectors(owner, name)]
    return [*tree.slots, *statistics, *vectors]


def singular_vectors(owner: nn.Module, name: str) -> list[Place]:
    """The buffers that either kind of `spectral_norm` keeps for this weight, in its dtype."""
    if isinstance(owner, ParametrizationList):
        holders, stem = list(owner), ""
    elif name.endswith("_orig"):
        holders, stem = [owner], name.removesuffix("_orig")
    else:
        return []
    return [
        (holder, key, buffer)
        for holder in holders
        for key, buffer in present(own_buffers(holder)).items()
        if key in (f"{stem}_u", f"{stem}_v")
    ]


def is_exact_in(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether this dtype holds all its values exactly."""
    if is_blank(tensor):
        return True
    chunks = tensor.detach().to_dense().flatten().split(_CHUNK)  # type: ignore[no-untyped-call]
    return all(torch.equal(chunk.to(dtype).to(chunk.dtype), chunk) for chunk in chunks)


def is_narrow(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize < torch.float32.itemsize


def narrow_among(places: Iterable[Place]) -> set[Tensor]:
    """The tensors in half precision or float8. Outside torch's own layers, float8 may be a code."""
    return {
        tensor
        for owner, _, tensor in places
        if is_narrow(tensor.dtype)
        if tensor.dtype in HALF or package_of(inspect.getattr_static(owner, "forward")) == "torch"
    }


def upcast_among(places: Iterable[Place]) -> dict[Tensor, torch.dtype]:
    """The tensors that are float32 because of an upcast, each with the dtype that it had."""
    return {
        tensor: old
        for owner, name, tensor in places
        if tensor.dtype == torch.float32 and (old := vars(owner).get(_OLD_DTYPES, {}).get(name))
    }


def has_upcasts(module: nn.Module) -> bool:
    return bool(upcast_among(places_in(Tree(module))))


def forget_old_dtypes(owner: nn.Module) -> dict[str, torch.dtype]:
    return dict(vars(owner).pop(_OLD_DTYPES, {}))


def cast(
    places: Sequence[Place], dtypes: Mapping[Tensor, torch.dtype], turn: int | None = None
) -> None:
    """Convert tensors and their gradients, one by one, so that memory is freed as it goes.

    With a `turn`, values that half precision cannot hold are rounded without bias.
    """
    History.changes += 1
    note_new_dtypes(dtypes)
    changing = [(owner, name, tensor) for owner, name, tensor in places if tensor in dtypes]
    for owner, name, tensor in changing:
        History.owners.add(owner)
        old = forget_old_dtypes(owner)
        if is_narrow(dtypes[tensor]):
            old.pop(name, None)
        elif is_narrow(tensor.dtype):
            old[name] = tensor.dtype
        if old:
            vars(owner)[_OLD_DTYPES] = old
    for tensor, dtype in dtypes.items():
        # A call from a validation hook must not leave inference tensors in a model that trains.
        with torch.inference_mode(not nn.parameter.is_lazy(tensor) and tensor.is_inference()):
            if turn is not None and dtype in HALF and is_ordinary(tensor):
                data = rounded(tensor, dtype, turn)
            else:
                data = tensor.data.to(dtype)
            grad = None if tensor.grad is None else tensor.grad.detach().to(dtype)
            tensor.data = data
            tensor.grad = grad
    with torch.inference_mode(False):
        for rnn in {owner for owner, _, _ in changing if isinstance(owner, nn.RNNBase)}:
            rnn.flatten_parameters()  # cuDNN wants them in one block of memory


def round_upcasts(places: Sequence[Place], chosen: Container[Tensor], turn: int) -> None:
    """Give them their old dtypes. What has outgrown float8 stays, as that would keep too little."""
    upcast = upcast_among(place for place in places if place[2] in chosen)
    cast(places, {t: old for t, old in upcast.items() if old in HALF or is_exact_in(t, old)}, turn)


_FSDP2 = Engine(
    "fully_shard",
    "full_tensor()",
    "Load the model in float32, and shard it with "
    "mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16).",
)
_FLAT = (
    "they are part of a flat vector, which has one dtype. Call upcast_trainable() first, and then "
    "flatten only what trains."
)
_SHARED = (
    "they share memory with other tensors, and would be separated from them. Tie them by assigning "
    "one Parameter to both, or give each its own with p.data = p.data.clone()."
)


def engine_of(tensor: Tensor) -> Engine | None:
    return _FSDP2 if is_sharded(tensor) else wrapped_by(tensor)


def obstacles(tensors: Iterable[Tensor]) -> dict[Tensor, str]:
    """Those of a model's tensors that must keep their dtype, each with the cause and a remedy."""
    engines = {tensor: engine_of(tensor) for tensor in tensors}
    ordinary = [tensor for tensor, engine in engines.items() if not engine]
    found = {tensor: _SHARED for pair in sharing_memory(ordinary) for tensor in pair}
    found.update(dict.fromkeys(flattened(), _FLAT))
    for tensor, engine in engines.items():
        if engine:
            found[tensor] = (
                f"{engine.name} keeps their dtypes. Do without the upcast. {engine.to_keep_float32}"
            )
    return found


def refuse_upcast(tree: Tree, tensors: Iterable[Tensor], causes: Mapping[Tensor, str]) -> None:
    if stuck := [tensor for tensor in tensors if tensor in causes]:
        paths, cause = Paths.of_tree(tree), causes[stuck[0]]
        names = [paths.name_of(tensor) for tensor in stuck if causes[tensor] == cause]
        raise FreezableError(f"Cannot upcast {listing(names)} to float32: {cause}")
