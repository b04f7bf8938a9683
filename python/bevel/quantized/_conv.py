"""Convolutions with packed weights."""

from collections.abc import Sequence
from operator import index
from typing import Any, ClassVar, TypeAlias, overload

from bevel import _native
from bevel._arrays import Array, DType
from bevel._formats import check_format
from bevel._windows import Pair, dense_window
from bevel.quantized._tensor import QTensor, checked_qtensor, refuse_qparams

Clamp: TypeAlias = Sequence[float | None]
"""(low, high), either of which may be None."""

_PICKLE_FORMAT = 1


def _bounds(clamp: Clamp) -> Clamp:
    if not isinstance(clamp, tuple | list) or len(clamp) != 2:
        raise TypeError(f"clamp is {clamp!r}, expected (low, high)")
    return clamp


class _Conv:
    __slots__ = ("__weakref__", "_dtype", "_groups", "_handle", "_has_bias", "_shape", "_window")

    _AXES: ClassVar[int]

    def __init__(
        self,
        weight: QTensor,
        bias: Array | None = None,
        stride: Pair = 1,
        padding: Pair | str = 0,
        dilation: Pair = 1,
        groups: int = 1,
    ) -> None:
        if not isinstance(weight, QTensor):
            raise TypeError(f"weight is a {type(weight).__name__}, expected a QTensor")
        self._shape = weight.shape
        if len(self._shape) != 2 + self._AXES:
            kernel = "kh, kw" if self._AXES == 2 else "kw"
            raise ValueError(
                f"weight has shape {list(self._shape)}, expected [O, C / groups, {kernel}]"
            )
        self._window = dense_window(self._shape[2:], stride, padding, dilation)
        self._handle = _native.quantized_conv_create(weight, bias, groups, self._window)
        self._groups = index(groups)
        self._dtype = weight.dtype
        self._has_bias = bias is not None

    @property
    def out_channels(self) -> int:
        return self._shape[0]

    @property
    def in_channels(self) -> int:
        return self._shape[1] * self._groups

    @property
    def groups(self) -> int:
        return self._groups

    @property
    def kernel_size(self) -> tuple[int, ...]:
        return self._shape[2:]

    @property
    def stride(self) -> tuple[int, ...]:
        return self._window[2 - self._AXES : 2]

    @property
    def padding(self) -> tuple[int, ...]:
        """Before each axis, and then after each."""
        return self._window[4 - self._AXES : 4] + self._window[6 - self._AXES : 6]

    @property
    def dilation(self) -> tuple[int, ...]:
        return self._window[8 - self._AXES :]

    @overload
    def __call__(
        self,
        x: QTensor,
        scale: float,
        zero_point: int,
        relu: bool = False,
        *,
        residual: QTensor | None = None,
        clamp: Clamp | None = None,
        dtype: DType | None = None,
        out: Array | None = None,
    ) -> QTensor: ...

    @overload
    def __call__(
        self,
        x: Array,
        *,
        relu: bool = False,
        residual: QTensor | None = None,
        clamp: Clamp | None = None,
        dtype: DType | None = None,
        out: Array | None = None,
    ) -> Array: ...

    def __call__(
        self,
        x: Array,
        scale: Any = None,
        zero_point: Any = None,
        relu: bool = False,
        *,
        residual: QTensor | None = None,
        clamp: Clamp | None = None,
        dtype: DType | None = None,
        out: Array | None = None,
    ) -> Any:
        """Apply the layer. A new result has its channels last in memory, as ``x`` best has.

        - A QTensor, with the output's ``scale`` and ``zero_point``, gives a QTensor of its type.
        - A QTensor alone gives float32, or with ``dtype="int32"`` the sums without the bias.
        - Floats give floats of their type. Each image is quantized over its own range, so its
          result does not depend on the batch. One with a NaN or an infinity gives NaNs.

        ``residual``, a QTensor of the output's shape, is added after the bias. Then come ``relu``
        and ``clamp=(low, high)``, which is ``(0, 6)`` for ReLU6, and only then the rounding.
        """
        low, high = (None, None) if clamp is None else _bounds(clamp)
        epilogue = residual, relu, low, high
        if isinstance(x, QTensor):
            to = scale, zero_point
            return _native.quantized_conv_static(self._handle, x, epilogue, to, dtype, out)
        if scale is not None or zero_point is not None:
            refuse_qparams(x)
        return _native.quantized_conv_dynamic(self._handle, x, epilogue, dtype, out)

    def unpack(self) -> tuple[QTensor, Array | None]:
        """The weight, with parameters along axis 0, and the bias, as new NumPy arrays."""
        values, scales, zero_points, bias = _native.quantized_conv_unpack(
            self._handle, self._shape, self._dtype
        )
        return checked_qtensor(values, scales, zero_points, 0), bias if self._has_bias else None

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.in_channels}, {self.out_channels}, "
            f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}, "
            f"dilation={self.dilation}, groups={self.groups}, bias={self._has_bias})"
        )

    # Packed weights suit one processor, so a pickle holds the plain ones.
    def __getstate__(self) -> tuple[Any, ...]:
        return _PICKLE_FORMAT, *self.unpack(), self.stride, self.padding, self.dilation, self.groups

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        check_format(state[0], _PICKLE_FORMAT, type(self).__name__)
        _Conv.__init__(self, *state[1:])


class Conv2d(_Conv):
    """A convolution of ``[N, C, H, W]`` with exact integer sums. Threads may share a layer.

    ``weight`` is ``[O, C / groups, kh, kw]``, quantized per tensor or along axis 0. It is packed
    once and, like the float ``bias``, not kept. ``padding`` may also be ``"same"``, ``"valid"`` or
    ``(top, left, bottom, right)``.
    """

    __slots__ = ()
    _AXES = 2


class Conv1d(_Conv):
    """``Conv2d`` for ``[N, C, W]`` and a weight of ``[O, C / groups, kw]``.

    ``padding`` may also be ``"same"``, ``"valid"`` or ``(left, right)``.
    """

    __slots__ = ()
    _AXES = 1
