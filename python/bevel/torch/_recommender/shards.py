"""The sharded collections of Bevel and TorchRec: where their rows lie, and their plain forms."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from bevel._arrays import Array, dtype_name
from bevel._regions import Path
from bevel.embedding import Table
from bevel.embedding._table import BITS
from bevel.torch._embedding import EmbeddingBagCollection
from bevel.torch._embedding_operator import as_tensor
from bevel.torch._recommender.tables import torchrec_class, uncompiled
from bevel.torch._sharded import ShardedEmbeddingBagCollection, spool
from bevel.torch._sharded.link import Link
from bevel.torch._sharded.plan import Form

_TIMEOUT = 300

_Local = dict[tuple[int, int], Tensor]
"""A rank's parts of a table, by their first row and column."""


class Band(NamedTuple):
    """Some rows of a table."""

    start: int
    stop: int
    ranks: list[int]
    """Those that hold their columns, from left to right."""
    columns: list[int]
    """Where each one's columns begin."""


@dataclass
class ShardedTable:
    name: str
    form: Form
    local: _Local
    bands: list[Band]

    def own_bytes(self, band: Band, column: int, start: int, stop: int) -> Array:
        rows = self.local[band.start, column][start - band.start : stop - band.start]
        return rows.detach().cpu().contiguous().view(torch.uint8).numpy()

    def fetch(self, link: Link, band: Band, start: int, stop: int, receiver: int) -> Array | None:
        """Every rank calls it, and the receiver gets those rows of the band as bytes."""
        parts = []
        for rank, column in zip(band.ranks, band.columns, strict=True):
            with link.round(f"the sending of table {self.name!r}") as exchange:
                if rank == link.rank:
                    rows = self.own_bytes(band, column, start, stop)
                    exchange.send(rows, [rows.size * (r == receiver) for r in range(link.ranks)])
            parts.append(exchange.data.reshape(stop - start, -1))
        return np.concatenate(parts, 1) if link.rank == receiver else None


class Sharded(NamedTuple):
    """A sharded collection."""

    module: Any
    tables: list[ShardedTable]
    plain: Callable[[Mapping[str, Table]], nn.Module]
    """From whole tables to an unsharded collection that computes the same."""


# ---- Bevel's ----


def _read_own(module: ShardedEmbeddingBagCollection) -> Sharded:
    module._holder.check_whole()
    plan, router = module.plan, module._router
    tables = [ShardedTable(name, form, {}, []) for name, form in plan._forms.items()]
    for table in tables:
        if held := module._holder.held.get(table.name):
            table.local[held.start, 0] = as_tensor(module.shards[table.name].rows)

    def plain(whole: Mapping[str, Table]) -> nn.Module:
        paddings = {each.key: each.padding for each in router.routes if each.padding is not None}
        arguments = whole, plan.features, plan._modes, router._on_bad_id
        made = EmbeddingBagCollection(*arguments, weighted=module.weighted, padding_idx=paddings)
        vars(made).update(width=module.width, columns=module.columns, plan=plan)
        return made

    return Sharded(module, tables, plain)


# ---- TorchRec's ----


def _local_parts(weight: Any, place: str) -> _Local:
    if hasattr(weight, "local_shards"):  # a ShardedTensor
        parts = [(each.metadata.shard_offsets, each.tensor) for each in weight.local_shards()]
    elif hasattr(weight, "to_local") and hasattr(local := weight.to_local(), "local_offsets"):
        parts = list(zip(local.local_offsets(), local.local_shards(), strict=True))  # a DTensor
    else:
        parts = [((0, 0), weight.to_local() if hasattr(weight, "to_local") else weight)]
    for _, rows in parts:
        if not isinstance(rows, Tensor) or rows.is_meta or not rows.is_floating_point():
            raise TypeError(f"{place} does not keep its rows as floats in memory")
    return {(row, column): rows for (row, column), rows in parts if rows.numel()}


def _read_torchrec(module: Any, place: str) -> Sharded:
    import torchrec

    is_pooled = hasattr(module, "_embedding_bag_configs")
    field = "embedding_bags" if is_pooled else "embeddings"
    configs = list(module._embedding_bag_configs if is_pooled else module._embedding_configs)
    if is_pooled:  # sharding reorders the columns of the result, and training has seen that order
        order = [name for each in module._embedding_shardings for name in each.embedding_names()]

        def position(config: Any) -> int:
            key = config.feature_names[0]
            return order.index(key if key in order else f"{key}@{config.name}")

        configs.sort(key=position)
    state, tables = module.state_dict(), []
    for config in configs:
        weight = state[f"{field}.{config.name}.weight"]
        form = Form(weight.size(0), weight.size(1), str(dtype_name(weight.dtype)), "torch")
        local = _local_parts(weight, f"table {config.name!r} of {place}")
        tables.append(ShardedTable(config.name, form, local, []))

    def plain(whole: Mapping[str, Table]) -> nn.Module:
        meta = torch.device("meta")
        made: nn.Module
        if is_pooled:
            made = torchrec.EmbeddingBagCollection(configs, module._is_weighted, meta)
            if made._embedding_names != order:
                raise ValueError(f"{place} interleaves the features of its tables")
        else:
            made = torchrec.EmbeddingCollection(configs, meta, module._need_indices)
        for name, table in whole.items():
            getattr(made, field)[name].weight = nn.Parameter(as_tensor(table.rows), False)
        return made

    return Sharded(module, tables, plain)


def _read_processed(module: Any, place: str) -> Sharded:
    from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

    bags, processors = (
        _read_torchrec(module._embedding_bag_collection, place),
        module._feature_processors,
    )
    given = dict(processors) if isinstance(processors, nn.ModuleDict) else processors
    return bags._replace(
        module=module,
        plain=lambda whole: FeatureProcessedEmbeddingBagCollection(bags.plain(whole), given),
    )


# ---- Models ----


def unwrapped(model: Any) -> Any:
    """Without the wrappers that compile it, spread it over ranks or add its loss."""
    wrappers = (
        nn.parallel.DistributedDataParallel,
        *torchrec_class("distributed.model_parallel", "DistributedModelParallel"),
    )
    trainers = tuple(torchrec_class("models.dlrm", "DLRMTrain"))
    while isinstance(model := uncompiled(model), wrappers + trainers):
        model = model.module if isinstance(model, wrappers) else model.model
    return model


def _find(module: nn.Module, place: str = "model") -> Iterator[tuple[Any, str]]:
    kinds = ShardedEmbeddingBagCollection, *torchrec_class("distributed.types", "ShardedModule")
    if isinstance(module, kinds):
        yield module, place
        return
    for name, child in module.named_children():
        yield from _find(child, f"{place}.{name}")


def _read(module: Any, place: str) -> Sharded:
    if isinstance(module, ShardedEmbeddingBagCollection):
        return _read_own(module)
    kind = type(module).__name__
    if kind in ("ShardedEmbeddingBagCollection", "ShardedEmbeddingCollection"):
        return _read_torchrec(module, place)
    if kind == "ShardedFeatureProcessedEmbeddingBagCollection":
        return _read_processed(module, place)
    raise TypeError(f"{place} is a {kind}, which cannot be exported: load it unsharded first")


def _link_of(module: Any) -> Link:
    if isinstance(module, ShardedEmbeddingBagCollection):
        return module._link
    group = getattr(getattr(module, "_env", None), "process_group", None)
    if group is not None and "cpu:" not in dist.get_backend_config(group):
        ranks = dist.get_process_group_ranks(group)
        group = dist.new_group(ranks, backend="gloo", use_local_synchronization=True)
    return Link(group, _TIMEOUT)


def _bands(table: ShardedTable, parts_by_rank: list[list[list[int]]]) -> list[Band]:
    """Of a part that is replicated, the lowest rank's counts."""
    holders: dict[tuple[int, ...], int] = {}
    for rank, parts in enumerate(parts_by_rank):
        for part in parts:
            holders.setdefault(tuple(part), rank)
    bands: dict[tuple[int, int], Band] = {}
    size = 0
    for (row, column, rows, columns), rank in sorted(holders.items()):
        band = bands.setdefault((row, rows), Band(row, row + rows, [], []))
        band.ranks.append(rank)
        band.columns.append(column)
        size += rows * columns
    width = table.form.row_bytes(None) if table.form.dtype in BITS else table.form.dim
    if size != table.form.rows * width or sum(rows for _, rows in bands) != table.form.rows:
        raise ValueError(f"the ranks' shards do not make up table {table.name!r}")
    return list(bands.values())


class Shards:
    """All the sharded collections of a model. Every rank makes one, and makes the same calls."""

    def __init__(self, found: Mapping[Any, str]) -> None:
        self._found = found
        self.link = _link_of(next(iter(found)))
        with self.link.round("an export, which all ranks must call") as survey:
            self.collections = [_read(module, place) for module, place in found.items()]
            self.tables = [table for each in self.collections for table in each.tables]
            survey.announce([[[*at, *x.shape] for at, x in t.local.items()] for t in self.tables])
        by_table = zip(*survey.announcements(), strict=True)
        for table, parts_by_rank in zip(self.tables, by_table, strict=True):
            table.bands = _bands(table, list(parts_by_rank))

    def refresh(self) -> None:
        """Reads the rows anew: a cache may have to be flushed, and a load may have moved them."""
        fresh = [t for module, place in self._found.items() for t in _read(module, place).tables]
        for table, now in zip(self.tables, fresh, strict=True):
            if (table.form, table.local.keys()) != (now.form, now.local.keys()):
                raise ValueError(f"table {table.name!r} has been sharded anew: make a new writer")
            table.local = now.local

    @classmethod
    def of(cls, model: nn.Module) -> "Shards | None":
        found = dict(_find(model))
        return cls(found) if found else None

    def _gather(self, table: ShardedTable, folder: Path) -> Table:
        """Only rank 0's has rows."""
        form = table.form if self.link.rank == 0 else table.form._replace(rows=0)
        with self.link.round(f"making room for table {table.name!r}"):
            whole = spool.empty_rows(form, folder)
        for band in table.bands:
            for start, stop in spool.blocks(form, band.start, band.stop):
                if (rows := table.fetch(self.link, band, start, stop, 0)) is not None:
                    whole[start:stop] = rows
        return spool.table_of(form, whole)

    def export(self, model: nn.Module, path: Path, write: Callable[[nn.Module], None]) -> None:
        """Rank 0 calls ``write`` on the model with plain collections, whose tables are temporary
        files beside ``path``."""
        folder = folder_of(path)
        wholes = [{t.name: self._gather(t, folder) for t in c.tables} for c in self.collections]
        with self.link.patiently(), self.link.round("an export"), ExitStack() as stack:
            if self.link.rank != 0:
                return
            plain = {c.module: c.plain(x) for c, x in zip(self.collections, wholes, strict=True)}
            for parent in list(model.modules()):
                for name, child in list(parent._modules.items()):
                    if child in plain:
                        stack.callback(parent._modules.__setitem__, name, child)
                        parent._modules[name] = plain[child]
            write(plain.get(model, model))


def folder_of(path: Path) -> str:
    return os.path.dirname(os.path.abspath(os.fsdecode(path)))
