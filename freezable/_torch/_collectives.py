"""Keeping a piece of code from talking to other ranks."""

import contextlib
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class _NoCollectives(TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError(f"{func} would wait for the other ranks.")
        return func(*args, **(kwargs or {}))


def refusing_collectives() -> AbstractContextManager[Any]:
    """Inside this, an operation that involves other ranks raises before it sends anything."""
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    return _NoCollectives() if has_ranks else contextlib.nullcontext()  # type: ignore[no-untyped-call]
