"""bevel.Network as a caller meets it."""

import array
import copy
import os
import pickle
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType

import array_api_strict
import numpy as np
import pytest
from onnx_cases import OPERATORS
from onnx_support import load, model, node
from processes import resident_changes

import bevel

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.integers(-4, 5, (50, 32)).astype(np.float32)  # so that every sum is exact
W = RANDOM.integers(-4, 5, (32, 256)).astype(np.float32)


@pytest.fixture(scope="module")
def net():
    nodes = [
        node("Gather", "table ids", "rows"),
        node("Mul", "rows scale", "x"),
        node("MatMul", "x w", "h", name="layer"),
        node("Relu", "h", "y"),
    ]
    inputs = {"ids": np.zeros((1, 1), np.int64), "scale": np.float32([1])}
    shapes = {"ids": ["batch", "tokens"], "scale": [1]}
    return load(model(nodes, inputs, {"table": TABLE, "w": W}, "y rows", shapes))


def check(net, ids, scale=(2,)):
    outputs = net.run({"ids": ids, "scale": scale})
    assert list(outputs) == ["y", "rows"]
    expected = np.maximum(2 * TABLE[np.asarray(ids, np.int64)] @ W, 0)
    np.testing.assert_array_equal(outputs["y"], expected, strict=True)
    return outputs["y"]


def test_inputs_of_any_kind_width_and_layout(net):
    ids = RANDOM.integers(0, 50, (6, 8))
    first = check(net, ids)
    kept = first.copy()
    for given in ids.T, ids[::-2, 1::3], ids.astype(np.uint8), ids > 9, ids.tolist(), [[]]:
        check(net, given)
    for scale in np.float16([2]), np.float64([2]), array.array("d", [2]), [2.0], range(2, 3):
        check(net, np.broadcast_to(np.int32(7), (2, 3)), scale)
    np.testing.assert_array_equal(first, kept)  # later runs leave it alone

    foreign = array_api_strict.asarray(ids)
    y = net.run(MappingProxyType({"ids": foreign, "scale": [2]}))["y"]
    assert type(y) is type(foreign)
    np.testing.assert_array_equal(np.from_dlpack(y), first)


def test_torch_tensors_come_back_as_such(net):
    import torch

    ids = torch.arange(12, dtype=torch.int32).reshape(3, 4).T
    y = net.run({"ids": ids, "scale": torch.tensor([2], dtype=torch.bfloat16)})["y"]
    assert torch.equal(y, torch.from_numpy(check(net, ids.numpy())))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"ids": [1, 2]}, ValueError, r"'ids' has shape \[2\], expected \[batch, tokens\]"),
        ({"ids": [[1.5]]}, TypeError, "'ids' has type float64, expected int64"),
        ({"ids": [[1], [1, 2]]}, ValueError, "'ids' has rows of several lengths"),
        ({"ids": [["a"]]}, TypeError, "'ids'"),
        ({"ids": "text"}, TypeError, "'ids'"),
        ({"ids": [[50]]}, IndexError, "50"),
        ({"ids": np.uint64([[2**63]])}, OverflowError, "does not fit its type, int64"),
        ({"scale": np.array([2])}, TypeError, "'scale' has type int64, expected float32"),
        ({"mask": [[1]]}, ValueError, "'mask' is unknown: the network takes 'ids', 'scale'"),
        ({"scale": None}, ValueError, "'scale' is missing"),
    ],
)
def test_a_wrong_input_is_named(net, change, error, words):
    inputs = {"ids": [[1]], "scale": [2]} | change
    with pytest.raises(error, match=words):
        net.run({name: given for name, given in inputs.items() if given is not None})
    check(net, [[3]])


def test_what_is_refused_outright(net):
    with pytest.raises(TypeError, match="inputs is a ndarray, expected a dict"):
        net.run(np.zeros(3))
    for duplicate in pickle.dumps, copy.deepcopy:
        with pytest.raises(TypeError, match="cannot be pickled or copied: save it"):
            duplicate(net)


def test_threads_share_a_network(net):
    barrier = threading.Barrier(8)

    def work(seed):
        random = np.random.default_rng(seed)
        barrier.wait()
        for turn in range(60):
            check(net, random.integers(0, 50, random.integers(1, 12, 2)))
            if turn % 25 == seed:
                bevel.trim()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_it(net, tmp_path):
    net.save(tmp_path / "net.safetensors")
    mapped, ids = bevel.Network(tmp_path / "net.safetensors"), RANDOM.integers(0, 50, (16, 64))
    bevel.set_num_threads(3)
    expected = check(net, ids)
    if (child := os.fork()) == 0:
        try:
            results = [each.run({"ids": ids, "scale": [2]})["y"] for each in (net, mapped)]
            os._exit(0 if np.array_equal(results, [expected] * 2) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_memory_stays_flat_over_changing_shapes_and_trim_gives_it_back(net, tmp_path):
    net.save(tmp_path / "net")
    growth, given_back = resident_changes(f"""
import numpy as np, bevel
net, random = bevel.Network({str(tmp_path / "net")!r}), np.random.default_rng(0)
ids, scale = np.zeros((8, 1024), np.int64), np.float32([2])
def run_many(count):
    for batch, tokens in random.integers(1, [4, 40], (count, 2)):
        net.run(dict(ids=ids[:batch, :tokens], scale=scale))
run_many(500)
with measured():
    run_many(10_000)
net.run(dict(ids=np.tile(ids, 8), scale=scale))  # its arena has 64 MiB of y
with measured():
    bevel.trim()
""")
    assert growth < 1 << 20
    assert given_back < -(60 << 20)


def test_a_profile_has_each_node(net):
    profile = net.profile({"ids": np.zeros((4, 64), np.int64), "scale": [2]}, runs=2)
    assert [(timing.name, timing.kind) for timing in profile] == list(net.nodes)
    assert all(timing.seconds > 0 for timing in profile)


def test_the_summary_says_what_was_fused_and_what_was_not():
    name = "x\n\x1b[2J"
    nodes = [
        node("Conv", [name, "w"], "a", pads=[1] * 4),
        node("Add", ["a", name], "b"),
        node("Relu", "b", "c"),
        node("Softmax", "c", "d", axis=1),
        node("MatMul", "d d", "y", name="product\x07"),
    ]
    inputs = {name: np.zeros((1, 16, 4, 4), np.float32)}
    constants = {"w": np.zeros((16, 16, 3, 3), np.float32)}
    assert load(model(nodes, inputs, constants, shapes={name: ["n", 16, None, 4]})).summary() == (
        "inputs:\n"
        "  x\\x0a\\x1b[2J: float32, [n, 16, ?, 4]\n"
        "outputs:\n"
        "  y: any type, any shape\n"
        f"weights: {(16 * 36 + 1) * 16 * 4} bytes in 2 constant(s)\n"
        "nodes after fusion: 3\n"
        "     1 PackedConv: 1 with Relu, 1 with Winograd's algorithm, 1 with a residual\n"
        "     1 Softmax\n"
        "     1 MatMul\n"
        "not fused:\n"
        "     1 attention that stores its scores, first at product\\x07"
    )


def test_a_signal_stops_a_long_run():
    """Before its last node, which would fail."""
    nodes = [node("MatMul", f"x{i} x{i}", f"x{i + 1}") for i in range(300)]
    inputs = {"x0": np.eye(1024, dtype=np.float32), "ids": np.array([1024])}
    net = load(model([*nodes, node("Gather", "x300 ids", "y")], inputs))

    def stop(*_):
        raise TimeoutError

    handler = signal.signal(signal.SIGALRM, stop)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(TimeoutError) as stopped:
            net.run(inputs)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
    assert stopped.value.__context__ is None
    assert net.run({"x0": [[1]], "ids": [0]})["y"] == 1


def test_the_manual_lists_the_operators(root):
    listed = re.search(r"It has these:\n\n(.*?)\.\n", (root / "docs/onnx.md").read_text(), re.S)
    assert set(re.findall(r"\w+", listed[1])) == OPERATORS
