"""TorchRec's DLRM as a model for ``bevel.Model`` and for C."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from bevel import model as files
from bevel._arrays import Array, DType
from bevel._regions import Path
from bevel.model import IdMap, Layer
from bevel.torch._recommender.tables import collision_maps, expect, lookups_of, on_host, uncompiled


def _layer(module: Any, place: str) -> Layer:
    # A model that has a quantized layer has imported its class. Later torches may lack it.
    quantized = sys.modules.get("torch.ao.nn.quantized.dynamic.modules.linear")
    if quantized and isinstance(uncompiled(module), quantized.Linear):
        packed = expect(module, place, quantized.Linear)
        return packed.weight().dequantize(), packed.bias()
    module = expect(module, place, nn.Linear)
    bias = None if module.bias is None else on_host(module.bias, place)
    return on_host(module.weight, place), bias


def _perceptron_layers(module: Any, place: str) -> list[Layer]:
    from torchrec.modules.mlp import MLP, Perceptron

    layers = []
    steps = expect(expect(module, place, MLP)._mlp, f"{place}._mlp", nn.Sequential)
    for position, step in enumerate(steps):
        name = f"{place}._mlp.{position}"
        activation = expect(step, name, Perceptron)._activation_fn
        if activation not in (torch.relu, nn.functional.relu) and type(activation) is not nn.ReLU:
            raise TypeError(f"{name} has the activation {activation}, expected ReLU")
        if isinstance(activation, nn.Module):
            expect(activation, f"{name}._activation_fn", nn.ReLU)
        layers.append(_layer(step._linear, f"{name}._linear"))
    return layers


def _top_layers(module: Any) -> list[Layer]:
    from torchrec.models.dlrm import OverArch

    steps = expect(expect(module, "over_arch", OverArch).model, "over_arch.model", nn.Sequential)
    if len(steps) != 2:
        raise TypeError(f"over_arch.model has {len(steps)} parts, expected an MLP and a Linear")
    return [
        *_perceptron_layers(steps[0], "over_arch.model.0"),
        _layer(steps[1], "over_arch.model.1"),
    ]


def _cross_layers(module: Any) -> list[files.CrossLayer] | None:
    from torchrec.models.dlrm import InteractionArch, InteractionDCNArch
    from torchrec.modules.crossnet import LowRankCrossNet

    module = expect(module, "inter_arch", InteractionArch, InteractionDCNArch)
    if isinstance(module, InteractionArch):
        return None
    place = "inter_arch.crossnet"
    net = expect(module.crossnet, place, LowRankCrossNet)
    return [
        (on_host(down, place), on_host(up, place), on_host(bias, place))
        for down, up, bias in zip(net.V_kernels, net.W_kernels, net.bias, strict=True)
    ]


def export_dlrm(
    model: nn.Module,
    path: Path,
    dtype: DType | Mapping[str, DType] = "int8",
    *,
    id_maps: Mapping[str, IdMap | Array] | nn.Module | None = None,
) -> None:
    """Write TorchRec's ``DLRM`` or ``DLRM_DCN``, unsharded, for ``bevel.Model`` and for C.

    Layers become int8 as in ``bevel.model.save``, and float tables ``dtype``, which may be a dict
    by table. Tables that TorchRec has quantized keep their rows. ``id_maps`` is as for
    ``bevel.model.save``, or the ``ManagedCollisionCollection`` that batches pass through first.
    """
    from torchrec import EmbeddingBagCollection, quant
    from torchrec.models import dlrm
    from torchrec.modules.mc_modules import ManagedCollisionCollection

    model = uncompiled(model)
    wrapped: Any = model.model if isinstance(model, dlrm.DLRMTrain) else model
    network = expect(wrapped, "model", dlrm.DLRM, dlrm.DLRMWrapper)
    sparse = expect(network.sparse_arch, "sparse_arch", dlrm.SparseArch)
    place = "sparse_arch.embedding_bag_collection"
    bags = expect(
        sparse.embedding_bag_collection, place, EmbeddingBagCollection, quant.EmbeddingBagCollection
    )
    configs = {key: c for c in bags.embedding_bag_configs() for key in c.feature_names}
    keys = sparse.sparse_feature_names
    if len(set(keys)) < len(keys) or not configs.keys() >= set(keys):
        raise ValueError(f"the features are {keys}, expected each to belong to one table")
    features = {key: configs[key].name for key in keys}
    if isinstance(id_maps, nn.Module):
        id_maps = collision_maps(expect(id_maps, "id_maps", ManagedCollisionCollection), features)
    dense = expect(network.dense_arch, "dense_arch", dlrm.DenseArch)
    files.save(
        path,
        {each.source.name: each.source.rows for each in lookups_of(bags, place)},
        features,
        _perceptron_layers(dense.model, "dense_arch.model"),
        _top_layers(network.over_arch),
        _cross_layers(network.inter_arch),
        dtype=dtype,
        mode={key: configs[key].pooling.name.lower() for key in keys},
        weighted=bags.is_weighted(),
        id_maps=id_maps,
    )
