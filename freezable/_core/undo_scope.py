"""Which freezes a call may undo.

A freeze that was called on a submodule is that submodule's own, so that a model can be unfrozen
without releasing its teacher::

    freeze(model.teacher)
    freeze(model)
    unfreeze(model)             # the teacher stays frozen
    unfreeze(model, "*")        # refused: "*" does not name the teacher
    unfreeze(model, "teacher")  # this does

A call from above may undo such a freeze only if a selector spells out the path of that submodule,
or the call has `partial=False`. `train_only` also leaves alone the freeze of another model that
shares a layer with this one, unless a selector that begins with a name covers that layer.

A *claim* is to a module what a freeze is to a parameter. The `by` of either is a *token*, which
stands for the module that the call was made on. A *piece* is a group of entries that stands in for
a parameter of which only some entries are frozen.
"""

import gc
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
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
    """Answers, for one call, whether it may undo a given freeze or claim.

    The *root* is the module that the call was made on, such as `model` in `unfreeze(model, "a")`.
    """

    def __init__(
        self,
        tree: Tree,
        selection: Selection,
        *,
        undoes_everything: bool = False,
        other_models: Container[object] = (),
    ) -> None:
        #: Whether the call has `partial=False`.
        self.undoes_everything = undoes_everything
        self._tree = tree
        self._selection = selection
        #: The tokens of the other models whose freezes are to be left alone.
        self._other_models = other_models
        self._root_token = token_of(tree.root)

    def may_undo(self, freeze: Freeze | Claim, target: object) -> bool:
        """Whether the call may undo this freeze or claim on `target`, a parameter or a module."""
        if self.undoes_everything:
            return True
        if freeze.by in self._other_models:  # made on another model that shares `target`
            # That model has no path here for a selector to spell out. So it is enough that a
            # selector which begins with a name, such as "encoder.*", covers `target`.
            return target in self._selected_by_name
        if freeze.by in self._submodules:  # made on a submodule, which a selector must spell out
            return freeze.by in self._spelled_out_for.get(target, ())
        return True  # made on the root, or on a module that contains the root

    def position_to_undo(self, stack: Sequence[Freeze | Claim], target: object) -> int | None:
        """The position in `target`'s stack of the freeze or claim that `unfreeze` undoes, or None.

        `stack` has the oldest first. We pick the latest one that was made on the root. If there is
        none, we pick the latest one that `may_undo` allows.
        """
        latest_other = None
        position = len(stack)
        while position:  # this is faster than a `range`, and runs for each parameter
            position -= 1
            if stack[position].by is self._root_token:
                return position
            if latest_other is None and self.may_undo(stack[position], target):
                latest_other = position
        return latest_other

    @cached_property
    def _submodules(self) -> dict[object, nn.Module]:
        """The submodules on which a freeze was called, by token."""
        return modules_by_token(self._tree.modules[1:])

    @cached_property
    def _spelled_out_for(self) -> dict[object, set[object]]:
        """Map each selected module or parameter to the tokens that its selectors spell out.

        With "teacher.*", everything under `teacher` maps to a set with the token of `teacher`. The
        call may then undo what `freeze(model.teacher)` did to those modules and parameters.
        """
        spelled_out_for: dict[object, set[object]] = {}
        for match in self._matches_by_name():  # a match is the result of one selector
            for hit in match.hits:  # a hit is a matched path, as an index into `selection.paths`
                tokens = self._spelled_out_tokens(match, hit)
                if tokens:
                    for target in self._selected_under(hit, match):
                        spelled_out_for.setdefault(target, set()).update(tokens)
        return spelled_out_for

    def _selected_under(self, hit: int, match: Match) -> Iterator[object]:
        """The modules and parameters at and under a matched path.

        `pieces_of` turns a partly frozen parameter into those of its pieces that `match` picks. It
        passes a module or any other parameter on as it is.
        """
        paths = self._selection.paths
        for i in paths.subtree(hit):
            yield from self._selection.pieces_of(paths.objects[i], match)

    def _spelled_out_tokens(self, match: Match, hit: int) -> set[object]:
        """The tokens of the modules that the selector spells out, at or above a matched path.

        A selector spells out a module if the module's whole path comes before the first wildcard.
        So if "a.b.*" matches "a.b.c", it spells out "a" and "a.b", but not "a.b.c".
        """
        paths = self._selection.paths
        characters_before_wildcard = match.literal_length
        spelled_out = [
            paths.objects[i]
            for i in paths.up_to_root(hit)
            if len(paths.names[i]) <= characters_before_wildcard
        ]
        return set(modules_by_token(spelled_out).keys())

    @cached_property
    def _selected_by_name(self) -> set[object]:
        return set(self._selection.reached_by(self._matches_by_name()))

    def _matches_by_name(self) -> list[Match]:
        """Those of the selectors that begin with a name, and not with a wildcard or a class."""
        return [match for match in self._selection.included if match.literal_length]

    def why_cannot_train(self, records: dict[nn.Parameter, Record], function: str) -> str:
        """Explain, for an error message, why the call cannot make the selected parameters train.

        `train_only` asks this when none of them would train, and `unfreeze` when it has nothing to
        undo. `function` is the name of the one that asks. `records` maps each selected parameter to
        its record of freezes. The result gives the first cause that applies, and its remedy.
        """
        # A call with `partial=False` undoes every freeze. If the parameters still do not train,
        # they must be tensors that cannot take a gradient.
        if self.undoes_everything or self._are_all_quantised(records):
            return (
                f"{listing(self._names(records))} cannot take a gradient, because they are "
                "quantised, hold integers or were made under inference mode. Select other "
                "parameters."
            )

        tokens = self._tokens_of_freezes_that_stay(records)
        names = self._names(module for token, module in self._submodules.items() if token in tokens)
        if names:
            return (
                f"freeze() was called on {listing(names)} directly, and such a freeze is left "
                f"alone unless it is named. Write {function}({names[0]!r}), or "
                f"{function}(..., partial=False)."
            )
        if any(token in self._other_models for token in tokens):
            return "another model has frozen it too. Name it, or pass partial=False."

        # These would have `requires_grad=False` even if all their freezes were undone.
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

    def _are_all_quantised(self, params: Collection[nn.Parameter]) -> bool:
        wholes = [self._selection.whole_of(param) for param in params]  # some may be pieces
        return bool(wholes) and all(map(is_quantised, wholes))

    def _tokens_of_freezes_that_stay(self, records: dict[nn.Parameter, Record]) -> set[object]:
        return {
            freeze.by
            for param, record in records.items()
            for freeze in record.freezes
            if not self.may_undo(freeze, param)
        }

    def _names(self, parts: Iterable[Any]) -> list[str]:
        """Their paths. Several pieces of one parameter give its path once."""
        return list(dict.fromkeys(map(self._selection.name_of, parts)))


def tokens_of_other_models(tree: Tree) -> set[object]:
    """The tokens of the other models that have frozen a part of this one and do not contain it."""
    tokens: set[object] = set()
    for param in tree.params:
        record = record_of(param)
        if record is not None:
            tokens.update(freeze.by for freeze in record.freezes)
    outside = tokens - modules_by_token(tree.modules).keys()
    return _without_garbage({token for token in outside if _lies_beside(token, tree)})


def _lies_beside(token: object, tree: Tree) -> bool:
    """Whether the module of this token still exists, and does not contain the tree."""
    module = module_of(token)
    return module is not None and tree.root not in set(Tree(module).modules)


def _without_garbage(tokens: set[object]) -> set[object]:
    """Those of the tokens whose modules the program can still reach.

    A user may freeze a model, take some of its layers, and drop it. It then lingers until the
    garbage collector runs, because a frozen module refers to itself.
    """
    if tokens:
        gc.collect()
    return {token for token in tokens if module_of(token) is not None}
