"""Deltas from the collections of a module, which may be sharded."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from torch import Tensor, nn

from bevel import live
from bevel._arrays import Array
from bevel._regions import Path
from bevel.embedding import Table
from bevel.model import IdMap
from bevel.torch._embedding import EmbeddingBagCollection
from bevel.torch._recommender.shards import ShardedTable, Shards, unwrapped
from bevel.torch._recommender.tables import (
    collision_maps,
    lookups_of,
    torchrec_class,
    torchrec_collections,
)
from bevel.torch._sharded import spool

_Changes = tuple[Array, Array]
"""The numbers of some rows, and their bytes."""


class _RanksWriter(live.DeltaWriter):
    """Of a sharded table, it keeps track only of the rows that this rank compares."""

    def __init__(self, model: Path, applied: Iterable[Path], shards: Shards | None) -> None:
        self._shards = shards
        super().__init__(model, applied)

    def _is_watched(self, name: str, rows: Array) -> Array:
        if self._shards is None:
            return super()._is_watched(name, rows)
        rank = self._shards.link.rank
        for table in self._shards.tables:
            if table.name == name:
                holders = np.array([band.ranks[0] for band in table.bands])
                ends = [band.stop for band in table.bands[:-1]]
                return holders[np.searchsorted(ends, rows, "right")] == rank
        return np.full(len(rows), rank == 0)


def _memory(rows: Table | Tensor) -> Any:
    array = rows.rows if isinstance(rows, Table) else rows
    return array.data_ptr() if isinstance(array, Tensor) else array.ctypes.data


class DeltaWriter:
    """``bevel.live.DeltaWriter`` for a module, whose collections it reads at each ``write``.

    ``model`` is the module's export, and ``applied`` are the deltas so far. If the module is
    sharded, all ranks make one and call ``write``, and need those files on a file system that they
    share. Each rank then compares its own rows, and sends rank 0 only those that changed.
    """

    def __init__(self, module: nn.Module, model: Path, applied: Iterable[Path] = ()) -> None:
        self._module = unwrapped(module)
        if not isinstance(self._module, nn.Module):
            raise TypeError(f"module is a {type(module).__name__}, expected a Module")
        self._shards = Shards.of(self._module)
        with self._together("the opening of a model"):
            self._writer = _RanksWriter(model, applied, self._shards)
            if not (self._read()[0] or self._sharded_tables()):
                raise ValueError(f"the module has none of the tables {list(self._writer._tables)}")

    @property
    def version(self) -> int:
        """The number of deltas so far."""
        return self._writer.version

    def _together(self, purpose: str) -> AbstractContextManager[Any]:
        return self._shards.link.round(purpose) if self._shards else nullcontext()

    def _sharded_tables(self) -> list[ShardedTable]:
        tables = self._shards.tables if self._shards else []
        return [table for table in tables if table.name in self._writer._tables]

    def _read(self) -> tuple[dict[str, Table | Array], dict[str, IdMap | Array]]:
        """The model's tables that are not sharded, and their id maps."""
        kinds = (
            EmbeddingBagCollection,
            *torchrec_collections("EmbeddingBagCollection"),
            *torchrec_collections("EmbeddingCollection"),
        )
        collisions = tuple(torchrec_class("modules.mc_modules", "ManagedCollisionCollection"))
        tables: dict[str, Table | Array] = {}
        maps: dict[str, IdMap | Array] = {}
        named = [(table.name, id(table)) for table in self._sharded_tables()]
        for place, module in self._module.named_modules():
            if isinstance(module, collisions):
                maps |= collision_maps(module, module._feature_to_table)
            for lookup in lookups_of(module, place) if isinstance(module, kinds) else ():
                if (source := lookup.source).name in self._writer._tables:
                    tables[source.name] = source.rows
                    maps |= {source.name: source.id_map} if source.id_map else {}
                    named.append((source.name, _memory(source.rows)))
        memories: dict[str, Any] = {}
        for name, memory in named:
            if memories.setdefault(name, memory) != memory:
                raise ValueError(
                    f"the module has several tables {name!r}: pass only the exported part, "
                    "or give each table by its name in the model to bevel.live.DeltaWriter"
                )
        return tables, {name: x for name, x in maps.items() if name in self._writer._tables}

    def _sharded_changes(self, shards: Shards, table: ShardedTable) -> _Changes:
        """On rank 0, those of all ranks."""
        link, found = shards.link, []
        width = 8 + self._writer._tables[table.name].saved.shape[1]

        def compare(start: int, rows: Array) -> None:
            block = spool.table_of(table.form, rows)
            numbers, values = self._writer._changed_rows(table.name, block, start)
            found.append(np.concatenate([numbers[:, None].view(np.uint8), values], 1))

        for band in (band for band in table.bands if len(band.ranks) > 1):
            for start, stop in spool.blocks(table.form, band.start, band.stop):
                rows = table.fetch(link, band, start, stop, band.ranks[0])
                with link.round("a comparison of rows"):
                    if rows is not None:
                        compare(start, rows)
        with link.round(f"the changes of table {table.name!r}") as exchange:
            for band in (band for band in table.bands if band.ranks == [link.rank]):
                for start, stop in spool.blocks(table.form, band.start, band.stop):
                    compare(start, table.own_bytes(band, 0, start, stop))
            own = np.concatenate([np.zeros((0, width), np.uint8), *found])
            exchange.send(own, [own.size] + [0] * (link.ranks - 1))
        received = exchange.data.reshape(-1, width)
        return received[:, :8].copy().view(np.int64)[:, 0], received[:, 8:]

    def write(
        self,
        path: Path,
        tables: Mapping[str, Table | Array] | None = None,
        id_maps: Mapping[str, IdMap | Array] | None = None,
    ) -> dict[str, int]:
        """Write the next delta, and give the number of its rows by table.

        ``tables`` and ``id_maps`` are whole, and add to those that the module has itself, such as
        those of its managed collisions. Of a sharded module, rank 0's count.
        """
        shards, writer = self._shards, self._writer
        if shards is None:
            own, maps = self._read()
            return writer.write(path, {**own, **(tables or {})}, {**maps, **(id_maps or {})})
        with shards.link.round("the start of a delta"):
            shards.refresh()
        with shards.link.patiently():
            return self._write_together(shards, path, tables or {}, id_maps or {})

    def _write_together(
        self, shards: Shards, path: Path, tables: Mapping[str, Any], id_maps: Mapping[str, Any]
    ) -> dict[str, int]:
        writer = self._writer
        rows = {each.name: self._sharded_changes(shards, each) for each in self._sharded_tables()}
        with shards.link.round("the writing of a delta") as exchange:
            if shards.link.rank == 0:
                own, maps = self._read()
                rows |= writer._changes({**own, **tables})
                writer._save(path, rows, {**maps, **id_maps})
            exchange.announce({name: len(numbers) for name, (numbers, _) in rows.items()})
        with shards.link.round("the end of a delta"):
            writer._absorb(path)
        counts: dict[str, int] = exchange.announcements()[0]
        return counts
