"""`train_only`: say what trains, and leave it to us to work out the freezes.

It is an `unfreeze` of the selection and a `freeze` of the rest, in one edit. The freeze replaces
this module's earlier ones, so that a schedule can repeat the call without growing the stacks.

To *release* is to end a freeze. A *claim* is to a module what a freeze is to a parameter, and can
keep it in eval mode. The `by` of either is a *token*, which stands for the module that it was
called on. An `UndoScope` says which of them this call may undo. A *block* is a `with as_frozen()`
statement.
"""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from torch import Tensor, nn

from .._errors import FreezableError, check_type, listing, warn_once
from .._selectors import Match, Selection, Selector, describe
from .._torch.tree import Tree
from .arguments import parse_eval, resolve_eval_selector, select_for_edit, targets_by_eval_setting
from .blocks.block import end_blocks_left_open_by_ctrl_c
from .edit import Edit
from .pitfalls import warn_of_quantised
from .record import Record
from .transaction import LOCK, defer, transaction
from .undo_scope import UndoScope, tokens_of_other_models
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
        partial: With True, a `requires_grad` that was switched off by hand stays off. A freeze
            that was called on a submodule or on another model stays too, unless a selector names
            the frozen part. With False, the selection trains no matter how it was frozen.
    """
    # With `partial=False`, the released modules return to training mode even after `model.eval()`.
    set_trainable(module, include, exclude, eval, partial, may_release_into_eval=partial)
    return module


@transaction
def set_trainable(
    module: nn.Module,
    include: Sequence[object],
    exclude: object,
    eval: object,
    partial: bool,
    *,
    may_release_into_eval: bool,
) -> None:
    """Do the work of `train_only`, and of a schedule when it applies its stages.

    `may_release_into_eval` matters only after the user has called `model.eval()`. With True, the
    modules that this call releases stay in eval mode. With False, they return to training mode.
    """
    check_type("partial", partial, bool)
    parsed_eval = parse_eval(eval)
    tree = Tree(module)
    selection = select_for_edit(tree, include, exclude)
    eval_choice = resolve_eval_selector(tree, parsed_eval)
    if not include:
        raise FreezableError(
            "train_only() needs a selector for what trains, as in train_only('head'). For "
            "everything but a part, write train_only('*', exclude=...)."
        )
    undoes_everything = not partial
    if undoes_everything:
        # A Ctrl-C can leave a block open for good, and that block would keep the selection frozen.
        end_blocks_left_open_by_ctrl_c(tree)
    other_models = tokens_of_other_models(tree)  # those that have frozen a layer of this one
    with LOCK:
        edit = Edit(tree, selection, eval_choice)
        scope = UndoScope(
            tree, selection, undoes_everything=undoes_everything, other_models=other_models
        )
        _check_something_trains(selection, edit, scope)
        # A warning may run the user's code, so `defer` delays these until the edit is complete.
        defer(selection.warn_of_ties)
        defer(warn_of_quantised, selection, tree)

        _release_params(selection, edit, scope)
        _release_modules(selection, edit, scope)
        if other_models:
            _warn_of_shared(selection, edit, other_models)
        _freeze_the_rest(selection, edit, eval_choice)
        edit.update_modes_and_notify(
            release_into_eval=may_release_into_eval and edit.is_model_in_eval_by_user()
        )


def _release_params(selection: Selection, edit: Edit, scope: UndoScope) -> None:
    """Take the root module's earlier freezes off every parameter, selected or not.

    A selected parameter also loses each other freeze that `scope` lets this call undo.
    """
    for param, record in edit.records.items():
        is_selected = param in selection
        if is_selected and scope.undoes_everything:
            make_trainable(param, record)  # this also switches on a flag that was off by hand
            continue
        for position, freeze in reversed(list(enumerate(record.freezes))):
            is_own_freeze = freeze.by is edit.root_token
            if is_own_freeze or (is_selected and scope.may_undo(freeze, param)):
                record.undo(param, position)


def _release_modules(selection: Selection, edit: Edit, scope: UndoScope) -> None:
    """Take the root module's earlier claims off every module, selected or not.

    A selected module also loses each other claim that `scope` lets this call undo. A module's
    `hold` has the stack of its claims.
    """
    for module, hold in edit.holds.items():
        # The root's claims are simply dropped, since `_freeze_the_rest` makes them anew.
        hold.claims = tuple(claim for claim in hold.claims if claim.by is not edit.root_token)
        if hold.claims and module in selection:
            for position, claim in reversed(list(enumerate(hold.claims))):
                if scope.may_undo(claim, module):
                    # Unlike a plain drop, `end_claim` also ends the same freeze's claims on the
                    # module's children that have no tensors, such as dropout layers.
                    edit.end_claim(module, position)


def _freeze_the_rest(selection: Selection, edit: Edit, eval: bool | Selection | None) -> None:
    """Freeze the parameters and claim the modules that are not selected."""
    tree = edit.tree
    params = [param for param in edit.records if param not in selection]
    modules = [module for module in tree.modules if module not in selection]
    # A dropout layer normally leaves eval mode when its parent is released. It stays in eval mode
    # if it was *picked directly*, by a selector that matches the layer itself. Here that selector
    # is `exclude`, since nothing else leaves out a child of a selected parent.
    picked_directly = set()
    for module in modules:
        if any(parent in selection for parent in tree.parents[module]):
            picked_directly.add(module)
    # There is one target. If `eval` is a selection, there are two: what it covers, and the rest.
    for target in targets_by_eval_setting(tree, params, modules, picked_directly, eval):
        # A `call_site` is only for the warning about repeated freezes. Repeats are harmless here.
        edit.add_freezes(target, call_site=None)


def _warn_of_shared(selection: Selection, edit: Edit, other_models: set[object]) -> None:
    """Warn of selected parameters that stay frozen because another model has frozen them.

    `other_models` are the tokens that stand for those models, as a freeze has them in `by`.
    """
    names = []
    for param, record in selection.filter_items(edit.records):
        if any(freeze.by in other_models for freeze in record.freezes):
            names.append(selection.name_of(param))
    if names:
        message = (
            f"Tied parameters are one parameter: {listing(names)} stay frozen, because another "
            "model that has them is frozen. To train them in both, name them or pass partial=False."
        )
        defer(lambda: warn_once([edit.tree.root], cause=message, message=message))


def _check_something_trains(selection: Selection, edit: Edit, scope: UndoScope) -> None:
    """Refuse a selector under which nothing would train, since it is probably a mistake.

    A selector in `optional(...)` may pick nothing, but the call as a whole must pick a parameter.
    """
    for label, matches in _labelled_required_selectors(selection):
        covered = selection.reached_by(matches)  # modules and parameters, even excluded ones
        selected = selection.filter(covered)
        records = {param: edit.records[param] for param in selected if param in edit.records}
        if any(_will_train(param, record, scope) for param, record in records.items()):
            continue
        why = "it picks no parameter. Remove it, or check `exclude`."
        if records:
            why = scope.why_cannot_train(records, "train_only")
        raise FreezableError(f"train_only() would leave nothing trainable in {label}: {why}")

    # If all the selectors are optional, the loop has checked none of them.
    all_are_optional = not selection.required_matches_by_argument
    if all_are_optional and not any(param in selection for param in edit.records):
        raise FreezableError(
            "train_only() would leave nothing trainable: its optional selectors pick no parameter. "
            "Add one that does, or call freeze()."
        )


def _will_train(param: Tensor, record: Record, scope: UndoScope) -> bool:
    """Whether a selected parameter will train after this call, once all blocks have ended."""
    if record.trains_outside_as_frozen(param):  # it trains already
        return True
    undoes_all_freezes = all(scope.may_undo(freeze, param) for freeze in record.freezes)
    if undoes_all_freezes and record.trains_once_unfrozen(param):
        return True
    # With `partial=False`, the call also switches on a `requires_grad` that was off by hand.
    return scope.undoes_everything and takes_gradient(param)


def _labelled_required_selectors(selection: Selection) -> Iterator[tuple[str, list[Match]]]:
    """For each selector that is not optional, a label for error messages, and its matches.

    The modules and tensors in one argument count as a single selector. A list such as
    `model.layers[-2:]` may well have an activation in it, which has nothing to train.
    """
    for matches_of_argument in selection.required_matches_by_argument:
        if not matches_of_argument:  # the argument was an empty list
            yield "[]", []
        by_object = [match for match in matches_of_argument if _is_by_module_or_tensor(match)]
        others = [match for match in matches_of_argument if not _is_by_module_or_tensor(match)]
        if by_object:
            first_three = [describe(match.selector) for match in by_object[:3]]
            yield ", ".join(first_three), by_object
        for match in others:
            yield describe(match.selector), [match]


def _is_by_module_or_tensor(match: Match) -> bool:
    return isinstance(match.selector, nn.Module | Tensor)
