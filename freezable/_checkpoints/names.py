"""Translating the keys of a source into the model's names.

The keys and the names may differ for two reasons. Wrappers such as DDP and `torch.compile` put a
name of their own into each key, and we drop that name unasked. For any other difference, the user
has to pass `rename`::

    "module.backbone.0.weight", with rename={"backbone": "encoder"}  ->  "encoder.0.weight"

`guess_prefix` finds a `rename` to suggest in a message. Its guess is never applied.

A *source* is whatever is being loaded. `paths` lists the model's modules and tensors by name.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._errors import FreezableError, check_type, closest, listing
from .._torch.paths import Paths, join
from .._torch.private.modules import WRAPPED_CHILD_NAMES

#: The keys are strings or compiled patterns. `Any`, since a mapping's key type is invariant.
Rename = Mapping[Any, str]
#: The last part of the key under which torch saves what `get_extra_state` returns.
EXTRA_STATE = "_extra_state"
#: The most parts that a guessed prefix may have.
_LONGEST_PREFIX = 4


def strip_wrappers_not_in_model(key: str, paths: Paths) -> str:
    """Drop the parts of a key that are wrappers' names, unless the model has such a part.

    DDP's "module.head.bias" becomes "head.bias", but not if the model has a child called "module".
    """
    if key in paths.by_name:
        return key
    path = ""
    for part in key.split("."):
        if part not in WRAPPED_CHILD_NAMES or join(path, part) in paths.by_name:
            path = join(path, part)
    return path


def parent_path(key: str) -> str:
    """A key without its last part: "a.b" for "a.b.c"."""
    return key.rpartition(".")[0]


def tensor_or_module_for(key: str, paths: Paths) -> Any:
    """The tensor that a key of the model's `state_dict` names.

    Some keys name no tensor, such as "head._extra_state". For such a key, the result is the nearest
    tensor or module above the key, which is `head` in this case.
    """
    key = strip_wrappers_not_in_model(key, paths)
    while key not in paths.by_name:
        key = parent_path(key)
    return paths.objects[paths.by_name[key]]


def module_that_owns(key: str, paths: Paths) -> nn.Module:
    """The nearest module above a key of the model's `state_dict`."""
    path = strip_wrappers_not_in_model(key, paths)
    while True:
        path = parent_path(path)
        if path in paths.by_name:
            found = paths.objects[paths.by_name[path]]
            # The parent may be a tensor: a quantised "fc.weight.absmax" has the parent "fc.weight".
            if isinstance(found, nn.Module):
                return found


def tensors_by_every_name(paths: Paths) -> dict[str, Tensor]:
    """The model's tensors by name. Unlike in `paths.tensors()`, a tied one has all its names."""
    return {
        name: part for name, part in zip(paths.names, paths.objects) if isinstance(part, Tensor)
    }


def strip_all_wrappers(key: str) -> str:
    """A key without any part that could be a wrapper's name."""
    return ".".join(part for part in key.split(".") if part not in WRAPPED_CHILD_NAMES)


class _Renamed(NamedTuple):
    """A key after renaming, and the items of `rename` that applied to it."""

    name: str
    rules: list[str | re.Pattern[str]]


class _AfterPatterns(NamedTuple):
    """A key after the patterns in `rename` have been applied, and the patterns that matched."""

    key: str
    patterns: list[re.Pattern[str]]
    #: Whether the wrappers' names were dropped from the key so that a pattern could match.
    wrappers_already_stripped: bool


class KeyTranslator:
    """Turns a source's keys into the model's names: applies `rename`, and drops wrappers' names.

    A *wrapper depth* is how many leading parts of every key of a source are taken for wrappers.
    """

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
        wrapper_depth = self._best_wrapper_depth(state)
        key_by_name: dict[str, str] = {}
        used_rules: set[str | re.Pattern[str]] = set()
        for key in state:
            name, rules = self._rename(key, wrapper_depth)
            if name in key_by_name:
                raise name_clash_error(key_by_name[name], key, name)
            key_by_name[name] = key
            used_rules.update(rules)
        self._refuse_unused_rules(used_rules, state)

        versions = self._translate_metadata(metadata, key_by_name, wrapper_depth)
        values = {name: state[key] for name, key in key_by_name.items()}
        return values, versions

    def _translate_metadata(
        self, metadata: Mapping[str, Any], key_by_name: dict[str, str], wrapper_depth: int
    ) -> dict[str, Any]:
        """Each module's version, under the path that the module has in the model.

        `key_by_name` has the source's key for each of the model's names.
        """
        versions = {
            self._rename(path, wrapper_depth).name: version for path, version in metadata.items()
        }
        if not self._patterns:
            return versions
        # A pattern may match a module's keys but not its path: "bn[.]" turns the key "bn.weight"
        # into "norm.weight", but leaves the path "bn" as it is. So also give the version of "bn" to
        # "norm", the module that the key now belongs to.
        for name, key in key_by_name.items():
            source_module, model_module = parent_path(key), parent_path(name)
            if source_module in metadata:
                versions.setdefault(model_module, metadata[source_module])
        return versions

    def count_top_level_matches(self, state: Mapping[str, Any]) -> int:
        """How many of the model's names are among the keys of `state`, once those are translated.

        Callers use the count to find which dict in a nested checkpoint has the weights. A key whose
        value is a further dict does not count. So `{"encoder": {...}}` has no match, even if the
        model has an `encoder`.
        """
        flat = {key: value for key, value in state.items() if not _is_nested_dict(key, value)}
        return self._count_known(flat, self._best_wrapper_depth(flat))

    def _rename(self, key: str, wrapper_depth: int) -> _Renamed:
        """The model's name for a key: apply the patterns, then one prefix, then drop wrappers.

        `wrapper_depth` says how many leading parts of the key are wrappers' names. Those are
        dropped even if the model has a child of the same name.
        """
        key, patterns, wrappers_already_stripped = self._apply_patterns(key)
        if wrappers_already_stripped:
            wrapper_depth = 0  # the key's leading parts are now real names, which must stay
        name, prefixes = self._apply_prefix(key, wrapper_depth)
        return _Renamed(strip_wrappers_not_in_model(name, self.paths), rules=[*patterns, *prefixes])

    def _apply_patterns(self, key: str) -> _AfterPatterns:
        """Apply each compiled pattern in `rename` to the key in turn, as `re.sub` does.

        If a pattern matches only without the wrappers' names, those are dropped first. So "^head"
        applies to "module.head.bias".
        """
        matched = []
        wrappers_already_stripped = False
        for pattern, replacement in self._patterns.items():
            if _matches_only_without_wrappers(pattern, key):
                key = strip_all_wrappers(key)
                wrappers_already_stripped = True
            if pattern.search(key):
                key = pattern.sub(replacement, key)
                matched.append(pattern)
        return _AfterPatterns(key, matched, wrappers_already_stripped)

    def _apply_prefix(self, key: str, wrapper_depth: int) -> _Renamed:
        """Replace the longest prefix in `rename` that the key starts with.

        If no prefix matches, drop the key's first `wrapper_depth` parts, which are wrappers' names.
        The empty prefix applies only to such a key: rename={"": "head"} puts "head." in front.
        """
        if self._prefixes:
            # The user may have written a prefix with the wrappers' names or without them.
            for parts in (key.split("."), strip_all_wrappers(key).split(".")):
                for length in range(len(parts), 0, -1):
                    prefix = ".".join(parts[:length])
                    if prefix in self._prefixes:
                        rest = ".".join(parts[length:])
                        return _Renamed(join(self._prefixes[prefix], rest), rules=[prefix])
        name = ".".join(key.split(".")[wrapper_depth:])
        if "" in self._prefixes:
            return _Renamed(join(self._prefixes[""], name), rules=[""])
        return _Renamed(name, rules=[])

    def _best_wrapper_depth(self, state: Mapping[str, Any]) -> int:
        """How many leading parts to drop from every key, as the names of wrappers.

        If the model has a child called "module", a leading "module." may be DDP's name or that
        child's. We try each possible depth, and take the depth at which most keys match the model.
        """
        # The other wrappers have private names such as "_orig_mod", which a child is unlikely to
        # have. So without a "module", `strip_wrappers_not_in_model` is enough to drop them all.
        if "module" not in self.paths.by_name:
            return 0
        # One depth applies to all the keys, so the key with the fewest wrappers sets the limit.
        deepest = min(map(_count_leading_wrappers, state), default=0)
        return max(range(deepest + 1), key=lambda depth: self._count_known(state, depth))

    def _count_known(self, state: Mapping[str, Any], wrapper_depth: int) -> int:
        """How many of the model's names the keys become, at this wrapper depth."""
        names = {self._rename(key, wrapper_depth).name for key in state}
        return sum(map(self._is_known, names))

    def _is_known(self, name: str) -> bool:
        """Whether the model has this name or, for extra state, the module that it belongs to."""
        owner, _, last = name.rpartition(".")
        if last == EXTRA_STATE:
            return owner in self.paths.by_name
        return name in self.paths.by_name

    def _refuse_unused_rules(
        self, used: set[str | re.Pattern[str]], state: Mapping[str, Any]
    ) -> None:
        """Refuse an item of `rename` that is not in `used`, and so has matched no key.

        Such an item is most likely misspelt, or maps the model's name to the source's.
        """
        for pattern in self._patterns:
            if pattern not in used:
                raise FreezableError(
                    f"rename has {pattern!r}, but it matches no key of the source. The keys are "
                    f"{listing(state, limit=4)}."
                )
        # The empty prefix matches every key, so it is never a mistake.
        unused = [prefix for prefix in self._prefixes if prefix and prefix not in used]
        if unused:
            old = min(unused)
            # The key "a.b" gives the names "", "a" and "a.b". The slice leaves out the "".
            source_paths = Paths.of_names(state).names[1:]
            raise FreezableError(
                f"rename has {old!r}, but no key of the source starts with that path. It maps the "
                f"source's names to the model's, and the source has "
                f"{listing(closest(old, source_paths) or source_paths)}."
            )


def _is_nested_dict(key: str, value: object) -> bool:
    """Whether a value is a further level of a checkpoint. Extra state is not, even as a dict."""
    return isinstance(value, Mapping) and not key.endswith(EXTRA_STATE)


def _count_leading_wrappers(key: str) -> int:
    """How many wrappers' names a key starts with: 2 for "module._orig_mod.head.bias"."""
    return len(list(takewhile(lambda part: part in WRAPPED_CHILD_NAMES, key.split("."))))


def _matches_only_without_wrappers(pattern: re.Pattern[str], key: str) -> bool:
    """Whether wrappers' names are in the pattern's way, as for "^head" and "module.head.bias"."""
    return not pattern.search(key) and bool(pattern.search(strip_all_wrappers(key)))


def name_clash_error(first: str, second: str, name: str) -> FreezableError:
    """The error for two keys that become one name."""
    return FreezableError(
        f"The source's {first!r} and {second!r} would both load as {name!r}. Rename one of them to "
        "something else, and drop it with allow_unexpected."
    )


def _check_pattern(pattern: re.Pattern[str], new: str) -> None:
    """Refuse a replacement that `re.sub` cannot apply, as when it names a group that is absent."""
    check_type("each pattern in rename", pattern.pattern, str)
    try:
        pattern.sub(new, "")
    except (re.error, IndexError) as error:
        raise FreezableError(
            f"rename cannot replace {pattern!r} with {new!r}: {error}. Write it as for re.sub."
        ) from error


class PrefixGuess(NamedTuple):
    """A `rename`, and how many tensors it would bring to the right name and shape."""

    rename: dict[str, str]
    hits: int


def guess_prefix(state: Mapping[str, Any], paths: Paths) -> PrefixGuess:
    """Find the prefix to drop or to add so that most tensors of `state` match the model."""
    in_source = {
        strip_all_wrappers(key): value for key, value in state.items() if isinstance(value, Tensor)
    }
    in_model = tensors_by_every_name(paths)
    # Each tensor votes for every (old prefix, new prefix) that would make it match.
    votes = Counter((prefix, "") for prefix in _prefixes_to_drop(in_source, in_model))
    # A prefix that the model's names would have to drop is one to add to the source's keys.
    votes.update(("", prefix) for prefix in _prefixes_to_drop(in_model, in_source))
    if not votes:
        return PrefixGuess({"": ""}, hits=0)
    (old, new), hits = votes.most_common(1)[0]
    return PrefixGuess({old: new}, hits)


def _prefixes_to_drop(
    prefixed: Mapping[str, Tensor], unprefixed: Mapping[str, Tensor]
) -> Iterator[str]:
    """Yield a prefix each time that dropping it turns a name in `prefixed` into a matching name.

    A name matches if `unprefixed` has a tensor of the same shape under it. For example,
    "net.fc.bias" in `prefixed` and "fc.bias" in `unprefixed` yield "net".
    """
    for name, tensor in prefixed.items():
        deepest = min(name.count("."), _LONGEST_PREFIX)
        for depth in range(1, deepest + 1):
            *head, tail = name.split(".", depth)
            if tail in unprefixed and unprefixed[tail].size() == tensor.size():
                yield ".".join(head)
