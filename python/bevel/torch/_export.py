"""TorchRec's DLRM as a model for ``bevel.Model`` and for C."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bevel import model as files
from bevel._arrays import Array, DType
from bevel._regions import Path
from bevel.embedding import Table
from bevel.model import IdMap, Layer

_ROW_TYPES = {"FP32": "float32", "FP16": "float16", "INT8": "int8", "INT4": "int4", "INT2": "int2"}


def _uncompiled(module: Any) -> Any:
    return getattr(module, "_orig_mod", module)


def _expect(module: Any, place: str, *kinds: type) -> Any:
    """A part that computes anything else would be exported as if it did not, so none passes."""
    module = _uncompiled(module)
    if not any(isinstance(module, k) and type(module).forward is k.forward for k in kinds):  # type: ignore[attr-defined]
        expected = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(
            f"{place} is a {type(module).__qualname__}, expected the forward of {expected}"
        )
    if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
        raise ValueError(f"{place} has forward hooks, which cannot be exported: remove them")
    return module


def _on_host(tensor: Tensor, place: str) -> Tensor:
    if tensor.is_meta:
        raise ValueError(f"{place} is on the meta device, so it has no values")
    return tensor.detach().cpu()


def _layer(module: Any, place: str) -> Layer:
    # A model that has a quantized layer has imported its class. Later torches may lack it.
    quantized = sys.modules.get("torch.ao.nn.quantized.dynamic.modules.linear")
    if quantized and isinstance(_uncompiled(module), quantized.Linear):
        packed = _expect(module, place, quantized.Linear)
        return packed.weight().dequantize(), packed.bias()
    module = _expect(module, place, nn.Linear)
    bias = None if module.bias is None else _on_host(module.bias, place)
    return _on_host(module.weight, place), bias


def _perceptron_layers(module: Any, place: str) -> list[Layer]:
    from torchrec.modules.mlp import MLP, Perceptron

    layers = []
    steps = _expect(_expect(module, place, MLP)._mlp, f"{place}._mlp", nn.Sequential)
    for position, step in enumerate(steps):
        name = f"{place}._mlp.{position}"
        activation = _expect(step, name, Perceptron)._activation_fn
        if activation not in (torch.relu, nn.functional.relu) and type(activation) is not nn.ReLU:
            raise TypeError(f"{name} has the activation {activation}, expected ReLU")
        if isinstance(activation, nn.Module):
            _expect(activation, f"{name}._activation_fn", nn.ReLU)
        layers.append(_layer(step._linear, f"{name}._linear"))
    return layers


def _top_layers(module: Any) -> list[Layer]:
    from torchrec.models.dlrm import OverArch

    steps = _expect(_expect(module, "over_arch", OverArch).model, "over_arch.model", nn.Sequential)
    if len(steps) != 2:
        raise TypeError(f"over_arch.model has {len(steps)} parts, expected an MLP and a Linear")
    return [
        *_perceptron_layers(steps[0], "over_arch.model.0"),
        _layer(steps[1], "over_arch.model.1"),
    ]


def _cross_layers(module: Any) -> list[files.CrossLayer] | None:
    from torchrec.models.dlrm import InteractionArch, InteractionDCNArch
    from torchrec.modules.crossnet import LowRankCrossNet

    module = _expect(module, "inter_arch", InteractionArch, InteractionDCNArch)
    if isinstance(module, InteractionArch):
        return None
    place = "inter_arch.crossnet"
    net = _expect(module.crossnet, place, LowRankCrossNet)
    return [
        (_on_host(down, place), _on_host(up, place), _on_host(bias, place))
        for down, up, bias in zip(net.V_kernels, net.W_kernels, net.bias, strict=True)
    ]


def _float_rows(module: Any, config: Any, place: str) -> Tensor:
    bag = _expect(module, place, nn.EmbeddingBag)
    built = {"mode": config.pooling.name.lower(), "padding_idx": None, "max_norm": None}
    for name, expected in built.items():
        if (found := getattr(bag, name)) != expected:
            raise ValueError(f"{place} has {name}={found!r}, expected {expected!r}")
    return _on_host(bag.weight, f"table {config.name!r}")


def _tables(bags: Any, place: str) -> dict[str, Table | Array]:
    """Float matrices, or the rows that TorchRec has quantized, as they are."""
    if not hasattr(bags, "_emb_modules"):
        return {
            c.name: _float_rows(bags.embedding_bags[c.name], c, f"{place}.{c.name}")
            for c in bags.embedding_bag_configs()
        }
    tables: dict[str, Table | Array] = {}
    for configs, lookup in zip(bags._key_to_tables.values(), bags._emb_modules, strict=True):
        if lookup.index_remappings_array.numel() or (
            lookup.index_remapping_hash_table.numel() or lookup.index_remapping_hash_table_cpu
        ):
            raise ValueError(
                f"the lookup of {[c.name for c in configs]} remaps pruned ids: export the model "
                "without that remapping, and give it as id_maps"
            )
        packed = lookup.split_embedding_weights(split_scale_shifts=False)
        for config, (rows, _) in zip(configs, packed, strict=True):
            if config.data_type.name not in _ROW_TYPES:
                raise TypeError(f"table {config.name!r} has rows of type {config.data_type.name}")
            tables[config.name] = Table.from_packed(
                _on_host(rows, f"table {config.name!r}"),
                config.embedding_dim,
                _ROW_TYPES[config.data_type.name],
                "fbgemm",
                copy=False,
            )
    return tables


def _collision_maps(collection: Any, features: Mapping[str, str]) -> dict[str, IdMap]:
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
        module = _expect(given, place, MCHManagedCollisionModule)
        if module._input_hash_func is not None:
            raise ValueError(f"{place} hashes its ids in Python, which cannot be exported")
        raw_ids = _on_host(module._mch_sorted_raw_ids, place)
        rows = _on_host(module._mch_remapped_ids_mapping, place)
        taken = raw_ids != torch.iinfo(torch.int64).max  # which marks a free slot
        last_row = module._output_global_offset + module._zch_size - 1
        maps[table] = IdMap(raw_ids[taken], rows[taken], last_row)
    return maps


def export_dlrm(
    model: nn.Module,
    path: Path,
    dtype: DType | Mapping[str, DType] = "int8",
    *,
    id_maps: Mapping[str, IdMap | Array] | nn.Module | None = None,
) -> None:
    """Write TorchRec's ``DLRM`` or ``DLRM_DCN``, unsharded, for ``bevel.Model`` and for C.

    Layers become int8, and float tables ``dtype``, which may be a dict by table. Tables that
    TorchRec has quantized keep their rows. ``id_maps`` is as for ``bevel.model.save``, or the
    ``ManagedCollisionCollection`` that batches pass through before the model.
    """
    from torchrec import EmbeddingBagCollection, quant
    from torchrec.models import dlrm
    from torchrec.modules.mc_modules import ManagedCollisionCollection

    model = _uncompiled(model)
    wrapped: Any = model.model if isinstance(model, dlrm.DLRMTrain) else model
    network = _expect(wrapped, "model", dlrm.DLRM, dlrm.DLRMWrapper)
    sparse = _expect(network.sparse_arch, "sparse_arch", dlrm.SparseArch)
    place = "sparse_arch.embedding_bag_collection"
    bags = _expect(
        sparse.embedding_bag_collection, place, EmbeddingBagCollection, quant.EmbeddingBagCollection
    )
    configs = {key: c for c in bags.embedding_bag_configs() for key in c.feature_names}
    keys = sparse.sparse_feature_names
    if len(set(keys)) < len(keys) or not configs.keys() >= set(keys):
        raise ValueError(f"the features are {keys}, expected each to belong to one table")
    features = {key: configs[key].name for key in keys}
    if isinstance(id_maps, nn.Module):
        id_maps = _collision_maps(_expect(id_maps, "id_maps", ManagedCollisionCollection), features)
    dense = _expect(network.dense_arch, "dense_arch", dlrm.DenseArch)
    files.save(
        path,
        _tables(bags, f"{place}.embedding_bags"),
        features,
        _perceptron_layers(dense.model, "dense_arch.model"),
        _top_layers(network.over_arch),
        _cross_layers(network.inter_arch),
        dtype=dtype,
        mode={key: configs[key].pooling.name.lower() for key in keys},
        weighted=bags.is_weighted(),
        id_maps=id_maps,
    )
