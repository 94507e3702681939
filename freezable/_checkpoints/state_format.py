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
#: Lightning Fabric's wrapper keeps the model under this name, which releases up to 0.2 saved as the
#: start of each path.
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
    """The state in today's format. One that is damaged or too new is refused."""
    check_type("state", state, Mapping)
    version = state.get("version")
    if isinstance(version, int):
        check_version("This freeze state was saved", version, VERSION)
    if version == 1:
        state = _from_version_1(state)
    _check_format(state, _FORMAT, "state")  # versions 2 and 3 differ only in meaning
    if state["version"] == 2:
        state = {**_with_todays_eval(state), "version": 3}
    if state["version"] != VERSION:
        raise damaged_state_error("state['version']", f"1 to {VERSION}")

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
    """Version 2 added "stats" to each module."""
    modules: Any = state.get("modules")
    is_dict = isinstance(modules, Mapping)
    if not is_dict or not all(isinstance(saved, Mapping) for saved in modules.values()):
        raise damaged_state_error("state['modules']", "a dict of dicts")
    with_stats = {name: {**saved, "stats": False} for name, saved in modules.items()}
    return {**state, "version": 2, "modules": with_stats}


def _with_todays_eval(data: Any) -> Any:
    """A copy of data in version 2, in which each "eval" means what it does in version 3."""
    if isinstance(data, list):
        return list(map(_with_todays_eval, data))
    if not isinstance(data, Mapping):
        return data
    copy = {key: _with_todays_eval(item) for key, item in data.items()}
    if isinstance(copy.get("eval"), bool):
        # In version 2, True was the default. That is now None.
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
    elif isinstance(form, dict):
        _check_dict(value, form, where)
    else:
        kinds = form if isinstance(form, tuple) else (form,)
        if type(value) not in kinds:
            raise damaged_state_error(where, " or ".join(kind.__name__ for kind in kinds))


def _check_dict(value: Any, form: dict[Any, Any], where: str) -> None:
    """Check a dict against its form, in which a key that ends in `?` may be absent."""
    if str in form:  # a dict by path, which may have any keys
        if not isinstance(value, Mapping):
            raise damaged_state_error(where, "a dict")
        forms = dict.fromkeys(value, form[str])
    else:
        forms = {key.removesuffix("?"): item for key, item in form.items()}
        required = [key for key in form if not key.endswith("?")]
        if not isinstance(value, Mapping) or not set(required) <= set(value) <= set(forms):
            raise damaged_state_error(where, f"a dict of {listing(required)}")
    for key, item in value.items():
        _check_format(item, forms[key], f"{where}[{key!r}]")
