"""Checksums that are worked out where a tensor lives, for telling whether it has changed.

The data is read as a table of 32-bit words, and the checksum is the sum of each row and of each
column, modulo 2**32. So a change to up to three words always shows, and so do two that trade
places. A row has a prime number of words: it lines up with no dimension of the tensor, and a change
of all its signs cannot cancel out.
"""

import hashlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ._digest import memory_of, pieces

_ROW = 1021


def checksums(named: Iterable[tuple[str, Tensor]]) -> dict[str, list[object]]:
    """For each tensor, a value to compare with `==`, which does not depend on strides or device.

    Only the sums go to the host, in one transfer from each device.
    """
    found: dict[str, list[object]] = {}
    pending: dict[torch.device, list[tuple[list[object], Tensor]]] = {}
    for name, tensor in named:
        checksum = found[name] = []
        for piece in pieces(tensor):
            if isinstance(piece, bytes):
                checksum.append(piece)
            elif piece.is_cpu:
                checksum += map(_hash, _sums(piece))
            else:
                pending.setdefault(piece.device, []).extend((checksum, s) for s in _sums(piece))
    for waiting in pending.values():
        on_host = torch.cat([sums for _, sums in waiting]).cpu()
        for (checksum, _), sums in zip(waiting, on_host.split([len(s) for _, s in waiting])):  # type: ignore[no-untyped-call]
            checksum.append(_hash(sums))
    return found


def _sums(slab: Tensor) -> Iterator[Tensor]:
    """The bytes of the sums, and those after the last whole row."""
    data = slab.as_strided((slab.numel(),), (1,)).view(torch.uint8)
    end = len(data) - len(data) % (4 * _ROW)
    if end:
        # A parameter in a flat vector starts anywhere, and a word cannot be read off its boundary.
        is_aligned = data.data_ptr() % 4 == data.storage_offset() % 4 == 0
        words = (data[:end] if is_aligned else data[:end].clone()).view(torch.int32).view(-1, _ROW)
        yield from (words.sum(dim, dtype=torch.int32).view(torch.uint8) for dim in (0, 1))
    if end < len(data):
        yield data[end:] if data.is_cpu else data[end:].clone()  # or it would keep a copy alive


def _hash(data: Tensor) -> bytes:
    return hashlib.sha256(memory_of(data)).digest()
