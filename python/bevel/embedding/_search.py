"""The exact top k rows of a table."""

from typing import TYPE_CHECKING, Any

import numpy as np

from bevel import _native
from bevel._arguments import choose
from bevel._arrays import Array, as_ids, as_numpy
from bevel.embedding._bag import as_table
from bevel.embedding._table import Table, parts_of

if TYPE_CHECKING:
    from bevel._native import SearchOptions


def _exclusions(given: Any) -> tuple[Array | None, Array | None]:
    """All the rows, and where each query's begin unless they share them."""
    if given is None:
        return None, None
    given = list(given) if isinstance(given, set | frozenset | range) else given
    if isinstance(given, list | tuple) and given and np.iterable(given[0]):
        lists = [as_numpy(list(x) if isinstance(x, set) else x, "exclude") for x in given]
        if any(rows.ndim != 1 for rows in lists):
            raise ValueError("exclude is not a list of rows, nor one such list for each query")
        filled = [rows for rows in lists if len(rows)]
        if others := [rows.dtype for rows in filled if rows.dtype.kind not in "iu"]:
            raise TypeError(f"exclude has type {others[0]}, expected integers")
        return np.concatenate([np.zeros(0, np.int64), *filled], dtype=np.int64), np.cumsum(
            [0, *map(len, lists)]
        )
    rows = as_ids(given, "exclude")
    if rows.ndim != 2:
        return rows, None
    return rows.reshape(-1), np.arange(rows.shape[0] + 1) * rows.shape[1]


def search_arguments(queries: Array, metric: str, exclude: Any) -> "tuple[Array, SearchOptions]":
    if isinstance(queries, list | tuple):
        queries = as_numpy(queries, "queries", np.float32)
    rows, offsets = _exclusions(exclude)
    if offsets is not None and getattr(queries, "ndim", None) in (1, 2):
        count = queries.shape[0] if queries.ndim == 2 else 1
        if len(offsets) - 1 != count:
            raise ValueError(f"exclude has {len(offsets) - 1} lists, but there are {count} queries")
    return queries, (choose("metric", metric, ("inner_product", "cosine")), rows, offsets)


def search(
    table: Table | Array,
    queries: Array,
    k: int,
    metric: str = "inner_product",
    exclude: Any = None,
) -> tuple[Array, Array]:
    """The float32 scores and the int64 numbers of each query's ``k`` best rows, best first.

    ``queries`` is [queries, width] or [width], and the results [queries, k] or [k]. ``metric`` is
    "inner_product" or "cosine". Ties go to the lower row, and NaN comes last. ``exclude`` is a list
    of rows, or one list for each query, or a matrix; it may be padded with -1. Where it leaves
    fewer than ``k`` rows, the rest are -1 and score -inf.
    """
    queries, options = search_arguments(queries, metric, exclude)
    return _native.embedding_search(queries, parts_of(as_table(table)), k, options)
