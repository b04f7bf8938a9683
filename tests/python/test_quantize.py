import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support import run_onnx
from torch.ao.quantization.fx import _decomposed  # noqa: F401  (registers the operators)

from bevel.quantized import QTensor, choose_parameters, quantize

DECOMPOSED = torch.ops.quantized_decomposed
seeds = st.integers(0, 2**32 - 1)
code_types = st.sampled_from(["uint8", "int8"])
shapes = st.lists(st.integers(1, 9) | st.sampled_from([33, 70]), min_size=1, max_size=3)


def draw_channels(random, shape, dtype):
    """Values of which many are ties, an axis, and its scales and zero points."""
    axis = int(random.integers(len(shape)))
    scale = random.choice(np.float32([0.1, 0.3, 0.05, 1 / 3]), shape[axis])
    zero_point = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape[axis])
    x = (random.integers(-700, 700, shape) * 0.05).astype(np.float32)
    return x, axis, scale, zero_point


@given(seeds, shapes, code_types)
def test_matches_torch(tier, seed, shape, dtype):
    x, axis, scale, zero_point = draw_channels(np.random.default_rng(seed), shape, dtype)
    limits = np.iinfo(dtype).min, np.iinfo(dtype).max, getattr(torch, dtype)
    for name, ours, theirs in [
        ("tensor", (scale[0], zero_point[0], dtype), (float(scale[0]), int(zero_point[0]))),
        (
            "channel",
            (scale, zero_point, dtype, axis),
            (torch.tensor(scale), torch.tensor(zero_point), axis),
        ),
    ]:
        q = quantize(x, *ours)
        codes = getattr(DECOMPOSED, f"quantize_per_{name}")(torch.tensor(x), *theirs, *limits)
        assert_array_equal(q.values, codes, strict=True)
        restored = getattr(DECOMPOSED, f"dequantize_per_{name}")(codes, *theirs, *limits)
        assert_array_equal(q.dequantize(), restored, strict=True)


@given(seeds, shapes, code_types)
def test_matches_onnxruntime(tier, seed, shape, dtype):
    x, axis, scale, zero_point = draw_channels(np.random.default_rng(seed), shape, dtype)
    zero_point = zero_point.astype(dtype)
    for s, z, along in [(scale[0], zero_point[0], None), (scale, zero_point, axis - len(shape))]:
        q = quantize(x, s, z, dtype, along, convention="onnx")
        [codes] = run_onnx("QuantizeLinear", [x, s, z], [dtype], axis=axis)
        assert_array_equal(q.values, codes)
        [restored] = run_onnx("DequantizeLinear", [codes, s, z], ["float32"], axis=axis)
        assert_array_equal(q.dequantize(), restored)


def test_the_conventions_differ_on_a_tie(tier):
    x = np.float32([1.55])
    assert quantize(x, 0.1, 0).values == 16
    assert quantize(x, 0.1, 0, convention="onnx").values == 15


@pytest.mark.parametrize("huge", [np.inf, 3e9])
def test_huge_values_saturate(tier, huge):
    """pytorch#133557"""
    x = np.float32([huge, -huge] * 40)
    assert quantize(x, 1.0, 133).values.tolist() == [255, 0] * 40
    assert quantize(x, 1.0, -5, "int8").values.tolist() == [127, -128] * 40


def test_a_round_trip_keeps_the_sign_of_infinity(tier):
    """pytorch#116992"""
    x = np.float32([np.inf, -np.inf])
    assert quantize(x, 1.0, 0, "int8").dequantize().tolist() == [127, -128]


@pytest.mark.parametrize(("dtype", "zero_point"), [("uint8", 0), ("uint8", 128), ("int8", 3)])
def test_nan_has_the_lowest_code_at_every_position(tier, dtype, zero_point):
    """pytorch#153340"""
    for length in range(1, 66):
        x = np.where(np.eye(length), np.nan, 0).astype(np.float32)
        expected = np.where(np.eye(length), np.iinfo(dtype).min, zero_point)
        assert_array_equal([quantize(row, 1.0, zero_point, dtype).values for row in x], expected)
        for axis in (0, 1):
            assert_array_equal(
                quantize(x, np.ones(length), zero_point, dtype, axis).values, expected
            )


@pytest.mark.parametrize("convention", ["torch", "onnx"])
def test_float16_is_rounded_not_truncated(tier, convention):
    """onnxruntime#18576"""
    x = np.float16([2.6, 5.5, 80.9])
    assert quantize(x, 1.0, 0, convention=convention).values.tolist() == [3, 6, 81]


@pytest.mark.large
def test_more_than_2_to_the_31_elements():
    """pytorch#71736"""
    codes = quantize(np.ones(2**31 + 128, np.float32), 0.5, 0).values
    assert codes.min() == codes.max() == codes[-1] == 2


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_half_floats_convert_as_numpy_does(tier, half):
    every = np.arange(2**16, dtype=np.uint16).view(half)
    for scale in (2.0**-24, 2.0**-12, 1.0, 512.0):
        expected = quantize(every.astype(np.float32), scale, 128).values
        assert_array_equal(quantize(every, scale, 128).values, expected)
    scales = np.float32(2.0 ** np.arange(-32, 12, 0.25))
    q = QTensor(np.tile(np.arange(256, dtype=np.uint8), (len(scales), 1)), scales, 100, axis=0)
    with np.errstate(over="ignore"):
        assert q.dequantize(half).tobytes() == q.dequantize().astype(half).tobytes()


@given(
    seeds, st.integers(1, 300), st.sampled_from([1e-4, 1.0, 1e6]), st.sampled_from([-3, 0, 0.3, 3])
)
def test_chosen_parameters_match_torch_and_onnxruntime(tier, seed, count, spread, centre):
    x = ((np.random.default_rng(seed).standard_normal(count) + centre) * spread).astype(np.float32)
    scale, zero_point = torch._choose_qparams_per_tensor(torch.tensor(x))
    assert choose_parameters(x) == (np.float32(scale), zero_point)
    _, scale, zero_point = run_onnx("DynamicQuantizeLinear", [x], ["uint8", "float32", "uint8"])
    assert choose_parameters(x, convention="onnx") == (scale, zero_point)
    assert choose_parameters(x, "int8", convention="onnx") == (scale, int(zero_point) - 128)


@pytest.mark.parametrize("shape", [(5, 7, 3), (300, 2, 130), (70_000, 3, 1)])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_symmetric_parameters_per_channel(tier, shape, axis):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    scale, zero_point = choose_parameters(x, "int8", axis, symmetric=True)
    largest = np.abs(np.moveaxis(x, axis, 0)).max(axis=(1, 2))
    assert_array_equal(scale, largest / np.float32(127), strict=True)
    assert not zero_point.any()


def test_parameters_of_degenerate_data(tier):
    zeros = np.zeros(5, np.float32)
    assert choose_parameters(zeros) == choose_parameters(zeros[:0]) == (np.float32(0.1), 0)
    assert choose_parameters(zeros, convention="onnx") == (1, 0)
    assert choose_parameters(zeros, symmetric=True) == (1, 128)
    for extreme in (3e38, 1e-44):
        x = np.float32([-extreme, extreme])
        for options in ({}, {"convention": "onnx"}, {"symmetric": True}):
            assert np.isfinite(quantize(x, *choose_parameters(x, **options)).dequantize()).all()
    with pytest.raises(ValueError, match="nan at flat position 2"):
        choose_parameters(np.float32([0, 1, np.nan, np.inf]))


X = np.zeros((2, 3), np.float32)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        *[((X, s, 0), ValueError, "scale is") for s in (0.0, -1, np.nan, np.inf, 1e-42, 1e60)],
        ((X, 1.0, 256), ValueError, "zero_point is 256, expected 0 to 255"),
        ((X, 1.0, 128, "int8"), ValueError, "expected -128 to 127"),
        ((X, 1.0, 2**70), ValueError, "zero_point"),
        ((X, 1.0, 0.5), TypeError, "zero_point is 0.5, expected an integer"),
        ((X, "1", 0), TypeError, "scale"),
        ((X, np.ones(3), 0), TypeError, "without an axis"),
        ((X, np.ones(3), 0, "uint8", 0), ValueError, r"scale has shape \[3\], expected \[2\]"),
        ((X, [1.0, 0.0], 0, "uint8", 0), ValueError, r"scale\[1\]"),
        ((X, [1.0, 1.0], [0, 2**40], "uint8", 0), ValueError, r"zero_point\[1\]"),
        ((X, np.ones(3), 0, "uint8", 2), ValueError, "axis is 2"),
        ((X, 1.0, 0, "int32"), TypeError, "expected uint8 or int8"),
        ((X, 1.0, 0, "nonsense"), TypeError, "nonsense"),
        ((X, 1.0, 0, "uint8", None, "tf"), ValueError, "convention is 'tf'"),
        ((X.astype(np.int32), 1.0, 0), TypeError, "x has type int32"),
    ],
)
def test_bad_arguments_are_named(arguments, error, words):
    with pytest.raises(error, match=words):
        quantize(*arguments)


def test_a_qtensor_is_checked_when_it_is_made():
    with pytest.raises(TypeError, match="values has type float32"):
        QTensor(X, 1.0, 0)
    with pytest.raises(ValueError, match="scale is 0"):
        QTensor(np.zeros(3, np.uint8), 0.0, 0)


def test_a_qtensor_copies_and_pickles():
    q = quantize(X + 1, [0.5, 0.25], [1, 2], axis=0)
    for twin in (copy.deepcopy(q), pickle.loads(pickle.dumps(q))):
        assert repr(twin) == repr(q)
        assert_array_equal(twin.dequantize(), X + 1)
