"""Trains TorchRec's DistributedModelParallel on forked ranks, with and without enable().

It exits with 0 if every rank finds its losses and tables equal within rounding.
"""

import os
import sys
import tempfile
import traceback
import warnings

import torch
import torch.distributed as dist
import torchrec
from fbgemm_support import take_counts
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import RowWiseAdagrad

import bevel.torch

STEPS, SAMPLES, ROWS = 100, 8, 60
KEYS = ["a", "b", "c", "d"]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        bag, sequence = torchrec.EmbeddingBagConfig, torchrec.EmbeddingConfig
        bags = [
            bag(ROWS, 8, "whole", feature_names=["a", "b"]),
            bag(ROWS, 12, "split", feature_names=["c"], pooling=torchrec.PoolingType.MEAN),
        ]
        self.bags = torchrec.EmbeddingBagCollection(bags, device=torch.device("meta"))
        sequences = [sequence(ROWS, 4, "products", feature_names=["d"])]
        self.sequences = torchrec.EmbeddingCollection(sequences, torch.device("meta"))
        self.head = nn.Linear(32, 1)

    def forward(self, batch):
        history = self.sequences(batch)["d"].to_padded_dense(4).tanh().sum(1)
        return self.head(torch.cat([self.bags(batch).values(), history], 1))


def train(rank, ranks, optimizer):
    torch.manual_seed(0)
    model = Model()
    for tables in model.bags, model.sequences:
        _apply_optimizer_in_backward(optimizer, tables.parameters(), {"lr": 0.05})
    layouts = {
        "bags": {"whole": sharding_plan.table_wise(ranks - 1), "split": sharding_plan.row_wise()},
        "sequences": {"products": sharding_plan.row_wise()},
    }
    plans = {
        name: sharding_plan.construct_module_sharding_plan(
            getattr(model, name), layout, local_size=ranks, world_size=ranks, device_type="cpu"
        )
        for name, layout in layouts.items()
    }
    model = DistributedModelParallel(model, device=torch.device("cpu"), plan=ShardingPlan(plans))
    dense, losses = torch.optim.SGD(model.module.head.parameters(), 0.05), []
    random = torch.Generator().manual_seed(rank)
    for _ in range(STEPS):
        lengths = torch.randint(1, 5, [len(KEYS) * SAMPLES], generator=random)
        ids = torch.randint(ROWS, [lengths.sum()], generator=random)
        out = model(torchrec.KeyedJaggedTensor(KEYS, ids, lengths=lengths))
        loss = (out - torch.randn(SAMPLES, 1, generator=random)).square().mean()
        dense.zero_grad()
        loss.backward()
        dense.step()
        losses.append(loss.detach())
    sharded = [x for x in model.state_dict().values() if hasattr(x, "local_shards")]
    return losses, [shard.tensor for table in sharded for shard in table.local_shards()]


def check(store, rank, ranks):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    kinds = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad}
    for name, optimizer in (kinds | {"rowwise_adagrad": RowWiseAdagrad}).items():
        bevel.torch.disable()
        expected = train(rank, ranks, optimizer)
        bevel.torch.enable()
        take_counts()
        torch.testing.assert_close(train(rank, ranks, optimizer), expected, rtol=1e-4, atol=1e-5)
        served, fell_back = take_counts()
        assert not fell_back, fell_back
        assert {f"split_embedding_{b}backward_codegen_{name}_cpu" for b in ("", "nobag_")} <= served


def run_rank(*arguments):
    try:
        check(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for ranks in 1, 2:
        with tempfile.TemporaryDirectory() as folder:
            children = [os.fork() or run_rank(f"{folder}/store", r, ranks) for r in range(ranks)]
            if any([os.waitpid(child, 0)[1] for child in children]):
                sys.exit(1)
