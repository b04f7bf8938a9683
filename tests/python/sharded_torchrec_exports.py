"""What each rank does in the exports of models that TorchRec shards."""

from pathlib import Path

import torch
import torchrec
from sharded_exports import ROWS, assert_serves, batch_of, export_and_follow
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

import bevel
from bevel.torch import export_recommender
from bevel.torch._sharded import spool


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
