"""Splitting a string at its commas, and reading the prefixes `optional:`, `class:` and `re:`.

A module's name may itself have a comma, a colon or a bracket. So text is first tried as a name or a
glob, and is read as anything else only if that matches nothing.

A selector's *hits* are the paths that it matches, as positions in `Paths.names`. A hit's *literal
length* is the number of its characters that come before the selector's first `*`. `unfreeze` takes
an ancestor of the hit to be named by the user if the ancestor's path fits in the literal length.
"""

import fnmatch
import re
import reprlib
from collections.abc import Iterator

from torch import nn

from ..._errors import FreezableError
from ..._torch.paths import ROOT, Paths, class_of, has_model
from ..match import Match
from .globs import LiteralLengths, match_glob
from .indexes import Index
from .lookalikes import warning_for_index_after_wildcard, warning_for_sets
from .resolve import resolve

#: Each pair of brackets is tried both as a set and as an index, so many would be slow.
_MAX_BRACKETS = 32
_BRACKETS = r"\[[^][]*]"
#: A regular expression takes the rest of the string. Any other part ends at a comma.
_PART = re.compile(rf"\s*(?:optional:\s*)*re:.*|(?:{_BRACKETS}|[^,])*", re.DOTALL)
_OPTIONAL = re.compile(r"(?:optional:\s*)+")
#: The start of a negative lookaround, or else an escape or a set, in which a `(?!` is only text.
_LOOKAROUND_OR_TEXT = re.compile(r"(?P<text>\\.|\[\^?]?(?:\\.|[^]\\])*])|\(\?<?!", re.DOTALL)


def match_text(paths: Paths, selector: str | re.Pattern[str]) -> list[Match]:
    """The matches of a regular expression, or of the comma-separated parts of a string."""
    if not isinstance(selector, str):
        return [_match_regex(paths, selector, written=selector)]
    if selector == "":
        warning = (
            "The selector '' picks the whole model. If it is left over from splitting a string, "
            "drop it; for the whole model, write '*'."
        )
        return [Match(selector, hits=[ROOT], warning=warning)]
    # A name may have a comma, so try the whole string as a name and as a glob before splitting.
    if selector in paths.by_name:
        return [Match(selector, hits=[paths.by_name[selector]], literal_length=len(selector))]
    if match_glob(paths, selector):
        return _match_path(paths, selector)
    matches = []
    for part in _split_at_commas(selector):
        matches += _match_part(paths, part, selector)
    return matches


def _split_at_commas(text: str) -> Iterator[str]:
    """Split at the commas that are neither in brackets nor in a regular expression."""
    start = 0
    while start <= len(text):
        part = _PART.match(text, start)
        assert part is not None  # the pattern also matches no characters
        yield part[0].strip()
        start = part.end() + 1


def _match_part(paths: Paths, part: str, whole: str) -> list[Match]:
    """The matches of one comma-separated part of the string `whole`."""
    # Try the part as a name or a glob first, since a module's name may start like a prefix.
    if part and match_glob(paths, part):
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
        regex = _compile_regex(part.removeprefix("re:").strip())
        return [_match_regex(paths, regex, written=part)]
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
    """The matches of a path, which may have globs and indexes.

    The first match has all the hits, but can store only one literal length. Any hits with a longer
    literal length are repeated in further matches, which store that length for `unfreeze`.
    """
    is_exact_name = text in paths.by_name
    # The two `warning_for_` calls look for a glob's set that may have been meant as an index, as in
    # "layers.[12]" or "layers.*[0]". If the set is surely a mistake, they raise an error. An exact
    # name needs neither check, since its brackets are a part of the name.
    warning = "" if is_exact_name else warning_for_sets(paths, text)
    # `hits` maps each hit to its literal length. `rows` is the index in "weight[:2]", or else None.
    hits, rows = resolve(paths, text)
    if hits and not is_exact_name:
        warning = warning_for_index_after_wildcard(paths, text, hits) or warning
    if not hits:
        return [Match(text, hits=[], found=False, index=rows, warning=warning)]

    length = _literal_length_for_all(paths, hits)
    main_match = Match(text, sorted(hits), literal_length=length, index=rows, warning=warning)
    return [main_match, *_matches_for_longer_literals(text, hits, rows, longer_than=length)]


def _literal_length_for_all(paths: Paths, literal_length_by_hit: LiteralLengths) -> int:
    """The one literal length that a `Match` of all these hits gets.

    A path counts as named by the user if it fits in this length, so we usually take the shortest.
    In "layers[9,100].*", the lengths are 9 for "layers.9." and 11 for "layers.100.". If we took 11,
    the 11 characters of "layers.9.fc" would fit, although only the `*` has matched "fc".
    """
    all_are_named_in_full = all(
        length == len(paths.names[hit]) for hit, length in literal_length_by_hit.items()
    )
    if all_are_named_in_full:
        # A length beyond the end of a path also means "named in full", so the longest suits all.
        return max(literal_length_by_hit.values())
    return min(literal_length_by_hit.values())


def _matches_for_longer_literals(
    text: str, literal_length_by_hit: LiteralLengths, rows: Index | None, *, longer_than: int
) -> list[Match]:
    """Extra matches for a selector that spells out paths of different lengths.

    A `Match` records how much of a path the user has spelt out, as one number: its literal length.
    But "layers[9,100].*" spells out both "layers.9" and the longer "layers.100". The main match
    has the shorter length, so an extra match tells `unfreeze` that "layers.100" was named too.

    The extra matches are optional. Otherwise `train_only` would require each of them to pick
    something that trains.
    """
    hits_by_length: dict[int, list[int]] = {}
    for hit, length in sorted(literal_length_by_hit.items()):
        if length > longer_than:
            hits_by_length.setdefault(length, []).append(hit)
    return [
        Match(text, hits, literal_length=length, optional=True, index=rows)
        for length, hits in sorted(hits_by_length.items())
    ]


def _match_class(paths: Paths, part: str) -> Match:
    """Match `class:<glob>` against the name of each module's class, and those of its bases."""
    if not has_model(paths):
        raise FreezableError(
            f"The selector {part!r} needs a model, and here are only names, which carry no "
            "classes. Write the names themselves, or a glob."
        )
    pattern = part.removeprefix("class:").strip()
    classes = [class_of(paths, i) for i in range(len(paths.names))]
    wanted = {cls for cls in set(classes) if _is_module_class_named(cls, pattern)}
    hits = [i for i, cls in enumerate(classes) if cls in wanted]
    return Match(part, hits, found=bool(hits))


def _is_module_class_named(cls: type, glob: str) -> bool:
    """Whether this is a module's class, and its name or that of a base matches the glob."""
    if not issubclass(cls, nn.Module):
        return False
    return any(fnmatch.fnmatchcase(base.__name__, glob) for base in cls.__mro__)


def _compile_regex(source: str) -> re.Pattern[str]:
    try:
        return re.compile(source)
    except (re.error, OverflowError) as error:
        hint = f" For a glob, leave out 're:' and write {source!r}." if source[0] == "*" else ""
        raise FreezableError(f"{source!r} is not a regular expression: {error}.{hint}") from None


def _match_regex(paths: Paths, regex: re.Pattern[str], *, written: object) -> Match:
    """Match `regex` against whole paths. `written` is the user's selector, for messages."""
    hits = [i for i, name in enumerate(paths.names) if regex.fullmatch(name)]
    # `(?!head).*` matches the root, and a hit covers its subtree, which has the head in it. So the
    # head has to be left out explicitly.
    left_out = _rejected_only_by_lookarounds(paths, regex, hits)
    return Match(written, hits, found=bool(hits), left_out=left_out)


def _rejected_only_by_lookarounds(
    paths: Paths, regex: re.Pattern[str], hits: list[int]
) -> list[int]:
    """The paths besides its `hits` that `regex` would match without its negative lookarounds."""
    lenient_source = _without_negative_lookarounds(regex.pattern)
    if lenient_source == regex.pattern:
        return []
    lenient = re.compile(lenient_source, regex.flags)
    matched = set(hits)
    return [i for i, name in enumerate(paths.names) if i not in matched and lenient.fullmatch(name)]


def _without_negative_lookarounds(source: str) -> str:
    """Turn each `(?!x)` and `(?<!x)` of a regular expression into `(?=|x)`, which always holds."""

    def replacement(token: re.Match[str]) -> str:
        is_only_text = token["text"] is not None
        return token.group() if is_only_text else "(?=|"

    return _LOOKAROUND_OR_TEXT.sub(replacement, source)
