"""Bevel's own file of a network."""

import json
import os

import numpy as np
import pytest
from onnx_support import assert_same_bits, graph, load, model, node, run
from safetensors.numpy import load_file, save_file

import bevel

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def encoder(rows=100):
    """Its table is looked into, its weights are packed, and its masks are views of one constant."""
    nodes = [
        node("Gather", "table ids", "x"),
        node("MatMul", "x w", "h"),
        node("Slice", "mask start end axis back", "reversed"),
        node("Transpose", "mask", "turned"),
        node("Expand", "one size", "ones"),
        node("Concat", "h ones", "y", axis=0),
    ]
    constants = {"table": normal(rows, 64), "w": normal(64, 80), "mask": normal(70, 90)}
    constants |= {"start": [-1], "end": [2], "axis": [1], "back": [-3], "size": [3, 80]}
    constants |= {"one": np.float32([1]), "empty": np.zeros((0, 3), np.int8), "flag": True}
    inputs = {"ids": np.array([3, 1, rows - 1])}
    outputs = "y reversed turned mask empty flag"
    return model(nodes, inputs, constants, outputs, {"ids": ["tokens"]}), inputs


def branches():
    """A subgraph with a constant of its own, and an edge from outside."""
    then = graph([node("MatMul", "x w", "a")], constants={"w": normal(4, 4)})
    otherwise = graph([node("Transpose", "x", "b")])
    nodes = [node("If", "flag", "y", then_branch=then, else_branch=otherwise)]
    inputs = {"x": normal(4, 4), "flag": np.array(True)}
    return model(nodes, inputs), inputs


@pytest.fixture
def path(tmp_path):
    load(encoder()[0]).save(path := tmp_path / "net.safetensors")
    return path


def place_of(path, name):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    return start + json.loads(data[8:start])[name]["data_offsets"][0]


def flip(path, name):
    data = bytearray(path.read_bytes())
    data[place_of(path, name) + 5] ^= 1
    path.write_bytes(data)


def with_graph(path, change):
    """Another writer's copy, which has no checksums."""
    tensors = load_file(path)
    tensors["network.graph"] = np.frombuffer(change(tensors["network.graph"].tobytes()), np.uint8)
    save_file(tensors, copy := path.with_name("copy.safetensors"), {"bevel.network": "1"})
    return copy


@pytest.mark.parametrize("make", [encoder, branches])
def test_a_saved_network_is_the_same(make, tmp_path, tier):
    proto, inputs = make()
    first = load(proto)
    first.save(path := tmp_path / "net.safetensors")
    again = bevel.Network(path)
    assert (again.inputs, again.outputs, again.nodes) == (first.inputs, first.outputs, first.nodes)
    written = path.read_bytes()
    again.save(path)  # over the file that it is mapped from
    assert path.read_bytes() == written
    path.unlink()
    assert_same_bits(run(again, inputs), run(first, inputs))
    if "flag" in inputs:
        np.testing.assert_array_equal(run(again, inputs | {"flag": False})[0], inputs["x"].T)


def test_weights_are_aligned_and_stored_once(path):
    tensors = load_file(path)
    assert all(place_of(path, name) % 64 == 0 for name in tensors if "weights" in name)
    assert os.path.getsize(path) < 4 * (100 * 64 + 64 * 96 + 70 * 90) + 4000


def test_a_smaller_network_leaves_nothing_of_the_old_one(path):
    bevel.io.save(path, {"labels": np.arange(3)}, {"author": "me"})
    load(model([node("Transpose", "x", "y")], {"x": normal(2, 2)})).save(path)
    arrays, metadata = bevel.io.load(path)
    assert set(arrays) == {"labels", "network.graph", "network.weights.0"}
    assert metadata == {"author": "me", "bevel.network": "1"}


def test_other_kinds_of_file_are_not_replaced(path, tmp_path):
    net = bevel.Network(path)
    (onnx := tmp_path / "model.onnx").write_bytes(encoder()[0].SerializeToString())
    bevel.io.save(arrays := tmp_path / "arrays.safetensors", {"x": normal(3)})
    for other, words in (onnx, "an ONNX model"), (arrays, "plain arrays"):
        before = other.read_bytes()
        with pytest.raises(ValueError, match=words):
            net.save(other)
        assert other.read_bytes() == before
    with pytest.raises(ValueError, match=r"holds plain arrays.*not saved as a network"):
        bevel.Network(arrays)
    with pytest.raises(ValueError, match="holds a network"):
        bevel.embedding.save(path, {"items": bevel.embedding.Table.wrap(normal(3, 4))})


def test_damage_to_any_tensor_is_found(path):
    whole = path.read_bytes()
    for name in load_file(path):
        flip(path, name)
        with pytest.raises(ValueError, match=f"'{name}' is damaged"):
            bevel.Network(path)
        path.write_bytes(whole)


def test_a_vast_table_is_read_only_when_asked(tmp_path):
    table = np.zeros((129 << 10, 256), np.float32)
    inputs = {"ids": np.array([7])}
    path = tmp_path / "net.safetensors"
    load(model([node("Gather", "table ids", "y")], inputs, {"table": table})).save(path)
    with path.open("r+b") as file:
        file.seek(64 << 20)
        file.write(b"x")
    net = bevel.Network(path)
    np.testing.assert_array_equal(run(net, inputs)[0], table[7:8])
    with pytest.raises(ValueError, match="damaged"):
        bevel.Network(path, verify=True)
    with pytest.raises(ValueError, match="damaged"):
        net.save(tmp_path / "copy.safetensors")
    with pytest.raises(MemoryError, match="memory_limit"):
        bevel.Network(path, memory_limit=100 << 20)


def test_later_files_are_refused_by_name(path):
    renamed = with_graph(
        path, lambda b: b.replace(b"Gather", b"Sift", 1).replace(b"Concat", b"Weld", 1)
    )
    with pytest.raises(ValueError, match="lacks Sift, Weld"):
        bevel.Network(renamed)
    save_file(load_file(path), renamed, {"bevel.network": "2"})
    with pytest.raises(ValueError, match="format 2: load it with a later Bevel"):
        bevel.Network(renamed)


@pytest.mark.parametrize("make", [encoder, branches, None])
def test_a_mutated_graph_is_refused_or_runs(make, root, tmp_path):
    if make:
        proto, inputs = make()
        net = load(proto)
    else:  # with every fused kind
        net = bevel.Network(root / "tests/compatibility/saved/network-1.safetensors")
        inputs = {"image": normal(1, 2, 4, 6), "mask": np.array([[1] * 5 + [0] * 3])}
    net.save(path := tmp_path / "net.safetensors")
    copy = with_graph(path, bytes)
    assert_same_bits(run(bevel.Network(copy), inputs), run(net, inputs))
    start, random, outcomes = place_of(copy, "network.graph"), np.random.default_rng(1), set()
    with copy.open("r+b") as file:
        for at, byte in [*enumerate(load_file(copy)["network.graph"].tolist(), start)] * 2:
            mutation = random.choice([0, 1, 2, 255, byte ^ 1 << random.integers(8)])
            os.pwrite(file.fileno(), bytes([mutation]), at)
            try:
                mutant = bevel.Network(copy, at % 2 == 1, memory_limit=1 << 24)
                mutant.summary()
                mutant.run(inputs)
                outcomes.add("ran")
            except (ValueError, TypeError, IndexError, OverflowError, MemoryError):
                outcomes.add("refused")
            os.pwrite(file.fileno(), bytes([byte]), at)
    assert outcomes == {"ran", "refused"}
