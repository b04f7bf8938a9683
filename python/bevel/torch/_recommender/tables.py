"""What the embedding collections of TorchRec and Bevel hold, and what they look up."""

import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bevel._arrays import as_numpy
from bevel.embedding import Table
from bevel.embedding._table import BITS
from bevel.model import IdMap
from bevel.torch._embedding import EmbeddingBagCollection

_ROW_TYPES = {"FP32": "float32", "FP16": "float16", "INT8": "int8", "INT4": "int4", "INT2": "int2"}


@dataclass(eq=False)
class Source:
    """A table of a collection, in the collection's own memory."""

    name: str
    rows: Table | Tensor
    """A table keeps its type, and a float matrix gets the one that is chosen."""
    id_map: IdMap | None = None

    @property
    def dim(self) -> int:
        return int(self.rows.shape[1])


@dataclass(eq=False)
class Lookup:
    """One result of a collection."""

    name: str
    key: str
    source: Source
    mode: str
    padding_idx: int | None = None
    weighted: bool | None = False
    """None says that it applies any weights that a batch has."""


def torchrec_class(module: str, name: str) -> list[Any]:
    """The class, if the program has imported it, as it has to make one."""
    loaded = sys.modules.get(f"torchrec.{module}")
    return [getattr(loaded, name)] if loaded else []


def torchrec_collections(name: str) -> list[Any]:
    """``EmbeddingBagCollection`` or ``EmbeddingCollection``, with its quantized and fused forms."""
    return [
        *torchrec_class("modules.embedding_modules", name),
        *torchrec_class("quant.embedding_modules", name),
        *torchrec_class("modules.fused_embedding_modules", f"Fused{name}"),
    ]


def uncompiled(module: Any) -> Any:
    return getattr(module, "_orig_mod", module)


def expect(module: Any, place: str, *kinds: type) -> Any:
    """A part that computes anything else would be exported as if it did not, so none passes."""
    module = uncompiled(module)
    if not any(isinstance(module, k) and type(module).forward is k.forward for k in kinds):  # type: ignore[attr-defined]
        expected = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(
            f"{place} is a {type(module).__qualname__}, expected the forward of {expected}"
        )
    if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
        raise ValueError(f"{place} has forward hooks, which cannot be exported: remove them")
    return module


def on_host(tensor: Tensor, place: str) -> Tensor:
    if tensor.is_meta:
        raise ValueError(f"{place} is on the meta device, so it has no values")
    return tensor.detach().cpu()


def _float_rows(module: Any, config: Any, place: str) -> Tensor:
    built: dict[str, Any] = {"padding_idx": None, "max_norm": None}
    if hasattr(config, "pooling"):
        built["mode"] = config.pooling.name.lower()
    else:
        del built["padding_idx"]  # nn.Embedding reads that row like any other
    rows = expect(module, place, nn.EmbeddingBag if "mode" in built else nn.Embedding)
    for name, expected in built.items():
        if (found := getattr(rows, name)) != expected:
            raise ValueError(f"{place} has {name}={found!r}, expected {expected!r}")
    return on_host(rows.weight, f"table {config.name!r}")


def _packed_rows(lookup: Any, configs: list[Any]) -> list[Table | Tensor]:
    """Those that TorchRec has quantized, as they are."""
    if lookup.index_remappings_array.numel() or (
        lookup.index_remapping_hash_table.numel() or lookup.index_remapping_hash_table_cpu
    ):
        raise ValueError(
            f"the lookup of {[c.name for c in configs]} remaps pruned ids: export the model "
            "without that remapping, and give it as id_maps"
        )
    tables: list[Table | Tensor] = []
    packed = lookup.split_embedding_weights(split_scale_shifts=False)
    for config, (rows, _) in zip(configs, packed, strict=True):
        if config.data_type.name not in _ROW_TYPES:
            raise TypeError(f"table {config.name!r} has rows of type {config.data_type.name}")
        rows, dtype = on_host(rows, f"table {config.name!r}"), _ROW_TYPES[config.data_type.name]
        tables.append(Table.from_packed(rows, config.embedding_dim, dtype, "fbgemm", copy=False))
    return tables


def _torchrec_tables(collection: Any, place: str) -> list[tuple[Any, Table | Tensor]]:
    """With their configs, in the order of the collection's results."""
    tables: list[tuple[Any, Table | Tensor]] = []
    if hasattr(collection, "_emb_modules"):
        groups = collection._key_to_tables.values()
        for configs, lookup in zip(groups, collection._emb_modules, strict=True):
            if hasattr(lookup, "index_remappings_array"):
                tables += zip(configs, _packed_rows(lookup, configs), strict=True)
            else:
                pairs = zip(configs, lookup.split_embedding_weights(), strict=True)
                tables += [(c, on_host(rows, f"table {c.name!r}")) for c, rows in pairs]
        return tables
    is_pooled = hasattr(collection, "embedding_bags")
    field = "embedding_bags" if is_pooled else "embeddings"
    for c in collection.embedding_bag_configs() if is_pooled else collection.embedding_configs():
        module = getattr(collection, field)[c.name]
        tables.append((c, _float_rows(module, c, f"{place}.{field}.{c.name}")))
    return tables


def _torchrec_lookups(collection: Any, place: str) -> list[Lookup]:
    tables = _torchrec_tables(collection, place)
    readers = Counter(key for config, _ in tables for key in config.feature_names)
    weighted = getattr(collection, "_is_weighted", False)
    lookups = []
    for config, rows in tables:
        source = Source(config.name, rows)
        mode = config.pooling.name.lower() if hasattr(config, "pooling") else "none"
        for key in config.feature_names:
            name = key if readers[key] == 1 else f"{key}@{config.name}"
            lookups.append(Lookup(name, key, source, mode, weighted=weighted))
    return lookups


def _own_source(name: str, table: Table, remap: Any, prunes: bool) -> Source:
    rows: Table | Tensor = table
    if table.dtype not in BITS and not table.is_shard and not table.first_row:
        rows = on_host(torch.as_tensor(table.rows), f"table {name!r}")
    if remap is None and not prunes:
        return Source(name, rows)
    places = np.arange(len(table)) if remap is None else as_numpy(remap, "remap")
    places = np.append([-1], places) if prunes else places
    return Source(name, rows, IdMap(np.arange(len(places)) - prunes, places))


def _own_lookups(module: EmbeddingBagCollection, place: str) -> list[Lookup]:
    c = module.collection
    sources = {n: _own_source(n, table, c._remaps[n], c._pruned) for n, table in c.tables.items()}
    lookups = []
    for key, name in c.features.items():
        padding = c._paddings[key]
        if padding is not None and c._remaps[name] is not None:
            raise ValueError(f"{place} has both a remap and a padding_idx for {key!r}")
        padding = None if padding is None else padding % len(c.tables[name])
        lookups.append(Lookup(key, key, sources[name], c._modes[key], padding, module.weighted))
    return lookups


def lookups_of(collection: Any, place: str) -> list[Lookup]:
    """In the order of its results."""
    is_own = isinstance(collection, EmbeddingBagCollection)
    return (_own_lookups if is_own else _torchrec_lookups)(collection, place)


def collision_maps(collection: Any, features: Mapping[str, str]) -> dict[str, IdMap]:
    from torchrec.modules.mc_modules import MCHManagedCollisionModule

    maps = {}
    for table, given in collection._managed_collision_modules.items():
        place = f"the managed collision module of {table!r}"
        remapped = set(collection._table_to_features[table])
        if remapped != (keys := {key for key, name in features.items() if name == table}):
            raise ValueError(
                f"{place} remaps the features {sorted(remapped)}, "
                f"but that table's are {sorted(keys)}"
            )
        module = expect(given, place, MCHManagedCollisionModule)
        if module._input_hash_func is not None:
            raise ValueError(f"{place} hashes its ids in Python, which cannot be exported")
        raw_ids = on_host(module._mch_sorted_raw_ids, place)
        rows = on_host(module._mch_remapped_ids_mapping, place)
        taken = raw_ids != torch.iinfo(torch.int64).max  # which marks a free slot
        last_row = module._output_global_offset + module._zch_size - 1
        maps[table] = IdMap(raw_ids[taken], rows[taken], last_row)
    return maps
