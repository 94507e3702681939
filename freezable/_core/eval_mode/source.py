"""Whether a class does more with `training` than dropout, as far as its code shows.

This is a guess, so it decides only whether `doubt` asks the user to choose an `eval=`. Where it
cannot tell, as in a method whose source is missing, it says that the class does more.

A *read* is a place where code reads `training`. It is *harmless* if it only switches dropout or
running statistics, and *doubtful* otherwise.
"""

import ast
import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from ..._torch.extension_points import package_of
from ..._torch.private.compiler import constant_when_compiled

#: The packages whose classes have been checked beforehand, so that their code is not read here.
SURVEYED = {"torch", "freezable"}
_DROP_PATH_CLASSES = {"DropPath", "StochasticDepth"}
_DROPOUT = re.compile(
    r"dropout|drop_?(path|prob|rate|ratio)|layer_?drop|stochastic_depth|(^|_)p?drop$", re.IGNORECASE
)
_STATISTICS = re.compile(r"^running_|^track_running_stats$")


class ModeRead(NamedTuple):
    """A place where code reads `training`."""

    file: str
    line: int
    #: Empty if the source is missing.
    text: str
    #: Whether it only switches dropout or running statistics, which a freeze is meant to stop.
    is_harmless: bool


def methods_needing_explicit_eval(cls: type) -> tuple[str, ...]:
    """The names of the methods that reach a doubtful read, directly or through other methods.

    `doubt.py` overrides these methods on a frozen module, with a check that asks for an `eval=`.
    """
    methods = methods_of(cls)
    readers = {name for name in methods if _doubtful_reads_in(methods[name])}
    names = _with_their_callers(readers, methods)
    # Python ignores a `__call__` that is set on an instance, so name `forward`, which it leads to.
    if "__call__" in names:
        names = (names - {"__call__"}) | {"forward"}
    # Leave out properties and static methods, which `doubt.py` cannot override.
    return tuple(name for name in sorted(names) if _is_method(cls, name))


def _with_their_callers(names: set[str], methods: dict[str, list[FunctionType]]) -> set[str]:
    """These methods, and all that mention one of them, directly or through other methods."""
    found: set[str] = set()
    new = names
    while new:
        found |= new
        new = {name for name in methods if found & _names_in(methods[name])} - found
    return found


def doubtful_reads(cls: type) -> list[ModeRead]:
    return [read for method in methods_of(cls).values() for read in _doubtful_reads_in(method)]


@constant_when_compiled
def reads_training_flag(cls: type) -> bool:
    """Whether the class reads `training` at all, even if only for dropout."""
    return any(_reads(function) for method in methods_of(cls).values() for function in method)


def _is_method(cls: type, name: str) -> bool:
    return inspect.isfunction(inspect.getattr_static(cls, name))


def _doubtful_reads_in(functions: list[FunctionType]) -> list[ModeRead]:
    return [read for function in functions for read in _reads(function) if not read.is_harmless]


@functools.lru_cache(1024)
def methods_of(cls: type) -> dict[str, list[FunctionType]]:
    """For each method or property that a forward pass may use, the functions that it runs.

    Those are the method itself, the methods of base classes that it reaches through `super()`, and
    the global functions that any of these call. Classes of the `SURVEYED` packages are skipped.
    """
    methods: dict[str, list[FunctionType]] = {}
    for base in cls.__mro__:
        # The usual hand-written classes for stochastic depth read `training` only as dropout does.
        if package_of(base) in SURVEYED or base.__name__ in _DROP_PATH_CLASSES:
            continue
        for name, member in vars(base).items():
            # Subclasses come first, so a name that is in `methods` has been overridden. The base's
            # method still runs if the override calls `super().name()`. We assume that it does so if
            # its code mentions the name.
            is_hidden_by_subclass = name in methods and name not in _names_in(methods[name])
            if is_hidden_by_subclass or not may_run_in_forward(name):
                continue
            if isinstance(member, property):
                member = member.fget
            elif isinstance(member, staticmethod):
                member = member.__func__
            if inspect.isfunction(member):
                methods.setdefault(name, []).extend(_with_helpers(member))
    return methods


def may_run_in_forward(name: str) -> bool:
    """Whether a method of this name may run in a forward pass."""
    if name.startswith("__"):
        return name == "__call__"
    return name not in ("train", "eval", "extra_repr", "reset_parameters")


def _with_helpers(method: FunctionType) -> list[FunctionType]:
    """A method and the functions that it may call, except those of the `SURVEYED` packages.

    We follow the function that a decorator wraps, the globals that the code names, and the contents
    of a closure. A surveyed function may wrap the user's code, as under `@torch.no_grad()`. So we
    follow its `__wrapped__` too, and drop the surveyed functions only at the end.
    """
    found = [method]
    for function in found:  # the list grows, so helpers of helpers are found too
        candidates = [getattr(function, "__wrapped__", None)]
        if package_of(function) not in SURVEYED:
            candidates += [function.__globals__.get(name) for name in _names_in([function])]
            candidates += _closure_of(function)
        for candidate in candidates:
            if inspect.isfunction(candidate) and candidate not in found:
                found.append(candidate)
    return [function for function in found if package_of(function) not in SURVEYED]


def _closure_of(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # the variable has not been assigned
            continue


def _names_in(functions: list[FunctionType]) -> set[str]:
    """The attributes, globals and strings that the compiled code of these functions names."""
    names: set[str] = set()
    codes = [function.__code__ for function in functions]
    for code in codes:  # the list grows by the code of nested functions, such as lambdas
        names.update(code.co_names)
        names.update(value for value in code.co_consts if isinstance(value, str))
        codes += [value for value in code.co_consts if isinstance(value, CodeType)]
    return names


def parse(function: FunctionType) -> ast.AST | None:
    """The function's syntax tree, with the line numbers of its file, or None without source."""
    try:
        lines, first = inspect.getsourcelines(function.__code__)
        source = "".join(lines)
        if source[0].isspace():
            # Indented code parses only inside a block, and dedenting can fail on a string that has
            # several lines. The added `if` moves the code from line 1 to line 2.
            return ast.increment_lineno(ast.parse(f"if True:\n{source}"), first - 2)
        return ast.increment_lineno(ast.parse(source), first - 1)
    except (OSError, SyntaxError):
        return None


@functools.lru_cache(4096)
def _reads(function: FunctionType) -> list[ModeRead]:
    """Each place where this function reads `training`, and whether that is harmless.

    A function that names `training` but has no source counts as one doubtful read.
    """
    code = function.__code__
    if "training" not in _names_in([function]):
        return []
    tree = parse(function)
    if tree is None:
        return [ModeRead(code.co_filename, code.co_firstlineno, "", is_harmless=False)]
    lines, first = inspect.getsourcelines(code)
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    reads = []
    for node in ast.walk(tree):
        match node:
            # `x.training` where it is not assigned to, or `getattr(x, "training", ...)`
            case ast.Attribute(_, "training", ast.Load()) | ast.Call(
                ast.Name("getattr"), [_, ast.Constant("training"), *_]
            ):
                text = lines[node.lineno - first].strip()
                is_harmless = _is_harmless(node, parents)
                reads.append(ModeRead(code.co_filename, node.lineno, text, is_harmless))
    return sorted(reads)


def _is_harmless(read: ast.AST, parents: dict[ast.AST, ast.AST]) -> bool:
    """Whether a read of `training` only switches dropout or running statistics.

    We judge by the names in the call that receives the value, or in the `if` that tests it.
    """
    # Climb to the node that consumes the value, past any `and`, `or`, `not` and keyword argument.
    consumer = parents[read]
    while isinstance(consumer, ast.BoolOp | ast.UnaryOp | ast.keyword):
        if _is_dropout_keyword(consumer):  # f(use_dropout=self.training)
            return True
        consumer = parents[consumer]

    if isinstance(consumer, ast.Attribute):  # config.training.steps reads a setting, not the mode
        return True
    if _mentions(consumer, _STATISTICS):  # F.batch_norm(x, self.running_mean, ..., self.training)
        return True
    if isinstance(consumer, ast.IfExp):  # f(dropout_p=p if self.training else 0)
        branches = [consumer.body, consumer.orelse]
        return _is_dropout_keyword(parents[consumer]) or _picks_dropout(consumer.test, branches)
    if isinstance(consumer, ast.If):  # if self.training: x = self.dropout(x)
        return _picks_dropout(consumer.test, [*consumer.body, *consumer.orelse])
    return _mentions(consumer, _DROPOUT)  # F.dropout(x, p, self.training)


def _is_dropout_keyword(node: ast.AST) -> bool:
    return isinstance(node, ast.keyword) and bool(_DROPOUT.search(node.arg or ""))


def _picks_dropout(test: ast.AST, branches: list[Any]) -> bool:
    """Whether an `if` only switches dropout, judging by its test or else by what it runs.

    `branches` has the statements of both arms, or the two values of `a if test else b`. Each
    branch that computes something must mention dropout. If no branch computes anything, as in
    `1 if self.training else 2`, there is no sign of dropout, and the answer is False.
    """
    if _mentions(test, _DROPOUT):  # if self.training and self.layerdrop > 0:
        return True
    computing = [branch for branch in branches if not _computes_nothing(branch)]
    return bool(computing) and all(_mentions(branch, _DROPOUT) for branch in computing)


def _computes_nothing(node: ast.AST) -> bool:
    """Whether a branch only passes on a variable or a constant: `x`, `y = x` or `return 0`."""
    match node:
        case ast.Return(value) | ast.Assign([ast.Name()], value):
            return isinstance(value, ast.Name | ast.Constant)
    return isinstance(node, ast.Name | ast.Constant)


def _mentions(tree: ast.AST, pattern: re.Pattern[str]) -> bool:
    """Whether `pattern` matches the name of a called function, a keyword or an attribute in `tree`.

    In `f(x, p=self.rate)`, those names are "f", "p" and "rate". A plain variable such as `x` does
    not count, so `add_noise(after_dropout, self.training)` is not mistaken for dropout.
    """
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Name(name)) | ast.keyword(str(name)) | ast.Attribute(_, name):
                if pattern.search(name):
                    return True
    return False
