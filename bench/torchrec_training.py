"""Training under unchanged FBGEMM and TorchRec, with and without `bevel.torch.enable()`, on
MLPerf's tables in float32 with at most 200,000 rows, and 214 uniform ids a sample. "Odd widths"
gives those tables widths of 12 to 156. At its best, FBGEMM has its threads on, and is loaded so
that it finds the processor's features. Bevel runs over FBGEMM as installed.
"""

import functools
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from bench import machine, torchrec_models
from bench.embedding import MLPERF_DIM, MLPERF_ROWS
from bench.harness import Prepared, relative_error
from bench.plan import Dice, Family, Plan
from bench.tables import Row, Table, over

PEERS = ["FBGEMM at its best", "FBGEMM as installed"]
_RATIOS = list(map(over, PEERS))
MODULE = Table(
    "FBGEMM's training module under enable()",
    "A forward pass, and a backward pass with its update.",
    peers=PEERS,
    unit="ms",
    columns=_RATIOS,
    summary=_RATIOS,
)
STEP = Table(
    "A TorchRec training step under enable()",
    "MLPerf's DLRM-DCNv2 in DistributedModelParallel on one rank, with SGD for its dense layers.",
    peers=PEERS,
    unit="ms",
    columns=_RATIOS,
)
ROWS = [min(rows, torchrec_models.ROW_CAP) for rows in MLPERF_ROWS]
WIDTHS = {
    "MLPerf": [MLPERF_DIM] * len(ROWS),
    "odd widths": [12 + 8 * (7 * table % 19) for table in range(len(ROWS))],
}
OPTIMIZERS = ["SGD", "ADAGRAD", "ROWWISE_ADAGRAD"]


@dataclass(frozen=True)
class Case:
    group: str  # of WIDTHS
    optimizer: str
    samples: int

    def __str__(self) -> str:
        return f"{self.optimizer.lower()}, batch {self.samples:,}"


@functools.cache
def _set_up(side: str, threads: int) -> None:
    (torchrec_models.import_torchrec if side == PEERS[0] else machine.limit_torch)(threads)
    torch.set_grad_enabled(True)
    if side == "Bevel":
        import bevel.torch

        bevel.set_num_threads(threads)
        bevel.torch.enable()


def _in_rotation(step: Callable[[Any], torch.Tensor], batches: list[Any]) -> Prepared:
    """Its output is how the first step changed that batch's result."""
    turns = itertools.cycle(batches)
    return Prepared(lambda: step(next(turns)), lambda first: (step(batches[0]) - first).numpy())


def _module(side: str, case: Case, threads: int) -> Prepared:
    _set_up(side, threads)
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
    from fbgemm_gpu.split_embedding_configs import EmbOptimType

    torch.manual_seed(0)
    place = training.EmbeddingLocation.HOST, training.ComputeDevice.CPU
    module = training.SplitTableBatchedEmbeddingBagsCodegen(
        [(*shape, *place) for shape in zip(ROWS, WIDTHS[case.group], strict=True)],
        optimizer=EmbOptimType[f"EXACT_{case.optimizer}"],
        eps=1e-3,
    )
    gradient = torch.randn(case.samples, sum(WIDTHS[case.group]))

    def step(batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        out: torch.Tensor = module(*batch)
        torch.autograd.backward(out, gradient)
        return out.detach()

    batches = (batch for _, batch in torchrec_models.batches(case.samples))
    return _in_rotation(step, [(b.values().long(), b.offsets().long()) for b in batches])


@functools.cache
def _parallel_model() -> Any:
    from torch.distributed.optim.apply_optimizer_in_backward import _apply_optimizer_in_backward
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.types import ShardingPlan
    from torchrec.optim import RowWiseAdagrad

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.NamedTemporaryFile() as store:
        torch.distributed.init_process_group("gloo", f"file://{store.name}", rank=0, world_size=1)
    model: Any = torchrec_models.float_model().train().requires_grad_()
    bags = model.sparse_arch.embedding_bag_collection
    _apply_optimizer_in_backward(RowWiseAdagrad, bags.parameters(), {"lr": 0.01, "eps": 1e-3})
    layout = dict.fromkeys(bags.embedding_bags, sharding_plan.table_wise(0))
    plan = sharding_plan.construct_module_sharding_plan(bags, layout, None, 1, 1, "cpu")
    plans = ShardingPlan({"sparse_arch.embedding_bag_collection": plan})
    return DistributedModelParallel(model, device=torch.device("cpu"), plan=plans)


def _whole_step(side: str, case: Case, threads: int) -> Prepared:
    _set_up(side, threads)
    model = _parallel_model()
    layers = (p for name, p in model.named_parameters() if "sparse_arch" not in name)
    optimizer = torch.optim.SGD(layers, 1e-5)

    def step(batch: tuple[torch.Tensor, Any]) -> torch.Tensor:
        optimizer.zero_grad()
        out: torch.Tensor = model(batch[0], torchrec_models.fresh(batch[1]))
        torch.autograd.backward(out.sigmoid().mean())
        optimizer.step()
        return out.detach()

    return _in_rotation(step, torchrec_models.batches(case.samples))


def _draw(dice: Dice) -> list[Case]:
    return [Case(group, dice.choice(OPTIMIZERS), dice.odd(32, 4000)) for group in WIDTHS]


def run(plan: Plan) -> Iterator[Row]:
    listed = list(itertools.starmap(Case, itertools.product(WIDTHS, OPTIMIZERS, [256, 2048])))
    whole = [Case("MLPerf", OPTIMIZERS[-1], 512)]
    for table, prepare, cases in [
        (MODULE, _module, plan.cases(MODULE, listed, _draw)),
        (STEP, _whole_step, plan.cases(STEP, whole, sample=[])),
    ]:
        contenders = {side: functools.partial(prepare, side) for side in table.contenders}
        with plan.race(contenders, rounds=7, block=0.05, seconds_a_case=3) as race:
            for case in cases:
                result = race.run(case)
                result.compare(PEERS, relative_error, 1e-2)
                yield result.row(table, case)


FAMILY = Family(
    "Training under TorchRec",
    __doc__,
    [MODULE, STEP],
    run,
    ["torch", "torchrec", "fbgemm-gpu-cpu"],
    passes=["listed", "serial", "fresh"],
)
