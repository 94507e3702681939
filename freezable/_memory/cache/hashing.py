"""Turning values and tensors into the bytes and hashes that the cache's keys are made of."""

import ctypes
import enum
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..hashes.checksum import Checksums, checksums

#: The types whose `repr` says all that there is to say about a value.
PLAIN_TYPES = (
    type(None),
    int,
    float,
    complex,
    str,
    bytes,
    range,
    enum.Enum,
    torch.dtype,
    torch.Size,
)
#: The commonest plain types. A look-up here is much faster than `isinstance`.
COMMON_PLAIN_TYPES = frozenset({type(None), bool, int, float, str})


def hash_of(*values: object) -> bytes:
    """A SHA-256 hash of some values. Anything but bytes counts by its `repr`."""
    parts = [value if isinstance(value, bytes) else repr(value).encode() for value in values]
    # Each part follows its length, as in b"2:ab1:c", so that b"ab", b"c" differs from b"a", b"bc".
    return hashlib.sha256(b"".join(b"%d:%b" % (len(part), part) for part in parts)).digest()


def hash_each(tensors: list[Tensor]) -> list[bytes]:
    """A hash of each tensor's dtype, shape and values, made from its checksum."""
    checksum_by_name = checksums((str(i), tensor) for i, tensor in enumerate(tensors))
    return [hash_of(checksum) for checksum in checksum_by_name.values()]


class TensorHashes:
    """The hashes of the tensors that one call has read so far, so that none is read again."""

    def __init__(self) -> None:
        self.by_id: dict[int, bytes] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self.by_id

    def __getitem__(self, tensor: Tensor) -> bytes:
        return self.by_id[id(tensor)]

    def add(self, tensors: Iterable[Tensor]) -> None:
        """Hash the tensors that have no hash yet."""
        self.add_and_fetch(tensors, to_fetch=())

    def add_and_fetch(self, tensors: Iterable[Tensor], to_fetch: Sequence[Tensor]) -> list[Tensor]:
        """Hash the `tensors` that have no hash yet, and return copies of `to_fetch` on the CPU.

        `to_fetch` is not hashed. It is whatever else the caller needs on the CPU, such as a layer's
        output. One transfer brings it and the checksums, so the host waits for the device once.
        """
        pending = Checksums()
        new = {id(one): one for one in tensors if id(one) not in self.by_id}  # each only once
        checksum_by_id = {tensor_id: pending.add(one) for tensor_id, one in new.items()}
        fetched = pending.finish(to_fetch)  # this completes the checksums above, in place
        for tensor_id, checksum in checksum_by_id.items():
            self.by_id[tensor_id] = hash_of(checksum)
        return fetched


def bytes_of(tensor: Tensor) -> memoryview:
    """A writable view of a tensor's bytes. The tensor must be on the CPU.

    If the tensor is not contiguous, or is a lazy conjugate or negation, its memory does not hold
    its values in order. The view is then of a copy that does.
    """
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    array: Any = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    array.owner = tensor  # keeps the memory alive for as long as the view is
    return memoryview(array).cast("B")
