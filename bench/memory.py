"""Prefaulting 4 GiB, against one thread that writes a byte to each base page.

Each time covers mapping the memory and making it resident, but not releasing it. Contenders take
turns in one process, since none leaves a thread spinning for long.
"""

import mmap
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import bevel
from bench.harness import Values, print_header, print_row, three_digits

PACKAGES = ["numpy"]
SIZE = 4 << 30
ROUNDS = 3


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


def run(thread_counts: list[int], only: str) -> None:
    if bevel.memory.available() < 1.1 * SIZE:
        print("\nSkipped: this needs 4 GiB of free memory.")
        return
    baseline = ("a byte a page", 1)
    contenders: dict[tuple[str, int], Callable[[], Values]] = {baseline: touch_each_page}
    for pages in ("base", "auto", "huge"):
        for threads in thread_counts:
            if only in (label := f"Bevel, {pages} pages"):
                contenders[label, threads] = partial(prefault, pages, threads)
    rounds = [{key: measure(make) for key, make in contenders.items()} for _ in range(ROUNDS)]

    print_header("Method", "Threads", "ms", "Speed-up", "Resident", "On huge pages")
    for key in contenders:
        print_row(
            key[0],
            str(key[1]),
            three_digits(1e3 * statistics.median(turn[key][0] for turn in rounds)),
            f"{statistics.median(turn[baseline][0] / turn[key][0] for turn in rounds):.2f}x",
            f"{min(turn[key][1].resident for turn in rounds):.1%}",
            f"{min(turn[key][1].huge for turn in rounds):.1%}",
        )
