"""Putting on and taking off the hooks that frozen entries need.

When FSDP2, `to_empty` or `assign=True` replaces a parameter, it carries the flag over but no hook,
and tells nobody. So the owner looks before each forward pass, and all owners before each step.
"""

from typing import Any
from weakref import WeakSet, ref

import torch
from torch import Tensor, nn

from .._errors import FreezableError
from .._grad_map import Links, link
from .._internals._autograd import set_gradient_hook
from .._internals._hooks import has_watcher, remove_watcher, set_watcher
from .._internals._partitions import wrapped_by
from .._lock import LOCK
from .._modes import fit_scripting
from .._optim._step import watch_steps
from .._record import Record, attach, record_of
from .._tree import Tree, own_modules, own_parameters, present
from ._cells import Cells, cells_of
from ._gradients import mask_gradient, mask_new_gradient
from ._step import plan_step

_owners: WeakSet[nn.Module] = WeakSet()


def watch_optimizers() -> None:
    """Called at the first mention of entries: a resumed optimizer may have state by rows."""
    watch_steps(link_replaced)
    watch_steps(plan_step)


def set_cells(param: Tensor, record: Record, cells: Cells | None) -> None:
    """The caller sets the flags, and calls `watch_owners`."""
    if cells:
        record.freezes = cells.shared_freezes()
    if cells or record.entries:
        record.entries = cells
        follow(param)


def follow(param: Tensor) -> None:
    """Bring a parameter's hook and gradient into line with its record."""
    watch_optimizers()
    cells = cells_of(param)
    set_gradient_hook(param, mask_new_gradient if cells else None)
    if cells and cells.shape == param.shape:  # else the next backward pass refuses it
        mask_gradient(param)


class Watcher:
    """An owner's forward pre-hook. Stored pickles name this class."""

    def __init__(self, owner: nn.Module) -> None:
        self._owner = ref(owner)
        _owners.add(owner)

    def __reduce__(self) -> tuple[Any, ...]:
        return Watcher, (self._owner(),)

    def __call__(self, owner: nn.Module, _: object) -> None:
        if not torch.compiler.is_compiling():
            _link_if_replaced(owner)
            _check_not_wrapped(owner)


def watch_owners(links: Links) -> None:
    """Of the owners in `links`, watch just those that have frozen entries."""
    wanted = {owner for owner, _, record in links if record.entries}
    for owner in wanted:
        if not has_watcher(owner):
            set_watcher(owner, Watcher(owner))
            fit_scripting(owner)
    for owner in {owner for owner, _, _ in links if owner in _owners} - wanted if _owners else ():
        remove_watcher(owner)
        fit_scripting(owner)
        _owners.discard(owner)


def link_replaced(*_: object) -> None:
    """Give each new parameter the frozen entries of the one that it has replaced."""
    with LOCK:
        for owner in list(_owners):
            _link_if_replaced(owner)


def _check_not_wrapped(owner: nn.Module) -> None:
    for name, param in present(own_parameters(owner)).items():
        if cells_of(param) and torch.is_grad_enabled() and (wrapper := wrapped_by(param)):
            raise FreezableError(
                f"{type(owner).__name__}.{name} has frozen entries, but {wrapper} steps a copy of "
                "it, in which they would move. Freeze it whole, or train under DDP or FSDP2."
            )


def _link_if_replaced(owner: nn.Module) -> None:
    params = list(own_parameters(owner).values())
    if "parametrizations" in own_modules(owner):
        params += own_modules(owner)["parametrizations"].parameters()
    for param in params:
        if isinstance(param, nn.Parameter) and not record_of(param):
            with LOCK:
                if link(Tree(owner)) and not record_of(param):
                    attach(param, Record())  # FSDP2's temporary one, which needs no second look
