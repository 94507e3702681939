"""All the selectors of one call, taken together.

    selection = Selection(Tree(model), ["encoder"], exclude="*.bias")
    model.encoder[0].weight in selection  # True

It answers for objects and not for names, so a tied parameter is selected under all its names or
under none.

A selector's *hits* are the paths that it matches itself. It *covers* those and all that lies under
them. When only some entries of a parameter are frozen or picked, a call cuts it into *pieces*:
empty parameters that each stand for some of its entries.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from .._errors import FreezableError, listing, warn, warn_once
from .._torch.paths import Paths, outline
from .._torch.private.compiler import constant_when_compiled
from .._torch.tree import Tree
from .forms import parse, parse_exclude
from .hints import no_match
from .match import Match, covered_positions
from .matching import Matcher

K = TypeVar("K")
T = TypeVar("T")
#: For each parameter, the pieces into which it is cut. See `_training.entries.pieces`.
Pieces: TypeAlias = dict[Any, list[Any]]
_MAX_TIES_SHOWN = 8


class Selection:
    """The modules and parameters that a call picks. Ask with `in`.

    Args:
        source: The model. A `Tree` has no names, and they are built only if a selector needs them.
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
        matcher = Matcher(allow_entries)
        self.matcher = matcher
        by_argument = [self._match(parse(argument), excluding=False) for argument in include]
        excluded = self._match(parse_exclude(exclude), excluding=True)
        if strict and matcher.missing:
            _refuse(self.paths, next(iter(matcher.missing.values())))
        if not quiet:
            for warning in matcher.warnings:
                warn(warning)

        #: The required matches of each argument in `include`, for `train_only` to check. A wholly
        #: optional argument is skipped, but an empty list is kept.
        self.required_by_argument: list[list[Match]] = []
        for matches in by_argument:
            required = [match for match in matches if not match.optional]
            if required or not matches:
                self.required_by_argument.append(required)
        self.included = [match for matches in by_argument for match in matches if _counts(match)]
        self.excluded = [match for match in excluded if _counts(match)]
        #: The matches that pick entries. They count only through `add_pieces`.
        self.indexed = [match for match in self.included + self.excluded if match.index is not None]
        self.is_everything = not include and not excluded

        #: The objects that are included, or None for all. Those that are excluded win over them.
        self._inside = self._whole_objects(self.included) if include else None
        self._outside = self._whole_objects(self.excluded)

        # These stay empty unless `add_pieces` is called.
        self._pieces: Pieces = {}
        self._picked_pieces: Mapping[Match, Pieces] = {}
        self._wholes: dict[Any, Any] = {}

    @property
    def paths(self) -> Paths:
        """The model's paths, which are built at the first use."""
        if isinstance(self._source, Tree):
            self._source = Paths.of_tree(self._source)
        return self._source

    def _match(self, singles: list[Any], excluding: bool) -> list[Match]:
        if not singles:
            return []  # and so the paths are not built
        return self.matcher.match(self.paths, singles, excluding)

    def _whole_objects(self, matches: list[Match]) -> set[Any]:
        """The modules and parameters that are covered by a match with no index."""
        whole = [match for match in matches if match.index is None]
        if not whole:
            return set()
        paths = self.paths
        return {paths.objects[i] for i in covered_positions(paths, whole)}

    def __contains__(self, entry: object) -> bool:
        return entry not in self._outside and (self._inside is None or entry in self._inside)

    def filter(self, entries: list[T]) -> list[T]:
        """Those of these modules or parameters that are selected."""
        if self.is_everything:
            return entries
        return [entry for entry in entries if self.__contains__(entry)]

    def filter_items(self, entries: Mapping[K, T]) -> list[tuple[K, T]]:
        """The items whose keys are selected."""
        items = list(entries.items())
        return items if self.is_everything else [item for item in items if item[0] in self]

    def treat_as_tied(self, ties: list[set[Tensor]]) -> None:
        """Include or exclude all the parameters of each set, if any of them is."""
        for tied in ties:
            for side in (self._inside, self._outside):
                if side and not side.isdisjoint(tied):
                    side.update(tied)

    def add_pieces(self, pieces: Pieces, picked: Mapping[Match, Pieces]) -> None:
        """Answer from now on for the pieces into which a call has cut some parameters.

        A piece is included or excluded if its parameter is, or if a match with an index picks it.
        `picked` says which pieces each of those matches picks.
        """
        self._pieces = pieces
        self._picked_pieces = picked
        self._wholes = {piece: param for param in pieces for piece in pieces[param]}
        for side, matches in ((self._inside, self.included), (self._outside, self.excluded)):
            if side is None:  # everything is included, and so is every piece
                continue
            for param in pieces:
                if param in side:
                    side.update(pieces[param])
            for match in matches:
                side.update(*picked.get(match, {}).values())

    def pieces_of(self, entry: Any, match: Match) -> list[Any]:
        """The pieces of `entry` that `match` picks, or `[entry]` if it has not been cut.

        `entry` is a module or a parameter that the match covers.
        """
        # A match with no index picks all the pieces.
        pieces = self._picked_pieces.get(match) or self._pieces
        return list(pieces.get(entry, [entry]))

    def whole_of(self, piece: object) -> Any:
        """The parameter from which a piece was cut. Anything else is returned as it is."""
        return self._wholes.get(piece, piece)

    def name_of(self, part: object) -> str:
        """The first name of a module or a parameter. A piece has that of its parameter."""
        return self.paths.name_of(self.whole_of(part))

    def reached_by(self, matches: list[Match]) -> list[Any]:
        """The modules, parameters and pieces that these matches cover, even if excluded."""
        reached = []
        for match in matches:
            paths = self.paths
            for i in covered_positions(paths, [match]):
                reached += self.pieces_of(paths.objects[i], match)
        return reached

    def tensors(self) -> dict[str, nn.Parameter]:
        """The selected tensors, each under its first name."""
        return {name: tensor for name, tensor in self.paths.tensors().items() if tensor in self}

    def picked_directly(self, root: nn.Module) -> set[Any]:
        """What a selector hit itself, not as part of a subtree. With no selector, the root."""
        if self._inside is None:
            return {root}
        return {self.paths.objects[i] for match in self.included for i in match.hits}

    def warn_of_ties(self) -> None:
        """Warn where names or classes reach a tied parameter by only some of its names."""
        notes = self._tie_notes(self.included, "selects")
        notes += self._tie_notes(self.excluded + self.matcher.excluded, "excludes")
        if not notes:
            return
        shown = notes[:_MAX_TIES_SHOWN]
        if len(notes) > len(shown):
            shown.append(f"and {len(notes) - len(shown)} more")
        warn(
            f"Tied parameters are one parameter: {'; '.join(shown)}. "
            "If you mean that, give all the names, or pass the module or parameter itself."
        )

    def _tie_notes(self, matches: list[Match], verb: str) -> list[str]:
        """A note for each tied parameter that has names which these matches do not cover.

        `verb` is "selects" or "excludes", whichever the matches do.
        """
        whole = [match for match in matches if match.index is None]
        # A user who passes the object itself means it under all its names, and needs no note.
        by_name = [match for match in whole if isinstance(match.selector, (str, re.Pattern, type))]
        if not by_name:
            return []
        paths = self.paths
        reached = set(covered_positions(paths, matches))
        # One selected path for each object, to name it by in the note.
        last_paths = {paths.objects[i]: i for i in covered_positions(paths, by_name)}
        notes = []
        for param, i in last_paths.items():
            if not isinstance(param, Tensor):
                continue
            if verb == "selects" and not self.filter(self._pieces.get(param, [param])):
                continue  # it is excluded after all
            other_names = [paths.names[j] for j in paths.by_object[param] if j not in reached]
            if other_names:
                notes.append(f"{paths.names[i]!r} also {verb} {listing(other_names)}")
        return notes


def _counts(match: Match) -> bool:
    """Whether to keep a match. An optional selector that matches nothing counts as not written."""
    return len(match.hits) > 0 or not match.optional


def select_in_each(
    trees: list[Tree], include: Sequence[object], exclude: object
) -> list[Selection]:
    """Select for an `as_frozen` of several models. Each selector has to match in one of them."""
    selections = [Selection(tree, include, exclude, strict=False, quiet=True) for tree in trees]
    if not selections:
        return selections
    first = selections[0]
    # A selector that is missing from every model is among those missing from the first.
    for key, selector in first.matcher.missing.items():
        if all(key in selection.matcher.missing for selection in selections):
            _refuse(first.paths, selector)
    for selection in selections:
        for warning in selection.matcher.warnings:
            # Only once, since `as_frozen` selects anew each time that it is entered.
            warn_once([trees[0].root], warning, warning)
    return selections


def _refuse(paths: Paths, selector: Any) -> None:
    """Raise the error for a selector that matches nothing."""
    if not torch.compiler.is_dynamo_compiling():
        raise no_match(paths, selector)
    # Under `torch.compile`, only a string gets the error with a hint.
    if isinstance(selector, str):
        _refuse_untraced(selector, *outline(paths))
    raise FreezableError("A selector of as_frozen() matches nothing in the model.")


@constant_when_compiled
def _refuse_untraced(selector: str, *entries: tuple[str, Any, int]) -> None:
    """Raise that error outside the trace, since a compiler cannot follow the search for a hint.

    `entries` is the `outline` of the model's paths.
    """
    raise no_match(Paths(list(entries)), selector)
