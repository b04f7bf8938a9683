"""What a sharded save leaves alone, and what a load refuses. test_sharded.py has several ranks."""

import json

import numpy as np
import pytest
import torch

import bevel
from bevel.embedding import SGD, Adagrad, Table
from bevel.jagged import KeyedJagged
from bevel.torch import ShardedEmbeddingBagCollection


def make(names="tu", rows=6, optimizer=Adagrad, seed=0):
    tables = {name: Table.random(rows, 4, seed=seed, id=name) for name in names}
    features = {name: name for name in names}
    return ShardedEmbeddingBagCollection(tables, features, optimizer=optimizer and optimizer(1))


def train(module):
    module(KeyedJagged.from_lists({key: [[1]] for key in module.columns})).sum().backward()
    return module


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_holds(folder, module):
    (fresh := make(seed=9)).load(folder)
    for name, table in module.shards.items():
        np.testing.assert_array_equal(fresh.shards[name].rows, table.rows)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"names": "t"}, "table 'u' of shape"),
        ({"names": "vw"}, "table 't' of shape"),
        ({"rows": 5}, "table 't' of shape"),
        ({"optimizer": None}, "the state of Adagrad, which would be lost"),
        ({"optimizer": SGD}, "the state of Adagrad, which would be lost"),
        ({}, "an extra of step 1"),
    ],
)
def test_a_save_that_would_drop_something_is_refused(tmp_path, other, words):
    train(make()).save(tmp_path, {"epoch": 1})
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=words):
        make(**other).save(tmp_path)
    assert contents(tmp_path) == before


def test_an_update_of_rows_keeps_the_extra(tmp_path):
    (module := make()).save(tmp_path, {"epoch": 1})
    module.shards["t"].set_rows([0], np.ones((1, 4), np.float32))
    module.save(tmp_path)
    assert make().load(tmp_path) == {"epoch": 1}
    assert_holds(tmp_path, module)
    assert len(contents(tmp_path)) == 2


def test_files_that_are_not_of_the_replaced_save_stay(tmp_path):
    make().save(tmp_path)
    (tmp_path / "index.safetensors").rename(tmp_path / "best.safetensors")
    before = contents(tmp_path)
    for seed in 1, 2:
        make(seed=seed).save(tmp_path)
    assert contents(tmp_path).items() >= before.items()
    (tmp_path / "best.safetensors").replace(tmp_path / "index.safetensors")
    assert_holds(tmp_path, make())


def test_an_index_of_something_else_stays(tmp_path):
    bevel.io.save(tmp_path / "index.safetensors", {"vectors": np.ones(3)})
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="A save would replace it"):
        make().save(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("writer", [bevel.embedding, bevel.io])
@pytest.mark.parametrize("is_written", [False, True])
def test_an_interrupted_save_leaves_one_whole_checkpoint(tmp_path, monkeypatch, writer, is_written):
    def interrupted(*arguments, save=writer.save, **options):
        if is_written:
            save(*arguments, **options)
        raise KeyboardInterrupt

    old, new = make(), make(seed=1)
    old.save(tmp_path)
    monkeypatch.setattr(writer, "save", interrupted)
    with pytest.raises(KeyboardInterrupt):
        new.save(tmp_path)
    assert_holds(tmp_path, new if is_written and writer is bevel.io else old)
    assert len(contents(tmp_path)) == 2


def test_a_folder_takes_one_save_at_a_time(tmp_path, monkeypatch):
    def contested(*arguments, save=bevel.io.save, **options):
        with pytest.raises(RuntimeError, match="another save"):
            make(seed=1).save(tmp_path)
        save(*arguments, **options)

    monkeypatch.setattr(bevel.io, "save", contested)
    make().save(tmp_path)
    assert_holds(tmp_path, make())


@pytest.mark.parametrize("tensor", ["t", "u", "bevel.optimizer.u", "extra"])
def test_a_flipped_bit_is_refused_before_any_row_changes(tmp_path, tensor):
    train(make()).save(tmp_path, {"epoch": 1})
    [path] = tmp_path.glob("index*" if tensor == "extra" else "shard*")
    data = bytearray(path.read_bytes())
    size = int.from_bytes(data[:8], "little")
    data[8 + size + json.loads(data[8 : 8 + size])[tensor]["data_offsets"][1] - 1] ^= 1
    path.write_bytes(data)
    with pytest.raises(ValueError, match="checksum"):
        (module := make(seed=1)).load(tmp_path)
    for name, table in make(seed=1).shards.items():
        np.testing.assert_array_equal(module.shards[name].rows, table.rows)
    if tensor in ("t", "u"):
        with pytest.raises(ValueError, match="checksum"):
            ShardedEmbeddingBagCollection(bevel.embedding.load(path, "read_only"), {})


@pytest.mark.parametrize("field", ["format", "optimizer", "save", "forms"])
def test_names_from_an_index_are_escaped(tmp_path, field):
    make().save(tmp_path)
    arrays, metadata = bevel.io.load(tmp_path / "index.safetensors")
    index, name = json.loads(metadata["bevel.sharded"]), "\x1b[2J"
    index[field] = {name: index["forms"]["t"]} if field == "forms" else name
    index["shards"][name] = index["shards"]["t"]
    bevel.io.save(tmp_path / "index.safetensors", arrays, {"bevel.sharded": json.dumps(index)})
    for call in make().load, make().save:
        with pytest.raises(ValueError, match=r"damaged|\\x1b") as raised:
            call(tmp_path)
        assert str(raised.value).isprintable()


def test_a_state_dict_of_the_steps_alone_needs_a_load(tmp_path):
    train(make()).save(tmp_path)
    state, module = {"_extra_state": torch.tensor(1)}, train(make())
    with pytest.raises(ValueError, match=r"call their load\(\) first"):
        module.load_state_dict(state)
    module.load(tmp_path)
    assert not any(module.load_state_dict(state))
