"""What the performance page keeps of each table's last run.

A whole run takes hours, so these are in the repository, and measuring one family again leaves the
figures of the others.
"""

import json
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from bench import markdown
from bench.plan import PASSES, Family
from bench.records import Record
from bench.tables import LOSS, Row, Table, times


class Ratios(NamedTuple):
    """Over the fastest peer of each case."""

    mean: float
    least: float
    losses: int
    cases: int

    @staticmethod
    def of(ratios: Sequence[float]) -> "Ratios":
        mean, losses = statistics.geometric_mean(ratios), sum(ratio < LOSS for ratio in ratios)
        return Ratios(round(mean, 4), round(min(ratios), 4), losses, len(ratios))

    @staticmethod
    def pooled(parts: Sequence["Ratios"]) -> "Ratios":
        """Of all their cases together."""
        means, leasts, losses, cases = zip(*parts, strict=True)
        mean = math.exp(statistics.fmean(map(math.log, means), cases))
        return Ratios(mean, min(leasts), sum(losses), sum(cases))

    def __str__(self) -> str:
        return times(self.mean) + f" ({times(self.least)})" * (self.cases > 1)


@dataclass
class Figures:
    machine: str
    versions: list[str]
    seeds: list[int] = field(default_factory=list)
    ratios: dict[str, Ratios] = field(default_factory=dict)  # by pass
    losses: list[list[str]] = field(default_factory=list)
    gaps: list[list[str]] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)  # the listed ones, if the page needs them


def _needs_rows(table: Table) -> bool:
    return table.on_page or bool(table.key_figures)


def _loss(table: Table, key: str, row: Row) -> list[str]:
    peer = min((name for name in table.peers if name in row.speedups), key=row.speedups.__getitem__)
    ours, theirs = (markdown.duration(table, row, name) for name in ("Bevel", peer))
    return [row.label, PASSES[key], f"{ours} {table.unit}", peer, theirs, times(row.speedups[peer])]


def _of_table(table: Table, records: Mapping[str, Record]) -> Figures:
    first = next(iter(records.values()))
    figures = Figures(
        f"{first.processor}, tier {first.tier}; {first.memory}",
        sorted({" ".join(pair) for r in records.values() for pair in r.versions.items()}),
        [record.seed for record in records.values() if record.seed is not None],
    )
    for key, record in records.items():
        rows = record.rows_of(table)
        if ratios := table.speedup.values(rows):
            figures.ratios[key] = Ratios.of(ratios)
        figures.losses += [_loss(table, key, row) for row in rows if row.over(table.peers) < LOSS]
        figures.gaps += [["-", PASSES[key], "This pass did not finish"]] * (not record.finished)
        figures.gaps += [
            [row.label, PASSES[key], f"{name}: {reason}"]
            for row in rows
            for name, reason in row.failures.items()
        ]
        if key == "listed" and _needs_rows(table):
            figures.rows = rows
    return figures


def of_family(family: Family, records: Mapping[str, Record]) -> dict[str, Figures]:
    """By title, for the tables that the page shows and those records have."""
    return {
        table.title: _of_table(table, records)
        for table in family.tables
        if (table.peers or _needs_rows(table)) and any(r.rows_of(table) for r in records.values())
    }


def load(path: Path) -> dict[str, Figures]:
    figures = {}
    for title, fields in json.loads(path.read_text()).items():
        fields["ratios"] = {key: Ratios(*values) for key, values in fields["ratios"].items()}
        figures[title] = Figures(**fields | {"rows": [Row(**row) for row in fields["rows"]]})
    return figures


def save(path: Path, figures: Mapping[str, Figures]) -> None:
    """A line for each table."""
    lines = (f"{json.dumps(title)}: {json.dumps(asdict(each))}" for title, each in figures.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
