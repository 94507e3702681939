"""Changing a tensor's dtype in place, and remembering the one that it had."""

from collections.abc import Iterable, Mapping
from typing import ClassVar, TypeAlias
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from .._distributed import note_new_dtypes
from .._model._tensors import is_wrapper
from .._model._tree import Tree, own_buffers, present
from .._modes import statistics_of

HALF = (torch.float16, torch.bfloat16)
#: A parameter or a buffer, with its owner and its name there.
Place: TypeAlias = tuple[nn.Module, str, Tensor]
_CHUNK = 2**20


class History:
    """What has been cast. It goes by owners, since torch may replace their tensors."""

    #: By name, the dtype that each upcast tensor had.
    halves: ClassVar[WeakKeyDictionary[nn.Module, dict[str, torch.dtype]]] = WeakKeyDictionary()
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


def is_quantised(tensor: Tensor) -> bool:
    """torchao's and bitsandbytes' weights may report a float dtype, though they hold codes."""
    return is_wrapper(tensor) or hasattr(tensor, "quant_state") or hasattr(tensor, "SCB")


def fits(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether this dtype holds all its values exactly."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return True
    chunks = tensor.detach().to_dense().flatten().split(_CHUNK)  # type: ignore[no-untyped-call]
    return all(torch.equal(chunk.to(dtype).to(chunk.dtype), chunk) for chunk in chunks)


def upcast_among(places: Iterable[Place]) -> dict[Tensor, torch.dtype]:
    """The tensors that are float32 because of an upcast, each with the dtype that it had."""
    return {
        tensor: half
        for owner, name, tensor in places
        if tensor.dtype == torch.float32 and (half := History.halves.get(owner, {}).get(name))
    }


def cast(places: Iterable[Place], dtypes: Mapping[Tensor, torch.dtype]) -> None:
    """Convert tensors and their gradients, one by one, so that memory is freed as it goes."""
    History.changes += 1
    note_new_dtypes(dtypes)
    for owner, name, tensor in places:
        if tensor in dtypes:
            halves = History.halves.setdefault(owner, {})
            if dtypes[tensor] in HALF:
                halves.pop(name, None)  # the owner stays listed, for its optimizer's sake
            elif tensor.dtype in HALF:
                halves[name] = tensor.dtype
    for tensor, dtype in dtypes.items():
        # A call from a validation hook must not leave inference tensors in a model that trains.
        with torch.inference_mode(not nn.parameter.is_lazy(tensor) and tensor.is_inference()):
            data, grad = tensor.data.to(dtype), tensor.grad
            grad = None if grad is None else grad.detach().to(dtype)
            tensor.data = data
            tensor.grad = grad
