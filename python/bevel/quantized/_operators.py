"""Elementwise operators and concatenation.

``scale`` and ``zero_point`` are those of the result. Where they are optional, it keeps the input's.
The result has the type of the first input, or of ``out``, and is channels-last if the input is.
"""

from collections.abc import Iterable
from math import inf

from bevel import _native
from bevel._arrays import Array, DType
from bevel.quantized._tensor import QTensor

(  # bevel_function in quantized_operators.h
    _IDENTITY,
    _ADD,
    _MUL,
    _CLAMP,
    _THRESHOLD,
    _LEAKY_RELU,
    _ELU,
    _HARDSIGMOID,
    _HARDSWISH,
    _SIGMOID,
    _SILU,
    _TANH,
    _GELU,
    _GELU_TANH,
) = range(14)

_activate = _native.quantized_activation


def add(
    a: QTensor,
    b: QTensor | float,
    scale: float,
    zero_point: int,
    relu: bool = False,
    *,
    out: Array | None = None,
) -> QTensor:
    """``a + b``, where ``b`` is a number or broadcasts with ``a``."""
    return _native.quantized_arithmetic(_ADD, a, b, (scale, zero_point), relu, out)


def mul(
    a: QTensor,
    b: QTensor | float,
    scale: float,
    zero_point: int,
    relu: bool = False,
    *,
    out: Array | None = None,
) -> QTensor:
    """``a * b``, where ``b`` is a number or broadcasts with ``a``."""
    return _native.quantized_arithmetic(_MUL, a, b, (scale, zero_point), relu, out)


def cat(
    tensors: Iterable[QTensor],
    dim: int = 0,
    scale: float | None = None,
    zero_point: int | None = None,
    relu: bool = False,
    *,
    out: Array | None = None,
) -> QTensor:
    """Join tensors along ``dim``, each requantized to the result's parameters."""
    return _native.quantized_cat(tuple(tensors), dim, (scale, zero_point), relu, out)


def requantize(
    x: QTensor,
    scale: float,
    zero_point: int,
    dtype: DType | None = None,
    *,
    out: Array | None = None,
) -> QTensor:
    """The same values under other parameters, and of another ``dtype`` if one is given."""
    return _activate(x, (_IDENTITY, 0.0, 0.0), (scale, zero_point), out, dtype)


def relu(
    x: QTensor,
    scale: float | None = None,
    zero_point: int | None = None,
    *,
    out: Array | None = None,
) -> QTensor:
    """``max(x, 0)``."""
    return _activate(x, (_CLAMP, 0.0, inf), (scale, zero_point), out)


def relu6(
    x: QTensor,
    scale: float | None = None,
    zero_point: int | None = None,
    *,
    out: Array | None = None,
) -> QTensor:
    """``min(max(x, 0), 6)``."""
    return _activate(x, (_CLAMP, 0.0, 6.0), (scale, zero_point), out)


def clamp(
    x: QTensor,
    min: float | None = None,
    max: float | None = None,
    scale: float | None = None,
    zero_point: int | None = None,
    *,
    out: Array | None = None,
) -> QTensor:
    """Raise the values to ``min``, then lower them to ``max``. Either may be left out."""
    low, high = -inf if min is None else min, inf if max is None else max
    return _activate(x, (_CLAMP, low, high), (scale, zero_point), out)


def threshold(
    x: QTensor,
    threshold: float,
    value: float,
    scale: float | None = None,
    zero_point: int | None = None,
    *,
    out: Array | None = None,
) -> QTensor:
    """``x`` where it is above ``threshold``, and ``value`` elsewhere."""
    return _activate(x, (_THRESHOLD, threshold, value), (scale, zero_point), out)


def leaky_relu(
    x: QTensor,
    scale: float,
    zero_point: int,
    negative_slope: float = 0.01,
    *,
    out: Array | None = None,
) -> QTensor:
    """``x``, times ``negative_slope`` where it is negative."""
    return _activate(x, (_LEAKY_RELU, negative_slope, 0.0), (scale, zero_point), out)


def prelu(
    x: QTensor, weight: Array, scale: float, zero_point: int, *, out: Array | None = None
) -> QTensor:
    """``leaky_relu`` with a float slope for each channel of ``[N, C, ...]``, or one for all."""
    return _native.quantized_prelu(x, weight, (scale, zero_point), out)


def elu(
    x: QTensor, scale: float, zero_point: int, alpha: float = 1.0, *, out: Array | None = None
) -> QTensor:
    """``x``, or ``alpha * (exp(x) - 1)`` where it is negative."""
    return _activate(x, (_ELU, alpha, 0.0), (scale, zero_point), out)


def hardsigmoid(x: QTensor, scale: float, zero_point: int, *, out: Array | None = None) -> QTensor:
    """``relu6(x + 3) / 6``."""
    return _activate(x, (_HARDSIGMOID, 0.0, 0.0), (scale, zero_point), out)


def hardswish(x: QTensor, scale: float, zero_point: int, *, out: Array | None = None) -> QTensor:
    """``x * relu6(x + 3) / 6``."""
    return _activate(x, (_HARDSWISH, 0.0, 0.0), (scale, zero_point), out)


def sigmoid(x: QTensor, scale: float, zero_point: int, *, out: Array | None = None) -> QTensor:
    """``1 / (1 + exp(-x))``."""
    return _activate(x, (_SIGMOID, 0.0, 0.0), (scale, zero_point), out)


def silu(x: QTensor, scale: float, zero_point: int, *, out: Array | None = None) -> QTensor:
    """``x * sigmoid(x)``."""
    return _activate(x, (_SILU, 0.0, 0.0), (scale, zero_point), out)


def tanh(x: QTensor, scale: float, zero_point: int, *, out: Array | None = None) -> QTensor:
    """The hyperbolic tangent."""
    return _activate(x, (_TANH, 0.0, 0.0), (scale, zero_point), out)


def gelu(
    x: QTensor,
    scale: float,
    zero_point: int,
    approximate: str = "none",
    *,
    out: Array | None = None,
) -> QTensor:
    """``x`` times the normal distribution function of ``x``, or its ``"tanh"`` approximation."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate is {approximate!r}, expected 'none' or 'tanh'")
    function = _GELU if approximate == "none" else _GELU_TANH
    return _activate(x, (function, 0.0, 0.0), (scale, zero_point), out)
