from typing import Any

from bevel._arrays import Array, Handle

def quantized_conv_create(
    weight: Array,
    scale: Any,
    zero_point: Any,
    axis: int | None,
    bias: Array | None,
    groups: int,
    window: tuple[int, ...],
    /,
) -> Handle: ...
def quantized_conv_unpack(conv: Handle, weight: Array, /) -> tuple[Array, Array, Array]: ...
def quantized_conv_run(
    conv: Handle,
    x: Array,
    x_scale: Any,
    x_zero_point: Any,
    x_axis: int | None,
    residual: Array | None,
    residual_scale: Any,
    residual_zero_point: Any,
    residual_axis: int | None,
    scale: Any,
    zero_point: Any,
    relu: bool,
    low: float | None,
    high: float | None,
    dtype: str | None,
    out: Array | None,
    /,
) -> Array: ...
def quantized_matmul(
    a: Array,
    a_scale: Any,
    a_zero_point: Any,
    a_axis: int | None,
    b: Array,
    b_scale: Any,
    b_zero_point: Any,
    b_axis: int | None,
    scale: Any,
    zero_point: Any,
    relu: bool,
    dtype: str | None,
    out: Array | None,
    /,
) -> Array: ...
