"""What each operator does with a stored tensor.

A *stored* tensor is a frozen parameter whose exact values are off the device, or a view of one.
Its *small copy*, if it has one, is an int8 or half-precision version that stays on the device.
To *expand* that copy is to turn it back into ordinary values.

An operator is answered in one of four ways:

- A view, such as `t()`, is another stored tensor, and so is a cast in a forward pass. So that is
  what autograd saves for the backward pass, and no expanded weight outlives its operator.
- A product or a look-up reads the small copy, but only in a forward pass and its backward pass.
  The same product may be merging an adapter at any other time, and its error would be kept.
- A write goes to the exact values.
- Anything else reads the exact values.
"""

import functools
from collections.abc import Callable
from typing import Any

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
from .small import HalfCopy, Int8Copy
from .views import Source, StoredView, from_range, lend, make_view, on_host, read_exactly
from .weight import Cast, is_dense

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
_CPU_SLICE, _SLICE = 1 << 21, 1 << 26
#: It takes the operator, its arguments and its keyword arguments.
Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


@functools.cache
def handler_for(func: Any) -> Handler:
    """The function that runs this aten operator when one of its arguments is a stored tensor."""
    if composite_kernel(func):
        return _decompose
    if torch.Tag.inplace_view in func.tags:
        return _reshape_in_place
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
    return _run_exactly


def _decompose(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a composite operator as the simpler ones that it consists of.

    Under inference mode, operators such as `linear` and `reshape` arrive in one piece.
    """
    kernel: Any = composite_kernel(func)
    return kernel(*args, **kwargs)


def _reshape_in_place(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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
    length = -(-source.weight.exact.numel() * source.values.dtype.itemsize // base.itemsize)
    blank = torch.empty(length, dtype=base.dtype, device="meta")
    blank = blank.as_strided(base.shape, base.stride(), base.storage_offset())
    result = func(blank, *rest, **kwargs)
    if isinstance(result, Tensor):
        return make_view(base, layout_of(result), source)
    return [make_view(base, layout_of(part), source) for part in result]


def _transpose(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A linear layer makes this view twice in each step, so it goes a quicker way."""
    base = args[0]
    if base.dim() != 2:
        return _take_view(func, args, kwargs)
    layout = Layout(base.dtype, base.shape[::-1], base.stride()[::-1], base.storage_offset())
    return make_view(base, layout, base._freezable_source)


def _convert(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Handle `to()`. A mere cast in a forward pass gives a stored tensor, and copies nothing."""
    tensor = args[0]
    source, dtype = tensor._freezable_source, kwargs.get("dtype") or tensor.dtype
    changes_only_dtype = (
        dtype != tensor.dtype
        and dtype in (*HALF, torch.float32)
        and kwargs.get("device") in (None, tensor.device)
        and kwargs.get("memory_format") in (None, torch.preserve_format)
        and not kwargs.get("pin_memory")
    )
    is_simple_view = not source.cast and tensor.dtype == source.weight.dtype and is_dense(tensor)
    # `calls.depth` is nonzero only in a forward pass.
    if not (source.weight.policy.calls.depth and changes_only_dtype and is_simple_view):
        return _run_exactly(func, args, kwargs)
    layout = Layout(dtype, tensor.shape, tensor.stride(), tensor.storage_offset())
    cast = make_wrapper(type(tensor), layout, tensor.device)
    cast._freezable_source = Source(source.weight, Cast(source.weight, dtype), source.is_exact)
    return cast


def _small_copy(tensor: StoredView) -> Int8Copy | HalfCopy | None:
    """The small copy that a product may read for this tensor, or None for the exact values."""
    source = tensor._freezable_source
    # A view from `.data` is exact, and one from `view(dtype)` needs the very bits.
    if source.is_exact or tensor.dtype != source.values.dtype:
        return None
    if source.cast and source.cast.own is not None:  # a write has parted this cast from its weight
        return None
    return source.weight.small_for_product(tensor.dtype)


def _multiply(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a product, with small copies where they may be read and exact values elsewhere."""
    operands, fetched = list(args), []
    for i, operand in enumerate(args):
        if not isinstance(operand, StoredView):
            continue
        small = _small_copy(operand)
        if small is None:
            operands[i] = read_exactly(operand)
            fetched.append(operand._freezable_source.weight)
        else:
            operands[i] = from_range(operand, functools.partial(small.expand, dtype=operand.dtype))
    result = func(*operands, **kwargs)
    for weight in fetched:
        weight.drop_pages()  # free the host memory that reading its file has taken
    return result


def _multiply_matrices(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run `mm`. A large int8 matrix on the right, such as a head, is expanded slice by slice."""
    left, right = args
    limit = _CPU_SLICE if right.is_cpu else _SLICE
    if right.numel() <= limit or not isinstance(right, StoredView):
        return _multiply(func, args, kwargs)
    small = _small_copy(right)
    if not isinstance(small, Int8Copy) or left.dim() != 2 or left.shape[1] != right.shape[0]:
        return _multiply(func, args, kwargs)

    def expand(part: Any) -> Tensor:
        return from_range(part, functools.partial(small.expand, dtype=right.dtype))

    # Each slice has to be one range of memory.
    inner, columns = right.shape
    if right.stride(1) > right.stride(0):  # slices of columns each give a part of the result
        step = max(limit // inner, 1)
        result = torch.empty(len(left), columns, dtype=right.dtype, device=right.device)
        for target, part in zip(torch.split(result, step, dim=1), torch.split(right, step, dim=1)):
            target.copy_(left @ expand(part))
        return result
    # Slices of rows each give a term of a sum, which half precision would round too much.
    step = max(limit // columns, 1)
    precise = torch.promote_types(right.dtype, torch.float32)
    total = torch.zeros(len(left), columns, dtype=precise, device=right.device)
    for factor, part in zip(torch.split(left, step, dim=1), torch.split(right, step)):
        total += factor @ expand(part)
    return total.to(right.dtype)


def _look_up(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an embedding. Where possible, only the chosen rows are expanded or fetched."""
    table, indices = args[:2]
    if not isinstance(table, StoredView) or table._freezable_source.cast:
        return _run_exactly(func, args, kwargs)
    weight, width = table._freezable_source.weight, table.shape[-1]
    small = _small_copy(table)
    is_whole = table.is_contiguous() and table.numel() == weight.exact.numel()
    if isinstance(small, Int8Copy) and is_whole and small.has_rows_of(width):
        rows = small.look_up(indices.reshape(-1), width, table.dtype)
        return rows.view(*indices.shape, width)
    # Otherwise look the rows up in the exact values on the host, and move only those.
    rows = func(on_host(table), indices.cpu())
    weight.drop_pages()
    return weight.to_device(rows)


def _copy(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A load writes straight to the exact values, and needs no memory on the device."""
    target, value = args[:2]
    if not isinstance(target, StoredView) or isinstance(value, StoredView):
        return _run_exactly(func, args, kwargs)
    lend(target).copy_(value)
    target._freezable_source.weight.drop_pages()
    return target


def _run_exactly(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run any operator on the exact values, and store what it writes to them."""
    #: By its `id`, each stored argument with the plain tensor that the operator gets for it.
    given: dict[int, tuple[StoredView, Tensor]] = {}

    def fetch(tensor: StoredView) -> Tensor:
        if id(tensor) not in given:
            given[id(tensor)] = tensor, read_exactly(tensor)
        return given[id(tensor)][1]

    # A collective of `torch.distributed` does not declare its writes, so all its tensors count.
    written = _stored_among(args if is_collective(func) else written_by(func, args, kwargs))
    for tensor in written:
        tensor._freezable_source.values.before_write()
    result = func(*_replaced(args, fetch), **_replaced(kwargs, fetch))
    if is_collective(func):
        finish_collective(result)
    for tensor in written:
        _write_back(tensor, fetch(tensor))
    for tensor, plain in given.values():
        tensor._freezable_source.weight.drop_pages()
        if result is plain:  # an operator that works in place returns its argument
            result = tensor
    return result


def _write_back(tensor: StoredView, plain: Tensor) -> None:
    if not (tensor.is_cpu or tensor._freezable_source.cast):  # those were written where they lie
        on_host(tensor).copy_(plain)


def _replaced(value: Any, replace: Callable[[StoredView], Tensor]) -> Any:
    """An operator's arguments, with another tensor for each stored one."""
    if isinstance(value, StoredView):
        return replace(value)
    if isinstance(value, list | tuple):
        return [_replaced(item, replace) for item in value]
    if isinstance(value, dict):
        return {name: _replaced(item, replace) for name, item in value.items()}
    return value


def _stored_among(value: Any) -> list[StoredView]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _stored_among(item)]
    return [value] if isinstance(value, StoredView) else []
