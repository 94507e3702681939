"""The pages of the manual whose snippets need other libraries."""

import pytest
from support.manual import run_page
from support.scripts import ROOT

pytestmark = pytest.mark.filterwarnings("ignore", "error::freezable.FreezableWarning")


@pytest.mark.parametrize(
    "page",
    [
        "docs/integrations.md",
        pytest.param("README.md", marks=pytest.mark.download),
        pytest.param("docs/recipes.md", marks=pytest.mark.download),
    ],
)
def test_snippets(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(ROOT / page)
