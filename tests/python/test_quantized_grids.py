"""Packed codes and fake quantization."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from quantized_oracles import channels_last, f32, is_channels_last, randoms
from support import LAYOUTS

import bevel
from bevel import quantized as q
from bevel.torch._fake_quantize import fake_quantize

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated:UserWarning")
RANGES = {
    "uint2": (0, 3),
    "int2": (-2, 1),
    "uint4": (0, 15),
    "int4": (-8, 7),
    "uint8": (0, 255),
    "int8": (-128, 127),
}
axes = st.sampled_from([None, 0, 1, -1])


def draw_floats(random, spread=150):
    """With many ties at a scale of 0.1."""
    shape = random.integers(1, [5, 40, 90], endpoint=True)
    return (random.integers(-2 * spread, 2 * spread, shape) * 0.05).astype(f32)


def draw_grid(random, x, axis, low, high, whole):
    count = 1 if axis is None else x.shape[axis]
    scale = random.choice([0.1, 0.2, 0.137], count).astype(f32)
    zero_point = random.integers(low, high, count, np.int32, endpoint=True)
    return scale, zero_point if whole else (
        zero_point + random.choice([0, 0.3, 0.5], count)
    ).astype(f32)


def along(parameter, x, axis):
    return parameter.reshape(
        [-1 if d == (axis or 0) % x.ndim else 1 for d in range(x.ndim)]
    ).astype(f32)


def pack(codes, bits):
    planes = (codes.astype(np.int8).reshape(-1, 1) >> np.arange(bits)) & 1
    return np.packbits(planes.astype(np.uint8), bitorder="little")


@given(randoms, st.sampled_from(list(RANGES)), axes, st.sampled_from(["torch", "onnx"]))
def test_packed_codes_follow_their_formulas(tier, random, dtype, axis, convention):
    low, high = RANGES[dtype]
    x = draw_floats(random, high - low)
    scale, zero_point = draw_grid(random, x, axis, low, high, convention == "onnx")
    s, z = along(scale, x, axis), along(zero_point, x, axis)
    codes = np.clip(
        np.rint(x / s) + z if convention == "onnx" else np.rint(x * (1 / s) + z), low, high
    )
    packed = q.quantize_packed(x, scale, zero_point, dtype, axis, convention)
    assert_array_equal(packed.values, pack(codes.astype(np.int16), int(dtype[-1])))
    assert_array_equal(packed.dequantize(), (codes - z) * s, strict=True)


@given(randoms, st.sampled_from([("uint4", torch.quint4x2), ("uint2", torch.quint2x4)]))
def test_sub_byte_codes_match_torch(tier, random, types):
    x = draw_floats(random, 10)
    ours, theirs = (
        q.quantize_packed(x, 0.1, 3, types[0]),
        torch.quantize_per_tensor(torch.from_numpy(x), 0.1, 3, types[1]),
    )
    assert_array_equal(ours.values, theirs.int_repr())
    assert_array_equal(ours.dequantize(), theirs.dequantize())


@given(randoms, st.sampled_from([0, 1, 2]))
def test_float_zero_points_match_torch(tier, random, axis):
    x = draw_floats(random)
    scale, zero_point = draw_grid(random, x, axis, 0, 255, False)
    ours = q.quantize_packed(x, scale, zero_point, "uint8", axis)
    theirs = torch.quantize_per_channel(
        *map(torch.from_numpy, (x, scale, zero_point)), axis, torch.quint8
    )
    assert_array_equal(ours.values.reshape(x.shape), theirs.int_repr())
    assert_array_equal(ours.dequantize(), theirs.dequantize())


@pytest.mark.parametrize("dtype", RANGES)
def test_infinities_saturate_and_nan_is_lowest_at_every_position(tier, dtype):
    low, high = RANGES[dtype]
    for count in range(1, 66):
        x = np.resize(f32([np.nan, np.inf, -np.inf, 3e9, -3e9]), count)
        expected = np.resize(f32([low, high, low, high, low]) - 1, count)
        assert_array_equal(q.quantize_packed(x, 1.0, 1, dtype).dequantize(), expected)
        y, mask = q.fake_quantize(x, 1.0, 1, low, high, return_mask=True)
        assert_array_equal(y, expected)
        assert not mask.any()
        assert not q.fake_quantize_backward(np.ones_like(x), x, 1.0, 1, low, high).any()


def test_fake_quantize_keeps_the_sign_of_infinity(tier):  # pytorch #116992
    assert q.fake_quantize(f32([np.inf, -np.inf]), 1.0, 0, -128, 127).tolist() == [127, -128]


@pytest.mark.parametrize("convention", ["torch", "onnx"])
def test_float16_is_rounded_not_truncated(tier, convention):  # onnxruntime #18576
    packed = q.quantize_packed(np.float16([2.6, 5.5, 80.9]), 1.0, 0, "uint8", None, convention)
    assert packed.values.tolist() == [3, 6, 81]


def with_gradients(function, grad, *arrays):
    leaves = [torch.tensor(array, requires_grad=array.dtype == f32) for array in arrays]
    y = function(*leaves)
    y.backward(torch.from_numpy(grad))
    return y.detach(), *(leaf.grad for leaf in leaves)


@given(randoms, axes, st.booleans(), st.sampled_from([(0, 255), (-8, 7), (-32768, 32767)]))
def test_fake_quantize_matches_torch(tier, random, axis, whole, limits):
    x = draw_floats(random)
    grid = draw_grid(random, x, axis, limits[0], limits[1] - 1, whole or axis is None)
    if (
        grid[1].dtype == f32
    ):  # torch's AVX2 build then fuses a multiply and an add; the default does not
        grid[0][:] = random.choice([0.125, 0.25], len(grid[0]))
    grad = random.standard_normal(x.shape, f32)

    def theirs(x, scale, zero_point):
        if axis is None:
            return torch.fake_quantize_per_tensor_affine(x, scale.detach(), zero_point, *limits)
        return torch.fake_quantize_per_channel_affine(
            x, scale.detach(), zero_point.detach(), axis % 3, *limits
        )

    expected = with_gradients(theirs, grad, x, *grid)
    results = with_gradients(lambda *leaves: fake_quantize(*leaves, *limits, axis), grad, x, *grid)
    assert results[2:] == (None, None)
    assert_array_equal(results[0], expected[0])
    assert_array_equal(results[1], expected[1])
    _, mask = q.fake_quantize(x, *grid, *limits, axis, return_mask=True)
    assert_array_equal(mask, expected[1] != 0, strict=False)


@given(randoms, axes, st.sampled_from([(0, 255), (-8, 7)]))
def test_learnable_fake_quantize_matches_torch(tier, random, axis, limits):
    # Away from ties, where torch's forward and backward passes round differently.
    x = draw_floats(random) + f32(0.0137 / 3)
    scale, zero_point = draw_grid(random, x, axis, limits[0], limits[1] - 1, True)
    grid = scale, (zero_point + 0.3).astype(f32)
    grad = random.standard_normal(x.shape, f32)

    def theirs(*leaves):
        per_channel = torch._fake_quantize_learnable_per_channel_affine
        if axis is not None:
            return per_channel(*leaves, axis % 3, *limits, 0.5)
        if zero_point >= 0:
            return torch._fake_quantize_learnable_per_tensor_affine(*leaves, *limits, 0.5)
        # The backward pass of that one takes a negative zero point for the next higher.
        return per_channel(leaves[0][None], *leaves[1:], 0, *limits, 0.5)[0]

    def ours(*leaves):
        return fake_quantize(*leaves, *limits, axis, learnable=True, grad_factor=0.5)

    results, expected = (with_gradients(f, grad, x, *grid) for f in (ours, theirs))
    assert_array_equal(results[0], expected[0])
    assert_array_equal(results[1], expected[1])
    rounding = 2**-20 * np.abs(grad).sum() / len(scale)  # of the sum of the terms' sizes
    assert_allclose(results[2], expected[2], rtol=0, atol=rounding * (limits[1] - limits[0]))
    assert_allclose(results[3], expected[3], rtol=0, atol=rounding)


@pytest.mark.parametrize("axis", [None, 0, 1, 3])
def test_no_bit_depends_on_threads_tier_or_layout(axis):
    random = np.random.default_rng(0)
    x, grad = random.standard_normal((2, 3, 7, 41, 53), f32)
    grid = *draw_grid(random, x, axis, -8, 7, False), -8, 7, axis

    def results(x):
        return (
            q.quantize_packed(x, *grid[:2], "int4", axis).values,
            *q.fake_quantize(x, *grid, return_mask=True),
            q.fake_quantize_backward(grad, x, *grid),
            *q.fake_quantize_backward(grad, x, *grid, learnable=True),
        )

    bevel.set_isa("scalar")
    bevel.set_num_threads(1)
    expected = results(x)
    bevel.set_isa(None)
    bevel.set_num_threads(5)
    for layout in np.copy, channels_last, *LAYOUTS.values():
        for ours, theirs in zip(results(layout(x)), expected, strict=True):
            assert ours.tobytes() == theirs.tobytes()
    assert is_channels_last(q.fake_quantize(channels_last(x), *grid))


def test_empty_arrays():
    x = np.zeros((3, 0), f32)
    assert (
        q.quantize_packed(x, 1.0, 0).dequantize().shape
        == q.fake_quantize(x, 1.0, 0).shape
        == (3, 0)
    )
    gradients = q.fake_quantize_backward(x, x, np.ones(3), np.zeros(3), axis=0, learnable=True)
    assert gradients[1].tolist() == gradients[2].tolist() == [0, 0, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("learnable", [False, True])
def test_the_torch_operator_is_well_registered(dtype, learnable):
    x = torch.randn(2, 3, 4, 5).to(dtype, memory_format=torch.channels_last).requires_grad_()
    scale, zero_point = (torch.full(shape, 0.1, requires_grad=learnable) for shape in ([3], []))
    arguments = x, scale, zero_point, -8, 7, 1, learnable, 1.0
    torch.library.opcheck(torch.ops.bevel.fake_quantize.default, arguments)


def test_an_observer_may_update_the_scale_before_the_backward_pass():
    x, scale = torch.tensor([1.0, 300.0], requires_grad=True), torch.ones(1)
    y = fake_quantize(x, scale, 0)
    scale.mul_(10)
    y.sum().backward()
    assert x.grad.tolist() == [1, 0]


def test_a_packed_tensor_pickles():
    packed = q.quantize_packed(f32([[1, -2, 3]]), 1.0, 0, "int4")
    assert pickle.loads(pickle.dumps(packed)).dequantize().tolist() == [[1, -2, 3]]
    with pytest.raises(ValueError, match="format 2"):
        packed.__setstate__((2,))


X = np.zeros((2, 3), f32)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: q.quantize_packed(X, 1.0, 0, "int3"), TypeError, "dtype is 'int3'"),
        (lambda: q.quantize_packed(X, 1.0, 0, convention="tf"), ValueError, "convention is 'tf'"),
        (
            lambda: q.quantize_packed(X, 1.0, 0.5, convention="onnx"),
            ValueError,
            "an integer from 0 to 15",
        ),
        (lambda: q.quantize_packed(X, f32([1, 0]), 0, axis=0), ValueError, r"scale\[1\] is 0"),
        (
            lambda: q.quantize_packed(X, f32([1, 1]), 0, axis=1),
            ValueError,
            r"scale has shape \[2\]",
        ),
        (
            lambda: q.PackedTensor(np.zeros(2, np.uint8), (5,), "int4", 1.0, 0).dequantize(),
            ValueError,
            r"expected \[3\]",
        ),
        (
            lambda: q.PackedTensor(np.zeros(2, np.uint8), (-4,), "int4", 1.0, 0),
            ValueError,
            "negative",
        ),
        (
            lambda: q.quantize_packed(X, 1.0, 0).dequantize(out=X.T.copy()),
            ValueError,
            "shape of the result",
        ),
        (lambda: q.fake_quantize(X, 1.0, 256), ValueError, "zero_point is 256"),
        (lambda: q.fake_quantize(X, 1.0, np.inf), ValueError, "zero_point is inf"),
        (lambda: q.fake_quantize(X, 1.0, 0, 5, 4), ValueError, "from 5 to 4"),
        (lambda: q.fake_quantize(X.astype(int), 1.0, 0), TypeError, "x has type int64"),
        (lambda: q.fake_quantize_backward(X.T, X, 1.0, 0), ValueError, "grad_out has shape"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
