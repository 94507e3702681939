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

_DIFFERENCE_KEYS = ("include", "exclude")
#: A longer key, such as "excluded_from_weight_decay", is taken for a label that the user chose.
_LONGEST_MISTAKEN_KEY = 20
#: Keys that probably mean `exclude`, but may be a user's labels. They get only a warning.
_SYNONYMS_OF_EXCLUDE = ("ignore", "not", "omit", "skip", "without")
#: Keys that are taken to mean `exclude` even when their value is a module or a tensor.
_PLAINEST_WORDS_FOR_EXCLUDE = ("exclude", "excludes", "except")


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
    """A parsed `{"include": ..., "exclude": ...}`. With no `include`, it includes everything."""

    def __init__(self, mapping: Mapping[Any, object]) -> None:
        self.include = parse(mapping["include"]) if "include" in mapping else None
        self.exclude = parse_exclude(mapping["exclude"])


if TYPE_CHECKING:
    _Member: TypeAlias = "Selector"
else:  # `get_type_hints` would look the quoted name up in the user's module
    _Member = Any

#: Whatever picks parts of a model: the type of `include`, `exclude` and the like.
#: Plain data comes first, since a parser of configs saves a value as the first type that fits.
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
    """Check the types in a selector, and flatten it into singles. Generators are exhausted."""
    is_eager = not torch.compiler.is_dynamo_compiling()
    singles: list[Any] = []
    stack = [selector]
    # Visit each item once, since a list may contain itself. The dict keeps the items alive, so that
    # Python cannot give the `id` of one item to another.
    seen: dict[int, object] = {}
    while stack:
        item = stack.pop()
        if is_eager:  # torch 2.6 cannot trace `id` here
            if id(item) in seen:
                continue
            seen[id(item)] = item
        if _is_single(item):
            singles.append(item)
        elif isinstance(item, Mapping) and _is_difference(item):
            singles.append(Difference(item))
        elif isinstance(item, Mapping):  # any other mapping picks the union of its values
            _check_union_was_meant(item)
            stack += list(item.values())[::-1]  # reversed, so that they are popped in order
        elif isinstance(item, Iterable) and not isinstance(item, bytes):
            stack += list_or_raise_if_exhausted(item)[::-1]
        else:
            _check_is_predicate(item)
            singles.append(item)
    return singles


def _is_single(item: object) -> bool:
    """Whether this is a single as it stands, even if it can also be iterated over or called."""
    if isinstance(item, (str, nn.Module, Tensor, re.Pattern, MayBeAbsent, Indexed, Difference)):
        return True
    return isinstance(item, type) and issubclass(item, nn.Module)


def _is_difference(mapping: Mapping[Any, object]) -> bool:
    """Whether the mapping has the key `exclude`, perhaps `include`, and no other key."""
    known_keys = [key for key in _DIFFERENCE_KEYS if key in mapping]
    return "exclude" in mapping and len(mapping) == len(known_keys)


def _check_union_was_meant(mapping: Mapping[Any, object]) -> None:
    """Warn or raise if a mapping's keys suggest that the user meant to leave something out.

    The mapping is no `Difference`, so it picks all its values. In `{"include": a, "exlude": b}`,
    the misspelt key would make it pick `b` too.
    """
    is_empty_or_only_include = len(mapping) == 0 or (len(mapping) == 1 and "include" in mapping)
    if is_empty_or_only_include:
        return
    # Under `torch.compile`, skip the spelling check, so that the compiler need not trace `difflib`.
    if not torch.compiler.is_dynamo_compiling():
        _check_for_mistaken_keys(mapping)
    if "include" in mapping or "exclude" in mapping:
        warn(
            f"A mapping with the keys {listing(mapping)} picks the union of all its values. To "
            "leave something out, use the keys 'include' and 'exclude' alone."
        )


def _check_for_mistaken_keys(mapping: Mapping[Any, object]) -> None:
    """Warn or raise for each key that looks like a wrong word for `include` or `exclude`."""
    for key, value in mapping.items():
        if _may_be_mistaken(key, value):
            _check_key(key, beside_exclude="exclude" in mapping)


def _may_be_mistaken(key: object, value: object) -> bool:
    """Whether a mapping's key is worth checking as a wrong word for `include` or `exclude`."""
    if not isinstance(key, str) or key in _DIFFERENCE_KEYS:
        return False
    if len(key) > _LONGEST_MISTAKEN_KEY:
        return False
    if isinstance(value, (nn.Module, Tensor)):
        # The key is probably the name of the module or tensor, as in {"skip": model.skip}. So it is
        # checked only if it is an unlikely name, as in {"except": model.head}.
        return key.strip().lower() in _PLAINEST_WORDS_FOR_EXCLUDE
    return True


def _check_key(key: str, *, beside_exclude: bool) -> None:
    """Refuse a misspelt key, such as "exlude", and warn of a synonym, such as "skip".

    The mapping would pick the value under such a key, though the user meant to leave it out.
    `beside_exclude` says that the mapping also has the real key `exclude`.
    """
    word = key.strip().lower()
    meant = _key_meant_by(word)
    # A misspelt "include" does harm only beside "exclude": {"inclde": a, "exclude": b} would pick
    # `b` too, whereas {"inclde": a} picks just what the user meant.
    if meant == "exclude" or (meant == "include" and beside_exclude):
        raise FreezableError(
            f"A mapping with the key {key!r} would pick the union of all its values. Did you "
            f"mean the key {meant!r}?"
        )
    if word in _SYNONYMS_OF_EXCLUDE:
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


def list_or_raise_if_exhausted(items: Iterable[object]) -> list[object]:
    """Return `list(items)`, but raise for an empty iterator that may have been used before.

    A user may keep `params = model.head.parameters()` and pass it to two calls. The first call
    exhausts the generator, so the second call would silently pick nothing. Under `torch.compile`
    the check is skipped, so that the compiler need not trace `inspect`.
    """
    if torch.compiler.is_dynamo_compiling() or not isinstance(items, Iterator):
        return list(items)
    # A generator is closed once it is exhausted. So an open one that yields nothing, such as a new
    # `nn.ReLU().parameters()`, is really empty and is allowed. Other iterators, such as a `filter`,
    # do not show whether they have been used, so an empty one is always refused.
    is_fresh = inspect.isgenerator(items) and inspect.getgeneratorstate(items) != inspect.GEN_CLOSED
    found = list(items)
    if not found and not is_fresh:
        raise FreezableError(
            f"This {type(items).__name__} is spent or empty, so it would pick nothing. Make a new "
            "one, or pass a list."
        )
    return found


def _check_is_predicate(item: object) -> None:
    """Raise unless `item`, which fits no other form, is a function of a name and a parameter."""
    if not callable(item) or isinstance(item, type):
        raise TypeError(
            f"{reprlib.repr(item)} is not a selector. Pass a path, a glob, a compiled regular "
            "expression, a module class, a module, a parameter, a function of (name, "
            "parameter), or a list of these."
        )
    if torch.compiler.is_dynamo_compiling():
        return  # the compiler cannot trace the check of a signature
    if not _has_signature_of_predicate(item):
        raise TypeError(
            f"{describe(item)} cannot select: a function must take (name, parameter) and "
            "return a bool. If it returns the parameters to pick, call it."
        )


def _has_signature_of_predicate(function: Callable[..., object]) -> bool:
    """Whether the function takes two arguments and is no generator function.

    This catches `lambda p: ...`, and `model.parameters` without its parentheses.
    """
    try:
        inspect.signature(function).bind("name", "parameter")
    except (TypeError, ValueError):
        return False
    return not inspect.isgeneratorfunction(function)


def describe(selector: object) -> str:
    """A short name for a selector, for use in messages."""
    if isinstance(selector, nn.Module):
        return f"{type(selector).__name__}(...)"
    if isinstance(selector, Tensor):
        return f"{type(selector).__name__}(size={tuple(selector.size())})"
    return getattr(selector, "__name__", None) or repr(selector)
