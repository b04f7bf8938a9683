"""Lookups with ids on a device, against NumPy and against the CPU's bits."""

import pickle
from itertools import pairwise

import numpy as np
import pytest

import bevel
from bevel import embedding
from bevel.embedding import Collection, Table
from bevel.jagged import KeyedJagged

WEIGHTS = np.random.default_rng(0).standard_normal((20, 24), np.float32)
OFFSETS = np.array([0, 0, 3, 4, 2600, 2607])
IDS = np.random.default_rng(1).integers(0, 20, OFFSETS[-1])


@pytest.mark.parametrize("index", ["int32", "int64"])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_of_a_strided_matrix(put, mode, index):
    ids, starts = put(np.repeat(IDS, 2).astype(index))[::2], put(OFFSETS[:-1].astype(index))
    got = embedding.bag(put(WEIGHTS)[::-1, 1::2], ids, starts, mode, padding_idx=3)
    rows = WEIGHTS[::-1, 1::2].astype(np.float64)
    bags = [rows[[i for i in IDS[a:b] if i != 3]] for a, b in pairwise(OFFSETS)]
    expected = [getattr(np, mode)(bag, axis=0) if len(bag) else np.zeros(12) for bag in bags]
    np.testing.assert_allclose(got.to_host(), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("layout", ["torch", "fbgemm"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int8", "int4", "int2"])
def test_every_way_to_a_device_keeps_the_bits(put, gpu, dtype, layout):
    table = Table(WEIGHTS, dtype, layout=layout)
    scales = np.linspace(-1, 1, len(IDS), dtype=np.float32)
    expected = embedding.bag(table, IDS, OFFSETS, "sum", scales, True)
    packed = put(table.to_packed(row_alignment=16 if layout == "fbgemm" else 1))
    for moved in (
        pickle.loads(pickle.dumps(table.to(gpu))),
        Table(put(WEIGHTS), dtype, layout=layout),
        Table.from_packed(packed, 24, dtype, layout),
    ):
        assert (moved.device, moved.nbytes) == (gpu, table.nbytes)
        got = embedding.bag(moved, put(IDS), put(OFFSETS), "sum", put(scales), True)
        np.testing.assert_array_equal(got.to_host(), expected)
        np.testing.assert_array_equal(moved.to("cpu").to_packed(), table.to_packed())


@pytest.mark.parametrize("kind", ["host_mapped", "managed"])
def test_a_table_that_the_host_holds(put, gpu, kind):
    if not getattr(bevel.gpu.describe(gpu), f"has_{kind}"):
        pytest.skip(f"{gpu} has no {kind} memory")
    table = Table(WEIGHTS).to(gpu, kind)
    table.set_rows([1], np.ones((1, 24)))
    got = embedding.lookup(table, put([7, 1]))
    np.testing.assert_array_equal(got.to_host(), [WEIGHTS[7], np.ones(24)])
    np.testing.assert_array_equal(embedding.lookup(table, [7]), WEIGHTS[[7]])


def test_unpooled_rows_into_out(put):
    out = put(np.ones((3, 24), np.float16))
    assert embedding.lookup(put(WEIGHTS), put([4, -1, 0]), pruned=True, out=out) is out
    expected = np.array([WEIGHTS[4], np.zeros(24), WEIGHTS[0]], np.float16)
    np.testing.assert_array_equal(out.to_host(), expected)


def test_a_collection_with_a_variable_batch_counts_bad_ids(put, gpu):
    tables = {"wide": Table(WEIGHTS).to(gpu), "narrow": Table.wrap(put(WEIGHTS[:, :3]))}
    model = Collection(tables, {"b": "narrow", "a": "wide"}, {"a": "mean"}, "skip")
    ids, inverse = put([1, 99, 2, 3, 4, -5]), put([[1, 0, 1], [0, 0, 0]])
    got = model(KeyedJagged(["a", "b"], ids, put([3, 1, 2]), None, [2, 1], inverse))
    means = [WEIGHTS[3], (WEIGHTS[1] + WEIGHTS[2]) / 2, WEIGHTS[3]]
    np.testing.assert_array_equal(got.to_host(), np.hstack([WEIGHTS[[4, 4, 4], :3], means]))
    assert model.bad_ids == 2


def test_nothing_at_all(put):
    table, nothing = put(WEIGHTS), put(np.zeros(0, np.int64))
    assert embedding.bag(table, nothing, nothing).to_host().shape == (0, 24)
    assert embedding.lookup(table, nothing).to_host().shape == (0, 24)
    assert not embedding.bag(table[:0], nothing, put([0, 0]), "max").to_host().any()


def test_bad_contents_raise_at_the_next_wait(put):
    table, ids = put(WEIGHTS), put([1, 20, 2])
    embedding.bag(table, ids, put([0, 1]))
    with pytest.raises(IndexError, match="position 1 is 20, but the table has 20 rows"):
        bevel.gpu.synchronize()
    with pytest.raises(ValueError, match=r"offsets\[1\] is 1, expected 3"):
        embedding.bag(table, ids, put([0, 1]), include_last_offset=True).to_host()
    bevel.gpu.synchronize()


def test_what_cannot_run_there_is_refused(put, gpu):
    table = Table(WEIGHTS).to(gpu)
    for arguments in (WEIGHTS, put([[1]])), (table, [[1]]), (table, put([1]), [0]):
        with pytest.raises(RuntimeError, match="move them to one device"):
            embedding.bag(*arguments)
    batch, grad = KeyedJagged(["a"], put([1]), put([1])), put(WEIGHTS[:1])
    with pytest.raises(RuntimeError, match="runs only on the CPU"):
        Collection({"t": table}, {"a": "t"}).step(batch, grad, embedding.SGD(0.1))
    with pytest.raises(RuntimeError, match="runs only on the CPU"):
        table.dequantize()
