"""Reading ONNX files."""

import numpy as np
from onnx_support import check, kinds, node


def test_runs_a_graph_with_weights():
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(2, 500, 3)).astype("f"), rng.normal(size=(500, 700)).astype("f")
    nodes = [
        node("Transpose", "x", "t", perm=[1, 0, 2]),
        node("Flatten", "t", "f"),
        node("Concat", "f w", "y", axis=1),
    ]
    net, _ = check(nodes, {"x": x}, {"w": w}, shapes={"x": ["batch", 500, None]})
    assert net.inputs == (("x", "float32", ("batch", 500, None)),)
    assert kinds(net) == ["Transpose", "Flatten", "Concat"]
