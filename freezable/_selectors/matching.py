"""Matching parsed selectors of every form against a model's paths.

`match_single` knows the simple forms. `Matcher` adds those that contain other selectors, and
collects what is missing, so that its caller can decide whether that is an error.

A *single* is a parsed selector other than a list. Its *hits* are the paths that it matches itself,
as positions in `Paths.names`. It *covers* those and all that lies under them.
"""

import re
import sys
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import FreezableError, warn
from .._torch.paths import Paths, outline
from .._torch.private.compiler import constant_when_compiled
from .._torch.tree import Tree, own_modules, own_parameters, unwrap, without_none
from .forms import Difference, Indexed, MayBeAbsent
from .hints import takes_no_entries
from .match import Match, covered_positions
from .text.indexes import index_in_range
from .text.syntax import match_text

#: Slicing one of these makes a new module, which is not in the model though its children are.
_SLICES = (nn.Sequential, nn.ModuleList, nn.ParameterList)


def match_single(paths: Paths, selector: Any, *, may_be_outside: bool = False) -> list[Match]:
    """One match, or for a string at least one for each comma-separated part.

    With `may_be_outside`, a module or a tensor that is not in the model still counts as found.
    """
    if isinstance(selector, (nn.Module, Tensor)):
        return [_match_object(paths, selector, may_be_outside)]
    if isinstance(selector, (str, re.Pattern)):
        if torch.compiler.is_dynamo_compiling():
            return _match_text_in_trace(paths, selector)
        matches = match_text(paths, selector)
        for match in matches:
            if match.index is not None:
                _drop_hits_without_the_rows(paths, match)
        return matches

    if isinstance(selector, type):
        hits = [i for i, entry in enumerate(paths.objects) if isinstance(entry, selector)]
    else:  # a function of a name and a parameter
        hits = [
            i
            for i, entry in enumerate(paths.objects)
            if isinstance(entry, Tensor) and selector(paths.names[i], entry)
        ]
    return [Match(selector, hits, found=len(hits) > 0)]


def _drop_hits_without_the_rows(paths: Paths, match: Match) -> None:
    """Keep only the parameters that have the rows which the match's index asks for."""
    kept = []
    for i in match.hits:
        param = paths.objects[i]
        is_lazy = nn.parameter.is_lazy(param)  # then it has no rows yet to go by
        if is_lazy or (param.dim() > 0 and index_in_range(match.index, len(param))):
            kept.append(i)
    match.hits = kept
    match.found = len(kept) > 0


def _match_text_in_trace(paths: Paths, selector: Any) -> list[Match]:
    """A compiler cannot trace the matching of text, so that is done outside the trace.

    `outline` gives the paths as constants, which can leave the trace.
    """
    matches = []
    for part, hits, length, optional, left_out in _match_untraced(selector, *outline(paths)):
        found = len(hits) > 0
        matches.append(Match(part or selector, list(hits), length, found, optional, left_out))
    return matches


@constant_when_compiled
def _match_untraced(selector: Any, *entries: tuple[str, Any, int]) -> tuple[Any, ...]:
    """Match text once, while `torch.compile` traces an `as_frozen()` statement.

    `entries` is the `outline` of the model's paths. Each match is returned as a tuple of literals,
    since those can enter the trace.
    """
    literals = []
    for match in match_text(Paths(list(entries)), selector):
        if match.index is not None:
            raise takes_no_entries(match.selector)
        if match.warning:
            warn(match.warning)
        # A compiled regular expression is no literal, so the caller puts it back.
        part = match.selector if isinstance(match.selector, str) else ""
        literals.append(
            (part, tuple(match.hits), match.literal_length, match.optional, tuple(match.left_out))
        )
    return tuple(literals)


def _match_object(paths: Paths, selector: nn.Module | Tensor, may_be_outside: bool) -> Match:
    """Match a tensor or a module by identity. A module that has no path may match by its parts.

    It counts as found if all those parts are in the model, or in any case with `may_be_outside`.
    """
    # Wrappers, such as DDP and that of `torch.compile`, have no path of their own.
    target = unwrap(selector) if isinstance(selector, nn.Module) else selector
    parts: list[object] = [target]
    if isinstance(target, nn.Module) and target not in paths.by_object:
        tree = Tree(target)
        if may_be_outside:  # as in `exclude=other_model`, which stands for what the two share
            parts = [*tree.modules, *tree.params]
        elif not isinstance(paths.objects[0], nn.Module):  # only named parameters to go by
            parts = [*tree.params]
            # The given parameters may be a subset, so one of the module's is enough.
            may_be_outside = any(param in paths.by_object for param in tree.params)
        elif isinstance(target, _SLICES):  # perhaps a slice, such as `model.layers[-2:]`
            parts = [unwrap(child) for child in without_none(own_modules(target)).values()]
            parts += list(without_none(own_parameters(target)).values())
    inside = [part for part in parts if part in paths.by_object]
    hits = sorted([i for part in inside for i in paths.by_object[part]])
    found = may_be_outside or len(inside) == len(parts)
    # Passing the object is as explicit as writing out its whole path.
    return Match(selector, hits, literal_length=sys.maxsize, found=found)


class Matcher:
    """Matches the selectors of one call in one model, and collects warnings and what is missing.

    `entries` says whether the call accepts selectors that pick entries of a parameter.
    """

    def __init__(self, entries: bool) -> None:
        self._takes_entries = entries
        self._singles_seen = 0
        #: What had to match and did not, by the number of its single and the part of the string.
        #: That key is the same in every model that lacks it.
        self.missing: dict[tuple[int, str], Any] = {}
        self.warnings: list[str] = []
        #: The matches of each mapping's `exclude`.
        self.excluded: list[Match] = []

    def match(
        self, paths: Paths, singles: list[Any], excluding: bool, optional: bool = False
    ) -> list[Match]:
        """Match parsed selectors.

        `excluding` says that they are part of an `exclude`, where an object need not be in the
        model. `optional` says that they are inside `optional()`, and so may match nothing.
        """
        matches: list[Match] = []
        for single in singles:
            if isinstance(single, MayBeAbsent):
                # `optional([])` needs a match too, or it would look like a plain `[]`.
                nothing = Match(single, [], found=False, optional=True)
                matches += self.match(paths, single.singles, excluding, optional=True) or [nothing]
            elif isinstance(single, Difference):
                matches += self._difference(paths, single, excluding, optional)
            elif isinstance(single, Indexed):
                matches += self._indexed(paths, single, excluding, optional)
            else:
                matches += self._single(paths, single, excluding, optional)
        return matches

    def _single(self, paths: Paths, single: Any, excluding: bool, optional: bool) -> list[Match]:
        """Match a selector that contains no others, and note its warnings and what is missing."""
        self._singles_seen += 1
        matches = match_single(paths, single, may_be_outside=excluding)
        for match in matches:
            if match.index is not None and not self._takes_entries:
                raise takes_no_entries(match.selector)
            match.optional = match.optional or optional
            if not match.found and not match.optional:
                part = match.selector if isinstance(single, str) else ""
                self.missing[self._singles_seen, part] = match.selector
            if match.warning and match.warning not in self.warnings:
                self.warnings.append(match.warning)
        return matches

    def _indexed(
        self, paths: Paths, single: Indexed, excluding: bool, optional: bool
    ) -> list[Match]:
        """Match `entries(selector, index)`: the parameters that it covers, with the index."""
        if not self._takes_entries:
            raise takes_no_entries(single)
        matches = self.match(paths, single.singles, excluding, optional)
        for match in matches:
            if match.index is not None:
                raise FreezableError(f"{single} has two indexes. Write them as one.")
            inside = [
                i for i in covered_positions(paths, [match]) if isinstance(paths.objects[i], Tensor)
            ]
            if match.hits and not inside and not match.optional:
                raise FreezableError(f"{single} picks no parameter. Select one that has entries.")
            match.hits = inside
            match.left_out = ()  # `covered` has applied it already
            match.index = single.index
        return matches

    def _difference(
        self, paths: Paths, mapping: Difference, excluding: bool, optional: bool
    ) -> list[Match]:
        """Match `{"include": ..., "exclude": ...}`, whose exclusion holds for itself alone."""
        included = [Match("*", [0], optional=optional)]  # the root, which covers everything
        if mapping.include is not None:
            included = self.match(paths, mapping.include, excluding, optional)
        excluded = self.match(paths, mapping.exclude, excluding=True, optional=optional)
        for match in excluded:
            if match.index is not None:
                raise FreezableError(
                    f"A mapping's 'exclude' takes whole parameters, and {match.selector!r} picks "
                    "entries. Include the other entries instead, or pass it as exclude=."
                )
        self.excluded += excluded
        # As with `exclude=`, a tied parameter is left out under all its names.
        left_out = [
            j for i in covered_positions(paths, excluded) for j in paths.by_object[paths.objects[i]]
        ]
        is_left_out = set(left_out)
        for match in included:
            match.hits = [hit for hit in match.hits if hit not in is_left_out]
            match.left_out = list(match.left_out) + left_out
        return included
