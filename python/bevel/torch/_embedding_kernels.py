"""The bags behind torch's quantized modules, whose rows are hidden in an object.

torch's C interface cannot pass that object, and a kernel in Python would slow every small call. So
these stand in for Python's calls of the two operators, find a copy of the rows, and call the
kernel of the operator that takes rows.
"""

import time
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bevel._locks import LOCK
from bevel.torch import _served
from bevel.torch._overrides import Kernel

_IDLE_SECONDS = 60


@dataclass(slots=True)
class _Copy:
    packed: Any  # torch's object, whose address is the key
    bits: int
    rows: Tensor
    last_used: float


_copies: dict[int, _Copy] = {}


def _unpack(packed: Any) -> _Copy:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that quantized tensors are deprecated
        weight = torch.ops.quantized.embedding_bag_unpack(packed)
    scales = weight.q_per_channel_scales().float()
    factors = torch.stack([scales, -weight.q_per_channel_zero_points().float() * scales], 1)
    is_byte = weight.dtype == torch.quint8
    codes = weight.int_repr().reshape(len(weight), -1)
    rows = torch.cat([codes, (factors if is_byte else factors.half()).view(torch.uint8)], 1)
    return _Copy(packed, 8 if is_byte else 4, rows, time.monotonic())


def _make_copy(packed: Any) -> _Copy:
    """torch's object also hides its end, so a copy is kept until it has been idle."""
    key, now = hash(packed), time.monotonic()
    with LOCK:
        if key not in _copies:
            for idle in [k for k, copy in _copies.items() if now - copy.last_used > _IDLE_SECONDS]:
                del _copies[idle]
            _copies[key] = _unpack(packed)
        return _copies[key]


def forget_copies() -> None:
    with LOCK:
        _copies.clear()


def _bag(
    bits: int,
    pool: Kernel,
    packed: Any,
    /,
    indices: Tensor,
    offsets: Tensor | None = None,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    pruned_weights: bool = False,
    per_sample_weights: Tensor | None = None,
    compressed_indices_mapping: Tensor | None = None,
    include_last_offset: bool = False,
) -> Any:
    copy = _copies.get(hash(packed)) or _make_copy(packed)
    copy.last_used = time.monotonic()
    if copy.bits != bits:
        raise RuntimeError(f"embedding_bag: the rows are int{copy.bits}, expected int{bits}")
    pooling = scale_grad_by_freq, mode, pruned_weights, per_sample_weights
    return pool(
        copy.rows, indices, offsets, *pooling, compressed_indices_mapping, include_last_offset
    )


def kernels() -> dict[str, Kernel]:
    names = {8: "quantized::embedding_bag_byte", 4: "quantized::embedding_bag_4bit"}
    return {
        name: partial(_bag, bits, _served.shortcut(f"{name}_rowwise_offsets", counts=False))
        for bits, name in names.items()
        if _served.is_served(f"{name}_rowwise_offsets")
    }
