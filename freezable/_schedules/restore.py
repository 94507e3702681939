"""Restoring the freeze state of a checkpoint over the freezes that the program has made."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from .._checkpoints.freeze_state import checked_state, freeze_state, load_freeze_state
from .._core.eval_mode.hold import hold_of
from .._core.record import can_train, lasting_flag
from .._errors import listing, warn
from .._torch.paths import Paths
from .._torch.tree import Tree
from .._training.entries.cells import cells_of
from .stages import FreezeSchedule, release


def restore(
    module: nn.Module,
    saved: Mapping[str, Any],
    schedule: FreezeSchedule | None,
    log: Callable[[str], object],
) -> None:
    """Load as much of a state as fits the model, and report how that changes what trains.

    With a schedule, which must be released now, it compares what the stages are able to train.
    """
    state, before = _fitted(module, checked_state(saved), log), _Frozen(module)
    load_freeze_state(module, state)
    if schedule is None:
        after = _Frozen(module)
    else:
        release(schedule, module)
        after = _Frozen(module)
        load_freeze_state(module, state)
    released = before.beyond(after)
    changes = {"releases": released, "freezes": after.beyond(before)}
    if found := [f"{verb} {listing(names)}" for verb, names in changes.items() if names]:
        log(f"The checkpoint's freeze state {', and '.join(found)}")
    if released and schedule is not None:
        remedy = "To keep them frozen, pass them as exclude= along with the stages."
        if before.stats - after.stats:
            remedy += " Call freeze_stats in on_train_batch_start."
        warn(
            f"This program has frozen {listing(released)}, and no stage would release them. But "
            "the checkpoint's freeze state replaces the program's, so the stages can now train "
            f"them. {remedy}"
        )


class _Frozen:
    """What is frozen in a model at one moment."""

    def __init__(self, module: nn.Module) -> None:
        self.tree = Tree(module)
        params = self.tree.params
        self.off = {param for param in params if not lasting_flag(param)}
        self.entries = {param: cells.frozen for param in params if (cells := cells_of(param))}
        holds = {part: hold for part in self.tree.modules if (hold := hold_of(part))}
        self.held = {part for part, hold in holds.items() if hold.is_lasting}
        self.stats = {part for part, hold in holds.items() if hold.keeps_statistics}

    def beyond(self, other: "_Frozen") -> list[str]:
        """The names of what is frozen here, wholly or in some entries, and free in `other`."""
        params = self.off | {
            param
            for param, entries in self.entries.items()
            if param not in other.entries or entries - other.entries[param]
        }
        params -= other.off
        # A module that is held because of those parameters needs no mention of its own.
        tree, held = self.tree, self.held - other.held
        explained = held & tree.above(owner for owner, _, param in tree.slots if param in params)
        modules = held - tree.below(explained)
        paths = Paths.of_tree(tree)
        named = [*paths.tensors().items(), *paths.modules().items()]
        return [name for name, part in named if part in params or part in modules]


def _fitted(
    module: nn.Module, saved: Mapping[str, Any], log: Callable[[str], object]
) -> dict[str, Any]:
    """The saved state where the model has the same parts, and the model's own state elsewhere.

    The trainer has loaded the weights by now, so it has accepted whatever differs.
    """
    tree, own = Tree(module), freeze_state(module)
    paths = Paths.of_tree(tree)
    parts, known = paths.modules(), {}
    for name, param in paths.tensors().items():
        # torch's pruning renames a parameter, and makes that permanent by renaming it back.
        aliases = [*paths.names_of(param), f"{name}_orig", name.removesuffix("_orig")]
        entries = [saved["parameters"][a] for a in aliases if a in saved["parameters"]]
        if entries and can_train(param):
            known[name] = entries[0]
    new = [name for name, p in paths.tensors().items() if name not in known and can_train(p)]
    if new:
        log(f"The checkpoint's freeze state lacks {listing(new)}, so they stay as they are")
    lacking = set(map(paths.tensors().get, new))
    old_modules = tree.above(owner for owner, _, param in tree.slots if param not in lacking)
    new_modules = tree.below(tree.above(owner for owner, _, _ in tree.slots) - old_modules)
    modules = {
        name: source[name]
        for name, part in parts.items()
        if name in (source := (own if part in new_modules else saved)["modules"])
    }
    state = {**saved, "parameters": own["parameters"] | known, "modules": modules}
    return dict(_with_owners_among(parts, state))


def _with_owners_among(parts: Mapping[str, nn.Module], data: Any) -> Any:
    """A copy in which a freeze counts as made from outside if the model lacks its maker."""
    if isinstance(data, list):
        return [_with_owners_among(parts, item) for item in data]
    if not isinstance(data, Mapping):
        return data
    copy = {key: _with_owners_among(parts, item) for key, item in data.items()}
    if isinstance(copy.get("by"), str) and copy["by"] not in parts:
        copy["by"] = None
    return copy
