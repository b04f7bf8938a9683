"""TorchRec's own models, exported and scored beside themselves, and the training example."""

import gzip
import re
import runpy
import sys
from argparse import Namespace

import numpy as np
import pandas as pd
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


# ---- The example ----


def test_int8_keeps_the_auc_on_real_purchases(root, data, tmp_path, monkeypatch, capsys):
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


@pytest.fixture
def read(root, tmp_path):
    reader = runpy.run_path(str(root / "examples/interactions.py"))["read"]

    def run(content, name="table.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        found = reader(tmp_path / name, "user_id", "item_id", **options)
        return found.users.tolist(), found.items.tolist(), found.skipped

    return run


def test_tables_as_people_save_them(read):
    large = 2**53 + 1
    plain, expected = f"user_id,item_id\n7,100000\n8,\n9,{large}\n", ([7, 9], [100000, large], 1)
    frame = pd.DataFrame({"user_id": [7.0, 8, 9], "item_id": pd.array([100000, None, large])})
    for content in [
        plain,
        plain.encode("utf-16"),
        "\ufeff" + plain.replace("\n", "\r\n").replace(",", "\t"),
        f'Sales, May\n\nnote; Item ID ;"User ID"\n"a;\nb";1e+05;7,0\n;;\n;N/A;8\n; {large} ;9;\n',
        f"user_id,item_id,shop\n7,100000,caf\xe9\nuser_id,item_id,shop\n8\n9,{large},".encode(
            "cp1252"
        ),
        frame.to_parquet(),
        frame.set_index("user_id").to_parquet(),
        frame.astype({"item_id": "string"}).astype("category").to_parquet(),
    ]:
        assert read(content) == expected
    assert read(gzip.compress(plain.encode()), "table.csv.gz") == expected
    assert read(plain.encode("utf-16-le"), encoding="utf-16-le") == expected
    users, items, _ = read("user_id,item_id\nann,tea\nbob,tea\n ann ,1\n")
    assert users[0] == users[2] != users[1]
    assert items[0] == items[1] != items[2]


def test_folders_are_read_and_damage_is_reported(root, tmp_path):
    example = runpy.run_path(str(root / "examples/interactions.py"))
    pd.DataFrame({"u": [1, 2], "i": [3, 4]}).to_parquet(tmp_path / "parts", partition_cols=["u"])
    found = example["read"](tmp_path / "parts", "u", "i")
    assert (found.users.tolist(), found.items.tolist()) == ([1, 2], [3, 4])
    for name in "table.csv.gz", "table.tar", "table.csv.xz":
        (tmp_path / name).write_bytes(gzip.compress(b"")[:10] + b"\xff" * 20)
        with pytest.raises(SystemExit, match="cannot read"):
            example["read_or_exit"](
                Namespace(table=tmp_path / name, user="u", item="i", encoding="utf-8")
            )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("user,item\n1,2\n", "no line has the columns .* the first is 'user,item'"),
        ("user_id,item_id,item_id\n1,2,3\n", "2 columns called 'item_id'"),
        ("user_id,item_id\n1,2\n1,3.16252E+10\n", "row 3, item_id .* lost digits"),
        ("user_id;item_id\n1.000;2\n", "row 2, user_id .* thousands separators"),
        ("user_id,item_id\n1,234,5\n", "row 2 has more fields"),
        ("user_id,item_id\n007,1\n7,1\n", "one id or two"),
        (b"user_id,item_id\n1,caf\xe9\n", "row 2, item_id .* --encoding"),
        (pd.DataFrame({"user_id": [1], "item_id": [2.0**60]}).to_parquet(), "lost digits"),
        (
            pd.DataFrame({"user_id": [1], "item_id": np.float32([2**24])}).to_parquet(),
            "lost digits",
        ),
    ],
    ids=range(9),
)
def test_ambiguous_tables_are_refused(read, content, words):
    with pytest.raises(ValueError, match=words):
        read(content)
