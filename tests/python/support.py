"""Oracles and awkward arrays that several test files share."""

import pickle

import numpy as np
import onnx
import onnxruntime
from processes import python_output


def run_onnx(operator, inputs, output_types, **attributes):
    """One operator on ONNX Runtime. An input of None is left out."""
    helper = onnx.helper
    names = ["" if value is None else f"in{i}" for i, value in enumerate(inputs)]
    feed = {name: np.asarray(value) for name, value in zip(names, inputs, strict=True) if name}
    outputs = {f"out{i}": dtype for i, dtype in enumerate(output_types)}

    def describe(name, dtype):
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None
        )

    graph = helper.make_graph(
        [helper.make_node(operator, names, list(outputs), **attributes)],
        operator,
        [describe(name, value.dtype) for name, value in feed.items()],
        [describe(name, dtype) for name, dtype in outputs.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def onnx_node_cases(*operators):
    """ONNX's own tests of these. collect_testcases would build every operator's, and only once."""
    source = f"""
import importlib, pickle, onnx.backend.test.case.node as node
for node._TargetOpType in {operators}:
    importlib.import_module(f"{{node.__name__}}.{{node._TargetOpType.lower()}}")
print(pickle.dumps(node._NodeTestCases).hex())
"""
    return pickle.loads(bytes.fromhex(python_output(source)))


def _unaligned(array):
    memory = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    memory[...] = array
    return memory


def _read_only(array):
    copy = array.copy()
    copy.flags.writeable = False
    return copy


def _record_field(array):
    records = np.zeros(array.shape, [("pad", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


LAYOUTS = {
    "fortran": np.asfortranarray,
    "every other": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "unaligned": _unaligned,
    "read-only": _read_only,
    "byte-swapped": lambda array: array.astype(array.dtype.newbyteorder()),
    "record field": _record_field,
}
"""Each gives the same values in other memory."""
