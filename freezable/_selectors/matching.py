"""Matching selectors of every form against a model's paths."""

import re
import sys
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import FreezableError, warn
from .._torch.paths import Paths, outline
from .._torch.private.compiler import constant_when_compiled
from .._torch.tree import Tree, own_modules, own_parameters, present, unwrap
from .forms import Difference, Indexed, Match, MayBeAbsent, covered
from .hints import takes_no_entries
from .text import index_in_range, match_text

_SLICES = (nn.Sequential, nn.ModuleList, nn.ParameterList)


def match(paths: Paths, selector: Any, *, may_be_outside: bool = False) -> list[Match]:
    """One match, or for a string one or more for each piece."""
    if isinstance(selector, (nn.Module, Tensor)):
        return [_match_object(paths, selector, may_be_outside)]
    if isinstance(selector, (str, re.Pattern)):
        if not torch.compiler.is_dynamo_compiling():
            return [_within_rows(paths, one) for one in match_text(paths, selector)]
        return [
            Match(piece or selector, list(hits), length, len(hits) > 0, optional, left_out)
            for piece, hits, length, optional, left_out in _match_untraced(
                selector, *outline(paths)
            )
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
            if nn.parameter.is_lazy(p) or (p.dim() and index_in_range(index, len(p)))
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
            (piece, tuple(one.hits), one.literal_length, one.optional, tuple(one.left_out))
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


class Matcher:
    """Matches the selectors of one call in one model, and notes what the call must be told."""

    def __init__(self, entries: bool) -> None:
        self._entries = entries
        self._count = 0
        #: What had to match and did not. Its key is the same in every model that lacks it.
        self.missing: dict[tuple[int, str], Any] = {}
        self.warnings: list[str] = []
        #: The matches of each mapping's `exclude`.
        self.excluded: list[Match] = []

    def match(
        self, paths: Paths, singles: list[Any], excluding: bool, optional: bool = False
    ) -> list[Match]:
        matches: list[Match] = []
        for single in singles:
            if isinstance(single, MayBeAbsent):
                nothing = Match(single, [], 0, False, True)
                matches += self.match(paths, single.singles, excluding, True) or [nothing]
            elif isinstance(single, Difference):
                matches += self._difference(paths, single, excluding, optional)
            elif isinstance(single, Indexed):
                matches += self._indexed(paths, single, excluding, optional)
            else:
                matches += self._single(paths, single, excluding, optional)
        return matches

    def _single(self, paths: Paths, single: Any, excluding: bool, optional: bool) -> list[Match]:
        self._count += 1
        matches = match(paths, single, may_be_outside=excluding)
        for one in matches:
            if one.index is not None and not self._entries:
                raise takes_no_entries(one.selector)
            one.optional = one.optional or optional
            if not one.found and not one.optional:
                piece = one.selector if isinstance(single, str) else ""
                self.missing[self._count, piece] = one.selector
            if one.warning and one.warning not in self.warnings:
                self.warnings.append(one.warning)
        return matches

    def _indexed(
        self, paths: Paths, single: Indexed, excluding: bool, optional: bool
    ) -> list[Match]:
        if not self._entries:
            raise takes_no_entries(single)
        matches = self.match(paths, single.singles, excluding, optional)
        for one in matches:
            if one.index is not None:
                raise FreezableError(f"{single} has two indexes. Write them as one.")
            inside = [i for i in covered(paths, [one]) if isinstance(paths.objects[i], Tensor)]
            if one.hits and not inside and not one.optional:
                raise FreezableError(f"{single} picks no parameter. Select one that has entries.")
            one.hits, one.left_out, one.index = inside, (), single.index
        return matches

    def _difference(
        self, paths: Paths, mapping: Difference, excluding: bool, optional: bool
    ) -> list[Match]:
        included = [Match("*", [0], 0, True, optional)]
        if mapping.include is not None:
            included = self.match(paths, mapping.include, excluding, optional)
        excluded = self.match(paths, mapping.exclude, True, optional)
        for one in excluded:
            if one.index is not None:
                raise FreezableError(
                    f"A mapping's 'exclude' takes whole parameters, and {one.selector!r} picks "
                    "entries. Include the other entries instead, or pass it as exclude=."
                )
        self.excluded += excluded
        # As with `exclude=`, a tied parameter is left out under all its names.
        left_out = [j for i in covered(paths, excluded) for j in paths.by_object[paths.objects[i]]]
        is_left_out = set(left_out)
        for one in included:
            one.hits = [hit for hit in one.hits if hit not in is_left_out]
            one.left_out = list(one.left_out) + left_out
        return included
