"""`train_only`: say what trains, and leave it to us to work out the freezes.

It is an `unfreeze` of the selection and a `freeze` of the rest, in one edit. The freeze replaces
this module's earlier ones, so that a schedule can repeat the call without growing the stacks.

To *release* is to end a freeze. A *claim* is to a module what a freeze is to a parameter, and can
keep it in eval mode. A freeze or claim is *within reach* if this call may undo it. Its `by` is a
*token*, which stands for the module that it was called on. This module's is `edit.root_token`.
"""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from torch import Tensor, nn

from .._errors import FreezableError, check_type, listing, warn_once
from .._selectors import Match, Selection, Selector, describe
from .._torch.tree import Tree
from .arguments import parse_eval, select_eval, select_for_edit, split_by_eval
from .blocks.block import end_abandoned_blocks
from .edit import Edit
from .pitfalls import warn_of_quantised
from .reach import UndoScope, other_models
from .record import Record
from .transaction import LOCK, defer, transaction
from .unfreeze import make_trainable, takes_gradient

M = TypeVar("M", bound=nn.Module)


def train_only(
    module: M,
    *include: Selector,
    exclude: Selector | None = (),
    eval: bool | Selector | None = None,
    partial: bool = True,
) -> M:
    """Make the selection the only part that trains, and return the module.

    >>> for stage in (["head"], ["head", "encoder.1"]):
    ...     print(freezable.num_trainable(freezable.train_only(model, stage)))
    18
    34

    It releases the selection, and replaces this module's earlier freezes with one freeze of
    everything else. Repeating it changes nothing, so it suits schedules and the top of an epoch.

    Args:
        module: Any module.
        include: What trains. Each selector must leave something trainable.
        exclude: What to freeze even if it is included.
        eval: Whether to hold wholly frozen modules in eval mode, as in `freeze`.
        partial: With True, a flag that was switched off by hand stays off. The freeze of a
            submodule or of another model stays too, unless a selector names what it covers.
            With False, the selection trains whatever had stopped it.
    """
    set_trainable(module, include, exclude, eval, partial, keeps_eval_mode=partial)
    return module


@transaction
def set_trainable(
    module: nn.Module,
    include: Sequence[object],
    exclude: object,
    eval: object,
    partial: bool,
    *,
    keeps_eval_mode: bool,
) -> None:
    """Do the work of `train_only`.

    With `keeps_eval_mode`, if the user has put the model in eval mode, the modules that this call
    releases stay in eval mode too.
    """
    check_type("partial", partial, bool)
    parsed_eval = parse_eval(eval)
    tree = Tree(module)
    selection = select_for_edit(tree, include, exclude)
    in_eval = select_eval(tree, parsed_eval)
    if not include:
        raise FreezableError(
            "train_only() needs a selector for what trains, as in train_only('head'). For "
            "everything but a part, write train_only('*', exclude=...)."
        )
    if not partial:
        end_abandoned_blocks(tree)
    others = other_models(tree)  # those that share a layer with this one, and have frozen it
    with LOCK:
        edit = Edit(tree, selection, in_eval)
        reach = UndoScope(tree, selection, partial, others)
        _check_something_trains(selection, edit, reach)
        defer(selection.warn_of_ties)
        defer(warn_of_quantised, selection, tree)

        _release(selection, edit, reach)
        if others:
            _warn_of_shared(selection, edit, others)

        other_params = [param for param in edit.records if param not in selection]
        other_modules = [part for part in tree.modules if part not in selection]
        # A module whose parent is selected was picked by `exclude`. So its claim counts as direct,
        # and does not lapse when a later freeze of that parent is undone.
        excluded: set[object] = set()
        for part in other_modules:
            if any(parent in selection for parent in tree.parents[part]):
                excluded.add(part)
        # Freeze the rest: one target for each value of `eval`. Repeating this call is harmless, so
        # no call site is noted.
        for target in split_by_eval(tree, other_params, other_modules, excluded, in_eval):
            edit.push(target, None)
        edit.finish(release_into_eval=keeps_eval_mode and edit.user_chose_eval_mode())


def _release(selection: Selection, edit: Edit, reach: UndoScope) -> None:
    """Drop this module's own freezes everywhere, and in the selection all others within reach."""
    for param, record in edit.records.items():
        is_selected = param in selection
        if is_selected and not reach.is_partial:
            make_trainable(param, record)
        for position, freeze in reversed(list(enumerate(record.freezes))):
            if freeze.by is edit.root_token or (is_selected and reach.may_undo(freeze, param)):
                record.undo(param, position)
    for module, hold in edit.holds.items():
        # This bypasses `keep_claims`, which would report our old claims as removed. That would also
        # end our claims on the dropout layers below, including the new ones that we add next.
        hold.claims = tuple(claim for claim in hold.claims if claim.by is not edit.root_token)
        if module in selection:
            kept = tuple(claim for claim in hold.claims if not reach.may_undo(claim, module))
            edit.keep_claims(module, kept)


def _warn_of_shared(selection: Selection, edit: Edit, others: set[object]) -> None:
    """Warn of selected parameters that stay frozen because another model has frozen them.

    `others` are the tokens that stand for those models, as a freeze has them in `by`.
    """
    names = []
    for param, record in selection.filter_items(edit.records):
        if any(freeze.by in others for freeze in record.freezes):
            names.append(selection.paths.name_of(selection.whole_of(param)))
    if names:
        message = (
            f"Tied parameters are one parameter: {listing(names)} stay frozen, because another "
            "model that has them is frozen. To train them in both, name them or pass partial=False."
        )
        defer(warn_once, [edit.tree.root], message, message)


def _check_something_trains(selection: Selection, edit: Edit, reach: UndoScope) -> None:
    """Refuse a selector under which nothing would train, since it is probably a mistake."""
    for label, matches in _each_selector(selection):
        reached = selection.filter(selection.reached_by(matches))
        # `reached` has modules too, and only parameters have records.
        records = {entry: edit.records[entry] for entry in reached if entry in edit.records}
        if any(_will_train(param, record, reach) for param, record in records.items()):
            continue
        why = "it picks no parameter. Remove it, or check `exclude`."
        if records:
            why = reach.why_not(records, "train_only")
        raise FreezableError(f"train_only() would leave nothing trainable in {label}: {why}")
    # `arguments` leaves out the optional selectors, so the loop has not checked those.
    if not selection.required_by_argument and not selection.filter(list(edit.records)):
        raise FreezableError(
            "train_only() would leave nothing trainable: its optional selectors pick no parameter. "
            "Add one that does, or call freeze()."
        )


def _will_train(param: Tensor, record: Record, reach: UndoScope) -> bool:
    """Whether a selected parameter will train after this call, once all blocks have ended."""
    if record.trains_outside_blocks(param):
        return True
    all_within_reach = all(reach.may_undo(freeze, param) for freeze in record.freezes)
    if all_within_reach and record.trains_once_unfrozen(param):
        return True
    return not reach.is_partial and takes_gradient(param)


def _each_selector(selection: Selection) -> Iterator[tuple[str, list[Match]]]:
    """The matches of each selector, with its name for a message.

    The modules and tensors in one list count as one selector, since a list such as
    `model.layers[-2:]` may well have an activation in it.
    """
    for matches in selection.required_by_argument:
        if not matches:  # the argument was an empty list
            yield "[]", []
        objects = [match for match in matches if _is_object(match)]
        if objects:
            yield ", ".join(describe(match.selector) for match in objects[:3]), objects
        for match in matches:
            if not _is_object(match):
                yield describe(match.selector), [match]


def _is_object(match: Match) -> bool:
    return isinstance(match.selector, nn.Module | Tensor)
