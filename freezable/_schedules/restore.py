"""Restoring the freeze state of a checkpoint over the freezes that the program has made.

A resumed program first freezes what it always does, and may have changed since the checkpoint was
saved. The saved state wins wherever the model still has the same parts. The saved state can thus
overrule the program, so the differences are logged.

A *held* module is one that is kept in eval mode, whatever `train()` asks for.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from .._checkpoints.freeze_state import checked_state, freeze_state, load_freeze_state
from .._core.eval_mode.hold import hold_of
from .._core.record import can_train, trains_outside_as_frozen
from .._errors import listing, warn
from .._torch.paths import Paths
from .._torch.tree import Tree
from .._training.entries.cells import frozen_cells_of
from .stages import FreezeSchedule, modules_with_only_these_params, unfreeze_all_stages


def restore_freeze_state(
    module: nn.Module,
    saved: Mapping[str, Any],
    schedule: FreezeSchedule | None,
    log: Callable[[str], object],
) -> None:
    """Load as much of a saved state as applies to the model, and report what that changes.

    With a schedule, the report should leave out what is frozen only until a later stage. So it
    compares the model before and after the load with all stages unfrozen. The caller must unfreeze
    them before this call, and this function unfreezes them briefly after the load.

    If the checkpoint undoes a freeze that no stage would have released, a warning advises passing
    `exclude=` with the stages. Without a schedule that advice does not apply, so we only log.
    """
    state = _adapted_to_model(module, checked_state(saved), log)
    before = _Snapshot(module)
    load_freeze_state(module, state)
    if schedule is None:
        _log_changes(before, _Snapshot(module), log)
        return
    after = _snapshot_with_stages_unfrozen(module, schedule, state)
    _log_changes(before, after, log)
    _warn_of_lost_freezes(before, after)


class _Snapshot:
    """What is frozen in a model at one moment, leaving aside temporary freezes."""

    def __init__(self, module: nn.Module) -> None:
        self.tree = Tree(module)
        self.wholly_frozen = {
            param for param in self.tree.params if not trains_outside_as_frozen(param)
        }

        #: For each parameter of which only some entries are frozen, those entries.
        self.entries = {}
        for param in self.tree.params:
            cells = frozen_cells_of(param)  # None if it is frozen whole or not at all
            if cells:
                self.entries[param] = cells.frozen

        self.held: set[nn.Module] = set()
        #: The modules that `freeze_stats` holds. A warning has extra advice if these are released.
        self.with_frozen_stats: set[nn.Module] = set()
        for part in self.tree.modules:
            hold = hold_of(part)  # our record of why it is kept in eval mode, if any
            if hold and hold.is_lasting:
                self.held.add(part)
            if hold and hold.has_frozen_stats:
                self.with_frozen_stats.add(part)

    def names_frozen_here_but_not_in(self, other: "_Snapshot") -> list[str]:
        """The names of the parameters frozen, and the modules held, here but not in `other`.

        A parameter is listed even if only some of its entries differ. A module is left out if it is
        held because of the listed parameters, as an encoder is when its weights are frozen.
        """
        params = self._params_more_frozen_than_in(other)
        held_only_here = self.held - other.held
        modules = _held_apart_from_frozen_params(held_only_here, params, self.tree)
        paths = Paths.of_tree(self.tree)
        param_names = [name for name, param in paths.tensors().items() if param in params]
        module_names = [name for name, part in paths.modules().items() if part in modules]
        return param_names + module_names

    def _params_more_frozen_than_in(self, other: "_Snapshot") -> set[nn.Parameter]:
        """The parameters with at least one entry that is frozen here and trains in `other`."""
        params = set(self.wholly_frozen)
        for param, entries in self.entries.items():
            if param not in other.entries or entries - other.entries[param]:
                params.add(param)
        return params - other.wholly_frozen


def _held_apart_from_frozen_params(
    held: set[nn.Module], frozen_params: set[nn.Parameter], tree: Tree
) -> set[nn.Module]:
    """The modules in `held` whose hold is not explained by the freeze of these parameters.

    Freezing an encoder also holds the encoder and the dropout layers inside it. A message that
    lists the encoder's parameters need not list those modules too.
    """
    owners = [owner for owner, _, param in tree.slots if param in frozen_params]
    containing_frozen_params = tree.with_ancestors(owners)
    held_because_of_params = tree.with_descendants(held & containing_frozen_params)
    return held - held_because_of_params


def _snapshot_with_stages_unfrozen(
    module: nn.Module, schedule: FreezeSchedule, loaded_state: Mapping[str, Any]
) -> _Snapshot:
    """A snapshot of what stays frozen when all stages are unfrozen.

    The model must have `loaded_state` when this is called, and has that state again afterwards.
    """
    unfreeze_all_stages(schedule, module)
    snapshot = _Snapshot(module)
    load_freeze_state(module, loaded_state)  # undoes the unfreezing
    return snapshot


def _log_changes(before: _Snapshot, after: _Snapshot, log: Callable[[str], object]) -> None:
    unfrozen = before.names_frozen_here_but_not_in(after)
    newly_frozen = after.names_frozen_here_but_not_in(before)
    changes = []
    if unfrozen:
        changes.append(f"releases {listing(unfrozen)}")
    if newly_frozen:
        changes.append(f"freezes {listing(newly_frozen)}")
    if changes:
        log(f"The checkpoint's freeze state {', and '.join(changes)}")


def _warn_of_lost_freezes(before: _Snapshot, after: _Snapshot) -> None:
    """Warn if the checkpoint lets the stages train something that the program had kept frozen."""
    unfrozen = before.names_frozen_here_but_not_in(after)
    if not unfrozen:
        return
    remedy = "To keep them frozen, pass them as exclude= along with the stages."
    has_undone_freeze_stats = bool(before.with_frozen_stats - after.with_frozen_stats)
    if has_undone_freeze_stats:
        # The advice is for Lightning, since only its callback restores a freeze state. Lightning
        # calls `on_train_batch_start` after the restore, so a `freeze_stats` made there lasts.
        remedy += " Call freeze_stats in on_train_batch_start."
    warn(
        f"This program has frozen {listing(unfrozen)}, and no stage would release them. But "
        "the checkpoint's freeze state replaces the program's, so the stages can now train "
        f"them. {remedy}"
    )


def _adapted_to_model(
    module: nn.Module, saved: Mapping[str, Any], log: Callable[[str], object]
) -> dict[str, Any]:
    """The saved state where the model has the same parts, and the model's own state elsewhere.

    The model may have gained or lost parts since the checkpoint was saved. That is no error here,
    since the trainer has already loaded the weights without complaint.
    """
    tree = Tree(module)
    current = freeze_state(module)
    paths = Paths.of_tree(tree)

    # An integer parameter keeps the model's own state. It may have been quantised since the save,
    # and `load_freeze_state` would refuse a state in which it trains.
    params = {name: param for name, param in paths.tensors().items() if can_train(param)}
    saved_param_states = _saved_states_of(params, paths, saved["parameters"])
    new_params = {name: param for name, param in params.items() if name not in saved_param_states}
    if new_params:
        log(f"The checkpoint's freeze state lacks {listing(new_params)}, so they stay as they are")

    modules = paths.modules()
    # A module counts as new if all its parameters are new, or if it lies inside such a module.
    new_modules = modules_with_only_these_params(tree, set(new_params.values()))
    state = {
        **saved,
        "parameters": current["parameters"] | saved_param_states,
        "modules": _module_states(modules, new_modules, saved=saved, current=current),
    }
    # Each saved freeze names the module that it was called on, which the model may no longer have.
    return dict(_without_unknown_callers(state, modules))


def _module_states(
    modules: dict[str, nn.Module],
    new_modules: set[nn.Module],
    *,
    saved: Mapping[str, Any],
    current: Mapping[str, Any],
) -> dict[str, Any]:
    """Take each module's entry from the `saved` freeze state, or from `current` if it is new.

    A freeze state has no entry for a module that nothing freezes, and loading the state releases
    such a module. So a module that the model has gained since the save needs its current entry.
    """
    states = {}
    for name, module in modules.items():
        source = current if module in new_modules else saved
        if name in source["modules"]:
            states[name] = source["modules"][name]
    return states


def _saved_states_of(
    params: dict[str, nn.Parameter], paths: Paths, saved_states: Mapping[str, Any]
) -> dict[str, Any]:
    """The saved state of each parameter that has one, by the parameter's present name.

    The checkpoint may have a tied or pruned parameter under another of its names.
    """
    states = {}
    for name, param in params.items():
        # torch's pruning renames "weight" to "weight_orig", and `prune.remove` renames it back.
        aliases = [*paths.names_of(param), f"{name}_orig", name.removesuffix("_orig")]
        saved_names = [alias for alias in aliases if alias in saved_states]
        if saved_names:
            states[name] = saved_states[saved_names[0]]
    return states


def _without_unknown_callers(data: Any, modules: Mapping[str, nn.Module]) -> Any:
    """Copy a freeze state, with None for each "by" that names none of these modules.

    "by" is the module that a freeze was called on. None stands for a module outside the model.
    """
    if isinstance(data, list):
        return [_without_unknown_callers(item, modules) for item in data]
    if not isinstance(data, Mapping):
        return data
    copy = {key: _without_unknown_callers(item, modules) for key, item in data.items()}
    if isinstance(copy.get("by"), str) and copy["by"] not in modules:
        copy["by"] = None
    return copy
