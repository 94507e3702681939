"""Catching a glob's set that was meant as numbers: `layers.[0-11]` picks layers 0 and 1."""

import fnmatch
import re

from .._errors import FreezableError, listing
from .._paths import Paths
from ._indexes import INDEX, INDEX_IN_PATH, descend, follow, pick, read_index
from ._outline import has_model

_COMPONENT = re.compile(r"(?:\A|\.)\[([-0-9,: ]+)](?=\.|\Z)")
_NUMBER = "(?:0|[1-9][0-9]{0,17})"
_RANGE = rf" *{_NUMBER} *(?:- *{_NUMBER} *)?"


def check_sets(paths: Paths, text: str) -> str:
    """Refuse a set that picks differently when read as numbers. Returns a warning, or ''."""
    warning = ""
    for bracket in _COMPONENT.finditer(text):
        before, inside, after = text[: bracket.start()], bracket[1], text[bracket.end() :]
        parents = list(follow(paths, before).hits)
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
        if wanted and not (has_model(paths) and sorted(follow(paths, spelling).hits) == wanted):
            spelling = ", ".join(paths.names[i] for i in wanted)
        raise FreezableError(f"{fault} Did you mean {spelling!r}?")
    return warning or _slice_as_set(paths, text)


def _slice_as_set(paths: Paths, text: str) -> str:
    """In a ResNet, `layer[1:3]` matches as a glob, and so leaves out `layer2`."""
    for bracket in INDEX_IN_PATH.finditer(text):
        if ":" in bracket[1] and (hits := descend(paths, text)):
            return (
                f"In {text!r}, {bracket[0]} is no slice but a glob's set of single characters, so "
                f"it picks {listing((paths.names[i] for i in hits), 4)}. For a range of such "
                "names, write a set like [1-3]; for children of a module, write their paths."
            )
    return ""


def _own_name(paths: Paths, i: int) -> str:
    return paths.names[i].rpartition(".")[2]


def _below(paths: Paths, bases: list[int], rest: str) -> list[int]:
    return sorted(follow(paths, rest, dict.fromkeys(bases, 0)).hits)


def _read_ranges(text: str, children: dict[int, str]) -> tuple[list[int], str]:
    """The children with the numbers in `0-3,10`, and an index that says the same."""
    ranges = [(int(part.split("-")[0]), int(part.split("-")[-1])) for part in text.split(",")]
    numbers = {i: int(name) for i, name in children.items() if re.fullmatch(_NUMBER, name)}
    meant = [i for i, n in numbers.items() if any(first <= n <= last for first, last in ranges)]
    if len(ranges) == 1:
        return meant, f"{ranges[0][0]}:{ranges[0][1] + 1}"
    return meant, ",".join(map(str, sorted({numbers[i] for i in meant}))) or text
