"""Strings and regular expressions: unions, prefixes, globs and indexes."""

import fnmatch
import itertools
import re
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from torch import Tensor, nn

from .._errors import FreezableError, listing
from .._torch.paths import Paths, class_of, has_model, items
from .forms import Match, covered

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
    hits, rows = resolve(paths, text)
    if hits and text not in paths.by_name:
        warning = _check_index_after_wildcard(paths, text, hits) or warning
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
    """`(?!head).*` matches the root, so what a lookaround rejects has to leave its subtree."""
    hits = [i for i, name in enumerate(paths.names) if regex.fullmatch(name)]
    left_out = []
    source = _NEGATIVE_LOOKAROUND.sub(lambda token: token[1] or "(?=|", regex.pattern)
    if source != regex.pattern:
        lenient, matched = re.compile(source, regex.flags).fullmatch, set(hits)
        left_out = [i for i, name in enumerate(paths.names) if i not in matched and lenient(name)]
    return Match(selector, hits, found=bool(hits), left_out=left_out)


Index: TypeAlias = slice | list[int]
#: Paths, each with the number of its leading characters that the text has spelled out.
Hits: TypeAlias = dict[int, int]

_NUMBER = r" *-?[0-9]{1,18} *"
_BOUND = rf"(?:{_NUMBER}| *)"
INDEX = rf"{_BOUND}:{_BOUND}(?::{_BOUND})?|{_NUMBER}(?:,{_NUMBER})*"
#: An index follows a name or another bracket, and nothing but an index follows it in its component.
INDEX_IN_PATH = re.compile(rf"(?<=[^*?.])\[({INDEX})](?=[.\[]|\Z)")
INDEX_AFTER_WILDCARD = re.compile(rf"[*?]\[({INDEX})]")
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_GLOB_SET = re.compile(r"\[!?.[^]]*]")


class Reached(NamedTuple):
    hits: Hits
    #: Set if the text ends in an index on parameters.
    rows: Index | None = None


def resolve(paths: Paths, text: str, bases: Hits | None = None) -> Reached:
    """Where the text leads from the root, or from `bases`.

    Brackets are a glob's set wherever that matches, and otherwise an index on what precedes them.
    """
    start, is_literal = 0, True
    for bracket in INDEX_IN_PATH.finditer(text):
        if hits := _descend_unless_ambiguous(paths, text[start:], bases, is_literal):
            return Reached(hits)
        head = text[start : bracket.start()]
        parents = _descend_unless_ambiguous(paths, head, bases, is_literal)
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
        if children and (hint := rows_instead(paths, parents, head, bracket[0])):
            raise FreezableError(f"In {text!r}, {bracket[0]} picks no parameter. {hint}")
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


def _descend_unless_ambiguous(
    paths: Paths, pattern: str, bases: Hits | None, is_literal: bool
) -> Hits:
    """Refuse a slice or a negative index that happens to match as a glob's set.

    In a ResNet, `layer[-1]` would pick `layer1`, and `layer[1:3]` would leave out `layer2`.
    """
    hits = descend(paths, pattern, bases, is_literal)
    for bracket in INDEX_IN_PATH.finditer(pattern):
        if not re.search("[-:]", bracket[1]):
            continue
        misread = [paths.names[i] for i in hits if bracket[0] not in paths.names[i]]
        if misread:
            raise FreezableError(
                f"{pattern!r} is ambiguous: {bracket[0]} looks like an index, but matches "
                f"{listing(misread, 4)} as a glob's set of single characters. An index counts the "
                "children of one module, and not the numbers in names. Write the paths in full, "
                "or a set such as [1-3]."
            )
    return hits


def descend(paths: Paths, pattern: str, bases: Hits | None = None, is_literal: bool = True) -> Hits:
    """What a name or a glob matches, as a whole path or as the rest of one after a base."""
    if bases is None and (pattern, is_literal) in paths.memo:
        return dict(paths.memo[pattern, is_literal])
    is_glob, end = any(special in pattern for special in "*?["), re.split(r"[*?\]]", pattern)[-1]
    dot = "." if bases is None and pattern.startswith("*.") else ""
    length = _literal_length(pattern)
    hits: Hits = {}
    for base, spelled in ({0: 0} if bases is None else bases).items():
        prefix, found = paths.names[base], []
        if prefix + pattern in paths.by_name:
            found = [paths.by_name[prefix + pattern]]
        elif is_glob:
            among = _candidates(paths, pattern) if bases is None else range(base, paths.ends[base])
            rests = ((i, dot + paths.names[i][len(prefix) :]) for i in among)
            # `endswith` keeps the expression from backtracking through each long name.
            found = [i for i, r in rests if r.endswith(end) and fnmatch.fnmatchcase(r, pattern)]
        for i in found:
            if is_literal:
                is_whole = length is None or paths.names[i] == prefix + pattern
                spelled = len(paths.names[i]) if is_whole else len(prefix) + (length or 0)
            hits[i] = max(spelled, hits.get(i, 0))
    if bases is None:
        paths.memo[pattern, is_literal] = dict(hits)
    return hits


def _candidates(paths: Paths, glob: str) -> Sequence[int]:
    """The paths that a glob could match, so that a long list of globs takes linear time.

    A part of the glob that has no wildcard must match one whole component of a path. So only the
    subtrees of the modules and parameters that have such a name need to be tried.
    """
    if "by length" not in paths.memo:
        # By the length of a name and then the name: the size of its subtrees, and their roots.
        by_length: dict[int, dict[str, tuple[int, list[int]]]] = {}
        paths.memo["by length"] = by_length
        for i in range(1, len(paths.names)):
            name = _own_name(paths, i)
            size, roots = by_length.setdefault(len(name), {}).get(name, (0, []))
            roots.append(i)
            by_length[len(name)][name] = (size + paths.ends[i] - i, roots)
    if any(fnmatch.fnmatchcase(".", found) for found in _GLOB_SET.findall(glob)):
        return range(len(paths.names))
    options = [[(len(paths.names), [0])]]
    for part in glob.split("."):
        if part and "*" not in part and "?" not in part:
            names = paths.memo["by length"].get(len(_GLOB_SET.sub("?", part)), {})
            fitting = [n for n in names if fnmatch.fnmatchcase(n, part)] if "[" in part else [part]
            options.append([names[name] for name in fitting if name in names])
    best = min(options, key=lambda option: sum(size for size, _ in option))
    return covered(paths, [Match(glob, [root for _, roots in best for root in roots])])


def _literal_length(pattern: str) -> int | None:
    """How many characters a glob matches before its first `*`. None if it has none."""
    before, star, _ = _GLOB_SET.sub("?", pattern).partition("*")
    return len(before) if star else None


def read_index(text: str) -> Index:
    if re.search("-0+(?![0-9])", text):
        raise FreezableError(
            f"The index [{text}] counts 0 from the end, but -0 is the start, so [-0:] would pick "
            "everything. To pick nothing, leave this piece out. To start at 0, drop the minus."
        )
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


def index_in_range(index: Index, length: int) -> bool:
    """Whether it picks something, and all that it lists is in range."""
    return len(positions(index, length)) >= (1 if isinstance(index, slice) else len(index))


def pick(paths: Paths, parents: list[int], index: Index) -> list[int]:
    """The children at these positions. None at all if the index fits no parent."""
    families = [items(paths, parent) for parent in parents]
    if not any(index_in_range(index, len(family)) for family in families):
        return []
    picked = (family[n] for family in families for n in positions(index, len(family)))
    return [child for child in picked if child is not None]


_COMPONENT = re.compile(r"(?:\A|\.)\[([-0-9,: ]+)](?=\.|\Z)")
_CHILD_NUMBER = "(?:0|[1-9][0-9]{0,17})"
_RANGE = rf" *{_CHILD_NUMBER} *(?:- *{_CHILD_NUMBER} *)?"


def check_sets(paths: Paths, text: str) -> str:
    """Refuse a glob's set that was probably meant as numbers, and return a warning or ''.

    As a glob, `layers.[0-11]` picks layers 0 and 1.
    """
    if "[^" in text:
        raise FreezableError(
            f"In {text!r}, the ^ does not negate the set, as it would in a regular expression. "
            f"Did you mean {text.replace('[^', '[!')!r}?"
        )
    warning = ""
    for bracket in _COMPONENT.finditer(text):
        before, inside, after = text[: bracket.start()], bracket[1], text[bracket.end() :]
        parents = list(resolve(paths, before).hits)
        children = {i: _own_name(paths, i) for parent in parents for i in paths.children(parent)}
        if re.fullmatch(rf"{_RANGE}(?:,{_RANGE})*", inside):
            meant, index = _read_ranges(inside, children)
        elif re.fullmatch(INDEX, inside) and not inside.isdecimal():
            meant, index = pick(paths, parents, read_index(inside)), inside
        else:
            continue
        in_set = [i for i, name in children.items() if fnmatch.fnmatchcase(name, f"[{inside}]")]
        picked, wanted = _below(paths, in_set, after), _below(paths, meant, after)
        if picked == wanted or (inside.isdecimal() and not wanted):
            continue
        fault = (
            f"In {text!r}, [{inside}] is a glob's set of single characters, so it picks "
            f"{listing((paths.names[i] for i in picked), 4) or 'nothing'}."
        )
        if inside.isdecimal():
            number = f"{before}.{inside}{after}".lstrip(".")
            digits = f"{text[: bracket.start(1)]}{','.join(inside)}]{after}"
            warning = f"{fault} Write {number!r} for that child, or {digits!r} to keep the set."
            continue
        spelling = f"{before}[{index}]{after}"
        if wanted and not (has_model(paths) and sorted(resolve(paths, spelling).hits) == wanted):
            spelling = ", ".join(paths.names[i] for i in wanted)
        raise FreezableError(f"{fault} Did you mean {spelling!r}?")
    return warning


def _check_index_after_wildcard(paths: Paths, text: str, hits: Hits) -> str:
    """As a glob, `layers.*[-1]` picks the names that end in `-` or `1`. Returns a warning or ''."""
    warning = ""
    for bracket in INDEX_AFTER_WILDCARD.finditer(text):
        before, inside, after = text[: bracket.start()], bracket[1], text[bracket.start() + 1 :]
        fault = (
            f"In {text!r}, [{inside}] follows a wildcard, so it is a glob's set of single "
            f"characters and picks {listing((paths.names[i] for i in hits), 4)}."
        )
        is_each_child = before.endswith(".") and "*" not in before[-2:]
        advice = f"For a position in each child, write {f'{before[:-1]}[:]{after}'!r}."
        if re.search("[-:]", inside):
            advice = advice if is_each_child else "Write a name before the index."
            raise FreezableError(f"{fault} {advice}")
        if is_each_child and re.fullmatch(r"\d(, ?\d)*", inside):  # `[02468]` is plainly a set
            digits = "".join(filter(str.isdigit, inside))
            ending = f"[{digits}]" if digits[1:] else digits
            kept = f"{text[: bracket.start() + 1]}{ending}{text[bracket.end() :]}"
            warning = f"{fault} {advice} To keep the set, write {kept!r}."
    return warning


def rows_instead(paths: Paths, parents: Iterable[int], head: str, index: str) -> str:
    """A hint if an index follows a module whose weights are all its own, as fused experts' are."""
    for parent in parents:
        if issubclass(class_of(paths, parent), (Tensor, *_CONTAINERS)):
            continue
        below = range(parent + 1, paths.ends[parent])
        tensors = (i for i in below if issubclass(class_of(paths, i), Tensor))
        own = list(itertools.takewhile(lambda i: paths.parents[i] == parent, tensors))  # noqa: B023
        if own and not any(issubclass(class_of(paths, i), Tensor) for i in below[len(own) :]):
            prefix = paths.names[parent] if head[:1] in ("", ".") else head
            rows = ", ".join(f"{prefix}.{_own_name(paths, i)}{index}" for i in own)
            return (
                f"An index counts a module's children, and {paths.names[parent]!r} has its weights "
                f"in parameters of its own. For their rows, write {rows!r}."
            )
    return ""


def _own_name(paths: Paths, i: int) -> str:
    return paths.names[i].rpartition(".")[2]


def _below(paths: Paths, bases: list[int], rest: str) -> list[int]:
    return sorted(resolve(paths, rest, dict.fromkeys(bases, 0)).hits)


def _read_ranges(text: str, children: dict[int, str]) -> tuple[list[int], str]:
    """The children with the numbers in `0-3,10`, and an index that says the same."""
    ranges = [(int(part.split("-")[0]), int(part.split("-")[-1])) for part in text.split(",")]
    numbers = {i: int(name) for i, name in children.items() if re.fullmatch(_CHILD_NUMBER, name)}
    meant = [i for i, n in numbers.items() if any(first <= n <= last for first, last in ranges)]
    if len(ranges) == 1:
        return meant, f"{ranges[0][0]}:{ranges[0][1] + 1}"
    return meant, ",".join(map(str, sorted({numbers[i] for i in meant}))) or text
