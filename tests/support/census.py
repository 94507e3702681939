"""List the classes of other libraries in which eval mode may do more than switch off noise.

    python tests/support/census.py                 # what nobody has judged, with its code
    python tests/support/census.py --all timm      # every such class of timm, with its verdict

It reads the source of the installed versions and imports none of them. Judge each class that it
reports in census.txt. The exit status is 1 while there is one.
"""

import argparse
import ast
import functools
import importlib.util
import re
import sys
import warnings
from collections import defaultdict
from pathlib import Path

PACKAGES = (
    *("torch", "torchvision", "timm", "transformers"),
    *("diffusers", "ultralytics", "vector_quantize_pytorch"),
)
JUDGEMENTS = Path(__file__).with_name("census.txt")

MENTION = re.compile(r"""\.training\b|["']training["']|def (train|eval)\(self""")
NOISE = re.compile(r"(?i)dropout|drop_?(path|prob|block|rate)|(layer|attn_)drop|stochastic_depth")


def reads_flag(node):
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "getattr":
        return getattr(node.args[1], "value", None) == "training"
    is_flag = isinstance(node, ast.Attribute) and node.attr == "training"
    return is_flag and isinstance(node.ctx, ast.Load)


def is_about_noise(node):
    return bool(NOISE.search(ast.unparse(node)))


def is_routine(read, parents):
    """Whether a read of the flag is one of the usual ways to write dropout, or copies the mode."""
    user = parents[read]
    while isinstance(user, (ast.keyword, ast.UnaryOp, ast.BoolOp)):
        user = parents[user]
    if isinstance(user, ast.Call):  # dropout(x, training=self.training), new.train(self.training)
        return is_about_noise(user.func) or getattr(user.func, "attr", None) == "train"
    if isinstance(user, ast.IfExp):  # self.dropout if self.training else 0.0
        arms = (user.body, user.orelse)
        return any(getattr(arm, "value", None) == 0 for arm in arms) and is_about_noise(user)
    if isinstance(user, ast.If):  # if self.training and self.layerdrop > 0: ...
        return is_about_noise(user.test) or all(map(is_about_noise, user.body + user.orelse))
    return False


def doubtful_statements(definition):
    """The statements of a class or function that depend on the mode, other than for dropout."""
    nodes = list(ast.walk(definition))
    parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
    found = [node for node in definition.body if overrides_mode(node)]
    for node in nodes:
        if reads_flag(node) and not is_routine(node, parents):
            while not isinstance(node, ast.stmt):
                node = parents[node]
            found.append(node)
    return list(dict.fromkeys(found))


def overrides_mode(node):
    return isinstance(node, ast.FunctionDef) and node.name in ("train", "eval")


def acts_as_module(text):
    """Modules and their mixins count, and so do the functions and hooks that are handed one."""
    return bool(re.search(r"\b(self|module)\.training\b|def forward\(|def train\(self, mode", text))


def definitions(node):
    """The outermost classes and functions, also those under an `if` or a `try`."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (ast.ClassDef, ast.FunctionDef)):
            yield child
        elif isinstance(child, (ast.stmt, ast.ExceptHandler)):
            yield from definitions(child)


def parse(source):
    """Parsing takes most of the time, so definitions that never mention the mode are blanked."""
    pieces = re.split(r"(?<=\n\n\n)(?=class |def |@)", source)
    kept = [piece if MENTION.search(piece) else "\n" * piece.count("\n") for piece in pieces]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about escape sequences in the library's strings
        try:
            return ast.parse("".join(kept))
        except SyntaxError:  # the split has cut a string
            return ast.parse(source)


def name_of(file, definition):
    """Libraries reuse names such as `Attention`. Only transformers' models keep theirs apart."""
    is_unique = file.name.startswith("modeling_")
    return definition.name if is_unique else f"{file.stem}.{definition.name}"


@functools.cache
def scan(folder):
    """Map the name of each doubtful class to its doubtful statements, each with its file."""
    found = defaultdict(list)
    for file in sorted(folder.rglob("*.py")):
        # transformers generates its `modeling_*` files from these, and runs only the former.
        if file.name.startswith("modular_") or "testing" in file.relative_to(folder).parts:
            continue
        source = file.read_text("utf-8")
        if not MENTION.search(source):
            continue
        lines = source.split("\n")
        for definition in definitions(parse(source)):
            text = "\n".join(lines[definition.lineno - 1 : definition.end_lineno])
            if MENTION.search(text) and acts_as_module(text):
                for statement in doubtful_statements(definition):
                    found[name_of(file, definition)].append((file, statement))
    return dict(found)


def folder_of(package):
    spec = importlib.util.find_spec(package)
    return spec and Path(spec.origin).parent


def judgements():
    """Map each package to its judged classes, and each of those to its verdict and reason."""
    judged, classes, judgement = defaultdict(dict), {}, None
    for line in JUDGEMENTS.read_text("utf-8").splitlines():
        if line.startswith("["):
            classes = judged[line.strip("[]")]
        elif line.startswith(" "):
            classes.update(dict.fromkeys(line.split(), judgement))
        elif line and not line.startswith("#"):
            judgement = tuple(line.split(": ", 1))
    return judged


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("packages", nargs="*", help="by default, each of the seven that is there")
    parser.add_argument("--all", action="store_true", help="list the judged classes too")
    options = parser.parse_args(arguments)
    judged, unjudged = judgements(), 0
    for package in options.packages or filter(folder_of, PACKAGES):
        if not (folder := folder_of(package)):
            parser.error(f"{package} is not installed.")
        for name, statements in scan(folder).items():
            if name not in judged[package]:
                unjudged += 1
                print(f"{package} {name} has not been judged.")
                for file, statement in statements:
                    print(f"{file}:{statement.lineno}\n{ast.unparse(statement)}\n")
            elif options.all:
                print(package, name, ": ".join(judged[package][name]))
    return 1 if unjudged else 0


if __name__ == "__main__":
    sys.exit(main())
