"""Norms and reductions.

``scale`` and ``zero_point`` are those of the result. Where they are optional, it keeps the input's.
Weights, biases and running statistics are floats.
"""

from collections.abc import Sequence

from bevel import _native
from bevel._arrays import Array
from bevel.quantized._tensor import QTensor


def batch_norm(
    x: QTensor,
    running_mean: Array,
    running_var: Array,
    scale: float,
    zero_point: int,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    relu: bool = False,
    *,
    out: Array | None = None,
) -> QTensor:
    """Normalize each channel of ``[N, C, ...]`` by the statistics given."""
    return _native.quantized_batch_norm(
        x, running_mean, running_var, (weight, bias, eps, relu), (scale, zero_point), out
    )


def group_norm(
    x: QTensor,
    num_groups: int,
    scale: float,
    zero_point: int,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    relu: bool = False,
    *,
    out: Array | None = None,
) -> QTensor:
    """Normalize each group of channels of each image of ``[N, C, ...]``."""
    if num_groups is None:
        raise TypeError("num_groups is None, expected an integer")
    return _native.quantized_group_norm(
        x, num_groups, (weight, bias, eps, relu), (scale, zero_point), out
    )


def instance_norm(
    x: QTensor,
    scale: float,
    zero_point: int,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    relu: bool = False,
    *,
    out: Array | None = None,
) -> QTensor:
    """Normalize each channel of each image of ``[N, C, ...]``."""
    return _native.quantized_group_norm(
        x, None, (weight, bias, eps, relu), (scale, zero_point), out
    )


def layer_norm(
    x: QTensor,
    normalized_shape: int | Sequence[int],
    scale: float,
    zero_point: int,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    relu: bool = False,
    *,
    out: Array | None = None,
) -> QTensor:
    """Normalize over the last dimensions, whose sizes are ``normalized_shape``."""
    return _native.quantized_layer_norm(
        x, normalized_shape, (weight, bias, eps, relu), (scale, zero_point), out
    )


def softmax(
    x: QTensor, dim: int, scale: float, zero_point: int, *, out: Array | None = None
) -> QTensor:
    """``exp(x)``, divided by its sum along ``dim``."""
    return _native.quantized_softmax(x, dim, (scale, zero_point), out)


def mean(
    x: QTensor,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    scale: float | None = None,
    zero_point: int | None = None,
    *,
    out: Array | None = None,
) -> QTensor:
    """The mean along the dimensions in ``dim``, or along all."""
    return _native.quantized_reduce(x, dim, keepdim, (scale, zero_point), None, out)


def std(
    x: QTensor,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    scale: float | None = None,
    zero_point: int | None = None,
    *,
    correction: float = 1,
    out: Array | None = None,
) -> QTensor:
    """The standard deviation along ``dim``, with ``n - correction`` degrees of freedom."""
    return _native.quantized_reduce(x, dim, keepdim, (scale, zero_point), float(correction), out)


def topk(
    x: QTensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[QTensor, Array]:
    """The ``k`` largest or smallest values along ``dim``, and their int64 indices.

    They are in order whatever ``sorted`` says, and equal values come in the order of their indices.
    """
    return _native.quantized_topk(x, k, dim, largest)
