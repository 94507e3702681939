"""Telling a buffer that each call computes anew from one that remembers earlier calls.

Both kinds change during a step, but only a statistic means that a frozen module is still learning::

    self.scale = weight.abs().max()                 # derived
    self.mean = 0.9 * self.mean + 0.1 * x.mean()    # a statistic

Their values cannot tell them apart, so this reads the source of the module's class.
"""

import ast
import inspect

from ..._core.eval_mode.source import may_run_in_forward, parse
from ..._torch.extension_points import package_of


def is_assigned_before_it_is_read(cls: type, name: str) -> bool:
    """Whether methods of `cls` use the attribute `name`, and each of them assigns it first.

    We take that as a sign that the attribute does not depend on earlier calls. It is no proof,
    since an assignment counts even if it lies in a branch that a call may skip.
    """
    first_uses = [
        _first_statement_with(tree, name) for tree in _parsed_methods(cls) if _uses(tree, name)
    ]
    return bool(first_uses) and all(_only_assigns(statement, name) for statement in first_uses)


def _parsed_methods(cls: type) -> list[ast.AST]:
    """Parse the methods that a forward pass may call, and skip any whose source is not available.

    We go by name: every method counts except `train`, `reset_parameters`, `__init__` and the like.
    torch's own classes are not read. So a buffer that only torch's code uses, such as BatchNorm's
    `running_mean`, never counts as derived.
    """
    trees = []
    for base in cls.__mro__:
        if package_of(base) == "torch":
            continue
        for name, member in vars(base).items():
            if inspect.isfunction(member) and may_run_in_forward(name):
                trees.append(parse(inspect.unwrap(member)))
    return [tree for tree in trees if tree is not None]


def _uses(tree: ast.AST, name: str) -> bool:
    """Whether this code reads or writes an attribute of that name."""
    return any(isinstance(node, ast.Attribute) and node.attr == name for node in ast.walk(tree))


def _first_statement_with(tree: ast.AST, name: str) -> ast.AST:
    """The innermost statement around the first use of the attribute `name`.

    In `if ready: self.scale = 1`, that is the assignment. In `if self.scale: ...`, it is the `if`.
    """
    for child in ast.iter_child_nodes(tree):
        if _uses(child, name):
            is_nested_statement = isinstance(child, ast.stmt)
            return _first_statement_with(child, name) if is_nested_statement else tree
    return tree


def _only_assigns(statement: ast.AST, name: str) -> bool:
    """Whether this is an assignment whose right side does not read the attribute."""
    return isinstance(statement, ast.Assign) and not _uses(statement.value, name)
