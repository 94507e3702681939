"""From a view of a stored weight to its values: a range of them, with a shape and strides.

A *stored* weight is a frozen parameter with no memory of its own. Its *exact values* lie off the
device, as one flat vector.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..._torch.private.subclasses import Layout, make_wrapper
from ..._torch.tensors import extent
from .weight import Cast, Weight


class Source(NamedTuple):
    """What a stored tensor is a view of."""

    weight: Weight
    #: Set if it is a view of the weight's copy in another dtype.
    cast: Cast | None = None
    #: Whether even a forward pass reads the exact values through it.
    is_exact: bool = False

    @property
    def values(self) -> Weight | Cast:
        return self.cast or self.weight


class StoredView(Tensor):
    """What reading needs of a `StoredTensor`, which is this class's only subclass."""

    _freezable_source: Source


V = TypeVar("V", bound=StoredView)


def make_view(base: V, layout: Layout, source: Source) -> V:
    """A stored tensor over `source` with this layout, and the class and device of `base`."""
    if base.is_inference() != torch.is_inference_mode_enabled():
        with torch.inference_mode(base.is_inference()):  # a view is of the same kind as its base
            return make_view(base, layout, source)
    view = make_wrapper(type(base), layout, base.device)
    view._freezable_source = source
    return view


def from_range(tensor: StoredView, read: Callable[[int, int], Tensor]) -> Tensor:
    """A plain tensor with the view's shape and strides, whose values come from `read`.

    `read(start, stop)` gives that range of the flat weight. It is asked only for the range that the
    view covers, such as one of several fused experts.
    """
    # `start` and `stop` count elements of the flat weight, and are rounded outwards.
    unit = tensor._freezable_source.values.dtype.itemsize  # `view(dtype)` may have another size
    first_byte = int(tensor.storage_offset()) * tensor.itemsize
    start, skipped = divmod(first_byte, unit)
    flat = read(start, -(-(first_byte + extent(tensor)) // unit))
    if flat.dtype != tensor.dtype:
        flat = flat.view(tensor.dtype)[skipped // tensor.itemsize :]
    return flat.as_strided(tensor.shape, tensor.stride())


def on_host(tensor: StoredView) -> Tensor:
    """A plain tensor over the exact values, on the CPU. It is no copy."""
    exact = tensor._freezable_source.weight.exact
    return from_range(tensor, lambda start, stop: exact[start:stop])


def read_exactly(tensor: StoredView) -> Tensor:
    """The exact values, on the device."""
    return from_range(tensor, tensor._freezable_source.values.read)


def lend(tensor: StoredView) -> Tensor:
    """A plain tensor over the exact values where they lie. A write through it takes effect.

    Unlike `on_host`, it tells the weight to expect a write, so that its copies stay right.
    """
    source = tensor._freezable_source
    if source.cast:  # it becomes a real copy, so that a write leaves the weight alone
        source.cast.before_write()
        return read_exactly(tensor)
    source.weight.before_write()
    return on_host(tensor)
