"""Small stand-ins for saved tensors, from which the backward pass computes the same gradients.

A *stand-in* is a callable that autograd keeps in place of a saved tensor. The tensor that it
returns has the strides of the original, since they decide which kernel runs.
"""

import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ..._torch.private.autograd import has_other_users, has_storage, version
from ..._torch.tensors import extent, pack_bits_

#: A stand-in. The backward pass calls it, and uses the result in place of the saved tensor.
Restore: TypeAlias = Callable[[], Tensor]
#: A hashable elementwise function, as `(function, *settings)`.
Elementwise: TypeAlias = tuple[Any, ...]


def indices(tensor: Tensor, limit: int) -> Restore:
    """A stand-in that keeps indices below `limit` in the narrowest type that holds them."""
    dtypes = (torch.uint8, torch.uint16, torch.int32, torch.int64)
    narrowest = next(dtype for dtype in dtypes if limit - 1 <= torch.iinfo(dtype).max)
    short_indices = tensor.to(narrowest)
    return short_indices.long  # the method itself, which the backward pass calls


def nonzero(tensor: Tensor) -> Restore:
    """A stand-in for a ReLU's output, which keeps only whether each element is nonzero."""
    return _bits(tensor, Tensor.bool, 0.0, 1.0)


def positive(tensor: Tensor) -> Restore:
    """A stand-in that keeps only whether each element is above zero, as a leaky ReLU needs."""
    return _bits(tensor, lambda x: x > 0, -1.0, 1.0)


def sign(tensor: Tensor) -> Restore:
    """A stand-in for PReLU's input, which keeps only the sign of each element: -1, 0 or 1.

    Zero needs its own value. PReLU's first derivative treats it as negative, and its second as
    positive.
    """
    return _sum(positive(tensor), _bits(tensor, lambda x: x == 0, 0.0, 1.0))


def sloped(tensor: Tensor, function: Elementwise) -> Restore | None:
    """A stand-in for the input of a function that is flat in places and has one slope elsewhere.

    It keeps only which elements have the slope. torch is asked which do, since the answer at an
    edge depends on its version and the dtype. Returns None if no flat input or no sloped one is
    found.
    """
    values = _flat_and_sloped(function, tensor.dtype)
    if values is None:
        return None
    restore = _bits(tensor, lambda x: _has_slope(function, x), *values)
    # On a CPU, a NaN's slope depends on whether it falls in a kernel's vectorised part.
    if tensor.is_cpu and tensor.max().isnan():
        return _sum(restore, _bits(tensor, Tensor.isnan, 0.0, math.nan))
    return restore


def _has_slope(function: Elementwise, x: Tensor) -> Tensor:
    """For each element of `x`, whether the function's derivative is nonzero there."""
    operation, *settings = function
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        y = operation(x, *settings)
    ones = y.detach().fill_(1)  # in the memory of `y`, whose values are not needed
    (derivative,) = torch.autograd.grad(y, x, ones)
    return derivative.bool()


@functools.lru_cache
def _flat_and_sloped(function: Elementwise, dtype: torch.dtype) -> tuple[float, float] | None:
    """One input at which the function is flat and one at which it is not, if both are found."""
    # The settings, such as a clamp's bounds, say where the slope changes. One may be None.
    edges = [edge or 0.0 for edge in function[1:]]
    candidates = [0.0, -1.0, 1.0, -math.inf, math.inf, sum(edges) / 2]
    candidates = [value for value in candidates if not math.isnan(value)]
    x = torch.tensor(candidates, dtype=torch.float64, device="cpu").to(dtype)
    by_slope = dict(zip(_has_slope(function, x).tolist(), x.tolist()))
    if len(by_slope) < 2:
        return None
    return by_slope[False], by_slope[True]


def _sum(first: Restore, second: Restore) -> Restore:
    """A stand-in that gives the sum of what two others give."""
    return lambda: first().add_(second())


def _bits(tensor: Tensor, test: Callable[[Tensor], Tensor], no: float, yes: float) -> Restore:
    """A stand-in that keeps one bit for each element of a dense tensor.

    An element comes back as `yes` if `test` was true for it, and otherwise as `no`.
    """
    # `restore` must not refer to the tensor, or its memory would not be freed.
    shape = tensor.shape
    strides = tensor.stride()
    dtype = tensor.dtype
    packed = pack_bits_(test(tensor.as_strided([tensor.numel()], [1])))

    def restore() -> Tensor:
        table = _unpacked(no, yes, dtype, packed.device)
        return table.index_select(0, packed.int()).as_strided(shape, strides)

    return restore


@functools.lru_cache
def _unpacked(no: float, yes: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The eight values that each byte stands for."""
    rows = [[yes if byte >> bit & 1 else no for bit in range(8)] for byte in range(256)]
    return torch.tensor(rows, dtype=dtype, device=device)


class _Scratch:
    """Memory that all `ShapeOnly` stand-ins on a device share under `create_graph=True`.

    Such a pass saves each of them again, and would hold more than torch does if each had its own.
    """

    size = 0
    memory: Tensor | None = None


#: From this many bytes on, a `ShapeOnly` views the memory of the gradient, which takes a hook.
_LARGE = 2**20

_SCRATCH: weakref.WeakValueDictionary[torch.device, _Scratch] = weakref.WeakValueDictionary()
#: Has the `gradient` that has just arrived at the node which this thread is about to run.
_ARRIVED = threading.local()


class ShapeOnly:
    """Stands in for a tensor of which only the shape counts.

    A kernel needs real memory with the original's strides, though no value in it affects a result.
    So where possible, it gets a view of memory that is allocated anyway.
    """

    __slots__ = ("device", "dtype", "scratch", "shape", "size", "strides")

    def __init__(self, node: Node, tensor: Tensor) -> None:
        self.shape = tensor.shape
        self.strides = tensor.stride()
        self.dtype = tensor.dtype
        self.device = tensor.device
        self.size = extent(tensor)  # in bytes
        self.scratch = _SCRATCH.get(self.device) or _SCRATCH.setdefault(self.device, _Scratch())
        self.scratch.size = max(self.scratch.size, self.size)
        if self.size >= _LARGE:  # worth a hook, so that `_memory` can borrow the gradient's memory
            node.register_prehook(_remember_gradient)

    def __call__(self) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=self.device)
        return empty.set_(self._memory().untyped_storage(), 0, self.shape, self.strides)

    def _memory(self) -> Tensor:
        """A tensor with enough storage: the scratch memory, the gradient, or a new one."""
        scratch = self.scratch
        gradient = vars(_ARRIVED).pop("gradient", None)
        if torch.is_grad_enabled():  # a backward pass with `create_graph=True`
            if scratch.memory is None or len(scratch.memory) < self.size:
                scratch.memory = torch.empty(scratch.size, dtype=torch.uint8, device=self.device)
            return scratch.memory
        if type(gradient) is Tensor and has_storage(gradient):
            storage = gradient.untyped_storage()
            if storage.device == self.device and storage.nbytes() >= self.size:
                return gradient
        return torch.empty(self.size, dtype=torch.uint8, device=self.device)


def _remember_gradient(gradients: tuple[Tensor | None, ...]) -> None:
    _ARRIVED.gradient = gradients[0]


#: How many storages may wait to be shrunk. Beyond that, the oldest is left as it is.
_MOST_WAITING = 16


class ShrinkLater:
    """Stands in for a saved tensor: first with the tensor, later with what `shrink` makes of it.

    It shrinks once nothing else holds it. Otherwise a ReLU's output that a trainable layer or the
    caller keeps anyway would be kept twice, whole and as bits.
    """

    def __init__(self, tensor: Tensor, shrink: Callable[[Tensor], Restore | None]) -> None:
        self.kept: Tensor | Restore = tensor.detach()
        self.version = version(tensor)
        self.stream = _stream(tensor)
        self.shrink = shrink
        # Wait for `shrink_unshared`. One that drops out of the queue just keeps its whole tensor.
        queue = _THREAD.queue
        address = tensor.untyped_storage().data_ptr()
        queue.setdefault(address, []).append(weakref.ref(self))
        if len(queue) > _MOST_WAITING:
            oldest = next(iter(queue))
            del queue[oldest]

    def __call__(self) -> Tensor:
        kept = self.kept
        if not isinstance(kept, Tensor):
            return kept()
        if version(kept) != self.version:  # torch leaves this check to whoever packs a tensor
            raise RuntimeError(
                "One of the variables needed for gradient computation has been modified by an "
                f"inplace operation: an activation of shape {list(kept.shape)}. Make that "
                "operation out of place."
            )
        return kept


class _Thread(threading.local):
    """The stand-ins that this thread has made, and that wait to be shrunk."""

    def __init__(self) -> None:
        #: By the address of their memory, oldest first. Weak, so as to keep no graph's tensors.
        self.queue: dict[int, list[weakref.ref[ShrinkLater]]] = {}


_THREAD = _Thread()


def shrink_unshared() -> None:
    """Shrink the saved tensors whose memory nothing else uses any more."""
    queue = _THREAD.queue
    for address, refs in list(queue.items()):
        waiting: dict[ShrinkLater, Tensor] = {}
        for ref in refs:
            stand_in = ref()
            if stand_in is not None and isinstance(stand_in.kept, Tensor):
                waiting[stand_in] = stand_in.kept
        if waiting:
            first = next(iter(waiting.values()))
            if has_other_users(first, len(waiting)):
                continue
            _shrink_views(waiting, first.untyped_storage().nbytes())
        del queue[address]


def _shrink_views(views: dict[ShrinkLater, Tensor], storage_bytes: int) -> None:
    """Shrink the saved views of one storage, unless that could take more memory than it frees.

    `storage_bytes` is the size of that storage. A view that has been written to since it was saved,
    or that was saved on another stream, is left as it is.
    """
    # Shrinking at least halves a tensor. Many overlapping views could still end up larger.
    if sum(tensor.nbytes for tensor in views.values()) > 2 * storage_bytes:
        return
    for stand_in, tensor in views.items():
        if version(tensor) == stand_in.version and _stream(tensor) == stand_in.stream:
            stand_in.kept = stand_in.shrink(tensor) or tensor


def _stream(tensor: Tensor) -> object:
    """The current stream of the tensor's device, or None on a CPU.

    A tensor is shrunk only on the stream that saved it. Another might read it before it is written.
    """
    if tensor.is_cpu:
        return None
    return torch.get_device_module(tensor.device).current_stream(tensor.device)
