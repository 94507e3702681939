"""Letting the verbs edit entries, by showing them a parameter as several.

For one call, a parameter is cut so that all entries of a piece have the same freezes, and each
selector picks a piece whole or not at all. A piece is an empty parameter with a record of its own,
so every rule for parameters holds for entries. Afterwards, like pieces are joined again.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._freeze import Edit, cuts_entries
from .._modes import future_ties
from .._optim import watch_steps
from .._select import Match, Selection
from .._state._record import Freeze, Record
from ._cells import BY_HAND, Cell, Cells, cells_of, set_cells, without_hand
from ._index import region_of
from ._region import Region


class _Piece(NamedTuple):
    region: Region
    param: nn.Parameter
    record: Record


@cuts_entries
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

    return functools.partial(_join_all, cut)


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
    parts: list[tuple[Region, tuple[Freeze, ...], list[Match]]] = [(*cell, []) for cell in cells]
    for found, picked in picks:
        inside = [(region & picked, freezes, [*by, found]) for region, freezes, by in parts]
        outside = [(region - picked, freezes, by) for region, freezes, by in parts]
        parts = [part for part in inside + outside if part[0]]

    pieces, fewest = [], min(len(cell.freezes) for cell in cells)
    for region, freezes, by in parts:
        with torch.inference_mode(False):
            empty = nn.Parameter(torch.empty(0, dtype=param.dtype, device="cpu"), False)
        pieces.append(piece := _Piece(region, empty, Record(without_hand(freezes))))
        piece.record.set_unfrozen_flag(
            empty, record.unfrozen_flag(param) and BY_HAND not in freezes
        )
        empty.requires_grad = record.lasting_flag(param) and len(freezes) == fewest
        for found in by:
            found.pieces.setdefault(param, []).append(empty)
    return pieces


def _join_all(cut: dict[Any, tuple[Record, list[_Piece]]]) -> None:
    for param, (record, pieces) in cut.items():
        _join(param, record, pieces)


def _join(param: Tensor, record: Record, pieces: list[_Piece]) -> None:
    flag = any(piece.param.requires_grad for piece in pieces)
    unfrozen = any(piece.record.unfrozen_flag(piece.param) for piece in pieces)
    regions: dict[tuple[Freeze, ...], list[Region]] = {}
    for region, empty, own in pieces:
        freezes = tuple(freeze._replace(flag=False) for freeze in own.freezes)
        if unfrozen and not own.unfrozen_flag(empty):
            freezes = (BY_HAND, *freezes)
        regions.setdefault(freezes, []).append(region)
    cells = [Cell(functools.reduce(Region.__or__, parts), key) for key, parts in regions.items()]

    record.freezes = cells[0].freezes
    set_cells(param, record, Cells(cells) if len(cells) > 1 else None)
    record.on_meta = param.is_meta
    record.set_unfrozen_flag(param, unfrozen)
    record.set_lasting_flag(param, flag)
    if record.freezes and not flag:
        param.grad = None
