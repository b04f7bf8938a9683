import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from numpy.testing import assert_array_equal
from support import LAYOUTS, run_onnx
from test_linear import code_types, random_codes, seeds

import bevel
from bevel.quantized import Linear, QTensor, matmul, quantize

batches = mutually_broadcastable_shapes(num_shapes=2, max_dims=3, max_side=3)
sizes = st.integers(1, 20) | st.integers(1, 140)


def random_tensor(random, shape, dtype="uint8", scale=0.05):
    return QTensor(random_codes(random, shape, dtype), scale, random_codes(random, (), dtype))


def exact_sums(a, b):
    return np.int32((np.float64(a.values) - a.zero_point) @ (np.float64(b.values) - b.zero_point))


@settings(max_examples=100)
@given(seeds, batches, sizes, sizes, sizes, code_types, code_types, st.booleans(), st.booleans())
def test_the_formula(tier, seed, batch, m, n, k, a_type, b_type, per_column, transposed):
    random = np.random.default_rng(seed)
    a = random_tensor(random, (*batch.input_shapes[0], m, k), a_type)
    b = random_tensor(random, (*batch.input_shapes[1], k, n), b_type)
    values = b.values.mT.copy().mT if transposed else b.values
    if per_column:
        scales = random.uniform(0.01, 0.1, n).astype(np.float32)
        b = QTensor(values, scales, random_codes(random, n, b_type), axis=-1)
    else:
        b = QTensor(values, 0.02, b.zero_point if seed % 2 else np.iinfo(b_type).min + 128)
    sums = exact_sums(a, b)
    assert_array_equal(matmul(a, b, dtype="int32"), sums, strict=True)
    y = np.float32(sums) * (np.float32(a.scale) * np.float32(b.scale))
    assert_array_equal(matmul(a, b), y, strict=True)
    expected = quantize(y.clip(0), 0.7, 9, a_type).values
    assert_array_equal(matmul(a, b, 0.7, 9, relu=True).values, expected, strict=True)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 3, 5), (5,)),
        ((3, 0), (0, 4)),
        ((2, 3, 0), (2, 0, 4)),
        ((0, 5), (5, 4)),
        ((3, 5), (5, 0)),
        ((0, 3, 5), (1, 5, 4)),
    ],
)
def test_vectors_and_empty_tensors_are_as_in_numpy(a_shape, b_shape):
    random = np.random.default_rng(0)
    a, b = random_tensor(random, a_shape), random_tensor(random, b_shape)
    assert_array_equal(matmul(a, b, dtype="int32"), exact_sums(a, b), strict=True)


def test_a_pair_of_products_is_not_clipped(tier):
    """pytorch#44939 and pytorch#136746"""
    a, b = QTensor(np.uint8([[211, 171]]), 1.0, 0), QTensor(np.int8([[71], [107]]), 1.0, 0)
    assert matmul(a, b, dtype="int32") == 33278
    assert matmul(a, b, 256.0, 0).values == 130
    highest = QTensor(np.int8([127, 127]), 1.0, 0)
    assert matmul(highest, highest, dtype="int32") == 32258


def test_the_longest_sums_are_exact_and_longer_ones_are_refused(tier):
    def sum_of(k):
        codes = QTensor(np.full(k, 255, np.uint8), 1.0, 0)
        return matmul(codes, codes, dtype="int32")

    assert sum_of(33025) == 33025 * 255 * 255
    with pytest.raises(OverflowError, match="allow 33025"):
        sum_of(33026)


def test_it_has_the_bits_of_a_linear_layer_with_any_number_of_threads():
    random = np.random.default_rng(0)
    a, b = random_tensor(random, (3, 130, 300)), random_tensor(random, (3, 300, 200), "int8")
    layers = [Linear(QTensor(matrix.T, b.scale, b.zero_point)) for matrix in b.values]
    rows = [QTensor(matrix, a.scale, a.zero_point) for matrix in a.values]
    expected = [layer(x, 9.0, 100).values for layer, x in zip(layers, rows, strict=True)]
    for threads in (1, 2, 5):
        bevel.set_num_threads(threads)
        assert_array_equal(matmul(a, b, 9.0, 100).values, expected)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(layout):
    random = np.random.default_rng(0)
    a, b = random_tensor(random, (2, 9, 21)), random_tensor(random, (2, 21, 19))
    moved = [QTensor(layout(q.values), q.scale, q.zero_point) for q in (a, b)]
    assert_array_equal(matmul(*moved, dtype="int32"), exact_sums(a, b))


def test_out_may_be_an_operand():
    random = np.random.default_rng(0)
    a, b = random_tensor(random, (70, 70)), random_tensor(random, (70, 70))
    expected = matmul(a, b, 3.0, 128).values
    assert matmul(a, b, 3.0, 128, out=a.values).values is a.values
    assert_array_equal(a.values, expected)


def test_against_onnx_runtime_and_torch():
    random = np.random.default_rng(0)
    a, b = random_tensor(random, (4, 33, 64)), random_tensor(random, (4, 64, 40))
    za, zb = np.uint8(a.zero_point), np.uint8(b.zero_point)
    (sums,) = run_onnx("MatMulInteger", [a.values, b.values, za, zb], ["int32"])
    assert_array_equal(matmul(a, b, dtype="int32"), sums)

    ours = matmul(a, b, 9.0, 128).values
    scale = np.float32(0.05)
    inputs = [a.values, scale, za, b.values, scale, zb, np.float32(9), np.uint8(128)]
    tensors = [QTensor(torch.from_numpy(q.values), q.scale, q.zero_point) for q in (a, b)]
    assert torch.equal(matmul(*tensors, 9.0, 128).values, torch.from_numpy(ours))
    by_torch = quantize(tensors[0].dequantize() @ tensors[1].dequantize(), 9.0, 128).values.numpy()
    for theirs in (run_onnx("QLinearMatMul", inputs, ["uint8"])[0], by_torch):
        steps = np.abs(np.int32(ours) - theirs)
        assert steps.max() <= 1
        assert steps.mean() < 0.005


def test_refusals():
    def ones(*shape, axis=None):
        scale = 1.0 if axis is None else np.ones(shape[axis])
        return QTensor(np.ones(shape, np.uint8), scale, 0, axis)

    for error, message, arguments in [
        (ValueError, "a has 3 columns, but b has 4 rows", (ones(2, 3), ones(4, 2))),
        (ValueError, "sizes 2 and 5 in dimension -3", (ones(2, 2, 3), ones(5, 3, 2))),
        (ValueError, "b is a scalar", (ones(2), ones())),
        (ValueError, "a is quantized per channel", (ones(2, 3, axis=0), ones(3, 2))),
        (ValueError, "b is quantized along axis 0", (ones(2, 3), ones(3, 2, axis=0))),
        (ValueError, "b is quantized along axis 0", (ones(2, 3), ones(3, axis=0))),
        (ValueError, "scale of out is 0", (ones(2), ones(2), 0.0, 0)),
        (TypeError, "b is a ndarray, expected a QTensor", (ones(2), np.ones(2))),
        (TypeError, "both scale and zero_point", (ones(2), ones(2), 1.0)),
    ]:
        with pytest.raises(error, match=message):
            matmul(*arguments)
