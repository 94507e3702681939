"""Finding the weights inside a training checkpoint.

Every trainer lays out its checkpoints in its own way, and some have several sets of weights::

    {"epoch": 3, "model": {...}, "ema": {...}, "optimizer": {...}}

We take the dict that has the model's names. If several do, the user must choose with `key=`.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from .._errors import FreezableError, listing, warn
from .._torch.paths import join
from .compact import MANIFEST, unpack
from .names import EXTRA_STATE, Guess, Names, guess_prefix

#: Where trainers usually put the weights. Such an entry is read without a warning about others.
_USUAL_KEYS = ("state_dict", "model", "model_state_dict")


def find_weights(
    checkpoint: Mapping[Any, Any], key: str | None, label: str, names: Names
) -> tuple[str, Any]:
    """The dotted key of the weights, which is "" for the top level, and the dict under that key.

    `key` is the user's choice, if any. `label` names the checkpoint in messages. `names` translates
    its keys into the model's names.
    """
    entries = {
        path: entry
        for path, entry in _dicts_in(checkpoint)
        if all(isinstance(name, str) for name in entry)
    }
    with_tensors = {
        path: entry
        for path, entry in entries.items()
        if any(isinstance(value, Tensor) for value in entry.values())
    }
    if key is not None:
        if key not in entries:
            raise FreezableError(
                f"{label} has no dict of weights at key={key!r}. Its dicts with tensors are "
                f"{listing(with_tensors) or 'none'}, where '' is the top level."
            )
    elif len(with_tensors) == 1:
        key = next(iter(with_tensors))
    elif with_tensors:
        key = _choose(with_tensors, label, names)
    elif "" in entries and (names.count_matches(checkpoint) or not checkpoint):
        key = ""  # a state dict without tensors, such as one with only extra state
    else:
        raise FreezableError(
            f"{label} holds no weights, only {listing(checkpoint)}. Save model.state_dict()."
        )
    return key, entries[key]


def _dicts_in(
    entry: Mapping[Any, Any], path: str = "", depth: int = 3
) -> Iterator[tuple[str, Any]]:
    """This dict and those up to `depth` levels inside it, each with its dotted key.

    An optimizer's state dict is skipped, and so is a module's extra state.
    """
    if "param_groups" in entry:
        return
    yield path, entry
    if depth == 0:
        return
    for name, value in entry.items():
        if isinstance(value, Mapping) and not str(name).endswith(EXTRA_STATE):
            yield from _dicts_in(value, join(path, str(name)), depth - 1)


def _choose(entries: dict[str, Any], label: str, names: Names) -> str:
    """The one entry that has the model's names, or else the one that has them under a prefix.

    If several qualify, or none does, the user is asked to choose.
    """
    states = {
        path: unpack(entry, label) if MANIFEST in entry else entry
        for path, entry in entries.items()
    }
    matches: dict[str, int] = {}
    guesses: dict[str, Guess] = {}
    for path, state in states.items():
        count = names.count_matches(state)
        if count:
            matches[path] = count
        else:
            guesses[path] = guess_prefix(state, names.paths)

    under_a_prefix = [path for path, guess in guesses.items() if guess.hits]
    best = list(matches) or under_a_prefix or list(states)
    if len(best) > 1:
        # The message suggests the largest, and of equally large ones the last.
        likely = max(reversed(best), key=lambda path: len(states[path]))
        raise FreezableError(
            f"{label} has several entries that could be the weights: {listing(best, 20)}. "
            f"Pass one of them, or choose with load_weights(..., key={likely!r})."
        )
    chosen = best[0]
    # The match may be an average such as "ema", with the real weights beside it under a prefix.
    if matches and chosen not in _USUAL_KEYS:
        rivals = [path for path, guess in guesses.items() if guess.hits >= matches[chosen]]
        if rivals:
            rival = rivals[0]
            warn(
                f"{label} has the model's names in {chosen!r}, which is read, but {rival!r} could "
                f"be the weights too. Choose with load_weights(..., key={chosen!r}), or with "
                f"key={rival!r}, rename={guesses[rival].rename!r}."
            )
    return chosen
