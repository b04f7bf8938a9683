"""Reductions, softmax and norms, in any layout."""

import itertools

import numpy as np
import pytest
from onnx_support import (
    assert_close,
    assert_same_bits,
    check,
    load,
    model,
    node,
    run,
    run_everywhere,
)

F = np.float32
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

REDUCTIONS = {
    "ReduceSum": np.sum,
    "ReduceMean": np.mean,
    "ReduceMax": np.max,
    "ReduceMin": np.min,
    "ReduceProd": np.prod,
    "ReduceL1": lambda x, axes: abs(x).sum(axes),
    "ReduceSumSquare": lambda x, axes: (x * x).sum(axes),
    "ReduceL2": lambda x, axes: np.sqrt((x * x).sum(axes)),
    "ReduceLogSum": lambda x, axes: np.log(x.sum(axes)),
    "ReduceLogSumExp": lambda x, axes: np.log(np.exp(x).sum(axes)),
}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(F)


def in_any_layout(nodes, x, constants=None, **more):
    """The outputs, which have the same bits however x lies in memory."""
    _, outputs = run_everywhere(model(nodes, {"x": x}, constants, **more), {"x": x})
    for order in itertools.permutations(range(x.ndim)):
        stored = {"stored": np.ascontiguousarray(x.transpose(order))}
        view = node("Transpose", "stored", "x", perm=np.argsort(order).tolist())
        assert_same_bits(
            run(load(model([view, *nodes], stored, constants, **more)), stored), outputs
        )
    return outputs


@pytest.mark.parametrize("axes", [(0,), (1,), (-1,), (0, 1), (2, 0), (1, 2), (0, 1, 2)])
@pytest.mark.parametrize("dtype", [F, np.float64, np.int32])
def test_reductions(axes, dtype):
    x = (normal(3, 37, 21) * 3 if dtype is np.int32 else 1 + normal(3, 37, 21) / 50).astype(dtype)
    names = list(REDUCTIONS)[: 8 if dtype is np.int32 else None]
    nodes = [node(kind, "x axes", kind, keepdims=0) for kind in names]
    got = in_any_layout(nodes, x, {"axes": np.array(axes)}, outputs=names)
    wide = x.astype(np.int64 if dtype is np.int32 else np.float64)
    expected = [np.asarray(REDUCTIONS[kind](wide, axes)).astype(dtype) for kind in names]
    assert_close(got, expected, rtol=1e-5 if dtype is F else 1e-12, atol=0)


@pytest.mark.parametrize("length", [1, 2, 7, 8, 15, 16, 17, 33, 300, 2100])
def test_lines_of_any_length_keep_nan_to_themselves(length):
    x = normal(35, length)
    x[3, length // 2] = np.nan
    names = ["ReduceSum", "ReduceMax", "ReduceMin"]
    nodes = [node(kind, "x axes", kind, keepdims=0) for kind in names]
    nodes += [
        node("ArgMax", "x", "top", axis=1, keepdims=0),
        node("Softmax", "x", "p"),
        node("LogSoftmax", "x", "log"),
    ]
    got = in_any_layout(nodes, x, {"axes": np.array([1])}, outputs=[*names, "top", "p", "log"])
    log = x - np.log(np.exp(x.astype(np.float64)).sum(1, keepdims=True))
    assert_close(
        got, [x.sum(1), x.max(1), x.min(1), x.argmax(1), np.exp(log).astype(F), log.astype(F)]
    )


def test_masked_padding_changes_no_bit_of_a_softmax():
    x = normal(5, 13)
    net = load(model([node("Softmax", "x", "y")], {"x": x}))
    for padding, mask in [(1, -np.inf), (20, -1e4), (100, np.finfo(F).min)]:
        widths = (0, 0), (0, padding)
        padded = run(net, {"x": np.pad(x, widths, constant_values=mask)})
        assert_same_bits(padded, [np.pad(run(net, {"x": x})[0], widths)])


def test_empty_reductions_and_default_axes():
    for kind in ("ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceLogSumExp"):
        for shape in ((2, 0, 3), (0, 2, 3), (2, 3, 0)):
            check([node(kind, "x axes", "y")], {"x": normal(*shape)}, {"axes": np.array([1])})
        check([node(kind, "x", "y")], {"x": normal(4, 5)})
        check([node(kind, "x", "y", noop_with_empty_axes=1)], {"x": normal(4, 5)})
    for kind in ("ReduceMax", "ReduceMin"):
        check([node(kind, "x axes", "y")], {"x": normal(9, 2) > 0}, {"axes": np.array([1])})
    with pytest.raises(ValueError, match="empty along axis 1"):
        in_any_layout([node("ArgMax", "x", "y", axis=1)], normal(2, 0))


@pytest.mark.parametrize("dtype", [F, np.float64, np.int64, np.uint8])
def test_searches_break_ties_either_way(dtype):
    x = np.random.default_rng(0).integers(0, 4, (6, 9, 300)).astype(dtype)
    for kind, search in {"ArgMax": np.argmax, "ArgMin": np.argmin}.items():
        nodes = [node(kind, "x", "ab"[i], axis=1, select_last_index=i) for i in (0, 1)]
        expected = [search(x, 1, keepdims=True), 8 - search(x[:, ::-1], 1, keepdims=True)]
        assert_same_bits(in_any_layout(nodes, x, outputs="a b"), expected)


@pytest.mark.parametrize(
    ("kind", "shapes", "attributes"),
    [
        ("GlobalAveragePool", [], {}),
        ("GlobalMaxPool", [], {}),
        ("Softmax", [], {"axis": 1}),
        ("LayerNormalization", [(19,), (19,)], {}),
        ("LayerNormalization", [(70, 19)], {"axis": -2, "epsilon": 0.1}),
        ("LayerNormalization", [(12, 1, 19), (19,)], {}),
        ("RMSNormalization", [(19,)], {}),
        ("InstanceNormalization", [(12,), (12,)], {}),
        ("GroupNormalization", [(12,), (12,)], {"num_groups": 3}),
        ("BatchNormalization", [(12,)] * 4, {"epsilon": 0.01}),
        ("LpNormalization", [], {"axis": 1}),
        ("LpNormalization", [], {"p": 1}),
    ],
)
def test_norms_and_pools(kind, shapes, attributes):
    x = normal(2, 12, 70, 19) + normal(12, 1, 1)
    x[0, :, 0] = 0
    constants = {f"w{i}": abs(normal(*shape, seed=i)) for i, shape in enumerate(shapes)}
    nodes = [node(kind, ["x", *constants], "y", **attributes)]
    _, expected = check(nodes, {"x": x}, constants, opset=23 if "RMS" in kind else 21)
    assert_same_bits(in_any_layout(nodes, x, constants), expected)
    assert_same_bits(run(load(model(nodes, {"x": x}, constants)), {"x": x[1:]}), [expected[0][1:]])


def test_a_large_mean_does_not_hide_the_variance():
    x = 4096 + normal(3, 4, 64)
    wide = x.astype(np.float64)
    mean, inverse = wide.mean(-1, keepdims=True), 1 / wide.std(-1, keepdims=True)
    nodes = [
        node("LayerNormalization", "x w", "y mean inverse"),
        node("InstanceNormalization", "x one zero", "z"),
    ]
    constants = {"w": np.ones(64, F), "one": np.ones(4, F), "zero": np.zeros(4, F)}
    got = in_any_layout(nodes, x, constants, outputs="y z mean inverse")
    y = (wide - mean) * inverse
    assert_close(got, [a.astype(F) for a in (y, y, mean, inverse)], atol=1e-3)


def test_a_likely_class_keeps_the_digits_of_its_log_probability():
    (y,) = in_any_layout([node("LogSoftmax", "x", "y")], F([[0, -30, -30], [0, 0, -30]]))
    np.testing.assert_allclose(y[:, 0], [-2 * np.exp(-30), -np.log(2)], rtol=1e-6)


def test_a_batch_norm_in_training_mode_uses_and_reports_the_batch_s_statistics():
    rng = np.random.default_rng(0)
    x, parts = rng.standard_normal((2, 3, 9), np.float32), rng.random((4, 3), np.float32)
    norm = node("BatchNormalization", "x s b m v", "n mean variance", training_mode=1, momentum=0.7)
    check(
        [norm, node("Relu", "n", "y")],
        {"x": x},
        dict(zip("sbmv", parts, strict=True)),
        "y mean variance",
    )
