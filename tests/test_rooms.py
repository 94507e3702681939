"""The package's structure: who may import whom, and where each mechanism may be used."""

import ast
import re
from pathlib import Path

import pytest

import freezable

PACKAGE = Path(freezable.__file__).parent
FILES = {
    str(f.relative_to(PACKAGE).as_posix()): f.read_text("utf-8") for f in PACKAGE.rglob("*.py")
}
#: A room imports only from the rows above its own.
ROWS = [
    "_errors",
    "_torch",
    "_model",
    "_select",
    "_hooks",
    "_state",
    "_modes",
    "_freeze",
    "_distributed",
    "_optim",
    "_flat _entries _activations _cache",
    "_precision",
    "_weights",
    "_inspect",
    "_schedule",
    "_module lightning transformers _pickles",
    "__init__",
]
ROW_OF = {room: row for row, rooms in enumerate(ROWS) for room in rooms.split()}


def rooms_imported_by(name):
    for node in ast.walk(ast.parse(FILES[name])):
        if isinstance(node, ast.ImportFrom) and node.level == name.count("/") + 1:
            modules = [node.module] if node.module else [alias.name for alias in node.names]
            yield from (module.partition(".")[0] for module in modules)


@pytest.mark.parametrize("name", sorted(FILES))
def test_a_room_imports_only_from_the_rows_above_it(name):
    row = ROW_OF[name.partition("/")[0].removesuffix(".py")]
    assert [room for room in rooms_imported_by(name) if ROW_OF[room] >= row] == []


@pytest.mark.parametrize(
    ("pattern", "home"),
    [
        (r"\.register_forward\w*hook\(|\._forward_\w*hooks", "_torch/_hooks.py"),
        (r"_post_accumulate_grad_hook", "_torch/_autograd.py"),
        (r"register_(module|optimizer)_\w+_hook", "_hooks/_global.py"),
        (r"\bgc\.get_", "_torch/_heap.py"),
        (r"\bwarnings\.warn\(", "_errors.py"),
        (r"\btorch\._C\b", "_torch/"),
    ],
)
def test_each_mechanism_has_one_home(pattern, home):
    users = [name for name, source in FILES.items() if re.search(pattern, source)]
    assert users
    assert [name for name in users if not name.startswith(home)] == []


def test_no_test_file_imports_another():
    sources = {file.name: file.read_text("utf-8") for file in Path(__file__).parent.rglob("*.py")}
    assert [name for name, text in sources.items() if re.search(r"(from|import) test_", text)] == []
