"""Int8Linear against NumPy."""

import numpy as np
import pytest
from onnx_support import assert_close, assert_same_bits, load, model, node, run, run_everywhere

from bevel import _native

INPUTS = "x w scales bias residual zero_points x_scale x_zero_point out_scale out_zero_point terms"


def layer(inputs, constants, **attributes):
    names = [name if name in inputs | constants else "" for name in INPUTS.split()]
    return model([node("Int8Linear", names, "y", **attributes)], inputs, constants)


def weights(rng, columns, depth):
    return {
        "w": rng.normal(0, 35, (columns, depth)).clip(-127, 127).astype(np.int8),
        "scales": rng.uniform(0.5, 2, columns).astype(np.float32) / np.float32(35 * depth**0.5),
        "bias": rng.standard_normal(columns, np.float32),
    }


def rounded_by_row(x):
    low = np.minimum(x.min(-1, keepdims=True), 0)
    scale = (np.maximum(x.max(-1, keepdims=True), 0) - low) / np.float32(255)
    zero_point = np.rint(-low / scale)
    return (np.clip(np.rint(x * (1 / scale)) + zero_point, 0, 255) - zero_point) * scale


@pytest.mark.parametrize(("rows", "columns", "depth"), [(1, 1, 1), (5, 37, 19), (70, 96, 200)])
def test_floats_with_the_whole_epilogue(rows, columns, depth):
    rng = np.random.default_rng(0)
    c = weights(rng, columns, depth)
    inputs = {
        "x": rng.standard_normal((2, rows, depth), np.float32),
        "residual": rng.standard_normal((2, columns, rows), np.float32),
    }
    proto = layer(inputs, c, activation="Tanh", activation_parameters=[0.0, 0.0], perm=[0, 2, 1])
    _, (y,) = run_everywhere(proto, inputs)
    product = rounded_by_row(inputs["x"]).astype(np.float64) @ c["w"].T * c["scales"]
    expected = np.tanh(product + c["bias"]).transpose(0, 2, 1) + inputs["residual"]
    assert_close([y], [expected.astype(np.float32)])


@pytest.mark.parametrize("x_type", [np.uint8, np.int8])
@pytest.mark.parametrize("w_type", [np.uint8, np.int8])
def test_codes_with_qparams_that_change(x_type, w_type):
    rng = np.random.default_rng(1)
    c = weights(rng, 45, 70)
    c["w"] = c["w"].view(w_type)
    c["zero_points"] = rng.integers(0, 256, 45).astype(w_type)
    inputs = {"x": rng.integers(0, 256, (9, 70)).astype(x_type), "x_zero_point": x_type(7)}
    integers = {name: c[name] for name in ("w", "zero_points")}
    sums = (inputs["x"].astype(np.int32) - 7) @ (c["w"].T.astype(np.int32) - c["zero_points"])
    assert_same_bits(run_everywhere(layer(inputs, integers), inputs)[1], [sums])

    inputs["x_scale"] = np.float32(0.02)
    net, _ = run_everywhere(layer(inputs, c), inputs)
    for scale in np.float32([0.02, 0.5]):
        y = sums.astype(np.float32) * (scale * c["scales"]) + c["bias"]
        assert_same_bits(run(net, inputs | {"x_scale": scale}), [y])

    c |= {"out_scale": np.float32(0.125), "out_zero_point": x_type(20)}
    proto = layer(inputs, c, activation="Clip", activation_parameters=[0.0, 6.0])
    y = sums.astype(np.float32) * (inputs["x_scale"] * c["scales"]) + c["bias"]
    assert_same_bits(
        run_everywhere(proto, inputs)[1], [(np.rint(y.clip(0, 6) * 8) + 20).astype(x_type)]
    )


def test_a_row_that_is_not_finite_harms_no_other():
    rng = np.random.default_rng(2)
    x = rng.standard_normal((7, 64), np.float32)
    proto = layer({"x": x}, weights(rng, 20, 64), activation="Clip", activation_parameters=[0.0, 6])
    net, (expected,) = run_everywhere(proto, {"x": x})
    x[2, 5], x[4, 63] = np.nan, -np.inf
    expected[[2, 4]] = np.nan
    assert_same_bits(run_everywhere(proto, {"x": x})[1], [expected])
    assert_same_bits(run(net, {"x": x[3:4]}), [expected[3:4]])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("w", np.zeros((4, 9), np.int8), "expected 9 features"),
        ("scales", np.ones(3, np.float32), "has 3 elements, expected 4"),
        ("bias", np.ones(1, np.float32), "has 1 elements, expected 4"),
        ("zero_points", np.zeros(4, np.uint8), "type"),
        ("x_scale", np.float32(1), "type"),
    ],
)
def test_operands_that_do_not_fit(name, value, message):
    inputs = {"x": np.ones((2, 8), np.float32)}
    net = load(layer(inputs, weights(np.random.default_rng(3), 4, 8) | {name: value}))
    with pytest.raises((TypeError, ValueError), match=message):
        run(net, inputs)


def rotation(depth):
    matrix = np.ones((1, 1))
    for m in (2, 3, 5, 7):
        while depth % (len(matrix) * m) == 0:
            matrix = np.kron([[1, 1], [1, -1]] if m == 2 else np.eye(m) - 2 / m, matrix)
    return np.kron(np.eye(depth // len(matrix)), matrix)


def set_norms(steps):
    squares = steps.astype(np.float64).reshape(len(steps), -1, 8, 2, 2) ** 2
    return np.sqrt(squares.sum((2, 4)).max((1, 2)))[:, None]


def rotated(w, precise=False):
    return dict(zip(("w", "scales", "terms"), _native.rotate_weights(w, precise), strict=True))


def relative_error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected - expected.mean())


@pytest.mark.parametrize(
    ("rows", "columns", "features"),
    [
        (1, 1, 1),
        (4, 70, 45),
        (16, 33, 384),
        (2, 9, 352),
        (3, 64, 576),
        (61, 96, 1120),
        (7, 130, 1536),
    ],
)
@pytest.mark.parametrize("is_bounded", [True, False])
def test_rotated_layer_follows_its_definition(rows, columns, features, is_bounded):
    rng = np.random.default_rng(4)
    c = rotated(rng.standard_normal((columns, features), np.float32))
    assert set_norms(c["w"]).max() <= 160
    if not is_bounded:
        c["w"] = rng.integers(-128, 128, c["w"].shape, np.int8)
        c["w"][-1, -2:] = 65
    c["terms"][1:] = rng.standard_normal((2, features))
    c["bias"] = rng.standard_normal(columns, np.float32)
    inputs = {
        "x": rng.standard_normal((rows, features), np.float32),
        "residual": rng.standard_normal((rows, columns), np.float32),
    }
    _, (y,) = run_everywhere(layer(inputs, c), inputs)

    x, (factors, shifts, means) = inputs["x"].astype(np.float64), c["terms"]
    z = (x * factors + shifts) @ rotation(c["w"].shape[1])[:features]
    scale = np.maximum(abs(z).max(1, keepdims=True) / 127, is_bounded * set_norms(z) / 202)
    steps = np.rint(z / scale)
    expected = steps @ c["w"].T * c["scales"] * scale + c["bias"] + (x @ means)[:, None]
    near_ties = abs(abs(z / scale - steps) - 0.5) < 1e-4  # which float32 may round either way
    slack = near_ties @ abs(c["w"].T.astype(np.float64)) * c["scales"] * scale
    assert (abs(y - expected - inputs["residual"]) <= slack + 1e-5 * abs(expected).max()).all()


@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_rows_that_match_the_weights_reach_the_bound_of_16_bit_sums(size):
    w = np.random.default_rng(5).standard_normal((40, 64), np.float32)
    c = rotated(w)
    c["w"][:8] = np.repeat([[40], [-40]], 4, 0)
    x = (c["w"] @ rotation(64) / c["terms"][0] * size).astype(np.float32)
    _, (y,) = run_everywhere(layer({"x": x}, c), {"x": x})
    expected = (c["w"].astype(np.float64) ** 2).sum(1) * 64 * c["scales"] * size
    np.testing.assert_allclose(y.diagonal(), expected, rtol=0.02)


def test_a_rotated_row_that_is_not_finite_harms_no_other():
    rng = np.random.default_rng(6)
    x = rng.standard_normal((7, 352), np.float32)
    proto = layer({"x": x}, rotated(rng.standard_normal((20, 352), np.float32)))
    _, (expected,) = run_everywhere(proto, {"x": x})
    x[2, 5], x[4, 351], x[5] = np.nan, -np.inf, 0
    expected[[2, 4]], expected[5] = np.nan, 0
    np.testing.assert_array_equal(run_everywhere(proto, {"x": x})[1][0], expected)


def test_rotated_table():
    rng = np.random.default_rng(7)
    table = rng.standard_normal((100, 150), np.float32) * np.geomspace(1e-3, 1e3, 150, dtype="f")
    table[:, 3] += 5
    c, ids = rotated(table), {"ids": np.array([[0, 99, -1], [7, 7, 50]])}
    net, (y,) = run_everywhere(model([node("Int8Gather", "w ids scales terms", "y")], ids, c), ids)
    restored = (c["w"] @ rotation(160)[:, :150] * c["scales"][:, None]) * c["terms"][0]
    sizes = table.std(0)
    np.testing.assert_allclose((y - c["terms"][2]) / sizes, restored[ids["ids"]] / sizes, atol=1e-3)
    assert relative_error((y - table[0]) / sizes, (table[ids["ids"]] - table[0]) / sizes) < 0.015
    with pytest.raises(IndexError):
        run(net, {"ids": np.array([[100]])})
