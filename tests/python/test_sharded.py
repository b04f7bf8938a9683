"""The sharded collection on real processes. sharded_scenarios.py has what the ranks check."""

import copy
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import sharded_exports as exports
import sharded_scenarios as scenarios
import torch

import bevel
from bevel.embedding import SGD, Table
from bevel.torch import ShardedEmbeddingBagCollection

LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    log = tmp_path_factory.mktemp("ranks") / "log"
    command = [sys.executable, Path(__file__).with_name("sharded_launcher.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        log.open("a") as errors,
        subprocess.Popen(command, stderr=errors, env=LOOPBACK, **pipes) as launcher,
    ):

        def run(ranks, scenario, *arguments, killed=()):
            errors.truncate(0)
            name = f"{scenario.__module__}:{scenario.__name__}"
            line = json.dumps([ranks, name, arguments], default=str)
            print(line, file=launcher.stdin, flush=True)
            expected = [-dict(killed).get(rank, 0) for rank in range(ranks)]
            assert json.loads(launcher.stdout.readline() or "[]") == expected, log.read_text()

        yield run


@pytest.fixture(scope="module")
def first_save(launch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    launch(3, scenarios.saves, folder, "row")
    return folder


@pytest.fixture
def saved(first_save, tmp_path):
    return shutil.copytree(first_save, tmp_path / "saved")


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(
    "scenario",
    [
        scenarios.equals_one_process,
        scenarios.equals_torch,
        scenarios.looks_up_unpooled,
        scenarios.rounds_halves_as_one_process,
        scenarios.takes_batches_that_differ_in_kind,
        scenarios.sends_the_documented_bytes,
    ],
)
def test_ranks(launch, scenario, ranks):
    launch(ranks, scenario)


@pytest.mark.parametrize("ranks", [2, 3])
def test_an_error_on_one_rank_is_raised_on_all(launch, ranks):
    launch(ranks, scenarios.shares_errors)


def test_export_and_deltas(launch, tmp_path):
    launch(2, exports.bevels_collection, tmp_path)


def test_export_and_deltas_of_torchrec(launch, tmp_path):
    from sharded_torchrec_exports import torchrecs_model  # tests/install runs the rest without it

    launch(2, torchrecs_model, tmp_path)


@pytest.mark.large
def test_an_export_holds_no_whole_table(launch, tmp_path):
    launch(2, exports.large_tables, tmp_path)


def test_ranks_with_little_or_no_memory(launch):
    launch(3, scenarios.follows_uneven_memory)


def test_replicas_stay_equal_or_are_refused(launch):
    launch(2, scenarios.keeps_replicas_equal)


def test_fully_shard(launch):
    launch(2, scenarios.trains_under_fsdp)


def test_a_part_of_the_rows_never_passes_for_all(launch, tmp_path):
    launch(2, scenarios.identifies_its_rows, tmp_path)


def test_a_group_of_some_ranks(launch):
    launch(3, scenarios.uses_a_smaller_group)


def test_memory_follows_the_share(launch, tmp_path):
    launch(3, scenarios.holds_only_its_share, tmp_path)


def test_a_checkpoint_loads_with_other_ranks(launch, saved):
    launch(2, scenarios.loads, saved, "row")
    launch(2, scenarios.loads, saved, "table")
    scenarios.loads(0, 1, saved, "auto")
    launch(2, scenarios.saves, saved, "table", "RowwiseAdagrad")
    assert len(list(saved.iterdir())) == 1 + 2
    launch(3, scenarios.loads, saved, "row", "RowwiseAdagrad")
    scenarios.saves(0, 1, saved / "other", "auto", "SGD")
    launch(3, scenarios.loads, saved / "other", "row", "SGD")


@pytest.mark.parametrize(
    ("victim", "when", "cause"),
    [
        (1, "backward", signal.SIGKILL),
        (2, "frozen", signal.SIGKILL),
        (0, "writing", signal.SIGXFSZ),
        (2, "writing", signal.SIGXFSZ),
        (0, "committing", signal.SIGKILL),
    ],
)
def test_a_lost_rank_is_an_error_and_leaves_the_checkpoint(launch, saved, victim, when, cause):
    launch(3, scenarios.loses_a_rank, saved, victim, when, killed={victim: cause})
    scenarios.loads(0, 1, saved, "auto")
    (saved / "notes.txt").write_text("mine")
    scenarios.saves(0, 1, saved, "auto")
    assert sorted(path.name[:5] for path in saved.iterdir()) == ["index", "notes", "shard"]


def test_a_failed_save_leaves_the_folder_as_it_was(launch, saved):
    before = {path: path.read_bytes() for path in saved.iterdir()}
    launch(2, scenarios.fails_to_save, saved)
    assert {path: path.read_bytes() for path in saved.iterdir()} == before


def test_half_an_update_is_neither_used_nor_saved(launch, tmp_path):
    launch(2, scenarios.fails_to_update, tmp_path)


@pytest.mark.parametrize("layout", ["torch", "fbgemm", "sbhalf"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "int2"])
def test_every_kind_of_table_loads_again(tmp_path, dtype, layout):
    tables = [Table.random(5, 8, dtype, seed=seed, layout=layout) for seed in range(2)]
    first, second = (ShardedEmbeddingBagCollection({"t": table}, {"f": "t"}) for table in tables)
    first.save(tmp_path)
    second.load(tmp_path)
    assert second.shards["t"].rows.tobytes() == tables[0].rows.tobytes()


def test_a_load_tells_the_given_optimizer_its_steps(tmp_path):
    scenarios.saves(0, 1, tmp_path, "auto", "SGD")
    optimizer = SGD(0.1)
    options = {"dtype": "bfloat16", "optimizer": optimizer}
    ShardedEmbeddingBagCollection(scenarios.TABLES, {}, **options).load(tmp_path)
    assert optimizer.steps == 3


def test_a_second_backward_pass_needs_retain_graph():
    sharded = scenarios.pair()[0]
    loss = sharded(scenarios.whole_batch(3, 0)).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    assert sharded.optimizer.steps == 2


def test_a_damaged_shard_changes_no_rank(launch, saved):
    [last], [middle] = saved.glob("*-2.safetensors"), saved.glob("*-1.safetensors")
    os.truncate(last, last.stat().st_size - 1)
    launch(2, scenarios.refuses_to_load, saved, f"rank 1: .*{last.name} is damaged")
    shutil.copy(middle, last)
    scenarios.refuses_to_load(0, 1, saved, f"{last.name} has the rows that were saved as")
    last.unlink()
    scenarios.refuses_to_load(0, 1, saved, last.name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "saved in format 2"),
        ({"save": "../other"}, "is damaged"),
        ({"steps": None}, "is damaged"),
        ({"shards": {name: [[0, 1, 2]] for name in scenarios.TABLES}}, "do not make up its rows"),
        ({"forms": {}}, "'items' is missing in the checkpoint"),
        ({"optimizer": "SGD"}, "the state of SGD, but this is Adagrad"),
    ],
)
def test_an_index_that_does_not_suit_is_refused(saved, change, message):
    arrays, metadata = bevel.io.load(saved / "index.safetensors")
    text = json.dumps(json.loads(metadata["bevel.sharded"]) | change)
    bevel.io.save(saved / "index.safetensors", arrays, {"bevel.sharded": text})
    scenarios.refuses_to_load(0, 1, saved, message)


def test_the_state_dict_does_not_pass_for_the_tables(tmp_path):
    trained, fresh = scenarios.pair()[0], scenarios.pair(None)[0]
    trained(scenarios.whole_batch(3, 0)).sum().backward()
    assert [x.numel() for x in (*trained.parameters(), *trained.buffers())] == [1]
    with pytest.raises(ValueError, match=r"call their load\(\) first"):
        fresh.load_state_dict(trained.state_dict())
    trained.save(tmp_path, trained.state_dict())
    fresh.load_state_dict(fresh.load(tmp_path))
    assert (fresh.shards["items"].rows == trained.shards["items"].rows).all()
    with pytest.raises(TypeError, match="cannot be pickled"):
        copy.deepcopy(trained)


def test_a_forgotten_process_group_is_named(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="init_process_group"):
        ShardedEmbeddingBagCollection({"t": (4, 2)}, {"f": "t"})


def test_a_torchrec_batch():
    batch = scenarios.whole_batch(3, 0, weighted=True)
    pytest.importorskip("torchrec")
    sharded, single = scenarios.pair(None, weighted=True)
    outs = [module(batch.to_torchrec()) for module in (sharded, single)]
    assert torch.equal(*outs)
    assert torch.equal(*(torch.autograd.grad(out.sum(), batch.weights)[0] for out in outs))


def test_the_example_under_torchrun(root, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    torchrun += ["--run-path", "--start-method", "fork"]  # which saves two imports of torch
    example = [root / "examples/train_sharded.py", tmp_path, "--steps", "30"]
    example += ["--export", tmp_path / "model"]
    result = subprocess.run(
        torchrun + example, env=LOOPBACK, capture_output=True, text=True, timeout=300, check=False
    )
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"saved step 30, loss (\S+)", result.stdout)[1]) < 0.6  # from 0.69
    whole = ShardedEmbeddingBagCollection({"users": (1000, 16), "items": (5000, 16)}, {})
    assert whole.load(tmp_path)["step"] == 30
    pairs = {"user": [[2], [1]], "item": [[3], [4]], "history": [[], []]}
    likely, unlikely = bevel.Model(tmp_path / "model").score(None, bevel.live.batch_of(pairs))
    assert likely > unlikely
