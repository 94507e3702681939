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
from .names import EXTRA_STATE, KeyTranslator, PrefixGuess, guess_prefix

#: Where trainers usually put the weights. Such an entry is read without a warning about others.
_USUAL_KEYS = ("state_dict", "model", "model_state_dict")


def find_weights(
    checkpoint: Mapping[Any, Any], key: str | None, label: str, translator: KeyTranslator
) -> tuple[str, Any]:
    """The dotted key of the weights, which is "" for the top level, and the dict under that key.

    `key` is the user's choice, if any. `label` names the checkpoint in messages.
    """
    entries = {
        path: entry
        for path, entry in _dicts_in(checkpoint)
        if all(isinstance(name, str) for name in entry)
    }
    with_tensors = {path: entry for path, entry in entries.items() if _has_tensors(entry)}
    if key is not None:
        if key not in entries:
            raise FreezableError(
                f"{label} has no dict of weights at key={key!r}. Its dicts with tensors are "
                f"{listing(with_tensors) or 'none'}, where '' is the top level."
            )
        return key, entries[key]
    if with_tensors:
        chosen = _choose_entry(with_tensors, label, translator)
        return chosen, entries[chosen]
    # A model's state dict has no tensors if it is empty, or has only extra state.
    if "" in entries and (translator.count_matches(checkpoint) or not checkpoint):
        return "", entries[""]
    raise FreezableError(
        f"{label} holds no weights, only {listing(checkpoint)}. Save model.state_dict()."
    )


def _has_tensors(entry: Mapping[Any, Any]) -> bool:
    return any(isinstance(value, Tensor) for value in entry.values())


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


def _choose_entry(entries: dict[str, Any], label: str, translator: KeyTranslator) -> str:
    """The key of the only entry, or of the one with the model's names, or with them under a prefix.

    If several qualify, or none does, an error asks the user to choose. A close call only warns.
    """
    if len(entries) == 1:
        return next(iter(entries))
    states = {
        path: unpack(entry, label) if MANIFEST in entry else entry
        for path, entry in entries.items()
    }
    match_counts = {path: translator.count_matches(state) for path, state in states.items()}
    with_model_names = [path for path in states if match_counts[path]]
    guesses = {
        path: guess_prefix(state, translator.paths)
        for path, state in states.items()
        if not match_counts[path]
    }
    with_prefixed_names = [path for path, guess in guesses.items() if guess.hits]

    candidates = with_model_names or with_prefixed_names or list(states)
    if len(candidates) > 1:
        raise _ambiguity_error({path: states[path] for path in candidates}, label)
    chosen = candidates[0]
    if with_model_names and chosen not in _USUAL_KEYS:
        _warn_if_rivalled(chosen, match_counts[chosen], guesses, label)
    return chosen


def _ambiguity_error(candidates: dict[str, Any], label: str) -> FreezableError:
    """The error that asks the user to choose. It suggests the last of the largest entries."""
    likely = max(reversed(candidates), key=lambda path: len(candidates[path]))
    return FreezableError(
        f"{label} has several entries that could be the weights: {listing(candidates, limit=20)}. "
        f"Pass one of them, or choose with load_weights(..., key={likely!r})."
    )


def _warn_if_rivalled(
    chosen: str, match_count: int, guesses: dict[str, PrefixGuess], label: str
) -> None:
    """Warn if another entry, with its prefix renamed, would match as many names as the chosen one.

    The chosen entry may be an average such as "ema", with the real weights beside it.
    """
    rivals = [path for path, guess in guesses.items() if guess.hits >= match_count]
    if not rivals:
        return
    rival = rivals[0]
    warn(
        f"{label} has the model's names in {chosen!r}, which is read, but {rival!r} could "
        f"be the weights too. Choose with load_weights(..., key={chosen!r}), or with "
        f"key={rival!r}, rename={guesses[rival].rename!r}."
    )
