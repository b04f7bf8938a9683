"""Arithmetic, comparisons, activations and casts."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bevel.torch._aten.nodes import same
from bevel.torch._aten.values import Call, Unsupported, Value, decomposes, translates
from bevel.torch._aten.writes import DROPOUTS

_FUNCTIONS = "Abs Exp Log Neg Reciprocal Sqrt"
_FUNCTIONS_OF_FLOAT32 = "Acos Acosh Asin Asinh Atan Atanh Cosh Erf Sinh Tan"
_ACTIVATIONS = {
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "silu": "Swish",
    "hardswish": "HardSwish",
    "mish": "Mish",
}
# For numbers, and for booleans.
_BINARY = {
    "mul multiply prims.mul": ("Mul", "And"),
    "maximum aten.max.other": ("Max", "Or"),
    "minimum aten.min.other": ("Min", "And"),
    "bitwise_and __and__": ("BitwiseAnd", "And"),
    "bitwise_or __or__": ("BitwiseOr", "Or"),
    "bitwise_xor __xor__": ("BitwiseXor", "Xor"),
    "pow": ("Pow", "Pow"),
    "remainder": ("Mod", "Mod"),
}
_COMPARISONS = {
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}


def operands(t: Call, *given: Any) -> list[Value]:
    """Tensors and numbers, in the result's type."""
    return [t.constant(x, t.result.dtype) for x in given]


def _function(kind: str, t: Call, x: Value) -> Value:
    return t.node(kind, *operands(t, x))


def _activation(kind: str, t: Call, x: Value, **attributes: Any) -> Value:
    if t.result.dtype != torch.float32:
        raise Unsupported(f"it has {t.result.dtype}, and Bevel's takes torch.float32")
    return t.node(kind, *operands(t, x), **attributes)


def _rounding(kind: str, t: Call, x: Value) -> Value:
    return t.node(kind, x) if x.dtype.is_floating_point else x


def _binary(kinds: tuple[str, str], t: Call, a: Any, b: Any) -> Value:
    return t.node(kinds[t.result.dtype == torch.bool], *operands(t, a, b))


def _comparison(kind: str, t: Call, a: Value, b: Any) -> Value:
    stand_in = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}.get(type(b), b)
    dtype = torch.result_type(a.fake, b.fake if isinstance(b, Value) else stand_in)
    dtype = torch.uint8 if dtype == torch.bool else dtype
    return t.node(kind, t.cast(a, dtype), t.constant(b, dtype))


for _kind in _FUNCTIONS.split():
    translates(_kind.lower())(partial(_function, _kind))
for _kind in _FUNCTIONS_OF_FLOAT32.split():
    translates(_kind.lower())(partial(_activation, _kind))
for _kind in ("Floor", "Ceil", "Round"):
    translates(f"aten.{_kind.lower()}.default prims.{_kind.lower()}")(partial(_rounding, _kind))
for _kind in ("And", "Or", "Xor"):
    translates(f"logical_{_kind.lower()}")(partial(_binary, (_kind, _kind)))
for _name, _kind in _ACTIVATIONS.items():
    translates(_name)(partial(_activation, _kind))
for _name, _kinds in _BINARY.items():
    translates(_name)(partial(_binary, _kinds))
for _name, _kind in _COMPARISONS.items():
    translates(_name)(partial(_comparison, _kind))


@translates("ne")
def _ne(t: Call, a: Value, b: Any) -> Value:
    return t.node("Not", _comparison("Equal", t, a, b))


def scaled(t: Call, x: Any, factor: Any) -> Value:
    is_one = not isinstance(factor, Value) and same(factor, 1)
    return operands(t, x)[0] if is_one else _binary(("Mul", "And"), t, x, factor)


@translates("add prims.add")
def _add(t: Call, a: Any, b: Any, alpha: Any = 1) -> Value:
    kind = "Or" if t.result.dtype == torch.bool else "Add"
    return t.node(kind, *operands(t, a), scaled(t, b, alpha))


@translates("sub prims.sub")
def _sub(t: Call, a: Any, b: Any, alpha: Any = 1) -> Value:
    return t.node("Sub", *operands(t, a), scaled(t, b, alpha))


@translates("rsub")
def _rsub(t: Call, a: Any, b: Any, alpha: Any) -> Value:
    return _sub(t, b, a, alpha)


@translates("div true_divide")
def _div(t: Call, a: Any, b: Any, rounding: str | None = None) -> Value:
    a, b = operands(t, a, b)
    quotient = t.node("Div", a, b)
    if rounding is None or (rounding == "trunc" and not t.result.is_floating_point()):
        return quotient
    if rounding == "trunc":
        return _truncated(t, quotient)
    exact = t.node("Div", t.node("Sub", a, t.node("Mod", a, b)), b)
    if not t.result.is_floating_point():
        return exact
    return t.node("Where", t.node("Equal", b, *operands(t, 0)), quotient, t.node("Round", exact))


@translates("floor_divide")
def _floor_divide(t: Call, a: Any, b: Any) -> Value:
    return _div(t, a, b, "floor")


@translates("fmod")
def _fmod(t: Call, a: Any, b: Any) -> Value:
    return t.node("Mod", *operands(t, a, b), fmod=1)


def _truncated(t: Call, x: Value) -> Value:
    is_negative = t.node("Less", x, *operands(t, 0))
    return t.node("Where", is_negative, t.node("Ceil", x), t.node("Floor", x))


@translates("trunc")
def _trunc(t: Call, x: Value) -> Value:
    return _truncated(t, x) if x.dtype.is_floating_point else x


@translates("sign sgn")
def _sign(t: Call, x: Value) -> Value:
    """It is 0 for NaN."""
    above, below = (_comparison(kind, t, x, 0) for kind in ("Greater", "Less"))
    return x if x.dtype == torch.bool else t.node("Sub", *operands(t, above, below))


@translates("rsqrt")
def _rsqrt(t: Call, x: Value) -> Value:
    return t.node("Reciprocal", _function("Sqrt", t, x))


@translates("square")
def _square(t: Call, x: Value) -> Value:
    (x,) = operands(t, x)
    return t.node("Mul", x, x)


@translates("log1p")
def _log1p(t: Call, x: Value) -> Value:
    """Kahan's: the rounding of 1 + x cancels in log(1 + x) * x / ((1 + x) - 1)."""
    x, one = operands(t, x, 1)
    rounded = t.node("Add", x, one)
    logarithm, step = t.node("Log", rounded), t.node("Sub", rounded, one)
    corrected = t.node("Mul", logarithm, t.node("Div", x, step))
    general = t.node("Where", t.node("Equal", x, step), logarithm, corrected)
    return t.node("Where", t.node("Equal", rounded, one), x, general)


@translates("expm1")
def _expm1(t: Call, x: Value) -> Value:
    """Near 0 it is 2 sinh(x / 2) exp(x / 2), in which nothing cancels."""
    x, half, one, two = operands(t, x, 0.5, 1, 2)
    halved = t.node("Mul", x, half)
    near = t.node("Mul", t.node("Mul", _activation("Sinh", t, halved), two), t.node("Exp", halved))
    far = t.node("Sub", t.node("Exp", x), one)
    return t.node("Where", t.node("Less", t.node("Abs", x), one), near, far)


def _logarithm(scale: float, t: Call, x: Value) -> Value:
    """In float64, so that it is exact at the base's powers."""
    natural = t.node("Log", t.cast(x, torch.float64))
    return t.cast(t.node("Div", natural, t.constant(scale, torch.float64)), t.result.dtype)


translates("log2")(partial(_logarithm, 0.6931471805599453))
translates("log10")(partial(_logarithm, 2.302585092994046))


def _wave(kind: str, t: Call, x: Value) -> Value:
    """Position encodings are made in float64, where it is Taylor's series over one period."""
    if t.result.dtype != torch.float64:
        return _activation(kind, t, x)
    (period,) = operands(t, math.tau)
    turns = t.node("Round", t.node("Div", x, period))
    angle = t.node("Sub", x, t.node("Mul", turns, period))
    square, is_odd = t.node("Mul", angle, angle), kind == "Sin"
    total, *terms = operands(
        t, *((-1) ** n / math.factorial(2 * n + is_odd) for n in range(15, -1, -1))
    )
    for term in terms:
        total = t.node("Add", t.node("Mul", total, square), term)
    return t.node("Mul", total, angle) if is_odd else total


translates("sin")(partial(_wave, "Sin"))
translates("cos")(partial(_wave, "Cos"))


@translates("exp2")
def _exp2(t: Call, x: Value) -> Value:
    return t.node("Pow", *operands(t, 2, x))


@decomposes("signbit")
def _signbit(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0)


@decomposes("atan2")
def _atan2(y: Tensor, x: Tensor) -> Tensor:
    y, x = y * 1.0, x * 1.0
    diagonal = y.sign() * torch.where(x.signbit(), -1.0, 1.0)  # of 0 / 0 and of inf / inf too
    angle = torch.where(y.abs() == x.abs(), diagonal, y / x).atan()
    return torch.where(
        x.signbit(), torch.where(y.signbit(), angle - math.pi, angle + math.pi), angle
    )


@translates("logical_not bitwise_not")
def _not(t: Call, x: Value) -> Value:
    return _function("Not" if t.result.dtype == torch.bool else "BitwiseNot", t, x)


@translates("isnan")
def _isnan(t: Call, x: Value) -> Value:
    return t.node("IsNaN", x if x.dtype.is_floating_point else t.cast(x, torch.float32))


@translates("isinf")
def _isinf(t: Call, x: Value) -> Value:
    return t.node("IsInf", x if x.dtype.is_floating_point else t.cast(x, torch.float32))


@translates("aten.where.self aten.where.ScalarSelf aten.where.ScalarOther aten.where.Scalar")
def _where(t: Call, condition: Value, a: Any, b: Any) -> Value:
    return t.node("Where", t.cast(condition, torch.bool), *operands(t, a, b))


@translates("masked_fill")
def masked_fill(t: Call, x: Value, mask: Value, value: Any) -> Value:
    return _where(t, mask, value, x)


@translates("clamp clip hardtanh")
def _clamp(t: Call, x: Value, low: Any, high: Any = None) -> Value:
    (x,) = operands(t, x)
    if all(bound is None or isinstance(bound, int | float) for bound in (low, high)):
        return t.node("Clip", x, *(None if n is None else operands(t, n)[0] for n in (low, high)))
    for kinds, bound in (("Max", "Or"), low), (("Min", "And"), high):
        if bound is not None:
            x = t.node(kinds[t.result.dtype == torch.bool], x, *operands(t, bound))
    return x


@translates("clamp_min")
def _clamp_min(t: Call, x: Value, low: Any) -> Value:
    return _clamp(t, x, low, None)


@translates("clamp_max")
def _clamp_max(t: Call, x: Value, high: Any) -> Value:
    return _clamp(t, x, None, high)


@translates("relu6")
def _relu6(t: Call, x: Value) -> Value:
    return _clamp(t, x, 0, 6)


@translates("relu")
def _relu(t: Call, x: Value) -> Value:
    return t.node("Relu", x) if x.dtype == torch.float32 else _clamp(t, x, 0, None)


@translates("gelu")
def _gelu(t: Call, x: Value, approximate: str) -> Value:
    return _activation("Gelu", t, x, approximate=approximate)


@translates("leaky_relu")
def _leaky_relu(t: Call, x: Value, slope: float) -> Value:
    return _activation("LeakyRelu", t, x, alpha=float(slope))


@translates("hardsigmoid")
def _hardsigmoid(t: Call, x: Value) -> Value:
    return _activation("HardSigmoid", t, x, alpha=1 / 6, beta=0.5)


@translates("elu")
def _elu(t: Call, x: Value, alpha: float, scale: float, input_scale: float) -> Any:
    if input_scale != 1:
        return NotImplemented
    return _activation("Selu", t, x, alpha=float(alpha), gamma=float(scale))


@translates("softplus")
def _softplus(t: Call, x: Value, beta: float, threshold: float) -> Any:
    """Past 17, log(1 + exp(x)) is x in float32 anyway."""
    return _activation("Softplus", t, x) if beta == 1 and threshold >= 17 else NotImplemented


@translates("log_sigmoid")
def _log_sigmoid(t: Call, x: Value) -> Value:
    return t.node("Neg", _activation("Softplus", t, t.node("Neg", x)))


@translates("prelu")
def _prelu(t: Call, x: Value, slope: Value) -> Value:
    return t.node("PRelu", x, t.reshape(slope, [-1, *[1] * (x.ndim - 2)] if x.ndim else []))


@translates("clone contiguous alias detach lift_fresh lift_fresh_copy resolve_conj resolve_neg")
@translates("to _to_copy type_as prims.convert_element_type")
def _copy(t: Call, x: Value, *_: Any) -> Value:
    return t.cast(x, t.result.dtype)


@translates(DROPOUTS)
def _dropout(t: Call, x: Value, probability: float, is_training: bool) -> Value:
    if is_training and probability != 0:
        raise Unsupported("it is random")
    return x
