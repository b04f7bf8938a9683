"""Deformable operators, spelled in standard ONNX ones. Each takes its operator's arguments."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bevel.torch._onnx_writer import INT64, TypedWriter, Value, ints


def _size(op: TypedWriter, x: Value, axis: int) -> Value:
    return op("Shape", x, start=axis, end=axis + 1)


def _reshape(op: TypedWriter, x: Value, *sizes: Value | int) -> Value:
    parts = [ints(size) if isinstance(size, int) else size for size in sizes]
    return op("Reshape", x, op("Concat", *parts, axis=0))


def _like(op: TypedWriter, values: Any, x: Value) -> Value:
    return op("CastLike", np.asarray(values, np.float64), x)


def _window(geometry: Sequence[int]) -> dict[str, Any]:
    return {"strides": [*geometry[:2]], "pads": [*geometry[2:6]], "dilations": [*geometry[6:]]}


def torchvision_deform_conv2d(
    op: TypedWriter,
    x: Value,
    weight: Value,
    offset: Value,
    mask: Value,
    bias: Value,
    *settings: int,
) -> Value:
    *numbers, groups, offset_groups, use_mask = settings
    window = _window([*numbers[:4], *numbers[2:]])
    inputs = x, weight, offset, bias, mask if use_mask else None
    return op("DeformConv", *inputs, group=groups, offset_group=offset_groups, **window)


def deform_conv2d(
    op: TypedWriter,
    x: Value,
    offset: Value,
    mask: Value,
    weight: Value,
    bias: Value,
    geometry: Sequence[int],
) -> Value:
    taps = op.size(weight, 2) * op.size(weight, 3)
    return op(
        "DeformConv",
        *(x, weight, offset, bias, mask),
        group=op.size(x, 1) // op.size(weight, 1),
        offset_group=op.size(offset, 1) // (2 * taps),
        **_window(geometry),
    )


def dcn(
    op: TypedWriter,
    x: Value,
    offset: Value,
    mask: Value,
    geometry: Sequence[int],
    kernel: Sequence[int],
    scale: float,
    remove_center: bool,
) -> Value:
    """A depthwise DeformConv with weights of 1, whose taps go along the rows instead."""
    channels, groups, (height, width) = op.size(x, 3), op.size(mask, 3), kernel
    taps = np.indices(kernel).reshape(2, -1).T
    order = taps[:, 1] * height + taps[:, 0]
    center = width // 2 * height + height // 2
    weights = np.broadcast_to((order != center) | (not remove_center), (channels, 1, len(order)))
    if remove_center:
        order -= (order >= center) & (order > 0)
    dilation = np.array(geometry[6:])
    steps = taps * dilation - dilation * (np.array(kernel) - 1) // 2

    offset = op("Gather", op("Gather", offset, order, axis=4), ints(1, 0), axis=5)
    offset = op("Mul", offset, _like(op, scale, x))
    offset = op("Add", offset, _like(op, steps * (scale - 1), x))
    x, offset, mask = (
        op("Transpose", op("Reshape", field, ints(0, 0, 0, -1)), perm=[0, 3, 1, 2])
        for field in (x, offset, op("Gather", mask, order, axis=4))
    )
    inputs = x, _like(op, weights.reshape(channels, 1, height, width), x), offset, None, mask
    y = op("DeformConv", *inputs, group=channels, offset_group=groups, **_window(geometry))
    return op("Transpose", y, perm=[0, 2, 3, 1])


def deform_attention(
    op: TypedWriter, value: Value, levels: Value, locations: Value, weights: Value
) -> Value:
    """A GridSample for each level, with the heads in its batch, as Bevel's networks fuse it."""
    batch, heads, channels = (_size(op, value, axis) for axis in (0, 2, 3))
    queries, points = (_size(op, locations, axis) for axis in (1, 4))
    images = op("Mul", batch, heads)
    planes = op("Transpose", value, perm=[0, 2, 3, 1])
    grids = op("Sub", op("Add", locations, locations), _like(op, 1, locations))
    grids = op("Transpose", grids, perm=[0, 2, 1, 3, 4, 5])
    levels = op("Cast", levels, to=INT64)
    samples, start = [], ints(0)
    for level in map(np.array, range(op.size(locations, 3))):
        shape = op("Gather", levels, level)
        end = op("Add", start, op("ReduceProd", shape))
        image = _reshape(op, op("Slice", planes, start, end, ints(3)), images, channels, shape)
        grid = _reshape(op, op("Gather", grids, level, axis=3), images, queries, points, 2)
        samples.append(op("GridSample", image, op("CastLike", grid, value)))
        start = end
    weights = _reshape(op, op("Transpose", weights, perm=[0, 2, 1, 3, 4]), images, 1, queries, -1)
    terms = op("Mul", op("Concat", *samples, axis=3), op("CastLike", weights, value))
    sums = op("ReduceSum", terms, ints(3), keepdims=0)
    return op("Transpose", _reshape(op, sums, batch, -1, queries), perm=[0, 2, 1])
