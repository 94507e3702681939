"""The manual's charts can be drawn from the benchmarks' saved output, and show its figures."""

import re
import runpy

import pytest
from support.scripts import ROOT

FIGURES = ROOT / "docs" / "figures"


@pytest.fixture(scope="module")
def draw():
    return runpy.run_path(str(FIGURES / "draw.py"))


def test_the_script_writes_both_charts(draw, tmp_path):
    draw["main"](tmp_path)
    for name in ("memory.svg", "learning.svg"):
        assert "<svg" in (tmp_path / name).read_text("utf-8")


def test_the_memory_chart_has_a_bar_for_each_saved_result(draw):
    saved = re.findall(r"(\d+) MiB", (FIGURES / "held.txt").read_text("utf-8"))
    [axes] = draw["memory_chart"]().axes
    assert [bar.get_width() for bar in axes.patches] == sorted(map(int, saved))


def test_the_learning_chart_has_a_point_for_each_saved_result(draw):
    saved = re.findall(r"fall (\S+)", (FIGURES / "equal_time.txt").read_text("utf-8"))
    [axes] = draw["learning_chart"]().axes
    curves, _ = axes.get_legend_handles_labels()
    drawn = [fall for curve in curves for fall in curve.get_ydata()]
    assert sorted(drawn) == sorted(map(float, saved))
