"""Every Python snippet in the manual runs, and every link in it leads somewhere.

The snippets of one page run in order, in one namespace. Those with `>>>` are checked as doctests.
"""

import re

import pytest
from support.manual import run_page, snippets
from support.scripts import ROOT

import freezable

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS_EXTRAS = {
    "README.md",
    "recipes.md",
    "integrations.md",
    "distributed.md",
}  # run by tests/integration


@pytest.mark.parametrize(
    "page", [p for p in PAGES if snippets(p) and p.name not in NEEDS_EXTRAS], ids=lambda p: p.name
)
def test_snippets(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"]\((?!http)([^)#]+)#?([^)]*)", page.read_text("utf-8")):
        assert (page.parent / target).exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", (page.parent / target).read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_reference_lists_every_public_name():
    table = (ROOT / "docs" / "reference.md").read_text("utf-8").partition("| --- |")[2]
    listed = re.findall(r"`(\w+)`", table)
    assert sorted(listed) == sorted(freezable.__all__)
