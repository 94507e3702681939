"""Adding and removing the hooks that frozen entries need.

When FSDP2, `to_empty` or `assign=True` replaces a parameter, it carries over `requires_grad` but
not our hooks, and nothing tells us. So each *owner*, a module that has a parameter with frozen
entries, is checked for a replacement before its forward pass. All owners are checked before an
optimizer's step.

A parameter's *record* has its freezes. Its *cells*, in `record.entry_freezes`, say which entries
are frozen.
"""

import functools
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._core.counts import count_frozen_entries
from ..._core.grad_map import ensure_records_outside_functional_call
from ..._core.listeners import Change, listener
from ..._core.record import Record, attach, record_of
from ..._core.transaction import LOCK
from ..._errors import FreezableError, listing, warn
from ..._torch.hooks import (
    ENTRIES_HOOKS_KEY,
    MASK_GRADIENT,
    add_hooks,
    has_hooks,
    on_any_submodule_assigned,
    remove_gradient_hook,
    remove_hooks,
)
from ..._torch.tensors import engine_that_took_over
from ..._torch.tree import Tree, own_modules, own_parameters, without_none
from ..optim.step import install_step_hook
from .cells import frozen_cells_of, num_frozen_entries

#: The modules that own a parameter with frozen entries.
_owners: WeakSet[nn.Module] = WeakSet()
#: For each optimizer, the `id` of each parameter that it had when one of its steps last checked the
#: owners.
_param_ids_when_checked: WeakKeyDictionary[Optimizer, list[int]] = WeakKeyDictionary()


@functools.cache
def watch_entries() -> None:
    """Switch on the support for frozen entries. The first `Cells` of a process calls this."""
    listener(_sync_entry_hooks)  # to be called after each freeze or unfreeze
    count_frozen_entries.register(_count_frozen_entries)  # for `num_frozen` and `num_trainable`
    install_step_hook()  # a hook on all optimizers, which keeps frozen entries still in a step


class Watcher:
    """The forward pre-hook of a module that owns a parameter with frozen entries.

    Copying or unpickling it adds the new module to `_owners`.
    """

    def __init__(self, owner: nn.Module | None) -> None:
        """Make the hook for `owner`, and start to watch that module for replaced parameters.

        `owner` is None only if `__reduce__` copies a hook whose owner has been freed. A hook can
        outlive its owner, since a shallow copy of the owner shares the hook.
        """
        self._owner_ref = None if owner is None else ref(owner)
        _start_watching(owner)

    def __reduce__(self) -> tuple[Any, ...]:
        owner = None if self._owner_ref is None else self._owner_ref()
        return Watcher, (owner,)

    def __call__(self, owner: nn.Module, _: object) -> None:
        """Before a forward pass, give any new parameter the freezes of the one that it replaced.

        If the pass may be for training, also raise if frozen entries can no longer be kept still.
        """
        # Keep this bookkeeping, which may take a lock, out of the code that `torch.compile` traces.
        # An optimizer's step still checks the owners for replacements.
        if torch.compiler.is_compiling():
            return
        _copy_freezes_to_replacements_in(owner)
        may_lead_to_step = torch.is_grad_enabled() and not torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        if may_lead_to_step:
            _check_params_with_frozen_entries(owner)


def _start_watching(owner: nn.Module | None) -> None:
    """Have steps check this owner for replaced parameters, and warn of replaced layers."""
    if owner is not None:
        _owners.add(owner)
    _param_ids_when_checked.clear()  # so that each optimizer's next step checks this owner too
    on_any_submodule_assigned(_warn_if_layer_loses_cells)  # process-wide, and added only once


def _sync_entry_hooks(change: Change) -> None:
    """After a freeze or unfreeze, add the hooks that are now needed, and remove the others.

    A parameter with frozen entries needs a hook that zeroes those entries in its gradient, and its
    owner needs a `Watcher`. `change.recorded` lists the parameters of the module that has changed.
    """
    need_hooks = {owner for owner, _, record in change.recorded if record.entry_freezes}
    had_hooks = _known_owners_in(change)
    if not need_hooks and not had_hooks:
        return
    with LOCK:
        for owner in need_hooks:
            if not has_hooks(owner, ENTRIES_HOOKS_KEY):
                add_hooks(owner, ENTRIES_HOOKS_KEY, Watcher(owner))  # which adds it to `_owners`
        for owner, param, record in change.recorded:
            if record.entry_freezes:
                record.entry_freezes.protect(param)  # which adds the gradient hook
            elif owner in had_hooks:
                remove_gradient_hook(param, MASK_GRADIENT)
        for owner in had_hooks - need_hooks:
            remove_hooks(owner, ENTRIES_HOOKS_KEY)
            _owners.discard(owner)


def _known_owners_in(change: Change) -> set[nn.Module]:
    """The modules of this change that are in `_owners`."""
    if not _owners:  # this saves a lookup for each parameter of the model
        return set()
    return {owner for owner, _, _ in change.recorded if owner in _owners}


def _count_frozen_entries(params: list[nn.Parameter]) -> int:
    """The number of frozen entries in `params`, for `num_frozen` and `num_trainable`.

    A parameter with `requires_grad` off adds 0 here, since those callers count it as wholly frozen.
    """
    copy_freezes_to_replacement_params()  # or a replacement would seem to have no frozen entries
    return sum(map(num_frozen_entries, params))


def copy_freezes_to_replacement_params() -> None:
    """In all owners, give each new parameter the freezes of the parameter that it replaced."""
    with LOCK:
        for owner in list(_owners):
            _copy_freezes_to_replacements_in(owner)


def copy_freezes_if_optimizer_has_new_params(optimizer: Optimizer, params: list[Tensor]) -> None:
    """Before a step, give replacement parameters their freezes, if the optimizer may have one.

    `params` are the optimizer's parameters. If they are the same objects as at its last check, none
    of them is a new replacement. So most steps are spared the walk over all owners.
    """
    if not _owners:
        return
    ids = list(map(id, params))
    if _param_ids_when_checked.get(optimizer) != ids:
        copy_freezes_to_replacement_params()
        _param_ids_when_checked[optimizer] = ids


def _check_params_with_frozen_entries(owner: nn.Module) -> None:
    """Raise if a parameter's frozen entries can no longer be kept still.

    That happens if the parameter has been resized, or if an engine such as FSDP1 or DeepSpeed steps
    its own copy of the parameter. An engine does no harm if all entries are frozen alike, as by
    "weight[:]", since `requires_grad` is then off for the whole parameter.
    """
    for name, param in without_none(own_parameters(owner)).items():
        cells = frozen_cells_of(param)
        if not cells:
            continue
        label = f"{type(owner).__name__}.{name}"
        engine = engine_that_took_over(param)
        if engine is None:  # an engine may flatten or shard the parameter, which is no resize
            # Backward checks the shape too, but only for a parameter that gets a gradient.
            cells.check_shape(param, label)
        elif not cells.all_entries_are_frozen_alike:
            raise FreezableError(
                f"{label} has frozen entries, but {engine.name} steps a copy of it, in which "
                "they would move. Freeze it whole, or train under DDP or FSDP2."
            )


def _warn_if_layer_loses_cells(parent: nn.Module, name: str, new: nn.Module) -> None:
    """Warn if `new` is replacing a layer with frozen entries, whose freezes it will not inherit."""
    if not _owners or name not in own_modules(parent):
        return
    old = own_modules(parent)[name]  # the dict of a scripted module has no `get`
    if old is None or old is new:
        return
    partly_frozen = {path for path, param in old.named_parameters() if frozen_cells_of(param)}
    if not partly_frozen:
        return
    lost = [
        f"{name}.{path}"
        for path, param in new.named_parameters()
        if path in partly_frozen and not frozen_cells_of(param)
    ]
    if lost:
        warn(
            f"Entries of {listing(lost)} were frozen, but {name!r} of {type(parent).__name__} is "
            "being replaced by a new layer, which knows nothing of that. Resize or replace layers "
            "first, and then freeze their entries."
        )


def _copy_freezes_to_replacements_in(owner: nn.Module) -> None:
    """Give each parameter of `owner` that has no record the freezes of the one it replaced."""
    params = list(own_parameters(owner).values())
    if "parametrizations" in own_modules(owner):  # torch's `parametrize` moves parameters there
        params += own_modules(owner)["parametrizations"].parameters()
    for param in params:
        # Skip the None of `bias=False`, and the plain tensors that `functional_call` puts in.
        if isinstance(param, nn.Parameter) and not record_of(param):
            _inherit_record(owner, param)


def _inherit_record(owner: nn.Module, param: nn.Parameter) -> None:
    """Give `param`, a new parameter of `owner`, the freezes of the parameter that it has replaced.

    A module remembers the record of each of its parameters by name. So a new `weight` can get a
    copy of the record of the old `weight`. A parameter that is only temporary inherits nothing.
    """
    with LOCK:
        # This call makes such a copy for each parameter of `owner` that has no record.
        recorded = ensure_records_outside_functional_call(Tree(owner))
        if not recorded:
            # Under `functional_call` no records are made, since the module has other tensors in
            # place of its parameters only for the length of that call.
            return
        if not record_of(param):
            # FSDP2 has put a temporary, whole `param` in place of the real, sharded parameter, and
            # the call above dealt only with the real one. Give `param` an empty record, so that
            # later forward passes do not take it for a replacement again.
            attach(param, Record())
