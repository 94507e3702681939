"""Matching a name or a glob against the paths of a model.

A glob follows `fnmatch`, so `*` crosses dots. A leading `*.` also matches at the top level, so that
"*.bias" picks the root's own bias.

A path is given by its position in `Paths.names`. A *base* is a path that the earlier part of a
selector has led to. A *set* is a glob's brackets, as in "layer[34]". The characters of a path that
the selector matches before its first `*` are *spelled out*.
"""

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from ..._torch.paths import Paths
from ..match import subtrees

#: Paths, each with the number of its leading characters that the text has spelled out.
Hits: TypeAlias = dict[int, int]

_GLOB_SET = re.compile(r"\[!?.[^]]*]")


def descend(paths: Paths, pattern: str, bases: Hits | None = None, is_literal: bool = True) -> Hits:
    """What a name or a glob matches, as a whole path or as the rest of one after a base.

    `is_literal` says that the text before `pattern` has no `*`. Only then does `pattern` add to the
    characters that are spelled out. Each hit is returned with the number of those.
    """
    if bases is None and (pattern, is_literal) in paths.memo:
        return dict(paths.memo[pattern, is_literal])

    starts = {0: 0} if bases is None else bases  # the root, with nothing spelled out
    before_star = length_before_star(pattern)
    hits: Hits = {}
    for base, spelled_in_base in starts.items():
        prefix = paths.names[base]
        for i in _matches_under(paths, base, pattern, is_whole_path=bases is None):
            if not is_literal:
                spelled = spelled_in_base
            elif before_star is None or paths.names[i] == prefix + pattern:
                spelled = len(paths.names[i])
            else:
                spelled = len(prefix) + before_star
            hits[i] = max(spelled, hits.get(i, 0))

    if bases is None:
        paths.memo[pattern, is_literal] = dict(hits)
    return hits


def length_before_star(pattern: str) -> int | None:
    """How many characters a glob matches before its first `*`. None if it has none."""
    before, star, _ = _GLOB_SET.sub("?", pattern).partition("*")
    return len(before) if star else None


def _matches_under(paths: Paths, base: int, pattern: str, *, is_whole_path: bool) -> list[int]:
    """The paths that consist of the base's path and something that `pattern` matches.

    `is_whole_path` says that no text came before `pattern`, so the base is the root.
    """
    prefix = paths.names[base]
    # An exact name wins, even if it has characters that are special in a glob.
    if prefix + pattern in paths.by_name:
        return [paths.by_name[prefix + pattern]]
    if not any(special in pattern for special in "*?["):
        return []

    candidates = _candidates(paths, pattern) if is_whole_path else range(base, paths.ends[base])
    # With a dot before each path, "*.bias" matches the root's own "bias" too.
    leading_dot = "." if is_whole_path and pattern.startswith("*.") else ""
    literal_end = re.split(r"[*?\]]", pattern)[-1]
    found = []
    for i in candidates:
        rest = leading_dot + paths.names[i][len(prefix) :]
        # `endswith` keeps fnmatch's regular expression from backtracking through each long name.
        if rest.endswith(literal_end) and fnmatch.fnmatchcase(rest, pattern):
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
    may_match_a_dot = any(fnmatch.fnmatchcase(".", found) for found in _GLOB_SET.findall(glob))
    if may_match_a_dot:  # then the parts of the glob are not those of the path
        return range(len(paths.names))

    # Start from the whole model, and take the part that leaves the fewest paths to try.
    best_roots = [0]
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
        group.size += paths.ends[i] - i
    paths.memo["by length"] = by_length
    return by_length
