"""Every Python snippet in the manual runs, and every link in it leads somewhere.

The snippets of one page run in order, in one namespace. Those with `>>>` are checked as doctests.
"""

import re

import pytest
from support.manual import run_page, snippets
from support.scripts import ROOT

import freezable

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS_EXTRAS = {"integrations.md", "distributed.md", "trainers.md"}  # run by tests/integration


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
