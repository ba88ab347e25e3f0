"""Draws docs/images/speed.png from the tables of class scores in docs/benchmarks.md."""

import re
from pathlib import Path

import numpy as np
from matplotlib import pyplot

DOCS = Path(__file__).parents[1] / "docs"
TITLES = ("Top-5", "Top-1, top-5 and cross-entropy")
COLOURS = {"metrix": "#0072b2", "torcheval": "#e69f00", "torchmetrics": "#999999", "CLU": "#009e73"}


def read_table(page, title):
    text = re.search(rf"### {title}, microseconds per batch\n\n((?:\|.*\n)+)", page)[1]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    times = {
        r[0]: np.array([float(x.replace(",", "")) for x in r[1:]]) for r in rows if r[0] in COLOURS
    }
    return rows[0][1:], times


def main():
    page = (DOCS / "benchmarks.md").read_text()
    figure, panels = pyplot.subplots(1, 2, figsize=(10, 3.4), sharey=True, layout="constrained")
    for ax, title in zip(panels, TITLES, strict=True):
        shapes, times = read_table(page, title)
        for place, (name, colour) in enumerate(COLOURS.items()):
            ratios = times[name] / times["metrix"]
            bars = ax.bar(
                np.arange(len(shapes)) + 0.21 * place, ratios, 0.2, color=colour, label=name
            )
            ax.bar_label(bars, [f"{x:.{int(1 < x < 10)}f}" for x in ratios], fontsize=8)
        ax.set_xticks(np.arange(len(shapes)) + 0.315, shapes)
        ax.set(title=title, xlabel="Rows and classes in a batch", yscale="log", ylim=(0.7, 600))
        ax.yaxis.set_major_formatter("{x:g}")
        ax.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Time, as a multiple of metrix's (log scale)")
    panels[1].legend(frameon=False, loc="upper left")
    figure.savefig(DOCS / "images" / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
