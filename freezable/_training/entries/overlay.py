"""Cutting a tensor along the borders of several regions, as in a Venn diagram.

A `Region` is a set of a tensor's entries, kept as ranges of rows or as a mask. If a tensor has ten
rows, region 0 is rows 0 to 5 and region 1 is rows 4 to 7, then the parts are::

    rows 0 to 3     inside (0,)
    rows 4 and 5    inside (0, 1)
    rows 6 and 7    inside (1,)
    rows 8 and 9    inside ()
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from .region import Region


class Part(NamedTuple):
    """Entries that all lie inside the same overlaid regions."""

    region: Region
    #: The indices of the regions that contain these entries, in any order. They refer to the list
    #: that `overlay` was given.
    inside: tuple[int, ...]


def overlay(shape: Sequence[int], regions: Sequence[Region]) -> list[Part]:
    """Cut a tensor into the fewest parts that each lie wholly inside or outside each region."""
    parts = _cut_by_ranges(shape, regions)
    return _cut_by_masks(shape, parts, regions)


def _cut_by_ranges(shape: Sequence[int], regions: Sequence[Region]) -> list[Part]:
    """Cut a tensor by those regions that are ranges of rows, in one pass down the rows.

    A region's *edges* are the rows at which its ranges start and stop, in turn: `[0, 2, 7, 9]`
    means rows 0, 1, 7 and 8. A mask has no edges, so masks are ignored here.
    """
    # For each edge, the indices of the regions that have it. The tensor's two ends count as edges.
    with_edge_at: dict[int, set[int]] = {0: set(), shape[0]: set()}
    for index, region in enumerate(regions):
        for row in region.edges:
            with_edge_at.setdefault(row, set()).add(index)

    # The rows between two adjacent edges all lie inside the same regions, and so in one part.
    edges_by_inside: dict[tuple[int, ...], list[int]] = {}
    entered: set[int] = set()
    for start, stop in pairwise(sorted(with_edge_at)):
        entered ^= with_edge_at[start]  # enter those that start here, and leave those that stop
        inside = tuple(sorted(entered))
        edges_by_inside.setdefault(inside, []).extend((start, stop))
    return [Part(Region(shape, edges), inside) for inside, edges in edges_by_inside.items()]


def _cut_by_masks(shape: Sequence[int], parts: list[Part], regions: Sequence[Region]) -> list[Part]:
    """Cut the parts further, by each region that is a mask.

    Cutting every part by every mask would take quadratic time. So the parts that lie inside some
    earlier mask are listed apart, and a new mask cuts them only if it overlaps an earlier mask.
    """
    masked_parts: list[Part] = []
    unmasked_parts = parts
    earlier_masks = Region.empty(shape)
    for index, region in enumerate(regions):
        if not region.is_mask:
            continue
        overlaps_earlier_mask = bool(earlier_masks) and bool(region & earlier_masks)
        if overlaps_earlier_mask:
            inside, outside = _split(masked_parts, region, index)
            masked_parts = inside + outside
        newly_masked, unmasked_parts = _split(unmasked_parts, region, index)
        masked_parts += newly_masked
        earlier_masks |= region
    return masked_parts + unmasked_parts


def _split(parts: list[Part], region: Region, index: int) -> tuple[list[Part], list[Part]]:
    """Cut the parts into what lies inside `region`, which has this index, and what lies outside."""
    inside: list[Part] = []
    outside: list[Part] = []
    for part in parts:
        common = part.region & region
        if common:
            inside.append(Part(common, (*part.inside, index)))
        rest = part.region - region
        if rest:
            outside.append(Part(rest, part.inside))
    return inside, outside
