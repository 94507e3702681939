"""What differs between kinds of tensors: their size, and where their data lies.

Not every parameter is an array in memory. It may be lazy, on the meta device, sharded by FSDP, or a
*wrapper*: a subclass that keeps its data in other tensors, as quantised weights do. `numel()` and
`data_ptr()` then mislead or raise, so the rest of the package asks here.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeGuard, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .extension_points import extension_point
from .private.autograd import is_fake
from .private.fsdp import (
    is_in_fsdp1,
    is_partitioned_by_fsdp1,
    is_sharded,
    size_before_fsdp1,
)

T = TypeVar("T", bound=Tensor)
HALF = (torch.float16, torch.bfloat16)
_PLAIN = (nn.Parameter, Tensor)
#: Where a pointer is an address, so that two storages can overlap. On MPS it is a buffer's handle,
#: and the handles of large buffers lie a few bytes apart.
_HAVE_ADDRESSES = ("cpu", "cuda", "xpu")


class Engine(NamedTuple):
    """A library's wrapper, such as FSDP1, that takes over a model's parameters for good."""

    name: str
    #: What to tell a user who needs whole tensors.
    to_gather: str
    #: What to tell a user who needs float32 for what trains.
    to_keep_float32: str
    #: Whether it keeps float32 copies of half-precision weights, and steps those.
    has_master_weights: bool = False


_FSDP1 = Engine(
    name="FullyShardedDataParallel",
    to_gather="FullyShardedDataParallel.summon_full_params(model)",
    to_keep_float32="Load the model in float32, and wrap it with "
    "mixed_precision=MixedPrecision(param_dtype=torch.bfloat16).",
)


@extension_point
def engine_that_took_over(param: Tensor) -> Engine | None:
    """The engine that keeps or steps its own copy of this parameter, if any.

    The integrations of DeepSpeed and torchao add their engines.
    """
    return _FSDP1 if is_in_fsdp1(param) else None


@extension_point
def partitioned_by(param: Tensor) -> Engine | None:
    """The engine, if any, that has left this rank with only a shard or a flat form of `param`.

    DeepSpeed's integration adds ZeRO-3.
    """
    return _FSDP1 if is_partitioned_by_fsdp1(param) else None


@extension_point
def offloaded_in(modules: Iterable[nn.Module]) -> list[Tensor]:
    """The tensors of these modules that another library has offloaded, as to the CPU or a disk.

    That library makes each such tensor anew from its own copy for every forward pass, so the tensor
    cannot train. Schedules and checkpoints ask this in order to refuse such tensors. accelerate's
    integration lists those that its hooks offload.
    """
    return []


@extension_point
def whole_size(param: Tensor) -> int:
    """`numel()` over all ranks, and before any packing.

    The integrations add the sizes of DeepSpeed's shards, and of bitsandbytes' packed 4-bit weights.
    """
    return size_before_fsdp1(param) if is_in_fsdp1(param) else param.numel()


@extension_point
def is_quantised(tensor: Tensor) -> bool:
    """Whether the tensor stores quantised codes, though it may report a float dtype.

    We assume that any tensor subclass which wraps other tensors is quantised, as torchao's are,
    unless it is sharded. bitsandbytes' integration answers True for its own classes.
    `_memory.storage` answers False for the weights of `compress_frozen` and `offload_frozen`, since
    those keep their exact values, even if the forward pass reads an int8 copy.
    """
    return tensor.is_quantized or (is_wrapper_subclass(tensor) and not is_sharded(tensor))


def is_ordinary(tensor: Any) -> TypeGuard[Tensor]:
    """Whether this is a tensor whose values lie in its own memory, in the usual layout."""
    return (
        isinstance(tensor, Tensor)
        and not has_no_values(tensor)
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or is_wrapper_subclass(tensor))
    )


def has_no_values(tensor: object) -> bool:
    """Whether this is a tensor that has no values, being lazy, fake or on the meta device."""
    return isinstance(tensor, Tensor) and (
        nn.parameter.is_lazy(tensor) or tensor.is_meta or is_fake(tensor)
    )


def tensors_in(value: object) -> list[Tensor]:
    """The tensors in nested containers, and in the dataclasses among them."""
    found = []
    for leaf in tree_leaves(value):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        # `tree_leaves` does not look inside container classes that are not registered with it, such
        # as a user's subclass of `dict` or `list`. So we open those here.
        elif isinstance(leaf, Mapping):
            found += tensors_in(list(leaf.values()))
        elif isinstance(leaf, (tuple, list)):
            found += tensors_in(list(leaf))
        elif hasattr(type(leaf), "__dataclass_fields__"):
            found += tensors_in([getattr(leaf, name, None) for name in leaf.__dataclass_fields__])
    return found


def size(param: Tensor) -> int:
    """How many scalars a parameter stands for, however it is stored. A lazy one has none yet."""
    is_subclass = type(param) is not nn.Parameter  # a quick test, as `is_lazy` is slow
    if is_subclass and nn.parameter.is_lazy(param):
        return 0
    # A library that shards or packs a parameter leaves attributes on it. So for a parameter with no
    # attributes `numel()` is right, and we can skip the slower `whole_size`.
    if not param.__dict__:
        return param.numel()
    return whole_size(param)


def is_wrapper_subclass(tensor: Tensor) -> bool:
    """Whether this is a subclass that keeps its data in other tensors, as quantised ones do."""
    if type(tensor) in _PLAIN or has_no_values(tensor):
        return False
    if hasattr(tensor, "__tensor_flatten__"):  # torch's protocol for such classes
        return True
    # Without that protocol, a wrapper shows by having elements but no memory for them.
    return tensor.layout is torch.strided and tensor.numel() > 0 and not _has_memory(tensor)


def _has_memory(tensor: Tensor) -> bool:
    """Whether the tensor has a storage with real data in it."""
    try:
        storage = tensor.untyped_storage()
        return storage.device.type != "meta" and bool(storage.data_ptr())
    except RuntimeError:  # a wrapper, a sparse tensor, or one that torch.func has wrapped
        return False


def unwrapped(wrapper: Any) -> tuple[dict[str, Tensor], object]:
    """Return a wrapper's inner tensors by attribute name, and its settings.

    `__tensor_flatten__` gives the names and the settings, which are the wrapper's other state. If
    the wrapper lacks that method, we search all its attributes, and the settings are None.
    """
    flatten = getattr(wrapper, "__tensor_flatten__", None)
    if flatten:
        names, settings = flatten()
    else:
        names = sorted(vars(wrapper))
        settings = None
    parts = {name: getattr(wrapper, name) for name in names}
    tensors = {name: part for name, part in parts.items() if isinstance(part, Tensor)}
    return tensors, settings


def pairs_sharing_memory(tensors: Iterable[T]) -> list[tuple[T, T]]:
    """Pairs of distinct tensors that have an element of memory in common.

    Not every such pair is listed, but a chain of pairs connects any two tensors that overlap. A
    tensor that is given twice makes no pair. Nor do disjoint views of one buffer.
    """
    tensors = list(tensors)
    if _are_plainly_apart(tensors):
        return []
    distinct = {id(tensor): tensor for tensor in tensors}.values()
    spans = [span for span in map(_span, distinct) if span is not None]
    spans.sort(key=lambda span: (span.space, span.start))
    pairs = []
    for run in _overlapping_runs(spans):
        pairs += [(first.tensor, second.tensor) for first, second in _sharing_elements(run)]
    return pairs


def groups_sharing_memory(tensors: Iterable[T]) -> list[list[T]]:
    """The sets of tensors that are connected by shared memory."""
    group_of: dict[int, list[T]] = {}
    for first, second in pairs_sharing_memory(tensors):
        group = group_of.setdefault(id(first), [first])
        other_group = group_of.setdefault(id(second), [second])
        if group is not other_group:
            group += other_group
            for tensor in other_group:
                group_of[id(tensor)] = group
    distinct = {id(group): group for group in group_of.values()}
    return list(distinct.values())


def _are_plainly_apart(tensors: Sequence[Tensor]) -> bool:
    """Whether each tensor lies at the start of a different storage, as in most models.

    This is a quick test that no memory is shared. False means only that a closer look is needed.
    It assumes that storages do not overlap, so it misses the rare case in which they do, as with
    `from_numpy(array)` and `from_numpy(array[1:])`.
    """
    if not set(map(type, tensors)).issubset(_PLAIN):
        return False
    try:
        starts = set(map(Tensor.data_ptr, tensors))
    except RuntimeError:  # one has no memory
        return False
    return len(starts) == len(tensors) and not any(map(Tensor.storage_offset, tensors))


class _Span(NamedTuple):
    """The addresses between which a tensor's data lies."""

    tensor: Any
    #: The tensor itself, or the one inside it if it is a wrapper.
    data: Tensor
    #: The device, and on some devices the storage. Addresses compare only within one space.
    space: str
    start: int
    stop: int


def _span(tensor: Tensor) -> _Span | None:
    """Where a tensor's data lies, or None if it has none that we can locate."""
    data = tensor
    # For a wrapper, use only its largest inner tensor. Two separate weights may share a small inner
    # tensor, such as a lookup table, and should not count as overlapping because of that.
    while is_wrapper_subclass(data):
        parts, _ = unwrapped(data)
        if not parts:
            break
        data = max(parts.values(), key=Tensor.numel)
    if nn.parameter.is_lazy(data) or data.is_nested or data.numel() == 0 or not _has_memory(data):
        return None
    space = str(data.device)
    # On a device such as MPS, pointers can be compared only within one storage.
    if data.device.type not in _HAVE_ADDRESSES:
        space += f" {data.untyped_storage().data_ptr()}"
    start = data.data_ptr()
    return _Span(tensor, data, space, start, start + bytes_spanned(data))


def bytes_spanned(tensor: Tensor) -> int:
    """The number of bytes from the start of the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride()))
    return (last + 1) * tensor.itemsize


def _overlapping_runs(spans: list[_Span]) -> list[list[_Span]]:
    """Split the spans into *runs*, in which each span overlaps an earlier span of the same run.

    `spans` must be sorted by `space` and then by `start`. Runs of only one span are left out.
    """
    runs: list[list[_Span]] = []
    run_space = ""
    run_stop = 0
    for span in spans:
        if span.space != run_space or span.start >= run_stop:
            runs.append([])
            run_space = span.space
            run_stop = 0
        runs[-1].append(span)
        run_stop = max(run_stop, span.stop)
    return [run for run in runs if len(run) > 1]


def _has_gaps(span: _Span) -> bool:
    """Whether some bytes in the span are not the tensor's, as with one column of a matrix."""
    data = span.data
    # A dimension that `expand` has made has a stride of 0, and takes up no memory.
    lengths = [length for length, stride in zip(data.shape, data.stride()) if stride]
    return span.stop - span.start != math.prod(lengths) * data.itemsize


def _sharing_elements(run: list[_Span]) -> Iterator[tuple[_Span, _Span]]:
    """Yield pairs of spans that share an element, from a run of spans whose addresses overlap."""
    # Spans with gaps may overlap and yet share no element, as two columns of one matrix do.
    if any(map(_has_gaps, run)):
        length, views = _as_views_of_one_buffer(run)
        for i, j in _overlapping_views(length, views):
            yield run[i], run[j]
        return
    # Without gaps, spans that overlap do share elements. Each span of a run starts inside the
    # earlier span that ends last, so pair it with that one.
    furthest = run[0]
    for span in run[1:]:
        yield furthest, span
        if span.stop > furthest.stop:
            furthest = span


class _View(NamedTuple):
    """The arguments of `as_strided`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


def _as_views_of_one_buffer(run: list[_Span]) -> tuple[int, tuple[_View, ...]]:
    """Describe the spans as views of one flat buffer. Return the buffer's length and the views.

    The spans may differ in dtype, so one element of the buffer stands for `unit` bytes, a number
    that divides every item size and offset. Each view gets an extra last dimension for the units
    of one item. With a `unit` of 2, a float32 tensor of shape (5,) becomes a view of shape (5, 2).
    """
    origin = run[0].start
    item_sizes = [span.data.itemsize for span in run]
    offsets = [span.start - origin for span in run]
    unit = math.gcd(*item_sizes, *offsets)
    views = []
    for span, offset in zip(run, offsets):
        width = span.data.itemsize // unit
        strides = [stride * width for stride in span.data.stride()]
        views.append(_View((*span.data.shape, width), (*strides, 1), offset // unit))
    end = max(span.stop for span in run)
    return (end - origin) // unit, tuple(views)


@lru_cache(maxsize=64)  # layers repeat, and so do calls
def _overlapping_views(length: int, views: tuple[_View, ...]) -> list[tuple[int, int]]:
    """Pairs of indices of the views that overlap in a buffer of `length` elements.

    Each view writes its index into a scratch buffer, and notes which indices it overwrites.
    """
    scratch = torch.full((length,), -1, dtype=torch.int32, device="cpu")
    pairs = []
    for j, view in enumerate(views):
        area = scratch.as_strided(*view)
        overwritten = area[area >= 0].unique()  # type: ignore[no-untyped-call]
        pairs += [(i, j) for i in overwritten.tolist()]
        area.fill_(j)
    return pairs


_GATHER_IN_TOP_BYTE = sum(2 ** (56 - 7 * k) for k in range(8))


def pack_bits_(mask: Tensor) -> Tensor:
    """Pack a flat bool tensor into bytes, with the first of each eight flags in the lowest bit.

    This may overwrite `mask`.
    """
    if len(mask) % 8:  # pad it to whole bytes
        mask = torch.cat([mask, mask.new_zeros(-len(mask) % 8)])
    # Read eight bools as one little-endian int64, so that flag k is bit 8k. Multiplying by
    # 2**(56 - 7k) moves that flag to bit 56 + k, in the top byte. `_GATHER_IN_TOP_BYTE` is the sum
    # of those eight factors, so it moves all the flags at once.
    # Factor k also moves each other flag j, to bit 56 + 8j - 7k. That is past bit 63 if j > k, and
    # below bit 56 if j < k. No two pairs (j, k) give the same bit, so nothing carries into the top.
    words = mask.view(torch.int64).mul_(_GATHER_IN_TOP_BYTE)
    # The shift copies the sign bit, but the cast keeps only the lowest eight bits.
    return words.bitwise_right_shift_(56).to(torch.uint8)
