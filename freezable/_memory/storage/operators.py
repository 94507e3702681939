"""What each operator does with a stored tensor.

A *stored* tensor is a frozen parameter whose exact values are off the device, or a view of one.
Its *small copy*, if it has one, is an int8 or half-precision version that stays on the device.
To *expand* that copy is to turn it back into ordinary values. A *product* is an operator such as a
matrix multiplication or a convolution. A *cast* stands for a weight's copy in another dtype.

An operator is answered in one of four ways:

- A view such as `t()`, or a cast in a forward pass, gives another stored tensor. So autograd saves
  stored tensors for the backward pass, and no expanded weight outlives its operator.
- A product or a look-up reads the small copy, but only in a forward pass and its backward pass. At
  any other time a product may be merging an adapter, which would keep the small copy's error.
- A write goes to the exact values.
- Anything else reads the exact values.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._errors import FreezableError
from ..._torch.private.autograd import written_by
from ..._torch.private.operators import composite_kernel
from ..._torch.private.subclasses import (
    Layout,
    finish_collective,
    is_collective,
    layout_of,
    make_wrapper,
)
from ..._torch.tensors import HALF
from .small import Int8Copy, SmallCopy
from .views import (
    Source,
    StoredView,
    expose_values_for_writing,
    make_stored_view,
    read_exact_on_device,
    read_from_small_copy,
    view_on_host,
)
from .weight import LazyCast, is_dense

aten = torch.ops.aten
_PRODUCTS = {
    "aten::addmm",
    "aten::bmm",
    "aten::baddbmm",
    "aten::_grouped_mm",
    "aten::convolution",
    "aten::convolution_backward",
    "aten::_native_multi_head_attention",
    "aten::_transformer_encoder_layer_fwd",
}
#: The most elements of a matrix to expand at a time, on a CPU and on any other device.
_CPU_SLICE, _DEVICE_SLICE = 1 << 21, 1 << 26
#: A handler takes the operator, its arguments and its keyword arguments.
Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


@functools.cache
def handler_for(func: Any) -> Handler:
    """The function that runs this aten operator when one of its arguments is a stored tensor."""
    if composite_kernel(func):
        return _decompose
    if torch.Tag.inplace_view in func.tags:
        return _refuse_in_place_view
    if func is aten.t.default:
        return _transpose
    if func.is_view:
        return _take_view
    if func is aten._to_copy.default:
        return _convert
    if func is aten.embedding.default:
        return _look_up
    if func is aten.copy_.default:
        return _copy
    if func is aten.mm.default:
        return _multiply_matrices
    if func.name() in _PRODUCTS:
        return _multiply
    return _run_on_exact_values


def _decompose(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a composite operator as the simpler ones that it consists of.

    Under inference mode, operators such as `linear` and `reshape` arrive in one piece.
    """
    kernel: Any = composite_kernel(func)
    return kernel(*args, **kwargs)


def _refuse_in_place_view(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Refuse an in-place view operator such as `t_`. Only `detach_` leaves the layout alone."""
    if func is aten.detach_.default:
        return args[0]
    raise FreezableError(
        f"{func} would change the shape or memory of a compressed or offloaded weight in place. "
        "Assign the new tensor to its .data, or do this before compress_frozen or offload_frozen."
    )


def _take_view(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a view operator, such as `t` or `split`. The results are stored tensors too."""
    base, *rest = args
    source = base._freezable_source
    # The same operator on the meta device works out the shape and the strides.
    result = func(_meta_twin(base), *rest, **kwargs)
    if isinstance(result, Tensor):
        return make_stored_view(base, layout_of(result), source)
    return [make_stored_view(base, layout_of(part), source) for part in result]


def _meta_twin(tensor: StoredView) -> Tensor:
    """A meta tensor with the same layout as `tensor`.

    Its storage is as large as the whole weight, since a view may lie anywhere in the weight.
    """
    source = tensor._freezable_source
    # `tensor.dtype` differs from `source.dtype` after `view(dtype)`, which keeps the bytes.
    length = math.ceil(source.nbytes / tensor.itemsize)
    flat = torch.empty(length, dtype=tensor.dtype, device="meta")
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _transpose(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run `t` without a meta tensor, for speed: a linear layer calls it twice in each step."""
    base = args[0]
    if base.dim() != 2:
        return _take_view(func, args, kwargs)
    layout = Layout(base.dtype, base.shape[::-1], base.stride()[::-1], base.storage_offset())
    return make_stored_view(base, layout, base._freezable_source)


def _convert(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run `to()`. In a forward pass, a mere change of dtype is *lazy*: it copies nothing.

    The result is then a stored tensor, which converts the weight's values each time it is used.
    Autocast makes such casts and autograd saves them, so real copies would keep every weight on the
    device at full size.
    """
    tensor = args[0]
    source, dtype = tensor._freezable_source, kwargs.get("dtype") or tensor.dtype
    changes_only_dtype = (
        dtype != tensor.dtype
        and dtype in (*HALF, torch.float32)  # the dtypes to which autocast converts
        and kwargs.get("device") in (None, tensor.device)
        and kwargs.get("memory_format") in (None, torch.preserve_format)
        and not kwargs.get("pin_memory")
    )
    # A lazy cast reads the weight itself, so it would skip an earlier cast or `view(dtype)`.
    has_original_dtype = not source.cast and tensor.dtype == source.weight.dtype
    # A lazy cast keeps the strides, which `to()` does only for a tensor with no gaps or overlaps.
    can_cast_lazily = changes_only_dtype and has_original_dtype and is_dense(tensor)
    if source.weight.in_forward_pass and can_cast_lazily:
        return _cast_lazily(tensor, dtype)
    return _run_on_exact_values(func, args, kwargs)


def _cast_lazily(tensor: StoredView, dtype: torch.dtype) -> StoredView:
    """A stored tensor that stands for `tensor.to(dtype)`, and converts the values at each use."""
    source = tensor._freezable_source
    layout = Layout(dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))
    result = make_wrapper(type(tensor), layout, tensor.device)
    result._freezable_source = Source(
        source.weight,
        cast=LazyCast(source.weight, dtype),
        bypasses_small_copy=source.bypasses_small_copy,
    )
    return result


def _choose_small_copy(tensor: StoredView) -> SmallCopy | None:
    """The small copy that a product may read for this tensor, or None for the exact values."""
    source = tensor._freezable_source
    if source.bypasses_small_copy:  # it comes from `.data`, through which peft merges adapters
        return None
    if tensor.dtype != source.dtype:  # `view(dtype)` reinterprets bits, so they must be exact
        return None
    # A write has turned this cast into a real copy, whose values may differ from the weight's.
    if source.cast and source.cast.is_materialised:
        return None
    # The weight decides the rest. In a forward pass it gives its small copy, refilled if stale, and
    # remembers to give the same copy in the backward pass. Outside both passes it gives None.
    return source.weight.begin_product(tensor.dtype)


def _multiply(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a product, with small copies where they may be read and exact values elsewhere."""
    operands = list(args)
    fetched_weights = []
    for i, operand in enumerate(args):
        if not isinstance(operand, StoredView):
            continue
        small = _choose_small_copy(operand)
        if small is None:
            operands[i] = read_exact_on_device(operand)
            fetched_weights.append(operand._freezable_source.weight)
        else:
            operands[i] = read_from_small_copy(operand, small)
    result = func(*operands, **kwargs)
    for weight in fetched_weights:  # free the host memory that reading a weight's file has taken
        weight.free_file_pages()
    return result


def _multiply_matrices(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run `mm`. A large int8 matrix on the right, such as a head, is expanded slice by slice.

    Expanding it all at once would need the memory of the whole uncompressed matrix.
    """
    left, right = args
    slice_size = _CPU_SLICE if right.is_cpu else _DEVICE_SLICE
    if right.numel() <= slice_size or not isinstance(right, StoredView):
        return _multiply(func, args, kwargs)
    small = _choose_small_copy(right)
    if not isinstance(small, Int8Copy):
        return _multiply(func, args, kwargs)
    if left.dim() != 2 or left.shape[1] != right.shape[0]:  # let torch raise its own error
        return _multiply(func, args, kwargs)

    # Slice along the dimension that is outermost in memory. To read a slice, we have to expand all
    # the memory between its first element and its last.
    is_column_major = right.stride(1) > right.stride(0)
    if is_column_major:
        return _mm_by_columns(left, right, small, slice_size)
    return _mm_by_rows(left, right, small, slice_size)


def _mm_by_columns(left: Tensor, right: StoredView, small: Int8Copy, slice_size: int) -> Tensor:
    """`left @ right`, where each slice of `right`'s columns gives those columns of the result."""
    rows, columns = right.shape
    columns_per_slice = max(slice_size // rows, 1)
    result = torch.empty(len(left), columns, dtype=right.dtype, device=right.device)
    result_slices = torch.split(result, columns_per_slice, dim=1)
    right_slices: Any = torch.split(right, columns_per_slice, dim=1)
    for result_slice, right_slice in zip(result_slices, right_slices):
        result_slice.copy_(left @ read_from_small_copy(right_slice, small))
    return result


def _mm_by_rows(left: Tensor, right: StoredView, small: Int8Copy, slice_size: int) -> Tensor:
    """`left @ right`, where each slice of `right`'s rows gives one term of a sum."""
    columns = right.shape[1]
    rows_per_slice = max(slice_size // columns, 1)
    sum_dtype = torch.promote_types(right.dtype, torch.float32)  # half precision rounds too much
    total = torch.zeros(len(left), columns, dtype=sum_dtype, device=right.device)
    left_slices = torch.split(left, rows_per_slice, dim=1)
    right_slices: Any = torch.split(right, rows_per_slice)
    for left_slice, right_slice in zip(left_slices, right_slices):
        total += left_slice @ read_from_small_copy(right_slice, small)
    return total.to(right.dtype)


def _look_up(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an embedding, without bringing the whole table to the device if that can be avoided.

    The chosen rows come from the int8 copy, or else from the exact values on the host. A table that
    is a cast is fetched whole, because the host has the values only in the weight's own dtype.
    """
    table, indices = args[:2]
    if not isinstance(table, StoredView):
        return _run_on_exact_values(func, args, kwargs)
    if table._freezable_source.cast:
        return _run_on_exact_values(func, args, kwargs)
    weight, width = table._freezable_source.weight, table.shape[-1]
    small = _choose_small_copy(table)
    is_whole_weight = table.is_contiguous() and table.numel() == weight.exact_values.numel()
    # An int8 copy has one scale for each block of adjacent values. It can expand single rows only
    # of the whole weight, and only if each row is a whole number of blocks.
    if isinstance(small, Int8Copy) and is_whole_weight and small.blocks_align_with_rows(width):
        rows = small.look_up(indices.reshape(-1), width, table.dtype)
        return rows.view(*indices.shape, width)
    rows = func(view_on_host(table), indices.cpu())
    weight.free_file_pages()
    return weight.to_device(rows)


def _copy(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run `copy_`. A plain tensor is copied straight into a stored tensor's exact values.

    So `load_state_dict`, which makes such copies, does not bring the old values to the device.
    """
    target, value = args[:2]
    if not isinstance(target, StoredView) or isinstance(value, StoredView):
        return _run_on_exact_values(func, args, kwargs)
    expose_values_for_writing(target).copy_(value)
    target._freezable_source.weight.free_file_pages()
    return target


class _Fetched(NamedTuple):
    """A stored argument of an operator, and the plain tensor that the operator gets for it."""

    stored: StoredView
    plain: Tensor


def _run_on_exact_values(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run any operator on the exact values, and store what it writes to them."""
    fetched_by_id: dict[int, _Fetched] = {}

    def fetch_once(tensor: StoredView) -> Tensor:
        if id(tensor) not in fetched_by_id:
            fetched_by_id[id(tensor)] = _Fetched(tensor, read_exact_on_device(tensor))
        return fetched_by_id[id(tensor)].plain

    # A collective of `torch.distributed` does not declare its writes, so all its tensors count.
    written = _stored_among(args if is_collective(func) else written_by(func, args, kwargs))
    for tensor in written:
        # A weight and its casts share values, but a write to one must not change the others. So
        # casts become real copies first. A write to the weight also makes its small copy stale.
        tensor._freezable_source.prepare_for_write()
    result = func(*_replace_stored(args, fetch_once), **_replace_stored(kwargs, fetch_once))
    if is_collective(func):
        finish_collective(result)  # wait until it has written its tensors
    for tensor in written:
        _write_back(tensor, fetch_once(tensor))
    for stored, plain in fetched_by_id.values():
        stored._freezable_source.weight.free_file_pages()
        if result is plain:  # an operator that works in place returns its argument
            result = stored
    return result


def _write_back(stored: StoredView, plain: Tensor) -> None:
    """Copy `plain`, which an operator has changed, back to the exact values of `stored`."""
    if stored.is_cpu:  # on a CPU, `plain` is the exact values and not a copy
        return
    if stored._freezable_source.cast:  # `plain` is the cast's own copy; the weight must not change
        return
    view_on_host(stored).copy_(plain)


def _replace_stored(value: Any, replace: Callable[[StoredView], Tensor]) -> Any:
    """An operator's arguments, with `replace(tensor)` in place of each stored tensor."""
    if isinstance(value, StoredView):
        return replace(value)
    if isinstance(value, list | tuple):
        return [_replace_stored(item, replace) for item in value]
    if isinstance(value, dict):
        return {name: _replace_stored(item, replace) for name, item in value.items()}
    return value


def _stored_among(value: Any) -> list[StoredView]:
    """The stored tensors in an operator's arguments, which may be nested lists."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _stored_among(item)]
    return [value] if isinstance(value, StoredView) else []
