"""What differs between kinds of tensors: their size, and where their data lies."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from .._torch._engines import whole_size

T = TypeVar("T", bound=Tensor)
_PLAIN = (nn.Parameter, Tensor)


def size(param: Tensor) -> int:
    """How many scalars a parameter stands for, however it is stored. A lazy one has none yet."""
    if type(param) is not nn.Parameter:
        if nn.parameter.is_lazy(param):
            return 0
        if packed := getattr(param, "quant_state", None):  # bitsandbytes, two codes to a byte
            return math.prod(packed.shape)
    return whole_size(param) if param.__dict__ else param.numel()


def is_wrapper(tensor: Tensor) -> bool:
    """Whether this is a subclass that keeps its data in other tensors, as torchao's do."""
    if type(tensor) in _PLAIN or nn.parameter.is_lazy(tensor) or tensor.is_meta:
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
    spans.sort(key=lambda span: (span.device, span.start))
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
    device: str
    start: int
    stop: int


def _span(tensor: Tensor) -> _Span | None:
    data = tensor
    # Of a wrapper, only the largest inner tensor counts, as small tables may be shared on purpose.
    while is_wrapper(data) and (parts := unwrapped(data)[0]):
        data = max(parts.values(), key=Tensor.numel)
    if nn.parameter.is_lazy(data) or data.is_nested or not (data.numel() and _has_memory(data)):
        return None
    start, length = data.data_ptr(), data.nbytes
    if not data.is_contiguous():
        last = sum((n - 1) * stride for n, stride in zip(data.shape, data.stride()))
        length = (last + 1) * data.itemsize
    return _Span(tensor, data, str(data.device), start, start + length)


def _runs(spans: list[_Span]) -> Iterator[list[_Span]]:
    """The groups of sorted spans whose address ranges overlap."""
    runs: list[list[_Span]] = []
    device, stop = "", 0
    for span in spans:
        if span.device != device or span.start >= stop:
            runs.append([])
            device, stop = span.device, 0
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
