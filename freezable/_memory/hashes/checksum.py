"""Checksums that are worked out where a tensor lives, for telling whether it has changed.

The data is read as 64-bit words, in rows. Each word is added to a shifted copy of itself, so that
its high bits count in the low ones too, and is multiplied by a random odd factor for its position.
A row's checksum is the sum of these products, modulo 2**64. The keys in cache files are made from
checksums, so the formula must not change.

A model has hundreds of tensors, and most are small. So the rows of many are summed in one batch.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from ..transfers import to_host
from .digest import headers_and_slabs

_ROW_WORDS = 1 << 13
#: How many words to sum at a time, on a CPU and on other devices. A CPU's batch fits in its cache.
_CPU_BATCH_WORDS = 16 * _ROW_WORDS
_DEVICE_BATCH_WORDS = 1024 * _ROW_WORDS
#: Words that would fill at least a quarter of a batch are summed alone, with no copy into a batch.
_LARGE_RUNS_PER_BATCH = 4


def checksums(named: Iterable[tuple[str, Tensor]]) -> dict[str, list[object]]:
    """For each tensor, a value to compare with `==`, which does not depend on strides or device.

    Only the sums go to the host, in one transfer from each device.
    """
    pending = Checksums()
    found = {name: pending.add(tensor) for name, tensor in named}
    pending.finish()
    return found


class _Reservation(NamedTuple):
    """Room for the sums of some rows: `checksum[start : start + rows]`."""

    checksum: list[object]
    start: int
    rows: int


class _Batch:
    """Rows of one width on one device, which wait to be summed together."""

    def __init__(self) -> None:
        #: Vectors of words, which make whole rows once they are joined.
        self.vectors: list[Tensor] = []
        self.reservations: list[_Reservation] = []


class Checksums:
    """`add` gives a tensor's checksum, which is complete once `finish` has been called."""

    def __init__(self) -> None:
        #: By device and row width.
        self._batches: dict[tuple[torch.device, int], _Batch] = {}
        #: The sums that are still on a device, with the reservations that they fill.
        self._unfetched: list[tuple[list[_Reservation], Tensor]] = []
        self._queued_words = 0  # words, in all batches

    def add(self, tensor: Tensor) -> list[object]:
        """Return the tensor's checksum: a list of its headers and of one sum for each row of words.

        A sum may be None until `finish` has filled it in.
        """
        checksum: list[object] = []
        # A header is bytes that give, say, the dtype and shape. A slab is a contiguous part of the
        # tensor's data.
        for header_or_slab in headers_and_slabs(tensor):
            if isinstance(header_or_slab, bytes):
                checksum.append(header_or_slab)
                continue
            for words in _split_to_fit_batches(_as_words(header_or_slab)):
                self._sum_now_or_later(words, checksum)
        return checksum

    def finish(self, also_fetch: Sequence[Tensor] = ()) -> list[Tensor]:
        """Complete all the checksums, and return copies of `also_fetch` on the CPU.

        The copies come in the same transfer as the sums, so the host waits for a device only once.
        """
        self._sum_batches()
        device_sums = [sums for _, sums in self._unfetched]
        fetched = to_host([*also_fetch, *device_sums])
        host_sums = fetched[len(also_fetch) :]
        for (reservations, _), sums in zip(self._unfetched, host_sums):
            _fill(reservations, sums)
        return fetched[: len(also_fetch)]

    def _sum_now_or_later(self, words: Tensor, checksum: list[object]) -> None:
        """Reserve room in the checksum for these words, and sum them alone or with a batch."""
        count = words.numel()
        width = _row_width(words)
        reservation = _reserve(checksum, rows=math.ceil(count / width))
        needs_padding = count % width != 0
        is_small = count < _batch_limit(words) // _LARGE_RUNS_PER_BATCH
        # A batch copies its words into one vector. That is cheap for a small run of words, and it
        # is how a partial row gets its padding. A large run of whole rows is spared the copy.
        if needs_padding or is_small:
            self._add_to_batch(words, width, reservation)
        else:
            self._sum_rows(words, width, [reservation])

    def _add_to_batch(self, words: Tensor, width: int, reservation: _Reservation) -> None:
        """Queue the words, with zeros to fill up their last row. Zeros add nothing to its sum."""
        padded_count = reservation.rows * width
        # Queued words may be temporary copies that take memory, so all batches share one limit.
        if self._queued_words + padded_count > _batch_limit(words):
            self._sum_batches()
        batch = self._batches.setdefault((words.device, width), _Batch())
        batch.vectors.append(words)
        padding = padded_count - words.numel()
        if padding:
            batch.vectors.append(_row_of_zeros(words.device)[:padding])
        batch.reservations.append(reservation)
        self._queued_words += padded_count

    def _sum_batches(self) -> None:
        """Sum all the queued words, and start with no batches again."""
        for (_, width), batch in self._batches.items():
            words = torch.cat(batch.vectors) if len(batch.vectors) > 1 else batch.vectors[0]
            self._sum_rows(words, width, batch.reservations)
        self._batches = {}
        self._queued_words = 0

    def _sum_rows(self, words: Tensor, width: int, reservations: list[_Reservation]) -> None:
        """Compute a sum for each row of `width` words, weighting each word by its position.

        On a CPU, the sums go into the reservations now. On another device, they wait for `finish`.
        """
        rows = words.view(-1, width)
        # Mix each word's high bits into its low bits. Otherwise flipping the top bit of two words,
        # as a change of sign may do, would add 2**63 twice, and leave the 64-bit sum unchanged.
        mixed = (rows >> 29).add_(rows)
        sums = mixed.mul_(_factors(words.device)[:width]).sum(1)
        if sums.is_cpu:  # fill in at once, since keeping many small tensors fragments the heap
            _fill(reservations, sums)
        else:
            self._unfetched.append((reservations, sums))


def _batch_limit(words: Tensor) -> int:
    """How many words to sum at a time on the device of `words`."""
    return _CPU_BATCH_WORDS if words.is_cpu else _DEVICE_BATCH_WORDS


def _row_width(words: Tensor) -> int:
    """The width of the rows in which to sum these words.

    A single short row has the same sum whether or not it is padded with zeros. A CPU does without
    the padding. A GPU pads, since each further width would cost a batch and kernels of its own.
    """
    is_one_short_row = words.numel() < _ROW_WORDS
    if is_one_short_row and words.is_cpu:
        return words.numel()
    return _ROW_WORDS


def _reserve(checksum: list[object], rows: int) -> _Reservation:
    """Append a placeholder to the checksum for the sum of each row."""
    reservation = _Reservation(checksum, start=len(checksum), rows=rows)
    checksum.extend([None] * rows)
    return reservation


def _as_words(slab: Tensor) -> Tensor:
    """The bytes of a contiguous tensor as 64-bit words, with zeros to fill up the last word."""
    # Flatten with `as_strided`, because a view as bytes needs a stride of 1. `view(-1)` does not
    # ensure that stride if the tensor has only one element.
    data = slab.as_strided((slab.numel(),), (1,)).view(torch.uint8)
    missing_bytes = -slab.nbytes % 8  # how many more would make a multiple of 8
    # A word must start at a multiple of 8 bytes, but a parameter in a flat vector starts anywhere.
    is_aligned = data.data_ptr() % 8 == 0 and data.storage_offset() % 8 == 0
    if missing_bytes or not is_aligned:
        zeros = _row_of_zeros(slab.device).view(torch.uint8)
        data = torch.cat([data, zeros[:missing_bytes]])  # a copy, and so aligned
    return data.view(torch.int64)


def _split_to_fit_batches(words: Tensor) -> list[Tensor]:
    """Split words into runs of whole rows, each of which fits in a batch.

    A partial last row becomes a run of its own, so that only that row has to be copied and padded.
    """
    count = words.numel()
    if count <= _ROW_WORDS:
        return [words]
    end_of_whole_rows = count - count % _ROW_WORDS
    runs = list(words[:end_of_whole_rows].split(_batch_limit(words)))  # type: ignore[no-untyped-call]
    if end_of_whole_rows < count:
        runs.append(words[end_of_whole_rows:])
    return runs


def _fill(reservations: list[_Reservation], sums: Tensor) -> None:
    """Write the sums of a batch's rows into the checksums that they belong to."""
    numbers = iter(sums.tolist())
    for checksum, start, rows in reservations:
        checksum[start : start + rows] = islice(numbers, rows)


@cache
def _row_of_zeros(device: torch.device) -> Tensor:
    return torch.zeros(_ROW_WORDS, dtype=torch.int64, device=device)


@cache
def _factors(device: torch.device) -> Tensor:
    """A random odd factor for each position in a row, the same in every process.

    An even factor would push a word's top bit out of the 64-bit product.
    """
    generator = torch.Generator().manual_seed(0)
    halves = torch.randint(1 << 62, (_ROW_WORDS,), generator=generator, device="cpu")
    return (2 * halves + 1).to(device)
