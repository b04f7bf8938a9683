from typing import Any, TypeAlias

Array: TypeAlias = Any
Handle: TypeAlias = object

version: str

def info() -> dict[str, Any]: ...
def set_num_threads(threads: int, /) -> None: ...
def set_isa(isa: str | None, /) -> None: ...
def trim() -> None: ...

# bevel.quantized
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

# bevel.deform. A window is the strides, the padding before, the padding after and the dilations.
Window: TypeAlias = tuple[int, ...]

def conv2d(
    input: Array,
    offset: Array,
    mask: Array | None,
    weight: Array,
    bias: Array | None,
    window: Window,
    follow_layout: bool,
    out: Array | None,
    /,
) -> Array: ...
def conv2d_backward(
    grad_out: Array,
    input: Array,
    offset: Array,
    mask: Array | None,
    weight: Array,
    window: Window,
    wanted: tuple[bool, ...],
    /,
) -> tuple[Array, Array, Array, Array, Array]: ...
def conv_create(
    weight: Array, bias: Array | None, groups: int, offset_groups: int, window: Window, /
) -> Handle: ...
def conv_run(
    conv: Handle, input: Array, offset: Array, mask: Array | None, out: Array | None, /
) -> Array: ...
def attention(
    value: Array, spatial_shapes: Array, locations: Array, weights: Array, out: Array | None, /
) -> Array: ...
def attention_backward(
    grad_out: Array,
    value: Array,
    spatial_shapes: Array,
    locations: Array,
    weights: Array,
    wanted: tuple[bool, ...],
    /,
) -> tuple[Array, Array, Array]: ...
def dcn(
    input: Array,
    offset: Array,
    mask: Array,
    window: Window,
    kernel_size: tuple[int, ...],
    offset_scale: float,
    remove_center: bool,
    out: Array | None,
    /,
) -> Array: ...
def dcn_backward(
    grad_out: Array,
    input: Array,
    offset: Array,
    mask: Array,
    window: Window,
    kernel_size: tuple[int, ...],
    offset_scale: float,
    remove_center: bool,
    wanted: tuple[bool, ...],
    /,
) -> tuple[Array, Array, Array]: ...

# bevel.jagged
def segment_reduce(
    reduction: int, values: Array, offsets: Array, batch_size: int, out: Array | None, /
) -> Array: ...
def segment_softmax(values: Array, offsets: Array, out: Array | None, /) -> Array: ...
def lengths_to_offsets(lengths: Array, dtype: str | None, out: Array | None, /) -> Array: ...
def offsets_to_lengths(offsets: Array, out: Array | None, /) -> Array: ...
def segment_positions(offsets: Array, out: Array | None, /) -> Array: ...
def length_per_key(
    lengths: Array, keys: int, stride_per_key: list[int] | None, /
) -> tuple[list[int], int]: ...
def to_padded_dense(
    values: Array, offsets: Array, max_length: int, padding: Array | None, out: Array | None, /
) -> Array: ...
def from_padded_dense(dense: Array, offsets: Array, out: Array | None, /) -> Array: ...
def jagged_select(
    values: Array,
    lengths: Array,
    weights: Array | None,
    indices: Array,
    axis: int,
    stride_per_key: Array | None,
    /,
) -> tuple[Array, Array, Array | None]: ...
def block_bucketize(
    values: Array,
    lengths: Array,
    weights: Array | None,
    block_sizes: Array,
    shards: int,
    inverse: bool,
    positions: bool,
    /,
) -> tuple[Array, Array, Array | None, Array | None, Array | None]: ...
def check_bounds(ids: Array, offsets: Array, rows: Array, repair: bool, /) -> int: ...
def regroup(matrices: tuple[Array, ...], blocks: Array, width: int, /) -> Array: ...
