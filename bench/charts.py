"""Plots as small SVG files, which are the same for the same figures."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from bench.tables import Row, times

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


class Panel(NamedTuple):
    title: str
    peers: Sequence[str]
    rows: Sequence[Row]


def beside_peers(figure: Any, panels: Sequence[Panel]) -> None:
    """The panels side by side, and for each case a bar for each contender."""
    most_rows = max(len(panel.rows) for panel in panels)
    figure.set_size_inches(10, 1.1 + 0.33 * most_rows)
    all_axes = figure.subplots(ncols=len(panels), sharex=True, squeeze=False)[0]
    for axes, (title, peers, rows) in zip(all_axes, panels, strict=True):
        names = ["Bevel", *peers]
        height = 0.8 / len(names)
        for index, name in enumerate(names):
            places = [at - 0.4 + (index + 0.5) * height for at in range(len(rows))]
            speeds = [
                row.over(peers) / (row.speedups | {"Bevel": 1}).get(name, float("inf"))
                for row in rows
            ]
            bars = axes.barh(places, speeds, height, label=name)
            if index == 0:
                axes.bar_label(bars, fmt=times, padding=3, bbox={"color": "white", "pad": 0})
        axes.axvline(1, color="black", linewidth=0.8, zorder=1)
        axes.set_yticks(range(len(rows)), [row.label for row in rows])
        axes.tick_params(axis="y", length=0)
        axes.set_ylim(len(rows) - 0.5, -0.5)
        axes.set_title(title, loc="left", fontweight="bold")
        axes.margins(x=0.15)
        axes.xaxis.set_major_formatter("{x:g}x")
    figure.supxlabel("Speed over the fastest peer, on two threads", fontsize="medium")
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=4)
