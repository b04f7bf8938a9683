"""A whole recommender in one file, which C scores without Python, and batches for it."""

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from bevel import _files, _native, _regions
from bevel._arguments import by_name, choose, expect_dicts
from bevel._arrays import Array, DType, as_ids
from bevel._locks import LOCK
from bevel._regions import Path
from bevel.embedding import Table
from bevel.embedding._bag import POLICIES
from bevel.embedding._collection import describe
from bevel.jagged import KeyedJagged

if TYPE_CHECKING:
    from bevel._native import BatchParts

__all__ = ["IdMap", "Model", "save", "save_batch"]

Layer: TypeAlias = tuple[Array, Array | None]
"""A float weight [outputs, inputs], and a bias [outputs] or None."""

CrossLayer: TypeAlias = tuple[Array, Array, Array | None]
"""Float ``down`` [rank, width], ``up`` [width, rank], and a bias [width] or None."""


def _request(batch: Any) -> "tuple[tuple[str, ...], BatchParts]":
    if hasattr(batch, "weights_or_none"):
        batch = KeyedJagged.from_torchrec(batch)
    described = describe(batch)
    return tuple(described.keys), described.parts


class Model:
    """An exported DLRM. Threads may share one.

    ``tables`` is "copy", into resident memory that takes the keywords of ``bevel.memory.empty``;
    "prefault", mapped and read in now; or "map", read as they are used. A bad id is an "error", or
    with "skip" is left out, or with "row0" reads row 0. Then ``bad_ids`` counts it.
    """

    keys: tuple[str, ...]
    """Those that a batch must have."""
    dense_width: int
    outputs: int
    weighted: bool | None
    """True if a batch must have weights, False if they are ignored, None if it must have none."""

    def __init__(
        self, path: Path, tables: str = "copy", on_bad_id: str = "error", **memory_options: Any
    ) -> None:
        self._handle, keys, self.dense_width, self.outputs, self.weighted = _native.model_open(
            os.fsencode(path),
            choose("tables", tables, ("copy", "prefault", "map")),
            choose("on_bad_id", on_bad_id, POLICIES),
            _regions.options(**memory_options) if memory_options else None,
        )
        self.keys = tuple(keys)
        self.bad_ids = 0

    def score(self, dense: Array, batch: KeyedJagged, *, out: Array | None = None) -> Array:
        """Float32 logits: [samples], or [samples, outputs] if there are several.

        ``dense`` is [samples, dense_width]. The batch, which may be TorchRec's too, has the model's
        keys in any order, and may have others.
        """
        scores, bad_ids = _native.model_score(self._handle, dense, *_request(batch), out)
        if bad_ids:
            with LOCK:
                self.bad_ids += bad_ids
        return scores

    def __repr__(self) -> str:
        return f"Model({self.dense_width} dense features, {len(self.keys)} keys)"

    def __reduce__(self) -> Any:
        raise TypeError("a Model cannot be pickled or copied: open its file in each process")


class IdMap(NamedTuple):
    """Gives a table's rows to raw ids, which may be any int64."""

    raw_ids: Array
    """Distinct, in any order."""
    rows: Array | None = None
    """One for each raw id, or -1 if it is pruned. By default 0, 1, 2 and so on."""
    unknown: int | None = None
    """The row of any other id, or -1 to prune it. By default it is a bad id."""


def _map_parts(table: str, given: IdMap | Array) -> tuple[str, Array, Array | None, int]:
    if isinstance(given, Mapping):
        raise TypeError(
            f"the map of {table!r} is a dict, expected an array or IdMap(raw_ids, rows)"
        )
    raw_ids, rows, unknown = given if isinstance(given, IdMap) else IdMap(given)
    if unknown is not None and operator.index(unknown) < -1:
        raise ValueError(f"the map of {table!r} has unknown={unknown}, expected a row, -1 or None")
    rows = None if rows is None else as_ids(rows)
    return table, as_ids(raw_ids), rows, -2 if unknown is None else unknown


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
    """Write a model from arrays, in one step. Its layers become int8.

    It replaces a model, and refuses any other file.

    ``features`` maps each key to its table, in the order of the interaction. That is DCNv2's with
    ``cross``, and otherwise dot products. A ``Table`` is saved as it is, and a float matrix as
    ``dtype``, which may be a dict by table. ``mode`` is "sum" or "mean", or a dict by key.
    ``id_maps`` has for some tables an ``IdMap``, or just the raw id of each row.
    ``weighted`` says whether training applied a batch's weights. Unless it is given, the model
    refuses a batch that has weights.
    """
    id_maps = {} if id_maps is None else id_maps
    expect_dicts(tables=tables, features=features, id_maps=id_maps)
    modes = by_name(mode, features, "mode", "sum")
    dtypes = by_name(dtype, tables, "dtype", "int8")
    crossings = _tuples("cross", () if cross is None else cross, ("down", "up", "bias"))
    keys = tuple(
        (key, table, choose("mode", modes[key], ("sum", "mean"))) for key, table in features.items()
    )
    maps = tuple(_map_parts(table, given) for table, given in id_maps.items())
    bottom_layers = _tuples("bottom", bottom, ("weight", "bias"))
    top_layers = _tuples("top", top, ("weight", "bias"))
    _files.verify(given.rows if isinstance(given, Table) else given for given in tables.values())
    packed = tuple(
        _table(name, given, dtypes[name], name in id_maps)._parts(name)
        for name, given in tables.items()
    )
    _native.model_save(
        os.fsencode(path),
        tables=packed,
        features=keys,
        maps=maps,
        bottom=bottom_layers,
        cross=tuple(layer for down, up, bias in crossings for layer in ((down, None), (up, bias))),
        top=top_layers,
        interaction=cross is not None,
        weighted=weighted,
    )


def save_batch(path: Path, dense: Array, batch: KeyedJagged) -> None:
    """Write the arguments of ``Model.score`` for ``bevel score``. It replaces only a batch."""
    _native.request_save(os.fsencode(path), dense, *_request(batch))
