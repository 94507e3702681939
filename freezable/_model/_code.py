"""Reading the code of a module's methods. A search of their source would also match comments."""

import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any


def function_in(member: object) -> Any:
    """The function of a method or a property, or None for other objects."""
    if isinstance(member, property):
        return function_in(member.fget)
    if isinstance(member, staticmethod | classmethod):
        return function_in(member.__func__)
    return member if isinstance(member, FunctionType) else None


def code_inside(function: Any) -> CodeType | None:
    """The code of a function, inside its decorators."""
    return getattr(inspect.unwrap(function), "__code__", None)


def identifiers(function: Any) -> tuple[str, ...]:
    """The names in a function's code."""
    code = code_inside(function)
    return code.co_names + code.co_varnames if code else ()


def with_inner(code: CodeType) -> Iterator[CodeType]:
    """This code, and that of the functions and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner(constant)
