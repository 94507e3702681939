"""Short hashes of tensors, for telling whether one has changed without keeping a copy."""

import ctypes
import hashlib
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ._internals._distributed import is_sharded

_SLAB = 1 << 22  # elements; the most that is copied at once to make it contiguous or fetch it


def digest(value: object) -> str:
    """A hash of dtype, shape and bits. It does not depend on strides, device or process."""
    hasher = hashlib.sha256()
    _feed(hasher, value)
    return hasher.hexdigest()[:32]


def _feed(hasher: Any, value: Any) -> None:
    if isinstance(value, Mapping):  # a module's extra state
        value = ["mapping", *value.items()]
    if isinstance(value, list | tuple):
        hasher.update(f"[{len(value)}]".encode())
        for item in value:
            _feed(hasher, item)
    elif not isinstance(value, Tensor):
        is_plain = isinstance(value, str | int | float | None | torch.dtype)
        hasher.update(repr(value).encode() if is_plain else pickle.dumps(value, 4))
    elif nn.parameter.is_lazy(value) or value.is_meta:
        hasher.update(repr(value).encode())
    elif is_sharded(value):
        _feed(hasher, value.to_local())  # type: ignore[attr-defined]
    elif value.is_quantized:
        _feed(hasher, value.dequantize())
    elif value.layout is not torch.strided:
        sparse = value.detach().to_sparse().coalesce()
        _feed(hasher, [tuple(sparse.shape), sparse.indices(), sparse.values()])
    else:
        hasher.update(f"{value.dtype}{tuple(value.shape)}".encode())
        for slab in _slabs(value.detach()):
            slab = slab.cpu().resolve_conj().resolve_neg().contiguous()
            hasher.update((ctypes.c_char * slab.nbytes).from_address(slab.data_ptr()))


def _slabs(tensor: Tensor) -> Iterator[Tensor]:
    if tensor.numel() > _SLAB:
        yield from tensor.split(max(_SLAB * len(tensor) // tensor.numel(), 1))  # type: ignore[no-untyped-call]
    elif tensor.numel():
        yield tensor
