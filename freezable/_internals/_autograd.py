"""Storages, gradient hooks, and the backward pass that is running."""

import ctypes
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

_HAS_USE_COUNT = torch.__version__ >= "2.8"
_KEY = -1  # torch counts its own hooks up from 0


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


def set_gradient_hook(param: torch.Tensor, hook: Callable[[torch.Tensor], None] | None) -> None:
    """One post-accumulate hook under a key of ours. It needs no handle, and no flag."""
    hooks: Any = param._post_accumulate_grad_hooks or OrderedDict()
    hooks.pop(_KEY, None)
    if hook:
        hooks[_KEY] = hook
        hooks.move_to_end(_KEY, last=False)  # the others may step, or clip
        param._post_accumulate_grad_hooks = hooks  # anew, as `swap_tensors` unplugs them


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` at the very end of this backward pass, after DDP has written its results."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))
