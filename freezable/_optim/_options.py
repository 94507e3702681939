"""Optimizer options as a config file leaves them: numbers as strings, and names misspelt."""

import difflib
from collections.abc import Collection, Sequence
from typing import Any

from .._errors import FreezableError, warn

#: The options of torch's optimizers that are floats, or tuples of them.
_NUMERIC = (
    *("lr", "weight_decay", "momentum", "betas", "eps", "dampening", "alpha", "rho", "lr_decay"),
    *("initial_accumulator_value", "lambd", "t0", "momentum_decay", "etas", "step_sizes", "d"),
    *("beta2_decay", "ns_coefficients", "tolerance_grad", "tolerance_change", "initial_lr"),
)
_SPELLINGS = {name: name for name in _NUMERIC} | {
    "learning_rate": "lr",
    "wd": "weight_decay",
    "epsilon": "eps",
}


def with_numbers(option: str, value: Any) -> Any:
    """The value of an option, with floats for the strings that YAML makes of `1e-3`."""
    if option not in _NUMERIC:
        return value
    if isinstance(value, str):
        return number(option, value)
    if isinstance(value, Sequence) and any(isinstance(item, str) for item in value):
        return tuple(with_numbers(option, item) for item in value)
    return value


def number(option: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise FreezableError(
            f"`{option}` is {text!r}, which is not a number. Write one such as 1e-3, or several as "
            "a list, [0.9, 0.99]."
        ) from None


def warn_of_near_misses(options: Collection[str]) -> None:
    for option in options:
        if meant := _meant(option):
            warn(
                f"A rule sets {option!r}, which torch's optimizers ignore. Did you mean {meant!r}? "
                "If your own code reads it, set it on the groups that param_groups() returns."
            )


def _meant(option: str) -> str | None:
    # Other libraries' optimizers number their options: `beta1`, `momentum2`.
    if option in _NUMERIC or option[-1:].isdigit():
        return None
    name = option.lower()
    near = [spelling for spelling in _SPELLINGS if sorted(spelling) == sorted(name)]
    near += difflib.get_close_matches(name, _SPELLINGS, n=1, cutoff=0.87)
    return _SPELLINGS[near[0]] if near else None
