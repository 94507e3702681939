"""Matching lists of selectors, with the optional parts and the exclusions inside them."""

from typing import Any

from torch import Tensor

from .._errors import FreezableError
from .._paths import Paths
from ._forms import Difference, Indexed, MayBeAbsent
from ._hints import takes_no_entries
from ._hits import Match, covered
from ._match import match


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
            one.hits, one.spared, one.index = inside, (), single.index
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
        spared = [j for i in covered(paths, excluded) for j in paths.by_object[paths.objects[i]]]
        is_spared = set(spared)
        for one in included:
            one.hits = [hit for hit in one.hits if hit not in is_spared]
            one.spared = list(one.spared) + spared
        return included
