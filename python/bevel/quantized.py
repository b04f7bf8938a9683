"""Quantized operators on plain uint8 and int8 arrays.

A code ``q`` stands for ``(q - zero_point) * scale``. Results are the same, bit for bit, on every
processor and with any number of threads.
"""

from typing import Any, overload

from bevel import _native
from bevel._arrays import Array, DType, dtype_name
from bevel._formats import check_format

__all__ = ["Linear", "QTensor", "choose_parameters", "quantize"]

_PICKLE_FORMAT = 1
_allocate = object.__new__


def _plain_number(value: Any) -> Any:
    """A Python number for any array of one element, as other libraries hand out parameters."""
    shape = getattr(value, "shape", None)
    return value.item() if shape is not None and tuple(shape) in ((), (1,)) else value


def _tidy(scale: Any, zero_point: Any, axis: int | None) -> tuple[Any, Any]:
    if axis is None:
        return _plain_number(scale), _plain_number(zero_point)
    return scale, _plain_number(zero_point)


class QTensor:
    """uint8 or int8 ``values``, which are not copied, with their scale and zero point.

    Without an ``axis`` these are numbers. With one, ``scale`` has an entry for each index of that
    axis, and ``zero_point`` has as many or is one number.
    """

    __slots__ = ("axis", "scale", "values", "zero_point")

    def __init__(self, values: Array, scale: Any, zero_point: Any, axis: int | None = None) -> None:
        if axis is not None or type(scale) is not float or type(zero_point) is not int:
            scale, zero_point = _tidy(scale, zero_point, axis)
        _native.check_quantization(values, scale, zero_point, axis)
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
        return _native.check_quantization(self.values, 1.0, 0, None)

    def dequantize(self, dtype: DType | None = None, *, out: Array | None = None) -> Array:
        """The values that the codes stand for, as float32 unless ``dtype`` or ``out`` differ."""
        return _native.dequantize(
            self.values, self.scale, self.zero_point, self.axis, dtype_name(dtype), out
        )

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


def _checked_qtensor(values: Array, scale: Any, zero_point: Any, axis: int | None) -> QTensor:
    """A QTensor of parts that an operator has just accepted."""
    result: QTensor = _allocate(QTensor)
    result.values = values
    result.scale = scale
    result.zero_point = zero_point
    result.axis = axis
    return result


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
        scale, zero_point = _tidy(scale, zero_point, axis)
    values = _native.quantize(x, scale, zero_point, axis, convention, dtype_name(dtype), out)
    return _checked_qtensor(values, scale, zero_point, axis)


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
    scale, zero_point = _native.choose_quantization(
        x, dtype_name(dtype), axis, symmetric, convention
    )
    return (float(scale[0]), int(zero_point[0])) if axis is None else (scale, zero_point)


class Linear:
    """``x @ weight.T + bias`` with exact integer sums. Threads may share a layer.

    ``weight`` is ``[out_features, in_features]``, quantized per tensor or along axis 0. It is
    packed once and, like the float ``bias``, not kept.
    """

    __slots__ = ("__weakref__", "_dtype", "_handle", "_has_bias", "_shape")

    def __init__(self, weight: QTensor, bias: Array | None = None) -> None:
        if not isinstance(weight, QTensor):
            raise TypeError(f"weight is a {type(weight).__name__}, expected a QTensor")
        self._handle = _native.linear_create(
            weight.values, weight.scale, weight.zero_point, weight.axis, bias
        )
        self._shape = weight.shape
        self._dtype = weight.dtype
        self._has_bias = bias is not None

    @property
    def out_features(self) -> int:
        return self._shape[0]

    @property
    def in_features(self) -> int:
        return self._shape[1]

    @overload
    def __call__(
        self,
        x: QTensor,
        scale: float,
        zero_point: int,
        relu: bool = False,
        *,
        dtype: DType | None = None,
        out: Array | None = None,
    ) -> QTensor: ...

    @overload
    def __call__(
        self, x: Array, *, relu: bool = False, dtype: DType | None = None, out: Array | None = None
    ) -> Array: ...

    def __call__(
        self,
        x: Array,
        scale: Any = None,
        zero_point: Any = None,
        relu: bool = False,
        *,
        dtype: DType | None = None,
        out: Array | None = None,
    ) -> Any:
        """Apply the layer to ``x`` of shape ``[..., in_features]``.

        - A QTensor, with the output's ``scale`` and ``zero_point``, gives a QTensor of its type.
        - A QTensor alone gives float32, or with ``dtype="int32"`` the sums without the bias.
        - Floats give floats of their type. Each row is quantized over its own range, so its
          result does not depend on the batch. A row with a NaN or an infinity gives NaNs.
        """
        if dtype is not None:
            dtype = dtype_name(dtype)
        if type(scale) is not float or type(zero_point) is not int:
            if scale is None and zero_point is None:
                if isinstance(x, QTensor):
                    return _native.linear_static(
                        self._handle,
                        x.values,
                        x.scale,
                        x.zero_point,
                        x.axis,
                        None,
                        None,
                        relu,
                        dtype,
                        out,
                    )
                return _native.linear_dynamic(self._handle, x, relu, dtype, out)
            if scale is None or zero_point is None:
                raise TypeError("a quantized output needs both scale and zero_point")
            scale, zero_point = _tidy(scale, zero_point, None)
        if not isinstance(x, QTensor):
            raise TypeError(f"x is a {type(x).__name__}, but a quantized output needs a QTensor")
        values = _native.linear_static(
            self._handle,
            x.values,
            x.scale,
            x.zero_point,
            x.axis,
            scale,
            zero_point,
            relu,
            dtype,
            out,
        )
        return _checked_qtensor(values, scale, zero_point, None)

    def unpack(self) -> tuple[QTensor, Array | None]:
        """The weight, with parameters along axis 0, and the bias, as new NumPy arrays."""
        values, scales, zero_points, bias = _native.linear_unpack(
            self._handle, self.out_features, self.in_features, self._dtype
        )
        return _checked_qtensor(values, scales, zero_points, 0), bias if self._has_bias else None

    def __repr__(self) -> str:
        return (
            f"Linear(in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self._has_bias})"
        )

    # Packed weights suit one processor, so a pickle holds the plain ones.
    def __getstate__(self) -> tuple[Any, ...]:
        return _PICKLE_FORMAT, *self.unpack()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        check_format(state[0], _PICKLE_FORMAT, "Linear")
        Linear.__init__(self, *state[1:])
