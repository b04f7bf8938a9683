"""What modules do in place of their ``forward`` while a recommender is traced."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional

from bevel._locks import LOCK
from bevel.torch._embedding import EmbeddingBagCollection
from bevel.torch._recommender.stand_ins import (
    Batch,
    Feature,
    LazyDict,
    TorchRecBatch,
    jagged_tensor,
    keyed_tensor,
    offsets_of,
)
from bevel.torch._recommender.tables import (
    Lookup,
    collision_maps,
    lookups_of,
    torchrec_class,
    torchrec_collections,
)


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _samples_of_ids(feature: Feature) -> Tensor:
    return torch.repeat_interleave(feature.lengths, output_size=feature.values.shape[0])


class _Remapped(TorchRecBatch):
    """After managed collisions, which the model's id maps do in their place."""

    collisions: Any

    def __getitem__(self, key: str) -> Any:
        raise ValueError("ids that managed collisions have remapped can only be looked up")

    def _joined(self, field: str) -> Any:
        return self[field] if field == "values" else super()._joined(field)


class Collections:
    """The lookups of a model's collections, which are read when they are first called."""

    def __init__(self, model: nn.Module) -> None:
        self._places = {id(module): path or "model" for path, module in model.named_modules()}
        self._lookups: dict[int, dict[str, Lookup]] = {}
        self._variants: dict[tuple[Lookup, str, str], Lookup] = {}

    def _read(self, module: Any, batch: Any) -> tuple[dict[str, Lookup], Mapping[str, Feature]]:
        place = self._places.get(id(module), "a collection")
        if not isinstance(batch, Batch):
            raise ValueError(
                f"{place} is given a batch that the model computes: it can be given the request's, "
                "or some of its keys by permute, split or KeyedJaggedTensor.from_jt_dict"
            )
        is_new = id(module) not in self._lookups
        if is_new:
            self._lookups[id(module)] = {each.name: each for each in lookups_of(module, place)}
        lookups = self._lookups[id(module)]
        if missing := [each.key for each in lookups.values() if each.key not in batch.features]:
            raise ValueError(f"the example lacks the keys {missing} of {place}")
        if is_new and isinstance(batch, _Remapped):
            tables = {each.key: each.source.name for each in lookups.values()}
            maps = collision_maps(batch.collisions, tables)
            for each in lookups.values():
                each.source.id_map = maps.get(each.source.name)
        return lookups, batch.features

    def _variant(self, lookup: Lookup, feature: Feature, mode: str) -> Lookup:
        """The model may have renamed the key. Unpooled rows take no weights."""
        weighted = lookup.weighted if mode != "none" else False
        made = replace(lookup, key=feature.key, mode=mode, weighted=weighted)
        return self._variants.setdefault((lookup, feature.key, mode), made)

    def _rows(self, lookup: Lookup, feature: Feature) -> Tensor:
        rows = feature.inputs.rows(self._variant(lookup, feature, "none"))
        weights = None if lookup.weighted is False else feature.weights
        return rows if weights is None else rows * weights[:, None]

    def _pooled(self, lookups: Sequence[Lookup], features: Mapping[str, Feature]) -> Tensor:
        pairs = [(each, features[each.key]) for each in lookups]
        if not any(each.weighted and f.computed_weights for each, f in pairs):
            return pairs[0][1].inputs.pooled([self._variant(x, f, x.mode) for x, f in pairs])
        sums = []
        for each, feature in pairs:  # TorchRec weights only sums
            rows = self._rows(each, feature)
            zeros = rows.new_zeros(feature.lengths.shape[0], rows.shape[1])
            sums.append(zeros.index_add(0, _samples_of_ids(feature), rows))
        return _joined(sums, 1)

    def own(self, _: Any, module: Any, batch: Any) -> Tensor:
        lookups, features = self._read(module, batch)
        if all(each.mode != "none" for each in lookups.values()):
            return self._pooled(list(lookups.values()), features)
        return _joined([self._rows(lookups[key], f) for key, f in features.items()], 0)

    def bags(self, _: Any, module: Any, features: Any) -> Any:
        lookups, given = self._read(module, features)
        widths = {name: each.source.dim for name, each in lookups.items()}
        return keyed_tensor(widths, lambda names: self._pooled([lookups[n] for n in names], given))

    def sequences(self, _: Any, module: Any, features: Any) -> Mapping[str, Any]:
        lookups, given = self._read(module, features)

        def sequence(name: str) -> Any:
            feature = given[lookups[name].key]
            rows = partial(self._rows, lookups[name], feature)
            return jagged_tensor(
                feature, rows, lambda: feature.values if module.need_indices() else None
            )

        return LazyDict(lookups, sequence)


# ---- Batches that modules make ----


def _from_jt_dict(original: Any, jt_dict: Mapping[str, Any]) -> Any:
    features = {key: getattr(each, "feature", None) for key, each in jt_dict.items()}
    known = {key: feature for key, feature in features.items() if feature}
    return TorchRecBatch(known) if len(known) == len(features) else original(jt_dict)


def _remap(_: Any, module: Any, features: Any, *__: Any, **___: Any) -> Any:
    remapped = _Remapped(features.features)
    remapped.collisions = module
    return remapped


def _weigh_positions(_: Any, module: Any, features: TorchRecBatch) -> Any:
    def weights(key: str) -> Tensor:
        feature = features.features[key]
        if key not in module.position_weights_dict:
            return torch.ones_like(feature.values, dtype=torch.float32)
        samples = _samples_of_ids(feature)
        places = torch.arange(samples.shape[0]) - offsets_of(feature.lengths)[samples]
        return torch.gather(module.position_weights_dict[key], 0, places)

    return features.with_weights({key: partial(weights, key) for key in features.features})


def _process(original: Any, module: Any, features: TorchRecBatch) -> Any:
    processors = module._feature_processors
    if not isinstance(processors, nn.ModuleDict):
        return original(module, features)

    def weights(key: str) -> Any:
        given = features[key]
        processed = processors[key](given)
        if processed.values() is not given.values() or processed.lengths() is not given.lengths():
            raise ValueError(f"the feature processor of {key!r} changes more than weights")
        return processed.weights()

    weighted = features.with_weights({key: partial(weights, key) for key in features.features})
    return module._embedding_bag_collection(weighted)


# ---- Modules that Bevel runs faster when they are spelled otherwise ----


def _regroup(_: Any, keyed_tensors: Sequence[Any], groups: Sequence[Sequence[str]]) -> list[Tensor]:
    owners = {key: each for each in keyed_tensors for key in each.keys()}  # noqa: SIM118
    axis = keyed_tensors[0].key_dim()
    return [_joined([owners[key][key] for key in group], axis) for group in groups]


def _regroup_as_dict(_: Any, module: Any, keyed_tensors: Sequence[Any]) -> dict[str, Tensor]:
    groups = module.embedding_cast(_regroup(None, keyed_tensors, module._groups))
    return dict(zip(module._keys, groups, strict=True))


@cache
def _dot_interaction() -> Any:
    """An operator that only traces hold."""

    def pairs(first: Tensor, others: Tensor) -> Tensor:
        rows = 1 + others.shape[1] // first.shape[1]
        return first.new_zeros(first.shape[0], first.shape[1] + rows * (rows - 1) // 2)

    operator = torch.library.custom_op("bevel::dot_interaction", pairs, mutates_args=())
    operator.register_fake(pairs)
    return operator


def _interact(original: Any, module: Any, dense_features: Tensor, sparse_features: Tensor) -> Any:
    if module.F <= 0:
        return original(module, dense_features, sparse_features)
    return _dot_interaction()(dense_features, sparse_features.flatten(1))


def _take_along(original: Any, input: Tensor, indices: Tensor, dim: int | None = None) -> Any:
    """torch's own fixes every size."""
    if dim is None:
        return original(input, indices)
    sizes = [n if m == 1 else m for n, m in zip(input.shape, indices.shape, strict=True)]
    sizes[dim] = -1
    return input.expand(sizes).gather(dim, indices.expand(sizes))


def _as_bias(mask: Tensor) -> Tensor:
    return torch.where(mask, -torch.inf, 0.0) if mask.dtype == torch.bool else mask


def _attend(
    original: Any,
    module: nn.MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    *rest: Any,
    **keywords: Any,
) -> Any:
    """With the samples first and the heads apart, so that padding can be skipped."""
    given = query, key, value, key_padding_mask, need_weights, attn_mask, *rest
    if query.ndim != 3 or module.bias_k is not None or module.add_zero_attn:
        return original(module, *given, **keywords)
    heads, size = module.num_heads, module.head_dim
    separate = module.q_proj_weight, module.k_proj_weight, module.v_proj_weight
    weights = module.in_proj_weight.chunk(3) if module._qkv_same_embed_dim else separate
    biases = [None] * 3 if module.in_proj_bias is None else module.in_proj_bias.chunk(3)
    projected = []
    for x, weight, bias in zip((query, key, value), weights, biases, strict=True):
        x = functional.linear(x if module.batch_first else x.transpose(0, 1), weight, bias)
        projected.append(torch.unflatten(x, 2, (heads, size)).transpose(1, 2))
    mask = None
    if attn_mask is not None:
        mask = _as_bias(attn_mask)
        mask = mask if mask.ndim == 2 else torch.unflatten(mask, 0, (-1, heads))
    if key_padding_mask is not None:
        padding = _as_bias(key_padding_mask)[:, None, None]
        mask = padding if mask is None else mask + padding
    q, k, v = projected
    attended = functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
    out = functional.linear(attended, module.out_proj.weight, module.out_proj.bias)
    # Unless the model reads the weights, the network leaves out what computes them.
    scores = original(module, *given, **keywords)[1] if need_weights else None
    return out if module.batch_first else out.transpose(0, 1), scores


def _refuse_lists(*_: Any) -> Any:
    raise ValueError("JaggedTensor.to_dense makes a tensor for each sample: use to_padded_dense")


def _refuse_packing(*_: Any, **__: Any) -> Any:
    raise ValueError(
        "packed sequences cannot be exported: give the recurrent layer the padded ones, and pick "
        "each sample's last real step"
    )


def _replacements(collections: Collections) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    yield EmbeddingBagCollection, "forward", collections.own
    yield nn.MultiheadAttention, "forward", _attend
    yield torch, "take_along_dim", _take_along
    yield Tensor, "take_along_dim", _take_along
    yield nn.utils.rnn, "_packed_sequence_init", _refuse_packing
    # These look into masks, to find a shortcut.
    yield torch.backends.mha, "get_fastpath_enabled", lambda _: False
    yield nn.modules.transformer, "_detect_is_causal_mask", lambda *_, **__: False
    for kind in torchrec_collections("EmbeddingBagCollection"):
        yield kind, "forward", collections.bags
    for kind in torchrec_collections("EmbeddingCollection"):
        yield kind, "forward", collections.sequences
    others: dict[str, Callable[..., Any]] = {
        "sparse.jagged_tensor.KeyedJaggedTensor.from_jt_dict": _from_jt_dict,
        "sparse.jagged_tensor.JaggedTensor.to_dense": _refuse_lists,
        "sparse.jagged_tensor.KeyedTensor.regroup": _regroup,
        "modules.regroup.KTRegroupAsDict.forward": _regroup_as_dict,
        "modules.mc_modules.ManagedCollisionCollection.forward": _remap,
        "modules.feature_processor_.PositionWeightedModuleCollection.forward": _weigh_positions,
        "modules.fp_embedding_modules.FeatureProcessedEmbeddingBagCollection.forward": _process,
        "models.dlrm.InteractionArch.forward": _interact,
    }
    for path, replacement in others.items():
        module, name, method = path.rsplit(".", 2)
        yield from ((kind, method, replacement) for kind in torchrec_class(module, name))


@contextmanager
def replacing(collections: Collections) -> Iterator[None]:
    """In the classes, so that hooks and subclasses do their part. Other threads see no change."""
    thread = threading.get_ident()

    def swapped(original: Any, replacement: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            if threading.get_ident() != thread:
                return original(*arguments, **keywords)
            return replacement(original, *arguments, **keywords)

        return call

    with LOCK, ExitStack() as stack:
        for owner, name, replacement in _replacements(collections):
            call = swapped(getattr(owner, name), replacement)
            is_static = isinstance(vars(owner).get(name), staticmethod)
            stack.enter_context(
                mock.patch.object(owner, name, staticmethod(call) if is_static else call)
            )
        yield


@contextmanager
def exportable(model: nn.Module) -> Iterator[None]:
    """For torch.export, once the collections have been read."""
    with LOCK, ExitStack() as stack:
        for module in list(model.modules()):
            if hasattr(module, "_emb_modules"):  # FBGEMM's lookups hold what export cannot copy
                hidden = "_emb_modules", "tbes", "embedding_bags", "embeddings"
                shown = {name: x for name, x in module._modules.items() if name not in hidden}
                stack.enter_context(mock.patch.dict(vars(module), _emb_modules=[], _modules=shown))
            if isinstance(module, nn.ModuleDict):  # export cannot reach a table named "items"
                shown = {k: x for k, x in module._modules.items() if getattr(module, k) is x}
                if len(shown) < len(module._modules):
                    stack.enter_context(mock.patch.dict(vars(module), _modules=shown))
        yield
