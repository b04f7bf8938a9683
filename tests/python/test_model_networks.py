"""Models of tables and any network, against NumPy."""

import itertools
import subprocess

import numpy as np
import pytest
from small_model import normal

import bevel
from bevel._graph import Graph
from bevel.jagged import KeyedJagged
from bevel.model import Feature, IdMap, save_batch, save_network

TABLES = {"users": normal(9, 3), "items": normal(20, 8)}
LENGTH = 6


def network(inputs, nodes, outputs, **constants):
    """Inputs and outputs map names to their sizes after the first. A node is (kind, inputs, output)
    and perhaps its attributes."""
    graph = Graph()
    for name, sizes in inputs.items():
        is_float = sizes or name.startswith("weights")
        graph.add_input(name, "float32" if is_float else "int64", [None, *sizes])
    for name, values in constants.items():
        graph.add_constant(name, np.asarray(values))
    for kind, operands, output, *attributes in nodes:
        graph.add_node(kind, operands.split(), [output], **dict(*attributes))
    for name, sizes in outputs.items():
        graph.add_output(name, "float32", [None, *sizes])
    return graph.finish()


def draw_bags(samples, shortest=0):
    random = np.random.default_rng(samples)
    return {
        key: [random.integers(9, size=n).tolist() for n in random.integers(*sizes, size=samples)]
        for key, sizes in {"user": (1, 2), "history": (shortest, LENGTH + 3)}.items()
    }


def padded(bags, table="items"):
    rows = np.zeros((len(bags), LENGTH, TABLES[table].shape[1]), np.float32)
    for sample, bag in enumerate(bags):
        rows[sample, : len(bag)] = TABLES[table][bag[:LENGTH]]
    return rows


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def open_model(path, features, net, on_bad_id="error", **options):
    save_network(path, TABLES, features, net, dtype="float32", **options)
    return bevel.Model(path, on_bad_id=on_bad_id)


# ---- Inputs and outputs ----


def test_features_of_any_widths_and_poolings_share_keys(path):
    features = [
        Feature("history", "items", "mean", padding_idx=2),
        Feature("user", "users"),
        Feature("history", "users", "max"),
    ]
    nodes = [("ReduceSum", "dense axis", "total", {"keepdims": 0})]
    net = network({"pooled": [14], "dense": [2]}, nodes, {"total": [], "pooled": [14]}, axis=[1])
    model, bags, dense = open_model(path, features, net), draw_bags(500), normal(500, 2)
    assert (model.keys, model.dense_width, model.outputs) == (("history", "user"), 2, 15)
    assert model.columns == {"total": slice(0, 1), "pooled": slice(1, 15)}
    assert "ReduceSum" in model.summary()
    scores = model.score(dense, KeyedJagged.from_lists(bags))
    for row, x, user, history in zip(scores, dense, *bags.values(), strict=True):
        counted = [each for each in history if each != 2]
        mean = TABLES["items"][counted].sum(0) / max(len(counted), 1)
        most = TABLES["users"][history].max(0) if history else np.zeros(3)
        np.testing.assert_allclose(row, [x.sum(), *mean, *TABLES["users"][user[0]], *most], 0, 1e-6)
    with pytest.raises(ValueError, match="dense is NULL"):
        model.score(None, KeyedJagged.from_lists(bags))


def test_only_the_features_that_were_weighted_take_weights(path):
    features = [Feature("user", "users"), Feature("user", "users", ignores_weights=True)]
    net = network({"pooled": [6]}, [], {"pooled": [6]})
    model = open_model(path, features, net, weighted=True)
    scores = model.score(None, KeyedJagged.from_lists({"user": [[4]]}, {"user": [[0.5]]}))
    assert scores.tolist() == [[*(TABLES["users"][4] / 2), *TABLES["users"][4]]]


def list_network():
    inputs = {"rows.0": [8], "offsets.history": [], "lengths.history": []}
    nodes = [
        ("JaggedToPadded", "rows.0 offsets.history length", "rows"),
        ("JaggedToPadded", "ids.history offsets.history length none", "whole"),
        ("Cast", "whole", "ids", {"to": 1}),
        ("JaggedToPadded", "weights.history offsets.history length", "weights"),
        ("Cast", "lengths.history", "lengths", {"to": 1}),
    ]
    outputs = {"rows": [LENGTH, 8], "ids": [LENGTH], "weights": [LENGTH], "lengths": []}
    inputs |= {"ids.history": [], "weights.history": []}
    return network(inputs, nodes, outputs, length=LENGTH, none=-1)


def test_a_network_reads_unpooled_rows_and_the_lists_of_a_key(path, root):
    maps = {"items": IdMap(np.arange(20) + 100)}
    features = [Feature("history", "items", "none")]
    model = open_model(path, features, list_network(), weighted=True, id_maps=maps)
    bags = draw_bags(900)["history"]
    raw = [[100 + each for each in bag] for bag in bags]
    lists = {"other": [[1]] * 4, "history": raw}
    batch = KeyedJagged.from_lists(lists, {k: [np.negative(x) for x in lists[k]] for k in lists})
    scores = model.score(None, batch)
    got = {name: scores[:, columns] for name, columns in model.columns.items()}
    ids = np.array([(bag + [-1] * LENGTH)[:LENGTH] for bag in raw])
    np.testing.assert_array_equal(got["rows"], padded(bags).reshape(900, -1))
    np.testing.assert_array_equal(got["ids"], ids)
    np.testing.assert_array_equal(got["weights"], np.where(ids < 0, 0, -ids))
    assert got["lengths"][:, 0].tolist() == [len(bag) for bag in bags]

    save_batch(path.with_name("batch"), None, batch.permute(["history"]))
    words = [root / "build/bevel", "score", path, path.with_name("batch"), "--request-size=7"]
    printed = subprocess.run([*words, "--seconds=0"], capture_output=True, text=True, check=True)
    np.testing.assert_array_equal(np.loadtxt(printed.stdout.splitlines(), np.float32), scores)


def test_samples_share_histories_whose_bad_ids_count_once(path):
    features = [Feature("history", "items", "none")]
    model = open_model(path, features, list_network(), "skip", weighted=True)
    inverse = np.arange(2000)[None] % 2
    batch = KeyedJagged(["history"], [3, 99, 5], [2, 1], np.ones(3, "f"), [2], inverse)
    rows = model.score(None, batch)[:, model.columns["rows"]]
    np.testing.assert_array_equal(rows, padded([[3], [5]]).reshape(2, -1)[inverse[0]])
    assert model.bad_ids == 1
    with pytest.raises(IndexError, match="position 1 of feature 'history' is 99"):
        bevel.Model(path).score(None, batch)


@pytest.mark.parametrize("mode", ["sum", "none"])
@pytest.mark.parametrize("samples", [3, 1000, 20_001])
def test_threads_change_no_score_no_count_and_no_message(path, mode, samples):
    """The largest request has several rounds of chunks for each worker."""
    nodes = [("MatMul", "pooled w", "y")]
    if mode == "none":
        nodes[:0] = [("JaggedToPadded", "rows.0 offsets.h n", "x"), ("Flatten", "x", "pooled")]
    inputs = {"pooled": [8]} if mode == "sum" else {"rows.0": [8], "offsets.h": []}
    net = network(inputs, nodes, {"y": [64]}, w=normal(8, 64), n=1)
    counting = open_model(path, [Feature("h", "items", mode)], net, "row0")
    ids, lengths = np.arange(samples) % 20, np.ones(samples, int)
    ids[samples // 2 :: 97] = 20
    twice = np.arange(2 * samples)[None] % samples
    batches = (
        KeyedJagged(["h"], ids, lengths),
        KeyedJagged(["h"], ids, lengths, None, [samples], twice),
    )
    expected = TABLES["items"][ids % 20] @ normal(8, 64)
    for threads, batch in itertools.product((1, 3), batches):
        bevel.set_num_threads(threads)
        counting.bad_ids, refusing = 0, bevel.Model(path)
        with pytest.raises(IndexError, match=f"position {samples // 2} of feature 'h' is 20"):
            refusing.score(None, batch)
        scores = counting.score(None, batch).reshape(-1, samples, 64)
        assert np.abs(scores - expected).max() < 1e-5
        assert counting.bad_ids == (ids == 20).sum()


@pytest.mark.parametrize(
    ("inputs", "sizes", "words"),
    [
        ({"image": [3]}, [3], "input 'image': a request has only dense, pooled"),
        ({"pooled": [4]}, [4], r"input 'pooled': it has shape \[\?, 4\], expected \[\?, 3\]"),
        ({"rows.0": [3]}, [3], "'rows.0': no unpooled feature has that number"),
        ({"rows.01": [8]}, [8], "'rows.01': no unpooled feature"),
        ({"dense": [None]}, [1], r"'dense': it has shape \[\?, \?\]"),
        ({"lengths.user": [2]}, [2], "'lengths.user': it has type float32"),
        ({"weights.user": []}, [], "the model is not weighted"),
        ({"pooled": [3]}, [None], "output 'pooled': .* expected the samples and then fixed sizes"),
    ],
)
def test_a_network_that_does_not_fit_is_refused(path, inputs, sizes, words):
    features = [Feature("user", "users"), Feature("history", "items", "none")]
    with pytest.raises((ValueError, TypeError), match=words):
        save_network(path, TABLES, features, network(inputs, [], dict.fromkeys(inputs, sizes)))
    assert not path.exists()


def test_an_output_that_is_not_by_sample_is_refused(path):
    net = network({"rows.0": [8]}, [], {"rows.0": [8]})
    model = open_model(path, [Feature("history", "items", "none")], net)
    with pytest.raises(ValueError, match=r"shape \[3, 8\], expected 8 score\(s\) for each of 2"):
        model.score(None, KeyedJagged.from_lists({"history": [[1], [2, 3]]}))


def test_a_dlrm_and_a_network_replace_each_other_whole(path):
    net = network({"pooled": [3]}, [], {"pooled": [3]})
    layers = [(normal(3, 2), None)], [(normal(1, 4), None)]
    for _ in range(2):
        model = open_model(path, [Feature("user", "users")], net)
        assert not any(name.startswith("top") for name in bevel.io.load(path).arrays)
        bevel.model.save(path, {"users": TABLES["users"]}, {"user": "users"}, *layers)
        assert not any(name.startswith("network") for name in bevel.io.load(path).arrays)
    path.write_bytes(b"")  # a copy needs its file no more
    scores = model.score(None, KeyedJagged.from_lists({"user": [[1]]}))
    np.testing.assert_array_equal(scores, TABLES["users"][1:2])


# ---- Sequences ----


def sequence_network(last, is_causal=1):
    """One layer of attention over two features of a history, and the token at `last`."""
    nodes = [
        ("JaggedToPadded", "rows.0 offsets.history length", "items"),
        ("JaggedToPadded", "rows.1 offsets.history length", "kinds"),
        ("Sum", "items kinds positions", "x"),
        ("MatMul", "x weights", "q"),
        ("Attention", "q x x", "y", {"is_causal": is_causal, "q_num_heads": 1, "kv_num_heads": 1}),
        ("Clip", "lengths.history least length", "kept"),
        ("Add", "kept last", "place"),
        ("Unsqueeze", "place axis", "places"),
        ("GatherND", "y places", "state", {"batch_dims": 1}),
    ]
    inputs = {"rows.0": [8], "rows.1": [8], "offsets.history": [], "lengths.history": []}
    constants = {"positions": normal(LENGTH, 8), "weights": normal(8, 8), "length": LENGTH}
    return network(inputs, nodes, {"state": [8]}, **constants, least=1, last=last, axis=[1])


@pytest.mark.parametrize(
    ("last", "is_causal"),
    [(-1, 1), (-1, 0), (-2, 1)],
    ids=["skips", "sees padding", "picks padding"],
)
def test_histories_give_what_padded_ones_would(path, tier, last, is_causal):
    features = [Feature("history", "items", "none")] * 2
    model = open_model(path, features, sequence_network(last, is_causal))
    bags = draw_bags(700)
    x = 2 * padded(bags["history"]).astype(np.float64) + normal(LENGTH, 8)
    weights = np.exp(x @ normal(8, 8) @ x.swapaxes(1, 2) / 8**0.5)
    weights *= np.tri(LENGTH) if is_causal else 1
    places = np.clip([len(bag) for bag in bags["history"]], 1, LENGTH) + last
    expected = (weights / weights.sum(-1, keepdims=True) @ x)[np.arange(700), places]
    batch = KeyedJagged.from_lists(bags)
    scores = model.score(None, batch)
    np.testing.assert_allclose(scores, expected, atol=2e-4)
    for chosen in [0], [1], [2], [699, 3, 50], np.arange(40), np.zeros(0, int):
        np.testing.assert_array_equal(model.score(None, batch.select(chosen)), scores[chosen])


def test_padding_takes_no_memory_where_nothing_reads_it():
    """Padded, the hidden layer would take 200 GB."""
    nodes = [
        ("JaggedToPadded", "rows offsets length", "x"),
        ("MatMul", "x up", "wide"),
        ("MatMul", "wide down", "y"),
        ("PaddedToJagged", "y offsets", "out"),
    ]
    up, down, rows = normal(2, 4096), normal(4096, 1), normal(5, 2)
    net = network({"rows": [2], "offsets": []}, nodes, {"out": [1]}, length=2**22, up=up, down=down)
    out = net.run({"rows": rows, "offsets": [0, 2, 2, 5]})["out"]
    np.testing.assert_allclose(out, rows @ up @ down, rtol=1e-4)


@pytest.mark.parametrize("kind", ["JaggedToPadded", "PaddedToJagged"])
@pytest.mark.parametrize("offsets", [[-1, 1, 2], [0, 3, 2], [0, 9, 2], []])
def test_bad_offsets_are_refused(kind, offsets):
    operands = "x offsets length" if kind == "JaggedToPadded" else "x offsets"
    net = network({"x": [2], "offsets": []}, [(kind, operands, "y")], {"y": []}, length=2)
    with pytest.raises((IndexError, ValueError), match=r"'offsets' (gives sample|is empty)"):
        net.run({"x": normal(2, 2), "offsets": offsets})
