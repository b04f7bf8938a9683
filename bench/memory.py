"""Mapping 4 GiB and making it resident, but not releasing it, against one thread that writes a
byte to each base page. Contenders take turns in one process, each after an untimed run. Page faults
are noisy in a virtual machine, where any row can take several times as long from run to run.
"""

import mmap
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import bevel
from bench.harness import Result, Values
from bench.plan import Family, Plan
from bench.tables import Row, Table, figure

SIZE = 4 << 30
ROUNDS = 3
PEER = "a byte a page"
TABLE = Table(
    "Prefaulting",
    peers=[PEER],
    unit="ms",
    columns=[
        figure("resident", "Resident, by mincore", "{:.1%}".format),
        figure("huge", "On huge pages", "{:.1%}".format),
    ],
)


def touch_each_page() -> Values:
    mapping = mmap.mmap(-1, SIZE, mmap.MAP_PRIVATE)
    mapping.madvise(mmap.MADV_NOHUGEPAGE)
    array = np.frombuffer(mapping, np.uint8)
    array[:: mmap.PAGESIZE] = 0
    return array


def prefault(pages: str, threads: int) -> Values:
    bevel.set_num_threads(threads)
    array: Values = bevel.memory.empty(SIZE, "uint8", pages=pages)
    return array


def measure(allocate: Callable[[], Values]) -> tuple[float, bevel.memory.Report]:
    # A virtual machine's host takes back memory that lies free, and whoever uses it next pays.
    allocate()
    start = time.perf_counter()
    array = allocate()
    return time.perf_counter() - start, bevel.memory.report(array)


def run(plan: Plan) -> Iterator[Row]:
    if bevel.memory.available() < 1.1 * SIZE:
        raise MemoryError("this needs 4 GiB of free memory")
    ways: dict[str, Callable[[], Values]] = {
        f"{pages} pages, {threads} thread(s)": partial(prefault, pages, threads)
        for pages in ("base", "auto", "huge")
        for threads in dict.fromkeys([plan.threads, 1])
    }
    if not (cases := plan.cases(TABLE, list(ways))):
        return
    ways[PEER] = touch_each_page
    turns = [{n: measure(ways[n]) for n in [PEER, *cases]} for _ in range(plan.rounds or ROUNDS)]
    for case in cases:
        seconds, reports = zip(*(turn[case] for turn in turns), strict=True)
        result = Result(rounds={"Bevel": list(seconds), PEER: [turn[PEER][0] for turn in turns]})
        resident, huge = min(r.resident for r in reports), min(r.huge for r in reports)
        yield result.row(TABLE, case, resident=resident, huge=huge)


FAMILY = Family("Prefaulting", __doc__, [TABLE], run, passes=["listed"])
