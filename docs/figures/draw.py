"""Draws the manual's charts from the saved output of two benchmarks. From the top of a clone:

    python examples/benchmarks/storage.py held > docs/figures/held.txt
    python examples/benchmarks/equal_time.py > docs/figures/equal_time.txt
    python docs/figures/draw.py [folder for the charts]

Needs matplotlib, which is in the `docs` extra.
"""

import itertools
import re
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

HERE = Path(__file__).parent
BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#8c959f"  # safe for the colour-blind
STYLE = {
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.hashsalt": "freezable",  # so that the same figures give the same file
}

#: The recipes that use nothing of this package, by their names in held.txt, and their labels.
OTHER_TOOLS = {
    "full in float32": "Every layer at once, float32",
    "BAdam": "BAdam",
    "LoRA": "LoRA (peft)",
    "LoRA, QLoRA": "QLoRA (bitsandbytes)",
    "LoRA, layer-wise casting": "LoRA, float8 (diffusers)",
}


def read_rows(name, pattern):
    """The groups of each line of a saved output that matches."""
    rows = re.findall(pattern, (HERE / name).read_text("utf-8"), re.MULTILINE)
    if not rows:
        sys.exit(f"{name} has no results. Save the benchmark's output there again.\n\n{__doc__}")
    return rows


def new_chart(title, note, height):
    figure = Figure(figsize=(7.5, height), layout="constrained", facecolor="white")
    figure.suptitle(title, x=0.015, ha="left", fontweight="bold")
    figure.supxlabel(note, x=0.015, ha="left", fontsize=9.5, color="#57606a")
    figure.get_layout_engine().set(w_pad=0.12, h_pad=0.1)
    return figure, figure.subplots()


def memory_chart():
    rows = read_rows("held.txt", r"^(.+?) *holds at most +(\d+) MiB")
    sizes = {name: int(size) for name, size in rows}
    names = sorted(sizes, key=sizes.get)
    figure, axes = new_chart(
        "Memory to fine-tune SmolLM2-135M",
        "The embedding is frozen. A rotation has count=1 unless stated, and LoRA has rank 16.\n"
        "Activations, and weights that are offloaded to a file, are not counted.",
        height=1.7 + 0.3 * len(names),
    )
    labels = [OTHER_TOOLS.get(name, name[0].upper() + name[1:]) for name in names]
    colours = [GREY if name in OTHER_TOOLS else BLUE for name in names]
    bars = axes.barh(labels, [sizes[name] for name in names], color=colours, height=0.7)
    axes.bar_label(bars, fmt="{:,.0f}", padding=4)
    axes.legend(
        [bars[colours.index(BLUE)], bars[colours.index(GREY)]],
        ["with freezable", "without"],
        loc="lower right",
        frameon=False,
    )
    axes.margins(x=0.12, y=0.02)
    axes.tick_params(axis="y", length=0)
    axes.set_xlabel("Weights, gradients and optimizer state (MiB)")
    return figure


def learning_chart():
    curves = {}
    for name, rate, fall in read_rows("equal_time.txt", r"^(.+?) +at (\S+): .* fall (\S+)$"):
        curves.setdefault(name, []).append((float(rate), float(fall)))
    figure, axes = new_chart(
        "What SmolLM2-135M learns in equal time",
        "Each point is one run on a CPU. Higher is better. A line that leaves the chart diverged.",
        height=4.4,
    )
    axes.axhline(0, color=GREY, linewidth=0.8)
    styles = itertools.cycle([(ORANGE, "o"), (BLUE, "s"), (GREEN, "^"), (GREY, "D")])
    for (name, points), (colour, marker) in zip(curves.items(), styles):
        axes.plot(*zip(*sorted(points)), color=colour, marker=marker, label=name)
        rate, fall = max(points, key=lambda point: point[1])
        axes.annotate(
            f"{fall:.3f}", (rate, fall), (0, 7), textcoords="offset points", ha="center", c=colour
        )
    rates = sorted({rate for points in curves.values() for rate, _ in points})
    axes.set_xscale("log")
    axes.set_xticks(rates, [f"{rate:.0e}".replace("e-0", "e-") for rate in rates])
    axes.minorticks_off()
    best = max(fall for points in curves.values() for _, fall in points)
    axes.set_ylim(-0.5 * best, 1.2 * best)  # a run that diverged would flatten all the others
    axes.set_xlabel("Learning rate at the start")
    axes.set_ylabel("Fall in held-out loss")
    axes.legend(frameon=False)
    return figure


def main(folder=HERE):
    with matplotlib.rc_context(STYLE):
        for name, chart in ("memory.svg", memory_chart), ("learning.svg", learning_chart):
            chart().savefig(Path(folder, name), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
