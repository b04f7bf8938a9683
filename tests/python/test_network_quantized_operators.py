"""ONNX's quantized operators and ONNX Runtime's, one at a time."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_support import assert_same_bits, load, model, node, run, run_everywhere, run_ort

F = np.float32
MICROSOFT = {"domain": "com.microsoft"}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def codes(rng, dtype, *shape):
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def scales(rng, *shape):
    return rng.uniform(0.01, 0.03, shape).astype(F)


def one_node(kind, operands, given, outputs="y", **attributes):
    """The operands that ``given`` names are inputs, and the others constants."""
    names = [name if x is not None else "" for name, x in operands.items()]
    inputs = {name: operands[name] for name in given.split()}
    constants = {k: x for k, x in operands.items() if k not in inputs and x is not None}
    return model([node(kind, names, outputs, **attributes)], inputs, constants), inputs


def assert_same_codes(got, expected):
    """But for a few that lie on a tie, where the order of the roundings decides."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert len(np.unique(expected)) > min(10, expected.size // 4)
    distance = abs(got.astype(int) - expected)
    assert distance.max() <= 1
    assert np.count_nonzero(distance) <= 1 + distance.size // 50


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"])
@pytest.mark.parametrize("given", ["x", "x s z"])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [((), {}), ((70,), {}), ((5,), {"axis": -1}), ((3, 5, 5), {"axis": 1, "block_size": 16})],
)
def test_quantizes_and_dequantizes_exactly(rng, dtype, given, shape, attributes):
    s, z = scales(rng, *shape), codes(rng, dtype, *shape)
    x = rng.integers(-600, 600, (3, 70, 5)).astype(F) * F(0.5) * s.flat[0]  # with ties
    proto, inputs = one_node("QuantizeLinear", {"x": x, "s": s, "z": z}, given, **attributes)
    _, got = run_everywhere(proto, inputs)
    assert_same_bits(got, run_ort(proto, inputs))
    proto, inputs = one_node("DequantizeLinear", {"x": got[0], "s": s, "z": z}, given, **attributes)
    assert_same_bits(run_everywhere(proto, inputs)[1], run_ort(proto, inputs))


def test_channels_keep_their_scales_in_any_layout(rng):
    nodes = [
        node("Transpose", "x", "t", perm=[0, 3, 1, 2]),
        node("QuantizeLinear", "t s z", "q"),
        node("DequantizeLinear", "q s z", "y"),
    ]
    inputs = {"x": rng.normal(size=(2, 5, 6, 9)).astype(F)}
    proto = model(nodes, inputs, {"s": scales(rng, 9), "z": codes(rng, "int8", 9)})
    assert_same_bits(run_everywhere(proto, inputs)[1], run_ort(proto, inputs))


def test_dynamic_qparams_follow_each_run(rng):
    x = rng.normal(size=(300, 200)).astype(F)
    proto, _ = one_node("DynamicQuantizeLinear", {"x": x}, "x", "y s z")
    net = load(proto)
    for values in x, abs(x), -abs(x), x * 100 + 7, x * 0:
        assert_same_bits(run(net, {"x": values}), run_ort(proto, {"x": values}))
    x[5, 5] = np.nan
    assert np.isnan(run(net, {"x": x})[1])


@pytest.mark.parametrize("types", ["uint8 uint8", "uint8 int8", "int8 int8", "int8 uint8"])
@pytest.mark.parametrize("given", ["a", "a b", "a b za zb"])
@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 9, 37), (37, 21), (), ()],
        [(2, 1, 9, 37), (3, 37, 21), (1,), (21,)],
        [(9, 37), (37, 21), (9,), (21,)],
        [(2, 9, 37), (2, 37, 21), (2, 9, 1), (2, 1, 21)],
        [(37,), (37,), (), ()],
        [(4, 0), (0, 3), (), ()],
    ],
)
def test_integer_products_are_exact(rng, types, given, shapes):
    a, b, za, zb = (codes(rng, t, *s) for t, s in zip(types.split() * 2, shapes, strict=True))
    proto, inputs = one_node("MatMulInteger", {"a": a, "b": b, "za": za, "zb": zb}, given)
    expected = (a.astype("i") - (za[:, None] if za.shape == (9,) else za)) @ (b.astype("i") - zb)
    assert_same_bits(run_everywhere(proto, inputs)[1], [np.asarray(expected)])


WINDOWS = [
    ((2, 6, 9, 8), (8, 6, 3, 3), {"pads": [1, 0, 2, 1]}),
    ((2, 6, 9, 8), (4, 3, 3, 2), {"group": 2, "strides": [2, 1], "dilations": [1, 2]}),
    ((1, 6, 9, 8), (6, 1, 3, 3), {"group": 6, "auto_pad": "SAME_LOWER"}),
    ((2, 6, 20), (5, 6, 3), {"pads": [2, 1], "strides": [2]}),
]


@pytest.mark.parametrize(("x", "w", "window"), WINDOWS)
@pytest.mark.parametrize("given", ["x", "x w zx zw"])
def test_integer_convolutions_are_exact(rng, x, w, window, given):
    x, w = codes(rng, "uint8", *x), codes(rng, "int8", *w)
    zx, zw = codes(rng, "uint8"), codes(rng, "int8", len(w))
    proto, inputs = one_node("ConvInteger", {"x": x, "w": w, "zx": zx, "zw": zw}, given, **window)
    steps = {"x": x - F(zx), "w": (w.T - zw.astype(F)).T}
    [expected] = run_ort(*one_node("Conv", steps, "x", **window))
    assert_same_bits(run_everywhere(proto, inputs)[1], [expected.astype("i")])


@pytest.mark.parametrize(("x", "w", "window"), WINDOWS)
@pytest.mark.parametrize("given", ["x", "x w sx sw"])
@pytest.mark.parametrize("layout", [{}, {"channels_last": 1, **MICROSOFT}])
def test_qlinear_conv(rng, x, w, window, given, layout):
    x = codes(rng, "uint8", *x)
    operands = {
        **{"x": np.moveaxis(x, 1, -1) if layout else x, "sx": F(0.02), "zx": np.uint8(120)},
        **{"w": codes(rng, "uint8", *w), "sw": scales(rng, w[0]), "zw": np.full(w[0], 131, "B")},
        **{"sy": F(0.3), "zy": np.uint8(100), "b": rng.integers(-9000, 9000, w[0], "i")},
    }
    proto, inputs = one_node("QLinearConv", operands, given, **window, **layout)
    assert_same_codes(run_everywhere(proto, inputs)[1][0], run_ort(proto, inputs)[0])


@pytest.mark.parametrize("given", ["a", "a b", "a b sa sb sy"])
@pytest.mark.parametrize("columns", [(), (21,)])
def test_qlinear_matmul(rng, given, columns):
    operands = {
        **{"a": codes(rng, "int8", 2, 9, 37), "sa": F(0.02), "za": np.int8(-3)},
        **{"b": codes(rng, "int8", 37, 21), "sb": scales(rng, *columns)},
        **{"zb": codes(rng, "int8", *columns) // 8, "sy": F(0.3), "zy": np.int8(5)},
    }
    proto, inputs = one_node("QLinearMatMul", operands, given)
    [expected] = ReferenceEvaluator(proto).run(None, inputs)
    assert_same_codes(run_everywhere(proto, inputs)[1][0], expected)


def quantized(rng, name, dtype, *shape):
    zero_point = codes(rng, dtype) // 8 + (112 if dtype == "uint8" else 0)
    values = {name: codes(rng, dtype, *shape)} if shape else {}
    return values | {f"s{name}": scales(rng), f"z{name}": zero_point}


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(
    ("kind", "scale", "attributes"),
    [
        ("QLinearSigmoid", 0.008, {}),
        ("QLinearLeakyRelu", 0.02, {"alpha": 0.1}),
        ("QLinearSoftmax", 1 / 256, {"axis": -1, "opset": 13}),
        ("QLinearSoftmax", 1 / 512, {"axis": 2, "opset": 11}),
        ("QLinearGlobalAveragePool", 0.01, {"channels_last": 0}),
        ("QLinearGlobalAveragePool", 0.01, {"channels_last": 1}),
        ("QLinearAveragePool", 0.01, {"kernel_shape": [3, 3], "pads": [1] * 4}),
        ("QLinearAveragePool", 0.01, {"kernel_shape": [3, 3], "channels_last": 1}),
    ],
)
def test_operators_of_one_input(rng, dtype, kind, scale, attributes):
    operands = quantized(rng, "x", dtype, 4, 20, 5, 7) | quantized(rng, "y", dtype)
    operands["sy"] = F(scale)
    proto, inputs = one_node(kind, operands, "x", **attributes, **MICROSOFT)
    assert_same_codes(run_everywhere(proto, inputs)[1][0], run_ort(proto, inputs)[0])


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("kind", ["QLinearAdd", "QLinearMul", "QLinearConcat", "QLinearWhere"])
@pytest.mark.parametrize("given", ["a", "a b"])
def test_operators_of_two_inputs(rng, dtype, kind, given):
    both = quantized(rng, "a", dtype, 2, 20, 5, 7) | quantized(rng, "b", dtype, 2, 20, 1, 7)
    y = quantized(rng, "y", dtype)
    operands, attributes = {
        "QLinearConcat": (y | both, {"axis": 2}),
        "QLinearWhere": ({"c": rng.random((5, 7)) < 0.5} | both | y, {}),
    }.get(kind, (both | y, {}))
    proto, inputs = one_node(kind, operands, given, **attributes, **MICROSOFT)
    assert_same_codes(run_everywhere(proto, inputs)[1][0], run_ort(proto, inputs)[0])


def test_a_missing_zero_point_keeps_the_type_of_the_input(rng):
    operands = {"x": codes(rng, "int8", 300), "sx": F(0.03), "zx": None, "sy": F(0.03)}
    proto, inputs = one_node("QLinearLeakyRelu", operands, "x", alpha=0.33, **MICROSOFT)
    expected = np.maximum(inputs["x"], np.rint(inputs["x"] * 0.33)).astype("int8")
    assert_same_codes(run(load(proto), inputs)[0], expected)


def test_max_pooling_with_channels_last(rng):
    operands = {"x": codes(rng, "int8", 2, 9, 8, 40)}
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    proto, inputs = one_node("NhwcMaxPool", operands, "x", **window, **MICROSOFT)
    assert_same_bits(run_everywhere(proto, inputs)[1], run_ort(proto, inputs))


@pytest.mark.parametrize("turned", [0, 1])
@pytest.mark.parametrize("gives_codes", [False, True])
def test_qgemm(rng, turned, gives_codes):
    b = codes(rng, "uint8", 37, 21)
    operands = quantized(rng, "a", "uint8", 9, 37)
    operands |= {"b": b.T if turned else b, "sb": scales(rng, 21), "zb": np.full(21, 125, "B")}
    operands["c"] = rng.integers(-9000, 9000, 21, "i")
    operands |= {"sy": F(0.2), "zy": np.uint8(128)} if gives_codes else {}
    proto, inputs = one_node("QGemm", operands, "a", transB=turned, alpha=0.5, **MICROSOFT)
    [got], [expected] = run_everywhere(proto, inputs)[1], run_ort(proto, inputs)
    if gives_codes:
        assert_same_codes(got, expected)
    else:
        np.testing.assert_allclose(got, expected, atol=1e-4)


def assert_near_ort(proto, inputs, atol=1e-4):
    for got, expected in zip(run_everywhere(proto, inputs)[1], run_ort(proto, inputs), strict=True):
        np.testing.assert_allclose(got, expected, atol=atol, strict=True)


def test_products_that_give_floats(rng):
    b, sb, zb = codes(rng, "uint8", 37, 21), scales(rng, 21), codes(rng, "uint8", 21) // 8 + 112
    bias, a = rng.normal(size=21).astype(F), quantized(rng, "a", "uint8", 2, 9, 37)
    operands = {"a": rng.normal(size=(2, 9, 37)).astype(F), "b": b, "sb": sb, "zb": zb, "c": bias}
    assert_near_ort(*one_node("DynamicQuantizeMatMul", operands, "a", **MICROSOFT))
    operands = {"a": a["a"], "b": b, "sa": a["sa"], "sb": sb, "za": a["za"], "zb": zb, "c": bias}
    for given in "a", "a sa za", "a b sa sb za zb":
        assert_near_ort(*one_node("MatMulIntegerToFloat", operands, given, **MICROSOFT))


def test_qattention(rng):
    operands = {
        **{"x": codes(rng, "uint8", 2, 5, 16), "w": codes(rng, "uint8", 16, 48)},
        **{"b": rng.normal(size=48).astype(F), "sx": F(0.01), "sw": scales(rng, 48) / 4},
        **{"mask": np.int32([5, 3]), "zx": np.uint8(130), "zw": np.full(48, 126, "B")},
    }
    assert_near_ort(*one_node("QAttention", operands, "x sx zx mask", num_heads=2, **MICROSOFT))


def test_quantized_embeddings_with_their_norm(rng):
    shapes = {"words": (30, 16), "places": (9, 16), "segments": (2, 16), "g": (16,), "b": (16,)}
    operands = {
        **{"ids": rng.integers(0, 30, (2, 5), "i"), "kinds": rng.integers(0, 2, (2, 5), "i")},
        **{name: codes(rng, "uint8", *shape) for name, shape in shapes.items()},
        "mask": np.int32([[1] * 5, [1, 1, 0, 0, 0]]),
        **{f"s{name}": scales(rng) for name in shapes},
        **{f"z{name}": codes(rng, "uint8") for name in shapes},
    }
    kind = "QEmbedLayerNormalization"
    assert_near_ort(*one_node(kind, operands, "ids kinds mask", "y n", **MICROSOFT))


@pytest.mark.parametrize("shape", [(2,), (2, 32)])
def test_an_lstm_has_the_weights_that_its_codes_stand_for(rng, shape):
    operands = {
        "x": rng.normal(size=(5, 3, 12)).astype(F),
        **{"w": codes(rng, "uint8", 2, 12, 32), "r": codes(rng, "uint8", 2, 8, 32)},
        **dict.fromkeys(["b", "lengths", "h", "c", "p"]),
        **{"sw": scales(rng, *shape) / 8, "zw": np.full(shape, 128, "B")},
        **{"sr": scales(rng, *shape) / 8, "zr": np.full(shape, 128, "B")},
    }
    attributes = {"hidden_size": 8, "direction": "bidirectional", **MICROSOFT}
    # ONNX Runtime rounds the inputs and the states too.
    assert_near_ort(*one_node("DynamicQuantizeLSTM", operands, "x", **attributes), atol=0.01)


@pytest.mark.parametrize(
    ("operands", "attributes", "message"),
    [
        ({"s": np.ones(4, F)}, {}, "the size along the axis"),
        ({"s": np.ones(3, F), "z": np.zeros(2, "B")}, {}, "the shape of the scale"),
        ({"s": np.ones((2, 3), F)}, {"block_size": 2}, "one for each block"),
        ({"s": F(1)}, {"output_dtype": 22}, "output_dtype"),
    ],
)
def test_qparams_that_do_not_fit_are_refused(operands, attributes, message):
    proto, inputs = one_node(
        "QuantizeLinear", {"x": np.ones((2, 3), F)} | operands, "x", **attributes
    )
    with pytest.raises((ValueError, TypeError), match=message):
        run(load(proto), inputs)
