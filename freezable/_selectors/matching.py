"""Matching parsed selectors of every form against a model's paths.

`match_single` knows the simple forms. `Matcher` adds the forms that contain other selectors. It
also collects the selectors that match nothing, so that its caller can decide whether to raise.

A *single* is a parsed selector other than a list. Its *hits* are the paths that it matches itself,
as positions in `Paths.names`. It *covers* its hits and all that lies under them. A parameter's
*entries* are its elements, of which an index picks some.
"""

import re
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._errors import FreezableError, warn
from .._torch.paths import ROOT, Paths, has_model, paths_as_constants
from .._torch.private.compiler import constant_when_compiled
from .._torch.tree import Tree, own_modules, own_parameters, unwrap, without_none
from .forms import Difference, Indexed, MayBeAbsent
from .hints import entries_not_allowed_error
from .match import Match, covered_positions
from .text.indexes import Index, index_in_range
from .text.syntax import match_text

#: Slicing one of these makes a new module, which is not in the model though its children are.
_SLICEABLE = (nn.Sequential, nn.ModuleList, nn.ParameterList)
#: A `Match.literal_length` beyond the end of any path. It tells `unfreeze` that the user has named
#: every module on the way to the hit.
_WHOLE_PATH_IS_NAMED = sys.maxsize


def match_single(paths: Paths, selector: Any, *, may_be_outside: bool = False) -> list[Match]:
    """Match a module, a tensor, a string, a regular expression, a class or a function.

    The result has one `Match`, except that a string such as "encoder, head" may give several.
    With `may_be_outside`, a module or a tensor that is not in the model still counts as found.
    """
    if isinstance(selector, (nn.Module, Tensor)):
        return [_match_object(paths, selector, may_be_outside=may_be_outside)]
    if isinstance(selector, (str, re.Pattern)):
        if torch.compiler.is_dynamo_compiling():
            return _match_text_in_trace(paths, selector)
        return _match_text_eagerly(paths, selector)

    if isinstance(selector, type):
        hits = [i for i, part in enumerate(paths.objects) if isinstance(part, selector)]
    else:  # a function of a name and a parameter
        hits = [
            i
            for i, part in enumerate(paths.objects)
            if isinstance(part, Tensor) and selector(paths.names[i], part)
        ]
    return [Match(selector, hits, found=len(hits) > 0)]


def _match_text_eagerly(paths: Paths, selector: str | re.Pattern[str]) -> list[Match]:
    """Match text. An index, as in "*.weight[5]", keeps only the parameters that have those rows."""
    matches = match_text(paths, selector)
    for match in matches:
        if match.index is not None:
            match.hits = [i for i in match.hits if _may_have_rows(paths.objects[i], match.index)]
            match.found = len(match.hits) > 0
    return matches


def _may_have_rows(param: Tensor, rows: Index) -> bool:
    if nn.parameter.is_lazy(param):
        return True  # it has no shape yet to go by
    return param.dim() > 0 and index_in_range(rows, len(param))


def _match_text_in_trace(paths: Paths, selector: str | re.Pattern[str]) -> list[Match]:
    """Match text while `torch.compile` is tracing, although it cannot trace the matching of text.

    The matching runs outside the trace, and only constants can leave or enter a trace. So
    `paths_as_constants` turns the paths into constants, and the matches are rebuilt here from
    tuples.
    """
    matches = []
    for fields in _match_text_outside_trace(selector, *paths_as_constants(paths)):
        text, hits, literal_length, optional, left_out = fields
        written = selector if text is None else text  # the text is None for a compiled regex
        match = Match(
            written,
            list(hits),
            literal_length=literal_length,
            found=len(hits) > 0,
            optional=optional,
            left_out=left_out,
        )
        matches.append(match)
    return matches


@constant_when_compiled
def _match_text_outside_trace(
    selector: Any, *path_constants: tuple[str, Any, int]
) -> tuple[Any, ...]:
    """Match text once, while `torch.compile` traces an `as_frozen()` statement.

    The decorator makes the compiler call this function instead of tracing it. Only constants can
    pass in or out. So `path_constants` has one tuple for each path, from which `Paths` is rebuilt,
    and each match is returned as a plain tuple of its fields.
    """
    all_fields = []
    for match in match_text(Paths(list(path_constants)), selector):
        if match.index is not None:  # as in "weight[5]", but `as_frozen()` takes whole parameters
            raise entries_not_allowed_error(match.selector)
        if match.warning:
            warn(match.warning)
        text = match.selector if isinstance(match.selector, str) else None  # a regex is no constant
        hits = tuple(match.hits)
        all_fields.append((text, hits, match.literal_length, match.optional, tuple(match.left_out)))
    return tuple(all_fields)


def _match_object(paths: Paths, selector: nn.Module | Tensor, *, may_be_outside: bool) -> Match:
    """Match a tensor or a module by identity. A module that has no path may match by its parts."""
    # Wrappers, such as DDP and that of `torch.compile`, have no path of their own.
    target = unwrap(selector) if isinstance(selector, nn.Module) else selector
    wanted: list[object] = [target]
    if isinstance(target, nn.Module) and target not in paths.positions_of:
        wanted = _parts_standing_for(paths, target, may_be_outside=may_be_outside)
    present = [part for part in wanted if part in paths.positions_of]
    hits = sorted([i for part in present for i in paths.positions_of[part]])

    all_are_present = len(present) == len(wanted)
    # `select` also takes named parameters with no model. They may be only some of a model's
    # parameters, so a module counts as found if any of its parameters is among them.
    some_are_in_named_params = len(present) > 0 and not has_model(paths)
    found = may_be_outside or all_are_present or some_are_in_named_params
    # Passing the object is as explicit as writing out its whole path.
    return Match(selector, hits, literal_length=_WHOLE_PATH_IS_NAMED, found=found)


def _parts_standing_for(paths: Paths, module: nn.Module, *, may_be_outside: bool) -> list[object]:
    """The modules and parameters to look for in place of a module that has no path.

    If nothing can stand for the module, the result is `[module]`, which will not be found.
    """
    tree = Tree(module)
    if may_be_outside:  # as in `exclude=other_model`, which excludes what both models share
        return [*tree.modules, *tree.params]
    if not has_model(paths):  # there are only named parameters to go by
        return [*tree.params]
    if isinstance(module, _SLICEABLE):  # perhaps a slice, such as `model.layers[-2:]`
        children = [unwrap(child) for child in without_none(own_modules(module)).values()]
        params = list(without_none(own_parameters(module)).values())
        return [*children, *params]
    return [module]


class PlaceInCall(NamedTuple):
    """Where a selector stands among those of a call, which does not depend on the model.

    `select_in_each` matches the same call in several models. It uses the place as a key, to tell
    whether the same selector is missing from every model.
    """

    #: Which single it is, counted from 1.
    single_number: int
    #: Which comma-separated part, such as "head" of "encoder, head". Empty if it is no string.
    text: str


class Matcher:
    """Matches the selectors of one call in one model, and collects warnings and what is missing.

    `allow_entries` says whether the call accepts selectors that pick entries of a parameter.
    """

    def __init__(self, *, allow_entries: bool) -> None:
        self._allow_entries = allow_entries
        self._singles_seen = 0
        #: The selectors that had to match and did not.
        self.missing_by_place_in_call: dict[PlaceInCall, Any] = {}
        self.warnings: list[str] = []
        #: The matches of the `exclude` in each `{"include": ..., "exclude": ...}`. The caller warns
        #: if they name a tied parameter by only some of its names.
        self.excluded_in_mappings: list[Match] = []

    def match(
        self, paths: Paths, singles: list[Any], excluding: bool, optional: bool = False
    ) -> list[Match]:
        """Match parsed selectors, and note their warnings and which of them are missing.

        `excluding` says that the selectors are part of an `exclude`, where an object need not be in
        the model. `optional` says that they are inside `optional()`, and so may match nothing.
        """
        matches: list[Match] = []
        for single in singles:
            if isinstance(single, MayBeAbsent):
                matches += self._match_optional(paths, single, excluding)
            elif isinstance(single, Difference):
                matches += self._match_difference(paths, single, excluding, optional)
            elif isinstance(single, Indexed):
                matches += self._match_indexed(paths, single, excluding, optional)
            else:
                matches += self._match_simple(paths, single, excluding, optional)
        return matches

    def _match_simple(
        self, paths: Paths, single: Any, excluding: bool, optional: bool
    ) -> list[Match]:
        """Match a selector that contains no others, and note its warnings and what is missing."""
        self._singles_seen += 1
        matches = match_single(paths, single, may_be_outside=excluding)
        for match in matches:
            if match.index is not None and not self._allow_entries:
                raise entries_not_allowed_error(match.selector)
            match.optional = match.optional or optional
            if not match.found and not match.optional:
                text = match.selector if isinstance(single, str) else ""
                self.missing_by_place_in_call[PlaceInCall(self._singles_seen, text)] = (
                    match.selector
                )
            if match.warning and match.warning not in self.warnings:
                self.warnings.append(match.warning)
        return matches

    def _match_optional(self, paths: Paths, single: MayBeAbsent, excluding: bool) -> list[Match]:
        """Match `optional(selector)`."""
        matches = self.match(paths, single.singles, excluding, optional=True)
        if matches:
            return matches
        # `train_only` refuses an argument that gives no matches, such as `[]`. Give `optional([])`
        # one empty match, so that `train_only` accepts it.
        return [Match(single, hits=[], found=False, optional=True)]

    def _match_indexed(
        self, paths: Paths, single: Indexed, excluding: bool, optional: bool
    ) -> list[Match]:
        """Match `entries(selector, index)`.

        Each match of `selector` gets the index, and its hits become the parameters that it covers.
        So a hit on a `Linear` turns into hits on its weight and its bias.
        """
        if not self._allow_entries:
            raise entries_not_allowed_error(single)
        matches = self.match(paths, single.singles, excluding, optional)
        for match in matches:
            if match.index is not None:
                raise FreezableError(f"{single} has two indexes. Write them as one.")
            covered = covered_positions(paths, [match])
            params = [i for i in covered if isinstance(paths.objects[i], Tensor)]
            if match.hits and not params and not match.optional:
                raise FreezableError(f"{single} picks no parameter. Select one that has entries.")
            match.hits = params
            match.left_out = ()  # `params` already lacks the paths that the match left out
            match.index = single.index
        return matches

    def _match_difference(
        self, paths: Paths, mapping: Difference, excluding: bool, optional: bool
    ) -> list[Match]:
        """Match `{"include": ..., "exclude": ...}`. Its `exclude` affects only its `include`."""
        if mapping.include is None:  # a mapping with only an "exclude" includes the whole model
            included = [Match("*", hits=[ROOT], optional=optional)]
        else:
            included = self.match(paths, mapping.include, excluding, optional)
        excluded = self.match(paths, mapping.exclude, excluding=True, optional=optional)
        for match in excluded:
            if match.index is not None:
                raise FreezableError(
                    f"A mapping's 'exclude' takes whole parameters, and {match.selector!r} picks "
                    "entries. Include the other entries instead, or pass it as exclude=."
                )
        self.excluded_in_mappings += excluded
        # As with `exclude=`, a tied parameter is left out under all its names.
        _leave_out(included, _with_tied_paths(paths, covered_positions(paths, excluded)))
        return included


def _with_tied_paths(paths: Paths, positions: list[int]) -> list[int]:
    """These paths, and every other path that leads to one of the same objects."""
    objects = [paths.objects[i] for i in positions]
    return [i for part in objects for i in paths.positions_of[part]]


def _leave_out(matches: list[Match], positions: list[int]) -> None:
    """Keep the matches from picking these paths, which may be hits or may lie under hits."""
    unwanted = set(positions)
    for match in matches:
        match.hits = [hit for hit in match.hits if hit not in unwanted]
        match.left_out = list(match.left_out) + positions  # for paths under the other hits
