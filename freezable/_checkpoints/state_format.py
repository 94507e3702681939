"""The stored format of a freeze state, and how the formats of older releases are read.

A *freeze state* is the plain data in which `freeze_state` describes what is frozen. It usually
comes from a file, which may be old, damaged or edited. It is converted and checked in full before
any of it is applied to a model.
"""

from collections.abc import Mapping
from typing import Any

from .._core.record import upgrade_saved_eval
from .._errors import FreezableError, check_type, check_version, listing

VERSION = 3
#: Lightning Fabric's wrapper keeps the model under this name. Our releases up to 0.2 saved the name
#: at the start of each path.
_OLD_PREFIX = "_forward_module"
#: The path of the module that a freeze was called on, or None if that is outside the saved model.
_OWNER = (str, type(None))
_EVAL = (bool, type(None))
#: A part of a parameter, all of whose entries have the same freezes.
_PART = {
    "rows?": [int],
    "mask?": str,
    "shape?": [int],
    "off_by_hand?": bool,
    "freezes": [{"by": _OWNER, "eval": _EVAL}],
}
#: A type or a tuple of types stands for a value of that type, `[form]` for a list, and
#: `{str: form}` for a dict by path. A key that ends in "?" may be absent.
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


def checked_state(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Convert a freeze state to today's format. Refuse a state that is damaged or too new."""
    check_type("state", state, Mapping)
    version = state.get("version")
    if isinstance(version, int):
        check_version("This freeze state was saved", version, VERSION)
    if version == 1:
        state = _from_version_1(state)
    # Version 2 has the same keys and types as version 3, so we can check it before converting it.
    _check_format(state, _FORMAT, "state")
    if state["version"] == 2:
        state = {**_with_todays_eval(state), "version": 3}
    if state["version"] != VERSION:  # only a version below 1 is left to refuse
        raise damaged_state_error("state['version']", f"1 to {VERSION}")

    # An old state that was saved through Lightning Fabric has the wrapper's name in every path.
    names = state["parameters"]
    if names and all(name.startswith(f"{_OLD_PREFIX}.") for name in names):
        return dict(_without_old_prefix(state))
    return state


def damaged_state_error(where: str, expected: str) -> FreezableError:
    return FreezableError(
        f"This freeze state is damaged: {where} should be {expected}. Pass what freeze_state() "
        "returned, unchanged."
    )


def _from_version_1(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Convert a state from version 1 to version 2, which added "stats" to each module."""
    modules: Any = state.get("modules")
    is_dict = isinstance(modules, Mapping)
    if not is_dict or not all(isinstance(saved, Mapping) for saved in modules.values()):
        raise damaged_state_error("state['modules']", "a dict of dicts")
    with_stats = {name: {**saved, "stats": False} for name, saved in modules.items()}
    return {**state, "version": 2, "modules": with_stats}


def _with_todays_eval(data: Any) -> Any:
    """Copy a version 2 state, or a part of one, and turn each `"eval": True` into `"eval": None`.

    True was the default of `eval` in version 2, and None is the default in version 3.
    """
    if isinstance(data, list):
        return list(map(_with_todays_eval, data))
    if not isinstance(data, Mapping):
        return data
    copy = {key: _with_todays_eval(item) for key, item in data.items()}
    if isinstance(copy.get("eval"), bool):
        copy["eval"] = upgrade_saved_eval(copy["eval"], version=2)
    return copy


def _without_old_prefix(data: Any) -> Any:
    """A copy in which no path, as a key or as a value, starts with `_OLD_PREFIX`."""
    if isinstance(data, Mapping):
        return {_without_old_prefix(key): _without_old_prefix(item) for key, item in data.items()}
    if isinstance(data, list):
        return list(map(_without_old_prefix, data))
    if isinstance(data, str):
        first, _, rest = data.partition(".")
        if first == _OLD_PREFIX:
            return rest
    return data


def _check_format(value: Any, form: Any, where: str) -> None:
    """Refuse a value that lacks this form, a part of `_FORMAT`. `where` names it in the error."""
    if isinstance(form, list):
        if not isinstance(value, list):
            raise damaged_state_error(where, "a list")
        for index, item in enumerate(value):
            _check_format(item, form[0], f"{where}[{index}]")
    elif isinstance(form, dict) and str in form:
        _check_dict_by_path(value, form[str], where)
    elif isinstance(form, dict):
        _check_dict_with_fixed_keys(value, form, where)
    else:
        kinds = form if isinstance(form, tuple) else (form,)
        if type(value) not in kinds:
            raise damaged_state_error(where, " or ".join(kind.__name__ for kind in kinds))


def _check_dict_by_path(value: Any, item_form: Any, where: str) -> None:
    """Check a dict that may have any keys, and each of whose items must have `item_form`."""
    if not isinstance(value, Mapping):
        raise damaged_state_error(where, "a dict")
    for path, item in value.items():
        _check_format(item, item_form, f"{where}[{path!r}]")


def _check_dict_with_fixed_keys(value: Any, form: dict[str, Any], where: str) -> None:
    """Check a dict against a form such as `{"rows?": [int]}`, where "?" marks an optional key."""
    form_by_key = {key.removesuffix("?"): item_form for key, item_form in form.items()}
    required = [key for key in form if not key.endswith("?")]
    has_right_keys = (
        isinstance(value, Mapping)
        and all(key in value for key in required)
        and all(key in form_by_key for key in value)
    )
    if not has_right_keys:
        raise damaged_state_error(where, f"a dict of {listing(required)}")
    for key, item in value.items():
        _check_format(item, form_by_key[key], f"{where}[{key!r}]")
