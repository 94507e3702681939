"""All the selectors of one call, taken together, and `select`, which shows what they pick."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._errors import FreezableError, check_type, listing, warn, warn_once
from .._torch.paths import Paths, outline
from .._torch.private.compiler import constant_when_compiled
from .._torch.tree import Tree
from .forms import Match, Selector, covered, members, parse, parse_exclude
from .hints import no_match
from .matching import Matcher

K = TypeVar("K")
T = TypeVar("T")


class Selection:
    """The modules and parameters that a call picks. Ask with `in`.

    Names are built only if a selector needs them. Unless `strict` is off, a selector that matches
    nothing is refused. Unless `entries` is on, so is one that picks entries of a parameter. With
    `quiet`, the warnings are left to the caller.
    """

    def __init__(
        self,
        source: Tree | Paths,
        include: Sequence[object] = (),
        exclude: object = (),
        *,
        strict: bool = True,
        entries: bool = False,
        quiet: bool = False,
    ) -> None:
        self._source = source
        self.matcher = matcher = Matcher(entries)
        arguments = [self._match(parse(argument), False) for argument in include]
        excluded = self._match(parse_exclude(exclude), True)
        if strict and matcher.missing:
            _refuse(self.paths, next(iter(matcher.missing.values())))
        for warning in () if quiet else matcher.warnings:
            warn(warning)
        #: For each argument in `include` that is not wholly optional, the matches that are not.
        self.arguments = [
            [one for one in matches if not one.optional]
            for matches in arguments
            if not matches or not all(one.optional for one in matches)
        ]
        self.included = [one for matches in arguments for one in matches if _counts(one)]
        self.excluded = [one for one in excluded if _counts(one)]
        #: The matches that pick entries. They count only through `add_pieces`.
        self.indexed = [one for one in self.included + self.excluded if one.index is not None]
        self._pieces: dict[Any, list[Any]] = {}
        self._wholes: dict[Any, Any] = {}
        self.is_everything = not include and not excluded
        self._inside = self._objects(self.included) if include else None
        self._outside = self._objects(self.excluded)

    @property
    def paths(self) -> Paths:
        if isinstance(self._source, Tree):
            self._source = Paths.of_tree(self._source)
        return self._source

    def _match(self, singles: list[Any], excluding: bool) -> list[Match]:
        return self.matcher.match(self.paths, singles, excluding) if singles else []

    def _objects(self, matches: list[Match]) -> set[Any]:
        whole = [one for one in matches if one.index is None]
        return {self.paths.objects[i] for i in covered(self.paths, whole)} if whole else set()

    def __contains__(self, entry: object) -> bool:
        return entry not in self._outside and (self._inside is None or entry in self._inside)

    def among(self, entries: list[T]) -> list[T]:
        return entries if self.is_everything else [e for e in entries if self.__contains__(e)]

    def items_of(self, entries: Mapping[K, T]) -> list[tuple[K, T]]:
        """The items whose keys are selected."""
        items = list(entries.items())
        return items if self.is_everything else [item for item in items if item[0] in self]

    def treat_as_tied(self, ties: list[set[Tensor]]) -> None:
        """Include or exclude all the parameters of each set, if any of them is."""
        for tied in ties:
            for side in (self._inside, self._outside):
                if side and not side.isdisjoint(tied):
                    side.update(tied)

    def add_pieces(self, pieces: dict[Any, list[Any]]) -> None:
        """Answer from now on for the pieces into which an edit has cut these parameters."""
        self._pieces = pieces
        self._wholes = {piece: param for param in pieces for piece in pieces[param]}
        for side, matches in ((self._inside, self.included), (self._outside, self.excluded)):
            if side is not None:
                picks = [pieces[param] for param in pieces if param in side]
                picks += [picked for one in matches for picked in (one.pieces or {}).values()]
                side.update(*picks)

    def pieces_of(self, entry: Any, found: Match) -> list[Any]:
        """What a match picks of something that it covers. Unless that is cut, all of it."""
        return list((found.pieces or self._pieces).get(entry, [entry]))

    def whole_of(self, piece: object) -> Any:
        return self._wholes.get(piece, piece)

    def reached_by(self, matches: list[Match]) -> list[Any]:
        reached = (
            (self.paths.objects[i], one) for one in matches for i in covered(self.paths, [one])
        )
        return [piece for entry, one in reached for piece in self.pieces_of(entry, one)]

    def tensors(self) -> dict[str, nn.Parameter]:
        return {name: tensor for name, tensor in self.paths.tensors().items() if tensor in self}

    def direct(self, root: nn.Module) -> set[Any]:
        """What a selector hit itself, not as part of a subtree. With no selector, the root."""
        if self._inside is None:
            return {root}
        return {self.paths.objects[i] for found in self.included for i in found.hits}

    def warn_of_ties(self) -> None:
        """Warn where names or classes reach a tied parameter by only some of its names."""
        notes = []
        excluded = self.excluded + self.matcher.excluded
        for matches, verb in ((self.included, "selects"), (excluded, "excludes")):
            whole = [one for one in matches if one.index is None]
            by_name = [one for one in whole if isinstance(one.selector, str | re.Pattern | type)]
            if not by_name:
                continue
            paths, reached = self.paths, set(covered(self.paths, matches))
            for i in {paths.objects[i]: i for i in covered(paths, by_name)}.values():
                param = paths.objects[i]
                if isinstance(param, Tensor) and (
                    verb == "excludes" or self.among(self._pieces.get(param, [param]))
                ):
                    aliases = paths.by_object[param]
                    if others := [paths.names[j] for j in aliases if j not in reached]:
                        notes.append(f"{paths.names[i]!r} also {verb} {listing(others)}")
        if notes:
            more = f"; and {len(notes) - 8} more" if len(notes) > 8 else ""
            warn(
                f"Tied parameters are one parameter: {'; '.join(notes[:8])}{more}. "
                "If you mean that, give all the names, or pass the module or parameter itself."
            )


def _counts(one: Match) -> bool:
    """An optional selector that matches nothing is as good as not written."""
    return len(one.hits) > 0 or not one.optional


def select_in_each(
    trees: list[Tree], include: Sequence[object], exclude: object
) -> list[Selection]:
    """Select for a block over several models. Each selector has to match in one of them."""
    selections = [Selection(tree, include, exclude, strict=False, quiet=True) for tree in trees]
    for key, selector in selections[0].matcher.missing.items() if selections else ():
        if all(key in selection.matcher.missing for selection in selections):
            _refuse(selections[0].paths, selector)
    for warning in [warning for selection in selections for warning in selection.matcher.warnings]:
        warn_once([trees[0].root], warning, warning)  # a block selects anew each time it is entered
    return selections


def _refuse(paths: Paths, selector: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():
        raise no_match(paths, selector)
    if isinstance(selector, str):
        _refuse_untraced(selector, *outline(paths))
    raise FreezableError("A selector of as_frozen() matches nothing in the model.")


@constant_when_compiled
def _refuse_untraced(selector: str, *entries: tuple[str, Any, int]) -> None:
    raise no_match(Paths(list(entries)), selector)


def select(
    source: nn.Module | Mapping[str, nn.Parameter] | Iterable[tuple[str, nn.Parameter]],
    *include: Selector,
    exclude: Selector | None = (),
    trainable: bool | None = None,
) -> dict[str, nn.Parameter]:
    """Return the selected parameters by name, each once, in model order.

    >>> biases = freezable.select(model, "*.bias", exclude=nn.BatchNorm1d)
    >>> list(biases)
    ['encoder.0.bias', 'head.bias']
    >>> list(freezable.select(biases, "head"))
    ['head.bias']

    Args:
        source: A module, or named parameters as a mapping or as pairs.
        include: What to pick. With none, everything.
        exclude: What to leave out, even if it is included.
        trainable: If given, keep only the parameters whose `requires_grad` has this value.
    """
    check_type("trainable", trainable, bool, type(None))
    if isinstance(source, nn.Module):
        chosen = Selection(Tree(source), include, exclude).tensors()
    else:
        named = _named_parameters(source)
        selection = Selection(Paths.of_names(named), include, exclude)
        first = {id(p): name for name, p in reversed(named.items()) if p in selection}
        chosen = {name: p for name, p in named.items() if first.get(id(p)) == name}
    return {name: p for name, p in chosen.items() if trainable in (None, p.requires_grad)}


def _named_parameters(source: object) -> dict[str, nn.Parameter]:
    pairs = source.items() if isinstance(source, Mapping) else source
    named: dict[str, Any] = {}
    for pair in members(pairs) if isinstance(pairs, Iterable) else [pairs]:
        match pair:
            case (str(name), Tensor() as param):
                if named.setdefault(name, param) is not param:
                    raise FreezableError(
                        f"Two parameters are both called {name!r}. Give each model a prefix, "
                        "as in named_parameters(prefix='critic')."
                    )
            case _:
                raise TypeError(
                    "select() takes a module, a mapping of names to parameters, or (name, "
                    f"parameter) pairs such as named_parameters(), but found {type(pair).__name__}."
                )
    return named


def find_layers(paths: Paths, layers: Selector, caller: str) -> list[int]:
    """The children of the one module that is selected, or else the selected modules themselves.

    A `ModuleList` among several stands for its children too.
    """
    selection = Selection(paths, [layers])
    picked: list[int] = []  # the outermost of the selected, each under its first name
    for i, entry in enumerate(paths.objects):
        is_inside = picked and i < paths.ends[picked[-1]]
        if not is_inside and entry in selection and paths.by_object[entry][0] == i:
            picked.append(i)
    names = listing(paths.names[i] for i in picked) or "nothing"
    candidates: list[int] = []
    for i in picked:
        if len(picked) == 1 or _is_list_of_layers(paths, i):
            children = paths.children(i)
            candidates += [j for j in children if paths.by_object[paths.objects[j]][0] == j]
        else:
            candidates.append(i)
    if found := [i for i in candidates if _is_layer(paths, i)]:
        return found
    raise FreezableError(
        f"{caller} finds no layers with parameters in {names}. Name the module that lists "
        "them, as in 'blocks', or the layers themselves, as in ['layer1', 'layer2']."
    )


def _is_list_of_layers(paths: Paths, i: int) -> bool:
    """A list inside a list is one layer: some models write each as `[attention, feed_forward]`."""
    parent = paths.objects[paths.parents[i]]
    return isinstance(paths.objects[i], nn.ModuleList) and not isinstance(parent, nn.ModuleList)


def _is_layer(paths: Paths, i: int) -> bool:
    return any(isinstance(entry, Tensor) for entry in paths.objects[i + 1 : paths.ends[i]])
