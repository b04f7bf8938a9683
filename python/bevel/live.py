"""Deltas, which change the tables of an open ``Model``, and ids that are strings."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bevel import _files, _native, embedding, io
from bevel._arguments import expect_dicts
from bevel._arrays import Array, as_ids, as_numpy
from bevel._formats import publish
from bevel._raw_ids import raw_id, raw_ids
from bevel._regions import Path
from bevel.embedding import Table
from bevel.embedding._bag import as_table
from bevel.embedding._table import BITS, parts_of
from bevel.jagged import KeyedJagged
from bevel.model import IdMap, Model, _map_parts

__all__ = ["DeltaWriter", "batch_of", "raw_id", "raw_ids", "save_delta"]

_FORGOTTEN = -2  # BEVEL_ROW_BAD
_BLOCK_VALUES = 1 << 20  # that are compared at a time


def batch_of(
    features: Mapping[str, Sequence[Sequence[int | str | bytes]]],
    weights: Mapping[str, Sequence[Sequence[float]]] | None = None,
) -> KeyedJagged:
    """``KeyedJagged.from_lists``, with each id through ``raw_id``."""
    expect_dicts(features=features)
    lists = {key: [raw_ids(bag).tolist() for bag in bags] for key, bags in features.items()}
    return KeyedJagged.from_lists(lists, weights)


class _Ids(NamedTuple):
    raw: Array
    rows: Array

    def join(self, other: "_Ids") -> "_Ids":
        return _Ids(np.concatenate([self.raw, other.raw]), np.concatenate([self.rows, other.rows]))

    def where(self, chosen: Array) -> "_Ids":
        return _Ids(self.raw[chosen], self.rows[chosen])

    def sort(self) -> "_Ids":
        return self.where(np.argsort(self.raw, kind="stable"))

    def rows_of(self, raw: Array) -> Array:
        """Once it is sorted."""
        if not len(self.raw):
            return np.full(len(raw), _FORGOTTEN)
        at = np.searchsorted(self.raw, raw).clip(max=len(self.raw) - 1)
        return np.where(self.raw[at] == raw, self.rows[at], _FORGOTTEN)


def _forgetting(raw: Array) -> _Ids:
    return _Ids(raw, np.full(len(raw), _FORGOTTEN))


def _read_ids(table: str, given: IdMap | Array) -> _Ids:
    _, raw, rows, _ = _map_parts(table, given)
    rows = np.arange(len(raw)) if rows is None else as_numpy(rows, "rows")
    if rows.dtype.kind not in "iu" or raw.ndim != 1 or rows.shape != raw.shape:
        raise ValueError(f"the map of {table!r} needs a list of ids, and an integer row for each")
    if len(rows) and rows.min() < -1:
        raise ValueError(f"the map of {table!r} has the row {rows.min()}, expected a row or -1")
    return _Ids(raw, rows.astype(np.int64))


def _save(
    path: Path,
    after: Path,
    rows: Mapping[str, tuple[Array, Table | Array]],
    ids: Mapping[str, _Ids],
) -> None:
    changes = []
    for name in {**rows, **ids}:
        numbers = parts = None
        if name in rows:
            numbers, values = as_ids(rows[name][0], "rows"), as_table(rows[name][1])
            _files.verify([values.rows if isinstance(values, Table) else values])
            parts = parts_of(values)
        raw, rows_of_ids = ids.get(name, (None, None))
        changes.append((name, numbers, parts, raw, rows_of_ids))
    _native.delta_save(os.fsencode(path), os.fsencode(after), tuple(changes))


def save_delta(
    path: Path,
    after: Path,
    rows: Mapping[str, tuple[Array, Table | Array]] | None = None,
    id_maps: Mapping[str, IdMap] | None = None,
    forget: Mapping[str, Array] | None = None,
) -> None:
    """Write a delta for ``Model.apply``, in one step. It replaces only a delta.

    ``after`` is the delta before this one, or for the first the model. The rest are dicts by table.
    ``rows`` has the numbers of some rows and their new values, as floats or a ``Table`` of the
    model's type. Numbers past a table's end add rows. ``id_maps`` has ``IdMap(raw_ids, rows)`` for
    ids that are new or have moved, and ``forget`` the raw ids that become unknown.
    """
    rows = {} if rows is None else rows
    id_maps = {} if id_maps is None else id_maps
    forget = {} if forget is None else forget
    expect_dicts(rows=rows, id_maps=id_maps, forget=forget)
    for name, pair in rows.items():
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise TypeError(f"rows[{name!r}] is not (row numbers, values)")
    for name, given in id_maps.items():
        if not isinstance(given, IdMap) or given.rows is None or given.unknown is not None:
            raise TypeError(f"id_maps[{name!r}] is not IdMap(raw_ids, rows)")
    ids = {name: _read_ids(name, given) for name, given in id_maps.items()}
    for name, raw in forget.items():
        gone = _forgetting(raw_ids(raw))
        ids[name] = ids[name].join(gone) if name in ids else gone
    _save(path, after, rows, ids)


def _bytes_of(rows: Array) -> Array:
    return np.ascontiguousarray(rows).view(np.uint8)


class _ServedTable:
    """What a server has of one table, as bytes: the file's rows, copy-on-write, and then others."""

    def __init__(self, saved: Table) -> None:
        self.form, self.saved = saved, _bytes_of(saved.rows)
        self.added, self.count = self.saved[:0].copy(), len(saved)

    def table_of(self, packed: Array) -> Table:
        form = self.form
        return Table.from_packed(packed, form.dim, form.dtype, form.layout, copy=False)

    def changes(self, given: Table, first_row: int) -> tuple[Array, Array]:
        """The numbers and the bytes of the rows that differ, once they have the model's type."""
        form, step = self.form, max(1, _BLOCK_VALUES // self.form.dim)
        if given.dim != form.dim:
            raise ValueError(f"it has width {given.dim}, but the model's has {form.dim}")
        numbers, values = [np.zeros(0, np.int64)], [self.added[:0]]
        for start in range(0, len(given), step):
            block = given._with_rows(given.rows[start : start + step])
            packed = np.empty((len(block), self.saved.shape[1]), np.uint8)
            if block.dtype == form.dtype:
                _native.table_copy(block._parts(), self.table_of(packed)._parts())
            else:
                floats = block.dequantize() if block.dtype in BITS else block.rows
                _native.table_fill(floats, self.table_of(packed)._parts())
            old = self._between(first_row + start, first_row + start + len(block))
            differs = np.ones(len(block), bool)
            differs[: len(old)] = (packed[: len(old)] != old).any(1)
            numbers.append(first_row + start + np.flatnonzero(differs))
            values.append(packed[differs])
        return np.concatenate(numbers), np.concatenate(values)

    def _between(self, start: int, stop: int) -> Array:
        stop, base = min(stop, self.count), len(self.saved)
        later = self.added[max(start - base, 0) : max(stop - base, 0)]
        return np.concatenate([self.saved[start:stop], later])

    def absorb(self, numbers: Array, values: Array) -> None:
        base = len(self.saved)
        self.count = max(self.count, int(numbers.max(initial=-1)) + 1)
        if self.count - base > len(self.added):
            grown = np.zeros((2 * (self.count - base), self.added.shape[1]), np.uint8)
            grown[: len(self.added)] = self.added
            self.added = grown
        is_saved = numbers < base
        self.saved[numbers[is_saved]] = values[is_saved]
        self.added[numbers[~is_saved] - base] = values[~is_saved]


def _stamp(path: Path) -> tuple[int, int, int]:
    facts = os.stat(path)
    return facts.st_ino, facts.st_size, facts.st_mtime_ns


class DeltaWriter:
    """Finds what training has changed since a model was saved, and writes it as a chain of deltas.

    ``applied`` are the deltas so far, in order, for a trainer that restarts. The last file of the
    chain must stay where it is until the next is written.
    """

    version: int
    """The number of deltas so far."""

    def __init__(self, model: Path, applied: Iterable[Path] = ()) -> None:
        if isinstance(applied, str | bytes | os.PathLike):
            raise TypeError("applied is one path, expected a list of them")
        self._follow(model)
        server = Model(model, "map")  # which checks the file, and then the chain
        arrays, metadata = io.load(model, "read_only")
        self._ids = {
            metadata[f"bevel.model.maps.{i}.table"]: _Ids(
                arrays[f"map.{i}.raw_ids"], arrays[f"map.{i}.rows"]
            )
            for i in range(int(metadata["bevel.model.maps"]))
        }
        saved = embedding.load(model, "copy_on_write")
        self._tables = {name: _ServedTable(saved[name]) for name in sorted(saved, key=str.encode)}
        self.version = 0
        for path in applied:
            server.apply(path)
            self._absorb(path)

    def _follow(self, path: Path) -> None:
        self._last, self._last_stamp = os.path.abspath(path), _stamp(path)

    def _is_watched(self, name: str, rows: Array) -> Array:
        """Which of these rows this process will compare again."""
        return np.ones(len(rows), bool)

    def _absorb(self, path: Path) -> None:
        arrays, _ = io.load(path, "read_only")
        for i, (name, table) in enumerate(self._tables.items()):
            rows = arrays[f"bevel.delta.{i}.rows"]
            watched = self._is_watched(name, rows)
            table.absorb(rows[watched], _bytes_of(arrays[name])[watched])
            if len(raw := arrays.get(f"bevel.delta.{i}.raw_ids", ())):
                new, old = _Ids(raw, arrays[f"bevel.delta.{i}.rows_of_ids"]), self._ids[name]
                kept = old.where(~np.isin(old.raw, raw))
                self._ids[name] = kept.join(new.where(new.rows != _FORGOTTEN)).sort()
        self._follow(path)
        self.version += 1

    def _changed_rows(self, name: str, given: Table | Array, first_row: int) -> tuple[Array, Array]:
        if name not in self._tables:
            raise ValueError(f"the model has no table {name!r}, only {list(self._tables)}")
        try:
            table = given if isinstance(given, Table) else Table.wrap(as_table(given))
            _files.verify([table.rows])
            on_host = table if table.device == "cpu" else table.to("cpu")
            return self._tables[name].changes(on_host, first_row)
        except (TypeError, ValueError) as error:
            raise type(error)(f"table {name!r}: {error}") from None

    def _changes(self, tables: Mapping[str, Table | Array]) -> dict[str, tuple[Array, Array]]:
        rows = {}
        for name, given in tables.items():
            first_row = 0
            if isinstance(given, Table) and name in self._tables:  # either may be a shard
                first_row = given.first_row - self._tables[name].form.first_row
            if first_row < 0:
                raise ValueError(f"table {name!r} begins before the shard that the model has")
            rows[name] = self._changed_rows(name, given, first_row)
        return rows

    def _changed_ids(self, name: str, given: IdMap | Array) -> _Ids:
        if name not in self._ids:
            raise ValueError(f"the model has no id map for a table {name!r}")
        old, new = self._ids[name], _read_ids(name, given).sort()
        if len(twice := new.raw[1:][new.raw[1:] == new.raw[:-1]]):
            raise ValueError(f"the map of {name!r} has the id {twice[0]} twice")
        gone = old.raw[new.rows_of(old.raw) == _FORGOTTEN]
        return new.where(old.rows_of(new.raw) != new.rows).join(_forgetting(gone))

    def _save(
        self, path: Path, rows: Mapping[str, tuple[Array, Array]], id_maps: Mapping[str, Any]
    ) -> None:
        if _stamp(self._last) != self._last_stamp:
            raise ValueError(f"{self._last!r} has been replaced: make a new DeltaWriter")
        ids = {name: self._changed_ids(name, given) for name, given in id_maps.items()}
        tables = {name: (at, self._tables[name].table_of(x)) for name, (at, x) in rows.items()}
        _save(path, self._last, tables, ids)

    def write(
        self,
        path: Path,
        tables: Mapping[str, Table | Array],
        id_maps: Mapping[str, IdMap | Array] | None = None,
    ) -> dict[str, int]:
        """Write the next delta, and give the number of its rows by table.

        The arguments are whole, as for ``bevel.model.save``, and may leave out tables and maps that
        are unchanged. Tables may have grown. The delta has the rows that differ in the model's
        type, and the ids that are new, have moved or are gone. A map's ``unknown`` cannot change.
        """
        id_maps = {} if id_maps is None else id_maps
        expect_dicts(tables=tables, id_maps=id_maps)
        rows = self._changes(tables)
        self._save(path, rows, id_maps)
        self._absorb(path)
        return {name: len(numbers) for name, (numbers, _) in rows.items()}


publish(__name__)
