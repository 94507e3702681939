"""Which freezes a call may undo.

A freeze that was called on a submodule is that submodule's own. From above it is out of reach,
unless a selector spells out the path of that submodule, or the call has `partial=False`. For
`train_only`, the same goes for the freeze of another model that shares a layer with this one.
"""

import gc
from collections.abc import Container, Sequence
from functools import cached_property
from typing import Any

from torch import nn

from .._errors import listing
from .._selectors import Selection
from .._torch.tensors import is_quantised
from .._torch.tree import Tree
from .record import Claim, Freeze, Record, record_of
from .tokens import token, tokens


class Reach:
    def __init__(
        self,
        tree: Tree,
        selection: Selection,
        is_partial: bool = True,
        others: Container[object] = (),
    ) -> None:
        """`others` are the tokens of the other models whose freezes are to be left alone."""
        self.others = others
        self._tree, self._selection, self._token = tree, selection, token(tree.root)
        self.is_partial = is_partial

    @cached_property
    def _submodules(self) -> dict[object, nn.Module]:
        """Those that have freezes of their own, by token."""
        return tokens(self._tree.modules[1:])

    @cached_property
    def _named(self) -> dict[object, set[object]]:
        """For each selected object, the tokens of the submodules named on the way to it."""
        named: dict[object, set[object]] = {}
        for found in self._selection.included:
            paths, length = self._selection.paths, found.literal_length
            for hit in found.hits if length else ():
                spelled_out = (i for i in paths.lineage(hit) if len(paths.names[i]) <= length)
                if owners := tokens(paths.objects[i] for i in spelled_out):
                    for target in paths.objects[hit : paths.ends[hit]]:
                        for part in self._selection.pieces_of(target, found):
                            named.setdefault(part, set()).update(owners)
        return named

    @cached_property
    def _spelled_out(self) -> set[object]:
        """What is picked by a selector that begins with a name."""
        selection = self._selection
        return set(selection.reached_by([one for one in selection.included if one.literal_length]))

    def may_undo(self, entry: Freeze | Claim, target: object) -> bool:
        if self.is_partial and entry.by in self.others:
            return target in self._spelled_out
        if not self.is_partial or entry.by not in self._submodules:
            return True
        return entry.by in self._named.get(target, ())

    def next_undo(self, stack: Sequence[Freeze | Claim], target: object) -> int | None:
        """The latest entry that is this module's own, else the latest other one within reach."""
        other, position = None, len(stack)
        while position:
            position -= 1
            if stack[position].by is self._token:
                return position
            if other is None and self.may_undo(stack[position], target):
                other = position
        return other

    def why_not(self, records: dict[nn.Parameter, Record], function: str) -> str:
        """Why a call cannot make these parameters train, and what would."""

        def name_of(entry: object) -> str:
            return self._selection.paths.name_of(self._selection.whole_of(entry))

        wholes = list(map(self._selection.whole_of, records))
        if not self.is_partial or (wholes and all(map(is_quantised, wholes))):
            names = list(dict.fromkeys(map(name_of, records)))
            return (
                f"{listing(names)} cannot take a gradient, because they are quantised, hold "
                "integers or were made under inference mode. Select other parameters."
            )
        owners = {f.by for p, r in records.items() for f in r.freezes if not self.may_undo(f, p)}
        if names := [name_of(part) for owner, part in self._submodules.items() if owner in owners]:
            return (
                f"freeze() was called on {listing(names)} directly, and such a freeze is left "
                f"alone unless it is named. Write {function}({names[0]!r}), or "
                f"{function}(..., partial=False)."
            )
        if any(owner in self.others for owner in owners):
            return "another model has frozen it too. Name it, or pass partial=False."
        if off := [param for param, record in records.items() if not record.unfrozen_flag(param)]:
            names = list(dict.fromkeys(map(name_of, off)))
            return (
                f"{listing(names)} had requires_grad switched off by hand, not by "
                f"freeze(). Use {function}(..., partial=False) to switch it on."
            )
        if any(record.blocks for record in records.values()):
            return "only an as_frozen() block freezes this selection, and it ends with its `with`."
        return (
            "nothing in this selection is frozen. To make it trainable whatever its state, pass "
            "partial=False. To end freeze_stats(), call unfreeze_stats()."
        )


def other_models(tree: Tree) -> set[object]:
    """The tokens of the models that have frozen a part of this one, and lie beside it."""
    records = filter(None, map(record_of, tree.params))
    callers: set[Any] = {freeze.by for record in records for freeze in record.freezes}
    others = {by for by in callers - tokens(tree.modules).keys() if _lies_beside(by, tree)}
    if others:
        gc.collect()  # one that was only taken apart for its layers may await the collector
    return {by for by in others if by.module() is not None}


def _lies_beside(by: Any, tree: Tree) -> bool:
    module = by.module() if hasattr(by, "module") else None
    return module is not None and tree.root not in Tree(module).parents
