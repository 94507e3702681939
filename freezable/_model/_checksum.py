"""Checksums that are worked out where a tensor lives, for telling whether a step has changed it.

The data is read as 32-bit words, in rows. Each row becomes the sum of its words, each times a
random factor for its place, modulo 2**64. The factors are chosen so that some changes always show:

- One changed word, since no factor has 32 trailing zero bits.
- Two words that trade places, since any two factors differ in their low 32 bits.
- The sign of every float, since just one factor is odd, so no choice of signs adds them up to 0.

Any other change escapes with a chance of about 2**-31 at most.

A CPU multiplies floats much faster than 64-bit integers. So a row is cut into lines, and the factor
of a word is `a * g + b * h`, where `a` and `b` go by its place in the line, and `g` and `h` by the
line. `a` and `b` are so small that a line's sums are exact in float64, in any order of addition.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from ._digest import pieces

_ROW, _LINE = 1 << 14, 1 << 7  # words
#: Small tensors are summed together, up to this many bytes on a CPU and on any other device.
_CPU_CHUNK, _CHUNK = 1 << 20, 1 << 26
#: Each CPU thread converts this many bytes at a time, so that the floats stay in its core's cache.
_IN_CORE = 1 << 18


def checksums(named: Iterable[tuple[str, Tensor]]) -> dict[str, list[object]]:
    """For each tensor, a value to compare with `==`, which does not depend on strides or device.

    Only the sums go to the host, 8 bytes for 64 KiB, in one transfer from each device.
    """
    found: dict[str, list[object]] = {}
    pending: dict[torch.device, list[tuple[list[list[int]], Tensor]]] = {}
    for outputs, slabs in _batches(named, found):
        for sums in _row_sums(slabs):
            if sums.is_cpu:  # kept between large temporaries, they would fragment the heap
                _fetch([(outputs, sums)])
            else:
                pending.setdefault(sums.device, []).append((outputs, sums))
    for on_device in pending.values():
        _fetch(on_device)
    return found


def _fetch(results: list[tuple[list[list[int]], Tensor]]) -> None:
    """Append each line of each matrix to its list."""
    numbers = iter(torch.cat([sums.view(-1) for _, sums in results]).tolist())
    for outputs, sums in results:
        rows = sums.shape[1]
        for output in outputs:
            output += islice(numbers, rows)


def _batches(
    named: Iterable[tuple[str, Tensor]], found: dict[str, list[object]]
) -> Iterator[tuple[list[list[int]], list[Tensor]]]:
    """Slabs of one kind, to share their kernels, with the lists in `found` that await the sums."""
    waiting: dict[object, tuple[list[list[int]], list[Tensor]]] = {}
    held = 0
    for name, tensor in named:
        checksum = found[name] = []
        for piece in pieces(tensor):
            if isinstance(piece, bytes):
                checksum.append(piece)
                continue
            kind = (piece.device, piece.dtype, piece.shape)
            outputs, slabs = waiting.setdefault(kind, ([], []))
            outputs.append([])
            slabs.append(piece)
            checksum.append(outputs[-1])
            held += piece.nbytes
            if (len(slabs) + 1) * piece.nbytes > _chunk(piece):
                held -= len(slabs) * piece.nbytes
                yield waiting.pop(kind)
            elif held > 4 * _CHUNK:  # a slab may be a copy, which must not pile up
                yield from waiting.values()
                waiting, held = {}, 0
    yield from waiting.values()


def _chunk(slab: Tensor) -> int:
    return _CPU_CHUNK if slab.is_cpu else _CHUNK


def _row_sums(slabs: list[Tensor]) -> Iterator[Tensor]:
    """Matrices of sums, with a line for each slab."""
    words, factors = _words(slabs), _factors(slabs[0].device)
    rest = words.shape[1] % _ROW
    if words.shape[1] >= _ROW:
        rows = words[:, : words.shape[1] - rest].view(len(slabs), -1, _ROW)
        if rows.is_cpu:
            yield _sums_through_floats(rows.reshape(-1, _LINE)).view(len(slabs), -1)
        else:
            for chunk in rows.split(_CHUNK // (4 * _ROW), 1):  # type: ignore[no-untyped-call]
                yield chunk.long().mul_(factors).sum(2)
    if rest:
        yield words[:, -rest:].long().mul_(factors[:rest]).sum(1, keepdim=True)


def _sums_through_floats(lines: Tensor) -> Tensor:
    """The sum of each row, given all the lines of the rows."""
    by_place, by_line = _parts_of_factors()
    small, step = by_place.double(), _IN_CORE * torch.get_num_threads() // (4 * _LINE)
    floats, sums = small.new_empty(min(step, len(lines)), _LINE), small.new_empty(2, len(lines))
    # With the small matrix on the left, the product takes a fraction of the time.
    columns, cuts = floats.t(), list(range(step, len(lines), step))
    for part, out in zip(lines.tensor_split(cuts), sums.tensor_split(cuts, 1)):
        if part.shape != floats.shape:
            floats, columns = floats[: len(part)], columns[:, : len(part)]
        floats.copy_(part)
        torch.mm(small, columns, out=out)
    return sums.long().view(2, -1, _ROW // _LINE).mul_(by_line[:, None]).sum((0, 2))


def _words(slabs: list[Tensor]) -> Tensor:
    first = slabs[0]
    # Parameters in a flat vector start anywhere, and a GPU cannot read a word off its boundary.
    aligned = first.data_ptr() % 4 == first.storage_offset() * first.itemsize % 4 == 0
    joined = first if aligned and len(slabs) == 1 else torch.stack(slabs).contiguous()
    data = joined.as_strided((len(slabs), first.numel()), (first.numel(), 1)).view(torch.uint8)
    if first.nbytes % 4:
        data = nn.functional.pad(data, (0, -first.nbytes % 4))
    return data.view(torch.int32)


@cache
def _parts_of_factors() -> tuple[Tensor, Tensor]:
    """`a` and `b` for each place, at most 2**15 in size, and `g` and `h` for each line."""
    options: dict[str, Any] = {"generator": torch.Generator().manual_seed(0), "device": "cpu"}
    by_place = torch.randint(-(1 << 15), 1 << 15, (2, _LINE), **options)
    by_line = torch.randint(1 << 62, (2, _ROW // _LINE), **options) << 1
    by_place[0] &= -2
    by_place[0, 1] += 1  # the second word has a sign bit in floats of every width
    by_line[0, 0] += 1
    return by_place, by_line


@cache
def _factors(device: torch.device) -> Tensor:
    by_place, by_line = _parts_of_factors()
    return (by_line[:, :, None] * by_place[:, None]).sum(0).view(-1).to(device)
