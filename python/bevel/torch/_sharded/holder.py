"""A rank's own rows, which serve the samples of all ranks."""

import copy
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from bevel import jagged, memory
from bevel._arrays import Array, sliceable
from bevel._files import verify
from bevel.embedding import Collection, Optimizer, Table
from bevel.embedding._table import BITS
from bevel.jagged import KeyedJagged
from bevel.torch._sharded.messages import Request, id_type, unpack
from bevel.torch._sharded.plan import ShardingPlan

_BLOCK_VALUES = 1 << 22


class Served(NamedTuple):
    """What a rank keeps of the requests until the backward pass."""

    batch: KeyedJagged
    """The samples of all ranks in their order, which is how one process would get them."""
    samples: list[int]
    ids: list[int]
    wants_gradient: list[bool]
    """Like the two above, for each rank."""
    version: int


def view(table: Table, start: int, stop: int, id: int, first_row: int) -> Table:
    rows = table.rows[start:stop]
    return Table.__new__(Table)._adopt(rows, table.dim, table.dtype, table.layout, id, first_row)


def checksum_share(table: Table, rank: int, ranks: int) -> int:
    """Ranks take blocks in turn, so their sum depends on neither their number nor the plan."""
    total, step = 0, max(_BLOCK_VALUES // table.dim, 1)
    for start in range(rank * step, len(table), ranks * step):
        block = view(table, start, start + step, 0, 0).copy()
        total += zlib.crc32(block.rows.view(np.uint8), start // step)
    return total


def _transposed(rows: int, columns: int) -> Array:
    return np.arange(rows * columns).reshape(rows, columns).T.reshape(-1)


class Holder:
    """``sources`` has a whole ``Table`` for each name, or the keywords of ``Table.random``."""

    def __init__(
        self,
        plan: ShardingPlan,
        rank: int,
        sources: Mapping[str, Table | dict[str, Any]],
        optimizer: Optimizer | None,
    ) -> None:
        self.plan, self.held, self._optimizer = plan, plan._held_by(rank), optimizer
        self.steps = optimizer.steps if optimizer else 0
        self.version = 0
        """Counts the changes to the rows."""
        self.origin = 0
        """Names the rows of all ranks: as they were made, loaded, or left by the last step."""
        self.was_loaded = False
        self._is_torn = False
        self.states: dict[str, Array] = {}
        self._id_type = id_type(plan, rank)
        self._features = {key: name for key, name in plan.features.items() if name in self.held}
        tables = {}
        for name, (_, start, stop) in self.held.items():
            form, source = plan._forms[name], sources[name]
            if isinstance(source, Table):
                verify([source.rows, optimizer and optimizer.state.get(name)])
                tables[name] = view(source, start, stop, source.id, source.first_row + start).copy()
            else:
                tables[name] = Table.random(
                    stop - start, form.dim, form.dtype, first_row=start, **source
                )
            if optimizer and (shape := form.state_shape(optimizer)):
                self.states[name] = memory.empty((stop - start, *shape[1:]), "float32")
                if name in optimizer.state:
                    given = sliceable(optimizer.state[name])
                    if tuple(given.shape) != shape:
                        raise ValueError(
                            f"the optimizer's state for {name!r} has shape {list(given.shape)}, "
                            f"expected the whole table's {list(shape)}"
                        )
                    self.states[name][...] = np.asarray(given[start:stop])
        self.adopt(tables)

    def adopt(self, tables: Mapping[str, Table]) -> None:
        modes = {
            key: "sum"
            if mode == "mean" and len(self.plan.shards[self._features[key]]) > 1
            else mode
            for key, mode in self.plan._modes.items()
            if key in self._features
        }
        for name, table in tables.items():
            table.is_shard = len(self.plan.shards[name]) > 1
        self.collection = Collection(tables, self._features, modes)

    def checksum(self) -> int:
        """Of this rank's rows."""
        total = 0
        for _, table in sorted(self.collection.tables.items()):
            total = zlib.crc32(table.rows.view(np.uint8), total)
        return total

    def note_change(self, steps: int) -> None:
        self.steps, self.version = steps, self.version + 1
        if self._optimizer:
            self._optimizer.steps = steps

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Around a change that an error could leave half done, here or on another rank."""
        self._is_torn = True
        yield
        self._is_torn = False

    def check_whole(self) -> None:
        if self._is_torn:
            raise RuntimeError("an update or a load was left half done: load a checkpoint")

    @property
    def optimizer(self) -> Optimizer | None:
        if self._optimizer:
            self._optimizer.state, self._optimizer.steps = dict(self.states), self.steps
        return self._optimizer

    def _merge(self, requests: Sequence[Request]) -> KeyedJagged:
        keys, parts = list(self._features), [request.bags for request in requests]
        weights = None
        if any(part.weights is not None for part in parts):
            weights = np.concatenate(
                [np.ones(len(ids), np.float32) if own is None else own for ids, _, own in parts]
            )
        merged = jagged.index_select(
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.lengths for part in parts]),
            _transposed(len(requests), len(keys)),
            weights,
            stride_per_key=np.repeat([request.samples for request in requests], len(keys)),
        )
        return KeyedJagged(keys, *merged)

    def look_up(self, messages: Sequence[Array]) -> tuple[Array, list[int], Served]:
        """The rows of the replies, rank after rank, and how many each rank gets."""
        requests = [unpack(message, len(self._features), self._id_type) for message in messages]
        served = Served(
            self._merge(requests),
            [request.samples for request in requests],
            [len(request.bags.values) for request in requests],
            [request.wants_gradient for request in requests],
            self.version,
        )
        rows = self.collection(served.batch)
        if not self._is_unpooled:
            return rows, served.samples, served
        return self._by_rank(served, rows, [True] * len(requests)), served.ids, served

    @property
    def _is_unpooled(self) -> bool:
        return bool(self.plan._unpooled_width and self._features)

    def _by_rank(self, served: Served, values: Array, chosen: list[bool]) -> Array:
        """From the order of the served batch's ids to that of some ranks' requests."""
        keys, ranks = len(self._features), len(served.ids)
        order = _transposed(keys, ranks).reshape(ranks, keys)[chosen].reshape(-1)
        strides = np.tile(served.samples, keys)
        return jagged.index_select(
            values, served.batch.lengths, order, stride_per_key=strides
        ).values

    def _gradient_of_result(self, served: Served, gradient: Array) -> Array:
        """From that of the replies."""
        if not self._is_unpooled:
            return gradient.reshape(served.batch.stride, self.collection.width)
        keys, ranks = len(self._features), len(served.ids)
        lengths = served.batch.lengths.reshape(keys, ranks).T.reshape(-1)
        rows = gradient.reshape(-1, self.plan._unpooled_width)
        return jagged.index_select(rows, lengths, _transposed(ranks, keys)).values

    def _next_step(self, trains: bool) -> Optimizer | None:
        """The optimizer as this rank's collection takes it."""
        if not trains or (step := copy.copy(self.optimizer)) is None:
            return None
        if unknown := set(step.frozen) - self.plan.shards.keys():
            raise ValueError(f"frozen has {sorted(unknown)}, which are not tables here")
        tables = self.collection.tables
        step.frozen = {name for name in tables if name in step.frozen or tables[name].dtype in BITS}
        return step

    def check_step(self, served: Served, trains: bool) -> None:
        """Raises what ``step`` would, while the other ranks can still hold back."""
        self.check_whole()
        reads_rows = any(served.wants_gradient) or "max" in self.plan._modes.values()
        if reads_rows and served.version != self.version:
            raise RuntimeError(
                "the rows have changed since this lookup, and the gradient of a maximum or of "
                "weights needs the old ones"
            )
        if step := self._next_step(trains):
            nothing = np.empty(0, np.int32)
            batch = KeyedJagged(list(self._features), nothing, nothing)
            self.collection.step(batch, self.collection(batch), step)

    def step(self, served: Served, gradient: Array, trains: bool) -> tuple[Array, list[int]]:
        """Updates the rows. Gives the weights' gradients, and how many go to each rank."""
        batch, wanted = served.batch, any(served.wants_gradient)
        gradient = self._gradient_of_result(served, gradient)
        if step := self._next_step(trains):
            weights = self.collection.step(batch, gradient, step, weights_gradient=wanted)
            self.note_change(self.steps + 1)
        else:
            weights = self.collection.gradients(
                batch, gradient, weights_gradient=wanted, frozen=self.collection.tables
            ).weights
        if not wanted:
            return np.empty(0, np.float32), [0] * len(served.ids)
        asked = zip(served.ids, served.wants_gradient, strict=True)
        counts = [count if wants else 0 for count, wants in asked]
        return self._by_rank(served, weights, served.wants_gradient), counts
