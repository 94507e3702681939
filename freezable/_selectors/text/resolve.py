"""Following a path that may have both globs and indexes, such as "blocks[-2:].*.bias".

Brackets are a glob's set wherever that matches, and otherwise an index on what precedes them. So
"layer[3]" is `layer3` in a ResNet, and the fourth child of `layer` in a BERT encoder.

`Hits` maps the position of each matched path in `Paths.names` to the number of its leading
characters that the text gives before any `*`.
"""

from typing import NamedTuple

from ..._errors import FreezableError, listing
from ..._torch.paths import Paths, has_model, is_tensor
from .globs import Hits, descend, length_before_star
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


def resolve(paths: Paths, text: str, bases: Hits | None = None) -> Reached:
    """The paths that the text leads to from the root, or from the paths in `bases` if given."""
    start = 0  # the text before this has been followed, and has led to `bases`
    is_literal = True  # that text has no `*`
    for bracket in INDEX_IN_PATH.finditer(text):
        # First try all the remaining text as a glob, with its brackets as sets.
        as_glob = _descend_unless_ambiguous(paths, text[start:], bases, is_literal)
        if as_glob:
            return Reached(as_glob)

        # That matches nothing, so try these brackets as an index on what precedes them.
        head = text[start : bracket.start()]
        parents = _descend_unless_ambiguous(paths, head, bases, is_literal)
        if not has_model(paths) and (parents or is_slice_or_negative(bracket[1])):
            raise FreezableError(
                f"The index {bracket[0]} in {text!r} needs a model, and here are only names, which "
                "have no positions. Write the names themselves, or a glob."
            )
        if not parents:
            continue  # these brackets may be a set, and later ones an index

        index = read_index(bracket[1])
        children = pick_children(paths, list(parents), index)
        if children:
            # There is a hint only if a parent has all its weights itself, and none in a child.
            hint = suggest_rows(paths, parents, head, bracket[0])
            if hint:
                raise FreezableError(f"In {text!r}, {bracket[0]} picks no parameter. {hint}")

        # On a parameter an index picks rows, and so it has to end the text.
        tensors = {i: spelled for i, spelled in parents.items() if is_tensor(paths, i)}
        if tensors and bracket.end() == len(text):
            if children:
                raise FreezableError(
                    f"The index in {text!r} would pick both children of a module and rows of "
                    f"{paths.names[min(tensors)]!r}. Give each a selector of its own."
                )
            return Reached(tensors, index)

        # Go on from the children that the index has picked.
        start = bracket.end()
        is_literal = is_literal and length_before_star(head) is None
        if is_literal:  # an index names a child as surely as its name does
            bases = {i: len(paths.names[i]) for i in children}
        else:  # nothing after a `*` adds to the count, so each child keeps its parent's
            bases = {i: parents[paths.parents[i]] for i in children}
    return Reached(descend(paths, text[start:], bases, is_literal))


def _descend_unless_ambiguous(
    paths: Paths, pattern: str, bases: Hits | None, is_literal: bool
) -> Hits:
    """As `descend`, but refuse a slice or a negative index that happens to match as a glob's set.

    In a ResNet, `layer[-1]` would pick `layer1`, and `layer[1:3]` would leave out `layer2`.
    """
    hits = descend(paths, pattern, bases, is_literal)
    for bracket in INDEX_IN_PATH.finditer(pattern):
        if not is_slice_or_negative(bracket[1]):
            continue
        # A name that has these very brackets in it was matched literally, which is fine.
        misread = [paths.names[i] for i in hits if bracket[0] not in paths.names[i]]
        if misread:
            raise FreezableError(
                f"{pattern!r} is ambiguous: {bracket[0]} looks like an index, but matches "
                f"{listing(misread, 4)} as a glob's set of single characters. An index counts the "
                "children of one module, and not the numbers in names. Write the paths in full, "
                "or a set such as [1-3]."
            )
    return hits
