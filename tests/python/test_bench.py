"""The benchmark's page from made-up records, its cases and its workers. No speed is checked."""

import re
import sys
import time
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench import harness, int8_networks, markdown, page
from bench.harness import Prepared, Race, Result, largest_difference
from bench.plan import Family, Plan
from bench.records import Record, record_path
from bench.tables import Row, Table, figure, over

ODD_TEXT = r"a|b <i>*c*</i> $\d$ & _e_"
TABLE = Table(
    ODD_TEXT, peers=["slow", "fast"], beside=["other"], headline="Both", key_figures=[over("slow")]
)
SHOWN = Table("Shown", peers=["slow", "fast"], headline="Both", on_page=True, charted=True)
README = f"before\n{page.BEGIN}\nstale\n{page.END}\nafter\n"


def row(case, speedup, table=TABLE):
    speedups = {"slow": 4 * speedup, "fast": speedup, "other": 0.1}
    seconds = {"Bevel": 1e-6} | {name: 1e-6 * ratio for name, ratio in speedups.items()}
    return Row(table.title, case, seconds=seconds, speedups=speedups)


def render(root):
    family = Family("Made up", "About it.", [TABLE, SHOWN], None, passes=["listed", "fresh"])
    page.write(page.load({"made_up": family}, root), root, root)


def write(root, readme=README):
    for folder in "docs", "bench":
        (root / folder).mkdir()
    (root / page.FIGURES).write_text("{}")
    (root / "README.md").write_text(readme)
    failed = Row(TABLE.title, "broken", failures={"Bevel": "is\nwrong"})
    for key, seed, rows in [
        ("listed", None, [row("won", 2), row(ODD_TEXT, 0.5), failed, row(ODD_TEXT, 3, SHOWN)]),
        ("fresh", 1234, [row("level", 0.96), row("drawn", 0.94)]),
    ]:
        record = Record("CPU", "1 GiB", "avx2", {"torch": "9.9"}, seed, rows, finished=not seed)
        record.save(record_path(root, "made_up", key))
    render(root)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    write(root := tmp_path_factory.mktemp("page"))
    return root


def table_under(heading, root):
    """The cells of a section's rows, as Markdown shows them."""
    text = (root / "docs/performance.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    rows = [line for line in text.splitlines() if line.startswith("|")][2:]
    assert not re.search(r"(?<!\\)[<*_$&]", "".join(rows))
    cells = [re.split(r"(?<!\\)\|", line)[1:-1] for line in rows]
    return [[re.sub(r"\\(.)", r"\1", cell.strip()) for cell in line] for line in cells]


def test_the_losses_of_every_pass_are_listed(written):
    assert table_under("Losses", written) == [
        [ODD_TEXT, ODD_TEXT, "Two threads", "1.00 µs", "fast", "0.500", "0.50x"],
        [ODD_TEXT, "drawn", "Fresh shapes", "1.00 µs", "fast", "0.940", "0.94x"],
    ]


def test_the_summary_is_against_the_fastest_peer(written):
    assert table_under("Summary", written) == [
        [ODD_TEXT, "1.00x (0.50x)", "-", "0.95x (0.94x)", "-", "2 of 4", "slow, fast", "A"],
        ["Shown", "3.00x", "-", "-", "-", "0 of 1", "slow, fast", "A"],
    ]
    assert "fresh shapes: 1234." in (written / "docs/performance.md").read_text()


def test_failures_and_unfinished_passes_are_listed(written):
    assert [cells[1:] for cells in table_under("Not measured", written)] == [
        ["broken", "Two threads", "Bevel: is wrong"],
        *[["-", "Fresh shapes", "This pass did not finish"]] * 2,
    ]


def test_single_cases_go_to_the_report_and_only_if_asked_to_the_page(written):
    assert table_under("Whole models", written) == [[ODD_TEXT, "1.00", "12.0", "3.00", "3.00x"]]
    assert "| won |" in (written / page.REPORT).read_text()
    assert "| won |" not in (written / "docs/performance.md").read_text()


def test_a_key_figure_covers_the_listed_cases(written):
    expected = [ODD_TEXT, "vs slow", "4.00x (2.00x to 8.00x)", "A"]
    assert table_under("Other figures", written) == [expected]


def test_the_chart_keeps_text_as_text(written):
    texts = ElementTree.parse(written / "docs/speed.svg").findall(".//{*}text")
    assert ODD_TEXT in [text.text for text in texts]


def test_only_what_is_between_the_markers_changes(written):
    readme = (written / "README.md").read_text()
    assert readme.startswith(f"before\n{page.BEGIN}")
    assert readme.endswith(f"{page.END}\nafter\n")
    assert "stale" not in readme


def test_a_headline_covers_every_case_of_its_tables(written):
    mean = (2 * 0.5 * 3) ** (1 / 3)
    assert f"| Both | {mean:.2f}x | slow, fast | 3 | 0.50x |" in (written / "README.md").read_text()


def test_errors_have_a_grid_of_their_own_without_empty_columns():
    table = replace(TABLE, errors=[figure(name, name) for name in ("Bevel", "slow", "fast")])
    measured = replace(row("case", 2), figures={"Bevel": 0.1, "fast": 0.2})
    times, errors = markdown.cases(table, [measured]).split("\n\n")
    assert times.endswith("| case | 1.00 | 8.00 | 2.00 | 0.100 | 2.00x |")
    assert errors == "| Error | Bevel | fast |\n| --- | --- | --- |\n| case | 0.100 | 0.200 |"


def test_writing_again_without_the_records_changes_nothing(written, tmp_path):
    write(tmp_path, (written / "README.md").read_text())
    for key in "listed", "fresh":
        record_path(tmp_path, "made_up", key).unlink()
    render(tmp_path)
    for name in "README.md", "docs/performance.md", "docs/speed.svg":
        assert (tmp_path / name).read_bytes() == (written / name).read_bytes()


def test_the_readme_has_the_markers_that_it_needs(root):
    assert "made up" in page.between_markers((root / "README.md").read_text(), "made up")
    with pytest.raises(ValueError, match="README needs"):
        page.between_markers("no markers", "")


def test_a_wrong_output_gives_no_speed():
    result = Result({"Bevel": np.ones(2), "fast": np.zeros(2)}, {"Bevel": [1], "fast": [2]})
    assert result.row(TABLE, "case").speedups == {"fast": 2}
    result.compare(["fast"], largest_difference, 0.5)
    assert not result.row(TABLE, "case").speedups


def contend(case, threads):
    time.sleep(case)
    return Prepared(float)


def test_a_dead_or_silent_contender_loses_one_case_and_the_cause_is_named(monkeypatch):
    with Race({"peer": contend}, threads=1, rounds=1) as race:
        result = Result()
        race._ask("peer", "prepare", 0, result)
        worker = race._workers["peer"].process
        worker.kill()
        worker.join()
        race._ask("peer", "time", 0.001, result)
        assert result.failures == {"peer": "crashed with status -9"}
        assert race._workers["peer"].process is worker
        assert "peer" in race.run(0).rounds
        monkeypatch.setattr(harness, "_HUNG_SECONDS", 0.1)
        assert race.run(60).failures == {"peer": "gave no answer in 0.1 s"}


def test_a_seed_decides_the_fresh_cases(tmp_path):
    def cases(**options):
        return Plan(tmp_path, **options).cases(TABLE, [2], lambda dice: [dice.odd(1, 10**9)])

    assert cases() == [2]
    assert cases(seed=0) == cases(seed=0) != cases(seed=1)
    assert cases(seed=0, only="no such case") == []


def test_a_peer_that_is_not_installed_is_left_out_with_the_reason(monkeypatch):
    absent = replace(int8_networks.ENGINES["llama.cpp"], packages=["numpy", "no-such-package"])
    monkeypatch.setitem(int8_networks.ENGINES, "llama.cpp", absent)
    with pytest.raises(ModuleNotFoundError, match="no-such-package is not installed"):
        int8_networks._on_peer("llama.cpp", int8_networks.MORE_CASES[0], 1)
