"""`entries`, and what an index picks of a parameter.

An index means what it means in `parameter[index]`. It is checked twice: for its type when `entries`
is called, and against each parameter's shape when a freeze uses it.

An *entry* is one element of a tensor, and a `Region` is a set of entries.
"""

import reprlib
from typing import Any

import torch
from torch import Tensor, nn

from ..._errors import FreezableError
from ..._selectors import Indexed, Selector, parse
from ..._torch.private.fsdp import is_sharded
from ..._torch.tensors import is_wrapper_subclass, size, taken_over_by
from .region import Region


def entries(selector: Selector, index: Any) -> Selector:
    """Pick some entries of the selected parameters, to freeze or to train.

    >>> new_rows = freezable.entries("head.weight", slice(1, None))
    >>> freezable.num_trainable(freezable.train_only(model, new_rows))
    8

    Frozen entries get a zero gradient, and stay bit-identical under every optimizer. `freeze`,
    `unfreeze`, `train_only` and `FreezeSchedule` take this selector, in `exclude` too. For rows, a
    string does the same: `"head.weight[1:]"`.

    Args:
        selector: The parameters. The index has to be valid for each of them.
        index: What `parameter[index]` takes: a slice or a list of rows, a tuple of slices, or a
            boolean mask.

    Returns:
        A selector of those entries.

    Raises:
        TypeError: If `index` is none of these.
    """
    parts = index if isinstance(index, tuple) else (index,)
    return Indexed(parse(selector), tuple(map(_checked_part, parts)))


def _checked_part(part: Any) -> Any:
    """One part of an index. A list or a tensor is copied, so that later writes do not reach it."""
    if part is ... or type(part) is int:
        return part
    wrong = TypeError(
        f"{reprlib.repr(part)} is not an index. Pass a slice, whole numbers, a boolean mask, or a "
        "tuple of these."
    )
    try:
        if isinstance(part, slice):
            slice(part.start, part.stop).indices(0)  # raises unless both are whole numbers or None
            return part
        if is_sharded(part):
            part = part.full_tensor()
        tensor = torch.as_tensor(part, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise wrong from None
    if tensor.dtype == torch.bool and tensor.dim():
        return tensor.clone()
    if tensor.dtype in (torch.int32, torch.int64) or not tensor.numel():  # `[]` becomes floats
        return tensor.to(torch.int64, copy=True)
    raise wrong


def region_of(param: nn.Parameter, index: Any, name: str) -> Region:
    """What `param[index]` picks. The name is for messages."""
    problem = _problem(param)
    if problem:
        raise FreezableError(f"Cannot pick entries of {name!r}: {problem}")
    shape = tuple(param.shape)
    parts = index if isinstance(index, tuple) else (index,)
    try:
        region = _pick(shape, parts)
    except (IndexError, ValueError, TypeError) as error:
        raise FreezableError(
            f"The index does not fit {name!r}, of shape {shape}: {error}."
        ) from None
    if not region:
        raise FreezableError(
            f"The index picks no entry of {name!r}, of shape {shape}: it is empty or out of range. "
            "Widen it, or resize the parameter first."
        )
    return region


def _pick(shape: tuple[int, ...], parts: tuple[Any, ...]) -> Region:
    """What the index `parts` picks of a tensor of this shape."""
    if len(parts) == 1:
        rows = _pick_rows(shape, parts[0])
        if rows is not None:
            return rows
        if _looks_like_integer_mask(shape, parts[0]):
            raise IndexError("these zeros and ones would be read as rows. For a mask, use .bool()")
    with torch.device("cpu"):  # for the tensors that indexing makes of lists, too
        mask = torch.zeros(_indexed_shape(shape, parts), dtype=torch.bool)
        mask[parts] = True
    return Region.of_mask(shape, mask)


def _pick_rows(shape: tuple[int, ...], index: Any) -> Region | None:
    """The rows that a plain slice, a number or a list of numbers picks, without building a mask.

    Returns None for any other index, and for numbers that are out of range.
    """
    height = shape[0]
    if isinstance(index, slice) and index.step in (None, 1):
        rows = range(height)[index]
        if not rows:
            return Region(shape)
        return Region(shape, (rows.start, rows.stop))
    if type(index) is int:
        index = [index]
    if isinstance(index, list) and all(-height <= row < height for row in index):
        starts = [row % height for row in index]
        return Region.of_ranges(shape, [(start, start + 1) for start in starts])
    return None


def _looks_like_integer_mask(shape: tuple[int, ...], index: Any) -> bool:
    """Whether it has the parameter's shape and only zeros and ones, but is not boolean."""
    if not isinstance(index, Tensor) or index.shape != shape or index.dtype == torch.bool:
        return False
    # `[0, 1]` may well mean two rows. A longer one would have to name a row twice.
    return index.numel() > 2 and torch.equal(index, index.bool().long())


def _indexed_shape(shape: tuple[int, ...], parts: tuple[Any, ...]) -> tuple[int, ...]:
    """The leading dimensions that an index reaches. Its mask is constant along the others."""
    if any(part is ... for part in parts):
        return shape
    dims = 0
    for part in parts:
        is_mask = isinstance(part, Tensor) and part.dtype == torch.bool
        dims += part.dim() if is_mask else 1
    return shape[: max(dims, 1)]


def _problem(param: nn.Parameter) -> str | None:
    """Why no entries of this parameter can be picked, and what to do about it. None if they can."""
    if nn.parameter.is_lazy(param):
        return "it is lazy, and has no shape yet. Run one forward pass first."
    wrapper = taken_over_by(param)  # FSDP1, if it has taken the parameter over
    if wrapper:
        return f"{wrapper.name} steps a copy of it. Freeze it whole, or use DDP or FSDP2."
    # A quantised subclass keeps its data in other tensors. `size` counts the values that a
    # parameter stands for, which differs from `numel` if it is packed or partitioned.
    stored_apart = is_wrapper_subclass(param) and not is_sharded(param)
    if stored_apart or param.layout is not torch.strided or size(param) != param.numel():
        return "it is sparse, quantised or partitioned. Freeze it whole."
    if param.dim() == 0 or param.numel() == 0:
        return "it is a scalar, or empty. Select it whole."
    return None
