#!/usr/bin/env python3
"""Draw the README's chart, docs/cpu-speed.svg, from the first table in docs/performance.md. It needs matplotlib."""

from __future__ import annotations

import re
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).resolve().parents[1] / "docs"
AHEAD, BEHIND = "#2f6fb0", "#c8553d"
PANELS = {"ratio": "Two threads", "one thread": "One thread"}


def rows() -> list[dict[str, str]]:
    """The table's rows that have times."""
    table = re.findall(r"(?:^\|.*\n)+", (DOCS / "performance.md").read_text(), re.MULTILINE)[0]
    head, _, *body = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return [dict(zip(head, cells)) for cells in body if cells[1]]


def main() -> None:
    models = sorted(rows(), key=lambda row: float(row["ratio"]))
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fusegraph", "font.family": "sans-serif"})
    size = (8, 0.27 * len(models) + 1)
    figure, panels = pyplot.subplots(ncols=len(PANELS), sharex=True, sharey=True, figsize=size, layout="constrained")
    for axes, (column, title) in zip(panels, PANELS.items()):
        ratios = [float(row[column]) for row in models]
        colours = [AHEAD if ratio >= 1 else BEHIND for ratio in ratios]
        bars = axes.barh([row["model"] for row in models], ratios, color=colours)
        axes.bar_label(bars, fmt="%.2fx", padding=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.margins(x=0.2, y=0.02)
        axes.set_title(title, fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Speed against the faster of ONNX Runtime and OpenVINO", fontsize="medium")
    figure.savefig(DOCS / "cpu-speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
