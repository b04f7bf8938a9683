"""Bevel's own operators, and those of torch and torchvision that it serves."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bevel.torch._aten.rules.indexing import embedding
from bevel.torch._aten.rules.views import count_up
from bevel.torch._aten.values import Call, Size, Value, decomposes, translates
from bevel.torch._embedding_operator import as_tensor, table_of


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


@decomposes("bevel.dcn")
def _dcn(x: Tensor, offset: Tensor, mask: Tensor, window: Sequence[int], *rest: Any) -> Tensor:
    """As deformable attention with one level, and a head for each group."""
    kernel, scale, removes_centre = rest
    taps = [(row, column) for column in range(kernel[1]) for row in range(kernel[0])]
    if removes_centre:
        taps.remove((kernel[0] // 2, kernel[1] // 2))
    places = []
    for axis in (1, 0):
        stride, padding, dilation = window[axis], window[2 + axis], window[6 + axis]
        centre = dilation * (kernel[axis] - 1) // 2
        steps = torch.tensor([float(tap[axis] * dilation - centre) for tap in taps])
        centres = torch.arange(offset.shape[1 + axis]) * stride + (centre - padding + 0.5)
        moves = (offset[..., 1 - axis] + steps) * scale
        places.append((centres.reshape(-1, *[1] * (3 - axis)) + moves) / x.shape[1 + axis])
    sums: Tensor = torch.ops.bevel.deform_attention(
        torch.unflatten(x.flatten(1, 2), 2, (offset.shape[3], -1)),
        torch.stack([torch.full((1,), size) for size in x.shape[1:3]], 1),
        torch.stack(places, -1).flatten(1, 2).unsqueeze(3),
        mask.flatten(1, 2).unsqueeze(3),
    )
    return torch.unflatten(sums, 1, offset.shape[1:3])


def _pooled(t: Call, rows: Value, bags: Value, shape: Sequence[Size], mode: str) -> Value:
    """``bags`` has each row's bag, or the number of bags for a row that is in none."""
    count, dim = shape

    def scatter(start: float, updates: Value, width: Size, how: str) -> Value:
        filled = t.expand(t.constant(start, torch.float32), [count + 1, width])
        return t.slice(t.node("ScatterND", filled, bags, updates, reduction=how), 0, 0, count)

    zero, one = t.constant(0, torch.float32), t.constant(1, torch.float32)
    sizes = scatter(0, t.node("Expand", one, t.node("Shape", bags)), 1, "add")
    if mode == "max":
        largest = scatter(-math.inf, rows, dim, "max")
        return t.node("Where", t.node("Equal", sizes, zero), zero, largest)
    sums = scatter(0, rows, dim, "add")
    return sums if mode == "sum" else t.node("Div", sums, t.node("Max", sizes, one))


def _bags(t: Call, table: Value, ids: Value, offsets: Value | None, *rest: Any) -> Value:
    weights, mode, padding_idx, shape = rest
    t.expect_whole_model("its own kernel is faster")
    t.expect_float32(table)
    number = partial(t.constant, dtype=torch.int64)
    count = math.prod(ids.shape)
    if offsets is None:
        bags = t.node("Div", count_up(t, 0, count), number(ids.shape[1]))
    else:
        zeros, ones = t.expand(number(0), [count + 1]), t.expand(number(1), offsets.shape)
        starts = t.node("ScatterElements", zeros, offsets, ones, reduction="add")
        bags = t.node("Sub", t.slice(t.node("CumSum", starts, number(0)), 0, 0, count), number(1))
    if padding_idx is not None:
        is_padding = t.node("Equal", ids, t.constant(padding_idx % table.shape[0], ids.dtype))
        bags = t.node("Where", t.reshape(is_padding, [count]), number(shape[0]), bags)
    rows = t.reshape(embedding(t, table, ids), [count, shape[1]])
    if weights is not None:
        rows = t.node("Mul", rows, t.reshape(t.cast(weights, torch.float32), [count, 1]))
    return _pooled(t, rows, t.unsqueeze(bags, 1), shape, mode)


@translates("embedding_bag")
def _torch_bags(t: Call, table: Value, ids: Value, offsets: Value, *rest: Any) -> Any:
    _, mode, _, weights = rest[:4]
    padding_idx = rest[5] if len(rest) > 5 else None
    settings = ("sum", "mean", "max")[mode], padding_idx, t.result[0].shape
    return [_bags(t, table, ids, offsets, weights, *settings), None, None, None]


@translates("bevel.embedding_bag")
def _own_bags(t: Call, table: Value, ids: Value, offsets: Any, weights: Any, *rest: Any) -> Value:
    dim, packing, mode, _, padding_idx = rest
    if packing:
        floats = t.fold(
            lambda rows: as_tensor(table_of(rows.clone(), dim, packing).dequantize("float32")),
            table,
        )
        table = Value(floats.origin, 0, t.result.new_empty((table.shape[0], dim)))
    return _bags(t, table, ids, offsets, weights, mode, padding_idx, t.result.shape)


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
