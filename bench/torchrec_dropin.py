"""An unchanged TorchRec model, and FBGEMM's operators, with and without `bevel.torch.enable()`.
The model is MLPerf's DLRM-DCNv2, with int8 tables of at most 200,000 rows, torch's dynamic int8
layers, and 214 uniform ids a sample. The two sides take turns in one process, so they share the
model's memory and torch's threads. Their results are equal, bit for bit.
"""

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import bevel.torch
from bench import machine, torchrec_models
from bench.embedding import MLPERF_DIM
from bench.harness import Result, in_new_process, time_block
from bench.plan import Dice, Family, Plan
from bench.tables import Row, Table, figure, percent, times

ROUNDS = {1: 80, 16: 24, 256: 16, 2048: 10}  # by samples: a small gain needs many to show
SIDES = ["FBGEMM", "Bevel"]
NAMES = [
    "asynchronous_complete_cumsum",
    "segment_sum_csr",
    "offsets_range",
    "bounds_check_indices",
    "permute_1D_sparse_data",
    "permute_2D_sparse_data",
    "block_bucketize_sparse_features",
    "jagged_to_padded_dense",
    "permute_pooled_embs",
    "permute_multi_embedding",
]

_COLUMNS = [figure("won", "Rounds won", percent), figure("tables", "Tables alone", times)]
AT_BEST = Table(
    "TorchRec model, FBGEMM at its best",
    """FBGEMM has its threads on, and is loaded so that it finds the processor's features. "Tables
    alone" is the gain on the model's sparse part, with TorchRec's Python. The rest of the time is
    in torch's layers, which `enable()` leaves alone, and with one sample that is nearly all.""",
    peers=["FBGEMM"],
    columns=_COLUMNS,
)
AS_INSTALLED = Table(
    "TorchRec model, FBGEMM as installed",
    "FBGEMM's lookup is then serial, and runs its reference kernels.",
    peers=["FBGEMM"],
    columns=_COLUMNS,
)
OPERATORS = Table(
    "FBGEMM's operators under enable()",
    """On that model's batches. A tiny call pays for torch's C interface, and more where it passes
    through Python.""",
    peers=["FBGEMM"],
)


@dataclass(frozen=True)
class Case:
    samples: int
    group: str = ""  # the operator

    def __str__(self) -> str:
        return f"batch {self.samples:,}"


Call = Callable[[Any], Any]


def _switch_to(side: str) -> None:
    """With the same work for either, since the pause lets threads sleep and caches cool."""
    bevel.torch.disable()
    bevel.torch.enable()
    if side == "FBGEMM":
        bevel.torch.disable()


def _race(call: Call, inputs: Sequence[Any], rounds: int, block: float) -> Result:
    outputs = []
    for side in SIDES:
        _switch_to(side)
        bevel.torch.stats(reset=True)
        outputs.append([x for x in tree_leaves(call(inputs[0])) if x is not None])
    result, turns, sides = Result(), itertools.cycle(inputs), list(SIDES)
    counts = bevel.torch.stats().values()
    if any(count["fell_back"] for count in counts) or not any(count["served"] for count in counts):
        result.failures["Bevel"] = f"not everything was served: {bevel.torch.stats()}"
    elif not all(map(torch.equal, *outputs)):
        result.failures["Bevel"] = "its output differs from that of FBGEMM"
    for _ in range(rounds):
        sides.reverse()
        for side in sides:
            _switch_to(side)
            result.rounds.setdefault(side, []).append(time_block(lambda: call(next(turns)), block))
    return result


def _race_model(plan: Plan, table: Table, cases: Sequence[Case]) -> Iterator[Row]:
    model: Any = torchrec_models.quantize(torchrec_models.float_model())
    fresh = torchrec_models.fresh
    for case in cases:
        batches = torchrec_models.batches(case.samples)
        rounds = plan.rounds or ROUNDS[case.samples] // (1 if table is AT_BEST else 3)
        whole = _race(lambda b: model(b[0], fresh(b[1])), batches, rounds, 0.03)
        tables = _race(lambda b: model.sparse_arch(fresh(b[1])), batches, min(rounds, 9), 0.02)
        whole.failures |= tables.failures
        won = sum(map(float.__lt__, whole.rounds["Bevel"], whole.rounds["FBGEMM"]))
        yield whole.row(table, case, won=won / rounds, tables=tables.speedup("Bevel", ["FBGEMM"]))


def _arguments(samples: int) -> dict[str, tuple[Any, ...]]:
    """Those of each of ``NAMES``, on one of the model's batches."""
    batch = torchrec_models.batches(samples, most=1)[0][1]
    keys, ids, lengths, offsets = batch.keys(), batch.values(), batch.lengths(), batch.offsets()
    order = torch.arange(len(keys), dtype=torch.int32).flip(0)
    rows = torch.full((len(keys),), torchrec_models.ROW_CAP)
    key_offsets = torch.arange(len(keys) + 1)
    pooled, columns = torch.rand(samples, len(keys) * MLPERF_DIM), key_offsets * MLPERF_DIM
    plan = torch.ops.fbgemm.kt_regroup_arguments(
        pooled, [keys], [[MLPERF_DIM] * len(keys)], [keys[::2], keys[1::2]]
    )
    arguments = [
        (lengths,),
        (samples, key_offsets.int(), lengths),
        (offsets[:-1], len(ids)),
        (rows, ids, offsets, 1, torch.zeros(1, dtype=torch.int64)),
        (order, torch.tensor(batch.length_per_key()), ids),
        (order, lengths.view(len(keys), -1), ids),
        (lengths, ids, False, False, rows.int() // 4, 4),
        (torch.rand(len(ids), 16), [offsets], [8]),
        (pooled, columns, order.long(), columns, order.long()),
        ([pooled], *plan),
    ]
    return dict(zip(NAMES, arguments, strict=True))


def _race_operators(plan: Plan, table: Table, cases: Sequence[Case]) -> Iterator[Row]:
    arguments = {samples: _arguments(samples) for samples in {case.samples for case in cases}}
    for case in cases:
        call = partial(lambda op, values: op(*values), getattr(torch.ops.fbgemm, case.group))
        inputs = [arguments[case.samples][case.group]]
        yield _race(call, inputs, plan.rounds or 9, 0.008).row(table, case)


def _run_alone(plan: Plan, at_its_best: bool, cases: dict[str, list[Case]]) -> list[Row]:
    """FBGEMM settles on its kernels and threads once in a process."""
    warnings.simplefilter("ignore")
    bevel.set_num_threads(plan.threads)
    (torchrec_models.import_torchrec if at_its_best else machine.limit_torch)(plan.threads)
    rows: list[Row] = []
    with torch.inference_mode():
        for table in (table for table in FAMILY.tables if cases.get(table.title)):
            race = _race_operators if table is OPERATORS else _race_model
            rows += race(plan, table, cases[table.title])
    return rows


def _draw(dice: Dice) -> list[Case]:
    return [Case(dice.odd(2, 1000), name) for name in NAMES]


def run(plan: Plan) -> Iterator[Row]:
    batches = [Case(samples) for samples in ROUNDS]
    calls = [Case(samples, name) for name in NAMES for samples in (1, 2048)]
    best = {
        AT_BEST.title: plan.cases(AT_BEST, batches),
        OPERATORS.title: plan.cases(OPERATORS, calls, _draw),
    }
    if any(best.values()):
        yield from in_new_process(_run_alone, plan, True, best)
    if installed := plan.cases(AS_INSTALLED, batches):
        yield from in_new_process(_run_alone, plan, False, {AS_INSTALLED.title: installed})


FAMILY = Family(
    "Under TorchRec",
    __doc__,
    [AT_BEST, AS_INSTALLED, OPERATORS],
    run,
    ["torch", "torchrec", "fbgemm-gpu-cpu"],
    passes=["listed", "fresh"],
)
