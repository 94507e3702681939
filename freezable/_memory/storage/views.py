"""From a view of a stored weight to its values: a range of them, with a shape and strides.

A *stored* weight is a frozen parameter with no memory of its own. Its *exact values* lie off the
device, as one flat vector. Its *small copy*, if it has one, is an int8 or half-precision version
that stays on the device. A *cast* stands for the weight's copy in another dtype. It converts the
weight's values at each use, until it is *materialised* as a real copy on the device.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..._torch.private.subclasses import Layout, make_wrapper
from ..._torch.tensors import bytes_spanned
from .small import SmallCopy
from .weight import LazyCast, Weight


class Source(NamedTuple):
    """What a stored tensor is a view of."""

    weight: Weight
    #: Set if the tensor is a view of the weight's copy in another dtype.
    cast: LazyCast | None = None
    #: Whether the tensor gives the exact values even in a forward pass, as one from `.data` does.
    bypasses_small_copy: bool = False

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the flat values. A tensor from `view(dtype)` reads their bits as another."""
        return (self.cast or self.weight).dtype

    @property
    def nbytes(self) -> int:
        """The size of all the flat values, in the cast's dtype if there is a cast."""
        return self.weight.exact_values.numel() * self.dtype.itemsize

    def prepare_for_write(self) -> None:
        """Keep a coming write through this source from reaching values that it must not change.

        A cast stands for a separate copy, so a write to it must not change the weight, and a write
        to the weight must not change any cast. So the casts concerned are materialised first.
        Before a write to the weight, its small copy is also marked as stale.
        """
        if self.cast:
            self.cast.materialise()
        else:
            self.weight.prepare_for_write()


class StoredView(Tensor):
    """The base class of `StoredTensor`, for the files that `tensor.py` itself imports."""

    _freezable_source: Source


V = TypeVar("V", bound=StoredView)


def make_stored_view(base: V, layout: Layout, source: Source) -> V:
    """A stored tensor over `source` with this layout, and the class and device of `base`."""
    # A view has to be an inference tensor exactly if its base is one. A new tensor gets that from
    # the current inference mode, so switch the mode and start again if it does not fit the base.
    if base.is_inference() != torch.is_inference_mode_enabled():
        with torch.inference_mode(base.is_inference()):
            return make_stored_view(base, layout, source)
    view = make_wrapper(type(base), layout, base.device)
    view._freezable_source = source
    return view


def view_on_host(tensor: StoredView) -> Tensor:
    """A plain CPU tensor that shares the memory of the weight's exact values. It ignores a cast."""
    exact_values = tensor._freezable_source.weight.exact_values
    return _read_view(tensor, lambda start, stop: exact_values[start:stop])


def read_exact_on_device(tensor: StoredView) -> Tensor:
    """The tensor's exact values, on its device. On a CPU they may share the weight's memory."""
    source = tensor._freezable_source
    return _read_view(tensor, (source.cast or source.weight).read)


def read_from_small_copy(tensor: StoredView, small: SmallCopy) -> Tensor:
    """The tensor's approximate values, on its device, from its weight's small copy."""
    return _read_view(tensor, functools.partial(small.read, dtype=tensor.dtype))


def copy_exact_to_device(tensor: StoredView) -> Tensor:
    """The tensor's exact values, in new memory on its device."""
    if tensor._freezable_source.cast:  # the host has the values only in the weight's own dtype
        return read_exact_on_device(tensor).clone()
    return view_on_host(tensor).to(tensor.device, copy=True)


def expose_values_for_writing(tensor: StoredView) -> Tensor:
    """Return a plain tensor that shares a stored tensor's values, so that a write changes them.

    The result views the exact values on the host, and the small copy is marked as stale. For a
    cast, the result views the cast's own copy on the device.
    """
    source = tensor._freezable_source
    source.prepare_for_write()
    if source.cast:  # it is materialised now, so its `read` gives a slice of its own copy
        return _read_view(tensor, source.cast.read)
    return view_on_host(tensor)


def _read_view(tensor: StoredView, read_range: Callable[[int, int], Tensor]) -> Tensor:
    """A plain tensor with the view's shape and strides, whose values come from `read_range`.

    `read_range(start, stop)` gives the elements `start:stop` of the flat weight. It is asked only
    for the range that the view covers, such as one of several fused experts.
    """
    # Find the range in bytes, since after `view(dtype)` the view's elements may be larger or
    # smaller than the flat weight's. Then widen the range to whole elements of the flat weight.
    start_byte = int(tensor.storage_offset()) * tensor.itemsize
    stop_byte = start_byte + bytes_spanned(tensor)
    flat_itemsize = tensor._freezable_source.dtype.itemsize
    start, surplus_bytes = divmod(start_byte, flat_itemsize)
    stop = math.ceil(stop_byte / flat_itemsize)

    flat = read_range(start, stop)
    if flat.dtype != tensor.dtype:
        # Drop what the widening has added at the front. For example, a uint8 view that begins at
        # byte 6 of a float32 weight is read from byte 4, so 2 of the uint8 elements are surplus.
        surplus_elements = surplus_bytes // tensor.itemsize
        flat = flat.view(tensor.dtype)[surplus_elements:]
    return flat.as_strided(tensor.shape, tensor.stride())
