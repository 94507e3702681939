"""Every Python snippet in the manual runs, and every link in it leads somewhere.

The snippets of one page run in order, in one namespace. Those with `>>>` are checked as doctests.
"""

import doctest
import re
from pathlib import Path

import pytest

import freezable

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LENIENT = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
NEEDS_EXTRAS = {"integrations.md", "distributed.md", "trainers.md"}  # run by tests/integration


def snippets(page):
    return re.findall(r"```(python|pycon)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def run_page(page):
    names = {"__name__": "manual"}
    assert snippets(page)
    for language, code in snippets(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        else:
            test = doctest.DocTestParser().get_doctest(code, names, page.name, None, 0)
            runner = doctest.DocTestRunner(optionflags=LENIENT)
            assert runner.run(test, clear_globs=False).failed == 0
            names.update(test.globs)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if snippets(p) and p.name not in NEEDS_EXTRAS], ids=lambda p: p.name
)
def test_snippets(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^\| `(\w+)`", (ROOT / "docs" / "reference.md").read_text("utf-8"), re.M)
    assert sorted(listed) == sorted(freezable.__all__)
