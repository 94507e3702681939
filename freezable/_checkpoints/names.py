"""Translating the keys of a source into the model's names.

They differ for two reasons. Wrappers such as DDP and `torch.compile` put a name of their own into
each key, and we drop that unasked. Any other difference takes the user's `rename`::

    "module.backbone.0.weight", with rename={"backbone": "encoder"}  ->  "encoder.0.weight"

`guess_prefix` finds a `rename` to suggest in a message. Its guess is never applied.

A *source* is whatever is being loaded. `paths` lists the model's modules and tensors by name.
"""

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
#: The last part of the key under which torch saves what `get_extra_state` returns.
EXTRA_STATE = "_extra_state"
#: The most parts that a guessed prefix may have.
_LONGEST_PREFIX = 4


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
    """For "a.b.c", that is "a.b"."""
    return key.rpartition(".")[0]


def owner_of(key: str, paths: Paths) -> Any:
    """The tensor that a key of the model's `state_dict` names.

    For any other key, such as that of extra state, it is the nearest tensor or module above.
    """
    key = without_wrappers(key, paths)
    while key not in paths.by_name:
        key = parent(key)
    return paths.objects[paths.by_name[key]]


def place_of(key: str, paths: Paths) -> tuple[nn.Module, str]:
    """The module that saves a key of the model's `state_dict`, and the rest of the key."""
    key = without_wrappers(key, paths)
    path = parent(key)
    while path not in paths.by_name or not isinstance(owner_of(path, paths), nn.Module):
        path = parent(path)
    return owner_of(path, paths), key[len(path) :].lstrip(".")


def named_tensors(paths: Paths) -> dict[str, Tensor]:
    """The model's tensors by name. Unlike in `paths.tensors()`, a tied one has all its names."""
    return {
        name: part for name, part in zip(paths.names, paths.objects) if isinstance(part, Tensor)
    }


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

    def translate(
        self, state: Mapping[str, Any], metadata: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The source's `state` and its `metadata`, both under the model's names.

        `metadata` has the version that `state_dict` notes for each module.
        """
        skip = self._best_skip(state)
        key_by_name: dict[str, str] = {}
        used: set[object] = {""}  # the empty prefix matches every key
        for key in state:
            name = self._convert(key, skip, used)
            if name in key_by_name:
                raise both_load_as(key_by_name[name], key, name)
            key_by_name[name] = key
        self._refuse_unused_rules(used, state)

        versions = {self._convert(path, skip): value for path, value in metadata.items()}
        if self._patterns:  # a pattern may match a module's keys, but not its path
            for name, key in key_by_name.items():
                if parent(key) in metadata:
                    versions.setdefault(parent(name), metadata[parent(key)])
        values = {name: state[key] for name, key in key_by_name.items()}
        return values, versions

    def count_matches(self, state: Mapping[str, Any]) -> int:
        """How many of the model's names a dict has, apart from those of dicts nested in it."""
        flat = {
            key: value
            for key, value in state.items()
            if not isinstance(value, Mapping) or key.endswith(EXTRA_STATE)
        }
        return self._count_known(flat, self._best_skip(flat))

    def _convert(self, key: str, skip: int, used: set[object] | None = None) -> str:
        """The model's name for a key. The patterns apply first, and then one prefix.

        Args:
            key: A key of the source.
            skip: How many leading parts are wrappers' names, from `_best_skip`.
            used: Gains the patterns and the prefix that have applied.
        """
        if used is None:
            used = set()
        for pattern, new in self._patterns.items():
            # A pattern that fails on the key gets a second try without the wrappers' names.
            if not pattern.search(key):
                if not pattern.search(bare(key)):
                    continue
                key = bare(key)
                skip = 0  # the wrappers' names are gone already
            key = pattern.sub(new, key)
            used.add(pattern)

        old, rest = self._split_at_prefix(key, skip)
        used.add(old)
        name = join(self._prefixes.get(old, ""), ".".join(rest))
        return without_wrappers(name, self.paths)

    def _split_at_prefix(self, key: str, skip: int) -> tuple[str, list[str]]:
        """The longest prefix in `rename` that a key has, or else "", and the parts after it.

        If no prefix matches, the first `skip` parts, which are wrappers' names, are dropped.
        """
        if self._prefixes and key:
            # A prefix may be written with the wrappers' names or without them.
            for parts in (key.split("."), bare(key).split(".")):
                for length in range(len(parts), 0, -1):
                    prefix = ".".join(parts[:length])
                    if prefix in self._prefixes:
                        return prefix, parts[length:]
        return "", key.split(".")[skip:]

    def _best_skip(self, state: Mapping[str, Any]) -> int:
        """How many leading parts to drop from every key.

        A leading `module.` may be DDP's, or the name of the model's own child. We take the reading
        under which more keys match. Without such a child, `without_wrappers` is enough.
        """
        if "module" not in self.paths.by_name:
            return 0
        leading = 0
        for parts_at_this_depth in zip(*(key.split(".") for key in state)):
            if not set(parts_at_this_depth).issubset(WRAPPER_NAMES):
                break
            leading += 1
        return max(range(leading + 1), key=lambda skip: self._count_known(state, skip))

    def _count_known(self, state: Mapping[str, Any], skip: int) -> int:
        """How many of the model's names the keys become, if `skip` leading parts are dropped."""
        names = {self._convert(key, skip) for key in state}
        return sum(map(self._is_known, names))

    def _is_known(self, name: str) -> bool:
        """Whether the model has this name or, for extra state, the module that it belongs to."""
        owner, _, last = name.rpartition(".")
        if last == EXTRA_STATE:
            return owner in self.paths.by_name
        return name in self.paths.by_name

    def _refuse_unused_rules(self, used: set[object], state: Mapping[str, Any]) -> None:
        """Refuse an item of `rename` that is not in `used`, and so has matched no key.

        It is most likely misspelt, or back to front.
        """
        for pattern in self._patterns:
            if pattern not in used:
                raise FreezableError(
                    f"rename has {pattern!r}, but it matches no key of the source. The keys are "
                    f"{listing(state, 4)}."
                )
        unused = self._prefixes.keys() - used
        if unused:
            old = min(unused)
            prefixes = Paths.of_names(state).names[1:]
            raise FreezableError(
                f"rename has {old!r}, but no key of the source starts with that path. It maps the "
                f"source's names to the model's, and the source has "
                f"{listing(closest(old, prefixes) or prefixes)}."
            )


def both_load_as(first: str, second: str, name: str) -> FreezableError:
    """The error for two keys that become one name."""
    return FreezableError(
        f"The source's {first!r} and {second!r} would both load as {name!r}. Rename one of them to "
        "something else, and drop it with allow_unexpected."
    )


def _check_pattern(pattern: re.Pattern[str], new: str) -> None:
    """Refuse a replacement that `re.sub` would, such as one that names a group that is absent."""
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
    """The prefix to drop or to add by which most of `state` matches the model."""
    theirs = {bare(key): value for key, value in state.items() if isinstance(value, Tensor)}
    ours = named_tensors(paths)
    # Each tensor votes for the pairs of an old and a new prefix under which it would fit.
    votes = Counter((prefix, "") for prefix in _extra_prefixes(theirs, ours))
    votes.update(("", prefix) for prefix in _extra_prefixes(ours, theirs))
    if not votes:
        return Guess({"": ""}, hits=0)
    (old, new), hits = votes.most_common(1)[0]
    return Guess({old: new}, hits)


def _extra_prefixes(longer: Mapping[str, Tensor], shorter: Mapping[str, Tensor]) -> Iterator[str]:
    """For each tensor in `longer`, the prefixes without which `shorter` has its name and shape."""
    for name, tensor in longer.items():
        deepest = min(name.count("."), _LONGEST_PREFIX)
        for depth in range(1, deepest + 1):
            *head, tail = name.split(".", depth)
            if tail in shorter and shorter[tail].size() == tensor.size():
                yield ".".join(head)
