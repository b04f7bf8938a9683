"""Quantized operators on plain uint8 and int8 arrays.

A code ``q`` stands for ``(q - zero_point) * scale``. Results are the same, bit for bit, on every
processor and with any number of threads.
"""

from bevel._formats import publish
from bevel.quantized._conv import Conv1d, Conv2d
from bevel.quantized._grids import (
    PackedTensor,
    fake_quantize,
    fake_quantize_backward,
    quantize_packed,
)
from bevel.quantized._images import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    interpolate,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from bevel.quantized._linear import Linear, matmul
from bevel.quantized._operators import (
    add,
    cat,
    clamp,
    elu,
    gelu,
    hardsigmoid,
    hardswish,
    leaky_relu,
    mul,
    prelu,
    relu,
    relu6,
    requantize,
    sigmoid,
    silu,
    tanh,
    threshold,
)
from bevel.quantized._statistics import (
    batch_norm,
    group_norm,
    instance_norm,
    layer_norm,
    mean,
    softmax,
    std,
    topk,
)
from bevel.quantized._tensor import QTensor, choose_parameters, quantize

__all__ = [
    "Conv1d",
    "Conv2d",
    "Linear",
    "PackedTensor",
    "QTensor",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "add",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "cat",
    "choose_parameters",
    "clamp",
    "elu",
    "fake_quantize",
    "fake_quantize_backward",
    "gelu",
    "group_norm",
    "hardsigmoid",
    "hardswish",
    "instance_norm",
    "interpolate",
    "layer_norm",
    "leaky_relu",
    "matmul",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "mean",
    "mul",
    "prelu",
    "quantize",
    "quantize_packed",
    "relu",
    "relu6",
    "requantize",
    "sigmoid",
    "silu",
    "softmax",
    "std",
    "tanh",
    "threshold",
    "topk",
]

publish(__name__)
