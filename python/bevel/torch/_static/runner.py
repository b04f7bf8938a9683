"""Runs a program: each step becomes a call with its constant arguments bound once."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bevel import quantized
from bevel.quantized import QTensor
from bevel.quantized._tensor import checked_qtensor
from bevel.torch._static.program import Program, Ref, Step, last_uses, names_in, substitute
from bevel.torch._static.signature import Signature

Values = dict[str, Any]

_ON_SIZES = {
    "operator": (
        operator,
        "getitem add sub mul truediv floordiv mod pow neg pos eq ne lt le gt ge and_ or_",
    ),
    "math": (math, "ceil floor trunc"),
    "torch": (torch, "sym_float sym_int sym_ite sym_max sym_min sym_not sym_sum"),
}


def torch_operator(op: str) -> Callable[..., Any]:
    """An operator of the dispatcher, or a function that graphs apply to sizes."""
    match op.split("."):
        case [namespace, name, overload]:
            packet = getattr(getattr(torch.ops, namespace), name, None)
            found = getattr(packet, overload, None)
            if isinstance(found, torch._ops.OpOverload):
                return found
        case [module, name] if module in _ON_SIZES and name in _ON_SIZES[module][1].split():
            function: Callable[..., Any] = getattr(_ON_SIZES[module][0], name)
            return function
        case ["builtins", "round"]:
            return round
    raise LookupError(f"there is no operator {op}: import the package that defines it")


def _float_conv(
    x: Tensor, weight: Tensor, residual: Tensor | None = None, **options: Any
) -> Tensor:
    y = (functional.conv1d if weight.dim() == 3 else functional.conv2d)(x, weight, **options)
    return y if residual is None else y.add_(residual)


def _on_codes(function: Callable[..., Any], x: QTensor, /, **options: Any) -> Any:
    """An operator that only moves elements, or reads a size."""

    def wrap(y: Any) -> Any:
        return checked_qtensor(y, x.scale, x.zero_point, None) if isinstance(y, Tensor) else y

    y = function(x.values, **options)
    return list(map(wrap, y)) if isinstance(y, list | tuple) else wrap(y)


def _dequantize(x: QTensor | list[QTensor]) -> Any:
    return x.dequantize() if isinstance(x, QTensor) else [part.dequantize() for part in x]


def _pack(op: str, options: dict[str, Any]) -> Callable[..., Any]:
    """The layer with a step's weights, whose arguments are taken out of ``options``."""
    weight = QTensor(options.pop("codes"), options.pop("scales"), options.pop("zero_points"), 0)
    if op == "bevel.linear":
        return quantized.Linear(weight, options.pop("bias"))
    window = [options.pop(key) for key in ("bias", "stride", "padding", "dilation", "groups")]
    return (quantized.Conv1d if len(weight.shape) == 3 else quantized.Conv2d)(weight, *window)


def _function(op: str, options: dict[str, Any]) -> Callable[..., Any]:
    family, _, name = op.partition(".")
    if op in ("bevel.conv", "bevel.linear"):
        return _pack(op, options)
    if op == "bevel.dequantize":
        return _dequantize
    if family == "bevel" and name.islower() and name[0] != "_" and hasattr(quantized, name):
        function: Callable[..., Any] = getattr(quantized, name)
        return function
    if family == "codes":
        return partial(_on_codes, torch_operator(name))
    return _float_conv if op == "float.conv" else torch_operator(op)


def bind(step: Step, constants: dict[str, Tensor]) -> Callable[[Values], Any]:
    """A step as a function of the values so far."""
    varying = {k: v for k, v in step.kwargs.items() if set(names_in(v)) - constants.keys()}
    fixed = {
        key: substitute(value, constants.__getitem__)
        for key, value in step.kwargs.items()
        if key not in varying
    }
    function = _function(step.op, fixed)
    function = partial(function, **fixed)
    if step.clamp is None and len(step.args) == 1 and type(step.args[0]) is Ref:
        first = step.args[0].name
        if not varying:
            return lambda values: function(values[first])
        if varying.keys() == {"residual"}:
            residual = varying["residual"].name
            return lambda values: function(values[first], residual=values[residual])

    def call(values: Values) -> Any:
        args, kwargs = substitute((step.args, varying), values.__getitem__)
        y = function(*args, **kwargs)
        return y if step.clamp is None else y.clamp_(*step.clamp)

    return call


class Runner:
    """Threads may share one."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._signature = Signature(program)
        self.calls = [
            (step, bind(step, program.constants), dead)
            for step, dead in zip(program.steps, last_uses(program), strict=True)
        ]

    def start(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Values:
        return self.program.constants | self._signature.bind(args, kwargs)

    def finish(self, values: Values, watch: Callable[[str, Any], None] | None = None) -> Any:
        """Run every step, freeing each value after its last use, and show ``watch`` the results."""
        for step, call, dead in self.calls:
            try:
                values[step.name] = call(values)
            except (ValueError, RuntimeError, IndexError) as error:
                error.add_note(f"in {step.layer or step.name!r} ({step.op})")
                raise
            if watch is not None:
                watch(step.name, values[step.name])
            for name in dead:
                del values[name]

        def output(name: str) -> Any:
            value = values[name]
            if name in self.program.constants:
                return value.clone()
            return value.contiguous() if isinstance(value, Tensor) else value

        return substitute(self.program.result, output, build=True)
