"""A set of entries of a tensor, and reading and writing just those.

A mask would do for any set, but most sets are a few ranges of rows in a large embedding. Ranges
are kept as their *edges*, the rows at which they start and stop, and can be read as slices::

    Region((10, 4), edges=[0, 2, 7, 10])  # rows 0, 1, 7, 8 and 9

Regions combine as sets do, with `&`, `|`, `-` and `~`. An empty region is false.
"""

import base64
import math
import operator
from bisect import bisect
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..._torch.tensors import pack_bits_

#: Up to this many ranges of rows are read and written as slices. For more, one mask is quicker.
_MAX_SLICES = 8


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
        self._masks_by_device: dict[torch.device, Tensor] = {}
        self._row_numbers_by_device: dict[torch.device, Tensor] = {}

    @staticmethod
    def empty(shape: Sequence[int]) -> "Region":
        return Region(shape, edges=[])

    @staticmethod
    def everything(shape: Sequence[int]) -> "Region":
        return Region(shape, edges=[0, shape[0]])

    @staticmethod
    def of_ranges(shape: Sequence[int], ranges: Iterable[tuple[int, int]]) -> "Region":
        """The rows in these `(start, stop)` ranges, which may come in any order, and overlap."""
        edges: list[int] = []
        for start, stop in sorted(ranges):
            touches_last_range = bool(edges) and start <= edges[-1]
            if touches_last_range:
                edges[-1] = max(edges[-1], stop)
            else:
                edges += (start, stop)
        return Region(shape, edges)

    @staticmethod
    def of_mask(shape: Sequence[int], mask: Tensor) -> "Region":
        """The entries where `mask` is true.

        The mask's dimensions line up with the first ones of `shape`, and those of size 1 broadcast.
        So for the shape `(10, 4)`, a mask of shape `(10,)` picks rows, and one of `(1, 4)` columns.
        A mask that picks only whole rows becomes ranges.
        """
        missing_dims = len(shape) - mask.dim()
        mask = mask.reshape(*mask.shape, *[1] * missing_dims)
        for dim in range(1, mask.dim()):
            mask = _collapsed_if_constant(mask, dim)
        varies_within_rows = mask.numel() > len(mask)  # some dimension did not collapse to size 1
        if varies_within_rows:
            mask = _collapsed_if_constant(mask, 0)  # all rows may have the same pattern
            return Region(shape, mask=mask.clone())  # so far it is a view of the caller's mask
        is_picked_row = mask.flatten().expand(shape[0])
        return Region(shape, edges=_edges_of(is_picked_row))

    @staticmethod
    def union(shape: Sequence[int], regions: Sequence["Region"]) -> "Region":
        """The entries that are in any of these regions. All their ranges are merged in one pass."""
        ranges = [pair for region in regions for pair in region.ranges]
        result = Region.of_ranges(shape, ranges)
        for region in regions:
            if region.is_mask:
                result |= region
        return result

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
        # The result can start or stop a range only at a row where one of the two regions does.
        edges: list[int] = []
        for row in sorted({*self.edges, *other.edges}):
            # A row is inside a range if an odd number of edges lie at or before it.
            in_self = bisect(self.edges, row) % 2
            in_other = bisect(other.edges, row) % 2
            keeps_this_row = keep(in_self, in_other)
            kept_previous_row = len(edges) % 2  # the result has started a range, and not stopped it
            if keeps_this_row != kept_previous_row:
                edges.append(row)
        return Region(self.shape, edges)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Region) or self.shape != other.shape:
            return False
        if self._mask is None and other._mask is None:
            return self.edges == other.edges
        in_only_one = self._combine(other, operator.ne)
        return not in_only_one

    def __bool__(self) -> bool:
        return bool(self.edges) or self._mask is not None

    @property
    def is_mask(self) -> bool:
        """Whether the region has only a part of some row, and so is kept as a mask."""
        return self._mask is not None

    @property
    def ranges(self) -> list[tuple[int, int]]:
        """The `(start, stop)` of each range of rows. A mask has none."""
        return list(zip(self.edges[::2], self.edges[1::2]))

    @property
    def is_one_range(self) -> bool:
        return len(self.edges) == 2  # its start and its stop

    @property
    def num_rows(self) -> int:
        """How many rows the ranges have."""
        starts, stops = self.edges[::2], self.edges[1::2]
        return sum(stops) - sum(starts)

    @cached_property
    def num_entries(self) -> int:
        if self._mask is None:
            return self.num_rows * math.prod(self.shape[1:])
        # Each element of the mask stands for all the entries that it broadcasts to.
        return int(self._mask.count_nonzero()) * math.prod(self.shape) // self._mask.numel()

    def rows(self) -> "Region":
        """The region of all whole rows that have at least one entry in this region."""
        if self._mask is None:
            return self
        row_has_entry = self._mask.flatten(start_dim=1).any(dim=1)
        return Region.of_mask(self.shape, row_has_entry)

    def in_shard(self, offsets: Sequence[int], shard_shape: Sequence[int]) -> "Region":
        """The part of this region that lies in one shard of the tensor, as a region of that shard.

        `offsets` has the index at which the shard starts in each dimension of the whole tensor.
        """
        if 0 in shard_shape:
            return Region.empty(shard_shape)
        if self._mask is None:  # ranges cover whole rows, so only the first dimension matters
            first_row = offsets[0]
            shard_rows = Region.of_ranges(self.shape, [(first_row, first_row + shard_shape[0])])
            inside = self & shard_rows
            return Region(shard_shape, edges=[row - first_row for row in inside.edges])
        mask = self._mask
        for dim, (start, length) in enumerate(zip(offsets, shard_shape)):
            is_broadcast = mask.shape[dim] == 1
            if not is_broadcast:
                mask = mask.narrow(dim, start, length)
        return Region.of_mask(shard_shape, mask)

    def mask(self) -> Tensor:
        """A mask on the CPU that broadcasts to the tensor, also if this is kept as ranges."""
        if self._mask is not None:
            return self._mask
        # The last range may stop just past the last row, so `is_edge` has one extra place.
        is_edge = torch.zeros(self.shape[0] + 1, dtype=torch.int8, device="cpu")
        is_edge[self.edges] = 1
        edges_so_far = is_edge.cumsum(0)[:-1]
        # A row is inside a range if an odd number of edges lie at or before it.
        is_inside = edges_so_far % 2 == 1
        ones_for_other_dims = [1] * (len(self.shape) - 1)
        return is_inside.view(-1, *ones_for_other_dims)

    def mask_on(self, device: torch.device) -> Tensor:
        """`mask()` on this device. The result is cached, since a transfer waits for the device."""
        if device not in self._masks_by_device:
            self._masks_by_device[device] = self.mask().to(device)
        return self._masks_by_device[device]

    def row_numbers_on(self, device: torch.device) -> Tensor:
        """The numbers of the rows in the ranges, as a tensor. It is cached, as `mask_on` is."""
        if device not in self._row_numbers_by_device:
            row_numbers = self.mask().flatten().nonzero().flatten()
            self._row_numbers_by_device[device] = row_numbers.to(device)
        return self._row_numbers_by_device[device]

    @cached_property
    def _uses_slices(self) -> bool:
        """Whether tensors are read and written slice by slice, and not through a mask."""
        return not self.is_mask and len(self.edges) // 2 <= _MAX_SLICES

    @cached_property
    def _slices(self) -> list[slice]:
        return [slice(start, stop) for start, stop in self.ranges]

    def zero_in(self, tensor: Tensor) -> None:
        """Set these entries of `tensor` to zero. Multiplying by zero would turn an inf into NaN."""
        if self._uses_slices:
            for rows in self._slices:
                tensor[rows].zero_()
        else:
            tensor.masked_fill_(self.mask_on(tensor.device), 0)

    def values_in(self, tensor: Tensor) -> list[Tensor]:
        """The values of these entries in `tensor`.

        A few ranges give one view each. Any other region gives one tensor of the full shape, with
        zeros for the other entries.
        """
        if self._uses_slices:
            return [tensor[rows] for rows in self._slices]
        return [torch.where(self.mask_on(tensor.device), tensor, 0)]

    def copy_values_in(self, tensor: Tensor) -> list[Tensor]:
        """Copies from which `write_into` can restore these entries of `tensor`."""
        if self._uses_slices:
            return [tensor[rows].clone() for rows in self._slices]
        return [tensor.clone()]  # this is quicker than picking the entries out

    def write_into(self, tensor: Tensor, values: list[Tensor]) -> None:
        """Set these entries of `tensor` to what `values_in` or `copy_values_in` returned."""
        if self._uses_slices:
            for rows, value in zip(self._slices, values):
                tensor[rows] = value
        else:
            (full_tensor,) = values
            torch.where(self.mask_on(tensor.device), full_tensor, tensor, out=tensor)

    def to_data(self) -> dict[str, Any]:
        """The region as plain data, for saving.

        Ranges give their edges, as in `{"rows": [0, 2, 7, 10]}`. A mask gives its own shape, and
        its bits in base64, lowest bit first. So `{"mask": "BQ==", "shape": [1, 3]}` is the first
        and the last of three columns.
        """
        if self._mask is None:
            return {"rows": list(self.edges)}
        return {"mask": _encode_mask(self._mask), "shape": list(self._mask.shape)}

    @staticmethod
    def from_data(shape: Sequence[int], data: Any) -> "Region":
        """Read what `to_data` wrote. Raises a ValueError if it is no region of this shape."""
        if "rows" in data:
            _check_edges(data["rows"], num_rows=shape[0])
            return Region(shape, edges=data["rows"])
        for mask_length, tensor_length in zip(data["shape"], shape, strict=True):
            if mask_length not in (1, tensor_length):  # it would not broadcast
                raise ValueError(data["shape"])
        return Region.of_mask(shape, _decode_mask(data["mask"], data["shape"]))


def _edges_of(is_picked_row: Tensor) -> list[int]:
    """The rows at which runs of True start and stop. `[False, True, True]` gives `[1, 3]`."""
    unpicked = is_picked_row.new_zeros(1)
    is_edge = is_picked_row.diff(prepend=unpicked, append=unpicked)
    return is_edge.nonzero().flatten().tolist()


def _check_edges(edges: list[int], num_rows: int) -> None:
    """Raise a ValueError unless the edges come in pairs, and rise within 0 to `num_rows`."""
    # Require -1 < edges[0] < edges[1] < ... < num_rows + 1, so an edge may be 0 or `num_rows`.
    between_bounds = [-1, *edges, num_rows + 1]
    if len(edges) % 2 != 0:
        raise ValueError(edges)
    if not all(low < high for low, high in pairwise(between_bounds)):
        raise ValueError(edges)


def _encode_mask(mask: Tensor) -> str:
    """The mask's bits in base64, eight to a byte with the lowest first."""
    packed = pack_bits_(mask.flatten().clone())  # it overwrites its argument
    return base64.b64encode(bytes(packed.tolist())).decode()


def _decode_mask(text: str, shape: Sequence[int]) -> Tensor:
    """The mask of this shape for which `_encode_mask` gave `text`."""
    packed = bytearray(base64.b64decode(text))
    num_bits = math.prod(shape)
    num_bytes = (num_bits + 7) // 8
    if len(packed) != num_bytes:
        raise ValueError(text)
    shifts = torch.arange(8, dtype=torch.uint8, device="cpu")
    bits = (torch.frombuffer(packed, dtype=torch.uint8)[:, None] >> shifts) & 1
    return bits.flatten()[:num_bits].bool().view(shape)


def _collapsed_if_constant(mask: Tensor, dim: int) -> Tensor:
    """The mask with size 1 in this dimension if it is constant along it, and otherwise as it is."""
    first = mask.narrow(dim, 0, 1)
    return first if torch.equal(mask, first.expand_as(mask)) else mask
