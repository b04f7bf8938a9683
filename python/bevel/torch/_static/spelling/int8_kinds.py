"""The int8 kinds, which src/network/int8 defines, mostly as QuantizeLinear and DequantizeLinear.

Weights are written as uint8. Without VNNI, ONNX Runtime's kernels for int8 weights saturate.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bevel.torch import _onnx_int8
from bevel.torch._static.spelling.float_kinds import finish_linear
from bevel.torch._static.spelling.writer import Writer, spells

_TINY = float(np.finfo(np.float32).tiny)
_WINDOW = "auto_pad", "dilations", "kernel_shape", "pads", "strides", "group", "offset_group"
_FROM_POINTS = np.linalg.pinv([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]])


def _padded(inputs: tuple[str, ...], count: int) -> tuple[str, ...]:
    return inputs + ("",) * (count - len(inputs))


def _qparams(w: Writer, scale: str, zero_point: str, dtype: Any = np.uint8) -> list[Any]:
    """Two scalars or two vectors, as ONNX wants them."""
    if any(name and name not in w.constants for name in (scale, zero_point)):
        return [scale or 1.0, zero_point]
    scales = w.constants[scale] if scale else np.float32(1)
    zero_points = w.constants[zero_point] if zero_point else np.zeros((), dtype)
    pair = np.broadcast_arrays(scales.ravel(), zero_points.ravel())
    return [x[0] if all((y == y[0]).all() for y in pair) else x for x in pair]


def _quantize(w: Writer, y: str, scale: str, zero_point: str) -> Any:
    return w.node("QuantizeLinear", y, *_qparams(w, scale, zero_point))


def _dequantize(w: Writer, codes: str, scale: str, zero_point: str) -> Any:
    return w.node("DequantizeLinear", codes, *_qparams(w, scale, zero_point, w.codes.get(codes)))


def _unsigned(w: Writer, weights: str, zero_points: str) -> list[NDArray[np.uint8]]:
    """The codes, and a zero point for each output."""
    codes = w.constants[weights]
    zeros = w.constants[zero_points].ravel() if zero_points else np.zeros(1, codes.dtype)
    flip = np.uint8(128 if codes.dtype == np.int8 else 0)
    return [x.view(np.uint8) ^ flip for x in (codes, np.broadcast_to(zeros, len(codes)).copy())]


def _by_output(w: Writer, scales: str, count: int) -> NDArray[Any]:
    return np.broadcast_to(w.constants[scales].ravel(), count)


def _round_by_range(w: Writer, x: str, axes: list[int], highest: float) -> Any:
    """The floats that codes stand for, over each range along ``axes``."""
    low = w.node("Min", w.node("ReduceMin", x, axes), 0.0)
    high = w.node("Max", w.node("ReduceMax", x, axes), 0.0)
    scale = w.node("Max", w.node("Div", w.node("Sub", high, low), highest), _TINY)
    zero_point = w.node("Round", w.node("Div", w.node("Neg", low), scale))
    codes = w.node("Add", w.node("Round", w.node("Div", x, scale)), zero_point)
    return w.node("Mul", w.node("Sub", w.node("Clip", codes, 0.0, highest), zero_point), scale)


@spells("Int8Gather")
def _gather(w: Writer, codes: str, indices: str, scales: str, terms: str) -> Any:
    features = w.constants[terms].shape[1]
    ids = w.node("Reshape", indices, [-1])
    rows = _onnx_int8.rotated_rows(w.node, ids, 2, features, codes, scales, terms)
    return w.node("Reshape", rows, w.node("Concat", w.node("Shape", indices), [features], axis=0))


@spells("Int8Linear")
def _linear(w: Writer, *inputs: str, **given: Any) -> Any:
    x, weights, scales, bias, residual, zeros, *qparams, terms = _padded(inputs, 11)
    codes, zero_points = _unsigned(w, weights, zeros)
    if terms:
        features = w.constants[terms].shape[1]
        rows = w.node("Reshape", x, [-1, features])
        saturates = _onnx_int8.may_saturate(w.constants[weights])
        y = _onnx_int8.rotated_product(w.node, rows, 2, features, weights, scales, terms, saturates)
        y = w.node("Reshape", y, w.node("Concat", w.node("Shape", x, end=-1), [len(codes)], axis=0))
    elif x in w.codes:
        by_output = _by_output(w, scales, len(codes))
        matrix = w.node("DequantizeLinear", codes.T, by_output, zero_points, axis=1)
        y = w.node("MatMul", _dequantize(w, x, *qparams[:2]), matrix)
    else:
        y = _onnx_int8.plain_product(w.node, x, weights, scales)
    y = finish_linear(w, y, bias, residual, given)
    return _quantize(w, y, *qparams[2:]) if qparams[2] else y


def _taps_of(points: NDArray[Any], scales: NDArray[Any]) -> list[NDArray[Any]]:
    """The 3x3 codes and scales that come closest to Winograd's rounded points."""
    taps = _FROM_POINTS @ points @ _FROM_POINTS.T
    steps = np.maximum(abs(taps).max((1, 2, 3)) / 127, 1 / 127)
    codes = np.rint(taps / steps.reshape(-1, 1, 1, 1)) + 128
    return [
        codes.astype(np.uint8),
        (scales * steps).astype(np.float32),
        np.full(len(taps), 128, np.uint8),
    ]


def _filters(w: Writer, weights: str, scales: str, zeros: str, are_points: bool) -> Any:
    codes, zero_points = _unsigned(w, weights, zeros)
    terms = [codes, _by_output(w, scales, len(codes)), zero_points]
    if are_points:
        terms = _taps_of(np.float64(codes) - zero_points.reshape(-1, 1, 1, 1), terms[1])
    return w.node("DequantizeLinear", *terms, axis=0)


def _convolve(w: Writer, inputs: tuple[str, ...], given: dict[str, Any]) -> Any:
    """Up to the first activation."""
    x, weights, scales, bias, zeros, x_scale, x_zero_point = inputs[:7]
    channel_scales, gate, _, _, offsets, mask = _padded(inputs, 18)[12:]
    shape = w.constants[weights].shape
    x = w.optional("Mul", x, gate)
    if x in w.codes:
        x = _dequantize(w, x, x_scale, x_zero_point)
    elif x_zero_point:
        x = _dequantize(w, _quantize(w, x, channel_scales, x_zero_point), "", x_zero_point)
    else:
        if channel_scales:
            x = w.node("Div", x, w.constants[channel_scales].reshape(-1, *[1] * (len(shape) - 2)))
        if not offsets:
            is_padded = any(given.get("pads", ())) or given.get("group", [1]) != [1]
            is_by_pixel = max(shape[2:]) == 1 and not is_padded
            axes = [1] if is_by_pixel else list(range(1, len(shape)))
            x = _round_by_range(w, x, axes, 127.0 if given.get("small_codes", [0])[0] else 255.0)

    kernel = _filters(w, weights, scales, zeros, given.get("points", [0])[0])
    window = {key: value for key, value in given.items() if key in _WINDOW}
    biases = w.constants[bias].ravel() if bias else ""
    if offsets:
        return w.activate(w.node("DeformConv", x, kernel, offsets, biases, mask, **window), given)
    return w.activate(w.node("Conv", x, kernel, biases, **window), given)


def _results(w: Writer, y: str, inputs: tuple[str, ...]) -> list[Any]:
    """It, no marks, and the means of its rows."""
    out_scale, out_zero_point = inputs[7:9]
    rounded = _quantize(w, y, out_scale, out_zero_point) if out_scale else y
    return [rounded, w.constant([False]), w.node("ReduceMean", y, [3])][: len(w.source.outputs)]


@spells("Int8Conv", "Int8DeformConv")
def _conv(w: Writer, *inputs: str, **given: Any) -> Any:
    inputs = _padded(inputs, 18)
    y, residual = _convolve(w, inputs, given), inputs[9]
    if residual in w.codes:
        residual = _dequantize(w, residual, *inputs[10:12])
    return _results(w, w.activate(w.optional("Add", y, residual), given, "after"), inputs)


@spells("Int8Expansion")
def _expansion(w: Writer, *inputs: str, **given: Any) -> Any:
    window = {key: given.pop(key) for key in _WINDOW if key in given}
    panels, bias = (w.constants[name] for name in inputs[16:])
    channels = len(w.constants[inputs[1]])
    taps = panels.swapaxes(2, 4).reshape(-1, 1, *window["kernel_shape"])[:channels]
    wide = _convolve(w, inputs[:16], given)
    y = w.node("Conv", wide, taps, bias.ravel(), group=channels, **window)
    return _results(w, w.activate(y, given, "after"), inputs)


# ---- From codes to codes ----


@spells("Lookup")
def _lookup(w: Writer, x: str, table: str) -> Any:
    """A negative code counts from the end, which is where its byte points."""
    return w.node("Gather", table, w.node("Cast", x, to=6))


@spells("QuantizedAdd", "QuantizedMul")
def _binary(w: Writer, *inputs: str, relu: Any = (0,)) -> Any:
    a, b = (_dequantize(w, *inputs[i : i + 3]) for i in (0, 3))
    y = w.node(w.source.kind.removeprefix("Quantized"), a, b)
    return _quantize(w, w.node("Relu", y) if relu[0] else y, *inputs[6:])


@spells("QuantizedMean")
def _mean(w: Writer, *inputs: str, axes: Any = None, keepdims: Any = (1,)) -> Any:
    x = _dequantize(w, *inputs[:3])
    if axes:
        y = w.node("ReduceMean", x, axes, keepdims=keepdims[0])
    else:
        y = w.node("GlobalAveragePool", x)
        y = y if keepdims[0] else w.node("Flatten", y)
    return _quantize(w, y, *inputs[3:])
