"""Finds the private names of other libraries that a package uses, by reading its source."""

import ast
import re


def is_private(name):
    return bool(re.match(r"_+[a-zA-Z]", name)) and not name.endswith("__")


def names_in(source):
    """The attributes, imports, keywords and functions in this code, and strings that are names."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        names.update(_used_by(node), _defined_by(node))
    return names


def private_names_in(sources):
    """The private names that these files use, and that none of them defines."""
    used, defined = set(), set()
    for source in sources:
        for node in ast.walk(ast.parse(source)):
            used.update(name for name in _used_by(node) if is_private(name))
            defined.update(_defined_by(node))
    return used - defined


def _used_by(node):
    if isinstance(node, ast.Attribute):
        return [node.attr]
    if isinstance(node, ast.keyword) and node.arg:
        return [node.arg]
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        is_a_name = re.fullmatch(r"[\w.]+", node.value)
        return node.value.split(".") if is_a_name else []
    if isinstance(node, ast.Import):
        return [part for alias in node.names for part in alias.name.split(".")]
    if isinstance(node, ast.ImportFrom) and node.level == 0:
        return [*node.module.split("."), *(alias.name for alias in node.names)]
    return []


def _defined_by(node):
    if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
        return [node.name]
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return [node.id]
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
        is_on_self = isinstance(node.value, ast.Name) and node.value.id == "self"
        return [node.attr] if is_on_self else []
    return []
