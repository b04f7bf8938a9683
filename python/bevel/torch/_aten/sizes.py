"""torch's symbolic expressions as nodes, which Bevel evaluates when it plans a shape."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from bevel.torch._aten.values import ONNX_TYPES, Operation, Unsupported, Value, literal

# By the names of sympy's classes, and of torch's.
_ARITHMETIC = {
    "Add": "Add",
    "Mul": "Mul",
    "Max": "Max",
    "Min": "Min",
    "Mod": "Mod",
    "PythonMod": "Mod",
    "Pow": "Pow",
    "PowByNatural": "Pow",
    "FloatPow": "Pow",
    "IntTrueDiv": "Div",
    "FloatTrueDiv": "Div",
    "And": "And",
    "Or": "Or",
}
_FUNCTIONS = {
    "Abs": "Abs",
    "Not": "Not",
    "Identity": "Identity",
    "ToFloat": "Identity",
    "OpaqueUnaryFn_sqrt": "Sqrt",
}
_ROUNDINGS = {
    "FloorToInt": "Floor",
    "floor": "Floor",
    "CeilToInt": "Ceil",
    "ceiling": "Ceil",
    "RoundToInt": "Round",
    "TruncToInt": "Identity",  # the cast truncates
}
_COMPARISONS = {
    "Equality": "Equal",
    "StrictLessThan": "Less",
    "LessThan": "LessOrEqual",
    "StrictGreaterThan": "Greater",
    "GreaterThan": "GreaterOrEqual",
}


def _node(kind: str, *inputs: Value, **attributes: Any) -> Value:
    return Value(Operation(kind, inputs, attributes))


def _type_of(expression: Any) -> torch.dtype:
    if expression.is_Relational or (expression.is_Boolean and not expression.is_Symbol):
        return torch.bool
    return torch.int64 if expression.is_integer else torch.float64


class Sizes:
    """Each expression becomes a vector of one int64, float64 or bool."""

    def __init__(self, value_of_symbol: Callable[[Any], Value]) -> None:
        self._value_of_symbol = value_of_symbol
        self._known: dict[Any, Value] = {}

    def of(self, expression: Any, dtype: torch.dtype | None = None) -> Value:
        if expression not in self._known:
            self._known[expression] = self._spell(expression)
        if dtype in (None, _type_of(expression)):
            return self._known[expression]
        return _node("Cast", self._known[expression], to=ONNX_TYPES[dtype])

    def _spell(self, expression: Any) -> Value:
        name, dtype = type(expression).__name__, _type_of(expression)

        def operands(dtype: torch.dtype) -> list[Value]:
            return [self.of(operand, dtype) for operand in expression.args]

        if expression.is_Symbol:
            return self._value_of_symbol(expression)
        if not expression.args:
            number = {torch.bool: bool, torch.int64: int, torch.float64: float}[dtype](expression)
            return literal([number], dtype)
        if name in _ARITHMETIC:
            return reduce(lambda a, b: _node(_ARITHMETIC[name], a, b), operands(dtype))
        if name in _FUNCTIONS:
            return _node(_FUNCTIONS[name], *operands(dtype))
        if name in _ROUNDINGS:
            rounded = _node(_ROUNDINGS[name], *operands(torch.float64))
            return _node("Cast", rounded, to=ONNX_TYPES[dtype])
        if name in _COMPARISONS:
            return _node(_COMPARISONS[name], *operands(torch.float64))
        if name == "Unequality":
            return _node("Not", _node("Equal", *operands(torch.float64)))
        if name in ("FloorDiv", "CleanDiv"):
            a, b = operands(torch.int64)
            return _node("Div", _node("Sub", a, _node("Mod", a, b)), b)
        raise Unsupported(f"it needs the size {expression}")
