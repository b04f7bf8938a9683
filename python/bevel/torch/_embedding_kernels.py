"""Those of torch's embedding operators that the extension does not serve by itself.

A TypeError leaves a call to the stock kernel. Bad ids and offsets in a call that is served raise
instead, since some would crash it.
"""

import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bevel import _native, embedding
from bevel._locks import LOCK
from bevel.embedding import Table

_SUM = 0
_KINDS = {"byte": "int8", "4bit": "int4", "2bit": "int2"}
_IDLE_SECONDS = 60

_unpacked: dict[int, list[Any]] = {}  # [torch's object, its table, when it was last used]


def _in_place(dtype: str, rows: Tensor) -> Table:
    if rows.ndim != 2:
        raise TypeError("the packed rows are not a matrix")
    dim = rows.shape[1] - 8 if dtype == "int8" else (rows.shape[1] - 4) * 8 // int(dtype[3:])
    return Table.from_packed(rows, dim, dtype, copy=False)


def _unpack(packed: Any) -> Table:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that quantized tensors are deprecated
        weight = torch.ops.quantized.embedding_bag_unpack(packed)
    scales = weight.q_per_channel_scales().float()
    factors = torch.stack([scales, -weight.q_per_channel_zero_points().float() * scales], 1)
    count, dim = weight.shape
    is_byte = weight.dtype == torch.quint8
    codes = weight.int_repr().reshape(count, -1)
    rows = torch.cat([codes, (factors if is_byte else factors.half()).view(torch.uint8)], 1)
    return Table.from_packed(rows, dim, "int8" if is_byte else "int4")


def _copied(dtype: str, packed: Any) -> Table:
    """torch's object hides its rows and its end, so a copy is kept until it has been idle."""
    key, now = hash(packed), time.monotonic()
    with LOCK:
        if (entry := _unpacked.get(key)) is None:
            for idle in [k for k, other in _unpacked.items() if now - other[2] > _IDLE_SECONDS]:
                del _unpacked[idle]
            entry = _unpacked[key] = [packed, _unpack(packed), now]
        entry[2] = now
    table: Table = entry[1]
    if table.dtype != dtype:
        raise TypeError(f"the rows are {table.dtype}")
    return table


def forget_copies() -> None:
    with LOCK:
        _unpacked.clear()


def _leaves_a_tail(ids: Tensor, offsets: Tensor) -> bool:
    """Whether closed offsets are sound, but end before the ids do."""
    if offsets.ndim != 1 or len(offsets) == 0 or offsets[0] != 0:
        return False
    return bool(offsets[-1] < ids.numel() and (offsets.diff() >= 0).all())


def _bag(
    dtype: str,
    packed: Any,
    ids: Tensor,
    offsets: Tensor | None = None,
    scale_grad: bool = False,
    mode: int = _SUM,
    pruned: bool = False,
    weights: Tensor | None = None,
    remap: Tensor | None = None,
    closed: bool = False,
) -> Tensor:
    if mode != _SUM or (pruned and remap is None):
        raise TypeError("torch sums whatever the mode, and needs a mapping for pruned rows")
    if weights is not None and weights.numel() == ids.numel():
        weights = weights.reshape(ids.shape)
    if not pruned or (remap is not None and remap.numel() == 1):  # which stands for none
        remap = None
    table = _copied(dtype, packed)
    try:
        out: Tensor = embedding.bag(table, ids, offsets, "sum", weights, closed, remap=remap)
    except (IndexError, ValueError) as error:
        if closed and offsets is not None and _leaves_a_tail(ids, offsets):
            raise TypeError("the last offset is less than the number of ids") from None
        raise RuntimeError(f"embedding_bag: {error}") from None
    return out


def _prepack(dtype: str, weight: Tensor, searches: bool = False, *search_settings: Any) -> Tensor:
    bits = int(dtype[3:])
    if searches or weight.ndim != 2 or weight.dtype != torch.float32 or weight.shape[1] * bits % 8:
        raise TypeError("only whole bytes of a float32 matrix, scaled by its extremes, are covered")
    shape = len(weight), _native.row_bytes(bits, 0, weight.shape[1])
    rows = weight.new_empty(shape, dtype=torch.uint8)
    _native.table_write(_in_place(dtype, rows)._parts(), None, weight)
    return rows


def _dequantize(dtype: str, rows: Tensor) -> Tensor:
    table = _in_place(dtype, rows)
    out: Tensor = table.dequantize(out=rows.new_empty(table.shape, dtype=torch.float32))
    return out


def kernels() -> dict[str, Callable[..., Any]]:
    found: dict[str, Callable[..., Any]] = {}
    for kind, dtype in _KINDS.items():
        name = f"embedding_bag_{kind}"
        forms: dict[str, Callable[..., Any]] = {
            name: partial(_bag, dtype),
            f"{name}_prepack": partial(_prepack, dtype),
            f"{name}_unpack": partial(_dequantize, dtype),
        }
        found |= {f"quantized::{n}": f for n, f in forms.items() if hasattr(torch.ops.quantized, n)}
    return found
