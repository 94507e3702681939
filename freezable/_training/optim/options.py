"""Catching slips in the options of a parameter group.

torch accepts any key in a group and ignores those that it does not know, so `learning_rate` in
place of `lr` goes unnoticed. And PyYAML reads `1e-3` as a string, which fails only at a step.
"""

import difflib
from collections.abc import Iterable, Sequence
from typing import Any

from ..._errors import FreezableError, warn

#: The options of torch's optimizers that are floats, or tuples of them.
_NUMERIC = (
    *("lr", "weight_decay", "momentum", "betas", "eps", "dampening", "alpha", "rho", "lr_decay"),
    *("initial_accumulator_value", "lambd", "t0", "momentum_decay", "etas", "step_sizes", "d"),
    *("beta2_decay", "ns_coefficients", "tolerance_grad", "tolerance_change", "initial_lr"),
)
#: What a user may write, with torch's name for it.
_SPELLINGS = {name: name for name in _NUMERIC} | {
    "learning_rate": "lr",
    "wd": "weight_decay",
    "epsilon": "eps",
}


def parse_numeric_option(option: str, value: Any) -> Any:
    """Turn the strings in a numeric option into floats, and return any other value as it is.

    An `lr` of "1e-3" becomes 0.001, and `betas` of ["0.9", 0.99] become (0.9, 0.99).
    """
    if option not in _NUMERIC:
        return value
    if isinstance(value, str):
        return parse_number(option, value)
    if isinstance(value, Sequence) and any(isinstance(item, str) for item in value):
        return tuple(parse_numeric_option(option, item) for item in value)
    return value


def parse_number(option: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise FreezableError(
            f"`{option}` is {text!r}, which is not a number. Write one such as 1e-3, or several as "
            "a list, [0.9, 0.99]."
        ) from None


def warn_of_misspelt_options(options: Iterable[str]) -> None:
    """Warn of each option that looks like a misspelling of one of torch's."""
    for option in options:
        meant = _option_meant_by(option)
        if meant:
            warn(
                f"A rule sets {option!r}, which torch's optimizers ignore. Did you mean {meant!r}? "
                "If your own code reads it, set it on the groups that param_groups() returns."
            )


def _option_meant_by(option: str) -> str | None:
    """The option of torch's that `option` seems to misspell, or None."""
    if option in _NUMERIC:
        return None
    if option[-1:].isdigit():  # other libraries number their options: `beta1`, `momentum2`
        return None
    name = option.lower()
    # First look for a spelling with the same letters, in any order. That finds `wd` itself, and
    # also a slip such as `rl`, which is too short for difflib to match.
    anagrams = [spelling for spelling in _SPELLINGS if sorted(spelling) == sorted(name)]
    if anagrams:
        return _SPELLINGS[anagrams[0]]
    # The cutoff is low enough to match `momentun` to `momentum`. It is too high to match
    # `layer_decay`, a real option of other libraries, to `lr_decay`.
    similar = difflib.get_close_matches(name, _SPELLINGS, n=1, cutoff=0.87)
    if similar:
        return _SPELLINGS[similar[0]]
    return None
