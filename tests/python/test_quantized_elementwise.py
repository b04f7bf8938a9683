"""Arithmetic, activations and concatenation."""

import math
import pickle
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from quantized_oracles import (
    DTYPES,
    assert_codes,
    codes,
    draw,
    f32,
    is_channels_last,
    parameters,
    quantized,
    randoms,
    real,
    steps,
    to_torch,
    with_values,
)
from support import LAYOUTS

import bevel
from bevel import quantized as q
from bevel.quantized import QTensor

ops = torch.ops.quantized
pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|resized):UserWarning")


def expected_product(a, b, scale, zero_point, relu):
    factor = f32(a.scale) * f32(b.scale) * (f32(1) / f32(scale))
    return codes(steps(a) * steps(b) * factor, zero_point, a.dtype, relu)


def check_arithmetic(random, a, b, relu):
    to = parameters(random, a.dtype)
    assert_codes(q.add(a, b, *to, relu), quantized(real(a) + real(b), *to, a.dtype, relu))
    to = to[0] * 8, to[1]
    assert_codes(q.mul(a, b, *to, relu), expected_product(a, b, *to, relu))


@given(
    randoms,
    mutually_broadcastable_shapes(num_shapes=2, max_dims=5, min_side=0, max_side=9),
    st.booleans(),
)
def test_arithmetic_follows_its_formulas(tier, random, shapes, relu):
    check_arithmetic(random, *(draw(random, shape) for shape in shapes.input_shapes), relu)


@pytest.mark.parametrize(
    "other", [(3, 37, 19, 23), (3, 37, 1, 1), (37, 1, 23), (3, 1, 19, 23), (23,), ()]
)
@pytest.mark.parametrize("last", [False, True])
def test_broadcasts_that_span_tiles(tier, other, last):
    random = np.random.default_rng(1)
    a, b = draw(random, (3, 37, 19, 23), last=last), draw(random, other, last=last)
    check_arithmetic(random, a, b, False)
    check_arithmetic(random, b, a, True)
    check_arithmetic(random, a, with_values(b, np.broadcast_to(b.values, a.shape)), False)
    assert is_channels_last(q.add(a, b, 1.0, 0).values) == last
    assert is_channels_last(q.add(b, a, 1.0, 0).values) == last


@pytest.mark.parametrize("shape", [(2, 3, 150, 70), (1, 200, 3, 5), (3, 140, 13, 11)])
def test_operands_in_different_layouts(tier, shape):
    random = np.random.default_rng(1)
    a, b = draw(random, shape, last=False), draw(random, shape, last=True)
    check_arithmetic(random, a, b, False)
    check_arithmetic(random, b, a, False)


@given(randoms, st.sampled_from(DTYPES), st.booleans())
def test_arithmetic_against_torch(random, dtype, relu):
    a, b = draw(random, (2, 9, 7, 11), dtype), draw(random, (2, 9, 7, 11), dtype)
    to = parameters(random, dtype)
    add, mul = (ops.add_relu, ops.mul_relu) if relu else (ops.add, ops.mul)
    assert_codes(q.add(a, b, *to, relu), add(to_torch(a), to_torch(b), *to), within=1)
    assert_codes(q.mul(a, b, *to, relu), mul(to_torch(a), to_torch(b), *to))


@given(randoms, st.floats(-20, 20, width=32), st.booleans())
def test_scalars(tier, random, number, relu):
    a = draw(random, (300,))
    to = parameters(random, a.dtype)
    assert_codes(q.add(a, number, *to, relu), quantized(real(a) + f32(number), *to, a.dtype, relu))
    assert_codes(q.mul(a, number, *to, relu), quantized(real(a) * f32(number), *to, a.dtype, relu))


def test_add_broadcasts_as_bert_needs(tier):  # pytorch #64660
    a = QTensor(np.full((1, 1, 2, 2), 10, np.uint8), 0.1, 0)
    b = QTensor(np.repeat(np.uint8([20, 30]), 4).reshape(2, 1, 2, 2), 0.1, 0)
    assert q.add(a, b, 0.1, 0).values.ravel().tolist() == [30] * 4 + [40] * 4


@pytest.mark.parametrize("count", [17, 65, 200])
def test_uint8_is_not_read_as_signed(tier, count):
    a, b = (QTensor(np.full(count, code, np.uint8), 1.0, 0) for code in (200, 1))
    assert q.add(a, b, 1.0, 0).values.tolist() == [201] * count
    assert q.mul(a, b, 1.0, 0).values.tolist() == [200] * count


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("count", [1, 65, 100_001])
def test_add_does_not_depend_on_position(tier, threads, count):
    bevel.set_num_threads(threads)
    a, b = (QTensor(np.full(count, code, np.uint8), 0.1, 3) for code in (6, 1))
    assert set(q.add(a, b, 0.2, 0).values.tolist()) == {1}


@pytest.mark.parametrize("dtype", DTYPES)
def test_infinities_saturate_and_nan_is_lowest(tier, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = np.tile(np.array([110, 90, 100], dtype), 30)
    x, huge = QTensor(values, 1.0, 100), QTensor(values, 3e38, 100)
    for result in q.add(x, x, 1e-30, 5), q.add(huge, huge, 1.0, 5), q.mul(x, 1e38, 1.0, 5):
        assert result.values.tolist() == [high, low, 5] * 30
    assert q.mul(huge, huge, 1.0, 5).values.tolist() == [high, high, 5] * 30
    assert q.silu(huge, 1.0, 5).values.tolist() == [high, 5, 5] * 30
    opposite = QTensor(200 - values.astype(np.uint8), 3e38, 100)
    assert q.add(huge, opposite, 1.0, 5).values.tolist() == [low, low, 5] * 30
    assert set(q.add(x, math.nan, 1.0, 5).values.tolist()) == {low}
    assert set(q.add(x, math.nan, 1.0, 5, relu=True).values.tolist()) == {5}


@pytest.mark.large
def test_more_than_2_to_the_31_elements():  # pytorch #71736
    x = QTensor(np.ones((1, 2, 2**15, 2**15 + 1), np.uint8), 1.0, 0)
    x.values[0, -1, -1, -1] = 9
    out, unit = np.empty_like(x.values), np.ones(2)
    for call in (
        lambda: q.add(x, x, 1.0, 0, out=out),
        lambda: q.relu(x, 0.5, 0, out=out),
        lambda: q.batch_norm(x, 0 * unit, unit, 0.5, 0, out=out),
    ):
        out.fill(0)
        call()
        assert (out.min(), out[0, -1, -1, -2], out[0, -1, -1, -1]) == (2, 2, 18)
    assert q.adaptive_max_pool2d(x, 2).values.ravel().tolist() == [1] * 7 + [9]
    assert q.interpolate(x, (2, 2), mode="bilinear", align_corners=True).values[0, 1, 1, 1] == 9
    assert q.mean(x).values == 1


def in_double(function, **options):
    return lambda x: function(x.double(), **options).float()


ACTIVATIONS = {  # Bevel's options, and the same function in torch
    "requantize": ({}, lambda x: x),
    "relu": ({}, F.relu),
    "relu6": ({}, F.relu6),
    "clamp": ({"min": -1.3, "max": 2.2}, lambda x: x.clamp(-1.3, 2.2)),
    "clamp min": ({"min": 0.7}, lambda x: x.clamp_min(0.7)),
    "clamp max": ({"max": -0.7}, lambda x: x.clamp_max(-0.7)),
    "clamp crossed": ({"min": 2, "max": 1}, lambda x: x.clamp(2, 1)),
    "threshold": ({"threshold": 0.5, "value": -2}, lambda x: F.threshold(x, 0.5, -2)),
    "leaky_relu": ({"negative_slope": 0.3}, lambda x: F.leaky_relu(x, 0.3)),
    "elu": ({"alpha": 1.5}, in_double(F.elu, alpha=1.5)),
    "hardsigmoid": ({}, F.hardsigmoid),
    "hardswish": ({}, F.hardswish),
    "sigmoid": ({}, in_double(torch.sigmoid)),
    "silu": ({}, in_double(F.silu)),
    "tanh": ({}, in_double(torch.tanh)),
    "gelu": ({}, in_double(F.gelu)),
    "gelu tanh": ({"approximate": "tanh"}, in_double(F.gelu, approximate="tanh")),
}


def every_code(random, dtype):
    values = random.permutation(np.arange(256 + 45).astype(dtype))
    return QTensor(values, *parameters(random, dtype))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_round_the_float_function(tier, name):
    options, function = ACTIVATIONS[name]
    random = np.random.default_rng(2)
    for dtype, out_dtype in [(a, b) for a in DTYPES for b in DTYPES] * 5:
        x = every_code(random, dtype)
        scale, zero_point = parameters(random, out_dtype)
        scale /= random.choice([1, 16])
        out = np.empty(x.shape, out_dtype)
        result = getattr(q, name.split()[0])(
            x, scale=scale, zero_point=zero_point, out=out, **options
        )
        assert result.values is out
        assert_codes(
            result, quantized(function(torch.from_numpy(real(x))), scale, zero_point, out_dtype)
        )


@given(randoms, st.sampled_from(DTYPES))
def test_activations_against_torch(tier, random, dtype):
    x, to = every_code(random, dtype), parameters(random, dtype)
    t = to_torch(x)
    assert_codes(q.relu(x), torch.relu(t))
    assert_codes(q.relu6(x), ops.relu6(t))
    assert_codes(q.clamp(x, -1.33, 2.21), torch.clamp(t, -1.33, 2.21))
    assert_codes(q.threshold(x, 0.53, -2.01), torch.threshold(t, 0.53, -2.01))
    # torch's vector loops dequantize with a fused multiply-add, as in its add.
    assert_codes(q.hardswish(x, *to), ops.hardswish(t, *to), within=1)
    assert_codes(q.leaky_relu(x, *to, 0.3), ops.leaky_relu(t, 0.3, False, *to), within=1)
    assert_codes(q.elu(x, *to), ops.elu(t, *to), within=1)
    for ours, theirs in (
        (q.sigmoid, torch.sigmoid),
        (q.tanh, torch.tanh),
        (q.gelu, F.gelu),
        (q.hardsigmoid, F.hardsigmoid),
    ):
        y = theirs(t)
        assert_codes(ours(x, y.q_scale(), y.q_zero_point()), y, within=1)


@given(
    randoms, st.integers(-4, 3), st.lists(st.integers(0, 70), min_size=1, max_size=4), st.booleans()
)
def test_cat(tier, random, dim, sizes, relu):
    shape = random.integers(1, 12, 4)
    inputs = [draw(random, tuple(np.where(np.arange(4) == dim % 4, size, shape))) for size in sizes]
    first = inputs[0]
    to = parameters(random, first.dtype) if random.random() < 0.5 else ()
    joined = np.concatenate([real(x) for x in inputs], dim)
    expected = quantized(joined, *(to or (first.scale, first.zero_point)), first.dtype, relu)
    assert_codes(q.cat(inputs, dim, *to, relu=relu), expected)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("count", [3, 100])
def test_cat_against_torch(tier, last, count):
    random = np.random.default_rng(3)
    inputs = [draw(random, (2, 5 + i % 40, 9, 30), "uint8", last) for i in range(count)]
    result = q.cat(iter(inputs), 1, 0.13, 77)
    assert_codes(result, ops.cat([to_torch(x) for x in inputs], 1, 0.13, 77), within=int(last))
    assert is_channels_last(result.values) == last


CHANNELS = np.linspace(0.5, 2, 20)
CALLS = {
    "add": lambda x, **out: q.add(x, x, 0.3, 9, **out),
    "gelu": lambda x, **out: q.gelu(x, 0.1, 9, **out),
    "relu": q.relu,
    "cat": lambda x, **out: q.cat([x, x], 1, 0.3, 9, **out),
    "max_pool2d": lambda x, **out: q.max_pool2d(x, 3, 1, 1, **out),
    "avg_pool2d": lambda x, **out: q.avg_pool2d(x, 3, 1, 1, **out),
    "nearest": lambda x, **out: q.interpolate(x, (7, 9), **out),
    "bilinear": lambda x, **out: q.interpolate(x, (7, 9), mode="bilinear", **out),
    "adaptive_avg_pool2d": lambda x, **out: q.adaptive_avg_pool2d(x, 1, **out),
    "prelu": lambda x, **out: q.prelu(x, CHANNELS, 0.3, 9, **out),
    "batch_norm": lambda x, **out: q.batch_norm(x, CHANNELS, CHANNELS, 0.3, 9, **out),
    "group_norm": lambda x, **out: q.group_norm(x, 4, 0.03, 9, CHANNELS, **out),
    "layer_norm": lambda x, **out: q.layer_norm(x, x.shape[2:], 0.03, 9, **out),
    "softmax": lambda x, **out: q.softmax(x, 1, 0.01, 9, **out),
    "std": lambda x, **out: q.std(x, 2, True, **out),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_operator_takes_arrays_as_users_have_them(name):
    call, random = CALLS[name], np.random.default_rng(4)
    x = draw(random, (2, 20, 5, 6), "uint8", last=False)
    expected = call(x).values
    for layout in LAYOUTS.values():
        assert_codes(call(with_values(x, layout(x.values))), expected)
    for out in np.asfortranarray(0 * expected), np.flip(0 * expected):
        assert call(x, out=out).values is out
        np.testing.assert_array_equal(out, expected)

    shared = np.zeros(max(expected.size, x.values.size) + 3, np.uint8)
    alias = with_values(x, shared[: x.values.size].reshape(x.shape))
    alias.values[...] = x.values
    assert_codes(call(alias, out=shared[3:][: expected.size].reshape(expected.shape)), expected)

    tensor = torch.from_numpy(x.values).contiguous(memory_format=torch.channels_last)
    result = call(with_values(x, tensor)).values
    assert result.is_contiguous(memory_format=torch.channels_last)
    np.testing.assert_array_equal(result, expected)

    assert call(with_values(x, x.values[:0])).shape == (0, *expected.shape[1:])
    with pytest.raises(ValueError, match="out"):
        call(x, out=np.empty((*expected.shape[:3], 50), np.uint8))
    with pytest.raises(TypeError, match="is a ndarray, expected a QTensor"):
        call(x.values)
    with pytest.raises(ValueError, match="quantized along an axis"):
        call(QTensor(x.values, np.ones(20), 0, axis=1))

    references = sys.getrefcount(x.values), sys.getrefcount(x)
    call(x)
    assert (sys.getrefcount(x.values), sys.getrefcount(x)) == references


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("last", [False, True])
def test_no_result_depends_on_threads_tier_or_layout(name, last):
    x = draw(np.random.default_rng(5), (2, 20, 83, 97), "int8", last)
    results = []
    for isa, threads, values in (
        ("scalar", 1, x.values.copy("C")),
        (None, 1, x.values),
        (None, 5, x.values),
    ):
        bevel.set_isa(isa)
        bevel.set_num_threads(threads)
        results.append(CALLS[name](with_values(x, values)))
        assert_codes(results[-1], results[0].values)


X = QTensor(np.zeros((2, 3), np.uint8), 0.1, 0)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: q.add(X, with_values(X, X.values.T), 1.0, 0), ValueError, "do not broadcast"),
        (lambda: q.add(X, X, 0.0, 0), ValueError, "scale of out is 0"),
        (lambda: q.add(X, X, None, None), TypeError, "scale is None"),
        (lambda: q.mul(X, X, 1.0, 256), ValueError, "zero_point of out is 256"),
        (lambda: q.mul(X, "2", 1.0, 0), TypeError, r"b \(if not a QTensor\) is '2'"),
        (lambda: q.sigmoid(X, math.nan, 0), ValueError, "scale of out is nan"),
        (lambda: q.relu(X, 0.1), TypeError, "zero_point is None"),
        (lambda: q.clamp(X, math.nan), ValueError, "NaN"),
        (lambda: q.gelu(X, 1.0, 0, "erf"), ValueError, "approximate is 'erf'"),
        (lambda: q.requantize(X, 1.0, 0, "float32"), TypeError, "dtype is float32"),
        (lambda: q.cat([]), ValueError, "0 inputs"),
        (lambda: q.cat([X], 2), ValueError, "dim is 2"),
        (lambda: q.cat([X, with_values(X, X.values.T)]), ValueError, "input 1: .* dimension 1"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_parameters_may_be_arrays_of_one_element():
    result = q.add(X, X, np.float32([0.5]), torch.tensor(3))
    assert (result.scale, result.zero_point) == (0.5, 3)


def test_pickles_name_the_public_module():
    assert b"._" not in pickle.dumps(QTensor) + pickle.dumps(q.Linear) + pickle.dumps(q.relu)
