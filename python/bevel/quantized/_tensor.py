"""Quantized arrays."""

from typing import Any, NoReturn

from bevel import _native
from bevel._arrays import Array, DType, expect_plain
from bevel._device_array import DeviceArray
from bevel._formats import check_format

_PICKLE_FORMAT = 1
_allocate = object.__new__


def _plain_number(value: Any, name: str) -> Any:
    """A Python number for any array of one element, as other libraries hand out parameters."""
    if not hasattr(value, "ndim"):
        return value
    expect_plain(value, name)
    if tuple(value.shape) not in ((), (1,)):
        return value
    return (value.to_host() if isinstance(value, DeviceArray) else value).item()


def tidy(scale: Any, zero_point: Any, axis: int | None) -> tuple[Any, Any]:
    if type(scale) is float and type(zero_point) is int:
        return scale, zero_point
    if axis is None:
        return _plain_number(scale, "scale"), _plain_number(zero_point, "zero_point")
    return scale, _plain_number(zero_point, "zero_point")


class QTensor:
    """uint8 or int8 ``values``, which are not copied, with their scale and zero point.

    Without an ``axis`` these are numbers. With one, ``scale`` has an entry for each index of that
    axis, and ``zero_point`` has as many or is one number.
    """

    __slots__ = ("axis", "scale", "values", "zero_point")

    def __init__(self, values: Array, scale: Any, zero_point: Any, axis: int | None = None) -> None:
        if axis is not None or type(scale) is not float or type(zero_point) is not int:
            scale, zero_point = tidy(scale, zero_point, axis)
        _native.check_quantization(values, (scale, zero_point, axis))
        self.values = values
        self.scale = scale
        self.zero_point = zero_point
        self.axis = axis

    @property
    def shape(self) -> tuple[int, ...]:
        return self._describe()[0]

    @property
    def dtype(self) -> str:
        """``"uint8"`` or ``"int8"``."""
        return "int8" if self._describe()[1] else "uint8"

    def _describe(self) -> tuple[tuple[int, ...], bool]:
        return _native.check_quantization(self.values, (1.0, 0, None))

    def dequantize(self, dtype: DType | None = None, *, out: Array | None = None) -> Array:
        """The values that the codes stand for, as float32 unless ``dtype`` or ``out`` differ."""
        return _native.dequantize(self, dtype, out)

    def __repr__(self) -> str:
        axis = "" if self.axis is None else f", axis={self.axis}"
        return (
            f"QTensor({self.values!r}, scale={self.scale!r}, zero_point={self.zero_point!r}{axis})"
        )

    def __getstate__(self) -> tuple[Any, ...]:
        return _PICKLE_FORMAT, self.values, self.scale, self.zero_point, self.axis

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        check_format(state[0], _PICKLE_FORMAT, "QTensor")
        _, self.values, self.scale, self.zero_point, self.axis = state


def checked_qtensor(values: Array, scale: Any, zero_point: Any, axis: int | None) -> QTensor:
    """A QTensor of parts that an operator has just accepted."""
    result: QTensor = _allocate(QTensor)
    result.values = values
    result.scale = scale
    result.zero_point = zero_point
    result.axis = axis
    return result


def refuse_qparams(x: Array) -> NoReturn:
    raise TypeError(f"x is a {type(x).__name__}, but a quantized output needs a QTensor")


def quantize(
    x: Array,
    scale: Any,
    zero_point: Any,
    dtype: DType = "uint8",
    axis: int | None = None,
    convention: str = "torch",
    *,
    out: Array | None = None,
) -> QTensor:
    """Round floats to ``"uint8"`` or ``"int8"`` codes.

    ``convention`` is ``"torch"``, ``round(x * (1 / scale))``, or ``"onnx"``, ``round(x / scale)``.
    Ties go to even, values out of range saturate, and NaN gives the lowest code.
    """
    if axis is not None or type(scale) is not float or type(zero_point) is not int:
        scale, zero_point = tidy(scale, zero_point, axis)
    return _native.quantize(x, scale, zero_point, axis, convention, dtype, out=out)


def choose_parameters(
    x: Array,
    dtype: DType = "uint8",
    axis: int | None = None,
    symmetric: bool = False,
    convention: str = "torch",
) -> tuple[Any, Any]:
    """The scale and zero point that cover ``x`` and 0: numbers, or arrays along ``axis``.

    ``symmetric`` puts the zero point in the middle and ``max(abs(x))`` 127 steps from it, as is
    usual for weights. Otherwise the rule is that of torch or of ONNX's DynamicQuantizeLinear.
    """
    scale, zero_point = _native.choose_quantization(x, dtype, axis, symmetric, convention)
    return (float(scale[0]), int(zero_point[0])) if axis is None else (scale, zero_point)
