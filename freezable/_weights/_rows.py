"""Comparing and hashing tensors row by row. A row is one index of the first dimension."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._model._digest import digest
from ._memory import is_plain

#: How many elements are handled at once. It decides what `hash_of_other_rows` returns, which is
#: stored, so it must not change.
_BLOCK = 1 << 20
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def has_rows(value: object) -> bool:
    return (
        isinstance(value, Tensor)
        and is_plain(value)
        and value.dim() > 0
        and not (value.is_complex() or value.is_neg())
    )


def bits(tensor: Tensor) -> Tensor:
    """A view as integers, in which NaN equals itself, and which torch can index in every dtype."""
    return tensor.detach().view(_INTEGERS[tensor.itemsize])


def as_dtype(value: Any, dtype: torch.dtype | None) -> Any:
    """A float tensor as loading would round it to this dtype, and anything else as it is."""
    if isinstance(value, Tensor) and is_plain(value) and value.is_floating_point():
        return value.to(dtype) if dtype is not None and dtype.is_floating_point else value
    return value


def _blocks(tensor: Tensor, length: int) -> Iterator[slice]:
    step = max(_BLOCK // max(math.prod(tensor.shape[1:]), 1), 1)
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def are_comparable(old: object, new: object) -> bool:
    """Whether two tensors have rows of one shape, in dtypes that loading converts."""
    return (
        isinstance(old, Tensor)
        and isinstance(new, Tensor)
        and has_rows(old)
        and has_rows(new)
        and old.shape[1:] == new.shape[1:]
        and (old.dtype == new.dtype or (old.is_floating_point() and new.is_floating_point()))
    )


def differing_rows(old: Tensor, new: Tensor, limit: int) -> list[int] | None:
    """Which of the rows that both tensors have differ, or None if more than `limit` do."""
    rows: list[int] = []
    for block in _blocks(new, min(len(old), len(new))):
        before, after = bits(old.detach()[block].to(new.device, new.dtype)), bits(new[block])
        if not torch.equal(before, after):
            differ = (before != after).reshape(len(after), -1).any(1).nonzero()[:, 0]
            if len(rows) + len(differ) > limit:
                return None
            rows += (differ + block.start).tolist()
    return rows


def few_changed_rows(old: Any, new: Tensor) -> list[int] | None:
    """The rows that changed or were added, or None if the tensor is better stored whole.

    Rows that are left out must be rebuilt to load the others. A new layer usually cannot be, so
    one that has trained is stored whole even if some of its rows have never moved.
    """
    if not are_comparable(old, new):
        return None
    shared = min(len(old), len(new))
    if (rows := differing_rows(old, new, shared // 2)) is None:
        return None
    rows += range(shared, len(new))
    saved = (len(new) - len(rows)) * math.prod(new.shape[1:]) * new.itemsize
    return rows if saved > 8 * len(rows) else None


def index_of(rows: Sequence[int], tensor: Tensor) -> Tensor:
    return torch.tensor(rows, dtype=torch.int64, device=tensor.device)


def take_rows(tensor: Tensor, rows: Sequence[int]) -> Tensor:
    return bits(tensor)[index_of(rows, tensor)].contiguous().view(tensor.dtype)


def hash_of_other_rows(tensor: Tensor, rows: Sequence[int], dtype: torch.dtype | None) -> str:
    """A hash of all but these rows, as they would be in this dtype."""
    kept = torch.ones(len(tensor), dtype=torch.bool, device=tensor.device)
    kept[index_of(rows, tensor)] = False
    hashes = []
    for block in _blocks(tensor, len(tensor)):
        part = as_dtype(tensor.detach()[block], dtype)
        hashes.append(digest(bits(part) if kept[block].all() else bits(part)[kept[block]]))
    return digest(hashes)
