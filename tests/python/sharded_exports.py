"""What each rank does in the exports of test_sharded.py."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchrec
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

import bevel
from bevel.embedding import SGD, Table
from bevel.jagged import KeyedJagged
from bevel.torch import DeltaWriter, ShardedEmbeddingBagCollection, export_recommender
from bevel.torch._sharded import spool

ROWS = 90


def batch_of(keys, seed, samples=12):
    random = np.random.default_rng(seed)
    lengths = random.integers(4, size=len(keys) * samples)
    return KeyedJagged(keys, random.integers(ROWS, size=lengths.sum()), lengths)


class Clicks(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables
        torch.manual_seed(0)
        self.top = nn.Linear(40, 1)

    def forward(self, batch):
        return self.top(self.tables(batch))[:, 0]


FEATURES = {"user": "users", "item": "items", "seen": "items", "shop": "shops"}
OPTIONS = {"mode": {"seen": "mean"}, "padding_idx": {"seen": 3}}


def own_model():
    tables = {
        "users": Table.random(ROWS, 8, "bfloat16", seed=1),
        "items": Table.random(ROWS, 12, seed=2),
        "shops": Table.random(ROWS, 8, "int4", seed=3),
    }
    options = {"optimizer": SGD(0.5), "placement": {"items": "row", "shops": "row"}, **OPTIONS}
    return Clicks(ShardedEmbeddingBagCollection(tables, FEATURES, **options))


def assert_serves(served, model, batch):
    with torch.no_grad():
        expected = model(batch).numpy()
    np.testing.assert_allclose(served.score(None, batch), expected, rtol=1e-4, atol=1e-5)


def train_tables(model, batch):
    model(batch).sum().backward()
    for name, weights in model.named_parameters():
        if "embedding_bags" in name and weights.grad is not None:  # TorchRec's, where not fused
            weights.data.sub_(0.1 * weights.grad)
            weights.grad.zero_()


def export_and_follow(rank, model, make_batch, folder):
    """Each rank checks the served model on a batch of its own."""
    path, deltas = Path(folder, "model"), [Path(folder, f"{i}.delta") for i in (1, 2, 3)]
    train_tables(model, make_batch(rank))
    export_recommender(model, (None, make_batch(10)), path, max_error=0)
    served = bevel.Model(path)
    assert_serves(served, model, make_batch(20 + rank))
    writer = DeltaWriter(model, path)
    for step, delta in enumerate(deltas):
        if step == 1:
            writer = DeltaWriter(model, path, deltas[:1])
        if step < 2:
            train_tables(model, make_batch(30 + 2 * step + rank))
        rows = writer.write(delta)
        assert max(rows.values()) < ROWS
        assert sum(map(bool, rows.values())) >= 2 if step < 2 else not any(rows.values())
        served.apply(delta)
        assert_serves(served, model, make_batch(30 + 2 * step + rank))


def bevels_collection(rank, ranks, folder):
    spool.BLOCK_BYTES = 500  # several blocks, and files
    model = own_model()
    model.top.requires_grad_(False)
    wrapped = nn.parallel.DistributedDataParallel(model)
    export_and_follow(rank, wrapped, lambda seed: batch_of(list(FEATURES), seed), folder)

    model.tables.save(Path(folder, "checkpoint"), {"step": 3})
    tables, extra = bevel.torch.map_checkpoint(Path(folder, "checkpoint"))
    assert extra == {"step": 3}
    whole = Clicks(bevel.torch.EmbeddingBagCollection(tables, FEATURES, **OPTIONS))
    batch, path = batch_of(list(FEATURES), rank), Path(folder, f"from checkpoint {rank}")
    export_recommender(whole, (None, batch), path, max_error=0)
    assert_serves(bevel.Model(path), model, batch)

    with pytest.raises(ValueError, match=r"rank 0: .*lacks the keys"):
        export_recommender(model, (None, batch_of(["user"], 0)), path)
    with pytest.raises(FileNotFoundError, match="rank 0: "):
        export_recommender(model, (None, batch), Path(folder, "missing/model"))
    assert isinstance(model.tables, ShardedEmbeddingBagCollection)
    assert_serves(bevel.Model(path), model, batch)


class TorchRecModel(nn.Module):
    KEYS = ("a", "a2", "b", "c", "d", "f")

    def __init__(self):
        super().__init__()
        bag, meta = torchrec.EmbeddingBagConfig, torch.device("meta")
        self.bags = torchrec.EmbeddingBagCollection(
            [
                bag(ROWS, 8, "one", feature_names=["a", "a2"], pooling=torchrec.PoolingType.MEAN),
                bag(ROWS, 16, "two", feature_names=["b"]),
                bag(ROWS, 4, "three", feature_names=["c", "a"]),
                bag(ROWS, 4, "four", feature_names=["d"]),
            ],
            device=meta,
        )
        self.placed = FeatureProcessedEmbeddingBagCollection(
            torchrec.EmbeddingBagCollection(
                [bag(ROWS, 4, "five", feature_names=["f"])], True, meta
            ),
            PositionWeightedModuleCollection({"f": 4}),
        )
        torch.manual_seed(0)
        self.top = nn.Linear(44 + 4, 1)

    def forward(self, batch):
        joined = torch.cat([self.bags(batch).values(), self.placed(batch).values()], 1)
        return self.top(joined)[:, 0]


def sharded_by_torchrec(model, **placements):
    options = {"local_size": 2, "world_size": 2, "device_type": "cpu"}
    plan = {
        name: plans.construct_module_sharding_plan(getattr(model, name), tables, **options)
        for name, tables in placements.items()
    }
    return DistributedModelParallel(model, device=torch.device("cpu"), plan=ShardingPlan(plan))


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        config = torchrec.EmbeddingConfig(ROWS, 4, "t", feature_names=["a"])
        self.rows, self.scale = torchrec.EmbeddingCollection([config]), nn.Parameter(torch.ones(1))

    def forward(self, batch):
        return self.scale * self.rows(batch)["a"].to_padded_dense(3).flatten(1)


def torchrecs_model(rank, ranks, folder):
    spool.BLOCK_BYTES = 500
    bags = {
        "one": plans.table_wise(1),
        "two": plans.column_wise([1, 0]),
        "three": plans.row_wise(),
        "four": plans.data_parallel(),
    }
    model = sharded_by_torchrec(TorchRecModel(), bags=bags, placed={"five": plans.table_wise(1)})
    for weights in model.module.placed._feature_processors.parameters():
        weights.detach().copy_(torch.arange(1, 5))

    def make_batch(seed):
        return batch_of(TorchRecModel.KEYS, seed).to_torchrec()

    export_and_follow(rank, model, make_batch, folder)

    # TorchRec cannot run sharded sequences on the CPU, so the unsharded model is the oracle.
    torch.manual_seed(0)
    whole, model = Sequences(), sharded_by_torchrec(Sequences(), rows={"t": plans.row_wise()})
    (shard,) = model.state_dict()["rows.embeddings.t.weight"].local_shards()
    shard.tensor.copy_(whole.rows.embeddings["t"].weight.detach().chunk(2)[rank])
    export_recommender(model, (None, make_batch(0)), Path(folder, "sequences"), max_error=0)
    assert_serves(bevel.Model(Path(folder, "sequences")), whole, make_batch(1))


def peak_memory():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def large_tables(rank, ranks, folder):
    """No rank grows by as much as another's share, or as the exported tables."""
    batch, rows = batch_of(["a"], 0), 8_000_000
    small = Clicks(bevel.torch.EmbeddingBagCollection({"t": (ROWS, 40)}, {"a": "t"}))
    export_recommender(small, (None, batch), Path(folder, f"warm-up {rank}"))
    model = Clicks(ShardedEmbeddingBagCollection({"t": (rows, 40)}, {"a": "t"}, placement="row"))
    before = peak_memory()
    export_recommender(model, (None, batch), Path(folder, "model"), dtype="int8")
    assert peak_memory() - before < Path(folder, "model").stat().st_size / 2
    dist.barrier()
