"""Running the snippets of a page of the manual."""

import doctest
import linecache
import re

import freezable
from support.scripts import ROOT

LENIENT = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def snippets(page):
    return re.findall(r"```(python|pycon)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def run_page(page):
    names = {"__name__": "manual"}
    assert snippets(page)
    for i, (language, code) in enumerate(snippets(page)):
        if language == "python":
            cell = f"<{page.name} {i}>"  # so that its classes have a source, as in a notebook
            linecache.cache[cell] = (len(code), None, code.splitlines(True), cell)
            exec(compile(code, cell, "exec"), names)
        else:
            test = doctest.DocTestParser().get_doctest(code, names, page.name, None, 0)
            runner = doctest.DocTestRunner(optionflags=LENIENT)
            assert runner.run(test, clear_globs=False).failed == 0
            names.update(test.globs)


def sharded_checkpoint_recipe():
    """The functions `save` and `resume` of docs/distributed.md, by name."""
    recipe = {"freezable": freezable}
    page = snippets(ROOT / "docs/distributed.md")
    exec(next(code for _, code in page if "def resume" in code), recipe)
    return recipe
