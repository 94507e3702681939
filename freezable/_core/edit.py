"""The steps that every lasting call shares.

A call is *lasting* if its effect stays until a later call, unlike `with as_frozen()`. Each
parameter has a *record*, with a stack of freezes. Each module has a *hold*, which can keep it in
eval mode, with a stack of *claims*: one for each call that has selected the module.

`freeze`, `unfreeze` and `train_only` differ only in what they push on the stacks or take off them.
An `Edit` does the rest: it finds the records and holds, notes how to roll them back, and at the end
brings the modes and the listeners into line. Inside a function with `@transaction`::

    with LOCK:
        edit = Edit(tree, selection)
        ...  # change edit.records and edit.holds
        edit.finish()
"""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import nn

from .._selectors import Selection
from .._torch.extension_points import extension_point
from .._torch.tree import Tree
from .arguments import Target
from .eval_mode.guard import ensure_holds
from .eval_mode.hold import is_held
from .eval_mode.rules import Claims
from .eval_mode.update import save_modes, update_after_call
from .grad_map import attach_or_detach_maps, require_records
from .listeners import Change, notify
from .pitfalls import watch_replacements
from .record import Claim, Freeze, Recorded, save_records
from .tokens import token_of
from .transaction import LOCK, defer, on_rollback


class Edit:
    """What one lasting call does to a tree. A rollback also restores flags, gradients and modes."""

    def __init__(
        self, tree: Tree, selection: Selection | None = None, eval: bool | Selection | None = None
    ) -> None:
        """`selection` and `eval` are the call's. They are needed only for `cut_into_pieces`."""
        self.tree = tree
        #: Stands for the module of this call. The call's freezes and claims have it as their `by`.
        self.root_token = token_of(tree.root)
        self.recorded = require_records(tree)
        self.records = {param: record for _, param, record in self.recorded}
        self.holds = ensure_holds(tree)
        #: The claims that this call has taken off each module.
        self._removed_claims: Claims = {}

        on_rollback(_after_rollback, tree, self.recorded)
        save_modes(tree, self.recorded, self.holds)
        self._flags_before = save_records(self.recorded)

        self._join_pieces: Callable[[], None] | None = None
        if selection is not None and self._concerns_entries(selection):
            selections = [one for one in (selection, eval) if isinstance(one, Selection)]
            self._join_pieces = cut_into_pieces(self, selections)

    def _concerns_entries(self, selection: Selection) -> bool:
        """Whether the call picks only some entries of a parameter, or one is partly frozen."""
        return bool(selection.indexed) or any(
            record.entry_freezes for _, _, record in self.recorded
        )

    def push(self, target: Target, site: tuple[str, int] | None) -> None:
        """Put a freeze on each of the target's parameters, and a claim on each of its modules.

        `site` is the file and line of the user's call, for the warning about repeated freezes.
        """
        watch_replacements()  # to warn later of a layer that has replaced a frozen one
        # All parameters share these two, which is faster than making one for each.
        freeze_for = {
            flag: Freeze(self.root_token, target.eval, flag, site) for flag in (False, True)
        }
        for param in target.params:
            record = self.records[param]
            record.push(param, freeze_for[record.trains_outside_blocks(param)])
        for module, claim in target.claims(self.root_token):
            self.holds[module].claims += claim

    def keep_claims(self, module: nn.Module, kept: tuple[Claim, ...]) -> None:
        """Leave only the claims `kept` on a module, and note which were removed."""
        hold = self.holds[module]
        if len(kept) == len(hold.claims):
            return
        removed = hold.claims
        if kept:
            removed = tuple(Counter(hold.claims) - Counter(kept))
        self._removed_claims[module] = removed
        hold.claims = kept

    def user_chose_eval_mode(self) -> bool:
        """Whether the module of this call is in eval mode because the user has put it there."""
        root = self.tree.root
        # A wrapper such as ultralytics' YOLO has no mode, and reports that of the model inside it.
        has_mode = "training" in vars(root) or isinstance(root, torch.jit.ScriptModule)
        return has_mode and not root.training and not is_held(root)

    def finish(self, *, release_into_eval: bool = False) -> None:
        """Begin and end holds as the stacks now require, and tell the listeners.

        With `release_into_eval`, a module whose hold ends stays in eval mode.
        """
        if self._join_pieces is not None:
            self._join_pieces()
        attach_or_detach_maps(
            self.tree, self.recorded
        )  # so that copies and pickles get the new freezes
        update_after_call(
            self.tree, self.recorded, self.holds, self._removed_claims, release_into_eval
        )
        defer(notify, Change(self.tree, self.recorded, self._flags_before))


@extension_point
def cut_into_pieces(edit: Edit, selections: Sequence[Selection]) -> Callable[[], None] | None:
    """Let a call treat a parameter of which only some entries are frozen as several parameters.

    Each of those is a *piece*: a group of entries that the call treats alike. `_training.entries`
    answers this. The pieces take the parameter's place in `edit.records` and in the selections. The
    function that is returned joins them again.
    """
    return None


def _after_rollback(tree: Tree, recorded: Recorded) -> None:
    """Bring the modules' maps of records and the listeners into line with the restored state."""
    with LOCK:
        attach_or_detach_maps(tree, recorded)
    defer(notify, Change(tree, recorded))
