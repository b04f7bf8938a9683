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
def quantized_prelu(
    x: QTensor, weight: Array, scale: float, zero_point: int, out: Array | None, /
) -> QTensor: ...
def quantized_batch_norm(
    x: QTensor,
    scale: float,
    zero_point: int,
    weight: Array | None,
    bias: Array | None,
    eps: float,
    relu: bool,
    out: Array | None,
    mean: Array,
    variance: Array,
    /,
) -> QTensor: ...
def quantized_group_norm(
    x: QTensor,
    scale: float,
    zero_point: int,
    weight: Array | None,
    bias: Array | None,
    eps: float,
    relu: bool,
    out: Array | None,
    num_groups: int | None,
    /,
) -> QTensor: ...
def quantized_layer_norm(
    x: QTensor,
    scale: float,
    zero_point: int,
    weight: Array | None,
    bias: Array | None,
    eps: float,
    relu: bool,
    out: Array | None,
    normalized_shape: Any,
    /,
) -> QTensor: ...
def quantized_reduce(
    x: QTensor,
    dim: Any,
    keepdim: bool,
    scale: float | None,
    zero_point: int | None,
    correction: float | None,
    out: Array | None,
    /,
) -> QTensor: ...
def quantized_softmax(
    x: QTensor, dim: int, scale: float, zero_point: int, out: Array | None, /
) -> QTensor: ...
def quantized_topk(x: QTensor, k: int, dim: int, largest: bool, /) -> tuple[QTensor, Array]: ...

# A grid is scale, zero_point, axis, rounding, lowest and highest.
def quantize_packed(
    x: Array, bits: int, out: Array | None, /, *grid: Any
) -> tuple[Array, tuple[int, ...]]: ...
def dequantize_packed(
    values: Array,
    bits: int,
    shape: tuple[int, ...],
    dtype: str | None,
    out: Array | None,
    /,
    *grid: Any,
) -> Array: ...
def fake_quantize(x: Array, return_mask: bool, out: Array | None, /, *grid: Any) -> Any: ...
def fake_quantize_backward(
    x: Array, grad_out: Array, grad_factor: float | None, out: Array | None, /, *grid: Any
) -> Any: ...
