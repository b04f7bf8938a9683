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

_MODES = {0: "sum", 1: "mean", 2: "max"}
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
        raise RuntimeError(f"embedding_bag: the rows are {table.dtype}, expected {dtype}")
    return table


def forget_copies() -> None:
    with LOCK:
        _unpacked.clear()


def _ids_in_bags(ids: Tensor, offsets: Tensor | None, closed: bool) -> int:
    """Those after a closing offset, or without any offset, are in none."""
    if offsets is None or ids.ndim != 1 or offsets.ndim != 1:
        return ids.numel()
    return int(offsets[-1]) if closed and len(offsets) else ids.numel() * bool(len(offsets))


def _describe(error: Exception, ids: Tensor, rows: int) -> str:
    """With torch's own words first, where it has some."""
    flat = ids.flatten()
    for at in ((flat < 0) | (flat >= rows)).nonzero().flatten()[:1].tolist():
        return f"Index {at} is out of bounds: {int(flat[at])}, range 0 to {rows} (Bevel: {error})"
    return f"embedding_bag: {error}"


def _bag(
    dtype: str,
    packed: Any,
    ids: Tensor,
    offsets: Tensor | None = None,
    scale_grad: bool = False,
    mode: int = 0,
    pruned: bool = False,
    weights: Tensor | None = None,
    remap: Tensor | None = None,
    closed: bool = False,
) -> Tensor:
    if pruned and remap is None:
        raise TypeError("pruned rows need a mapping")
    if mode not in _MODES:
        raise RuntimeError(f"embedding_bag: mode is {mode}, expected one of {_MODES}")
    if weights is not None and weights.numel() == ids.numel():
        weights = weights.reshape(ids.shape)
    if not pruned or (remap is not None and remap.numel() == 1):  # which stands for none
        remap = None
    table = _copied(dtype, packed)
    try:
        out: Tensor = embedding.bag(table, ids, offsets, _MODES[mode], weights, closed, remap=remap)
    except IndexError as error:
        message = _describe(error, ids, len(table)) if remap is None else f"embedding_bag: {error}"
        raise RuntimeError(message) from None
    except ValueError as error:
        if 0 <= (used := _ids_in_bags(ids, offsets, closed)) < ids.numel():
            weights = None if weights is None else weights[:used]
            return _bag(
                dtype,
                packed,
                ids[:used],
                offsets,
                False,
                mode,
                remap is not None,
                weights,
                remap,
                closed,
            )
        raise RuntimeError(f"embedding_bag: {error}") from None
    return out


def _prepack(dtype: str, weight: Tensor, searches: bool = False, *search_settings: Any) -> Tensor:
    bits = int(dtype[3:])
    if searches or weight.ndim != 2 or weight.dtype != torch.float32 or weight.shape[1] * bits % 8:
        raise TypeError("only whole bytes of a float32 matrix, scaled by its extremes, are covered")
    shape = len(weight), _native.row_bytes(bits, 0, weight.shape[1])
    rows = weight.new_empty(shape, dtype=torch.uint8)
    try:
        _native.table_write(weight, _in_place(dtype, rows)._parts())
    except ValueError as error:
        if weight.isfinite().all():  # torch would make that row NaN
            raise RuntimeError(f"embedding_bag_prepack: {error}") from None
        raise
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
