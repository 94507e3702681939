"""Short hashes of tensors, for telling whether one has changed without keeping a copy."""

import ctypes
import hashlib
import io
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..._errors import FreezableError
from ..._torch.private.fsdp import is_sharded
from ..._torch.tensors import is_wrapper_subclass, unwrapped

_SLAB = 1 << 24  # elements; the most that is copied at once to make it contiguous or fetch it


def digest(value: object) -> str:
    """A hash of dtype, shape and bits. It does not depend on strides, device or process."""
    hasher = hashlib.sha256()
    for piece in pieces(value):
        if isinstance(piece, bytes):
            hasher.update(piece)
        else:
            slab = piece.cpu()
            hasher.update((ctypes.c_char * slab.nbytes).from_address(slab.data_ptr()))
    return hasher.hexdigest()[:32]


def pieces(value: Any) -> Iterator[bytes | Tensor]:
    """Take a value apart into the pieces to hash.

    A piece is either bytes that describe something, or a contiguous part of a tensor (a *slab*) on
    its own device. Users store fingerprints, so what this yields for a given value must not change.
    """
    if not isinstance(value, Tensor):
        yield from _pieces_of_object(value)
    elif nn.parameter.is_lazy(value) or value.is_meta:  # it has no values
        yield repr(value).encode()
    elif is_sharded(value):
        yield from pieces(value.to_local())  # type: ignore[attr-defined]
    elif is_wrapper_subclass(value):  # a subclass that keeps its data in other tensors
        parts, settings = unwrapped(value)
        if not parts:
            raise _unreadable(value)
        yield from pieces([type(value).__name__, value.dtype, tuple(value.shape), settings, parts])
    elif value.is_quantized:
        yield from pieces(value.dequantize())
    elif value.layout is not torch.strided:
        sparse = value.detach().to_sparse().coalesce()
        yield from pieces([tuple(sparse.shape), sparse.indices(), sparse.values()])
    else:
        yield f"{value.dtype}{tuple(value.shape)}".encode()
        for slab in _slabs(value.detach()):
            if not slab.untyped_storage().nbytes():
                raise _unreadable(value)
            yield slab.resolve_conj().resolve_neg().contiguous()


def _pieces_of_object(value: object) -> Iterator[bytes | Tensor]:
    """As `pieces`, for anything but a tensor. What is no container or plain value is pickled."""
    if isinstance(value, Mapping):  # a module's extra state
        value = ["mapping", *value.items()]
    if isinstance(value, list | tuple):
        yield f"[{len(value)}]".encode()
        for item in value:
            yield from pieces(item)
    elif isinstance(value, str | int | float | None | torch.dtype):
        yield repr(value).encode()
    else:
        file = io.BytesIO()
        _Pickler(file, protocol=4).dump(value)
        yield file.getvalue()


class _Pickler(pickle.Pickler):
    """Sorts each set whose order would differ from process to process, as that of strings does."""

    def persistent_id(self, value: object) -> list[str] | None:
        if isinstance(value, set | frozenset) and len(value) > 1 and not _is_numeric(value):
            return sorted(map(digest, value))
        return None


def _is_numeric(value: object) -> bool:
    """Whether it consists of numbers alone, whose hashes are the same in every process."""
    if isinstance(value, set | frozenset | tuple):
        return all(map(_is_numeric, value))
    return isinstance(value, int | float)


def _slabs(tensor: Tensor) -> Iterator[Tensor]:
    """Views that cover a tensor in order, each with at most `_SLAB` elements and at least one."""
    if tensor.numel() > _SLAB:
        rows_per_slab = _SLAB * len(tensor) // tensor.numel()
        # If even one row is too large, each row is split in its turn.
        parts = torch.split(tensor, rows_per_slab) if rows_per_slab else tensor.unbind()
        for part in parts:
            yield from _slabs(part)
    elif tensor.numel():
        yield tensor


def _unreadable(tensor: Tensor) -> FreezableError:
    return FreezableError(
        f"A {type(tensor).__name__} of shape {tuple(tensor.shape)} has no data to read: its memory "
        "was freed, or lies outside torch. Make this call while the model's tensors are in memory."
    )
