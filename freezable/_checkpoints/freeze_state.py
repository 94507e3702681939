"""Saving and restoring which parts of a model are frozen.

A `state_dict` has only values, so a run that resumes from one would forget its freezes. A freeze
state has each parameter's record and each module's hold as data that JSON can store.

- A *record* is a parameter's stack of freezes, one for each call that froze it.
- A *hold* is what keeps a module in eval mode. It has a stack of *claims*, one for each call that
  selected the module.
- A *token* is the object by which a freeze or a claim knows the module that it was called on. The
  state has that module's path instead.
- *Lasting* means from `freeze` or `train_only`, and not from a *block*, which is a
  `with as_frozen()` statement.
- *Cells* are the groups of a parameter's entries (its elements) that have the same freezes.
- An *item* is the dict that a freeze state has for one parameter or one module.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from .._core.edit import Edit
from .._core.eval_mode.guard import ensure_holds
from .._core.eval_mode.hold import Hold
from .._core.eval_mode.switch import set_mode_now_or_after_hold
from .._core.grad_map import ensure_records
from .._core.record import Claim, Freeze, Record, can_train
from .._core.tokens import modules_by_token, token_of
from .._core.transaction import LOCK, defer, transaction
from .._errors import FreezableError, listing
from .._torch.paths import Paths
from .._torch.tree import Tree
from .._training.entries.cells import (
    Cells,
    cells_from_data,
    cells_to_data,
    frozen_cells_of,
    set_cells,
)
from .state_format import VERSION, checked_state, damaged_state_error

__all__ = ["checked_state", "freeze_state", "load_freeze_state"]

#: Gives the token of the module that a saved freeze or claim was called on.
_TokenFor = Callable[[Mapping[str, Any]], object]


def freeze_state(module: nn.Module) -> dict[str, Any]:
    """Describe what is frozen in a model, so that `load_freeze_state` can restore it.

    >>> state = freezable.freeze_state(freezable.freeze(model, "head"))
    >>> state["parameters"]["head.bias"]
    {'requires_grad': False, 'freezes': [{'by': '', 'eval': None, 'requires_grad': True}]}

    A `state_dict` does not say what is frozen, so save this beside it. It has each parameter's
    `requires_grad`, the freezes that `unfreeze` can undo, and the modules that are kept in eval
    mode. The temporary freeze of a `with as_frozen(...)` statement is not included.

    Args:
        module: Any module.

    Returns:
        Plain data, which `json.dump` and `torch.save` can store.
    """
    with LOCK:
        tree = Tree(module)
        paths = Paths.of_tree(tree)
        # `ensure_records` gives every parameter a record, and `ensure_holds` every module a hold.
        records = {param: record for _, param, record in ensure_records(tree)}
        path_by_token = {
            token: paths.name_of(part) for token, part in modules_by_token(tree.modules).items()
        }
        parameters = {
            name: _describe_param(param, records[param], path_by_token)
            for name, param in paths.tensors().items()
        }
        holds = ensure_holds(tree)
        modules = {}
        for name, part in paths.modules().items():
            hold = holds[part]
            # Save a module only if it stays in eval mode outside blocks, or a call has selected it.
            if hold.is_lasting or hold.claims:
                modules[name] = _describe_hold(hold, path_by_token)
    return {"version": VERSION, "parameters": parameters, "modules": modules}


def _describe_param(
    param: nn.Parameter, record: Record, path_by_token: dict[Any, str]
) -> dict[str, Any]:
    """A parameter's item in a freeze state.

    The item's "requires_grad" is the flag that the parameter has outside `as_frozen()` blocks. A
    freeze's "requires_grad" is the flag from just before that freeze. Its "by" is the path of
    the module that it was called on, or None if that is outside the module that is being saved.
    """
    saved: dict[str, Any] = {
        "requires_grad": record.trains_outside_as_frozen(param),
        "freezes": [
            {
                "by": path_by_token.get(freeze.by),
                "eval": freeze.eval,
                "requires_grad": freeze.was_trainable,
            }
            for freeze in record.freezes
        ],
    }
    cells = frozen_cells_of(param)
    if cells:
        saved["entries"] = cells_to_data(cells, path_by_token)
    return saved


def _describe_hold(hold: Hold, path_by_token: dict[Any, str]) -> dict[str, Any]:
    """A module's item in a freeze state.

    - "resumes_training" is the mode to return to, or None if the module has no lasting hold.
    - "stats" is whether `freeze_stats` keeps the module in eval mode.
    - "freezes" has the claims. A claim's "by" is the path of the module that the call was made on,
      or None if that is outside the module that is being saved. Its "direct" is whether a selector
      picked this very module, and not only an ancestor.
    """
    return {
        "resumes_training": hold.mode_after_hold if hold.is_lasting else None,
        "stats": hold.has_frozen_stats,
        "freezes": [
            {"by": path_by_token.get(claim.by), "eval": claim.eval, "direct": claim.picked_directly}
            for claim in hold.claims
        ],
    }


@transaction
def load_freeze_state(module: nn.Module, state: Mapping[str, Any]) -> None:
    """Freeze a model exactly as it was when `freeze_state` was called.

    >>> state = freezable.freeze_state(freezable.freeze(model, "encoder"))
    >>> _ = freezable.unfreeze(model)
    >>> freezable.load_freeze_state(model, state)
    >>> freezable.num_trainable(model), freezable.num_trainable(freezable.unfreeze(model))
    (18, 74)

    The saved freezes replace those that the model has, and `unfreeze` can undo them as before. If a
    saved freeze had no `eval=` and the model's own has one, the model's `eval=` is kept.

    Args:
        module: A model that is built like the one that was saved.
        state: What `freeze_state` returned.

    Raises:
        FreezableError: If the state is damaged, comes from a newer format, or is for another
            model. Nothing is changed then.
    """
    state = checked_state(state)
    with LOCK:
        tree = Tree(module)
        paths = Paths.of_tree(tree)
        params = paths.tensors()
        modules = paths.modules()
        _check_matches_model(state, params, modules)
        edit = Edit(tree)  # has the records and holds, and restores them after an error
        token_for = _token_lookup(modules)

        cells = {name: _read_cells(state, name, token_for) for name in params}
        for name, param in params.items():
            saved = state["parameters"][name]
            _load_param(param, edit.records[param], saved, cells[name], token_for)
        for name, part in modules.items():
            _load_hold(edit.holds[part], state["modules"].get(name, {}), token_for)
        edit.update_modes_and_notify()  # begins and ends holds, as the new freezes require
        _defer_modes_after_holds(state, modules, edit)


def _token_lookup(modules: dict[str, nn.Module]) -> _TokenFor:
    """A function from a saved freeze to the token of the module that it was called on.

    The freezes that were called outside the saved module all get one token, which no module has.
    """
    outside_token = object()

    def token_for(freeze: Mapping[str, Any]) -> object:
        if freeze["by"] is None:
            return outside_token
        return token_of(modules[freeze["by"]])

    return token_for


def _defer_modes_after_holds(
    state: Mapping[str, Any], modules: dict[str, nn.Module], edit: Edit
) -> None:
    """Restore the mode to which each held module returns when it is unfrozen.

    Setting a mode may call a user's `train()`, so this step is deferred until the lock is released.
    """
    for name, saved in state["modules"].items():
        module = modules[name]
        # The saved mode is None if the module had no lasting hold. The module may also have none
        # now, as when the model's own `eval=False` was kept. Its present mode must then stay.
        if edit.holds[module].is_lasting and saved["resumes_training"] is not None:
            defer(set_mode_now_or_after_hold, module, saved["resumes_training"])


def _load_param(
    param: nn.Parameter,
    record: Record,
    saved: Mapping[str, Any],
    cells: Cells | None,
    token_for: _TokenFor,
) -> None:
    """Replace a parameter's freezes and `requires_grad` with the saved ones.

    `saved` is the parameter's item in the state. `cells` has the saved freezes of its single
    entries, or is None if all the entries have the same freezes.
    """
    # The order of these three steps matters. `set_cells` may overwrite `record.freezes`, so the
    # model's own freezes are read before that call, and the saved freezes are assigned after it.
    freezes = _with_current_eval(saved["freezes"], record.freezes)
    set_cells(param, record, cells)
    record.freezes = tuple(
        Freeze(by=token_for(freeze), eval=freeze["eval"], was_trainable=freeze["requires_grad"])
        for freeze in freezes
    )
    # Loading weights replaces a parameter on the meta device with a new, trainable parameter. If
    # `frozen_on_meta` is set and the record has freezes, we later freeze that new parameter too.
    record.frozen_on_meta = param.is_meta
    record.set_trains_outside_as_frozen(param, saved["requires_grad"])
    if not saved["requires_grad"]:
        param.grad = None  # or momentum and weight decay would go on moving it


def _load_hold(hold: Hold, saved: Mapping[str, Any], token_for: _TokenFor) -> None:
    """Replace a module's claims, and its setting from `freeze_stats`, with the saved ones.

    `saved` is the module's item in the state. It is empty if the state has no item for the module.
    """
    claims = _with_current_eval(saved.get("freezes", ()), hold.claims)
    hold.claims = tuple(
        Claim(by=token_for(claim), eval=claim["eval"], picked_directly=claim["direct"])
        for claim in claims
    )
    hold.has_frozen_stats = saved.get("stats", False)


def _with_current_eval(
    saved: Sequence[Mapping[str, Any]], current: Sequence[Freeze | Claim]
) -> list[Mapping[str, Any]]:
    """Copy the saved freezes, and fill in each missing `eval` from the model's current freezes.

    A user may add `eval=` to a call after an error has asked for it, and then resume from a
    checkpoint that was saved without `eval=`. The user's choice must survive the load. A saved
    freeze is paired with the current freeze at the same position in the stack.
    """
    merged = list(saved)
    for position, (saved_freeze, current_freeze) in enumerate(zip(saved, current)):
        if saved_freeze["eval"] is None:
            merged[position] = {**saved_freeze, "eval": _eval_chosen_by_user(current_freeze)}
    return merged


def _eval_chosen_by_user(freeze: Freeze | Claim) -> bool | None:
    """The `eval=` that the user passed to the call which made this freeze or claim, or None."""
    # A claim *lapses* when it stops holding its module, as when a parameter under the module is
    # unfrozen. We then set its `eval` to False, which is not the user's choice.
    if isinstance(freeze, Claim) and freeze.has_lapsed:
        return None
    return freeze.eval


def _read_cells(state: Mapping[str, Any], name: str, token_for: _TokenFor) -> Cells | None:
    """The saved freezes of a parameter's entries, or None if all have the same freezes.

    This raises an error if the saved cells are damaged.
    """
    saved = state["parameters"][name]
    if "entries" not in saved:
        return None
    cells = cells_from_data(saved["entries"], token_for)
    # `cells` is None if the saved cells do not cover each entry exactly once. In a sound state,
    # `saved["freezes"]` repeats the freezes of the least frozen cell, so the two counts agree.
    if cells is None or cells.fewest_freezes != len(saved["freezes"]):
        raise damaged_state_error(
            f"state['parameters'][{name!r}]['entries']", "the parts of that parameter"
        )
    return cells


def _check_matches_model(
    state: Mapping[str, Any], params: dict[str, nn.Parameter], modules: dict[str, nn.Module]
) -> None:
    """Refuse a state that was saved for another model, and name all that differs."""
    saved_params = state["parameters"]
    unknown_params = [name for name in saved_params if name not in params]
    unknown_modules = [name for name in _modules_named_in(state) if name not in modules]
    names_by_problem = {
        "it lacks {}": [name for name in params if name not in saved_params],
        "the model lacks {}": unknown_params + unknown_modules,
        "it has {} trainable, but they are integers": [
            name
            for name, param in params.items()
            if name in saved_params and not can_train(param) and _may_train(saved_params[name])
        ],
        "its frozen entries are for another shape of {}": [
            name
            for name, saved in saved_params.items()
            if name in params and _has_entries_of_other_shape(saved, params[name])
        ],
    }
    problems = [text.format(listing(names)) for text, names in names_by_problem.items() if names]
    if problems:
        raise FreezableError(
            f"This freeze state does not fit the model: {'; '.join(problems)}. Build the model as "
            "it was when the state was saved, ties included, and change it after loading."
        )


def _may_train(saved: Mapping[str, Any]) -> bool:
    """Whether a saved parameter trains, or would if one of its freezes were undone."""
    return saved["requires_grad"] or any(freeze["requires_grad"] for freeze in saved["freezes"])


def _has_entries_of_other_shape(saved: Mapping[str, Any], param: nn.Parameter) -> bool:
    """Whether a saved parameter has freezes of single entries, for a shape that `param` lacks."""
    if "entries" not in saved:
        return False
    saved_shape: list[int] = saved["entries"]["shape"]
    return nn.parameter.is_lazy(param) or list(param.shape) != saved_shape


def _modules_named_in(state: Mapping[str, Any]) -> list[str]:
    """Each module path in the state, once: the keys of "modules", and the "by" of every freeze."""
    items = [*state["parameters"].values(), *state["modules"].values()]
    for saved in state["parameters"].values():
        if "entries" in saved:
            items += saved["entries"]["parts"]  # each part is a cell, with "freezes" of its own
    names = list(state["modules"])
    for item in items:
        names += [freeze["by"] for freeze in item["freezes"] if freeze["by"] is not None]
    return list(dict.fromkeys(names))
