from typing import TypeAlias

from bevel._arrays import Array, Handle

# A window is the strides, the padding before, the padding after and the dilations.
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
