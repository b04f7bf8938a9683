"""Pooling and resizing, with the arguments of ``torch.nn.functional``.

The result keeps the input's type, scale and zero point, and is channels-last if the input is.
"""

from collections.abc import Sequence
from typing import TypeAlias

from bevel import _native
from bevel._arrays import Array
from bevel.quantized._tensor import QTensor

_Sizes: TypeAlias = int | Sequence[int]
_OutputSizes: TypeAlias = int | Sequence[int | None]


def max_pool1d(
    x: QTensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    dilation: _Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    out: Array | None = None,
) -> QTensor:
    """The highest code in each window of ``[N, C, L]`` or ``[C, L]``."""
    return _native.quantized_max_pool(
        x, (1, kernel_size, stride, padding, ceil_mode), dilation, return_indices, out
    )


def max_pool2d(
    x: QTensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    dilation: _Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    out: Array | None = None,
) -> QTensor:
    """The highest code in each window of ``[N, C, H, W]`` or ``[C, H, W]``."""
    return _native.quantized_max_pool(
        x, (2, kernel_size, stride, padding, ceil_mode), dilation, return_indices, out
    )


def max_pool3d(
    x: QTensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    dilation: _Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    out: Array | None = None,
) -> QTensor:
    """The highest code in each window of ``[N, C, D, H, W]`` or ``[C, D, H, W]``."""
    return _native.quantized_max_pool(
        x, (3, kernel_size, stride, padding, ceil_mode), dilation, return_indices, out
    )


def avg_pool1d(
    x: QTensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    out: Array | None = None,
) -> QTensor:
    """The mean of each window of ``[N, C, L]`` or ``[C, L]``."""
    return _native.quantized_avg_pool(
        x, (1, kernel_size, stride, padding, ceil_mode), count_include_pad, None, out
    )


def avg_pool2d(
    x: QTensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    out: Array | None = None,
) -> QTensor:
    """The mean of each window of ``[N, C, H, W]`` or ``[C, H, W]``."""
    return _native.quantized_avg_pool(
        x, (2, kernel_size, stride, padding, ceil_mode), count_include_pad, divisor_override, out
    )


def avg_pool3d(
    x: QTensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    out: Array | None = None,
) -> QTensor:
    """The mean of each window of ``[N, C, D, H, W]`` or ``[C, D, H, W]``."""
    return _native.quantized_avg_pool(
        x, (3, kernel_size, stride, padding, ceil_mode), count_include_pad, divisor_override, out
    )


def adaptive_avg_pool1d(
    x: QTensor, output_size: _OutputSizes, *, out: Array | None = None
) -> QTensor:
    """``avg_pool1d`` with the windows that give ``output_size``."""
    return _native.quantized_adaptive_pool(x, 1, output_size, True, False, out)


def adaptive_avg_pool2d(
    x: QTensor, output_size: _OutputSizes, *, out: Array | None = None
) -> QTensor:
    """``avg_pool2d`` with the windows that give ``output_size``."""
    return _native.quantized_adaptive_pool(x, 2, output_size, True, False, out)


def adaptive_avg_pool3d(
    x: QTensor, output_size: _OutputSizes, *, out: Array | None = None
) -> QTensor:
    """``avg_pool3d`` with the windows that give ``output_size``."""
    return _native.quantized_adaptive_pool(x, 3, output_size, True, False, out)


def adaptive_max_pool1d(
    x: QTensor, output_size: _OutputSizes, return_indices: bool = False, *, out: Array | None = None
) -> QTensor:
    """``max_pool1d`` with the windows that give ``output_size``."""
    return _native.quantized_adaptive_pool(x, 1, output_size, False, return_indices, out)


def adaptive_max_pool2d(
    x: QTensor, output_size: _OutputSizes, return_indices: bool = False, *, out: Array | None = None
) -> QTensor:
    """``max_pool2d`` with the windows that give ``output_size``."""
    return _native.quantized_adaptive_pool(x, 2, output_size, False, return_indices, out)


def adaptive_max_pool3d(
    x: QTensor, output_size: _OutputSizes, return_indices: bool = False, *, out: Array | None = None
) -> QTensor:
    """``max_pool3d`` with the windows that give ``output_size``."""
    return _native.quantized_adaptive_pool(x, 3, output_size, False, return_indices, out)


def interpolate(
    x: QTensor,
    size: _Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
    *,
    out: Array | None = None,
) -> QTensor:
    """Resize ``[N, C, ...]`` to ``size``, or by ``scale_factor``.

    ``mode`` is ``"nearest"`` or ``"nearest-exact"`` in one to three dimensions, ``"linear"`` in one
    or ``"bilinear"`` in two.
    """
    if antialias:
        raise ValueError("antialias is not available for quantized tensors")
    return _native.quantized_interpolate(
        x, size, scale_factor, mode, align_corners, recompute_scale_factor, out=out
    )
