from typing import Any

from bevel._arrays import Array
from bevel.quantized import QTensor

def quantized_activation(
    x: QTensor,
    function: int,
    alpha: float,
    beta: float,
    scale: float | None,
    zero_point: int | None,
    dtype: str | None,
    out: Array | None,
    /,
) -> QTensor: ...
def quantized_add(
    a: QTensor, b: QTensor | float, scale: float, zero_point: int, relu: bool, out: Array | None, /
) -> QTensor: ...
def quantized_mul(
    a: QTensor, b: QTensor | float, scale: float, zero_point: int, relu: bool, out: Array | None, /
) -> QTensor: ...
def quantized_cat(
    tensors: tuple[QTensor, ...],
    dim: int,
    scale: float | None,
    zero_point: int | None,
    relu: bool,
    out: Array | None,
    /,
) -> QTensor: ...
def quantized_max_pool(
    x: QTensor,
    dims: int,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    dilation: Any,
    return_indices: bool,
    out: Array | None,
    /,
) -> QTensor: ...
def quantized_avg_pool(
    x: QTensor,
    dims: int,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
    out: Array | None,
    /,
) -> QTensor: ...
def quantized_adaptive_pool(
    x: QTensor,
    dims: int,
    output_size: Any,
    averages: bool,
    return_indices: bool,
    out: Array | None,
    /,
) -> QTensor: ...
def quantized_interpolate(
    x: QTensor,
    size: Any,
    scale_factor: Any,
    mode: str,
    align_corners: bool | None,
    recompute_scale_factor: bool | None,
    out: Array | None,
    /,
) -> QTensor: ...
