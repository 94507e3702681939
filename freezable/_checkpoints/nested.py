"""Finding the weights inside a training checkpoint.

Every trainer lays out its checkpoints in its own way, and some have several sets of weights::

    {"epoch": 3, "model": {...}, "ema": {...}, "optimizer": {...}}

We take the dict that has the model's names. If several do, the user must choose with `key=`.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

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

    `key` is the user's choice, if any. `label` names the checkpoint in messages. `translator`
    matches a dict's keys with the model's names.
    """
    # Only a dict whose keys are all strings can be a state dict.
    entries = {
        dotted_key: entry
        for dotted_key, entry in _dicts_in(checkpoint)
        if all(isinstance(name, str) for name in entry)
    }
    with_tensors = {
        dotted_key: entry for dotted_key, entry in entries.items() if _has_tensors(entry)
    }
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
    # No dict has tensors, but the model may have none either. The state dict of such a model is
    # empty, or has only what `get_extra_state` returned. Accept the checkpoint if it is like that.
    may_be_state_dict = "" in entries  # its keys are strings, and it is not an optimizer's state
    if may_be_state_dict:
        has_model_names = translator.count_top_level_matches(checkpoint) > 0
        if has_model_names or not checkpoint:
            return "", entries[""]
    raise FreezableError(
        f"{label} holds no weights, only {listing(checkpoint)}. Save model.state_dict()."
    )


def _has_tensors(entry: Mapping[Any, Any]) -> bool:
    return any(isinstance(value, Tensor) for value in entry.values())


def _dicts_in(
    entry: Mapping[Any, Any], dotted_key: str = "", depth: int = 3
) -> Iterator[tuple[str, Any]]:
    """Yield `entry` and the dicts up to `depth` levels inside it, each with its dotted key.

    Two kinds of dict are skipped, since their tensors could be mistaken for the weights: an
    optimizer's state dict, and what a module's `get_extra_state` returned.
    """
    if "param_groups" in entry:
        return
    yield dotted_key, entry
    if depth == 0:
        return
    for name, value in entry.items():
        if isinstance(value, Mapping) and not str(name).endswith(EXTRA_STATE):
            yield from _dicts_in(value, join(dotted_key, str(name)), depth - 1)


class _Candidate(NamedTuple):
    """A dict of tensors inside a checkpoint, and how well its keys match the model."""

    #: Where the dict lies in the checkpoint, as the user would write it for `key=`.
    key: str
    size: int
    #: How many of the model's names the dict has.
    matches: int
    #: For a dict without matches, the change of prefix that would give it the most.
    prefix_guess: PrefixGuess


def _as_candidate(key: str, state: Mapping[str, Any], translator: KeyTranslator) -> _Candidate:
    matches = translator.count_top_level_matches(state)
    if matches:
        return _Candidate(key, len(state), matches, PrefixGuess(rename={}, hits=0))
    return _Candidate(key, len(state), matches, guess_prefix(state, translator.paths))


def _choose_entry(entries: dict[str, Any], label: str, translator: KeyTranslator) -> str:
    """Decide which of a checkpoint's dicts of tensors has the weights, and return its key.

    A dict that has the model's names is preferred. Next comes a dict that would have those names
    under another prefix. If several dicts are equally preferred, an error asks the user to choose.

    The preference may be wrong. Suppose that "ema" has the model's names, and "state_dict" has them
    all with "model." in front. Then "ema" is chosen with a warning, since that is not a usual key.
    """
    if len(entries) == 1:
        return next(iter(entries))
    # A dict with a manifest is in our compact format, and shows the model's names once unpacked.
    states = {
        key: unpack(entry, label) if MANIFEST in entry else entry for key, entry in entries.items()
    }
    candidates = [_as_candidate(key, state, translator) for key, state in states.items()]
    with_model_names = [candidate for candidate in candidates if candidate.matches]
    with_prefixed_names = [candidate for candidate in candidates if candidate.prefix_guess.hits]

    preferred = with_model_names or with_prefixed_names or candidates
    if len(preferred) > 1:
        raise _ambiguity_error(preferred, label)
    chosen = preferred[0]
    if chosen.matches and chosen.key not in _USUAL_KEYS:
        _warn_if_rivalled(chosen, with_prefixed_names, label)
    return chosen.key


def _ambiguity_error(candidates: list[_Candidate], label: str) -> FreezableError:
    """The error that asks the user to choose.

    Its example of `key=` names the largest dict, since a small one may be only a callback's state.
    Among equally large dicts it names the last: "ema" for `{"model": ..., "ema": ...}`.
    """
    keys = [candidate.key for candidate in candidates]
    likely = max(reversed(candidates), key=lambda candidate: candidate.size)
    return FreezableError(
        f"{label} has several entries that could be the weights: {listing(keys, limit=20)}. "
        f"Pass one of them, or choose with load_weights(..., key={likely.key!r})."
    )


def _warn_if_rivalled(chosen: _Candidate, others: list[_Candidate], label: str) -> None:
    """Warn if another entry, with its prefix renamed, would match as many names as `chosen` does.

    The chosen entry may be an average such as "ema", with the real weights beside it.
    """
    rivals = [other for other in others if other.prefix_guess.hits >= chosen.matches]
    if not rivals:
        return
    rival = rivals[0]
    warn(
        f"{label} has the model's names in {chosen.key!r}, which is read, but {rival.key!r} could "
        f"be the weights too. Choose with load_weights(..., key={chosen.key!r}), or with "
        f"key={rival.key!r}, rename={rival.prefix_guess.rename!r}."
    )
