import copy
import math
import pickle
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from random_model import Model
from support import LAYOUTS

import bevel
from bevel import random
from bevel.random import Generator

FLOATS = ["float32", "float64", "float16", "bfloat16"]

# Small grids, so that small draws take many steps. The offsets carry into the counter's top half.
states = st.tuples(
    st.integers(0, 2**64 - 1),
    st.sampled_from([0, 40, 2**34 - 8, 2**63]),
    st.tuples(st.integers(1, 3), st.sampled_from([256, 300, 768])),
)


@st.composite
def sizes_and_parts(draw):
    n = draw(st.integers(0, 40) | st.integers(0, 30_000))
    return n, tuple(sorted(draw(st.integers(0, n)) for _ in range(2)))


def same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def check_whole_and_part(state, part, draw, model_draw, compare=same_bits):
    g, sharded, model = Generator(*state), Generator(*state), Model(*state)
    whole = draw(g, None)
    compare(whole, model_draw(model))
    same_bits(draw(sharded, part), whole[slice(*part)])
    assert g.offset == sharded.offset == model.offset


@given(
    states,
    sizes_and_parts(),
    st.sampled_from(FLOATS),
    st.sampled_from([(0, 1), (-4, 0), (-0.75, 7.25), (100, 101)]),
)
def test_uniform(tier, state, size, dtype, bounds):
    n, part = size
    check_whole_and_part(
        state,
        part,
        lambda g, part: g.rand(n, dtype, *bounds, part),
        lambda model: model.rand(n, dtype, *bounds),
    )


@given(states, sizes_and_parts(), st.sampled_from(FLOATS))
def test_normal(tier, state, size, dtype):
    n, part = size
    relative = {"float16": 2.0**-11, "bfloat16": 2.0**-8, "float64": 2.0**-51}.get(dtype, 0)

    def compare(actual, expected):
        bound = (1e-17 if dtype == "float64" else 1.2e-6) + relative * np.abs(expected)
        assert (np.abs(actual.astype(np.float64) - expected) <= bound).all()

    check_whole_and_part(
        state,
        part,
        lambda g, part: g.randn(n, dtype, part=part),
        lambda model: model.randn(n, dtype),
        compare,
    )


@pytest.mark.parametrize("dtype", FLOATS)
def test_normals_are_the_same_on_every_tier_and_thread_count(tier, dtype):
    bevel.set_num_threads(3)
    actual = Generator(5).randn(1_000_003, dtype, 0.5, 3)
    bevel.set_isa("scalar")
    bevel.set_num_threads(1)
    same_bits(actual, Generator(5).randn(1_000_003, dtype, 0.5, 3))


RANGES = [
    (0, 1, "int64"), (0, 2, "bool"), (-128, 128, "int8"), (3, 256, "uint8"), (-7, 999, "int16"),
    (0, 2**28 - 1, "int32"), (0, 2**28, "int32"), (0, 2**32, "uint32"), (-50, 50, "float16"),
    (-9, 256, "bfloat16"), (0, 2**24, "float32"), (-(2**53), 2**53, "float64"),
    (0, 2**63, "uint64"),
    (-(2**63), 2**63, "int64"), (-(2**63), 5 - 2**63, "int64"), (2**63 - 9, 2**63, "int64"),
]  # fmt: skip


@given(states, sizes_and_parts(), st.sampled_from(RANGES))
def test_integers(tier, state, size, bounds):
    (n, part), (low, high, dtype) = size, bounds
    check_whole_and_part(
        state,
        part,
        lambda g, part: g.randint(low, high, n, dtype, part),
        lambda model: model.randint(low, high, n, dtype),
    )


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (0, 65504, "float16"),
        (-1003, 1000, "bfloat16"),
        (-2041, 0, "bfloat16"),
        (1025, 2000, "bfloat16"),
        (2**25 + 1, 2**25 + 40, "float32"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*is out of bounds")
def test_float_integers_have_the_bounds_of_torch(low, high, dtype):
    """Its CPU generator moves them by the same rule."""
    ours = Generator(0).randint(low, high, 500_000, dtype).astype(np.float64)
    theirs = torch.randint(
        low, high, (500_000,), generator=torch.Generator(), dtype=getattr(torch, dtype)
    )
    assert (ours.min(), ours.max()) == (theirs.min().item(), theirs.max().item())
    assert ours.max() < high


probabilities = st.sampled_from([0.0, 1.0, 1e-3]) | st.floats(0, 1)


@given(states, sizes_and_parts(), st.sampled_from([*FLOATS, "bool", "int64"]), probabilities)
def test_bernoulli(tier, state, size, dtype, p):
    n, part = size
    check_whole_and_part(
        state,
        part,
        lambda g, part: g.bernoulli(p, n, dtype, part),
        lambda model: model.bernoulli(p, n, dtype),
    )


def test_bernoulli_at_the_drawn_value_itself(tier):
    for i, u in enumerate(Generator(3).rand(2000)):
        for p, expected in [(u, 0), (np.nextafter(u, np.float32(1)), 1)]:
            assert Generator(3).bernoulli(p, 2000, part=(i, i + 1)) == expected
    u = Generator(3).rand(1)
    assert Generator(3).bernoulli(u) == 1  # an array of p counts equality as success


@given(states, sizes_and_parts(), st.sampled_from(FLOATS))
def test_bernoulli_with_an_array(tier, state, size, dtype):
    n, part = size
    p = np.random.default_rng(n).random(n).astype(dtype)
    check_whole_and_part(
        state,
        part,
        lambda g, part: g.bernoulli(p, n, dtype, part),
        lambda model: model.bernoulli_each(p),
    )


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_p_broadcasts(kind):
    p = np.linspace(0, 1, 7, dtype=np.float32)
    whole = Generator(1).bernoulli(np.tile(p, (5, 1)))
    assert type(Generator(1).bernoulli(kind(p))) is type(kind(p))
    np.testing.assert_array_equal(Generator(1).bernoulli(kind(p), (5, 7)), whole)
    out = kind(np.empty((2, 7), np.float32))
    np.testing.assert_array_equal(
        Generator(1).bernoulli(kind(p), (5, 7), part=(7, 21), out=out), whole[1:3]
    )
    np.testing.assert_array_equal(
        Generator(1).bernoulli(kind(p), (10**15, 7), part=(7, 21)), whole[1:3].ravel()
    )


@given(
    states,
    sizes_and_parts(),
    st.sampled_from(FLOATS),
    st.floats(0, 0.99),
    st.sampled_from([1, 2, 4, 8]),
    st.sampled_from([1, 8]),
)
def test_dropout(tier, state, size, dtype, p, width, multiple):
    n = -(-size[0] // multiple) * multiple
    part, cut = size[1], slice(*size[1])
    x = np.random.default_rng(n).normal(size=n).astype(dtype)
    g, model = Generator(*state), Model(*state)
    out, mask = g.dropout(x, p, width=width)
    for actual, expected in zip((out, mask), model.dropout(x, p, width), strict=True):
        same_bits(actual, expected)
    assert g.offset == model.offset

    piece, replay = Generator(*state).dropout(x[cut], p, n, part, width=width, store_mask=False)
    same_bits(piece, out[cut])
    real = np.float64 if dtype == "float64" else np.float32
    grad = (x.astype(real) * mask * real(1 / (1 - p))).astype(dtype)
    same_bits(random.dropout_backward(x, mask, p), grad)
    same_bits(random.dropout_backward(x[cut], pickle.loads(pickle.dumps(replay)), p), grad[cut])


def test_dropout_of_special_values():
    x = np.tile(np.float32([np.inf, -1]), 50)
    g = Generator(0)
    out, mask = g.dropout(x, 0.5)
    assert np.isnan(out[::2][~mask[::2]]).all()
    assert np.signbit(out[1::2]).all()
    out, mask = g.dropout(x, 1)
    assert (out.any(), mask.any(), g.offset) == (False, False, 4)
    _, replay = g.dropout(x, 1, store_mask=False)
    assert not random.dropout_backward(np.ones_like(x), replay, 1).any()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_do_not_matter(layout):
    x = np.random.default_rng(0).random((6, 8), np.float32)
    awkward = LAYOUTS[layout](x)
    same_bits(Generator(0).dropout(awkward, 0.5)[0], Generator(0).dropout(x, 0.5)[0])
    same_bits(Generator(0).bernoulli(awkward), Generator(0).bernoulli(x))
    if layout not in ("read-only", "byte-swapped", "record field"):
        assert Generator(0).randn(out=awkward) is awkward
        np.testing.assert_array_equal(awkward, Generator(0).randn((6, 8)))


@pytest.mark.parametrize("n", [2**29, 2**29 + 1, 2**30 + 1, 3 * 2**30 - 1, 2**35 + 12345])
def test_draws_over_2_gib_split_as_torch_does(n):
    for start in (0, n // 4 - 5, n // 2 - 5, n // 3, n - 10):
        g, model = Generator(7, 8), Model(7, 8)
        same_bits(g.rand(n, part=(start, start + 10)), model.rand(n, at=range(start, start + 10)))
        assert g.offset == model.offset


def test_a_part_of_an_enormous_draw():
    assert len(set(Generator(0).rand((2**30, 2**30), part=(2**59 - 50, 2**59 + 50)))) == 100


@pytest.mark.large
def test_a_whole_draw_past_2_31_elements():
    n = 2**31 + 1001
    x = Generator(1).randint(0, 200, n, "uint8")
    at = np.random.default_rng(0).integers(n, size=10_000)
    np.testing.assert_array_equal(x[at], Model(1).randint(0, 200, n, "uint8", at))


def test_statistics():
    """Each bound is about four standard deviations."""
    g, n = Generator(2024), 2_000_000
    u, z = g.rand(n).astype(np.float64), g.randn(n).astype(np.float64)
    erf = torch.erf(torch.from_numpy(z / math.sqrt(2))).numpy()
    for cdf in (u, g.rand(n, "float64"), (1 + erf) / 2):
        assert np.abs(np.sort(cdf) - np.arange(n) / n).max() < 2.3 / math.sqrt(n)
    for lag in (1, 256, 221_184):
        assert abs(np.corrcoef(z[lag:], z[:-lag])[0, 1]) < 4 / math.sqrt(n - lag)
    assert abs((z**4).mean() - 3) < 4 * math.sqrt(96 / n)
    counts = np.bincount(g.randint(0, 1000, n))
    assert abs(((counts - n / 1000) ** 2 / (n / 1000)).sum() - 999) < 4 * math.sqrt(2 * 999)
    for kept in (g.bernoulli(0.3, n), g.dropout(u, 0.7)[1]):
        assert abs(kept.mean(dtype=np.float64) - 0.3) < 4 * math.sqrt(0.21 / n)


def test_threads_reserve_separate_ranges():
    g, draws = Generator(9), []

    def work():
        draws.extend([g.rand(300).tobytes() for _ in range(200)])

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    alone = Generator(9)
    assert sorted(draws) == sorted(alone.rand(300).tobytes() for _ in range(800))


def test_state():
    g = Generator(-1, 8, "NVIDIA H100 80GB HBM3")
    assert (g.seed, g.advance(12), g.offset, g.like) == (2**64 - 1, 8, 20, (132, 2048))
    state, other = g.get_state(), Generator(0)
    for form in (state, bytes(state), list(state), torch.from_numpy(state), state.repeat(2)[::2]):
        other.manual_seed(0).set_state(form)
        assert (other.seed, other.offset) == (g.seed, 20)
    other.set_state(state[:8])
    assert (other.seed, other.offset) == (g.seed, 0)
    for twin in (copy.deepcopy(g), pickle.loads(pickle.dumps(g)), eval(repr(g))):
        assert repr(twin) == repr(g)
    with pytest.raises(ValueError, match="later Bevel"):
        other.__setstate__((2, 0, 0))
    assert g.manual_seed(4).offset == 0


def test_stateless_forms():
    g, x = Generator(4, 16, "T4"), np.ones(500_000)
    for name, args in [
        ("rand", [x.size]),
        ("randn", [x.size]),
        ("randint", [0, 9, 5]),
        ("bernoulli", [x / 2]),
        ("dropout", [x, 0.5]),
    ]:
        before = g.offset
        result, increment = getattr(random, name)(4, before, *args, like="T4")
        np.testing.assert_array_equal(result, getattr(g, name)(*args))
        assert g.offset == before + increment


@pytest.mark.parametrize(
    ("name", "sms"),
    [
        ("a100", 108),
        ("NVIDIA A100-SXM4-40GB", 108),
        ("NVIDIA A100 80GB PCIe", 108),
        ("Tesla T4", 40),
        ("h100_pcie", 114),
        ("RTX4090", 128),
        ("NVIDIA GeForce RTX 3090", 82),
        ("NVIDIA A10G", 80),
        ("NVIDIA L4", 58),
        ("NVIDIA L40S", 142),
        ("NVIDIA H200", 132),
    ],
)
def test_gpu_names(name, sms):
    assert Generator(0, like=name).like[0] == sms


X = np.ones(4, np.float32)
REFUSED = [
    (lambda g: Generator(0, like="RTX 3090 Ti"), ValueError, "unknown GPU 'RTX 3090 Ti'.*RTX 4090"),
    (lambda g: Generator(0, like="A100 MIG 1g.5gb"), ValueError, "unknown GPU"),
    (lambda g: Generator(0, like="A100" + " " * 999), ValueError, "unknown GPU"),
    (lambda g: Generator(0, like=(0, 2048)), ValueError, "0 SMs"),
    (lambda g: Generator(0, like=(8, 255)), ValueError, "255 threads"),
    (lambda g: Generator(0, like=108), TypeError, "like is 108"),
    (lambda g: Generator(0, profile="torch-1.0"), ValueError, "profile"),
    (lambda g: Generator(0, device="cuda:99"), RuntimeError, "cuda"),
    (lambda g: g.manual_seed(2**64), ValueError, "seed is"),
    (lambda g: g.manual_seed(1.5), TypeError, "seed is 1.5"),
    (lambda g: setattr(g, "offset", -4), ValueError, "offset is -4"),
    (lambda g: delattr(g, "offset"), TypeError, "offset"),
    (lambda g: g.advance(2), ValueError, "increment is 2"),
    (lambda g: g.set_state(torch.get_rng_state()), ValueError, "state has 5056 bytes"),
    (lambda g: g.set_state(bytes(8) + b"\1" + bytes(7)), ValueError, "offset in state is 1"),
    (lambda g: g.set_state(np.zeros(2, np.int64)), TypeError, "int64"),
    (lambda g: g.set_state(16), TypeError, "state"),
    (lambda g: g.rand(-1), ValueError, "negative"),
    (lambda g: g.rand(1.5), TypeError, "shape is 1.5"),
    (lambda g: g.rand(), TypeError, "shape is needed"),
    (lambda g: g.rand((1,) * 17), ValueError, "17 dimensions"),
    (lambda g: g.rand(3, "int32"), TypeError, "int32"),
    (lambda g: g.rand(3, low=2, high=1), ValueError, "empty"),
    (lambda g: g.rand(3, "float16", high=1e5), ValueError, "too large"),
    (lambda g: g.rand(3, part=(2, 4)), ValueError, "part is"),
    (lambda g: g.rand(3, out=X), ValueError, r"out has shape \(4,\), expected \(3,\)"),
    (lambda g: g.randn((4, 1), out=X), ValueError, "out has shape"),
    (lambda g: g.bernoulli(0.5, (), out=X), ValueError, "out has shape"),
    (lambda g: g.randint(0, 2, (0, -1)), ValueError, "negative"),
    (lambda g: g.randn(part=(0, 4), out=X), TypeError, "shape is needed"),
    (lambda g: g.rand(9, part=(0, 3), out=X), ValueError, "out has 4 elements"),
    (lambda g: g.rand(out=torch.zeros(1).expand(3)), ValueError, "overlap"),
    (lambda g: g.randn(3, std=-1), ValueError, "deviation is -1"),
    (lambda g: g.randint(5, 5, 3), ValueError, "empty"),
    (lambda g: g.randint(0, 257, 3, "uint8"), ValueError, "does not fit"),
    (lambda g: g.randint(0, 2**64, 3), ValueError, "high"),
    (lambda g: g.randint(1001, 1003, 3, "bfloat16"), ValueError, "empty in the output's type"),
    (lambda g: g.bernoulli(1.5, 3), ValueError, "p is 1.5"),
    (lambda g: g.bernoulli([0.5, math.nan]), ValueError, "element 1 of p is nan"),
    (lambda g: g.bernoulli(X, 3), ValueError, "does not broadcast"),
    (lambda g: g.dropout(X, -0.1), ValueError, "p is -0.1"),
    (lambda g: g.dropout(X, 0.5, width=3), ValueError, "width is 3"),
    (lambda g: g.dropout(X, 0.5, 9, (0, 3)), ValueError, "x has 4 elements"),
    (lambda g: g.bernoulli([0.1, 0.2, 5], part=np.array([1, 3])), ValueError, "element 2 of p"),
    (
        lambda g: random.dropout_backward(
            X, Generator(0).dropout(np.ones(4), 0.5, store_mask=False)[1], 0.5
        ),
        ValueError,
        "input was.*float64",
    ),
    (lambda g: random.dropout_backward(X, np.ones(3, bool), 0.5), ValueError, "mask"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSED)
def test_a_refusal_leaves_the_state(call, error, message):
    g = Generator(1, 8)
    with pytest.raises(error, match=message):
        call(g)
    assert (g.seed, g.offset) == (1, 8)


def test_a_size_in_place_of_the_type_is_named():
    with pytest.raises(TypeError, match="dtype is 3, expected a type"):
        bevel.random.Generator(0, like="A100").rand(2, 3)
