"""What each rank does in the exports of test_sharded.py."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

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
