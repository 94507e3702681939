"""Following a path that may have both globs and indexes, such as "blocks[-2:].*.bias".

Brackets are a glob's set wherever that matches, and otherwise an index on what precedes them. So
"layer[3]" is `layer3` in a ResNet, and the fourth child of `layer` in a BERT encoder.

`Hits` maps the position of each matched path in `Paths.names` to its *literal length*: the number
of its leading characters that the text gives before any `*`. A `bracket` is a match of
`INDEX_IN_PATH`, such as "[-2:]", and `bracket.string` is the whole text.
"""

import re
from typing import NamedTuple

from ..._errors import FreezableError, listing
from ..._torch.paths import Paths, has_model, is_tensor
from .globs import Hits, Prefix, length_before_star, match_glob
from .indexes import (
    INDEX_IN_PATH,
    Index,
    is_slice_or_negative,
    pick_children,
    read_index,
    suggest_rows,
)


class Reached(NamedTuple):
    """Where a path leads."""

    hits: Hits
    #: Set if the text ends in an index on parameters.
    rows: Index | None = None


def resolve(paths: Paths, text: str, prefix: Prefix | None = None) -> Reached:
    """The paths that the text leads to from the root, or from `prefix` if that is given."""
    start = 0  # the text before this has been followed, and has led to `prefix`
    for bracket in INDEX_IN_PATH.finditer(text):
        # First try all the remaining text as a glob, with its brackets as sets.
        as_glob = _match_glob_unless_ambiguous(paths, text[start:], prefix)
        if as_glob:
            return Reached(as_glob)

        # That matches nothing, so try these brackets as an index on what precedes them.
        before_index = text[start : bracket.start()]
        parents = _match_glob_unless_ambiguous(paths, before_index, prefix)
        _refuse_index_without_model(paths, bracket, parents)
        if not parents:
            continue  # these brackets may be a set, and later ones an index
        index = read_index(bracket["index"])
        children = pick_children(paths, list(parents), index)
        if children:
            _refuse_children_without_weights(paths, bracket, parents, before_index)
            _refuse_children_beside_rows(paths, bracket, parents)

        tensors = _tensors_with_rows_picked(paths, bracket, parents)
        if tensors:
            return Reached(tensors, rows=index)

        had_star = prefix is not None and prefix.has_star
        has_star = had_star or length_before_star(before_index) is not None
        prefix = _prefix_ending_in(paths, children, parents, has_star=has_star)
        start = bracket.end()
    return Reached(match_glob(paths, text[start:], prefix))


def follow_from(paths: Paths, starts: list[int], text: str) -> list[int]:
    """The paths that the text leads to from any of the paths `starts`, in model order."""
    prefix = Prefix({i: len(paths.names[i]) for i in starts}, has_star=False)
    return sorted(resolve(paths, text, prefix).hits)


def _prefix_ending_in(
    paths: Paths, children: list[int], parents: Hits, *, has_star: bool
) -> Prefix:
    """Where to go on from, once an index has picked these children of `parents`."""
    if has_star:  # nothing after a `*` adds to the literal length, so each child has its parent's
        parent_of = paths.parents
        return Prefix({child: parents[parent_of[child]] for child in children}, has_star=True)
    # An index names a child as surely as its name does.
    return Prefix({child: len(paths.names[child]) for child in children}, has_star=False)


def _tensors_with_rows_picked(paths: Paths, bracket: re.Match[str], parents: Hits) -> Hits:
    """Those of `parents` that are parameters, if the index ends the text and so can pick rows."""
    if bracket.end() < len(bracket.string):
        return {}
    return {i: length for i, length in parents.items() if is_tensor(paths, i)}


def _refuse_index_without_model(paths: Paths, bracket: re.Match[str], parents: Hits) -> None:
    """Among mere names, refuse brackets that follow a path (`parents`) or can only be an index."""
    if has_model(paths):
        return
    if parents or is_slice_or_negative(bracket["index"]):
        raise FreezableError(
            f"The index {bracket.group()} in {bracket.string!r} needs a model, and here are only "
            "names, which have no positions. Write the names themselves, or a glob."
        )


def _refuse_children_without_weights(
    paths: Paths, bracket: re.Match[str], parents: Hits, before_index: str
) -> None:
    """Refuse an index on a module that has all its weights itself, and none in a child.

    On fused experts, "experts[0]" might pick their activation, where the user meant a row.
    """
    hint = suggest_rows(paths, parents, before_index, bracket.group())
    if hint:
        raise FreezableError(f"In {bracket.string!r}, {bracket.group()} picks no parameter. {hint}")


def _refuse_children_beside_rows(paths: Paths, bracket: re.Match[str], parents: Hits) -> None:
    """Refuse an index that has picked children of some parents, if it picks rows of others."""
    tensors = _tensors_with_rows_picked(paths, bracket, parents)
    if tensors:
        first_tensor = paths.names[min(tensors)]
        raise FreezableError(
            f"The index in {bracket.string!r} would pick both children of a module and rows of "
            f"{first_tensor!r}. Give each a selector of its own."
        )


def _match_glob_unless_ambiguous(paths: Paths, glob: str, prefix: Prefix | None) -> Hits:
    """As `match_glob`, but refuse a slice or a negative index that happens to match as a set.

    In a ResNet, `layer[-1]` would pick `layer1`, and `layer[1:3]` would leave out `layer2`.
    """
    hits = match_glob(paths, glob, prefix)
    for bracket in INDEX_IN_PATH.finditer(glob):
        if not is_slice_or_negative(bracket["index"]):
            continue
        written = bracket.group()
        # A name that has these very brackets in it was matched literally, which is fine.
        misread = [paths.names[i] for i in hits if written not in paths.names[i]]
        if misread:
            raise FreezableError(
                f"{glob!r} is ambiguous: {written} looks like an index, but matches "
                f"{listing(misread, limit=4)} as a glob's set of single characters. An index "
                "counts the children of one module, and not the numbers in names. Write the paths "
                "in full, or a set such as [1-3]."
            )
    return hits
