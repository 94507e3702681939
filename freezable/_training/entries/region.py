"""A set of entries of a tensor, and reading and writing just those.

A mask would do for any set, but most are a few ranges of rows in a large embedding. Those are kept
as their *edges*, the rows at which they start and stop, and can be read as slices::

    Region((10, 4), edges=[0, 2, 7, 10])  # rows 0, 1, 7, 8 and 9

Regions combine as sets do, with `&`, `|`, `-` and `~`. An empty one is false.
"""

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

from ..._torch.tensors import pack_bits_

#: Up to this many ranges of rows go slice by slice. More are quicker through one mask.
_FEW_RANGES = 8


class Region:
    """Some entries of a tensor. Whole rows are kept as ranges, and anything else as a mask.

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
        """The rows in these `(start, stop)` ranges, which may come in any order, and overlap."""
        edges: list[int] = []
        for start, stop in sorted(ranges):
            if edges and start <= edges[-1]:
                edges[-1] = max(edges[-1], stop)
            else:
                edges += (start, stop)
        return Region(shape, edges)

    @staticmethod
    def of_mask(shape: Sequence[int], mask: Tensor) -> "Region":
        """The entries where `mask` is true.

        Its dimensions line up with the leading ones of `shape`, and any of them may have size 1.
        A mask that picks only whole rows becomes ranges.
        """
        missing_dims = len(shape) - mask.dim()
        mask = mask.reshape(*mask.shape, *[1] * missing_dims)
        for dim in range(1, mask.dim()):
            mask = _squeezed(mask, dim)
        varies_within_rows = mask.numel() > len(mask)
        if varies_within_rows:
            return Region(shape, mask=_squeezed(mask, 0).clone())
        # An edge is a row that differs from the one before, with unpicked rows around the tensor.
        is_picked = mask.flatten().expand(shape[0])
        outside = mask.new_zeros(1)
        is_edge = is_picked.diff(prepend=outside, append=outside)
        return Region(shape, is_edge.nonzero().flatten().tolist())

    @staticmethod
    def union(shape: Sequence[int], regions: Sequence["Region"]) -> "Region":
        """As `|` over all of them, but with one pass for all their ranges."""
        ranges = (pair for one in regions for pair in zip(one.edges[::2], one.edges[1::2]))
        masks = (one for one in regions if one._mask is not None)
        return reduce(operator.or_, masks, Region.of_ranges(shape, ranges))

    def __and__(self, other: "Region") -> "Region":
        return self._combine(other, operator.and_)

    def __or__(self, other: "Region") -> "Region":
        return self._combine(other, operator.or_)

    def __sub__(self, other: "Region") -> "Region":
        return self._combine(other, operator.gt)  # of two booleans, `a > b` is `a and not b`

    def __invert__(self) -> "Region":
        return Region.everything(self.shape) - self

    def is_everything(self) -> bool:
        return not ~self

    def _combine(self, other: "Region", keep: Callable[[Any, Any], Any]) -> "Region":
        """The entries for which `keep(is in self, is in other)` is true."""
        if self._mask is not None or other._mask is not None:
            return Region.of_mask(self.shape, keep(self.mask(), other.mask()))
        edges: list[int] = []
        for row in sorted({*self.edges, *other.edges}):
            # A row is inside a range if an odd number of edges lie at or before it.
            in_self = bisect(self.edges, row) % 2
            in_other = bisect(other.edges, row) % 2
            was_inside = len(edges) % 2
            if keep(in_self, in_other) != was_inside:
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
        """How many entries it has."""
        if self._mask is None:
            return self.height * math.prod(self.shape[1:])
        # Each element of the mask stands for all the entries that it broadcasts to.
        return int(self._mask.count_nonzero()) * math.prod(self.shape) // self._mask.numel()

    def rows(self) -> "Region":
        """The whole of each row that has an entry here."""
        if self._mask is None:
            return self
        return Region.of_mask(self.shape, self._mask.flatten(1).any(1))

    def within(self, offsets: Sequence[int], shape: Sequence[int]) -> "Region":
        """What lies in the shard with these offsets and this shape, as a region of that shard."""
        if 0 in shape:
            return Region(shape)
        if self._mask is None:
            inside = self & Region(self.shape, (offsets[0], offsets[0] + shape[0]))
            return Region(shape, [row - offsets[0] for row in inside.edges])
        mask = self._mask
        for dim, (start, length) in enumerate(zip(offsets, shape)):
            if mask.shape[dim] > 1:
                mask = mask.narrow(dim, start, length)
        return Region.of_mask(shape, mask)

    def mask(self, device: torch.device | None = None) -> Tensor:
        """A mask that broadcasts to the tensor. It is kept for each device that is named."""
        if device is not None:
            if device not in self._on_device:
                self._on_device[device] = self.mask().to(device)
            return self._on_device[device]
        if self._mask is not None:
            return self._mask
        # A row is inside a range if an odd number of edges lie at or before it.
        is_edge = torch.zeros(self.shape[0] + 1, dtype=torch.int8, device="cpu")
        is_edge[self.edges] = 1
        edges_so_far = is_edge.cumsum(0)[:-1]
        is_inside = edges_so_far % 2 == 1
        return is_inside.view(-1, *[1] * (len(self.shape) - 1))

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
        """Set these entries of `tensor` to zero. Multiplying by zero would turn an inf into NaN."""
        if self.slices is None:
            tensor.masked_fill_(self.mask(tensor.device), 0)
            return
        for rows in self.slices:
            tensor[rows].zero_()

    def read(self, tensor: Tensor) -> list[Tensor]:
        """The values of these entries in `tensor`.

        A few ranges give one view each. Any other region gives one tensor of the full shape, with
        zeros for the other entries.
        """
        if self.slices is None:
            return [torch.where(self.mask(tensor.device), tensor, 0)]
        return [tensor[rows] for rows in self.slices]

    def copy(self, tensor: Tensor) -> list[Tensor]:
        """Copies of these entries, for `write`. With no `slices`, it is quickest to copy all."""
        if self.slices is None:
            return [tensor.clone()]
        return [part.clone() for part in self.read(tensor)]

    def write(self, tensor: Tensor, values: list[Tensor]) -> None:
        """Put back what `read` or `copy` gave."""
        if self.slices is None:
            torch.where(self.mask(tensor.device), values[0], tensor, out=tensor)
            return
        for rows, value in zip(self.slices, values):
            tensor[rows] = value

    def to_data(self) -> dict[str, Any]:
        """The region as plain data, for saving. A mask takes one bit an entry, lowest bit first."""
        if self._mask is None:
            return {"rows": list(self.edges)}
        packed = pack_bits_(self._mask.flatten().clone())
        return {
            "mask": base64.b64encode(bytes(packed.tolist())).decode(),
            "shape": list(self._mask.shape),
        }

    @staticmethod
    def from_data(shape: Sequence[int], data: Any) -> "Region":
        """Read what `to_data` wrote. Raises a ValueError if it is no region of this shape."""
        if "rows" in data:
            edges = data["rows"]
            # Edges come in pairs, and rise strictly within 0 to `shape[0]`.
            with_bounds = [-1, *edges, shape[0] + 1]
            if len(edges) % 2 or not all(low < high for low, high in pairwise(with_bounds)):
                raise ValueError(edges)
            return Region(shape, edges)
        for length, whole in zip(data["shape"], shape, strict=True):
            if length not in (1, whole):
                raise ValueError(data["shape"])
        return Region.of_mask(shape, _decode_mask(data["mask"], data["shape"]))


def _decode_mask(text: str, shape: Sequence[int]) -> Tensor:
    """The mask of this shape whose bits `text` has in base64."""
    packed = bytearray(base64.b64decode(text))
    count = math.prod(shape)
    if len(packed) != (count + 7) // 8:
        raise ValueError(text)
    shifts = torch.arange(8, dtype=torch.uint8, device="cpu")
    bits = (torch.frombuffer(packed, dtype=torch.uint8)[:, None] >> shifts) & 1
    return bits.flatten()[:count].bool().view(shape)


#: Some entries, and the positions in `overlay`'s `regions` of the regions that contain them.
Overlap: TypeAlias = tuple[Region, tuple[int, ...]]


def overlay(shape: Sequence[int], regions: Sequence[Region]) -> list[Overlap]:
    """Cut a tensor into the fewest parts that each lie wholly inside or outside each region."""
    # The parts that lie in none of the masks so far, and those that lie in one or more.
    unmasked = _overlay_rows(shape, regions)
    masked: list[Overlap] = []
    masks_so_far = Region(shape)
    for i, region in enumerate(regions):
        is_mask = bool(region) and not region.edges
        if not is_mask:
            continue
        if masked and region & masks_so_far:  # most masks do not overlap, and skip this
            inside, outside = _split(masked, region, i)
            masked = inside + outside
        inside, unmasked = _split(unmasked, region, i)
        masked += inside
        masks_so_far |= region
    return masked + unmasked


def _overlay_rows(shape: Sequence[int], regions: Sequence[Region]) -> list[Overlap]:
    """`overlay` for the regions that are ranges, in one pass down the rows. Masks are left out."""
    # For each row that is an edge, the positions of the regions that start or stop there.
    crossed: dict[int, set[int]] = {0: set(), shape[0]: set()}
    for i, region in enumerate(regions):
        for row in region.edges:
            crossed.setdefault(row, set()).add(i)
    edges_by_positions: dict[tuple[int, ...], list[int]] = {}
    within: set[int] = set()
    for start, stop in pairwise(sorted(crossed)):
        within ^= crossed[start]  # enter the regions that start here, and leave those that stop
        positions = tuple(sorted(within))
        edges_by_positions.setdefault(positions, []).extend((start, stop))
    return [(Region(shape, edges), positions) for positions, edges in edges_by_positions.items()]


def _split(parts: list[Overlap], region: Region, i: int) -> tuple[list[Overlap], list[Overlap]]:
    """Cut the parts into what lies inside the region, whose position is `i`, and what outside."""
    inside: list[Overlap] = []
    outside: list[Overlap] = []
    for part, positions in parts:
        common = part & region
        if common:
            inside.append((common, (*positions, i)))
        rest = part - region
        if rest:
            outside.append((rest, positions))
    return inside, outside


def _squeezed(mask: Tensor, dim: int) -> Tensor:
    """The mask with size 1 in this dimension if it is constant along it, and otherwise as it is."""
    first = mask.narrow(dim, 0, 1)
    return first if torch.equal(mask, first.expand_as(mask)) else mask
