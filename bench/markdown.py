"""Rows and summaries as Markdown, for the terminal and for the page."""

import math
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from bench.tables import Measure, Row, Table, three_digits

_PER_SECOND = {"µs": 1e6, "ms": 1e3}


def escape(text: str) -> str:
    """Plain text, which shows as it is. An underscore within a word needs no escape."""
    markup = r"[\\`*\[\]<|&~$]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(markup, r"\\\g<0>", " ".join(text.split()))


def line(cells: Iterable[str]) -> str:
    return "| " + " | ".join(map(escape, cells)) + " |"


def grid(titles: Sequence[str], rows: Iterable[Iterable[str]] = ()) -> str:
    return "\n".join([line(titles), line(["---"] * len(titles)), *map(line, rows)])


def duration(table: Table, row: Row, name: str) -> str:
    time = three_digits(row.seconds.get(name, math.nan) * _PER_SECOND[table.unit])
    return time + "†" * (name in row.saturated)


def _columns(table: Table) -> list[Measure]:
    return [table.speedup, *table.columns] if table.peers else list(table.columns or table.summary)


def case_titles(table: Table) -> list[str]:
    timed = [f"{name}, {table.unit}" if name == "Bevel" else name for name in table.contenders]
    errors = [f"Error of {measure.title}" for measure in table.errors]
    return ["Case", *timed, *(measure.title for measure in _columns(table)), *errors]


def case_cells(table: Table, row: Row) -> list[str]:
    return [
        row.label,
        *(duration(table, row, name) for name in table.contenders),
        *(spread(measure, [row]) for measure in [*_columns(table), *table.errors]),
    ]


def _without_empty_columns(titles: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    kept = [index for index in range(len(titles)) if any(cells[index] != "-" for cells in lines)]
    titles, *lines = ([cells[index] for index in kept] for cells in [titles, *lines])
    return grid(titles, lines)


def cases(table: Table, rows: Sequence[Row]) -> str:
    """For a page, where the times and the errors would be too wide for one grid."""
    timed = replace(table, errors=())
    grids = [_without_empty_columns(case_titles(timed), [case_cells(timed, row) for row in rows])]
    if table.errors:
        measured = Table(table.title, columns=table.errors)
        titles = ["Error", *case_titles(measured)[1:]]
        grids += [_without_empty_columns(titles, [case_cells(measured, row) for row in rows])]
    return "\n\n".join(grids)


def spread(measure: Measure, rows: Iterable[Row]) -> str:
    """The geometric mean, and the range."""
    values = measure.values(rows)
    if len(values) < 2:
        return measure.style(values[0]) if values else "-"
    figures = statistics.geometric_mean(values), min(values), max(values)
    return "{} ({} to {})".format(*map(measure.style, figures))


def summary(measures: Sequence[Measure], passes: Mapping[str, Sequence[Row]]) -> str:
    """A line for each measure, and a column for each pass."""
    lines = [[m.title, *(spread(m, rows) for rows in passes.values())] for m in measures]
    saturated = [
        dict.fromkeys(name for row in rows for name in row.saturated) for rows in passes.values()
    ]
    if any(saturated):
        lines.append(["Peers that saturate", *(", ".join(names) or "none" for names in saturated)])
    lines = [cells for cells in lines if set(cells[1:]) != {"-"}]
    return grid(["", *passes], lines) if lines else ""
