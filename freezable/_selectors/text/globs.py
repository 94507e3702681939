"""Matching a name or a glob against the paths of a model.

A glob follows `fnmatch`, so `*` crosses dots. A leading `*.` also matches at the top level, so that
"*.bias" picks the root's own bias.

A path is given by its position in `Paths.names`. A *set* is a glob's brackets, as in "layer[34]".

A matched path's *literal length* is the number of its characters that come before the selector's
first `*`. For "encoder.*.bias" it is 8, and with no `*` it is the length of the whole path.
`unfreeze` tells from it which modules the user has named, and so whose freezes it may undo.
"""

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from ..._torch.paths import ROOT, Paths
from ..match import subtrees

#: The literal length of each matched path, by its position.
Hits: TypeAlias = dict[int, int]

_GLOB_SET = re.compile(r"\[!?.[^]]*]")


class Prefix(NamedTuple):
    """Where the earlier text of a selector has led, such as "layers[-1]" of "layers[-1].fc*"."""

    hits: Hits
    has_star: bool


def match_glob(paths: Paths, glob: str, prefix: Prefix | None = None) -> Hits:
    """What a name or a glob matches as a whole path, or as the rest of one after `prefix`."""
    if prefix is None:
        return _match_whole_paths(paths, glob)
    hits: Hits = {}
    for base, length_in_base in prefix.hits.items():
        found = _paths_matching(paths, base, glob, is_whole_path=False)
        if prefix.has_star:  # nothing after a `*` adds to the literal length
            lengths = dict.fromkeys(found, length_in_base)
        else:
            lengths = _literal_lengths(paths, found, paths.names[base], glob)
        for i, length in lengths.items():
            hits[i] = max(length, hits.get(i, 0))  # one base may lie under another
    return hits


def _match_whole_paths(paths: Paths, glob: str) -> Hits:
    """The result is remembered, since reading one selector tries the same glob several times."""
    key = ("hits of glob", glob)
    if key not in paths.memo:
        found = _paths_matching(paths, ROOT, glob, is_whole_path=True)
        paths.memo[key] = _literal_lengths(paths, found, base_name="", glob=glob)
    return dict(paths.memo[key])


def _literal_lengths(paths: Paths, found: list[int], base_name: str, glob: str) -> Hits:
    """The literal length of each path that was `found` as `base_name` followed by `glob`."""
    before_star = length_before_star(glob)
    is_exact_name = base_name + glob in paths.by_name  # then any `*` is part of that name
    if before_star is None or is_exact_name:
        return {i: len(paths.names[i]) for i in found}
    return dict.fromkeys(found, len(base_name) + before_star)


def length_before_star(glob: str) -> int | None:
    """How many characters a glob matches before its first `*`. None if it has none."""
    without_sets = _GLOB_SET.sub("?", glob)  # each set matches one character
    before, star, _ = without_sets.partition("*")
    return len(before) if star else None


def _paths_matching(paths: Paths, base: int, glob: str, *, is_whole_path: bool) -> list[int]:
    """The paths that consist of the path `base` and then something that `glob` matches.

    `is_whole_path` says that no text came before `glob`, so the base is the root.
    """
    base_name = paths.names[base]
    # An exact name wins, even if it has characters that are special in a glob.
    if base_name + glob in paths.by_name:
        return [paths.by_name[base_name + glob]]
    if not any(special in glob for special in "*?["):
        return []

    candidates = _candidates(paths, glob) if is_whole_path else paths.subtree(base)
    # With a dot before each path, "*.bias" matches the root's own "bias" too.
    leading_dot = "." if is_whole_path and glob.startswith("*.") else ""
    plain_ending = re.split(r"[*?\]]", glob)[-1]  # what follows the last wildcard or set
    found = []
    for i in candidates:
        rest = leading_dot + paths.names[i][len(base_name) :]
        # `endswith` keeps fnmatch's regular expression from backtracking through each long name.
        if rest.endswith(plain_ending) and fnmatch.fnmatchcase(rest, glob):
            found.append(i)
    return found


@dataclass
class _Namesakes:
    """The paths that end in the same component, such as all that end in "bias"."""

    roots: list[int] = field(default_factory=list)
    #: How many paths their subtrees have in all.
    size: int = 0


def _candidates(paths: Paths, glob: str) -> Sequence[int]:
    """The paths that a glob could match, so that a long list of globs takes linear time.

    A part of the glob that has no wildcard must match one whole component of a path. So only the
    subtrees of the modules and parameters that have such a name need to be tried.
    """
    sets = _GLOB_SET.findall(glob)
    if any(fnmatch.fnmatchcase(".", glob_set) for glob_set in sets):
        # A set such as `[._]` may match a dot, so the glob's parts need not be the path's.
        return range(len(paths.names))

    # Start from the whole model, and take the part that leaves the fewest paths to try.
    best_roots = [ROOT]
    best_size = len(paths.names)
    for part in glob.split("."):
        if part and "*" not in part and "?" not in part:
            groups = _namesakes_for(paths, part)
            size = sum(group.size for group in groups)
            if size < best_size:
                best_roots = [root for group in groups for root in group.roots]
                best_size = size
    return subtrees(paths, best_roots)


def _namesakes_for(paths: Paths, part: str) -> list[_Namesakes]:
    """The paths whose last component matches `part`, which may have sets but no `*` or `?`."""
    length = len(_GLOB_SET.sub("?", part))  # each set matches one character
    by_name = _namesakes_by_length(paths).get(length, {})
    if "[" in part:
        return [group for name, group in by_name.items() if fnmatch.fnmatchcase(name, part)]
    return [by_name[part]] if part in by_name else []


def _namesakes_by_length(paths: Paths) -> dict[int, dict[str, _Namesakes]]:
    """All paths but the root, by the length of their last component and then by that component."""
    by_length: dict[int, dict[str, _Namesakes]] | None = paths.memo.get("by length")
    if by_length is not None:
        return by_length
    by_length = {}
    for i in range(1, len(paths.names)):
        name = paths.own_name(i)
        by_name = by_length.setdefault(len(name), {})
        if name not in by_name:
            by_name[name] = _Namesakes()
        group = by_name[name]
        group.roots.append(i)
        group.size += len(paths.subtree(i))
    paths.memo["by length"] = by_length
    return by_length
