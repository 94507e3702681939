"""From a source's keys to the model's names."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._errors import FreezableError, check_type, closest, listing
from .._torch.paths import Paths, join
from .._torch.private.modules import WRAPPER_NAMES

#: The keys are strings or compiled patterns. `Any`, since a mapping's key type is invariant.
Rename = Mapping[Any, str]
EXTRA_STATE = "_extra_state"


def without_wrappers(key: str, paths: Paths) -> str:
    """Drop the parts of a key that are wrappers' names, unless the model has such a part."""
    if key in paths.by_name:
        return key
    path = ""
    for part in key.split("."):
        if part not in WRAPPER_NAMES or join(path, part) in paths.by_name:
            path = join(path, part)
    return path


def parent(key: str) -> str:
    return key.rpartition(".")[0]


def owner_of(key: str, paths: Paths) -> Any:
    """The tensor that a key of the model's `state_dict` names, or else the nearest part above."""
    key = without_wrappers(key, paths)
    while key not in paths.by_name:
        key = parent(key)
    return paths.objects[paths.by_name[key]]


def place_of(key: str, paths: Paths) -> tuple[nn.Module, str]:
    """The module that saves a key of the model's `state_dict`, and the rest of the key."""
    key = without_wrappers(key, paths)
    path = parent(key)
    while not (path in paths.by_name and isinstance(owner := owner_of(path, paths), nn.Module)):
        path = parent(path)
    return owner, key[len(path) :].lstrip(".")


def bare(key: str) -> str:
    """A key without any part that could be a wrapper's name."""
    return ".".join(part for part in key.split(".") if part not in WRAPPER_NAMES)


class Names:
    """Applies `rename`, and sees through wrappers."""

    def __init__(self, paths: Paths, rename: Rename | None) -> None:
        check_type("rename", rename, Mapping, type(None))
        self.paths = paths
        self._prefixes: dict[str, str] = {}
        self._patterns: dict[re.Pattern[str], str] = {}
        for old, new in (rename or {}).items():
            check_type("each name in rename", old, str, re.Pattern)
            check_type("each name in rename", new, str)
            if isinstance(old, str):
                self._prefixes[old.strip(".")] = new.strip(".")
            else:
                _check_pattern(old, new)
                self._patterns[old] = new

    def _convert(self, key: str, skip: int, used: set[object] | None = None) -> str:
        """A key's new name. `skip` parts may be dropped. `used` gains the rules that applied."""
        used = set() if used is None else used
        for pattern, new in self._patterns.items():
            if match := pattern.search(key) or pattern.search(bare(key)):
                skip = skip if match.string == key else 0
                key = pattern.sub(new, match.string)
                used.add(pattern)
        for parts in (key.split("."), bare(key).split(".")) if self._prefixes and key else ():
            for length in range(len(parts), 0, -1):  # the longest prefix wins
                if (old := ".".join(parts[:length])) in self._prefixes:
                    used.add(old)
                    name = join(self._prefixes[old], ".".join(parts[length:]))
                    return without_wrappers(name, self.paths)
        name = join(self._prefixes.get("", ""), ".".join(key.split(".")[skip:]))
        return without_wrappers(name, self.paths)

    def _known(self, name: str) -> bool:
        owner, _, last = name.rpartition(".")
        return (owner if last == EXTRA_STATE else name) in self.paths.by_name

    def _best_skip(self, state: Mapping[str, Any]) -> int:
        """A leading `module.` may be a wrapper's, or the model's own. The better fit decides."""
        if "module" not in self.paths.by_name:
            return 0
        leading = 0
        for parts in zip(*(key.split(".") for key in state)):
            if not set(parts).issubset(WRAPPER_NAMES):
                break
            leading += 1
        return max(range(leading + 1), key=lambda skip: self._hits(state, skip))

    def _hits(self, state: Mapping[str, Any], skip: int) -> int:
        return len(set(filter(self._known, (self._convert(key, skip) for key in state))))

    def fit(self, state: Mapping[str, Any]) -> int:
        """How many of the model's names a dict has."""
        flat = {
            key: v
            for key, v in state.items()
            if not isinstance(v, Mapping) or key.endswith(EXTRA_STATE)
        }
        return self._hits(flat, self._best_skip(flat))

    def translate(
        self, state: Mapping[str, Any], metadata: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The values, and the modules' versions, under the model's names."""
        skip = self._best_skip(state)
        origins: dict[str, str] = {}
        used: set[object] = {""}
        for key in state:
            name = self._convert(key, skip, used)
            if origins.setdefault(name, key) != key:
                raise both_load_as(origins[name], key, name)
        for pattern in (pattern for pattern in self._patterns if pattern not in used):
            raise FreezableError(
                f"rename has {pattern!r}, but it matches no key of the source. The keys are "
                f"{listing(state, 4)}."
            )
        for old in sorted(self._prefixes.keys() - used):
            prefixes = Paths.of_names(state).names[1:]
            raise FreezableError(
                f"rename has {old!r}, but no key of the source starts with that path. It maps the "
                f"source's names to the model's, and the source has "
                f"{listing(closest(old, prefixes) or prefixes)}."
            )
        versions = {self._convert(path, skip): value for path, value in metadata.items()}
        for name, key in origins.items() if self._patterns else ():
            if parent(key) in metadata:  # a pattern may match a module's keys, but not its path
                versions.setdefault(parent(name), metadata[parent(key)])
        return {name: state[key] for name, key in origins.items()}, versions


def both_load_as(first: str, second: str, name: str) -> FreezableError:
    return FreezableError(
        f"The source's {first!r} and {second!r} would both load as {name!r}. Rename one of them to "
        "something else, and drop it with allow_unexpected."
    )


def _check_pattern(pattern: re.Pattern[str], new: str) -> None:
    check_type("each pattern in rename", pattern.pattern, str)
    try:
        pattern.sub(new, "")
    except (re.error, IndexError) as error:
        raise FreezableError(
            f"rename cannot replace {pattern!r} with {new!r}: {error}. Write it as for re.sub."
        ) from error


class Guess(NamedTuple):
    """A `rename`, and how many tensors it would bring to the right name and shape."""

    rename: dict[str, str]
    hits: int


def guess_prefix(state: Mapping[str, Any], paths: Paths) -> Guess:
    """The prefix to drop or to add that makes most of `state` fit."""
    theirs = {bare(key): v for key, v in state.items() if isinstance(v, Tensor)}
    ours = {name: t for name, t in zip(paths.names, paths.objects) if isinstance(t, Tensor)}
    votes = Counter((prefix, "") for prefix in _prefixes(theirs, ours))
    votes.update(("", prefix) for prefix in _prefixes(ours, theirs))
    (old, new), hits = (votes.most_common(1) or [(("", ""), 0)])[0]
    return Guess({old: new}, hits)


def _prefixes(longer: Mapping[str, Tensor], shorter: Mapping[str, Tensor]) -> Iterator[str]:
    for name, tensor in longer.items():
        for depth in range(1, min(name.count("."), 4) + 1):
            *head, tail = name.split(".", depth)
            if tail in shorter and shorter[tail].size() == tensor.size():
                yield ".".join(head)
