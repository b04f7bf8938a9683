"""Builds small ONNX models and runs them on the ONNX peers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bench.harness import Prepared, Values


def build_model(
    nodes: Sequence[Any],
    inputs: Mapping[str, Values],
    constants: Mapping[str, Any],
    output_type: Any,
) -> bytes:
    """A model whose output is called ``y``."""
    from onnx import helper, numpy_helper

    def describe(name: str, dtype: Any, shape: Sequence[int] | None) -> Any:
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
        )

    graph = helper.make_graph(
        nodes,
        "case",
        [describe(name, array.dtype, array.shape) for name, array in inputs.items()],
        [describe("y", output_type, None)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 19), helper.make_opsetid("com.microsoft", 1)]
    return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString())


def onnxruntime_session(model: bytes, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def on_onnxruntime(model: bytes, inputs: Mapping[str, Values], threads: int) -> Prepared:
    session = onnxruntime_session(model, threads)
    # The compiled session itself, without the checks of its Python wrapper.
    names = [output.name for output in session.get_outputs()]
    return Prepared(lambda: session._sess.run(names, inputs, None)[0])


def openvino_graph(model: bytes) -> Any:
    import openvino

    graph = openvino.Core().read_model(model)
    for node in graph.get_ops():  # its importer leaves the border rule that ONNX does not have
        if node.get_type_name() == "DeformableConvolution":
            node.set_attribute("bilinear_interpolation_pad", True)
    return graph


def openvino_request(graph: Any, threads: int) -> Any:
    """For a graph, or the path of one."""
    import openvino

    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
    }
    return openvino.Core().compile_model(graph, "CPU", settings).create_infer_request()


def on_openvino(model: bytes, inputs: Mapping[str, Values], threads: int) -> Prepared:
    request = openvino_request(openvino_graph(model), threads)
    return Prepared(lambda: request.infer(dict(inputs), share_inputs=True, share_outputs=True)[0])
