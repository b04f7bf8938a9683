"""Random numbers beside torch's and NumPy's CPU generators.

The generators differ, so the outputs are compared by their means and deviations.
"""

import math
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import bevel
from bench import machine
from bench.harness import Prepared, Race, Result, print_header, print_row, three_digits

PACKAGES = ["torch", "numpy"]
SIZES = [16, 1 << 10, 1 << 16, 1 << 18, 4 << 20]
P = 0.25


@dataclass(frozen=True)
class Draw:
    kind: str
    size: int


def _bevel(size: int) -> dict[str, Callable[[], Any]]:
    g, x = bevel.random.Generator(0), np.ones(size, np.float32)
    out, integers = np.empty_like(x), np.empty(size, np.int64)
    return {
        "uniform": lambda: g.rand(out=out),
        "normal": lambda: g.randn(out=out),
        "Bernoulli": lambda: g.bernoulli(P, out=out),
        "dropout": lambda: g.dropout(x, P, out=out)[0],
        "integers": lambda: g.randint(0, 1000, out=integers),
    }


def _torch(size: int) -> dict[str, Callable[[], Any]]:
    import torch

    x = torch.ones(size)
    out, integers = torch.empty_like(x), torch.empty(size, dtype=torch.int64)
    return {
        "uniform": out.uniform_,
        "normal": out.normal_,
        "Bernoulli": lambda: out.bernoulli_(P),
        "dropout": lambda: torch.native_dropout(x, P, True)[0],  # faster than F.dropout
        "integers": lambda: integers.random_(0, 1000),
    }


def _numpy(size: int) -> dict[str, Callable[[], Any]]:
    g, x = np.random.Generator(np.random.SFC64(0)), np.ones(size, np.float32)
    out = np.empty_like(x)

    def dropout() -> Any:
        mask = g.random(dtype=np.float32, out=out) >= P
        return np.multiply(np.multiply(x, mask, out=out), 1 / (1 - P), out=out)

    return {
        "uniform": lambda: g.random(dtype=np.float32, out=out),
        "normal": lambda: g.standard_normal(dtype=np.float32, out=out),
        "Bernoulli": lambda: np.less(g.random(dtype=np.float32, out=out), P, out=out),
        "dropout": dropout,
        "integers": lambda: g.integers(0, 1000, size),
    }


CONTENDERS = {"Bevel": _bevel, "torch": _torch, "NumPy": _numpy}


def _prepare(name: str, case: Draw, threads: int) -> Prepared:
    bevel.set_num_threads(threads)
    if name == "torch":
        machine.limit_torch(threads)
    return Prepared(CONTENDERS[name](case.size)[case.kind])


def _require_agreement(result: Result, case: Draw) -> None:
    ours = result.outputs["Bevel"].astype(np.float64)
    bound = 8 * ours.std() / math.sqrt(case.size)
    for name, output in result.outputs.items():
        theirs = output.astype(np.float64)
        if max(abs(theirs.mean() - ours.mean()), abs(theirs.std() - ours.std())) > bound:
            raise SystemExit(f"Bevel and {name} disagree on {case}")


class _Plain:
    offset = 0


def _time_offset() -> None:
    print("\n### The offset\n\nNanoseconds, the least of five runs.")
    print_header("Object", "Read", "Set")
    for name, holder in [("Generator", bevel.random.Generator(0, 4000)), ("Plain", _Plain())]:
        times = [
            min(timeit.repeat(statement, globals={"g": holder}, number=10**6)) * 1e3
            for statement in ("g.offset", "g.offset = 4000")
        ]
        print_row(name, *map(three_digits, times))


def run(thread_counts: Sequence[int], only: str) -> None:
    for threads in thread_counts:
        print(f"\n### {threads} thread(s)\n\nMicroseconds a call.")
        print_header("Draw", "Values", *CONTENDERS, "vs torch", "vs NumPy")
        with Race({name: partial(_prepare, name) for name in CONTENDERS}, threads) as race:
            for case in [Draw(kind, size) for kind in _numpy(0) for size in SIZES]:
                if only not in f"{case.kind} {case.size}":
                    continue
                result = race.run(case)
                _require_agreement(result, case)
                print_row(
                    case.kind,
                    f"{case.size:,}",
                    *(three_digits(result.seconds(name) * 1e6) for name in CONTENDERS),
                    *(three_digits(result.speedup("Bevel", [peer])) for peer in ("torch", "NumPy")),
                )
    _time_offset()
