"""Fake quantization with gradients, for quantization-aware training."""

from typing import Any

import torch
from torch import Tensor

from bevel import quantized
from bevel.torch._transforms import refuse_jvp


@torch.library.custom_op("bevel::fake_quantize", mutates_args=(), device_types="cpu")
def _forward(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    low: int,
    high: int,
    axis: int | None,
    learnable: bool,
    grad_factor: float,
) -> Tensor:
    out = torch.empty_like(x)
    quantized.fake_quantize(x, scale, zero_point, low, high, axis, learnable=learnable, out=out)
    return out


@_forward.register_fake
def _(x: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(x)


@torch.library.custom_op("bevel::fake_quantize_backward", mutates_args=(), device_types="cpu")
def _backward(
    grad: Tensor,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    low: int,
    high: int,
    axis: int | None,
    learnable: bool,
    grad_factor: float,
) -> list[Tensor]:
    results = quantized.fake_quantize_backward(
        grad,
        x,
        scale,
        zero_point,
        low,
        high,
        axis,
        learnable=learnable,
        grad_factor=grad_factor,
        out=torch.empty_like(x),
    )
    return list(results) if learnable else [results]


@_backward.register_fake
def _(
    grad: Tensor,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    low: int,
    high: int,
    axis: int | None,
    learnable: bool,
    grad_factor: float,
) -> list[Tensor]:
    of_parameters = [x.new_empty(scale.numel(), dtype=torch.float32) for _ in range(2 * learnable)]
    return [torch.empty_like(x), *of_parameters]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, scale, zero_point, *ctx.settings = inputs
    # An observer may update the parameters in place before the backward pass.
    ctx.save_for_backward(x, scale.clone(), zero_point.clone())


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    _, *parameters = ctx.saved_tensors
    results: list[Any] = _backward(grad, *ctx.saved_tensors, *ctx.settings)
    for i, like in enumerate(parameters[: len(results) - 1], 1):
        shared = like.numel() == 1  # one zero point may serve all channels
        results[i] = (results[i].sum() if shared else results[i]).view(like.shape).to(like.dtype)
    return *results, *[None] * (3 + len(ctx.settings) - len(results))


_forward.register_autograd(_gradients, setup_context=_save)
refuse_jvp("bevel::fake_quantize", "bevel::fake_quantize_backward")


def _as_tensor(value: Tensor | float) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.tensor(
        value, dtype=torch.int64 if isinstance(value, int) else torch.float32, device="cpu"
    )


def fake_quantize(
    x: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | float,
    quant_min: int = 0,
    quant_max: int = 255,
    axis: int | None = None,
    *,
    learnable: bool = False,
    grad_factor: float = 1.0,
) -> Tensor:
    """``bevel.quantized.fake_quantize``, differentiable as if the rounding were not there.

    The gradient reaches ``x`` where it was not clamped. With ``learnable`` it also reaches
    ``scale`` and ``zero_point``, multiplied by ``grad_factor``.
    """
    parameters = [_as_tensor(value) for value in (scale, zero_point)]
    if not learnable:
        parameters = [value.detach() for value in parameters]
    result: Tensor = _forward(x, *parameters, quant_min, quant_max, axis, learnable, grad_factor)
    return result
