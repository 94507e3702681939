"""Freezing and unfreezing entries, by treating one parameter as several.

For one call, a parameter is cut so that all entries of a piece have the same freezes, and each
selector picks a piece whole or not at all. If rows 0 to 5 of ten are frozen, then
`unfreeze(model, "weight[4:8]")` works on four pieces: rows 0 to 3, 4 and 5, 6 and 7, and 8 and 9.

A piece is an empty parameter with a record of its own, so every rule for parameters applies to
entries too. Afterwards, the pieces that have equal freezes are joined into one `Cell`.

A parameter's *record* has its stack of *freezes*, one for each call that froze it. A *cell* is a
set of entries with the same stack. A *flag* is a `requires_grad`: the *lasting* one applies once
every `as_frozen()` has ended, and the *unfrozen* one once all freezes are undone too.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..._core.edit import Edit, cut_into_pieces
from ..._core.record import Freeze, Record
from ..._selectors import Match, Pieces, Selection
from ..._torch.tree import ties_pending_from_loader
from ..optim.step import watch_steps
from .cells import BY_HAND, Cell, Cells, cells_of, real_freezes, set_cells
from .index import region_of
from .region import Region, overlay


class _Pick(NamedTuple):
    """The entries of one parameter that a selector with an index picks."""

    match: Match
    region: Region


class _Piece(NamedTuple):
    """Entries that one call treats alike."""

    region: Region
    #: The empty parameter that `freeze` and `unfreeze` work on in their place.
    stand_in: nn.Parameter
    record: Record
    picked_by: list[Match]


class _CutParameter(NamedTuple):
    """A parameter, for as long as its pieces stand in for it."""

    param: Tensor
    record: Record
    pieces: list[_Piece]
    #: Whether a selector of this call has an index on it.
    was_picked: bool


@cut_into_pieces.register
def _cut_into_pieces(edit: Edit, selections: Sequence[Selection]) -> Callable[[], None]:
    """Put pieces in the place of parameters, and return the function that joins them again.

    `edit` is the call in progress. Both its records and its `selections` are given the pieces.
    """
    watch_steps()
    picks = _find_picks(edit, selections[0])  # a second one, for `eval=`, can have no index
    cuts = {}
    for param, record in edit.records.items():
        if record.entry_freezes or param in picks:
            pieces = _cut(param, record, picks.get(param, []))
            cuts[param] = _CutParameter(param, record, pieces, was_picked=param in picks)

    # Each parameter's pieces, and for each selector with an index, the pieces that it picks.
    stand_ins: Pieces = {}
    picked: dict[Match, Pieces] = {}
    for param, cut in cuts.items():
        del edit.records[param]
        stand_ins[param] = [piece.stand_in for piece in cut.pieces]
        for piece in cut.pieces:
            edit.records[piece.stand_in] = piece.record
            for match in piece.picked_by:
                by_param = picked.setdefault(match, {})
                by_param.setdefault(param, []).append(piece.stand_in)
    for selection in selections:
        selection.add_pieces(stand_ins, picked)

    return functools.partial(_join_all, list(cuts.values()))


def _find_picks(edit: Edit, selection: Selection) -> dict[Tensor, list[_Pick]]:
    """For each parameter, what the selectors with an index pick of it."""
    # Parameters that a loader has yet to tie are picked together.
    ties = {param: tied for tied in ties_pending_from_loader(edit.tree) for param in tied}
    picks: dict[Tensor, list[_Pick]] = {}
    for match in selection.indexed:
        for hit in match.hits:
            param = selection.paths.objects[hit]
            name = selection.paths.names[hit]
            region = region_of(param, match.index, name)
            cells = cells_of(param)
            if cells:
                cells.check_shape(param, repr(name))
            for tied in ties.get(param, [param]):
                picks.setdefault(tied, []).append(_Pick(match, region))
    return picks


def _cut(param: Tensor, record: Record, picks: list[_Pick]) -> list[_Piece]:
    """Cut a parameter along the borders of its cells and of the picks."""
    known = cells_of(param)
    cells = known.cells if known else [Cell(Region.everything(param.shape), record.freezes)]
    fewest_freezes = min(len(cell.freezes) for cell in cells)
    regions = [cell.region for cell in cells] + [pick.region for pick in picks]

    pieces = []
    for region, positions in overlay(regions[0].shape, regions):
        # Each entry lies in exactly one cell, and the cells come first in `regions`.
        cell_position, *pick_positions = sorted(positions)
        freezes = cells[cell_position].freezes
        picked_by = [picks[position - len(cells)].match for position in pick_positions]

        stand_in = _empty_parameter(param.dtype)
        own_record = Record(real_freezes(freezes))
        trains_once_unfrozen = record.trains_once_unfrozen(param) and BY_HAND not in freezes
        own_record.set_trains_once_unfrozen(stand_in, trains_once_unfrozen)
        # While a parameter's flag is on, its cells with the fewest freezes train.
        stand_in.requires_grad = (
            record.trains_outside_blocks(param) and len(freezes) == fewest_freezes
        )
        pieces.append(_Piece(region, stand_in, own_record, picked_by))
    return pieces


def _empty_parameter(dtype: torch.dtype) -> nn.Parameter:
    with torch.inference_mode(False):  # torch restricts `requires_grad` on inference tensors
        return nn.Parameter(torch.empty(0, dtype=dtype, device="cpu"), requires_grad=False)


def _join_all(cuts: list[_CutParameter]) -> None:
    for cut in cuts:
        _join(cut)


def _join(cut: _CutParameter) -> None:
    """Write what the call has done to the pieces into the parameter and its record."""
    param, record, pieces, was_picked = cut
    flag = any(piece.stand_in.requires_grad for piece in pieces)
    trains_once_unfrozen = any(
        piece.record.trains_once_unfrozen(piece.stand_in) for piece in pieces
    )
    cells = _merge_into_cells(pieces, trains_once_unfrozen)

    record.freezes = cells[0].freezes
    # With only one cell, the freezes in the record usually say it all.
    needs_cells = len(cells) > 1 or _is_frozen_by_index(cells[0], cells_of(param), was_picked)
    set_cells(param, record, Cells(cells) if needs_cells else None)
    record.frozen_on_meta = param.is_meta
    record.set_trains_once_unfrozen(param, trains_once_unfrozen)
    record.set_trains_outside_blocks(param, flag)
    if record.freezes and not flag:
        param.grad = None


def _merge_into_cells(pieces: list[_Piece], trains_once_unfrozen: bool) -> list[Cell]:
    """One cell for each stack of freezes. `trains_once_unfrozen` is that of the whole parameter."""
    regions: dict[tuple[Freeze, ...], list[Region]] = {}
    for piece in pieces:
        # A cell does not use the flags of its freezes, so they must not tell two stacks apart.
        freezes = tuple(freeze._replace(was_trainable=False) for freeze in piece.record.freezes)
        # This piece would stay off with no freezes, which the parameter's one flag cannot say.
        if trains_once_unfrozen and not piece.record.trains_once_unfrozen(piece.stand_in):
            freezes = (BY_HAND, *freezes)
        regions.setdefault(freezes, []).append(piece.region)
    shape = pieces[0].region.shape
    return [Cell(Region.union(shape, parts), freezes) for freezes, parts in regions.items()]


def _is_frozen_by_index(whole: Cell, before: Cells | None, was_picked: bool) -> bool:
    """Whether an index has frozen all of a parameter.

    Such a parameter keeps its one cell, `whole`, so that a resize is refused: the index would not
    cover added rows. `before` has its cells before this call, and `was_picked` says whether this
    call has an index on it.
    """
    if not whole.freezes:
        return False
    if was_picked:
        return True
    # An earlier index may have done so. Then its freeze is still the first in the only cell.
    if before is None or len(before.cells) != 1:
        return False
    return before.cells[0].freezes[:1] == whole.freezes[:1]
