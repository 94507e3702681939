"""What counts as a selector, and how a match of one is described."""

import difflib
import inspect
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor, nn
from typing_extensions import TypeAliasType

from .._errors import FreezableError, listing, warn
from .._torch.paths import Paths


class MayBeAbsent:
    """What `optional` returns."""

    def __init__(self, singles: list[Any]) -> None:
        self.singles = singles

    def __repr__(self) -> str:
        return f"optional({', '.join(map(describe, self.singles))})"


class Indexed:
    """What `entries` returns."""

    def __init__(self, singles: list[Any], index: tuple[Any, ...]) -> None:
        self.singles, self.index = singles, index

    def __repr__(self) -> str:
        parts = (
            f"<{tuple(p.shape)} {p.dtype}>" if isinstance(p, Tensor) else p for p in self.index
        )
        return f"entries({', '.join([*map(describe, self.singles), *map(str, parts)])})"


class Difference:
    """A mapping with the keys `include` and `exclude`, parsed. With no `include`, everything."""

    def __init__(self, mapping: Mapping[Any, object]) -> None:
        self.include = parse(mapping["include"]) if "include" in mapping else None
        self.exclude = parse_exclude(mapping["exclude"])


if TYPE_CHECKING:
    _Member: TypeAlias = "Selector"
else:  # `get_type_hints` would look the quoted name up in the user's module
    _Member = Any

#: Whatever picks parts of a model: the type of `include`, `exclude` and the like.
#: Plain data comes first, since a parser of configs saves a value as the first type that takes it.
Selector: TypeAlias = (
    str
    | Mapping[Any, _Member]
    | Iterable[_Member]
    | re.Pattern[str]
    | type[nn.Module]
    | nn.Module
    | Tensor
    | Callable[[str, nn.Parameter], object]
    | MayBeAbsent
    | Indexed
)
if not TYPE_CHECKING:  # a plain alias has no name, so `help` would spell it out in each argument
    Selector = TypeAliasType("Selector", Selector)


def optional(selector: Selector) -> Selector:
    """Let a selector match nothing, as one recipe for several models needs.

    >>> list(freezable.select(model, "head", freezable.optional(nn.Embedding)))
    ['head.weight', 'head.bias']

    It applies to every member of a list and every piece of a string. In a string, the prefix
    `optional:` does the same for one piece.
    """
    return MayBeAbsent(parse(selector))


def parse_exclude(selector: object) -> list[Any]:
    """As `parse`, but None, which is what a config file has for an empty value, is nothing."""
    return [] if selector is None else parse(selector)


def parse(selector: object) -> list[Any]:
    """Check the types in a selector and list its single selectors. This spends its generators."""
    can_inspect = not torch.compiler.is_dynamo_compiling()
    singles: list[Any] = []
    stack = [selector]
    seen: dict[int, object] = {}
    while stack:
        item = stack.pop()
        if can_inspect:
            if id(item) in seen:
                continue
            seen[id(item)] = item
        if isinstance(
            item, (str, nn.Module, Tensor, re.Pattern, MayBeAbsent, Indexed, Difference)
        ) or (isinstance(item, type) and issubclass(item, nn.Module)):
            singles.append(item)
        elif isinstance(item, Mapping) and _is_difference(item):
            singles.append(Difference(item))
        elif isinstance(item, Iterable) and not isinstance(item, bytes):
            stack += members(item)[::-1]
        elif callable(item) and not isinstance(item, type):
            if can_inspect:
                _check_predicate(item)
            singles.append(item)
        else:
            raise TypeError(
                f"{reprlib.repr(item)} is not a selector. Pass a path, a glob, a compiled regular "
                "expression, a module class, a module, a parameter, a function of (name, "
                "parameter), or a list of these."
            )
    return singles


def _is_difference(mapping: Mapping[Any, object]) -> bool:
    known = [key for key in ("include", "exclude") if key in mapping]
    if len(known) < len(mapping) and not torch.compiler.is_dynamo_compiling():
        _check_keys(mapping)
    if known and len(known) < len(mapping):
        warn(
            f"A mapping with the keys {listing(mapping)} picks the union of all its values. To "
            "leave something out, use the keys 'include' and 'exclude' alone."
        )
    return "exclude" in known and len(known) == len(mapping)


def _check_keys(mapping: Mapping[Any, object]) -> None:
    """Catch a wrong word for `exclude`, whose value would be picked instead of left out."""
    for key, value in mapping.items():
        if not isinstance(key, str) or key in ("include", "exclude") or len(key) > 20:
            continue
        word = key.strip().lower()
        if isinstance(value, (nn.Module, Tensor)) and word not in ("exclude", "excludes", "except"):
            continue  # the keys are probably the names of a model's parts
        near = difflib.get_close_matches(word, ("exclude", "include"), n=1, cutoff=0.8)
        meant = "exclude" if word.startswith(("exclu", "except")) else "".join(near)
        if meant == "exclude" or (meant and "exclude" in mapping):
            raise FreezableError(
                f"A mapping with the key {key!r} would pick the union of all its values. Did you "
                f"mean the key {meant!r}?"
            )
        if word in ("ignore", "not", "omit", "skip", "without"):
            warn(
                f"A mapping picks the union of all its values, also of the one under {key!r}. To "
                "leave that out, use the key 'exclude'. To pick it, use another key or a list."
            )


def members(items: Iterable[object]) -> list[object]:
    if torch.compiler.is_dynamo_compiling() or not isinstance(items, Iterator):
        return list(items.values() if isinstance(items, Mapping) else items)
    # Only a generator can show that it was empty from the start; a `filter` or a `chain` cannot.
    fresh = inspect.isgenerator(items) and inspect.getgeneratorstate(items) != inspect.GEN_CLOSED
    found = list(items)
    if not found and not fresh:
        raise FreezableError(
            f"This {type(items).__name__} is spent or empty, so it would pick nothing. Make a new "
            "one, or pass a list."
        )
    return found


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


@dataclass
class Match:
    """What one single selector, or one piece of a string, hit. A hit stands for its subtree."""

    selector: Any
    hits: list[int]
    #: How many leading characters of a hit's path the selector gives literally, before any `*`.
    literal_length: int = 0
    #: False if it matches nothing. An empty slice of a model has no hits, and yet is found.
    found: bool = True
    #: Whether it may match nothing.
    optional: bool = False
    #: The paths in the subtrees of the hits that it leaves out.
    left_out: Sequence[int] = ()
    #: What it picks of each hit, as in `parameter[index]`, if it does not pick them whole.
    index: Any = None
    #: A warning that it may not pick what its author meant.
    warning: str = ""
    #: With an index, the pieces that it picks of each parameter, once an edit has cut them.
    pieces: Any = None


def covered(paths: Paths, matches: list[Match]) -> list[int]:
    """The paths that the matches pick, each once, in model order."""
    found = _subtrees(paths, [hit for one in matches if not one.left_out for hit in one.hits])
    for one in matches:
        if one.left_out:
            left_out = set(one.left_out)
            kept = [i for i in _subtrees(paths, one.hits) if i not in left_out]
            found = sorted(dict.fromkeys(found + kept))
    return found


def _subtrees(paths: Paths, hits: list[int]) -> list[int]:
    found: list[int] = []
    for hit in sorted(hits):
        if not found or hit > found[-1]:
            found += list(range(hit, paths.ends[hit]))
    return found
