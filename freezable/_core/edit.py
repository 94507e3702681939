"""Editing the freezes and claims under a module, and then bringing all else into line."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from torch import nn

from .._errors import check_type, warn
from .._selectors import Selection, parse
from .._torch.paths import Paths
from .._torch.tensors import sharing_memory
from .._torch.tree import Tree
from .eval_mode.guard import holds_of
from .eval_mode.rules import Claims
from .eval_mode.update import save_modes, update_after_call
from .grad_map import require_records, store_maps
from .listeners import Change, listener, notify
from .record import Claim, Freeze, Recorded, lasting_flags, save_records
from .replacements import watch_replacements
from .tokens import token
from .transaction import LOCK, afterwards, on_rollback


class Cutter(Protocol):
    """How the verbs come to edit the entries of a parameter, as `_entries` implements it."""

    def __call__(self, edit: "Edit", selections: Sequence[Selection]) -> Callable[[], None]:
        """Replace each parameter whose entries differ by several that the verbs treat as usual.

        They take its place in `edit.records` and in the selections. The function that is returned
        writes what has happened to them into the parameter's own record.
        """


_cutters: list[Cutter] = []


def cuts_entries(cutter: Cutter) -> Cutter:
    _cutters.append(cutter)
    return cutter


class Edit:
    """What one lasting call does to a tree.

    Make it inside a transaction and under the lock, change `records` and `holds`, and call
    `finish`. A rollback restores all of them, with flags, gradients and modes.
    """

    def __init__(self, tree: Tree, *selections: Selection) -> None:
        self.tree, self.token = tree, token(tree.root)
        self.recorded = recorded = require_records(tree)
        self.records = {param: record for _, param, record in recorded}
        self.holds = holds_of(tree)
        self._lost: Claims = {}
        on_rollback(_after_rollback, tree, recorded)
        save_modes(tree, recorded, self.holds)
        self._before = save_records(recorded)
        self._joins = []
        if selections and (selections[0].indexed or any(r.entries for _, _, r in recorded)):
            self._joins = [cut(self, selections) for cut in _cutters]

    def push(self, target: "Target", site: tuple[str, int] | None) -> None:
        """Put a freeze on each of its parameters, and a claim on each of its modules."""
        watch_replacements()
        by_flag = [Freeze(self.token, target.eval, flag, site) for flag in (False, True)]
        for param in target.params:
            record = self.records[param]
            record.push(param, by_flag[record.lasting_flag(param)])
        for module, claim in target.claims(self.token):
            self.holds[module].claims += claim

    def keep_claims(self, module: nn.Module, kept: tuple[Claim, ...]) -> None:
        """Take a module's other claims off."""
        hold = self.holds[module]
        if len(kept) < len(hold.claims):
            lost = tuple(Counter(hold.claims) - Counter(kept)) if kept else hold.claims
            self._lost[module], hold.claims = lost, kept

    def finish(self, *, release_into_eval: bool = False) -> None:
        """With `release_into_eval`, a module whose hold ends stays in eval mode."""
        for join in self._joins:
            join()
        store_maps(self.tree, self.recorded)
        update_after_call(self.tree, self.recorded, self.holds, self._lost, release_into_eval)
        afterwards(notify, Change(self.tree, self.recorded, self._before))


def _after_rollback(tree: Tree, recorded: Recorded) -> None:
    with LOCK:
        store_maps(tree, recorded)
    afterwards(notify, Change(tree, recorded))


@listener
def _warn_of_overlaps(change: Change) -> None:
    """Warn when a call leaves a frozen parameter in the memory of one that trains."""
    if not change.before:
        return
    now = lasting_flags(change.recorded)
    if now == change.before or len(set(now)) < 2:
        return
    flags = {param: flag for (_, param, _), flag in zip(change.recorded, now)}
    switched = change.switched()
    for pair in sharing_memory(flags):
        if flags[pair[0]] != flags[pair[1]] and any(param in switched for param in pair):
            names = [Paths.of_tree(change.tree).name_of(param) for param in pair]
            frozen, other = names[::-1] if flags[pair[0]] else names
            return warn(
                f"{frozen!r} is frozen, but shares memory with {other!r}, which trains and will "
                "move it. Freeze both, or give it memory of its own with p.data = p.data.clone()."
            )


class Target(NamedTuple):
    """What a call freezes with one value of `eval`."""

    params: list[nn.Parameter]
    modules: list[nn.Module]
    #: What a selector hit itself, not as part of a subtree.
    direct: set[Any]
    eval: bool | None

    def claims(self, by: object) -> Iterator[tuple[nn.Module, tuple[Claim]]]:
        """Each module, with the claim to add to its stack."""
        by_directness = [(Claim(by, self.eval, direct),) for direct in (False, True)]
        return zip(self.modules, [by_directness[m in self.direct] for m in self.modules])


def parse_eval(eval: object) -> bool | list[Any] | None:
    if eval is None:
        return None
    if isinstance(eval, (int, float)):
        check_type("eval", eval, bool)
        return bool(eval)
    return parse(eval)


def split_by_eval(
    tree: Tree,
    params: list[nn.Parameter],
    modules: list[nn.Module],
    direct: set[Any],
    eval: bool | Selection | None,
) -> list[Target]:
    if not isinstance(eval, Selection):
        return [Target(params, modules, direct, eval)]
    held = eval.among(modules)
    rest = [p for p in params if p not in eval], [m for m in modules if m not in eval]
    return [
        Target(eval.among(params), held, {*direct, *eval.direct(tree.root)}, True),
        Target(rest[0], rest[1], direct, False),
    ]
