"""One thread scores requests without a pause, while another applies deltas of 100,000 rows, one
after the other. The model has 8 tables of 500,000 int8 rows of 64 values, of which one has an id
map, and a sample has 20 ids for each. Stretches with and without deltas alternate, and the figures
cover only the requests that overlap the applying. With two threads a request, the three threads
compete for two cores.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import bevel
from bench.harness import Values, in_new_process
from bench.plan import Family, Plan
from bench.tables import Row, Table, figure, times
from bevel.jagged import KeyedJagged

NAMES = [f"t{i}" for i in range(8)]
ROWS, DIM, DENSE, BAG = 500_000, 64, 13, 20
DELTAS, CHANGED, NEW = 40, 100_000, 1_000
SECONDS = 2  # of applying, for each case at most
TABLE = Table(
    "Scoring during a delta",
    columns=[
        figure("quiet", "99th percentile, ms"),
        figure("busy", "While applying, ms"),
        figure("ratio", "Ratio"),
        figure("apply", "One delta, ms"),
    ],
    key_figures=[
        figure("ratio", "99th percentile of latency, over that without deltas", times),
        figure("apply", f"A delta of {CHANGED:,} rows, ms"),
    ],
)


@dataclass(frozen=True)
class Case:
    samples: int
    tables: str

    def __str__(self) -> str:
        return f"batch {self.samples}, tables={self.tables}"


LISTED = [Case(samples, tables) for tables in ("copy", "map") for samples in (1, 16, 512)]


def write_files(folder: Path) -> None:
    """Version 0 is the model, and the others are its deltas."""
    folder.mkdir()
    random, randn = np.random.default_rng(0), bevel.random.Generator(0).randn
    tables = {n: bevel.embedding.Table.random(ROWS, DIM, "int8", seed=0, id=n) for n in NAMES}

    def layers(*widths: int) -> list[tuple[Values, None]]:
        return [(randn((n, k)) / k**0.5, None) for k, n in itertools.pairwise(widths)]

    bottom, top = layers(DENSE, 256, DIM), layers(DIM + 36, 512, 256, 1)
    features, maps = {name: name for name in NAMES}, {NAMES[0]: np.arange(ROWS)}
    bevel.model.save(folder / "0", tables, features, bottom, top, id_maps=maps)
    each = CHANGED // len(NAMES)
    values = bevel.embedding.Table.random(each, DIM, "int8", seed=1)
    for version in range(1, DELTAS + 1):
        rows = {name: (random.choice(ROWS, each, replace=False), values) for name in NAMES}
        new = ROWS + np.arange((version - 1) * NEW, version * NEW)
        rows[NAMES[0]][0][:NEW] = new
        ids = {NAMES[0]: bevel.model.IdMap(new, new)}
        bevel.live.save_delta(folder / str(version), folder / str(version - 1), rows, ids)


def latencies(score: Callable[[], object], is_over: Callable[[], bool]) -> list[float]:
    times = []
    while not is_over():
        start = time.perf_counter()
        score()
        times.append(time.perf_counter() - start)
    return times


def after(seconds: float) -> Callable[[], bool]:
    end = time.perf_counter() + seconds
    return lambda: time.perf_counter() > end


def measure(folder: Path, case: Case, threads: int) -> dict[str, float]:
    bevel.set_num_threads(threads)
    model, random = bevel.Model(folder / "0", case.tables), np.random.default_rng(1)
    dense, bags = random.random((case.samples, DENSE), np.float32), len(NAMES) * case.samples
    batches = [
        KeyedJagged(NAMES, random.integers(ROWS, size=bags * BAG), np.full(bags, BAG))
        for _ in range(8192 // case.samples)
    ]
    for batch in batches:
        model.score(dense, batch)
    rotation = itertools.cycle(batches)

    def score() -> object:
        return model.score(dense, next(rotation))

    quiet, busy, applying = list[float](), list[float](), list[float]()
    with ThreadPoolExecutor(1) as applier:
        while model.version < DELTAS and sum(applying) < SECONDS:
            start = time.perf_counter()
            delta = applier.submit(model.apply, folder / str(model.version + 1))
            busy += latencies(score, delta.done)
            delta.result()
            applying.append(time.perf_counter() - start)
            quiet += latencies(score, after(applying[-1]))
    without, during = (1e3 * float(np.quantile(times, 0.99)) for times in (quiet, busy))
    each = 1e3 * float(np.median(applying))
    return {"quiet": without, "busy": during, "ratio": during / without, "apply": each}


def run(plan: Plan) -> Iterator[Row]:
    folder, cases = plan.scratch / "live", plan.cases(TABLE, LISTED, sample=LISTED)
    if cases and not folder.exists():
        in_new_process(write_files, folder)
    for case in cases:
        figures = in_new_process(measure, folder, case, plan.threads)
        yield Row(TABLE.title, str(case), figures=figures)


FAMILY = Family("Live tables", __doc__, [TABLE], run, preload=[], passes=["listed", "serial"])
