"""From whatever a user has saved to a flat dict of weights under the model's own names."""

import os
from collections.abc import Callable, Container, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._errors import FreezableError, check_type, listing, warn
from .._torch.paths import Paths, join
from .._torch.private.fsdp import is_sharded
from .._torch.questions import Question
from .._torch.tree import Tree, unwrap
from .._training.distributed.sharded import check_whole
from .compact import MANIFEST, unpack
from .files import read
from .names import EXTRA_STATE, Names, Rename, guess_prefix, without_wrappers

Source = nn.Module | Mapping[str, Any] | str | os.PathLike[str]
_USUAL_ENTRIES = ("state_dict", "model", "model_state_dict")


class Weights(NamedTuple):
    values: dict[str, Any]
    #: The versions that `state_dict` notes for each module.
    metadata: dict[str, Any]
    #: The nested entry of a checkpoint that they come from.
    key: str | None = None
    #: The file that they come from, as the user has named it.
    path: str | None = None
    #: Whether they are compact changes, so that some of the values may be `Omitted`.
    is_compact: bool = False


@Question
def in_todays_layout(values: dict[str, Any], paths: Paths) -> dict[str, Any]:
    """Saved values, converted if a library saves in another layout than its modules have."""
    return values


@Question
def never_saved(paths: Paths) -> dict[str, Callable[[], object]]:
    """The tables that a library leaves out of its files, each with a function that builds it."""
    return {}


@Question
def check_not_offloaded(paths: Paths, selection: Container[object] | None = None) -> None:
    """Refuse tensors whose values a library keeps elsewhere."""


def whole(value: Any) -> Any:
    """A sharded tensor in full. Every rank has to ask for it."""
    return value.full_tensor() if is_sharded(value) else value


def state_of(module: nn.Module) -> Weights:
    """A module's `state_dict`, without the names of wrappers."""
    paths = Paths.of_tree(Tree(module))
    check_whole(module)
    state = unwrap(module).state_dict()
    values = {without_wrappers(key, paths): value for key, value in state.items()}
    versions = {without_wrappers(path, paths): v for path, v in _metadata(state).items()}
    return Weights(values, versions)


def _metadata(state: Mapping[str, Any]) -> Mapping[str, Any]:
    return getattr(state, "_metadata", None) or {}


def read_weights(
    source: object,
    paths: Paths,
    key: str | None = None,
    rename: Rename | None = None,
    *,
    convert: bool = True,
) -> Weights:
    """With `convert=False`, tensors keep a library's saved layout, and so take no memory."""
    check_type("key", key, str, type(None))
    names = Names(paths, rename)
    if isinstance(source, nn.Module):
        if key is not None:
            raise FreezableError(
                "key= picks an entry of a checkpoint. For a part of a module, pass that part."
            )
        return Weights(*names.translate(*state_of(source)[:2]))
    label, path = "The source", None
    if isinstance(source, str | os.PathLike):
        if not (path := os.fspath(source)):
            raise FreezableError("The path is empty. Name a file, or '.' for the current folder.")
        label, source = f"'{path}'", read(Path(path).expanduser())
        if not isinstance(source, Mapping):
            raise FreezableError(
                f"{label} holds a {type(source).__name__}, not weights by name. Save "
                "model.state_dict()."
            )
    elif not isinstance(source, Mapping):
        raise TypeError(
            f"The source must be a module, a state dict or a path, not {type(source).__name__}."
        )
    key, state = _entry(source, key, label, names)
    if MANIFEST in state:  # these have the names of a model, never those of an older layout
        values, versions = names.translate(unpack(state, label), _metadata(state))
        return Weights(values, versions, key or None, path, is_compact=True)
    values, versions = names.translate(state, _metadata(state))
    if convert:
        values = in_todays_layout(values, paths)
    return Weights(values, versions, key or None, path)


def _nested(entry: Mapping[Any, Any], path: str = "", depth: int = 3) -> Iterator[tuple[str, Any]]:
    """The dicts in a checkpoint, by dotted key, apart from an optimizer's."""
    if "param_groups" not in entry:
        yield path, entry
        for name, value in entry.items() if depth else ():
            if isinstance(value, Mapping) and not str(name).endswith(EXTRA_STATE):
                yield from _nested(value, join(path, str(name)), depth - 1)


def _entry(
    checkpoint: Mapping[Any, Any], key: str | None, label: str, names: Names
) -> tuple[str, Any]:
    """The dict in a checkpoint that holds the weights, and its key."""
    entries = {
        path: entry
        for path, entry in _nested(checkpoint)
        if all(isinstance(name, str) for name in entry)
    }
    candidates = {
        path: e for path, e in entries.items() if any(isinstance(v, Tensor) for v in e.values())
    }
    if key is not None:
        if key not in entries:
            raise FreezableError(
                f"{label} has no dict of weights at key={key!r}. Its dicts with tensors are "
                f"{listing(candidates) or 'none'}, where '' is the top level."
            )
    elif candidates:
        key = _choose(candidates, label, names) if len(candidates) > 1 else next(iter(candidates))
    elif "" in entries and (names.fit(checkpoint) or not checkpoint):
        key = ""
    else:
        raise FreezableError(
            f"{label} holds no weights, only {listing(checkpoint)}. Save model.state_dict()."
        )
    return key, entries[key]


def _choose(candidates: dict[str, Any], label: str, names: Names) -> str:
    """The one entry that has the model's names, or else the one that has them under a prefix."""
    candidates = {p: unpack(e, label) if MANIFEST in e else e for p, e in candidates.items()}
    fits = {path: hits for path, entry in candidates.items() if (hits := names.fit(entry))}
    guesses = {p: guess_prefix(e, names.paths) for p, e in candidates.items() if p not in fits}
    best = list(fits) or [path for path, guess in guesses.items() if guess.hits] or list(candidates)
    if len(best) > 1:
        likely = max(reversed(best), key=lambda path: len(candidates[path]))
        raise FreezableError(
            f"{label} has several entries that could be the weights: {listing(best, 20)}. "
            f"Pass one of them, or choose with load_weights(..., key={likely!r})."
        )
    chosen = best[0]
    if fits and chosen not in _USUAL_ENTRIES:
        for path in [path for path, guess in guesses.items() if guess.hits >= fits[chosen]][:1]:
            warn(
                f"{label} has the model's names in {chosen!r}, which is read, but {path!r} could "
                f"be the weights too. Choose with load_weights(..., key={chosen!r}), or with "
                f"key={path!r}, rename={guesses[path].rename!r}."
            )
    return chosen
