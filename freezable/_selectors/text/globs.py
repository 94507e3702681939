"""Matching a name or a glob against the paths of a model.

A glob follows `fnmatch`, so `*` crosses dots. A leading `*.` also matches at the top level, so that
"*.bias" picks the root's own bias.

A path is given by its position in `Paths.names`. A *set* is a glob's brackets, as in "layer[34]".

A matched path's *literal length* is the number of its characters that come before the selector's
first `*`. For "encoder.*.bias" it is 8, and with no `*` it is the length of the whole path.
`unfreeze` may undo the freezes of the modules that the user has named, and it uses the literal
length to tell which modules those are.
"""

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from ..._torch.paths import ROOT, Paths
from ..match import subtrees

#: Matched paths: the keys are their positions, and the values are their literal lengths.
LiteralLengths: TypeAlias = dict[int, int]

_GLOB_SET = re.compile(r"\[!?.[^]]*]")


class StartingPoints(NamedTuple):
    """The paths to which the earlier text of a selector has led, and where the rest of it starts.

    In "layers[-1].fc*", the rest ".fc*" starts at the last child of `layers`.
    """

    literal_lengths: LiteralLengths
    #: Whether the earlier text has a `*`.
    follow_a_star: bool


def match_glob(paths: Paths, glob: str, starts: StartingPoints | None = None) -> LiteralLengths:
    """The paths that a name or a glob matches, each with its literal length.

    With `starts`, the glob has to match what follows one of those paths, and not a whole path.
    """
    if starts is None:
        return _match_whole_paths(paths, glob)
    longest: LiteralLengths = {}
    for base in starts.literal_lengths:
        for position, length in _match_after(paths, base, glob, starts).items():
            # Two starting points may lead to the same path: with the glob "*bias", both "a" and
            # "a.b" lead to "a.b.bias". The user has then named both modules, and only the greater
            # literal length says so.
            longest[position] = max(length, longest.get(position, 0))
    return longest


def _match_after(paths: Paths, base: int, glob: str, starts: StartingPoints) -> LiteralLengths:
    """The paths that consist of `base`, which is one of `starts`, and then a match of `glob`."""
    found = _paths_matching(paths, base, glob, is_whole_path=False)
    if starts.follow_a_star:  # nothing after a `*` adds to the literal length
        return dict.fromkeys(found, starts.literal_lengths[base])
    return _literal_lengths(paths, found, paths.names[base], glob)


def _match_whole_paths(paths: Paths, glob: str) -> LiteralLengths:
    """The paths that `glob` matches from the root.

    The result is remembered, since reading one selector tries the same glob several times.
    """
    key = ("hits of glob", glob)
    if key not in paths.memo:
        found = _paths_matching(paths, ROOT, glob, is_whole_path=True)
        paths.memo[key] = _literal_lengths(paths, found, base_name="", glob=glob)
    return dict(paths.memo[key])


def _literal_lengths(paths: Paths, found: list[int], base_name: str, glob: str) -> LiteralLengths:
    """The literal length of each path that was `found` as `base_name` followed by `glob`."""
    before_star = length_before_star(glob)
    is_exact_name = base_name + glob in paths.by_name  # then any `*` is part of that name
    if before_star is None or is_exact_name:
        return {i: len(paths.names[i]) for i in found}
    return dict.fromkeys(found, len(base_name) + before_star)


def length_before_star(glob: str) -> int | None:
    """How many characters a glob matches before its first `*`. None if it has no `*`."""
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
class _NameGroup:
    """The paths that end in the same name, such as all the paths that end in "bias"."""

    positions: list[int] = field(default_factory=list)
    #: How many paths their subtrees have in all.
    paths_in_subtrees: int = 0


def _candidates(paths: Paths, glob: str) -> Sequence[int]:
    """The paths that a glob could match. Trying only these keeps a long list of globs fast.

    Split at its dots, a part of the glob with no `*` or `?` must match a whole component of a path.
    So for "layers.7.*", it is enough to try the subtrees of the modules called "layers", or else
    the subtrees of the modules called "7". This returns whichever option has fewer paths.
    """
    if _has_set_that_matches_dot(glob):  # then the glob's parts need not be the path's components
        return range(len(paths.names))
    parts = glob.split(".")
    fixed_length_parts = [part for part in parts if part and "*" not in part and "?" not in part]
    # Each option is a list of groups whose subtrees contain every match. The whole model is the
    # only option for a glob such as "*conv*".
    whole_model = [_NameGroup(positions=[ROOT], paths_in_subtrees=len(paths.names))]
    options = [whole_model, *(_name_groups_matching(paths, part) for part in fixed_length_parts)]
    smallest = min(options, key=lambda groups: sum(group.paths_in_subtrees for group in groups))
    return subtrees(paths, [position for group in smallest for position in group.positions])


def _has_set_that_matches_dot(glob: str) -> bool:
    """Whether the glob has a set such as `[._]` or `[!a]`."""
    return any(fnmatch.fnmatchcase(name=".", pat=glob_set) for glob_set in _GLOB_SET.findall(glob))


def _name_groups_matching(paths: Paths, part: str) -> list[_NameGroup]:
    """The paths whose last component matches `part`, which may have sets but no `*` or `?`."""
    # Each set matches one character, so only the names of one length need to be tried.
    length = len(_GLOB_SET.sub("?", part))
    by_name = _name_groups_by_length(paths).get(length, {})
    if "[" in part:
        return [group for name, group in by_name.items() if fnmatch.fnmatchcase(name, part)]
    return [by_name[part]] if part in by_name else []


def _name_groups_by_length(paths: Paths) -> dict[int, dict[str, _NameGroup]]:
    """An index of all paths but the root, by the name in which each path ends.

    The outer key is the length of that name: `result[4]["bias"]` has the paths that end in "bias".
    """
    by_length: dict[int, dict[str, _NameGroup]] | None = paths.memo.get("by length")
    if by_length is not None:
        return by_length
    by_length = {}
    for i in range(1, len(paths.names)):
        name = paths.own_name(i)
        by_name = by_length.setdefault(len(name), {})
        if name not in by_name:
            by_name[name] = _NameGroup()
        group = by_name[name]
        group.positions.append(i)
        group.paths_in_subtrees += len(paths.subtree(i))
    paths.memo["by length"] = by_length
    return by_length
