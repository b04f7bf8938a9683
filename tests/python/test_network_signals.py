"""Fourier transforms and noise, which speech models have."""

from statistics import NormalDist

import numpy as np
import pytest
from onnx_support import (
    assert_close,
    assert_same_bits,
    check,
    load,
    model,
    node,
    run,
    run_everywhere,
)

RANDOM = np.random.default_rng(0)


def parts(z):
    return np.stack([z.real, z.imag], -1).astype(np.float32)


def dft(x, length, axis, **attributes):
    constants = {"n": np.int64(length), "axis": np.int64(axis)}
    proto = model([node("DFT", "x n axis", "y", **attributes)], {"x": x}, constants)
    return run_everywhere(proto, {"x": x})[1]


@pytest.mark.parametrize("length", [1, 2, 7, 12, 49, 101, 131, 400, 514, 1024])
@pytest.mark.parametrize("axis", [0, -2])
def test_dft_agrees_with_numpy(length, axis):
    x = RANDOM.normal(size=(60, 3, 20, 2)).astype(np.float32)
    z, own = x[..., 0] + 1j * x[..., 1].astype(np.float64), axis + (axis < 0)
    for got, expected in [
        (dft(x, length, axis), parts(np.fft.fft(z, length, own))),
        (dft(x, length, axis, inverse=1), parts(np.fft.ifft(z, length, own))),
        (dft(x[..., :1], length, axis, onesided=1), parts(np.fft.rfft(z.real, length, own))),
        (dft(x, length, axis, inverse=1, onesided=1), parts(np.fft.irfft(z, length, own))[..., :1]),
    ]:
        assert_close(got, [expected], rtol=2e-7, atol=1e-12)


def test_a_long_prime_length():
    """Summing term by term would take many minutes."""
    x = RANDOM.normal(size=(200_003, 1)).astype(np.float32)
    (y,) = run(load(model([node("DFT", "x", "y", onesided=1)], {"x": x})), {"x": x})
    assert_close([y], [parts(np.fft.rfft(x[:, 0].astype(np.float64)))], rtol=2e-7, atol=1e-9)


@pytest.mark.parametrize("names", ["x step window", "x step _ length"])
def test_stft(names):
    constants = {"step": np.int64(7), "length": np.int64(20), "window": np.hanning(20).astype("f")}
    x = RANDOM.normal(size=(2, 101, 1)).astype(np.float32)
    check([node("STFT", names, "y")], {"x": x}, constants, atol=1e-4)


@pytest.mark.parametrize("length", [16, 20, 400])
def test_a_constant_signal_has_a_phase_in_every_bin(length):
    nodes = [node("STFT", "x step", "z"), node("Split", "z", "re im", axis=3, num_outputs=2)]
    nodes += [node("Div", "im re", "slope"), node("Atan", "slope", "y")]
    inputs = {"x": np.ones((1, length, 1), np.float32)}
    (phases,) = run(load(model(nodes, inputs, {"step": np.int64(1)})), inputs)
    assert np.isfinite(phases).all()


@pytest.mark.parametrize(
    ("kind", "names", "attributes", "message"),
    [
        ("DFT", "x zero", {}, "dft_length is 0"),
        ("DFT", "x", {"onesided": 1}, "a last size of 1"),
        ("STFT", "x zero", {}, "frame_step is 0"),
        (
            "STFT",
            "x nine _ nine",
            {},
            "8 samples, and a frame takes 9; given 'x' of shape .1, 8, 2",
        ),
        ("RandomNormalLike", "nine", {}, "only floats"),
    ],
)
def test_refusals(kind, names, attributes, message):
    inputs, constants = {"x": np.ones((1, 8, 2), "f")}, {"zero": np.int64(0), "nine": np.int64(9)}
    with pytest.raises(ValueError, match=message):
        run(load(model([node(kind, names, "y", **attributes)], inputs, constants)), inputs)


def noise(seed=0.0):
    nodes = [
        node("RandomNormalLike", "w", "a", mean=3.0, scale=0.5, seed=seed),
        node("RandomNormalLike", "w", "b", mean=3.0, scale=0.5, seed=seed),
        node("RandomUniform", "", "c", shape=[4000], low=-1.0, high=2.0, dtype=11),
    ]
    return model(nodes, {}, {"w": np.zeros((40, 100), np.float32)}, "a b c")


def test_noise_has_its_distribution():
    a, b, c = run(load(noise()))
    assert (a.shape, a.dtype, c.dtype) == ((40, 100), np.float32, np.float64)
    quantiles = (np.arange(4000) + 0.5) / 4000
    for ranks in (np.vectorize(NormalDist(3, 0.5).cdf)(a.ravel()), (c + 1) / 3):
        assert np.abs(np.sort(ranks) - quantiles).max() < 1.63 / 4000**0.5  # Kolmogorov's, at 1%
    assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.05


def test_runs_differ_and_repeat_once_the_file_is_opened_anew(tmp_path):
    net = load(noise())
    first, second = run(net), run(net)
    assert not any(map(np.array_equal, first, second))
    assert not np.array_equal(run(load(noise(seed=1.0)))[0], first[0])
    net.save(tmp_path / "net")
    again = type(net)(tmp_path / "net")
    assert_same_bits(run(again) + run(again), first + second)


def test_a_network_that_draws_is_not_converted():
    nodes = [node("RandomUniformLike", "x", "noise"), node("MatMul", "noise w", "y")]
    net = load(model(nodes, {"x": np.ones((1, 64), "f")}, {"w": np.ones((64, 64), "f")}))
    with pytest.raises(ValueError, match="draws random numbers"):
        net.quantize()
