"""Restoring the freeze state of a checkpoint over the freezes that the program has made.

A resumed program first freezes what it always does, and may have changed since the checkpoint was
saved. The saved state wins wherever the model still has the same parts. Since that can overrule the
program, the differences are logged.

A *held* module is one that is kept in eval mode, whatever `train()` asks for. To *release* is to
unfreeze.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from .._checkpoints.freeze_state import checked_state, freeze_state, load_freeze_state
from .._core.eval_mode.hold import hold_of
from .._core.record import can_train, trains_outside_blocks
from .._errors import listing, warn
from .._torch.paths import Paths
from .._torch.tree import Tree
from .._training.entries.cells import cells_of
from .stages import FreezeSchedule, release_stages


def restore(
    module: nn.Module,
    saved: Mapping[str, Any],
    schedule: FreezeSchedule | None,
    log: Callable[[str], object],
) -> None:
    """Load as much of a saved state as applies to the model, and report what that changes.

    With a schedule, call this while all its stages are unfrozen. The report then compares what the
    stages are able to train, before and after.
    """
    state = _adapted_to_model(module, checked_state(saved), log)
    before = _Frozen(module)
    load_freeze_state(module, state)
    if schedule is None:
        after = _Frozen(module)
    else:
        # `before` has all stages unfrozen, so measure `after` likewise, and then undo that.
        release_stages(schedule, module)
        after = _Frozen(module)
        load_freeze_state(module, state)

    released = before.frozen_only_here(after)
    newly_frozen = after.frozen_only_here(before)
    changes = []
    if released:
        changes.append(f"releases {listing(released)}")
    if newly_frozen:
        changes.append(f"freezes {listing(newly_frozen)}")
    if changes:
        log(f"The checkpoint's freeze state {', and '.join(changes)}")

    if released and schedule is not None:
        remedy = "To keep them frozen, pass them as exclude= along with the stages."
        if before.with_frozen_stats - after.with_frozen_stats:  # a `freeze_stats` was undone
            remedy += " Call freeze_stats in on_train_batch_start."
        warn(
            f"This program has frozen {listing(released)}, and no stage would release them. But "
            "the checkpoint's freeze state replaces the program's, so the stages can now train "
            f"them. {remedy}"
        )


class _Frozen:
    """What is frozen in a model at one moment, leaving aside temporary freezes."""

    def __init__(self, module: nn.Module) -> None:
        self.tree = Tree(module)
        self.params = {param for param in self.tree.params if not trains_outside_blocks(param)}

        #: For each parameter of which only some entries are frozen, those entries.
        self.entries = {}
        for param in self.tree.params:
            cells = cells_of(param)  # None if it is frozen whole or not at all
            if cells:
                self.entries[param] = cells.frozen

        self.held: set[nn.Module] = set()
        self.with_frozen_stats: set[nn.Module] = set()
        for part in self.tree.modules:
            hold = hold_of(part)  # our record of why it is kept in eval mode, if any
            if hold and hold.is_lasting:
                self.held.add(part)
            if hold and hold.has_frozen_stats:
                self.with_frozen_stats.add(part)

    def frozen_only_here(self, other: "_Frozen") -> list[str]:
        """The names of what is frozen here, wholly or in some entries, and not in `other`."""
        params = set(self.params)
        for param, entries in self.entries.items():
            if param not in other.entries or entries - other.entries[param]:  # more are frozen here
                params.add(param)
        params -= other.params

        # A module that is held because of those parameters needs no mention of its own.
        tree = self.tree
        held = self.held - other.held
        around_params = tree.with_ancestors(
            owner for owner, _, param in tree.slots if param in params
        )
        modules = held - tree.with_descendants(held & around_params)

        paths = Paths.of_tree(tree)
        named = [*paths.tensors().items(), *paths.modules().items()]
        return [name for name, part in named if part in params or part in modules]


def _adapted_to_model(
    module: nn.Module, saved: Mapping[str, Any], log: Callable[[str], object]
) -> dict[str, Any]:
    """The saved state where the model has the same parts, and the model's own state elsewhere.

    The trainer has loaded the weights by now, so it has accepted whatever differs.
    """
    tree = Tree(module)
    own = freeze_state(module)
    paths = Paths.of_tree(tree)

    param_states = dict(own["parameters"])
    new_params = {}
    for name, param in paths.tensors().items():
        if not can_train(param):  # its dtype allows no gradient
            continue
        # torch's pruning renames a parameter, and makes that permanent by renaming it back.
        aliases = [*paths.names_of(param), f"{name}_orig", name.removesuffix("_orig")]
        saved_names = [alias for alias in aliases if alias in saved["parameters"]]
        if saved_names:
            param_states[name] = saved["parameters"][saved_names[0]]
        else:
            new_params[name] = param
    if new_params:
        log(f"The checkpoint's freeze state lacks {listing(new_params)}, so they stay as they are")

    parts = paths.modules()
    new_modules = _modules_with_only(tree, set(new_params.values()))
    module_states = {}
    for name, part in parts.items():
        source = own if part in new_modules else saved  # the checkpoint knows nothing of new ones
        if name in source["modules"]:
            module_states[name] = source["modules"][name]

    state = {**saved, "parameters": param_states, "modules": module_states}
    return dict(_without_unknown_callers(state, parts))


def _modules_with_only(tree: Tree, params: set[nn.Parameter]) -> set[nn.Module]:
    """The modules that have some of these parameters and no others, and all below them."""
    with_any = tree.with_ancestors(owner for owner, _, _ in tree.slots)
    with_others = tree.with_ancestors(
        owner for owner, _, param in tree.slots if param not in params
    )
    return tree.with_descendants(with_any - with_others)


def _without_unknown_callers(data: Any, parts: Mapping[str, nn.Module]) -> Any:
    """Copy a freeze state, with None for each "by" that names no module among `parts`.

    "by" is the module that a freeze was called on. None stands for one outside the model.
    """
    if isinstance(data, list):
        return [_without_unknown_callers(item, parts) for item in data]
    if not isinstance(data, Mapping):
        return data
    copy = {key: _without_unknown_callers(item, parts) for key, item in data.items()}
    if isinstance(copy.get("by"), str) and copy["by"] not in parts:
        copy["by"] = None
    return copy
