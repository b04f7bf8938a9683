"""Draws on a device, against the NumPy model and the CPU's bits."""

import pickle

import numpy as np
import pytest
from gpu_support import assert_same
from random_model import Model

import bevel
from bevel import random
from bevel.gpu import to_device
from bevel.random import Generator

FLOATS = ["float32", "float64", "float16", "bfloat16"]
SMALL_GRID = (2, 256)


@pytest.fixture
def pair(gpu):
    """A generator and its model, which must end at one offset."""
    g, model = Generator(5, 8, SMALL_GRID, gpu), Model(5, 8, SMALL_GRID)
    yield g, model
    assert g.offset == model.offset


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("n", [0, 1, 700, 9001])
def test_floats(pair, dtype, n):
    g, model = pair
    assert_same(g.rand(n, dtype), model.rand(n, dtype))
    assert_same(g.rand(n, dtype, -2, 0), model.rand(n, dtype, -2, 0))
    assert_same(g.rand(n, dtype, 256, 260), model.rand(n, dtype, 256, 260))  # rounds to the end
    assert_same(g.bernoulli(0.3, n, dtype), model.bernoulli(0.3, n, dtype))
    on_cpu = Generator(5, g.offset, SMALL_GRID).randn(n, dtype, 1, 3)
    assert_same(g.randn(n, dtype, 1, 3), on_cpu)
    exact = 1 + 3 * model.randn(n, dtype)
    np.testing.assert_allclose(on_cpu.astype(float), exact, 2**-8, 1e-5)


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (0, 2, "bool"),
        (-128, 128, "int8"),
        (7, 8, "uint16"),
        (-1000, 1000, "float16"),
        (0, 2**28 - 1, "int32"),
        (-5, 2**31, "int32"),
        (-(2**50), 2**52 + 1, "float64"),
        (-(2**63), 2**62 + 12345, "int64"),
        (-(2**63), 2**63, "int64"),
    ],
)
def test_integers(pair, low, high, dtype):
    g, model = pair
    assert_same(g.randint(low, high, 3000, dtype), model.randint(low, high, 3000, dtype))


@pytest.mark.parametrize(
    ("total", "start", "stop"),
    [(9001, 500, 530), (9001, 2040, 2060), (9001, 13, 8000), (2**31 + 6, 2**30 - 99, 2**30 + 900)],
)
def test_parts(pair, total, start, stop):
    g, model = pair
    for dtype in FLOATS:
        expected = model.rand(total, dtype, at=np.arange(start, stop))
        assert_same(g.rand(total, dtype, part=(start, stop)), expected)


def test_subsequences_past_32_bits(gpu):
    like, part = (2**25, 2048), (2**32 - 40, 2**32 + 40)
    x = np.ones(80, np.float32)
    out, _ = Generator(1, 0, like).dropout(to_device(x, gpu), 0.5, 2**40 + 1, part)
    assert_same(out, Generator(1, 0, like).dropout(x, 0.5, 2**40 + 1, part)[0])


@pytest.mark.parametrize("shape", [(), (7,), (5, 1, 7), (6, 1), (5, 6, 7)])
@pytest.mark.parametrize("part", [None, (0, 210), (3, 5), (11, 200), (9, 9)])
def test_probabilities_broadcast(gpu, shape, part):
    p = np.random.default_rng(0).random(shape, np.float32)
    expected = Model(2).bernoulli_each(np.broadcast_to(p, (5, 6, 7)).ravel())
    expected = expected[slice(*part)] if part else expected.reshape(5, 6, 7)
    assert_same(Generator(2).bernoulli(to_device(p, gpu), (5, 6, 7), part=part), expected)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("n", [0, 5001, 5002, 5004, 5008])
def test_dropout(gpu, pair, dtype, n):
    g, model = pair
    x = np.random.default_rng(n).normal(size=n).astype(dtype)
    there = to_device(x, gpu)
    for store_mask in (True, False):
        expected, kept = model.dropout(x, 0.75)
        out, mask = g.dropout(there, 0.75, store_mask=store_mask)
        assert_same(out, expected)
        assert_same(random.dropout_backward(there, mask, 0.75), expected)
        if store_mask:
            assert_same(mask, kept)
    for result in g.dropout(there, 1.0):
        assert not result.to_host().any()


@pytest.mark.parametrize("part", [(4, 4999), (8, 30), (2051, 4100)])
def test_dropout_of_a_part(gpu, part):
    x = np.random.default_rng(0).normal(size=5008).astype(np.float16)
    results = Generator(3, 0, SMALL_GRID).dropout(to_device(x[slice(*part)], gpu), 0.5, 5008, part)
    for actual, expected in zip(results, Model(3, 0, SMALL_GRID).dropout(x, 0.5), strict=True):
        assert_same(actual, expected[slice(*part)])


def test_strided_and_overlapping_arrays(gpu):
    memory = to_device(np.zeros((40, 60), np.float32), gpu)
    view = memory.transpose()[::2]
    assert Generator(1).rand(out=view) is view
    expected = np.zeros((40, 60), np.float32)
    expected.T[::2] = Model(1).rand(1200).reshape(30, 40)
    assert_same(memory, expected)
    Generator(1).dropout(memory, 0.5, out=memory)
    assert_same(memory, Model(1).dropout(expected.ravel(), 0.5)[0].reshape(40, 60))


def test_the_generators_device(gpu):
    g = Generator(7, device=gpu)
    info = bevel.gpu.describe(gpu)
    own = info.multiprocessors, info.threads_per_multiprocessor
    assert (g.device, g.like) == (gpu, own if gpu.startswith("cuda") else (108, 2048))
    assert_same(random.rand(7, 0, 9, device=gpu)[0], Model(7).rand(9))
    for twin in (pickle.loads(pickle.dumps(g)), eval(repr(g))):
        assert twin.rand(()).device == gpu
    twin.set_state(to_device(Generator(3, 8).get_state(), gpu))
    assert (twin.seed, twin.offset) == (3, 8)
    np.testing.assert_array_equal(g.rand(out=np.empty(9, np.float32)), Model(7).rand(9))


def test_refusals_leave_the_generator(gpu):
    g, host = Generator(0, 12, device=gpu), np.ones(4, np.float32)
    there = to_device(host, gpu)
    for call in (
        lambda: g.dropout(host, 0.5),
        lambda: g.dropout(there, 0.5, out=host),
        lambda: g.bernoulli(host),
        lambda: g.bernoulli(there, out=host),
        lambda: random.dropout_backward(there, np.ones(4, bool), 0.5),
    ):
        with pytest.raises(RuntimeError, match="one device"):
            call()
    with pytest.raises(ValueError, match="does not broadcast"):
        g.bernoulli(there, 5)
    with pytest.raises(ValueError, match="overlap"):
        g.rand(out=there.broadcast_to((2, 4)))
    assert g.offset == 12


def test_a_bad_probability_is_reported_by_the_next_wait(gpu):
    out = Generator(0).bernoulli(to_device(np.float32([1, 1, -0.5, 1]), gpu))
    with pytest.raises(ValueError, match="element 2 of p"):
        bevel.gpu.synchronize()
    assert_same(out, np.float32([1, 1, 0, 1]))
