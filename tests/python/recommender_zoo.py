"""Recommenders as their users write them, on TorchRec's collections."""

import math
from itertools import pairwise

import torch
import torchrec
from torch import nn
from torchrec.models import deepfm, dlrm
from torchrec.modules import crossnet, mc_modules
from torchrec.modules.feature_processor_ import (
    PositionWeightedModule,
    PositionWeightedModuleCollection,
)
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.regroup import KTRegroupAsDict

import bevel.torch

KEYS, ROWS, DENSE, DIM, LENGTH = ["history", "item", "user"], 40, 4, 16, 6
fbgemm = torch.ops.fbgemm


def draw_request(samples, seed=0, weighted=False, shortest=0):
    """Some histories are longer than the models' own limit."""
    random = torch.Generator().manual_seed(seed)
    histories = torch.randint(shortest, LENGTH + 3, (samples,), generator=random)
    lengths = torch.cat([histories, torch.ones(2 * samples, dtype=int)]).int()
    ids = torch.randint(ROWS, (int(lengths.sum()),), generator=random)
    weights = torch.rand(len(ids), generator=random) if weighted else None
    batch = torchrec.KeyedJaggedTensor(KEYS, ids, weights, lengths)
    return torch.randn(samples, DENSE, generator=random), batch


def bag_configs(user_dim=DIM, pooling=torchrec.PoolingType.MEAN):
    return [
        torchrec.EmbeddingBagConfig(
            ROWS, DIM, "goods", feature_names=["item", "history"], pooling=pooling
        ),
        torchrec.EmbeddingBagConfig(ROWS, user_dim, "users", feature_names=["user"]),
    ]


def bags(user_dim=DIM):
    return torchrec.EmbeddingBagCollection(bag_configs(user_dim))


def weighted_bags():
    configs = bag_configs(pooling=torchrec.PoolingType.SUM)
    return torchrec.EmbeddingBagCollection(configs, is_weighted=True)


def sequences(**options):
    config = torchrec.EmbeddingConfig(ROWS, DIM, "goods", feature_names=["history", "item"])
    return torchrec.EmbeddingCollection([config], **options)


def mlp(*widths):
    steps = [nn.Linear(widths[0], widths[1])]
    for inputs, outputs in pairwise(widths[1:]):
        steps += [nn.LayerNorm(inputs), nn.GELU(), nn.Dropout(0.3), nn.Linear(inputs, outputs)]
    return nn.Sequential(*steps)


class Written(nn.Module):
    """A ``forward`` and the modules that it uses."""

    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)


def make_dlrm():
    return dlrm.DLRM(bags(), DENSE, [32, DIM], [64, 1])


def make_dcn():
    return dlrm.DLRM_DCN(bags(), DENSE, [32, DIM], [64, 2], 2, 24)


def make_deepfm():
    return deepfm.SimpleDeepFMNN(DENSE, bags(), 32, 24)


class Experts(nn.Module):
    """Multi-gate mixture of experts, with tables of two widths."""

    def __init__(self):
        super().__init__()
        width = DENSE + 2 * DIM + 8
        self.bags, self.norm = bags(8), nn.BatchNorm1d(DENSE)
        self.experts = nn.ModuleList(mlp(width, 64, 32) for _ in range(3))
        self.gates = nn.ModuleDict({task: nn.Linear(width, 3) for task in ("click", "buy")})
        self.towers = nn.ModuleDict({task: mlp(32, 16, 1) for task in self.gates})

    def forward(self, dense, batch):
        x = torch.cat([self.norm(dense), self.bags(batch).values()], 1)
        experts = torch.stack([expert(x) for expert in self.experts], 1)
        mixed = {
            k: (gate(x).softmax(1)[..., None] * experts).sum(1) for k, gate in self.gates.items()
        }
        return {task: self.towers[task](x).squeeze() for task, x in mixed.items()}


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags, self.users, self.items = bags(), mlp(2 * DIM + 1, 32, 12), mlp(DIM, 32, 12)

    def user_tower(self, batch):
        pooled = self.bags(batch).to_dict()
        count = batch["history"].lengths().float().log1p()[:, None]
        x = torch.cat([pooled["history"], pooled["user"], count], 1)
        return nn.functional.normalize(self.users(x))

    def item_tower(self, batch):
        return nn.functional.normalize(self.items(self.bags(batch)["item"]))

    def forward(self, batch):
        users, items = self.user_tower(batch), self.item_tower(batch)
        return (users * items).sum(1), users


class SASRec(nn.Module):
    """As its authors' port has it: tokens first, and padding multiplied away."""

    def __init__(self):
        super().__init__()
        self.items, self.positions = sequences(), nn.Embedding(LENGTH, DIM)
        self.norms = nn.ModuleList(nn.LayerNorm(DIM) for _ in range(2))
        self.attentions = nn.ModuleList(nn.MultiheadAttention(DIM, 2, 0.1) for _ in range(2))
        self.feeds = nn.ModuleList(mlp(DIM, DIM, DIM) for _ in range(2))

    def forward(self, batch):
        rows = self.items(batch)
        lengths = rows["history"].lengths().clamp(max=LENGTH).long()
        x = rows["history"].to_padded_dense(LENGTH)
        x *= math.sqrt(DIM) / 4
        x += self.positions(torch.arange(LENGTH))
        is_live = (torch.arange(LENGTH) < lengths[:, None]).unsqueeze(-1)
        future = ~torch.tril(torch.ones(LENGTH, LENGTH, dtype=torch.bool))
        for norm, attention, feed in zip(self.norms, self.attentions, self.feeds, strict=True):
            x = (x * is_live).transpose(0, 1)
            q = norm(x)
            x = (q + attention(q, x, x, attn_mask=future)[0]).transpose(0, 1)
            x = x + feed(x)
        last = x[torch.arange(len(x)), (lengths - 1).clamp(min=0)]
        return (last * rows["item"].values()).sum(-1)


class Encoder(nn.Module):
    """torch's own layers under both masks, with a score for every item."""

    def __init__(self):
        super().__init__()
        self.items = sequences()
        layer = nn.TransformerEncoderLayer(DIM, 2, 32, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.register_buffer("future", torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1))

    def forward(self, dense, batch):
        history = self.items(batch)["history"]
        x = fbgemm.jagged_2d_to_dense(history.values(), history.offsets(), LENGTH)
        lengths = history.lengths().clamp(1, LENGTH).long()
        x = self.encoder(x, self.future, torch.arange(LENGTH) >= lengths[:, None])
        last = x.gather(1, (lengths - 1).view(-1, 1, 1).expand(-1, 1, DIM))[:, 0]
        return last @ self.items.embeddings["goods"].weight.T


class RightAligned(Encoder):
    """Histories are padded at the start, so that the last token is the newest."""

    def forward(self, dense, batch):
        history, places = self.items(batch)["history"], torch.arange(LENGTH)
        lengths = history.lengths().clamp(max=LENGTH)[:, None]
        x = history.to_padded_dense(LENGTH).take_along_dim(
            ((places + lengths) % LENGTH)[..., None], 1
        )
        return self.encoder(x, src_key_padding_mask=places < LENGTH - lengths.clamp(min=1))[:, -1]


class Interest(Written):
    """Deep Interest Network, on jagged rows throughout."""

    def forward(self, dense, batch):
        rows = self.items(batch)
        history, item = rows["history"], rows["item"].values()
        beside = item.repeat_interleave(history.lengths(), 0)
        places = fbgemm.offsets_range(history.offsets()[:-1].long(), len(beside))
        weights = self.attend(torch.cat([history.values(), beside], 1)) / (1 + places[:, None])
        samples = torch.arange(len(item)).repeat_interleave(history.lengths())
        interest = torch.zeros_like(item).index_add(0, samples, weights * history.values())
        total = fbgemm.segment_sum_csr(1, history.offsets(), weights[:, 0])
        return self.top(torch.cat([dense, interest, item, total[:, None]], 1))


def make_interest():
    return Interest(items=sequences(), attend=mlp(2 * DIM, 16, 1), top=mlp(DENSE + 33, 32, 1))


class RoundTrip(Written):
    """It pads to the batch's longest history, and masks by id."""

    def forward(self, batch):
        history = self.items(batch)["history"]
        x = self.layer(history.to_padded_dense())
        rows, _ = fbgemm.dense_to_jagged(x, [history.offsets()], history.values().shape[0])
        x = fbgemm.jagged_to_padded_dense(rows, [history.offsets()], [LENGTH], -9.0)
        ids = history.to_padded_dense_weights(LENGTH)
        return x.masked_fill((ids == 0)[..., None], -1).amax(1)


def make_round_trip():
    return RoundTrip(items=sequences(need_indices=True), layer=mlp(DIM, 24, 12))


class Crossing(Written):
    """Full-rank cross layers on regrouped features, one of which has another name."""

    def forward(self, dense, batch):
        renamed = {"history": batch["item"], "item": batch["history"], "user": batch["user"]}
        pooled = self.bags(torchrec.KeyedJaggedTensor.from_jt_dict(renamed))
        groups = self.regroup([pooled])
        again = torchrec.KeyedTensor.regroup([pooled], [["user", "item"], ["history"]])
        return self.top(torch.cat([self.cross(groups["left"]), groups["right"], again[1]], 1))


def make_crossing():
    regroup = KTRegroupAsDict([["user", "item"], ["history"]], ["left", "right"])
    cross = crossnet.CrossNet(2 * DIM, 2)
    return Crossing(bags=bags(), regroup=regroup, cross=cross, top=mlp(4 * DIM, 1))


class Plain(Written):
    def forward(self, dense, batch):
        pooled = self.bags(batch)
        pooled = pooled[0] if isinstance(pooled, tuple) else pooled
        x = pooled if isinstance(pooled, torch.Tensor) else pooled.values()
        return self.top(torch.cat([dense, x], 1))


def plain(collection):
    return Plain(bags=collection, top=mlp(DENSE + 3 * DIM, 64, 32, 1))


def make_weighted():
    return plain(weighted_bags())


def make_positions():
    weights = PositionWeightedModuleCollection({"history": LENGTH + 3})
    return plain(FeatureProcessedEmbeddingBagCollection(weighted_bags(), weights))


def make_processors():
    weights = {key: PositionWeightedModule(LENGTH + 3) for key in KEYS}
    return plain(FeatureProcessedEmbeddingBagCollection(weighted_bags(), weights))


def make_collisions():
    policy, device = mc_modules.LFU_EvictionPolicy, torch.device("cpu")
    collection = bags()
    configs = collection.embedding_bag_configs()
    modules = {
        config.name: mc_modules.MCHManagedCollisionModule(ROWS, device, policy(), 1)
        for config in configs
    }
    collisions = mc_modules.ManagedCollisionCollection(modules, configs)
    collisions(draw_request(6, seed=9)[1])  # so that some ids have rows, and others none
    return plain(ManagedCollisionEmbeddingBagCollection(collection, collisions))


def make_own():
    tables = {"goods": (ROWS, DIM), "users": bevel.embedding.Table(torch.randn(9, DIM), "int4")}
    features = {"user": "users", "item": "goods", "history": "goods"}
    options = {"padding_idx": {"history": 3}, "remap": {"users": torch.arange(ROWS) % 10 - 1}}
    modes = {"history": "mean", "item": "max"}
    return plain(bevel.torch.EmbeddingBagCollection(tables, features, modes, **options))


def build(make):
    """With weights under which every part matters to the scores."""
    torch.manual_seed(0)
    model = make()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "embedding" in name or "position_weight" in name:
                parameter.normal_(0, 0.5)
    return model
