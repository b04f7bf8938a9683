"""ATen's random operators as CUDA runs them, with torch's rules for strides."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bevel import _native
from bevel.random import Generator


class UnmatchedError(Exception):
    """A call whose numbers on a GPU are not known. The text says which kind."""


def _memory_order(x: Tensor) -> list[int]:
    return sorted(range(x.ndim), key=lambda d: -x.stride()[d])


def _target(x: Tensor) -> Tensor:
    """What to fill in C order, in place of ``x``."""
    if x.is_contiguous():
        return x.detach()
    ordered = x.detach().permute(_memory_order(x))
    if not ordered.is_contiguous() and ordered.stride(0) * len(ordered) * x.element_size() > 2**31:
        raise UnmatchedError("on a tensor with gaps that spans over 2 GiB")
    return ordered


def _uniform(g: Generator, x: Tensor, low: float = 0, high: float = 1) -> Tensor:
    g.rand(low=low, high=high, out=_target(torch.view_as_real(x) if x.is_complex() else x))
    return x


def _normal(g: Generator, x: Tensor, mean: float = 0, std: float = 1) -> Tensor:
    if x.is_complex():
        _normal(g, torch.view_as_real(x), mean, std / math.sqrt(2))
    else:
        g.randn(mean=mean, std=std, out=_target(x))
    return x


def _normal_of_tensors(
    g: Generator, mean: Tensor | float, std: Tensor | float = 1.0, *, out: Tensor | None = None
) -> Tensor:
    tensors = torch.broadcast_tensors(*(x for x in (mean, std) if isinstance(x, Tensor)))  # type: ignore[no-untyped-call]
    if isinstance(std, Tensor) and (std.is_complex() or not (std >= 0).all()):
        raise ValueError("std has an element that is not 0 or more")
    out = tensors[0].new_empty(tensors[0].shape) if out is None else out.resize_(tensors[0].shape)
    if isinstance(std, Tensor):
        return _normal(g, out).mul_(std).add_(mean)
    return _normal(g, out, 0, std).add_(mean)


def _largest_integer(dtype: torch.dtype) -> int:
    if dtype.is_floating_point:
        return round(2 / torch.finfo(dtype).eps)
    return 1 if dtype == torch.bool else min(torch.iinfo(dtype).max, 2**63 - 1)


def _integers_from(g: Generator, x: Tensor, low: int, high: int | None) -> Tensor:
    if high is None:
        high = 2**63 if low == -(2**63) else _largest_integer(x.dtype) + 1
    g.randint(low, high, out=_target(x))
    return x


def _integers(g: Generator, x: Tensor, high: int | None = None) -> Tensor:
    if high is None and x.dtype == torch.int32:  # its range of 2^31 takes single words
        raise UnmatchedError("without bounds on int32")
    return _integers_from(g, x, 0, high)


def _bernoulli(g: Generator, x: Tensor, p: float = 0.5) -> Tensor:
    g.bernoulli(float(p), out=_target(x))
    return x


def _agreed_order(tensors: Sequence[Tensor]) -> list[int]:
    """Two dimensions change places where some tensor would gain by it and none would lose."""
    order = [d for d, size in enumerate(tensors[0].shape) if size != 1]
    for i in range(len(order)):
        for j in range(i + 1, len(order)):
            gains = [x.stride(order[j]) - x.stride(order[i]) for x in tensors]
            if max(gains) > 0 and min(gains) >= 0:
                order[i], order[j] = order[j], order[i]
    return order + [d for d, size in enumerate(tensors[0].shape) if size == 1]


def _bernoulli_each(g: Generator, x: Tensor, p: Tensor) -> Tensor:
    if p.is_floating_point():
        p = p.to(torch.float64 if x.dtype == torch.float64 else torch.float32)
    p = p.expand(x.shape)
    order = _agreed_order([x, p])
    g.bernoulli(p.permute(order), out=x.detach().permute(order))
    return x


def _bernoulli_out(g: Generator, p: Tensor, *, out: Tensor) -> Tensor:
    return _bernoulli_each(g, out.resize_(p.shape), p)


def dropout_layout(x: Tensor) -> tuple[list[int] | None, int]:
    """The order of dimensions in which the GPU numbers the elements, or None, and its width."""
    order = None if x.is_contiguous() else _memory_order(x)
    if order and not x.permute(order).is_contiguous():
        return None, 1
    width = math.gcd(16 // x.element_size(), x.numel(), x.storage_offset())
    return order if width > 1 else None, width


def _native_dropout(g: Generator, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    order, width = dropout_layout(x)
    out, mask = torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)
    views = [t if order is None else t.permute(order) for t in (x, out, mask)]
    _native.dropout((g, None), width, views[0], p, views[1], views[2])
    return out, mask


KERNELS: dict[str, Callable[..., Any]] = {
    "aten::uniform_": _uniform,
    "aten::normal_": _normal,
    **{
        f"aten::normal.{arguments}{form}": _normal_of_tensors
        for arguments in ("Tensor_float", "float_Tensor", "Tensor_Tensor")
        for form in ("", "_out")
    },
    "aten::random_": _integers,
    "aten::random_.to": _integers,
    "aten::random_.from": _integers_from,
    "aten::bernoulli_.float": _bernoulli,
    "aten::bernoulli_.Tensor": _bernoulli_each,
    "aten::bernoulli.out": _bernoulli_out,
    "aten::native_dropout": _native_dropout,
}
"""Each takes the generator, and then the operator's arguments without theirs."""
