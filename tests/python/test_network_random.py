"""Random graphs against ONNX Runtime. Values are shared, viewed and kept as outputs at random,
which is where fusing and working in place could go wrong."""

import numpy as np
import pytest
from onnx_support import assert_same_bits, load, model, node, run, run_ort


class Graph:
    """Values are [N, C, H, W] with H = W, and stay near 1."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.constants = [], {}
        self.values = [("x", self.pick(3, 8, 16, 32), self.pick(4, 8))]
        self.x = self.normal(2, *self.values[0][1:], self.values[0][2])

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def add(self, kind, *inputs, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(node(kind, names, [name := f"v{len(self.nodes)}"], **attributes))
        return name

    def constant(self, array):
        self.constants[name := f"c{len(self.constants)}"] = np.asarray(array)
        return name

    def conv(self, x, channels, side):
        kernel, outputs = self.pick(1, 1, 3, 3, 5), self.pick(channels, channels, 8, 16, 32)
        groups = self.pick(1, 1, channels) if outputs == channels else 1
        depth = channels // groups
        weights = self.normal(outputs, depth, kernel, kernel) / np.float32(kernel * depth**0.5)
        bias = self.pick([], [self.normal(outputs)])
        return (
            self.add("Conv", x, weights, *bias, group=groups, pads=[kernel // 2] * 4),
            outputs,
            side,
        )

    def linear(self, x, channels, side):
        outputs = self.pick(channels, 16, 32)
        rows = self.add("Transpose", x, perm=[0, 2, 3, 1])
        y = self.add("MatMul", rows, self.normal(channels, outputs) / np.float32(channels**0.5))
        if self.pick(True, False):
            y = self.add(self.pick("Add", "Mul"), y, self.normal(outputs))
        return self.add("Transpose", y, perm=[0, 3, 1, 2]), outputs, side

    def activation(self, x, *sizes):
        y = self.add(self.pick("Relu", "Relu", "Sigmoid", "Tanh", "HardSwish", "Gelu", "Neg"), x)
        return self.pick(y, y, self.add("Mul", x, self.add("Sigmoid", x))), *sizes

    def binary(self, x, *sizes):
        other = self.pick(*(name for name, *others in self.values if tuple(others) == sizes))
        other = self.pick(other, other, self.normal(sizes[0], 1, 1), self.normal(sizes[1]))
        kind = self.pick("Add", "Add", "Add", "Sub", "Max", "Mul")
        y = self.add(kind, *self.pick((x, other), (other, x)))
        return self.add("Tanh", y) if kind == "Mul" else y, *sizes

    def view(self, x, channels, side):
        return self.pick(
            lambda: (self.add("Transpose", x, perm=[0, 1, 3, 2]), channels, side),
            lambda: (self.add("Slice", x, [-1], [-99], [self.pick(1, 2, 3)], [-1]), channels, side),
            lambda: (self.add("Slice", x, [channels // 2], [999], [1]), (channels + 1) // 2, side),
            lambda: (self.add("Identity", x), channels, side),
        )()

    def norm(self, x, channels, side):
        terms = 1 + self.rng.random((4, channels), np.float32)
        return (
            self.pick(
                lambda: self.add("BatchNormalization", x, *terms),
                lambda: self.add("InstanceNormalization", x, *terms[:2], epsilon=0.1),
                lambda: self.add("LayerNormalization", x, self.normal(side), epsilon=0.1),
                lambda: self.add("Softmax", x, axis=self.pick(1, 2, 3)),
                lambda: self.add("Mul", x, self.add("Sigmoid", self.add("GlobalAveragePool", x))),
                lambda: self.add("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4),
            )(),
            channels,
            side,
        )

    def attention(self, x, channels, side):
        k, v = (self.pick(*(n for n, *s in self.values if s == [channels, side])) for _ in "kv")
        scores = self.add(
            "MatMul", self.add("Tanh", x), self.add("Transpose", k, perm=[0, 1, 3, 2])
        )
        weights = self.add(
            "Softmax", self.add("Mul", scores, np.float32(0.2)), axis=self.pick(-1, -1, 2)
        )
        self.values.append((weights, channels, side))
        return self.add("MatMul", weights, v), channels, side

    def concat(self, x, channels, side):
        other, more, _ = self.pick(*self.values)
        return self.add("Concat", x, other, axis=1), channels + more, side

    def grow(self):
        makers = [self.conv, self.activation, self.binary] * 2
        maker = self.pick(*makers, self.linear, self.view, self.norm, self.attention, self.concat)
        self.values.append(maker(*self.pick(self.values[-1], self.pick(*self.values[-4:]))))


def check_graph(seed):
    graph = Graph(seed)
    for _ in range(14):
        graph.grow()
    names = [name for name, *_ in graph.values[1:]]
    outputs = list(dict.fromkeys([names[-1], *graph.rng.choice(names, seed % 3).tolist()]))
    inputs = {"x": graph.x}
    made = model(graph.nodes, inputs, graph.constants, dict.fromkeys(outputs, graph.x))
    net = load(made)
    results = run(net, inputs)
    for ours, theirs in zip(results, run_ort(made, inputs), strict=True):
        tolerance = 2e-4 * max(1, np.abs(theirs).max())
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, err_msg=f"seed {seed}")
    assert_same_bits(run(net, inputs), results)
    assert_same_bits(run(net, {"x": graph.x[1:]}), [y[1:] for y in results])


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_random_graphs_agree_with_onnx_runtime_and_alone_with_their_batch(first):
    for seed in range(first, first + 100):
        check_graph(seed)
