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

#: The types whose `repr` says all that there is to say about a value.
PLAIN = {type(None), bool, int, float, complex, str, bytes, range, torch.dtype, type(...)}


class Uncacheable(Exception):
    """A call has to be computed. The argument says why, and what the user can do about it."""


class _Place(NamedTuple):
    """Stands for a tensor in the outline of a value."""

    number: int


class _Container(NamedTuple):
    kind: Any
    items: list[Any]
    attributes: list[Any]


class Batch:
    """A nested value, as the distinct tensors in it and an outline of all the rest."""

    def __init__(self, value: Any, role: str) -> None:
        self.value, self.role = value, role
        self.tensors: list[Tensor] = []
        self.outline = self._outline(value)
        #: The number of samples. A tensor with another first dimension belongs to them all.
        self.size = next((len(tensor) for tensor in self.tensors if tensor.dim()), 0)
        self.is_batched = [tensor.shape[:1] == (self.size,) for tensor in self.tensors]

    def _outline(self, value: Any) -> Any:
        kind = type(value)
        if kind in PLAIN or isinstance(value, enum.Enum | torch.device):
            return value
        if kind in (Tensor, nn.Parameter) and _is_dense(value):
            if not any(value is tensor for tensor in self.tensors):
                self.tensors.append(value)
            return _Place([value is tensor for tensor in self.tensors].index(True))
        attributes = getattr(value, "__dict__", None)
        if isinstance(value, tuple | list):
            items = list(value)
        elif isinstance(value, dict) and not isinstance(value, collections.defaultdict):
            items = list(value.items())
        elif attributes and (
            dataclasses.is_dataclass(value) or isinstance(value, collections.UserDict)
        ):
            items = []
        else:
            hint = ", as use_cache=False does" if hasattr(kind, "get_seq_length") else ""
            raise Uncacheable(
                f"its {self.role} a {kind.__name__} that cannot be split into samples. Keep to "
                f"plain, dense tensors, numbers and strings, in tuples, lists and dicts{hint}"
            )
        named = [(name, self._outline(item)) for name, item in (attributes or {}).items()]
        return _Container(kind, [self._outline(item) for item in items], named)

    def form(self) -> bytes:
        """A hash of all but the values of the samples, and their number."""
        kinds = [
            (t.dtype, t.device.type, t.shape[1:] if batched else _whole(t))
            for t, batched in zip(self.tensors, self.is_batched)
        ]
        return hashlib.sha256(repr((self.outline, kinds)).encode()).digest()

    def orders(self) -> tuple[tuple[int, ...] | None, ...]:
        return tuple(map(_order, self.tensors))

    def rows(self) -> list[bytes]:
        """The bytes of each sample."""
        parts = [_rows(t, self.size) for t, b in zip(self.tensors, self.is_batched) if b]
        return [b"".join(row) for row in zip(*parts)]

    def keys(self) -> list[bytes]:
        return [hashlib.sha256(row).digest() for row in self.rows()]

    def take(self, samples: Sequence[int]) -> Any:
        """The value with copies of these samples alone."""
        pairs = zip(self.tensors, self.is_batched)
        return _fill(self.outline, [t[list(samples)] if batched else t for t, batched in pairs])


class Layout:
    """All that it takes to make an output from the bytes of its samples."""

    def __init__(self, output: Batch) -> None:
        self.form, self.outline = output.form(), output.outline
        self.kinds = [(t.shape[1:], t.dtype, t.device, _order(t)) for t in output.tensors]

    def tensors(self, rows: Sequence[bytes]) -> list[Tensor]:
        tensors, start = [], 0
        for shape, dtype, _, _ in self.kinds:
            tensors.append(torch.empty(len(rows), *shape, dtype=dtype, device="cpu"))
            width = shape.numel() * dtype.itemsize
            for target, row in zip(_rows(tensors[-1], len(rows)), rows):
                target[:] = memoryview(row)[start : start + width]
            start += width
        return tensors

    def output(self, rows: Sequence[bytes]) -> Any:
        tensors = [
            torch.empty_permuted(t.shape, order, dtype=dtype, device=device).copy_(t)
            if order
            else t.to(device)
            for t, (_, dtype, device, order) in zip(self.tensors(rows), self.kinds)
        ]
        return _fill(self.outline, tensors)

    def agree(self, rows: list[bytes], epsilon: float) -> bool:
        """Whether the first two differ by no more than rounding to this precision explains.

        The others show how large values usually are, since one score may well be close to zero.
        """
        return rows[0] == rows[1] or all(_agree(t, epsilon) for t in self.tensors(rows))


def _agree(rows: Tensor, epsilon: float) -> bool:
    if not (rows.is_floating_point() or rows.is_complex()):
        return torch.equal(rows[0], rows[1])
    tolerance = max(epsilon, torch.finfo(rows.dtype).eps) ** 0.5
    rows = rows[:2] if rows[0].numel() > 1000 else rows  # a large sample shows it by itself
    rows = rows.to(torch.cdouble if rows.is_complex() else torch.double)
    a, b = rows[0].flatten(), rows[1].flatten()
    differ = (a != b) & ~(a.isnan() & b.isnan())
    if not differ.any():
        return True
    # The median, unlike the mean, is not thrown off by a few huge values.
    typical = (rows[2:] if len(rows) > 2 else rows).abs()
    typical = typical[(typical > 0) & typical.isfinite()].median().nan_to_num()
    errors = ((a - b).abs() / (b.abs() + typical))[differ]
    return bool(errors.max() <= 10 * tolerance and errors.norm() <= tolerance / 2 * len(a) ** 0.5)


def _is_dense(tensor: Tensor) -> bool:
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_meta or vars(tensor)
    return tensor.layout is torch.strided and not is_special


def _order(tensor: Tensor) -> tuple[int, ...] | None:
    """How the dimensions lie in memory, if not as usual. A caller's `view` may depend on it."""
    if tensor.is_contiguous() or 0 in tensor.stride():
        return None
    return tuple(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def _whole(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, hashlib.sha256(_rows(tensor, 1)[0]).digest()


def _rows(tensor: Tensor, count: int) -> list[memoryview]:
    """Views of equal parts of a tensor's bytes, or of a copy if it is not dense and on the CPU."""
    tensor = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    array: Any = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    array.owner = tensor
    data, width = memoryview(array).cast("B"), tensor.nbytes // count
    return [data[i * width : (i + 1) * width] for i in range(count)]


def _fill(outline: Any, tensors: list[Tensor]) -> Any:
    if not isinstance(outline, _Container):
        return tensors[outline.number] if isinstance(outline, _Place) else outline
    kind, items = outline.kind, [_fill(item, tensors) for item in outline.items]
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
        vars(value)[name] = _fill(item, tensors)
    return value
