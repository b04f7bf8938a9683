"""Operators that the ONNX reader rewrites: those of older opsets, and ONNX Runtime's own."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto
from onnx_support import (
    assert_close,
    assert_same_bits,
    check,
    graph,
    kinds,
    load,
    model,
    node,
    run,
    run_everywhere,
    run_ort,
)


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("f")


def ms(kind, inputs, outputs="y", **attributes):
    return node(kind, inputs, outputs, domain="com.microsoft", **attributes)


X = floats(2, 6, 1, 5)

# ---- Older opsets ----

REDUCTIONS = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare"]
OLD = [
    *((17, node(f"Reduce{name}", "x", "y", axes=[1, -1], keepdims=0)) for name in REDUCTIONS),
    (11, node("ReduceSum", "x", "y", axes=[0])),
    (11, node("ReduceMean", "x", "y")),
    (12, node("Softmax", "x", "y")),
    (11, node("Softmax", "x", "y", axis=3)),
    (11, node("Softmax", "x", "y", axis=-1)),
    (11, node("LogSoftmax", "x", "y", axis=-3)),
    (11, node("Split", "x", "y z", axis=1, split=[2, 4])),
    (13, node("Split", "x", "y z", axis=1)),
    (11, node("Squeeze", "x", "y", axes=[2])),
    (12, node("Unsqueeze", "x", "y", axes=[0, -1])),
    (11, node("Dropout", "x", "y", ratio=0.3)),
    (13, node("Dropout", "x", "y mask")),
    (9, node("Clip", "x", "y", max=0.5)),
    (9, node("Pad", "x", "y", pads=[0, 0, 1, 2, 0, 0, 0, 1], value=3.0)),
    (9, node("Slice", "x", "y", starts=[1], ends=[-1], axes=[3])),
    (9, node("TopK", "x", "y where", k=2)),
]


@pytest.mark.parametrize(("opset", "n"), OLD, ids=lambda x: getattr(x, "op_type", x))
def test_upgrades_attributes(opset, n):
    check([n], {"x": abs(X)}, opset=opset)


@pytest.mark.parametrize(
    "mode", [{}, {"mode": "bilinear"}, {"mode": "bicubic"}, {"mode": "nearest"}]
)
def test_upgrades_grid_sample(mode):
    inputs = {"x": floats(2, 3, 4, 5), "grid": floats(2, 3, 3, 2)}
    check([node("GridSample", "x grid", "y", **mode)], inputs, opset=16)


def test_upgrades_roi_align():
    constants = {"rois": np.float32([[0.5, 1, 4, 3.5]]), "batch": [1]}
    n = node("RoiAlign", "x rois batch", "y", output_height=2, output_width=2)
    check([n], {"x": floats(2, 3, 6, 6)}, constants, opset=11)


@pytest.mark.parametrize("coordinates", ["asymmetric", "tf_half_pixel_for_nn"])
def test_takes_the_empty_inputs_of_an_old_resize(coordinates):
    n = node("Resize", "x none none sizes", "y", coordinate_transformation_mode=coordinates)
    check([n], {"x": X}, {"none": np.float32([]), "sizes": [2, 6, 3, 7]}, opset=11)


def test_refuses_an_old_form_that_it_would_misread():
    with pytest.raises(ValueError, match=r"Resize 'y': its form in opset 10 .*version_converter"):
        load(model([node("Resize", "x s", "y")], {"x": X}, {"s": np.ones(4, "f")}, opset=10))


def test_an_old_group_norm_has_a_scale_for_each_group():
    scale, bias = floats(3), floats(3, seed=1)
    n = node("GroupNormalization", "x scale bias", "y", num_groups=3)
    net = load(model([n], {"x": X}, {"scale": scale, "bias": bias}, opset=18))
    g = X.reshape(2, 3, -1)
    g = (g - g.mean(2, keepdims=True)) / np.sqrt(g.var(2, keepdims=True) + 1e-5)
    assert_close(run(net, {"x": X}), [(g * scale[:, None] + bias[:, None]).reshape(X.shape)])


# ---- Halves ----


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_file_of_halves_computes_in_float32(dtype):
    x, w = floats(3, 40).astype(dtype), floats(40, 40).astype(dtype)
    to = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)

    def nodes(to):
        return [
            node("MatMul", "x w", "h"),
            node("Cast", "h", "c", to=to),
            node("MatMul", "c w", "y"),
        ]

    net = load(model(nodes(to), {"x": x}, {"w": w}, {"y": x}))
    assert [port.dtype for port in net.inputs + net.outputs] == [x.dtype.name] * 2
    wide = {"x": x.astype("f")}
    (y,) = run(load(model(nodes(TensorProto.FLOAT), wide, {"w": w.astype("f")})), wide)
    assert_same_bits(run(net, {"x": x}), [y.astype(dtype)])


def test_in_other_files_a_cast_to_a_half_rounds():
    nodes = [node("Cast", "x", "h", to=TensorProto.FLOAT16), node("Cast", "h", "y", to=1)]
    assert_same_bits(run(load(model(nodes, {"x": X})), {"x": X}), [X.astype("e").astype("f")])


# ---- Subgraphs ----


def test_a_subgraph_sees_later_nodes_and_hides_its_own_names():
    inner = graph([node("Neg", "late", "y")])
    nested = graph([node("If", "c", "t", then_branch=inner, else_branch=inner)])
    other = graph([node("Add", "x late", "y")], constants={"late": np.float32(5)})
    nodes = [node("If", "c", "y", then_branch=nested, else_branch=other), node("Abs", "x", "late")]
    net = load(model(nodes, {"x": X, "c": True}, outputs="y"))
    assert_same_bits(run(net, {"x": X, "c": True}), [-abs(X)])
    assert_same_bits(run(net, {"x": X, "c": False}), [X + 5])
    nodes[1] = node("Abs", "y", "late")
    with pytest.raises(ValueError, match="cycle"):
        load(model(nodes, {"x": X, "c": True}, outputs="y"))
    nodes[1] = node("Abs", "t", "late")
    with pytest.raises(ValueError, match="'t' is not defined"):
        load(model(nodes, {"x": X, "c": True}, outputs="y"))


# ---- ONNX Runtime's operators ----

H = floats(2, 5, 12)
NORM = {"gamma": floats(12), "beta": floats(12, seed=1), "bias": floats(12, seed=2)}


@pytest.mark.parametrize(
    "n",
    [
        ms("Gelu", "x"),
        ms("BiasGelu", "x bias"),
        ms("FastGelu", "x"),
        ms("FastGelu", "x bias"),
        ms("QuickGelu", "x"),
        ms("QuickGelu", "x", alpha=1.0),
        ms("SkipLayerNormalization", "x skip gamma"),
        ms("SkipLayerNormalization", "x skip gamma beta bias", "y _ _ sum", epsilon=0.1),
        ms("SkipSimplifiedLayerNormalization", "x skip gamma bias", "y _ _ sum", epsilon=0.1),
        node("LayerNormalization", "x gamma beta", "y", epsilon=0.1),
        node("SimplifiedLayerNormalization", "x gamma", "y", epsilon=0.1),
    ],
    ids=lambda n: n.op_type,
)
def test_activations_and_norms(n):
    check([n], {"x": H, "skip": floats(2, 5, 12, seed=1)}, NORM, opset=12)


@pytest.mark.parametrize("flags", range(16))
def test_fused_matmul(flags):
    names = ["transA", "transB", "transBatchA", "transBatchB"]
    attributes = {name: flags >> i & 1 for i, name in enumerate(names)}
    nodes = [
        node("Transpose", "a", "t", perm=[2, 0, 3, 1]),
        ms("FusedMatMul", "t b", alpha=0.5, **attributes),
    ]
    check(nodes, {"a": floats(3, 3, 3, 3), "b": floats(3, 3, 3, 3, seed=1)})


@pytest.mark.parametrize(
    "inputs", ["ids _ words places _ gamma beta", "ids parts words places kinds gamma beta mask at"]
)
def test_embed_layer_norm(inputs):
    ids = np.int32([[3, 1, 4, 1], [5, 0, 2, 6]])
    mask = np.int32([[1, 1, 1, 1], [1, 1, 0, 0]])
    tables = {"words": floats(7, 12), "places": floats(9, 12), "kinds": floats(2, 12)}
    n = ms("EmbedLayerNormalization", inputs, "y lengths sum")
    check([n], {"ids": ids, "parts": ids % 2, "mask": mask, "at": ids + 1}, tables | NORM)


MASKS = {
    "keys": np.int32([[1, 1, 1, 1, 1], [1, 0, 1, 0, 0]]),
    "ends": np.int32([5, 2]),
    "bounds": np.int32([5, 4, 0, 2]),
    "pairs": np.int32(floats(2, 5, 5) > -0.5) | np.eye(5, dtype="i"),
}


@pytest.mark.parametrize(
    ("rest", "attributes"),
    [
        *((mask, {}) for mask in MASKS),
        ("_", {"unidirectional": 1, "scale": 0.3}),
        ("keys _ scores", {"mask_filter_value": -2.0}),
        ("_", {"qkv_hidden_sizes": [9, 9, 18]}),
    ],
)
def test_attention(rest, attributes):
    n = ms("Attention", f"x w b {rest}", num_heads=3, **attributes)
    constants = {"w": floats(12, 36) / 3, "b": floats(36), "scores": floats(1, 3, 5, 5)}
    check([n], {"x": H, **MASKS}, constants)


def test_attention_skips_padding_from_its_projections_on():
    n = ms("Attention", "x w b ends", num_heads=3)
    inputs = {"x": H, "ends": MASKS["ends"]}
    proto = model([n], inputs, {"w": floats(12, 36) / 3, "b": floats(36)})
    (expected,) = run_ort(proto, inputs)
    expected[1, 2:] = 0
    assert_close(run(load(proto, skip_padding=True), inputs), [expected])


def test_attention_with_a_cache():
    n = ms("Attention", "x w b mask past", "y present", num_heads=3, unidirectional=1)
    inputs = {"x": H, "mask": np.int32([[1] * 7, [1, 0] + [1] * 5]), "past": floats(2, 2, 3, 2, 4)}
    check([n], inputs, {"w": floats(12, 36) / 3, "b": floats(36)})


@pytest.mark.parametrize(
    ("rest", "outputs"),
    [("b keys", "y"), ("_ ends scores", "y"), ("b _ _ past past", "y new_k new_v")],
)
def test_multi_head_attention(rest, outputs):
    nodes = [
        node("MatMul", "x w", "q"),
        ms("MultiHeadAttention", f"q k v {rest}", outputs, num_heads=3),
    ]
    inputs = {"x": floats(2, 3, 8), "k": H, "v": -H, "past": floats(2, 3, 2, 4), **MASKS}
    check(nodes, inputs, {"w": floats(8, 12) / 3, "b": floats(36), "scores": floats(2, 3, 3, 5)})


def test_names_what_it_lacks_of_an_operator():
    for n, words in [
        (ms("Attention", "x x", num_heads=3, do_rotary=1), "Attention 'y': do_rotary"),
        (ms("SkipLayerNormalization", "x x x", "z y"), "its output 'y' is not supported"),
        (ms("BiasGelu", "x"), "BiasGelu 'y': its input 1 is missing"),
        (ms("FusedGemm", "x x", activation="ScaledTanh"), "ScaledTanh 'y': .*not supported"),
    ]:
        with pytest.raises(ValueError, match=words):
            load(model([n], {"x": H}, outputs="y"))


def test_runs_a_file_that_onnx_runtime_has_optimized(tmp_path):
    nodes = [
        node("Conv", "x k", "a", pads=[1] * 4),
        node("Clip", "a low high", "b"),
        node("Conv", "b k", "c", pads=[1] * 4),
        node("HardSigmoid", "c", "d", alpha=0.3, beta=0.4),
        node("Conv", "d k", "e", pads=[1] * 4),
        node("LeakyRelu", "e", "f", alpha=0.2),
        node("Flatten", "f", "g"),
        node("Gemm", "g w bias", "h"),
        node("LeakyRelu", "h", "i", alpha=0.3),
        node("Sigmoid", "i", "j"),
        node("Mul", "i j", "l"),
        node("Transpose", "l", "m", perm=[1, 0]),
        node("MatMul", "m l", "n"),
        node("Mul", "n high", "y"),
    ]
    inputs = {"x": floats(2, 3, 4, 4)}
    constants = {"k": floats(3, 3, 3, 3) / 4, "w": floats(48, 12) / 4, "bias": NORM["bias"]}
    constants |= {"low": np.float32(-0.5), "high": np.float32(0.75)}
    plain = model(nodes, inputs, constants, opset=17)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(plain.SerializeToString(), options)
    optimized = onnx.load(options.optimized_model_filepath)
    own = {n.op_type for n in optimized.graph.node if n.domain}
    assert own >= {"FusedConv", "FusedGemm", "FusedMatMul", "QuickGelu"}
    net, outputs = run_everywhere(optimized, inputs)
    assert_close(outputs, run_ort(plain, inputs))
    assert len(kinds(net)) <= len(kinds(load(plain)))
