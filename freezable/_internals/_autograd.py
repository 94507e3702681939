"""Storages, and the backward pass that is running."""

from collections.abc import Callable

import torch


def storage_users(tensor: torch.Tensor) -> int:
    """A count that goes up with each tensor that shares this one's storage."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` at the very end of this backward pass, after DDP has written its results."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))
