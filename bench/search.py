"""The best 10 of a million rows, by inner product. The peer is faiss's exact index for the same row
type: `IndexFlatIP` for float32, and otherwise `IndexScalarQuantizer`. Its 8 and 4 bits have a range
for each column where Bevel's have one for each row, so there the scores differ by rounding. faiss
has no 2-bit rows, and gives a single query one thread. Such a query only streams the table, so its
ratio cannot exceed the memory's bandwidth over what that one thread reads.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from math import nan
from typing import Any

import bevel
from bench.harness import Prepared, Values, relative_error
from bench.plan import Dice, Family, Plan
from bench.tables import Measure, Row, Table, over, three_digits

K = 10
QUANTIZERS = {"float16": "QT_fp16", "bfloat16": "QT_bf16", "int8": "QT_8bit", "int4": "QT_4bit"}
BOUNDS = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 1e-2, "int8": 2e-2, "int4": 0.25}


def _has_one_query(row: Row) -> bool:
    return row.case.endswith(" 1 query")


BANDWIDTH = Measure(
    "Bevel's GB/s",
    lambda row: row.figures["bytes"] / row.seconds["Bevel"] / 1e9 if row.seconds else nan,
    three_digits,
)
TABLE = Table(
    "Exact search",
    peers=["faiss"],
    unit="ms",
    columns=[BANDWIDTH],
    key_figures=[
        BANDWIDTH.where("one query", _has_one_query),
        over("faiss").where("one query", _has_one_query),
        over("faiss").where("64 queries", lambda row: not _has_one_query(row)),
    ],
)


@dataclass(frozen=True)
class Case:
    group: str  # the row type
    dim: int
    queries: int
    rows: int = 1_000_000

    def __str__(self) -> str:
        return (
            f"{self.rows:,} x {self.dim}, {self.queries} quer{'y' if self.queries == 1 else 'ies'}"
        )


LISTED = [Case(dtype, dim, count) for dim in (64, 128) for dtype in BOUNDS for count in (1, 64)]


def draw(dice: Dice) -> Iterator[Case]:
    for dtype in BOUNDS:
        yield Case(dtype, dice.size(16, 300), dice.size(1, 100), dice.odd(20_000, 500_000))


@functools.lru_cache(2)
def _normal(rows: int, dim: int, seed: int) -> Values:
    values: Values = bevel.embedding.Table.random(rows, dim, seed=seed).rows
    return values


def ours(case: Case, threads: int) -> Prepared:
    bevel.set_num_threads(threads)
    table = bevel.embedding.Table(_normal(case.rows, case.dim, 0), case.group)
    queries = _normal(case.queries, case.dim, 1)
    return Prepared(lambda: bevel.embedding.search(table, queries, K)[0], tables=[table.rows])


@functools.lru_cache(1)
def _index(dtype: str, rows: int, dim: int) -> Any:
    import faiss

    values = _normal(rows, dim, 0)
    index: Any = faiss.IndexFlatIP(dim)
    if dtype in QUANTIZERS:
        kind = getattr(faiss.ScalarQuantizer, QUANTIZERS[dtype])
        index = faiss.IndexScalarQuantizer(dim, kind, faiss.METRIC_INNER_PRODUCT)
        index.train(values[:100_000])
    index.add(values)
    return index


def theirs(case: Case, threads: int) -> Prepared:
    import faiss

    faiss.omp_set_num_threads(threads)
    index, queries = _index(case.group, case.rows, case.dim), _normal(case.queries, case.dim, 1)
    return Prepared(lambda: index.search(queries, K)[0])


def run(plan: Plan) -> Iterator[Row]:
    with plan.race({"Bevel": ours, "faiss": theirs}, rounds=7, slow=["faiss"]) as race:
        for case in plan.cases(TABLE, LISTED, draw):
            result = race.run(case)
            result.compare(["faiss"], relative_error, BOUNDS[case.group])
            row_bytes = bevel.embedding.Table.random(1, case.dim, case.group, seed=0).rows.nbytes
            yield result.row(TABLE, case, bytes=case.rows * row_bytes)


FAMILY = Family(
    "Search", __doc__, [TABLE], run, ["faiss-cpu"], preload=[], passes=["listed", "serial", "fresh"]
)
