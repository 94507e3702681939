"""Following a path that may have both globs and indexes, such as "blocks[-2:].*.bias".

Brackets are a glob's set wherever that matches, and otherwise an index on what precedes them. So
"layer[3]" is `layer3` in a ResNet, and the fourth child of `layer` in a BERT encoder.

`LiteralLengths` is a dict of matched paths. Each key is a position in `Paths.names`, and its value
is the path's *literal length*: the number of its leading characters that the text gives before any
`*`. `unfreeze` uses that length to tell which modules the user has named.

A `bracket` is a match of `INDEX_IN_PATH`, such as "[-2:]", and `bracket.string` is the whole text.
The *indexed* paths are the modules or parameters that the text before a bracket matches.
"""

import re
from typing import NamedTuple

from ..._errors import FreezableError, listing
from ..._torch.paths import Paths, has_model, is_tensor
from .globs import LiteralLengths, StartingPoints, length_before_star, match_glob
from .indexes import (
    INDEX_IN_PATH,
    Index,
    advice_to_index_its_weights,
    find_module_with_only_own_weights,
    is_slice_or_negative,
    pick_children,
    read_index,
)


class Reached(NamedTuple):
    """Where a path leads."""

    hits: LiteralLengths
    #: Set if the text ends in an index on parameters.
    rows: Index | None = None


def resolve(paths: Paths, text: str, starts: StartingPoints | None = None) -> Reached:
    """The paths that the text leads to from the root, or from `starts` if they are given.

    An index on a module picks children, from which the rest of the text goes on. An index on a
    parameter picks rows, and has to end the text.
    """
    followed = 0  # `text[:followed]` has been dealt with, and has led to `starts`
    for bracket in INDEX_IN_PATH.finditer(text):
        # First try all the remaining text as a glob, with its brackets as sets.
        as_glob = _match_glob_unless_ambiguous(paths, text[followed:], starts)
        if as_glob:
            return Reached(as_glob)

        # The glob matches nothing, so try this bracket as an index on what precedes it.
        before_index = text[followed : bracket.start()]
        indexed = _match_glob_unless_ambiguous(paths, before_index, starts)
        _refuse_index_without_model(paths, bracket, indexed)
        if not indexed:
            continue  # this bracket may be a set, and a later bracket an index
        children = _pick_and_check_children(paths, bracket, indexed, before_index)
        tensors = _tensors_with_rows_picked(paths, bracket, indexed)
        if tensors:
            return Reached(tensors, rows=read_index(bracket["index"]))

        # Go on from the children. If the index has picked no child, the rest will match nothing.
        has_star = _has_passed_star(starts, before_index)
        starts = _start_at_children(paths, children, indexed, follow_a_star=has_star)
        followed = bracket.end()
    # The remaining text needs no check for ambiguity. If it has a bracket, the loop has checked it.
    return Reached(match_glob(paths, text[followed:], starts))


def follow_from(paths: Paths, positions: list[int], text: str) -> list[int]:
    """The paths that the text leads to from any of these positions, in model order."""
    starts = StartingPoints({i: len(paths.names[i]) for i in positions}, follow_a_star=False)
    return sorted(resolve(paths, text, starts).hits)


def _pick_and_check_children(
    paths: Paths, bracket: re.Match[str], indexed: LiteralLengths, before_index: str
) -> list[int]:
    """Apply the bracket as an index to each indexed module, and return the children that it picks.

    This raises an error if children are picked where the user may have meant rows of a parameter.
    """
    children = pick_children(paths, list(indexed), read_index(bracket["index"]))
    if children:
        _refuse_children_without_weights(paths, bracket, indexed, before_index)
        _refuse_children_beside_rows(paths, bracket, indexed)
    return children


def _has_passed_star(starts: StartingPoints | None, glob: str) -> bool:
    """Whether there is a `*` in the text that has led to `starts`, or in the `glob` after it."""
    if starts is not None and starts.follow_a_star:
        return True
    return length_before_star(glob) is not None


def _start_at_children(
    paths: Paths, children: list[int], literal_length_of: LiteralLengths, *, follow_a_star: bool
) -> StartingPoints:
    """Make the children that an index has picked the starting points for the rest of the text.

    Each child needs a literal length, and `literal_length_of` has that of its parent.
    `follow_a_star` is whether the text before the index has a `*`.
    """
    if follow_a_star:  # nothing after a `*` adds to the literal length
        lengths = {child: literal_length_of[paths.parents[child]] for child in children}
    else:  # "blocks[-1]" counts as if the user had written the child's whole path, say "blocks.11"
        lengths = {child: len(paths.names[child]) for child in children}
    return StartingPoints(lengths, follow_a_star)


def _tensors_with_rows_picked(
    paths: Paths, bracket: re.Match[str], indexed: LiteralLengths
) -> LiteralLengths:
    """The indexed paths that are parameters, if the index ends the text and so can pick rows."""
    if bracket.end() < len(bracket.string):
        return {}
    return {i: length for i, length in indexed.items() if is_tensor(paths, i)}


def _refuse_index_without_model(
    paths: Paths, bracket: re.Match[str], indexed: LiteralLengths
) -> None:
    """Refuse an index if the paths come from names alone, such as the keys of a state dict.

    An index counts all the children of a module, and such names omit the children with no tensors.
    A bracket that may be a glob's set is not refused.
    """
    if has_model(paths):
        return
    # In "layer[3]", the bracket is an index if `layer` is a path. If not, it may mean `layer3`.
    # Nobody means "[1:3]" or "[-1]" as a set, so those are always indexes.
    follows_a_path = bool(indexed)
    is_meant_as_index = follows_a_path or is_slice_or_negative(bracket["index"])
    if is_meant_as_index:
        raise FreezableError(
            f"The index {bracket.group()} in {bracket.string!r} needs a model, and here are only "
            "names, which have no positions. Write the names themselves, or a glob."
        )


def _refuse_children_without_weights(
    paths: Paths, bracket: re.Match[str], indexed: LiteralLengths, before_index: str
) -> None:
    """Refuse an index on a module that has all its weights itself, and none in a child.

    For example, a module `experts` may keep each expert as a row of one weight, and have an
    activation function as its only child. "experts[0]" would pick that child, and not an expert.
    """
    module = find_module_with_only_own_weights(paths, indexed)
    if module is None:
        return
    # `before_index` goes back only to the previous index. In "blocks[2].experts[0]" it is
    # ".experts", which is no selector by itself, so the advice uses the module's path instead.
    is_fragment = before_index == "" or before_index.startswith(".")
    selector = paths.names[module] if is_fragment else before_index
    advice = advice_to_index_its_weights(paths, module, selector, bracket.group())
    raise FreezableError(f"In {bracket.string!r}, {bracket.group()} picks no parameter. {advice}")


def _refuse_children_beside_rows(
    paths: Paths, bracket: re.Match[str], indexed: LiteralLengths
) -> None:
    """Refuse an index that has picked children of modules, if it also picks rows of parameters."""
    tensors = _tensors_with_rows_picked(paths, bracket, indexed)
    if tensors:
        first_tensor = paths.names[min(tensors)]
        raise FreezableError(
            f"The index in {bracket.string!r} would pick both children of a module and rows of "
            f"{first_tensor!r}. Give each a selector of its own."
        )


def _match_glob_unless_ambiguous(
    paths: Paths, glob: str, starts: StartingPoints | None
) -> LiteralLengths:
    """Return the glob's matches. Raise if a slice or a negative index has matched as a set.

    A glob reads "[1:3]" as any one of the characters "1", ":" and "3". So in a ResNet, "layer[1:3]"
    would pick `layer1` and `layer3`, and "layer[-1]" would pick `layer1`.
    """
    hits = match_glob(paths, glob, starts)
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
