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

#: A marker at the bottom of a cell's stack: the user had switched `requires_grad` off for these
#: entries. The parameter's flag cannot record that, because it may be on for other entries. Stored
#: pickles contain the string "hand", so it must not change.
BY_HAND = Freeze("hand", False, False)


class Cell(NamedTuple):
    """Entries that have the same stack of freezes."""

    region: Region
    #: The `flag` of each is unused. The parameter's record has the one that `unfreeze` restores.
    freezes: tuple[Freeze, ...]


class Cells:
    """The cells that make up a parameter. It never changes, so records may share it.

    There are two or more, unless an index has frozen all entries. That one cell is kept so that a
    later resize is refused.

    While the parameter's flag is on, the cells with the fewest freezes train. Those have none,
    unless the flag was switched on by hand.
    """

    #: Whether this process has ever had any. Until then, a step need not look for them.
    in_use = False

    def __init__(self, cells: Iterable[Cell]) -> None:
        # A freeze, a loaded state and a pickle all come through here.
        if not Cells.in_use:
            from .watch import watch_entries  # here, because that file imports this one

            watch_entries()
            Cells.in_use = True
        self.cells = sorted(cells, key=lambda cell: len(cell.freezes))
        self.shape = self.cells[0].region.shape
        #: How many freezes the least frozen entries have.
        self.fewest = len(self.cells[0].freezes)
        still = [cell.region for cell in self.cells if len(cell.freezes) > self.fewest]
        #: What stays still while the flag is on.
        self.frozen = Region.union(self.shape, still)
        #: What is frozen in each shard that was asked about, by its offsets and sizes.
        self._shards: dict[object, Region] = {}
        self._last_rows: tuple[Region, Region] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        plain = []
        for region, freezes in self.cells:
            plain.append((region.to_data(), [(freeze.by, freeze.eval) for freeze in freezes]))
        return restore_cells, (self.shape, plain, PICKLE_VERSION)

    def protect(self, param: Tensor) -> None:
        """Zero the gradient of the parameter's frozen entries, now and after each backward pass."""
        # This hook comes first, since the user's own may clip the gradient or take a step.
        add_gradient_hook(param, MASK_GRADIENT, _mask_new_gradient, first=True)
        if self.shape == param.shape:  # otherwise the next backward pass refuses the parameter
            mask_gradient(param)

    @functools.cached_property
    def digest(self) -> int:
        """A 24-bit hash of what is frozen, for ranks to compare. It is 0 only if nothing is."""
        data = repr(self.frozen.to_data()).encode()
        number = int.from_bytes(hashlib.sha256(data).digest()[:3], "big")
        return max(number, 1) if self.frozen else 0

    @functools.cached_property
    def trainable_rows(self) -> Region:
        """The rows in which some entry trains."""
        return (~self.frozen).rows()

    def stepped_rows(self, rows: Region) -> tuple[Region, Region]:
        """`rows`, which an optimizer is about to step, and the frozen entries in them.

        Equal rows give the same two objects as last time. Those already have their masks and
        indices on the device, so the step need not send them again and wait for the transfer.
        """
        if self._last_rows is None or self._last_rows[0] != rows:
            frozen_in_rows = self.frozen if rows.is_everything() else self.frozen & rows
            self._last_rows = (rows, frozen_in_rows)
        return self._last_rows

    def shared_freezes(self) -> tuple[Freeze, ...]:
        """The freezes of the parameter as a whole, which are as many as every entry has."""
        eval = self._shared_eval()
        return tuple(freeze._replace(eval=eval) for freeze in self.cells[0].freezes)

    def _shared_eval(self) -> bool | None:
        """The `eval` of the parameter as a whole.

        Each cell takes the strongest `eval` of its freezes, and the whole takes that of the weakest
        cell. True is stronger than None, and None than False.
        """
        evals_by_cell = [{freeze.eval for freeze in cell.freezes} for cell in self.cells]
        if any(evals <= {False} for evals in evals_by_cell):
            return False
        if all(True in evals for evals in evals_by_cell):
            return True
        return None

    def check_shape(self, param: Tensor, name: str = "a parameter") -> None:
        """Refuse a parameter that has been resized since its entries were frozen."""
        if param.shape != self.shape:
            raise FreezableError(
                f"Entries of {name} were frozen when its shape was {self.shape}, and now it is "
                f"{tuple(param.shape)}. Release it with unfreeze(..., partial=False), and freeze "
                "its entries again. Resize before you freeze."
            )

    def frozen_here(self, tensor: Any) -> tuple[Region, Tensor]:
        """The frozen region of this rank's part of `tensor`, and that part.

        `tensor` has the parameter's shape, as its gradient does. Unless it is sharded, the part is
        all of it.
        """
        self.check_shape(tensor)
        if not is_sharded(tensor):
            return self.frozen, tensor
        # A `DTensor` describes the one shard that this rank has.
        (chunk,) = tensor.__create_chunk_list__()
        place = (chunk.offsets, chunk.sizes)
        if place not in self._shards:
            self._shards[place] = self.frozen.within(*place)
        return self._shards[place], tensor.detach().to_local()

    def frozen_values(self, param: Tensor) -> Any:
        """A list of tensors that change if and only if a frozen entry does."""
        region, local = self.frozen_here(param.detach())
        return region.read(local)


def restore_cells(shape: tuple[int, ...], plain: list[Any], version: int = 2) -> Cells:
    """Unpickle what `Cells.__reduce__` has stored. `version` says how to read each `eval`."""
    cells = []
    for data, freezes in plain:
        stack = tuple(Freeze(by, upgrade_saved_eval(eval, version), False) for by, eval in freezes)
        cells.append(Cell(Region.from_data(shape, data), stack))
    return Cells(cells)


def cells_of(param: Tensor) -> Cells | None:
    """The parameter's cells, or None if it is frozen whole, with no index, or not at all."""
    record = record_of(param)
    return record.entry_freezes if record else None  # type: ignore[return-value]


def frozen_entries(param: Tensor) -> int:
    """How many entries of a parameter are frozen though its flag is on."""
    if not param.requires_grad:
        return 0
    cells = cells_of(param)
    if not cells:
        return 0
    cells.check_shape(param)
    return cells.frozen.size


def real_freezes(freezes: tuple[Freeze, ...]) -> tuple[Freeze, ...]:
    """These freezes without `BY_HAND`, which no call of this package has made."""
    return tuple(freeze for freeze in freezes if freeze != BY_HAND)


def set_cells(param: Tensor, record: Record, cells: Cells | None) -> None:
    """Give a parameter's record new cells, or none.

    Call this inside an `Edit`, and set the flags too. The edit's listeners add the hooks.
    """
    if cells:
        record.freezes = cells.shared_freezes()
        old = cells_of(param)
        if param.grad is not None and not (old and old.frozen == cells.frozen):
            param.grad = param.grad.clone()  # entries will be zeroed, and a rollback needs them
    record.entry_freezes = cells


def mask_gradient(param: Tensor) -> None:
    """Zero the gradient of frozen entries, so that clipping does not count it."""
    cells = cells_of(param)
    grad = param.grad
    if cells is None or grad is None:
        return
    cells.check_shape(param)
    if grad.is_sparse:
        param.grad = _masked_sparse(grad, cells.frozen)
    else:
        frozen, local = cells.frozen_here(grad)
        frozen.zero(local)


def _masked_sparse(grad: Tensor, frozen: Region) -> Tensor:
    """A sparse gradient, coalesced, with zeros for the values that it has of frozen entries."""
    grad = grad.coalesce()
    sparse_dims = grad.sparse_dim()
    mask = frozen.mask(grad.device)
    # The indices reach into the sparse dimensions, so the mask needs their full sizes.
    mask = mask.expand(*grad.shape[:sparse_dims], *mask.shape[sparse_dims:])
    is_frozen_value = mask[tuple(grad.indices())]
    grad.values().masked_fill_(is_frozen_value, 0)
    return grad


def _mask_new_gradient(param: Tensor) -> None:
    """The gradient hook of a parameter with frozen entries."""
    grad = param.grad
    if grad is None:
        return
    # Autograd may have kept as `.grad` a view of a tensor that other nodes have yet to read.
    may_be_shared = grad.is_sparse or (not is_sharded(grad) and has_other_users(grad))
    if may_be_shared:
        param.grad = grad.clone()
    mask_gradient(param)


def cells_to_data(cells: Cells, names: Mapping[object, str]) -> dict[str, Any]:
    """The cells as plain data, for a saved freeze state.

    `names` maps each freeze's `by` to the path of that module.
    """
    parts = []
    for region, freezes in cells.cells:
        part = region.to_data()
        part["freezes"] = [
            {"by": names.get(freeze.by), "eval": freeze.eval} for freeze in real_freezes(freezes)
        ]
        if BY_HAND in freezes:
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
    if not regions or not all(regions):
        return None
    union = Region.union(data["shape"], regions)
    if not union.is_everything():
        return None
    if sum(region.size for region in regions) != union.size:  # some of them overlap
        return None
    cells = []
    for region, part in zip(regions, data["parts"]):
        freezes = tuple(Freeze(owner(stored), stored["eval"], False) for stored in part["freezes"])
        if part.get("off_by_hand"):
            freezes = (BY_HAND, *freezes)
        cells.append(Cell(region, freezes))
    return Cells(cells)
