"""Matching one selector against a model's paths."""

import re
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._internals._wrappers import constant_when_compiled
from .._paths import Paths
from .._tree import Tree, own_modules, own_parameters, present, unwrap
from ._text import match_text

_SLICES = (nn.Sequential, nn.ModuleList, nn.ParameterList)


class Match(NamedTuple):
    """What one single selector hit. Each hit stands for its whole subtree."""

    selector: Any
    hits: list[int]
    #: How many leading characters of a hit's path the selector spells out.
    literal_length: int
    #: False if the selector deserves a refusal.
    found: bool


def match(paths: Paths, selector: Any, *, may_be_outside: bool = False) -> Match:
    if isinstance(selector, (nn.Module, Tensor)):
        return _match_object(paths, selector, may_be_outside)
    entries, literal_length = enumerate(paths.objects), 0
    if isinstance(selector, (str, re.Pattern)):
        if torch.compiler.is_dynamo_compiling():
            literal_length, *hits = _match_untraced(selector, *outline(paths))
        else:
            hits, literal_length = match_text(paths, selector)
    elif isinstance(selector, type):
        hits = [i for i, entry in entries if isinstance(entry, selector)]
    else:
        hits = [i for i, p in entries if isinstance(p, Tensor) and selector(paths.names[i], p)]
    return Match(selector, hits, literal_length, len(hits) > 0)


def outline(paths: Paths) -> list[tuple[str, type, int]]:
    """The paths as constants, with classes for objects: what a compiler can hand out of a trace."""
    return list(zip(paths.names, [type(entry) for entry in paths.objects], paths.parents))


@constant_when_compiled
def _match_untraced(selector: Any, *entries: tuple[str, type, int]) -> tuple[int, ...]:
    hits, literal_length = match_text(Paths(list(entries)), selector)
    return literal_length, *hits


def _match_object(paths: Paths, selector: nn.Module | Tensor, may_be_outside: bool) -> Match:
    target = unwrap(selector) if isinstance(selector, nn.Module) else selector
    parts: list[object] = [target]
    if isinstance(target, nn.Module) and target not in paths.by_object:
        tree = Tree(target)
        if may_be_outside:
            parts = [*tree.modules, *tree.params]
        elif not isinstance(paths.objects[0], nn.Module):  # only named parameters to go by
            parts, may_be_outside = [*tree.params], any(p in paths.by_object for p in tree.params)
        elif isinstance(target, _SLICES):
            parts = [unwrap(child) for child in present(own_modules(target)).values()]
            parts += list(present(own_parameters(target)).values())
    inside = [part for part in parts if part in paths.by_object]
    hits = sorted([i for part in inside for i in paths.by_object[part]])
    return Match(selector, hits, sys.maxsize, may_be_outside or len(inside) == len(parts))


def covered(paths: Paths, matches: list[Match]) -> list[int]:
    """The paths in the subtrees of the hits, each once."""
    found: list[int] = []
    for hit in sorted([hit for one in matches for hit in one.hits]):
        if not found or hit > found[-1]:
            found += list(range(hit, paths.ends[hit]))
    return found
