"""Checksums that are worked out where a tensor lives, for telling whether it has changed.

The data is read as 64-bit words, in rows. Each word is added to a shifted copy of itself, so that
its high bits count in the low ones too, and is multiplied by a random odd factor for its place. A
row's checksum is the sum of these, modulo 2**64.
"""

from collections.abc import Iterable
from functools import cache
from itertools import islice

import torch
from torch import Tensor

from ._digest import pieces

_ROW = 1 << 16  # bytes
#: How many rows to take at a time: on a CPU, where they stay in the cache, and on other devices.
_CPU_ROWS, _ROWS = 16, 1024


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
            elif piece.is_cpu:  # sums that are kept between temporaries would fragment the heap
                checksum += _sums(piece).tolist()
            else:
                pending.setdefault(piece.device, []).append((checksum, _sums(piece)))
    for waiting in pending.values():
        numbers = iter(torch.cat([sums for _, sums in waiting]).tolist())
        for checksum, sums in waiting:
            checksum += islice(numbers, len(sums))
    return found


def _sums(slab: Tensor) -> Tensor:
    data, factors = slab.as_strided((slab.numel(),), (1,)).view(torch.uint8), _factors(slab.device)
    # A parameter in a flat vector starts anywhere, and a word cannot be read off its boundary.
    if slab.nbytes % 8 or data.data_ptr() % 8 or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(-len(data) % 8)])
    words, rest = data.view(torch.int64), data.nbytes % _ROW // 8
    if data.nbytes < _ROW:  # a model may have thousands of small tensors
        return _mixed(words, factors).sum(0, keepdim=True)
    rows, step = words[: len(words) - rest].view(-1, _ROW // 8), _CPU_ROWS if slab.is_cpu else _ROWS
    parts = [rows[start : start + step] for start in range(0, len(rows), step)]
    parts += [words[None, -rest:]] if rest else []
    sums = words.new_empty(len(rows) + bool(rest))  # made first, so that temporaries are reused
    for part, out in zip(parts, sums.split(list(map(len, parts)))):  # type: ignore[no-untyped-call]
        torch.sum(_mixed(part, factors), 1, out=out)
    return sums


def _mixed(words: Tensor, factors: Tensor) -> Tensor:
    return (words >> 29).add_(words).mul_(factors[: words.shape[-1]])


@cache
def _factors(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    halves = torch.randint(1 << 62, (_ROW // 8,), generator=generator, device="cpu")
    return (2 * halves + 1).to(device)
