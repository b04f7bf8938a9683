"""Quantized operators on a device, against their formulas in NumPy."""

import math
import pickle
import sys

import ml_dtypes  # noqa: F401  (names bfloat16)
import numpy as np
import pytest
from gpu_support import assert_same

import bevel
from bevel import quantized
from bevel.gpu import to_device
from bevel.quantized import QTensor, quantize

f32 = np.float32
LAYOUTS = {
    "dense": lambda x, gpu: to_device(x, gpu),
    "channels_last": lambda x, gpu: to_device(np.moveaxis(x, 1, -1), gpu).transpose(0, 3, 1, 2),
    "backwards": lambda x, gpu: to_device(x[::-1, ..., ::-1], gpu)[::-1, ..., ::-1],
    "with_gaps": lambda x, gpu: to_device(np.repeat(x, 2, 2), gpu)[:, :, ::2],
    "unaligned": lambda x, gpu: to_device(np.insert(x.ravel(), 0, 0), gpu)[1:].reshape(x.shape),
}


def codes(steps, zero_point, dtype, relu=False):
    low = zero_point if relu else np.iinfo(dtype).min
    whole = np.rint(np.nan_to_num(steps, nan=-1e9)) + zero_point
    return np.clip(whole, low, np.iinfo(dtype).max).astype(dtype)


def random_codes(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8).view(dtype)


def is_channels_last(array):
    """Only a dense array is reshaped without a copy."""
    return array.transpose(0, 2, 3, 1).reshape(-1)._address == array._address


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("floats", ["float32", "float64", "float16", "bfloat16"])
@pytest.mark.parametrize("axis", [None, 0, 1, -1])
def test_quantize_and_dequantize(gpu, layout, floats, axis):
    rng = np.random.default_rng(0)
    x = (rng.integers(-600, 600, (3, 10, 5, 7)) * 0.05).astype(floats)  # many ties
    x[0, 0, 0, :3] = np.nan, np.inf, -np.inf
    for convention, dtype in (("torch", "uint8"), ("onnx", "int8")):
        scale, zero_point = given = 0.1, 100
        if axis is not None:
            scale = rng.choice(f32([0.1, 0.3, 0.07]), x.shape[axis])
            zero_point = rng.integers(0, 128, x.shape[axis])
            given = scale, zero_point
            if convention == "onnx":
                given = to_device(scale, gpu), to_device(zero_point, gpu)
            along = [-1 if d == axis % 4 else 1 for d in range(4)]
            scale, zero_point = scale.reshape(along), zero_point.reshape(along)
        q = quantize(LAYOUTS[layout](x, gpu), *given, dtype, axis, convention)
        scale = f32(scale)
        steps = x.astype(f32) / scale if convention == "onnx" else x.astype(f32) * (1 / scale)
        expected = codes(steps, zero_point, dtype)
        assert_same(q.values, expected)
        back = q.dequantize(floats)
        assert_same(back, ((expected.astype(int) - zero_point).astype(f32) * scale).astype(floats))
        assert is_channels_last(q.values) == is_channels_last(back) == (layout == "channels_last")


@pytest.mark.parametrize("integers", ["int8", "int32", "int64", None])
def test_parameters_of_any_type_on_either_side(gpu, integers):
    values, scale = random_codes((9, 4), "int8"), np.float64([0.1, 0.2, 0.3, 0.4])
    zero_point = np.array([-128, 0, 5, 127], integers) if integers else -3
    expected = (values.astype(f32) - f32(zero_point)) * f32(scale)
    for scales in (scale, to_device(scale[::-1], gpu)[::-1]):
        for zero_points in (zero_point, to_device(np.asarray(zero_point), gpu)):
            q = QTensor(to_device(values, gpu), scales, zero_points, axis=1)
            assert (q.shape, q.dtype) == ((9, 4), "int8")
            assert_same(pickle.loads(pickle.dumps(q)).dequantize(), expected)


def check_arithmetic(a, b, there_a, there_b):
    x, y = QTensor(there_a, 0.1, 120), QTensor(there_b, 0.05, -7)
    p, q, inverse = a.astype(f32) - 120, b.astype(f32) + 7, 1 / f32(0.2)
    for relu in (False, True):
        expected = codes((p * f32(0.1) + q * f32(0.05)) * inverse, 90, "uint8", relu)
        assert_same(quantized.add(x, y, 0.2, 90, relu).values, expected)
        result = quantized.mul(x, y, 0.2, 90, relu).values
        assert_same(result, codes(p * q * (f32(0.1) * f32(0.05) * inverse), 90, "uint8", relu))
    return result


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(2, 32, 5, 9), (1, 32, 1, 1), (2, 1, 5, 1), (9,), ()])
def test_arithmetic(gpu, layout, shape):
    a, b = random_codes((2, 32, 5, 9), "uint8"), random_codes(shape, "int8", 1)
    there = LAYOUTS[layout](b, gpu) if b.ndim == 4 else to_device(b, gpu)
    result = check_arithmetic(a, b, LAYOUTS[layout](a, gpu), there)
    assert is_channels_last(result) == (layout == "channels_last")


@pytest.mark.parametrize(
    ("first", "second"), [((3, 1, 3, 1, 3, 1), (4, 1, 4, 1, 4)), ((0, 3), (3,)), ((), ())]
)
def test_both_operands_broadcast(gpu, first, second):
    a, b = random_codes(first, "uint8"), random_codes(second, "int8", 1)
    check_arithmetic(a, b, to_device(a, gpu), to_device(b, gpu))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tables(gpu, layout):
    values = random_codes((2, 8, 9, 16), "int8")
    x, real = QTensor(LAYOUTS[layout](values, gpu), 0.03, 5), (values.astype(f32) - 5) * f32(0.03)
    wide = real.astype(float)
    for result, expected in (
        (quantized.sigmoid(x, 0.01, -9), 1 / (1 + np.exp(-wide))),
        (quantized.gelu(x, 0.01, -9), wide * np.vectorize(math.erfc)(-wide / 2**0.5) / 2),
        (quantized.relu(x, 0.01, -9), np.maximum(real, 0)),
        (quantized.requantize(x, 0.01, -9), real),
        (quantized.add(x, 0.5, 0.01, -9, relu=True), np.maximum(real + f32(0.5), 0)),
        (quantized.mul(x, -0.3, 0.01, -9), real * f32(-0.3)),
    ):
        assert_same(result.values, codes(expected.astype(f32) * (1 / f32(0.01)), -9, "int8"))
        assert is_channels_last(result.values) == (layout == "channels_last")


def test_out_may_overlap_the_input(gpu):
    values = random_codes(5000, "int8")
    memory = to_device(values, gpu)
    quantized.relu(QTensor(memory[:-1], 1.0, 0), out=memory[1:])
    assert_same(memory[1:], np.maximum(values[:-1], 0))


def test_empty_arrays(gpu):
    q = quantize(to_device(np.zeros((0, 3), f32), gpu), 0.1, 0)
    assert_same(quantized.tanh(q, 0.1, 0).dequantize(), np.zeros((0, 3), f32))


def test_bad_parameters(gpu):
    x = to_device(np.ones((2, 3), f32), gpu)
    for scale, zero_point, message in (
        (f32([1, 0, 1]), np.array([0, 0, 0]), r"scale\[1\]"),
        (f32([1, 1, 1]), np.array([0, 0, 2**63 - 1]), rf"zero_point\[2\] is {2**63 - 1}"),
    ):
        with pytest.raises(ValueError, match=message):
            quantize(x, scale, zero_point, axis=1)
        quantize(x, to_device(scale, gpu), to_device(zero_point, gpu), axis=1)
        with pytest.raises(ValueError, match=message):
            bevel.gpu.synchronize()


def test_mixed_devices_and_other_operators_are_refused(gpu):
    values = np.ones((1, 2, 4, 4), np.uint8)
    here, there = QTensor(values, 1.0, 0), QTensor(to_device(values, gpu), 1.0, 0)
    references = sys.getrefcount(here.values), sys.getrefcount(there.values)
    for call in (
        lambda: quantized.add(here, there, 1.0, 0),
        lambda: quantized.mul(there, here, 1.0, 0),
        lambda: quantized.relu(here, out=there.values),
        lambda: there.dequantize(out=np.empty(values.shape, f32)),
        lambda: QTensor(values, to_device(f32([1, 1]), gpu), 0, axis=1),
    ):
        with pytest.raises(RuntimeError, match="one device"):
            call()
    for call in (lambda: quantized.max_pool2d(there, 2), lambda: quantized.cat([there, there])):
        with pytest.raises(RuntimeError, match="only on the CPU"):
            call()
    assert references == (sys.getrefcount(here.values), sys.getrefcount(there.values))
