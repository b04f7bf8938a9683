"""Draws are float32, or int64 for the integers, into an existing array, like an A100. The
generators differ, so outputs are compared by their mean and deviation. NumPy uses SFC64, its
fastest, on one thread. torch's dropout is `native_dropout`, which allocates its output. MKL's
Philox is not raced.

Up to the GPU's cap of 221,184 threads an element uses one word of a whole Philox block, so it costs
up to four times as much as in a large draw. A large normal draw is bound by arithmetic, more of it
for logarithms and sines than for Philox.
"""

import math
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import bevel
from bench import machine
from bench.harness import Prepared, Values
from bench.plan import Dice, Family, Plan
from bench.tables import Row, Table, figure, over

KINDS = ["uniform", "normal", "Bernoulli", "dropout", "integers"]
SIZES = [16, 1 << 10, 1 << 16, 1 << 18, 4 << 20]
P = 0.25


@dataclass(frozen=True)
class Draw:
    group: str  # one of KINDS
    size: int

    def __str__(self) -> str:
        return f"{self.size:,}"


def _draw_cases(dice: Dice) -> Iterator[Draw]:
    for kind in KINDS:
        for sizes in (17, 1000), (1000, 200_000), (200_000, 4_000_000):
            yield Draw(kind, dice.odd(*sizes))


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
    return {  # each in a lambda, like the others, since that takes 5% of a short draw
        "uniform": lambda: out.uniform_(),
        "normal": lambda: out.normal_(),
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
    return Prepared(CONTENDERS[name](case.size)[case.group])


LARGE = over("torch").where("4 Mi values", lambda row: row.figures.get("size") == SIZES[-1])
DRAWS = Table(
    "Random draws",
    peers=["torch", "NumPy"],
    columns=[over("torch")],
    summary=[LARGE.within(kind, kind) for kind in KINDS],
)
OFFSET = Table(
    "The offset",
    "Each time is the least of five runs.",
    columns=[figure("g.offset", "Read, ns"), figure("g.offset = 4000", "Set, ns")],
)


def _standard_errors(ours: Values, theirs: Values) -> float:
    """How far apart their means or their deviations are."""
    a, b = ours.astype(np.float64), theirs.astype(np.float64)
    apart = max(abs(a.mean() - b.mean()), abs(a.std() - b.std()))
    return float(apart and apart * math.sqrt(a.size) / max(a.std(), b.std()))


class _Plain:
    offset = 0


def _time_offset() -> Iterator[Row]:
    holders = {"Generator": bevel.random.Generator(0, 4000), "A plain attribute": _Plain()}
    for name, holder in holders.items():
        nanoseconds = {
            statement: min(timeit.repeat(statement, globals={"g": holder}, number=10**6)) * 1e3
            for statement in ("g.offset", "g.offset = 4000")
        }
        yield Row(OFFSET.title, name, figures=nanoseconds)


def run(plan: Plan) -> Iterator[Row]:
    listed = [Draw(kind, size) for kind in KINDS for size in SIZES]
    sample = [case for case in listed if case.size in SIZES[::2]]
    with plan.race({name: partial(_prepare, name) for name in CONTENDERS}) as race:
        for case in plan.cases(DRAWS, listed, _draw_cases, sample):
            result = race.run(case)
            result.compare(DRAWS.peers, _standard_errors, 8)
            yield result.row(DRAWS, case, size=case.size)
    if plan.wants(OFFSET):
        yield from _time_offset()


FAMILY = Family("Random numbers", __doc__, [DRAWS, OFFSET], run, ["torch", "numpy"])
