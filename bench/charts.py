"""Plots as small SVG files, which are the same for the same figures."""

import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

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


def ranges(figure: Any, ratios: Mapping[str, Mapping[str, Sequence[float]]]) -> None:
    """For each kind of work and each pass, a line over its ratios and a dot at their mean."""
    figure.set_size_inches(8, 1 + 0.3 * len(ratios))
    axes = figure.subplots()
    for index, name in enumerate(next(iter(ratios.values()))):
        points = [
            (at + 0.18 * (index - 1.5), min(values), statistics.geometric_mean(values), max(values))
            for at, passes in enumerate(ratios.values())
            if (values := passes[name])
        ]
        if points:
            heights, least, means, most = zip(*points, strict=True)
            xs = itertools.chain(*((a, b, float("nan")) for a, b in zip(least, most, strict=True)))
            ys = [height for height in heights for _ in range(3)]
            axes.plot(list(xs), ys, color=COLOURS[index], linewidth=1.2, alpha=0.6)
            axes.plot(means, heights, "o", color=COLOURS[index], markersize=4, label=name)
    for at in range(0, len(ratios), 2):
        axes.axhspan(at - 0.5, at + 0.5, color="#f2f2f2", linewidth=0, zorder=0)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.get_major_locator().set_params(numticks=13)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x", color="#d9d9d9", linewidth=0.5)
    axes.set(ylim=(len(ratios) - 0.5, -0.5), axisbelow=True)
    axes.set_xlabel("Speed over the fastest peer: geometric mean, and least to most")
    figure.legend(loc="outside upper right", ncols=len(COLOURS))
