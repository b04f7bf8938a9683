"""Plots as small SVG files, which are the same for the same figures."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from bench.tables import Row, Table, times

Data = TypeVar("Data")

COLOURS = ["#0072b2", "#009e73", "#d55e00", "#8c8c8c"]  # apart for the colour-blind too


def save(path: Path, draw: Callable[[Any, Data], None], data: Data) -> None:
    """On white, not transparent, so that it is legible on a dark page."""
    import matplotlib
    from matplotlib.figure import Figure

    style: Any = {
        "axes.prop_cycle": f"cycler(color={COLOURS})",
        "axes.spines.right": False,
        "axes.spines.top": False,
        "font.size": 9,
        "legend.frameon": False,
        "svg.fonttype": "none",
        "svg.hashsalt": "bevel",
        "text.parse_math": False,
    }
    with matplotlib.rc_context(style):
        figure = Figure(layout="constrained", facecolor="white")
        draw(figure, data)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def beside_peers(figure: Any, tables: Sequence[tuple[Table, Sequence[Row]]]) -> None:
    """A panel for each table, and for each case a bar for each contender."""
    counts = [len(rows) for _, rows in tables]
    figure.set_size_inches(8, 1 + 0.3 * len(tables) + 0.36 * sum(counts))
    panels = figure.subplots(len(tables), sharex=True, squeeze=False, height_ratios=counts)[:, 0]
    for axes, (table, rows) in zip(panels, tables, strict=True):
        names = ["Bevel", *table.peers]
        height = 0.8 / len(names)
        for index, name in enumerate(names):
            places = [at - 0.4 + (index + 0.5) * height for at in range(len(rows))]
            speeds = [
                row.over(table.peers) / (row.speedups | {"Bevel": 1}).get(name, float("inf"))
                for row in rows
            ]
            bars = axes.barh(places, speeds, height, label=name)
            if index == 0:
                axes.bar_label(bars, fmt=times, padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_yticks(range(len(rows)), [row.label for row in rows])
        axes.tick_params(axis="y", length=0)
        axes.set_ylim(len(rows) - 0.5, -0.5)
        axes.set_title(table.title, loc="left", fontweight="bold")
        axes.margins(x=0.08)
    panels[-1].xaxis.set_major_formatter("{x:g}x")
    panels[-1].set_xlabel("Speed over the fastest peer, on two threads")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=4)
