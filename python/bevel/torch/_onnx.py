"""Export to standard ONNX, through either of torch's exporters."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from bevel.torch import _onnx_deform, _onnx_int8
from bevel.torch._linear import Int8Weights
from bevel.torch._onnx_writer import FLOAT, Value
from bevel.torch._static import QuantizedModel
from bevel.torch._static.export import exporting

_FIRST_OPSET = 19
_SPELLINGS: dict[str, Callable[..., Value]] = {
    "bevel::dcn": _onnx_deform.dcn,
    "bevel::deform_attention": _onnx_deform.deform_attention,
    "bevel::deform_conv2d": _onnx_deform.deform_conv2d,
    "bevel::int8_rows": _onnx_int8.int8_rows,
    "torchvision::deform_conv2d": _onnx_deform.torchvision_deform_conv2d,
}


def _known(size: object, axis: int) -> int:
    if not isinstance(size, int):
        raise ValueError(f"ONNX needs a fixed size in dimension {axis} of an operand, not {size}")
    return size


class _DynamoWriter:
    def __init__(self, opset: int) -> None:
        self._operators = getattr(importlib.import_module("onnxscript"), f"opset{opset}")
        self._tensor = importlib.import_module("onnxscript.ir").tensor

    def __call__(self, kind: str, *inputs: Value, **attributes: Any) -> Value:
        values = [
            self("Constant", value=self._tensor(x)) if isinstance(x, np.ndarray) else x
            for x in inputs
        ]
        return getattr(self._operators, kind)(*values, **attributes)

    def size(self, x: Value, axis: int) -> int:
        return _known(x.shape[axis], axis)

    def rank(self, x: Value) -> int:
        return len(x.shape)

    def is_float32(self, x: Value) -> bool:
        return bool(x.dtype == FLOAT)


class _ScriptWriter:
    def __init__(self, graph: Any) -> None:
        self._graph = graph

    def _value(self, x: Value) -> Value:
        if x is None:
            omitted = self._graph.op("prim::Constant")
            return omitted.setType(torch._C.OptionalType.ofTensor())
        if isinstance(x, np.ndarray):
            return self._graph.op("Constant", value_t=torch.tensor(x))
        return x

    def __call__(self, kind: str, *inputs: Value, **attributes: Any) -> Value:
        named = {f"{name}_i": value for name, value in attributes.items()}
        return self._graph.op(kind, *map(self._value, inputs), **named)

    def size(self, x: Value, axis: int) -> int:
        return _known(x.type().varyingSizes()[axis], axis)

    def rank(self, x: Value) -> int:
        return len(x.type().varyingSizes())

    def is_float32(self, x: Value) -> bool:
        return x.type().scalarType() in ("Float", None)


def _translation(spell: Callable[..., Value], opset: int) -> Callable[..., Value]:
    def translate(*arguments: Any) -> Value:
        return spell(_DynamoWriter(opset), *arguments)

    return translate


def _script_argument(value: Any, declared: Any) -> Any:
    """TorchScript passes numbers and lists as nodes too."""
    if value.node().mustBeNone():
        return None
    if "Tensor" in str(declared.type):
        return value
    parts = value.node().inputs() if value.node().kind() == "prim::ListConstruct" else None
    if parts is None:
        return value.node().t("value").tolist()
    return [part.node().t("value").item() for part in parts]


def _symbolic(spell: Callable[..., Value], operator: Any) -> Callable[..., Value]:
    def symbolic(graph: Any, *values: Any) -> Value:
        arguments = map(_script_argument, values, operator._schema.arguments)
        return spell(_ScriptWriter(graph), *arguments)

    return symbolic


def _may_saturate(model: object) -> bool:
    """The exporters hide the codes' values, so all layers are spelled for the worst."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    layers = [module for module in modules if isinstance(module, Int8Weights)]
    for layer in layers:
        layer._settle()
    rotated = (layer.codes.clone().numpy() for layer in layers if layer.terms is not None)
    return not layers or any(map(_onnx_int8.may_saturate, rotated))


def export_onnx(
    model: torch.nn.Module, args: tuple[Any, ...], f: Any = None, **options: Any
) -> Any:
    """``torch.onnx.export``, with standard nodes for deformable operators and int8 layers.

    It works with either of torch's exporters. ``opset_version`` is 19 unless a later one is given.
    A ``QuantizedModel`` always takes the newer exporter, and a later opset if it needs one.
    """
    modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
    for module in modules:
        if isinstance(module, Int8Weights):
            module._settle()
    if runners := [x._current().runner for x in modules if isinstance(x, QuantizedModel)]:
        with exporting(model, runners, options, _FIRST_OPSET) as named:
            return _export(named, args, f, options)
    return _export(model, args, f, options)


def _export(model: Any, args: tuple[Any, ...], f: Any, options: dict[str, Any]) -> Any:
    opset = options["opset_version"] = options.get("opset_version") or _FIRST_OPSET
    if opset < _FIRST_OPSET:
        raise ValueError(f"opset_version is {opset}, but DeformConv needs {_FIRST_OPSET} or later")
    layer = partial(_onnx_int8.linear_dynamic, saturates=_may_saturate(model))
    exporter: Any = torch.onnx  # which does not declare register_custom_op_symbolic
    translations = {}
    for name, spell in (_SPELLINGS | {"bevel::linear_dynamic": layer}).items():
        namespace, _, own_name = name.partition("::")
        if overloads := getattr(getattr(torch.ops, namespace), own_name, None):
            translations[overloads.default] = _translation(spell, opset)
            if not options.get("dynamo", True):
                symbolic = _symbolic(spell, overloads.default)
                exporter.register_custom_op_symbolic(name, symbolic, _FIRST_OPSET)
    if options.get("dynamo", True):
        theirs = options.get("custom_translation_table") or {}
        options["custom_translation_table"] = translations | theirs
    return torch.onnx.export(model, args, f, **options)
