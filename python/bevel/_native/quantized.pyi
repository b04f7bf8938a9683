from typing import Any

from bevel._arrays import Array, Handle

def check_quantization(
    values: Array, scale: Any, zero_point: Any, axis: int | None, /
) -> tuple[tuple[int, ...], bool]: ...
def quantize(
    x: Array,
    scale: Any,
    zero_point: Any,
    axis: int | None,
    convention: str,
    dtype: str | None,
    out: Array | None,
    /,
) -> Array: ...
def dequantize(
    values: Array,
    scale: Any,
    zero_point: Any,
    axis: int | None,
    dtype: str | None,
    out: Array | None,
    /,
) -> Array: ...
def choose_quantization(
    x: Array, dtype: str | None, axis: int | None, symmetric: bool, convention: str, /
) -> tuple[Array, Array]: ...
def linear_create(
    weight: Array, scale: Any, zero_point: Any, axis: int | None, bias: Array | None, /
) -> Handle: ...
def linear_unpack(
    linear: Handle, out_features: int, in_features: int, dtype: str | None, /
) -> tuple[Array, Array, Array, Array]: ...
def linear_static(
    linear: Handle,
    x: Array,
    x_scale: Any,
    x_zero_point: Any,
    x_axis: int | None,
    scale: Any,
    zero_point: Any,
    relu: bool,
    dtype: str | None,
    out: Array | None,
    /,
) -> Array: ...
def linear_dynamic(
    linear: Handle, x: Array, relu: bool, dtype: str | None, out: Array | None, /
) -> Array: ...
