import copy
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from quantized_oracles import channels_last
from support import LAYOUTS, onnx_node_cases, run_onnx
from test_linear import code_types, random_codes, seeds

import bevel
from bevel.quantized import Conv1d, Conv2d, Linear, QTensor, choose_parameters, matmul, quantize


def random_image(random, shape, dtype="uint8", scale=0.05):
    values = channels_last(random_codes(random, shape, dtype))
    return QTensor(values, scale, random_codes(random, (), dtype))


def random_weight(random, shape, dtype="int8", spread=35, symmetric=True):
    middle = np.iinfo(dtype).min + 128
    zero_point = middle if symmetric else random_codes(random, shape[0], dtype)
    scale = random.uniform(0.001, 0.01, shape[0]).astype(np.float32)
    return QTensor(random_codes(random, shape, dtype, spread), scale, zero_point, axis=0)


def centred(q):
    return q.values.astype(np.float64) - np.reshape(q.zero_point, (-1, *[1] * (q.values.ndim - 1)))


def exact_sums(x, weight, stride=1, padding=(0, 0, 0, 0), dilation=1, groups=1):
    """float64 holds them all."""
    top, left, bottom, right = padding
    padded = torch.nn.functional.pad(torch.from_numpy(centred(x)), (left, right, top, bottom))
    sums = torch.conv2d(
        padded, torch.from_numpy(centred(weight)), None, stride, 0, dilation, groups
    )
    return sums.numpy().astype(np.int32)


@dataclass
class Case:
    x: QTensor
    weight: QTensor
    window: dict


@st.composite
def cases(draw):
    random = np.random.default_rng(draw(seeds))

    def some(low, high, count=None):
        return random.integers(low, high + 1, count).tolist()

    kind = draw(st.sampled_from(["dense", "grouped", "narrow", "depthwise", "pointwise", "3x3"]))
    groups = {"grouped": some(2, 8), "depthwise": some(2, 140)}.get(kind, 1)
    channels, columns = (1, 1) if kind == "depthwise" else some(1, 90 // groups, 2)
    kernel, stride, dilation = some(1, 5, 2), some(1, 3, 2), some(1, 3, 2)
    padding = some(0, 4, 4)
    if kind == "narrow":
        groups, channels = some(2, 20), 2 ** some(1, 4)
        columns = channels
    elif kind == "pointwise":
        kernel, stride, padding = [1, 1], [1, 1], [0] * 4
    elif kind == "3x3":
        kernel, stride, dilation = [3, 3], [1, 1], [1, 1]
    image = [
        max(1, (kernel[i] - 1) * dilation[i] + 1 - padding[i] - padding[i + 2]) + some(0, 17)
        for i in range(2)
    ]
    x = random_image(random, (some(1, 3), groups * channels, *image), draw(code_types))
    weight = random_weight(
        random,
        (groups * columns, channels, *kernel),
        draw(code_types),
        draw(st.sampled_from([None, 25, 45])),
        draw(st.booleans()),
    )
    window = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return Case(x, weight, window)


@settings(max_examples=120)
@given(cases())
def test_sums_are_exact(tier, case):
    layer, expected = (
        Conv2d(case.weight, **case.window),
        exact_sums(case.x, case.weight, **case.window),
    )
    assert_array_equal(layer(case.x, dtype="int32"), expected, strict=True)
    assert_array_equal(layer(case.x, dtype="int32", relu=True), expected.clip(0))
    assert_array_equal(layer.unpack()[0].values, case.weight.values, strict=True)


@given(
    cases(),
    seeds,
    code_types,
    st.sampled_from([None, (0, 6), (-1.5, None), (-9, -2)]),
    st.booleans(),
    st.booleans(),
)
def test_the_formula(tier, case, seed, dtype, clamp, relu, adds):
    random = np.random.default_rng(seed)
    sums = exact_sums(case.x, case.weight, **case.window)
    bias = random.normal(0, 3, sums.shape[1]).astype(np.float32)
    residual = random_image(random, sums.shape, random.choice(["uint8", "int8"])) if adds else None
    scales = np.float32(case.x.scale) * case.weight.scale
    y = sums.astype(np.float32) * scales[:, None, None] + bias[:, None, None]
    y = y + residual.dequantize() if adds else y
    y = y.clip(0) if relu else y
    y = y.clip(*clamp) if clamp else y

    layer = Conv2d(case.weight, bias, **case.window)
    options = {"relu": relu, "clamp": clamp, "residual": residual}
    assert_array_equal(layer(case.x, **options), y, strict=True)
    scale, zero_point = float(random.choice([0.1, 0.02, 1e-30])), random_codes(random, (), dtype)
    result = layer(case.x, scale, zero_point, dtype=dtype, **options)
    assert_array_equal(result.values, quantize(y, scale, zero_point, dtype).values, strict=True)
    assert (result.scale, result.zero_point, result.axis) == (scale, zero_point, None)


@settings(max_examples=40)
@given(cases())
def test_a_dynamic_layer_quantizes_each_image(tier, case):
    layer = Conv2d(case.weight, np.ones(case.weight.shape[0]), **case.window)
    x = case.x.dequantize() * np.float32([1, 40, -0.01])[: case.x.shape[0], None, None, None]
    expected = [
        layer(quantize(image[None], *choose_parameters(image, convention="onnx")), relu=True)
        for image in x
    ]
    assert_array_equal(layer(x, relu=True), np.concatenate(expected), strict=True)


def test_dynamic_layers_keep_the_float_type_and_contain_a_nan(tier):
    random = np.random.default_rng(0)
    layer = Conv2d(random_weight(random, (5, 3, 3, 3)), padding=1)
    x = random.standard_normal((3, 3, 90, 70)).astype(np.float16)
    clean = layer(x)
    assert_array_equal(clean, layer(np.float32(x)).astype(np.float16), strict=True)
    x[1, 2, 89, 69] = np.inf
    y = layer(x, clamp=(0, 6))
    assert np.isnan(y[1]).all()
    assert_array_equal(y[::2], clean[::2].clip(0, 6))


def test_a_pair_of_products_is_not_clipped(tier):
    """pytorch#44939 and pytorch#136746, along the channels, along a row and depthwise."""
    for groups, shape in [(1, (1, 2, 1, 1)), (1, (1, 1, 1, 2)), (2, (1, 1, 1, 2))]:

        def tensor(pair, dtype, axis, groups=groups, shape=shape):
            return QTensor(np.array(pair, dtype).reshape(shape).repeat(groups, axis), 1.0, 0)

        layer = Conv2d(tensor([71, 107], "int8", 0), groups=groups)
        x = tensor([211, 171], "uint8", 1)
        assert_array_equal(layer(x, dtype="int32"), 33278)
        assert_array_equal(layer(x, 256.0, 0).values, 130)
        layer = Conv2d(tensor([127, 127], "int8", 0), groups=groups)
        assert_array_equal(layer(tensor([127, 127], "int8", 1), dtype="int32"), 32258)


@pytest.mark.parametrize("spread", [8, 25, 35, 45, 60, None])
def test_no_input_clips_however_the_weights_pair_up(tier, spread):
    """The worst input for a column is 255 under its weights of one sign, and 0 elsewhere."""
    weight = random_weight(np.random.default_rng(0), (70, 700, 1, 1), spread=spread)
    x = QTensor(np.concatenate([weight.values > 0, weight.values < 0]) * np.uint8(255), 1.0, 0)
    assert_array_equal(Conv2d(weight)(x, dtype="int32"), exact_sums(x, weight))


@pytest.mark.parametrize(
    ("channels", "code", "zero_point"),
    [
        (32, 127, -100),
        (32, 127, -101),
        (32, -128, 127),
        (115, 127, 0),
        (116, 127, 0),
        (920, -128, 127),
    ],
)
def test_winograd_tiles_are_exact_to_the_edges_of_their_range(tier, channels, code, zero_point):
    """Either side of the largest weight and of the largest sum that each size of tile holds."""
    weight = QTensor(np.full((32, channels, 3, 3), code, np.int8), 1.0, zero_point)
    values = np.full((3, channels, 10, 10), 255, np.uint8)
    signs = np.resize([1, 0, -1, 0], 10)  # of the transform's first row, which then grows the most
    values[1], values[2] = 255 * (np.outer(signs, signs) > 0), 255 * (np.outer(signs, signs) < 0)
    x = QTensor(values, 1.0, 0)
    assert_array_equal(Conv2d(weight)(x, dtype="int32"), exact_sums(x, weight))


def test_a_sum_that_could_overflow_is_refused():
    with pytest.raises(OverflowError, match="could overflow an int32 sum"):
        Conv2d(QTensor(np.full((1, 3670, 3, 3), -128, np.int8), 1.0, 127))


@pytest.mark.parametrize(
    ("channels", "columns", "kernel", "stride", "groups"),
    [
        (3, 40, 7, 2, 1),
        (100, 200, 1, 1, 1),
        (70, 90, 3, 1, 1),
        (260, 260, 3, 1, 1),
        (72, 72, 3, 1, 72),
        (64, 64, 3, 2, 16),
    ],
)
def test_threads_and_batches_change_nothing(channels, columns, kernel, stride, groups):
    random = np.random.default_rng(0)
    weight = random_weight(random, (columns, channels // groups, kernel, kernel))
    x = random_image(random, (3, channels, 29, 23))
    window = stride, [kernel // 2] * 4, 1, groups
    layer, expected = Conv2d(weight, None, *window), exact_sums(x, weight, *window)
    for threads in (1, 2, 7):
        bevel.set_num_threads(threads)
        assert_array_equal(layer(x, dtype="int32"), expected)
    last = QTensor(x.values[2:], x.scale, x.zero_point)
    assert_array_equal(layer(last, 0.3, 99).values, layer(x, 0.3, 99).values[2:])


def test_a_pointwise_layer_has_the_bits_of_a_linear_one():
    random = np.random.default_rng(0)
    weight, bias = random_weight(random, (50, 90, 1, 1)), random.standard_normal(50)
    x = random_image(random, (2, 90, 5, 6))
    linear = Linear(QTensor(weight.values[..., 0, 0], weight.scale, 0, axis=0), bias)
    expected = linear(QTensor(np.moveaxis(x.values, 1, -1), x.scale, x.zero_point), 0.2, 77, True)
    actual = Conv2d(weight, bias)(x, 0.2, 77, True)
    assert_array_equal(np.moveaxis(actual.values, 1, -1), expected.values)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", [0, 3, "same", "valid"])
@pytest.mark.parametrize("groups", [1, 2, 6])
def test_one_dimension_and_named_padding_are_as_in_torch(tier, padding, groups):
    random = np.random.default_rng(0)
    stride = 1 if padding == "same" else 2
    for layer_type, peer, kernel in [(Conv1d, torch.conv1d, (4,)), (Conv2d, torch.conv2d, (3, 2))]:
        weight = random_weight(random, (6, 6 // groups, *kernel), symmetric=False)
        x = random_image(random, (2, 6, *[41] * len(kernel)))
        window = None, stride, padding, 3, groups
        expected = peer(torch.from_numpy(centred(x)), torch.from_numpy(centred(weight)), *window)
        actual = layer_type(weight, *window)(x, dtype="int32")
        assert_array_equal(actual, expected)
        assert np.moveaxis(actual, 1, -1).flags.c_contiguous


def assert_within_a_step(ours, theirs):
    steps = np.abs(np.int32(ours) - np.asarray(theirs))
    assert steps.max() <= 1
    assert steps.mean() < 0.01
    assert len(np.unique(ours)) > 50


@pytest.mark.parametrize(
    ("kernel", "stride", "groups"), [(1, 1, 1), (3, 1, 1), (5, 2, 4), (3, 2, 32)]
)
def test_against_onnx_runtime(kernel, stride, groups):
    """With uint8 weights, for which it is exact without VNNI."""
    random = np.random.default_rng(0)
    weight = random_weight(random, (32, 32 // groups, kernel, kernel), "uint8")
    x = random_image(random, (2, 32, 17, 14))
    pads, scales = [kernel // 2, 0, 1, kernel - 1], np.float32(x.scale) * weight.scale
    whole_bias = random.integers(-5000, 5000, 32, np.int32)
    layer = Conv2d(weight, whole_bias * scales, stride, pads, groups=groups)
    window = {"strides": [stride] * 2, "pads": pads, "group": groups}
    zx, zw = np.uint8(x.zero_point), np.uint8(128)
    (sums,) = run_onnx("ConvInteger", [x.values, weight.values, zx, zw], ["int32"], **window)
    assert_array_equal(layer(x, dtype="int32"), sums)

    scale, zero_point = choose_parameters(layer(x))
    inputs = [x.values, np.float32(x.scale), zx, weight.values, weight.scale, zw]
    inputs += [np.float32(scale), np.uint8(zero_point), whole_bias]
    (codes,) = run_onnx("QLinearConv", inputs, ["uint8"], **window)
    assert_within_a_step(layer(x, scale, zero_point).values, codes)


@pytest.mark.filterwarnings("ignore:.*quantized.*")
@pytest.mark.parametrize("groups", [1, 32])
def test_against_torch(groups):
    """With 7-bit activations, for which its engines are exact without VNNI."""
    random = np.random.default_rng(0)
    weight, bias = random_weight(random, (32, 32 // groups, 3, 3)), torch.linspace(-1, 1, 32)
    codes = torch.from_numpy(random_codes(random, (2, 32, 15, 12), "uint8") // 2)
    x, layer = QTensor(codes, 0.05, 60), Conv2d(weight, bias, padding=1, groups=groups)
    scale, zero_point = choose_parameters(layer(x))
    parts = torch.from_numpy(weight.values), torch.from_numpy(weight.scale).double()
    theirs = torch._make_per_channel_quantized_tensor(*parts, torch.zeros(32, dtype=int), 0)
    packed = torch.ops.quantized.conv2d_prepack(theirs, bias, [1, 1], [1, 1], [1, 1], groups)
    qx = torch._make_per_tensor_quantized_tensor(codes, x.scale, x.zero_point)
    expected = torch.ops.quantized.conv2d_relu(qx, packed, scale, zero_point).int_repr()
    ours = layer(x, scale, zero_point, relu=True).values
    assert ours.is_contiguous(memory_format=torch.channels_last)
    assert_within_a_step(ours.numpy(), expected)


@pytest.fixture(scope="module")
def onnx_cases():
    return onnx_node_cases("ConvInteger", "QLinearConv", "MatMulInteger", "QLinearMatMul")


def test_the_cases_that_ship_with_onnx(tier, onnx_cases):
    def tensor(values, scale, zero_point=0):
        if np.size(zero_point) == 1:
            return QTensor(values, np.float32(scale), zero_point)
        return QTensor(values, np.broadcast_to(np.float32(scale), len(values)), zero_point, axis=0)

    seen = set()
    for case in onnx_cases:
        [node], [(inputs, [expected])] = case.model.graph.node, case.data_sets
        seen.add(node.op_type)
        if node.op_type.startswith("QLinear"):
            a, b, output = tensor(*inputs[:3]), tensor(*inputs[3:6]), inputs[6:]
        else:
            a, b = (tensor(inputs[i], 1, *inputs[i + 2 : i + 3]) for i in range(2))
            output = []
        window = {attribute.name: attribute.ints for attribute in node.attribute}
        if "Conv" in node.op_type:
            layer = Conv2d(b, padding=window.pop("pads", 0))
            result = layer(a, *output, dtype=expected.dtype)
        else:
            result = matmul(a, b, *output, dtype=expected.dtype)
        assert not window
        assert_array_equal(result.values if output else result, expected, case.name, strict=True)
    assert len(seen) == 4


@pytest.mark.parametrize("layout", [np.ascontiguousarray, *LAYOUTS.values()], ids=["C", *LAYOUTS])
def test_layouts(layout):
    random = np.random.default_rng(0)

    def moved(q):
        return QTensor(layout(q.values), q.scale, q.zero_point, q.axis)

    for channels in (3, 19):
        weight, bias = random_weight(random, (18, channels, 3, 2)), random.standard_normal(18)
        x, residual = (
            random_image(random, (2, channels, 9, 40)),
            random_image(random, (2, 18, 7, 39)),
        )
        expected = Conv2d(weight, bias)(x, 0.1, 100, residual=residual).values
        layer = Conv2d(moved(weight), layout(bias))
        assert_array_equal(layer(moved(x), 0.1, 100, residual=moved(residual)).values, expected)
        assert_array_equal(layer(layout(x.dequantize())), layer(x.dequantize()))


def test_out_may_have_any_layout_or_be_an_input():
    random = np.random.default_rng(0)
    layer = Conv2d(random_weight(random, (32, 32, 3, 3)), padding=1)
    x, residual = (random_image(random, (2, 32, 11, 9)) for _ in range(2))
    expected = layer(x, 0.4, 100, residual=residual).values
    planar = np.empty(x.shape, np.uint8)
    assert layer(x, 0.4, 100, residual=residual, out=planar).values is planar
    assert_array_equal(planar, expected)
    for overwritten in range(2):
        inputs = copy.deepcopy([x, residual])
        layer(inputs[0], 0.4, 100, residual=inputs[1], out=inputs[overwritten].values)
        assert_array_equal(inputs[overwritten].values, expected)


def ones(*shape, axis=None):
    return QTensor(np.ones(shape, np.int8), 1.0 if axis is None else np.ones(shape[axis]), 0, axis)


def test_empty_sizes(tier):
    bias = np.float32([1, 2, 3])
    assert Conv2d(ones(3, 4, 2, 2))(ones(0, 4, 5, 5)).shape == (0, 3, 4, 4)
    assert Conv2d(ones(3, 4, 2, 2))(np.ones((0, 4, 5, 5))).shape == (0, 3, 4, 4)
    assert Conv2d(ones(0, 4, 2, 2))(ones(1, 4, 5, 5)).shape == (1, 0, 4, 4)
    for x in (ones(2, 3, 0, 0), np.ones((2, 3, 0, 0))):
        for layer in (
            Conv2d(ones(3, 3, 2, 2), bias, 1, 1),
            Conv2d(ones(3, 1, 2, 2), bias, 1, 1, 1, 3),
        ):
            assert_array_equal(layer(x).reshape(2, 3), [bias, bias])
    without_channels = Conv2d(ones(3, 0, 2, 2), bias)
    assert_array_equal(without_channels(ones(1, 0, 2, 2)).ravel(), bias)
    assert pickle.loads(pickle.dumps(without_channels)).in_channels == 0


@pytest.mark.parametrize("groups", [1, 4])
def test_a_huge_window_costs_only_its_taps(groups):
    far = 2**23 - 1
    layer = Conv2d(ones(4, 4 // groups, 3, 3), None, far, far, far, groups)
    assert_array_equal(layer(ones(1, 4, 2, 2), dtype="int32").ravel(), [4 // groups] * 4)


def test_pickles_hold_plain_weights_and_a_format(tier):
    random = np.random.default_rng(0)
    for layer, shape in [
        (
            Conv2d(
                random_weight(random, (8, 2, 3, 2), "uint8", 30, False),
                np.arange(8.0),
                (2, 1),
                (0, 1, 2, 3),
                (1, 2),
                4,
            ),
            (1, 8, 9, 9),
        ),
        (Conv1d(random_weight(random, (8, 1, 3)), None, 2, (1, 4), 3, 8), (1, 8, 30)),
    ]:
        x = random_image(random, shape)
        bevel.set_isa("scalar")
        loaded = pickle.loads(pickle.dumps(layer))
        bevel.set_isa(tier)
        assert repr(loaded) == repr(layer)
        assert_array_equal(loaded(x), layer(x))
        with pytest.raises(ValueError, match="saved in format 2"):
            loaded.__setstate__((2, *layer.__getstate__()[1:]))
    assert repr(layer) == (
        "Conv1d(8, 8, kernel_size=(3,), stride=(2,), padding=(1, 4), dilation=(3,), groups=8, "
        "bias=False)"
    )


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"weight": np.ones((4, 2, 3, 3))}, TypeError, "weight is a ndarray, expected a QTensor"),
        ({"weight": ones(4, 2, 3)}, ValueError, r"weight has shape \[4, 2, 3\]"),
        ({"weight": ones(4, 2, 0, 3)}, ValueError, "the kernel is 0 along the height"),
        ({"weight": ones(4, 2, 3, 3, axis=1)}, ValueError, "quantized along axis 1"),
        ({"bias": np.ones(3)}, ValueError, r"bias has shape \[3\], expected \[4\]"),
        ({"groups": 3}, ValueError, "groups is 3, expected a divisor of the 4 output channels"),
        ({"groups": 0}, ValueError, "groups is 0"),
        ({"stride": (1, 0)}, ValueError, "stride is 0 along the width"),
        ({"stride": 1.5}, TypeError, "stride is 1.5"),
        ({"dilation": (1, 1, 1)}, ValueError, "dilation has 3 entries"),
        ({"dilation": 2**24}, ValueError, "the dilated kernel is"),
        ({"padding": -1}, ValueError, "padding is -1"),
        ({"padding": "full"}, ValueError, "padding is 'full'"),
        ({"padding": "same", "stride": 2}, ValueError, "expected a stride of 1"),
    ],
)
def test_refused_layers(change, error, words):
    with pytest.raises(error, match=words):
        Conv2d(**{"weight": ones(4, 2, 3, 3)} | change)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"x": ones(2, 5, 5)}, ValueError, r"expected 4 dimensions: \[N, C, H, W\]"),
        ({"x": ones(1, 3, 5, 5)}, ValueError, "x has 3 channels, expected the layer's 2"),
        ({"x": ones(1, 2, 5, 2)}, ValueError, "width of 2 with its padding"),
        ({"x": ones(1, 2, 5, 5, axis=1)}, ValueError, "x is quantized per channel"),
        ({"x": np.ones((1, 2, 5, 5))}, TypeError, "a quantized output needs a QTensor"),
        ({"zero_point": None}, TypeError, "both scale and zero_point"),
        ({"zero_point": 200}, ValueError, "zero_point of out is 200"),
        ({"residual": ones(1, 4, 3, 1)}, ValueError, r"residual has shape \[1, 4, 3, 1\]"),
        ({"residual": ones(1, 4, 3, 3, axis=1)}, ValueError, "residual is quantized per channel"),
        ({"residual": np.ones((1, 4, 3, 3))}, TypeError, "residual is a ndarray"),
        ({"clamp": (6, 0)}, ValueError, "the clamp is from 6 to 0"),
        ({"clamp": (0, np.nan)}, ValueError, "the clamp is from 0 to nan"),
        ({"clamp": 6}, TypeError, r"expected \(low, high\)"),
        ({"out": np.ones((1, 3, 3, 4), np.int8)}, ValueError, "out has shape"),
        (
            {
                "scale": None,
                "zero_point": None,
                "out": np.ones((1, 4, 3, 3), np.int32),
                "clamp": (0, 6),
            },
            ValueError,
            "takes no residual or clamp",
        ),
    ],
)
def test_refused_calls_write_nothing(change, error, words):
    out = np.ones((1, 4, 3, 3), np.int8)
    arguments = {"x": ones(1, 2, 5, 5), "scale": 1.0, "zero_point": 0, "out": out} | change
    with pytest.raises(error, match=words):
        Conv2d(ones(4, 2, 3, 3))(**arguments)
    assert_array_equal(arguments["out"], 1)
