"""Saving and restoring which parts of a model are frozen.

A `state_dict` has only values, so a run that resumes from one would forget its freezes. A freeze
state has each parameter's record and each module's hold as data that JSON can store.

- A *record* is a parameter's stack of freezes, one for each call that froze it.
- A *hold* is what keeps a module in eval mode. It has a stack of *claims*, one for each call that
  selected the module.
- A *token* is the object by which a freeze or a claim knows the module that it was called on. The
  state has that module's path instead.
- *Lasting* means from `freeze` or `train_only`, and not from a `with as_frozen()` statement.
- *Cells* are the groups of a parameter's entries (its elements) that have the same freezes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from .._core.edit import Edit
from .._core.eval_mode.guard import ensure_holds
from .._core.eval_mode.hold import Hold
from .._core.eval_mode.switch import set_mode_now_or_after_hold
from .._core.grad_map import require_records
from .._core.record import Claim, Freeze, Record, can_train
from .._core.tokens import modules_by_token, token_of
from .._core.transaction import LOCK, defer, transaction
from .._errors import FreezableError, listing
from .._torch.paths import Paths
from .._torch.tree import Tree
from .._training.entries.cells import Cells, cells_from_data, cells_of, cells_to_data, set_cells
from .state_format import VERSION, checked_state, damaged

__all__ = ["checked_state", "freeze_state", "load_freeze_state"]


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
        records = {param: record for _, param, record in require_records(tree)}
        owners = {
            owner: paths.name_of(part) for owner, part in modules_by_token(tree.modules).items()
        }
        parameters = {
            name: _describe_param(param, records[param], owners)
            for name, param in paths.tensors().items()
        }
        holds = ensure_holds(tree)
        modules = {}
        for name, part in paths.modules().items():
            hold = holds[part]
            # A module that is neither held nor claimed has nothing to save.
            if hold.is_lasting or hold.claims:
                modules[name] = _describe_hold(hold, owners)
    return {"version": VERSION, "parameters": parameters, "modules": modules}


def _describe_param(param: nn.Parameter, record: Record, owners: dict[Any, str]) -> dict[str, Any]:
    """A parameter's item in a freeze state. `owners` has the path for each module's token."""
    saved: dict[str, Any] = {
        "requires_grad": record.trains_outside_blocks(param),
        "freezes": [
            {
                "by": owners.get(freeze.by),
                "eval": freeze.eval,
                "requires_grad": freeze.was_trainable,
            }
            for freeze in record.freezes
        ],
    }
    cells = cells_of(param)
    if cells:
        saved["entries"] = cells_to_data(cells, owners)
    return saved


def _describe_hold(hold: Hold, owners: dict[Any, str]) -> dict[str, Any]:
    """A module's item in a freeze state. `owners` has the path for each module's token."""
    return {
        "resumes_training": hold.mode_after_hold if hold.is_lasting else None,
        "stats": hold.has_frozen_stats,
        "freezes": [
            {"by": owners.get(claim.by), "eval": claim.eval, "direct": claim.picked_directly}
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
        parts = paths.modules()
        _check_matches_model(state, params, parts)
        edit = Edit(tree)  # has the records and holds, and restores them after an error
        outsider = object()  # for freezes that were called above the saved module

        def owner(freeze: Mapping[str, Any]) -> object:
            """The token of the module that a saved freeze was called on."""
            if freeze["by"] is None:
                return outsider
            return token_of(parts[freeze["by"]])

        cells = {name: _read_cells(state, name, owner) for name in params}
        for name, param in params.items():
            _load_param(param, edit.records[param], state["parameters"][name], cells[name], owner)
        for name, part in parts.items():
            _load_hold(edit.holds[part], state["modules"].get(name, {}), owner)
        edit.finish()  # begins and ends holds, as the new freezes require
        # Restore the mode to which each held module returns when it is unfrozen. That may call
        # a user's `train()`, so it waits until the lock is released.
        for name, saved in state["modules"].items():
            if edit.holds[parts[name]].is_lasting and saved["resumes_training"] is not None:
                defer(set_mode_now_or_after_hold, parts[name], saved["resumes_training"])


def _load_param(
    param: nn.Parameter,
    record: Record,
    saved: Mapping[str, Any],
    cells: Cells | None,
    owner: Callable[[Any], object],
) -> None:
    """Replace a parameter's freezes and `requires_grad` with the saved ones.

    `saved` is its item in the state. `cells` has the saved freezes of its entries, if any. `owner`
    gives the token for a saved freeze.
    """
    freezes = _with_current_eval(saved["freezes"], record.freezes)
    set_cells(param, record, cells)
    record.freezes = tuple(
        Freeze(owner(freeze), freeze["eval"], freeze["requires_grad"]) for freeze in freezes
    )
    record.frozen_on_meta = param.is_meta
    record.set_trains_outside_blocks(param, saved["requires_grad"])
    if not saved["requires_grad"]:
        param.grad = None  # or momentum and weight decay would go on moving it


def _load_hold(hold: Hold, saved: Mapping[str, Any], owner: Callable[[Any], object]) -> None:
    """Replace a module's claims with the saved ones.

    `saved` is its item in the state, and is empty if it had none. `owner` gives the token for a
    saved claim.
    """
    claims = _with_current_eval(saved.get("freezes", ()), hold.claims)
    hold.claims = tuple(Claim(owner(claim), claim["eval"], claim["direct"]) for claim in claims)
    hold.has_frozen_stats = saved.get("stats", False)


def _with_current_eval(
    saved: Sequence[Mapping[str, Any]], current: Sequence[Freeze | Claim]
) -> list[Mapping[str, Any]]:
    """Where a saved freeze has no `eval`, take that of the model's freeze at the same position.

    A user may add `eval=` to a call after an error has asked for it, and then resume from a
    checkpoint that was saved without it. That choice must survive the load.

    A claim *lapses* when its module no longer needs holding, as when the layer around a dropout
    is unfrozen. We then set its `eval` to False. That was not the user's choice, so it is skipped.
    """
    answered = list(saved)
    for position, (entry, own) in enumerate(zip(saved, current)):
        has_lapsed = isinstance(own, Claim) and own.has_lapsed
        if entry["eval"] is None and not has_lapsed:
            answered[position] = {**entry, "eval": own.eval}
    return answered


def _read_cells(
    state: Mapping[str, Any], name: str, owner: Callable[[Any], object]
) -> Cells | None:
    """The saved freezes of a parameter's entries, or None if they all have the same ones."""
    saved = state["parameters"][name]
    if "entries" not in saved:
        return None
    cells = cells_from_data(saved["entries"], owner)
    # The parameter's own freezes must be as many as those of its least frozen entries.
    if cells is None or cells.fewest != len(saved["freezes"]):
        raise damaged(f"state['parameters'][{name!r}]['entries']", "the parts of that parameter")
    return cells


def _check_matches_model(
    state: Mapping[str, Any], params: dict[str, nn.Parameter], parts: dict[str, nn.Module]
) -> None:
    """Refuse a state that was saved for another model, and name all that differs."""
    saved = state["parameters"]
    lacking = [name for name in params if name not in saved]
    unknown = [name for name in saved if name not in params]
    unknown += [name for name in _modules_named_in(state) if name not in parts]
    integers = []
    for name, param in params.items():
        if name in saved and not can_train(param):
            items = [saved[name], *saved[name]["freezes"]]
            if any(item["requires_grad"] for item in items):
                integers.append(name)
    reshaped = []
    for name, item in saved.items():
        if name in params and "entries" in item:
            param = params[name]
            if nn.parameter.is_lazy(param) or list(param.shape) != item["entries"]["shape"]:
                reshaped.append(name)

    problems = {
        "it lacks {}": lacking,
        "the model lacks {}": unknown,
        "it has {} trainable, but they are integers": integers,
        "its frozen entries are for another shape of {}": reshaped,
    }
    found = [text.format(listing(names)) for text, names in problems.items() if names]
    if found:
        raise FreezableError(
            f"This freeze state does not fit the model: {'; '.join(found)}. Build the model as it "
            "was when the state was saved, ties included, and change it after loading."
        )


def _modules_named_in(state: Mapping[str, Any]) -> list[str]:
    """The paths of the modules that have an item, or that a freeze was called on."""
    items = [*state["parameters"].values(), *state["modules"].values()]
    for saved in state["parameters"].values():
        if "entries" in saved:
            items += saved["entries"]["parts"]
    names = list(state["modules"])
    for item in items:
        names += [freeze["by"] for freeze in item["freezes"] if freeze["by"] is not None]
    return list(dict.fromkeys(names))
