"""Changing a tensor's dtype in place, and remembering the old one.

`module.float()` converts a whole module and forgets what it was. Here single tensors are converted,
and stay the same objects, so optimizers keep them. Some must be left alone, such as sharded ones.

To *upcast* a tensor is to convert it to float32 in this way. A dtype is *narrow* if it is a
floating-point type of fewer bits than float32. A tensor's *owner* is the module that has it.
An *engine* is a library's wrapper that takes parameters over for good, such as FSDP or DeepSpeed.
"""

import inspect
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import ClassVar, TypeAlias
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from ..._torch.extension_points import package_of
from ..._torch.private.fsdp import is_sharded
from ..._torch.tensors import (
    HALF,
    Engine,
    engine_that_took_over,
    has_no_values,
    is_ordinary,
    pairs_sharing_memory,
)
from ..._torch.tree import Tree, own_buffers, statistics_of, without_none
from ..._training.distributed.ddp import mark_ddp_reducers_stale
from ..._training.flat.parameter import params_in_flat_vectors
from .rounding import round_stochastically

#: A parameter or a buffer, with its owner and its name there.
Place: TypeAlias = tuple[nn.Module, str, Tensor]
#: An attribute of each module that has upcast tensors: a dict of their old dtypes, by name. It is
#: on the module so that the module's copies and pickles have it too.
_OLD_DTYPES = "_freezable_old_dtypes"
#: How much `is_exact_in` compares at a time, so that its temporary copies stay small.
_CHUNK_ELEMENTS = 2**20


class CastLog:
    """What `cast_tensors` has done in this process, so that optimizers can convert their state."""

    #: How often `cast_tensors` has been called.
    count: ClassVar[int] = 0
    #: Every module that has had a tensor cast. We list no tensors, since torch may replace them.
    modules: ClassVar[WeakSet[nn.Module]] = WeakSet()


def convertible_places(tree: Tree) -> list[Place]:
    """All that an upcast may convert: parameters, running statistics, `spectral_norm`'s vectors."""
    statistics = [
        (module, name, buffer)
        for module in tree.modules
        for name, buffer in statistics_of(module).items()
    ]
    vectors = []
    for owner, name, _ in tree.slots:  # the places of the parameters
        vectors += spectral_norm_vectors(owner, name)
    return [*tree.slots, *statistics, *vectors]


def spectral_norm_vectors(owner: nn.Module, name: str) -> list[Place]:
    """The singular vectors that `spectral_norm` keeps for a weight. They must have its dtype."""
    # With `nn.utils.parametrizations.spectral_norm`, the weight's owner is a list of modules.
    if isinstance(owner, ParametrizationList):
        return [place for module in owner for place in _buffers_named(module, ("_u", "_v"))]
    # The older `nn.utils.spectral_norm` puts `weight_u` and `weight_v` beside `weight_orig`.
    if name.endswith("_orig"):
        stem = name.removesuffix("_orig")
        return _buffers_named(owner, (f"{stem}_u", f"{stem}_v"))
    return []


def _buffers_named(owner: nn.Module, names: Container[str]) -> list[Place]:
    buffers = without_none(own_buffers(owner))
    return [(owner, name, buffer) for name, buffer in buffers.items() if name in names]


def is_exact_in(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether `dtype` can hold all the tensor's values exactly."""
    if has_no_values(tensor):  # a lazy, fake or meta tensor has no values to lose
        return True
    flat = tensor.detach().to_dense().flatten()
    chunks = flat.split(_CHUNK_ELEMENTS)  # type: ignore[no-untyped-call]
    return all(torch.equal(chunk.to(dtype).to(chunk.dtype), chunk) for chunk in chunks)


def is_narrow(dtype: torch.dtype) -> bool:
    """Whether the dtype is half precision or float8."""
    return dtype.is_floating_point and dtype.itemsize < torch.float32.itemsize


def find_narrow(places: Iterable[Place]) -> set[Tensor]:
    """The tensors in half precision or float8.

    float8 counts only in torch's own layers. Elsewhere it may hold the codes of a quantised weight.
    """
    return {
        tensor
        for owner, _, tensor in places
        if is_narrow(tensor.dtype)
        if tensor.dtype in HALF or _runs_torch_forward(owner)
    }


def _runs_torch_forward(module: nn.Module) -> bool:
    return package_of(inspect.getattr_static(module, "forward")) == "torch"


def old_dtypes_of_upcasts(places: Iterable[Place]) -> dict[Tensor, torch.dtype]:
    """The tensors that are float32 because of an upcast, each with the dtype that it had."""
    found = {}
    for owner, name, tensor in places:
        old_dtypes = vars(owner).get(_OLD_DTYPES, {})
        if tensor.dtype == torch.float32 and name in old_dtypes:
            found[tensor] = old_dtypes[name]
    return found


def has_upcasts(module: nn.Module) -> bool:
    """Whether any tensor under the module is float32 because of an upcast."""
    return bool(old_dtypes_of_upcasts(convertible_places(Tree(module))))


def forget_old_dtypes(owner: nn.Module) -> None:
    """Make the upcasts of a module's own tensors final, so that nothing takes them back."""
    vars(owner).pop(_OLD_DTYPES, None)


def cast_tensors(
    places: Sequence[Place],
    new_dtypes: Mapping[Tensor, torch.dtype],
    rounding_seed: int | None = None,
) -> None:
    """Convert tensors and their gradients, one by one, so that memory is freed as it goes.

    The owner of an upcast tensor remembers its old dtype, and `CastLog` notes the call. `places`
    tells who the owners are, so it must include all the tensors of `new_dtypes`.

    With a `rounding_seed`, values that half precision cannot hold are rounded up or down at random,
    which has no bias. With no seed, they are rounded to the nearest value.
    """
    CastLog.count += 1
    mark_ddp_reducers_stale(new_dtypes)  # DDP has to rebuild its buckets in the new dtypes
    changing = [(owner, name, tensor) for owner, name, tensor in places if tensor in new_dtypes]
    for owner, name, tensor in changing:
        CastLog.modules.add(owner)
        _update_old_dtype(owner, name, old=tensor.dtype, new=new_dtypes[tensor])
    for tensor, dtype in new_dtypes.items():
        _cast_in_place(tensor, dtype, rounding_seed)
    rnns = {owner for owner, _, _ in changing if isinstance(owner, nn.RNNBase)}
    # cuDNN wants an RNN's weights in one block of memory, and the cast has separated them. The new
    # block must not be made in inference mode, or the weights could not train.
    with torch.inference_mode(False):
        for rnn in rnns:
            rnn.flatten_parameters()


def _update_old_dtype(owner: nn.Module, name: str, old: torch.dtype, new: torch.dtype) -> None:
    """Remember the dtype of a tensor that is being upcast, or forget it if the tensor goes back."""
    # Edit a copy, since a shallow copy of the module would share the dict.
    old_dtypes = dict(vars(owner).get(_OLD_DTYPES, {}))
    if is_narrow(new):
        old_dtypes.pop(name, None)
    elif is_narrow(old):
        old_dtypes[name] = old
    vars(owner).pop(_OLD_DTYPES, None)
    if old_dtypes:  # a module with no upcast tensor keeps no attribute of ours
        vars(owner)[_OLD_DTYPES] = old_dtypes


def _cast_in_place(tensor: Tensor, dtype: torch.dtype, rounding_seed: int | None) -> None:
    """Convert one tensor and its gradient.

    With a seed, a tensor that goes to half precision is rounded at random. That works on the bits
    of plain dense values, so any other tensor, such as a sparse or meta one, gets an ordinary cast.
    """
    # Use inference mode only for an inference tensor. Otherwise a call from a validation hook,
    # under `inference_mode()`, would turn a parameter into an inference tensor, which cannot train.
    is_inference = not nn.parameter.is_lazy(tensor) and tensor.is_inference()
    with torch.inference_mode(is_inference):
        if rounding_seed is not None and dtype in HALF and is_ordinary(tensor):
            data = round_stochastically(tensor, dtype, rounding_seed)
        else:
            data = tensor.data.to(dtype)
        grad = None if tensor.grad is None else tensor.grad.detach().to(dtype)
        tensor.data = data
        tensor.grad = grad


def round_to_old_dtypes(places: Sequence[Place], chosen: Container[Tensor], seed: int) -> None:
    """Give the chosen tensors their old dtypes again. `seed` is for the rounding, which is random.

    A tensor that came from float8 stays float32, unless float8 still holds its values exactly.
    float8 is so coarse that rounding would spoil what the tensor has learnt.
    """
    new_dtypes = {}
    for tensor, old_dtype in old_dtypes_of_upcasts(places).items():
        if tensor not in chosen:
            continue
        if old_dtype in HALF or is_exact_in(tensor, old_dtype):
            new_dtypes[tensor] = old_dtype
    cast_tensors(places, new_dtypes, rounding_seed=seed)


_FSDP2 = Engine(
    name="fully_shard",
    to_gather="full_tensor()",
    to_keep_float32="Load the model in float32, and shard it with "
    "mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16).",
)
_REASON_FLAT = (
    "they are part of a flat vector, which has one dtype. Call upcast_trainable() first, and then "
    "flatten only what trains."
)
_REASON_SHARED = (
    "they share memory with other tensors, and would be separated from them. Tie them by assigning "
    "one Parameter to both, or give each its own with p.data = p.data.clone()."
)


def fsdp_or_other_engine_of(tensor: Tensor) -> Engine | None:
    """The engine that has taken this tensor over, such as FSDP or DeepSpeed, if any has."""
    return _FSDP2 if is_sharded(tensor) else engine_that_took_over(tensor)


def reasons_not_to_cast(tensors: Iterable[Tensor]) -> dict[Tensor, str]:
    """The tensors that must keep their dtype, each with a text that says why and what to do."""
    engine_by_tensor = {tensor: fsdp_or_other_engine_of(tensor) for tensor in tensors}
    # An engine's tensors get the engine's reason, so they need no search for shared memory.
    without_engine = [tensor for tensor, engine in engine_by_tensor.items() if not engine]
    reasons = {}
    # Where several reasons apply to a tensor, the last reason replaces the others.
    for first, second in pairs_sharing_memory(without_engine):
        reasons[first] = reasons[second] = _REASON_SHARED
    for param in params_in_flat_vectors():  # of every model in the process
        is_among_tensors = param in engine_by_tensor
        if is_among_tensors:
            reasons[param] = _REASON_FLAT
    for tensor, engine in engine_by_tensor.items():
        if engine:
            reasons[tensor] = (
                f"{engine.name} keeps their dtypes. Do without the upcast. {engine.to_keep_float32}"
            )
    return reasons
