"""A model's freezes as JSON-ready data, which `state_dict` does not carry."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from .._core.edit import Edit
from .._core.eval_mode.guard import holds_of
from .._core.eval_mode.switch import change_mode
from .._core.grad_map import require_records
from .._core.record import Claim, Freeze, can_train, stored_eval
from .._core.tokens import token, tokens
from .._core.transaction import LOCK, afterwards, transaction
from .._errors import FreezableError, check_type, check_version, listing
from .._torch.paths import Paths
from .._torch.tree import Tree
from .._training.entries.cells import Cells, cells_from_data, cells_of, cells_to_data, set_cells

_VERSION = 3
#: Up to release 0.2 we did not look through the wrapper that has this attribute.
_OLD_PREFIX = "_forward_module"
_OWNER = (str, type(None))
_EVAL = (bool, type(None))
#: A list stands for a list of its item, and {str: ...} for a dict by path. A key that ends in "?"
#: may be absent.
_PART = {
    "rows?": [int],
    "mask?": str,
    "shape?": [int],
    "off_by_hand?": bool,
    "freezes": [{"by": _OWNER, "eval": _EVAL}],
}
_FORMAT: dict[Any, Any] = {
    "version": int,
    "parameters": {
        str: {
            "requires_grad": bool,
            "freezes": [{"by": _OWNER, "eval": _EVAL, "requires_grad": bool}],
            "entries?": {"shape": [int], "parts": [_PART]},
        }
    },
    "modules": {
        str: {
            "resumes_training": (bool, type(None)),
            "stats": bool,
            "freezes": [{"by": _OWNER, "eval": _EVAL, "direct": bool}],
        }
    },
}


def freeze_state(module: nn.Module) -> dict[str, Any]:
    """Return the flags, lasting freezes and held modes by name, as JSON-ready data.

    >>> state = freezable.freeze_state(freezable.freeze(model, "head"))
    >>> state["parameters"]["head.bias"]
    {'requires_grad': False, 'freezes': [{'by': '', 'eval': None, 'requires_grad': True}]}

    Open `as_frozen()` blocks are no part of it.
    """
    with LOCK:
        tree = Tree(module)
        paths = Paths.of_tree(tree)
        records = {param: record for _, param, record in require_records(tree)}
        owners = {owner: paths.name_of(part) for owner, part in tokens(tree.modules).items()}
        parameters: dict[str, dict[str, Any]] = {
            name: {
                "requires_grad": records[param].lasting_flag(param),
                "freezes": [
                    {"by": owners.get(f.by), "eval": f.eval, "requires_grad": f.flag}
                    for f in records[param].freezes
                ],
            }
            for name, param in paths.tensors().items()
        }
        for name, param in paths.tensors().items():
            if cells := cells_of(param):
                parameters[name]["entries"] = cells_to_data(cells, owners)
        holds = holds_of(tree)
        modules = {
            name: {
                "resumes_training": hold.resume_mode if hold.is_lasting else None,
                "stats": hold.keeps_statistics,
                "freezes": [
                    {"by": owners.get(c.by), "eval": c.eval, "direct": c.direct}
                    for c in hold.claims
                ],
            }
            for name, part in paths.modules().items()
            if (hold := holds[part]).is_lasting or hold.claims
        }
    return {"version": _VERSION, "parameters": parameters, "modules": modules}


@transaction
def load_freeze_state(module: nn.Module, state: Mapping[str, Any]) -> None:
    """Replace a model's flags, lasting freezes and held modes with those from `freeze_state`.

    >>> state = freezable.freeze_state(freezable.freeze(model, "encoder"))
    >>> _ = freezable.unfreeze(model)
    >>> freezable.load_freeze_state(model, state)
    >>> freezable.num_trainable(model), freezable.num_trainable(freezable.unfreeze(model))
    (18, 74)

    Where a saved freeze had no `eval=` and the model's own has one, the model's stays in force.
    """
    state = checked_state(state)
    with LOCK:
        tree = Tree(module)
        paths = Paths.of_tree(tree)
        params, parts = paths.tensors(), paths.modules()
        _check_names(state, params, parts)
        edit = Edit(tree)
        outsider = object()  # for freezes that were called above the saved module

        def owner(entry: Mapping[str, Any]) -> object:
            return outsider if entry["by"] is None else token(parts[entry["by"]])

        cells = {name: _read_cells(state, name, owner) for name in params}
        for name, param in params.items():
            record, saved = edit.records[param], state["parameters"][name]
            freezes = _with_answers(saved["freezes"], record.freezes)
            set_cells(param, record, cells[name])
            record.freezes = tuple(Freeze(owner(f), f["eval"], f["requires_grad"]) for f in freezes)
            record.on_meta = param.is_meta
            record.set_lasting_flag(param, saved["requires_grad"])
            if not saved["requires_grad"]:
                param.grad = None
        for name, part in parts.items():
            hold, saved = edit.holds[part], state["modules"].get(name, {})
            claims = _with_answers(saved.get("freezes", ()), hold.claims)
            hold.claims = tuple(Claim(owner(c), c["eval"], c["direct"]) for c in claims)
            hold.keeps_statistics = saved.get("stats", False)
        edit.finish()
        for name, saved in state["modules"].items():
            if edit.holds[parts[name]].is_lasting and saved["resumes_training"] is not None:
                afterwards(change_mode, parts[name], saved["resumes_training"])


def _with_answers(
    saved: Sequence[Mapping[str, Any]], present: Sequence[Freeze | Claim]
) -> list[Mapping[str, Any]]:
    """Where a saved freeze has no `eval`, take that of the model's freeze at the same position.

    A program that is asked about eval mode adds `eval=`, and then resumes from an older checkpoint.
    """
    answered = list(saved)
    for position, (entry, own) in enumerate(zip(saved, present)):
        has_lapsed = isinstance(own, Claim) and own.has_lapsed
        if entry["eval"] is None and not has_lapsed:
            answered[position] = {**entry, "eval": own.eval}
    return answered


def checked_state(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """The state in today's format. One that is damaged or too new is refused."""
    check_type("state", state, Mapping)
    if isinstance(version := state.get("version"), int):
        check_version("This freeze state was saved", version, _VERSION)
    state = _from_version_1(state) if version == 1 else state
    _check_format(state, _FORMAT, "state")
    state = _from_version_2(state) if state["version"] == 2 else state
    if state["version"] != _VERSION:
        raise _damaged("state['version']", f"1 to {_VERSION}")
    is_old = all(name.startswith(f"{_OLD_PREFIX}.") for name in state["parameters"])
    return dict(_without_old_prefix(state)) if state["parameters"] and is_old else state


def _without_old_prefix(data: Any) -> Any:
    if isinstance(data, Mapping):
        return {_without_old_prefix(key): _without_old_prefix(item) for key, item in data.items()}
    if isinstance(data, list):
        return list(map(_without_old_prefix, data))
    is_inside = isinstance(data, str) and data.partition(".")[0] == _OLD_PREFIX
    return data.partition(".")[2] if is_inside else data


def _read_cells(
    state: Mapping[str, Any], name: str, owner: Callable[[Any], object]
) -> Cells | None:
    saved = state["parameters"][name]
    if "entries" not in saved:
        return None
    cells = cells_from_data(saved["entries"], owner)
    if cells is None or cells.fewest != len(saved["freezes"]):
        raise _damaged(f"state['parameters'][{name!r}]['entries']", "the parts of that parameter")
    return cells


def _from_version_1(state: Mapping[str, Any]) -> Mapping[str, Any]:
    modules = state.get("modules")
    if not isinstance(modules, Mapping) or not all(
        isinstance(m, Mapping) for m in modules.values()
    ):
        raise _damaged("state['modules']", "a dict of dicts")
    return {
        **state,
        "version": 2,
        "modules": {n: {**m, "stats": False} for n, m in modules.items()},
    }


def _from_version_2(state: Mapping[str, Any]) -> Mapping[str, Any]:
    def converted(data: Any) -> Any:
        if isinstance(data, list):
            return list(map(converted, data))
        if not isinstance(data, Mapping):
            return data
        copy = {key: converted(item) for key, item in data.items()}
        if isinstance(copy.get("eval"), bool):
            copy["eval"] = stored_eval(copy["eval"], 2)
        return copy

    return {**converted(state), "version": 3}


def _damaged(where: str, expected: str) -> FreezableError:
    return FreezableError(
        f"This freeze state is damaged: {where} should be {expected}. Pass what freeze_state() "
        "returned, unchanged."
    )


def _check_format(value: Any, form: Any, where: str) -> None:
    if isinstance(form, list):
        if not isinstance(value, list):
            raise _damaged(where, "a list")
        for i, item in enumerate(value):
            _check_format(item, form[0], f"{where}[{i}]")
    elif isinstance(form, dict):
        keys = {key.rstrip("?"): item for key, item in form.items() if key is not str}
        required = [key for key in keys if key in form]
        if not isinstance(value, Mapping) or (keys and not {*required} <= {*value} <= {*keys}):
            raise _damaged(where, f"a dict of {listing(required)}" if keys else "a dict")
        for key, item in value.items():
            _check_format(item, form.get(str) or keys[key], f"{where}[{key!r}]")
    elif type(value) not in (kinds := form if isinstance(form, tuple) else (form,)):
        raise _damaged(where, " or ".join(kind.__name__ for kind in kinds))


def _check_names(
    state: Mapping[str, Any], params: dict[str, nn.Parameter], parts: dict[str, nn.Module]
) -> None:
    saved = state["parameters"]
    in_part = {name: entry["entries"] for name, entry in saved.items() if "entries" in entry}
    entries = [*saved.values(), *state["modules"].values()]
    entries += [part for split in in_part.values() for part in split["parts"]]
    owners = {f["by"]: None for entry in entries for f in entry["freezes"] if f["by"] is not None}
    unknown = [name for name in saved if name not in params]
    unknown += [name for name in {**state["modules"], **owners} if name not in parts]
    integers = [
        name
        for name, param in params.items()
        if name in saved and not can_train(param)
        if any(entry["requires_grad"] for entry in [saved[name], *saved[name]["freezes"]])
    ]
    problems = {
        "it lacks {}": [name for name in params if name not in saved],
        "the model lacks {}": unknown,
        "it has {} trainable, but they are integers": integers,
        "its frozen entries are for another shape of {}": [
            name
            for name, split in in_part.items()
            if (param := params.get(name)) is not None
            if nn.parameter.is_lazy(param) or list(param.shape) != split["shape"]
        ],
    }
    if found := [text.format(listing(names)) for text, names in problems.items() if names]:
        raise FreezableError(
            f"This freeze state does not fit the model: {'; '.join(found)}. Build the model as it "
            "was when the state was saved, ties included, and change it after loading."
        )
