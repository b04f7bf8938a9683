"""Inputs for the quantized operators, and their counterparts in NumPy and torch."""

import warnings

import numpy as np
import torch
from hypothesis import strategies as st

from bevel.quantized import QTensor

DTYPES = ["uint8", "int8"]
f32 = np.float32
randoms = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def channels_last(array):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)


def is_channels_last(array):
    return np.moveaxis(np.asarray(array), 1, -1).flags.c_contiguous


def parameters(random, dtype):
    """Round scales make ties common."""
    limits = np.iinfo(dtype)
    scale = random.choice([0.05, 0.1, 0.2, 0.25, random.uniform(0.01, 0.3)])
    return float(f32(scale)), int(random.integers(limits.min, limits.max, endpoint=True))


def draw(random, shape, dtype=None, last=None):
    """A QTensor, by default of either type and in either layout."""
    dtype = dtype or random.choice(DTYPES)
    values = random.integers(0, 256, shape, np.uint8).view(dtype)
    if len(shape) > 2 and (random.random() < 0.5 if last is None else last):
        values = channels_last(values)
    return QTensor(values, *parameters(random, dtype))


def with_values(x, values):
    return QTensor(values, x.scale, x.zero_point)


def steps(x):
    return (x.values.astype(np.int32) - x.zero_point).astype(f32)


def real(x):
    return steps(x) * f32(x.scale)


def codes(in_steps, zero_point, dtype, relu=False):
    limits = np.iinfo(dtype)
    low = zero_point if relu else limits.min
    return np.clip(np.rint(in_steps) + zero_point, low, limits.max).astype(dtype)


def quantized(values, scale, zero_point, dtype, relu=False):
    return codes(np.asarray(values, f32) * (f32(1) / f32(scale)), zero_point, dtype, relu)


def to_torch(x):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch is retiring these tensors
        values = torch.from_numpy(x.values)
        return torch._make_per_tensor_quantized_tensor(values, x.scale, x.zero_point)


def assert_codes(result, expected, within=0):
    if isinstance(expected, torch.Tensor):
        expected = expected.int_repr().numpy()
    assert (result.values.shape, result.values.dtype) == (expected.shape, expected.dtype)
    assert np.abs(result.values.astype(np.int32) - expected).max(initial=0) <= within


def assert_rounds(result, exact, relu=False, slack=2e-3):
    """Each code is the one nearest to the float64 value, or as near within `slack` of a step."""
    limits = np.iinfo(result.dtype)
    low = result.zero_point if relu else limits.min
    wanted = np.clip(np.asarray(exact) / result.scale + result.zero_point, low, limits.max)
    assert result.shape == wanted.shape
    assert np.abs(result.values - wanted).max(initial=0) <= 0.5 + slack
