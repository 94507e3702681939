"""What counts as a selector."""

import inspect
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from .._errors import FreezableError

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
        if isinstance(item, (str, nn.Module, Tensor, re.Pattern)) or (
            isinstance(item, type) and issubclass(item, nn.Module)
        ):
            singles.append(item)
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
