"""Taking the arguments or the output of a call apart into samples.

Batches are shuffled, so the cache has to know each sample by itself. In a call such as::

    encoder(ids, mask=mask, causal=True)

the tensors `ids` and `mask` are *batched*: their first dimension counts the samples. With `mask=`
they are also *padded*: their second dimension is the mask's. The rest is the call's `Outline`.
"""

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
from ..transfers import to_host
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
    """A SHA-256 hash of some values. Anything but bytes counts by its `repr`."""
    parts = [value if isinstance(value, bytes) else repr(value).encode() for value in values]
    return hashlib.sha256(b"".join(b"%d:%b" % (len(part), part) for part in parts)).digest()


def hash_tensors(tensors: list[Tensor]) -> list[bytes]:
    """A hash of each tensor's dtype, shape and values, made from its checksum."""
    sums = checksums((str(i), tensor) for i, tensor in enumerate(tensors))
    return list(map(hash_of, sums.values()))


class Outline(NamedTuple):
    """A nested value without its tensors. Among the leaves, `[i]` stands for tensor number i."""

    spec: TreeSpec
    leaves: list[Any]

    def fill(self, tensors: list[Tensor]) -> Any:
        """The nested value, with these tensors in place of their numbers."""
        leaves = [tensors[leaf[0]] if type(leaf) is list else leaf for leaf in self.leaves]
        return tree_unflatten(leaves, self.spec)


class Batch:
    """A nested value, as the distinct tensors in it and an outline of all the rest."""

    def __init__(self, value: Any) -> None:
        leaves, spec = tree_flatten(value, lambda node: isinstance(node, torch.Size))
        # The cache stores only bytes, so it would lose a subclass or the attributes of a tensor.
        for leaf in leaves:
            is_dense = type(leaf) in (Tensor, nn.Parameter) and is_ordinary(leaf) and not vars(leaf)
            if not (is_dense or isinstance(leaf, (*PLAIN, torch.device))):
                where = " on the meta device" if isinstance(leaf, Tensor) and leaf.is_meta else ""
                raise Uncacheable(NOT_PLAIN.format(type(leaf).__name__ + where))

        distinct = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
        self.tensors = list(distinct.values())
        numbers = {key: [i] for i, key in enumerate(distinct)}
        self.outline = Outline(spec, [numbers.get(id(leaf), leaf) for leaf in leaves])
        #: The number of samples. A tensor with another first dimension belongs to them all.
        self.size = next((len(tensor) for tensor in self.tensors if tensor.dim()), 0)
        self.is_batched = [tensor.shape[:1] == (self.size,) for tensor in self.tensors]
        self.is_padded = [False] * len(self.tensors)
        self._on_host: dict[int, Tensor] = {}

    def name_of(self, i: int) -> bytes:
        """A name for tensor number `i`, which is the same in every call that has this outline."""
        return hash_of(self.outline, i)

    def find_padded(self, mask: Tensor, unpadded: set[bytes]) -> None:
        """Set `is_padded` for the tensors whose second dimension is the mask's.

        One may have that length by chance, so `unpadded` remembers those that have had another.
        """
        if not mask.numel():
            return
        for i, tensor in enumerate(self.tensors):
            name = self.name_of(i)
            if tensor.shape[1:2] != mask.shape[1:]:
                unpadded.add(name)
            elif name not in unpadded and len(tensor) in (1, self.size):
                # A single row that all samples share, such as position ids, is repeated for each.
                self.tensors[i] = tensor.expand(self.size, *tensor.shape[1:])
                self.is_batched[i] = True
                self.is_padded[i] = True

    def on_host(self, i: int) -> Tensor:
        """The values of tensor number `i` on the CPU.

        The first call also fetches all the small tensors, so that they share one transfer.
        """
        if i not in self._on_host:
            wanted = [j for j in range(len(self.tensors)) if j == i or not self._is_large(j)]
            self._on_host.update(zip(wanted, to_host([self.tensors[j] for j in wanted])))
        return self._on_host[i]

    def _is_large(self, i: int) -> bool:
        """Whether a tensor's samples are checksummed on its device, and so need not be fetched."""
        is_whole = self.is_batched[i] and not self.is_padded[i]
        return is_whole and self.tensors[i].nbytes >= _LARGE * self.size

    def form(self) -> bytes:
        """A hash of all but the values of the samples, their number and their padded length."""
        descriptions = []
        for i, (tensor, is_padded) in enumerate(zip(self.tensors, self.is_padded)):
            shared: object  # what all the samples have in common
            if self.is_batched[i]:
                shared = sample_shape(tensor, is_padded)
            else:
                shared = digest(self.on_host(i))
            descriptions.append((tensor.dtype, tensor.device.type, is_padded, shared))
        return hash_of(self.outline, descriptions)

    def keys(self, keyed: Mask, fillers: dict[bytes, bytes]) -> list[bytes]:
        """For each sample of an input, bytes that tell it from any other, whatever its padding.

        `keyed` is true up to each sample's last unmasked position. What follows is its *tail*.

        The mask describes one input. Another may only be as long, as a decoder's source is when it
        is padded to the length of the target. So among several, a tail is left out only if it is
        the input's usual padding, which `fillers` remembers.
        """
        by_tensor: list[list[Any]] = []
        for i, tensor in enumerate(self.tensors):
            if self._is_large(i):
                by_tensor.append(hash_tensors(list(tensor.contiguous())))
            elif self.is_batched[i]:
                by_tensor.append(_samples(self.on_host(i), keyed if self.is_padded[i] else None))
        keys = [b"".join(parts) for parts in zip(*by_tensor)]

        padded = [i for i, is_padded in enumerate(self.is_padded) if is_padded]
        if len(padded) <= 2 or keyed.all():  # the mask itself is one of the two
            return keys
        lengths = keyed.sum(1).tolist()
        for i in padded:
            for sample, tail in self._unusual_tails(i, lengths, fillers).items():
                keys[sample] = hash_of(keys[sample], i, tail)
        return keys

    def _unusual_tails(
        self, i: int, lengths: list[int], fillers: dict[bytes, bytes]
    ) -> dict[int, bytes]:
        """The bytes that follow each sample's length in tensor number `i`, by the sample's index.

        A tail is left out if it only repeats the tensor's usual padding, which `fillers` remembers.
        A tensor that just counts the positions has no unusual tails.
        """
        tensor = self.on_host(i)
        padded_length = tensor.shape[1]
        if tensor.dim() == 2 and (tensor == torch.arange(padded_length, device="cpu")).all():
            return {}
        last_of_shortest = tensor[lengths.index(min(lengths)), -1]
        filler = fillers.setdefault(self.name_of(i), bytes(bytes_of(last_of_shortest)))
        tails = {}
        for sample, length in enumerate(lengths):
            tail = bytes(bytes_of(tensor[sample, length:]))
            if tail != filler * (padded_length - length):
                tails[sample] = tail
        return tails

    def encode(self, mask: Mask, fetched: list[Tensor] | None = None) -> list[bytes]:
        """The bytes of each sample of an output, without its masked positions.

        `fetched` has copies of the tensors on the CPU, if the caller has fetched them already.
        """
        tensors = fetched or to_host(self.tensors)
        by_tensor = [
            _samples(tensor, mask if is_padded else None)
            for tensor, is_padded in zip(tensors, self.is_padded)
        ]
        return [b"".join(parts) for parts in zip(*by_tensor)]

    def take(self, samples: list[int], length: int | None = None) -> list[Tensor]:
        """Copies of the tensors, with these samples alone and at most this padded length."""
        copies = []
        for tensor, is_batched, is_padded in zip(self.tensors, self.is_batched, self.is_padded):
            if not is_batched:
                copies.append(tensor.clone())
            elif is_padded:
                copies.append(tensor[:, :length][samples])
            else:
                copies.append(tensor[samples])
        return copies


def sample_shape(tensor: Tensor, is_padded: bool) -> torch.Size:
    """The shape of a batched tensor without its first dimension, and without the padded one."""
    return tensor.shape[2:] if is_padded else tensor.shape[1:]


def order_of(tensor: Tensor) -> tuple[int, ...] | None:
    """How the dimensions lie in memory, if not as usual. A caller's `view` may depend on it."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    is_usual = tensor.is_contiguous() or 0 in tensor.stride() or order == sorted(order)
    return None if is_usual else tuple(order)


def _samples(tensor: Tensor, mask: Mask | None) -> list[memoryview]:
    """The bytes of each sample, without its masked positions."""
    if mask is None:
        return [bytes_of(sample) for sample in tensor]
    return [bytes_of(sample[kept]) for sample, kept in zip(tensor, mask)]


def bytes_of(tensor: Tensor) -> memoryview:
    """A view of the bytes of a tensor on the CPU, or of a copy if it is not contiguous."""
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    array: Any = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    array.owner = tensor  # keeps the memory alive for as long as the view is
    return memoryview(array).cast("B")
