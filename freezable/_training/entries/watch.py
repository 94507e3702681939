"""Adding and removing the hooks that frozen entries need.

When FSDP2, `to_empty` or `assign=True` replaces a parameter, it carries over `requires_grad` but
not our hooks, and nothing tells us. So each *owner*, a module that has a parameter with frozen
entries, is checked for a replacement before its forward pass, and all are checked before a step.

A parameter's *record* has its freezes. Its *cells*, in `record.entry_freezes`, say which entries
are frozen.
"""

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._core.counts import count_frozen_entries
from ..._core.grad_map import ensure_records
from ..._core.listeners import Change, listener
from ..._core.record import Record, attach, record_of
from ..._core.transaction import LOCK
from ..._errors import FreezableError, listing, warn
from ..._torch.hooks import (
    ENTRIES_HOOKS,
    MASK_GRADIENT,
    add_hooks,
    has_hooks,
    on_any_submodule_assigned,
    remove_gradient_hook,
    remove_hooks,
)
from ..._torch.tensors import taken_over_by
from ..._torch.tree import Tree, own_modules, own_parameters, without_none
from ..optim.step import watch_steps
from .cells import cells_of, frozen_entries

#: The modules that own a parameter with frozen entries.
_owners: WeakSet[nn.Module] = WeakSet()
#: For each optimizer, the `id` of its parameters when the owners were last checked for it.
_seen: WeakKeyDictionary[Optimizer, list[int]] = WeakKeyDictionary()


@functools.cache
def watch_entries() -> None:
    """Start to follow freezes, counts and steps. The first `Cells` of a process calls this."""
    listener(_sync_entry_hooks)
    count_frozen_entries.register(_count_frozen_entries)
    watch_steps()


class Watcher:
    """The forward pre-hook of a module that owns a parameter with frozen entries.

    Copying or unpickling it adds the new module to `_owners`.
    """

    def __init__(self, owner: nn.Module | None) -> None:
        """`owner` is None if the module has been freed, and a shallow copy of it kept the hook."""
        self._owner: Callable[[], nn.Module | None] = lambda: None
        if owner is not None:
            self._owner = ref(owner)
            _owners.add(owner)
        _seen.clear()  # so that the next step of each optimizer checks this owner too
        on_any_submodule_assigned(_warn_of_new_layer)

    def __reduce__(self) -> tuple[Any, ...]:
        return Watcher, (self._owner(),)

    def __call__(self, owner: nn.Module, _: object) -> None:
        """Notice replaced parameters, and check them if this pass may lead to a step."""
        if not torch.compiler.is_compiling():
            _record_if_replaced(owner)
            if torch.is_grad_enabled() and not torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
                _check_parameters(owner)


def _sync_entry_hooks(change: Change) -> None:
    """Give hooks to the parameters with frozen entries and their owners, and to no others."""
    # Of the modules in this change, `wanted` need our hooks, and `watched` have them already.
    wanted = {owner for owner, _, record in change.recorded if record.entry_freezes}
    watched = set()
    if _owners:
        watched = {owner for owner, _, _ in change.recorded if owner in _owners}
    if not wanted and not watched:
        return
    with LOCK:
        for owner in wanted:
            if not has_hooks(owner, ENTRIES_HOOKS):
                add_hooks(owner, ENTRIES_HOOKS, Watcher(owner))
        for owner, param, record in change.recorded:
            if record.entry_freezes:
                record.entry_freezes.protect(param)
            elif owner in watched:
                remove_gradient_hook(param, MASK_GRADIENT)
        for owner in watched - wanted:
            remove_hooks(owner, ENTRIES_HOOKS)
            _owners.discard(owner)


def _count_frozen_entries(params: list[nn.Parameter]) -> int:
    record_replacements()
    return sum(map(frozen_entries, params))


def record_replacements() -> None:
    """Give each new parameter the frozen entries of the one that it has replaced."""
    with LOCK:
        for owner in list(_owners):
            _record_if_replaced(owner)


def record_replacements_in(optimizer: Optimizer, params: list[Tensor]) -> None:
    """Call `record_replacements`, unless `params`, the optimizer's parameters, are as last time."""
    if not _owners:
        return
    ids = list(map(id, params))
    if _seen.get(optimizer) != ids:
        record_replacements()
        _seen[optimizer] = ids


def _check_parameters(owner: nn.Module) -> None:
    """Refuse a parameter with frozen entries that has been resized, or whose copy is stepped."""
    for name, param in without_none(own_parameters(owner)).items():
        cells = cells_of(param)
        if not cells:
            continue
        label = f"{type(owner).__name__}.{name}"
        wrapper = taken_over_by(param)  # FSDP1, if it has taken the parameter over
        if not wrapper:
            cells.check_shape(param, label)  # the gradient hook does not run while it is frozen
        elif len(cells.cells) > 1:  # with one cell, the parameter is frozen whole
            raise FreezableError(
                f"{label} has frozen entries, but {wrapper.name} steps a copy of it, in which "
                "they would move. Freeze it whole, or train under DDP or FSDP2."
            )


def _warn_of_new_layer(parent: nn.Module, name: str, new: nn.Module) -> None:
    """Warn if `new` is replacing a layer with frozen entries, as their records stay in that one."""
    if not _owners or name not in own_modules(parent):
        return
    old = own_modules(parent)[name]  # that of a scripted module has no `get`
    if old is None or old is new:
        return
    partly_frozen = {path for path, param in old.named_parameters() if cells_of(param)}
    if not partly_frozen:
        return
    lost = [
        f"{name}.{path}"
        for path, param in new.named_parameters()
        if path in partly_frozen and not cells_of(param)
    ]
    if lost:
        warn(
            f"Entries of {listing(lost)} were frozen, but {name!r} of {type(parent).__name__} is "
            "being replaced by a new layer, which knows nothing of that. Resize or replace layers "
            "first, and then freeze their entries."
        )


def _record_if_replaced(owner: nn.Module) -> None:
    """If a parameter of this module has no record, give it the record of the one it replaced."""
    params = list(own_parameters(owner).values())
    if "parametrizations" in own_modules(owner):
        params += own_modules(owner)["parametrizations"].parameters()
    for param in params:
        if isinstance(param, nn.Parameter) and not record_of(param):
            with LOCK:
                # `ensure_records` does the handing over. It returns None under `functional_call`.
                if ensure_records(Tree(owner)) and not record_of(param):
                    attach(param, Record())  # FSDP2's temporary one, which needs no second look
