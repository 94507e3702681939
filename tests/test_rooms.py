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
    "_selectors",
    "_core",
    "_training",
    "_memory",
    "_checkpoints",
    "_inspection",
    "_schedules",
    "_integrations",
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
        (r"\.register_forward\w*hook\(|\._forward_\w*hooks", "_torch/private/modules.py"),
        (r"_post_accumulate_grad_hook", "_torch/private/autograd.py"),
        (r"register_(module|optimizer)_\w+_hook", "_torch/hooks.py"),
        (r"\bgc\.get_", "_torch/private/heap.py"),
        (r"\bwarnings\.warn\(", "_errors.py"),
        (r"\btorch\._C\b", ("_torch/private/", "_training/distributed/reducer.py")),
    ],
)
def test_each_mechanism_has_one_home(pattern, home):
    users = [name for name, source in FILES.items() if re.search(pattern, source)]
    assert users
    assert [name for name in users if not name.startswith(home)] == []


#: The ways to look into a program, each with the only files that may, and why nothing else will do.
LOOKING_INTO_THE_PROGRAM = {
    r"_getframe|currentframe|f_back|inspect\.stack": {
        "_errors.py": "A warning's `stacklevel` has to point at the caller.",
        "_integrations/peft/flags.py": "A freeze on a part of an adapter cannot reach its setters.",
        "_torch/private/stack.py": "Lightning and `update_bn` change modes with no hook.",
    },
    r"\bgc\.get_|instances_of": {
        "_torch/private/heap.py": "A model has no reference to its DDP wrapper.",
        "_training/distributed/ddp.py": "It looks for those wrappers.",
    },
    r"getsource|import ast": {
        "_core/eval_mode/source.py": "A class's source decides whether we ask about eval mode.",
        "_inspection/verify/derived.py": "`verify` tells from it which buffers are no statistics.",
    },
    r"__closure__|__code__|co_names|co_varnames|import dis\b": {
        "_torch/private/steps.py": "torch calls no hook after a step that raises.",
        "_core/eval_mode/source.py": "Without source, its compiled code decides that.",
        "_torch/overrides.py": "It only passes the code of a `forward` on to `torch.export`.",
    },
    r"c_uint32|_Use_Count": {
        "_torch/private/autograd.py": "Only a storage's count tells if packing it saves memory.",
    },
    r"_dynamo_marked": {"_torch/private/compiler.py": "The public call imports the compiler."},
    r"getrefcount|get_referrers|warnings\.filters\b": {},
}


@pytest.mark.parametrize("pattern", LOOKING_INTO_THE_PROGRAM)
def test_we_read_modules_tensors_and_optimizers_but_not_the_program(pattern):
    users = {name for name, source in FILES.items() if re.search(pattern, source)}
    assert users == LOOKING_INTO_THE_PROGRAM[pattern].keys()


LIBRARIES = r"peft|timm|bitsandbytes|deepspeed|accelerate\b|lightning|diffusers|ultralytics|torchao"


def test_only_the_integrations_know_other_libraries():
    """Messages and documentation may speak of them, but no code outside that room does."""
    homes = ("_integrations/", "lightning.py", "transformers.py", "_pickles.py")
    found = [
        (name, word)
        for name, source in FILES.items()
        if not name.startswith(homes)
        for node in ast.walk(ast.parse(source))
        for word in (
            getattr(node, field, None) for field in ("id", "attr", "name", "module", "value")
        )
        if isinstance(word, str) and " " not in word
        if re.search(f"{LIBRARIES}|transformers", word, re.IGNORECASE)
    ]
    assert found == []


def test_no_test_file_imports_another():
    sources = {file.name: file.read_text("utf-8") for file in Path(__file__).parent.rglob("*.py")}
    assert [name for name, text in sources.items() if re.search(r"(from|import) test_", text)] == []
