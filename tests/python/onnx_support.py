"""Small ONNX graphs for tests.

    nodes = [node("MatMul", "x w", "h"), node("Softmax", "h", "y", axis=-1)]
    net, (y,) = check(nodes, {"x": x}, {"w": w})  # near ONNX Runtime's, with the same bits always
    assert kinds(net) == ["Linear", "Softmax"]

Inputs have their arrays' types and ranks, with dynamic sizes. The outputs are those of the last
node, unless ``outputs`` names them.
"""

import tempfile

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

import bevel

OPSET = 23


def _names(names):
    """From a list, or from words, where "_" is one that is left out."""
    return ["" if name == "_" else name for name in names.split()] if type(names) is str else names


def node(kind, inputs, outputs, **attributes):
    """An attribute may be an array too. ``domain`` and ``name`` are the node's own."""
    for key, value in attributes.items():
        if isinstance(value, np.ndarray):
            attributes[key] = numpy_helper.from_array(value)
    return helper.make_node(kind, _names(inputs), _names(outputs), **attributes)


def declare(name, array=None, shape=None):
    """An input or an output that is like ``array``, or of any type without one."""
    if array is None:
        return helper.make_empty_tensor_value_info(name)
    array = np.asarray(array)
    return helper.make_tensor_value_info(
        name,
        helper.np_dtype_to_tensor_dtype(array.dtype),
        [None] * array.ndim if shape is None else shape,
    )


def graph(nodes, inputs=None, constants=None, outputs=None, shapes=None):
    """``shapes`` fixes or names the sizes of some inputs. ``outputs`` may be a dict of examples."""
    outputs = _names(outputs or [name for name in nodes[-1].output if name])
    return helper.make_graph(
        nodes,
        "test",
        [declare(name, x, (shapes or {}).get(name)) for name, x in (inputs or {}).items()],
        [declare(name, outputs[name] if type(outputs) is dict else None) for name in outputs],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in (constants or {}).items()],
    )


def model(nodes, inputs=None, constants=None, outputs=None, shapes=None, opset=OPSET, functions=()):
    domains = sorted({n.domain for n in [*nodes, *functions]} - {""})
    return helper.make_model(
        graph(nodes, inputs, constants, outputs, shapes),
        opset_imports=[
            helper.make_opsetid("", opset),
            *(helper.make_opsetid(d, 1) for d in domains),
        ],
        functions=functions,
        ir_version=10,
    )


def load(proto, **options):
    """A bevel.Network, from a model or its bytes."""
    with tempfile.NamedTemporaryFile(suffix="-model.onnx", buffering=0) as file:
        file.write(proto if type(proto) is bytes else proto.SerializeToString())
        return bevel.Network(file.name, **options)


def kinds(net):
    """Of its nodes after fusion."""
    return [n.kind for n in net.nodes]


def _arrays(inputs):
    return {name: np.asarray(x) for name, x in (inputs or {}).items()}


def run(net, inputs=None):
    """The outputs, as a list."""
    return list(net.run(_arrays(inputs)).values())


def run_ort(proto, inputs=None):
    """Likewise from ONNX Runtime, without its own fusions."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return session.run(None, _arrays(inputs))


def assert_same_bits(got, expected):
    """For two lists of arrays. One NaN is as good as another."""
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)
        if a.dtype.kind == "f":
            np.testing.assert_array_equal(np.signbit(a[a == 0]), np.signbit(b[b == 0]))


def assert_close(got, expected, rtol=1e-5, atol=1e-5):
    """For two lists of arrays. Integers and booleans must be equal."""
    for a, b in zip(got, expected, strict=True):
        if a.dtype.kind in "iub":
            np.testing.assert_array_equal(a, b, strict=True)
        else:
            np.testing.assert_allclose(a, b, rtol=rtol, atol=atol, strict=True)


def run_everywhere(proto, inputs=None, **options):
    """The network and its outputs, which have the same bits on each tier and with any threads.

    The network is opened anew for each tier, since folding runs kernels too.
    """
    before = bevel.info()
    net = load(proto, **options)
    outputs = run(net, inputs)
    try:
        for tier in before["available_isas"]:
            bevel.set_isa(tier)
            again = load(proto, **options)
            for threads in (1, 3):
                bevel.set_num_threads(threads)
                assert_same_bits(run(again, inputs), outputs)
    finally:
        bevel.set_isa(before["isa"])
        bevel.set_num_threads(before["threads"])
    return net, outputs


def check(nodes, inputs=None, constants=None, outputs=None, *, rtol=1e-5, atol=1e-5, **more):
    """As run_everywhere, and compares with ONNX Runtime. ``more`` is for ``model``."""
    proto = model(nodes, inputs, constants, outputs, **more)
    net, got = run_everywhere(proto, inputs)
    assert_close(got, run_ort(proto, inputs), rtol, atol)
    return net, got
