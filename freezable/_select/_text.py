"""Strings and regular expressions: unions, prefixes, and what each piece matches."""

import fnmatch
import re
import reprlib
from collections.abc import Iterator

from torch import nn

from .._errors import FreezableError
from .._paths import Paths
from ._hits import Match
from ._indexes import descend, follow
from ._outline import class_of, has_model
from ._sets import check_sets

#: Each is tried both as a set and as an index, so many of them would be slow.
_MAX_BRACKETS = 32
_BRACKETS = r"\[[^][]*]"
_PIECE = re.compile(rf"\s*(?:optional:\s*)*re:.*|(?:{_BRACKETS}|[^,])*", re.DOTALL)
_OPTIONAL = re.compile(r"(?:optional:\s*)+")
#: Escapes and sets come first, since a `(?!` in them is no lookaround.
_NEGATIVE_LOOKAROUND = re.compile(r"(\\.|\[\^?]?(?:\\.|[^]\\])*])|\(\?<?!", re.DOTALL)


def match_text(paths: Paths, selector: str | re.Pattern[str]) -> list[Match]:
    """The matches of the pieces. A name or a glob that matches is never read as anything else."""
    if not isinstance(selector, str):
        return [_match_regex(paths, selector, selector)]
    if selector == "":
        warning = (
            "The selector '' picks the whole model. If it is left over from splitting a string, "
            "drop it; for the whole model, write '*'."
        )
        return [Match(selector, [0], warning=warning)]
    if selector in paths.by_name:
        return [Match(selector, [paths.by_name[selector]], len(selector))]
    if descend(paths, selector):
        return _match_path(paths, selector)
    return [one for piece in _pieces(selector) for one in _match_piece(paths, piece, selector)]


def _pieces(text: str) -> Iterator[str]:
    """Split at the commas that are neither in brackets nor in a regular expression."""
    start = 0
    while start <= len(text) and (piece := _PIECE.match(text, start)):
        yield piece[0].strip()
        start = piece.end() + 1


def _match_piece(paths: Paths, piece: str, whole: str) -> list[Match]:
    if piece and descend(paths, piece):
        return _match_path(paths, piece)
    if piece in ("", "class:", "re:"):
        raise FreezableError(
            f"The selector {whole!r} has an empty piece. Remove the stray comma or prefix, or "
            "write what to pick there."
        )
    if prefix := _OPTIONAL.match(piece):
        matches = _match_piece(paths, piece[prefix.end() :], whole)
        for one in matches:
            one.optional = True
        return matches
    if piece.startswith("class:"):
        return [_match_class(paths, piece)]
    if piece.startswith("re:"):
        return [_match_regex(paths, piece, _compile(piece.removeprefix("re:").strip()))]
    if stray := re.search(r"[][]", re.sub(_BRACKETS, lambda pair: " " * len(pair[0]), piece)):
        raise FreezableError(
            f"The selector {whole!r} has a bracket with no partner, at the end of "
            f"{piece[: stray.end()]!r}. An index looks like 'layers[-2:]' or 'layers[0,2]'."
        )
    if piece.count("[") > _MAX_BRACKETS:
        raise FreezableError(
            f"The selector {reprlib.repr(piece)} has more than {_MAX_BRACKETS} brackets in one "
            "path. Write names in place of some of them."
        )
    return _match_path(paths, piece)


def _match_path(paths: Paths, text: str) -> list[Match]:
    warning = "" if text in paths.by_name else check_sets(paths, text)
    hits, rows = follow(paths, text)
    # After an index, the part that is spelled out may be longer for some hits than for others.
    # Those get further matches, which pick nothing new.
    by_length: dict[int, list[int]] = {}
    longest = max(hits.values(), default=0)
    is_whole = all(length == len(paths.names[i]) for i, length in hits.items())
    for i, length in sorted(hits.items()):
        by_length.setdefault(longest if is_whole else length, []).append(i)
    shortest, *longer = sorted(by_length) or [0]
    return [
        Match(text, sorted(hits), shortest, bool(hits), index=rows, warning=warning),
        *[Match(text, by_length[n], n, optional=True, index=rows) for n in longer],
    ]


def _match_class(paths: Paths, piece: str) -> Match:
    if not has_model(paths):
        raise FreezableError(
            f"The selector {piece!r} needs a model, and here are only names, which carry no "
            "classes. Write the names themselves, or a glob."
        )
    pattern = piece.removeprefix("class:").strip()
    classes = [class_of(paths, i) for i in range(len(paths.names))]
    wanted = {
        cls
        for cls in set(classes)
        if issubclass(cls, nn.Module)
        and any(fnmatch.fnmatchcase(base.__name__, pattern) for base in cls.__mro__)
    }
    return Match(piece, [i for i, cls in enumerate(classes) if cls in wanted], found=bool(wanted))


def _compile(source: str) -> re.Pattern[str]:
    try:
        return re.compile(source)
    except (re.error, OverflowError) as error:
        hint = f" For a glob, leave out 're:' and write {source!r}." if source[0] == "*" else ""
        raise FreezableError(f"{source!r} is not a regular expression: {error}.{hint}") from None


def _match_regex(paths: Paths, selector: object, regex: re.Pattern[str]) -> Match:
    """`(?!head).*` matches the root, so what a lookaround turns down must leave the subtrees."""
    hits = [i for i, name in enumerate(paths.names) if regex.fullmatch(name)]
    spared = []
    source = _NEGATIVE_LOOKAROUND.sub(lambda token: token[1] or "(?=|", regex.pattern)
    if source != regex.pattern:
        lenient, matched = re.compile(source, regex.flags).fullmatch, set(hits)
        spared = [i for i, name in enumerate(paths.names) if i not in matched and lenient(name)]
    return Match(selector, hits, found=bool(hits), spared=spared)
