"""Runs one family in one pass, in a process of its own, so that a crash loses nothing else."""

import importlib
import itertools
import multiprocessing
import os
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from unittest import mock

import bevel
from bench import machine, markdown
from bench.plan import OTHER_BUILD, PEER_CAPS, Family, Plan
from bench.records import Record
from bench.tables import Row, Table

FAMILIES = [
    "ceilings",
    "networks",
    "int8_networks",
    "int8_language",
    "compiled",
    "quantized",
    "quantized_conv",
    "quantized_operators",
    "quantized_models",
    "deform",
    "jagged",
    "sequences",
    "random",
    "embedding",
    "search",
    "torchrec_dropin",
    "torchrec_training",
    "model",
    "live",
    "recommenders",
    "memory",
    "examples",
]


def load_family(name: str) -> Family:
    family: Family = importlib.import_module(f"bench.{name}").FAMILY
    return family


def _printed(family: Family, plan: Plan, rows: Iterable[Row]) -> Iterator[Row]:
    tables = {table.title: table for table in family.tables}
    for title, of_table in itertools.groupby(rows, lambda row: row.table):
        table, seen = tables[title], []
        if plan.against and table.peers:
            table = Table(title, peers=[OTHER_BUILD], unit=table.unit)
        print(f"\n### {title}, {plan}\n\n{markdown.grid(markdown.case_titles(table))}")
        for row in of_table:
            print(markdown.line(markdown.case_cells(table, row)), flush=True)
            for name, reason in row.failures.items():
                print(f"{name} failed on {row.label}: {reason}", file=sys.stderr)
            seen.append(row)
            yield row
        if table.peers:
            heading = f"Geometric mean and range of {len(seen)}"
            print("\n" + markdown.summary([table.speedup, *table.summary], {heading: seen}))


def _measure(name: str, plan: Plan, path: Path | None) -> None:
    start, family = time.perf_counter(), load_family(name)
    multiprocessing.set_forkserver_preload(list(family.preload))
    versions = {name: machine.version(name) or "not installed" for name in family.packages}
    record = Record(machine.processor(), machine.memory(), bevel.info()["isa"], versions, plan.seed)
    print(f"\n## {name}\n\n{record.processor}, tier {record.tier}", end="")
    print("".join(f"; {package} {version}" for package, version in versions.items()), flush=True)
    try:
        for row in _printed(family, plan, family.run(plan)):
            record.rows.append(row)
        record.finished = True
    finally:
        record.seconds = time.perf_counter() - start
        if path:
            record.save(path)
    sys.exit(any("Bevel" in row.failures for row in record.rows))


def run(name: str, plan: Plan, path: Path | None = None) -> bool:
    """Whether it finished, with all of Bevel's outputs right. The record goes to ``path``."""
    # NumPy only checks outputs here, and its threads would spin into the timings.
    settings = {"OPENBLAS_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    if plan.isa:
        settings |= PEER_CAPS[plan.isa] | {"BEVEL_ISA": plan.isa}
    if path:
        path.unlink(missing_ok=True)
    process = multiprocessing.get_context("spawn").Process(target=_measure, args=(name, plan, path))
    with mock.patch.dict(os.environ, settings):  # libraries read these when they are loaded
        process.start()
    process.join()
    return process.exitcode == 0
