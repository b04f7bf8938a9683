"""Runs a program: each step becomes a call with its constant arguments bound once."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bevel import _native, quantized
from bevel.quantized import QTensor
from bevel.quantized._tensor import checked_qtensor
from bevel.torch._static.limits import Budget, elements
from bevel.torch._static.operators import torch_operator
from bevel.torch._static.program import Grid, Program, Ref, Step, last_uses, names_in, substitute
from bevel.torch._static.signature import Signature

Values = dict[str, Any]

_PACKED = "codes", "scales", "zero_points", "bias"


class NotANumberError(ValueError, FloatingPointError):
    pass


def _holds_nan(x: Tensor) -> bool:
    if x.numel() <= 2048:  # the cheapest call, though the slowest loop
        return not torch.equal(x, x)
    try:
        _native.choose_quantization(x, "uint8", None, False, "torch")
    except ValueError:  # for an infinity too
        return bool(x.isnan().any())
    return False


def _quantizer(scale: float, zero_point: int, dtype: str) -> Callable[[Tensor], QTensor]:
    def quantize(x: Tensor) -> QTensor:
        codes = _native.quantize(x, scale, zero_point, None, "torch", dtype)
        if _holds_nan(x):  # no code stands for it, so later layers would make an answer of it
            raise NotANumberError("the input of an int8 layer holds a NaN")
        return codes

    return quantize


def _float_conv(
    x: Tensor, weight: Tensor, residual: Tensor | None = None, **options: Any
) -> Tensor:
    y = (functional.conv1d if weight.dim() == 3 else functional.conv2d)(x, weight, **options)
    return y if residual is None else y.add_(residual)


def _on_codes(function: Callable[..., Any], x: QTensor, /, **options: Any) -> Any:
    """An operator that only moves elements, or reads a size."""
    y = function(x.values, **options)
    if isinstance(y, Tensor):
        return checked_qtensor(y, x.scale, x.zero_point, None)
    if isinstance(y, list | tuple):
        return [checked_qtensor(part, x.scale, x.zero_point, None) for part in y]
    return y


def _dequantize(x: QTensor | list[QTensor]) -> Any:
    return x.dequantize() if isinstance(x, QTensor) else [part.dequantize() for part in x]


def _pack(op: str, options: dict[str, Any]) -> Callable[..., Any]:
    """The layer with a step's weights, whose arguments are taken out of ``options``."""
    # A native read of the model's own tensors would count as a write to them.
    codes, scales, zero_points, bias = (
        None if (tensor := options.pop(key)) is None else tensor.clone() for key in _PACKED
    )
    weight = QTensor(codes, scales, zero_points, 0)
    if op == "bevel.linear":
        return quantized.Linear(weight, bias).__call__  # which a partial calls faster
    window: list[Any] = [
        bias,
        *(options.pop(key) for key in ("stride", "padding", "dilation", "groups")),
    ]
    return (quantized.Conv1d if len(weight.shape) == 3 else quantized.Conv2d)(weight, *window)


def packed_constants(program: Program) -> list[Tensor]:
    layers = [step for step in program.steps if step.op in ("bevel.conv", "bevel.linear")]
    names = names_in([step.kwargs[key] for step in layers for key in _PACKED])
    return [program.constants[name] for name in dict.fromkeys(names)]


def _function(op: str, options: dict[str, Any]) -> Callable[..., Any]:
    family, _, name = op.partition(".")
    if op in ("bevel.conv", "bevel.linear"):
        return _pack(op, options)
    if op == "bevel.dequantize":
        return _dequantize
    if op == "bevel.quantize":
        return _quantizer(*map(options.pop, Grid._fields))
    if family == "bevel" and name in quantized.__all__:
        function: Callable[..., Any] = getattr(quantized, name)
        return function
    if family == "codes":
        return partial(_on_codes, torch_operator(name))
    return _float_conv if op == "float.conv" else torch_operator(op)


def _getter(tree: Any) -> Callable[[Values], Any]:
    if type(tree) is Ref:
        return itemgetter(tree.name)
    if not names_in(tree):
        return lambda _: tree
    getters = list(map(_getter, tree))
    return lambda values: [get(values) for get in getters]


def bind(step: Step, constants: dict[str, Tensor]) -> Callable[[Values], Any]:
    """A step as a function of the values so far."""
    varying = {k: v for k, v in step.kwargs.items() if set(names_in(v)) - constants.keys()}
    fixed = {
        key: substitute(value, constants.__getitem__)
        for key, value in step.kwargs.items()
        if key not in varying
    }
    function = _function(step.op, fixed)
    function = partial(function, **fixed) if fixed else function
    if step.clamp is None and len(step.args) == 1 and type(step.args[0]) is Ref:
        first = step.args[0].name
        if not varying:
            return lambda values: function(values[first])
        if len(varying) == 1:
            [(key, other)] = [(key, _getter(tree)) for key, tree in varying.items()]
            return lambda values: function(values[first], **{key: other(values)})
    args, kwargs = list(map(_getter, step.args)), [(k, _getter(v)) for k, v in varying.items()]

    def call(values: Values) -> Any:
        y = function(*[get(values) for get in args], **{key: get(values) for key, get in kwargs})
        return y if step.clamp is None else y.clamp_(*step.clamp)

    return call


class Runner:
    """Threads may share one."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.signature = Signature(program)
        self.calls = [
            (step, bind(step, program.constants), dead)
            for step, dead in zip(program.steps, last_uses(program), strict=True)
        ]
        self._trusted = -1  # inputs of up to this many elements run without a budget

    def start(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Values:
        inputs = self.signature.bind(args, kwargs)
        return self.program.constants | {name: x.detach() for name, x in inputs.items()}

    def run(self, inputs: Values) -> Any:
        """The first input is run on a budget, and so is each of twice the size."""
        size = 0
        for x in inputs.values():
            size += x.numel()
        if size <= self._trusted:
            return self.finish(self.program.constants | inputs)
        weights = elements(list(self.program.constants.values()))
        budget = Budget(min(2**28 + 4 * weights + 2**20 * size, 2**36))
        result = self.finish(self.program.constants | inputs, budget=budget)
        self._trusted = 2 * size
        return result

    def finish(
        self,
        values: Values,
        watch: Callable[[str, Any], None] | None = None,
        budget: Budget | None = None,
    ) -> Any:
        """Run every step, freeing each value after its last use, and show ``watch`` the results."""
        for step, call, dead in self.calls:
            try:
                if budget is None:
                    values[step.name] = call(values)
                else:
                    budget.spend(step, values.__getitem__)
                    values[step.name] = call(values)
                    budget.hold(step.name, values[step.name], dead)
            except (ValueError, RuntimeError, IndexError) as error:
                error.add_note(f"in {step.layer or step.name!r} ({step.op})")
                raise
            if watch is not None:
                watch(step.name, values[step.name])
            for name in dead:
                del values[name]
        result = self.program.result
        if type(result) is Ref and type(y := values[result.name]) is Tensor:
            return y.clone() if result.name in self.program.constants else y.contiguous()

        def output(name: str) -> Any:
            value = values[name]
            if name in self.program.constants:
                return value.clone()
            return value.contiguous() if isinstance(value, Tensor) else value

        return substitute(result, output, build=True)
