"""A whole recommender in one file, which C scores without Python, and batches for it."""

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from bevel import _files, _native, _regions
from bevel._arguments import by_name, choose, expect_dicts
from bevel._arrays import Array, DType, as_ids
from bevel._locks import LOCK
from bevel._raw_ids import raw_ids as as_raw_ids
from bevel._regions import Path
from bevel.embedding import Table
from bevel.embedding._bag import POLICIES
from bevel.embedding._collection import describe
from bevel.embedding._search import search_arguments
from bevel.jagged import KeyedJagged
from bevel.network import Network

if TYPE_CHECKING:
    from bevel._native import BatchParts

__all__ = ["Feature", "IdMap", "Model", "save", "save_batch", "save_network"]

Layer: TypeAlias = tuple[Array, Array | None]
"""A float weight [outputs, inputs], and a bias [outputs] or None."""

CrossLayer: TypeAlias = tuple[Array, Array, Array | None]
"""Float ``down`` [rank, width], ``up`` [width, rank], and a bias [width] or None."""


_POOLINGS = ("sum", "mean", "max", "none")


def _request(batch: Any) -> "tuple[tuple[str, ...], BatchParts]":
    if hasattr(batch, "weights_or_none"):
        batch = KeyedJagged.from_torchrec(batch)
    described = describe(batch)
    return tuple(described.keys), described.parts


def _samples(batch: Any, key: str) -> int:
    """In a batch that has the key, which is a ``KeyedJagged`` or TorchRec's."""
    if hasattr(batch, "weights_or_none"):
        batch = KeyedJagged.from_torchrec(batch)
    is_plain = not batch.variable_stride or batch.inverse_indices is not None or key not in batch
    return int(batch.stride if is_plain else batch.stride_per_key[batch.keys.index(key)])


class Model:
    """An exported recommender. Threads may share one.

    ``tables`` is "copy", into resident memory that takes the keywords of ``bevel.memory.empty``;
    "prefault", mapped and read in now; or "map", read as they are used. A bad id is an "error", or
    with "skip" is left out, or with "row0" reads row 0. Then ``bad_ids`` counts it.
    """

    keys: tuple[str, ...]
    """Those that a batch must have."""
    dense_width: int
    outputs: int
    columns: dict[str, slice]
    """Where each of the network's results lies among a sample's ``outputs`` scores."""
    weighted: bool | None
    """True if a batch must have weights, False if they are ignored, None if it must have none."""

    def __init__(
        self, path: Path, tables: str = "copy", on_bad_id: str = "error", **memory_options: Any
    ) -> None:
        opened = _native.model_open(
            os.fsencode(path),
            choose("tables", tables, ("copy", "prefault", "map")),
            choose("on_bad_id", on_bad_id, POLICIES),
            _regions.options(**memory_options) if memory_options else None,
        )
        self._handle, keys, self.dense_width, self.outputs, self.weighted, results = opened
        self.keys = tuple(keys)
        ends = accumulate(width for _, width in results)
        self.columns = {
            name: slice(end - width, end) for (name, width), end in zip(results, ends, strict=True)
        }
        self.bad_ids = 0

    def score(self, dense: Array | None, batch: KeyedJagged, *, out: Array | None = None) -> Array:
        """Float32 scores: [samples], or [samples, outputs] if there are several.

        ``dense`` is [samples, dense_width], or None for a model without dense features. The batch,
        which may be TorchRec's too, has the model's keys in any order, and may have others.
        """
        keys, parts = _request(batch)
        samples = _samples(batch, self.keys[0]) if dense is None else 0
        scores, bad_ids = _native.model_score(self._handle, dense, keys, parts, samples, out)
        if bad_ids:
            with LOCK:
                self.bad_ids += bad_ids
        return scores

    def summary(self) -> str:
        """The network's inputs, outputs and nodes, and which layers are int8, for printing."""
        return _native.model_summary(self._handle).rstrip("\n")

    def apply(self, path: Path) -> None:
        """Apply the next delta of ``bevel.live``, while other threads go on scoring.

        Each request sees all of it or none. After an error or an interrupt nothing has changed.
        """
        _native.model_apply(self._handle, os.fsencode(path))

    @property
    def version(self) -> int:
        """How many deltas it has applied."""
        return _native.model_version(self._handle)

    def search(
        self, table: str, queries: Array, k: int, metric: str = "inner_product", exclude: Any = None
    ) -> tuple[Array, Array]:
        """``bevel.embedding.search`` in one of its tables, as its deltas have left it."""
        queries, options = search_arguments(queries, metric, exclude)
        return _native.model_search(queries, self._handle, table, k, options)

    def __repr__(self) -> str:
        return f"Model({self.dense_width} dense features, {len(self.keys)} keys)"

    def __reduce__(self) -> Any:
        raise TypeError("a Model cannot be pickled or copied: open its file in each process")


class IdMap(NamedTuple):
    """Gives a table's rows to raw ids, which may be text or any 64-bit integers."""

    raw_ids: Array
    """Distinct, in any order."""
    rows: Array | None = None
    """One for each raw id, or -1 if it is pruned. By default 0, 1, 2 and so on."""
    unknown: int | None = None
    """The row of any other id, or -1 to prune it. By default it is a bad id."""


class Feature(NamedTuple):
    """Looks up one key of a batch in one table. Features may share either."""

    key: str
    table: str
    mode: str = "sum"
    """Or "mean" or "max". With "none", each id gives a row."""
    padding_idx: int | None = None
    """A row that is left out, also from a mean's count. Without pooling it gives zeros."""
    ignores_weights: bool = False
    """Though the model is weighted."""


def _feature_parts(feature: Feature) -> tuple[str, str, int, int, bool]:
    key, table, mode, padding, ignores_weights = feature
    if padding is not None and padding < 0:
        raise ValueError(f"feature {key!r} has padding_idx={padding}, expected a row or None")
    padding = -1 if padding is None else padding
    return key, table, choose("mode", mode, _POOLINGS), padding, ignores_weights


def _map_parts(table: str, given: IdMap | Array) -> tuple[str, Array, Array | None, int]:
    if isinstance(given, Mapping):
        raise TypeError(
            f"the map of {table!r} is a dict, expected an array or IdMap(raw_ids, rows)"
        )
    raw_ids, rows, unknown = given if isinstance(given, IdMap) else IdMap(given)
    if unknown is not None and operator.index(unknown) < -1:
        raise ValueError(f"the map of {table!r} has unknown={unknown}, expected a row, -1 or None")
    rows = None if rows is None else as_ids(rows)
    return table, as_raw_ids(raw_ids), rows, -2 if unknown is None else unknown


def _tuples(name: str, given: Iterable[Any], fields: Sequence[str]) -> tuple[Any, ...]:
    items = tuple(given)
    for position, item in enumerate(items):
        if not isinstance(item, tuple | list) or len(item) != len(fields):
            raise TypeError(f"{name}[{position}] is not ({', '.join(fields)})")
    return tuple(map(tuple, items))


def _table(name: str, given: Table | Array, dtype: DType, is_mapped: bool) -> Table:
    if isinstance(given, Table) and given.is_shard and not is_mapped:
        raise ValueError(
            f"table {name!r} is a shard: a model needs the whole table, or an id map of its rows"
        )
    try:
        return given if isinstance(given, Table) else Table(given, dtype)
    except (TypeError, ValueError, MemoryError) as error:
        raise type(error)(f"table {name!r}: {error}") from None


def _table_parts(
    tables: Mapping[str, Table | Array],
    dtype: DType | Mapping[str, DType],
    id_maps: Mapping[str, IdMap | Array] | None,
) -> dict[str, Any]:
    id_maps = {} if id_maps is None else id_maps
    expect_dicts(tables=tables, id_maps=id_maps)
    dtypes = by_name(dtype, tables, "dtype", "int8")
    maps = tuple(_map_parts(table, given) for table, given in id_maps.items())
    _files.verify(given.rows if isinstance(given, Table) else given for given in tables.values())
    packed = tuple(
        _table(name, given, dtypes[name], name in id_maps)._parts(name)
        for name, given in tables.items()
    )
    return {"tables": packed, "maps": maps}


def save(
    path: Path,
    tables: Mapping[str, Table | Array],
    features: Mapping[str, str],
    bottom: Iterable[Layer],
    top: Iterable[Layer],
    cross: Iterable[CrossLayer] | None = None,
    *,
    dtype: DType | Mapping[str, DType] = "int8",
    mode: str | Mapping[str, str] = "sum",
    weighted: bool | None = None,
    id_maps: Mapping[str, IdMap | Array] | None = None,
) -> None:
    """Write a DLRM from arrays, in one step.

    Layers become int8, but for the first, and any with a column that rounding would lose.
    It replaces a model, and refuses any other file.

    ``features`` maps each key to its table, in the order of the interaction. That is DCNv2's with
    ``cross``, and otherwise dot products. A ``Table`` is saved as it is, and a float matrix as
    ``dtype``, which may be a dict by table. ``mode`` is "sum" or "mean", or a dict by key.
    ``id_maps`` has for some tables an ``IdMap``, or just the raw id of each row.
    ``weighted`` says whether training applied a batch's weights. Unless it is given, the model
    refuses a batch that has weights.
    """
    expect_dicts(features=features)
    modes = by_name(mode, features, "mode", "sum")
    for each in modes.values():
        choose("mode", each, ("sum", "mean"))
    crossings = _tuples("cross", () if cross is None else cross, ("down", "up", "bias"))
    _native.model_save(
        os.fsencode(path),
        features=tuple(_feature_parts(Feature(k, t, modes[k])) for k, t in features.items()),
        bottom=_tuples("bottom", bottom, ("weight", "bias")),
        cross=tuple(layer for down, up, bias in crossings for layer in ((down, None), (up, bias))),
        top=_tuples("top", top, ("weight", "bias")),
        interaction=cross is not None,
        network=None,
        weighted=weighted,
        **_table_parts(tables, dtype, id_maps),
    )


def save_network(
    path: Path,
    tables: Mapping[str, Table | Array],
    features: Iterable[Feature],
    network: Network,
    *,
    dtype: DType | Mapping[str, DType] = "int8",
    weighted: bool | None = None,
    id_maps: Mapping[str, IdMap | Array] | None = None,
) -> None:
    """Write a model of tables and any network, which must treat each sample alone.

    The network's outputs are float32 [samples, fixed sizes...]. Its inputs are any of "dense",
    "pooled" (the pooled features, side by side), "rows.N" (feature N, which is not pooled),
    "lengths.KEY", "offsets.KEY", "ids.KEY" and "weights.KEY". The rest is as for ``save``.
    """
    if not isinstance(network, Network):
        raise TypeError(f"network is a {type(network).__name__}, expected a Network")
    listed = list(features)
    if not all(isinstance(each, tuple) for each in listed):
        raise TypeError("features is not a list of Feature(key, table, mode)")
    _native.model_save(
        os.fsencode(path),
        features=tuple(_feature_parts(Feature(*each)) for each in listed),
        bottom=(),
        cross=(),
        top=(),
        interaction=0,
        network=network._handle,
        weighted=weighted,
        **_table_parts(tables, dtype, id_maps),
    )


def save_batch(path: Path, dense: Array | None, batch: KeyedJagged) -> None:
    """Write the arguments of ``Model.score`` for ``bevel score``. It replaces only a batch."""
    _native.request_save(os.fsencode(path), dense, *_request(batch))
