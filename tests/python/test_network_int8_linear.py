"""Int8Linear against NumPy."""

import numpy as np
import pytest
from onnx_support import assert_close, assert_same_bits, load, model, node, run, run_everywhere

INPUTS = "x w scales bias residual zero_points x_scale x_zero_point out_scale out_zero_point"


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
