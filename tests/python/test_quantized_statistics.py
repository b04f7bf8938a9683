"""Norms, PReLU and reductions."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from quantized_oracles import (
    assert_codes,
    assert_rounds,
    codes,
    draw,
    f32,
    parameters,
    quantized,
    randoms,
    real,
    steps,
    to_torch,
    with_values,
)

from bevel import quantized as q
from bevel.quantized import QTensor

ops = torch.ops.quantized
pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated:UserWarning")


def exact(x):
    return torch.from_numpy(steps(x).astype(np.float64) * x.scale)


def draw_batch(random, dtype=None, fewest_dims=0):
    spatial = random.integers(2, 12, random.integers(fewest_dims, 4)).tolist()
    return draw(
        random,
        (int(random.integers(1, 4)), int(random.choice([2, 6, 24, 64, 300])), *spatial),
        dtype,
    )


def draw_affine(random, shape):
    """A weight and a bias, either of which may be missing."""
    return [
        torch.from_numpy(random.uniform(-2, 2, shape)) if random.random() < 0.8 else None
        for _ in range(2)
    ]


def fine_parameters(random, x):
    scale, zero_point = parameters(random, x.dtype)
    return scale / 4, zero_point


@given(randoms, st.booleans())
def test_batch_norm(tier, random, relu):
    x = draw_batch(random)
    mean, variance = torch.from_numpy(random.uniform(0.5, 30, (2, x.shape[1])))
    weight, bias = draw_affine(random, x.shape[1])
    result = q.batch_norm(x, mean, variance, *parameters(random, x.dtype), weight, bias, 0.01, relu)
    assert_rounds(result, F.batch_norm(exact(x), mean, variance, weight, bias, eps=0.01), relu)


@given(randoms, st.booleans())
def test_group_and_instance_norm(tier, random, relu):
    x = draw_batch(random)
    channels = x.shape[1]
    groups = int(random.choice([g for g in (1, 2, 3, channels // 2) if channels % g == 0]))
    weight, bias = draw_affine(random, channels)
    ones = torch.ones(channels).double() if weight is None else weight
    options = *fine_parameters(random, x), weight, bias, 0.01, relu
    for result, count in (
        (q.group_norm(x, groups, *options), groups),
        (q.instance_norm(x, *options), channels),
    ):
        # Where a group is nearly constant, its float32 mean is large beside its deviations.
        assert_rounds(result, torch.group_norm(exact(x), count, ones, bias, 0.01), relu, slack=0.02)


@given(randoms, st.booleans())
def test_layer_norm(tier, random, relu):
    x = draw_batch(random)
    shape = x.shape[random.integers(len(x.shape)) :]
    weight, bias = draw_affine(random, shape)
    result = q.layer_norm(x, shape, *fine_parameters(random, x), weight, bias, 0.01, relu)
    assert_rounds(result, F.layer_norm(exact(x), shape, weight, bias, 0.01), relu, slack=0.02)


@given(randoms, st.booleans())
def test_prelu(tier, random, shared):
    x = draw_batch(random)
    weight = random.uniform(-1, 1, 1 if shared else x.shape[1]).astype(f32)
    to = parameters(random, x.dtype)
    expected = F.prelu(torch.from_numpy(real(x)), torch.from_numpy(weight))
    assert_codes(q.prelu(x, weight, *to), quantized(expected, *to, x.dtype))


@given(randoms, st.booleans())
def test_norms_against_torch(tier, random, last):
    x, to = draw(random, (2, 24, 7, 9), "uint8", last), (0.03, 120)
    t = to_torch(x)
    weight, bias, mean, variance = torch.from_numpy(random.uniform(0.5, 2, (4, 24))).float()
    for ours, theirs in [
        (
            q.batch_norm(x, mean, variance, *to, weight, bias),
            ops.batch_norm2d(t, weight, bias, mean, variance, 1e-5, *to),
        ),
        (q.group_norm(x, 4, *to, weight, bias), ops.group_norm(t, 4, weight, bias, 1e-5, *to)),
        (q.instance_norm(x, *to, weight, bias), ops.instance_norm(t, weight, bias, 1e-5, *to)),
        (
            q.layer_norm(x, 9, *to, weight[:9], bias[:9]),
            ops.layer_norm(t, [9], weight[:9], bias[:9], 1e-5, *to),
        ),
        (q.softmax(x, 1, 1 / 256, 0), ops.softmax(t, 1, 1 / 256, 0)),
        (q.mean(x, (2, 3)), t.mean((2, 3))),
        (q.std(x, (2, 3)), t.std((2, 3))),
    ]:
        assert_codes(ours, theirs, within=1)


def test_a_norm_without_variance_or_epsilon_gives_the_code_of_nan(tier):
    x = QTensor(np.full((2, 3, 40), 7, np.int8), 1.0, 0)
    for result in q.layer_norm(x, 40, 1.0, 5, eps=0), q.group_norm(x, 3, 1.0, 5, eps=0):
        assert set(result.values.ravel().tolist()) == {-128}
    assert set(q.layer_norm(x, 40, 1.0, 5).values.ravel().tolist()) == {5}
    huge = q.batch_norm(
        x, np.zeros(3), np.ones(3), 1.0, 5, bias=np.array([np.inf, -np.inf, np.nan])
    )
    assert (huge.values == np.array([[127], [-128], [-128]])).all()


@given(randoms, st.booleans(), st.sampled_from([0, 1]))
def test_mean_and_std(tier, random, keepdim, correction):
    x = draw_batch(random)
    dims = random.permutation(len(x.shape))[: random.integers(1, len(x.shape) + 1)].tolist()
    dims[0] -= len(x.shape)
    to = parameters(random, x.dtype)
    assert_rounds(q.mean(x, dims, keepdim, *to), exact(x).mean(dims, keepdim))
    assert_rounds(q.mean(x), exact(x).mean())
    if np.prod(np.array(x.shape)[dims]) > correction:
        expected = exact(x).std(dims, correction=correction, keepdim=keepdim)
        assert_rounds(q.std(x, dims, keepdim, *to, correction=correction), expected)


@pytest.mark.parametrize("shape", [(1, 70_001, 1), (2, 70_001, 3), (1, 1000, 70), (2, 300, 600)])
def test_long_sums_do_not_overflow(tier, shape):
    x = draw(np.random.default_rng(0), shape, "uint8", last=False)
    x = QTensor(x.values | 0xF0, 1.0, 0)
    sums = x.values.sum(1, np.int64).astype(f32)
    assert_codes(q.mean(x, 1), codes(sums * (f32(1) / f32(shape[1])), 0, "uint8"))
    assert_rounds(q.std(x, 1, scale=0.02, zero_point=0), exact(x).std(1))


def test_the_deviation_of_one_value_is_nan():
    assert q.std(QTensor(np.int8([5]), 1.0, 0)).values.tolist() == -128


@given(randoms, st.sampled_from([1e-3, 0.05, 1.0, 30.0]))
def test_softmax(tier, random, scale):
    x = draw_batch(random)
    x = QTensor(x.values, scale, x.zero_point)
    dim = int(random.integers(-len(x.shape), len(x.shape)))
    step = 1 / random.choice([256, 50 * x.shape[dim]])
    assert_rounds(q.softmax(x, dim, step, np.iinfo(x.dtype).min), exact(x).softmax(dim))


@pytest.mark.parametrize("length", [1, 10, 47, 48, 1000, 1001])
def test_softmax_does_not_depend_on_layout_or_batch(tier, length):
    x = draw(np.random.default_rng(0), (length, 300), "uint8")
    x = QTensor(x.values, 0.004, 0)
    to = 1 / (100 * length), 0
    down = q.softmax(x, 0, *to).values
    assert_codes(q.softmax(with_values(x, x.values.T.copy()), 1, *to), down.T)
    assert_codes(q.softmax(with_values(x, x.values[:, 7]), 0, *to), down[:, 7])


def test_softmax_counts_a_long_tail_of_small_terms(tier):
    values = np.zeros(200_000, np.uint8)
    values[77] = 255
    x = QTensor(values, 12 / 255, 0)
    assert_rounds(q.softmax(x, 0, 1 / 512, 0), exact(x).softmax(0), slack=0.02)
    flat = QTensor(values[100:], 3e38, 0)
    assert set(q.softmax(flat, 0, 1 / 199_900 / 100, 0).values.tolist()) == {100}


@given(randoms, st.booleans(), st.sampled_from([0xFF, 0x83, 0]))
def test_topk(tier, random, largest, bits):
    x = draw_batch(random) if random.random() < 0.9 else draw(random, (2, 20_000))
    x = with_values(x, (x.values.view(np.uint8) & bits).view(x.dtype))
    dim = int(random.integers(-len(x.shape), len(x.shape)))
    k = int(random.choice([0, 1, x.shape[dim], random.integers(x.shape[dim])]))
    top, indices = q.topk(x, k, dim, largest)
    order = np.argsort(-steps(x) if largest else steps(x), dim, kind="stable")
    np.testing.assert_array_equal(indices, order.take(np.arange(k), dim))
    assert_codes(top, torch.topk(to_torch(x), k, dim, largest).values)
    assert (top.scale, top.zero_point) == (x.scale, x.zero_point)


X, C = QTensor(np.zeros((2, 6, 4), np.uint8), 0.1, 0), np.ones(6)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: q.batch_norm(X, C[:5], C, 1.0, 0), ValueError, r"mean has shape \[5\]"),
        (
            lambda: q.batch_norm(X, C, C.astype(int), 1.0, 0),
            TypeError,
            "running_var has type int64",
        ),
        (
            lambda: q.batch_norm(with_values(X, X.values[0, 0]), C, C, 1.0, 0),
            ValueError,
            r"\[N, C\]",
        ),
        (lambda: q.group_norm(X, 4, 1.0, 0), ValueError, "groups is 4"),
        (lambda: q.group_norm(X, 0, 1.0, 0), ValueError, "groups is 0"),
        (lambda: q.instance_norm(X, 1.0, 0, eps=-1), ValueError, "eps is -1"),
        (lambda: q.layer_norm(X, 6, 1.0, 0), ValueError, "normalized_shape is 6"),
        (lambda: q.layer_norm(X, 4, 1.0, 0, bias=C), ValueError, r"bias has shape \[6\]"),
        (lambda: q.prelu(X, C[:4], 1.0, 0), ValueError, r"weight has shape \[4\]"),
        (lambda: q.softmax(X, 3, 1.0, 0), ValueError, "dim is 3"),
        (lambda: q.mean(X, (1, -2)), ValueError, "each once"),
        (lambda: q.mean(X, 3), ValueError, "dim is 3"),
        (
            lambda: q.mean(X, 1, True, out=np.empty((1, 1, 4), np.uint8)),
            ValueError,
            "shape of the result",
        ),
        (lambda: q.mean(with_values(X, X.values[:0]), 0), ValueError, "empty"),
        (lambda: q.std(X, correction=np.nan), ValueError, "correction is nan"),
        (lambda: q.topk(X, 5), ValueError, "k is 5, expected 0 to 4"),
        (lambda: q.topk(X, -1), ValueError, "k is -1"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize("eps", [1e-12, 1e-5])
def test_a_constant_row_gives_its_bias(tier, eps):
    x = QTensor(np.arange(256, dtype=np.uint8).repeat(96).reshape(1, 256, 96), 1.1, 128)
    assert (q.layer_norm(x, 96, 0.005, 100, eps=eps).values == 100).all()
    assert (q.instance_norm(x, 0.005, 100, eps=eps).values == 100).all()
    with pytest.raises(ValueError, match="variance of channel 0 is -1"):
        q.batch_norm(x, np.zeros(256), -np.ones(256), 1.0, 0)
