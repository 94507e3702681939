"""Following a path that may have globs and indexes in it, such as `*.layers[-2:].attn`."""

import fnmatch
import re
from typing import NamedTuple, TypeAlias

from torch import Tensor

from .._errors import FreezableError
from .._paths import Paths
from ._outline import class_of, has_model, items

Index: TypeAlias = slice | list[int]
#: Paths, each with the number of its leading characters that the text has spelled out.
Hits: TypeAlias = dict[int, int]

_NUMBER = r" *-?[0-9]{1,18} *"
_BOUND = rf"(?:{_NUMBER}| *)"
INDEX = rf"{_BOUND}:{_BOUND}(?::{_BOUND})?|{_NUMBER}(?:,{_NUMBER})*"
#: An index follows a name or another bracket, and nothing but an index follows it in its component.
INDEX_IN_PATH = re.compile(rf"(?<=[^*?.])\[({INDEX})](?=[.\[]|\Z)")
_GLOB_SET = re.compile(r"\[!?.[^]]*]")


class Reached(NamedTuple):
    hits: Hits
    #: Set if the text ends in an index on parameters.
    rows: Index | None = None


def follow(paths: Paths, text: str, bases: Hits | None = None) -> Reached:
    """Where the text leads from the root, or from `bases`.

    Brackets are a glob's set wherever that matches, and otherwise an index on what precedes them.
    """
    start, is_literal = 0, True
    for bracket in INDEX_IN_PATH.finditer(text):
        if hits := descend(paths, text[start:], bases, is_literal):
            return Reached(hits)
        head = text[start : bracket.start()]
        parents = descend(paths, head, bases, is_literal)
        if not has_model(paths) and (parents or re.search("[-:]", bracket[1])):
            raise FreezableError(
                f"The index {bracket[0]} in {text!r} needs a model, and here are only names, which "
                "have no positions. Write the names themselves, or a glob."
            )
        if not parents:
            continue
        index = read_index(bracket[1])
        start, is_literal = bracket.end(), is_literal and _literal_length(head) is None
        children = pick(paths, list(parents), index)
        tensors = {i: n for i, n in parents.items() if issubclass(class_of(paths, i), Tensor)}
        if tensors and start == len(text):
            if children:
                raise FreezableError(
                    f"The index in {text!r} would pick both children of a module and rows of "
                    f"{paths.names[min(tensors)]!r}. Give each a selector of its own."
                )
            return Reached(tensors, index)
        bases = {
            i: len(paths.names[i]) if is_literal else parents[paths.parents[i]] for i in children
        }
    return Reached(descend(paths, text[start:], bases, is_literal))


def descend(paths: Paths, pattern: str, bases: Hits | None = None, is_literal: bool = True) -> Hits:
    """What a name or a glob matches, as a whole path or as the rest of one after a base."""
    matches, end = None, re.split(r"[*?\]]", pattern)[-1]
    if any(special in pattern for special in "*?["):
        matches = re.compile(fnmatch.translate(pattern)).match
    dot = "." if bases is None and pattern.startswith("*.") else ""
    length = _literal_length(pattern)
    hits: Hits = {}
    for base, spelled in ({0: 0} if bases is None else bases).items():
        prefix, found = paths.names[base], []
        if prefix + pattern in paths.by_name:
            found = [paths.by_name[prefix + pattern]]
        elif matches:
            # `endswith` spares the expression from backtracking through each long name.
            rests = [dot + name[len(prefix) :] for name in paths.names[base : paths.ends[base]]]
            found = [
                i for i, rest in enumerate(rests, base) if rest.endswith(end) and matches(rest)
            ]
        for i in found:
            if is_literal:
                is_whole = length is None or paths.names[i] == prefix + pattern
                spelled = len(paths.names[i]) if is_whole else len(prefix) + (length or 0)
            hits[i] = max(spelled, hits.get(i, 0))
    return hits


def _literal_length(pattern: str) -> int | None:
    """How many characters a glob matches before its first `*`. None if it has none."""
    before, star, _ = _GLOB_SET.sub("?", pattern).partition("*")
    return len(before) if star else None


def read_index(text: str) -> Index:
    if ":" not in text:
        return [int(number) for number in text.split(",")]
    index = slice(*[int(bound) if bound.strip() else None for bound in text.split(":")])
    if index.step == 0:
        raise FreezableError(f"The slice [{text}] has a step of zero. Leave the step out.")
    return index


def positions(index: Index, length: int) -> range | list[int]:
    """Those that the index picks and that are in range."""
    if isinstance(index, slice):
        return range(length)[index]
    return [n for n in index if -length <= n < length]


def fits(index: Index, length: int) -> bool:
    """Whether it picks something, and all that it lists is in range."""
    return len(positions(index, length)) >= (1 if isinstance(index, slice) else len(index))


def pick(paths: Paths, parents: list[int], index: Index) -> list[int]:
    """The children at these positions. None at all if the index fits no parent."""
    families = [items(paths, parent) for parent in parents]
    if not any(fits(index, len(family)) for family in families):
        return []
    picked = (family[n] for family in families for n in positions(index, len(family)))
    return [child for child in picked if child is not None]
