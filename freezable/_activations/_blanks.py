"""Stand-ins for saved tensors of which only the shape counts.

Kernels want real memory with the original's strides, though no value in it affects a result. So
where possible, a blank is a view of memory that is allocated anyway.
"""

import threading
import weakref

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .._torch._saved import has_storage, is_traced


class _Spare:
    """Memory that the blanks on one device share in a backward pass with `create_graph=True`.

    Such a pass saves each blank again, and would hold more than torch does if each had its own.
    """

    size = 0
    memory: Tensor | None = None


#: From this many bytes on, a blank is worth the hook that lets it borrow the gradient's memory.
LARGE = 2**20

_SPARES: weakref.WeakValueDictionary[torch.device, _Spare] = weakref.WeakValueDictionary()
#: Has the `gradient` that has just arrived at the node which this thread is about to run.
_ARRIVED = threading.local()


class Blank:
    __slots__ = ("device", "dtype", "shape", "size", "spare", "strides")

    def __init__(self, node: Node, tensor: Tensor) -> None:
        self.shape, self.strides = tensor.shape, tensor.stride()
        self.dtype, self.device, self.size = tensor.dtype, tensor.device, _extent(tensor)
        self.spare = _SPARES.get(self.device) or _SPARES.setdefault(self.device, _Spare())
        self.spare.size = max(self.spare.size, self.size)
        if self.size >= LARGE:
            node.register_prehook(_note_gradient)

    def __call__(self) -> Tensor:
        if is_traced():  # a tracer cannot record a storage
            words = self.size // self.dtype.itemsize
            memory = torch.empty(words, dtype=self.dtype, device=self.device)
            return memory.as_strided(self.shape, self.strides)
        blank = torch.empty(0, dtype=self.dtype, device=self.device)
        return blank.set_(self._memory().untyped_storage(), 0, self.shape, self.strides)

    def _memory(self) -> Tensor:
        spare, gradient = self.spare, vars(_ARRIVED).pop("gradient", None)
        if torch.is_grad_enabled():
            if spare.memory is None or len(spare.memory) < self.size:
                spare.memory = torch.empty(spare.size, dtype=torch.uint8, device=self.device)
            return spare.memory
        if type(gradient) is Tensor and has_storage(gradient):
            storage = gradient.untyped_storage()
            if storage.device == self.device and storage.nbytes() >= self.size:
                return gradient
        return torch.empty(self.size, dtype=torch.uint8, device=self.device)


def _note_gradient(gradients: tuple[Tensor | None, ...]) -> None:
    _ARRIVED.gradient = gradients[0]


def _extent(tensor: Tensor) -> int:
    """The bytes from the first element to the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return (1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride()))) * tensor.itemsize
