"""Lookups in one table."""

import operator
from typing import TYPE_CHECKING

import numpy as np

from bevel import _native
from bevel._arguments import choose
from bevel._arrays import Array, DType, as_ids, as_numpy, is_on_gpu, sliceable
from bevel.embedding._table import Table, pack_numbers, parts_of

if TYPE_CHECKING:
    from bevel._native import BatchParts, FeatureParts

MODES = ("sum", "mean", "max", "none")
POLICIES = ("error", "skip", "row0")


def feature_parts(
    table: int,
    key: int,
    name: str | None,
    mode: str,
    count: int,
    padding_idx: int | None,
    pruned: bool,
    remap: Array | None,
) -> "FeatureParts":
    """``count`` is the number of the table's rows."""
    padding = -1
    if padding_idx is not None:
        count = count if remap is None else len(remap)
        if not -count <= operator.index(padding_idx) < count:
            raise IndexError(f"padding_idx is {padding_idx}, but there are {count} ids")
        padding = padding_idx % count
    return pack_numbers(table, key, choose("mode", mode, MODES), padding, bool(pruned)), name, remap


_PLAIN_FEATURES = {mode: feature_parts(0, 0, None, mode, 0, None, False, None) for mode in MODES}


def _only_feature(
    table: Table | Array, mode: str, padding_idx: int | None, pruned: bool, remap: Array | None
) -> "FeatureParts":
    if padding_idx is None and remap is None and not pruned and mode in MODES:
        return _PLAIN_FEATURES[mode]
    count = 0 if padding_idx is None else table.shape[0]
    return feature_parts(0, 0, None, mode, count, padding_idx, pruned, remap)


def bag_parts(
    ids: Array, offsets: Array | None, weights: Array | None, closed: bool
) -> "BatchParts":
    return (
        1,
        ids,
        None,
        offsets if closed else None,
        None if closed else offsets,
        weights,
        None,
        None,
    )


def _look_up(
    table: Table | Array,
    feature: "FeatureParts",
    batch: "BatchParts",
    bags: int | None,
    dtype: DType | None,
    out: Array | None,
) -> Array:
    like = None
    if isinstance(table, Table):
        width = table.dim
    else:
        # The result follows the ids, unless the table is of another library than NumPy or theirs.
        like = None if isinstance(table, np.ndarray) or type(table) is type(batch[1]) else table
        table = sliceable(table, "the table")
        width = table.shape[-1] if table.ndim else 0
        if dtype is None and out is None and table.dtype.itemsize == 2:
            dtype = table.dtype
    shape = None if bags is None else (bags, width)
    return _native.embedding_lookup(
        like, batch, ((parts_of(table),), (feature,), 0), shape, dtype, out
    )[0]


def as_table(table: Table | Array) -> Table | Array:
    if isinstance(table, Table):
        return table
    if isinstance(table, (list, tuple)):
        return as_numpy(table, "the table", np.float32)
    if not hasattr(table, "__dlpack__") and not hasattr(table, "shape"):
        raise TypeError(f"table is a {type(table).__name__}, expected a Table or a matrix")
    return table


def bag(
    table: Table | Array,
    indices: Array,
    offsets: Array | None = None,
    mode: str = "sum",
    per_sample_weights: Array | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    *,
    pruned: bool = False,
    remap: Array | None = None,
    dtype: DType | None = None,
    out: Array | None = None,
) -> Array:
    """The "sum", "mean" or "max" of each bag of rows, as ``torch.nn.functional.embedding_bag``.

    ``offsets`` are where the bags start, and a matrix of indices is a bag for each row. An empty
    bag gives zeros. ``padding_idx`` is left out. ``remap`` gives each id its row, or -1 if it is
    pruned, and with ``pruned`` the id -1 is too. A pruned id adds nothing, but a mean counts it.
    The arithmetic is float32, and so is the result unless the table is a 16-bit matrix.
    """
    table, ids = as_table(table), as_ids(indices, "indices")
    if mode == "none":
        raise ValueError("mode is 'none': use lookup for rows that are not pooled")
    if offsets is None:
        if ids.ndim != 2:
            raise ValueError(f"indices has {ids.ndim} dimension(s): give offsets, or a matrix")
        bags = ids.shape[0]
    else:
        offsets = as_ids(offsets, "offsets")
        shape = offsets.shape
        bags = shape[0] if len(shape) == 1 else None
        if bags and include_last_offset:
            bags -= 1
    feature = _only_feature(table, mode, padding_idx, pruned, remap)
    if per_sample_weights is not None and isinstance(per_sample_weights, (list, tuple)):
        per_sample_weights = as_numpy(per_sample_weights, "per_sample_weights", np.float32)
    given = ids if ids is indices or isinstance(indices, (list, tuple)) else indices
    batch = bag_parts(given, offsets, per_sample_weights, include_last_offset)
    return _look_up(table, feature, batch, bags, dtype, out)


def lookup(
    table: Table | Array,
    indices: Array,
    padding_idx: int | None = None,
    *,
    pruned: bool = False,
    remap: Array | None = None,
    dtype: DType | None = None,
    out: Array | None = None,
) -> Array:
    """A row for each of a list or a matrix of ids, and zeros for one that is padding or pruned."""
    table, ids = as_table(table), as_ids(indices, "indices")
    if ids.ndim not in (1, 2):
        raise ValueError(f"indices has shape {list(ids.shape)}, expected a list or a matrix")
    feature = _only_feature(table, "none", padding_idx, pruned, remap)
    if ids.ndim == 1 and is_on_gpu(ids):  # as a matrix, it needs no offsets there
        batch, room = bag_parts(ids[None], None, None, False), None if out is None else out[None]
        rows = _look_up(table, feature, batch, None, dtype, room)
        return rows[0] if out is None else out
    starts = np.zeros(1, np.int64) if ids.ndim == 1 else None
    given = ids if isinstance(indices, (list, tuple)) else indices
    return _look_up(table, feature, bag_parts(given, starts, None, False), None, dtype, out)
