"""`unfreeze`: take one freeze off each selected parameter, or with `partial=False` all of them.

To *release* is to end a freeze. A module is *held* while it is kept in eval mode, whatever
`train()` asks for. A *claim* is to a module what a freeze is to a parameter, and is undone in the
same way. An `UndoScope` says which of them a call may undo: not those of a submodule that it does
not name, for example.
"""

from typing import TypeVar

from torch import Tensor, nn

from .._errors import FreezableError, check_type
from .._selectors import Selection, Selector
from .._torch.tensors import is_quantised
from .._torch.tree import Tree
from .arguments import select_for_edit
from .blocks.block import end_blocks_left_open_by_ctrl_c
from .edit import Edit
from .eval_mode.switch import set_mode_now_or_after_hold
from .pitfalls import warn_of_quantised, warn_of_replacements
from .record import Record, can_train
from .transaction import LOCK, defer, transaction
from .undo_scope import UndoScope

M = TypeVar("M", bound=nn.Module)


@transaction
def unfreeze(
    module: M, *include: Selector | bool, exclude: Selector | None = (), partial: bool = True
) -> M:
    """Undo one freeze of each selected parameter, and return the module.

    >>> _ = freezable.freeze(model.encoder)  # the encoder's own freeze
    >>> _ = freezable.unfreeze(freezable.freeze(model))
    >>> list(freezable.select(model, trainable=True))
    ['head.weight', 'head.bias']

    If a parameter has several freezes, it undoes the latest that was called on `module` itself, or
    else the latest of the others that it may undo. It may not undo a freeze that was called on a
    submodule, unless a selector names that submodule or something in it. A call with nothing to
    undo is refused.

    An unfrozen module returns to the mode that it would have had without the freeze. The exception
    is when you have called `module.eval()`, and `module` is not frozen as a whole. The unfrozen
    modules then stay in eval mode until the next `train()`, unless you pass `partial=False`.

    Args:
        module: Any module.
        include: What to unfreeze. With none, everything. A lone bool stands for `partial`.
        exclude: What to leave alone, even if it is included.
        partial: With False, drop every freeze of the selection, make all of it trainable whatever
            it was before, and put it in training mode. This also ends `freeze_stats`.
    """
    check_type("partial", partial, bool)
    if len(include) == 1 and isinstance(include[0], bool):  # as in `unfreeze(False)`
        partial = partial and include[0]
        include = ()
    tree = Tree(module)
    selection = select_for_edit(tree, include, exclude)
    if not partial:
        # A Ctrl-C can leave a `with as_frozen()` in force for good, which would keep things frozen.
        end_blocks_left_open_by_ctrl_c(tree)
    with LOCK:
        # An `Edit` has each parameter's record of freezes and each module's hold with its claims.
        # It also notes their present state, which is restored if this call fails.
        edit = Edit(tree, selection)
        if partial:
            _undo_one(selection, edit)
        else:
            _undo_all(selection, edit)
    return module


def _undo_one(selection: Selection, edit: Edit) -> None:
    """`partial=True`: take one freeze off each parameter, and one claim off each module."""
    scope = UndoScope(edit.tree, selection)
    records = selection.filter_items(edit.records)
    modules = selection.filter(edit.tree.modules)
    freezes = _freezes_to_undo(records, scope)
    claims = _claims_to_undo(modules, edit, scope)

    is_empty_selection = not records and not modules  # as from an optional selector
    if not freezes and not claims and not is_empty_selection:
        why = scope.why_cannot_train(dict(records), "unfreeze")
        raise FreezableError(f"unfreeze() has nothing to undo: {why}")

    # `defer` runs these checks at the end of `unfreeze`, after the changes below.
    defer(selection.warn_of_ties)  # of tied parameters that are selected by only some names
    defer(warn_of_replacements, selection, edit.tree)  # of new layers that came already frozen
    # To save time, skip the next check if we release only plain `Parameter`s. Only a subclass can
    # be quantised.
    if any(type(param) is not nn.Parameter for param, _, _ in freezes):
        defer(warn_of_quantised, selection, edit.tree)

    for param, record, position in freezes:
        record.undo(param, position)
    for module, position in claims:
        edit.end_claim(module, position)
    # End the holds that are no longer needed. If the user has put the model in eval mode, the
    # released modules stay in eval mode.
    edit.update_modes_and_notify(release_into_eval=edit.is_model_in_eval_by_user())


def _freezes_to_undo(
    records: list[tuple[nn.Parameter, Record]], scope: UndoScope
) -> list[tuple[nn.Parameter, Record, int]]:
    """The freezes that this call undoes, as (parameter, record, position in `record.freezes`)."""
    found = []
    for param, record in records:
        position = scope.position_to_undo(record.freezes, param)
        if position is not None:
            found.append((param, record, position))
    return found


def _claims_to_undo(
    modules: list[nn.Module], edit: Edit, scope: UndoScope
) -> list[tuple[nn.Module, int]]:
    """Each module with a claim that this call may undo, and where that claim is in its stack."""
    found = []
    for module in modules:
        position = scope.position_to_undo(edit.holds[module].claims, module)
        if position is not None:
            found.append((module, position))
    return found


def _undo_all(selection: Selection, edit: Edit) -> None:
    """`partial=False`: make the selection trainable, and put it in training mode."""
    defer(selection.warn_of_ties)
    defer(warn_of_quantised, selection, edit.tree)
    for param, record in selection.filter_items(edit.records):
        make_trainable(param, record)
    modules = selection.filter(edit.tree.modules)
    for module in modules:
        hold = edit.holds[module]
        while hold.claims:
            edit.end_claim(module, position=0)
        hold.has_frozen_stats = False  # undo `freeze_stats`
        if hold.is_held:
            hold.mode_after_hold = True  # go to training mode when the hold ends
    edit.update_modes_and_notify()  # this ends the holds
    # A module that was in eval mode without being held is still in eval mode, so switch it too.
    # That may call the module's own `train`, so `defer` waits until the lock has been released.
    for module in modules:
        defer(set_mode_now_or_after_hold, module, True)


def make_trainable(param: Tensor, record: Record) -> None:
    """Drop all the freezes of a parameter, and switch it on if it can take a gradient."""
    # `takes_gradient` can mistake a trainable tensor subclass for a quantised one. So we ask it
    # only about a parameter that would not train without its freezes.
    will_train = record.trains_once_unfrozen(param) or takes_gradient(param)
    while record.freezes:
        record.undo(param, len(record.freezes) - 1)
    # Set `requires_grad` now or, inside a `with as_frozen()`, when the last such statement ends.
    record.set_trains_outside_as_frozen(param, will_train)


def takes_gradient(param: Tensor) -> bool:
    """False for integers, quantised weights, and tensors made under `inference_mode`."""
    is_lazy = isinstance(param, nn.UninitializedParameter)  # which has no `is_inference`
    if not is_lazy and param.is_inference():
        return False
    return can_train(param) and not is_quantised(param)
