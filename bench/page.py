"""From records: docs/performance.md, the README's figures, and the report of every case."""

import inspect
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench import charts, figures, markdown
from bench.figures import Figures, Ratios
from bench.markdown import escape, grid
from bench.plan import PASSES, Family
from bench.records import Record, record_path
from bench.tables import LOSS, Row, Table, times

BEGIN, END = "<!-- `make bench` writes from here -->", "<!-- to here -->"
CHART = "speed.svg"
REPORT = "report.md"
FIGURES = "bench/figures.json"

Shown = Sequence[tuple[Table, Figures]]

METHOD = """
Unless its section of the report says otherwise, each library runs in a process of its own, on the same data and
the same number of threads, while the others are stopped. torch's helper threads are bound to cores.
Outputs are compared. The libraries take turns in blocks of 6 ms or more, for 7 to 11 rounds, or as
few as 2 where calls are long. A time is the median over the blocks, and a ratio the median over
pairs of blocks, so the two may differ a little. A call through torchvision or `grid_sample` that
takes over a second is timed once. All calls are from Python. Where cores are shared with other
guests, single ratios move by about a tenth between runs, and now and then by more: for seconds at a
time, a busy host can halve the pace of two threads. It may also take pages away, so each page of an
embedding table is read before the first block. zentorch is not timed.

| Pass | Cases |
| --- | --- |
| Two threads | All the listed cases, which are shapes from real models. The report gives them |
| One thread | A third or a quarter of those, without the slowest, and all of the embeddings' |
| Fresh shapes | Odd sizes and tiny batches on two threads, drawn anew for each run |
| AVX2 only | A sample of the listed cases on two threads, with Bevel, torch's engines, OpenVINO and NumPy capped. ONNX Runtime cannot be capped, and is left out |

```sh
make bench                                  # every pass, then this page and the report
make bench FAMILY=deform ARGS="--record"    # one family again; the others keep their figures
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


def _machines(shown: Shown) -> dict[str, str]:
    """The letter of each."""
    machines = dict.fromkeys(each.machine for _, each in shown)
    return {machine: chr(ord("A") + index) for index, machine in enumerate(machines)}


def _setting(shown: Shown) -> str:
    versions = sorted({version for _, each in shown for version in each.versions})
    seeds = dict.fromkeys(str(seed) for _, each in shown for seed in each.seeds)
    lines = [f"Machine {letter}: {machine}" for machine, letter in _machines(shown).items()]
    lines += [f"Peers: {', '.join(versions)}"]
    lines += [f"Seed of the fresh shapes: {', '.join(seeds) or 'none'}"]
    return "\n".join(f"- {escape(line)}." for line in lines)


def _libraries(tables: Iterable[Table]) -> str:
    """Their peers, without the settings that follow a comma."""
    names = (peer.partition(",")[0] for table in tables for peer in table.peers)
    return ", ".join(dict.fromkeys(names))


def _summary(shown: Shown) -> Iterator[str]:
    yield "## Summary"
    yield (
        "Bevel's speed over the fastest peer of each case, in each [pass](#method): the geometric "
        "mean, and in brackets the worst case. A dash was not measured. A [loss](#losses) is a "
        f"case under {LOSS}x, in any pass."
    )
    lines = []
    for table, each in shown:
        if each.ratios:
            total = Ratios.pooled(list(each.ratios.values()))
            passes = (str(each.ratios.get(key, "-")) for key in PASSES)
            setting = _libraries([table]), _machines(shown)[each.machine]
            lines.append([table.title, *passes, f"{total.losses} of {total.cases}", *setting])
    yield grid(["Work", *PASSES.values(), "Losses", "Peers", "Machine"], lines)


def _whole_models(sections: Sequence[Section], shown: Shown) -> Iterator[str]:
    yield "## Whole models"
    yield f"![The speed of whole networks on Bevel and its peers]({CHART})"
    yield (
        "On two threads, and on the machine that the summary names. The peers' times are in the "
        "unit of Bevel's."
    )
    for family in (section.family for section in sections):
        tables = [(t, each) for t, each in shown if t.on_page and each.rows and t in family.tables]
        for index, (table, each) in enumerate(tables):
            yield f"### {escape(table.title)}"
            about = [family.about] * (index == 0) + [table.about]
            yield from filter(None, map(inspect.cleandoc, about))
            if not each.ratios:  # so it is not in the summary
                yield f"On machine {_machines(shown)[each.machine]}."
            yield _cases(table, each.rows)


def _key_figures(shown: Shown) -> Iterator[str]:
    lines = [
        [
            table.title,
            measure.title,
            markdown.spread(measure, each.rows),
            _machines(shown)[each.machine],
        ]
        for table, each in shown
        for measure in table.key_figures
    ]
    if lines:
        yield "## Other figures"
        yield "Geometric means and ranges. The report has each case, and how it was measured."
        yield grid(["Work", "Figure", "Value", "Machine"], lines)


def _losses(shown: Shown) -> Iterator[str]:
    yield "## Losses"
    if not (lines := [[table.title, *loss] for table, each in shown for loss in each.losses]):
        yield f"No case is under {LOSS}x the fastest peer."
        return
    yield f"Every case under {LOSS}x the fastest peer. A † marks a peer whose sums saturated."
    yield grid(["Work", "Case", "Pass", "Bevel", "Fastest peer", "Its time", "Ratio"], lines)


def _gaps(shown: Shown) -> Iterator[str]:
    if lines := [[table.title, *gap] for table, each in shown for gap in each.gaps]:
        yield "## Not measured"
        yield grid(["Work", "Case", "Pass", "Why"], lines)


def _cases(table: Table, rows: Sequence[Row]) -> str:
    if table.plot:
        return f"![{escape(table.title)}]({table.plot.name}.svg)"
    return markdown.cases(table, rows)


def _section(section: Section) -> Iterator[str]:
    family = section.family
    yield f"## {escape(family.title)}"
    yield f"`FAMILY={section.name}`. {inspect.cleandoc(family.about)}"
    yield escape("; ".join({f"{r.processor}, tier {r.tier}" for r in section.records.values()}))
    for table in family.tables:
        if not (passes := section.passes(table)):
            continue
        if len(family.tables) > 1:
            yield f"### {escape(table.title)}"
        yield inspect.cleandoc(table.about)
        yield markdown.summary(table.summary, {PASSES[key]: passes[key] for key in passes})
        if "listed" in passes and (table.peers or table.columns):
            yield _cases(table, passes["listed"])


def performance(sections: Sequence[Section], shown: Shown) -> str:
    blocks = [
        "# Performance",
        "A ratio above 1x means that Bevel is faster. [Method](#method) has the machines and the "
        "peers' versions.",
        "`make bench` writes this page, so change `bench/` and not the page. It also writes "
        f"`build/bench/{REPORT}`, which has every case, each peer's time, the shares of the "
        "machine's ceilings, and the accuracy and memory of whole models.",
        *_summary(shown),
        *_whole_models(sections, shown),
        *_key_figures(shown),
        *_losses(shown),
        *_gaps(shown),
        "## Method",
        _setting(shown),
        METHOD.strip(),
    ]
    return "\n\n".join(blocks) + "\n"


def report(sections: Sequence[Section]) -> str:
    blocks = [
        "# Every case",
        "A ratio above 1x means that Bevel is faster, unless its title says that it is of times. A "
        "figure with a range is a geometric mean. Single cases are on two threads, and the peers' "
        "times are in the unit of Bevel's.",
        *(block for section in sections if section.records for block in _section(section)),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _by_headline(shown: Shown) -> dict[str, Shown]:
    names = dict.fromkeys(table.headline for table, _ in shown if table.headline)
    return {name: [pair for pair in shown if pair[0].headline == name] for name in names}


def headlines(shown: Shown) -> str:
    """Each covers every listed case of its tables, so that none leaves its losses out."""
    lines = []
    for name, members in _by_headline([s for s in shown if "listed" in s[1].ratios]).items():
        ratios = Ratios.pooled([each.ratios["listed"] for _, each in members])
        peers = _libraries(table for table, _ in members)
        lines.append([name, times(ratios.mean), peers, str(ratios.cases), times(ratios.least)])
    return (
        grid(["Work", "Bevel's speed", "Over the fastest of", "Cases", "Worst case"], lines)
        + "\n\nGeometric means on two threads. [Performance](docs/performance.md) has the "
        "machines, the method, int8's errors, single operators and every loss."
    )


def _panels(shown: Shown) -> list[charts.Panel]:
    charted = _by_headline([(table, each) for table, each in shown if table.charted and each.rows])
    return [
        charts.Panel(name, members[0][0].peers, [row for _, each in members for row in each.rows])
        for name, members in charted.items()
    ]


def between_markers(text: str, new: str) -> str:
    marked = f"{re.escape(BEGIN)}.*?{re.escape(END)}"
    result, count = re.subn(marked, lambda _: f"{BEGIN}\n\n{new}\n\n{END}", text, flags=re.S)
    if count != 1:
        raise ValueError(f"the README needs one {BEGIN} with {END} after it")
    return result


def write(sections: Sequence[Section], root: Path, reports: Path) -> None:
    kept = figures.load(root / FIGURES)
    for section in sections:
        kept |= figures.of_family(section.family, section.records)
    tables = [table for section in sections for table in section.family.tables]
    shown = [(table, kept[table.title]) for table in tables if table.title in kept]
    docs, readme = root / "docs", root / "README.md"
    readme.write_text(between_markers(readme.read_text(), headlines(shown)))
    figures.save(root / FIGURES, {table.title: each for table, each in shown})
    (docs / "performance.md").write_text(performance(sections, shown))
    charts.save(docs / CHART, charts.beside_peers, _panels(shown))
    (reports / REPORT).write_text(report(sections))
    for section in sections:
        for table in section.family.tables:
            if table.plot and (rows := section.passes(table).get("listed")):
                charts.save(reports / f"{table.plot.name}.svg", table.plot.draw, rows)
