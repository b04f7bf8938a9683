"""Modules exported by export_recommender, and scored beside themselves."""

import numpy as np
import pandas as pd
import pytest
import recommender_zoo as zoo
import torch
import torchrec
from recommender_zoo import DENSE, DIM, LENGTH, ROWS, Written, build, draw_request
from torch import nn
from torch.utils._pytree import tree_leaves
from torchrec.datasets.utils import Batch
from torchrec.inference.modules import quantize_inference_model

import bevel
from bevel.jagged import KeyedJagged
from bevel.torch import export_recommender


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def scores_of(model, *arguments):
    with torch.no_grad():
        results = tree_leaves(model(*arguments))
    return torch.column_stack(results).squeeze(1)


def error_of(scores, exact):
    assert scores.shape == exact.shape
    return float((torch.as_tensor(scores) - exact).norm() / (exact - exact.mean(0)).norm())


def row_types(path):
    return {name: table.dtype for name, table in bevel.embedding.load(path).items()}


@pytest.mark.parametrize(
    "make",
    [
        zoo.make_dlrm,
        zoo.make_deepfm,
        zoo.Experts,
        zoo.TwoTowers,
        zoo.SASRec,
        zoo.RightAligned,
        zoo.make_interest,
        zoo.make_round_trip,
        zoo.make_weighted,
        zoo.make_own,
        *(
            pytest.param(make, marks=pytest.mark.large)
            for make in (
                zoo.make_dcn,
                zoo.Encoder,
                zoo.make_crossing,
                zoo.make_positions,
                zoo.make_processors,
                zoo.make_collisions,
            )
        ),
    ],
)
def test_other_requests_score_as_in_the_module_and_alone(path, make):
    model, is_weighted = build(make), make is zoo.make_weighted
    has_dense = make not in (zoo.TwoTowers, zoo.SASRec, zoo.make_round_trip)
    dense, batch = draw_request(200, 0, is_weighted)
    export_recommender(model, (dense if has_dense else None, batch), path)
    assert model.training
    served = bevel.Model(path)
    dense, batch = draw_request(500, 1, is_weighted)
    dense = dense if has_dense else None
    scores = served.score(dense, batch)
    exact = scores_of(model.eval(), *[dense] * has_dense, batch)
    assert error_of(scores, exact) < 0.05
    own = KeyedJagged.from_torchrec(batch)
    empty = int((batch["history"].lengths() == 0).nonzero()[0])
    for chosen in [0], [empty], [empty, 7, 499], []:
        chosen = torch.tensor(chosen, dtype=int)
        alone = served.score(dense[chosen] if has_dense else None, own.select(chosen))
        assert torch.equal(alone, scores[chosen])


def test_results_keep_their_names_and_float32_keeps_the_scores(path):
    model, request = build(zoo.Experts).eval(), draw_request(1)
    export_recommender(model, request, path, max_error=0)
    served, request = bevel.Model(path), draw_request(50, 1)
    assert served.columns == {"click": slice(0, 1), "buy": slice(1, 2)}
    assert row_types(path) == {"goods": "float32", "users": "float32"}
    assert error_of(served.score(*request), scores_of(model, *request)) < 1e-5


def test_a_tower_needs_only_its_own_keys_and_tables(path):
    model, (_, batch) = build(zoo.TwoTowers).eval(), draw_request(100)
    export_recommender(model.item_tower, (batch,), path, id_maps={"goods": np.arange(ROWS) * 7})
    served = bevel.Model(path)
    assert (served.keys, served.dense_width, row_types(path)) == (("item",), 0, {"goods": "int8"})
    raw = KeyedJagged(["item"], batch["item"].values() * 7, batch["item"].lengths())
    assert error_of(served.score(None, raw), scores_of(model.item_tower, batch)) < 0.04


def test_only_what_keeps_the_error_becomes_int8(path):
    model, request = build(lambda: zoo.plain(zoo.bags())).eval(), draw_request(300)
    with torch.no_grad():  # a column that int8 rows cannot hold beside the others
        model.bags.embedding_bags["users"].weight[:, 0] *= 1000
        model.top[0].weight[:, DENSE + 2 * DIM] /= 1000
    export_recommender(model, request, path)
    assert row_types(path) == {"goods": "int8", "users": "float16"}
    assert "Int8Linear" in bevel.Model(path).summary()
    assert error_of(bevel.Model(path).score(*request), scores_of(model, *request)) < 0.04
    with torch.no_grad():  # in a row that the example does not read
        model.bags.embedding_bags["users"].weight[0, 0] = 1e6
    request[1].values().clamp_(min=1)
    export_recommender(model, request, path, dtype={"goods": "int4"})
    assert row_types(path) == {"goods": "int4", "users": "float32"}


@pytest.mark.filterwarnings("ignore")
def test_tables_that_torchrec_has_quantized_keep_their_rows(path):
    model, request = build(lambda: zoo.plain(zoo.bags())).eval(), draw_request(100)
    quantize_inference_model(model, per_table_weight_dtype={"users": torch.quint4x2})
    export_recommender(model, request, path)
    assert row_types(path) == {"goods": "int8", "users": "int4"}
    assert error_of(bevel.Model(path).score(*request), scores_of(model, *request)) < 0.04


def test_bevels_own_batch_and_unpooled_rows(path):
    class Model(Written):
        def forward(self, batch):
            history = batch.permute(["history"])
            rows = self.rows(history)
            x = zoo.fbgemm.jagged_to_padded_dense(rows, [history.offsets], [LENGTH])
            return self.top(x.flatten(1)) * batch["history"].lengths[:, None]

    tables, features = {"goods": (ROWS, DIM)}, {"history": "goods"}
    rows = bevel.torch.EmbeddingBagCollection(tables, features, "none")
    model = build(lambda: Model(rows=rows, top=nn.Linear(LENGTH * DIM, 2)))
    first, second = (KeyedJagged.from_torchrec(draw_request(9, seed)[1]) for seed in (0, 1))
    export_recommender(model, {"batch": first}, path, max_error=0)
    assert error_of(bevel.Model(path).score(None, second), scores_of(model, second)) < 1e-5


def test_the_arguments_may_lie_in_a_container(path):
    class Model(zoo.Plain):
        def forward(self, given):
            return super().forward(given.dense_features, given.sparse_features)

    example, request = Batch(*draw_request(5), torch.ones(5)), draw_request(9, 1)
    own = build(lambda: Model(bags=zoo.bags(), top=nn.Linear(DENSE + 3 * DIM, 1)))
    trainer = zoo.dlrm.DLRMTrain(build(zoo.make_dlrm))
    for model, exact in (
        (own, scores_of(own, Batch(*request, None))),
        (trainer, scores_of(trainer.model, *request)),
    ):
        export_recommender(model, example, path, max_error=0)
        assert error_of(bevel.Model(path).score(*request), exact) < 1e-5
    own.register_forward_hook(lambda _, given, y: y * given[0].labels[:, None])
    with pytest.raises(ValueError, match="reads a tensor of the example beside its dense"):
        export_recommender(own, example, path)


def packed(history):
    return nn.utils.rnn.pack_padded_sequence(
        history.to_padded_dense(LENGTH), history.lengths().clamp(1, LENGTH), True, False
    )


def hashed(batch):
    return torchrec.KeyedJaggedTensor(batch.keys(), batch.values() % 7, lengths=batch.lengths())


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (lambda m, x, b: (y := m.bags(b)["user"]) - y.mean(0), "depends on the other samples"),
        (lambda m, x, b: m.items(b)["history"].to_padded_dense().mean(1), "how far .* padded"),
        (lambda m, x, b: (y := m.bags(b)["user"]) @ y.T, "width of .* depends on the batch"),
        (lambda m, x, b: m.bags(b)["user"].sum(), r"has shape \[\], expected the 20 samples"),
        (lambda m, x, b: torch.stack(list(m.bags(b)["user"])), "fixes the first size of"),
        (
            lambda m, x, b: m.bags(hashed(b))["user"],
            "bags is given a batch that the model computes",
        ),
        (lambda m, x, b: m.bags(b)["user"].lgamma(), "Bevel lacks: aten::lgamma"),
        (lambda m, x, b: m.bags(b)["user"].argmax(1), "scores are floats"),
        (lambda m, x, b: torch.stack(m.items(b)["item"].to_dense()), "use to_padded"),
        (lambda m, x, b: packed(m.items(b)["history"]).data[:20], "packed sequences cannot"),
        (lambda m, x, b: x, "reads no embedding collection"),
    ],
)
def test_what_would_score_otherwise_is_refused(path, forward, words):
    kind = type("Model", (Written,), {"forward": forward})
    model, original = kind(bags=zoo.bags(), items=zoo.sequences()), zoo.bags().forward.__func__
    with pytest.raises((ValueError, TypeError, RuntimeError), match=words):
        export_recommender(model, draw_request(20), path)
    assert not path.exists()
    assert torchrec.EmbeddingBagCollection.forward is original


def test_an_export_that_differs_from_the_module_is_refused(path):
    model, calls = build(lambda: zoo.plain(zoo.bags())), []
    model.top.register_forward_hook(lambda _, x, y: calls.append(0) or y * len(calls))
    with pytest.raises(ValueError, match="the export differs from the model by"):
        export_recommender(model, draw_request(20), path)


# ---- Raw features of real purchases ----


def auc(scores, labels):
    ranks, positives = pd.Series(scores).rank().to_numpy(), float(labels.sum())
    wins = ranks[labels == 1].sum() - positives * (positives + 1) / 2
    return wins / (positives * (len(labels) - positives))


class Scaled(nn.Module):
    """It takes raw features, since the scaler is folded into the first layers after training."""

    def __init__(self, kind, rows, width):
        super().__init__()
        configs = [
            torchrec.EmbeddingBagConfig(n, DIM, k, feature_names=[k]) for k, n in rows.items()
        ]
        bags = torchrec.EmbeddingBagCollection(configs)
        self.is_deepfm = kind == "DeepFM"
        if self.is_deepfm:
            self.net = zoo.deepfm.SimpleDeepFMNN(width, bags, 64, 64)
            self.firsts = [self.net.dense_arch.model[0]]
        else:
            inputs, self.bags = width + len(rows) * DIM, bags
            self.experts = nn.ModuleList(zoo.mlp(inputs, 64, 32) for _ in range(3))
            self.gates, self.towers = nn.Linear(inputs, 6), nn.Linear(32, 2)
            self.firsts = [self.gates, *(expert[0] for expert in self.experts)]

    def forward(self, dense, batch):
        if self.is_deepfm:
            return self.net(dense, batch)
        x = torch.cat([dense, self.bags(batch).values()], 1)
        experts = torch.stack([expert(x) for expert in self.experts], 1)
        mixed = self.gates(x).view(-1, 2, 3).softmax(2) @ experts
        return (self.towers(mixed) * torch.eye(2)).sum(2).sigmoid()

    def fold(self, means, deviations):
        for layer in self.firsts:
            layer.weight[:, : len(means)] /= deviations
            layer.bias -= layer.weight[:, : len(means)] @ means


@pytest.mark.parametrize("kind", ["DeepFM", "experts"])
def test_raw_counts_and_prices_keep_their_auc(path, data, kind):
    table = pd.read_csv(data / "completejourney/transactions_sample.csv.gz")
    table = table.sort_values("transaction_timestamp")
    keys = ["household_id", "product_id", "store_id"]
    ids = torch.tensor(np.stack([pd.factorize(table[key])[0] for key in keys]))
    spent = table.groupby("household_id").sales_value.cumsum()
    columns = table.sales_value, table.quantity, table.groupby("store_id").cumcount(), spent
    raw = torch.tensor(np.column_stack(columns), dtype=torch.float32)
    labels = torch.tensor(np.column_stack([table.retail_disc > 0, table.retail_disc > 1])).float()
    labels = labels[:, : 1 if kind == "DeepFM" else 2]

    def batch_of(rows):
        lengths = torch.ones(3 * len(rows), dtype=int)
        return torchrec.KeyedJaggedTensor(keys, ids[:, rows].flatten(), lengths=lengths)

    torch.manual_seed(0)
    model = Scaled(kind, dict(zip(keys, (ids.amax(1) + 1).tolist(), strict=True)), 4)
    held, train = torch.randperm(len(raw)).tensor_split([15_000])
    means, deviations = raw.mean(0), raw.std(0)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for rows in train.split(1024):
        optimizer.zero_grad()
        chances = model((raw[rows] - means) / deviations, batch_of(rows))
        nn.functional.binary_cross_entropy(chances, labels[rows]).backward()
        optimizer.step()
    with torch.no_grad():
        model.eval().fold(means, deviations)
        exact = model(raw[held], batch_of(held))
    export_recommender(model, (raw[train[:512]], batch_of(train[:512])), path)
    served = bevel.Model(path)
    scores = served.score(raw[held], batch_of(held)).view_as(exact)
    assert "Int8Linear" in served.summary()
    assert "int8" in row_types(path).values()
    for ours, theirs, truth in zip(scores.T, exact.T, labels[held].T.numpy(), strict=True):
        assert auc(theirs, truth) > 0.65
        assert abs(auc(ours, truth) - auc(theirs, truth)) <= 0.002
