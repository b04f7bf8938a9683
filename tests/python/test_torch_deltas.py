"""Deltas from a module that goes on training. test_sharded.py has those of several ranks."""

import re
import runpy
import sys

import numpy as np
import pytest
import torch
import torchrec
from torch import nn
from torchrec.modules import mc_modules
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

import bevel.torch
from bevel.torch import DeltaWriter, EmbeddingBagCollection, export_recommender


class Collisions(nn.Module):
    def __init__(self):
        super().__init__()
        configs = [torchrec.EmbeddingBagConfig(12, 4, "users", feature_names=["user"])]
        policy = mc_modules.LRU_EvictionPolicy()
        slots = mc_modules.MCHManagedCollisionModule(12, torch.device("cpu"), policy, 2)
        self.bags = ManagedCollisionEmbeddingBagCollection(
            torchrec.EmbeddingBagCollection(configs),
            mc_modules.ManagedCollisionCollection({"users": slots}, configs),
        )

    def forward(self, batch):
        return self.bags(batch)[0].values()


def users(start, stop):
    return bevel.live.batch_of({"user": [[f"user {i}"] for i in range(start, stop)]}).to_torchrec()


def test_evictions_reach_the_server(tmp_path):
    torch.manual_seed(0)
    model, path, everyone = Collisions(), tmp_path / "model", users(0, 40)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train(batch):
        for _ in range(4):
            optimizer.zero_grad()
            model.train()(batch).square().sum().backward()
            optimizer.step()

    train(users(0, 8))
    catalogue = torch.eye(4)
    export_recommender(model, (None, everyone), path, max_error=0, tables={"shops": catalogue})
    served, writer = bevel.Model(path), DeltaWriter(model, path)
    for step in 1, 2, 3:
        train(users(8 * step, 8 * step + 8))
        catalogue = torch.cat([catalogue, 2 * catalogue[-1:]])
        assert writer.write(tmp_path / str(step), {"shops": catalogue})["shops"] == 1
        served.apply(tmp_path / str(step))
        expected = model.eval()(everyone).detach()
        assert len(expected[8 * step :].unique(dim=0)) > 4  # the new users have rows
        np.testing.assert_array_equal(served.score(None, everyone), expected)
    assert served.search("shops", [0, 0, 0, 1], 1) == ([8], [6])

    with pytest.raises(ValueError, match=r"none of the tables \['shops', 'users'\]"):
        DeltaWriter(nn.Linear(1, 1), path)
    twins = nn.ModuleList(EmbeddingBagCollection({"users": (12, 4)}, {"a": "users"}) for _ in "ab")
    with pytest.raises(ValueError, match="several tables 'users'"):
        DeltaWriter(twins, path)
    with pytest.raises(ValueError, match="which the model has itself"):
        export_recommender(model, (None, everyone), path, tables={"users": catalogue})


def test_the_two_tower_example(root, data, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(sys, "argv", ["", str(data / "completejourney"), "--out", str(tmp_path)])
    with pytest.raises(SystemExit) as end:
        runpy.run_path(str(root / "examples/train_two_tower.py"), run_name="__main__")
    assert end.value.code == 0
    printed = capfd.readouterr().out
    _, before, after = map(float, re.findall(r"([\d.]+)% of later", printed))
    assert min(before, after) > 10  # chance is 0.5

    household, *bought = printed.partition("names.tsv ")[2].splitlines()[0].split()
    batch = bevel.live.batch_of({"household": [[household]], "history": [bought]})
    products = [line.split("\t")[0] for line in (tmp_path / "names.tsv").read_text().splitlines()]
    model = bevel.Model(tmp_path / "model.safetensors")
    model.apply(tmp_path / "1.delta")
    rows = model.search("catalogue", model.score(None, batch)[0], 10)[1]
    expected = [products[row] for row in rows if products[row] not in bought][:5]
    assert re.findall(r"(\d+)\t", printed.partition("version 1")[2]) == expected
