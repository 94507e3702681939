"""Matching one selector against a model's paths."""

import re
import sys
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import warn
from .._internals._wrappers import constant_when_compiled
from .._paths import Paths
from .._tree import Tree, own_modules, own_parameters, present, unwrap
from ._hints import takes_no_entries
from ._hits import Match
from ._indexes import fits
from ._outline import outline
from ._text import match_text

_SLICES = (nn.Sequential, nn.ModuleList, nn.ParameterList)


def match(paths: Paths, selector: Any, *, may_be_outside: bool = False) -> list[Match]:
    """One match, or for a string one or more for each piece."""
    if isinstance(selector, (nn.Module, Tensor)):
        return [_match_object(paths, selector, may_be_outside)]
    if isinstance(selector, (str, re.Pattern)):
        if not torch.compiler.is_dynamo_compiling():
            return [_within_rows(paths, one) for one in match_text(paths, selector)]
        return [
            Match(piece or selector, list(hits), length, len(hits) > 0, optional, spared)
            for piece, hits, length, optional, spared in _match_untraced(selector, *outline(paths))
        ]
    entries = enumerate(paths.objects)
    if isinstance(selector, type):
        hits = [i for i, entry in entries if isinstance(entry, selector)]
    else:
        hits = [i for i, p in entries if isinstance(p, Tensor) and selector(paths.names[i], p)]
    return [Match(selector, hits, 0, len(hits) > 0)]


def _within_rows(paths: Paths, found: Match) -> Match:
    """Drop the parameters that an index does not fit. A lazy one has no rows yet to go by."""
    if (index := found.index) is not None:
        params = {i: paths.objects[i] for i in found.hits}
        found.hits = [
            i
            for i, p in params.items()
            if nn.parameter.is_lazy(p) or (p.dim() and fits(index, len(p)))
        ]
        found.found = len(found.hits) > 0
    return found


@constant_when_compiled
def _match_untraced(selector: Any, *entries: tuple[str, Any, int]) -> tuple[Any, ...]:
    """Runs once, while a block is compiled, and returns nothing but literals."""
    literals = []
    for one in match_text(Paths(list(entries)), selector):
        if one.index is not None:
            raise takes_no_entries(one.selector)
        if one.warning:
            warn(one.warning)
        piece = one.selector if isinstance(one.selector, str) else ""
        literals.append(
            (piece, tuple(one.hits), one.literal_length, one.optional, tuple(one.spared))
        )
    return tuple(literals)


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
