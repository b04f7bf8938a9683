"""Convolution, pooling, resizing and sampling."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from bevel.torch._aten.nodes import same
from bevel.torch._aten.rules.views import count_up
from bevel.torch._aten.values import Call, Size, Unsupported, Value, translates

_SMALL_SIDES = 128  # together


def _each(numbers: Sequence[Size], axes: int) -> list[int]:
    """torch takes one number for all the axes."""
    return [int(n) for n in numbers] * (axes // len(numbers))


def _batched(t: Call, x: Value, axes: int, layer: Callable[[Value], Value]) -> Value:
    t.expect_float32(x)
    return layer(x) if x.ndim == axes + 2 else t.squeeze(layer(t.unsqueeze(x, 0)), 0)


@translates("convolution _convolution")
def _convolution(t: Call, x: Value, weight: Value, bias: Value | None, *rest: Any) -> Any:
    strides, padding, dilations, is_transposed, output_padding, groups = rest[:6]
    axes = weight.ndim - 2
    window = {"strides": _each(strides, axes), "dilations": _each(dilations, axes)}
    if padding == "same":
        pairs = zip(window["dilations"], weight.shape[2:], strict=True)
        totals = [dilation * (int(size) - 1) for dilation, size in pairs]
        window["pads"] = [n // 2 for n in totals] + [n - n // 2 for n in totals]
    elif padding != "valid":
        window["pads"] = _each(padding, axes) * 2
    if is_transposed:
        window["output_padding"] = _each(output_padding, axes)
    kind = "ConvTranspose" if is_transposed else "Conv"
    return _batched(
        t, x, axes, lambda x: t.node(kind, x, weight, bias, group=int(groups), **window)
    )


@translates("conv1d conv2d conv3d")
def _conv(t: Call, *arguments: Any) -> Any:
    return _convolution(t, *arguments[:6], False, None, arguments[6])


@translates("conv_transpose1d conv_transpose2d conv_transpose3d")
def _conv_transpose(t: Call, *arguments: Any) -> Any:
    output_padding, groups, dilations = arguments[5:]
    return _convolution(t, *arguments[:5], dilations, True, output_padding, groups)


def _pool(
    kind: str, axes: int, t: Call, x: Value, window: Sequence[Any], **attributes: Any
) -> Value:
    kernel, strides, padding = window
    attributes |= {
        "kernel_shape": _each(kernel, axes),
        "strides": _each(strides or kernel, axes),
        "pads": _each(padding, axes) * 2,
    }
    return _batched(t, x, axes, lambda x: t.node(kind, x, **attributes))


def _max_pool(axes: int, t: Call, x: Value, *rest: Any) -> Any:
    *window, dilations, ceil_mode = rest
    pooled = _pool(
        "MaxPool", axes, t, x, window, dilations=_each(dilations, axes), ceil_mode=ceil_mode
    )
    return [pooled, None] if isinstance(t.result, Sequence) else pooled


def _average_pool(axes: int, t: Call, x: Value, *rest: Any) -> Value:
    ceil_mode, counts_padding, *divisor = rest[3:]
    if any(divisor):
        raise Unsupported("it has divisor_override")
    return _pool(
        "AveragePool", axes, t, x, rest[:3], ceil_mode=ceil_mode, count_include_pad=counts_padding
    )


def _adaptive_pool(which: str, axes: int, t: Call, x: Value, counts: Sequence[Size]) -> Any:
    def pool(images: Value) -> Value:
        if all(same(count, 1) for count in counts):
            return t.node(f"Global{which}Pool", images)
        pairs = list(zip(x.shape[-axes:], _each(counts, axes), strict=True))
        if all(isinstance(size, int) and size % count == 0 for size, count in pairs):
            kernel = [size // count for size, count in pairs]
            return t.node(f"{which}Pool", images, kernel_shape=kernel, strides=kernel)
        kind = "ReduceMax" if which == "Max" else "ReduceMean"
        for axis, (size, count) in enumerate(pairs, 2):
            spans = ((i * size // count, ((i + 1) * size - 1) // count + 1) for i in range(count))
            parts = (t.node(kind, t.slice(images, axis, *span), t.ints([axis])) for span in spans)
            images = t.node("Concat", *parts, axis=axis)
        return images

    pooled = x if same(x.shape[-axes:], counts) else _batched(t, x, axes, pool)
    return [pooled, None] if which == "Max" else pooled


def _ignores_scale(t: Call, offset: float, size: Size, count: Size) -> Value:
    """torch's kernel for small images does, where it keeps or doubles a side."""
    is_small = t.result.ndim == 4 and offset == 0 and sum(t.result.shape[2:]) <= _SMALL_SIDES
    return t.constant(is_small & ((count == size) | (count == 2 * size)), torch.bool)


def _nearest(offset: float, t: Call, x: Value, _: Any, scales: Sequence[float] | None) -> Value:
    sizes = list(zip(x.shape[2:], t.result.shape[2:], strict=True))
    whole = scales or [next((n for n in range(1, 33) if same(b, n * a)), 0.5) for a, b in sizes]
    if all(scale == int(scale) for scale in whole):
        return t.node(
            "Resize",
            *(x, None, t.constant([1, 1, *whole], torch.float32)),
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
        )
    # torch finds each source in float32, which is not always the exact one.
    single = partial(t.constant, dtype=torch.float32)
    for axis, (size, count) in enumerate(sizes):
        step = t.node("Div", single(size), single(count))
        if scales:
            step = t.node(
                "Where", _ignores_scale(t, offset, size, count), step, single(1 / scales[axis])
            )
        centres = t.node("Add", single(count_up(t, 0, count)), single(offset))
        sources = t.cast(t.node("Mul", centres, step), torch.int64)
        sources = t.node("Min", sources, t.constant(size - 1, torch.int64))
        x = t.node("Gather", x, sources, axis=2 + axis)
    return x


def _interpolate(
    attributes: dict[str, Any], t: Call, x: Value, _: Any, aligns: bool, scales: Any
) -> Value:
    t.expect_float32(x)
    mode = "align_corners" if aligns else "half_pixel"
    targets: list[Value | None] = [None, t.ints(t.result.shape[2:])]
    if aligns and "antialias" in attributes:
        raise Unsupported("it has both antialias and align_corners")
    if scales and not aligns:
        for size, count, scale in zip(x.shape[2:], t.result.shape[2:], scales, strict=True):
            is_exact = float(np.float32(scale)) == scale
            if not is_exact and int(np.float32(int(size)) * np.float32(scale)) != count:
                raise Unsupported(f"a scale of {scale} gives another size in float32")
        targets = [t.constant(scales, torch.float32)]
        if attributes == {"mode": "linear"} and any(1 < scale < 2 for scale in scales):
            is_kept = t.node("Equal", t.ints(x.shape[2:]), t.ints(t.result.shape[2:]))
            targets = [t.node("Where", is_kept, t.constant(1, torch.float32), *targets)]
    attributes = attributes | {"axes": list(range(2, x.ndim))}
    return t.node("Resize", x, None, *targets, coordinate_transformation_mode=mode, **attributes)


for _axes in (1, 2, 3):
    translates(f"max_pool{_axes}d max_pool{_axes}d_with_indices")(partial(_max_pool, _axes))
    translates(f"avg_pool{_axes}d")(partial(_average_pool, _axes))
    translates(f"adaptive_avg_pool{_axes}d _adaptive_avg_pool{_axes}d")(
        partial(_adaptive_pool, "Average", _axes)
    )
    translates(f"adaptive_max_pool{_axes}d")(partial(_adaptive_pool, "Max", _axes))
    translates(f"aten.upsample_nearest{_axes}d.vec")(partial(_nearest, 0.0))
    translates(f"aten._upsample_nearest_exact{_axes}d.vec")(partial(_nearest, 0.5))

_ANTIALIAS = {"antialias": 1, "exclude_outside": 1}
_INTERPOLATIONS: dict[str, dict[str, Any]] = {
    "upsample_linear1d": {"mode": "linear"},
    "upsample_bilinear2d": {"mode": "linear"},
    "upsample_trilinear3d": {"mode": "linear"},
    "upsample_bicubic2d": {"mode": "cubic"},
    "_upsample_bilinear2d_aa": {"mode": "linear", **_ANTIALIAS},
    "_upsample_bicubic2d_aa": {"mode": "cubic", "cubic_coeff_a": -0.5, **_ANTIALIAS},
}
for _name, _attributes in _INTERPOLATIONS.items():
    translates(f"aten.{_name}.vec")(partial(_interpolate, _attributes))


@translates("grid_sampler grid_sampler_2d grid_sampler_3d")
def _grid_sample(t: Call, x: Value, grid: Value, mode: int, padding: int, aligns: bool) -> Value:
    t.expect_float32(x, grid)
    return t.node(
        "GridSample",
        x,
        grid,
        mode=("linear", "nearest", "cubic")[mode],
        padding_mode=("zeros", "border", "reflection")[padding],
        align_corners=aligns,
    )


@translates("torchvision.roi_align")
def _roi_align(t: Call, x: Value, boxes: Value, scale: float, *rest: Any) -> Value:
    height, width, samples, is_aligned = rest
    t.expect_float32(x, boxes)
    images = t.cast(t.squeeze(t.slice(boxes, 1, 0, 1), 1), torch.int64)
    return t.node(
        "RoiAlign",
        *(x, t.slice(boxes, 1, 1), images),
        coordinate_transformation_mode="half_pixel" if is_aligned else "output_half_pixel",
        output_height=int(height),
        output_width=int(width),
        sampling_ratio=max(samples, 0),
        spatial_scale=float(scale),
    )


@translates("torchvision.nms")
def _nms(t: Call, boxes: Value, scores: Value, threshold: float) -> Value:
    t.expect_whole_model("its shape depends on the data")
    t.expect_float32(boxes, scores)
    inputs = t.unsqueeze(boxes, 0), t.unsqueeze(scores, 0, 1), t.ints(boxes.shape[:1])
    kept = t.node("NonMaxSuppression", *inputs, t.constant([threshold], torch.float32))
    return t.node("Gather", kept, t.constant(2, torch.int64), axis=1)
