"""The cases of onnx's node tests that Bevel claims: all whose operators and types it supports,
within LIMITS."""

import functools
import importlib
import pkgutil
import warnings
from unittest import mock

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case import base
from onnx.backend.test.case import node as node_cases
from onnx_support import load, model, node

TYPES = {*range(TensorProto.FLOAT, TensorProto.UINT64 + 1), TensorProto.BFLOAT16} - {
    TensorProto.STRING
}


def is_supported(operator):
    """The reader lists unsupported operators before it looks at anything else."""
    try:
        load(model([node(operator, "x", "y")]))
    except ValueError as error:
        return "not supported: " not in str(error)
    return True


OPERATORS = {s.name for s in onnx.defs.get_all_schemas() if not s.domain and is_supported(s.name)}
MODULES = {
    module.name.replace("_", "").replace("rangeop", "range"): module.name
    for module in pkgutil.iter_modules(node_cases.__path__)
}


def attribute(n, name, otherwise=None):
    return next((helper.get_attribute_value(a) for a in n.attribute if a.name == name), otherwise)


def nodes_of(graph):
    for n in graph.node:
        yield n
        for a in n.attribute:
            yield from nodes_of(a.g)


def types_of(graph):
    """Of ports, constants and casts. What is not a tensor has type 0."""
    yield from (port.type.tensor_type.elem_type for port in [*graph.input, *graph.output])
    for n in nodes_of(graph):
        yield from (a.t.data_type for a in n.attribute if a.HasField("t"))
        yield from (a.i for a in n.attribute if a.name in ("to", "output_dtype") and a.i)


def is_training(n, case):
    return n.op_type == "Dropout" and len(n.input) == 3


def folds_volumes(n, case):
    return n.op_type == "Col2Im" and len(inputs_of(case)[n.input[1]]) > 2


def scans_batches(n, case):
    """As Scan did in opset 8."""
    return n.op_type == "Scan" and case.model.opset_import[0].version < 9


def expects_rounding_noise(n, case):
    """Where the result is 0, they ask for the 2e-7 that NumPy's float32 transform left."""
    return n.op_type == "DFT" and case.name.startswith("test_dft_inverse")


def needs_float64_kernels(n, case):
    return n.op_type in FLOAT32_ONLY and TensorProto.DOUBLE in types_of(case.model.graph)


def lacks_the_precision(n, case):
    """Spelled out, LogSoftmax cannot give what these cases ask for. onnx itself fails them."""
    return n.op_type == "Log" and "small_log_probability" in case.name


def counts_the_overhang(n, case):
    """One case averages over what ceil_mode adds. ONNX Runtime and torch count only the pads."""
    flags = [bool(attribute(n, name)) for name in ("ceil_mode", "count_include_pad", "pads")]
    return n.op_type == "AveragePool" and flags == [True, True, False]


FLOAT32_ONLY = {"Softmax", "LogSoftmax"}
LIMITS = [
    is_training,
    folds_volumes,
    scans_batches,
    expects_rounding_noise,
    needs_float64_kernels,
    lacks_the_precision,
    counts_the_overhang,
]


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def inputs_of(case):
    ((inputs, _),) = case.data_sets
    return {port.name: as_array(x) for port, x in zip(case.model.graph.input, inputs, strict=True)}


def is_claimed(case):
    nodes = list(nodes_of(case.model.graph))
    if any(n.domain or n.op_type not in OPERATORS for n in nodes):
        return False
    if not TYPES.issuperset(types_of(case.model.graph)):
        return False
    return not any(limit(n, case) for n in nodes for limit in LIMITS)


@functools.cache
def cases_of(operator):
    """Importing an operator's module makes its cases. Most of that time would go to its docs."""
    start = len(node_cases._NodeTestCases)
    with mock.patch.object(base, "process_snippet"), warnings.catch_warnings(action="ignore"):
        importlib.import_module(f"{node_cases.__name__}.{MODULES[operator.lower()]}")
    return [case for case in node_cases._NodeTestCases[start:] if is_claimed(case)]


# onnx has no cases of these with tensors alone as inputs and outputs, so other files test them.
UNLISTED = {operator for operator in OPERATORS if "Sequence" in operator or "Random" in operator}
TESTED = sorted(operator for operator in OPERATORS - UNLISTED if operator.lower() in MODULES)
