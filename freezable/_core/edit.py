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
        edit.update_modes_and_notify()
"""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from .._selectors import Selection
from .._torch.extension_points import extension_point
from .._torch.tree import Tree
from .arguments import Target
from .eval_mode.guard import ensure_holds
from .eval_mode.hold import is_held
from .eval_mode.rollback import restore_modes_on_rollback
from .eval_mode.rules import Claims
from .eval_mode.update import update_after_lasting_call
from .grad_map import attach_only_maps_in_use, ensure_records
from .listeners import Change, notify
from .pitfalls import watch_replacements
from .record import (
    Freeze,
    Recorded,
    flags_outside_as_frozen,
    restore_records_on_rollback,
)
from .tokens import token_of
from .transaction import LOCK, defer, on_rollback


class Edit:
    """What one lasting call does to a tree. A rollback also restores flags, gradients and modes."""

    def __init__(
        self, tree: Tree, selection: Selection | None = None, eval: bool | Selection | None = None
    ) -> None:
        """Give each parameter a record and each module a hold, and note how to roll them back.

        A parameter that is selected or frozen only in part, as by "weight[:10]", is cut into pieces
        that each act as a parameter. `selection` and `eval` are the call's parsed arguments, and
        `selection` decides where to cut. The pieces take the parameter's place in `self.records`,
        in `selection`, and in `eval` if that is a selection too.
        """
        self.tree = tree
        #: Stands for the module of this call. The call's freezes and claims have it as their `by`.
        self.root_token = token_of(tree.root)
        #: For each place where a parameter is registered: the owner, the parameter and its record.
        self._recorded = ensure_records(tree)
        self.records = {param: record for _, param, record in self._recorded}
        self.holds = ensure_holds(tree)
        #: The claims that this call has taken off each module.
        self._ended_claims: Claims = {}
        #: Each parameter's `requires_grad` before this call, ignoring any open `with as_frozen()`.
        self._flags_before = flags_outside_as_frozen(self._recorded)
        self._prepare_rollback()

        #: Set if `records` has pieces in place of some parameters. It puts those together again.
        self._join_pieces: Callable[[], None] | None = None
        if selection is not None and self._involves_parts_of_parameters(selection):
            selections = [one for one in (selection, eval) if isinstance(one, Selection)]
            self._join_pieces = cut_into_pieces(self, selections)

    def _prepare_rollback(self) -> None:
        """Save the present state, so that it is restored if the call fails."""
        # A rollback runs these in reverse: the records, then the modes, then `_after_rollback`.
        on_rollback(_after_rollback, self.tree, self._recorded)
        restore_modes_on_rollback(self.tree, self._recorded, self.holds)
        restore_records_on_rollback(self._recorded, self._flags_before)

    def _involves_parts_of_parameters(self, selection: Selection) -> bool:
        """Whether the call picks only some entries of a parameter, or one is partly frozen."""
        if selection.indexed:
            return True
        return any(record.entry_freezes for _, _, record in self._recorded)

    def add_freezes(self, target: Target, call_site: tuple[str, int] | None) -> None:
        """Put a freeze on each of the target's parameters, and a claim on each of its modules.

        `call_site` is the user's file and line, for the warning about repeated freezes.
        """
        watch_replacements()  # to warn later of a layer that has replaced a frozen one
        # A freeze notes whether its parameter was trainable, ignoring any open `with as_frozen()`.
        # Nothing else differs between parameters, so for speed they all share these two freezes.
        of_trainable = Freeze(self.root_token, target.eval, was_trainable=True, site=call_site)
        of_frozen = Freeze(self.root_token, target.eval, was_trainable=False, site=call_site)
        for param in target.params:
            record = self.records[param]
            record.push(
                param, of_trainable if record.trains_outside_as_frozen(param) else of_frozen
            )
        for module, claim in target.claims(self.root_token):
            self.holds[module].claims += (claim,)

    def end_claim(self, module: nn.Module, position: int) -> None:
        """Take one claim out of a module's stack, and note it for `update_modes_and_notify`.

        The `freeze` that claimed the module has also put a claim on each of its children. A child
        such as a dropout layer has no parameter to unfreeze, so its own claim would keep it in eval
        mode. `update_modes_and_notify` uses the note to end that claim along with the parent's.
        """
        hold = self.holds[module]
        claims = list(hold.claims)
        ended = claims.pop(position)
        self._ended_claims[module] = (*self._ended_claims.get(module, ()), ended)
        hold.claims = tuple(claims)

    def is_model_in_eval_by_user(self) -> bool:
        """Whether the module of this call is in eval mode, and no hold is keeping it there."""
        root = self.tree.root
        # A wrapper such as ultralytics' YOLO has no `training` of its own, and reports that of the
        # model inside it. A hold on that inner model would look like the user's `eval()`, so such a
        # wrapper never counts. A `ScriptModule` has its own mode, but keeps it outside `vars`.
        has_own_mode = "training" in vars(root) or isinstance(root, torch.jit.ScriptModule)
        return has_own_mode and not root.training and not is_held(root)

    def update_modes_and_notify(self, *, release_into_eval: bool = False) -> None:
        """Finish the call: begin and end holds as the stacks now require, and tell the listeners.

        With `release_into_eval`, a module whose hold ends stays in eval mode.
        """
        if self._join_pieces is not None:  # a partly frozen parameter was edited as several pieces
            self._join_pieces()
        tree, recorded = self.tree, self._recorded
        # A copy or a pickle gets a module's freezes from its *map*, an attribute that lists the
        # records of its parameters. Give that attribute to the modules that now have freezes.
        attach_only_maps_in_use(tree, recorded)
        update_after_lasting_call(tree, recorded, self.holds, self._ended_claims, release_into_eval)
        defer(notify, Change(tree, recorded, self._flags_before))


@extension_point
def cut_into_pieces(edit: Edit, selections: Sequence[Selection]) -> Callable[[], None] | None:
    """Let a call treat a parameter of which only some entries are frozen as several parameters.

    Each of those is a *piece*. For example, `freeze(model, "weight[:10]")` cuts a trainable weight
    into two pieces: the first ten rows, which it freezes, and the other rows.

    The implementation is in `_training.entries.pieces`. It puts the pieces in the parameter's place
    in `edit.records` and in the selections, and returns a function that joins them again.
    """
    return None


def _after_rollback(tree: Tree, recorded: Recorded) -> None:
    """Finish a rollback: update what the modules pass to copies, and tell the listeners."""
    with LOCK:
        # A copy or a pickle gets a module's freezes from its *map*, an attribute that lists the
        # records of its parameters. Attach or remove that attribute to suit the restored records.
        attach_only_maps_in_use(tree, recorded)
    defer(notify, Change(tree, recorded))
