"""Catching a glob's set that was probably meant as numbers or as an index.

A set matches one character, and so picks the wrong layers without any error:

    "layers.[0-11]"    picks layers 0 and 1
    "layers.*[-1]"     picks the names that end in "-" or "1"

The functions here raise if the user cannot have meant a set. If the user may have meant a set, they
return the text of a warning, which is '' if there is nothing to warn of.

A path is given by its position in `Paths.names`.
"""

import fnmatch
import re
from collections.abc import Iterable
from typing import NamedTuple

from ..._errors import FreezableError, listing
from ..._torch.paths import Paths, has_model
from .globs import LiteralLengths
from .indexes import INDEX, INDEX_AFTER_WILDCARD, is_slice_or_negative, pick_children, read_index
from .resolve import follow_from, resolve

#: Brackets with numbers that are a whole component of a path.
_NUMERIC_COMPONENT = re.compile(r"(?:\A|\.)\[(?P<inside>[-0-9,: ]+)](?=\.|\Z)")
_CHILD_NUMBER = "(?:0|[1-9][0-9]{0,17})"
_RANGE = rf" *{_CHILD_NUMBER} *(?:- *{_CHILD_NUMBER} *)?"
_RANGES = rf"{_RANGE}(?:,{_RANGE})*"


class _Numbers(NamedTuple):
    """What brackets would say if they were read as numbers, and not as a set."""

    #: The children that the numbers would pick.
    children: list[int]
    #: How to write the numbers as an index, such as "0:12" for "0-11".
    as_index: str


def warning_for_sets(paths: Paths, text: str) -> str:
    """Check the sets in a selector's `text`, and return the warning for the last doubtful one.

    "layers.[12]" is doubtful, since it may be meant as layer 12. A set that is surely a mistake
    raises: "layers.[0-11]", or "[^0]" for "[!0]".
    """
    if "[^" in text:
        raise FreezableError(
            f"In {text!r}, the ^ does not negate the set, as it would in a regular expression. "
            f"Did you mean {text.replace('[^', '[!')!r}?"
        )
    last_warning = ""
    for bracket in _NUMERIC_COMPONENT.finditer(text):
        last_warning = _NumericSet(paths, bracket).warning_if_misread() or last_warning
    return last_warning


class _NumericSet:
    """Brackets with numbers that are a whole component of a path.

    In "layers.[0-11].fc", `before` is "layers", `inside` is "0-11" and `after` is ".fc".
    """

    def __init__(self, paths: Paths, bracket: re.Match[str]) -> None:
        self._paths = paths
        self._bracket = bracket
        self._text = bracket.string
        self._before = self._text[: bracket.start()]
        self._inside = bracket["inside"]
        self._after = self._text[bracket.end() :]
        self._is_one_number = self._inside.isdecimal()
        #: The positions of the paths that the text before the brackets matches.
        self._parents = list(resolve(paths, self._before).hits)
        #: The children among which the brackets choose. The position of "layers.3" maps to "3".
        self._child_names = {
            child: paths.own_name(child)
            for parent in self._parents
            for child in paths.children(parent)
        }

    def warning_if_misread(self) -> str:
        """Compare what the brackets pick as a set with what they would pick as numbers.

        If the two readings differ, this raises. But a single number, such as "[12]", gets at most a
        warning, since the user may well mean the set of children 1 and 2.
        """
        numbers = self._read_as_numbers()
        if numbers is None:
            return ""
        # For each reading, find the paths that the rest of the text reaches from its children.
        picked = follow_from(self._paths, self._children_in_set(), self._after)
        meant = follow_from(self._paths, numbers.children, self._after)
        if picked == meant:
            return ""
        fault = (
            f"In {self._text!r}, [{self._inside}] is a glob's set of single characters, so it "
            f"picks {_list_paths(self._paths, picked) or 'nothing'}."
        )
        if not self._is_one_number:
            spelling = self._spelling(meant, numbers.as_index)
            raise FreezableError(f"{fault} Did you mean {spelling!r}?")
        if not meant:
            return ""  # the number leads to no path, so the set is the only reading
        return f"{fault} {self._advice_for_one_number()}"

    def _children_in_set(self) -> list[int]:
        glob = f"[{self._inside}]"
        return [i for i, name in self._child_names.items() if fnmatch.fnmatchcase(name, glob)]

    def _read_as_numbers(self) -> _Numbers | None:
        """Read the brackets as numbers, or return None if they can only be a set.

        Numbers and ranges pick children by name: "0-3" picks those that are named "0" to "3". A
        slice or a negative number picks by order, as in a list: "-1" picks the last child.
        """
        if re.fullmatch(_RANGES, self._inside):
            return _read_ranges(self._inside, self._child_names)
        # A single number that gets this far, such as "02468", has a leading zero. It is a set.
        if re.fullmatch(INDEX, self._inside) and not self._is_one_number:
            children = pick_children(self._paths, self._parents, read_index(self._inside))
            return _Numbers(children, as_index=self._inside)
        return None

    def _spelling(self, meant: list[int], index: str) -> str:
        """The selector to suggest for the paths `meant`, such as "layers[0:12].fc".

        `index` is the text for the brackets, here "0:12". If that selector would not pick exactly
        the paths `meant`, the suggestion is a list of their names.
        """
        paths = self._paths
        with_index = f"{self._before}[{index}]{self._after}"
        if not meant:  # there are no names to list, so just show how an index is written
            return with_index
        # Try the selector out, since [0] picks the first child, which need not be named "0". We can
        # try it only on a model: `resolve` refuses an index if the paths are a state dict's keys.
        index_picks_the_same = has_model(paths) and sorted(resolve(paths, with_index).hits) == meant
        if index_picks_the_same:
            return with_index
        return ", ".join(paths.names[i] for i in meant)

    def _advice_for_one_number(self) -> str:
        """For "layers.[12]", offer "layers.12" and "layers.[1,2]"."""
        as_child = f"{self._before}.{self._inside}{self._after}".lstrip(".")
        start, end = self._bracket.span("inside")
        with_commas = self._text[:start] + ",".join(self._inside) + self._text[end:]
        return f"Write {as_child!r} for that child, or {with_commas!r} to keep the set."


def _read_ranges(text: str, child_names: dict[int, str]) -> _Numbers:
    """Read text such as "0-3,10" as picking the children that are named 0, 1, 2, 3 and 10.

    `child_names` has the last component of each child's path, by its position.
    """
    ranges = []
    for part in text.split(","):
        bounds = part.split("-")  # a lone number is both the first bound and the last
        ranges.append(range(int(bounds[0]), int(bounds[-1]) + 1))
    children = []
    matched_numbers = set()
    for position, name in child_names.items():
        is_number = re.fullmatch(_CHILD_NUMBER, name)
        if is_number and any(int(name) in span for span in ranges):
            children.append(position)
            matched_numbers.add(int(name))
    return _Numbers(children, as_index=_ranges_as_index(text, ranges, matched_numbers))


def _ranges_as_index(text: str, ranges: list[range], matched_numbers: set[int]) -> str:
    """Write ranges as an index to suggest: "0-11" as "0:12", and "0-2,10" as "0,1,2,10".

    `text` is the ranges as the user wrote them. `matched_numbers` are the numbers in the ranges
    that are the name of a child.
    """
    if len(ranges) == 1:
        return f"{ranges[0].start}:{ranges[0].stop}"
    if not matched_numbers:
        return text  # there are no numbers to list, so the message repeats what the user wrote
    return ",".join(map(str, sorted(matched_numbers)))


def warning_for_index_after_wildcard(paths: Paths, text: str, hits: LiteralLengths) -> str:
    """Check brackets that look like an index, but are a glob's set because they follow a wildcard.

    A slice or a negative index, as in "layers.*[-1]", raises. "layers.*[0]" and "layers.*[0,2]" may
    be meant as sets, so they get a warning, if we can suggest a selector such as "layers[:][0]".
    Returns the last such warning. The keys of `hits` are the paths that `text` has matched.
    """
    last_warning = ""
    for bracket in INDEX_AFTER_WILDCARD.finditer(text):
        inside = bracket["index"]
        fault = (
            f"In {text!r}, [{inside}] follows a wildcard, so it is a glob's set of single "
            f"characters and picks {_list_paths(paths, hits)}."
        )
        can_use_slice = _wildcard_can_become_slice(bracket)
        if can_use_slice:
            advice = f"For a position in each child, write {_spelled_with_slice(bracket)!r}."
        else:
            advice = "Write a name before the index."

        if is_slice_or_negative(inside):
            raise FreezableError(f"{fault} {advice}")
        # Single digits, as in [0] or [0,2], may be positions. [02468] is plainly a set.
        looks_like_positions = re.fullmatch(r"\d(, ?\d)*", inside)
        if can_use_slice and looks_like_positions:
            last_warning = f"{fault} {advice} To keep the set, write {_spelled_as_set(bracket)!r}."
    return last_warning


def _wildcard_can_become_slice(bracket: re.Match[str]) -> bool:
    """Whether we can suggest `[:]` in place of the wildcard with which `bracket` starts.

    "layers.*[-1]" can become "layers[:][-1]". In "layers.fc*[-1]" the wildcard is only part of a
    name. And "*.*[-1]" would become "*[:][-1]", where `[:]` follows a wildcard and so is a set too.
    """
    before_wildcard = bracket.string[: bracket.start()]
    return before_wildcard.endswith(".") and not before_wildcard.endswith("*.")


def _spelled_with_slice(bracket: re.Match[str]) -> str:
    """Turn "layers.*[-1].fc", in which `bracket` has found "*[-1]", into "layers[:][-1].fc"."""
    parent = bracket.string[: bracket.start()].removesuffix(".")
    rest = bracket.string[bracket.end() :]
    return f"{parent}[:][{bracket['index']}]{rest}"


def _spelled_as_set(bracket: re.Match[str]) -> str:
    """Respell a set of digits so that it no longer looks like positions, and gets no warning.

    "layers.*[0,2]" becomes "layers.*[02]", and "layers.*[0]" becomes "layers.*0".
    """
    digits = "".join(filter(str.isdigit, bracket["index"]))
    glob_set = f"[{digits}]" if len(digits) > 1 else digits
    up_to_wildcard = bracket.string[: bracket.end("wildcard")]
    rest = bracket.string[bracket.end() :]
    return f"{up_to_wildcard}{glob_set}{rest}"


def _list_paths(paths: Paths, positions: Iterable[int]) -> str:
    return listing((paths.names[i] for i in positions), limit=4)
