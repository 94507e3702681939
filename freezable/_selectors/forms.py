"""What counts as a selector, and how one is parsed.

Parsing flattens nested lists into *singles*, and needs no model:

    parse(["encoder", [nn.LayerNorm, model.head]])  # ["encoder", nn.LayerNorm, model.head]

A single is a string, a regular expression, a class, a module, a tensor or a function, or else one
of the three classes here, which contain further singles. Pickled schedules contain those classes.
"""

import difflib
import inspect
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor, nn
from typing_extensions import TypeAliasType

from .._errors import FreezableError, listing, warn


class MayBeAbsent:
    """Selectors that are allowed to match nothing. `optional` returns this."""

    def __init__(self, singles: list[Any]) -> None:
        self.singles = singles

    def __repr__(self) -> str:
        return f"optional({', '.join(map(describe, self.singles))})"


class Indexed:
    """Selectors with an index into each parameter that they pick. `entries` returns this."""

    def __init__(self, singles: list[Any], index: tuple[Any, ...]) -> None:
        self.singles = singles
        self.index = index

    def __repr__(self) -> str:
        arguments = [describe(single) for single in self.singles]
        for part in self.index:
            if isinstance(part, Tensor):
                arguments.append(f"<{tuple(part.shape)} {part.dtype}>")
            else:
                arguments.append(str(part))
        return f"entries({', '.join(arguments)})"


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
    """Allow a selector to match nothing, so that one recipe can serve several models.

    >>> list(freezable.select(model, "head", freezable.optional(nn.Embedding)))
    ['head.weight', 'head.bias']

    Without this, a selector that matches nothing is an error. In a string, the prefix `optional:`
    does the same for one comma-separated part.

    Args:
        selector: Any selector. Each member of a list, and each part of a string, becomes optional.

    Returns:
        A selector that picks the same.
    """
    return MayBeAbsent(parse(selector))


def parse_exclude(selector: object) -> list[Any]:
    """As `parse`, but None gives an empty list, since a config file has None for an empty value."""
    return [] if selector is None else parse(selector)


def parse(selector: object) -> list[Any]:
    """Check the types in a selector and list its single selectors. This spends its generators."""
    # Under `torch.compile` we skip what it cannot trace: the use of `id`, and checking a function.
    can_inspect = not torch.compiler.is_dynamo_compiling()
    singles: list[Any] = []
    stack = [selector]
    # A list may contain itself. Keeping each item alive keeps its `id` from being used again.
    seen: dict[int, object] = {}
    while stack:
        item = stack.pop()
        if can_inspect:
            if id(item) in seen:
                continue
            seen[id(item)] = item
        if _is_single(item):
            singles.append(item)
        elif isinstance(item, Mapping) and _is_difference(item):
            singles.append(Difference(item))
        elif isinstance(item, Iterable) and not isinstance(item, bytes):
            stack += members(item)[::-1]  # reversed, so that they are popped in order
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


def _is_single(item: object) -> bool:
    """Whether this is a single as it stands, even if it can also be iterated over or called."""
    if isinstance(item, (str, nn.Module, Tensor, re.Pattern, MayBeAbsent, Indexed, Difference)):
        return True
    return isinstance(item, type) and issubclass(item, nn.Module)


def _is_difference(mapping: Mapping[Any, object]) -> bool:
    """Whether the keys are `exclude` and perhaps `include`.

    Any other mapping picks the union of its values. This warns or raises if its keys suggest that
    the user meant to leave something out.
    """
    known_keys = [key for key in ("include", "exclude") if key in mapping]
    if len(known_keys) == len(mapping):
        return "exclude" in known_keys
    if not torch.compiler.is_dynamo_compiling():
        _check_keys(mapping)
    if known_keys:
        warn(
            f"A mapping with the keys {listing(mapping)} picks the union of all its values. To "
            "leave something out, use the keys 'include' and 'exclude' alone."
        )
    return False


def _check_keys(mapping: Mapping[Any, object]) -> None:
    """Catch a wrong word for `exclude`, whose value would be picked instead of left out."""
    for key, value in mapping.items():
        if not isinstance(key, str) or key in ("include", "exclude") or len(key) > 20:
            continue
        word = key.strip().lower()
        if isinstance(value, (nn.Module, Tensor)) and word not in ("exclude", "excludes", "except"):
            continue  # the keys are probably the names of a model's parts
        meant = _key_meant_by(word)
        # A misspelt "include" does harm only beside "exclude". Alone, it picks the same.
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


def _key_meant_by(word: str) -> str | None:
    """The key, `include` or `exclude`, of which this word is a variant or a misspelling."""
    if word.startswith(("exclu", "except")):
        return "exclude"
    near = difflib.get_close_matches(word, ("exclude", "include"), n=1, cutoff=0.8)
    return near[0] if near else None


def members(items: Iterable[object]) -> list[object]:
    """List an iterable, or the values of a mapping. Refuse an iterator that may be spent."""
    if torch.compiler.is_dynamo_compiling() or not isinstance(items, Iterator):
        return list(items.values() if isinstance(items, Mapping) else items)
    # Only a generator can show that it was empty from the start; a `filter` or a `chain` cannot.
    is_fresh = inspect.isgenerator(items) and inspect.getgeneratorstate(items) != inspect.GEN_CLOSED
    found = list(items)
    if not found and not is_fresh:
        raise FreezableError(
            f"This {type(items).__name__} is spent or empty, so it would pick nothing. Make a new "
            "one, or pass a list."
        )
    return found


def _check_predicate(function: Callable[..., object]) -> None:
    """Catch `lambda p: ...`, and `model.parameters` without its parentheses."""
    try:
        inspect.signature(function).bind("name", "parameter")
        is_predicate = not inspect.isgeneratorfunction(function)
    except (TypeError, ValueError):
        is_predicate = False
    if not is_predicate:
        raise TypeError(
            f"{describe(function)} cannot select: a function must take (name, parameter) and "
            "return a bool. If it returns the parameters to pick, call it."
        )


def describe(selector: object) -> str:
    """A short name for a selector, for use in messages."""
    if isinstance(selector, nn.Module):
        return f"{type(selector).__name__}(...)"
    if isinstance(selector, Tensor):
        return f"{type(selector).__name__}(size={tuple(selector.size())})"
    return getattr(selector, "__name__", None) or repr(selector)
