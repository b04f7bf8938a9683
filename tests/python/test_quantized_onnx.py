"""The quantized operators against ONNX Runtime, and the cases that ship with the onnx package."""

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_array_equal
from onnx import helper, numpy_helper
from quantized_oracles import DTYPES, assert_codes, draw, parameters
from support import onnx_node_cases

from bevel import quantized as q
from bevel.quantized import QTensor


def on_onnxruntime(operator, inputs, domain="com.microsoft", **attributes):
    """A QTensor stands for three inputs, and a pair of parameters for two."""
    arrays, dtype = [], next(item.dtype for item in inputs if isinstance(item, QTensor))
    for item in inputs:
        if isinstance(item, QTensor):
            arrays.append(np.ascontiguousarray(item.values))
            item = item.scale, item.zero_point
        arrays += [np.array(item[0], np.float32), np.array(item[1], dtype)]
    names = [f"in{i}" for i in range(len(arrays))]
    graph = helper.make_graph(
        [helper.make_node(operator, names, ["y"], domain=domain, **attributes)],
        operator,
        [],
        [
            helper.make_tensor_value_info(
                "y", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None
            )
        ],
        list(map(numpy_helper.from_array, arrays, names)),
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(domain, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {})[0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", range(3))
def test_within_a_step_of_onnxruntime(dtype, seed):
    """It divides by the scale, and folds scales together, so it breaks some ties the other way."""
    random = np.random.default_rng(seed)
    x, gate = draw(random, (2, 20, 9, 11), dtype), draw(random, (2, 20, 1, 1), dtype)
    to, own = parameters(random, dtype), (x.scale, x.zero_point)
    unit = 1 / 256, np.iinfo(dtype).min
    for ours, operator, inputs, attributes in [
        (q.add(x, gate, *to), "QLinearAdd", [x, gate, to], {}),
        (q.mul(x, gate, *to), "QLinearMul", [x, gate, to], {}),
        (q.sigmoid(x, *unit), "QLinearSigmoid", [x, unit], {}),
        (q.leaky_relu(x, *to, 0.2), "QLinearLeakyRelu", [x, to], {"alpha": 0.2}),
        (q.cat([x, x], 1, *to), "QLinearConcat", [to, x, x], {"axis": 1}),
        (q.adaptive_avg_pool2d(x, 1), "QLinearGlobalAveragePool", [x, own], {"channels_last": 0}),
        (
            q.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            "QLinearAveragePool",
            [x, own],
            {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4},
        ),
        (q.softmax(x, -1, *unit), "QLinearSoftmax", [x, unit], {"axis": -1, "opset": 13}),
    ]:
        assert_codes(ours, on_onnxruntime(operator, inputs, **attributes), within=1)


@pytest.fixture(scope="module")
def cases():
    """By name: a case's inputs, attributes and outputs."""

    def arrays(values):
        return [
            numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v)
            for v in values
        ]

    return {
        case.name.removeprefix("test_"): (
            arrays(case.data_sets[0][0]),
            {a.name: helper.get_attribute_value(a) for a in case.model.graph.node[0].attribute},
            arrays(case.data_sets[0][1]),
        )
        for case in onnx_node_cases("QuantizeLinear", "DequantizeLinear", "MaxPool", "TopK")
    }


def packed_bytes(codes):
    return np.frombuffer(numpy_helper.from_array(codes).raw_data, np.uint8)


@pytest.mark.parametrize("suffix", ["", "_axis", "_uint4", "_int4", "_uint2", "_int2"])
def test_packed_cases(tier, cases, suffix):
    (x, scale, zero_point), attributes, (codes,) = cases[f"quantizelinear{suffix}"]
    grid = scale, zero_point.astype(np.int32)
    axis = attributes.get("axis", 1) if scale.size > 1 else None
    assert_array_equal(
        q.quantize_packed(x, *grid, codes.dtype, axis, "onnx").values, packed_bytes(codes)
    )

    (codes, scale, zero_point), attributes, (y,) = cases[f"dequantizelinear{suffix}"]
    grid = scale, zero_point.astype(np.int32), attributes.get("axis", 1) if scale.size > 1 else None
    assert_array_equal(
        q.PackedTensor(packed_bytes(codes), codes.shape, codes.dtype, *grid).dequantize(), y
    )


def test_max_pool_cases(tier, cases):
    """Those whose values are codes already, and whose padding is even."""
    ran = []
    for name, ((x, *_), attributes, (y, *_)) in cases.items():
        pads = attributes.get("pads", [0])
        if (
            name.startswith("maxpool")
            and "auto_pad" not in attributes
            and (x == x.astype(np.uint8)).all()
            and len(set(pads)) == 1
        ):
            pool = getattr(q, f"max_pool{x.ndim - 2}d")
            window = (
                attributes["kernel_shape"],
                attributes.get("strides", 1),
                pads[0],
                attributes.get("dilations", 1),
            )
            result = pool(
                QTensor(x.astype(np.uint8), 1.0, 0), *window, attributes.get("ceil_mode", 0)
            )
            assert_array_equal(result.values, y, err_msg=name)
            ran.append(name)
    assert {"maxpool_2d_uint8", "maxpool_2d_ceil", "maxpool_3d_dilations"} <= set(ran)


def test_top_k_cases(tier, cases):
    names = [name for name in cases if name.startswith("top_k")]
    assert "top_k_same_values_2d" in names
    for name in names:
        (x, k), attributes, (values, indices) = cases[name]
        options = attributes.get("axis", -1), attributes.get("largest", 1)
        top, places = q.topk(QTensor(x.astype(np.int8), 1.0, 0), k.item(), *options)
        assert_array_equal(top.values, values, err_msg=name)
        assert_array_equal(places, indices, err_msg=name)
