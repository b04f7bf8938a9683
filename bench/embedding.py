"""Ids rotate, up to 4 Mi of them, so that rows are cold. Both sides then wait for memory, so
Bevel's lead on wide rows comes from huge pages, and varies with whatever else uses the memory bus.
"""

import ctypes
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import bevel
from bench import machine, tables
from bench.harness import Prepared, Values, relative_error
from bench.plan import Dice, Family, Plan
from bench.tables import Measure, Row, over, three_digits
from bevel.embedding import Collection, Table
from bevel.jagged import KeyedJagged

DTYPES = ["float32", "int8", "int4"]
TABLE_BYTES, CACHED_BYTES = 512 << 20, [256 << 10, 4 << 20]
BAGS, BAG_LENGTH = 2048, 20
IDS_IN_ROTATION = 4 << 20  # so that no batch finds its rows still cached from its last turn
MOST_BATCHES = 4000
BLOCK_ROWS = 4099

# MLPerf DLRM-DCNv2: each table's rows, and the ids that a sample has of it.
MLPERF_ROWS = [
    40000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282, 10, 2209,
    11938, 155, 4, 976, 14, 40000000, 40000000, 40000000, 590152, 12973, 108, 36,
]  # fmt: skip
MLPERF_IDS = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
MLPERF_DIM, MLPERF_CAP = 128, 500_000
ROWS = [min(rows, MLPERF_CAP) for rows in MLPERF_ROWS]
LEARNING_RATE = 0.01

HUGE = "torch on huge pages"
ONE_TABLE = tables.Table(
    "Bags of one table",
    """A table of 512 MiB. A case gives the rows' type and width, and its bags x ids unless they are
    2,048 x 20. Zipf ids have an exponent of 1. torch has a table from its own allocator, and beside
    it one from `bevel.memory`, with huge pages. Its int4 operator is serial. The outputs are equal,
    bit for bit.""",
    peers=["torch"],
    beside=[HUGE],
    columns=[
        over(HUGE),
        Measure(
            "Bevel's million rows a second",
            lambda row: row.figures["ids"] / row.seconds["Bevel"] / 1e6 if row.seconds else np.nan,
            three_digits,
        ),
    ],
    summary=[*(over("torch").within(dtype, dtype) for dtype in DTYPES), over(HUGE)],
)
SERVED = tables.Table(
    "Bags under enable()",
    "torch's operator with and without `enable()`, on torch's own table of 512 MiB.",
    peers=["torch"],
)
CACHED = tables.Table(
    "Cached bags under enable()",
    "Likewise, on a table that stays in the cache, where fetching rows early gains nothing.",
    peers=["torch"],
)
LOOKUP = tables.Table(
    "MLPerf tables, lookup",
    """MLPerf DLRM's 26 tables: width 128, at most 500,000 rows a table, 214 uniform ids a sample,
    and float32 results. FBGEMM runs with its threads on and its bounds check off, while Bevel
    checks every id. As installed, FBGEMM's wheel misses the processor's features beside this torch
    and runs its reference kernels; the benchmark loads it so that it finds them.""",
    peers=["FBGEMM"],
)
TRAINING = tables.Table(
    "MLPerf tables, training",
    "A lookup and a fused optimizer step, on the same tables.",
    peers=["FBGEMM"],
)


def _block(dim: int, dtype: str, layout: str) -> Values:
    """Packed rows, which a large table repeats."""
    return np.asarray(Table.random(BLOCK_ROWS, dim, dtype, seed=0, layout=layout).to_packed())


def _fill(rows: Values, block: Values) -> Values:
    for start in range(0, len(rows), len(block)):
        rows[start : start + len(block)] = block[: len(rows) - start]
    return rows


def _bevel_table(count: int, dim: int, dtype: str, layout: str) -> Table:
    block = _block(dim, dtype, layout)
    rows = _fill(bevel.memory.empty((count, block.shape[1]), "uint8"), block)
    return Table.from_packed(rows, dim, dtype, layout, copy=False)


def _rotate(run: Callable[[Any], Any], batches: Sequence[Any]) -> Callable[[], Any]:
    turns = itertools.cycle(batches)
    return lambda: run(next(turns))


def _limit(threads: int) -> Any:
    # FBGEMM's lookup is serial without these.
    os.environ.update(FBGEMM_TBE_MAX_NUM_THREADS=str(threads), FBGEMM_TBE_MIN_TABLES_PER_THREAD="1")
    import torch

    machine.limit_torch(threads)
    bevel.set_num_threads(threads)
    return torch


@dataclass(frozen=True)
class Bags:
    group: str  # the rows' type
    dim: int
    ids: str = "uniform"
    bags: int = BAGS
    length: int = BAG_LENGTH
    padded: bool = False  # only float32 rows have a padding_idx
    table_bytes: int = TABLE_BYTES

    def __str__(self) -> str:
        usual = (self.bags, self.length) == (BAGS, BAG_LENGTH)
        text = f"{self.dim}, {self.ids}" + f", {self.bags:,} x {self.length} ids" * (not usual)
        text += f", {self.table_bytes >> 10:,} KiB" * (self.table_bytes != TABLE_BYTES)
        return text + ", padding_idx" * self.padded


def _draw_bags(dice: Dice) -> Iterator[Bags]:
    for dtype in DTYPES:
        for bags in (1, 15), (16, 255), (256, 3000):
            dim = dice.odd(8, 300) + (dtype == "int4")  # torch packs whole bytes
            ids = dice.choice(["uniform", "Zipf"])
            yield Bags(dtype, dim, ids, dice.odd(*bags), dice.odd(1, 60))


@functools.lru_cache(1)
def _one_table(name: str, dim: int, dtype: str, size: int) -> Any:
    import torch

    block = _block(dim, dtype, "torch")
    shape = size // block.shape[1], block.shape[1]
    if name == "Bevel":
        return _bevel_table(shape[0], dim, dtype, "torch")
    own = name == "torch"
    rows = (
        torch.empty(shape, dtype=torch.uint8)
        if own
        else torch.from_numpy(bevel.memory.empty(shape, "uint8"))
    )
    _fill(rows.numpy(), block)
    return rows.view(torch.float32) if dtype == "float32" else rows


def _prepare_bags(name: str, case: Bags, threads: int) -> Prepared:
    torch = _limit(threads)
    table, size = _one_table(name, case.dim, case.group, case.table_bytes), case.bags * case.length
    shares = np.random.default_rng(0).random((min(IDS_IN_ROTATION // size, MOST_BATCHES), size))
    if case.ids == "Zipf":  # with an exponent of 1, and the popular rows scattered
        ids = (len(table) ** shares).astype(np.int64) * 2654435761 % len(table)
    else:
        ids = (len(table) * shares).astype(np.int64)
    batches = torch.from_numpy(ids).unbind()
    offsets = torch.arange(case.bags + 1) * case.length
    if name == "Bevel":
        run: Any = functools.partial(bevel.embedding.bag, table)
    elif case.group == "float32":
        bag = torch.nn.functional.embedding_bag
        run = functools.partial(
            bag, weight=table, mode="sum", padding_idx=0 if case.padded else None
        )
    else:
        kind = "byte" if case.group == "int8" else "4bit"
        run = functools.partial(
            getattr(torch.ops.quantized, f"embedding_bag_{kind}_rowwise_offsets"), table
        )
    return Prepared(
        _rotate(functools.partial(run, offsets=offsets, include_last_offset=True), batches),
        tables=[np.asarray(table.rows if name == "Bevel" else table)],
    )


def _prepare_served(name: str, case: Bags, threads: int) -> Prepared:
    import bevel.torch

    if name == "Bevel":
        bevel.torch.enable()
    return _prepare_bags("torch", case, threads)


def _race_bags(
    plan: Plan, table: tables.Table, prepare: Callable[..., Prepared], cases: Sequence[Bags]
) -> Iterator[Row]:
    with plan.race({name: functools.partial(prepare, name) for name in table.contenders}) as race:
        for case in cases:
            result = race.run(case)
            result.compare(table.contenders, relative_error, 0 if table is ONE_TABLE else 1e-6)
            yield result.row(table, case, ids=case.bags * case.length)


@dataclass(frozen=True)
class Model:
    dtype: str
    samples: int
    optimizer: str = ""

    def __str__(self) -> str:
        kind = f"{self.dtype} {self.optimizer}".strip()
        return f"{kind}, {self.samples:,} sample{'s' * (self.samples > 1)}"


def _mlperf_batches(torch: Any, samples: int) -> list[KeyedJagged]:
    random, keys = np.random.default_rng(0), [str(table) for table in range(len(ROWS))]
    lengths = torch.tensor(MLPERF_IDS, dtype=torch.int32).repeat_interleave(samples)
    limits = np.repeat(ROWS, np.multiply(MLPERF_IDS, samples))
    count = min(IDS_IN_ROTATION // len(limits), MOST_BATCHES)
    ids = torch.from_numpy(random.integers(limits, size=(count, len(limits)), dtype=np.int32))
    return [KeyedJagged(keys, values, lengths) for values in ids]


@functools.lru_cache(1)
def _bevel_model(dtype: str) -> Collection:
    named = {str(i): _bevel_table(rows, MLPERF_DIM, dtype, "fbgemm") for i, rows in enumerate(ROWS)}
    return Collection(named, {name: name for name in named})


@functools.lru_cache(1)
def _fbgemm_model(dtype: str, optimizer: str) -> Any:
    import torch

    # Otherwise FBGEMM binds to a second, empty copy of cpuinfo, and runs its reference kernels.
    ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch.so"), ctypes.RTLD_GLOBAL)
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as inference
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
    from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import (
        BoundsCheckMode,
        EmbeddingLocation,
    )

    kind, host = SparseType[dtype.replace("float", "fp").upper()], EmbeddingLocation.HOST
    settings = {"output_dtype": SparseType.FP32, "bounds_check_mode": BoundsCheckMode.NONE}
    if optimizer:
        specs: Any = [(rows, MLPERF_DIM, host, training.ComputeDevice.CPU) for rows in ROWS]
        optimizers = {
            "SGD": EmbOptimType.EXACT_SGD,
            "RowwiseAdagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        }
        model = training.SplitTableBatchedEmbeddingBagsCodegen(
            specs,
            weights_precision=kind,
            optimizer=optimizers[optimizer],
            learning_rate=LEARNING_RATE,
            **settings,
        )
        weights = model.split_embedding_weights()
    else:
        specs = [("", rows, MLPERF_DIM, kind, host) for rows in ROWS]
        model = inference.IntNBitTableBatchedEmbeddingBagsCodegen(specs, device="cpu", **settings)
        model.initialize_weights()
        weights = [rows for rows, _ in model.split_embedding_weights(split_scale_shifts=False)]
    return model, [rows.numpy() for rows in weights]


def _prepare_model(name: str, case: Model, threads: int) -> Prepared:
    """A training case starts afresh, and gives how its first step changed that batch's lookup."""
    torch = _limit(threads)
    torch.set_grad_enabled(bool(case.optimizer))
    batches: list[Any] = _mlperf_batches(torch, case.samples)
    grad = torch.randn(
        case.samples, len(ROWS) * MLPERF_DIM, generator=torch.Generator().manual_seed(0)
    )
    if name == "Bevel":
        collection = _bevel_model(case.dtype)
        weights = [table.rows for table in collection.tables.values()]
        optimizer: Any = case.optimizer and getattr(bevel.embedding, case.optimizer)(LEARNING_RATE)
        forward: Callable[[Any], Any] = collection
    else:
        model, weights = _fbgemm_model(case.dtype, case.optimizer)
        for state in model.split_optimizer_states() if case.optimizer else []:
            for tensor in state:
                tensor.zero_()
        index = torch.int64 if case.optimizer else torch.int32  # what each wants
        offsets = batches[0].offsets.to(index)
        batches = [batch.values.to(index) for batch in batches]
        forward = functools.partial(model, offsets=offsets)
    block = _block(MLPERF_DIM, case.dtype, "fbgemm")
    for rows in weights:
        _fill(rows.view(np.uint8), block)
    if not case.optimizer:
        return Prepared(_rotate(forward, batches), tables=weights)

    def step(batch: Any) -> Any:
        out = forward(batch)
        out.backward(grad) if name != "Bevel" else collection.step(batch, grad, optimizer)
        return out

    return Prepared(
        _rotate(step, batches),
        lambda before: (forward(batches[0]) - before).detach().numpy(),
        weights,
    )


def _race_models(plan: Plan) -> Iterator[Row]:
    trained = [("float32", "SGD"), ("float32", "RowwiseAdagrad"), ("float16", "RowwiseAdagrad")]

    def draw(kinds: Sequence[tuple[str, str]], dice: Dice) -> Iterator[Model]:
        for dtype, optimizer in kinds:
            yield from (Model(dtype, dice.odd(*n), optimizer) for n in [(2, 15), (16, 500)])

    contenders = {name: functools.partial(_prepare_model, name) for name in LOOKUP.contenders}
    with plan.race(contenders) as race:
        for table, kinds in (LOOKUP, [(dtype, "") for dtype in DTYPES]), (TRAINING, trained):
            listed = [Model(dtype, n, how) for dtype, how in kinds for n in (1, 64, 2048)]
            sample = listed[::4] if plan.isa else listed
            for case in plan.cases(table, listed, functools.partial(draw, kinds), sample):
                result = race.run(case)
                bound = {"float32": 1e-3, "float16": 0.1}[case.dtype] if case.optimizer else 1e-6
                result.compare(table.peers, relative_error, bound)
                yield result.row(table, case)


def run(plan: Plan) -> Iterator[Row]:
    """One thread takes every case, since that is how FBGEMM runs by default."""
    listed = [Bags(*c) for c in itertools.product(DTYPES, [32, 64, 128, 256], ["uniform", "Zipf"])]
    cases = plan.cases(ONE_TABLE, listed, _draw_bags, listed[::3] if plan.isa else listed)
    yield from _race_bags(plan, ONE_TABLE, _prepare_bags, cases)
    kinds = [("float32", True), *((dtype, False) for dtype in DTYPES)]
    served = [Bags(t, 64, bags=n, padded=padded) for t, padded in kinds for n in (16, BAGS)]
    yield from _race_bags(plan, SERVED, _prepare_served, plan.cases(SERVED, served, sample=[]))
    sizes = itertools.product(DTYPES, CACHED_BYTES, [1, BAG_LENGTH])
    cached = [Bags(t, 64, length=length, table_bytes=size) for t, size, length in sizes]
    yield from _race_bags(plan, CACHED, _prepare_served, plan.cases(CACHED, cached))
    yield from _race_models(plan)


FAMILY = Family(
    "Embeddings",
    __doc__,
    [ONE_TABLE, SERVED, CACHED, LOOKUP, TRAINING],
    run,
    ["torch", "fbgemm-gpu-cpu"],
)
