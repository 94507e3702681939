"""Telling the user when what a stage picks does not come to train."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from torch import nn

from .._entries import frozen_entries
from .._errors import listing, warn_once
from .._model._digest import digest
from .._model._paths import Paths
from .._model._tensors import size
from .._model._tree import Tree
from .._select import Selection
from .._state._record import can_train, lasting_flag, record_of

_OWN_FREEZE = "frozen by a call on a submodule that no stage names"
_BY_HAND = "switched off by hand"
_ENTRIES = "entries that no stage releases"
_INTEGERS = "integers, which take no gradient"


def warn_of_idle_stages(
    schedule: object, module: nn.Module, stages: Mapping[int, list[Any]], exclude: list[Any]
) -> None:
    """Warn of stages that add only what stays frozen. All but the first must be released now."""
    paths = Paths.of_tree(Tree(module))
    picks = {position: _picks(paths, stages[position], exclude) for position in stages}
    idle = {}
    for before, position in pairwise(picks):
        added = [p for p, how in picks[position].items() if picks[before].get(p) != how]
        if added and not any(map(lasting_flag, added)):
            idle[position] = added
    if idle:
        position, *later = idle
        also = f" The same goes for {listing(later)}." if later else ""
        message = (
            f"The stage at {position} picks more than the one before it, but releases nothing "
            f"more. Of what it adds, {_reasons(paths, idle[position])}.{also} To train what a "
            "stage picks whatever had stopped it, pass partial=False. Otherwise remove the stage."
        )
        warn_once([schedule, paths.objects[0]], "idle stage", message)


def why_frozen(module: nn.Module, stage: list[Any], exclude: list[Any]) -> str:
    """How many of the parameters that the stage in force picks are frozen, and why, if any are."""
    paths = Paths.of_tree(Tree(module))
    picks = _picks(paths, stage, exclude).items()
    frozen = [p for p, how in picks if not lasting_flag(p) or (not how and frozen_entries(p))]
    reasons = _reasons(paths, frozen)
    return reasons and f"{_count(frozen):,} of those that the stage picks stay frozen: {reasons}"


def _picks(paths: Paths, stage: list[Any], exclude: list[Any]) -> dict[nn.Parameter, list[object]]:
    """What a stage picks. With each parameter come the indexes that include or exclude entries."""
    selection = Selection(paths, [stage], exclude, entries=True, quiet=True)
    allowed = Selection(paths, (), exclude, entries=True, quiet=True)
    picks: dict[nn.Parameter, list[object]] = {p: [] for p in selection.tensors().values()}
    for found in selection.indexed:
        is_included = any(found is other for other in selection.included)
        for param in (paths.objects[hit] for hit in found.hits):
            if param in picks or (is_included and param in allowed):
                picks.setdefault(param, []).append(digest(found.index))
    return picks


def _reasons(paths: Paths, frozen: list[nn.Parameter]) -> str:
    groups: dict[str, list[nn.Parameter]] = {}
    for param in frozen:
        groups.setdefault(_reason(param), []).append(param)
    return "; ".join(
        f"{_count(params):,} are {reason} ({listing(map(paths.name_of, params), 3)})"
        for reason, params in groups.items()
    )


def _count(frozen: list[nn.Parameter]) -> int:
    return sum(frozen_entries(param) if lasting_flag(param) else size(param) for param in frozen)


def _reason(param: nn.Parameter) -> str:
    if lasting_flag(param):
        return _ENTRIES
    if not can_train(param):
        return _INTEGERS
    record = record_of(param)
    return _OWN_FREEZE if record and record.unfrozen_flag(param) else _BY_HAND
