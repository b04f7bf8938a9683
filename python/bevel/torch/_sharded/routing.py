"""A rank's own samples: their ids out to the shards, and the shards' results back together."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from bevel import jagged
from bevel._arguments import by_name, choose
from bevel._arrays import Array
from bevel.embedding._bag import POLICIES
from bevel.jagged import Jagged, KeyedJagged
from bevel.torch._sharded.link import split
from bevel.torch._sharded.messages import Request, id_type
from bevel.torch._sharded.plan import Shard, ShardingPlan


class _Route(NamedTuple):
    """Where one feature goes."""

    key: str
    rows: int
    padding: int | None
    shards: list[Shard]
    columns: slice
    """Of the result."""
    reply_columns: list[slice]
    """Of each shard's reply."""
    divides: bool
    """Whether it is a mean of which each shard sees only a part, and so returns a sum."""


class Sent(NamedTuple):
    """What a rank keeps of its batch until the backward pass."""

    samples: int
    counts: dict[str, Array]
    """The divisors of the means that are split, as [samples, 1]."""
    origins: list[Array]
    """For each rank, where in the batch the ids that it got came from, if that matters."""
    bad_ids: int
    values: int


def _as_numpy(array: Array) -> Array:
    if isinstance(array, torch.Tensor):
        if array.device.type != "cpu":
            raise TypeError(f"the batch is on {array.device}, expected the CPU")
        return (array.float() if array.is_floating_point() else array).numpy(force=True)
    return array


def _bucketize(bags: Jagged, shards: list[Shard]) -> list[Jagged]:
    """Each shard's part of the bags, with ids that count from its first row."""
    if len(shards) == 1:
        return [bags]
    bounds = [0, *(shard.stop for shard in shards)]
    ids, lengths, origins, *_ = jagged.block_bucketize(
        bags.values, bags.lengths[None], [1], len(shards), bags.weights, boundaries=[bounds]
    )
    counts = lengths.sum((1, 2)).tolist()
    origins = [None] * len(shards) if origins is None else split(origins, counts)
    return list(map(Jagged, split(ids, counts), lengths[:, 0], origins))


class Router:
    """Bags travel here as ``Jagged``, with each id's place in the batch standing for its weight."""

    def __init__(
        self, plan: ShardingPlan, on_bad_id: str, padding_idx: int | Mapping[str, int] | None
    ) -> None:
        choose("on_bad_id", on_bad_id, POLICIES)
        self._on_bad_id = on_bad_id
        self._id_types = [id_type(plan, rank) for rank in range(len(plan.memory))]
        self._widths = [0] * len(plan.memory)
        self.routes: list[_Route] = []
        self.width = 0
        for key, padding in by_name(padding_idx, plan.features, "padding_idx", None).items():
            shards, (rows, dim, *_) = (
                plan.shards[plan.features[key]],
                plan._forms[plan.features[key]],
            )
            if padding is not None:
                if not -rows <= operator.index(padding) < rows:
                    raise IndexError(f"padding_idx is {padding}, but {key!r} has {rows} ids")
                padding = operator.index(padding) % rows
            replies = [slice(self._widths[s.rank], self._widths[s.rank] + dim) for s in shards]
            divides = plan._modes[key] == "mean" and len(shards) > 1
            columns = slice(self.width, self.width + dim)
            self.routes.append(_Route(key, rows, padding, shards, columns, replies, divides))
            self.width += dim
            for shard in shards:
                self._widths[shard.rank] += dim

    def _needs_origins(self, batch: KeyedJagged) -> bool:
        return batch.weights is not None

    def _by_sample(self, batch: KeyedJagged, key: str, bags: Jagged) -> Jagged:
        if batch.inverse_indices is None:
            return bags
        chosen = _as_numpy(batch.inverse_indices[batch._position(key)])
        return jagged.index_select(bags.values, bags.lengths, chosen, bags.weights)

    def _bags(self, batch: KeyedJagged) -> Iterator[Jagged]:
        """Those of each route."""
        if missing := [route.key for route in self.routes if route.key not in batch]:
            raise ValueError(f"the batch lacks the keys {missing}")
        ids, lengths = _as_numpy(batch.values), _as_numpy(batch.lengths)
        if ids.ndim != 1 or ids.dtype.name not in ("int32", "int64"):
            raise TypeError(
                f"the ids are {batch.values.dtype} of shape {list(ids.shape)}, "
                "expected a list of int32 or int64"
            )
        lengths_by_key = split(lengths, batch.stride_per_key)
        for route in self.routes:
            at = batch._position(route.key)
            start, stop = batch.offset_per_key[at : at + 2]
            origins = np.arange(start, stop) if self._needs_origins(batch) else None
            own = ids[start:stop].astype(np.int64, copy=False)
            yield Jagged(own, lengths_by_key[at].astype(np.int64), origins)

    def _settle(self, route: _Route, bags: Jagged) -> tuple[Jagged, int]:
        """Without padding and bad ids, and the number of those."""
        ids, lengths, origins = bags
        kept = None if route.padding is None else ids != route.padding
        bad = ids.view(np.uint64) >= route.rows
        if bad_ids := int(np.count_nonzero(bad)):
            if self._on_bad_id == "error":
                at = int(bad.argmax())
                raise IndexError(
                    f"feature {route.key!r} has the id {ids[at]} at position {at}, "
                    f"but its table has {route.rows} rows"
                )
            if self._on_bad_id == "row0" and route.rows > 0:
                ids = np.where(bad, 0, ids)
            else:
                kept = ~bad if kept is None else kept & ~bad
        if kept is not None:
            lengths = jagged.segment_sum(kept.astype(np.int64), jagged.lengths_to_offsets(lengths))
            ids, origins = ids[kept], None if origins is None else origins[kept]
        return Jagged(ids, lengths, origins), bad_ids

    def deal(self, batch: KeyedJagged, wants_gradient: bool) -> tuple[list[Request], Sent]:
        """A request for each rank. The shards will find no fault with its ids."""
        weights = _weights_of(batch)
        dealt: list[list[Jagged]] = [[] for _ in self._widths]
        counts, samples, bad_ids = {}, set(), 0
        for route, given in zip(self.routes, self._bags(batch), strict=True):
            bags, bad = self._settle(route, given)
            bags = self._by_sample(batch, route.key, bags)
            if bags.lengths.max(initial=0) >= 2**31:
                raise OverflowError(f"feature {route.key!r} has a bag of 2**31 ids or more")
            if route.divides:
                counts[route.key] = np.maximum(bags.lengths, 1).astype(np.float32)[:, None]
            for shard, part in zip(route.shards, _bucketize(bags, route.shards), strict=True):
                dealt[shard.rank].append(part)
            samples.add(len(bags.lengths))
            bad_ids += bad
        if len(samples) > 1:
            raise ValueError("the keys differ in their number of bags, without inverse_indices")

        count = samples.pop() if samples else batch.stride
        requests, origins = [], []
        for parts, dtype in zip(dealt, self._id_types, strict=True):
            origins.append(_join([p.weights for p in parts if p.weights is not None], np.int64))
            bags = Jagged(
                _join([part.values for part in parts], dtype),
                _join([part.lengths for part in parts], np.int32),
                None if weights is None else weights[origins[-1]],
            )
            requests.append(Request(count, wants_gradient, bags))
        return requests, Sent(count, counts, origins, bad_ids, len(batch.values))

    def _matrices(self, flat: Array, samples: int) -> tuple[list[Array], list[int]]:
        sizes = [samples * width for width in self._widths]
        parts = zip(split(flat, sizes), self._widths, strict=True)
        return [part.reshape(samples, width) for part, width in parts], sizes

    def combine(self, replies: Array, sent: Sent) -> Array:
        """The result, from each rank's [samples, its columns] in turn."""
        matrices, _ = self._matrices(replies, sent.samples)
        out = np.empty((sent.samples, self.width), np.float32)
        for route in self.routes:
            block = out[:, route.columns]
            places = zip(route.shards, route.reply_columns, strict=True)
            first, *others = (matrices[shard.rank][:, columns] for shard, columns in places)
            block[...] = first
            with np.errstate(all="ignore"):  # infinities pass quietly, as in the kernels
                for other in others:
                    block += other
                if route.divides:
                    block /= sent.counts[route.key]
        return out

    def scatter(self, gradient: Array, sent: Sent) -> tuple[Array, list[int]]:
        """The gradient of ``combine``'s replies, and how many of its floats each rank gets."""
        flat = np.empty(sent.samples * sum(self._widths), np.float32)
        matrices, sizes = self._matrices(flat, sent.samples)
        for route in self.routes:
            block = gradient[:, route.columns]
            block = block / sent.counts[route.key] if route.divides else block
            for shard, columns in zip(route.shards, route.reply_columns, strict=True):
                matrices[shard.rank][:, columns] = block
        return flat, sizes


class UnpooledRouter(Router):
    """Each key travels as one bag, and a shard replies with a row for each id that it got."""

    def __init__(
        self, plan: ShardingPlan, on_bad_id: str, padding_idx: int | Mapping[str, int] | None
    ) -> None:
        super().__init__(plan, on_bad_id, padding_idx)
        self._dim = plan._unpooled_width

    def _needs_origins(self, batch: KeyedJagged) -> bool:
        return True

    def _by_sample(self, batch: KeyedJagged, key: str, bags: Jagged) -> Jagged:
        return bags._replace(lengths=np.array([len(bags.values)]))

    def deal(self, batch: KeyedJagged, wants_gradient: bool) -> tuple[list[Request], Sent]:
        if unread := sorted(set(batch.keys) - {route.key for route in self.routes}):
            raise ValueError(f"with mode 'none' every key needs a feature, but {unread} have none")
        return super().deal(batch, wants_gradient)

    def combine(self, replies: Array, sent: Sent) -> Array:
        out = np.zeros((sent.values, self._dim), np.float32)  # for padding and skipped ids
        out[np.concatenate(sent.origins)] = replies.reshape(-1, self._dim)
        return out

    def scatter(self, gradient: Array, sent: Sent) -> tuple[Array, list[int]]:
        rows = gradient[np.concatenate(sent.origins)]
        return rows.reshape(-1), [len(origins) * self._dim for origins in sent.origins]


def _weights_of(batch: KeyedJagged) -> Array | None:
    if batch.weights is None:
        return None
    weights = _as_numpy(batch.weights)
    if weights.ndim != 1 or "float" not in weights.dtype.name:
        raise TypeError(
            f"the weights are {batch.weights.dtype} of shape {list(weights.shape)}, "
            "expected a list of floats"
        )
    return weights.astype(np.float32, copy=False)


def _join(arrays: list[Array], dtype: Any) -> Array:
    return np.concatenate(arrays, dtype=dtype) if arrays else np.empty(0, dtype)
