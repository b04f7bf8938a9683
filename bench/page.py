"""From stored records: docs/performance.md, the README's figures, and the report of every case."""

import inspect
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench import charts, markdown
from bench.markdown import escape, grid
from bench.plan import PASSES, Family
from bench.records import Record, record_path
from bench.tables import LOSS, Row, Table, times

BEGIN, END = "<!-- `make bench` writes from here -->", "<!-- to here -->"
CHART = "speed.svg"
CHART_TEXT = "Bevel's speed as a multiple of the fastest peer's, for each kind of work"
REPORT = "report.md"

METHOD = """
Unless its section of the report says otherwise, each library runs in a process of its own, on the same data and
the same number of threads, while the others are stopped. torch's helper threads are bound to cores.
Outputs are compared. The libraries take turns in blocks of 6 ms or more, for 7 to 11 rounds, or as
few as 2 where calls are long. A time is the median over the blocks, and a ratio the median over
pairs of blocks, so the two may differ a little. A call through torchvision or `grid_sample` that
takes over a second is timed once. All calls are from Python. Where cores are shared with other
guests, single ratios move by about a tenth between runs, and now and then by more: for seconds at a
time, a busy host can halve the pace of two threads. It may also take pages away, so each page of an
embedding table is read before the first block. zentorch is not raced.

| Pass | Cases |
| --- | --- |
| Two threads | All the listed cases, which are shapes from real models. The report gives them |
| One thread | A third or a quarter of those, without the slowest, and all of the embeddings' |
| Fresh shapes | Odd sizes and tiny batches on two threads, drawn anew for each run |
| AVX2 only | A sample of the listed cases on two threads, with Bevel, torch's engines, OpenVINO and NumPy capped. ONNX Runtime cannot be capped, and is left out |

```sh
make bench                                  # every pass, then this page and the report
make bench FAMILY=deform ARGS="--record"    # one family again, then this page
make bench ARGS="--render"                  # only this page, from the records in build/bench
make bench FAMILY=quantized ARGS="--threads 2 --isa avx2 --only BERT"   # only prints
make bench FAMILY=jagged ARGS="--fresh --seed 7"                        # only prints
make bench FAMILY=jagged ARGS="--against old/site-packages"             # beside another build of Bevel
```
"""  # noqa: E501


@dataclass
class Section:
    name: str
    family: Family
    records: dict[str, Record]  # by pass

    def passes(self, table: Table) -> dict[str, list[Row]]:
        rows = {key: record.rows_of(table) for key, record in self.records.items()}
        return {key: rows[key] for key in PASSES if rows.get(key)}


def load(families: Mapping[str, Family], folder: Path) -> list[Section]:
    sections = []
    for name, family in families.items():
        paths = {key: record_path(folder, name, key) for key in family.passes}
        records = {key: Record.load(path) for key, path in paths.items() if path.exists()}
        sections.append(Section(name, family, records))
    return sections


def _races(sections: Sequence[Section]) -> Iterator[tuple[Table, dict[str, list[Row]]]]:
    for section in sections:
        for table in section.family.tables:
            if table.peers and (passes := section.passes(table)):
                yield table, passes


def _records(sections: Sequence[Section], *passes: str) -> list[Record]:
    return [s.records[key] for s in sections for key in passes or PASSES if key in s.records]


def _hardware(sections: Sequence[Section]) -> str:
    records = _records(sections, "listed")
    return escape("; ".join(dict.fromkeys(f"{r.processor}, tier {r.tier}" for r in records)))


def _setting(sections: Sequence[Section]) -> str:
    records = _records(sections)
    versions = {f"{name} {version}" for r in records for name, version in r.versions.items()}
    seeds = [f"{r.seed}" for r in records if r.seed is not None]
    lines = [
        f"- Processor: {_hardware(sections)}.",
        f"- Memory: {escape('; '.join(dict.fromkeys(r.memory for r in records)))}.",
        f"- Peers: {escape(', '.join(sorted(versions)))}.",
        f"- Seed of the fresh shapes: {', '.join(dict.fromkeys(seeds)) or 'none'}.",
    ]
    return "\n".join(lines)


def _summary(sections: Sequence[Section]) -> Iterator[str]:
    def cell(ratios: Sequence[float]) -> str:
        if not ratios:
            return "-"
        mean, lost = statistics.geometric_mean(ratios), sum(ratio < LOSS for ratio in ratios)
        return f"{times(mean)}, {times(min(ratios))}, {lost}/{len(ratios)}"

    yield "## Summary"
    yield f"![{CHART_TEXT}]({CHART})"
    yield (
        "Against the fastest peer of each case: the geometric mean, the least, and how many of "
        f"the cases are [losses](#losses), which are under {LOSS}x."
    )
    lines = (
        [
            table.title,
            "; ".join(table.peers),
            *(cell(table.speedup.values(passes.get(key, []))) for key in PASSES),
        ]
        for table, passes in _races(sections)
    )
    yield grid(["Work", "Peers", *PASSES.values()], lines)


def _loss(table: Table, key: str, row: Row) -> list[str]:
    peer = min((name for name in table.peers if name in row.speedups), key=row.speedups.__getitem__)
    ours, theirs = (markdown.duration(table, row, name) for name in ("Bevel", peer))
    speedup = times(row.speedups[peer])
    return [table.title, row.label, PASSES[key], f"{ours} {table.unit}", peer, theirs, speedup]


def _losses(sections: Sequence[Section]) -> Iterator[str]:
    lines = [
        _loss(table, key, row)
        for table, passes in _races(sections)
        for key, rows in passes.items()
        for row in rows
        if row.over(table.peers) < LOSS
    ]
    yield "## Losses"
    if not lines:
        yield f"No case is under {LOSS}x the fastest peer."
        return
    yield f"Every case under {LOSS}x the fastest peer. A † marks a peer whose sums saturated."
    yield grid(["Work", "Case", "Pass", "Bevel", "Fastest peer", "Its time", "Ratio"], lines)


def _gaps(sections: Sequence[Section]) -> Iterator[str]:
    lines = []
    for section in sections:
        for key in section.family.passes:
            record = section.records.get(key)
            if not (record and record.finished):
                lines.append([section.family.title, "-", PASSES[key], "This pass did not finish"])
            lines += [
                [row.table, row.label, PASSES[key], f"{name}: {reason}"]
                for row in (record.rows if record else [])
                for name, reason in row.failures.items()
            ]
    if lines:
        yield "## Not measured"
        yield grid(["Work", "Case", "Pass", "Why"], lines)


def _cases(table: Table, rows: Sequence[Row]) -> str:
    if table.plot:
        return f"![{escape(table.title)}]({table.plot.name}.svg)"
    return grid(markdown.case_titles(table), (markdown.case_cells(table, row) for row in rows))


def _section(section: Section) -> Iterator[str]:
    family = section.family
    yield f"## {escape(family.title)}"
    yield f"`FAMILY={section.name}`. {inspect.cleandoc(family.about)}"
    for table in family.tables:
        if not (passes := section.passes(table)):
            continue
        if len(family.tables) > 1:
            yield f"### {escape(table.title)}"
        yield inspect.cleandoc(table.about)
        yield markdown.summary(table.summary, {PASSES[key]: passes[key] for key in passes})
        if "listed" in passes and (table.peers or table.columns):
            yield _cases(table, passes["listed"])


def performance(sections: Sequence[Section]) -> str:
    blocks = [
        "# Performance",
        "`make bench` writes this page, so change `bench/` and not the page. It also writes "
        f"`build/bench/{REPORT}`, which has every case, each peer's time, the shares of the "
        "machine's ceilings, and the accuracy and memory of whole models. A ratio above 1x means "
        "that Bevel is faster.",
        _setting(sections),
        *_summary(sections),
        "## Method",
        METHOD.strip(),
        *_losses(sections),
        *_gaps(sections),
    ]
    return "\n\n".join(blocks) + "\n"


def report(sections: Sequence[Section]) -> str:
    blocks = [
        "# Every case",
        "A ratio above 1x means that Bevel is faster, unless its title says that it is of times. A "
        "figure with a range is a geometric mean. Single cases are on two threads, and the peers' "
        "times are in the unit of Bevel's.",
        _setting(sections),
        *(block for section in sections for block in _section(section)),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def headlines(sections: Sequence[Section]) -> str:
    """The same figures as the summary's, so that a label always means one baseline."""
    lines = [
        [table.title, times(statistics.geometric_mean(values)), "; ".join(table.peers)]
        for table, passes in _races(sections)
        if table.headline and (values := table.speedup.values(passes.get("listed", [])))
    ]
    return (
        f"![{CHART_TEXT}](docs/{CHART})\n\n"
        f"Geometric means on two threads, with {_hardware(sections)}.\n"
        "[Performance](docs/performance.md) has the method and the losses.\n\n"
        + grid(["Work", "Bevel's speed", "Over the fastest of"], lines)
    )


def between_markers(text: str, new: str) -> str:
    marked = f"{re.escape(BEGIN)}.*?{re.escape(END)}"
    result, count = re.subn(marked, lambda _: f"{BEGIN}\n\n{new}\n\n{END}", text, flags=re.S)
    if count != 1:
        raise ValueError(f"the README needs one {BEGIN} with {END} after it")
    return result


def write(sections: Sequence[Section], root: Path, reports: Path) -> None:
    if not any("listed" in passes for _, passes in _races(sections)):
        raise ValueError("no race of the listed cases is stored, so run `make bench` first")
    docs, readme = root / "docs", root / "README.md"
    readme.write_text(between_markers(readme.read_text(), headlines(sections)))
    (docs / "performance.md").write_text(performance(sections))
    (reports / REPORT).write_text(report(sections))
    ratios = {
        table.title: {PASSES[key]: table.speedup.values(passes.get(key, [])) for key in PASSES}
        for table, passes in _races(sections)
        if not table.plot
    }
    charts.save(docs / CHART, charts.ranges, ratios)
    for table, passes in _races(sections):
        if table.plot and "listed" in passes:
            charts.save(reports / f"{table.plot.name}.svg", table.plot.draw, passes["listed"])
