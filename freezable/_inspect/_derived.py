"""Telling a buffer that each call computes anew from one that remembers earlier calls."""

import ast

from .._modes._source import methods_of, parse


def derives(cls: type, name: str) -> bool:
    """Whether each method that uses this attribute assigns it first, so that it has no memory."""
    first_uses = []
    for functions in methods_of(cls).values():
        for function in functions:
            tree = parse(function)
            if tree is not None and _uses(tree, name):
                first_uses.append(_first_statement_with(tree, name))
    return bool(first_uses) and all(_only_assigns(statement, name) for statement in first_uses)


def _uses(tree: ast.AST, name: str) -> bool:
    return any(isinstance(node, ast.Attribute) and node.attr == name for node in ast.walk(tree))


def _first_statement_with(tree: ast.AST, name: str) -> ast.AST:
    """The innermost statement around the first use of the attribute."""
    for child in ast.iter_child_nodes(tree):
        if _uses(child, name):
            if isinstance(child, ast.stmt):
                return _first_statement_with(child, name)
            break
    return tree


def _only_assigns(statement: ast.AST, name: str) -> bool:
    return isinstance(statement, ast.Assign) and not _uses(statement.value, name)
