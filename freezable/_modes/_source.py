"""What a class does with `training`, as far as the source of its methods shows.

This is the one place where we read a user's code. A method with no source counts as empty.
"""

import ast
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

from .._questions import package_of
from .._torch._compiler import constant_when_compiled

#: The packages whose classes have been gone through, and have a row in the table if they need one.
SURVEYED = {"torch", "freezable"}
_NOT_IN_A_CALL = {"train", "eval", "extra_repr", "reset_parameters"}
_WRITES_PARAMETERS = {"data", "no_grad"}


class _Facts(NamedTuple):
    #: Every name and string in a function, which includes those of the methods that it calls.
    names: set[str]
    #: For each statement that reads `training`, whether it does so for dropout.
    reads: list[bool]


def mode_readers(cls: type) -> tuple[str, ...]:
    """The methods that come to read `training`, if any does so for something other than dropout."""
    methods = _methods(cls)
    is_dropout = any("Drop" in b.__name__ or "Stochastic" in b.__name__ for b in cls.__mro__)
    if is_dropout or all(read for facts in methods.values() for read in facts.reads):
        return ()
    direct = {name for name, facts in methods.items() if facts.reads}
    readers = (name for name in methods if direct & _reached([name], [cls]))
    return tuple(name for name in readers if inspect.isfunction(inspect.getattr_static(cls, name)))


@constant_when_compiled
def reads_mode(cls: type) -> bool:
    return any(facts.reads for facts in _methods(cls).values())


@constant_when_compiled
def names_in_reach(*classes: type) -> tuple[tuple[str, ...], bool]:
    """The names that the first class's `mode_readers` come to use, also in methods of the others.

    Also returns whether that code is able to write to a parameter.
    """
    return _names_in_reach(*classes)


@functools.lru_cache(256)
def _names_in_reach(*classes: type) -> tuple[tuple[str, ...], bool]:
    own = _reached(mode_readers(classes[0]), classes[:1])
    names = _reached(own - {"forward"}, classes) | own  # a child's `forward` runs in eval mode
    return tuple(sorted(names)), bool(names & _WRITES_PARAMETERS)


def derives(cls: type, name: str) -> bool:
    """Whether each method that uses this attribute assigns it first, so that it has no memory."""
    bases = [base for base in cls.__mro__ if package_of(base) != "torch"]
    firsts = []
    for _, tree, _ in _definitions(bases):
        if uses := [node for node in ast.walk(tree) if getattr(node, "attr", None) == name]:
            firsts.append(_statement_of(tree, min(uses, key=attrgetter("lineno"))))
    return bool(firsts) and all(
        isinstance(first, ast.Assign) and name not in _names(first.value) for first in firsts
    )


def _reached(start: Iterable[str], classes: Iterable[type]) -> set[str]:
    """These names, those in the methods that have one of them, and so on."""
    tables, found = list(map(_methods, classes)), set(start)
    pending = list(found)
    while pending:
        name = pending.pop()
        new = {n for methods in tables if name in methods for n in methods[name].names} - found
        found |= new
        pending += new
    return found


@functools.lru_cache(1024)
def _methods(cls: type) -> dict[str, _Facts]:
    """By name, what a method does together with those that it overrides and their helpers."""
    methods: dict[str, _Facts] = {}
    bases = [base for base in cls.__mro__ if package_of(base) not in SURVEYED]
    for name, tree, function in _definitions(bases):
        facts = methods.setdefault(name, _Facts(set(), []))
        for part in _with_helpers(tree, function, {function}):
            facts.names.update(_names(part))
            facts.reads.extend(_is_dropout(_statement_of(part, read)) for read in _reads(part))
    return methods


def _definitions(bases: Iterable[type]) -> Iterator[tuple[str, ast.AST, Any]]:
    for base in bases:
        for name, member in vars(base).items():
            function = member.fget if isinstance(member, property) else member
            function = function.__func__ if isinstance(function, staticmethod) else function
            is_special = name in _NOT_IN_A_CALL or name.startswith("__")
            if inspect.isfunction(function) and not is_special:
                # A decorator without `wraps` hides the method, which the class's source still has.
                tree = _parse(function) if function.__name__ == name else _parse(base)
                named = (n for n in ast.walk(tree) if getattr(n, "name", None) == name)
                yield name, next(named, None) or _parse(function), inspect.unwrap(function)


def _parse(definition: Callable[..., Any]) -> ast.AST:
    try:
        source = inspect.getsource(definition)
        return ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, TypeError, SyntaxError):
        return ast.Pass()


def _with_helpers(tree: ast.AST, function: Any, seen: set[object]) -> Iterator[ast.AST]:
    """A function, and the functions that it calls in its own file or hands `self` to."""
    yield tree
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name):
            helper = getattr(function, "__globals__", {}).get(call.func.id)
            if inspect.isfunction(helper) and helper not in seen:
                gets_self = any(getattr(argument, "id", "") == "self" for argument in call.args)
                if gets_self or helper.__module__ == function.__module__:
                    seen.add(helper)
                    yield from _with_helpers(_parse(helper), inspect.unwrap(helper), seen)


def _names(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        for field in ("attr", "id", "value"):
            if isinstance(name := getattr(node, field, None), str):
                yield name


def _reads(tree: ast.AST) -> Iterator[ast.AST]:
    """Each `self.training`, under any name for `self`, and each `getattr(self, "training")`."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name(), "training", ast.Load()) | ast.Call(
                ast.Name("getattr"), [_, ast.Constant("training"), *_]
            ):
                yield node


def _statement_of(tree: ast.AST, node: ast.AST) -> Any:
    """The innermost statement that contains a node. A walk goes from the outside in."""
    around = [n for n in ast.walk(tree) if isinstance(n, ast.stmt) and node in ast.walk(n)]
    return around[-1]


def _is_dropout(statement: ast.AST) -> bool:
    if isinstance(statement, ast.If):
        return _is_dropout(statement.test) or all(map(_is_dropout, statement.body))
    return any("drop" in name.lower() for name in _names(statement))
