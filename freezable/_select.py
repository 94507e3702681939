"""The selector language: every form of selector becomes a `Match` against a model's paths."""

import fnmatch
import inspect
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn

from ._errors import FreezableError, check_type, closest, listing, warn
from ._paths import Paths
from ._tree import Tree, own_modules, own_parameters, present, unwrap

Selector: TypeAlias = (
    str
    | re.Pattern[str]
    | type[nn.Module]
    | nn.Module
    | Tensor
    | Callable[[str, nn.Parameter], object]
    | Iterable["Selector"]
    | Mapping[Any, "Selector"]
)

_SLICES = (nn.Sequential, nn.ModuleList, nn.ParameterList)
_GLOB_SET = re.compile(r"\[!?.[^]]*]")


def parse(selector: object) -> list[Any]:
    """Check the types in a selector and list its single selectors. This spends its generators."""
    singles: list[Any] = []
    stack = [selector]
    opened: dict[int, object] = {}
    while stack:
        item = stack.pop()
        if isinstance(item, str | nn.Module | Tensor | re.Pattern) or (
            isinstance(item, type) and issubclass(item, nn.Module)
        ):
            singles.append(item)
        elif isinstance(item, Iterable) and not isinstance(item, bytes):
            if id(item) not in opened:
                opened[id(item)] = item
                stack += reversed(_members(item))
        elif callable(item) and not isinstance(item, type):
            _check_predicate(item)
            singles.append(item)
        else:
            raise TypeError(
                f"{reprlib.repr(item)} is not a selector. Pass a path, a glob, a compiled regular "
                "expression, a module class, a module, a parameter, a function of (name, "
                "parameter), or a list of these."
            )
    return list({id(single): single for single in singles}.values())


def _members(items: Iterable[object]) -> list[object]:
    fresh = inspect.isgenerator(items) and inspect.getgeneratorstate(items) != inspect.GEN_CLOSED
    members = list(items.values() if isinstance(items, Mapping) else items)
    # Only a generator can show that it was empty from the start; a `filter` or a `chain` cannot.
    if not members and isinstance(items, Iterator) and not fresh:
        raise FreezableError(
            f"This {type(items).__name__} is spent or empty, so it would pick nothing. Make a new "
            "one, or pass a list."
        )
    return members


def _check_predicate(function: Callable[..., object]) -> None:
    """Catch `lambda p: ...`, and `model.parameters` without its parentheses."""
    try:
        inspect.signature(function).bind("name", "parameter")
        fits = not inspect.isgeneratorfunction(function)
    except (TypeError, ValueError):
        fits = False
    if not fits:
        raise TypeError(
            f"{describe(function)} cannot select: a function must take (name, parameter) and "
            "return a bool. If it returns the parameters to pick, call it."
        )


def describe(selector: object) -> str:
    if isinstance(selector, nn.Module):
        return f"{type(selector).__name__}(...)"
    if isinstance(selector, Tensor):
        return f"{type(selector).__name__}(size={tuple(selector.size())})"
    return getattr(selector, "__name__", None) or repr(selector)


class Match(NamedTuple):
    """What one single selector hit. Each hit stands for its whole subtree."""

    selector: Any
    hits: list[int]
    #: How many leading characters of a hit's path the selector spells out.
    spelled: float = 0
    #: False if the selector deserves a refusal.
    found: bool = True


def match(paths: Paths, selector: Any, *, may_be_outside: bool = False) -> Match:
    entries = enumerate(paths.objects)
    spelled = 0.0
    if isinstance(selector, nn.Module | Tensor):
        return _match_object(paths, selector, may_be_outside)
    if isinstance(selector, str):
        hits = _glob(paths, selector)
        spelled = len(_GLOB_SET.sub("?", selector).partition("*")[0])
        if selector in paths.by_name:
            spelled = len(selector)
    elif isinstance(selector, re.Pattern):
        hits = [i for i, name in enumerate(paths.names) if selector.fullmatch(name)]
    elif isinstance(selector, type):
        hits = [i for i, entry in entries if isinstance(entry, selector)]
    else:
        hits = [i for i, p in entries if isinstance(p, Tensor) and selector(paths.names[i], p)]
    return Match(selector, hits, spelled, bool(hits))


def _glob(paths: Paths, pattern: str) -> list[int]:
    if pattern in paths.by_name:
        return [paths.by_name[pattern]]
    if not any(special in pattern for special in "*?["):
        return []
    matches = re.compile(fnmatch.translate(pattern)).match
    dot = "." if pattern.startswith("*.") else ""
    return [i for i, name in enumerate(paths.names) if matches(dot + name)]


def _match_object(paths: Paths, selector: nn.Module | Tensor, may_be_outside: bool) -> Match:
    target = unwrap(selector) if isinstance(selector, nn.Module) else selector
    parts: list[object] = [target]
    if isinstance(target, nn.Module) and id(target) not in paths.by_id:
        tree = Tree(target)
        if may_be_outside:
            parts = [*tree.modules, *tree.params]
        elif not isinstance(paths.objects[0], nn.Module):  # only named parameters to go by
            parts, may_be_outside = [*tree.params], any(id(p) in paths.by_id for p in tree.params)
        elif isinstance(target, _SLICES):
            parts = [*map(unwrap, present(own_modules(target)).values())]
            parts += present(own_parameters(target)).values()
    hits = sorted(i for part in parts for i in paths.by_id.get(id(part), ()))
    found = may_be_outside or all(id(part) in paths.by_id for part in parts)
    return Match(selector, hits, float("inf"), found)


def no_match(paths: Paths, selector: Any) -> FreezableError:
    if isinstance(selector, str):
        hint = _suggest(paths, selector)
    elif isinstance(selector, nn.Module | Tensor):
        hint = "It is not part of this model: pass the model's own object, or its path."
        if isinstance(selector, nn.Module):
            hint += " To hold several models in one block, write as_frozen([first, second])."
    elif isinstance(selector, type):
        classes = {type(module).__name__ for module in paths.modules().values()}
        hint = "Names and parameters carry no classes: select from the model itself."
        if classes:
            hint = f"The classes in this model are {listing(sorted(classes), 20)}."
    else:
        hint = f"It is tried on whole paths, such as {listing(paths.names[1:], 4)}."
    return FreezableError(f"The selector {describe(selector)} matches nothing. {hint}")


def _suggest(paths: Paths, wanted: str) -> str:
    tails = [wanted.split(".", start)[-1] for start in range(1, wanted.count(".") + 1)]
    guesses = (
        [name for name in paths.names if name.lower() == wanted.lower().strip(" .")]
        or [glob for glob in [f"*.{wanted}"] if _glob(paths, glob)]
        or [tail for tail in tails if tail and tail in paths.by_name][:1]
        or closest(wanted, paths.names)
    )
    if guesses:
        return f"Did you mean {' or '.join(map(repr, guesses[:3]))}?"
    top = listing(paths.names[i] for i in paths.children(0))
    return f"The top-level names are {top}." if top else "There is nothing in it to select."


def covered(paths: Paths, matches: Iterable[Match]) -> Iterator[int]:
    """The paths in the subtrees of the hits, each once."""
    end = 0
    for hit in sorted(chain.from_iterable(found.hits for found in matches)):
        if hit >= end:
            end = paths.ends[hit]
            yield from range(hit, end)


def covered_ids(paths: Paths, matches: Iterable[Match]) -> set[int]:
    return {id(paths.objects[i]) for i in covered(paths, matches)}


class Selection:
    """The modules and parameters that a call picks. Ask with `in`.

    Names are built only if a selector needs them. Unless `strict` is off, a selector that matches
    nothing is refused.
    """

    def __init__(
        self,
        source: Tree | Paths,
        include: Sequence[object] = (),
        exclude: object = (),
        *,
        strict: bool = True,
    ) -> None:
        self._source = source
        #: One list of matches for each argument in `include`.
        self.arguments = [[match(self.paths, one) for one in parse(arg)] for arg in include]
        self.included = list(chain.from_iterable(self.arguments))
        self.excluded = [match(self.paths, one, may_be_outside=True) for one in parse(exclude)]
        self.is_everything = not include and not self.excluded
        for found in self.included + self.excluded:
            if strict and not found.found:
                raise no_match(self.paths, found.selector)
        self._inside = covered_ids(self.paths, self.included) if include else None
        self._outside = covered_ids(self.paths, self.excluded) if self.excluded else set()

    @property
    def paths(self) -> Paths:
        if isinstance(self._source, Tree):
            self._source = Paths.of_tree(self._source)
        return self._source

    def __contains__(self, entry: object) -> bool:
        key = id(entry)
        return key not in self._outside and (self._inside is None or key in self._inside)

    def tensors(self) -> dict[str, nn.Parameter]:
        return {name: tensor for name, tensor in self.paths.tensors().items() if tensor in self}

    def direct_ids(self, root: nn.Module) -> set[int]:
        """What a selector hit itself, not as part of a subtree. With no selector, the root."""
        if not self.arguments:
            return {id(root)}
        return {id(self.paths.objects[i]) for found in self.included for i in found.hits}

    def warn_of_ties(self) -> None:
        """Warn where names or classes reach a tied parameter by only some of its names."""
        notes = []
        for matches, verb in ((self.included, "selects"), (self.excluded, "excludes")):
            by_name = [m for m in matches if isinstance(m.selector, str | re.Pattern | type)]
            if not by_name:
                continue
            paths, reached = self.paths, set(covered(self.paths, matches))
            for i in {id(paths.objects[i]): i for i in covered(paths, by_name)}.values():
                param = paths.objects[i]
                if isinstance(param, Tensor) and (verb == "excludes" or param in self):
                    aliases = paths.by_id[id(param)]
                    if others := [paths.names[j] for j in aliases if j not in reached]:
                        notes.append(f"{paths.names[i]!r} also {verb} {listing(others)}")
        if notes:
            more = f"; and {len(notes) - 8} more" if len(notes) > 8 else ""
            warn(
                f"Tied parameters are one parameter: {'; '.join(notes[:8])}{more}. "
                "If you mean that, give all the names, or pass the module or parameter itself."
            )


def select(
    source: nn.Module | Mapping[str, nn.Parameter] | Iterable[tuple[str, nn.Parameter]],
    *include: Selector,
    exclude: Selector = (),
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
    for pair in _members(pairs) if isinstance(pairs, Iterable) else [pairs]:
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
