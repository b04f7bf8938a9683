"""On torch tensors, with all of Bevel's checks included."""

import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

import bevel
from bench import machine
from bench.harness import Prepared, Values, relative_error
from bench.plan import Dice, Family, Plan
from bench.tables import Plot, Row, Table, over, time_over
from bevel import jagged

TOLERANCE = 1e-5
SHAPES = ["equal", "random", "Zipf", "giant"]


def _fbgemm(threads: int) -> Any:
    import torch

    importlib.import_module("fbgemm_gpu")
    machine.limit_torch(threads)
    bevel.set_num_threads(threads)
    return torch.ops.fbgemm


@dataclass(frozen=True)
class Sum:
    values: int
    segments: int
    shape: str
    share: float = 1  # of the values that a giant holds

    def __str__(self) -> str:
        values = f"{self.values:,}" if self.values % (1 << 20) else f"{self.values >> 20} Mi"
        text = f"{values} values in {self.segments:,}, {self.shape}"
        return text + f" with {self.share:.0%}" * (self.share < 1)

    def lengths(self) -> Values:
        random = np.random.default_rng(0)
        if self.shape == "random":
            return random.multinomial(self.values, np.full(self.segments, 1 / self.segments))
        weights = np.ones(self.segments)
        if self.shape == "Zipf":
            weights = random.permutation(1 / np.arange(1, self.segments + 1))
        elif self.shape == "giant":
            weights *= (1 - self.share) / self.segments
            weights[self.segments // 3] += self.share
        ends = np.rint(np.cumsum(weights) / weights.sum() * self.values).astype(np.int64)
        return np.asarray(np.diff(ends, prepend=0))


def _listed_sums() -> Iterator[Sum]:
    for values, averages in [(4 << 20, (1024, 4)), (64 << 20, (1024, 64))]:
        yield from (Sum(values, 1, "equal"), Sum(values, 3, "Zipf"))
        yield from (Sum(values, values // mean, shape) for mean in averages for shape in SHAPES)


def _draw_sums(dice: Dice) -> Iterator[Sum]:
    for shape in SHAPES * 2:
        values = dice.odd(100, 8_000_000)
        yield Sum(values, values // dice.size(2, 3000) | 1, shape)


@functools.lru_cache(1)
def _quarters(count: int) -> Any:
    """Even a peer that sums in float32 from end to end sums these exactly."""
    import torch

    return torch.from_numpy(np.random.default_rng(0).integers(-4, 5, count, np.int8)) / 4


def _summer(name: str, case: Sum, threads: int) -> Prepared:
    import torch

    if name == "equal lengths":
        name, case = "Bevel", replace(case, shape="equal")
    fbgemm, values, lengths = _fbgemm(threads), _quarters(case.values), case.lengths()
    offsets = torch.from_numpy(jagged.lengths_to_offsets(lengths, "int32"))
    array, filled = values.numpy(), np.flatnonzero(lengths)
    starts = offsets.numpy()[filled].astype(np.intp)  # reduceat has no empty segments

    def with_empty(sums: Values) -> Values:
        return np.bincount(filled, sums, case.segments)

    return {
        "Bevel": Prepared(lambda: jagged.segment_sum(values, offsets)),
        "FBGEMM": Prepared(lambda: fbgemm.segment_sum_csr(1, offsets, values)),
        "segment_reduce": Prepared(lambda: torch.segment_reduce(values, "sum", offsets=offsets)),
        "reduceat": Prepared(lambda: np.add.reduceat(array, starts), with_empty),
        "torch.sum": Prepared(values.sum),
    }[name]


def _plot_skew(figure: Any, rows: Sequence[Row]) -> None:
    counts = sorted({row.figures["segments"] for row in rows})
    figure.set_size_inches(8, 3)
    panels = figure.subplots(1, len(counts), sharey=True, squeeze=False)[0]
    for axes, segments in zip(panels, counts, strict=True):
        shown = [row for row in rows if row.figures["segments"] == segments]
        for name in SKEW.contenders:
            milliseconds = [row.seconds.get(name, np.nan) * 1e3 for row in shown]
            axes.plot([100 * r.figures["share"] for r in shown], milliseconds, "o-", label=name)
        title = f"{segments:,.0f} segments"
        axes.set(title=title, xlabel="% of the values in one segment", yscale="log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    panels[0].set(ylabel="ms for 4 Mi values")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")


def _is_long(row: Row) -> bool:
    values, segments = row.figures.get("values", 0), row.figures.get("segments", 1)
    return values >= 4 << 20 and values / segments >= (64 if values >= 64 << 20 else 1024)


SUM_PEERS = ["FBGEMM", "segment_reduce", "reduceat"]
SUMS = Table(
    "Segment sum",
    """float32. "Random" drops each value into a random segment, and "giant" is one segment among
    empty ones. NumPy's `reduceat` has no empty segments, so it is given only the others. Beside the
    peers are a plain `torch.sum` of the values, and Bevel on as many segments of equal lengths.
    Those are the best case for both Bevel and FBGEMM, since no branch depends on a length. Long
    segments average 1,024 values or more of 4 Mi, or 64 of 64 Mi. With about four values a segment,
    the time follows the segments and not the memory.""",
    peers=SUM_PEERS,
    beside=["torch.sum", "equal lengths"],
    unit="ms",
    columns=[time_over("torch.sum"), time_over("equal lengths")],
    summary=[
        time_over("torch.sum").where("long segments", _is_long),
        time_over("equal lengths"),
        over(*SUM_PEERS).where(
            "four values a segment",
            lambda row: row.figures.get("values") == 4 * row.figures.get("segments", 0),
        ),
    ],
)
SKEW = Table(
    "Segment sum against skew", peers=SUM_PEERS, unit="ms", plot=Plot("jagged_skew", _plot_skew)
)
KEYS = Table(
    "length_per_key",
    "Building a batch and getting the list, with variable batches of 1 to 511 samples a key.",
    peers=["TorchRec"],
)
OTHERS = Table(
    "Other jagged operators",
    """Cases are keys x samples, with 0 to 19 ids each. The padding, index select and softmax cases
    are one key's rows of 64 floats. FBGEMM is told the size of its output, which Bevel works out.
    The peer for regrouping is `torch.cat`, which is far faster than FBGEMM's operator on a CPU. The
    smallest batches mostly time the making of torch tensors, and a permute makes two.""",
    peers=["FBGEMM"],
)


def _race_sums(plan: Plan) -> Iterator[Row]:
    shares = [0, 0.2, 0.4, 0.6, 0.8, 1]
    skewed = [Sum(4 << 20, count, "giant", share) for count in (4096, 1 << 20) for share in shares]
    listed = list(_listed_sums())
    sample = [*listed[:10:3], listed[-2]]  # 64 Mi values take long to make
    for table, cases in [
        (SUMS, plan.cases(SUMS, listed, _draw_sums, sample)),
        (SKEW, plan.cases(SKEW, skewed, sample=[])),
    ]:
        with plan.race({name: partial(_summer, name) for name in table.contenders}, 7) as race:
            for case in cases:
                result = race.run(case)
                result.compare(SUM_PEERS, relative_error, TOLERANCE)
                sizes = {"values": case.values, "segments": case.segments, "share": case.share}
                yield result.row(table, case, **sizes)


@dataclass(frozen=True)
class Keys:
    count: int

    def __str__(self) -> str:
        return f"{self.count:,} key{'s' * (self.count > 1)}"


def _length_per_key(ours: bool, case: Keys, threads: int) -> Prepared:
    """From a batch's parts to the list, as a request needs it."""
    import torch

    _fbgemm(threads)
    torch.manual_seed(0)
    keys = case.count
    strides, names = torch.randint(1, 512, (keys,)).tolist(), [f"f{i}" for i in range(keys)]
    lengths = torch.randint(0, 4, (sum(strides),), dtype=torch.int32)
    values, per_rank = torch.zeros(int(lengths.sum()), dtype=torch.int64), [[s] for s in strides]
    if ours:
        return Prepared(
            lambda: jagged.KeyedJagged(names, values, lengths, None, strides).length_per_key
        )
    from torchrec import KeyedJaggedTensor

    return Prepared(
        lambda: KeyedJaggedTensor(
            names, values, lengths=lengths, stride_per_key_per_rank=per_rank
        ).length_per_key()
    )


OPERATORS = [
    "lengths to offsets",
    "positions",
    "to padded dense",
    "from padded dense",
    "index select",
    "1-D permute",
    "2-D permute",
    "bucketize",
    "bounds check",
    "regroup",
    "softmax",
]
BATCHES = [(26, 64), (26, 2048), (100, 4096)]  # keys and samples, with 0 to 19 ids each


@dataclass(frozen=True)
class Batch:
    group: str  # one of OPERATORS
    keys: int
    samples: int

    def __str__(self) -> str:
        return f"{self.keys} x {self.samples}"


def _draw_batches(dice: Dice) -> Iterator[Batch]:
    for name in OPERATORS:
        for samples in (2, 31), (32, 3000):
            yield Batch(name, dice.odd(3, 100), dice.odd(*samples))


def _operator(ours: bool, case: Batch, threads: int) -> Prepared:
    import torch

    fbgemm, keys, samples = _fbgemm(threads), case.keys, case.samples
    torch.manual_seed(0)
    grid = torch.randint(0, 20, (keys, samples), dtype=torch.int32)
    lengths = grid.view(-1)
    offsets = fbgemm.asynchronous_complete_cumsum(lengths)
    total, rows = int(offsets[-1]), torch.full((keys,), 10**6)
    ids, blocks = torch.randint(10**6, (total,), dtype=torch.int32), (rows // 8).int()
    long_ids, warnings = ids.long(), torch.zeros(1, dtype=torch.int64)
    by_key, by_segment = torch.randperm(keys).int(), torch.randperm(len(lengths)).int()
    # One feature's embeddings, 64 wide.
    bounds, order = offsets[: samples + 1].long(), torch.randperm(samples)
    vectors, dense = torch.rand(int(bounds[-1]), 64), torch.rand(samples, 20, 64)
    inputs = [{str(k): 32 for k in range(m, keys, 2)} for m in range(2)]
    groups = [[str(k) for k in by_key.tolist()[g::2]] for g in range(2)]
    pooled = [torch.rand(samples, 32 * len(blocks)) for blocks in inputs]
    regroup = jagged.Regroup(inputs, groups)

    def regroup_by_cat() -> Any:
        """FBGEMM's own permute_multi_embedding is many times slower than this on a CPU."""
        parts = (block for matrix in pooled for block in torch.split(matrix, 32, 1))
        by_name = dict(zip((name for blocks in inputs for name in blocks), parts, strict=True))
        return [torch.cat([by_name[name] for name in group], 1) for group in groups]

    def check() -> Any:
        fbgemm.bounds_check_indices(rows, ids, offsets, 1, warnings)
        return warnings[0]

    pairs: list[tuple[Callable[[], Any], Callable[[], Any]]] = [
        (
            lambda: jagged.lengths_to_offsets(lengths),
            lambda: fbgemm.asynchronous_complete_cumsum(lengths),
        ),
        (
            lambda: jagged.segment_positions(offsets),
            partial(fbgemm.offsets_range, offsets[:-1], total),
        ),
        (
            lambda: jagged.to_padded_dense(vectors, bounds, 20),
            lambda: fbgemm.jagged_to_padded_dense(vectors, [bounds], [20]),
        ),
        (
            lambda: jagged.from_padded_dense(dense, bounds),
            lambda: fbgemm.dense_to_jagged(dense, [bounds], len(vectors))[0],
        ),
        (
            lambda: jagged.index_select(vectors, grid[0], order)[0],
            lambda: fbgemm.jagged_index_select(vectors, grid[0], order, len(vectors))[0],
        ),
        (
            lambda: jagged.index_select(long_ids, lengths, by_segment)[0],
            lambda: fbgemm.permute_1D_sparse_data(by_segment, lengths, long_ids, None, total)[1],
        ),
        (
            lambda: jagged.index_select(long_ids, grid, by_key)[0],
            lambda: fbgemm.permute_2D_sparse_data(by_key, grid, long_ids, None, total)[1],
        ),
        (
            lambda: jagged.block_bucketize(ids, grid, blocks, 8, inverse=True)[0],
            lambda: fbgemm.block_bucketize_sparse_features(lengths, ids, False, True, blocks, 8)[1],
        ),
        (lambda: jagged.check_bounds(ids, offsets, rows, repair=True), check),
        (lambda: regroup(pooled)[0], lambda: regroup_by_cat()[0]),
        (
            lambda: jagged.segment_softmax(vectors, bounds),
            lambda: fbgemm.jagged_softmax(vectors, bounds, 20)[0],
        ),
    ]
    return Prepared(pairs[OPERATORS.index(case.group)][not ours])


def _race_pairs(
    plan: Plan, table: Table, prepare: Callable[..., Prepared], cases: Sequence[Any]
) -> Iterator[Row]:
    with plan.race({name: partial(prepare, name == "Bevel") for name in table.contenders}) as race:
        for case in cases:
            result = race.run(case)
            result.compare(table.peers, relative_error, TOLERANCE)
            yield result.row(table, case)


def run(plan: Plan) -> Iterator[Row]:
    yield from _race_sums(plan)
    keys = [Keys(10**power) for power in range(5)]
    keys = plan.cases(KEYS, keys, lambda dice: [Keys(dice.odd(1, 10_000)) for _ in range(3)])
    yield from _race_pairs(plan, KEYS, _length_per_key, keys)
    batches = [Batch(name, *batch) for name in OPERATORS for batch in BATCHES]
    batches = plan.cases(OTHERS, batches, _draw_batches, sample=batches[::2])
    yield from _race_pairs(plan, OTHERS, _operator, batches)


FAMILY = Family(
    "Jagged operators",
    __doc__,
    [SUMS, SKEW, KEYS, OTHERS],
    run,
    ["torch", "fbgemm-gpu-cpu", "torchrec", "numpy"],
    preload=["fbgemm_gpu"],
)
