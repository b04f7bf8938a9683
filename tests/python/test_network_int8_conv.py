"""Int8Conv and Int8DeformConv, against ONNX Runtime's float layers on codes that NumPy makes."""

import numpy as np
import pytest
from onnx_support import assert_close, load, model, node, run, run_everywhere, run_ort

INPUTS = """x w scales bias zero_points x_scale x_zero_point out_scale out_zero_point residual
residual_scale residual_zero_point channel_scales gate x_marks residual_marks offsets mask"""

# The input's shape, the weights' shape and the attributes.
SHAPES = {
    "pointwise": ((2, 37, 5, 9), (45, 37, 1, 1), {}),
    "strided pointwise": ((2, 70, 7, 9), (24, 70, 1, 1), {"strides": [2, 2]}),
    "stem": ((2, 3, 17, 19), (16, 3, 7, 7), {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
    "winograd": ((2, 32, 13, 14), (40, 32, 3, 3), {"pads": [1, 1, 1, 1]}),
    "depthwise": ((2, 40, 9, 11), (40, 1, 5, 5), {"group": 40, "pads": [2, 2, 2, 2]}),
    "narrow groups": ((1, 24, 6, 7), (24, 4, 3, 3), {"group": 6, "pads": [1, 2, 0, 1]}),
    "groups": ((1, 18, 6, 7), (60, 6, 3, 4), {"group": 3, "auto_pad": "SAME_UPPER"}),
    "sequence": ((3, 10, 21), (7, 10, 3), {"dilations": [2], "pads": [2, 1]}),
}
shapes = pytest.mark.parametrize(("x_shape", "w_shape", "window"), SHAPES.values(), ids=SHAPES)


def layer(inputs, constants, outputs="y", **attributes):
    names = [name if name in inputs | constants else "" for name in INPUTS.split()]
    kind = "Int8DeformConv" if "offsets" in inputs else "Int8Conv"
    count = 18 if "offsets" in inputs else 16
    return model([node(kind, names[:count], outputs, **attributes)], inputs, constants)


def weights(rng, shape):
    return {
        "w": rng.normal(0, 35, shape).clip(-127, 127).astype(np.int8),
        "scales": np.float32(rng.uniform(0.5, 2, shape[0]) / (35 * np.prod(shape[1:]) ** 0.5)),
        "bias": rng.standard_normal(shape[0], np.float32),
    }


def by_channel(values, ndim):
    return np.reshape(values, [-1] + [1] * (ndim - 2))


def convolved(x, c, window):
    w = c["w"].astype(np.float32) - by_channel(c.get("zero_points", 0), x.ndim + 1)
    inputs = {"x": x.astype(np.float32), "w": w.astype(np.float32)}
    (sums,) = run_ort(model([node("Conv", "x w", "y", **window)], inputs), inputs)
    return sums * by_channel(c["scales"], x.ndim) + by_channel(c["bias"], x.ndim)


def rounded_over(x, axes):
    low = np.minimum(x.min(axes, keepdims=True), 0)
    scale = (np.maximum(x.max(axes, keepdims=True), 0) - low) / np.float32(255)
    zero_point = np.rint(-low / scale)
    return (np.clip(np.rint(x * (1 / scale)) + zero_point, 0, 255) - zero_point) * scale


def assert_codes(got, steps):
    """Only a value that is close to a tie may round either way."""
    limits = np.iinfo(got.dtype)
    assert np.abs(got - steps.clip(limits.min, limits.max)).max() < 0.501


@shapes
@pytest.mark.parametrize("codes", [np.uint8, np.int8])
def test_codes_with_qparams_that_change(x_shape, w_shape, window, codes):
    rng = np.random.default_rng(0)
    c = weights(rng, w_shape)
    if codes == np.int8:
        c["w"] = c["w"].view(np.uint8)
        c["zero_points"] = rng.integers(100, 156, w_shape[0]).astype(np.uint8)
    inputs = {
        "x": rng.integers(0, 256, x_shape).astype(codes),
        "x_scale": np.float32(0.01),
        "x_zero_point": codes(99),
    }
    net, got = run_everywhere(layer(inputs, c, **window), inputs)
    y = convolved((inputs["x"] - 99.0) * 0.01, c, window)
    assert_close(got, [y], atol=1e-4)
    other = run(net, inputs | {"x_scale": np.float32(0.02), "x_zero_point": codes(3)})
    assert_close(other, [convolved((inputs["x"] - 3.0) * 0.02, c, window)], atol=1e-4)

    inputs["residual"] = rng.integers(0, 256, y.shape).astype(codes)
    c["residual_scale"] = np.float32(rng.uniform(0.005, 0.02, w_shape[0]))
    c |= {"residual_zero_point": codes(9), "out_scale": np.float32(0.03)}
    c["out_zero_point"] = codes(20)
    proto = layer(inputs, c, after="Clip", after_parameters=[0.0, 2.5], **window)
    y = y + (inputs["residual"] - 9.0) * by_channel(c["residual_scale"], y.ndim)
    assert_codes(run_everywhere(proto, inputs)[1][0], y.clip(0, 2.5) / 0.03 + 20)


@shapes
@pytest.mark.parametrize("activation", ["HardSwish", "Tanh"])
def test_qparams_for_each_channel(x_shape, w_shape, window, activation):
    rng = np.random.default_rng(1)
    ndim, channels, columns = len(x_shape), x_shape[1], w_shape[0]
    c = weights(rng, w_shape)
    c["scales"] /= 50
    c["channel_scales"] = np.float32(rng.uniform(0.01, 0.03, channels))
    c["x_zero_point"] = rng.integers(60, 200, channels).astype(np.uint8)
    inputs = {
        "x": rng.standard_normal(x_shape, np.float32),
        "gate": rng.random(x_shape[:2] + (1,) * (ndim - 2), np.float32),
    }
    zero_points = by_channel(c["x_zero_point"], ndim)
    factors = 1 / by_channel(c["channel_scales"], ndim) * inputs["gate"]
    y = convolved(
        (np.rint(inputs["x"] * factors) + zero_points).clip(0, 255) - zero_points, c, window
    )
    y = np.tanh(y) if activation == "Tanh" else y * (y / 6 + 0.5).clip(0, 1)
    window = window | {"activation": activation, "activation_parameters": [1 / 6, 0.5]}
    inputs["residual"] = rng.standard_normal(y.shape, np.float32)
    _, got = run_everywhere(layer(inputs, c, **window), inputs)
    assert_close(got, [np.float32(y + inputs["residual"])], atol=1e-4)

    inputs["residual"] = rng.integers(0, 256, y.shape).astype(np.uint8)
    for name in ("residual", "out"):
        c[name + "_scale"] = np.float32(rng.uniform(0.005, 0.02, columns))
        c[name + "_zero_point"] = rng.integers(0, 256, columns).astype(np.uint8)
    of = {name: by_channel(np.float64(values), ndim) for name, values in c.items()}
    y = np.tanh(y + (inputs["residual"] - of["residual_zero_point"]) * of["residual_scale"])
    proto = layer(inputs, c, after="Tanh", after_parameters=[0.0, 0.0], **window)
    assert_codes(run_everywhere(proto, inputs)[1][0], y / of["out_scale"] + of["out_zero_point"])


@shapes
def test_floats_over_their_own_range(x_shape, w_shape, window):
    rng = np.random.default_rng(2)
    c = weights(rng, w_shape)
    x = rng.standard_normal(x_shape, np.float32) * rng.random(
        (x_shape[0], 1, *x_shape[2:]), np.float32
    )
    axes = 1 if w_shape[2:] == (1, 1) else tuple(range(1, x.ndim))
    _, (y,) = run_everywhere(layer({"x": x}, c, **window), {"x": x})
    errors = np.abs(y - convolved(rounded_over(x, axes), c, window))
    assert np.quantile(errors, 0.95) < 1e-5  # a value close to a tie may round either way
    assert errors.max() < 0.02


@shapes
@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_sample_that_is_not_finite_is_marked(x_shape, w_shape, window, is_static, bad):
    rng = np.random.default_rng(3)
    c = weights(rng, w_shape) | ({"x_zero_point": np.uint8(128)} if is_static else {})
    x = rng.standard_normal((4, *x_shape[1:]), np.float32)
    inputs = {"x": x.copy(), "x_marks": np.array([False, False, False, True])}
    inputs["x"][1, -1].flat[-1] = bad
    net = load(layer(inputs, c, **window))
    (y,), (clean,) = run(net, inputs), run(net, {"x": x, "x_marks": np.zeros(4, bool)})
    assert np.isnan(y[1::2]).all()
    np.testing.assert_array_equal(y[::2], clean[::2])

    inputs["residual"] = np.zeros_like(y)
    inputs["residual"][2].flat[-1] = bad
    net = load(layer(inputs, c | {"out_scale": np.float32(1)}, "y marks", **window))
    assert run(net, inputs)[1].tolist() == [False, True, True, True]


@pytest.mark.parametrize(("channels", "kernel"), [(32, 1), (70, 1), (200, 1), (20, 3)])
def test_small_codes_are_exact_for_large_ones_too(channels, kernel):
    """Each set of weights is as large as may be, and rows lie on both sides of their limit."""
    rng = np.random.default_rng(7)
    w = rng.choice(np.int8([-32, 32]), (41, channels, kernel, kernel))
    w[:2] = [[[[32]]], [[[-32]]]]
    w[2] = 0
    w[2, ::32, 0, 0] = -128
    c = {"w": w, "scales": np.ones(41, np.float32), "bias": np.zeros(41, np.float32)}
    x = np.empty((1, channels, 16, 16), np.uint8)
    x[:] = rng.choice(np.uint8([0, 9, 62, 63, 64, 65, 255]), (16, 16))
    x[..., 0] = rng.integers(0, 2, (channels, 16)) * rng.integers(80, 100, 16)
    x[..., 1:3] = 0
    x[0, rng.integers(0, channels, 40), rng.integers(0, 16, 40), rng.integers(1, 3, 40)] = 255
    _, got = run_everywhere(layer({"x": x}, c, small_codes=1), {"x": x})
    np.testing.assert_array_equal(got[0], convolved(x, c, {}))


@pytest.mark.parametrize("pads", [[1, 1, 1, 1], [0, 2, 1, 0]])
def test_winograd_on_rounded_points(pads):
    """Where no point needs rounding, it is the plain convolution. Otherwise it is close."""
    rng = np.random.default_rng(8)
    c = weights(rng, (70, 37, 3, 3))
    c["w"] = rng.integers(-14, 15, c["w"].shape).astype(np.int8)
    g = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]])
    zero_points = np.uint8(4 * rng.integers(0, 30, 37))
    points = c | {"w": np.int8(g @ c["w"] @ g.T), "x_zero_point": zero_points}
    codes = rng.integers(0, 256, (2, 37, 9, 35)).astype(np.uint8)
    for x, error in (codes // 4 * 4, 1e-6), (codes, 0.02):
        _, (y,) = run_everywhere(layer({"x": x}, points, points=1, pads=pads), {"x": x})
        expected = convolved(x - by_channel(np.float32(zero_points), 4), c, {"pads": pads})
        assert np.linalg.norm(y - expected) < error * np.linalg.norm(expected)
    with pytest.raises(ValueError, match="points need"):
        run(load(layer({"x": x}, c, points=1)), {"x": x})


@pytest.mark.parametrize(("kernel", "stride", "size"), [(3, 1, 37), (5, 2, 37), (5, 1, 3)])
def test_an_expansion_is_its_two_layers(kernel, stride, size):
    rng = np.random.default_rng(9)
    c = weights(rng, (80, 24, 1, 1))
    inputs = {"x": rng.standard_normal((2, 24, size, size + 1), np.float32)}
    hard = {"activation": "HardSwish", "activation_parameters": [1 / 6, 0.5]}
    wide = {"x": run(load(layer(inputs, c, **hard)), inputs)[0]}
    d = {"d": rng.standard_normal((80, 1, kernel, kernel), np.float32), "b": c["bias"][::-1].copy()}
    window = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [kernel // 2] * 4}
    (y,) = run_ort(model([node("Conv", "x d b", "y", group=80, **window)], wide, d), wide)

    c |= d | {"d": d["d"].reshape(1, 5, 16, 1, -1).swapaxes(2, 4).copy()}
    names = ["x", "w", "scales", "bias", *[""] * 12, "d", "b"]
    both = node("Int8Expansion", names, "y marks means", **hard, **window)
    _, got = run_everywhere(model([both], inputs, c), inputs)
    assert_close(got[::2], [y, y.mean(3, keepdims=True)], atol=1e-4)
    for wrong in {"dilations": [1, 2]}, {"pads": [kernel] * 4}:
        both = node("Int8Expansion", names, "y", **window | {"pads": [4] * 4} | wrong)
        with pytest.raises(ValueError, match="expected a window"):
            run(load(model([both], inputs, c)), inputs)


def test_operands_that_widen_the_others():
    rng = np.random.default_rng(4)
    c = weights(rng, (6, 5, 1, 1)) | {"x_zero_point": np.uint8(100)}
    inputs = {
        "x": np.float32(rng.integers(-9, 9, (1, 5, 1, 1))),
        "gate": np.float32(rng.integers(-9, 9, (1, 1, 4, 1))),
        "residual": rng.standard_normal((2, 6, 4, 3), np.float32),
    }
    _, got = run_everywhere(layer(inputs, c, after="Tanh", after_parameters=[0.0, 0.0]), inputs)
    assert_close(
        got, [np.tanh(convolved(inputs["x"] * inputs["gate"], c, {}) + inputs["residual"])]
    )


@pytest.mark.parametrize(("groups", "offset_groups"), [(1, 1), (2, 3)])
def test_deformable(groups, offset_groups):
    rng = np.random.default_rng(5)
    c = weights(rng, (40, 36 // groups, 3, 3))
    scales = np.float32(rng.uniform(0.01, 100, 36))
    inputs = {
        "x": rng.standard_normal((2, 36, 7, 9), np.float32),
        "offsets": rng.standard_normal((2, 18 * offset_groups, 7, 9), np.float32),
        "mask": 2 * rng.random((2, 9 * offset_groups, 7, 9), np.float32),
    }
    window = {"pads": [1] * 4, "group": groups, "offset_group": offset_groups}
    floats = {"w": c["w"] * by_channel(c["scales"], 5), "bias": c["bias"]}
    plain = node("DeformConv", "x w offsets bias mask", "y", **window)
    (expected,) = run_ort(model([plain], inputs, floats), inputs)
    inputs["x"] *= by_channel(scales, 4)
    net, (y,) = run_everywhere(layer(inputs, c | {"channel_scales": scales}, **window), inputs)
    assert np.linalg.norm(y - expected) < 0.01 * np.linalg.norm(expected)
    inputs["x"][0, 3, 3] = np.nan
    (spoiled,) = run(net, inputs)
    assert np.isnan(spoiled[0]).all()
    np.testing.assert_array_equal(spoiled[1], y[1])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"w": np.zeros((4, 2, 3, 3), np.int8)}, "3 channels"),
        ({"scales": np.ones(3, np.float32)}, "expected one or 4"),
        ({"x_scale": np.float32(1)}, "with floats"),
        ({"channel_scales": np.ones(2, np.float32)}, "expected one or 3"),
        ({"out_scale": np.float32(0)}, "positive scale"),
        ({"x_marks": np.zeros(3, bool)}, "broadcast"),
    ],
)
def test_refusals(changes, words):
    inputs = {"x": np.ones((2, 3, 5, 5), np.float32)}
    c = weights(np.random.default_rng(6), (4, 3, 3, 3)) | changes
    with pytest.raises(ValueError, match=words):
        run(load(layer(inputs, c)), inputs)
