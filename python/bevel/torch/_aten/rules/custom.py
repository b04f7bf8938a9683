"""Bevel's own operators, and those of torch and torchvision that it serves."""

from collections.abc import Sequence
from typing import Any

import torch

from bevel.torch._aten.values import Call, Value, translates


def _deform_conv(
    t: Call, x: Value, weight: Value, offset: Value, bias: Any, mask: Any, window: Sequence[int]
) -> Value:
    t.expect_float32(x, weight, offset)
    return t.node(
        "DeformConv",
        *(x, weight, offset, bias, mask),
        strides=list(window[:2]),
        pads=list(window[2:6]),
        dilations=list(window[6:]),
        group=int(x.shape[1]) // int(weight.shape[1]),
        offset_group=int(offset.shape[1]) // (2 * int(weight.shape[2]) * int(weight.shape[3])),
    )


@translates("bevel.deform_conv2d")
def _own_deform_conv(
    t: Call, x: Value, offset: Value, mask: Any, weight: Value, *rest: Any
) -> Value:
    bias, window = rest
    return _deform_conv(t, x, weight, offset, bias, mask, window)


@translates("torchvision.deform_conv2d")
def _torchvision_deform_conv(t: Call, x: Value, weight: Value, offset: Value, *rest: Any) -> Value:
    mask, bias, *numbers, has_mask = rest
    window = [int(n) for n in (*numbers[:4], *numbers[2:6])]
    return _deform_conv(t, x, weight, offset, bias, mask if has_mask else None, window)


@translates("bevel.deform_attention")
def _deform_attention(t: Call, value: Value, levels: Value, places: Value, weights: Value) -> Value:
    """As Deformable DETR spells it without its kernel, which is what the pass knows."""
    t.expect_float32(value, places, weights)
    batch, queries, heads, count, points = weights.shape
    size, images = value.shape[3], batch * heads
    two, one = t.constant(2, torch.float32), t.constant(1, torch.float32)
    grids = t.permute(t.node("Sub", t.node("Mul", places, two), one), [3, 0, 2, 1, 4, 5])
    pixels, shapes = t.permute(value, [0, 2, 3, 1]), t.cast(levels, torch.int64)
    end, samples = t.ints([0]), []
    for level in range(int(count)):
        index = t.constant(level, torch.int64)
        shape = t.node("Gather", shapes, index)
        start, end = end, t.node("Add", end, t.node("ReduceProd", shape))
        own = t.node("Slice", pixels, start, end, t.ints([3]))
        image = t.node("Reshape", own, t.node("Concat", t.ints([images, size]), shape, axis=0))
        grid = t.reshape(t.node("Gather", grids, index), [images, queries, points, 2])
        samples.append(t.node("GridSample", image, grid))
    weights = t.reshape(t.permute(weights, [0, 2, 1, 3, 4]), [images, 1, queries, count * points])
    weighted = t.node("Mul", t.node("Concat", *samples, axis=-1), weights)
    total = t.node("ReduceSum", weighted, t.ints([-1]), keepdims=0)
    return t.permute(t.reshape(total, [batch, heads * size, queries]), [0, 2, 1])


@translates("bevel.linear_dynamic")
def _linear_dynamic(
    t: Call, x: Value, codes: Value, scale: Value, bias: Value | None, terms: Value | None = None
) -> Value:
    t.expect_float32(x)
    for weight in filter(None, (codes, scale, bias, terms)):
        t.translation.constant_node(weight)
    bias = bias and t.cast(bias, torch.float32)
    return t.node("Int8Linear", x, codes, scale, bias, *[None] * 6, terms)


@translates("bevel.int8_rows")
def _int8_rows(t: Call, ids: Value, codes: Value, scale: Value, terms: Value | None) -> Value:
    if terms is not None:
        return t.node("Int8Gather", codes, ids, scale, terms)
    scales = t.node("Unsqueeze", t.node("Gather", scale, ids), t.ints([-1]))
    return t.node("Mul", t.cast(t.node("Gather", codes, ids), torch.float32), scales)
