"""Files that are quantized already run on the int8 kernels, with the meaning that they have."""

import random

import numpy as np
import onnx
import pytest
from onnx_mutants import edit
from onnx_support import (
    assert_same_bits,
    kinds,
    load,
    model,
    node,
    run,
    run_everywhere,
    run_ort,
)
from onnxruntime import GraphOptimizationLevel, InferenceSession, SessionOptions, quantization

import bevel

F = np.float32
MIDDLE = np.uint8(120)
FLOAT_LAYERS = {"PackedConv", "Linear", "Conv", "Gemm", "MatMulInteger", "ConvInteger"}


class Graph:
    """Values are names, and arrays become constants."""

    def __init__(self):
        self.rng, self.nodes, self.constants = np.random.default_rng(0), [], {}

    def name(self, x):
        if type(x) is not str:
            self.constants[name := f"c{len(self.constants)}"] = np.asarray(x)
        return x if type(x) is str else name

    def __call__(self, kind, *inputs, **attributes):
        self.nodes.append(
            node(kind, [*map(self.name, inputs)], f"v{len(self.nodes)}", **attributes)
        )
        return self.nodes[-1].output[0]

    def normal(self, *shape, scale=1):
        return self.rng.normal(0, scale, shape).astype(F)

    def rounded(self, x, scale=0.03, zero_point=MIDDLE, **axis):
        qparams = F(scale), *([] if zero_point is None else [zero_point])
        return self(
            "DequantizeLinear", self("QuantizeLinear", x, *qparams, **axis), *qparams, **axis
        )

    def weights(self, *shape, axis=0):
        scales = self.rng.uniform(0.001, 0.003, shape[axis]).astype(F)
        codes = self.rng.integers(-127, 128, shape, "int8")
        return self("DequantizeLinear", codes, scales, axis=axis)

    def check(self, x, expected_kinds, step=0.0):
        """``step`` is that of the output, which a rare tie may move it by."""
        inputs = {"x": x}
        proto = model(self.nodes, inputs, self.constants)
        net, [got] = run_everywhere(proto, inputs)
        [expected] = run_ort(proto, inputs)
        assert kinds(net) == expected_kinds.replace("DQ", "DequantizeLinear").split()
        np.testing.assert_allclose(got, expected, atol=step + 1e-5, strict=True)
        assert np.mean(abs(got - expected) > 1e-5) < 0.01
        assert len(np.unique(expected)) > 8
        return net


@pytest.fixture
def g():
    return Graph()


@pytest.mark.parametrize("zero_point", [np.uint8(120), np.int8(-7), None])
@pytest.mark.parametrize("spelling", ["MatMul", "Gemm", "Transpose", "fake"])
def test_linear_layers(g, zero_point, spelling):
    x, bias = g.rounded("x", zero_point=zero_point), g.normal(24)
    if spelling == "Gemm":
        y = g("Gemm", x, g.weights(24, 40), bias, transB=1, alpha=0.7, beta=0.5)
    else:
        w = {
            "MatMul": lambda: g.weights(40, 24, axis=-1),
            "Transpose": lambda: g("Transpose", g.weights(24, 40)),
            "fake": lambda: g.rounded(g.normal(40, 24, scale=0.1), 0.003, np.uint8(131)),
        }[spelling]()
        y = g("Add", g("MatMul", x, w), bias)
    g.rounded(g("Relu", y), zero_point=zero_point)
    g.check(g.normal(50, 40), "QuantizeLinear Int8Linear DQ", 0.03)


def test_a_last_layer_gives_floats(g):
    y = g("MatMul", g.rounded("x"), g.weights(40, 40, axis=1))
    g("Add", g("Gelu", g("Add", y, g.normal(1, 1, 40))), "x")
    g.check(g.normal(9, 40), "QuantizeLinear Int8Linear")


@pytest.mark.parametrize("rank", [3, 4])
@pytest.mark.parametrize("groups", [1, 2, 16])
def test_convolutions_take_their_residual(g, rank, groups):
    x, kernel = g.rounded("x"), [3] * (rank - 2)
    bias = g("DequantizeLinear", g.rng.integers(-9000, 9000, 16, "i"), F(1e-4))
    w = g.weights(16, 16 // groups, *kernel)
    y = g("Conv", x, w, bias, group=groups, pads=[1] * len(kernel) * 2)
    g.rounded(g("Clip", g("Add", y, x), F(0), F(3)))
    g.check(g.normal(*(2, 16, 11, 9)[:rank]), "QuantizeLinear Int8Conv DQ", 0.03)


def test_a_depthwise_layer_takes_a_scale_for_each_channel(g):
    y = g("HardSwish", g("Conv", g.rounded("x"), g.weights(16, 8, 1, 1)))
    y = g.rounded(y, g.rng.uniform(0.01, 0.03, 16), np.zeros(16, "int8"), axis=1)
    g("Conv", y, g.weights(32, 1, 3, 3), group=16)
    g.check(g.normal(2, 8, 11, 9), "QuantizeLinear Int8Conv Int8Conv", 0.01)


def test_weights_alone_leave_a_float_layer(g):
    g("MatMul", "x", g.weights(40, 24, axis=1))
    g.check(g.normal(9, 40), "Linear")


def test_scales_along_the_depth_leave_a_float_layer(g):
    g("MatMul", g.rounded("x"), g.weights(24, 24, axis=0))
    g.check(g.normal(9, 24), "QuantizeLinear DQ Linear")


def test_any_function_of_one_code_is_a_table(g):
    x = g.rounded("x")
    erf = g.rounded(g("Erf", g.rounded(g("Div", x, F(1.414)), 0.02)), 0.008, np.int8(0))
    g.rounded(g("Mul", g("Mul", x, g("Add", erf, F(1))), F(0.5)), 0.02, np.int8(-100))
    g.check(g.normal(30, 40), "QuantizeLinear Lookup DQ")


@pytest.mark.parametrize("kind", ["Add", "Mul"])
@pytest.mark.parametrize("relu", [False, True])
def test_arithmetic_broadcasts_in_any_layout(g, kind, relu):
    x = g.rounded(g("Transpose", "x", perm=[0, 3, 1, 2]))
    mean = g.rounded(g("ReduceMean", x, np.int64([2, 3])), 0.0031, np.int8(3))
    y = g(kind, mean, x)
    g.rounded(g("Relu", y) if relu else y, 0.0173)
    expected = f"Transpose QuantizeLinear QuantizedMean Quantized{kind} DQ"
    g.check(g.normal(3, 5, 7, 20), expected, 0.0173)


@pytest.mark.parametrize("axes", [[0, 2], [-1], [1, 2, 0]])
@pytest.mark.parametrize("keepdims", [0, 1])
def test_means_along_any_axes(g, axes, keepdims):
    g.rounded(g("ReduceMean", g.rounded("x"), np.int64(axes), keepdims=keepdims), 0.00171)
    g.check(g.normal(3, 5, 7, 60), "QuantizeLinear QuantizedMean DQ", 0.00171)


def test_a_quantized_bias_stays_codes(g):
    bias = g("DequantizeLinear", g.rng.integers(0, 256, 40, "B"), F(0.0071), np.uint8(99))
    g.rounded(g("Add", g.rounded("x"), bias), 0.041)
    g.check(g.normal(30, 40), "QuantizeLinear QuantizedAdd DQ", 0.041)


def test_moves_carry_codes(g):
    y = g.rounded(g("Pad", g.rounded("x"), np.int64([0, 0, 1, 0, 0, 0, 2, 1])))
    y = g("MaxPool", y, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 0, 1])
    y = g.rounded(g("Resize", y, "", F([1, 1, 2, 2])))
    y = g.rounded(g("Concat", y, g.rounded(g("Sigmoid", y), 0.004), axis=1))
    g("Gemm", g("Flatten", y), g.weights(10, 40 * 12 * 10), transB=1)
    expected = "QuantizeLinear Pad MaxPool Resize Lookup Concat Flatten Int8Linear"
    g.check(g.normal(2, 20, 9, 8) / 4, expected)


def test_a_table_of_embeddings_stays_codes(g):
    table = g("DequantizeLinear", g.rng.integers(0, 256, (50, 16), "B"), F(0.01), np.uint8(99))
    g("Gather", table, "x")
    g.check(g.rng.integers(0, 50, (2, 7)), "Gather DQ")


def test_padded_tokens_are_skipped_between_roundings(g):
    def heads(x):
        x = g("Reshape", g("MatMul", x, g.weights(32, 32, axis=1)), np.int64([0, 0, 2, 16]))
        return g("Transpose", x, perm=[0, 2, 1, 3])

    x = g.rounded("x")
    y = g("Transpose", g("Attention", heads(x), heads(x), heads(x), "mask"), perm=[0, 2, 1, 3])
    y = g.rounded(g("Add", g.rounded(g("Reshape", y, np.int64([0, 0, 32]))), x))
    g.rounded(g("Tanh", y), 0.01)
    is_live = np.arange(20) < np.array([[20], [7]])
    inputs = {"x": g.normal(2, 20, 32), "mask": is_live[:, None, None]}
    proto = model(g.nodes, inputs, g.constants)
    [whole], [skipped] = (run(load(proto, skip_padding=skips), inputs) for skips in (False, True))
    assert whole[~is_live].any()
    np.testing.assert_array_equal(skipped, whole * is_live[..., None])


# ---- Random graphs ----


def random_graph(seed):
    """All scales are powers of two, so every sum is exact, and so is each rounding."""
    g, pick = Graph(), random.Random(seed).choice
    g.rng = np.random.default_rng(seed)

    def qparams():
        return F(pick([1 / 8, 1 / 16])), pick([MIDDLE, MIDDLE, np.uint8(0), np.int8(-5)])

    def weights(*shape, axis=0):
        codes, scales = g.rng.integers(-8, 8, shape, "int8"), 2.0 ** -g.rng.integers(4, 6, 8)
        return g("DequantizeLinear", codes, F(scales), g.rng.integers(-1, 2, 8, "int8"), axis=axis)

    def grid(*shape):
        return F(g.rng.integers(-8, 8, shape) / 8)

    def integer_product(x):
        codes, w = g("QuantizeLinear", x, F(1 / 8), MIDDLE), g.rng.integers(0, 9, (8, 8), "B")
        sums = g("MatMulInteger", codes, w, MIDDLE, np.uint8(4))
        return g("Mul", g("Cast", sums, to=1), F(1 / 128))

    def qlinear_conv(x):
        w = g.rng.integers(0, 9, (8, 8, 1, 1), "B"), F(1 / 16), np.uint8(4)
        codes, bias = g("QuantizeLinear", x, F(1 / 8), MIDDLE), g.rng.integers(-99, 99, 8, "i")
        y = g("QLinearConv", codes, F(1 / 8), MIDDLE, *w, F(1 / 8), MIDDLE, bias)
        return g("DequantizeLinear", y, F(1 / 8), MIDDLE)

    steps = [
        integer_product,
        qlinear_conv,
        lambda x: g("Conv", x, weights(8, 8, 3, 3), grid(8), pads=[1] * 4),
        lambda x: g("Conv", x, weights(8, 1, 1, 1), group=8),
        lambda x: g("MatMul", x, g("Transpose", weights(8, 8))),
        lambda x: g("MatMul", x, pick(values)),
        lambda x: g(pick(["Add", "Add", "Mul", "Sub"]), x, pick(values)),
        lambda x: g("Add", grid(*pick([(), (8,), (8, 1, 1)])), x),
        lambda x: g("Mul", x, F(pick([-0.5, [0.5] * 8]))),
        lambda x: g(pick(["Relu", "Abs", "Neg"]), x),
        lambda x: g("Transpose", x, perm=pick([[0, 2, 3, 1], [0, 1, 3, 2]])),
        lambda x: g("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4),
        lambda x: g("Add", g.rounded(g("GlobalAveragePool", x), *qparams()), x),
        lambda x: g("Slice", g("Concat", x, pick(values), axis=1), *np.int64([[3], [11], [1]])),
    ]
    values = [g.rounded("x", *qparams())]
    for _ in range(10):
        x = pick(steps)(pick(values[-2:]))
        if pick([True, False]):
            x = pick(steps[6:])(x)
        values.append(g.rounded(x, *qparams()))
    outputs = {values[-1], pick(values), pick([n.output[0] for n in g.nodes if n.input[0] != "x"])}
    return g, {"x": g.normal(2, 8, 8, 8)}, sorted(outputs)


@pytest.mark.parametrize("first", range(0, 100, 20))
def test_random_graphs_keep_every_rounding(first):
    for seed in range(first, first + 20):
        g, inputs, outputs = random_graph(seed)
        proto = model(g.nodes, inputs, g.constants, outputs)
        for got, expected in zip(run(load(proto), inputs), run_ort(proto, inputs), strict=True):
            np.testing.assert_array_equal(got, expected, err_msg=f"seed {seed}", strict=True)


def test_damaged_graphs_run_or_are_refused():
    ran = 0
    for seed in range(300):
        (g, inputs, outputs), rng = random_graph(seed), random.Random(seed)
        with np.errstate(all="ignore"):
            for _ in range(2):
                edit(rng, g.nodes, g.constants, [])
        try:
            net = load(model(g.nodes, inputs, g.constants, outputs), memory_limit=2 << 20)
            results = run(net, inputs)
        except (ValueError, TypeError, IndexError, OverflowError, MemoryError):
            continue
        assert_same_bits(run(net, inputs), results)
        ran += 1
    assert 30 < ran < 270


# ---- As ONNX Runtime's tools write them ----


def convolutional(g):
    def conv(x, outputs, inputs, size=1, **attributes):
        w = g.normal(outputs, inputs, size, size, scale=(inputs * size**2) ** -0.5)
        return g("Conv", x, w, g.normal(outputs, scale=0.1), pads=[size // 2] * 4, **attributes)

    x = g("MaxPool", g("Relu", conv("x", 16, 3, 3)), kernel_shape=[2, 2], strides=[2, 2])
    y = conv(g("HardSwish", conv(x, 32, 16)), 32, 1, 3, group=32)
    y = g("Mul", y, g("Sigmoid", conv(g("GlobalAveragePool", y), 32, 32)))
    y = g("Concat", g("Relu", g("Add", conv(y, 16, 32), x)), x, axis=1)
    y = g("Flatten", g("AveragePool", y, kernel_shape=[4, 4], strides=[4, 4]))
    g("Gemm", y, g.normal(50, 128, scale=0.1), g.normal(50, scale=0.1), transB=1)
    return g.normal(4, 3, 16, 16)


def transformer(g):
    def linear(x, inputs, outputs):
        y = g("MatMul", x, g.normal(inputs, outputs, scale=inputs**-0.5))
        return g("Add", y, g.normal(outputs, scale=0.1))

    def heads(*perm):
        return g("Transpose", g("Reshape", linear("x", 32, 32), np.int64([0, 0, 2, 16])), perm=perm)

    def norm(x):
        x = g("Sub", x, g("ReduceMean", x, axes=[-1]))
        spread = g("Sqrt", g("Add", g("ReduceMean", g("Pow", x, F(2)), axes=[-1]), F(1e-5)))
        return g("Add", g("Mul", g("Div", x, spread), 1 + g.normal(32) / 9), g.normal(32) / 9)

    scores = g("Div", g("MatMul", heads(0, 2, 1, 3), heads(0, 2, 3, 1)), F(4))
    y = g("MatMul", g("Softmax", scores, axis=-1), heads(0, 2, 1, 3))
    y = g("Reshape", g("Transpose", y, perm=[0, 2, 1, 3]), np.int64([0, 0, 32]))
    x = norm(g("Add", linear(y, 32, 32), "x"))
    y = linear(x, 32, 64)
    y = g("Mul", g("Mul", y, g("Add", g("Erf", g("Div", y, F(2**0.5))), F(1))), F(0.5))
    norm(g("Add", linear(y, 64, 32), x))
    return g.normal(3, 10, 32)


class Samples(quantization.CalibrationDataReader):
    def __init__(self, inputs):
        self.batches = iter([inputs])

    def get_next(self):
        return next(self.batches, None)


def quantize(architecture, form, folder, **options):
    g, path = Graph(), folder / "int8.onnx"
    inputs = {"x": architecture(g)}
    output = {
        g.nodes[-1].output[0]: run_ort(model(g.nodes, inputs, g.constants, opset=17), inputs)[0]
    }
    onnx.save(model(g.nodes, inputs, g.constants, output, opset=17), folder / "float.onnx")
    if form == "dynamic":
        quantization.quantize_dynamic(folder / "float.onnx", path, **options)
    else:
        options["quant_format"] = quantization.QuantFormat[form]
        quantization.quantize_static(folder / "float.onnx", path, Samples(inputs), **options)
    return onnx.load(path), inputs


def optimize(proto, folder):
    options = SessionOptions()
    options.graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
    options.optimized_model_filepath = str(folder / "optimized.onnx")
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    InferenceSession(proto.SerializeToString(), options, disabled_optimizers=["NchwcTransformer"])
    return onnx.load(folder / "optimized.onnx")


# Without VNNI, ONNX Runtime's own sums saturate for int8 weights of more than 7 bits.
UNSIGNED = {"weight_type": quantization.QuantType.QUInt8}
SIGNED = {"per_channel": True, "reduce_range": True}
FORMS = [
    ("dynamic", UNSIGNED),
    ("QDQ", SIGNED),
    ("QDQ", UNSIGNED | {"activation_type": quantization.QuantType.QUInt8}),
    ("QOperator", SIGNED | {"activation_type": quantization.QuantType.QUInt8}),
]


@pytest.mark.parametrize("architecture", [convolutional, transformer])
@pytest.mark.parametrize(("form", "options"), FORMS)
@pytest.mark.parametrize("is_optimized", [False, True])
def test_every_layer_runs_in_int8(tmp_path, architecture, form, options, is_optimized):
    proto, inputs = quantize(architecture, form, tmp_path, **options)
    [expected] = run_ort(proto, inputs)
    [exact] = run_ort(onnx.load(tmp_path / "float.onnx"), inputs)
    net, [got] = run_everywhere(optimize(proto, tmp_path) if is_optimized else proto, inputs)
    assert not FLOAT_LAYERS & set(kinds(net))
    assert sum(kind.startswith("Int8") for kind in kinds(net)) in (4, 6)
    assert np.linalg.norm(got - expected) < 0.3 * np.linalg.norm(exact - expected)
    net.save(tmp_path / "saved")
    assert_same_bits(run(bevel.Network(tmp_path / "saved"), inputs), [got])


def test_a_dynamic_transformer_keeps_its_fusions(tmp_path):
    proto, _ = quantize(transformer, "dynamic", tmp_path, **SIGNED)
    left = set(kinds(load(proto))) - {"Reshape", "Transpose", "Split"}
    assert left == {"DynamicQuantizeLinear", "Int8Linear", "FusedAttention", "LayerNormalization"}
