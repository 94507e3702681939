"""`entries`, and what an index picks of a parameter."""

import reprlib
from typing import Any

import torch
from torch import Tensor, nn

from ..._errors import FreezableError
from ..._selectors import Indexed, Selector, parse
from ..._torch.private.fsdp import is_sharded
from ..._torch.tensors import is_wrapper, size, wrapped_by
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
        selector: The parameters. The index has to fit each of them.
        index: What `parameter[index]` takes: a slice or a list of rows, a tuple of slices, or a
            boolean mask.
    """
    parts = index if isinstance(index, tuple) else (index,)
    return Indexed(parse(selector), tuple(map(_checked, parts)))


def _checked(part: Any) -> Any:
    """One part of an index. A list or a tensor is copied, so that later writes do not reach it."""
    if part is ... or type(part) is int:
        return part
    wrong = TypeError(
        f"{reprlib.repr(part)} is not an index. Pass a slice, whole numbers, a boolean mask, or a "
        "tuple of these."
    )
    try:
        if isinstance(part, slice):
            slice(part.start, part.stop).indices(0)
            return part
        tensor = torch.as_tensor(part.full_tensor() if is_sharded(part) else part, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise wrong from None
    if tensor.dtype == torch.bool and tensor.dim():
        return tensor.clone()
    if tensor.dtype in (torch.int32, torch.int64) or not tensor.numel():
        return tensor.to(torch.int64, copy=True)
    raise wrong


def region_of(param: nn.Parameter, index: Any, name: str) -> Region:
    """What `param[index]` picks. The name is for messages."""
    if problem := _problem(param):
        raise FreezableError(f"Cannot pick entries of {name!r}: {problem}")
    shape, parts = tuple(param.shape), index if isinstance(index, tuple) else (index,)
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
    first = parts[0] if len(parts) == 1 else None
    if isinstance(first, slice) and first.step in (None, 1):
        rows = range(shape[0])[first]
        return Region(shape, (rows.start, rows.stop) if rows else ())
    listed = [first] if type(first) is int else first
    if isinstance(listed, list) and all(-shape[0] <= row < shape[0] for row in listed):
        return Region.of_ranges(shape, [(row % shape[0], row % shape[0] + 1) for row in listed])
    if isinstance(first, Tensor) and first.shape == shape and first.dtype != torch.bool:  # noqa: SIM102
        if first.numel() > 2 and torch.equal(first, first.bool().long()):
            raise IndexError("these zeros and ones would be read as rows. For a mask, use .bool()")
    indexed = sum(p.dim() if isinstance(p, Tensor) and p.dtype == torch.bool else 1 for p in parts)
    leading = shape if any(part is ... for part in parts) else shape[: max(indexed, 1)]
    with torch.device("cpu"):  # for the tensors that indexing makes of lists, too
        mask = torch.zeros(leading, dtype=torch.bool)
        mask[parts] = True
    return Region.of_mask(shape, mask)


def _problem(param: nn.Parameter) -> str | None:
    if nn.parameter.is_lazy(param):
        return "it is lazy, and has no shape yet. Run one forward pass first."
    if wrapper := wrapped_by(param):
        return f"{wrapper.name} steps a copy of it. Freeze it whole, or use DDP or FSDP2."
    stored_apart = is_wrapper(param) and not is_sharded(param)
    if stored_apart or param.layout is not torch.strided or size(param) != param.numel():
        return "it is sparse, quantised or partitioned. Freeze it whole."
    if not (param.dim() and param.numel()):
        return "it is a scalar, or empty. Select it whole."
    return None
