"""The facts that a string selector needs: names, classes, and the order of children.

A compiler cannot trace the matching of text, but it can hand these facts out of a trace as
constants. So the functions here take the paths of a model, or `Paths(outline(paths))`.
"""

from typing import Any

from torch import nn

from ._paths import Paths, join
from ._tree import own_modules, own_parameters


def outline(paths: Paths) -> list[tuple[str, Any, int]]:
    """The paths, with a class and the names of its items in place of each object."""
    stand_ins = [(type(entry), _item_names(entry)) for entry in paths.objects]
    return list(zip(paths.names, stand_ins, paths.parents))


def _item_names(entry: object) -> tuple[str, ...]:
    if isinstance(entry, (nn.ParameterList, nn.ParameterDict)):
        return tuple(own_parameters(entry).keys())
    return tuple(own_modules(entry).keys()) if isinstance(entry, nn.Module) else ()


def class_of(paths: Paths, i: int) -> type:
    entry = paths.objects[i]
    return entry[0] if isinstance(entry, tuple) else type(entry)


def has_model(paths: Paths) -> bool:
    """False for the paths of a mapping, which are names and no more."""
    return issubclass(class_of(paths, 0), nn.Module)


def items(paths: Paths, i: int) -> list[int | None]:
    """What an index counts. As in a `Sequential`, a child that is None takes up a position."""
    if not has_model(paths):
        return list(paths.children(i))
    if i not in paths.memo:
        entry = paths.objects[i]
        names = entry[1] if isinstance(entry, tuple) else _item_names(entry)
        paths.memo[i] = [paths.by_name.get(join(paths.names[i], name)) for name in names]
    found: list[int | None] = paths.memo[i]
    return found
