"""Splitting a string at its commas, and reading the prefixes `optional:`, `class:` and `re:`.

A module's name may itself have a comma, a colon or a bracket. So text is first tried as a name or a
glob, and is read as anything else only if that matches nothing.

A selector's *hits* are the paths that it matches, as positions in `Paths.names`. The characters of
a path that it matches before its first `*` are *spelled out*.
"""

import fnmatch
import re
import reprlib
from collections.abc import Iterator

from torch import nn

from ..._errors import FreezableError
from ..._torch.paths import Paths, class_of, has_model
from ..match import Match
from .globs import Hits, descend
from .lookalikes import check_index_after_wildcard, check_sets
from .resolve import resolve

#: Each pair of brackets is tried both as a set and as an index, so many would be slow.
_MAX_BRACKETS = 32
_BRACKETS = r"\[[^][]*]"
#: A regular expression takes the rest of the string. Any other part ends at a comma.
_PART = re.compile(rf"\s*(?:optional:\s*)*re:.*|(?:{_BRACKETS}|[^,])*", re.DOTALL)
_OPTIONAL = re.compile(r"(?:optional:\s*)+")
#: Escapes and sets come first, since a `(?!` in them is no lookaround.
_NEGATIVE_LOOKAROUND = re.compile(r"(\\.|\[\^?]?(?:\\.|[^]\\])*])|\(\?<?!", re.DOTALL)


def match_text(paths: Paths, selector: str | re.Pattern[str]) -> list[Match]:
    """The matches of a regular expression, or of the comma-separated parts of a string."""
    if not isinstance(selector, str):
        return [_match_regex(paths, selector, selector)]
    if selector == "":
        warning = (
            "The selector '' picks the whole model. If it is left over from splitting a string, "
            "drop it; for the whole model, write '*'."
        )
        return [Match(selector, [0], warning=warning)]
    # A name may have a comma, so try the whole string as a name and as a glob before splitting.
    if selector in paths.by_name:
        return [Match(selector, [paths.by_name[selector]], len(selector))]
    if descend(paths, selector):
        return _match_path(paths, selector)
    matches = []
    for part in _split(selector):
        matches += _match_part(paths, part, selector)
    return matches


def _split(text: str) -> Iterator[str]:
    """Split at the commas that are neither in brackets nor in a regular expression."""
    start = 0
    while start <= len(text):
        part = _PART.match(text, start)
        assert part is not None  # the pattern also matches no characters
        yield part[0].strip()
        start = part.end() + 1


def _match_part(paths: Paths, part: str, whole: str) -> list[Match]:
    """The matches of one comma-separated part of the string `whole`."""
    # What matches as a name or a glob is one, even if it seems to have a prefix.
    if part and descend(paths, part):
        return _match_path(paths, part)
    if part in ("", "class:", "re:"):
        raise FreezableError(
            f"The selector {whole!r} has an empty piece. Remove the stray comma or prefix, or "
            "write what to pick there."
        )
    optional = _OPTIONAL.match(part)
    if optional:
        matches = _match_part(paths, part[optional.end() :], whole)
        for match in matches:
            match.optional = True
        return matches
    if part.startswith("class:"):
        return [_match_class(paths, part)]
    if part.startswith("re:"):
        regex = _compile(part.removeprefix("re:").strip())
        return [_match_regex(paths, part, regex)]
    _check_brackets(part, whole)
    return _match_path(paths, part)


def _check_brackets(part: str, whole: str) -> None:
    """Refuse a bracket that has no partner, and too many brackets."""
    # Blank out the pairs with as many spaces, so that a stray bracket keeps its position.
    pairs_blanked = re.sub(_BRACKETS, lambda pair: " " * len(pair[0]), part)
    stray = re.search(r"[][]", pairs_blanked)
    if stray:
        raise FreezableError(
            f"The selector {whole!r} has a bracket with no partner, at the end of "
            f"{part[: stray.end()]!r}. An index looks like 'layers[-2:]' or 'layers[0,2]'."
        )
    if part.count("[") > _MAX_BRACKETS:
        raise FreezableError(
            f"The selector {reprlib.repr(part)} has more than {_MAX_BRACKETS} brackets in one "
            "path. Write names in place of some of them."
        )


def _match_path(paths: Paths, text: str) -> list[Match]:
    """The matches of a path, which may have globs and indexes. The first one has all the hits."""
    is_exact_name = text in paths.by_name
    warning = "" if is_exact_name else check_sets(paths, text)
    hits, rows = resolve(paths, text)
    if hits and not is_exact_name:
        warning = check_index_after_wildcard(paths, text, hits) or warning

    # A match has one `literal_length`, but after an index some hits may have more of their path
    # spelled out than others. Those get further matches, which pick nothing new.
    by_length = _by_literal_length(paths, hits)
    shortest, *longer = sorted(by_length) or [0]
    matches = [Match(text, sorted(hits), shortest, found=bool(hits), index=rows, warning=warning)]
    for length in longer:
        matches.append(Match(text, by_length[length], length, optional=True, index=rows))
    return matches


def _by_literal_length(paths: Paths, hits: Hits) -> dict[int, list[int]]:
    """Group the hits by how many characters of their paths are spelled out."""
    if hits and all(length == len(paths.names[i]) for i, length in hits.items()):
        return {max(hits.values()): sorted(hits)}  # for whole paths, the longest length serves all
    by_length: dict[int, list[int]] = {}
    for i, length in sorted(hits.items()):
        by_length.setdefault(length, []).append(i)
    return by_length


def _match_class(paths: Paths, part: str) -> Match:
    """Match `class:<glob>` against the name of each module's class, and those of its bases."""
    if not has_model(paths):
        raise FreezableError(
            f"The selector {part!r} needs a model, and here are only names, which carry no "
            "classes. Write the names themselves, or a glob."
        )
    pattern = part.removeprefix("class:").strip()
    classes = [class_of(paths, i) for i in range(len(paths.names))]
    wanted = {
        cls
        for cls in set(classes)
        if issubclass(cls, nn.Module)
        and any(fnmatch.fnmatchcase(base.__name__, pattern) for base in cls.__mro__)
    }
    hits = [i for i, cls in enumerate(classes) if cls in wanted]
    return Match(part, hits, found=bool(hits))


def _compile(source: str) -> re.Pattern[str]:
    try:
        return re.compile(source)
    except (re.error, OverflowError) as error:
        hint = f" For a glob, leave out 're:' and write {source!r}." if source[0] == "*" else ""
        raise FreezableError(f"{source!r} is not a regular expression: {error}.{hint}") from None


def _match_regex(paths: Paths, selector: object, regex: re.Pattern[str]) -> Match:
    """Match `regex` against whole paths. `selector` is what the user wrote, for messages."""
    hits = [i for i, name in enumerate(paths.names) if regex.fullmatch(name)]

    # `(?!head).*` matches the root, and a hit covers its subtree, which has the head in it. So we
    # leave out the paths that fail only because of a negative lookaround. To find them, each
    # `(?!x)` becomes `(?=|x)`, which always holds.
    left_out = []
    lenient_source = _NEGATIVE_LOOKAROUND.sub(lambda token: token[1] or "(?=|", regex.pattern)
    if lenient_source != regex.pattern:
        lenient = re.compile(lenient_source, regex.flags)
        matched = set(hits)
        for i, name in enumerate(paths.names):
            if i not in matched and lenient.fullmatch(name):
                left_out.append(i)
    return Match(selector, hits, found=bool(hits), left_out=left_out)
