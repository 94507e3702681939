"""A stored parameter: a tensor with a shape, a dtype and a device, but no memory of its own.

Each operator that meets one is answered in one of four ways:

- A view, such as `t()`, is another stored tensor, and so is a cast in a forward pass. So that is
  what autograd saves for the backward pass, and no expanded weight outlives its operator.
- A product or a look-up reads the small copy, but only in a forward pass and its backward pass.
  The same product may be merging an adapter at any other time, and its error would be kept.
- A write goes to the exact values.
- Anything else reads the exact values.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._distributed._ddp import give_up_buckets, note_new_dtypes
from .._errors import FreezableError
from .._model._tensors import HALF, extent
from .._state._transaction import in_transaction
from .._torch._autograd import is_fake, written_by
from .._torch._operators import composite_kernel
from .._torch._subclasses import (
    IS_PARAMETER,
    NO_TORCH_FUNCTION,
    Layout,
    finish_collective,
    is_collective,
    layout_of,
    make_wrapper,
    set_flag_directly,
    swap_contents,
)
from ._host import page_out
from ._small import HalfCopy, Int8Copy
from ._weight import Cast, Policy, Weight, is_dense

#: Smaller parameters stay, since a file takes whole pages and each use of one takes some time.
MIN_SIZE = 4096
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
_SOURCE = "_freezable_source"
aten = torch.ops.aten


class Source(NamedTuple):
    """What a stored tensor is a view of."""

    weight: Weight
    cast: Cast | None = None
    #: Whether even a forward pass reads the exact values through it.
    is_exact: bool = False

    @property
    def values(self) -> Weight | Cast:
        return self.cast or self.weight


class StoredTensor(Tensor):
    """A frozen parameter whose values are off the device, or a view of one.

    Its methods are those that torch runs without an operator, and so on memory that is not there.
    """

    __torch_function__ = NO_TORCH_FUNCTION
    _freezable_source: Source

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
        """Libraries make a parameter's replacement with `type(param)(data, requires_grad)`."""
        return nn.Parameter(data, requires_grad)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _handler_for(func)(func, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        # peft merges and unmerges through `.data`, and may do so inside `forward`.
        return _view(self, layout_of(self), self._freezable_source._replace(is_exact=True))

    @data.setter
    def data(self, value: Tensor) -> None:
        _assign(self, value)

    @property
    def requires_grad(self) -> bool:
        return super().requires_grad

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        # This is for flags that are set by hand. Our own calls may be trials, and tell a listener.
        if flag is True and isinstance(self, nn.Parameter) and not in_transaction():
            bring_back(self)
        set_flag_directly(self, flag)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        self.requires_grad = requires_grad
        return self

    def data_ptr(self) -> int:
        """Where the exact values lie. Libraries compare these addresses to find ties."""
        source = self._freezable_source
        if source.cast:
            return 0
        return source.weight.exact.data_ptr() + int(self.storage_offset()) * self.itemsize

    def untyped_storage(self) -> Any:
        if self._freezable_source.cast:
            return super().untyped_storage()
        return self._freezable_source.weight.exact.untyped_storage()

    def tolist(self) -> Any:
        return _read(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return _as_plain(self).numpy(force=force)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return _as_plain(self).__dlpack__(*args, **kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return repr(_like_original(self, _read(self)))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _like_original(self, self.clone().detach())

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = _like_original(self, _as_plain(self))
        if not is_fake(plain):
            vars(plain).update(_without_ours(vars(self)))
        return plain.__reduce_ex__(protocol)


def weight_of(tensor: object) -> Weight | None:
    return tensor._freezable_source.weight if isinstance(tensor, StoredTensor) else None


def can_store(values: Tensor, policy: Policy) -> bool:
    """Whether these values are a matrix, a table or a kernel of the kind that the policy takes."""
    if type(values) not in (Tensor, nn.Parameter) and not is_fake(values):
        return False
    if values.layout is not torch.strided or values.is_nested or values.is_meta:
        return False
    dtypes = (torch.float32,) if policy.dtype in HALF else (*HALF, torch.float32, torch.float64)
    is_large = values.dim() > 1 and values.numel() >= MIN_SIZE
    return values.dtype in dtypes and is_large and is_dense(values)


def store(param: Tensor, values: Tensor, policy: Policy) -> None:
    """Make a parameter a stored one, with a copy of these values. A failure changes nothing."""
    source = Source(Weight(values, policy))
    layout = layout_of(values)._replace(offset=0)
    with torch.inference_mode(values.is_inference()):
        stored = make_wrapper(StoredTensor, layout, values.device)
    stored._freezable_source = source
    page_out(values)
    _become(param, stored)


def bring_back(param: StoredTensor) -> None:
    """Make a stored parameter an ordinary one again, with its exact values."""
    weight = param._freezable_source.weight
    with torch.inference_mode(param.is_inference()):
        if param._freezable_source.cast:
            values = _read(param).clone()
        else:
            values = _on_host(param).to(param.device, copy=True)
        plain = nn.Parameter(values, requires_grad=False)
    weight.drop_pages()
    _become(param, plain)


def lend(tensor: StoredTensor) -> Tensor:
    """A plain tensor over the exact values where they lie. A write through it takes effect."""
    source = tensor._freezable_source
    if source.cast:
        source.cast.before_write()
        return _read(tensor)
    source.weight.before_write()
    return _on_host(tensor)


def _become(tensor: Tensor, new: Tensor) -> None:
    """Give a tensor the class and the data of a new one. It keeps its identity and attributes."""
    old_attributes, new_attributes = dict(vars(tensor)), dict(vars(new))
    if isinstance(tensor, nn.Parameter) and type(new) is not nn.Parameter:
        new_attributes[IS_PARAMETER] = True
    # In this order, a Ctrl-C at any point leaves a tensor that has its values.
    vars(tensor).update(new_attributes)
    swap_contents(tensor, new)
    vars(new).clear()
    vars(new).update(old_attributes)  # a graph may still read the old data through `new`
    for name in {_SOURCE, IS_PARAMETER} - new_attributes.keys():
        vars(tensor).pop(name, None)
    # As after a change of dtype, DDP's reducer has the old data, and would miss the new gradient.
    note_new_dtypes([tensor])
    if not tensor.requires_grad:
        give_up_buckets([tensor])


def _assign(tensor: StoredTensor, value: Tensor) -> None:
    """`tensor.data = value`, which is also how `Module.to()` converts each parameter."""
    policy = tensor._freezable_source.weight.policy
    is_parameter = isinstance(tensor, nn.Parameter)
    if isinstance(value, StoredTensor):
        source = value._freezable_source
        if source.weight is weight_of(tensor) and layout_of(value) == layout_of(tensor):
            if source.cast is tensor._freezable_source.cast:
                return  # as in `weight.data += delta`
        elif not source.cast:
            _become(
                tensor, _view(value, layout_of(value), source._replace(is_exact=not is_parameter))
            )
            return
        value = value.clone()
    # A slice of a larger buffer is meant to stay a part of it.
    is_whole = can_store(value, policy) and value.untyped_storage().nbytes() == value.nbytes
    if is_parameter and is_whole:
        store(tensor, value, policy)
    elif is_parameter:
        _become(tensor, nn.Parameter(value.data, requires_grad=False))
    else:
        _become(tensor, value.data)


def check_assignment(target: Tensor, value: Tensor) -> None:
    if isinstance(value, StoredTensor) and not isinstance(target, StoredTensor):
        raise FreezableError(
            "Cannot assign a compressed or offloaded weight to the .data of another tensor, since "
            "it has no memory to share. Assign a .clone() of it, or use copy_()."
        )


def _without_ours(attributes: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if key not in (_SOURCE, IS_PARAMETER)}


def _like_original(tensor: StoredTensor, plain: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(plain, tensor.requires_grad)
    return plain


def _as_plain(tensor: StoredTensor) -> Tensor:
    """The exact values on the tensor's device. On a CPU these are the stored ones themselves."""
    return lend(tensor) if tensor.is_cpu else _read(tensor)


# Reading a view's values.


def _view(base: Tensor, layout: Layout, source: Source) -> StoredTensor:
    if base.is_inference() != torch.is_inference_mode_enabled():
        with torch.inference_mode(base.is_inference()):  # a view is of the same kind as its base
            return _view(base, layout, source)
    view = make_wrapper(StoredTensor, layout, base.device)
    view._freezable_source = source
    return view


def _from_range(tensor: StoredTensor, read: Callable[[int, int], Tensor]) -> Tensor:
    """Read only the range that a view covers, such as one of several fused experts."""
    unit = tensor._freezable_source.values.dtype.itemsize  # not the view's, after `view(dtype)`
    first_byte = tensor.storage_offset() * tensor.itemsize
    start, skipped = divmod(first_byte, unit)
    flat = read(start, -(-(first_byte + extent(tensor)) // unit))
    if flat.dtype != tensor.dtype:
        flat = flat.view(tensor.dtype)[skipped // tensor.itemsize :]
    return flat.as_strided(tensor.shape, tensor.stride())


def _on_host(tensor: StoredTensor) -> Tensor:
    exact = tensor._freezable_source.weight.exact
    return _from_range(tensor, lambda start, stop: exact[start:stop])


def _read(tensor: StoredTensor) -> Tensor:
    """The exact values, on the device."""
    return _from_range(tensor, tensor._freezable_source.values.read)


def _small_copy(tensor: StoredTensor) -> Int8Copy | HalfCopy | None:
    source = tensor._freezable_source
    if source.is_exact or tensor.dtype != source.values.dtype:
        return None
    if source.cast and source.cast.own is not None:
        return None
    return source.weight.small_for_product(tensor.dtype)


# Answering operators. Each handler takes the operator, its arguments and its keyword arguments.

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


@functools.cache
def _handler_for(func: Any) -> Handler:
    if composite_kernel(func):
        return _decompose
    if torch.Tag.inplace_view in func.tags:
        return _reshape_in_place
    if func is aten.t.default:
        return _transpose
    if func.is_view:
        return _make_view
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
    """Under inference mode, operators such as `linear` and `reshape` arrive in one piece."""
    kernel: Any = composite_kernel(func)
    return kernel(*args, **kwargs)


def _reshape_in_place(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func is aten.detach_.default:
        return args[0]
    raise FreezableError(
        f"{func} would change the shape or memory of a compressed or offloaded weight in place. "
        "Assign the new tensor to its .data, or do this before compress_frozen or offload_frozen."
    )


def _make_view(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    base, *rest = args
    source = base._freezable_source
    # The same operator on the meta device works out the shape and the strides.
    length = -(-source.weight.exact.numel() * source.values.dtype.itemsize // base.itemsize)
    blank = torch.empty(length, dtype=base.dtype, device="meta")
    blank = blank.as_strided(base.shape, base.stride(), base.storage_offset())
    result = func(blank, *rest, **kwargs)
    if isinstance(result, Tensor):
        return _view(base, layout_of(result), source)
    return [_view(base, layout_of(part), source) for part in result]


def _transpose(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A linear layer makes this view twice in each step, so it goes a quicker way."""
    base = args[0]
    if base.dim() != 2:
        return _make_view(func, args, kwargs)
    layout = Layout(base.dtype, base.shape[::-1], base.stride()[::-1], base.storage_offset())
    return _view(base, layout, base._freezable_source)


def _convert(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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
    if not (source.weight.policy.calls.depth and changes_only_dtype and is_simple_view):
        return _run_exactly(func, args, kwargs)
    layout = Layout(dtype, tensor.shape, tensor.stride(), tensor.storage_offset())
    cast = make_wrapper(StoredTensor, layout, tensor.device)
    cast._freezable_source = Source(source.weight, Cast(source.weight, dtype), source.is_exact)
    return cast


def _multiply(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    operands, read_exactly = list(args), []
    for i, operand in enumerate(args):
        if not isinstance(operand, StoredTensor):
            continue
        small = _small_copy(operand)
        if small is None:
            operands[i] = _read(operand)
            read_exactly.append(operand._freezable_source.weight)
        else:
            operands[i] = _from_range(operand, functools.partial(small.expand, dtype=operand.dtype))
    result = func(*operands, **kwargs)
    for weight in read_exactly:
        weight.drop_pages()
    return result


def _multiply_matrices(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A large int8 matrix, such as a language model's head, is expanded a slice at a time."""
    left, right = args
    limit = _CPU_SLICE if right.is_cpu else _SLICE
    if right.numel() <= limit or not isinstance(right, StoredTensor):
        return _multiply(func, args, kwargs)
    small = _small_copy(right)
    if not isinstance(small, Int8Copy) or left.dim() != 2 or left.shape[1] != right.shape[0]:
        return _multiply(func, args, kwargs)

    def expand(part: Any) -> Tensor:
        return _from_range(part, functools.partial(small.expand, dtype=right.dtype))

    # Each slice has to be one range of memory.
    inner, columns = right.shape
    if right.stride(1) > right.stride(0):
        parts = right.split(max(limit // inner, 1), dim=1)
        return torch.cat([left @ expand(part) for part in parts], dim=1)
    step = max(limit // columns, 1)
    precise = torch.promote_types(right.dtype, torch.float32)
    total = torch.zeros(len(left), columns, dtype=precise, device=right.device)
    for factor, part in zip(left.split(step, dim=1), right.split(step)):
        total += factor @ expand(part)
    return total.to(right.dtype)


def _look_up(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    table, indices = args[:2]
    if not isinstance(table, StoredTensor) or table._freezable_source.cast:
        return _run_exactly(func, args, kwargs)
    weight, width = table._freezable_source.weight, table.shape[-1]
    small = _small_copy(table)
    is_whole = table.is_contiguous() and table.numel() == weight.exact.numel()
    if isinstance(small, Int8Copy) and is_whole and small.has_rows_of(width):
        rows = small.look_up(indices.reshape(-1), width, table.dtype)
        return rows.view(*indices.shape, width)
    rows = func(_on_host(table), indices.cpu())
    weight.drop_pages()
    return weight.to_device(rows)


def _copy(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A load writes straight to the exact values, and needs no memory on the device."""
    target, value = args[:2]
    if not isinstance(target, StoredTensor) or isinstance(value, StoredTensor):
        return _run_exactly(func, args, kwargs)
    lend(target).copy_(value)
    target._freezable_source.weight.drop_pages()
    return target


def _run_exactly(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    #: By its `id`, each stored argument with the plain tensor that the operator gets for it.
    given: dict[int, tuple[StoredTensor, Tensor]] = {}

    def fetch(tensor: StoredTensor) -> Tensor:
        if id(tensor) not in given:
            given[id(tensor)] = tensor, _read(tensor)
        return given[id(tensor)][1]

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


def _write_back(tensor: StoredTensor, plain: Tensor) -> None:
    if not (tensor.is_cpu or tensor._freezable_source.cast):  # those were written where they lie
        _on_host(tensor).copy_(plain)


def _replaced(value: Any, replace: Callable[[StoredTensor], Tensor]) -> Any:
    """An operator's arguments, with another tensor for each stored one."""
    if isinstance(value, StoredTensor):
        return replace(value)
    if isinstance(value, list | tuple):
        return [_replaced(item, replace) for item in value]
    if isinstance(value, dict):
        return {name: _replaced(item, replace) for name, item in value.items()}
    return value


def _stored_among(value: Any) -> list[StoredTensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _stored_among(item)]
    return [value] if isinstance(value, StoredTensor) else []
