"""Codes of fewer than 8 bits, zero points that are not whole, and fake quantization."""

from collections.abc import Sequence
from typing import Any

from bevel import _native
from bevel._arguments import sizes_of
from bevel._arrays import Array, DType, dtype_name, refuse_gradient
from bevel._formats import check_format
from bevel.quantized._tensor import tidy

_PICKLE_FORMAT = 1
_TORCH, _ONNX, _FRACTIONAL, _LEARNED = range(4)  # bevel_rounding in quantized_operators.h
# With None, the type of the zero point chooses between _TORCH and _FRACTIONAL.
_CONVENTIONS = {"torch": None, "onnx": _ONNX}
_WIDTHS = {  # bits, lowest and highest
    "uint2": (2, 0, 3),
    "int2": (2, -2, 1),
    "uint4": (4, 0, 15),
    "int4": (4, -8, 7),
    "uint8": (8, 0, 255),
    "int8": (8, -128, 127),
}


def _packed_dtype(dtype: DType) -> str:
    name = str(dtype) if isinstance(dtype, str) else dtype_name(dtype)
    if name not in _WIDTHS:
        raise TypeError(f"dtype is {dtype!r}, expected one of {', '.join(_WIDTHS)}")
    return name


class PackedTensor:
    """Codes of 2, 4 or 8 bits, with a scale and a zero point that need not be whole.

    ``values`` is a flat uint8 array, which is not copied. It holds the codes of ``shape`` in C
    order, the first of each byte in its lowest bits, as torch and ONNX do. The parameters are as
    for a QTensor, and are checked by ``dequantize``.
    """

    __slots__ = ("axis", "dtype", "scale", "shape", "values", "zero_point")

    def __init__(
        self,
        values: Array,
        shape: Sequence[int],
        dtype: DType,
        scale: Any,
        zero_point: Any,
        axis: int | None = None,
    ) -> None:
        self.values = values
        self.shape = sizes_of(shape)
        self.dtype = _packed_dtype(dtype)
        self.scale, self.zero_point = tidy(scale, zero_point, axis)
        self.axis = axis

    def dequantize(self, dtype: DType | None = None, *, out: Array | None = None) -> Array:
        """The values that the codes stand for, as float32 unless ``dtype`` or ``out`` differ."""
        bits, lowest, highest = _WIDTHS[self.dtype]
        grid = self.scale, self.zero_point, self.axis, _FRACTIONAL, lowest, highest
        return _native.dequantize_packed(self.values, grid, bits, self.shape, dtype, out)

    def _parts(self) -> tuple[Any, ...]:
        return self.values, self.shape, self.dtype, self.scale, self.zero_point, self.axis

    def __repr__(self) -> str:
        return f"PackedTensor{self._parts()!r}"

    def __getstate__(self) -> tuple[Any, ...]:
        return _PICKLE_FORMAT, *self._parts()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        check_format(state[0], _PICKLE_FORMAT, "PackedTensor")
        PackedTensor.__init__(self, *state[1:])


def quantize_packed(
    x: Array,
    scale: Any,
    zero_point: Any,
    dtype: DType = "uint4",
    axis: int | None = None,
    convention: str = "torch",
    *,
    out: Array | None = None,
) -> PackedTensor:
    """Round floats to ``"uint2"``, ``"int2"``, ``"uint4"``, ``"int4"``, ``"uint8"`` or ``"int8"``.

    An integer zero point is added after the rounding, as in ``quantize``. A float one is added
    before, as torch does; ``convention="onnx"`` takes whole ones only.
    """
    if convention not in _CONVENTIONS:
        raise ValueError(f"convention is {convention!r}, expected 'torch' or 'onnx'")
    bits, lowest, highest = _WIDTHS[_packed_dtype(dtype)]
    grid = *tidy(scale, zero_point, axis), axis, _CONVENTIONS[convention], lowest, highest
    values, shape = _native.quantize_packed(x, grid, bits, out)
    return PackedTensor(values, shape, dtype, scale, zero_point, axis)


def fake_quantize(
    x: Array,
    scale: Any,
    zero_point: Any,
    quant_min: int = 0,
    quant_max: int = 255,
    axis: int | None = None,
    *,
    learnable: bool = False,
    return_mask: bool = False,
    out: Array | None = None,
) -> Any:
    """Quantize floats to codes from ``quant_min`` to ``quant_max``, and dequantize them again.

    An integer zero point is added after the rounding and a float one before, as in torch. With
    ``learnable``, a float one is rounded and clamped instead. ``return_mask`` adds a second result,
    which is true where no clamping was needed.
    """
    if learnable:
        refuse_gradient(scale, "scale")
        refuse_gradient(zero_point, "zero_point")
    grid = (
        *tidy(scale, zero_point, axis),
        axis,
        _LEARNED if learnable else None,
        quant_min,
        quant_max,
    )
    return _native.fake_quantize(x, grid, return_mask, out)


def fake_quantize_backward(
    grad_out: Array,
    x: Array,
    scale: Any,
    zero_point: Any,
    quant_min: int = 0,
    quant_max: int = 255,
    axis: int | None = None,
    *,
    learnable: bool = False,
    grad_factor: float = 1.0,
    out: Array | None = None,
) -> Any:
    """The gradient of ``x`` in ``fake_quantize``, with the rounding taken for the identity.

    With ``learnable``, those of ``scale`` and ``zero_point`` follow it, as float32 arrays of one
    dimension, multiplied by ``grad_factor``.
    """
    grid = (
        *tidy(scale, zero_point, axis),
        axis,
        _LEARNED if learnable else None,
        quant_min,
        quant_max,
    )
    factor = float(grad_factor) if learnable else None
    return _native.fake_quantize_backward(x, grad_out, grid, factor, out)
