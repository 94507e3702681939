"""The lasting calls. Each walks, selects, checks, and then edits."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._errors import FreezableError, call_site, check_type, listing, warn, warn_once
from .._selectors import Match, Selection, Selector, describe
from .._torch.tensors import is_quantised
from .._torch.tree import Tree, future_ties, statistics_of
from .blocks.block import end_abandoned_blocks
from .edit import Edit, parse_eval, split_by_eval
from .eval_mode.hold import is_held
from .eval_mode.switch import change_mode
from .reach import Reach, other_models
from .record import Record, can_train, lasting_flag
from .replacements import warn_of_replacements
from .transaction import LOCK, afterwards, transaction

M = TypeVar("M", bound=nn.Module)


@transaction
def freeze(
    module: M,
    *include: Selector,
    exclude: Selector | None = (),
    eval: bool | Selector | None = None,
) -> M:
    """Freeze the selected parameters until `unfreeze` undoes it, and return the module.

    >>> _ = freezable.freeze(model, "encoder").train()
    >>> model.encoder[0].weight.requires_grad, model.encoder.training, model.head.training
    (False, False, True)

    Their `requires_grad` is recorded and switched off, and their `.grad` is dropped so that no
    momentum or weight decay moves them. Freezes stack: each one takes its own `unfreeze`.

    Args:
        module: Any module. The freeze is its own, and outlasts an `unfreeze()` of its parent.
        include: What to freeze. With none, everything.
        exclude: What to leave alone, even if it is included.
        eval: Whether to hold wholly frozen modules in eval mode, which `train()` cannot undo.
            A selector stands for True in what it covers, and for False in the rest. None holds
            them too, but raises if a gradient passes through a module that does more than dropout
            in training mode, so that you can choose.
    """
    eval = parse_eval(eval)
    tree, site = Tree(module), call_site()
    selection, in_eval = _select(tree, include, exclude, eval)
    with LOCK:
        edit = _begin(tree, selection, in_eval)
        params = selection.among(list(edit.records))
        modules, direct = selection.among(tree.modules), selection.direct(tree.root)
        targets = split_by_eval(tree, params, modules, direct, in_eval)
        afterwards(selection.warn_of_ties)
        _warn_of_repeat(edit, params, site)
        for target in targets:
            edit.push(target, site)
        edit.finish()
    return module


def _select(
    tree: Tree, include: Sequence[object], exclude: object, eval: bool | list[Any] | None = None
) -> tuple[Selection, bool | Selection | None]:
    """What a call selects, and where its `eval` applies."""
    selections = [Selection(tree, include, exclude, entries=True)]
    if isinstance(eval, list):
        selections.append(Selection(tree, [eval]))
    for selection in selections:
        selection.treat_as_tied(future_ties(tree))
    return selections[0], selections[1] if isinstance(eval, list) else eval


def _begin(tree: Tree, selection: Selection, in_eval: bool | Selection | None) -> Edit:
    if isinstance(in_eval, Selection):
        return Edit(tree, selection, in_eval)
    return Edit(tree, selection)


def _is_being_evaluated(tree: Tree) -> bool:
    """Whether the user has put the module in eval mode, so that what is released stays in it."""
    root = tree.root
    # A wrapper such as ultralytics' YOLO has no mode, and reports that of the model inside it.
    has_mode = "training" in vars(root) or isinstance(root, torch.jit.ScriptModule)
    return has_mode and not root.training and not is_held(root)


def _warn_of_repeat(edit: Edit, params: list[nn.Parameter], site: tuple[str, int]) -> None:
    """Warn the second time that one line freezes all of these, and not again."""
    if not params or not all(edit.records[param].freezes for param in params):
        return
    stacks = {edit.records[param].freezes for param in params}
    if min(sum(f.by is edit.token and f.site == site for f in stack) for stack in stacks) == 1:
        afterwards(
            warn,
            "This line has frozen the same parameters before, and that freeze is still open. "
            "Freezes stack, so each needs its own unfreeze(). Use train_only() to state what "
            "trains, or as_frozen() to freeze for a while.",
        )


@transaction
def unfreeze(
    module: M, *include: Selector | bool, exclude: Selector | None = (), partial: bool = True
) -> M:
    """Undo one freeze of each selected parameter, and return the module.

    >>> _ = freezable.freeze(model.encoder)  # the encoder's own freeze
    >>> _ = freezable.unfreeze(freezable.freeze(model))
    >>> list(freezable.select(model, trainable=True))
    ['head.weight', 'head.bias']

    It is the latest freeze that was called on this module, or else the latest other one. A freeze
    that was called on a submodule is undone only if a selector names that submodule or something
    in it. A call with nothing to undo is refused.

    What is released returns to the mode that it would have without the freeze. In a model that is
    in eval mode and is not frozen whole, it stays in eval mode until the next `train()`.

    Args:
        module: Any module.
        include: What to unfreeze. With none, everything. A lone bool stands for `partial`.
        exclude: What to leave alone, even if it is included.
        partial: With False, drop every freeze of the selection, make all of it trainable whatever
            it was before, and put it in training mode. This also ends `freeze_stats`.
    """
    check_type("partial", partial, bool)
    if len(include) == 1 and isinstance(include[0], bool):
        partial = partial and include[0]
        include = ()
    tree = Tree(module)
    selection, _ = _select(tree, include, exclude)
    if not partial:
        end_abandoned_blocks(tree)
    with LOCK:
        undo = _undo_one if partial else _undo_all
        undo(selection, Edit(tree, selection))
    return module


def _undo_one(selection: Selection, edit: Edit) -> None:
    reach = Reach(edit.tree, selection)
    records, modules = selection.items_of(edit.records), selection.among(edit.tree.modules)
    freezes = [
        (param, record, position)
        for param, record in records
        if (position := reach.next_undo(record.freezes, param)) is not None
    ]
    claims = [
        (module, position)
        for module in modules
        if (position := reach.next_undo(edit.holds[module].claims, module)) is not None
    ]
    if not freezes and not claims and (records or modules):
        why = reach.why_not(dict(records), "unfreeze")
        raise FreezableError(f"unfreeze() has nothing to undo: {why}")
    afterwards(selection.warn_of_ties)
    afterwards(warn_of_replacements, selection, edit.tree)
    for param, record, position in freezes:
        record.undo(param, position)
    if any(type(param) is not nn.Parameter for param, _, _ in freezes):
        afterwards(_warn_of_quantised, selection, edit.tree)
    for module, position in claims:
        stack = edit.holds[module].claims
        edit.keep_claims(module, stack[:position] + stack[position + 1 :])
    edit.finish(release_into_eval=_is_being_evaluated(edit.tree))


def _undo_all(selection: Selection, edit: Edit) -> None:
    afterwards(selection.warn_of_ties)
    afterwards(_warn_of_quantised, selection, edit.tree)
    for param, record in selection.items_of(edit.records):
        _switch_on(param, record)
    modules = selection.among(edit.tree.modules)
    for module in modules:
        edit.keep_claims(module, ())
        edit.holds[module].stats = False
        if edit.holds[module].mode is not None:
            edit.holds[module].mode = True
    edit.finish()
    for module in modules:
        afterwards(change_mode, module, True)


def _switch_on(param: Tensor, record: Record) -> None:
    """Drop all the freezes of a parameter, and make it train if it can."""
    flag = record.unfrozen_flag(param) or _takes_gradient(param)
    while record.freezes:
        record.undo(param, len(record.freezes) - 1)
    record.set_lasting_flag(param, flag)


def _takes_gradient(param: Tensor) -> bool:
    is_inference = not isinstance(param, nn.UninitializedParameter) and param.is_inference()
    return can_train(param) and not is_inference and not is_quantised(param)


def _warn_of_quantised(selection: Selection, tree: Tree) -> None:
    """Warn if the weights that a call was meant to train are all quantised, with no adapter."""
    params = selection.among([p for _, _, p in tree.slots if not nn.parameter.is_lazy(p)])
    if any(lasting_flag(param) and param.dim() > 1 for param in params):
        return
    if stuck := [param for param in params if not lasting_flag(param) and is_quantised(param)]:
        names = listing(map(selection.paths.name_of, stuck))
        warn_once(
            [tree.root],
            names,
            f"{names} are quantised and take no gradient, so at most biases and norms train in "
            "this selection. Add adapters to these layers, or leave them out of the quantisation.",
        )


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
        partial: With True, a flag that was switched off by hand stays off, and so does the
            freeze of a submodule or of another model, unless a selector names what it covers.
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
    """`train_only`. With `keeps_eval_mode`, a model in eval mode keeps what is released in it."""
    check_type("partial", partial, bool)
    eval = parse_eval(eval)
    tree = Tree(module)
    selection, in_eval = _select(tree, include, exclude, eval)
    if not include:
        raise FreezableError(
            "train_only() needs a selector for what trains, as in train_only('head'). For "
            "everything but a part, write train_only('*', exclude=...)."
        )
    if not partial:
        end_abandoned_blocks(tree)
    others = other_models(tree)
    with LOCK:
        edit = _begin(tree, selection, in_eval)
        reach = Reach(tree, selection, partial, others)
        _check_something_trains(selection, edit, reach)
        params = [param for param in edit.records if param not in selection]
        modules = [part for part in tree.modules if part not in selection]
        targets = split_by_eval(tree, params, modules, set(), in_eval)
        afterwards(selection.warn_of_ties)
        afterwards(_warn_of_quantised, selection, tree)
        _release(selection, edit, reach)
        if others:
            _warn_of_shared(selection, edit, others)
        for target in targets:
            edit.push(target, None)
        edit.finish(release_into_eval=keeps_eval_mode and _is_being_evaluated(tree))


def _release(selection: Selection, edit: Edit, reach: Reach) -> None:
    """Drop the module's own freezes everywhere, and the others within reach in the selection."""
    for param, record in edit.records.items():
        if not reach.is_partial and param in selection:
            _switch_on(param, record)
        for position, entry in reversed(list(enumerate(record.freezes))):
            if entry.by is edit.token or (param in selection and reach.may_undo(entry, param)):
                record.undo(param, position)
    for module, hold in edit.holds.items():
        # `keep_claims` would count these as lost, which would end the claims that replace them.
        hold.claims = tuple(claim for claim in hold.claims if claim.by is not edit.token)
        if module in selection:
            edit.keep_claims(module, tuple(c for c in hold.claims if not reach.may_undo(c, module)))


def _warn_of_shared(selection: Selection, edit: Edit, others: set[object]) -> None:
    records = selection.items_of(edit.records)
    if kept := [param for param, record in records if any(f.by in others for f in record.freezes)]:
        names = listing(selection.paths.name_of(selection.whole_of(param)) for param in kept)
        message = (
            f"Tied parameters are one parameter: {names} stay frozen, because another model that "
            "has them is frozen. To train them in both, name them or pass partial=False."
        )
        afterwards(warn_once, [edit.tree.root], message, message)


def _check_something_trains(selection: Selection, edit: Edit, reach: Reach) -> None:
    for label, matches in _selectors(selection):
        reached = selection.among(selection.reached_by(matches))
        records = {entry: edit.records[entry] for entry in reached if entry in edit.records}
        if not any(
            record.lasting_flag(p)
            or (record.unfrozen_flag(p) and all(reach.may_undo(f, p) for f in record.freezes))
            or (not reach.is_partial and _takes_gradient(p))
            for p, record in records.items()
        ):
            why = "it picks no parameter. Remove it, or check `exclude`."
            raise FreezableError(
                f"train_only() would leave nothing trainable in {label}: "
                + (reach.why_not(records, "train_only") if records else why)
            )
    if not selection.arguments and not selection.among(list(edit.records)):
        raise FreezableError(
            "train_only() would leave nothing trainable: its optional selectors pick no parameter. "
            "Add one that does, or call freeze()."
        )


def _selectors(selection: Selection) -> Iterator[tuple[str, list[Match]]]:
    """Each selector by itself, except that the objects in one list are judged together."""
    for matches in selection.arguments:
        objects = [m for m in matches if isinstance(m.selector, nn.Module | Tensor)]
        if objects or not matches:
            yield ", ".join(describe(m.selector) for m in objects[:3]) or "[]", objects
        for found in matches:
            if not isinstance(found.selector, nn.Module | Tensor):
                yield describe(found.selector), [found]


def freeze_stats(module: M, *include: Selector, exclude: Selector | None = ()) -> M:
    """Hold the selected modules that have running statistics in eval mode, and return the module.

    >>> norm = freezable.freeze_stats(model).train().encoder[1]
    >>> norm.training, norm.weight.requires_grad, model.encoder[2].training
    (False, True, True)

    Their parameters go on training. It does not stack, and only `unfreeze_stats` and
    `unfreeze(partial=False)` end it.

    Args:
        module: Any module.
        include: Where to look for statistics. With none, everywhere.
        exclude: What to leave alone, even if it is included.
    """
    _set_stats(module, include, exclude, True)
    return module


def unfreeze_stats(module: M, *include: Selector, exclude: Selector | None = ()) -> M:
    """End `freeze_stats` for the selection, and return the module.

    >>> freezable.unfreeze_stats(freezable.freeze_stats(model)).encoder[1].training
    True

    A module whose parameters are frozen stays held for that reason.
    """
    _set_stats(module, include, exclude, False)
    return module


@transaction
def _set_stats(module: nn.Module, include: Sequence[object], exclude: object, held: bool) -> None:
    tree = Tree(module)
    selected = Selection(tree, include, exclude).among(tree.modules)
    if not (parts := list(filter(statistics_of, selected))):
        raise FreezableError(
            "Nothing in this selection has running statistics. Select BatchNorm modules or "
            "their parents, not parameters. LayerNorm and GroupNorm keep no statistics."
        )
    with LOCK:
        edit = Edit(tree)
        for part in parts:
            edit.holds[part].stats = held
        edit.finish()
