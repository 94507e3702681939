"""Taking the arguments or the output of a call apart into samples, and putting them together."""

import collections
import ctypes
import dataclasses
import enum
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._model._checksum import checksums
from .._model._digest import digest
from .._model._tensors import is_ordinary
from ._reasons import Uncacheable

_PLAIN = (type(None), int, float, complex, str, bytes, range, type(...), enum.Enum, torch.dtype)
#: From this many bytes a sample is reduced to checksums on its device, which is faster to hash.
_LARGE = 1 << 16


def is_plain(value: object) -> bool:
    """Whether its `repr` says all that there is to say about it."""
    return isinstance(value, _PLAIN)


def hash_of(*values: object) -> bytes:
    hasher = hashlib.sha256()
    for value in values:
        data = value if isinstance(value, bytes) else repr(value).encode()
        hasher.update(b"%d:%b" % (len(data), data))
    return hasher.digest()


class _Place(NamedTuple):
    """Stands for a tensor in the outline of a value."""

    number: int


class _Container(NamedTuple):
    kind: Any
    items: list[Any]
    attributes: list[Any]


class Batch:
    """A nested value, as the distinct tensors in it and an outline of all the rest.

    A mask, wherever this file takes one, is a matrix of booleans on the CPU, or None.
    """

    def __init__(self, value: Any, role: str) -> None:
        self.role = role
        self.tensors: list[Tensor] = []
        self.outline = self._outline(value)
        #: The number of samples. A tensor with another first dimension belongs to them all.
        self.size = next((len(tensor) for tensor in self.tensors if tensor.dim()), 0)
        self.is_batched = [tensor.shape[:1] == (self.size,) for tensor in self.tensors]
        self.is_padded = [False] * len(self.tensors)

    def _outline(self, value: Any) -> Any:
        if is_plain(value) or isinstance(value, torch.device):
            return value
        if type(value) in (Tensor, nn.Parameter) and is_ordinary(value) and not vars(value):
            if not any(value is tensor for tensor in self.tensors):
                self.tensors.append(value)
            return _Place([value is tensor for tensor in self.tensors].index(True))
        attributes = getattr(value, "__dict__", {})
        is_record = dataclasses.is_dataclass(value) or isinstance(value, collections.UserDict)
        if isinstance(value, tuple | list):
            items = list(value)
        elif isinstance(value, dict) and not isinstance(value, collections.defaultdict):
            items = list(value.items())
        elif attributes and is_record:
            items = []
        else:
            raise Uncacheable(
                f"its {self.role} a {type(value).__name__} that cannot be split into samples. Keep "
                "to dense tensors and plain values. A decoder may need use_cache=False"
            )
        named = [(name, self._outline(item)) for name, item in attributes.items()]
        return _Container(type(value), [self._outline(item) for item in items], named)

    def follow(self, mask: Tensor | None, unpadded: set[bytes]) -> None:
        """Find the tensors whose second dimension is the mask's.

        One may have that length by chance, so `unpadded` remembers those that have had another.
        """
        for i, tensor in enumerate(self.tensors if mask is not None else ()):
            name = hash_of(self.role, self.outline, i)
            if mask is None or tensor.shape[1:2] != mask.shape[1:]:
                unpadded.add(name)
            elif name not in unpadded and len(tensor) in (1, self.size):
                self.tensors[i] = tensor.expand(self.size, *tensor.shape[1:])
                self.is_batched[i] = self.is_padded[i] = True

    def form(self) -> bytes:
        """A hash of all but the values of the samples, their number and their padded length."""
        kinds = [
            (t.dtype, t.device.type, padded, t.shape[1 + padded :] if batched else digest(t))
            for t, batched, padded in zip(self.tensors, self.is_batched, self.is_padded)
        ]
        return hash_of(self.outline, kinds)

    def orders(self) -> list[tuple[int, ...] | None]:
        return [_order(tensor) for tensor in self.tensors]

    def rows(self, mask: Tensor | None, *, in_short: bool = False) -> list[bytes]:
        """The bytes of each sample's unmasked positions. `in_short` allows checksums instead."""
        columns: list[list[Any]] = []
        for tensor, batched, padded in zip(self.tensors, self.is_batched, self.is_padded):
            if not batched:
                continue
            is_large = in_short and not padded and tensor.nbytes >= _LARGE * self.size
            samples = list(tensor if is_large else tensor.cpu())
            if padded and mask is not None:
                samples = [sample[kept] for sample, kept in zip(samples, mask)]
            if is_large:
                sums = checksums((str(i), sample) for i, sample in enumerate(samples))
                columns.append([hash_of(one) for one in sums.values()])
            else:
                columns.append([_bytes(sample) for sample in samples])
        return [b"".join(row) for row in zip(*columns)]

    def take(self, samples: Sequence[int], length: int | None = None) -> list[Tensor]:
        """Copies of the tensors, with these samples alone and at most this padded length."""
        return [
            (t[:, :length] if padded else t)[list(samples)] if batched else t.clone()
            for t, batched, padded in zip(self.tensors, self.is_batched, self.is_padded)
        ]


class Layout:
    """All that it takes to make an output from the bytes of its samples."""

    def __init__(self, output: Batch) -> None:
        self.form, self.outline = output.form(), output.outline
        self._kinds = [
            (t.shape[1 + padded :], t.dtype, t.device, _order(t), padded)
            for t, padded in zip(output.tensors, output.is_padded)
        ]

    def _tensors(self, row: bytes, length: int) -> list[Tensor]:
        tensors, rest = [], memoryview(row)
        for shape, dtype, _, _, padded in self._kinds:
            tensors.append(torch.empty([length] * padded + [*shape], dtype=dtype, device="cpu"))
            _bytes(tensors[-1])[:], rest = rest[: tensors[-1].nbytes], rest[tensors[-1].nbytes :]
        return tensors

    def _columns(self, rows: Sequence[bytes], mask: Tensor | None) -> list[tuple[Tensor, ...]]:
        """For each tensor of the output, its part of each sample."""
        lengths = [0] * len(rows) if mask is None else mask.sum(1).tolist()
        return list(zip(*map(self._tensors, rows, lengths)))

    def output(self, rows: Sequence[bytes], mask: Tensor | None) -> Any:
        tensors = []
        for parts, (shape, _, device, order, padded) in zip(self._columns(rows, mask), self._kinds):
            if padded and mask is not None:
                tensor = parts[0].new_zeros(*mask.shape, *shape)
                tensor[mask] = torch.cat(parts)
            else:
                tensor = torch.stack(parts)
            if order:
                tensor = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)
            tensors.append(tensor.to(device))
        return fill(self.outline, tensors)

    def agree(
        self, first: list[bytes], second: list[bytes], mask: Tensor | None, epsilon: float
    ) -> bool:
        """Whether these samples differ by no more than rounding to this precision explains."""
        pairs = zip(self._columns(first, mask), self._columns(second, mask))
        return first == second or all(_agree(ours, theirs, epsilon) for ours, theirs in pairs)


def _agree(first: Sequence[Tensor], second: Sequence[Tensor], epsilon: float) -> bool:
    a, b = (torch.cat([sample.flatten() for sample in samples]) for samples in (first, second))
    if not (a.is_floating_point() or a.is_complex()) or not len(a):
        return torch.equal(a, b)
    tolerance = max(epsilon, torch.finfo(a.dtype).eps) ** 0.5
    a, b = (t.to(torch.cdouble if t.is_complex() else torch.double) for t in (a, b))
    # One value may well be close to zero. The median is not thrown off by a few huge ones.
    sizes = b.abs()
    typical = sizes[(sizes > 0) & sizes.isfinite()].median().nan_to_num()
    errors = ((a - b).abs() / (sizes + typical)).where((a != b) & ~(a.isnan() & b.isnan()), 0)
    return bool(errors.max() <= 10 * tolerance and errors.norm() <= tolerance / 2 * len(a) ** 0.5)


def _order(tensor: Tensor) -> tuple[int, ...] | None:
    """How the dimensions lie in memory, if not as usual. A caller's `view` may depend on it."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    is_usual = tensor.is_contiguous() or 0 in tensor.stride() or order == sorted(order)
    return None if is_usual else tuple(order)


def _bytes(tensor: Tensor) -> memoryview:
    """A view of the bytes of a tensor on the CPU, or of a copy if it is not contiguous."""
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    array: Any = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    array.owner = tensor
    return memoryview(array).cast("B")


def fill(outline: Any, tensors: Sequence[Tensor]) -> Any:
    """The value with this outline and these tensors."""
    if not isinstance(outline, _Container):
        return tensors[outline.number] if isinstance(outline, _Place) else outline
    kind, items = outline.kind, [fill(item, tensors) for item in outline.items]
    if issubclass(kind, tuple):
        is_torchs = kind.__module__.partition(".")[0] == "torch" and not hasattr(kind, "_fields")
        value = kind(items) if is_torchs else tuple.__new__(kind, items)
    else:
        value = kind.__new__(kind)  # a constructor may want other arguments, or change them
        if isinstance(value, list):
            list.extend(value, items)
        base: Any = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
        for key, item in items if isinstance(value, dict) else ():
            base.__setitem__(value, key, item)
    for name, item in outline.attributes:
        vars(value)[name] = fill(item, tensors)
    return value
