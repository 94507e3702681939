"""Freezing and unfreezing entries, by treating one parameter as several.

For one call, a parameter is cut so that all entries of a piece have the same freezes, and each
selector picks a piece whole or not at all. If rows 0 to 5 of ten are frozen, then
`unfreeze(model, "weight[4:8]")` works on four pieces: rows 0 to 3, 4 and 5, 6 and 7, and 8 and 9.

Each piece gets a *stand-in*, an empty parameter with a record of its own, so that every rule for
parameters applies to entries too. Afterwards, pieces with equal freezes are joined into one `Cell`.

A parameter's *record* has its stack of *freezes*, one for each call that froze it. A *cell* is a
set of entries with the same stack. A *block* is the temporary freeze of a `with as_frozen()`.
Entries are *off by hand* if the user, and no freeze, has switched their `requires_grad` off.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..._core.edit import Edit, cut_into_pieces
from ..._core.record import Freeze, Record
from ..._selectors import Match, Selection
from ..._torch.tree import ties_pending_from_loader
from ..optim.step import install_step_hook
from .cells import OFF_BY_HAND_MARKER, Cell, Cells, frozen_cells_of, set_cells
from .index import region_picked_by
from .overlay import overlay
from .region import Region


class _Pick(NamedTuple):
    """The entries of one parameter that a selector with an index picks."""

    match: Match
    region: Region


class _Piece(NamedTuple):
    """Entries that one call treats alike."""

    region: Region
    #: The empty parameter that `freeze` and `unfreeze` work on in their place.
    stand_in: nn.Parameter
    #: The record of the stand-in.
    record: Record
    #: The selectors whose index covers these entries.
    picked_by: list[Match]

    @property
    def trains_once_unfrozen(self) -> bool:
        return self.record.trains_once_unfrozen(self.stand_in)


class _CutParameter(NamedTuple):
    """A parameter, for as long as its pieces stand in for it."""

    param: nn.Parameter
    record: Record
    pieces: list[_Piece]
    #: Whether a selector of this call has an index on it.
    is_indexed: bool


@cut_into_pieces.register
def _cut_into_pieces(edit: Edit, selections: Sequence[Selection]) -> Callable[[], None]:
    """Put pieces in the place of parameters, and return the function that joins them again.

    `edit` is the freeze or unfreeze in progress. It calls this function as it begins, if a selector
    has an index or a parameter has frozen entries already.

    `selections[0]` is what the call freezes or unfreezes. A second selection may come from the
    call's `eval=`, which cannot pick entries. So only the first selection decides where to cut.
    """
    # Weight decay and momentum would move frozen entries. This hook on optimizers keeps them still.
    install_step_hook()
    picks_by_param = _find_picks(edit, selections[0])
    cuts = []
    for param, record in edit.records.items():
        is_indexed = param in picks_by_param
        if is_indexed or frozen_cells_of(param):
            pieces = _cut(param, record, picks_by_param.get(param, []))
            cuts.append(_CutParameter(param, record, pieces, is_indexed))
    _swap_in_stand_ins(edit, cuts)
    _tell_selections_of_stand_ins(selections, cuts)
    return functools.partial(_join_all, cuts)


def _swap_in_stand_ins(edit: Edit, cuts: list[_CutParameter]) -> None:
    """Have the call work on the stand-ins, and no longer on the parameters that were cut."""
    for cut in cuts:
        del edit.records[cut.param]
        for piece in cut.pieces:
            edit.records[piece.stand_in] = piece.record


def _tell_selections_of_stand_ins(
    selections: Sequence[Selection], cuts: list[_CutParameter]
) -> None:
    """Make the selections cover the stand-ins, since the call now works on those.

    A selector without an index picks all the stand-ins of a parameter. A selector with an index
    picks only the stand-ins that `stand_ins_by_match` lists for it.
    """
    stand_ins_by_param = {cut.param: [piece.stand_in for piece in cut.pieces] for cut in cuts}
    stand_ins_by_match: dict[Match, dict[Tensor, list[nn.Parameter]]] = {}
    for cut in cuts:
        for piece in cut.pieces:
            for match in piece.picked_by:
                by_param = stand_ins_by_match.setdefault(match, {})
                by_param.setdefault(cut.param, []).append(piece.stand_in)
    for selection in selections:
        selection.add_pieces(stand_ins_by_param, stand_ins_by_match)


def _find_picks(edit: Edit, selection: Selection) -> dict[Tensor, list[_Pick]]:
    """For each parameter, what the selectors with an index pick of it."""
    # While `from_pretrained` builds a model, weights that it will tie later are still separate
    # parameters. An index on one of them picks the same entries of the others.
    tied_group_of = {
        param: group for group in ties_pending_from_loader(edit.tree) for param in group
    }
    picks: dict[Tensor, list[_Pick]] = {}
    for match in selection.indexed:
        for hit in match.hits:  # the position in `paths` of each parameter that the selector names
            param = selection.paths.objects[hit]
            name = selection.paths.names[hit]
            region = region_picked_by(param, match.index, name)
            cells = frozen_cells_of(param)
            if cells:  # refuse a parameter that was resized after some of its entries were frozen
                cells.check_shape(param, repr(name))
            for tied in tied_group_of.get(param, [param]):
                picks.setdefault(tied, []).append(_Pick(match, region))
    return picks


def _cut(param: Tensor, record: Record, picks: list[_Pick]) -> list[_Piece]:
    """Cut a parameter along the borders of its cells and of the picks."""
    cells = _cells_or_whole(param, record)
    fewest_freezes = min(len(cell.freezes) for cell in cells)
    regions = [cell.region for cell in cells] + [pick.region for pick in picks]
    first_pick = len(cells)  # the index in `regions` at which the picks begin

    pieces = []
    # `overlay` cuts the parameter into parts that no region's border crosses. `part.inside` has the
    # index in `regions` of each region that contains the part: one cell, and any number of picks.
    for part in overlay(regions[0].shape, regions):
        (cell,) = [cells[i] for i in part.inside if i < first_pick]
        picked_by = [picks[i - first_pick].match for i in sorted(part.inside) if i >= first_pick]
        is_least_frozen = len(cell.freezes) == fewest_freezes
        stand_in, its_record = _make_stand_in(param, record, cell, is_least_frozen=is_least_frozen)
        pieces.append(_Piece(part.region, stand_in, its_record, picked_by))
    return pieces


def _cells_or_whole(param: Tensor, record: Record) -> list[Cell]:
    """The parameter's cells. If it has none, all its entries count as one."""
    cells = frozen_cells_of(param)
    if cells:
        return cells.as_list
    return [Cell(Region.everything(param.shape), record.freezes)]


def _make_stand_in(
    param: Tensor, param_record: Record, cell: Cell, *, is_least_frozen: bool
) -> tuple[nn.Parameter, Record]:
    """Make an empty parameter and a record that are frozen just as this cell of `param` is.

    `is_least_frozen` says that no cell of `param` has fewer freezes than this one.
    """
    stand_in = _empty_parameter(param.dtype)
    record = Record(cell.freezes_from_calls)  # all its freezes except `OFF_BY_HAND_MARKER`
    # This is the `requires_grad` that the stand-in gets when its last freeze is undone.
    trains_once_unfrozen = param_record.trains_once_unfrozen(param) and not cell.is_off_by_hand
    record.set_trains_once_unfrozen(stand_in, trains_once_unfrozen)
    # The stand-in trains if the parameter trains and this cell is its least frozen. That cell need
    # not be free of freezes: a user may freeze all entries, and switch `requires_grad` on by hand.
    stand_in.requires_grad = param_record.trains_outside_as_frozen(param) and is_least_frozen
    return stand_in, record


def _empty_parameter(dtype: torch.dtype) -> nn.Parameter:
    with torch.inference_mode(False):  # torch restricts `requires_grad` on inference tensors
        return nn.Parameter(torch.empty(0, dtype=dtype, device="cpu"), requires_grad=False)


def _join_all(cuts: list[_CutParameter]) -> None:
    for cut in cuts:
        _join(cut)


def _join(cut: _CutParameter) -> None:
    """Write what the call has done to the pieces into the parameter and its record."""
    param, record = cut.param, cut.record
    some_piece_trains = any(piece.stand_in.requires_grad for piece in cut.pieces)
    some_trains_once_unfrozen = any(piece.trains_once_unfrozen for piece in cut.pieces)

    _store_cells(cut, _merge_into_cells(cut.pieces, some_trains_once_unfrozen))
    # Loading weights replaces a meta parameter with a new, trainable one. If this mark is set and
    # the record has freezes, we later freeze that new parameter too.
    record.frozen_on_meta = param.is_meta
    # Record the `requires_grad` that the parameter gets when its last freeze is undone.
    record.set_trains_once_unfrozen(param, some_trains_once_unfrozen)
    # Set `requires_grad` itself. If a block is open, this takes effect when the last block ends.
    record.set_trains_outside_as_frozen(param, some_piece_trains)
    if record.freezes and not some_piece_trains:  # the whole parameter is frozen
        param.grad = None  # or momentum and weight decay would go on moving it


def _merge_into_cells(pieces: list[_Piece], param_trains_once_unfrozen: bool) -> list[Cell]:
    """One cell for each different stack of freezes that the pieces have."""
    regions_by_stack: dict[tuple[Freeze, ...], list[Region]] = {}
    for piece in pieces:
        stack = _stack_for_cell(piece, param_trains_once_unfrozen)
        regions_by_stack.setdefault(stack, []).append(piece.region)
    shape = pieces[0].region.shape
    return [
        Cell(Region.union(shape, regions), stack) for stack, regions in regions_by_stack.items()
    ]


def _stack_for_cell(piece: _Piece, param_trains_once_unfrozen: bool) -> tuple[Freeze, ...]:
    """The piece's freezes, in the form in which a cell keeps them.

    Say that the user switches a weight off by hand, and `unfreeze(..., partial=False)` then makes
    two of its rows train. The weight's `requires_grad` has to be on for those rows. To keep the
    other rows off, their stack gets `OFF_BY_HAND_MARKER`, which acts as one more freeze.

    `param_trains_once_unfrozen` says whether any piece trains once unfrozen. If none does, the
    parameter's own `requires_grad` keeps all entries off, and no piece needs the marker.
    """
    # Each freeze remembers the flag that it found, in `was_trainable`. Cells do not use that field,
    # so it is cleared, and pieces that differ only in that field merge into one cell.
    stack = tuple(freeze._replace(was_trainable=False) for freeze in piece.record.freezes)
    is_off_by_hand = param_trains_once_unfrozen and not piece.trains_once_unfrozen
    if is_off_by_hand:
        return (OFF_BY_HAND_MARKER, *stack)
    return stack


def _store_cells(cut: _CutParameter, cells: list[Cell]) -> None:
    """Store the cells in the parameter's record.

    A single cell means that all entries have the same freezes. The record then gets those freezes
    and no cells, as for an ordinary parameter, unless an index such as `[:]` froze the entries.
    """
    if len(cells) > 1:
        set_cells(cut.param, cut.record, Cells(cells))
        return
    (only_cell,) = cells
    if _is_frozen_by_index(cut, only_cell.freezes, old_cells=frozen_cells_of(cut.param)):
        # The cell is kept so that a resize is refused, as the index would not cover added rows.
        set_cells(cut.param, cut.record, Cells(cells))
    else:
        cut.record.freezes = only_cell.freezes
        set_cells(cut.param, cut.record, None)


def _is_frozen_by_index(
    cut: _CutParameter, freezes: tuple[Freeze, ...], old_cells: Cells | None
) -> bool:
    """Whether the parameter counts as frozen by an index, as in "weight[:]", and not as a whole.

    `freezes` is the stack that all its entries have after this call. `old_cells` has the cells that
    it had before this call.
    """
    if not freezes:
        return False
    if cut.is_indexed:
        return True
    if old_cells is None or not old_cells.all_entries_are_frozen_alike:
        return False
    # The parameter had a single cell, so an earlier call has frozen it by an index. We assume that
    # the oldest freeze came from that call, and check that this freeze has not been undone.
    (old_cell,) = old_cells.as_list
    return bool(old_cell.freezes) and old_cell.freezes[0] == freezes[0]
