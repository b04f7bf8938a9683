import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import run_onnx

import bevel
from bevel.quantized import Linear, QTensor, choose_parameters, quantize

seeds = st.integers(0, 2**32 - 1)
sizes = st.integers(1, 20) | st.integers(1, 200)
code_types = st.sampled_from(["uint8", "int8"])


def random_codes(random, shape, dtype, spread=None):
    limits = np.iinfo(dtype)
    if spread is None:
        return random.integers(limits.min, limits.max + 1, shape).astype(dtype)
    return random.normal(limits.min + 128, spread, shape).clip(limits.min, limits.max).astype(dtype)


def random_weight(random, n, k, dtype="int8", spread=None, symmetric=False):
    zero_point = 0 if symmetric else random_codes(random, n, dtype)
    scale = random.uniform(0.001, 0.01, n).astype(np.float32)
    return QTensor(random_codes(random, (n, k), dtype, spread), scale, zero_point, axis=0)


@given(seeds, sizes, sizes, sizes, code_types, code_types, st.sampled_from([None, 25, 40, 55]))
def test_sums_are_exact(tier, seed, m, n, k, x_type, weight_type, spread):
    random = np.random.default_rng(seed)
    weight = random_weight(random, n, k, weight_type, spread)
    x = QTensor(random_codes(random, (m, k), x_type), 0.1, random_codes(random, (), x_type))
    centred = weight.values.astype(np.int64) - np.reshape(weight.zero_point, (-1, 1))
    expected = (x.values.astype(np.int64) - x.zero_point) @ centred.T
    layer = Linear(weight)
    assert_array_equal(layer(x, dtype="int32"), expected)
    assert_array_equal(layer(x, dtype="int32", relu=True), expected.clip(0))
    assert_array_equal(layer.unpack()[0].values, weight.values, strict=True)


def test_a_pair_of_products_is_not_clipped(tier):
    """pytorch#44939 and pytorch#136746"""
    layer, x = (
        Linear(QTensor(np.int8([[71, 107]]), 1.0, 0)),
        QTensor(np.uint8([[211, 171]]), 1.0, 0),
    )
    assert layer(x, dtype="int32") == 33278
    assert layer(x, 256.0, 0).values == 130
    highest = QTensor(np.int8([[127, 127]]), 1.0, 0)
    assert Linear(highest)(highest, dtype="int32") == 32258


def test_the_longest_sums_are_exact_and_longer_ones_are_refused(tier):
    def sum_of(k, zero_point):
        layer = Linear(QTensor(np.full((1, k), -128, np.int8), 1.0, zero_point))
        return layer(QTensor(np.full(k, 255, np.uint8), 1.0, 0), dtype="int32")

    assert sum_of(65_793, 0) == -128 * 255 * 65_793
    assert sum_of(33_025, 127) == -255 * 255 * 33_025
    assert sum_of(200_000, -127) == -255 * 200_000  # only the raw sum wraps
    for k, zero_point in [(65_794, 0), (33_026, 127)]:
        with pytest.raises(OverflowError, match="row 0 of weight could overflow"):
            sum_of(k, zero_point)


def assert_within_a_step(actual, expected):
    difference = np.abs(actual.astype(int) - expected)
    assert difference.max() <= 1
    assert np.count_nonzero(difference) <= 1 + difference.size // 100


@pytest.mark.filterwarnings("ignore:.*deprecated")
@given(seeds, sizes, sizes, sizes, st.booleans())
def test_static_matches_torch(tier, seed, m, n, k, relu):
    random = np.random.default_rng(seed)
    weight, bias = random_weight(random, n, k), random.standard_normal(n, np.float32)
    x = QTensor(random_codes(random, (m, k), "uint8") // 2, 0.05, 60)  # FBGEMM clips with 8 bits
    scale, zero_point = choose_parameters(Linear(weight, bias)(x))
    their_weight = torch._make_per_channel_quantized_tensor(
        torch.tensor(weight.values),
        torch.tensor(weight.scale).double(),
        torch.tensor(weight.zero_point).long().expand(n).contiguous(),
        0,
    )
    expected = (torch.ops.quantized.linear_relu if relu else torch.ops.quantized.linear)(
        torch._make_per_tensor_quantized_tensor(torch.tensor(x.values), x.scale, x.zero_point),
        torch.ops.quantized.linear_prepack(their_weight, torch.tensor(bias)),
        scale,
        zero_point,
    )
    y = Linear(weight, bias)(x, scale, zero_point, relu)
    assert (y.scale, y.zero_point) == (scale, zero_point)
    assert_within_a_step(y.values, expected.int_repr().numpy())


@given(seeds, sizes, sizes, sizes)
def test_static_matches_onnxruntime(tier, seed, m, n, k):
    random = np.random.default_rng(seed)
    weight = random_weight(random, n, k, "uint8")  # it is exact with unsigned weights
    x = QTensor(random_codes(random, (m, k), "uint8"), 0.0625, 99)
    layer = Linear(weight)
    scale, zero_point = choose_parameters(layer(x))
    inputs = [x.values, np.float32(x.scale), np.uint8(x.zero_point), weight.values.T.copy()]
    inputs += [
        weight.scale,
        np.uint8(weight.zero_point).reshape(n),
        np.float32(scale),
        np.uint8(zero_point),
    ]
    [expected] = run_onnx("QLinearMatMul", inputs, ["uint8"])
    assert_within_a_step(layer(x, scale, zero_point).values, expected)
    signed = layer(x, scale, zero_point - 128, dtype="int8").values
    assert_array_equal(signed.astype(int) + 128, layer(x, scale, zero_point).values)


@given(seeds, st.integers(1, 12), sizes, sizes, st.booleans())
def test_dynamic_is_the_product_of_rows_quantized_alone(tier, seed, m, n, k, relu):
    random = np.random.default_rng(seed)
    weight, bias = random_weight(random, n, k, spread=35), random.standard_normal(n, np.float32)
    x = random.standard_normal((m, k), np.float32) * np.float32(
        10.0 ** random.integers(-6, 4, (m, 1))
    )
    y = Linear(weight, bias)(x, relu=relu)
    for row, actual in zip(x, y, strict=True):
        rounded = quantize(row, *choose_parameters(row, convention="onnx")).dequantize("float64")
        terms = weight.dequantize("float64") * rounded
        expected = terms.sum(1) + bias
        bound = 4 * 2.0**-24 * (np.abs(terms).sum(1) + np.abs(bias))
        assert (np.abs(actual - (expected.clip(0) if relu else expected)) <= bound).all()


def test_a_result_depends_on_neither_batch_nor_threads_nor_tier(tier):
    random = np.random.default_rng(0)
    weight = random_weight(random, 333, 700, spread=35, symmetric=True)
    x = random.standard_normal((2, 150, 700), np.float32)
    x[0, 1, 5], x[0, 2, 0], x[0, 3] = np.nan, -np.inf, 0
    layer = Linear(weight, np.ones(333))
    bevel.set_isa("scalar")
    expected = Linear(weight, np.ones(333))(x)
    assert np.isnan(expected).all(2).nonzero()[1].tolist() == [1, 2]
    assert (expected[0, 3] == 1).all()
    for threads in (1, 2, 3, 7):
        bevel.set_num_threads(threads)
        assert_array_equal(layer(x), expected)
        assert_array_equal(layer(x[1, 7]), expected[1, 7])
        assert_array_equal(layer(x[1, :5]), expected[1, :5])


@pytest.mark.parametrize(("m", "n", "k"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_sizes(tier, m, n, k):
    layer = Linear(QTensor(np.zeros((n, k), np.int8), np.ones(n), 0, axis=0), np.arange(n) + 0.5)
    assert_array_equal(layer(np.ones((m, k), np.float32)), np.tile(np.arange(n) + 0.5, (m, 1)))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_dynamic_keeps_the_type(dtype):
    layer = Linear(QTensor(np.int8([[1, 2], [3, 4]]), 0.5, 0))
    y = layer(torch.tensor([[0, 255]], dtype=getattr(torch, dtype)))
    assert y.dtype == getattr(torch, dtype)
    assert_allclose(y.float(), [[255, 510]])


def test_bad_arguments_are_named():
    codes = np.zeros((2, 3), np.int8)
    layer, x = Linear(QTensor(codes, 1.0, 0)), QTensor(codes, 1.0, 0)
    for call, error, words in [
        (lambda: Linear(codes), TypeError, "expected a QTensor"),
        (lambda: Linear(QTensor(codes[0], 1.0, 0)), ValueError, "expected 2 dimensions"),
        (lambda: Linear(QTensor(codes, np.ones(3), 0, axis=1)), ValueError, "along axis 1"),
        (lambda: Linear(x, np.ones(3)), ValueError, r"bias has shape \[3\], expected \[2\]"),
        (lambda: Linear(x, np.int32([1, 2])), TypeError, "bias has type int32"),
        (lambda: layer(np.ones((3, 2))), ValueError, "size 2 in its last dimension"),
        (lambda: layer(np.float32(1)), ValueError, "x is a scalar"),
        (lambda: layer(codes), TypeError, "x has type int8"),
        (lambda: layer(np.ones(3), 1.0, 0), TypeError, "needs a QTensor"),
        (lambda: layer(x, 1.0), TypeError, "both scale and zero_point"),
        (lambda: layer(x, -1.0, 0), ValueError, "scale of out is -1"),
        (lambda: layer(x, dtype="int8"), ValueError, "needs its scale and zero point"),
        (lambda: layer(QTensor(codes, np.ones(2), 0, axis=0)), ValueError, "per channel"),
        (lambda: layer(np.ones(3), out=np.ones(3)), ValueError, r"out has shape \[3\]"),
    ]:
        with pytest.raises(error, match=words):
            call()


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("bias", [None, np.arange(40.0)])
def test_a_layer_pickles_for_any_tier(tier, dtype, bias):
    random = np.random.default_rng(0)
    layer = Linear(random_weight(random, 40, 50, dtype, spread=35), bias)
    x, saved = random.standard_normal((3, 50)), pickle.dumps(layer)
    bevel.set_isa("scalar")
    for twin in (pickle.loads(saved), copy.deepcopy(layer)):
        assert repr(twin) == repr(layer)
        assert_array_equal(twin(x), layer(x))
    with pytest.raises(ValueError, match="format 2"):
        layer.__setstate__((2,))
