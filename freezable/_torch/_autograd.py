"""Storages, gradient hooks, and the backward pass that is running."""

import ctypes
from collections.abc import Callable
from typing import Any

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


def is_alone(tensor: torch.Tensor) -> bool:
    """Whether no other tensor shares its storage."""
    return storage_users(tensor) == storage_users(torch.empty(1, device="cpu"))


def gradient_hooks(param: torch.Tensor) -> Any:
    """The ordered dict of the hooks that run once a gradient has been accumulated, or None."""
    return param._post_accumulate_grad_hooks


def set_gradient_hooks(param: torch.Tensor, hooks: Any) -> None:
    """Connect that dict to autograd. Unlike the public call, this works on a frozen parameter."""
    param._post_accumulate_grad_hooks = hooks


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` at the very end of this backward pass, after DDP has written its results."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))
