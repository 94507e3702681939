"""What differs between kinds of tensors: their size, and where their data lies."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeGuard, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .private.autograd import is_fake
from .private.fsdp import is_in_fsdp1, is_sharded, shape_before_fsdp1
from .questions import Question

T = TypeVar("T", bound=Tensor)
HALF = (torch.float16, torch.bfloat16)
_PLAIN = (nn.Parameter, Tensor)
#: Where a pointer is an address, so that two storages can overlap. On MPS it is a buffer's handle,
#: and the handles of large buffers lie a few bytes apart.
_HAVE_ADDRESSES = ("cpu", "cuda", "xpu")


class Engine(NamedTuple):
    """Something that takes over a model's parameters for good, when it wraps the model."""

    name: str
    #: What to tell a user who needs whole tensors, and one who needs float32 for what trains.
    to_gather: str
    to_keep_float32: str
    has_master_weights: bool = False


_FSDP1 = Engine(
    "FullyShardedDataParallel",
    "FullyShardedDataParallel.summon_full_params(model)",
    "Load the model in float32, and wrap it with "
    "mixed_precision=MixedPrecision(param_dtype=torch.bfloat16).",
)


@Question
def wrapped_by(param: Tensor) -> Engine | None:
    return _FSDP1 if is_in_fsdp1(param) else None


@Question
def partitioned_by(param: Tensor) -> Engine | None:
    """The engine because of which this rank now has only a piece of it, or a flattened one."""
    return _FSDP1 if is_in_fsdp1(param) and param.shape != shape_before_fsdp1(param) else None


@Question
def offloaded_in(modules: Iterable[nn.Module]) -> list[Tensor]:
    """Their tensors that another library makes anew from its own copy at each forward pass."""
    return []


@Question
def whole_size(param: Tensor) -> int:
    """`numel()` over all ranks, and before any packing."""
    return math.prod(shape_before_fsdp1(param)) if is_in_fsdp1(param) else param.numel()


@Question
def is_quantised(tensor: Tensor) -> bool:
    """Whether it holds codes, though it may report a float dtype."""
    return tensor.is_quantized or (is_wrapper(tensor) and not is_sharded(tensor))


def is_ordinary(tensor: Any) -> TypeGuard[Tensor]:
    """Whether this is a tensor whose values lie in its own memory, in the usual layout."""
    return (
        isinstance(tensor, Tensor)
        and not is_blank(tensor)
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or is_wrapper(tensor))
    )


def is_blank(tensor: object) -> bool:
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
        elif isinstance(leaf, (Mapping, tuple, list)):  # a subclass that torch does not know
            found += tensors_in(list(leaf.values() if isinstance(leaf, Mapping) else leaf))
        elif hasattr(type(leaf), "__dataclass_fields__"):
            found += tensors_in([getattr(leaf, name, None) for name in leaf.__dataclass_fields__])
    return found


def size(param: Tensor) -> int:
    """How many scalars a parameter stands for, however it is stored. A lazy one has none yet."""
    if type(param) is not nn.Parameter and nn.parameter.is_lazy(param):
        return 0
    return whole_size(param) if param.__dict__ else param.numel()


def is_wrapper(tensor: Tensor) -> bool:
    """Whether this is a subclass that keeps its data in other tensors, as quantised ones do."""
    if type(tensor) in _PLAIN or is_blank(tensor):
        return False
    return hasattr(tensor, "__tensor_flatten__") or (
        tensor.layout is torch.strided and tensor.numel() > 0 and not _has_memory(tensor)
    )


def _has_memory(tensor: Tensor) -> bool:
    try:
        storage = tensor.untyped_storage()
        return storage.device.type != "meta" and bool(storage.data_ptr())
    except RuntimeError:  # a wrapper, a sparse tensor, or a stand-in under torch.func
        return False


def unwrapped(wrapper: Any) -> tuple[dict[str, Tensor], object]:
    """The tensors in a wrapper by name, and the settings that it declares."""
    flatten = getattr(wrapper, "__tensor_flatten__", None)
    names, settings = flatten() if flatten else (sorted(vars(wrapper)), None)
    parts = {name: getattr(wrapper, name) for name in names}
    return {name: part for name, part in parts.items() if isinstance(part, Tensor)}, settings


def sharing_memory(tensors: Iterable[T]) -> list[tuple[T, T]]:
    """Pairs of distinct tensors with an element in common, enough to connect all that have one.

    A tensor that is given twice is a tie, and no pair. Nor are disjoint views of one buffer.
    """
    tensors = list(tensors)
    if _are_plainly_apart(tensors):
        return []
    distinct = {id(tensor): tensor for tensor in tensors}.values()
    spans = [span for tensor in distinct if (span := _span(tensor))]
    spans.sort(key=lambda span: (span.space, span.start))
    return [(a.tensor, b.tensor) for run in _runs(spans) for a, b in _overlaps(run)]


def memory_groups(tensors: Iterable[T]) -> list[list[T]]:
    """The sets of tensors that are connected by shared memory."""
    groups: dict[int, list[T]] = {}
    for a, b in sharing_memory(tensors):
        first, second = groups.setdefault(id(a), [a]), groups.setdefault(id(b), [b])
        if first is not second:
            first += second
            groups.update(dict.fromkeys(map(id, second), first))
    return list({id(group): group for group in groups.values()}.values())


def _are_plainly_apart(tensors: Sequence[Tensor]) -> bool:
    """The quick answer for most models: each tensor starts a storage of its own."""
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
    data: Tensor
    #: The device, and on some devices the storage. Addresses compare only within one space.
    space: str
    start: int
    stop: int


def _span(tensor: Tensor) -> _Span | None:
    data = tensor
    # Of a wrapper, only the largest inner tensor counts, as small tables may be shared on purpose.
    while is_wrapper(data) and (parts := unwrapped(data)[0]):
        data = max(parts.values(), key=Tensor.numel)
    if nn.parameter.is_lazy(data) or data.is_nested or not (data.numel() and _has_memory(data)):
        return None
    space = str(data.device)
    if data.device.type not in _HAVE_ADDRESSES:
        space += f" {data.untyped_storage().data_ptr()}"
    start = data.data_ptr()
    return _Span(tensor, data, space, start, start + extent(data))


def extent(tensor: Tensor) -> int:
    """The bytes from the first element to the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return (1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride()))) * tensor.itemsize


def _runs(spans: list[_Span]) -> Iterator[list[_Span]]:
    """The groups of sorted spans whose address ranges overlap."""
    runs: list[list[_Span]] = []
    space, stop = "", 0
    for span in spans:
        if span.space != space or span.start >= stop:
            runs.append([])
            space, stop = span.space, 0
        runs[-1].append(span)
        stop = max(stop, span.stop)
    return (run for run in runs if len(run) > 1)


def _has_gaps(span: _Span) -> bool:
    lengths = (n for n, stride in zip(span.data.shape, span.data.stride()) if stride)
    return span.stop - span.start != math.prod(lengths) * span.data.itemsize


def _overlaps(run: list[_Span]) -> Iterator[tuple[_Span, _Span]]:
    if not any(map(_has_gaps, run)):
        furthest = run[0]
        for span in run[1:]:
            yield furthest, span
            furthest = max(furthest, span, key=lambda span: span.stop)
        return
    # Columns of one matrix interleave, and may or may not meet.
    unit = math.gcd(*(s.data.itemsize for s in run), *(s.start - run[0].start for s in run))
    views = []
    for span in run:
        width = span.data.itemsize // unit
        strides = (*(stride * width for stride in span.data.stride()), 1)
        views.append(((*span.data.shape, width), strides, (span.start - run[0].start) // unit))
    length = (max(span.stop for span in run) - run[0].start) // unit
    yield from ((run[i], run[j]) for i, j in _overlapping_views(length, tuple(views)))


@lru_cache(maxsize=64)  # layers repeat, and so do calls
def _overlapping_views(length: int, views: tuple[Any, ...]) -> list[tuple[int, int]]:
    """Write each view's number into a scratch buffer, and note which numbers it overwrites."""
    scratch = torch.full((length,), -1, dtype=torch.int32, device="cpu")
    pairs = []
    for j, view in enumerate(views):
        area = scratch.as_strided(*view)
        pairs += [(i, j) for i in area[area >= 0].unique().tolist()]  # type: ignore[no-untyped-call]
        area.fill_(j)
    return pairs


def pack_bits(mask: Tensor) -> Tensor:
    """Eight flags to a byte, the first in its lowest bit. This overwrites the flat `mask`."""
    if len(mask) % 8:
        mask = torch.cat([mask, mask.new_zeros(-len(mask) % 8)])
    # The product gathers the lowest bits of a word's eight bytes in its top byte.
    words = mask.view(torch.int64).mul_(0x0102040810204080)
    return words.bitwise_right_shift_(56).to(torch.uint8)
