"""Changing a tensor's dtype in place, and remembering the old one.

`module.float()` converts a whole module and forgets what it was. Here single tensors are converted,
and stay the same objects, so optimizers keep them. `obstacles` finds those that must be left alone.

To *upcast* a tensor is to convert it to float32 in this way. A dtype is *narrow* if it is a
floating-point type of fewer bits than float32. A tensor's *owner* is the module that has it.
"""

import inspect
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import ClassVar, TypeAlias
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from ..._errors import FreezableError, listing
from ..._torch.extension_points import package_of
from ..._torch.paths import Paths
from ..._torch.private.fsdp import is_sharded
from ..._torch.tensors import (
    HALF,
    Engine,
    has_no_values,
    is_ordinary,
    pairs_sharing_memory,
    taken_over_by,
)
from ..._torch.tree import Tree, own_buffers, statistics_of, without_none
from ..._training.distributed.ddp import note_new_dtypes
from ..._training.flat.parameter import flattened
from .rounding import rounded

#: A parameter or a buffer, with its owner and its name there.
Place: TypeAlias = tuple[nn.Module, str, Tensor]
#: On the owner of upcast tensors, so that copies and pickles have it: their old dtypes, by name.
_OLD_DTYPES = "_freezable_old_dtypes"
_CHUNK = 2**20


class History:
    """Which modules have had tensors cast. It lists no tensors, since torch may replace them."""

    owners: ClassVar[WeakSet[nn.Module]] = WeakSet()
    #: How often any dtype has changed.
    changes: ClassVar[int] = 0


def places_in(tree: Tree) -> list[Place]:
    """All the tensors that an upcast may convert: parameters, statistics and singular vectors."""
    statistics = [
        (module, name, buffer)
        for module in tree.modules
        for name, buffer in statistics_of(module).items()
    ]
    vectors = [place for owner, name, _ in tree.slots for place in singular_vectors(owner, name)]
    return [*tree.slots, *statistics, *vectors]


def singular_vectors(owner: nn.Module, name: str) -> list[Place]:
    """The buffers that either kind of `spectral_norm` keeps for this weight, in its dtype."""
    if isinstance(owner, ParametrizationList):
        holders = list(owner)
        stem = ""
    elif name.endswith("_orig"):  # the older kind has `weight_orig`, `weight_u` and `weight_v`
        holders = [owner]
        stem = name.removesuffix("_orig")
    else:
        return []
    return [
        (holder, key, buffer)
        for holder in holders
        for key, buffer in without_none(own_buffers(holder)).items()
        if key in (f"{stem}_u", f"{stem}_v")
    ]


def is_exact_in(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether this dtype holds all its values exactly."""
    if has_no_values(tensor):  # a lazy, fake or meta tensor has no values to lose
        return True
    chunks = tensor.detach().to_dense().flatten().split(_CHUNK)  # type: ignore[no-untyped-call]
    return all(torch.equal(chunk.to(dtype).to(chunk.dtype), chunk) for chunk in chunks)


def is_narrow(dtype: torch.dtype) -> bool:
    """Whether it is half precision or float8."""
    return dtype.is_floating_point and dtype.itemsize < torch.float32.itemsize


def narrow_among(places: Iterable[Place]) -> set[Tensor]:
    """The tensors in half precision or float8.

    float8 counts only in torch's own layers. Elsewhere it may hold the codes of a quantised weight.
    """
    return {
        tensor
        for owner, _, tensor in places
        if is_narrow(tensor.dtype)
        if tensor.dtype in HALF or package_of(inspect.getattr_static(owner, "forward")) == "torch"
    }


def upcast_among(places: Iterable[Place]) -> dict[Tensor, torch.dtype]:
    """The tensors that are float32 because of an upcast, each with the dtype that it had."""
    found = {}
    for owner, name, tensor in places:
        old_dtypes = vars(owner).get(_OLD_DTYPES, {})
        if tensor.dtype == torch.float32 and name in old_dtypes:
            found[tensor] = old_dtypes[name]
    return found


def has_upcasts(module: nn.Module) -> bool:
    return bool(upcast_among(places_in(Tree(module))))


def forget_old_dtypes(owner: nn.Module) -> dict[str, torch.dtype]:
    """Take the old dtypes off a module, and return a copy of them."""
    return dict(vars(owner).pop(_OLD_DTYPES, {}))


def cast(
    places: Sequence[Place], dtypes: Mapping[Tensor, torch.dtype], seed: int | None = None
) -> None:
    """Convert tensors and their gradients, one by one, so that memory is freed as it goes.

    `dtypes` has the tensors to convert, each with its new dtype. `places` must include them all.
    With a `seed`, values that half precision cannot hold are rounded without bias: see `rounded`.
    """
    History.changes += 1  # so that optimizers convert their state before the next step
    note_new_dtypes(dtypes)  # so that DDP rebuilds its reducer
    changing = [(owner, name, tensor) for owner, name, tensor in places if tensor in dtypes]
    for owner, name, tensor in changing:
        History.owners.add(owner)
        _update_old_dtype(owner, name, tensor.dtype, dtypes[tensor])
    for tensor, dtype in dtypes.items():
        _cast_in_place(tensor, dtype, seed)
    with torch.inference_mode(False):
        for rnn in {owner for owner, _, _ in changing if isinstance(owner, nn.RNNBase)}:
            rnn.flatten_parameters()  # cuDNN wants them in one block of memory


def _update_old_dtype(owner: nn.Module, name: str, old: torch.dtype, new: torch.dtype) -> None:
    """Remember the dtype of a tensor that is being upcast, or forget it if the tensor goes back."""
    old_dtypes = forget_old_dtypes(owner)  # a copy, which is put back below unless it is empty
    if is_narrow(new):
        old_dtypes.pop(name, None)
    elif is_narrow(old):
        old_dtypes[name] = old
    if old_dtypes:
        vars(owner)[_OLD_DTYPES] = old_dtypes


def _cast_in_place(tensor: Tensor, dtype: torch.dtype, seed: int | None) -> None:
    """Convert one tensor and its gradient. With a `seed`, rounding is random and has no bias."""
    # Use the tensor's own mode, and not the caller's. Otherwise a call from a validation hook,
    # under `inference_mode()`, would turn a parameter into an inference tensor, which cannot train.
    is_inference = not nn.parameter.is_lazy(tensor) and tensor.is_inference()
    with torch.inference_mode(is_inference):
        if seed is not None and dtype in HALF and is_ordinary(tensor):
            data = rounded(tensor, dtype, seed)
        else:
            data = tensor.data.to(dtype)
        grad = None if tensor.grad is None else tensor.grad.detach().to(dtype)
        tensor.data = data
        tensor.grad = grad


def round_upcasts(places: Sequence[Place], chosen: Container[Tensor], seed: int) -> None:
    """Give the chosen tensors their old dtypes again. `seed` is for the rounding, which is random.

    One that came from float8 stays float32, unless float8 still holds its values exactly.
    """
    upcast = upcast_among(
        (owner, name, tensor) for owner, name, tensor in places if tensor in chosen
    )
    dtypes = {
        tensor: old for tensor, old in upcast.items() if old in HALF or is_exact_in(tensor, old)
    }
    cast(places, dtypes, seed)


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
    """The engine that has taken this tensor over, such as FSDP or DeepSpeed, if any has."""
    return _FSDP2 if is_sharded(tensor) else taken_over_by(tensor)


def obstacles(tensors: Iterable[Tensor]) -> dict[Tensor, str]:
    """Those of a model's tensors that must keep their dtype, each with the cause and a remedy."""
    engines = {tensor: engine_of(tensor) for tensor in tensors}
    ordinary = [tensor for tensor, engine in engines.items() if not engine]
    found = {tensor: _SHARED for pair in pairs_sharing_memory(ordinary) for tensor in pair}
    found.update(dict.fromkeys(flattened(), _FLAT))
    for tensor, engine in engines.items():
        if engine:
            found[tensor] = (
                f"{engine.name} keeps their dtypes. Do without the upcast. {engine.to_keep_float32}"
            )
    return found


def refuse_upcast(tree: Tree, tensors: Iterable[Tensor], causes: Mapping[Tensor, str]) -> None:
    """Raise if any of these tensors must keep its dtype. `causes` comes from `obstacles`."""
    stuck = [tensor for tensor in tensors if tensor in causes]
    if not stuck:
        return
    paths = Paths.of_tree(tree)
    first_cause = causes[stuck[0]]
    names = [paths.name_of(tensor) for tensor in stuck if causes[tensor] == first_cause]
    raise FreezableError(f"Cannot upcast {listing(names)} to float32: {first_cause}")
