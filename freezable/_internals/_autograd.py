"""Storages, and the backward pass that is running."""

import ctypes
from collections.abc import Callable

import torch

_HAS_USE_COUNT = torch.__version__ >= "2.8"


def storage_users(tensor: torch.Tensor) -> int:
    """A count that goes up with each tensor that shares this one's storage."""
    address = tensor.untyped_storage()._cdata
    if _HAS_USE_COUNT:
        return torch._C._storage_Use_Count(address)
    # Before torch 2.8, only CUDA builds have that function. The count that it reads is a storage's
    # first field, after the pointer to its virtual table.
    return ctypes.c_uint32.from_address(address + ctypes.sizeof(ctypes.c_void_p)).value


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` at the very end of this backward pass, after DDP has written its results."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))
