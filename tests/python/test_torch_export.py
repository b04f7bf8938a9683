"""TorchRec's own models, exported and scored beside themselves, and the training example."""

import re
import runpy
import sys

import numpy as np
import pytest
import torch
import torchrec
from torchrec.inference.modules import quantize_inference_model
from torchrec.models import dlrm
from torchrec.modules import mc_modules

import bevel
import bevel.torch

KEYS = ["history", "item", "user"]


def configs():
    mean = torchrec.PoolingType.MEAN
    return [
        torchrec.EmbeddingBagConfig(
            30, 8, "goods", feature_names=["item", "history"], pooling=mean
        ),
        torchrec.EmbeddingBagConfig(20, 8, "users", feature_names=["user"]),
    ]


def build(kind=dlrm.DLRM, *more, weighted=False, outputs=1):
    torch.manual_seed(0)
    tables = configs()[1:] * weighted or configs()
    bags = torchrec.EmbeddingBagCollection(tables, is_weighted=weighted)
    model = kind(bags, 4, [16, 8], [24, 12, outputs], *more).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():  # so that every part matters to the scores
        parameter.normal_(0, 0.5 if "embedding" in name else parameter.shape[-1] ** -0.5)
    return model


def draw_request(samples=200, weighted=False):
    lengths = torch.randint(4, (len(KEYS) * samples,))
    ids = torch.randint(20, (int(lengths.sum()),))
    weights = torch.rand(len(ids)) if weighted else None
    return torch.randn(samples, 4), torchrec.KeyedJaggedTensor(KEYS, ids, weights, lengths)


def assert_near(scores, expected):
    expected = expected.squeeze(1)
    assert scores.shape == expected.shape
    assert (scores - expected).square().mean().sqrt() < 0.05 * expected.std()


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ((), {}),
        ((dlrm.DLRM_DCN, 2, 5), {}),
        ((dlrm.DLRM_DCN, 1, 3), {"weighted": True, "outputs": 2}),
    ],
)
def test_an_exported_model_scores_like_torchrec(tmp_path, arguments, options):
    model = build(*arguments, **options)
    request = draw_request(weighted="weighted" in options)
    wrapped = dlrm.DLRMTrain(model)
    wrapped = torch.compile(wrapped, backend="eager") if options else wrapped
    bevel.torch.export_dlrm(wrapped, tmp_path / "model")
    assert_near(bevel.Model(tmp_path / "model").score(*request), model(*request))
    bevel.model.save_batch(tmp_path / "batch", *request)
    assert bevel.io.load(tmp_path / "batch").arrays["ids"].tolist() == request[1].values().tolist()


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_model_keeps_its_rows(tmp_path):
    model, request = build(), draw_request()
    quantize_inference_model(model, per_table_weight_dtype={"users": torch.quint4x2})
    expected = model(*request)
    torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, inplace=True)
    bevel.torch.export_dlrm(model, tmp_path / "model")
    tables = bevel.embedding.load(tmp_path / "model")
    assert (tables["goods"].dtype, tables["users"].dtype) == ("int8", "int4")
    assert_near(bevel.Model(tmp_path / "model").score(*request), expected)


def test_managed_collisions_become_maps(tmp_path):
    modules = {
        config.name: mc_modules.MCHManagedCollisionModule(
            config.num_embeddings, torch.device("cpu"), mc_modules.LFU_EvictionPolicy(), 1
        )
        for config in configs()
    }
    collisions = mc_modules.ManagedCollisionCollection(modules, configs())
    model, (dense, batch) = build(), draw_request()
    raw = torchrec.KeyedJaggedTensor(KEYS, batch.values() * 10**12 + 7, lengths=batch.lengths())
    seen = torchrec.KeyedJaggedTensor(KEYS, raw.values() % (14 * 10**12), lengths=batch.lengths())
    collisions(seen)
    bevel.torch.export_dlrm(model, tmp_path / "model", id_maps=collisions.eval())
    assert len(bevel.io.load(tmp_path / "model").arrays["map.0.raw_ids"]) == 14
    assert_near(bevel.Model(tmp_path / "model").score(dense, raw), model(dense, collisions(raw)))


def test_a_model_that_computes_something_else_is_refused(tmp_path):
    class Squashed(dlrm.DLRM):
        def forward(self, dense, sparse):
            return super().forward(dense, sparse).sigmoid()

    gelu, hooked = build(), build()
    gelu.dense_arch.model._mlp[1]._activation_fn = torch.nn.GELU()
    hooked.over_arch.register_forward_hook(lambda *_: None)
    for name, value in ("padding_idx", 0), ("mode", "max"), ("max_norm", 1.0):
        model = build()
        setattr(model.sparse_arch.embedding_bag_collection.embedding_bags["users"], name, value)
        with pytest.raises(ValueError, match=f"embedding_bags.users has {name}="):
            bevel.torch.export_dlrm(model, tmp_path / "model")
    for model, words in [
        (build(Squashed), "model is a .*Squashed"),
        (build(dlrm.DLRM_Projection, [8], [8]), "inter_arch is a InteractionProjectionArch"),
        (gelu, "dense_arch.model._mlp.1 has the activation GELU"),
        (hooked, "over_arch has forward hooks"),
        (build().to("meta"), "meta device"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            bevel.torch.export_dlrm(model, tmp_path / "model")
    assert not any(tmp_path.iterdir())


def test_a_float_model_needs_none_of_torchs_quantization(tmp_path, monkeypatch):
    model, request = build(), draw_request()
    monkeypatch.delattr(torch.ao.nn, "quantized")
    monkeypatch.setattr(torch.ao.nn, "__getattr__", None)
    for name in [name for name in sys.modules if name.startswith("torch.ao.nn.quantized")]:
        monkeypatch.setitem(sys.modules, name, None)
    bevel.torch.export_dlrm(model, tmp_path / "model")
    assert_near(bevel.Model(tmp_path / "model").score(*request), model(*request))


def test_weights_that_torchrec_ignores_are_ignored(tmp_path):
    model, request = build(), draw_request(weighted=True)
    bevel.torch.export_dlrm(model, tmp_path / "model")
    assert_near(bevel.Model(tmp_path / "model").score(*request), model(*request))


@pytest.mark.filterwarnings("ignore")
def test_ids_that_would_reach_other_rows_are_refused(tmp_path):
    partial = [torchrec.EmbeddingBagConfig(30, 8, "goods", feature_names=["item"])]
    policy = mc_modules.LFU_EvictionPolicy()
    modules = {"goods": mc_modules.MCHManagedCollisionModule(30, torch.device("cpu"), policy, 1)}
    collisions = mc_modules.ManagedCollisionCollection(modules, partial)
    with pytest.raises(ValueError, match=r"remaps the features \['item'\]"):
        bevel.torch.export_dlrm(build(), tmp_path / "model", id_maps=collisions)
    model = quantize_inference_model(build())
    lookup = model.sparse_arch.embedding_bag_collection._emb_modules[-1]
    lookup.set_index_remappings_array([torch.arange(19, -1, -1, dtype=torch.int32)])
    with pytest.raises(ValueError, match="remaps pruned ids"):
        bevel.torch.export_dlrm(model, tmp_path / "model")


# ---- The example ----


def test_the_example_trains_and_its_model_takes_a_new_row(
    root, data, tmp_path, monkeypatch, capsys
):
    table = data / "completejourney/transactions_sample.csv.gz"
    options = ["--user", "household_id", "--item", "product_id", "--out", str(tmp_path)]
    monkeypatch.syspath_prepend(root / "examples")
    monkeypatch.setattr(sys, "argv", ["train", str(table), *options])
    example = runpy.run_path(str(root / "examples/train_recommender.py"))
    assert example["auc"](np.array([1, 2, 2, 3, 0]), np.array([0, 1, 0, 1, 0])) == 5.5 / 6
    example["main"]()
    aucs = dict(re.findall(r"^(float32|int8|int4)\D+(0\.\d+)", capsys.readouterr().out, re.M))
    assert float(aucs["float32"]) > 0.65
    assert abs(float(aucs["int8"]) - float(aucs["float32"])) <= 0.002
    assert float(aucs["int4"]) > 0.65
    for dtype in "int8", "int4":
        tables = bevel.embedding.load(tmp_path / f"{dtype}.safetensors")
        assert {table.dtype for table in tables.values()} == {dtype}

    path, batch = tmp_path / "int8.safetensors", tmp_path / "held_out.safetensors"
    before = example["score_from_c"](root / "build/bevel", path, batch)
    held, maps = bevel.io.load(batch).arrays, bevel.io.load(path)
    [items] = [n for n in "01" if maps.metadata[f"bevel.model.maps.{n}.table"] == "items"]
    samples = np.repeat(np.arange(len(held["lengths"])) % len(before), held["lengths"])
    is_item = np.arange(len(samples)) >= len(before)  # the users' ids come first
    raw_id = held["ids"][is_item][0]
    [row] = maps.arrays[f"map.{items}.rows"][maps.arrays[f"map.{items}.raw_ids"] == raw_id]

    tables = bevel.embedding.load(path)
    tables["items"].set_rows([row], np.linspace(-3, 3, 16, dtype=np.float32)[None])
    bevel.embedding.save(path, tables)
    after = example["score_from_c"](root / "build/bevel", path, batch)
    uses_it = np.unique(samples[is_item & (held["ids"] == raw_id)])
    assert 0 < len(uses_it) < len(before) / 10
    np.testing.assert_array_equal(np.flatnonzero(after != before), uses_it)
