"""Which rank holds which rows."""

import math
import re
import socket
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from bevel._arguments import by_name, choose, expect_dicts, integers
from bevel._arrays import DType, dtype_name
from bevel.embedding import Optimizer, Table
from bevel.embedding._table import BITS, _row_bytes
from bevel.memory import available

_TABLES_SHARE = 0.8  # of what is available; batches and the dense model need the rest
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_MEMINFO = Path("/proc/meminfo")


class Form(NamedTuple):
    """A whole table, without its values."""

    rows: int
    dim: int
    dtype: str
    layout: str

    def state_shape(self, optimizer: Optimizer | None) -> tuple[int, ...]:
        """Empty if the table has no state."""
        if optimizer is None or self.dtype in BITS:
            return ()
        return optimizer._state_shape(self.rows, self.dim)

    def row_bytes(self, optimizer: Optimizer | None) -> int:
        shape = self.state_shape(optimizer)
        state_floats = math.prod(shape[1:]) if shape else 0
        return _row_bytes(self.dim, self.dtype, self.layout) + 4 * state_floats


class Shard(NamedTuple):
    rank: int
    start: int
    stop: int


def memory_pools() -> list[tuple[str, int]]:
    """The name and the free bytes of this rank's container, and of its machine.

    Machines may share a host name, but not a boot. Containers have host names of their own, but
    those without a limit draw on the same memory.
    """
    host, left = socket.gethostname(), available()
    if not _BOOT_ID.exists():
        return [(host, left)] * 2
    boot, found = _BOOT_ID.read_text(), re.search(r"MemAvailable: *(\d+)", _MEMINFO.read_text())
    return [(host + boot, left), (boot, 1024 * int(found[1]) if found else left)]


def share_memory(pools: Sequence[Sequence[Sequence[Any]]]) -> list[int]:
    """Each rank's bytes for tables, from the ``memory_pools`` of all."""
    users = Counter((level, pool[0]) for own in pools for level, pool in enumerate(own))
    return [
        min(
            int(left * _TABLES_SHARE) // users[level, name]
            for level, (name, left) in enumerate(own)
        )
        for own in pools
    ]


def _form_of(name: str, table: Any, dtype: DType) -> Form:
    if not isinstance(name, str):
        raise TypeError(f"a table's name is {name!r}, expected a string")
    if isinstance(table, tuple | list):
        shape = integers(f"table {name!r}", table)
        if len(shape) != 2 or shape[0] < 0:
            raise ValueError(f"table {name!r} is {table}, expected (rows, width)")
        return Form(shape[0], shape[1], str(dtype_name(dtype)), "torch")
    table = table if isinstance(table, Table) else Table.wrap(table)
    layout = table.layout if table.dtype in BITS else "torch"  # a file keeps none for floats
    return Form(len(table), table.dim, table.dtype.replace("float64", "float32"), layout)


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count} bytes"


def _aligned(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


class ShardingPlan:
    """Places tables on ranks that have ``memory`` bytes each for them. It allocates nothing.

    The other arguments are ``ShardedEmbeddingBagCollection``'s. From the largest down, a table goes
    whole to the rank that serves the fewest columns of those with room for it. Failing that, its
    rows are split over as few ranks as can hold them, since each shard adds to the traffic.
    Raises MemoryError if the tables and the optimizer's state do not fit.
    """

    shards: dict[str, list[Shard]]
    """For each table its ranks, rising, and their rows."""
    used: list[int]
    """Each rank's bytes of rows and state."""
    columns: list[int]
    """How many floats each rank returns for a sample."""

    def __init__(
        self,
        tables: Mapping[str, Table | tuple[int, int]],
        features: Mapping[str, str],
        mode: str | Mapping[str, str] = "sum",
        *,
        memory: Sequence[int],
        dtype: DType = "float32",
        optimizer: Optimizer | None = None,
        placement: str | Mapping[str, str] = "auto",
    ) -> None:
        expect_dicts(tables=tables, features=features)
        if optimizer is not None and not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer is {optimizer!r}, expected one of bevel.embedding's")
        given_tables = [id(t) for t in tables.values() if not isinstance(t, tuple | list)]
        if len(set(given_tables)) < len(given_tables):
            raise ValueError("a table has several names: let the features share one")
        self.memory = list(integers("memory", memory))
        if min(self.memory, default=-1) < 0:
            raise ValueError(f"memory is {memory}, expected a number of bytes for each rank")
        self.features = dict(features)
        self._forms = {name: _form_of(name, table, dtype) for name, table in tables.items()}
        self._row_bytes = {name: form.row_bytes(optimizer) for name, form in self._forms.items()}
        self._modes = by_name(mode, features, "mode", "sum")
        ways = self._read_placement(placement)
        self._unpooled_width = self._read_unpooled_width()

        self.used, self.columns = [0] * len(self.memory), [0] * len(self.memory)
        self.shards = {name: [] for name in tables}
        uses = Counter(features.values())
        # Tables that cannot be split choose first.
        for name in sorted(tables, key=lambda name: (ways[name] != "table", -self._bytes(name))):
            self.shards[name] = self._place(name, ways[name])
            for rank, start, stop in self.shards[name]:
                self.used[rank] += (stop - start) * self._row_bytes[name]
                self.columns[rank] += uses[name] * self._forms[name].dim

    def _read_placement(self, placement: str | Mapping[str, str]) -> dict[str, str]:
        ways = by_name(placement, self._forms, "placement", "auto")
        for way in ways.values():
            choose("placement", way, ("auto", "table", "row"))
        for feature, name in self.features.items():
            if name not in ways:
                raise ValueError(
                    f"feature {feature!r} needs table {name!r}, which is not among {list(ways)}"
                )
            choose("mode", self._modes[feature], ("sum", "mean", "max", "none"))
            if self._modes[feature] == "max":
                if ways[name] == "row":
                    raise ValueError(f"{feature!r} takes a maximum, so {name!r} cannot be split")
                ways[name] = "table"
        return ways

    def _read_unpooled_width(self) -> int:
        """0 if the features are pooled."""
        if "none" not in self._modes.values():
            return 0
        widths = {self._forms[name].dim for name in self.features.values()}
        if len(set(self._modes.values())) > 1 or len(widths) > 1:
            raise ValueError("with mode 'none', all features must be unpooled and of one width")
        return widths.pop()

    def _bytes(self, name: str) -> int:
        return self._forms[name].rows * self._row_bytes[name]

    def _place(self, name: str, way: str) -> list[Shard]:
        rows = self._forms[name].rows
        left = [memory - used for memory, used in zip(self.memory, self.used, strict=True)]
        room = [count // self._row_bytes[name] for count in left]
        ranks = sorted(range(len(room)), key=lambda rank: -left[rank])
        if rows == 0 or (way != "row" and room[ranks[0]] >= rows):
            fitting = (rank for rank in ranks if room[rank] >= rows)
            return [Shard(min(fitting, key=self.columns.__getitem__), 0, rows)]
        if way == "table" or sum(room) < rows:
            whole = f" on one rank, and the most that one has left is {_size(max(left))}"
            raise MemoryError(
                f"the tables do not fit: with the optimizer's state they need "
                f"{_size(sum(map(self._bytes, self._forms)))}, and the {len(room)} ranks have "
                f"{_size(sum(self.memory))} for them. Table {name!r} needs "
                f"{_size(self._bytes(name))}"
                + (whole if way == "table" else f", and {_size(sum(left))} is left")
            )
        if way == "auto":
            ranks = ranks[: 1 + sum(held < rows for held in accumulate(room[r] for r in ranks))]
        ranks.sort()
        marks = list(accumulate((room[rank] for rank in ranks), initial=0))
        bounds = pairwise(rows * mark // marks[-1] for mark in marks)
        return [
            Shard(rank, start, stop)
            for rank, (start, stop) in zip(ranks, bounds, strict=True)
            if start < stop
        ]

    def _held_by(self, rank: int) -> dict[str, Shard]:
        return {name: s for name, shards in self.shards.items() for s in shards if s.rank == rank}

    def __str__(self) -> str:
        tables = [("table", "shape", "size", "rank: rows")]
        for name, (rows, dim, dtype, _) in self._forms.items():
            shards = self.shards[name]
            places = ", ".join(f"{rank}: {stop - start}" for rank, start, stop in shards)
            places = places if len(shards) > 1 else f"{shards[0].rank}: all"
            tables.append((name, f"{rows} x {dim} {dtype}", _size(self._bytes(name)), places))
        ranks = [("rank", "uses", "of", "columns")] + [
            (str(rank), _size(self.used[rank]), _size(memory), str(self.columns[rank]))
            for rank, memory in enumerate(self.memory)
        ]
        return f"{_aligned(tables)}\n\n{_aligned(ranks)}"

    def __repr__(self) -> str:
        return (
            f"ShardingPlan({len(self.shards)} tables, {_size(sum(self.used))}, "
            f"{len(self.memory)} ranks)"
        )
