"""Converting convolutions to int8, against ONNX Runtime's run of the float file."""

import numpy as np
import pytest
from onnx_support import assert_same_bits, kinds, load, model, node, run, run_ort

import bevel


class Builder:
    """A network whose channels differ in scale, as trained ones do."""

    def __init__(self, x_shape):
        self.rng = np.random.default_rng(0)
        self.x_shape, self.nodes, self.constants = x_shape, [], {}

    def add(self, kind, *inputs, **attributes):
        self.nodes.append(node(kind, list(inputs), f"v{len(self.nodes)}", **attributes))
        return self.nodes[-1].output[0]

    def constant(self, values):
        self.constants[name := f"c{len(self.constants)}"] = np.float32(values)
        return name

    def filters(self, channels, columns, kernel):
        shape = (columns, channels, *[kernel] * (len(self.x_shape) - 2))
        gains = self.rng.uniform(0.3, 2, columns) / np.prod(shape[1:]) ** 0.5
        w = (self.rng.standard_normal(shape).T * gains).T
        return self.constant(w), self.constant(self.rng.normal(0, 0.3, columns))

    def conv(self, x, channels, columns, kernel=1, activation=None, group=1, **attributes):
        pads = [kernel // 2] * 2 * (len(self.x_shape) - 2)
        w, bias = self.filters(channels // group, columns, kernel)
        y = self.add("Conv", x, w, bias, pads=pads, group=group, **attributes)
        return self.add(activation, y) if activation else y

    def inputs(self, count):
        return {"x": self.rng.standard_normal((count, *self.x_shape[1:]), np.float32)}

    def convert(self, calibrates=True):
        """The int8 network, which must be close to the float one, and the same everywhere."""
        inputs = self.inputs(3)
        proto = model(self.nodes, inputs, self.constants)
        net = load(proto).quantize([self.inputs(12)] if calibrates else None, max_error=1)
        (y,), (expected,) = run(net, inputs), run_ort(proto, inputs)
        assert np.linalg.norm(y - expected) < 0.06 * np.linalg.norm(expected - expected.mean())
        before = bevel.info()
        try:
            for tier, threads in zip(before["available_isas"], [3, 1] * 8, strict=False):
                bevel.set_isa(tier)
                bevel.set_num_threads(threads)
                assert_same_bits(run(net, {"x": inputs["x"][1:2]}), [y[1:2]])
        finally:
            bevel.set_isa(before["isa"])
            bevel.set_num_threads(before["threads"])
        inputs["x"][1].flat[0] = np.nan
        (spoiled,) = run(net, inputs)
        assert np.isnan(spoiled[1]).all()
        assert_same_bits([spoiled[::2]], [y[::2]])
        return net


def forms(net):
    return [layer.form for layer in net.layers]


@pytest.mark.parametrize("calibrates", [True, False])
@pytest.mark.parametrize(
    ("x_shape", "channels", "kernel", "group"),
    [
        ((1, 32, 9, 10), 40, 3, 1),  # these three are packed for Winograd's algorithm
        ((1, 32, 9, 10), 17, 5, 1),
        ((1, 32, 9, 10), 17, 7, 1),
        ((1, 64, 9, 10), 70, 3, 2),
        ((1, 48, 9, 10), 33, 1, 1),
        ((1, 32, 50), 20, 3, 1),
    ],
)
def test_the_weights_come_back(x_shape, channels, kernel, group, calibrates):
    b = Builder(x_shape)
    x = b.conv("x", x_shape[1], x_shape[1], activation="Relu")
    b.conv(x, x_shape[1], channels, kernel, group=group)
    net = b.convert(calibrates)
    assert forms(net)[1] != "float"
    assert calibrates or forms(net)[0] == "float"


def test_residual_blocks():
    b = Builder((1, 3, 64, 64))
    x = b.add("MaxPool", b.conv("x", 3, 32, 5, "Relu"), kernel_shape=[3, 3], strides=[2, 2])
    for channels in (32, 128):
        y = b.conv(b.conv(b.conv(x, channels, 32, 1, "Relu"), 32, 32, 3, "Relu"), 32, 128)
        x = b.add("Relu", b.add("Add", y, x if channels == 128 else b.conv(x, 32, 128)))
    b.conv(x, 128, 32, strides=[2, 2])
    assert "float" not in forms(b.convert())[1:]


@pytest.mark.parametrize("calibrates", [True, False])
def test_inverted_residual_blocks_with_gates(calibrates):
    b = Builder((1, 3, 24, 20))
    x = b.conv("x", 3, 24, 3, "HardSwish")
    for kernel, activation in [(3, "Relu"), (5, "HardSwish")]:
        y = b.conv(b.conv(x, 24, 72, 1, activation), 72, 72, kernel, activation, group=72)
        gate = b.conv(
            b.conv(b.add("GlobalAveragePool", y), 72, 16, 1, "Relu"), 16, 72, 1, "Sigmoid"
        )
        x = b.add("Add", b.conv(b.add("Mul", gate, y), 72, 24), x)
    found = kinds(b.convert(calibrates))
    assert "Mul" not in found
    assert found.count("Int8Expansion") == 2


def test_winograd_on_rounded_points():
    b = Builder((1, 272, 10, 10))
    b.conv(b.conv("x", 272, 272, 1, "HardSwish"), 272, 256, 3)
    assert forms(b.convert())[1] == "static, Winograd"


def test_codes_pass_through_concatenation():
    b = Builder((1, 32, 20, 20))
    x = b.conv("x", 32, 32, 1, "Tanh")
    both = b.add("Concat", b.conv(x, 32, 40, 3, "Relu"), b.conv(x, 32, 48, 3, "Sigmoid"), axis=1)
    b.conv(b.add("MaxPool", both, kernel_shape=[2, 2], pads=[1] * 4), 88, 16)
    assert "Or" in kinds(b.convert())


@pytest.mark.parametrize("calibrates", [True, False])
def test_deformable(calibrates):
    b = Builder((1, 3, 12, 14))
    x = b.conv("x", 3, 48, 3, "Relu")
    offsets = b.add("Mul", b.conv(x, 48, 18, 3), b.constant(0.3))
    w, bias = b.filters(48, 40, 3)
    y = b.add("DeformConv", x, w, offsets, bias, b.conv(x, 48, 9, 3, "Sigmoid"), pads=[1] * 4)
    b.conv(b.add("Relu", y), 40, 32, 3)
    assert "Int8DeformConv" in kinds(b.convert(calibrates))


def test_a_residual_that_widens_the_result():
    b = Builder((1, 32, 64, 64))
    x = b.conv(b.conv("x", 32, 64, 1, "Relu"), 64, 64, 1, "Relu")
    context = b.conv(b.add("GlobalMaxPool", x), 64, 64)
    b.conv(b.add("Add", context, x), 64, 32)
    assert forms(b.convert())[2] != "float"


def test_a_deep_network_starts_in_float_without_samples():
    b, x = Builder((1, 96, 3, 3)), "x"
    for _ in range(30):
        x = b.add("Add", b.add("Mul", b.conv(x, 96, 96, 1, "Tanh"), b.constant(0.1)), x)
    assert forms(b.convert(calibrates=False)) == ["float"] * 3 + ["per pixel"] * 27


def test_raw_channels_keep_their_own_scales():
    b = Builder((1, 32, 60))
    b.conv("x", 32, 40, 3)
    scales = np.float32(10.0 ** np.linspace(-4, 4, 32))[:, None]
    b.constants["c0"] /= scales
    plain = b.inputs
    b.inputs = lambda count: {"x": plain(count)["x"] * scales}
    assert forms(b.convert()) == ["per sample"]
