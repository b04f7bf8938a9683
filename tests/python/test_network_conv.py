"""Conv, ConvTranspose and DeformConv, and what their pass fuses."""

import numpy as np
import pytest
from onnx_support import assert_same_bits, check, kinds, load, model, node, run, run_everywhere


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng([seed, *shape]).normal(size=shape) * scale).astype(np.float32)


def weights(*shape, seed=1):
    return normal(*shape, seed=seed, scale=np.prod(shape[1:]) ** -0.5)


def check_both(kind, x, w, bias, fused=None, **attributes):
    """With weights that are constant, and with weights that are not."""
    nodes = [node(kind, "x w b", "y", **attributes)]
    net, packed = check(nodes, {"x": x}, {"w": w, "b": bias}, atol=5e-5)
    assert kinds(net) == (fused or ["Packed" + kind])
    inputs = {"x": x, "w": w, "b": bias}
    assert_same_bits(run(load(model(nodes, inputs)), inputs), packed)
    assert_same_bits(run(net, {"x": x[-1:]}), [packed[0][-1:]])


CONVOLUTIONS = {
    "pointwise": ((2, 24, 9, 7), (27, 24, 1, 1), {}),
    "strided pointwise": ((2, 16, 9, 8), (32, 16, 1, 1), {"strides": [2, 2]}),
    "padded pointwise": ((1, 5, 4, 4), (1, 5, 1, 1), {"pads": [1, 0, 0, 2]}),
    "stem": ((2, 3, 23, 20), (20, 3, 7, 7), {"strides": [2, 2], "pads": [3] * 4}),
    "patches": ((2, 3, 50, 49), (8, 3, 24, 24), {"strides": [24, 24]}),
    "strided": ((2, 48, 9, 10), (17, 48, 3, 3), {"strides": [2, 2], "pads": [0, 1, 1, 0]}),
    "dilated": ((2, 5, 12, 13), (9, 5, 3, 2), {"dilations": [2, 3], "pads": [4, 1, 2, 5]}),
    "same upper": ((1, 4, 8, 7), (4, 4, 4, 3), {"auto_pad": "SAME_UPPER", "strides": [3, 2]}),
    "same lower": ((1, 4, 8, 7), (4, 4, 2, 4), {"auto_pad": "SAME_LOWER"}),
    "valid": ((1, 4, 8, 7), (4, 4, 3, 3), {"auto_pad": "VALID"}),
    "groups": ((2, 12, 6, 6), (15, 4, 3, 3), {"group": 3, "pads": [1] * 4}),
    "small stem": ((2, 3, 9, 44), (43, 3, 3, 3), {"strides": [2, 2], "pads": [1] * 4}),
    "groups of 8": ((2, 40, 5, 23), (40, 8, 3, 3), {"group": 5, "pads": [1, 1, 4, 1]}),
    "groups of 20": (
        (2, 9, 7, 30),
        (60, 3, 2, 3),
        {"group": 3, "strides": [1, 2], "pads": [2] * 4},
    ),
    "groups of 4": ((2, 48, 5, 23), (48, 4, 3, 3), {"group": 12, "pads": [1, 1, 4, 3]}),
    "groups of 2": (
        (2, 32, 7, 30),
        (32, 2, 2, 3),
        {"group": 16, "strides": [1, 2], "pads": [2] * 4},
    ),
    "one output": ((2, 100, 37, 21), (1, 100, 3, 3), {"pads": [1] * 4}),
    "three outputs": ((2, 16, 35, 140), (3, 16, 5, 5), {"pads": [9, 0, 2, 7]}),
    "seven outputs": ((2, 5, 12, 33), (7, 5, 3, 2), {"dilations": [2, 3], "pads": [4, 1, 2, 5]}),
    "blocks of padding": ((1, 6, 3, 3), (2, 6, 2, 2), {"pads": [70, 0, 0, 300]}),
    "long sequence": ((2, 9, 4200), (2, 9, 7), {"dilations": [3], "pads": [18, 0]}),
    "wide depthwise": ((2, 20, 50), (20, 1, 33), {"group": 20, "pads": [16, 16]}),
    "wide groups": ((2, 34, 5, 4), (10, 17, 3, 3), {"group": 2, "pads": [1] * 4}),
    "pointwise groups": ((2, 12, 6, 6), (36, 6, 1, 1), {"group": 2}),
    "multiplier": ((2, 6, 6, 9), (18, 1, 3, 3), {"group": 6, "pads": [1] * 4}),
    "dilated depthwise": ((2, 19, 9, 17), (19, 1, 3, 4), {"group": 19, "dilations": [2, 2]}),
    "sequence": ((2, 20, 31), (24, 20, 3), {"strides": [2], "pads": [1, 2]}),
    "depthwise sequence": ((2, 20, 31), (20, 1, 5), {"group": 20, "pads": [4, 0]}),
    "F(4, 3)": ((2, 70, 13, 18), (83, 70, 3, 3), {"pads": [1] * 4}),
    "F(4, 3) in blocks": ((3, 16, 41, 38), (5, 16, 3, 3), {"pads": [0, 5, 2, 1]}),
    "dilated F(4, 3)": ((2, 16, 13, 27), (19, 16, 3, 3), {"dilations": [3, 3], "pads": [3] * 4}),
    "sparse F(4, 3)": ((1, 16, 5, 19), (8, 16, 3, 3), {"dilations": [8, 8], "pads": [8, 0, 9, 1]}),
    "atrous": ((2, 20, 14, 15), (35, 20, 3, 3), {"dilations": [12, 12], "pads": [12] * 4}),
    "F(4, 3) in groups": ((2, 57, 9, 14), (63, 19, 3, 3), {"group": 3, "pads": [1] * 4}),
    "line of 3": ((2, 80, 45), (35, 80, 3), {"pads": [1, 1]}),
    "line of 7": ((2, 32, 700), (150, 32, 7), {"pads": [30, 0], "dilations": [5]}),
    "lines of 11": ((2, 96, 3, 9), (66, 48, 1, 11), {"pads": [1, 5, 2, 5], "group": 2}),
    "groups to 1": ((2, 57, 6, 11), (19, 3, 3, 3), {"group": 19, "pads": [1, 1, 2, 0]}),
    "groups to 2": (
        (2, 15, 9, 12),
        (10, 3, 4, 5),
        {"group": 5, "pads": [2, 3, 0, 1], "strides": [1, 2], "dilations": [2, 1]},
    ),
    "groups to 4": ((2, 12, 60), (12, 4, 21), {"group": 3, "pads": [10, 10], "strides": [4]}),
    "F(2, 3)": ((2, 330, 3, 4), (324, 330, 3, 3), {"pads": [1] * 4}),
    "F(2, 5)": ((2, 17, 9, 8), (20, 17, 5, 5), {"pads": [2] * 4}),
    "F(2, 7)": ((2, 16, 9, 8), (19, 16, 7, 7), {"pads": [3] * 4}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_conv(name):
    x, w, attributes = CONVOLUTIONS[name]
    check_both("Conv", normal(*x), weights(*w), normal(w[0]), **attributes)


@pytest.mark.parametrize(
    ("kind", "w", "attributes"),
    [
        ("Conv", (7, 6, 3, 3, 3), {"pads": [1] * 6}),
        ("Conv", (7, 6, 1, 3, 2), {"strides": [1, 2, 1]}),
        ("Conv", (7, 6, 2, 1, 1), {"strides": [3, 1, 2], "pads": [5, 0, 1, 4, 1, 0]}),
        ("Conv", (9, 2, 3, 2, 3), {"group": 3, "dilations": [2, 1, 2], "pads": [0, 1, 2] * 2}),
        ("Conv", (6, 1, 4, 3, 3), {"group": 6, "auto_pad": "SAME_LOWER", "strides": [2, 2, 1]}),
        ("Conv", (6, 1, 3, 2, 3), {"group": 6, "pads": [1, 2, 0, 2, 1, 1], "strides": [1, 2, 2]}),
        ("Conv", (6, 1, 5, 14, 1), {"group": 6, "pads": [2, 4, 0] * 2}),
        ("Conv", (12, 1, 5, 1, 1), {"group": 6, "pads": [2, 0, 0] * 2}),
        ("Conv", (6, 1, 2, 3, 3), {"group": 6, "dilations": [2, 2, 1]}),
        ("Conv", (4, 6, 2, 2, 2), {"auto_pad": "SAME_UPPER"}),
        ("ConvTranspose", (6, 5, 2, 2, 2), {"strides": [2, 2, 2]}),
        ("ConvTranspose", (6, 2, 3, 2, 3), {"group": 2, "pads": [1, 0, 1, 2, 1, 0]}),
        ("ConvTranspose", (6, 2, 2, 3, 1), {"strides": [3, 2, 1], "output_padding": [2, 1, 0]}),
        ("ConvTranspose", (6, 2, 3, 3, 3), {"strides": [2, 1, 2], "dilations": [2, 2, 1]}),
        ("ConvTranspose", (6, 2, 3, 3, 3), {"strides": [2, 2, 2], "auto_pad": "SAME_UPPER"}),
    ],
)
def test_volumes(kind, w, attributes):
    outputs = w[0] if kind == "Conv" else w[1] * attributes.get("group", 1)
    x, fused = normal(2, 6, 5, 7, 8), ["UnfoldDepth", "Packed" + kind, "FoldDepth"]
    check_both(kind, x, weights(*w), normal(outputs), fused, **attributes)


@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise_volumes_are_read_in_place(stride):
    attributes = {"group": 21, "pads": [4, 1, 1, 3, 1, 1], "dilations": [2, 1, 1]}
    x, w = normal(2, 21, 4, 3, 33), weights(21, 1, 3, 3, 3)
    fused = ["UnfoldDepth", "PackedConv", "FoldDepth"]
    check_both("Conv", x, w, normal(21), fused, strides=[stride] * 3, **attributes)


def test_a_layer_of_volumes_takes_its_norm_and_activation():
    nodes = [
        node("Conv", "x w", "c", pads=[1] * 6),
        node("BatchNormalization", "c scale shift mean variance", "n"),
        node("Relu", "n", "r"),
        node("Add", "r x", "y"),
    ]
    constants = {name: normal(16, seed=i) for i, name in enumerate(["scale", "shift", "mean"])}
    constants |= {"w": weights(16, 16, 3, 3, 3), "variance": 1 + normal(16) ** 2}
    net, _ = check(nodes, {"x": normal(2, 16, 3, 6, 5)}, constants, atol=5e-5)
    assert kinds(net) == ["UnfoldDepth", "PackedConv", "FoldDepth", "Add"]


@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize("side", [3, 5, 7])
def test_depthwise(side, stride):
    attributes = {"group": 43, "strides": [stride] * 2, "pads": [side // 2, side // 2, side + 1, 1]}
    check_both("Conv", normal(2, 43, 6, 37), weights(43, 1, side, side), normal(43), **attributes)


@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        ((2, 8, 5, 6), (8, 19, 2, 2), {"strides": [2, 2]}),
        ((2, 6, 5, 4), (6, 5, 3, 4), {"strides": [2, 3], "pads": [1, 0, 2, 1], "group": 2}),
        ((2, 9, 5, 4), (9, 1, 4, 4), {"strides": [2, 2], "pads": [1] * 4, "group": 9}),
        ((2, 35, 3, 4), (35, 1, 5, 4), {"strides": [2, 3], "dilations": [1, 2], "group": 35}),
        ((2, 4, 3, 4), (4, 2, 2, 2), {"strides": [2, 2], "group": 4}),
        ((2, 7, 4, 5), (7, 1, 9, 9), {"strides": [3, 3], "pads": [4, 10, 4, 2]}),
        ((2, 3, 4, 4), (3, 2, 3, 3), {"strides": [3, 2], "output_padding": [2, 1]}),
        ((2, 3, 4, 4), (3, 2, 3, 3), {"strides": [3, 2], "output_shape": [11, 10]}),
        ((2, 3, 4, 4), (3, 2, 3, 3), {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        ((2, 3, 4, 4), (3, 2, 3, 3), {"strides": [2, 2], "auto_pad": "SAME_LOWER"}),
        ((2, 3, 9), (3, 10, 3), {"dilations": [2], "strides": [2], "pads": [1, 0]}),
    ],
)
def test_conv_transpose(x, w, attributes):
    bias = normal(w[1] * attributes.get("group", 1))
    check_both("ConvTranspose", normal(*x), weights(*w), bias, **attributes)


@pytest.mark.parametrize(
    ("channels", "w", "out", "attributes"),
    [
        (70, (21, 70, 3, 3), (7, 9), {"pads": [1] * 4}),
        (16, (40, 16, 7, 7), (4, 5), {"pads": [3] * 4, "strides": [2, 2]}),
        (12, (8, 6, 2, 3), (5, 7), {"group": 2, "offset_group": 3, "dilations": [2, 1]}),
        (4, (4, 1, 1, 1), (7, 9), {"group": 4}),
    ],
)
@pytest.mark.parametrize("has_mask", [False, True])
def test_deform_conv(channels, w, out, attributes, has_mask):
    points = attributes.get("offset_group", 1) * w[2] * w[3]
    inputs = {"x": normal(2, channels, 7, 9), "o": normal(2, 2 * points, *out, scale=2)}
    if has_mask:
        inputs["m"] = normal(2, points, *out)
    constants = {"w": weights(*w), "b": normal(w[0])}
    nodes = [node("DeformConv", "x w o b m" if has_mask else "x w o b", "y", **attributes)]
    net, packed = check(nodes, inputs, constants)
    assert kinds(net) == ["PackedDeformConv"]
    inputs |= constants
    assert_same_bits(run(load(model(nodes, inputs)), inputs), packed)


def test_wild_offsets_sample_zeros():
    offsets = np.float32([np.nan, np.inf, -np.inf, 1e30, -1e30, 2**31]).reshape(1, 2, 1, 3)
    inputs = {"x": normal(1, 9, 1, 3), "o": offsets}
    net = load(model([node("DeformConv", "x w o", "y")], inputs, {"w": weights(2, 9, 1, 1)}))
    assert not run(net, inputs)[0].any()


# Each keeps the shape [2, 20, 6, 7].
LAYERS = {
    "direct": ("Conv", "x w", (20, 20, 1, 3), {"pads": [0, 1, 0, 1]}),
    "winograd": ("Conv", "x w", (20, 20, 3, 3), {"pads": [1] * 4}),
    "depthwise": ("Conv", "x w", (20, 1, 3, 3), {"pads": [1] * 4, "group": 20}),
    "ungrouped": ("Conv", "x w", (20, 2, 3, 5), {"pads": [1, 2] * 2, "group": 10}),
    "narrow": ("Conv", "x w", (20, 10, 3, 3), {"pads": [1] * 4, "group": 2}),
    "transposed": ("ConvTranspose", "x w", (20, 10, 3, 3), {"pads": [1] * 4, "group": 2}),
    "transposed depthwise": ("ConvTranspose", "x w", (20, 1, 3, 3), {"pads": [1] * 4, "group": 20}),
    "deformable": ("DeformConv", "x w o", (20, 20, 3, 3), {"pads": [1] * 4}),
}


def layer(name):
    kind, names, w, attributes = LAYERS[name]
    constants = {"w": weights(*w), "o": normal(2, 18, 6, 7)}
    return node(kind, names, "c", **attributes), {"x": normal(2, 20, 6, 7)}, constants


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("activation", ["Relu", "HardSwish", "Sigmoid"])
@pytest.mark.parametrize("has_residual", [False, True])
def test_epilogue(name, activation, has_residual):
    first, inputs, constants = layer(name)
    constants |= {key: normal(20, seed=i) for i, key in enumerate(["g", "h", "mean"])}
    constants |= {"var": normal(20) ** 2 + 1, "s": normal(1, 20, 1, 1), "t": normal(20, 1, 1)}
    nodes = [
        first,
        node("BatchNormalization", "c g h mean var", "n"),
        node("Mul", "s n", "m"),
        node("Add", "m t", "a"),
        node(activation, "a", "y"),
    ]
    if has_residual:
        nodes += [node("Add", "x y", "r"), node("LeakyRelu", "r", "z")]
    net, _ = check(nodes, inputs, constants, atol=5e-5)
    assert kinds(net) == ["Packed" + first.op_type]


@pytest.mark.parametrize(
    ("w", "attributes"),
    [
        ((37, 32, 1, 5), {"pads": [0, 2] * 2}),
        ((3, 16, 5, 3), {"pads": [2, 1] * 2}),
        ((16, 4, 1, 3), {"group": 4}),
    ],
)
def test_epilogue_of_other_shapes(w, attributes):
    """The input and the first residual are slices. The second residual is overwritten."""
    attributes = {"pads": [0, 1] * 2} | attributes
    nodes = [
        node("Conv", "image v", "wide"),
        node("Split", "wide sizes", "r x", axis=1),
        node("Conv", "x w", "c", **attributes),
        node("Tanh", "c", "a"),
        node("Add", "a r", "s"),
        node("Conv", "x w", "d", **attributes, dilations=[1, 1]),
        node("Add", "d s", "t"),
        node("LeakyRelu", "t", "y"),
    ]
    sizes = np.int64([w[0], w[1] * attributes.get("group", 1)])
    constants = {"v": weights(sizes.sum(), 3, 1, 1), "w": weights(*w), "sizes": sizes}
    net, _ = check(nodes, {"image": normal(2, 3, 40, 19)}, constants, atol=5e-5)
    assert kinds(net).count("PackedConv") == 3 == len(kinds(net)) - 1


@pytest.mark.parametrize(("slopes", "rest"), [(1, []), (20, ["PRelu"])])
def test_one_slope_is_an_epilogue(slopes, rest):
    first, inputs, constants = layer("direct")
    constants["s"] = normal(slopes, 1, 1)
    net, _ = check([first, node("PRelu", "c s", "y")], inputs, constants)
    assert kinds(net) == ["PackedConv", *rest]


@pytest.mark.parametrize("shape", [(7,), (2, 20, 1, 1), (3, 1, 1, 1, 1)])
def test_residual_broadcasts(shape):
    first, inputs, constants = layer("winograd")
    nodes = [first, node("Add", "c r", "s"), node("Relu", "s", "y")]
    check(nodes, inputs | {"r": normal(*shape)}, constants)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("residual", "outputs"), [("r", "y"), ("r", "y view"), ("x", "y")])
def test_only_a_spent_residual_is_overwritten(name, residual, outputs):
    first, inputs, constants = layer(name)
    nodes = [
        node("Conv", "image u", "x"),
        node("Conv", "image v", "r"),
        node("Transpose", "r", "view"),
        first,
        node("Add", ["c", residual], "y"),
    ]
    constants |= {"u": weights(20, 20, 1, 1), "v": weights(20, 20, 1, 1, seed=2)}
    check(nodes, {"image": inputs["x"]}, constants, outputs, atol=5e-5)


@pytest.mark.parametrize(("gate", "outputs"), [("g", "y"), ("g", "y view"), ("view", "y")])
def test_only_a_spent_image_is_gated_in_place(gate, outputs):
    nodes = [
        node("Conv", "x w", "c"),
        node("Transpose", "c", "view", perm=[0, 1, 3, 2]),
        node("GlobalAveragePool", "c", "g"),
        node("Mul", ["c", gate], "y"),
    ]
    check(nodes, {"x": normal(2, 8, 12, 12)}, {"w": weights(20, 8, 1, 1)}, outputs)


def test_mean_of_an_image_has_the_same_bits_in_both_layouts():
    x, identity = normal(2, 20, 14, 18), np.eye(20, dtype=np.float32)[..., None, None]
    nodes = [
        node("Conv", "x w", "c"),
        node("GlobalAveragePool", "c", "channels_last"),
        node("GlobalAveragePool", "x", "planar"),
    ]
    _, (a, b) = check(nodes, {"x": x}, {"w": identity}, "channels_last planar")
    assert_same_bits([a], [b])


def test_factors_along_a_row_are_not_channels():
    nodes = [node("Conv", "x w", "c"), node("Mul", "c s", "y")]
    check(nodes, {"x": normal(1, 4, 4, 4)}, {"w": weights(4, 4, 1, 1), "s": normal(4)})


@pytest.mark.parametrize("name", LAYERS)
def test_slices_of_channels(name):
    first, _, constants = layer(name)
    nodes = [
        node("Conv", "image v", "wide"),
        node("Split", "wide", "r x", axis=1, num_outputs=2),
        first,
        node("Add", "c r", "y"),
    ]
    check(nodes, {"image": normal(2, 3, 6, 7)}, constants | {"v": weights(40, 3, 1, 1)})


@pytest.mark.parametrize("name", LAYERS)
def test_nan_harms_no_other_sample(name):
    first, inputs, constants = layer(name)
    net = load(model([first], inputs, constants))
    (clean,) = run(net, inputs)
    inputs["x"][0] = np.nan
    (y,) = run(net, inputs)
    assert np.isnan(y[0]).any()
    assert_same_bits([y[1]], [clean[1]])


@pytest.mark.parametrize(
    ("pads", "value", "is_fused"),
    [
        ([0, 0, 0, 1, 0, 0, 2, 3], 0, True),
        ([0, 0, 0, 1, 0, 0, 2, 3], 1, False),
        ([0, 0, -1, 1, 0, 0, 2, 3], 0, False),
        ([1, 0, 0, 1, 0, 0, 2, 3], 0, False),
    ],
)
def test_padding_before(pads, value, is_fused):
    nodes = [node("Pad", "x p v", "h"), node("Conv", "h w", "y", pads=[1, 0, 0, 1])]
    constants = {"p": np.int64(pads), "v": np.float32(value), "w": weights(5, 4, 3, 3)}
    net, _ = check(nodes, {"x": normal(1, 4, 6, 7)}, constants)
    assert ("Pad" not in kinds(net)) == is_fused


@pytest.mark.parametrize(
    ("w", "attributes"),
    [((150, 100, 1, 1), {}), ((128, 60, 3, 3), {"group": 2, "strides": [2, 2], "pads": [1] * 4})],
)
@pytest.mark.parametrize("activation", ["Relu", "Tanh"])
def test_skipping_zeros_changes_no_bit(w, attributes, activation):
    """The scalar tier skips none. The images range from nearly all zeros to none."""
    x = normal(3, w[1] * attributes.get("group", 1), 13, 12) + np.float32(
        [[[[-2]]], [[[0]]], [[[9]]]]
    )
    nodes = [
        node("Relu", "x", "h"),
        node("Conv", "h w b", "c", **attributes),
        node(activation, "c", "a"),
        node("Add", "a r", "s"),
        node("Relu", "s", "y"),
    ]
    constants = {"w": weights(*w), "b": normal(w[0])}
    check(nodes, {"x": x, "r": normal(3, w[0], 1, 1)}, constants, atol=5e-5)


@pytest.mark.parametrize(("first", "rest", "expected"), [(-1e-30, 1, 0), (1, np.inf, np.nan)])
def test_zeros_that_matter_are_not_skipped(first, rest, expected):
    """They turn a sum of -0 into +0, and an infinite weight into NaN."""
    x, w = np.zeros((1, 64, 4, 4), np.float32), np.full((64, 64, 1, 1), rest, np.float32)
    x[:, 0, 2:], w[:, 0] = 1e-30, first
    net = load(model([node("Relu", "x", "h"), node("Conv", "h w", "y")], {"x": x}, {"w": w}))
    assert_same_bits(run(net, {"x": x}), [np.full_like(x, expected)])


@pytest.mark.parametrize("taps", [3, 7, 11])
def test_the_weights_of_lines_come_back_for_int8(taps):
    nodes = [node("Conv", "x v", "h"), node("Conv", "h w", "y", pads=[taps - 1, 0])]
    inputs = {"x": normal(2, 8, 90)}
    constants = {"v": weights(48, 8, 1), "w": weights(40, 48, taps)}
    net, (expected,) = check(nodes, inputs, constants, atol=5e-5)
    converted = net.quantize(max_error=1)
    assert converted.layers[1].form != "float"
    assert np.linalg.norm(run(converted, inputs)[0] - expected) < 0.03 * np.linalg.norm(expected)


def test_shared_weights():
    nodes = [
        node("Conv", "x w", "a"),
        node("Mul", "a s", "b"),
        node("Conv", "b w", "c"),
        node("Conv", "c w", "y", strides=[2, 2]),
    ]
    check(nodes, {"x": normal(1, 16, 9, 9)}, {"w": weights(16, 16, 3, 3), "s": normal(16, 1, 1)})


@pytest.mark.parametrize("name", ["direct", "winograd", "depthwise", "transposed"])
def test_empty_batch(name):
    first, inputs, constants = layer(name)
    net = load(model([first], inputs, constants))
    assert run(net, {"x": inputs["x"][:0]})[0].shape == (0, 20, 6, 7)


@pytest.mark.parametrize(
    ("kind", "names", "w", "attributes", "message"),
    [
        ("Conv", "x w", (4, 3, 1, 1), {}, "has 4 channels, but the weights take 3"),
        ("Conv", "x w", (3, 2, 1, 1), {"group": 2}, "group is 2"),
        ("Conv", "x w", (4, 4, 1, 1), {"group": 0}, "group is 0"),
        ("Conv", "x w", (4, 4, 7, 7), {}, "less than the 7"),
        ("Conv", "x w", (4, 4, 1, 1), {"strides": [1, 0]}, "strides holds 0"),
        ("Conv", "x w", (4, 4, 1, 1), {"pads": [1, 1]}, "pads has 2 values"),
        ("Conv", "x w", (4, 4, 1, 1), {"kernel_shape": [3, 3]}, "kernel_shape differs"),
        ("Conv", "x w", (4, 4, 1, 1, 1), {}, "expected 5 dimensions"),
        ("Conv", "x w", (4, 4, 1, 1, 1), {"strides": [1, 1]}, "strides has 2 values, expected 3"),
        ("Conv", "x w", (4, 4, 1, 1, 1, 1), {}, "4 axes"),
        ("Conv", "x w x", (4, 4, 1, 1), {}, "output channels"),
        ("ConvTranspose", "x w", (4, 4, 1, 1), {"pads": [3] * 4}, "pads are larger"),
        ("DeformConv", "x w x", (4, 4, 1, 1), {}, "offset_group \\* taps"),
        ("DeformConv", "x w x", (4, 4, 1, 1), {"offset_group": 3}, "offset_group is 3"),
    ],
)
def test_refusals(kind, names, w, attributes, message):
    inputs = {"x": normal(1, 4, 5, 5)}
    with pytest.raises(ValueError, match=message):
        run(load(model([node(kind, names, "y", **attributes)], inputs, {"w": weights(*w)})), inputs)


@pytest.mark.parametrize("corner", [-1, np.inf])
def test_taps_in_the_padding_are_skipped_unseen(corner):
    """Tiles differ between tiers and batches, so a sign or a NaN could show which were skipped."""
    x, w = np.zeros((3, 17, 7, 9), np.float32), np.full((16, 17, 3, 3), -1, np.float32)
    w[:, :, 0, 0] = corner
    w[:8, :, 2, 2] = 1
    nodes = [node("Conv", "x w", "c", dilations=[9, 9], pads=[9] * 4), node("Mul", "c sign", "y")]
    proto = model(nodes, {"x": x}, {"w": -w, "sign": np.float32(-1)})  # which makes the bias -0
    net, (y,) = run_everywhere(proto, {"x": x})
    assert np.isnan(y).all() if corner == np.inf else not y.any()
    assert_same_bits(run(net, {"x": x[2:]}), [y[2:]])
