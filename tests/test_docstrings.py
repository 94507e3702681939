"""Every example in a docstring runs, and every public name has one."""

import doctest
import inspect
import textwrap
from pathlib import Path

import pytest
import torch

import freezable

# `Selector` is a type alias, which cannot have a docstring.
PUBLIC = [name for name in freezable.__all__ if name != "Selector"]
# The examples of the callbacks need extras, so tests/integration runs them.
EXAMPLES = [
    test
    for name in PUBLIC
    for test in doctest.DocTestFinder().find(getattr(freezable, name), name, module=False)
    if test.examples
]


@pytest.mark.parametrize("test", EXAMPLES, ids=lambda test: test.name)
def test_example(test):
    test.globs = {"torch": torch, "nn": torch.nn, "freezable": freezable, "__name__": "example"}
    exec(textwrap.dedent(freezable.__doc__.partition("::")[2]), test.globs)
    assert doctest.DocTestRunner().run(test).failed == 0


def test_no_example_lies_outside_the_public_names():
    sources = [
        file.read_text("utf-8") for file in Path(freezable.__file__).parent.glob("_*/**/*.py")
    ]
    sources += [inspect.getsource(freezable._module), inspect.getsource(freezable._errors)]
    assert sum(source.count(">>> ") for source in sources) == sum(len(t.examples) for t in EXAMPLES)


@pytest.mark.parametrize("name", PUBLIC)
def test_public_names_lead_with_an_example(name):
    public = getattr(freezable, name)
    members = vars(public).items() if inspect.isclass(public) else ()
    own = [m for n, m in members if not n.startswith("_") and n != "train" and m is not None]
    for documented in (public, *own):
        assert inspect.getdoc(documented).split("\n\n")[1].startswith(">>>")
