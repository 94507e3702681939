"""Which freezes a call may undo.

A freeze that was called on a submodule is that submodule's own, so that a model can be unfrozen
without releasing its teacher::

    freeze(model.teacher)
    freeze(model)
    unfreeze(model)             # the teacher stays frozen
    unfreeze(model, "*")        # refused: "*" does not name the teacher
    unfreeze(model, "teacher")  # this does

From above, such a freeze is within reach only if a selector spells out the path of that submodule,
or the call has `partial=False`. For `train_only`, the same goes for the freeze of another model
that shares a layer with this one.

A *claim* is to a module what a freeze is to a parameter. The `by` of either is a *token*, which
stands for the module that the call was made on. A *piece* is a group of entries that stands in for
a parameter of which only some entries are frozen.
"""

import gc
from collections.abc import Container, Iterable, Sequence
from functools import cached_property
from typing import Any

from torch import nn

from .._errors import listing
from .._selectors import Match, Selection
from .._torch.tensors import is_quantised
from .._torch.tree import Tree
from .record import Claim, Freeze, Record, record_of
from .tokens import module_of, modules_by_token, token_of


class UndoScope:
    """Answers, for one call, whether it may undo a given freeze or claim."""

    def __init__(
        self,
        tree: Tree,
        selection: Selection,
        is_partial: bool = True,
        others: Container[object] = (),
    ) -> None:
        """`others` are the tokens of the other models whose freezes are to be left alone."""
        self.is_partial = is_partial
        self._tree = tree
        self._selection = selection
        self._others = others
        self._token = token_of(tree.root)

    def may_undo(self, entry: Freeze | Claim, target: object) -> bool:
        """Whether the call may undo this freeze or claim on `target`, a parameter or a module."""
        if not self.is_partial:
            return True
        if entry.by in self._others:  # it was called on another model that shares `target`
            return target in self._picked_by_name
        if entry.by in self._submodules:
            return entry.by in self._named_on_the_way.get(target, ())
        return True  # it was called on this module, or on one above it

    def position_to_undo(self, stack: Sequence[Freeze | Claim], target: object) -> int | None:
        """The position in `target`'s stack of the entry that `unfreeze` should undo, or None.

        That is the latest one that was called on this module, or else the latest within reach.
        """
        latest_other = None
        position = len(stack)
        while position:  # this is faster than a `range`, and runs for each parameter
            position -= 1
            if stack[position].by is self._token:
                return position
            if latest_other is None and self.may_undo(stack[position], target):
                latest_other = position
        return latest_other

    @cached_property
    def _submodules(self) -> dict[object, nn.Module]:
        """The submodules on which a freeze was called, by token."""
        return modules_by_token(self._tree.modules[1:])

    @cached_property
    def _named_on_the_way(self) -> dict[object, set[object]]:
        """For each selected object, the tokens of the submodules that its selector spells out."""
        paths = self._selection.paths
        named: dict[object, set[object]] = {}
        for match in self._matches_by_name():
            for hit in match.hits:
                # `hit` is the position of a matched path, and `lineage` adds its ancestors. One is
                # spelled out if its name ends before the first wildcard, as "a" does in "a.*".
                lineage = paths.up_to_root(hit)
                spelled_out = [i for i in lineage if len(paths.names[i]) <= match.literal_length]
                owners = modules_by_token(paths.objects[i] for i in spelled_out)
                if not owners:
                    continue
                for target in paths.objects[hit : paths.ends[hit]]:  # the hit and all under it
                    for piece in self._selection.pieces_of(target, match):
                        named.setdefault(piece, set()).update(owners)
        return named

    @cached_property
    def _picked_by_name(self) -> set[object]:
        return set(self._selection.reached_by(self._matches_by_name()))

    def _matches_by_name(self) -> list[Match]:
        """Those of the selectors that begin with a name, and not with a wildcard or a class."""
        return [match for match in self._selection.included if match.literal_length]

    def why_not(self, records: dict[nn.Parameter, Record], function: str) -> str:
        """Why a call of `function` cannot make these parameters train, and what would."""
        params = [self._selection.whole_of(piece) for piece in records]
        # With `partial=False` every freeze is within reach, so only the tensors can be the cause.
        if not self.is_partial or (params and all(map(is_quantised, params))):
            return (
                f"{listing(self._names(records))} cannot take a gradient, because they are "
                "quantised, hold integers or were made under inference mode. Select other "
                "parameters."
            )

        out_of_reach = set()
        for param, record in records.items():
            out_of_reach |= {f.by for f in record.freezes if not self.may_undo(f, param)}
        names = self._names(part for by, part in self._submodules.items() if by in out_of_reach)
        if names:
            return (
                f"freeze() was called on {listing(names)} directly, and such a freeze is left "
                f"alone unless it is named. Write {function}({names[0]!r}), or "
                f"{function}(..., partial=False)."
            )
        if any(by in self._others for by in out_of_reach):
            return "another model has frozen it too. Name it, or pass partial=False."

        off = [param for param, record in records.items() if not record.trains_once_unfrozen(param)]
        if off:
            return (
                f"{listing(self._names(off))} had requires_grad switched off by hand, not by "
                f"freeze(). Use {function}(..., partial=False) to switch it on."
            )
        if any(record.blocks for record in records.values()):
            return "only an as_frozen() block freezes this selection, and it ends with its `with`."
        return (
            "nothing in this selection is frozen. To make it trainable whatever its state, pass "
            "partial=False. To end freeze_stats(), call unfreeze_stats()."
        )

    def _names(self, parts: Iterable[Any]) -> list[str]:
        """Their paths. Several pieces of one parameter give its path once."""
        selection = self._selection
        names = [selection.paths.name_of(selection.whole_of(part)) for part in parts]
        return list(dict.fromkeys(names))


def other_models(tree: Tree) -> set[object]:
    """The tokens of the other models that have frozen a part of this one and do not contain it."""
    callers: set[object] = set()
    for param in tree.params:
        record = record_of(param)
        if record is not None:
            callers.update(freeze.by for freeze in record.freezes)
    outside = callers - modules_by_token(tree.modules).keys()
    others = {by for by in outside if _lies_beside(by, tree)}
    if others:
        # A model that was only taken apart for its layers is garbage, but a held module is a
        # reference cycle, so it may still be waiting for the collector.
        gc.collect()
    return {by for by in others if module_of(by) is not None}


def _lies_beside(by: object, tree: Tree) -> bool:
    """Whether the module of this token still exists, and does not contain the tree."""
    module = module_of(by)
    return module is not None and tree.root not in Tree(module).parents
