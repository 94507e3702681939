"""Every example in a docstring runs, and every public name has one."""

import doctest
import importlib
import inspect
import pkgutil
import textwrap

import pytest
import torch

import freezable

MODULES = [info.name for info in pkgutil.walk_packages(freezable.__path__, "freezable.")]
NEEDS_EXTRAS = {"freezable.lightning", "freezable.transformers"}  # run by tests/integration
EXAMPLES = [
    test
    for name in MODULES
    if name not in NEEDS_EXTRAS
    for test in doctest.DocTestFinder().find(importlib.import_module(name))
    if test.examples
]


@pytest.mark.parametrize("test", EXAMPLES, ids=lambda test: test.name)
def test_example(test):
    test.globs = {"torch": torch, "nn": torch.nn, "freezable": freezable, "__name__": "example"}
    exec(textwrap.dedent(freezable.__doc__.partition("::")[2]), test.globs)
    assert doctest.DocTestRunner().run(test).failed == 0


# `Selector` is a type alias, which cannot have a docstring.
@pytest.mark.parametrize("name", [name for name in freezable.__all__ if name != "Selector"])
def test_public_names_lead_with_an_example(name):
    public = getattr(freezable, name)
    members = vars(public).items() if inspect.isclass(public) else ()
    own = [m for n, m in members if not n.startswith("_") and n != "train" and m is not None]
    for documented in (public, *own):
        assert inspect.getdoc(documented).split("\n\n")[1].startswith(">>>")
