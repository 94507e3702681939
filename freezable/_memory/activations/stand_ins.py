"""Small stand-ins for saved tensors, from which the backward pass computes the same gradients.

Each has the strides of the original, since they decide which kernel runs.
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
from ..._torch.tensors import extent, pack_bits

Restore: TypeAlias = Callable[[], Tensor]
#: A hashable elementwise function, as `(function, *settings)`.
Elementwise: TypeAlias = tuple[Any, ...]


def indices(tensor: Tensor, limit: int) -> Restore:
    """For indices below `limit`: the narrowest type that holds them."""
    types = (torch.uint8, torch.uint16, torch.int32, torch.int64)
    return tensor.to(next(t for t in types if limit - 1 <= torch.iinfo(t).max)).long


def nonzero(tensor: Tensor) -> Restore:
    """For a ReLU's output."""
    return _bits(tensor, Tensor.bool, 0.0, 1.0)


def positive(tensor: Tensor) -> Restore:
    """For what has one slope above zero and another elsewhere."""
    return _bits(tensor, lambda x: x > 0, -1.0, 1.0)


def sign(tensor: Tensor) -> Restore:
    """For PReLU, whose first derivative puts zero below, and its second above."""
    return _sum(positive(tensor), _bits(tensor, lambda x: x == 0, 0.0, 1.0))


def sloped(tensor: Tensor, function: Elementwise) -> Restore | None:
    """For the input of a function that is flat in some places and has one slope in the others.

    torch is asked which is which, since the answer at an edge depends on its version and the dtype.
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
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        y = function[0](x, *function[1:])
    return torch.autograd.grad(y, x, y.detach().fill_(1))[0].bool()


@functools.lru_cache
def _flat_and_sloped(function: Elementwise, dtype: torch.dtype) -> tuple[float, float] | None:
    """An input of each kind, if there is one."""
    edges = [edge or 0.0 for edge in function[1:]]
    tries = [0.0, -1.0, 1.0, -math.inf, math.inf, sum(edges) / 2]
    x = torch.tensor([t for t in tries if not math.isnan(t)], dtype=torch.float64, device="cpu")
    x = x.to(dtype)
    found = dict(zip(_has_slope(function, x).tolist(), x.tolist()))
    return (found[False], found[True]) if len(found) == 2 else None


def _sum(first: Restore, second: Restore) -> Restore:
    return lambda: first().add_(second())


def _bits(tensor: Tensor, test: Callable[[Tensor], Tensor], no: float, yes: float) -> Restore:
    """One bit for each element of a dense tensor, which comes back as `no` or `yes`."""
    shape, strides, dtype = tensor.shape, tensor.stride(), tensor.dtype
    packed = pack_bits(test(tensor.as_strided([tensor.numel()], [1])))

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
        self.shape, self.strides = tensor.shape, tensor.stride()
        self.dtype, self.device, self.size = tensor.dtype, tensor.device, extent(tensor)
        self.scratch = _SCRATCH.get(self.device) or _SCRATCH.setdefault(self.device, _Scratch())
        self.scratch.size = max(self.scratch.size, self.size)
        if self.size >= _LARGE:
            node.register_prehook(_remember_gradient)

    def __call__(self) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=self.device)
        return empty.set_(self._memory().untyped_storage(), 0, self.shape, self.strides)

    def _memory(self) -> Tensor:
        scratch, gradient = self.scratch, vars(_ARRIVED).pop("gradient", None)
        if torch.is_grad_enabled():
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
    caller keeps anyway would be held twice, whole and as bits.
    """

    def __init__(self, tensor: Tensor, shrink: Callable[[Tensor], Restore | None]) -> None:
        self.kept: Tensor | Restore = tensor.detach()
        self.version, self.stream, self.shrink = version(tensor), _stream(tensor), shrink
        queue = _THREAD.queue
        queue.setdefault(tensor.untyped_storage().data_ptr(), []).append(weakref.ref(self))
        if len(queue) > _MOST_WAITING:
            del queue[next(iter(queue))]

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
    def __init__(self) -> None:
        #: By the address of their memory, oldest first. Weak, so as to keep no graph's tensors.
        self.queue: dict[int, list[weakref.ref[ShrinkLater]]] = {}


_THREAD = _Thread()


def shrink_unshared() -> None:
    """Shrink the saved tensors whose memory nothing else uses any more."""
    queue = _THREAD.queue
    for address, refs in list(queue.items()):
        group = [(one, one.kept) for ref in refs if (one := ref()) and isinstance(one.kept, Tensor)]
        if group:
            first = group[0][1]
            if has_other_users(first, len(group)):
                continue
            # Shrinking at least halves a tensor. Many overlapping views could still end up larger.
            if sum(tensor.nbytes for _, tensor in group) <= 2 * first.untyped_storage().nbytes():
                for one, tensor in group:
                    if version(tensor) == one.version and _stream(tensor) == one.stream:
                        one.kept = one.shrink(tensor) or tensor
        del queue[address]


def _stream(tensor: Tensor) -> object:
    """Work on another stream might read the tensor before it has been written."""
    if tensor.is_cpu:
        return None
    return torch.get_device_module(tensor.device).current_stream(tensor.device)
