"""All the selectors of one call, taken together.

    selection = Selection(Tree(model), ["encoder"], exclude="*.bias")
    model.encoder[0].weight in selection  # True

A selection contains objects and not names, so a tied parameter is selected under all its names or
under none.

A selector's *hits* are the paths that it matches itself. It *covers* its hits and all that lies
under them. A *part* is a module or a parameter. When only some entries (elements) of a parameter
are frozen or picked, a call cuts the parameter into *pieces*. Each piece is an empty parameter that
stands for some of the entries.

A `Match` is the result of one selector. It has an *index* if the selector picks only some entries,
as in `parameter[index]`. A match with no index picks whole parts.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from .._errors import FreezableError, warn, warn_once
from .._torch.paths import Paths, paths_as_constants
from .._torch.private.compiler import constant_when_compiled
from .._torch.tree import Tree
from .forms import parse, parse_exclude
from .hints import no_match_error
from .match import Match, covered_positions
from .matching import Matcher
from .ties import find_partly_named_ties, warn_of_partly_named_ties

K = TypeVar("K")
T = TypeVar("T")
#: For each parameter, the pieces into which it is cut. See `_training.entries.pieces`.
Pieces: TypeAlias = dict[Any, list[Any]]


class Selection:
    """The modules and parameters that a call picks. Ask with `in`.

    Args:
        source: The model. `Paths` has the names of its parts, and a `Tree` does not. Given a
            `Tree`, the selection builds the `Paths` only when it first needs them.
        include: The call's selectors, one for each argument. With none, everything is included.
        exclude: A selector for what to leave out, even if it is included.
        strict: Whether to refuse a selector that matches nothing.
        allow_entries: Whether to accept a selector that picks entries of a parameter.
        quiet: Whether to leave the warnings to the caller, in `matcher.warnings`.
    """

    def __init__(
        self,
        source: Tree | Paths,
        include: Sequence[object] = (),
        exclude: object = (),
        *,
        strict: bool = True,
        allow_entries: bool = False,
        quiet: bool = False,
    ) -> None:
        self._source = source
        self.matcher = Matcher(allow_entries=allow_entries)
        self._by_argument = [self._match(parse(argument), excluding=False) for argument in include]
        excluded = self._match(parse_exclude(exclude), excluding=True)
        self._report_what_matcher_found(strict=strict, quiet=quiet)

        included = [match for matches in self._by_argument for match in matches]
        self.included = _without_absent_optionals(included)
        self.excluded = _without_absent_optionals(excluded)
        self.is_everything = not include and not excluded

        # `__contains__` reads these three. Exclusion wins over inclusion.
        self._includes_all = not include
        self._included_parts = self._parts_covered_whole(self.included)
        self._excluded_parts = self._parts_covered_whole(self.excluded)

        # These stay empty unless `add_pieces` is called.
        self._all_pieces: Pieces = {}
        self._pieces_picked_by: Mapping[Match, Pieces] = {}
        self._param_of_piece: dict[Any, Any] = {}

    @property
    def paths(self) -> Paths:
        """The model's paths, which are built at the first use."""
        if isinstance(self._source, Tree):
            self._source = Paths.of_tree(self._source)
        return self._source

    @property
    def indexed(self) -> list[Match]:
        """The matches that pick entries. They select nothing until `add_pieces` is called."""
        return [match for match in self.included + self.excluded if match.index is not None]

    @property
    def required_matches_by_argument(self) -> list[list[Match]]:
        """The matches whose selectors are not in `optional()`, as one list for each argument.

        `train_only` uses these to check that each argument in `include` leaves something to train.
        An argument with only optional selectors needs no check, and gets no list. An argument `[]`
        gets an empty list, so that `train_only` refuses it.
        """
        by_argument = []
        for matches in self._by_argument:
            required = [match for match in matches if not match.optional]
            is_wholly_optional = len(matches) > 0 and not required
            if not is_wholly_optional:
                by_argument.append(required)
        return by_argument

    def _match(self, singles: list[Any], *, excluding: bool) -> list[Match]:
        """Match parsed selectors. The matcher notes which are missing, and any warnings."""
        if not singles:
            return []  # return early, since reading `self.paths` would build the paths
        return self.matcher.match(self.paths, singles, excluding)

    def _report_what_matcher_found(self, *, strict: bool, quiet: bool) -> None:
        """Refuse the first selector that matched nothing if `strict`, and warn unless `quiet`."""
        if strict and self.matcher.missing_by_place_in_call:
            first_missing = next(iter(self.matcher.missing_by_place_in_call.values()))
            _refuse_missing(self.paths, first_missing)
        if not quiet:
            for warning in self.matcher.warnings:
                warn(warning)

    def _parts_covered_whole(self, matches: list[Match]) -> set[Any]:
        """The modules and parameters that are covered by a match with no index."""
        whole = [match for match in matches if match.index is None]
        if not whole:
            return set()
        paths = self.paths
        return {paths.objects[i] for i in covered_positions(paths, whole)}

    def __contains__(self, part: object) -> bool:
        if part in self._excluded_parts:
            return False
        return self._includes_all or part in self._included_parts

    def filter(self, parts: list[T]) -> list[T]:
        """Those of these modules or parameters that are selected."""
        if self.is_everything:
            return parts
        return [part for part in parts if part in self]

    def filter_items(self, by_part: Mapping[K, T]) -> list[tuple[K, T]]:
        """The items whose keys are selected."""
        if self.is_everything:
            return list(by_part.items())
        return [(part, value) for part, value in by_part.items() if part in self]

    def treat_as_tied(self, ties: list[set[Tensor]]) -> None:
        """Treat each set of parameters as one parameter, because a loader is about to tie them.

        If one parameter of a set is included, all become included. The same goes for exclusion.
        """
        for tied in ties:
            for parts in (self._included_parts, self._excluded_parts):
                if not parts.isdisjoint(tied):
                    parts.update(tied)

    def add_pieces(self, pieces: Pieces, picked: Mapping[Match, Pieces]) -> None:
        """Extend the selection to the pieces into which a call has cut some parameters.

        A piece is included or excluded if its parameter is, or if a match with an index picks it.
        For each match that has an index, `picked` says which pieces the match picks.
        """
        self._all_pieces = pieces
        self._pieces_picked_by = picked
        self._param_of_piece = {piece: param for param in pieces for piece in pieces[param]}
        self._included_parts.update(self._pieces_covered(self._included_parts, self.included))
        self._excluded_parts.update(self._pieces_covered(self._excluded_parts, self.excluded))

    def _pieces_covered(self, whole_parts: set[Any], matches: list[Match]) -> list[Any]:
        """All the pieces of `whole_parts`, and those that `matches` pick by an index."""
        covered = []
        for param, pieces in self._all_pieces.items():
            if param in whole_parts:
                covered += pieces
        for match in matches:
            for pieces in self._pieces_picked_by.get(match, {}).values():
                covered += pieces
        return covered

    def pieces_of(self, part: Any, match: Match) -> list[Any]:
        """The pieces of `part` that `match` picks, or `[part]` if the part has not been cut.

        `match` must cover `part`. A match with no index picks all the pieces.
        """
        is_cut = part in self._all_pieces
        if not is_cut:
            return [part]
        picks_by_index = match in self._pieces_picked_by
        if picks_by_index:
            return list(self._pieces_picked_by[match][part])
        return list(self._all_pieces[part])

    def whole_of(self, piece: object) -> Any:
        """The parameter from which a piece was cut. Anything else is returned as it is."""
        return self._param_of_piece.get(piece, piece)

    def name_of(self, part: object) -> str:
        """The first name of a module or a parameter. A piece has its parameter's name."""
        return self.paths.name_of(self.whole_of(part))

    def reached_by(self, matches: list[Match]) -> list[Any]:
        """The modules, parameters and pieces that these matches cover, even if excluded."""
        reached = []
        for match in matches:
            paths = self.paths  # inside the loop, so that no paths are built for no matches
            for i in covered_positions(paths, [match]):
                reached += self.pieces_of(paths.objects[i], match)
        return reached

    def tensors(self) -> dict[str, nn.Parameter]:
        """The selected tensors, each under its first name."""
        return {name: tensor for name, tensor in self.paths.tensors().items() if tensor in self}

    def picked_directly(self, root: nn.Module) -> set[Any]:
        """The objects that the selectors match themselves, without what lies under those objects.

        A call with no selector picks `root` directly.
        """
        if self._includes_all:
            return {root}
        return {self.paths.objects[i] for match in self.included for i in match.hits}

    def warn_of_ties(self) -> None:
        """Warn if the selectors cover a tied parameter under only some of its names.

        For example, "embed" also selects a head that shares the embedding's weight. Only a string,
        a regular expression or a class causes this warning, whether it includes or excludes. A user
        who passes the module or parameter itself is taken to mean it under all its names.
        """
        # A selector such as `{"include": ..., "exclude": ...}` has exclusions of its own.
        exclusions = self.excluded + self.matcher.excluded_in_mappings
        if not self.included and not exclusions:
            return  # return early, since reading `self.paths` would build the paths
        included_ties = find_partly_named_ties(self.paths, self.included)
        warn_of_partly_named_ties(
            selected=[tie for tie in included_ties if self._selects_any_of(tie.param)],
            excluded=find_partly_named_ties(self.paths, exclusions),
        )

    def _selects_any_of(self, param: Tensor) -> bool:
        """Whether the parameter is selected, or if it has been cut, any of its pieces."""
        return any(piece in self for piece in self._all_pieces.get(param, [param]))


def _without_absent_optionals(matches: list[Match]) -> list[Match]:
    """Drop the optional selectors that match nothing, as if the user had not written them."""
    return [match for match in matches if match.hits or not match.optional]


def select_in_each(
    trees: list[Tree], include: Sequence[object], exclude: object
) -> list[Selection]:
    """Select for an `as_frozen` of several models. Each selector has to match in one of them."""
    selections = [Selection(tree, include, exclude, strict=False, quiet=True) for tree in trees]
    if not selections:
        return selections
    _refuse_selector_missing_from_all(selections)
    for selection in selections:
        for warning in selection.matcher.warnings:
            # `as_frozen` selects anew each time that it is entered. So give each warning only once
            # for these models, and let the first model stand for them all.
            warn_once([trees[0].root], cause=warning, message=warning)
    return selections


def _refuse_selector_missing_from_all(selections: list[Selection]) -> None:
    """Raise if a selector matches nothing in any model. Each selection is that of one model."""
    first = selections[0]
    # A selector that is missing from every model is also missing from the first model.
    for place, selector in first.matcher.missing_by_place_in_call.items():
        if all(place in selection.matcher.missing_by_place_in_call for selection in selections):
            _refuse_missing(first.paths, selector)


def _refuse_missing(paths: Paths, selector: Any) -> None:
    """Raise the error for a selector that matches nothing."""
    if not torch.compiler.is_dynamo_compiling():
        raise no_match_error(paths, selector)
    # `no_match_error` adds a hint, but it has to run outside the trace, where the selector must
    # arrive as a constant. A string is a constant. Other selectors get the plain error below.
    if isinstance(selector, str):
        path_constants = paths_as_constants(paths)
        _refuse_outside_trace(selector, *path_constants)
    raise FreezableError("A selector of as_frozen() matches nothing in the model.")


@constant_when_compiled
def _refuse_outside_trace(selector: str, *path_constants: tuple[str, Any, int]) -> None:
    """Raise the error for a selector that matches nothing, while `torch.compile` is tracing.

    The compiler cannot trace the search for a hint. The decorator makes the compiler call this
    function instead of tracing it. Such a call takes only constants, so `path_constants` has one
    tuple for each of the model's paths, from which `Paths` is rebuilt.
    """
    raise no_match_error(Paths(list(path_constants)), selector)
