"""From whatever a user has saved to a flat dict of weights under the model's own names."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._errors import FreezableError, check_type, closest, listing
from .._internals._distributed import is_sharded
from .._internals._wrappers import WRAPPER_NAMES
from .._paths import Paths, join
from .._tree import Tree, unwrap
from ._files import read

Source = nn.Module | Mapping[str, Any] | str | os.PathLike[str]
EXTRA_STATE = "_extra_state"


class Weights(NamedTuple):
    values: dict[str, Any]
    #: The versions that `state_dict` notes for each module.
    metadata: dict[str, Any]


def whole(value: Any) -> Any:
    """A sharded tensor in full. Every rank has to ask for it."""
    return value.full_tensor() if is_sharded(value) else value


def state_of(module: nn.Module) -> Weights:
    """A module's `state_dict`, without the names of wrappers."""
    paths = Paths.of_tree(Tree(module))
    state = unwrap(module).state_dict()
    values = {_unwrapped(key, paths): value for key, value in state.items()}
    return Weights(values, {_unwrapped(path, paths): v for path, v in _metadata(state).items()})


def _metadata(state: Mapping[str, Any]) -> Mapping[str, Any]:
    return getattr(state, "_metadata", None) or {}


def _unwrapped(key: str, paths: Paths) -> str:
    """Drop the parts of a key that are wrappers' names, unless the model has such a part."""
    if key in paths.by_name:
        return key
    path = ""
    for part in key.split("."):
        if part not in WRAPPER_NAMES or join(path, part) in paths.by_name:
            path = join(path, part)
    return path


def read_weights(
    source: object, paths: Paths, key: str | None = None, rename: Mapping[str, str] | None = None
) -> Weights:
    check_type("key", key, str, type(None))
    check_type("rename", rename, Mapping, type(None))
    for name in (name for pair in (rename or {}).items() for name in pair):
        check_type("each name in rename", name, str)
    names = _Names(paths, rename or {})
    if isinstance(source, nn.Module):
        if key is not None:
            raise FreezableError(
                "key= picks an entry of a checkpoint. For a part of a module, pass that part."
            )
        return names.translate(*state_of(source))
    label = "The source"
    if isinstance(source, str | os.PathLike):
        label, source = f"'{os.fspath(source)}'", read(Path(source).expanduser())
        if not isinstance(source, Mapping):
            raise FreezableError(
                f"{label} holds a {type(source).__name__}, not weights by name. Save "
                "model.state_dict()."
            )
    elif not isinstance(source, Mapping):
        raise TypeError(
            f"The source must be a module, a state dict or a path, not {type(source).__name__}."
        )
    state = _entry(source, key, label, names)
    return names.translate(state, _metadata(state))


def _nested(entry: Mapping[Any, Any], path: str = "", depth: int = 3) -> Iterator[tuple[str, Any]]:
    """The dicts in a checkpoint, by dotted key, apart from an optimizer's."""
    if "param_groups" not in entry:
        yield path, entry
        for name, value in entry.items() if depth else ():
            if isinstance(value, Mapping) and not str(name).endswith(EXTRA_STATE):
                yield from _nested(value, join(path, str(name)), depth - 1)


def _entry(checkpoint: Mapping[Any, Any], key: str | None, label: str, names: "_Names") -> Any:
    """The dict in a checkpoint that holds the weights."""
    entries = {
        path: entry
        for path, entry in _nested(checkpoint)
        if all(isinstance(name, str) for name in entry)
    }
    candidates = [
        path for path, e in entries.items() if any(isinstance(v, Tensor) for v in e.values())
    ]
    if key is not None:
        if key not in entries:
            raise FreezableError(
                f"{label} has no dict of weights at key={key!r}. Its dicts with tensors are "
                f"{listing(candidates) or 'none'}, where '' is the top level."
            )
        return entries[key]
    if len(candidates) > 1:
        candidates = [path for path in candidates if names.fit(entries[path])] or candidates
    if len(candidates) > 1:
        raise FreezableError(
            f"{label} has several entries that could be the weights: {listing(candidates, 20)}. "
            f"Pass one of them, or choose with load_weights(..., key={candidates[-1]!r})."
        )
    if candidates:
        return entries[candidates[0]]
    if "" not in entries or not (names.fit(checkpoint) or not checkpoint):
        raise FreezableError(
            f"{label} holds no weights, only {listing(checkpoint)}. Save model.state_dict()."
        )
    return checkpoint


class _Names:
    """Turns a source's keys into the model's."""

    def __init__(self, paths: Paths, rename: Mapping[str, str]) -> None:
        self._paths = paths
        self._rename = {old.strip("."): new.strip(".") for old, new in rename.items()}

    def _convert(self, key: str, skip: int) -> tuple[str, str | None]:
        """A key's new name, and the entry of `rename` that applied. `skip` parts may be dropped."""
        parts = key.split(".") if key else []
        for variant in (
            (parts, [part for part in parts if part not in WRAPPER_NAMES]) if self._rename else ()
        ):
            for length in range(len(variant), 0, -1):  # the longest prefix wins
                if (old := ".".join(variant[:length])) in self._rename:
                    new = join(self._rename[old], ".".join(variant[length:]))
                    return _unwrapped(new, self._paths), old
        new = join(self._rename.get("", ""), ".".join(parts[skip:]))
        return _unwrapped(new, self._paths), ""

    def _known(self, name: str) -> bool:
        owner, _, last = name.rpartition(".")
        return (owner if last == EXTRA_STATE else name) in self._paths.by_name

    def _best_skip(self, state: Mapping[str, Any]) -> int:
        """A leading `module.` may be a wrapper's, or the model's own. The better fit decides."""
        if "module" not in self._paths.by_name:
            return 0
        leading = 0
        for parts in zip(*(key.split(".") for key in state)):
            if not set(parts).issubset(WRAPPER_NAMES):
                break
            leading += 1
        return max(range(leading + 1), key=lambda skip: self._hits(state, skip))

    def _hits(self, state: Mapping[str, Any], skip: int) -> int:
        return len(set(filter(self._known, (self._convert(key, skip)[0] for key in state))))

    def fit(self, state: Mapping[str, Any]) -> bool:
        flat = {
            key: v
            for key, v in state.items()
            if not isinstance(v, Mapping) or key.endswith(EXTRA_STATE)
        }
        return self._hits(flat, self._best_skip(flat)) > 0

    def translate(self, state: Mapping[str, Any], metadata: Mapping[str, Any]) -> Weights:
        skip = self._best_skip(state)
        origins: dict[str, str] = {}
        unused = self._rename.keys() - {""}
        for key in state:
            name, rule = self._convert(key, skip)
            unused.discard(rule or "")
            if origins.setdefault(name, key) != key:
                raise FreezableError(
                    f"The source's {origins[name]!r} and {key!r} would both load as {name!r}. "
                    "Rename one of them to something else, and drop it with allow_unexpected."
                )
        for old in sorted(unused):
            prefixes = Paths.of_names(state).names[1:]
            raise FreezableError(
                f"rename has {old!r}, but no key of the source starts with that path. It maps the "
                f"source's names to the model's, and the source has "
                f"{listing(closest(old, prefixes) or prefixes)}."
            )
        versions = {self._convert(path, skip)[0]: value for path, value in metadata.items()}
        return Weights({name: state[key] for name, key in origins.items()}, versions)
