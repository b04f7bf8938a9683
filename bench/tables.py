"""What a family reports: rows of measurements, and the tables that give them meaning.

Only rows are stored. Prose, columns and summaries can therefore change without measuring again.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

LOSS = 0.95  # a speed-up under this is more than noise


@dataclass
class Row:
    """One case."""

    table: str
    case: str
    group: str = ""
    seconds: dict[str, float] = field(default_factory=dict)  # a call, by contender
    speedups: dict[str, float] = field(default_factory=dict)  # Bevel's, over each of the others
    figures: dict[str, float] = field(default_factory=dict)
    saturated: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.group}, {self.case}" if self.group else self.case

    def over(self, peers: Iterable[str]) -> float:
        """The speed-up over the fastest of them."""
        return min((self.speedups[p] for p in peers if p in self.speedups), default=math.nan)


def three_digits(value: float) -> str:
    if math.isnan(value):
        return "-"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value))) if value else 0}f}"


def times(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 10 else f"{three_digits(ratio)}x"


def percent(share: float) -> str:
    return f"{share:.0%}"


@dataclass(frozen=True)
class Measure:
    """A number for each row that it applies to, and NaN for the others."""

    title: str
    of: Callable[[Row], float]
    style: Callable[[float], str] = times

    def where(self, title: str, applies: Callable[[Row], bool]) -> "Measure":
        def of(row: Row) -> float:
            return self.of(row) if applies(row) else math.nan

        return Measure(f"{self.title}, {title}", of, self.style)

    def within(self, title: str, *groups: str) -> "Measure":
        return self.where(title, lambda row: row.group in groups)

    def values(self, rows: Iterable[Row]) -> list[float]:
        return [value for value in map(self.of, rows) if not math.isnan(value)]


def over(*peers: str, title: str = "") -> Measure:
    title = title or (peers[0] if len(peers) == 1 else "fastest")
    return Measure(f"vs {title}", lambda row: row.over(peers))


def over_exact(*peers: str) -> Measure:
    title = "vs fastest that does not saturate"
    return Measure(title, lambda row: row.over(p for p in peers if p not in row.saturated))


def time_over(yardstick: str) -> Measure:
    return Measure(f"Time over {yardstick}", lambda row: 1 / row.over([yardstick]))


def figure(name: str, title: str, style: Callable[[float], str] = three_digits) -> Measure:
    return Measure(title, lambda row: row.figures.get(name, math.nan), style)


@dataclass(frozen=True)
class Plot:
    name: str
    draw: Callable[[Any, Sequence[Row]], None]  # on a matplotlib figure


@dataclass(frozen=True)
class Table:
    title: str  # also stands alone, in the summary and among the losses
    about: str = ""  # Markdown
    peers: Sequence[str] = ()
    beside: Sequence[str] = ()  # timed too, but doing another job, so losing to them is no loss
    unit: str = "µs"
    columns: Sequence[Measure] = ()  # shown for each case
    errors: Sequence[Measure] = ()  # likewise, but in a grid of their own on a page
    summary: Sequence[Measure] = ()  # shown for each pass
    headline: str = ""  # the README's result that it counts towards, with others of that name
    on_page: bool = False  # its listed cases are on the performance page, and not only reported
    charted: bool = False  # and in its chart, in the panel of its headline
    key_figures: Sequence[Measure] = ()  # the page has only their mean and range over those cases
    plot: Plot | None = None  # shown in place of the cases

    @property
    def contenders(self) -> list[str]:
        return ["Bevel", *self.peers, *self.beside] if self.peers else []

    @property
    def speedup(self) -> Measure:
        return over(*self.peers)
