"""Catching a glob's set that was probably meant as numbers or as an index.

A set matches one character, and so picks the wrong layers without any error:

    "layers.[0-11]"    picks layers 0 and 1
    "layers.*[-1]"     picks the names that end in "-" or "1"

Where the set cannot have been meant, the checks here raise. Where it might, they return a warning.

A path is given by its position in `Paths.names`.
"""

import fnmatch
import re

from ..._errors import FreezableError, listing
from ..._torch.paths import Paths, has_model
from .globs import Hits
from .indexes import INDEX, INDEX_AFTER_WILDCARD, is_slice_or_negative, pick_children, read_index
from .resolve import resolve

#: Brackets with numbers that are a whole component of a path.
_COMPONENT = re.compile(r"(?:\A|\.)\[([-0-9,: ]+)](?=\.|\Z)")
_CHILD_NUMBER = "(?:0|[1-9][0-9]{0,17})"
_RANGE = rf" *{_CHILD_NUMBER} *(?:- *{_CHILD_NUMBER} *)?"
_RANGES = rf"{_RANGE}(?:,{_RANGE})*"


def check_sets(paths: Paths, text: str) -> str:
    """Refuse a glob's set that was probably meant as numbers, and return a warning or ''."""
    if "[^" in text:
        raise FreezableError(
            f"In {text!r}, the ^ does not negate the set, as it would in a regular expression. "
            f"Did you mean {text.replace('[^', '[!')!r}?"
        )
    warning = ""
    for bracket in _COMPONENT.finditer(text):
        warning = _check_component(paths, text, bracket) or warning
    return warning


def _check_component(paths: Paths, text: str, bracket: re.Match[str]) -> str:
    """Compare what one pair of brackets picks as a set with what it would pick as numbers.

    If the two agree, this returns ''. If they differ, it raises, as for "[0-11]". But for a single
    number, such as "[12]", it returns a warning, and only if that number leads to a path.
    """
    before = text[: bracket.start()]
    inside = bracket[1]
    after = text[bracket.end() :]
    is_one_number = inside.isdecimal()
    parents = list(resolve(paths, before).hits)
    children = {i: paths.own_name(i) for parent in parents for i in paths.children(parent)}

    # `as_numbers` has the children that were probably meant, and `index` is how to write that.
    if re.fullmatch(_RANGES, inside):
        as_numbers, index = _read_ranges(inside, children)
    elif re.fullmatch(INDEX, inside) and not is_one_number:
        as_numbers = pick_children(paths, parents, read_index(inside))
        index = inside
    else:
        return ""
    as_set = [i for i, name in children.items() if fnmatch.fnmatchcase(name, f"[{inside}]")]

    picked = _follow(paths, as_set, after)
    meant = _follow(paths, as_numbers, after)
    if picked == meant or (is_one_number and not meant):
        return ""
    fault = (
        f"In {text!r}, [{inside}] is a glob's set of single characters, so it picks "
        f"{listing((paths.names[i] for i in picked), 4) or 'nothing'}."
    )
    if is_one_number:  # "[12]" may well mean children 1 and 2
        number = f"{before}.{inside}{after}".lstrip(".")
        digits = f"{text[: bracket.start(1)]}{','.join(inside)}]{after}"
        return f"{fault} Write {number!r} for that child, or {digits!r} to keep the set."

    spelling = f"{before}[{index}]{after}"
    # An index counts positions, which need not be the numbers in the children's names.
    if meant and not (has_model(paths) and sorted(resolve(paths, spelling).hits) == meant):
        spelling = ", ".join(paths.names[i] for i in meant)
    raise FreezableError(f"{fault} Did you mean {spelling!r}?")


def _follow(paths: Paths, bases: list[int], rest: str) -> list[int]:
    """The paths that the text `rest` leads to, starting from the paths `bases`."""
    return sorted(resolve(paths, rest, dict.fromkeys(bases, 0)).hits)


def _read_ranges(text: str, children: dict[int, str]) -> tuple[list[int], str]:
    """The children with the numbers in text such as `0-3,10`, and an index that says the same.

    `children` has the last component of each child's path, by its position.
    """
    ranges = []
    for part in text.split(","):
        bounds = part.split("-")
        ranges.append(range(int(bounds[0]), int(bounds[-1]) + 1))
    numbers = {i: int(name) for i, name in children.items() if re.fullmatch(_CHILD_NUMBER, name)}
    meant = [i for i, number in numbers.items() if any(number in span for span in ranges)]
    if len(ranges) == 1:
        return meant, f"{ranges[0].start}:{ranges[0].stop}"
    distinct = sorted({numbers[i] for i in meant})
    return meant, ",".join(map(str, distinct)) or text


def check_index_after_wildcard(paths: Paths, text: str, hits: Hits) -> str:
    """Refuse a slice or a negative index after `*` or `?`, and return a warning or ''.

    `hits` are the paths that `text` has matched, which the message lists.
    """
    warning = ""
    for bracket in INDEX_AFTER_WILDCARD.finditer(text):
        wildcard = bracket.start()  # the pattern includes that character
        before = text[:wildcard]
        inside = bracket[1]
        fault = (
            f"In {text!r}, [{inside}] follows a wildcard, so it is a glob's set of single "
            f"characters and picks {listing((paths.names[i] for i in hits), 4)}."
        )
        # As in "layers.*[-1]", where the wildcard stands for each child of "layers".
        is_each_child = before.endswith(".") and "*" not in before[-2:]
        if is_each_child:
            with_slice = f"{before[:-1]}[:]{text[wildcard + 1 :]}"
            advice = f"For a position in each child, write {with_slice!r}."
        else:
            advice = "Write a name before the index."

        if is_slice_or_negative(inside):
            raise FreezableError(f"{fault} {advice}")
        if is_each_child and re.fullmatch(r"\d(, ?\d)*", inside):  # `[02468]` is plainly a set
            digits = "".join(filter(str.isdigit, inside))
            ending = f"[{digits}]" if len(digits) > 1 else digits
            with_set = f"{text[: wildcard + 1]}{ending}{text[bracket.end() :]}"
            warning = f"{fault} {advice} To keep the set, write {with_set!r}."
    return warning
