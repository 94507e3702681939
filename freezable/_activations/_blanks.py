"""Stand-ins for saved tensors of which only the shape counts.

Kernels want real memory with the original's strides, though no value in it reaches a result. So a
blank is laid over memory that is there anyway, where it can be.
"""

import threading
import weakref

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .._internals._saved import has_storage
from ._stand_ins import Restore


class _Spare:
    """Memory that the blanks on one device share in a backward pass with `create_graph=True`.

    Such a pass saves each blank again, and would hold more than torch does if each had its own.
    """

    size = 0
    memory: Tensor | None = None


_SPARES: weakref.WeakValueDictionary[torch.device, _Spare] = weakref.WeakValueDictionary()
#: Has the `gradient` that has just arrived at the node which this thread is about to run.
_ARRIVED = threading.local()


def blank(node: Node, tensor: Tensor) -> Restore:
    shape, strides, dtype, device = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
    size = (1 + sum((n - 1) * step for n, step in zip(shape, strides))) * dtype.itemsize
    spare = _SPARES.get(device) or _SPARES.setdefault(device, _Spare())
    spare.size = max(spare.size, size)
    node.register_prehook(_note_gradient)

    def restore() -> Tensor:
        gradient = vars(_ARRIVED).pop("gradient", None)
        if torch.is_grad_enabled():
            if spare.memory is None or len(spare.memory) < size:
                spare.memory = torch.empty(spare.size, dtype=torch.uint8, device=device)
            memory = spare.memory
        elif gradient is not None and _has_room(gradient, size, device):
            memory = gradient
        else:
            memory = torch.empty(size, dtype=torch.uint8, device=device)
        storage = memory.untyped_storage()
        return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)

    return restore


def _note_gradient(gradients: tuple[Tensor | None, ...]) -> None:
    _ARRIVED.gradient = gradients[0]


def _has_room(tensor: Tensor, size: int, device: torch.device) -> bool:
    is_usable = type(tensor) is Tensor and tensor.device == device and has_storage(tensor)
    return is_usable and tensor.untyped_storage().nbytes() >= size
