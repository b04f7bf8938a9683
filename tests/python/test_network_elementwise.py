"""Elementwise nodes, against NumPy."""

import math

import numpy as np
import pytest
from onnx import helper
from onnx_support import assert_same_bits, check, load, model, node, run, run_everywhere

F = np.float32
SPECIAL = [0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, 1e-40, 3e38, -3e38, np.inf, -np.inf, np.nan]
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def apply(kind, *arrays, **attributes):
    inputs = dict(zip("abc", arrays, strict=False))
    return run_everywhere(model([node(kind, list(inputs), "y", **attributes)], inputs), inputs)[1][
        0
    ]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(F)


def all_magnitudes():
    bits = np.random.default_rng(0).integers(0, 2**32, 1500, dtype=np.uint32)
    return np.concatenate([bits.view(F), normal(1500), 30 * normal(1001), SPECIAL], dtype=F)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


FUNCTIONS = {
    "Exp": np.exp,
    "Log": np.log,
    "Erf": np.vectorize(math.erf),
    "Tanh": np.tanh,
    "Sigmoid": sigmoid,
    "Sin": np.sin,
    "Cos": np.cos,
    "Tan": np.tan,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
    "Softplus": lambda x: np.logaddexp(0, x),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "Swish": lambda x: x * sigmoid(x),
}


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_functions_are_within_a_few_ulp_everywhere(kind):
    x = all_magnitudes()
    expected = FUNCTIONS[kind](x.astype(np.float64)).astype(F)
    np.testing.assert_allclose(apply(kind, x), expected, rtol=4e-7, atol=2e-36)


def test_gelu_is_accurate_and_dies_away():
    x = all_magnitudes()
    x = x[abs(x) < 1e12]
    wide = x.astype(np.float64)
    forms = {
        "none": wide * np.vectorize(math.erfc)(-wide / 2**0.5) / 2,
        "tanh": wide * sigmoid((8 / np.pi) ** 0.5 * (wide + 0.044715 * wide**3)),
    }
    for form, expected in forms.items():
        y = apply("Gelu", x, approximate=form)
        assert (abs(y - expected) <= 2.4e-7 * abs(wide) + 1e-44).all()
        assert not y[x < -12].any()


@pytest.mark.parametrize("dtype", [F, np.float64])
def test_exact_functions(dtype):
    exact = {
        "Neg": np.negative,
        "Abs": np.abs,
        "Sign": np.sign,
        "Ceil": np.ceil,
        "Floor": np.floor,
        "Round": np.rint,
        "Reciprocal": np.reciprocal,
        "Sqrt": np.sqrt,
        "IsNaN": np.isnan,
        "IsInf": np.isinf,
    }
    x = all_magnitudes().astype(dtype)
    for kind, function in exact.items():
        assert_same_bits([apply(kind, x)], [function(x)])


BINARY = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Min": np.minimum,
    "Max": np.maximum,
    "Mod": np.mod,
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
}


@pytest.mark.parametrize("dtype", [F, np.float64])
def test_pairs_of_floats(dtype):
    a = np.array([*SPECIAL, 2, 3, -3, 65, 1.0001, -3e5, 1e-3, *(5 * normal(20))], dtype)[:, None]
    for kind, function in {**BINARY, "Div": np.divide}.items():
        np.testing.assert_array_equal(apply(kind, a, a.T), function(a, a.T), strict=True)
    np.testing.assert_array_equal(apply("Mod", a, a.T, fmod=1), np.fmod(a, a.T))
    power = np.power(a.T.astype(np.longdouble), a).astype(dtype)
    np.testing.assert_allclose(
        apply("Pow", a.T, a), power, rtol=1.2e-7 if dtype is F else 1e-12, atol=1e-300
    )


@pytest.mark.parametrize("dtype", INTEGERS)
def test_pairs_of_integers_wrap_and_never_trap(dtype):
    limits = np.iinfo(dtype)
    a = np.array([0, 1, -1, 2, 7, -7, 64, 100]).astype(dtype)
    a = np.append(a, np.array([limits.min, limits.max], dtype))[:, None]
    more = {
        "BitwiseAnd": np.bitwise_and,
        "BitwiseOr": np.bitwise_or,
        "BitwiseXor": np.bitwise_xor,
        "Div": lambda a, b: (a - np.fmod(a, b)) // b,
    }
    for kind, function in {**BINARY, **more}.items():
        assert_same_bits([apply(kind, a, a.T)], [function(a, a.T)])
    for kind, function in {"Abs": np.abs, "Sign": np.sign, "BitwiseNot": np.invert}.items():
        assert_same_bits([apply(kind, a)], [function(a)])
    assert_same_bits([apply("BitShift", a, a.T, direction="LEFT")], [a << a.T])
    assert_same_bits([apply("BitShift", a, a.T, direction="RIGHT")], [a >> a.T])
    assert_same_bits([apply("Pow", a, np.arange(4))], [a ** np.arange(4, dtype=dtype)])
    assert_same_bits([apply("Clip", a, dtype(2), dtype(64))], [a.clip(2, 64)])
    assert_same_bits([apply("Relu", a)], [a.clip(0)])


def test_any_byte_but_zero_is_true():
    a = np.array([0, 1, 2, 255], np.uint8)[:, None]
    for kind, function in {
        "And": np.logical_and,
        "Or": np.logical_or,
        "Xor": np.logical_xor,
    }.items():
        assert_same_bits([apply(kind, a.view(bool), a.T.view(bool))], [function(a, a.T)])
    assert_same_bits([apply("Not", a.view(bool))], [a == 0])
    for dtype in (np.uint8, np.int16, F, np.int64):
        x = np.arange(300).astype(dtype)
        assert_same_bits([apply("Where", a.view(bool), x, dtype(7))], [np.where(a, x, dtype(7))])


def test_casts_between_all_types():
    types = [bool, *INTEGERS, F, np.float64]
    nodes = [
        node("Cast", "x", f"y{i}", to=helper.np_dtype_to_tensor_dtype(np.dtype(t)))
        for i, t in enumerate(types)
    ]
    for source in types:
        x = (np.arange(300) / 2.4).astype(source)
        if source in INTEGERS:
            x[:2] = np.iinfo(source).min, np.iinfo(source).max
        net = load(model(nodes, {"x": x}, outputs=[n.output[0] for n in nodes]))
        assert_same_bits(run(net, {"x": x}), [x.astype(t) for t in types])
    wild = apply("CastLike", F([np.nan, np.inf, -1e30, -2.7]), np.int64(0))
    assert wild.tolist() == [0, 2**63 - 1, -(2**63), -2]


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("Relu", {}),
        ("LeakyRelu", {"alpha": 0.3}),
        ("HardSigmoid", {}),
        ("HardSigmoid", {"alpha": 0.5, "beta": 0.1}),
        ("HardSwish", {}),
        ("Selu", {}),
        ("Selu", {"alpha": 2.0, "gamma": 3.0}),
        ("Celu", {"alpha": 2.0}),
        ("Shrink", {"bias": 0.2}),
        ("ThresholdedRelu", {}),
    ],
)
def test_activations(kind, attributes):
    check([node(kind, "x", "y", **attributes)], {"x": 3 * normal(5, 27)}, opset=20)
    if kind not in ("Shrink", "ThresholdedRelu"):
        assert np.isnan(apply(kind, F(np.nan), **attributes))


def test_clip_and_kinds_with_more_inputs():
    x, bounds = {"x": normal(5, 27)}, {"low": F(-0.5), "high": F(0.25)}
    for inputs in ("x", "x low", "x _ high", "x low high", "x high low"):
        _, constant = check([node("Clip", inputs, "y")], x, bounds)
        assert_same_bits(check([node("Clip", inputs, "y")], x | bounds)[1], constant)
    for kind in ("Min", "Max", "Sum", "Mean"):
        check([node(kind, "x a b", "y")], x | {"a": normal(27, seed=1), "b": normal(5, 1, seed=2)})
    check([node("PRelu", "x slope", "y")], x, {"slope": normal(5, 1)})


@pytest.mark.parametrize("seed", range(40))
def test_broadcasts_over_any_strides(seed):
    random = np.random.default_rng(seed)
    shape = random.choice([1, 2, 3, 5, 17], random.integers(1, 5))
    shape[random.integers(len(shape))] = random.choice([0, 4, 70, 600, 1100], p=[0.04, *[0.24] * 4])
    nodes, inputs, constants, views = [], {}, {}, []
    for name in "ab":
        own = np.where(random.random(len(shape)) < 0.25, 1, shape)
        order, step = random.permutation(len(shape)), random.choice([1, 1, 2, -1])
        stored = own[order]
        stored[-1] *= abs(step)
        inputs[name] = normal(*stored, seed=seed + ord(name))
        ends = (0, 2**40) if step > 0 else (-1, -(2**40))
        slicing = {f"{name}{i}": np.array([x]) for i, x in enumerate([*ends, -1, step])}
        constants |= slicing
        nodes += [
            node("Slice", [name, *slicing], name + "s"),
            node("Transpose", name + "s", name + "t", perm=np.argsort(order).tolist()),
        ]
        views.append(inputs[name][..., ::step].transpose(np.argsort(order)))
    proto = model([*nodes, node("Sub", "at bt", "y")], inputs, constants)
    assert_same_bits(run_everywhere(proto, inputs)[1], [views[0] - views[1]])


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"\[3\].*does not broadcast with \[2\]"):
        apply("Add", normal(2), normal(3))
    with pytest.raises(TypeError, match="int64"):
        apply("Add", normal(2), np.arange(2))
    with pytest.raises(TypeError, match="bool"):
        apply("Where", normal(2), normal(2), normal(2))
    with pytest.raises(ValueError, match="approximate is 'fast'"):
        apply("Gelu", normal(2), approximate="fast")
