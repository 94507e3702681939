"""Freezing and releasing entries, by treating one parameter as several.

For one call, a parameter is cut so that all entries of a piece have the same freezes, and each
selector picks a piece whole or not at all. A piece is an empty parameter with a record of its own,
so every rule for parameters holds for entries. Afterwards, equal pieces are joined again.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._core.edit import Edit, cut_into_pieces
from ..._core.record import Freeze, Record
from ..._selectors import Match, Selection
from ..._torch.tree import future_ties
from ..optim.step import watch_steps
from .cells import BY_HAND, Cell, Cells, cells_of, real_freezes, set_cells
from .index import region_of
from .region import Region, overlay


class _Piece(NamedTuple):
    region: Region
    param: nn.Parameter
    record: Record


@cut_into_pieces.answer
def _cut_into_pieces(edit: Edit, selections: Sequence[Selection]) -> Callable[[], None]:
    """Put pieces in the place of parameters, and return the function that joins them again."""
    watch_steps()
    picks: dict[Tensor, list[tuple[Match, Region]]] = {}
    for param, found, region in _picks(edit, selections[0]):
        picks.setdefault(param, []).append((found, region))
    cut = {
        param: (record, _cut(param, record, picks.get(param, [])))
        for param, record in edit.records.items()
        if record.entries or param in picks
    }
    for param, (_, pieces) in cut.items():
        del edit.records[param]
        edit.records.update({piece.param: piece.record for piece in pieces})
    for selection in selections:
        selection.add_pieces({p: [piece.param for piece in cut[p][1]] for p in cut})

    return functools.partial(_join_all, cut, set(picks))


def _picks(edit: Edit, selection: Selection) -> Iterator[tuple[Tensor, Match, Region]]:
    ties = {param: tied for tied in future_ties(edit.tree) for param in tied}
    for found in selection.indexed:
        found.pieces = {}
        for hit in found.hits:
            param, name = selection.paths.objects[hit], selection.paths.names[hit]
            region = region_of(param, found.index, name)
            if cells := cells_of(param):
                cells.check_shape(param, repr(name))
            yield from ((tied, found, region) for tied in ties.get(param, [param]))


def _cut(param: Tensor, record: Record, picks: list[tuple[Match, Region]]) -> list[_Piece]:
    known = cells_of(param)
    cells = known.cells if known else [Cell(Region.everything(param.shape), record.freezes)]
    regions = [cell.region for cell in cells] + [picked for _, picked in picks]
    pieces, fewest = [], min(len(cell.freezes) for cell in cells)
    for region, positions in overlay(regions[0].shape, regions):
        own, *by = sorted(positions)  # each entry lies in one cell
        freezes = cells[own].freezes
        with torch.inference_mode(False):
            empty = nn.Parameter(torch.empty(0, dtype=param.dtype, device="cpu"), False)
        pieces.append(piece := _Piece(region, empty, Record(real_freezes(freezes))))
        piece.record.set_unfrozen_flag(
            empty, record.unfrozen_flag(param) and BY_HAND not in freezes
        )
        empty.requires_grad = record.lasting_flag(param) and len(freezes) == fewest
        for found, _ in (picks[i - len(cells)] for i in by):
            found.pieces.setdefault(param, []).append(empty)
    return pieces


def _join_all(cut: dict[Any, tuple[Record, list[_Piece]]], picked: set[Tensor]) -> None:
    for param, (record, pieces) in cut.items():
        _join(param, record, pieces, param in picked)


def _join(param: Tensor, record: Record, pieces: list[_Piece], was_picked: bool) -> None:
    flag = any(piece.param.requires_grad for piece in pieces)
    unfrozen = any(piece.record.unfrozen_flag(piece.param) for piece in pieces)
    regions: dict[tuple[Freeze, ...], list[Region]] = {}
    for region, empty, own in pieces:
        freezes = tuple(freeze._replace(flag=False) for freeze in own.freezes)
        if unfrozen and not own.unfrozen_flag(empty):
            freezes = (BY_HAND, *freezes)
        regions.setdefault(freezes, []).append(region)
    shape = pieces[0].region.shape
    cells = [Cell(Region.union(shape, parts), key) for key, parts in regions.items()]

    record.freezes = cells[0].freezes
    keep = len(cells) > 1 or _is_frozen_by_index(cells[0], cells_of(param), was_picked)
    set_cells(param, record, Cells(cells) if keep else None)
    record.on_meta = param.is_meta
    record.set_unfrozen_flag(param, unfrozen)
    record.set_lasting_flag(param, flag)
    if record.freezes and not flag:
        param.grad = None


def _is_frozen_by_index(whole: Cell, before: Cells | None, was_picked: bool) -> bool:
    """Whether an index has frozen all of a parameter. It would not cover rows added later."""
    if not whole.freezes or was_picked:
        return bool(whole.freezes)
    return before is not None and [cell.freezes[:1] for cell in before.cells] == [whole.freezes[:1]]
