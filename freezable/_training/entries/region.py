"""A set of entries of a tensor, and reading and writing just those."""

import base64
import math
import operator
from bisect import bisect
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, reduce
from itertools import pairwise
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..._torch.tensors import pack_bits

#: Up to this many ranges of rows go slice by slice. More are quicker through one mask.
_FEW_RANGES = 8


class Region:
    """Whole rows are kept as ranges, whatever the tensor's size. Anything else is a mask.

    It never changes, so it is safe to share.
    """

    def __init__(
        self, shape: Sequence[int], edges: Sequence[int] = (), mask: Tensor | None = None
    ) -> None:
        self.shape = tuple(shape)
        #: The rows at which the ranges start and stop, in turn. Empty if there is a mask.
        self.edges = list(edges)
        #: On the CPU, and of size 1 in each dimension along which it is constant.
        self._mask = mask
        self._on_device: dict[torch.device, Tensor] = {}
        self._row_numbers: dict[torch.device, Tensor] = {}

    @staticmethod
    def everything(shape: Sequence[int]) -> "Region":
        return Region(shape, (0, shape[0]))

    @staticmethod
    def of_ranges(shape: Sequence[int], ranges: Iterable[tuple[int, int]]) -> "Region":
        """The ranges of rows may come in any order, and overlap."""
        edges: list[int] = []
        for start, stop in sorted(ranges):
            if edges and start <= edges[-1]:
                edges[-1] = max(edges[-1], stop)
            else:
                edges += (start, stop)
        return Region(shape, edges)

    @staticmethod
    def of_mask(shape: Sequence[int], mask: Tensor) -> "Region":
        """`mask` covers the leading dimensions, or has size 1 in them."""
        mask = mask.reshape(*mask.shape, *[1] * (len(shape) - mask.dim()))
        for dim in range(1, mask.dim()):
            mask = _squeezed(mask, dim)
        if mask.numel() > len(mask):
            return Region(shape, mask=_squeezed(mask, 0).clone())
        rows, none = mask.flatten().expand(shape[0]), mask.new_zeros(1)
        return Region(shape, rows.diff(prepend=none, append=none).nonzero().flatten().tolist())

    @staticmethod
    def union(shape: Sequence[int], regions: Sequence["Region"]) -> "Region":
        ranges = (pair for one in regions for pair in zip(one.edges[::2], one.edges[1::2]))
        masks = (one for one in regions if one._mask is not None)
        return reduce(operator.or_, masks, Region.of_ranges(shape, ranges))

    def __and__(self, other: "Region") -> "Region":
        return self._combine(other, operator.and_)

    def __or__(self, other: "Region") -> "Region":
        return self._combine(other, operator.or_)

    def __sub__(self, other: "Region") -> "Region":
        return self._combine(other, operator.gt)

    def __invert__(self) -> "Region":
        return Region.everything(self.shape) - self

    def _combine(self, other: "Region", keep: Callable[[Any, Any], Any]) -> "Region":
        if self._mask is not None or other._mask is not None:
            return Region.of_mask(self.shape, keep(self.mask(), other.mask()))
        edges: list[int] = []
        for row in sorted({*self.edges, *other.edges}):
            if keep(bisect(self.edges, row) % 2, bisect(other.edges, row) % 2) != len(edges) % 2:
                edges.append(row)
        return Region(self.shape, edges)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Region) or self.shape != other.shape:
            return False
        if self._mask is None and other._mask is None:
            return self.edges == other.edges
        return not self._combine(other, operator.ne)

    def __bool__(self) -> bool:
        return bool(self.edges) or self._mask is not None

    @property
    def height(self) -> int:
        """How many rows the ranges have."""
        return sum(self.edges[1::2]) - sum(self.edges[::2])

    @cached_property
    def size(self) -> int:
        if self._mask is None:
            return self.height * math.prod(self.shape[1:])
        return int(self._mask.count_nonzero()) * math.prod(self.shape) // self._mask.numel()

    def rows(self) -> "Region":
        """The whole of each row that has an entry here."""
        if self._mask is None:
            return self
        return Region.of_mask(self.shape, self._mask.flatten(1).any(1))

    def within(self, offsets: Sequence[int], shape: Sequence[int]) -> "Region":
        """What lies in one block of the tensor, as a region of that block."""
        if 0 in shape:
            return Region(shape)
        if self._mask is None:
            inside = self & Region(self.shape, (offsets[0], offsets[0] + shape[0]))
            return Region(shape, [row - offsets[0] for row in inside.edges])
        mask = self._mask
        for dim, (start, length) in enumerate(zip(offsets, shape)):
            mask = mask.narrow(dim, start, length) if mask.shape[dim] > 1 else mask
        return Region.of_mask(shape, mask)

    def mask(self, device: torch.device | None = None) -> Tensor:
        """A mask that broadcasts to the tensor. It is kept for each device that is named."""
        if device is not None:
            if device not in self._on_device:
                self._on_device[device] = self.mask().to(device)
            return self._on_device[device]
        if self._mask is not None:
            return self._mask
        flips = torch.zeros(self.shape[0] + 1, dtype=torch.int8, device="cpu")
        flips[self.edges] = 1
        return (flips.cumsum(0)[:-1] % 2 == 1).view(-1, *[1] * (len(self.shape) - 1))

    def row_numbers(self, device: torch.device) -> Tensor:
        """An index of the rows in the ranges. It is kept, since making it waits for the device."""
        if device not in self._row_numbers:
            self._row_numbers[device] = self.mask().flatten().nonzero().flatten().to(device)
        return self._row_numbers[device]

    @cached_property
    def slices(self) -> list[slice] | None:
        """The ranges of rows, if this is just a few of those."""
        if self._mask is not None or len(self.edges) > 2 * _FEW_RANGES:
            return None
        return list(map(slice, self.edges[::2], self.edges[1::2]))

    def zero(self, tensor: Tensor) -> None:
        """By assignment, since a product with zero would leave a NaN for an infinity."""
        if self.slices is None:
            tensor.masked_fill_(self.mask(tensor.device), 0)
        for rows in self.slices or ():
            tensor[rows].zero_()

    def read(self, tensor: Tensor) -> list[Tensor]:
        """Tensors that depend on these entries alone. They may be views."""
        if self.slices is None:
            return [torch.where(self.mask(tensor.device), tensor, 0)]
        return [tensor[rows] for rows in self.slices]

    def copy(self, tensor: Tensor) -> list[Tensor]:
        """Copies of these entries. Under a mask, it is quickest to copy the others too."""
        return [part.clone() for part in ([tensor] if self.slices is None else self.read(tensor))]

    def write(self, tensor: Tensor, values: list[Tensor]) -> None:
        """Put back what `read` or `copy` gave."""
        if self.slices is None:
            torch.where(self.mask(tensor.device), values[0], tensor, out=tensor)
        for rows, value in zip(self.slices or (), values):
            tensor[rows] = value

    def to_data(self) -> dict[str, Any]:
        """As freeze states and pickles store it. A mask takes a bit an entry, lowest first."""
        if self._mask is None:
            return {"rows": list(self.edges)}
        packed = pack_bits(self._mask.flatten().clone())
        return {
            "mask": base64.b64encode(bytes(packed.tolist())).decode(),
            "shape": list(self._mask.shape),
        }

    @staticmethod
    def from_data(shape: Sequence[int], data: Any) -> "Region":
        """Raises a ValueError if `data` is no region of this shape."""
        if "rows" in data:
            edges = data["rows"]
            if len(edges) % 2 or not all(map(operator.lt, [-1, *edges], [*edges, shape[0] + 1])):
                raise ValueError(edges)
            return Region(shape, edges)
        if any(n not in (1, whole) for n, whole in zip(data["shape"], shape, strict=True)):
            raise ValueError(data["shape"])
        packed, count = bytearray(base64.b64decode(data["mask"])), math.prod(data["shape"])
        if len(packed) != -(-count // 8):
            raise ValueError(data["mask"])
        places = torch.arange(8, dtype=torch.uint8, device="cpu")
        flags = torch.frombuffer(packed, dtype=torch.uint8)[:, None] >> places & 1
        return Region.of_mask(shape, flags.flatten()[:count].bool().view(data["shape"]))


#: Some entries, and the positions of the regions that they lie in.
Overlap: TypeAlias = tuple[Region, tuple[int, ...]]


def overlay(shape: Sequence[int], regions: Sequence[Region]) -> list[Overlap]:
    """Cut a tensor into the fewest parts that each lie wholly inside or outside each region."""
    unmasked = _overlay_rows(shape, regions)
    masked: list[Overlap] = []
    seen = Region(shape)
    for i, region in enumerate(regions):
        if region and not region.edges:
            if masked and region & seen:  # most masks do not overlap, and skip this
                inside, outside = _split(masked, region, i)
                masked = inside + outside
            inside, unmasked = _split(unmasked, region, i)
            masked += inside
            seen |= region
    return masked + unmasked


def _overlay_rows(shape: Sequence[int], regions: Sequence[Region]) -> list[Overlap]:
    """One pass down the rows, which leaves out the regions that are masks."""
    crossed: dict[int, set[int]] = {0: set(), shape[0]: set()}
    for i, region in enumerate(regions):
        for row in region.edges:
            crossed.setdefault(row, set()).add(i)
    parts: dict[tuple[int, ...], list[int]] = {}
    within: set[int] = set()
    for start, stop in pairwise(sorted(crossed)):
        within ^= crossed[start]
        parts.setdefault(tuple(sorted(within)), []).extend((start, stop))
    return [(Region(shape, edges), positions) for positions, edges in parts.items()]


def _split(parts: list[Overlap], region: Region, i: int) -> tuple[list[Overlap], list[Overlap]]:
    inside = [(cut, (*positions, i)) for part, positions in parts if (cut := part & region)]
    outside = [(cut, positions) for part, positions in parts if (cut := part - region)]
    return inside, outside


def _squeezed(mask: Tensor, dim: int) -> Tensor:
    first = mask.narrow(dim, 0, 1)
    return first if torch.equal(mask, first.expand_as(mask)) else mask
