"""Deformable convolution, deformable attention and DCN as differentiable torch operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bevel import _native
from bevel._dcn import split_v3, split_v4
from bevel._windows import Pair, pair, window
from bevel.torch._transforms import refuse_jvp

_DEVICES = ("cpu", "cuda")


def allows_tf32() -> bool:
    """The setting for matrix products, which torchvision's kernel follows too."""
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)  # from torch 2.9, where it rules
    return bool(matmul.allow_tf32 if precision is None else precision == "tf32")


def _stand_ins(gradients: Sequence[Tensor | None], like: Tensor) -> list[Tensor]:
    """An operator cannot return None, so a gradient that was not wanted is empty."""
    return [like.new_empty(0) if g is None else g for g in gradients]


def _fake_gradients(inputs: Sequence[Tensor], wanted: Sequence[bool], like: Tensor) -> list[Tensor]:
    return _stand_ins(
        [x.new_empty(x.shape) if w else None for x, w in zip(inputs, wanted, strict=True)], like
    )


def _only_wanted(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    return [gradient if w else None for gradient, w in zip(gradients, wanted, strict=True)]


@torch.library.custom_op("bevel::deform_conv2d", mutates_args=(), device_types=_DEVICES)
def _conv(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Sequence[int],
) -> Tensor:
    result: Tensor = _native.conv2d(
        input,
        offset,
        mask,
        weight,
        bias,
        tuple(geometry),
        follow_layout=False,
        tf32=input.is_cuda and allows_tf32(),
    )
    return result


@_conv.register_fake
def _(input: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor, *_: Any) -> Tensor:
    return input.new_empty((input.shape[0], weight.shape[0], *offset.shape[2:]))


@torch.library.custom_op("bevel::deform_conv2d_backward", mutates_args=(), device_types=_DEVICES)
def _conv_backward(
    grad: Tensor,
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    geometry: Sequence[int],
    wanted: Sequence[bool],
) -> list[Tensor]:
    gradients = _native.conv2d_backward(
        grad,
        input,
        offset,
        mask,
        weight,
        tuple(geometry),
        wanted=tuple(wanted),
        tf32=input.is_cuda and allows_tf32(),
    )
    return _stand_ins(gradients, grad)


@_conv_backward.register_fake
def _(
    grad: Tensor, input: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor, *settings: Any
) -> list[Tensor]:
    inputs = input, offset, grad if mask is None else mask, weight, weight[:, 0, 0, 0]
    return _fake_gradients(inputs, settings[-1], grad)


def _save_conv(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.geometry = inputs[-1]


def _conv_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad[:5]
    gradients = _conv_backward(grad, *ctx.saved_tensors, ctx.geometry, wanted)
    return *_only_wanted(gradients, wanted), None


_conv.register_autograd(_conv_gradients, setup_context=_save_conv)


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """``bevel.deform.conv2d``, with gradients. The result is NCHW in memory.

    On a GPU it uses TF32 if torch's matrix products may.
    """
    result: Tensor = _conv(input, offset, mask, weight, bias, window(stride, padding, dilation))
    return result


@torch.library.custom_op("bevel::deform_attention", mutates_args=(), device_types=_DEVICES)
def _attention(value: Tensor, levels: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    result: Tensor = _native.attention(value, levels, locations, weights)
    return result


@_attention.register_fake
def _(value: Tensor, levels: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    return value.new_empty((value.shape[0], locations.shape[1], value.shape[2] * value.shape[3]))


@torch.library.custom_op("bevel::deform_attention_backward", mutates_args=(), device_types=_DEVICES)
def _attention_backward(
    grad: Tensor,
    value: Tensor,
    levels: Tensor,
    locations: Tensor,
    weights: Tensor,
    wanted: Sequence[bool],
) -> list[Tensor]:
    return _stand_ins(
        _native.attention_backward(grad, value, levels, locations, weights, tuple(wanted)), grad
    )


@_attention_backward.register_fake
def _(
    grad: Tensor,
    value: Tensor,
    levels: Tensor,
    locations: Tensor,
    weights: Tensor,
    wanted: Sequence[bool],
) -> list[Tensor]:
    return _fake_gradients((value, locations, weights), wanted, grad)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*(x for x in inputs if isinstance(x, Tensor)))
    ctx.settings = [x for x in inputs if not isinstance(x, Tensor)]


def _attention_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wanted = [ctx.needs_input_grad[i] for i in (0, 2, 3)]
    value, *others = _only_wanted(_attention_backward(grad, *ctx.saved_tensors, wanted), wanted)
    return value, None, *others


_attention.register_autograd(_attention_gradients, setup_context=_save_inputs)


def multi_scale_attention(
    value: Tensor,
    spatial_shapes: Tensor | Sequence[Sequence[int]],
    locations: Tensor,
    weights: Tensor,
) -> Tensor:
    """``bevel.deform.multi_scale_attention``, with gradients."""
    result: Tensor = _attention(value, torch.as_tensor(spatial_shapes), locations, weights)
    return result


@torch.library.custom_op("bevel::dcn", mutates_args=(), device_types=_DEVICES)
def _dcn(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    geometry: Sequence[int],
    kernel: Sequence[int],
    scale: float,
    remove_center: bool,
) -> Tensor:
    result: Tensor = _native.dcn(
        input, offset, mask, tuple(geometry), (tuple(kernel), scale, remove_center)
    )
    return result


@_dcn.register_fake
def _(input: Tensor, offset: Tensor, *_: Any) -> Tensor:
    return input.new_empty((*offset.shape[:3], input.shape[3]))


@torch.library.custom_op("bevel::dcn_backward", mutates_args=(), device_types=_DEVICES)
def _dcn_backward(
    grad: Tensor,
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    geometry: Sequence[int],
    kernel: Sequence[int],
    scale: float,
    remove_center: bool,
    wanted: Sequence[bool],
) -> list[Tensor]:
    settings = tuple(geometry), (tuple(kernel), scale, remove_center)
    return _stand_ins(
        _native.dcn_backward(grad, input, offset, mask, *settings, wanted=tuple(wanted)), grad
    )


@_dcn_backward.register_fake
def _(grad: Tensor, input: Tensor, offset: Tensor, mask: Tensor, *settings: Any) -> list[Tensor]:
    return _fake_gradients((input, offset, mask), settings[-1], grad)


def _dcn_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad[:3]
    gradients = _dcn_backward(grad, *ctx.saved_tensors, *ctx.settings, wanted)
    return *_only_wanted(gradients, wanted), *[None] * len(ctx.settings)


_dcn.register_autograd(_dcn_gradients, setup_context=_save_inputs)
for _name in ("deform_conv2d", "deform_attention", "dcn"):
    refuse_jvp(f"bevel::{_name}", f"bevel::{_name}_backward")


def dcn_v3(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    kernel_size: Pair = 3,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
) -> Tensor:
    """``bevel.deform.dcn_v3``, with gradients."""
    parts = split_v3(offset, mask, kernel_size, remove_center, groups)
    geometry = window(stride, padding, dilation), pair(kernel_size, "kernel_size")
    result: Tensor = _dcn(input, *parts, *geometry, offset_scale, remove_center)
    return result


def dcn_v4(
    input: Tensor,
    offset_mask: Tensor,
    kernel_size: Pair = 3,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
) -> Tensor:
    """``bevel.deform.dcn_v4``, with gradients."""
    parts = split_v4(offset_mask, kernel_size, remove_center, groups)
    geometry = window(stride, padding, dilation), pair(kernel_size, "kernel_size")
    result: Tensor = _dcn(input, *parts, *geometry, offset_scale, remove_center)
    return result
