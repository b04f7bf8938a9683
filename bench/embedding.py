"""Embedding lookups and training beside torch and FBGEMM."""

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
from bevel.embedding import Collection, Table
from bevel.jagged import KeyedJagged

PACKAGES = ["torch", "fbgemm-gpu-cpu"]

TABLE_BYTES = 512 << 20
BAGS, BAG_LENGTH = 2048, 20
IDS_IN_ROTATION = 4 << 20  # so that no batch finds its rows still cached from its last turn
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


def _require_agreement(result: Result, case: object, bound: float) -> None:
    for name, output in result.outputs.items():
        if relative_error(result.outputs["Bevel"], output) > bound:
            raise SystemExit(f"Bevel and {name} disagree on {case}")


@dataclass(frozen=True)
class Bags:
    dtype: str
    dim: int
    ids: str


@functools.lru_cache(1)
def _one_table(name: str, dim: int, dtype: str) -> Any:
    import torch

    block = _block(dim, dtype, "torch")
    shape = TABLE_BYTES // block.shape[1], block.shape[1]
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
    table = _one_table(name, case.dim, case.dtype)
    shares = np.random.default_rng(0).random(
        IDS_IN_ROTATION // (BAGS * BAG_LENGTH) * BAGS * BAG_LENGTH
    )
    if case.ids == "Zipf":  # with an exponent of 1, and the popular rows scattered
        ids = (len(table) ** shares).astype(np.int64) * 2654435761 % len(table)
    else:
        ids = (len(table) * shares).astype(np.int64)
    batches = torch.from_numpy(ids).view(-1, BAGS * BAG_LENGTH).unbind()
    offsets = torch.arange(BAGS + 1) * BAG_LENGTH
    if name == "Bevel":
        run: Any = functools.partial(bevel.embedding.bag, table)
    elif case.dtype == "float32":
        run = functools.partial(torch.nn.functional.embedding_bag, weight=table, mode="sum")
    else:
        kind = "byte" if case.dtype == "int8" else "4bit"
        run = functools.partial(
            getattr(torch.ops.quantized, f"embedding_bag_{kind}_rowwise_offsets"), table
        )
    return Prepared(
        _rotate(functools.partial(run, offsets=offsets, include_last_offset=True), batches)
    )


def _race_bags(threads: int, only: str) -> None:
    names = ["Bevel", "torch", "torch on huge pages"]
    cases = itertools.product(["float32", "int8", "int4"], [32, 64, 128, 256], ["uniform", "Zipf"])
    wanted = [Bags(*case) for case in cases if only in "table {} {} {}".format(*case)]
    if not wanted:
        return
    print(f"\n### One table, {threads} thread(s)\n\nMillions of rows a second.")
    print_header("Type", "Width", "Ids", *names, "vs torch", "vs huge pages")
    ratios = {}
    with Race({name: functools.partial(_prepare_bags, name) for name in names}, threads, 9) as race:
        for case in wanted:
            result = race.run(case)
            _require_agreement(result, case, 0)
            ratios[case] = [result.speedup("Bevel", [peer]) for peer in names[1:]]
            rates = [BAGS * BAG_LENGTH / result.seconds(name) / 1e6 for name in names]
            print_row(case.dtype, str(case.dim), case.ids, *map(three_digits, rates + ratios[case]))
    summarise("Against torch", [pair[0] for pair in ratios.values()])
    summarise("int4 alone", [pair[0] for case, pair in ratios.items() if case.dtype == "int4"])
    summarise("Against torch on huge pages", [pair[1] for pair in ratios.values()])


@dataclass(frozen=True)
class Model:
    dtype: str
    samples: int
    optimizer: str = ""


def _mlperf_batches(torch: Any, samples: int) -> list[KeyedJagged]:
    random, keys = np.random.default_rng(0), [str(table) for table in range(len(ROWS))]
    lengths = torch.tensor(MLPERF_IDS, dtype=torch.int32).repeat_interleave(samples)
    limits = np.repeat(ROWS, np.multiply(MLPERF_IDS, samples))
    count = min(IDS_IN_ROTATION // len(limits), 4000)
    ids = torch.from_numpy(random.integers(limits, size=(count, len(limits)), dtype=np.int32))
    return [KeyedJagged(keys, values, lengths) for values in ids]


@functools.lru_cache(1)
def _bevel_model(dtype: str) -> Collection:
    tables = {
        str(i): _bevel_table(rows, MLPERF_DIM, dtype, "fbgemm") for i, rows in enumerate(ROWS)
    }
    return Collection(tables, {name: name for name in tables})


@functools.lru_cache(1)
def _fbgemm_model(dtype: str, optimizer: str) -> Any:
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
        tables = [table.rows for table in collection.tables.values()]
        optimizer: Any = case.optimizer and getattr(bevel.embedding, case.optimizer)(LEARNING_RATE)
        forward: Callable[[Any], Any] = collection
    else:
        model, tables = _fbgemm_model(case.dtype, case.optimizer)
        for state in model.split_optimizer_states() if case.optimizer else []:
            for tensor in state:
                tensor.zero_()
        index = torch.int64 if case.optimizer else torch.int32  # what each wants
        offsets = batches[0].offsets.to(index)
        batches = [batch.values.to(index) for batch in batches]
        forward = functools.partial(model, offsets=offsets)
    block = _block(MLPERF_DIM, case.dtype, "fbgemm")
    for rows in tables:
        _fill(rows.view(np.uint8), block)
    if not case.optimizer:
        return Prepared(_rotate(forward, batches))

    def step(batch: Any) -> Any:
        out = forward(batch)
        out.backward(grad) if name != "Bevel" else collection.step(batch, grad, optimizer)
        return out

    return Prepared(
        _rotate(step, batches), lambda before: (forward(batches[0]) - before).detach().numpy()
    )


def _race_models(title: str, cases: list[Model], threads: int, only: str) -> None:
    names = ["Bevel", "FBGEMM"]
    cases = [c for c in cases if only in f"{title} {c.dtype} {c.optimizer} {c.samples}"]
    if not cases:
        return
    print(f"\n### MLPerf {title}, {threads} thread(s)\n\nMicroseconds a call.")
    print_header("Type", "Samples", *names, "vs FBGEMM")
    ratios = []
    with Race(
        {name: functools.partial(_prepare_model, name) for name in names}, threads, 9
    ) as race:
        for case in cases:
            result = race.run(case)
            _require_agreement(
                result,
                case,
                {"float32": 1e-3, "float16": 0.1}[case.dtype] if case.optimizer else 1e-6,
            )
            ratios.append(result.speedup("Bevel", ["FBGEMM"]))
            times = [result.seconds(name) * 1e6 for name in names]
            label = f"{case.dtype} {case.optimizer}".strip()
            print_row(label, f"{case.samples:,}", *map(three_digits, [*times, ratios[-1]]))
    summarise("Against FBGEMM", ratios)


def run(thread_counts: Sequence[int], only: str) -> None:
    samples = [1, 64, 2048]
    lookups = [Model(dtype, n) for dtype in ("float32", "int8", "int4") for n in samples]
    trained = [("float32", "SGD"), ("float32", "RowwiseAdagrad"), ("float16", "RowwiseAdagrad")]
    steps = [Model(dtype, n, optimizer) for dtype, optimizer in trained for n in samples]
    for threads in thread_counts:
        _race_bags(threads, only)
        _race_models("lookup", lookups, threads, only)
        _race_models("training", steps, threads, only)
