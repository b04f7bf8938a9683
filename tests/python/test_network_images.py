"""Pooling, resizing and sampling in networks."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_support import (
    assert_close,
    assert_same_bits,
    check,
    kinds,
    load,
    model,
    node,
    run,
    run_everywhere,
)


def sample(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def check_layouts(last, x, inputs=None, constants=None, oracle="ort"):
    """Planar and channels-last images give the same bits."""
    inputs = inputs or {}
    if oracle == "ort":
        _, planar = check([last], {"x": x} | inputs, constants, atol=2e-5)
    else:
        proto = model([last], {"x": x} | inputs, constants)
        _, planar = run_everywhere(proto, {"x": x} | inputs)
        assert_close(planar, ReferenceEvaluator(proto).run(None, {"x": x} | inputs), atol=2e-5)
    inputs = {"t": np.moveaxis(x, 1, -1).copy()} | inputs
    turn = node("Transpose", "t", "x", perm=[0, x.ndim - 1, *range(1, x.ndim - 1)])
    assert_same_bits(run(load(model([turn, last], inputs, constants)), inputs), planar)
    return planar


WINDOWS = [
    ((2, 75, 23, 20), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}),
    ((1, 3, 7, 9), {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}),
    (
        (1, 8, 4, 4),
        {"kernel_shape": [2, 3], "strides": [3, 2], "pads": [1, 0, 1, 2], "ceil_mode": 1},
    ),
    ((1, 5, 9, 8), {"kernel_shape": [3, 2], "dilations": [2, 3], "pads": [2, 1, 0, 1]}),
    ((1, 2, 7, 8), {"kernel_shape": [4, 3], "strides": [2, 2], "auto_pad": "SAME_UPPER"}),
    ((1, 2, 7, 8), {"kernel_shape": [4, 3], "strides": [2, 2], "auto_pad": "SAME_LOWER"}),
    ((1, 2, 7, 8), {"kernel_shape": [4, 3], "auto_pad": "VALID"}),
    ((2, 33, 17), {"kernel_shape": [4], "strides": [3], "pads": [2, 1]}),
    (
        (1, 9, 4, 5, 6),
        {"kernel_shape": [2, 3, 2], "strides": [2, 1, 2], "pads": [1, 0, 0, 0, 1, 1]},
    ),
]


@pytest.mark.parametrize(("shape", "window"), WINDOWS)
def test_pooling(shape, window):
    x = sample(*shape)
    check_layouts(node("MaxPool", "x", "y", **window), x)
    check_layouts(node("MaxPool", "x", "y", **window), (x * 30).astype(np.int8))
    for flag in (0, 1):
        check_layouts(node("AveragePool", "x", "y", count_include_pad=flag, **window), x)
        check_layouts(node("MaxPool", "x", "y i", storage_order=flag, **window), x.round() + 0)


def test_max_pool_keeps_nan():
    x = np.float32([[[np.nan, 1, 2, np.nan, -np.inf, -np.inf]] * 9])
    proto = model([node("MaxPool", "x", "y", kernel_shape=[2], strides=[2])], {"x": x})
    assert_same_bits(
        run_everywhere(proto, {"x": x})[1], [np.float32([[[np.nan, np.nan, -np.inf]] * 9])]
    )


def test_a_window_must_fit():
    with pytest.raises(ValueError, match="a window of 5 does not fit a size of 3"):
        check([node("MaxPool", "x", "y", kernel_shape=[5])], {"x": sample(1, 1, 3)})


TRANSFORMS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]
TARGETS = [("x _ s", np.float32([1, 1, 2, 1.75])), ("x _ _ s", np.int64([2, 43, 1, 5]))]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(
    "options",
    [
        *(
            {"nearest_mode": m}
            for m in ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
        ),
        {"mode": "linear"},
        {"mode": "linear", "antialias": 1},
        {"mode": "cubic"},
        {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1, "antialias": 1},
    ],
    ids=str,
)
def test_resize(transform, options):
    for names, target in TARGETS:
        last = node("Resize", names, "y", coordinate_transformation_mode=transform, **options)
        check_layouts(last, sample(2, 43, 6, 13), constants={"s": target}, oracle="reference")


@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
def test_resize_keeps_the_aspect_ratio(policy):
    last = node(
        "Resize", "x _ _ s", "y", mode="linear", axes=[3, 2], keep_aspect_ratio_policy=policy
    )
    check_layouts(last, sample(1, 3, 10, 14), {"s": np.int64([9, 20])}, oracle="reference")


@pytest.mark.parametrize("shape", [(2, 3, 4, 5, 6), (2, 3, 5), (1, 300, 4)])
def test_resize_along_every_axis(shape):
    last = node("Resize", "x _ s", "y", mode="linear")
    check_layouts(
        last, sample(*shape), {"s": np.full(len(shape), 1.5, np.float32)}, oracle="reference"
    )


@pytest.mark.parametrize(
    "roi", [[0.25, 0.5, 0.75, 1], [-0.5, 0.5, 1.25, 1.75], [2, 0, 3, 1], [1, 1, 0, -1]]
)
def test_resize_crops(roi):
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    last = node("Resize", "x roi _ s", "y", mode="linear", axes=[2, 3], **options)
    constants = {"roi": np.float32(roi), "s": np.int64([7, 6])}
    check_layouts(last, sample(1, 2, 5, 9), constants=constants, oracle="reference")


@pytest.mark.parametrize("dtype", ["float32", "uint8", "int32"])
def test_nearest_takes_a_scale_as_it_was_meant(dtype):
    last = node(
        "Resize", "x _ s", "y", coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )
    x = np.arange(200).astype(dtype).reshape(1, 2, 10, 10)
    (y,) = check_layouts(last, x, {"s": np.float32([1, 1, 0.7, 0.6])})
    assert y.shape == (1, 2, 7, 6)


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_grid_sample(mode, padding, align_corners):
    last = node(
        "GridSample", "x grid", "y", mode=mode, padding_mode=padding, align_corners=align_corners
    )
    check_layouts(last, sample(2, 43, 6, 7), {"grid": sample(2, 20, 9, 2, seed=1) * 1.5})
    check_layouts(last, sample(5, 3, 2, 7), {"grid": sample(5, 7, 7, 2, seed=1) * 1.5})
    if mode != "cubic":
        check_layouts(last, sample(1, 2, 3, 4, 5), {"grid": sample(1, 3, 4, 2, 3, seed=1)})


def test_grid_sample_of_points_that_are_not_finite():
    grid = np.float32([[[[np.nan, 0], [np.inf, 0], [0, -1e30], [0, 0]]]])
    inputs = {"x": np.ones((1, 1, 3, 3), np.float32), "grid": grid}
    _, got = run_everywhere(model([node("GridSample", "x grid", "y")], inputs), inputs)
    assert_same_bits(got, [np.float32([[[[np.nan, 0, 0, 1]]]])])


@pytest.mark.parametrize("channels", [1, 20])
def test_grid_sample_reads_no_pixel_for_a_point_outside(channels):
    x = np.full((1, channels, 2, 2), np.nan, np.float32)
    inputs = {"x": x, "grid": np.float32([[[[3, 0], [0, -3]]]])}
    _, (y,) = run_everywhere(model([node("GridSample", "x grid", "y")], inputs), inputs)
    assert not y.any()


def deformable_attention(heads, channels, points, stacked=True, weight_shape=None):
    """As exporters spell it, with the shape of the stack read for its reshape."""
    sizes, queries = [(9, 12), (5, 6), (1, 3), (2, 1)], 37
    inputs = {"w": sample(*weight_shape or (heads, 1, queries, sum(points)))}
    constants = {
        "zero": np.int64([0]),
        "three": np.int64([3]),
        "last": np.int64([-1]),
        "new": np.int64([-2]),
    }
    nodes, parts = [], []
    for i, count in enumerate(points):
        inputs[f"v{i}"] = sample(*sizes[i], heads, channels, seed=i)
        inputs[f"g{i}"] = sample(heads, queries, count, 2, seed=9 + i) * 0.8
        nodes += [
            node("Transpose", f"v{i}", f"x{i}", perm=[2, 3, 0, 1]),
            node("GridSample", f"x{i} g{i}", f"s{i}"),
        ]
        nodes += [node("Unsqueeze", f"s{i} new", f"u{i}")] * stacked
        parts.append(f"u{i}" if stacked else f"s{i}")
    if stacked:
        nodes += [
            node("Concat", parts, "stack", axis=-2),
            node("Shape", "stack", "sizes"),
            node("Slice", "sizes zero three", "outer"),
            node("Concat", "outer last", "flat", axis=0),
            node("Reshape", "stack flat", "levels"),
        ]
    else:
        nodes.append(node("Concat", parts, "levels", axis=-1))
    nodes += [
        node("Mul", "levels w", "weighted"),
        node("ReduceSum", "weighted last", "y", keepdims=0),
    ]
    return nodes, inputs, constants


@pytest.mark.parametrize(
    "case",
    [
        (8, 32, [4, 4, 4]),
        (11, 43, [5, 5, 5, 5]),
        (2, 1, [1]),
        (3, 8, [3, 6, 2], False),
        (2, 8, [40, 40]),  # more points than the kernel takes
        (2, 8, [4, 4], True, (8, 1, 8)),  # weights for each channel
    ],
    ids=str,
)
def test_deformable_attention_is_fused(case):
    net, _ = check(*deformable_attention(*case), atol=5e-5)
    assert "DeformableAttention" in kinds(net)
    assert "GridSample" not in kinds(net)


@pytest.mark.parametrize("seen", ["stack", "levels", "weighted"])
def test_samples_that_are_seen_elsewhere_stay(seen):
    net, _ = check(*deformable_attention(2, 8, [4, 4]), outputs=["y", seen])
    assert "DeformableAttention" not in kinds(net)


def test_a_point_that_is_nan_harms_only_its_query():
    nodes, inputs, constants = deformable_attention(2, 8, [4, 4])
    inputs["g1"][1, 5, 2, 0] = np.nan
    inputs["g0"][0, 3, 1] = [np.inf, -1e30]
    _, (y,) = run_everywhere(model(nodes, inputs, constants), inputs)
    assert np.isnan(y[1, :, 5]).all()
    assert (~np.isfinite(y)).sum() == 8


@pytest.mark.parametrize("output", ["y", "s0"])
def test_a_grid_may_be_float64(output):
    nodes, inputs, constants = deformable_attention(2, 8, [4, 4])
    wide = inputs | {"g0": inputs["g0"].astype(np.float64)}
    got, expected = (run(load(model(nodes, x, constants, [output])), x) for x in (wide, inputs))
    assert_same_bits(got, expected)
