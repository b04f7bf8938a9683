"""All the tables of a batch in one call."""

from collections.abc import Iterable, Mapping
from itertools import accumulate
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bevel import _native
from bevel._arguments import by_name, choose, expect_dicts
from bevel._arrays import Array, DType, as_ids, checked
from bevel._formats import check_format
from bevel._locks import LOCK, cached_property
from bevel.embedding._bag import POLICIES, feature_parts
from bevel.embedding._optimizers import Optimizer
from bevel.embedding._table import Table
from bevel.jagged import KeyedJagged

if TYPE_CHECKING:
    from bevel._native import BatchParts, CollectionParts, FeatureParts

_PICKLE_FORMAT = 1


class Gradients(NamedTuple):
    """What ``Collection.gradients`` returns."""

    tables: dict[str, tuple[Array, Array]]
    """For each table its distinct rows, rising, and their float32 gradients, as NumPy arrays."""
    weights: Array | None
    """That of the batch's weights, if it was asked for."""


class Batch(NamedTuple):
    """A batch as the extension takes it, and its number of samples where that is plain."""

    keys: list[str]
    parts: "BatchParts"
    length_per_key: list[int]
    samples: int | None


def describe(batch: KeyedJagged | Batch) -> Batch:
    if isinstance(batch, Batch):
        return batch
    if not isinstance(batch, KeyedJagged):
        raise TypeError(f"batch is a {type(batch).__name__}, expected a KeyedJagged")
    keys, lengths, inverse = batch.keys, batch.lengths, batch.inverse_indices
    strides = np.array(batch.stride_per_key, np.int64) if batch.variable_stride else None
    parts = len(keys), batch.values, lengths, None, None, batch.weights, strides, inverse
    is_plain = keys and strides is None and inverse is None
    return Batch(
        keys, parts, batch.length_per_key, lengths.shape[0] // len(keys) if is_plain else None
    )


class Collection:
    """Looks up a ``KeyedJagged`` batch. ``features`` maps each key that is wanted to its table.

    The result is [samples, width], with the features side by side in their order: see ``columns``.
    If keys differ in their number of bags and there are no inverse indices, it is flat, and holds
    each feature's [bags, dim] in turn. With mode "none" it is a row for each of the batch's values.

    ``mode`` and ``padding_idx`` may be dicts by feature. ``remap`` is one by table: see ``bag``.
    A bad id is an "error", or with "skip" is left out, or with "row0" reads row 0. Then ``bad_ids``
    counts it.
    """

    def __init__(
        self,
        tables: Mapping[str, Table],
        features: Mapping[str, str],
        mode: str | Mapping[str, str] = "sum",
        on_bad_id: str = "error",
        *,
        padding_idx: int | Mapping[str, int] | None = None,
        pruned: bool = False,
        remap: Mapping[str, Array] | None = None,
    ) -> None:
        expect_dicts(tables=tables, features=features, remap=remap or {})
        wrapped = {id(t): t if isinstance(t, Table) else Table.wrap(t) for t in tables.values()}
        self.tables = MappingProxyType({name: wrapped[id(t)] for name, t in tables.items()})
        self.features = MappingProxyType(dict(features))
        for feature, table in self.features.items():
            if table not in self.tables:
                raise ValueError(
                    f"feature {feature!r} needs table {table!r}, which is not among {list(tables)}"
                )
        self._policy = choose("on_bad_id", on_bad_id, POLICIES)
        self._modes = by_name(mode, self.features, "mode", "sum")
        self._paddings = by_name(padding_idx, self.features, "padding_idx", None)
        self._remaps = {
            name: None if ids is None else checked(as_ids(ids, "remap"), "remap")
            for name, ids in by_name(remap, self.tables, "remap", None).items()
        }
        self._pruned = pruned
        self.bad_ids = 0
        """How many have been skipped or sent to row 0. It may be reset."""

        # A table under several names is one table, and goes by the first that a feature uses.
        first_names: dict[int, str] = {}
        for name in self.features.values():
            first_names.setdefault(id(tables[name]), name)
        self._names = list(first_names.values())
        positions = {identity: position for position, identity in enumerate(first_names)}
        self._positions = {name: positions[id(tables[name])] for name in self.features.values()}
        self._table_parts = tuple((*self.tables[name]._head, name) for name in self._names)
        self._starts = list(
            accumulate((self.tables[t].dim for t in self.features.values()), initial=0)
        )
        self._pooled = "none" not in self._modes.values()
        self._plan: tuple[list[str] | None, tuple[FeatureParts, ...]] = None, ()
        self._feature_parts(list(self.features))

    @property
    def width(self) -> int:
        """The sum of the features' widths."""
        return self._starts[-1]

    @cached_property
    def columns(self) -> dict[str, slice]:
        """Each feature's columns of the result."""
        return {name: slice(*self._starts[i : i + 2]) for i, name in enumerate(self.features)}

    def _feature_parts(self, keys: list[str]) -> "tuple[FeatureParts, ...]":
        planned_keys, parts = self._plan
        if keys == planned_keys:
            return parts
        places: dict[str, int] = {}
        for place, key in enumerate(keys):
            if places.setdefault(key, place) != place and key in self.features:
                raise ValueError(f"the batch has the key {key!r} twice")
        if missing := [name for name in self.features if name not in places]:
            raise ValueError(f"the batch lacks the keys {missing}")
        parts = tuple(
            feature_parts(
                self._positions[table],
                places[name],
                name,
                self._modes[name],
                len(self.tables[table]),
                self._paddings[name],
                self._pruned,
                self._remaps[table],
            )
            for name, table in self.features.items()
        )
        self._plan = list(keys), parts
        return parts

    def _parts(self, batch: Batch) -> "CollectionParts":
        return self._table_parts, self._feature_parts(batch.keys), self._policy

    def __call__(
        self, batch: KeyedJagged | Batch, *, dtype: DType | None = None, out: Array | None = None
    ) -> Array:
        """The batch's rows, by default as float32."""
        batch = describe(batch)
        parts = self._parts(batch)
        shape = (batch.samples, self._starts[-1]) if self._pooled and batch.samples else None
        result, bad_ids = _native.embedding_lookup(None, batch.parts, parts, shape, dtype, out)
        if bad_ids:
            with LOCK:
                self.bad_ids += bad_ids
        return result

    def _frozen_positions(self, names: Iterable[str]) -> set[int]:
        if isinstance(names, str):
            raise TypeError(f"frozen is the string {names!r}, expected a list of names")
        if not (names := set(names)):
            return set()
        if unknown := names - self.tables.keys():
            raise ValueError(f"frozen has {sorted(unknown)}, which are not tables here")
        frozen = {id(self.tables[name]) for name in names}
        return {i for i, name in enumerate(self._names) if id(self.tables[name]) in frozen}

    def step(
        self,
        batch: KeyedJagged | Batch,
        grad_out: Array,
        optimizer: Optimizer,
        *,
        weights_gradient: bool = False,
    ) -> Array | None:
        """Update the tables in place from the gradient of the result. A refusal changes nothing.

        Each distinct row's gradients are summed, and then applied once. With ``weights_gradient``
        it returns that of the batch's weights. On a GPU, a bad id or offset raises at the next
        wait, and ``optimizer.steps`` has then counted the step.
        """
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer is {optimizer!r}, expected one of bevel.embedding's")
        frozen = self._frozen_positions(optimizer.frozen)
        states = optimizer.state
        if optimizer._state_shape(0, 0):
            for i, name in enumerate(self._names):
                if name not in states and i not in frozen:
                    optimizer._make_state(name, self.tables[name])
        trained = [
            (numbers, rows, name, i not in frozen and states.get(name))
            for i, (numbers, rows, name) in enumerate(self._table_parts)
        ]
        batch = describe(batch)
        result = _native.embedding_step(
            grad_out,
            batch.parts,
            tuple(trained),
            self._feature_parts(batch.keys),
            self._policy,
            optimizer._parts(),
            wants_weights=weights_gradient,
        )
        optimizer.steps += 1
        return result

    def gradients(
        self,
        batch: KeyedJagged | Batch,
        grad_out: Array,
        *,
        weights_gradient: bool = False,
        frozen: Iterable[str] = (),
    ) -> Gradients:
        """The backward pass alone, for all the tables that features use and that are not frozen."""
        batch = describe(batch)
        parts = self._parts(batch)
        lengths, ids = (
            dict(zip(batch.keys, batch.length_per_key, strict=True)),
            [0] * len(self._names),
        )
        for feature, name in self.features.items():
            ids[self._positions[name]] += lengths[feature]
        positions = self._frozen_positions(frozen)
        room: tuple[tuple[Array, Array], ...] = tuple(
            (None, None) if i in positions else _gradient_room(self.tables[name].shape, ids[i])
            for i, name in enumerate(self._names)
        )
        weights, counts = _native.embedding_backward(
            grad_out, batch.parts, parts, weights_gradient, room
        )
        found = zip(self._names, room, counts, strict=True)
        return Gradients(
            {name: (rows[:n], sums[:n]) for name, (rows, sums), n in found if rows is not None},
            weights,
        )

    def __repr__(self) -> str:
        return f"Collection({len(self.tables)} tables, {len(self.features)} features)"

    def __getstate__(self) -> tuple[Any, ...]:
        options = {"padding_idx": self._paddings, "pruned": self._pruned, "remap": self._remaps}
        return (
            _PICKLE_FORMAT,
            (dict(self.tables), dict(self.features), self._modes, POLICIES[self._policy]),
            options,
            self.bad_ids,
        )

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        check_format(state[0], _PICKLE_FORMAT, "Collection")
        Collection.__init__(self, *state[1], **state[2])
        self.bad_ids = state[3]


def _gradient_room(shape: tuple[int, ...], ids: int) -> tuple[Array, Array]:
    count = min(shape[0], ids)
    return np.empty(count, np.int64), np.empty((count, shape[1]), np.float32)
