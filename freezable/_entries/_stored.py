"""Cells as a freeze state holds them."""

from collections.abc import Callable, Mapping
from typing import Any

from .._state._record import Freeze
from ._cells import BY_HAND, Cell, Cells, without_hand
from ._region import Region


def cells_to_data(cells: Cells, names: Mapping[object, str]) -> dict[str, Any]:
    """`names` has the path of each freeze's owner."""
    return {
        "shape": list(cells.shape),
        "parts": [
            {
                **region.to_data(),
                "freezes": [{"by": names.get(f.by), "eval": f.eval} for f in without_hand(freezes)],
                **({"off_by_hand": True} if BY_HAND in freezes else {}),
            }
            for region, freezes in cells.cells
        ],
    }


def cells_from_data(data: Mapping[str, Any], owner: Callable[[Any], object]) -> Cells | None:
    """None unless the parts make up the shape exactly."""
    try:
        regions = [Region.from_data(data["shape"], part) for part in data["parts"]]
    except (ValueError, LookupError):
        return None
    if not regions or not all(regions):
        return None
    union = Region.union(data["shape"], regions)
    if ~union or sum(region.size for region in regions) != union.size:
        return None
    cells = []
    for region, part in zip(regions, data["parts"]):
        freezes = tuple(Freeze(owner(f), f["eval"], False) for f in part["freezes"])
        cells.append(Cell(region, (BY_HAND, *freezes) if part.get("off_by_hand") else freezes))
    return Cells(cells)
