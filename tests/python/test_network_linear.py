"""MatMul, Gemm, and the Linear nodes that are made of them."""

import numpy as np
import pytest
from onnx_support import (
    assert_close,
    assert_same_bits,
    check,
    kinds,
    load,
    model,
    node,
    run,
    run_everywhere,
)


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def weights(depth, columns, seed=0):
    return floats(depth, columns, seed=seed) / np.float32(depth**0.5)


MATMUL = [node("MatMul", "a b", "y")]
BIASED = [node("MatMul", "x w", "p"), node("Add", "b p", "h")]


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((5,), (5,)),
        ((5,), (5, 3)),
        ((4, 5), (5,)),
        ((5,), (2, 3, 5, 4)),
        ((2, 3, 4, 5), (5,)),
        ((4, 5), (1, 1, 5, 19)),
        ((4, 5), (3, 5, 19)),
        ((2, 3, 7, 5), (2, 3, 5, 33)),
        ((2, 1, 7, 5), (3, 5, 17)),
        ((2, 1, 3, 7, 5), (4, 1, 5, 2)),
        ((3, 4, 1), (3, 1, 6)),
        ((3, 0), (0, 4)),
        ((2, 3, 0), (2, 0, 4)),
        ((0, 3), (3, 4)),
        ((2, 3), (3, 0)),
        ((0, 2, 3), (1, 3, 4)),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.int64])
def test_matmul_follows_numpy(a, b, dtype):
    a, b = (np.rint(floats(*shape) * 9).astype(dtype) for shape in (a, b))
    for inputs, constants in [({"a": a, "b": b}, {}), ({"a": a}, {"b": b}), ({"b": b}, {"a": a})]:
        _, (y,) = run_everywhere(model(MATMUL, inputs, constants), inputs)
        np.testing.assert_array_equal(y, np.asarray(a @ b), strict=True)


def test_integer_sums_wrap():
    inputs = {"a": np.full((2, 3), 2**30 + 1, np.int32), "b": np.full((3, 2), -7, np.int32)}
    (y,) = run(load(model(MATMUL, inputs)), inputs)
    np.testing.assert_array_equal(y, inputs["a"] @ inputs["b"])


@pytest.mark.parametrize(
    ("a", "b"), [((2, 3), (4, 2)), ((), (1, 2)), ((2, 2, 3), (3, 3, 2)), ((3,), (4,))]
)
def test_shapes_that_do_not_fit_are_refused(a, b):
    inputs = {"a": np.zeros(a, np.float32), "b": np.zeros(b, np.float32)}
    for constants in ({}, {"b": inputs.pop("b")}):
        given = inputs if constants else {**inputs, "b": np.zeros(b, np.float32)}
        with pytest.raises(ValueError, match=r"multiplied|broadcast"):
            run(load(model(MATMUL, given, constants)), given)


@pytest.mark.parametrize("a_perm", [(0, 2, 1, 3), (2, 0, 3, 1), (1, 0, 2, 3)])
@pytest.mark.parametrize("b_perm", [(0, 2, 3, 1), (3, 1, 0, 2)])
def test_matmul_of_transposed_batches(a_perm, b_perm):
    a = floats(2, 3, 7, 20).transpose(np.argsort(a_perm)).copy()
    b = floats(2, 3, 20, 18).transpose(np.argsort(b_perm)).copy()
    turn = [node("Transpose", "u", "a", perm=a_perm), node("Transpose", "v", "b", perm=b_perm)]
    check(turn + MATMUL, {"u": a, "v": b})


@pytest.mark.parametrize("columns", [1, 8, 13, 16, 24, 47, 64, 100])
@pytest.mark.parametrize("depth", [3, 1100])
def test_a_row_has_the_same_bits_in_any_tile(depth, columns):
    x, r = floats(21, depth), floats(21, columns)
    constants = {"w": weights(depth, columns), "b": floats(columns)}
    nodes = [*BIASED, node("Relu", "h", "g"), node("Add", "g r", "y")]
    net, (y,) = check(nodes, {"x": x, "r": r}, constants)
    assert kinds(net) == ["Linear"]
    for rows in range(1, 17):
        assert_same_bits(run(net, {"x": x[-rows:], "r": r[-rows:]}), [y[-rows:]])


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(401, 70, 90), (50, 1030, 40), (2, 64, 900)]
)
def test_products_that_threads_share(rows, depth, columns):
    constants = {"w": weights(depth, columns), "b": floats(columns)}
    check(BIASED, {"x": floats(rows, depth)}, constants)


def test_nan_and_infinity_stay_in_their_rows():
    x = floats(8, 9)
    x[2, 3], x[5, 0] = np.nan, np.inf
    nodes = [*BIASED, node("Relu", "h", "y")]
    proto = model(nodes, {"x": x}, {"w": weights(9, 32), "b": floats(32)})
    _, (y,) = run_everywhere(proto, {"x": x})
    assert np.isnan(y[2]).all()
    assert np.isfinite(np.delete(y, [2, 5], axis=0)).all()


@pytest.mark.parametrize("special", [0, np.inf])
def test_zeros_after_a_relu_still_meet_an_infinite_weight(special):
    w = weights(150, 140)
    w[7, 3] = special
    nodes = [node("Relu", "u", "x"), *BIASED, node("Gelu", "h", "g"), node("Add", "g r", "y")]
    inputs = {"u": floats(2, 20, 150) - 1, "r": floats(2, 20, 140)}
    _, (y,) = run_everywhere(model(nodes, inputs, {"w": w, "b": floats(140)}), inputs)
    assert np.isnan(y[inputs["u"][..., 7] <= 0, 3]).all() == bool(special)
    assert np.isfinite(np.delete(y, 3, axis=-1)).all()


@pytest.mark.parametrize("c_shape", [None, (), (6,), (1, 6), (4, 1), (4, 6)])
@pytest.mark.parametrize(
    "attributes", [{}, {"transB": 1, "alpha": 0.5}, {"transA": 1, "beta": -2.0}, {"beta": 0.25}]
)
def test_gemm(c_shape, attributes):
    a, b = floats(4, 5), floats(5, 6)
    a = a.T.copy() if "transA" in attributes else a
    operands = {"b": b.T.copy() if "transB" in attributes else b}
    if c_shape is not None:
        operands["c"] = floats(*c_shape)
    nodes = [node("Gemm", ["a", *operands], "y", **attributes)]
    check(nodes, {"a": a, **operands})
    check(nodes, {"a": a}, operands)


@pytest.mark.parametrize("shape", [(5,), (2, 6, 5)])
def test_the_latest_gemm_takes_any_rank(shape):
    a, operands = floats(*shape), {"b": floats(5, 6), "c": floats(6)}
    for inputs, constants in [({"a": a}, operands), ({"a": a, **operands}, {})]:
        got = run(load(model([node("Gemm", "a b c", "y")], inputs, constants, opset=29)), inputs)
        assert_close(got, [a @ operands["b"] + operands["c"]])


@pytest.mark.parametrize("activation", ["Relu", "Gelu", "Sigmoid", "Tanh", "HardSwish"])
def test_a_layer_becomes_one_node(activation):
    nodes = [
        node("Transpose", "t", "w"),
        *BIASED,
        node("Mul", "gamma h", "scaled"),
        node("Div", "scaled eight", "small"),
        node("Sub", "small b", "shifted"),
        node(activation, "shifted", "g"),
        node("Add", "r g", "y"),
    ]
    constants = {"t": weights(35, 20), "b": floats(35), "gamma": floats(1, 1, 35)}
    inputs = {"x": floats(2, 9, 20), "r": floats(2, 9, 35)}
    net, _ = check(nodes, inputs, {**constants, "eight": np.float32(8)})
    assert kinds(net) == ["Linear"]


def test_batch_norm_is_folded_only_where_its_channels_are_the_columns():
    constants = {name: floats(6, seed=i) for i, name in enumerate(["scale", "shift", "mean"])}
    constants |= {"variance": floats(6) ** 2 + 1, "w": weights(5, 6)}
    norm = node("BatchNormalization", "h scale shift mean variance", "y", epsilon=0.1)
    net, _ = check([node("Gemm", "x w", "h"), norm], {"x": floats(4, 5)}, constants)
    assert kinds(net) == ["Linear"]
    inputs = {"x": floats(2, 6, 5)}
    _, expected = check([node("MatMul", "x w", "h"), norm], inputs, constants)
    latest = model([node("Gemm", "x w", "h"), norm], inputs, constants, opset=29)
    assert_same_bits(run(load(latest), inputs), expected)


@pytest.mark.parametrize("kind", ["Add", "Sub", "Mul", "Div"])
@pytest.mark.parametrize("shape", [(), (1, 1, 1, 6), (6, 1), (6, 6), (3, 1, 6)])
def test_constants_of_any_shape_on_either_side(kind, shape):
    constants = {"w": np.abs(weights(5, 6)), "c": np.abs(floats(*shape)) + np.float32(1)}
    for operands in ("p c", "c p"):
        nodes = [node("MatMul", "x w", "p"), node(kind, operands, "y")]
        check(nodes, {"x": np.abs(floats(6, 5))}, constants)


@pytest.mark.parametrize("factor", [np.inf, 1e38, 1e-42, 0])
def test_extreme_scales_keep_their_meaning(factor):
    nodes = [node("MatMul", "x w", "p"), node("Mul", "p c", "y")]
    constants = {"w": floats(5, 6) * 100, "c": np.float32(factor)}
    check(nodes, {"x": floats(3, 5) * np.float32(1e-6)}, constants, rtol=1e-4)


@pytest.mark.parametrize("shape", [(), (6,), (2, 1, 6), (2, 4, 1), (3, 2, 4, 6)])
def test_a_residual_may_broadcast(shape):
    inputs = {"x": floats(2, 4, 5), "r": floats(*shape)}
    check([*BIASED, node("Add", "h r", "y")], inputs, {"w": weights(5, 6), "b": floats(6)})


def test_a_result_that_others_use_is_kept():
    nodes = [*BIASED, node("Relu", "h", "g"), node("Add", "g g", "y")]
    check(nodes, {"x": floats(4, 5)}, {"w": weights(5, 6), "b": floats(6)}, "p h y")


@pytest.mark.parametrize("residual", [(2, 6, 3, 4), (6, 1, 1)])
def test_a_convnext_block_adds_through_its_transpose(residual):
    nodes = [
        node("Transpose", "image", "x", perm=[0, 2, 3, 1]),
        *BIASED,
        node("Transpose", "h", "back", perm=[0, 3, 1, 2]),
        node("Add", "back r", "y"),
    ]
    inputs = {"image": floats(2, 5, 3, 4), "r": floats(*residual)}
    net, _ = check(nodes, inputs, {"w": weights(5, 6), "b": floats(6)})
    assert kinds(net) == ["Transpose", "Linear"]


def test_layers_that_read_one_input_are_merged():
    widths = {"q": 32, "k": 16, "odd": 5, "v": 48}
    nodes, constants = [node("Transpose", "s", "x", perm=[1, 0, 2])], {}
    for i, (name, width) in enumerate(widths.items()):
        nodes += [node("MatMul", f"x w{i}", f"p{i}"), node("Add", f"p{i} b{i}", name)]
        constants |= {f"w{i}": weights(20, width), f"b{i}": floats(width)}
    net, _ = check(nodes, {"s": floats(7, 2, 20)}, constants, list(widths))
    assert kinds(net) == ["Transpose", "Linear", "Split", "Linear"]


def test_shared_weights_are_not_scaled_for_all():
    nodes = [
        node("MatMul", "x w", "p"),
        node("Mul", "p c", "h"),
        node("Gemm", "h w", "g", transB=1),
        node("MatMul", "g w", "q"),
        node("Gemm", "q w", "r", alpha=3.0),
        node("MatMul", "r w", "s"),
        node("Mul", "s c", "y"),
    ]
    check(nodes, {"x": floats(3, 16)}, {"w": weights(16, 16), "c": floats(16)}, atol=1e-4)
