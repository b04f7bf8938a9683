"""Lookups and training with ids on a device, against NumPy and against the CPU's bits."""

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


def on_host(array):
    bevel.gpu.synchronize()
    return bevel.gpu.to_device(array, "cpu")


@pytest.mark.parametrize(
    ("kind", "dtype", "make"),
    [
        (None, "float32", embedding.SGD),
        (None, "bfloat16", embedding.RowwiseAdagrad),
        ("host_mapped", "float16", embedding.Adam),
        ("managed", "float32", embedding.Adagrad),
    ],
)
def test_steps_have_the_cpu_s_bits_in_every_kind_of_memory(put, gpu, kind, dtype, make):
    if kind and not getattr(bevel.gpu.describe(gpu), f"has_{kind}"):
        pytest.skip(f"{gpu} has no {kind} memory")
    random = np.random.default_rng(2)
    ids, scales = np.minimum(IDS, 9), random.random(len(IDS), np.float32)  # row 9 has two pieces
    grad = random.standard_normal((5, 48), np.float32)
    results = []
    for table, move in (
        (Table(WEIGHTS, dtype), np.asarray),
        (Table(WEIGHTS, dtype).to(gpu, kind), put),
    ):
        model = Collection({"t": table}, {"a": "t", "b": "t"}, {"b": "mean"}, padding_idx=3)
        lengths = move([*np.diff(OFFSETS[:-1]), 0, 2, 0, 1, 4, 0])
        batch = KeyedJagged(["a", "b"], move(ids), lengths, move(scales))
        optimizer = make(0.1, weight_decay=0.01)
        for _ in range(2):
            of_scales = model.step(batch, move(grad), optimizer, weights_gradient=True)
        results.append([on_host(x) for x in (of_scales, table.rows, *optimizer.state.values())])
    np.testing.assert_allclose(results[1][0], results[0][0], rtol=1e-4, atol=1e-3)
    assert [x.tobytes() for x in results[1][1:]] == [x.tobytes() for x in results[0][1:]]
    assert (results[1][1].astype(np.float32)[:3] != WEIGHTS[:3]).any(axis=1).all()


def test_a_refused_step_changes_nothing_and_stops_no_other(put, gpu):
    table, optimizer = Table(WEIGHTS).to(gpu), embedding.Adagrad(0.5)
    model, grad = Collection({"t": table}, {"a": "t"}), put(np.ones((2, 24), np.float32))
    good, bad = (KeyedJagged(["a"], put([1, 2, last]), put([2, 1])) for last in (3, 20))
    model.step(bad, grad, optimizer)
    with pytest.raises(IndexError, match="position 2 is 20"):
        bevel.gpu.synchronize()
    np.testing.assert_array_equal(on_host(table.rows), WEIGHTS)
    assert not on_host(optimizer.state["t"]).any()
    model.step(bad, grad, optimizer)
    model.step(good, grad, optimizer)
    with pytest.raises(IndexError):
        bevel.gpu.synchronize()
    np.testing.assert_array_equal(
        on_host(table.rows)[:5], WEIGHTS[:5] - np.float32([0, 0.5, 0.5, 0.5, 0])[:, None]
    )


def test_a_module_keeps_its_state_beside_a_host_mapped_table(put, gpu):
    import torch

    from bevel.torch import EmbeddingBag

    if not bevel.gpu.describe(gpu).has_host_mapped:
        pytest.skip(f"{gpu} has no host-mapped memory")
    table, optimizer = Table(WEIGHTS).to(gpu, "host_mapped"), embedding.Adagrad(0.5)
    module = EmbeddingBag(20, 24, optimizer=optimizer, table=table)
    batch, grad = KeyedJagged(["input"], put([4]), put([1])), put(np.full((1, 24), 2, np.float32))
    with torch.no_grad():  # as in its backward pass
        module.collection.step(batch, grad, module.optimizer)
    bevel.gpu.synchronize()
    np.testing.assert_array_equal(module.weight.detach()[4], WEIGHTS[4] - np.float32(0.5))
    assert module.optimizer_state[:, 0].tolist() == [4 * (row == 4) for row in range(20)]


def test_what_cannot_run_there_is_refused(put, gpu):
    table = Table(WEIGHTS).to(gpu)
    for arguments in (WEIGHTS, put([[1]])), (table, [[1]]), (table, put([1]), [0]):
        with pytest.raises(RuntimeError, match="move them to one device"):
            embedding.bag(*arguments)
    batch, grad = KeyedJagged(["a"], put([1]), put([1])), put(WEIGHTS[:1])
    with pytest.raises(RuntimeError, match="runs only on the CPU"):
        Collection({"t": table}, {"a": "t"}).gradients(batch, grad)
    with pytest.raises(RuntimeError, match="runs only on the CPU"):
        table.dequantize()
