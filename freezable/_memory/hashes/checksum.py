"""Checksums that are worked out where a tensor lives, for telling whether it has changed.

The data is read as 64-bit words, in rows. Each word is added to a shifted copy of itself, so that
its high bits count in the low ones too, and is multiplied by a random odd factor for its position.
A row's checksum is the sum of these, modulo 2**64. The keys in cache files rest on these values, so
they must not change.

A model has hundreds of tensors, and most are small. So the rows of many are summed in one batch.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import islice, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ..transfers import to_host
from .digest import pieces

_ROW = 1 << 13  # words
#: How many words to sum at a time: on a CPU, where they stay in its cache, and on other devices.
_CPU_BATCH = 16 * _ROW
_BATCH = 1024 * _ROW


def checksums(named: Iterable[tuple[str, Tensor]]) -> dict[str, list[object]]:
    """For each tensor, a value to compare with `==`, which does not depend on strides or device.

    Only the sums go to the host, in one transfer from each device.
    """
    pending = Checksums()
    found = {name: pending.add(tensor) for name, tensor in named}
    pending.finish()
    return found


class _Place(NamedTuple):
    """The part of a checksum that the sums of some rows will fill."""

    checksum: list[object]
    start: int
    rows: int


class _Batch:
    """Rows of one width on one device, which wait to be summed together."""

    def __init__(self) -> None:
        self.parts: list[Tensor] = []
        self.places: list[_Place] = []


class Checksums:
    """`add` gives a tensor's checksum, which is complete once `finish` has been called."""

    def __init__(self) -> None:
        #: By device and row width.
        self._batches: dict[tuple[torch.device, int], _Batch] = {}
        #: The sums that have yet to be fetched, with the places that they fill.
        self._on_devices: list[tuple[list[_Place], Tensor]] = []
        self._waiting = 0  # words, in all batches

    def add(self, tensor: Tensor) -> list[object]:
        """A list that will hold the tensor's description, and one sum for each row of its words."""
        checksum: list[object] = []
        for piece in pieces(tensor):
            if isinstance(piece, bytes):
                checksum.append(piece)
            else:
                for part in _parts(_words(piece)):
                    self._queue(part, checksum)
        return checksum

    def finish(self, also_fetch: Sequence[Tensor] = ()) -> list[Tensor]:
        """Complete all the checksums, and return copies of `also_fetch` on the CPU.

        Those come in the same transfer as the sums, so that the host waits for a device only once.
        """
        self._sum_all()
        fetched = to_host([*also_fetch, *(sums for _, sums in self._on_devices)])
        for (places, _), sums in zip(self._on_devices, fetched[len(also_fetch) :]):
            _fill(places, sums)
        return fetched[: len(also_fetch)]

    def _queue(self, words: Tensor, checksum: list[object]) -> None:
        """Reserve room in the checksum for these words, and sum them now or with a later batch."""
        count = words.numel()
        device = words.device
        if words.is_cpu:
            width = min(count, _ROW)
            limit = _CPU_BATCH
        else:  # a kernel costs more than the zeros that fill up a row, which add nothing to its sum
            width = _ROW
            limit = _BATCH
        padding = -count % width
        place = _Place(checksum, start=len(checksum), rows=(count + padding) // width)
        checksum += [None] * place.rows
        if count >= limit // 4 and not padding:  # it is large enough by itself, so save the copy
            self._sum(words, width, [place])
            return

        # Queued words may be temporary copies that take memory, so all batches share one limit.
        if self._waiting + count + padding > limit:
            self._sum_all()
        batch = self._batches.setdefault((device, width), _Batch())
        batch.parts.append(words)
        if padding:
            batch.parts.append(_zeros(device)[:padding])
        batch.places.append(place)
        self._waiting += count + padding

    def _sum_all(self) -> None:
        for (_, width), batch in self._batches.items():
            words = torch.cat(batch.parts) if len(batch.parts) > 1 else batch.parts[0]
            self._sum(words, width, batch.places)
        self._batches = {}
        self._waiting = 0

    def _sum(self, words: Tensor, width: int, places: list[_Place]) -> None:
        """Sum each row of `width` words, for the parts of checksums that `places` lists.

        Sums on a device stay there until `finish`.
        """
        rows = words.view(-1, width)
        mixed = (rows >> 29).add_(rows)
        sums = mixed.mul_(_factors(words.device)[:width]).sum(1)
        if sums.is_cpu:  # use them at once, since keeping these small tensors fragments the heap
            _fill(places, sums)
        else:
            self._on_devices.append((places, sums))


def _words(slab: Tensor) -> Tensor:
    """The bytes of a contiguous tensor as 64-bit words, with zeros to fill up the last one."""
    data = slab.as_strided((slab.numel(),), (1,)).view(torch.uint8)
    # A parameter in a flat vector starts anywhere, and a word cannot be read off its boundary.
    if slab.nbytes % 8 or data.data_ptr() % 8 or data.storage_offset() % 8:
        zeros = _zeros(slab.device).view(torch.uint8)
        data = torch.cat([data, zeros[: -slab.nbytes % 8]])
    return data.view(torch.int64)


def _parts(words: Tensor) -> list[Tensor]:
    """Runs of whole rows that are each at most a batch, and then the last row if it is short."""
    count = words.numel()
    if count <= _ROW:
        return [words]
    limit = _CPU_BATCH if words.is_cpu else _BATCH
    end = count - count % _ROW
    edges = [*range(0, end, limit), end, count]
    return [words[start:stop] for start, stop in pairwise(edges) if start < stop]


def _fill(places: list[_Place], sums: Tensor) -> None:
    """Write the sums of a batch's rows into the checksums that they belong to."""
    numbers = iter(sums.tolist())
    for checksum, start, rows in places:
        checksum[start : start + rows] = islice(numbers, rows)


@cache
def _zeros(device: torch.device) -> Tensor:
    return torch.zeros(_ROW, dtype=torch.int64, device=device)


@cache
def _factors(device: torch.device) -> Tensor:
    """An odd number for each position in a row, the same in every process."""
    generator = torch.Generator().manual_seed(0)
    halves = torch.randint(1 << 62, (_ROW,), generator=generator, device="cpu")
    return (2 * halves + 1).to(device)
