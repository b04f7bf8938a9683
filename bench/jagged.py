"""Jagged operators beside FBGEMM, TorchRec, torch and NumPy."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import bevel
from bench import machine
from bench.harness import (
    Prepared,
    Race,
    Result,
    Values,
    print_header,
    print_row,
    relative_error,
    summarise,
    three_digits,
)
from bevel import jagged

PACKAGES = ["torch", "fbgemm-gpu-cpu", "torchrec", "numpy"]
PLOT = Path("build/jagged_skew.svg")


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
    share: float = 0  # of the values that one giant holds

    def lengths(self) -> Values:
        random = np.random.default_rng(0)
        if self.shape == "random":
            return np.bincount(
                random.integers(self.segments, size=self.values), minlength=self.segments
            )
        weights = np.ones(self.segments)
        if self.shape == "Zipf":
            weights = random.permutation(1 / np.arange(1, self.segments + 1))
        elif self.shape == "giant":
            weights *= (1 - self.share) / self.segments
            weights[self.segments // 3] += self.share
        ends = np.rint(np.cumsum(weights) / weights.sum() * self.values).astype(np.int64)
        return np.asarray(np.diff(ends, prepend=0))


def _summer(name: str, case: Sum, threads: int) -> Prepared:
    import torch

    fbgemm = _fbgemm(threads)
    # Quarters, so that even a peer that sums in float32 from end to end is exact.
    values = torch.from_numpy(np.random.default_rng(0).integers(-4, 5, case.values, np.int8)) / 4
    offsets = torch.from_numpy(jagged.lengths_to_offsets(case.lengths(), "int32"))
    array, filled = values.numpy(), np.flatnonzero(case.lengths())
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


SUM_PEERS = ["FBGEMM", "segment_reduce", "reduceat"]


def _require_agreement(result: Result, case: object) -> None:
    ours = result.outputs["Bevel"]
    for name, output in result.outputs.items():
        if name != "torch.sum" and not (
            np.array_equal(output, ours) or relative_error(ours, output) < 1e-5
        ):
            raise SystemExit(f"Bevel and {name} disagree on {case}")


def _race_sums(race: Race, threads: int) -> None:
    names = ["Bevel", *SUM_PEERS, "torch.sum"]
    print(f"\n### Segment sum of float32, {threads} thread(s)\n\nMilliseconds a call.")
    print_header("Values", "Segments", "Lengths", *names, "vs fastest", "time / torch.sum")
    for values, averages in [(4 << 20, (1024, 4)), (64 << 20, (1024, 64))]:
        cases = [Sum(values, 1, "equal"), Sum(values, 3, "Zipf")]
        for average in averages:
            cases += [
                Sum(values, values // average, shape, 1)
                for shape in ("equal", "random", "Zipf", "giant")
            ]
        for case in cases:
            result = race.run(case)
            _require_agreement(result, case)
            print_row(
                f"{values >> 20} Mi",
                f"{case.segments:,}",
                case.shape,
                *(three_digits(result.seconds(name) * 1e3) for name in names),
                three_digits(result.speedup("Bevel", SUM_PEERS)),
                f"{1 / result.speedup('Bevel', ['torch.sum']):.2f}",
            )


def _plot_skew(race: Race, threads: int) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    shares = [0, 0.2, 0.4, 0.6, 0.8, 1]
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    for axes, segments in zip(figure.subplots(1, 2, sharey=True), (4096, 1 << 20), strict=True):
        results = [race.run(Sum(4 << 20, segments, "giant", share)) for share in shares]
        for name in ["Bevel", *SUM_PEERS]:
            axes.plot(
                [100 * s for s in shares],
                [r.seconds(name) * 1e3 for r in results],
                "o-",
                label=name,
            )
        axes.set(
            title=f"{segments:,} segments", xlabel="% of the values in one segment", yscale="log"
        )
    figure.axes[0].set(ylabel=f"ms for 4 Mi values, {threads} thread(s)")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(PLOT, metadata={"Date": None, "Creator": None})
    print(f"\nTime against skew is plotted in {PLOT}.")


def _length_per_key(ours: bool, keys: int, threads: int) -> Prepared:
    """From a batch's parts to the list, as a request needs it."""
    import torch
    from torchrec import KeyedJaggedTensor

    _fbgemm(threads)
    torch.manual_seed(0)
    strides, names = torch.randint(1, 512, (keys,)).tolist(), [f"f{i}" for i in range(keys)]
    lengths = torch.randint(0, 4, (sum(strides),), dtype=torch.int32)
    values, per_rank = torch.zeros(int(lengths.sum()), dtype=torch.int64), [[s] for s in strides]
    if ours:
        return Prepared(
            lambda: jagged.KeyedJagged(names, values, lengths, None, strides).length_per_key
        )
    return Prepared(
        lambda: KeyedJaggedTensor(
            names, values, lengths=lengths, stride_per_key_per_rank=per_rank
        ).length_per_key()
    )


def _race_length_per_key(threads: int) -> None:
    print(f"\n### length_per_key with variable batches, {threads} thread(s)")
    print("\nMicroseconds to build a batch and get the list, with 1 to 511 samples a key.")
    print_header("Keys", "Bevel", "TorchRec", "Speed-up")
    contenders = {
        "Bevel": partial(_length_per_key, True),
        "TorchRec": partial(_length_per_key, False),
    }
    with Race(contenders, threads) as race:
        for keys in (1, 10, 100, 1000, 10_000):
            result = race.run(keys)
            _require_agreement(result, keys)
            times = (three_digits(result.seconds(name) * 1e6) for name in contenders)
            print_row(f"{keys:,}", *times, three_digits(result.speedup("Bevel", ["TorchRec"])))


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


def _operator(ours: bool, case: tuple[str, int, int], threads: int) -> Prepared:
    import torch

    fbgemm, (name, keys, samples) = _fbgemm(threads), case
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
    inputs = [{f"{m}.{k}": 32 for k in range(keys // 2)} for m in range(2)]
    groups = [[f"{k % 2}.{k // 2}" for k in by_key.tolist()[g::2]] for g in range(2)]
    pooled = [torch.rand(samples, 32 * (keys // 2)) for _ in inputs]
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
    return Prepared(pairs[OPERATORS.index(name)][not ours])


def _race_operators(threads: int, names: Sequence[str]) -> None:
    print(f"\n### The other operators, {threads} thread(s)")
    print("\nBevel's microseconds / FBGEMM's, and the speed-up, by keys x samples.")
    print_header("Operator", *(f"{keys} x {samples}" for keys, samples in BATCHES))
    ratios = []
    with Race(
        {"Bevel": partial(_operator, True), "FBGEMM": partial(_operator, False)}, threads
    ) as race:
        for name in names:
            cells = []
            for batch in BATCHES:
                result = race.run((name, *batch))
                _require_agreement(result, (name, batch))
                ratios.append(result.speedup("Bevel", ["FBGEMM"]))
                times = " / ".join(
                    three_digits(result.seconds(n) * 1e6) for n in ("Bevel", "FBGEMM")
                )
                cells.append(f"{times}, {three_digits(ratios[-1])}x")
            print_row(name, *cells)
    summarise("Against FBGEMM", ratios)


def run(thread_counts: Sequence[int], only: str) -> None:
    for threads in thread_counts:
        if only in "segment sum":
            summers = {name: partial(_summer, name) for name in ["Bevel", *SUM_PEERS, "torch.sum"]}
            with Race(summers, threads, rounds=9, seconds_a_case=0.4) as race:
                _race_sums(race, threads)
                if threads == thread_counts[0]:
                    _plot_skew(race, threads)
        if only in "length_per_key":
            _race_length_per_key(threads)
        if names := [name for name in OPERATORS if only in f"other operators: {name}"]:
            _race_operators(threads, names)
