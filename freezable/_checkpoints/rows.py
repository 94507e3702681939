"""Comparing, copying and hashing some of a tensor's rows, bit for bit.

When a few new tokens train in a large embedding table, only their rows need to be saved. A table
may take gigabytes, so it is gone through in chunks, and never converted as a whole.
"""

import math
from collections.abc import Iterator, Sequence, Set
from typing import Any

import torch
from torch import Tensor

from .._memory.hashes.digest import digest
from .._torch.tensors import is_ordinary
from .values import allow_writes_to

#: How many elements are handled at once. This number must not change, since it affects the result
#: of `hash_of_other_rows`, and checkpoints store that result.
_CHUNK_SIZE = 1 << 20
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
#: What we reckon that it costs to list one row's number in a checkpoint.
_BYTES_PER_ROW_NUMBER = 8


def can_index_rows(value: object) -> bool:
    """Whether the functions in this file can handle the rows of `value`.

    They view a tensor's bits as integers, so they need a plain dense tensor that has values and is
    not a scalar. A complex tensor is ruled out, since its elements may be wider than any integer.
    So is a lazily negated tensor, which torch refuses to view in another dtype.
    """
    return is_ordinary(value) and value.dim() > 0 and not (value.is_complex() or value.is_neg())


def _as_integers(tensor: Tensor) -> Tensor:
    """View a tensor's bits as integers.

    In this view NaN equals itself, and torch can index the view whatever the tensor's dtype is.
    """
    return tensor.detach().view(_INTEGER_OF_SIZE[tensor.itemsize])


def cast_if_float(value: Any, dtype: torch.dtype | None) -> Any:
    """Convert an ordinary float tensor to a float `dtype`. In any other case, return `value`."""
    if dtype is None or not dtype.is_floating_point:
        return value
    if is_ordinary(value) and value.is_floating_point():
        return value.to(dtype)
    return value


def _chunks(tensor: Tensor, length: int) -> Iterator[slice]:
    """Divide the first `length` rows into slices of about `_CHUNK_SIZE` elements."""
    row_size = max(math.prod(tensor.shape[1:]), 1)
    step = max(_CHUNK_SIZE // row_size, 1)
    for start in range(0, length, step):
        yield slice(start, min(start + step, length))


def can_compare_by_rows(old: object, new: object) -> bool:
    """Whether two tensors have equally shaped rows, and the same dtype or two float dtypes."""
    return (
        isinstance(old, Tensor)
        and isinstance(new, Tensor)
        and can_index_rows(old)
        and can_index_rows(new)
        and old.shape[1:] == new.shape[1:]
        and (old.dtype == new.dtype or (old.is_floating_point() and new.is_floating_point()))
    )


def common_rows_match_except(old: Tensor, new: Tensor, rows: Set[int]) -> bool:
    """Whether two tensors are equal outside `rows`. Rows that only one tensor has are ignored."""
    differing = _differing_rows(old, new, give_up_above=len(rows))
    return differing is not None and all(row in rows for row in differing)


def have_equal_rows(old: Tensor, new: Tensor) -> bool:
    """Whether `old` has exactly the rows of `new`, once it is converted to the dtype of `new`."""
    return len(old) == len(new) and common_rows_match_except(old, new, rows=set())


def _differing_rows(old: Tensor, new: Tensor, *, give_up_above: int) -> list[int] | None:
    """The numbers of the rows that differ, or None if there are more than `give_up_above`.

    `old` is compared in the dtype of `new`. Rows that only one tensor has are ignored.
    """
    rows: list[int] = []
    for chunk in _chunks(new, min(len(old), len(new))):
        before = _as_integers(old.detach()[chunk].to(new.device, new.dtype))
        after = _as_integers(new[chunk])
        if torch.equal(before, after):
            continue
        row_differs = (before != after).reshape(len(after), -1).any(dim=1)
        rows_in_chunk = row_differs.nonzero()[:, 0]
        if len(rows) + len(rows_in_chunk) > give_up_above:
            return None
        rows += (rows_in_chunk + chunk.start).tolist()
    return rows


def rows_worth_storing_alone(old: Any, new: Tensor) -> list[int] | None:
    """The rows that changed or were added, or None if the tensor is better stored whole.

    A checkpoint may store these rows alone, if the model that loads it already has the other rows.
    The tensor is better stored whole in three cases:

    - Its rows cannot be compared with those of `old`.
    - More than half of the rows that both tensors have differ, as when a new head has trained. The
      head's unchanged rows still have their random initial values, which a fresh model would lack.
    - The list of row numbers would take at least as many bytes as the rows that are left out.
    """
    if not can_compare_by_rows(old, new):
        return None
    in_both = min(len(old), len(new))
    rows = _differing_rows(old, new, give_up_above=in_both // 2)
    if rows is None:
        return None
    rows += range(in_both, len(new))
    row_bytes = math.prod(new.shape[1:]) * new.itemsize
    bytes_saved = (len(new) - len(rows)) * row_bytes
    if bytes_saved <= _BYTES_PER_ROW_NUMBER * len(rows):
        return None
    return rows


def _index_of(rows: Sequence[int], tensor: Tensor) -> Tensor:
    """These row numbers as an index on the tensor's device."""
    return torch.tensor(rows, dtype=torch.int64, device=tensor.device)


def take_rows(tensor: Tensor, rows: Sequence[int]) -> Tensor:
    """A copy of these rows."""
    return _as_integers(tensor)[_index_of(rows, tensor)].contiguous().view(tensor.dtype)


def put_rows(tensor: Tensor, rows: Sequence[int], values: Tensor) -> None:
    """Overwrite these rows in place."""
    # `allow_writes_to` enters inference mode for an inference tensor, as torch requires.
    with allow_writes_to(tensor), torch.no_grad():
        _as_integers(tensor)[_index_of(rows, tensor)] = _as_integers(
            values.to(tensor.device, tensor.dtype)
        )


def hash_of_other_rows(tensor: Tensor, rows: Sequence[int], dtype: torch.dtype | None) -> str:
    """Hash the rows that are not in `rows`. With a float `dtype`, cast a float tensor to it first.

    A checkpoint that stores only `rows` keeps this hash, to check that the model that loads the
    checkpoint has the same values in the other rows.
    """
    is_hashed = torch.ones(len(tensor), dtype=torch.bool, device=tensor.device)
    is_hashed[_index_of(rows, tensor)] = False
    hashes = []
    for chunk in _chunks(tensor, len(tensor)):
        part = _as_integers(cast_if_float(tensor.detach()[chunk], dtype))
        if not is_hashed[chunk].all():  # indexing copies the chunk, so do it only where needed
            part = part[is_hashed[chunk]]
        hashes.append(digest(part))
    return digest(hashes)
