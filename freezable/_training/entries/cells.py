"""The freezes of a parameter whose entries do not all have the same ones.

Freezes of entries nest as those of parameters do, so each entry needs a stack of them. Entries with
the same stack form a *cell*. After `freeze(model, "w[:6]")` and `freeze(model, "w[4:8]")`, a
parameter of ten rows has three::

    rows 8 and 9             no freeze, so they train
    rows 0 to 3, 6 and 7     one freeze
    rows 4 and 5             two freezes

A *freeze* is one call's effect on a parameter. Its `by` identifies the module that the call was
made on, and its `eval` is the call's `eval=`. A parameter's *record* keeps its freezes and its
cells. Its *flag* is its `requires_grad`, which stays on while any entry trains.
"""

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..._core.grad_map import PICKLE_VERSION
from ..._core.record import Freeze, Record, record_of, upgrade_saved_eval
from ..._errors import FreezableError
from ..._torch.hooks import MASK_GRADIENT, add_gradient_hook
from ..._torch.private.autograd import has_other_users
from ..._torch.private.fsdp import is_sharded
from .region import Region

#: A pseudo-freeze at the bottom of a cell's stack, which only `partial=False` undoes. Say the user
#: sets `weight.requires_grad = False` by hand, and a call then makes some rows train. The flag has
#: to be on for those rows, so this marker keeps the other rows off. Stored pickles contain the
#: string "hand", so it must not change.
OFF_BY_HAND_MARKER = Freeze(by="hand", eval=False, was_trainable=False)
#: The values of `eval=`, ordered by how firmly they ask for eval mode.
_EVALS_WEAKEST_FIRST = (False, None, True)


class Cell(NamedTuple):
    """Entries that have the same stack of freezes."""

    region: Region
    #: The `was_trainable` of these freezes is unused. `unfreeze` restores the `was_trainable` in
    #: the parameter's record.
    freezes: tuple[Freeze, ...]

    @property
    def is_off_by_hand(self) -> bool:
        """Whether the user had switched these entries off, so that they stay off once unfrozen."""
        return OFF_BY_HAND_MARKER in self.freezes

    @property
    def freezes_from_calls(self) -> tuple[Freeze, ...]:
        """The freezes that calls have made, which excludes `OFF_BY_HAND_MARKER`."""
        return tuple(freeze for freeze in self.freezes if freeze != OFF_BY_HAND_MARKER)

    @property
    def strongest_eval(self) -> bool | None:
        """The strongest `eval` of its freezes, or False if it has none."""
        evals = [freeze.eval for freeze in self.freezes]
        return max(evals, key=_EVALS_WEAKEST_FIRST.index, default=False)


class LocalShard(NamedTuple):
    """The part of a tensor that this rank has. Unless the tensor is sharded, that is all of it."""

    tensor: Tensor
    #: The frozen entries, as a region of that part.
    frozen_entries: Region


class RowsToStep(NamedTuple):
    """Whole rows that an optimizer is about to step."""

    rows: Region
    #: The entries in those rows that must not move, such as rows that trained earlier.
    frozen_entries: Region


class Cells:
    """The cells that make up a parameter. The object never changes, so records may share it.

    There are two or more cells, unless an index has frozen all entries. The single cell is then
    kept so that a later resize is refused.

    While the parameter's flag is on, the cells with the fewest freezes train. Usually those cells
    have no freeze. But if all entries are frozen and the user switches the flag on by hand, the
    least frozen cells train in spite of their freezes.
    """

    #: Whether this process has ever made a `Cells`. Until then, a step need not look for cells.
    any_created = False

    def __init__(self, cells: Iterable[Cell]) -> None:
        _start_watching_once()  # a freeze, a loaded state and a pickle all come through here
        self.as_list = sorted(cells, key=lambda cell: len(cell.freezes))
        self.least_frozen = self.as_list[0]
        self.shape = self.least_frozen.region.shape
        #: How many freezes the least frozen entries have.
        self.fewest_freezes = len(self.least_frozen.freezes)
        more_frozen = [
            cell.region for cell in self.as_list if len(cell.freezes) > self.fewest_freezes
        ]
        #: What stays still while the flag is on.
        self.frozen = Region.union(self.shape, more_frozen)
        #: What is frozen in each shard that was asked about, by its offsets and sizes.
        self._frozen_by_shard: dict[object, Region] = {}
        self._last_rows_to_step: RowsToStep | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        plain = []
        for region, freezes in self.as_list:
            plain.append((region.to_data(), [(freeze.by, freeze.eval) for freeze in freezes]))
        return restore_cells, (self.shape, plain, PICKLE_VERSION)

    @property
    def all_entries_are_frozen_alike(self) -> bool:
        """Whether there is just one cell, as after an index such as `[:]` has frozen everything."""
        return len(self.as_list) == 1

    def protect(self, param: Tensor) -> None:
        """Zero the gradient of the parameter's frozen entries, now and after each backward pass."""
        # Run before the user's hooks, which may clip the gradient or take a step. The key
        # `MASK_GRADIENT` identifies our hook, so that a second call does not add it again.
        add_gradient_hook(param, MASK_GRADIENT, _after_gradient_accumulated, first=True)
        # `zero_frozen_gradient` raises for a resized parameter. Leave that to the backward pass, or
        # the error could also stop the `unfreeze(..., partial=False)` that it recommends.
        if self.shape == param.shape:
            zero_frozen_gradient(param)

    @functools.cached_property
    def frozen_entries_hash(self) -> int:
        """A hash by which distributed ranks check that they have frozen the same entries.

        It is 0 only if nothing is frozen. The ranks agree if their hashes have no variance, and the
        variance needs a sum of squares. The hash has only 24 bits so that this sum fits an int64.
        """
        if not self.frozen:
            return 0
        data = repr(self.frozen.to_data()).encode()
        first_24_bits = int.from_bytes(hashlib.sha256(data).digest()[:3], "big")
        return max(first_24_bits, 1)

    @functools.cached_property
    def trainable_rows(self) -> Region:
        """The rows in which some entry trains."""
        return (~self.frozen).rows()

    def rows_to_step(self, rows: Region) -> RowsToStep:
        """These rows, together with the frozen entries in them.

        The last result is cached. Its regions already have their masks and indices on the device,
        so the next step need not send them again and wait for the transfer.
        """
        last = self._last_rows_to_step
        if last is not None and last.rows == rows:
            return last
        frozen_in_rows = self.frozen if rows.is_everything() else self.frozen & rows
        self._last_rows_to_step = RowsToStep(rows, frozen_in_rows)
        return self._last_rows_to_step

    def whole_param_freezes(self) -> tuple[Freeze, ...]:
        """The freezes for `record.freezes`, which is read by code that knows nothing of cells.

        A parameter is only as frozen as its least frozen cell, so these are that cell's freezes.
        Their `eval` is replaced, because `Record.is_frozen_with_eval` reads it to decide whether to
        keep the layer in eval mode. That should happen only if every cell asks for it.
        """
        eval_for_all_cells = self._eval_that_every_cell_asks_for()
        return tuple(
            freeze._replace(eval=eval_for_all_cells) for freeze in self.least_frozen.freezes
        )

    def _eval_that_every_cell_asks_for(self) -> bool | None:
        """The weakest `eval` among the cells. One cell with only `eval=False` makes it False."""
        eval_of_each_cell = [cell.strongest_eval for cell in self.as_list]
        return min(eval_of_each_cell, key=_EVALS_WEAKEST_FIRST.index)

    def check_shape(self, param: Tensor, name: str = "a parameter") -> None:
        """Refuse a parameter that has been resized since its entries were frozen."""
        if param.shape != self.shape:
            raise FreezableError(
                f"Entries of {name} were frozen when its shape was {self.shape}, and now it is "
                f"{tuple(param.shape)}. Release it with unfreeze(..., partial=False), and freeze "
                "its entries again. Resize before you freeze."
            )

    def local_shard(self, tensor: Any) -> LocalShard:
        """This rank's part of `tensor`, and the frozen entries in that part.

        `tensor` is the parameter, or another tensor of its shape, such as its gradient.
        """
        self.check_shape(tensor)
        if not is_sharded(tensor):
            return LocalShard(tensor, self.frozen)
        # A `DTensor` describes the one shard that this rank has.
        (chunk,) = tensor.__create_chunk_list__()
        key = (chunk.offsets, chunk.sizes)
        if key not in self._frozen_by_shard:
            self._frozen_by_shard[key] = self.frozen.in_shard(chunk.offsets, chunk.sizes)
        return LocalShard(tensor.detach().to_local(), self._frozen_by_shard[key])

    def frozen_values(self, param: Tensor) -> Any:
        """A list of tensors that change if and only if a frozen entry on this rank does."""
        shard = self.local_shard(param.detach())
        return shard.frozen_entries.values_in(shard.tensor)

    def copy_frozen_entries(self, *, source: Tensor, into: Tensor) -> None:
        """Copy this rank's frozen entries between two tensors of the parameter's shape."""
        target = self.local_shard(into)
        target.frozen_entries.write_into(target.tensor, self.frozen_values(source))


def _start_watching_once() -> None:
    """Install the process-wide hooks that frozen entries need, unless they are there already."""
    if Cells.any_created:
        return
    from .watch import watch_entries  # here, because that file imports this one

    watch_entries()
    Cells.any_created = True


def restore_cells(shape: tuple[int, ...], plain: list[Any], version: int = 2) -> Cells:
    """Unpickle what `Cells.__reduce__` has stored.

    Pickles of version 2 do not pass a `version`. The default of `eval=` was True in that version,
    so `upgrade_saved_eval` turns their True into today's default, None.
    """
    cells = []
    for region_data, stored_freezes in plain:
        freezes = tuple(
            Freeze(by, upgrade_saved_eval(eval, version), was_trainable=False)
            for by, eval in stored_freezes
        )
        cells.append(Cell(Region.from_data(shape, region_data), freezes))
    return Cells(cells)


def frozen_cells_of(param: Tensor) -> Cells | None:
    """The parameter's cells. It has none if it is not frozen, or was frozen without an index."""
    record = record_of(param)
    return record.entry_freezes if record else None  # type: ignore[return-value]


def num_frozen_entries(param: Tensor) -> int:
    """How many entries of a parameter are frozen though its flag is on."""
    if not param.requires_grad:
        return 0
    cells = frozen_cells_of(param)
    if not cells:
        return 0
    cells.check_shape(param)
    return cells.frozen.num_entries


def set_cells(param: Tensor, record: Record, cells: Cells | None) -> None:
    """Store a parameter's new cells in its record, and derive `record.freezes` from them.

    With None, this only removes the old cells, and the caller has to set `record.freezes`. In
    either case the caller has to set `requires_grad`.

    This does not add the hooks that keep the entries still. A call such as `freeze` has them added
    at its end, in `Edit.update_modes_and_notify`, so use this function only during such a call.
    """
    if cells is None:
        record.entry_freezes = None
        return
    record.freezes = cells.whole_param_freezes()
    _spare_gradient_for_rollback(param, old_cells=frozen_cells_of(param), new_cells=cells)
    record.entry_freezes = cells


def _spare_gradient_for_rollback(param: Tensor, old_cells: Cells | None, new_cells: Cells) -> None:
    """Replace the gradient by a copy if the frozen entries are about to change.

    At the end of a call such as `freeze`, `Cells.protect` zeroes the gradient of those entries in
    place. If the call then fails, its rollback puts back the original tensor, which must be intact.
    """
    if param.grad is None:
        return
    if old_cells is None or old_cells.frozen != new_cells.frozen:
        param.grad = param.grad.clone()


def zero_frozen_gradient(param: Tensor) -> None:
    """Zero the gradient of frozen entries, so that clipping does not count it."""
    cells = frozen_cells_of(param)
    grad = param.grad
    if cells is None or grad is None:
        return
    cells.check_shape(param)
    if grad.is_sparse:
        param.grad = _sparse_with_zeros(grad, cells.frozen)
    else:
        shard = cells.local_shard(grad)
        shard.frozen_entries.zero_in(shard.tensor)


def _sparse_with_zeros(grad: Tensor, frozen: Region) -> Tensor:
    """The sparse gradient, coalesced, with the values of frozen entries set to zero."""
    grad = grad.coalesce()
    sparse_dims = grad.sparse_dim()
    mask = frozen.mask_on(grad.device)
    # The mask only broadcasts to the gradient, so it may have size 1 in a dimension. Indexing does
    # not broadcast, so expand the mask to the full size of each sparse dimension.
    mask = mask.expand(*grad.shape[:sparse_dims], *mask.shape[sparse_dims:])
    # `indices()` has one row for each sparse dimension, and one column for each stored value.
    is_frozen_value = mask[tuple(grad.indices())]
    grad.values().masked_fill_(is_frozen_value, 0)
    return grad


def _after_gradient_accumulated(param: Tensor) -> None:
    """Zero the frozen entries of the gradient that autograd has just given to the parameter."""
    grad = param.grad
    if grad is None:
        return
    # Autograd may have kept as `.grad` a view of a tensor that other nodes have yet to read, so
    # zero a copy if other tensors use the same storage. A sparse or sharded gradient has no storage
    # of its own to check. We always copy a sparse one. A sharded one normally comes from FSDP2's
    # reduction and not from autograd, so we never copy it.
    may_be_shared = grad.is_sparse or (not is_sharded(grad) and has_other_users(grad))
    if may_be_shared:
        param.grad = grad.clone()
    zero_frozen_gradient(param)


def cells_to_data(cells: Cells, names: Mapping[object, str]) -> dict[str, Any]:
    """The cells as plain data, for a saved freeze state.

    `names` maps a freeze's `by` to the path of that module. A freeze that was called on a module
    outside the saved model has no path, so its "by" is saved as None.
    """
    parts = []
    for cell in cells.as_list:
        part = cell.region.to_data()
        part["freezes"] = [
            {"by": names.get(freeze.by), "eval": freeze.eval} for freeze in cell.freezes_from_calls
        ]
        if cell.is_off_by_hand:
            part["off_by_hand"] = True
        parts.append(part)
    return {"shape": list(cells.shape), "parts": parts}


def cells_from_data(data: Mapping[str, Any], owner: Callable[[Any], object]) -> Cells | None:
    """Read what `cells_to_data` wrote. Returns None unless the parts make up the shape exactly.

    `owner` is called with the dict of each stored freeze, and returns its `by`.
    """
    try:
        regions = [Region.from_data(data["shape"], part) for part in data["parts"]]
    except (ValueError, LookupError):
        return None
    if not _is_partition(regions):
        return None
    cells = []
    for region, part in zip(regions, data["parts"]):
        freezes = tuple(
            Freeze(owner(stored), stored["eval"], was_trainable=False) for stored in part["freezes"]
        )
        if part.get("off_by_hand"):
            freezes = (OFF_BY_HAND_MARKER, *freezes)
        cells.append(Cell(region, freezes))
    return Cells(cells)


def _is_partition(regions: list[Region]) -> bool:
    """Whether each entry of the tensor is in exactly one of the regions, and none is empty."""
    if not regions or not all(regions):
        return False
    union = Region.union(regions[0].shape, regions)
    some_overlap = sum(region.num_entries for region in regions) != union.num_entries
    return union.is_everything() and not some_overlap
