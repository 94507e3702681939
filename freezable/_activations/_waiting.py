"""Shrinking a saved tensor once nothing else holds it.

Shrinking it sooner would cost memory. A ReLU's output that a trainable layer or the caller keeps
anyway would be held twice, whole and as bits.
"""

import threading
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from .._torch._autograd import storage_users
from .._torch._saved import version
from ._stand_ins import Restore

#: How many storages are watched. Those that stay in use for longer are left whole.
PATIENCE = 16


class Waiting:
    """Stands in for a saved tensor: first with the tensor, later with what `shrink` makes of it."""

    def __init__(self, tensor: Tensor, shrink: Callable[[Tensor], Restore | None]) -> None:
        self.kept: Tensor | Restore = tensor.detach()
        self.version, self.stream, self.shrink = version(tensor), _stream(tensor), shrink
        queue = _THREAD.queue
        queue.setdefault(tensor.untyped_storage().data_ptr(), []).append(weakref.ref(self))
        if len(queue) > PATIENCE:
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
        self.queue: dict[int, list[weakref.ref[Waiting]]] = {}


_THREAD = _Thread()


def shrink_unshared() -> None:
    queue = _THREAD.queue
    for address, refs in list(queue.items()):
        group = [(one, one.kept) for ref in refs if (one := ref()) and isinstance(one.kept, Tensor)]
        if group:
            first = group[0][1]
            storage = first.untyped_storage()  # while we hold this object, it counts as a user
            if storage_users(first) > len(group) + 1:
                continue
            # Shrinking at least halves a tensor. Many overlapping views could still end up larger.
            if sum(tensor.nbytes for _, tensor in group) <= 2 * storage.nbytes():
                for one, tensor in group:
                    if version(tensor) == one.version and _stream(tensor) == one.stream:
                        one.kept = one.shrink(tensor) or tensor
        del queue[address]


def _stream(tensor: Tensor) -> object:
    """Work on another CUDA stream might read the tensor before it has been written."""
    return torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
