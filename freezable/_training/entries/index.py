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
from ..._torch.tensors import engine_that_took_over, is_wrapper_subclass, size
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
    """Check one part of an index, and return it as an int, a slice, `...` or a CPU tensor.

    The tensor is either a boolean mask or holds int64 positions. It is always a copy, so that the
    user's later writes to their list or tensor do not change the index.
    """
    if part is ... or type(part) is int:
        return part
    if isinstance(part, slice):
        if not _has_whole_bounds(part):
            raise _not_an_index(part)
        return part
    tensor = _as_cpu_tensor(part)
    is_mask = tensor.dtype == torch.bool and tensor.dim() > 0  # a lone True or False is no mask
    if is_mask:
        return tensor.clone()
    is_empty = tensor.numel() == 0  # `[]` is a valid index, although its dtype is float
    if tensor.dtype in (torch.int32, torch.int64) or is_empty:
        return tensor.to(torch.int64, copy=True)
    raise _not_an_index(part)


def _has_whole_bounds(part: slice) -> bool:
    """Whether the slice's start and stop are each a whole number or None.

    The step is not checked here. torch checks it when the index is applied to a parameter.
    """
    try:
        slice(part.start, part.stop).indices(0)  # called only because it raises for other bounds
    except (TypeError, ValueError, RuntimeError):
        return False
    return True


def _as_cpu_tensor(part: Any) -> Tensor:
    """A part of an index as a tensor. A sharded tensor is gathered from all ranks."""
    try:
        whole = part.full_tensor() if is_sharded(part) else part
        return torch.as_tensor(whole, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise _not_an_index(part) from None


def _not_an_index(part: Any) -> TypeError:
    return TypeError(
        f"{reprlib.repr(part)} is not an index. Pass a slice, whole numbers, a boolean mask, or a "
        "tuple of these."
    )


def region_picked_by(param: nn.Parameter, index: Any, name: str) -> Region:
    """The entries that `param[index]` picks. `name` is the parameter's, for messages."""
    problem = _why_not_indexable(param)
    if problem:
        raise FreezableError(f"Cannot pick entries of {name!r}: {problem}")
    shape = tuple(param.shape)
    parts = index if isinstance(index, tuple) else (index,)
    try:
        region = _region_of_index(shape, parts)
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


def _region_of_index(shape: tuple[int, ...], parts: tuple[Any, ...]) -> Region:
    """The entries that the index `parts` picks of a tensor of this shape.

    The parts come from `entries`, or from a string: "weight[0,3]" gives one part, the list [0, 3].
    """
    if len(parts) == 1:  # a shortcut, as whole rows can often be found without building a mask
        rows = _rows_of_simple_index(shape, parts[0])
        if rows is not None:
            return rows
        if _looks_like_integer_mask(shape, parts[0]):
            raise IndexError("these zeros and ones would be read as rows. For a mask, use .bool()")
    # To see what any other index picks, use it to write True into a mask of False. The `with` keeps
    # the mask on the CPU, and also any tensor that torch makes from a list in `parts`.
    with torch.device("cpu"):
        mask = torch.zeros(_mask_shape_for(shape, parts), dtype=torch.bool)
        mask[parts] = True
    return Region.of_mask(shape, mask)


def _rows_of_simple_index(shape: tuple[int, ...], index: Any) -> Region | None:
    """The rows that a plain slice, a number or a list of numbers picks, without building a mask.

    Returns None for any other index, and for numbers that are out of range.
    """
    num_rows = shape[0]
    if isinstance(index, slice) and index.step in (None, 1):
        rows = range(num_rows)[index]
        if not rows:
            return Region.empty(shape)
        return Region.of_ranges(shape, [(rows.start, rows.stop)])
    if type(index) is int:
        index = [index]
    if isinstance(index, list) and all(-num_rows <= row < num_rows for row in index):
        non_negative = [row % num_rows for row in index]
        return Region.of_ranges(shape, [(row, row + 1) for row in non_negative])
    return None


def _looks_like_integer_mask(shape: tuple[int, ...], index: Any) -> bool:
    """Whether the index has the parameter's shape and only zeros and ones, but is not boolean."""
    if not isinstance(index, Tensor) or index.shape != shape or index.dtype == torch.bool:
        return False
    if index.numel() <= 2:
        # `[0, 1]` may well mean rows 0 and 1. Three or more zeros and ones would name a row twice,
        # so they are more likely meant as a mask.
        return False
    has_only_zeros_and_ones = torch.equal(index, index.bool().long())
    return has_only_zeros_and_ones


def _mask_shape_for(shape: tuple[int, ...], parts: tuple[Any, ...]) -> tuple[int, ...]:
    """The shape of a mask for this index: `shape`, less the trailing dimensions it does not index.

    For the shape `(10, 4, 3)`, the index `[:, 0]` needs only a mask of `(10, 4)`, because it takes
    the last dimension whole.
    """
    if any(part is ... for part in parts):  # `[..., 0]`, for example, indexes the last dimension
        return shape
    dims = 0
    for part in parts:
        is_mask = isinstance(part, Tensor) and part.dtype == torch.bool
        dims += part.dim() if is_mask else 1
    return shape[: max(dims, 1)]  # even the empty index `()` gets a mask with rows


def _why_not_indexable(param: nn.Parameter) -> str | None:
    """Why no entries of this parameter can be picked, and what to do about it. None if they can."""
    if nn.parameter.is_lazy(param):
        return "it is lazy, and has no shape yet. Run one forward pass first."
    engine = engine_that_took_over(param)  # such as FSDP1 or DeepSpeed
    if engine:
        return f"{engine.name} steps a copy of it. Freeze it whole, or use DDP or FSDP2."
    if not _stores_each_entry(param):
        return "it is sparse, quantised or partitioned. Freeze it whole."
    if param.dim() == 0 or param.numel() == 0:
        return "it is a scalar, or empty. Select it whole."
    return None


def _stores_each_entry(param: nn.Parameter) -> bool:
    """Whether the parameter has one element for each of its values, as a dense tensor does."""
    # A wrapper subclass, such as a quantised weight, keeps its data in other tensors. FSDP2's
    # sharded parameters are wrappers too, but their shards hold the values as they are.
    if is_wrapper_subclass(param) and not is_sharded(param):
        return False
    if param.layout is not torch.strided:
        return False
    # `size` counts the values as they were before any packing into 4 bits or partitioning over
    # ranks, which can leave `numel` smaller.
    return size(param) == param.numel()
