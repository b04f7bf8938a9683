"""Placement, which needs no processes and no memory."""

import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bevel.embedding import SGD, Adagrad, RowwiseAdagrad
from bevel.torch import ShardingPlan
from bevel.torch._sharded.plan import share_memory

GIB = 1 << 30
MLPERF_ROWS = [
    *(40000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282, 10),
    *(2209, 11938, 155, 4, 976, 14, 40000000, 40000000, 40000000, 590152, 12973, 108, 36),
]
MLPERF = {f"t{i}": (rows, 128) for i, rows in enumerate(MLPERF_ROWS)}


def plan_of(tables, memory, **options):
    return ShardingPlan(tables, {name: name for name in tables}, memory=memory, **options)


@pytest.mark.parametrize(("ranks", "gib", "shards"), [(2, 50, 27), (4, 32, 27), (16, 8, 36)])
def test_mlperf_is_planned_without_its_memory(ranks, gib, shards, monkeypatch):
    monkeypatch.delattr("bevel.memory.empty")
    tracemalloc.start()
    plan = plan_of(MLPERF, [gib * GIB] * ranks)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
    assert sum(plan.used) == 204_184_588 * 512
    assert max(plan.used) <= gib * GIB
    assert sum(map(len, plan.shards.values())) == shards
    assert "97.4 GiB" in repr(plan)
    assert "t0     40000000 x 128 float32  19.1 GiB" in str(plan)


def test_state_counts():
    for optimizer, row in (SGD, 512), (RowwiseAdagrad, 516), (Adagrad, 1024):
        plan = plan_of(MLPERF, [64 * GIB] * 4, optimizer=optimizer(0.1))
        assert sum(plan.used) == sum(MLPERF_ROWS) * row
    with pytest.raises(MemoryError, match=r"need 194.7 GiB, and the 2 ranks have 128.0 GiB"):
        plan_of(MLPERF, [64 * GIB] * 2, optimizer=Adagrad(0.1))
    quantized = plan_of(MLPERF, [64 * GIB], dtype="int8", optimizer=Adagrad(0.1))
    assert quantized.used == [sum(MLPERF_ROWS) * 136]


@given(
    st.lists(st.tuples(st.integers(0, 50), st.sampled_from(["auto", "row"])), max_size=6),
    st.lists(st.integers(0, 1000), min_size=1, max_size=5),
)
def test_whatever_can_fit_does(wanted, memory):
    tables = {str(i): (rows, 3) for i, (rows, _) in enumerate(wanted)}
    placement = {str(i): way for i, (_, way) in enumerate(wanted)}
    if sum(rows for rows, _ in wanted) > sum(count // 12 for count in memory):
        with pytest.raises(MemoryError, match="the tables do not fit"):
            plan_of(tables, memory, placement=placement)
        return
    plan = plan_of(tables, memory, placement=placement)
    for name, shards in plan.shards.items():
        rows = [row for shard in shards for row in range(shard.start, shard.stop)]
        assert rows == list(range(tables[name][0]))
    for rank, count in enumerate(memory):
        held = [s.stop - s.start for own in plan.shards.values() for s in own if s.rank == rank]
        assert 12 * sum(held) == plan.used[rank] <= count


def test_tables_that_fit_stay_whole_and_share_the_traffic():
    assert plan_of(MLPERF, [128 * GIB] * 2).columns == [13 * 128] * 2


def test_ranks_of_a_host_share_its_memory():
    a, b = [("a", 1000)] * 2, [("b", 500)] * 2
    assert share_memory([a, b, a]) == [400, 400, 400]


def test_containers_share_their_machine_within_their_limits():
    limits = {"a": 3000, "b": 3000, "c": 100}
    assert share_memory([[own, ("boot", 3000)] for own in limits.items()]) == [800, 800, 80]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"placement": "table"}, MemoryError, "'t' needs 400 bytes on one rank"),
        ({"mode": "max"}, MemoryError, "on one rank"),
        ({"mode": "max", "placement": "row"}, ValueError, "cannot be split"),
        ({"mode": "least"}, ValueError, "mode is 'least'"),
        ({"placement": "column"}, ValueError, "placement is 'column'"),
        ({"placement": {"u": "row"}}, ValueError, "placement names"),
        ({"optimizer": "sgd"}, TypeError, "optimizer is 'sgd'"),
        ({"dtype": "int32"}, ValueError, "dtype is 'int32'"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        plan_of({"t": (100, 1)}, [300, 300], **options)
