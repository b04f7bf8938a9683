from dataclasses import dataclass

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from test_linear import code_types, random_codes, seeds

from bevel.quantized import Conv2d, QTensor, choose_parameters, quantize


def channels_last(values):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(values, 1, -1)), -1, 1)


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

    kind = draw(st.sampled_from(["dense", "grouped", "depthwise", "pointwise", "3x3"]))
    groups = {"grouped": some(2, 8), "depthwise": some(2, 140)}.get(kind, 1)
    channels, columns = (1, 1) if kind == "depthwise" else some(1, 90 // groups, 2)
    kernel, stride, dilation = some(1, 5, 2), some(1, 3, 2), some(1, 3, 2)
    padding = some(0, 4, 4)
    if kind == "pointwise":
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
