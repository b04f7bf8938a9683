"""An unchanged TorchRec model, and FBGEMM's operators, without and with bevel.torch.enable().

Both sides take turns in one process, so they share the model's memory and torch's threads.
"""

import itertools
import multiprocessing
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import bevel.torch
from bench import machine, torchrec_models
from bench.embedding import MLPERF_DIM
from bench.harness import Result, print_header, print_row, three_digits, time_block

PACKAGES = ["torch", "torchrec", "fbgemm-gpu-cpu"]

ROUNDS = {1: 120, 16: 30, 256: 20, 2048: 16}  # by samples: a small gain needs many to show
SIDES = ["FBGEMM", "Bevel"]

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
    counts = bevel.torch.stats().values()
    if any(count["fell_back"] for count in counts) or not any(count["served"] for count in counts):
        raise SystemExit(f"not everything was served: {bevel.torch.stats()}")
    if not all(map(torch.equal, *outputs)):
        raise SystemExit("Bevel and FBGEMM disagree")
    result, turns, sides = Result(), itertools.cycle(inputs), list(SIDES)
    for _ in range(rounds):
        sides.reverse()
        for side in sides:
            _switch_to(side)
            result.rounds.setdefault(side, []).append(time_block(lambda: call(next(turns)), block))
    return result


def _cells(result: Result) -> list[str]:
    times = [result.seconds(side) * 1e6 for side in SIDES]
    return [*map(three_digits, [*times, result.speedup("Bevel", ["FBGEMM"])])]


def _race_model(rounds_by_samples: dict[int, int]) -> None:
    model: Any = torchrec_models.quantize(torchrec_models.float_model())
    fresh = torchrec_models.fresh
    print_header(
        "Samples", "Model", "With Bevel", "Gain", "Rounds won", "Tables alone", "With Bevel", "Gain"
    )
    for count, rounds in rounds_by_samples.items():
        batches = torchrec_models.batches(count)
        whole = _race(lambda b: model(b[0], fresh(b[1])), batches, rounds, 0.04)
        tables = _race(lambda b: model.sparse_arch(fresh(b[1])), batches, 11, 0.02)
        won = sum(map(float.__lt__, whole.rounds["Bevel"], whole.rounds["FBGEMM"]))
        print_row(f"{count:,}", *_cells(whole), f"{won} of {rounds}", *_cells(tables))


def _operators(samples: int) -> Iterator[tuple[Any, ...]]:
    """Each one's name and arguments, on one of the model's batches."""
    batch = torchrec_models.batches(samples, most=1)[0][1]
    keys, ids, lengths, offsets = batch.keys(), batch.values(), batch.lengths(), batch.offsets()
    order = torch.arange(len(keys), dtype=torch.int32).flip(0)
    rows = torch.full((len(keys),), torchrec_models.ROW_CAP)
    key_offsets = torch.arange(len(keys) + 1)
    pooled, columns = torch.rand(samples, len(keys) * MLPERF_DIM), key_offsets * MLPERF_DIM
    plan = torch.ops.fbgemm.kt_regroup_arguments(
        pooled, [keys], [[MLPERF_DIM] * len(keys)], [keys[::2], keys[1::2]]
    )
    yield "asynchronous_complete_cumsum", lengths
    yield "segment_sum_csr", samples, key_offsets.int(), lengths
    yield "offsets_range", offsets[:-1], len(ids)
    yield "bounds_check_indices", rows, ids, offsets, 1, torch.zeros(1, dtype=torch.int64)
    yield "permute_1D_sparse_data", order, torch.tensor(batch.length_per_key()), ids
    yield "permute_2D_sparse_data", order, lengths.view(len(keys), -1), ids
    yield "block_bucketize_sparse_features", lengths, ids, False, False, rows.int() // 4, 4
    yield "jagged_to_padded_dense", torch.rand(len(ids), 16), [offsets], [8]
    yield "permute_pooled_embs", pooled, columns, order.long(), columns, order.long()
    yield "permute_multi_embedding", [pooled], *plan


def _race_operators() -> None:
    print_header("Operator", "1 sample", "With Bevel", "Gain", "2,048", "With Bevel", "Gain")
    for cases in zip(_operators(1), _operators(2048), strict=True):
        name = cases[0][0]
        call = partial(lambda op, arguments: op(*arguments), getattr(torch.ops.fbgemm, name))
        results = [_race(call, [case[1:]], 11, 0.012) for case in cases]
        print_row(f"`{name}`", *itertools.chain(*map(_cells, results)))


def _run_alone(race: Callable[[], None], threads: int, at_its_best: bool) -> None:
    warnings.simplefilter("ignore")
    bevel.set_num_threads(threads)
    (torchrec_models.import_torchrec if at_its_best else machine.limit_torch)(threads)
    with torch.inference_mode():
        race()


def run(thread_counts: Sequence[int], only: str) -> None:
    races: list[tuple[str, Callable[[], None], bool]] = [
        ("model, FBGEMM at its best", partial(_race_model, ROUNDS), True),
        ("model, FBGEMM as installed", partial(_race_model, {**ROUNDS, 256: 9, 2048: 5}), False),
        ("operators", _race_operators, True),
    ]
    for threads in thread_counts:
        for title, race, at_its_best in races:
            if only not in title:
                continue
            print(
                f"\n### TorchRec {title}, {threads} thread(s)\n\nMicroseconds a call.", flush=True
            )
            # FBGEMM settles on its kernels and threads once in a process.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                process.submit(_run_alone, race, threads, at_its_best).result()
