"""Linear layers with packed weights, and the product of two quantized tensors."""

from typing import Any, overload

from bevel import _native
from bevel._arrays import Array, DType
from bevel._formats import check_format
from bevel.quantized._tensor import QTensor, checked_qtensor, refuse_qparams

_PICKLE_FORMAT = 1


class Linear:
    """``x @ weight.T + bias`` with exact integer sums. Threads may share a layer.

    ``weight`` is ``[out_features, in_features]``, quantized per tensor or along axis 0. It is
    packed once and, like the float ``bias``, not kept.
    """

    __slots__ = ("__weakref__", "_dtype", "_handle", "_has_bias", "_shape")

    def __init__(self, weight: QTensor, bias: Array | None = None) -> None:
        self._handle = _native.linear_create(weight, bias)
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
        if isinstance(x, QTensor):
            return _native.linear_static(self._handle, x, (scale, zero_point), relu, dtype, out)
        if scale is not None or zero_point is not None:
            refuse_qparams(x)
        return _native.linear_dynamic(self._handle, x, relu, dtype, out)

    def unpack(self) -> tuple[QTensor, Array | None]:
        """The weight, with parameters along axis 0, and the bias, as new NumPy arrays."""
        values, scales, zero_points, bias = _native.linear_unpack(
            self._handle, self._shape, self._dtype
        )
        return checked_qtensor(values, scales, zero_points, 0), bias if self._has_bias else None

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


@overload
def matmul(
    a: QTensor,
    b: QTensor,
    scale: float,
    zero_point: int,
    relu: bool = False,
    *,
    dtype: DType | None = None,
    out: Array | None = None,
) -> QTensor: ...


@overload
def matmul(
    a: QTensor,
    b: QTensor,
    *,
    relu: bool = False,
    dtype: DType | None = None,
    out: Array | None = None,
) -> Array: ...


def matmul(
    a: QTensor,
    b: QTensor,
    scale: Any = None,
    zero_point: Any = None,
    relu: bool = False,
    *,
    dtype: DType | None = None,
    out: Array | None = None,
) -> Any:
    """``a @ b`` with exact integer sums, and shapes as in NumPy.

    ``a`` is quantized per tensor, and ``b`` per tensor or along its columns. With ``scale`` and
    ``zero_point`` the result is a QTensor of the type of ``a``. Without them it is float32, or with
    ``dtype="int32"`` the sums. For a ``b`` that does not change, ``Linear`` is faster.
    """
    return _native.quantized_matmul(a, b, (scale, zero_point), relu, dtype, out)
