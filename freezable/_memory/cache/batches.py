"""Taking the arguments or the output of a call apart into samples, and putting them together."""

import ctypes
import enum
import hashlib
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from ..._torch.tensors import is_ordinary
from ..hashes.checksum import checksums
from ..hashes.digest import digest
from ..transfers import to_device, to_host
from .reasons import NOT_PLAIN, Uncacheable

#: The types whose `repr` says all that there is to say about a value.
PLAIN = (type(None), int, float, complex, str, bytes, range, enum.Enum, torch.dtype, torch.Size)
#: The commonest of them. A look-up here is much faster than `isinstance`.
COMMON = frozenset({type(None), bool, int, float, str})
#: Booleans on the CPU, for each sample and position. A call with no mask has no positions.
Mask: TypeAlias = Tensor
#: From this many bytes a sample is reduced to checksums on its device, which is faster to hash.
_LARGE = 1 << 16


def hash_of(*values: object) -> bytes:
    parts = [value if isinstance(value, bytes) else repr(value).encode() for value in values]
    return hashlib.sha256(b"".join(b"%d:%b" % (len(part), part) for part in parts)).digest()


def hash_tensors(tensors: list[Tensor]) -> list[bytes]:
    sums = checksums((str(i), tensor) for i, tensor in enumerate(tensors))
    return list(map(hash_of, sums.values()))


class Outline(NamedTuple):
    """A nested value without its tensors. A list with the tensor's number stands for each."""

    spec: TreeSpec
    leaves: list[Any]

    def fill(self, tensors: list[Tensor]) -> Any:
        leaves = [tensors[leaf[0]] if type(leaf) is list else leaf for leaf in self.leaves]
        return tree_unflatten(leaves, self.spec)


class Batch:
    """A nested value, as the distinct tensors in it and an outline of all the rest."""

    def __init__(self, value: Any) -> None:
        leaves, spec = tree_flatten(value, lambda node: isinstance(node, torch.Size))
        for leaf in leaves:
            is_dense = type(leaf) in (Tensor, nn.Parameter) and is_ordinary(leaf) and not vars(leaf)
            if not (is_dense or isinstance(leaf, (*PLAIN, torch.device))):
                where = " on the meta device" if isinstance(leaf, Tensor) and leaf.is_meta else ""
                raise Uncacheable(NOT_PLAIN.format(type(leaf).__name__ + where))
        self.tensors = list({id(t): t for t in leaves if isinstance(t, Tensor)}.values())
        places = {id(tensor): [i] for i, tensor in enumerate(self.tensors)}
        self.outline = Outline(spec, [places.get(id(leaf), leaf) for leaf in leaves])
        #: The number of samples. A tensor with another first dimension belongs to them all.
        self.size = next((len(tensor) for tensor in self.tensors if tensor.dim()), 0)
        self.is_batched = [tensor.shape[:1] == (self.size,) for tensor in self.tensors]
        self.is_padded = [False] * len(self.tensors)
        self._on_host: dict[int, Tensor] = {}

    def name_of(self, i: int) -> bytes:
        """What a tensor is known by from call to call."""
        return hash_of(self.outline, i)

    def follow(self, mask: Tensor, unpadded: set[bytes]) -> None:
        """Find the tensors whose second dimension is the mask's.

        One may have that length by chance, so `unpadded` remembers those that have had another.
        """
        if not mask.numel():
            return
        for i, tensor in enumerate(self.tensors):
            name = self.name_of(i)
            if tensor.shape[1:2] != mask.shape[1:]:
                unpadded.add(name)
            elif name not in unpadded and len(tensor) in (1, self.size):
                self.tensors[i] = tensor.expand(self.size, *tensor.shape[1:])
                self.is_batched[i] = self.is_padded[i] = True

    def on_host(self, i: int) -> Tensor:
        """An input's values on the CPU. All the small inputs are fetched with the first."""
        if i not in self._on_host:
            places = [j for j in range(len(self.tensors)) if j == i or not self._is_large(j)]
            self._on_host.update(zip(places, to_host([self.tensors[j] for j in places])))
        return self._on_host[i]

    def _is_large(self, i: int) -> bool:
        is_whole = self.is_batched[i] and not self.is_padded[i]
        return is_whole and self.tensors[i].nbytes >= _LARGE * self.size

    def form(self) -> bytes:
        """A hash of all but the values of the samples, their number and their padded length."""
        kinds = []
        for i, (tensor, padded) in enumerate(zip(self.tensors, self.is_padded)):
            shared = tensor.shape[1 + padded :] if self.is_batched[i] else digest(self.on_host(i))
            kinds.append((tensor.dtype, tensor.device.type, padded, shared))
        return hash_of(self.outline, kinds)

    def keys(self, keyed: Mask, fillers: dict[bytes, bytes]) -> list[bytes]:
        """For each sample of an input, bytes that tell it from any other, whatever its padding.

        The mask describes one input. Another may only be as long, as a decoder's source is when it
        is padded to the length of the target. So among several, what follows a sample is left out
        only if it is the input's usual padding, which `fillers` remembers.
        """
        columns: list[list[Any]] = []
        for i, tensor in enumerate(self.tensors):
            if self._is_large(i):
                columns.append(hash_tensors(list(tensor.contiguous())))
            elif self.is_batched[i]:
                columns.append(_samples(self.on_host(i), keyed if self.is_padded[i] else None))
        keys = [b"".join(row) for row in zip(*columns)]
        padded = [i for i, is_padded in enumerate(self.is_padded) if is_padded]
        if len(padded) <= 2 or keyed.all():  # the mask is one of them
            return keys
        lengths = keyed.sum(1).tolist()
        for i in padded:
            for sample, tail in self._unusual_tails(i, lengths, fillers).items():
                keys[sample] = hash_of(keys[sample], i, tail)
        return keys

    def _unusual_tails(
        self, i: int, lengths: list[int], fillers: dict[bytes, bytes]
    ) -> dict[int, bytes]:
        """What follows each sample in one input, unless it is padding or counts the positions."""
        tensor = self.on_host(i)
        padded_length = tensor.shape[1]
        if tensor.dim() == 2 and (tensor == torch.arange(padded_length, device="cpu")).all():
            return {}
        last_of_shortest = tensor[lengths.index(min(lengths)), -1]
        filler = fillers.setdefault(self.name_of(i), bytes(_bytes(last_of_shortest)))
        tails = {}
        for sample, length in enumerate(lengths):
            tail = bytes(_bytes(tensor[sample, length:]))
            if tail != filler * (padded_length - length):
                tails[sample] = tail
        return tails

    def rows(self, mask: Mask, fetched: list[Tensor] | None = None) -> list[bytes]:
        """The bytes of each sample of an output. `fetched` may have its tensors on the CPU."""
        tensors = zip(fetched or to_host(self.tensors), self.is_padded)
        columns = [_samples(tensor, mask if padded else None) for tensor, padded in tensors]
        return [b"".join(row) for row in zip(*columns)]

    def take(self, samples: list[int], length: int | None = None) -> list[Tensor]:
        """Copies of the tensors, with these samples alone and at most this padded length."""
        return [
            (t[:, :length] if padded else t)[samples] if batched else t.clone()
            for t, batched, padded in zip(self.tensors, self.is_batched, self.is_padded)
        ]


class OutputForm:
    """All that it takes to make an output from the bytes of its samples."""

    def __init__(self, output: Batch, skipped: "dict[int, OutputForm]") -> None:
        """`skipped` has the layouts of the earlier layers' outputs, by their numbers."""
        self.outline, self.skipped = output.outline, skipped
        self.form = hash_of(output.form(), [layout.outline for layout in skipped.values()])
        self.kinds = [
            (t.shape[1 + padded :], t.dtype, t.device, order_of(t), padded)
            for t, padded in zip(output.tensors, output.is_padded)
        ]

    def _columns(self, rows: list[bytes], mask: Mask) -> list[list[Tensor]]:
        """For each tensor of the output, its part of each sample."""
        columns: list[list[Tensor]] = [[] for _ in self.kinds]
        for row, length in zip(rows, mask.sum(1).tolist()):
            rest = memoryview(row)
            for column, (shape, dtype, _, _, padded) in zip(columns, self.kinds):
                part = torch.empty([length] * padded + [*shape], dtype=dtype, device="cpu")
                _bytes(part)[:], rest = rest[: part.nbytes], rest[part.nbytes :]
                column.append(part)
        return columns

    def output(self, rows: list[bytes], mask: Mask) -> Any:
        tensors = []
        for parts, (shape, _, device, order, padded) in zip(self._columns(rows, mask), self.kinds):
            if padded:
                tensor = parts[0].new_zeros(*mask.shape, *shape)
                tensor[mask] = torch.cat(parts)
            else:
                tensor = torch.stack(parts)
            if order:
                tensor = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)
            tensors.append(to_device(tensor, device))
        return self.outline.fill(tensors)

    def agree(self, first: list[bytes], second: list[bytes], mask: Mask, epsilon: float) -> bool:
        """Whether these samples differ by no more than rounding to this precision explains."""
        pairs = zip(self._columns(first, mask), self._columns(second, mask))
        return first == second or all(_agree(ours, theirs, epsilon) for ours, theirs in pairs)


def _agree(first: list[Tensor], second: list[Tensor], epsilon: float) -> bool:
    a, b = (torch.cat([sample.flatten() for sample in samples]) for samples in (first, second))
    if not (a.is_floating_point() or a.is_complex()) or not len(a):
        return torch.equal(a, b)
    tolerance = max(epsilon, torch.finfo(a.dtype).eps) ** 0.5
    a, b = (t.to(torch.cdouble if t.is_complex() else torch.double) for t in (a, b))
    # One value may well be close to zero. The median is not thrown off by a few huge ones.
    sizes = b.abs()
    typical = -(-sizes[(sizes > 0) & sizes.isfinite()]).median().nan_to_num()  # the upper one
    errors = ((a - b).abs() / (sizes + typical)).where((a != b) & ~(a.isnan() & b.isnan()), 0)
    samples = torch.split(errors, [sample.numel() for sample in first])
    is_close = all(one.norm() <= tolerance / 2 * len(one) ** 0.5 for one in samples)
    return is_close and bool(errors.max() <= 10 * tolerance)


def order_of(tensor: Tensor) -> tuple[int, ...] | None:
    """How the dimensions lie in memory, if not as usual. A caller's `view` may depend on it."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    is_usual = tensor.is_contiguous() or 0 in tensor.stride() or order == sorted(order)
    return None if is_usual else tuple(order)


def _samples(tensor: Tensor, mask: Mask | None) -> list[memoryview]:
    """The bytes of each sample, without its masked positions."""
    if mask is None:
        return [_bytes(sample) for sample in tensor]
    return [_bytes(sample[kept]) for sample, kept in zip(tensor, mask)]


def _bytes(tensor: Tensor) -> memoryview:
    """A view of the bytes of a tensor on the CPU, or of a copy if it is not contiguous."""
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    array: Any = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    array.owner = tensor
    return memoryview(array).cast("B")
