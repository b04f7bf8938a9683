"""Pooling and resizing."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from quantized_oracles import (
    assert_codes,
    assert_rounds,
    channels_last,
    codes,
    draw,
    f32,
    randoms,
    real,
    steps,
    to_torch,
    with_values,
)

from bevel import quantized as q
from bevel.quantized import QTensor

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated:UserWarning")
dimensions = st.sampled_from([1, 2, 2, 3])


def sizes(random, dims, low, high):
    return tuple(random.integers(low, high, dims, endpoint=True).tolist())


def draw_images(random, dims, dtype=None, last=None):
    leading = int(random.integers(1, 3)), int(random.choice([1, 3, 8, 16, 33, 70]))
    return draw(random, leading + sizes(random, dims, 1, (70, 20, 8)[dims - 1]), dtype, last)


def draw_windows(random, dims):
    kernel_size = sizes(random, dims, 1, 5)
    padding = tuple(int(random.integers(0, k // 2 + 1)) for k in kernel_size)
    return {
        "kernel_size": kernel_size,
        "stride": sizes(random, dims, 1, 3) if random.random() < 0.8 else None,
        "padding": padding,
        "ceil_mode": bool(random.integers(2)),
    }


def on_floats(name, array, *arguments, **options):
    try:
        return getattr(F, name)(torch.from_numpy(array), *arguments, **options).numpy()
    except RuntimeError:  # the window does not fit
        assume(False)


@given(randoms, dimensions)
def test_max_pool(tier, random, dims):
    x, name = draw_images(random, dims), f"max_pool{dims}d"
    options = {**draw_windows(random, dims), "dilation": sizes(random, dims, 1, 2)}
    expected = codes(on_floats(name, steps(x), **options), x.zero_point, x.dtype)
    assert_codes(getattr(q, name)(x, **options), expected)
    assert_codes(getattr(q, name)(with_values(x, x.values[0]), **options), expected[0])


@given(randoms, dimensions, st.booleans(), st.sampled_from([None, None, 1, 7, -4]))
def test_avg_pool(tier, random, dims, count_include_pad, divisor):
    x, name = draw_images(random, dims), f"avg_pool{dims}d"
    options = {**draw_windows(random, dims), "count_include_pad": count_include_pad}
    if dims > 1:
        options["divisor_override"] = divisor
    expected = on_floats(name, steps(x).astype(np.float64) * x.scale, **options)
    assert_rounds(getattr(q, name)(x, **options), expected, slack=1e-4)


@given(randoms, dimensions)
def test_adaptive_pools(tier, random, dims):
    x, size = draw_images(random, dims), sizes(random, dims, 1, int(random.choice([1, 9])))
    if dims > 1 and random.random() < 0.3:
        size = (None, *size[1:])
    name = f"adaptive_max_pool{dims}d"
    assert_codes(
        getattr(q, name)(x, size), codes(on_floats(name, steps(x), size), x.zero_point, x.dtype)
    )
    name = f"adaptive_avg_pool{dims}d"
    expected = on_floats(name, steps(x).astype(np.float64) * x.scale, size)
    assert_rounds(getattr(q, name)(x, size), expected, slack=1e-4)


@given(randoms, st.sampled_from([2, 3]), st.integers(1, 4), st.booleans())
def test_pooling_against_torch(tier, random, dims, window, last):
    """The formula is torch's for channels-last tensors. Its other one may be a step away."""
    x = draw(random, (2, 40) + (12,) * dims, "uint8", last)
    for name, argument in (
        ("max_pool", window),
        ("avg_pool", window),
        ("adaptive_avg_pool", 12 // window),
    ):
        ours, theirs = (getattr(module, f"{name}{dims}d") for module in (q, F))
        within = 0 if last or name == "max_pool" else 1
        assert_codes(ours(x, argument), theirs(to_torch(x), argument), within)


def test_average_does_not_depend_on_layout(tier):
    values = np.tile(np.uint8([[2, 2], [3, 3]]), (1, 2, 1, 1))
    for layout in values, channels_last(values):
        x = QTensor(layout, 1.0, 1)
        for result in q.avg_pool2d(x, 2), q.adaptive_avg_pool2d(x, 1):
            assert result.values.ravel().tolist() == [3, 3]


@pytest.mark.parametrize("window", [(16, 16), (257, 1), (257, 40), (258, 3), (1, 300), (300, 300)])
@pytest.mark.parametrize("channels", [2, 17])
def test_large_windows_do_not_overflow(tier, window, channels):
    random = np.random.default_rng(0)
    for last in False, True:
        x = draw(random, (1, channels, window[0], 2 * window[1]), "uint8", last)
        x.values[:, 0] = 255
        sums = steps(x).reshape(1, channels, 1, window[0], 2, window[1]).sum((3, 5), np.int64)
        expected = codes(sums.astype(f32) * (f32(1) / f32(np.prod(window))), x.zero_point, "uint8")
        assert_codes(q.avg_pool2d(x, window), expected)
        half = with_values(x, x.values[..., : window[1]])
        assert_codes(q.adaptive_avg_pool2d(half, 1), expected[..., :1])


@pytest.mark.parametrize(
    "size", [(None, 1, 1), (1, 1, None), (1, None, 1), (None, None, 1), (None, 1, None)]
)
@pytest.mark.parametrize("last", [False, True])
def test_pooling_of_whole_dimensions(tier, size, last):
    x = draw(np.random.default_rng(0), (2, 3, 30, 31, 33), last=last)
    expected = on_floats("adaptive_avg_pool3d", steps(x).astype(np.float64) * x.scale, size)
    assert_rounds(q.adaptive_avg_pool3d(x, size), expected, slack=1e-4)


def test_a_window_that_misses_the_image_gives_the_lowest_code(tier):
    x = QTensor(np.full((1, 20, 1, 1), 7, np.int8), 1.0, 0)
    assert set(q.max_pool2d(x, 2, 1, 1, dilation=2).values.ravel().tolist()) == {-128}


def draw_target(random, x):
    dims = len(x.shape) - 2
    if random.random() < 0.5:
        return {"size": sizes(random, dims, 1, (150, 40, 12)[dims - 1])}
    factors = tuple(float(random.choice([0.3, 0.5, 1.5, 2, 2.7, 4])) for _ in range(dims))
    # torch's float kernels ignore the factor where it keeps a size, and its quantized ones do not.
    assume(all(int(n * f) not in (0, n) for n, f in zip(x.shape[2:], factors, strict=True)))
    return {"scale_factor": factors, "recompute_scale_factor": bool(random.integers(2))}


@given(randoms, dimensions, st.sampled_from(["nearest", "nearest-exact"]))
def test_nearest(tier, random, dims, mode):
    x = draw_images(random, dims)
    options = {**draw_target(random, x), "mode": mode}
    if dims == 1:  # which torch has for floats only
        expected = codes(on_floats("interpolate", steps(x), **options), x.zero_point, x.dtype)
    else:
        expected = F.interpolate(to_torch(x), **options)
    assert_codes(q.interpolate(x, **options), expected)


@given(randoms, st.sampled_from([1, 2, 2]), st.booleans())
def test_linear(tier, random, dims, align_corners):
    x = draw_images(random, dims)
    options = {
        **draw_target(random, x),
        "mode": ("linear", "bilinear")[dims - 1],
        "align_corners": align_corners,
    }
    result = q.interpolate(x, **options)
    assert_rounds(result, on_floats("interpolate", real(x), **options), slack=5e-3)
    if dims == 2:
        assert_codes(result, F.interpolate(to_torch(x), **options), within=1)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_a_factor_that_keeps_the_size(mode):
    x = draw(np.random.default_rng(0), (1, 2, 9, 9))
    result = q.interpolate(x, scale_factor=1.1, mode=mode)
    assert (result.values == x.values).all() == (mode == "nearest")
    assert_codes(result, F.interpolate(to_torch(x), scale_factor=1.1, mode=mode), within=1)


@pytest.mark.parametrize("last", [False, True])
def test_doubling_is_exact(tier, last):
    x = draw(np.random.default_rng(1), (2, 70, 9, 1100 if not last else 40), last=last)
    doubled = on_floats("interpolate", steps(x), scale_factor=2, mode="bilinear")
    assert_codes(
        q.interpolate(x, scale_factor=2, mode="bilinear"), codes(doubled, x.zero_point, x.dtype)
    )


X = QTensor(np.zeros((1, 2, 4, 4), np.uint8), 0.1, 0)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: q.max_pool2d(X, 5), ValueError, "window of 5 does not fit a size of 4"),
        (lambda: q.max_pool2d(X, 0), ValueError, "kernel_size is 0"),
        (lambda: q.max_pool2d(X, 2, 0), ValueError, "stride is 0"),
        (lambda: q.max_pool2d(X, 2, padding=2), ValueError, "padding is 2"),
        (lambda: q.max_pool2d(X, 2, dilation=2**40), ValueError, "dilation"),
        (lambda: q.max_pool2d(X, (2, 2, 2)), ValueError, "kernel_size has 3 entries"),
        (lambda: q.max_pool2d(X, 2.0), TypeError, "kernel_size is 2.0"),
        (lambda: q.max_pool2d(X, 2, return_indices=True), ValueError, "return_indices"),
        (lambda: q.max_pool1d(X, 2), ValueError, r"\[N, C, L\]"),
        (lambda: q.max_pool2d(X, 4, out=np.empty((1, 2, 1, 1), np.int8)), TypeError, "type of x"),
        (lambda: q.avg_pool2d(X, 2, divisor_override=0), ValueError, "divisor_override is 0"),
        (lambda: q.avg_pool2d(with_values(X, X.values[..., :0]), 1), ValueError, "empty"),
        (lambda: q.adaptive_avg_pool2d(X, -1), ValueError, "output_size is -1"),
        (lambda: q.interpolate(X), ValueError, "either size or scale_factor"),
        (lambda: q.interpolate(X, 2, 2), ValueError, "either size or scale_factor"),
        (lambda: q.interpolate(X, (0, 2)), ValueError, "size is"),
        (lambda: q.interpolate(X, scale_factor=0.1), ValueError, "size of 4 to 0"),
        (lambda: q.interpolate(X, scale_factor=float("nan")), ValueError, "scale_factor is nan"),
        (lambda: q.interpolate(X, scale_factor=1e30), OverflowError, "scale_factor"),
        (lambda: q.interpolate(X, 2, mode="bicubic"), ValueError, "mode is 'bicubic'"),
        (lambda: q.interpolate(X, 2, mode="linear"), ValueError, "4 dimensions"),
        (lambda: q.interpolate(X, 2, align_corners=True), ValueError, "align_corners"),
        (lambda: q.interpolate(X, 2, mode="bilinear", antialias=True), ValueError, "antialias"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
