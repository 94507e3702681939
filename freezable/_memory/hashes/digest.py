"""Short hashes of tensors, for telling whether one has changed without keeping a copy.

A value is hashed as a series of headers and slabs. A *header* is bytes that describe something,
such as `b"torch.float32(2, 3)"`. A *slab* is a contiguous part of a tensor, on its own device.
"""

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

#: The most that is copied at once, to make it contiguous or to fetch it from a device.
_SLAB_ELEMENTS = 1 << 24


def digest(value: object) -> str:
    """A hash of any value, such as a tensor's dtype, shape and bits.

    The hash does not depend on strides, device or process.
    """
    hasher = hashlib.sha256()
    for header_or_slab in headers_and_slabs(value):
        if isinstance(header_or_slab, bytes):
            hasher.update(header_or_slab)
        else:
            slab = header_or_slab.cpu()
            memory = (ctypes.c_char * slab.nbytes).from_address(slab.data_ptr())  # with no copy
            hasher.update(memory)
    return hasher.hexdigest()[:32]


def headers_and_slabs(value: Any) -> Iterator[bytes | Tensor]:
    """Take a value apart into what is hashed: bytes that describe it, and contiguous tensors.

    Of a sharded tensor, only this rank's shard is hashed. Users save these hashes to compare them
    later, so what this function yields for a given value must not change between releases.
    """
    if not isinstance(value, Tensor):
        yield from _take_apart_object(value)
    elif nn.parameter.is_lazy(value) or value.is_meta:  # it has no values
        yield repr(value).encode()
    elif is_sharded(value):
        yield from headers_and_slabs(value.to_local())  # type: ignore[attr-defined]
    elif is_wrapper_subclass(value):
        yield from _take_apart_wrapper(value)
    elif value.is_quantized:
        yield from headers_and_slabs(value.dequantize())
    elif value.layout is not torch.strided:
        sparse = value.detach().to_sparse().coalesce()
        yield from headers_and_slabs([tuple(sparse.shape), sparse.indices(), sparse.values()])
    else:
        yield f"{value.dtype}{tuple(value.shape)}".encode()
        for view in _slab_sized_views(value.detach()):
            is_storage_empty = view.untyped_storage().nbytes() == 0
            if is_storage_empty:
                raise _no_data_error(value)
            # Torch may keep a conjugation or a negation as a mere flag. Apply it to the bytes.
            yield view.resolve_conj().resolve_neg().contiguous()


def _take_apart_wrapper(wrapper: Tensor) -> Iterator[bytes | Tensor]:
    """Yield the headers and slabs of a tensor subclass that keeps its data in other tensors."""
    inner_tensors, non_tensor_state = unwrapped(wrapper)
    if not inner_tensors:  # none of its attributes is a tensor, so we cannot read its values
        raise _no_data_error(wrapper)
    class_name = type(wrapper).__name__
    yield from headers_and_slabs(
        [class_name, wrapper.dtype, tuple(wrapper.shape), non_tensor_state, inner_tensors]
    )


def _take_apart_object(value: object) -> Iterator[bytes | Tensor]:
    """As `headers_and_slabs`, for anything but a tensor. An unknown kind of object is pickled."""
    if isinstance(value, Mapping):  # a module's extra state
        value = ["mapping", *value.items()]
    if isinstance(value, list | tuple):
        yield f"[{len(value)}]".encode()
        for item in value:
            yield from headers_and_slabs(item)
    elif isinstance(value, str | int | float | None | torch.dtype):
        yield repr(value).encode()
    else:
        file = io.BytesIO()
        _SetSortingPickler(file, protocol=4).dump(value)
        yield file.getvalue()


class _SetSortingPickler(pickle.Pickler):
    """Pickles a set in sorted order if its own order differs between processes, as with strings."""

    def persistent_id(self, value: object) -> list[str] | None:
        """The sorted digests of a set's items, which pickle then stores in place of the set.

        Pickle calls this for every object. None tells it to store the object as usual.
        """
        if not isinstance(value, set | frozenset):
            return None
        has_same_order_in_every_process = len(value) <= 1 or _is_numeric(value)
        if has_same_order_in_every_process:
            return None  # sorting is not needed, and would change the hashes that users have saved
        return sorted(map(digest, value))


def _is_numeric(value: object) -> bool:
    """Whether a value consists of numbers alone.

    Python orders a set by its items' `hash()`. That varies between processes for a string, but not
    for a number.
    """
    if isinstance(value, set | frozenset | tuple):
        return all(map(_is_numeric, value))
    return isinstance(value, int | float)


def _slab_sized_views(tensor: Tensor) -> Iterator[Tensor]:
    """Views that cover a tensor in order, none of them empty or above `_SLAB_ELEMENTS`."""
    if tensor.numel() == 0:
        return
    if tensor.numel() <= _SLAB_ELEMENTS:
        yield tensor
        return
    row_elements = tensor.numel() // len(tensor)
    if row_elements <= _SLAB_ELEMENTS:
        yield from torch.split(tensor, _SLAB_ELEMENTS // row_elements)
    else:
        for row in tensor.unbind():
            yield from _slab_sized_views(row)


def _no_data_error(tensor: Tensor) -> FreezableError:
    return FreezableError(
        f"A {type(tensor).__name__} of shape {tuple(tensor.shape)} has no data to read: its memory "
        "was freed, or lies outside torch. Make this call while the model's tensors are in memory."
    )
