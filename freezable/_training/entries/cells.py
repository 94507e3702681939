"""The freezes of a parameter whose entries do not all have the same ones."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..._core.grad_map import PICKLE_VERSION
from ..._core.record import Freeze, Record, record_of, stored_eval
from ..._errors import FreezableError
from ..._torch.hooks import MASK_GRADIENT, add_gradient_hook
from ..._torch.private.autograd import has_other_users
from ..._torch.private.fsdp import is_sharded
from ..optim.step import watch_steps
from .region import Region

#: The first freeze of entries whose `requires_grad` the user had switched off. The parameter's flag
#: cannot record that, because it may be on for other entries. Stored pickles have the string.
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

    #: Whether this process has ever had any. Until then, counting need not look for them.
    in_use = False

    def __init__(self, cells: Iterable[Cell]) -> None:
        Cells.in_use = True
        self.cells = sorted(cells, key=lambda cell: len(cell.freezes))
        self.shape = self.cells[0].region.shape
        self.fewest = len(self.cells[0].freezes)
        still = [cell.region for cell in self.cells if len(cell.freezes) > self.fewest]
        #: What stays still while the flag is on.
        self.frozen = Region.union(self.shape, still)
        self._shards: dict[object, Region] = {}
        self._last_rows: tuple[Region, Region] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        plain = [(cell.region.to_data(), [f[:2] for f in cell.freezes]) for cell in self.cells]
        return restore_cells, (self.shape, plain, PICKLE_VERSION)

    def protect(self, param: Tensor) -> None:
        watch_steps()
        # This hook comes first, since the user's own may clip the gradient or take a step.
        add_gradient_hook(param, MASK_GRADIENT, _mask_new_gradient, first=True)
        if self.shape == param.shape:  # otherwise the next backward pass refuses the parameter
            mask_gradient(param)

    @functools.cached_property
    def digest(self) -> int:
        data = repr(self.frozen.to_data()).encode()
        number = int.from_bytes(hashlib.sha256(data).digest()[:3], "big")
        return max(number, 1) if self.frozen else 0

    @functools.cached_property
    def trainable_rows(self) -> Region:
        """The rows in which some entry trains."""
        return (~self.frozen).rows()

    def stepped_rows(self, rows: Region) -> tuple[Region, Region]:
        """These rows, and what is frozen in them.

        Equal rows give the same two objects as last time. Those have their masks and indices on
        the device, which each step would otherwise send again, and wait for.
        """
        if self._last_rows is None or self._last_rows[0] != rows:
            self._last_rows = rows, self.frozen & rows if ~rows else self.frozen
        return self._last_rows

    def shared_freezes(self) -> tuple[Freeze, ...]:
        """The freezes of the parameter as a whole, which are as many as every entry has."""
        answers = [{freeze.eval for freeze in cell.freezes} - {False} for cell in self.cells]
        eval: bool | None = None
        if not all(answers):
            eval = False
        elif all(True in answer for answer in answers):
            eval = True
        return tuple(freeze._replace(eval=eval) for freeze in self.cells[0].freezes)

    def check_shape(self, param: Tensor, name: str = "a parameter") -> None:
        if param.shape != self.shape:
            raise FreezableError(
                f"Entries of {name} were frozen when its shape was {self.shape}, and now it is "
                f"{tuple(param.shape)}. Release it with unfreeze(..., partial=False), and freeze "
                "its entries again. Resize before you freeze."
            )

    def frozen_here(self, tensor: Any) -> tuple[Region, Tensor]:
        """This rank's part of the parameter or its gradient, with what is frozen in that part."""
        self.check_shape(tensor)
        if not is_sharded(tensor):
            return self.frozen, tensor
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
    cells = []
    for data, freezes in plain:
        stack = tuple(Freeze(by, stored_eval(eval, version), False) for by, eval in freezes)
        cells.append(Cell(Region.from_data(shape, data), stack))
    return Cells(cells)


def cells_of(param: Tensor) -> Cells | None:
    record = record_of(param)
    return record.entries if record else None  # type: ignore[return-value]


def frozen_entries(param: Tensor) -> int:
    """How many entries of a parameter are frozen though its flag is on."""
    if not (param.requires_grad and (cells := cells_of(param))):
        return 0
    cells.check_shape(param)
    return cells.frozen.size


def real_freezes(freezes: tuple[Freeze, ...]) -> tuple[Freeze, ...]:
    """Those that a call of this package has made."""
    return tuple(freeze for freeze in freezes if freeze != BY_HAND)


def set_cells(param: Tensor, record: Record, cells: Cells | None) -> None:
    """Call this inside an `Edit`, and set the flags too. The edit's listeners add the hooks."""
    if cells:
        record.freezes = cells.shared_freezes()
        old = cells_of(param)
        if param.grad is not None and not (old and old.frozen == cells.frozen):
            param.grad = param.grad.clone()  # entries will be zeroed, and a rollback needs them
    record.entries = cells


def mask_gradient(param: Tensor) -> None:
    """Zero the gradient of frozen entries, so that clipping does not count it."""
    cells, grad = cells_of(param), param.grad
    if cells is None or grad is None:
        return
    cells.check_shape(param)
    if grad.is_sparse:
        grad = grad.coalesce()
        mask = cells.frozen.mask(grad.device)
        mask = mask.expand(*grad.shape[: grad.sparse_dim()], *mask.shape[grad.sparse_dim() :])
        grad.values().masked_fill_(mask[tuple(grad.indices())], 0)
        param.grad = grad
        return
    frozen, local = cells.frozen_here(grad)
    frozen.zero(local)


def _mask_new_gradient(param: Tensor) -> None:
    """Autograd may have kept as `.grad` a view of a tensor that other nodes have yet to read."""
    grad = param.grad
    if grad is not None and (grad.is_sparse or (not is_sharded(grad) and has_other_users(grad))):
        param.grad = grad.clone()
    mask_gradient(param)


def cells_to_data(cells: Cells, names: Mapping[object, str]) -> dict[str, Any]:
    """`names` has the path of each freeze's owner."""
    return {
        "shape": list(cells.shape),
        "parts": [
            {
                **region.to_data(),
                "freezes": [{"by": names.get(f.by), "eval": f.eval} for f in real_freezes(freezes)],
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
