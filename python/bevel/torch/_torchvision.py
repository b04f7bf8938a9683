"""Kernels with the signatures of torchvision's operators."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bevel import _native

PACKAGE = "torchvision"


def _window(
    input: Tensor, weight: Tensor, offset: Tensor, settings: tuple[int, ...]
) -> tuple[int, ...]:
    stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w, groups, offset_groups, _ = settings
    # Bevel takes the groups from the shapes, as torchvision's own function does.
    if input.ndim == weight.ndim == offset.ndim == 4 and (
        input.shape[1] != groups * weight.shape[1]
        or offset.shape[1] != 2 * offset_groups * weight.shape[2] * weight.shape[3]
    ):
        raise ValueError(
            f"dimension 1 of input ({input.shape[1]}) and of offset ({offset.shape[1]}) do not "
            f"suit {groups} groups, {offset_groups} offset groups and weight {list(weight.shape)}"
        )
    return stride_h, stride_w, pad_h, pad_w, pad_h, pad_w, dilation_h, dilation_w


def _forward(
    input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *settings: int
) -> Tensor:
    if input.dtype == torch.bfloat16 and weight.dtype == torch.float32:
        weight = weight.bfloat16()  # what autocast does to an ordinary convolution
    window, use_mask = _window(input, weight, offset, settings), settings[-1]
    # Always NCHW, since compiled models hold the result to the stock kernel's strides.
    result: Tensor = _native.conv2d(
        input,
        offset,
        mask if use_mask else None,
        weight,
        bias,
        window,
        follow_layout=False,
        tf32=False,
    )
    return result


def _backward(
    grad_out: Tensor,
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor,
    bias: Tensor,
    *settings: int,
) -> tuple[Tensor, ...]:
    window, use_mask = _window(input, weight, offset, settings), settings[-1]
    grad_input, grad_offset, grad_mask, grad_weight, grad_bias = _native.conv2d_backward(
        grad_out,
        input,
        offset,
        mask if use_mask else None,
        weight,
        window,
        wanted=(True,) * 5,
        tf32=False,
    )
    if not use_mask:
        grad_mask = mask.new_zeros(mask.shape)
    return grad_input, grad_weight, grad_offset, grad_mask, grad_bias.to(bias.dtype)


def _guard(input: Tensor, offset: Tensor, settings: tuple[int, ...], refusal: Exception) -> None:
    """Raises for a call that Bevel does not cover, and that would crash torchvision's kernel."""
    stride_h, stride_w, _, _, _, _, groups, offset_groups, _ = settings
    if min(stride_h, stride_w, groups, offset_groups) < 1:
        problem = "strides and groups must be 1 or more"
    elif 0 in input.shape[2:]:
        problem = "the image is empty"
    elif offset.isnan().any():
        problem = "an offset is NaN"
    else:
        return
    raise RuntimeError(f"deform_conv2d: {problem} (Bevel: {refusal})") from None


def _guarded(kernel: Callable[..., Any], first: int, *args: Any) -> Any:
    """``input`` is the argument ``first``."""
    try:
        return kernel(*args)
    except (TypeError, ValueError, OverflowError) as refusal:
        _guard(args[first], args[first + 2], args[first + 5 :], refusal)
        raise


def is_loaded() -> bool:
    return hasattr(torch.ops.torchvision, "deform_conv2d")


def kernels() -> dict[str, Callable[..., Any]]:
    return {
        "torchvision::deform_conv2d": partial(_guarded, _forward, 0),
        "torchvision::_deform_conv2d_backward": partial(_guarded, _backward, 1),
    }
