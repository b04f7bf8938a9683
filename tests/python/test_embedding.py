"""Lookups and training, against torch, FBGEMM and plain NumPy."""

import csv
import gzip
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import LAYOUTS, normal
from torch.nn import functional as F

import bevel
from bevel import embedding
from bevel.embedding import SGD, Adagrad, Collection, RowwiseAdagrad, Table, bag
from bevel.jagged import KeyedJagged

DTYPES = ["float32", "float16", "bfloat16", "int8", "int4", "int2"]
W = np.array([[1, 2], [10, 20], [100, 200]], np.float32)


def draw_bags(seed, rows, count, giant=0):
    random = np.random.default_rng(seed)
    lengths = random.integers(0, 7, count)
    lengths[:1] += giant
    ids = random.integers(rows, size=lengths.sum())
    return ids, lengths, np.cumsum(lengths) - lengths, random.normal(size=len(ids)).astype("f4")


def torch_bags(floats, ids, starts, mode, weights=None, padding=None):
    """In float64, and with FBGEMM's weighted mean."""
    ids, starts = torch.as_tensor(ids), torch.as_tensor(starts)
    if not len(starts):
        return floats[:0]
    if weights is None:
        return F.embedding_bag(ids, floats, starts, mode=mode, padding_idx=padding)
    sums = F.embedding_bag(
        ids, floats, starts, mode="sum", per_sample_weights=weights, padding_idx=padding
    )
    counts = F.embedding_bag(ids, torch.ones_like(floats), starts, mode="sum", padding_idx=padding)
    return sums / counts.clamp(min=1) if mode == "mean" else sums


def assert_close(actual, expected, terms=128):
    """Within the rounding of that many float32 additions, at half a unit each on average."""
    expected = torch.as_tensor(expected).detach().numpy()
    assert actual.shape == expected.shape
    bound = terms * 2.0**-25 * np.abs(expected).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=bound)


modes = st.sampled_from(
    [("sum", False), ("sum", True), ("mean", False), ("mean", True), ("max", False)]
)


@given(
    st.sampled_from(DTYPES),
    st.integers(1, 150),
    modes,
    st.integers(0, 600),
    st.sampled_from([0, 0, 2500]),
    st.sampled_from([None, 3, -1]),
    st.sampled_from(["i4", "i8"]),
)
def test_bags(tier, dtype, dim, pooling, count, giant, padding, index):
    table, (mode, weighted) = Table(normal(20, dim), dtype), pooling
    ids, _, starts, weights = draw_bags(count, 20, count, giant)
    weights = weights if weighted else None
    actual = bag(table, ids.astype(index), starts, mode, weights, padding_idx=padding)
    floats, wide = (
        torch.from_numpy(table.dequantize("float64")),
        None if weights is None else torch.from_numpy(weights).double(),
    )
    assert_close(actual, torch_bags(floats, ids, starts, mode, wide, padding))
    bevel.set_isa("scalar")
    bevel.set_num_threads(1)
    assert actual.tobytes() == bag(table, ids, starts, mode, weights, padding_idx=padding).tobytes()
    bevel.set_isa(tier)
    bevel.set_num_threads(3)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_shape_of_strip_has_the_references_bits(tier, dtype):
    ids, _, starts, weights = draw_bags(0, 20, 4)
    tables = [Table(normal(20, dim), dtype) for dim in [*range(1, 19), *range(19, 420, 13)]]

    def pooled():
        forms = [("sum", None), ("sum", weights), ("max", None)]
        return [bag(table, ids, starts, *form).tobytes() for table in tables for form in forms]

    actual = pooled()
    bevel.set_isa("scalar")
    assert actual == pooled()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim", [65, 132, 301, 520])
def test_bags_of_one_id_are_their_rows(tier, dtype, dim):
    table, ids = Table(normal(20, dim), dtype), np.arange(300) * 7 % 20
    rows, own = table.dequantize(), dtype if "float" in dtype else "float32"
    sums = bag(table, torch.from_numpy(ids[:, None]), dtype=own)
    np.testing.assert_array_equal(sums.float(), rows[ids])
    two_and_none = bag(table, ids[:3], np.array([0, 0, 2]))
    np.testing.assert_allclose(two_and_none, [0 * rows[0], rows[0] + rows[7], rows[14]], atol=1e-5)
    with pytest.raises(IndexError, match="position 299 is 20"):
        bag(table, np.append(ids[1:], 20)[:, None])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_cached_table_gives_the_bits_of_small_batches(tier, dtype, mode):
    """A few bags, many bags and a collection's bags each take a path of their own."""
    table, batches = Table(normal(20, 278), dtype), [draw_bags(n, 20, 100) for n in range(30)]
    ids, lengths = (np.concatenate([batch[part] for batch in batches]) for part in (0, 1))
    expected = np.concatenate([bag(table, some, starts, mode) for some, _, starts, _ in batches])
    assert bag(table, ids, np.cumsum(lengths) - lengths, mode).tobytes() == expected.tobytes()
    collection = Collection({"t": table}, {"f": "t"}, mode)
    assert collection(KeyedJagged(["f"], ids, lengths)).tobytes() == expected.tobytes()


@pytest.mark.parametrize("index", [np.int32, np.int64])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
@pytest.mark.parametrize("rows", [20, 1 << 16], ids=["cached", "large"])
def test_plain_bags_check_every_id_and_equal_a_collections(tier, rows, dtype, index):
    table = Table.random(rows, 136, dtype, seed=0)
    ids, lengths, starts, _ = draw_bags(0, rows, 700)
    ids, collection = ids.astype(index), Collection({"t": table}, {"f": "t"})
    expected = collection(KeyedJagged(["f"], ids, lengths))
    assert bag(table, ids, starts).tobytes() == expected.tobytes()
    assert bag(table, ids, starts, dtype="float16").tobytes() == expected.astype("f2").tobytes()
    expected = collection(KeyedJagged(["f"], ids[:1500], np.full(500, 3)))
    assert bag(table, ids[:1500].reshape(500, 3)).tobytes() == expected.tobytes()
    for at, bad in [(0, -1), (starts[300] + 1, rows), (len(ids) - 1, np.iinfo(index).max)]:
        with pytest.raises(IndexError, match=f"position {at} is {bad}"):
            bag(table, np.where(np.arange(len(ids)) == at, bad, ids), starts)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("weighted", [False, True])
def test_sums_in_the_rows_own_type_are_rounded_once(tier, dtype, weighted):
    ids, _, starts, weights = map(torch.from_numpy, draw_bags(0, 400, 700))
    weights = weights.to(dtype) if weighted else None
    patterns = np.random.default_rng(0).integers(-(1 << 15), 1 << 15, (40, 300), np.int16)
    rows = torch.cat([torch.from_numpy(patterns).view(dtype), torch.from_numpy(normal(360, 300))])
    for dim in 3, 8, 61, 64, 300:
        table = Table.wrap(rows[:, :dim].to(dtype).contiguous())
        wide = bag(
            table, ids, starts, "sum", weights.float() if weighted else None, dtype="float32"
        )
        narrow = bag(table, ids, starts, "sum", weights, dtype=dtype)
        assert wide.isnan().any() or dim < 61
        torch.testing.assert_close(narrow, wide.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("dtype", "kind"), [("int8", "byte"), ("int4", "4bit"), ("int2", "2bit")])
@pytest.mark.parametrize("weighted", [False, True])
def test_quantized_sums_have_torchs_bits(tier, dtype, kind, weighted):
    table = Table(normal(50, 76), dtype)
    ids, _, starts, weights = map(torch.from_numpy, draw_bags(0, 60, 300))
    remap = torch.arange(60, dtype=torch.int32).flip(0).sub(10).clamp(min=-1)
    weights = weights if weighted else None
    theirs = getattr(torch.ops.quantized, f"embedding_bag_{kind}_rowwise_offsets")(
        torch.from_numpy(table.rows), ids, starts, False, 0, True, weights, remap
    )
    assert torch.equal(bag(table, ids, starts, "sum", weights, remap=remap), theirs)


def test_public_reports(tier):
    assert bag(W, [0, 1, 2], [0, 1, 1, 3], "mean").tolist() == [[1, 2], [0, 0], [55, 110], [0, 0]]
    for ids, offsets in [
        ([], [0, 2, 0]),
        ([0, 1, 2], [0, 2, 1, 3]),
        ([0, 1, 2], [0, 1, 2]),
        ([], []),
    ]:
        with pytest.raises(ValueError, match="offsets"):
            bag(W, ids, offsets, include_last_offset=True)
    for flag in (False, True):
        assert bag(W, [[0, 1], [1, 2]], None, include_last_offset=flag).tolist() == [
            [11, 22],
            [110, 220],
        ]
    assert bag(W, [0, -1, 2], [0], pruned=True).tolist() == [[101, 202]]
    assert bag(W, [0, -1, 2, -1], [0], "mean", pruned=True).tolist() == [[25.25, 50.5]]
    assert bag(Table([[0, 1, 2, 3], [3, 2, 1, 0]], "int8"), [0, 1], [0], "mean") == pytest.approx(
        1.5
    )
    assert bag([[1.0]], np.zeros(10**7, np.int32), [0, 0, 9999999]).ravel().tolist() == [
        0,
        9999999,
        1,
    ]

    narrow = Collection({"t": Table([[1], [2], [4]])}, {"f": "t"})
    batch = KeyedJagged(["f"], [0, 2, 2], [3])
    assert narrow(batch).tolist() == [[9]]
    narrow.step(batch, np.ones((1, 1)), SGD(0.5))
    assert narrow.tables["t"].rows.ravel().tolist() == [0.5, 2, 3]
    assert narrow(KeyedJagged(["f"], [], [])).shape == (0, 1)
    pair = Collection(
        {"a": Table(normal(2, 4), "int8"), "b": Table(normal(2, 8), "int8")}, {"a": "a", "b": "b"}
    )
    assert pair(KeyedJagged(["a", "b"], [0, 1], [1, 1])).shape == (1, 12)
    with pytest.raises(TypeError, match="uint8"):
        pair(KeyedJagged(["a", "b"], [0, 1], [1, 1]), dtype="uint8")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_awkward_arrays(layout):
    ids, _, starts, weights = draw_bags(1, 9, 30)
    arrays = normal(9, 19), ids, starts, weights
    table, *rest, awkward_weights = map(LAYOUTS[layout], arrays)
    np.testing.assert_array_equal(
        bag(table, *rest, "sum", awkward_weights), bag(*arrays[:3], "sum", weights)
    )


def test_kinds_and_types_of_results():
    assert bag(W.astype(np.float64), [1], [0]).dtype == np.float32
    assert bag(torch.from_numpy(W).bfloat16(), [1], [0]).dtype == torch.bfloat16
    assert bag(Table(W, "float16"), torch.tensor([1]), [0]).dtype == torch.float32
    shared = W.copy()
    bag(shared, [2, 1, 0], [0, 1, 2], out=shared)
    np.testing.assert_array_equal(shared, W[::-1])
    assert np.isnan(bag([[1], [np.nan], [2]], [0, 1, 2], [0], "max"))


def test_unpooled_rows():
    x, ids = normal(9, 21), np.array([[1, 8, 3], [3, 0, 1]])
    x[1, 2] = -0.0
    assert embedding.lookup(x, ids).tobytes() == x[ids].tobytes()
    np.testing.assert_array_equal(embedding.lookup(x, ids[0], 3), [x[1], x[8], 0 * x[3]])
    tables = {"a": Table(x), "b": Table(2 * x)}
    batch = KeyedJagged.from_lists({"g": [[1, 2], [3]], "f": [[], [4]]})
    np.testing.assert_array_equal(
        Collection(tables, {"f": "a", "g": "b"}, "none")(batch), [*2 * x[1:4], x[4]]
    )
    with pytest.raises(ValueError, match="unpooled"):
        Collection(tables, {"f": "a"}, "none")(batch)


@st.composite
def models(draw, dtypes):
    """A collection, a batch with its keys in another order and a spare one, and how to pool it."""
    tables = {
        f"t{i}": Table(
            normal(draw(st.integers(1, 30)), draw(st.integers(1, 70))),
            draw(st.sampled_from(dtypes)),
        )
        for i in range(draw(st.integers(1, 3)))
    }
    features = {
        f"f{i}": draw(st.sampled_from(list(tables))) for i in range(draw(st.integers(1, 5)))
    }
    weighted, form, samples = (
        draw(st.booleans()),
        draw(st.sampled_from(["fixed", "inverse", "flat"])),
        draw(st.integers(0, 200)),
    )
    mode = {
        name: draw(st.sampled_from(["sum", "mean"] + ["max"] * (not weighted))) for name in features
    }
    padding = {name: 0 for name in features if draw(st.booleans())}
    keys = draw(st.permutations([*features, "spare"]))
    strides = [samples if form == "fixed" else draw(st.integers(1, 50)) for _ in keys]
    parts = [
        draw_bags(
            i, len(tables[features.get(key, "t0")]), stride, draw(st.sampled_from([0, 0, 2100]))
        )
        for i, (key, stride) in enumerate(zip(keys, strides, strict=True))
    ]
    ids, lengths, _, weights = map(np.concatenate, zip(*parts, strict=True))
    inverse = np.random.default_rng(0).integers(
        np.reshape(strides, (-1, 1)), size=(len(keys), samples)
    )
    batch = KeyedJagged(
        keys,
        ids,
        lengths,
        weights if weighted else None,
        None if form == "fixed" else strides,
        inverse if form == "inverse" else None,
    )
    return Collection(tables, features, mode, padding_idx=padding), batch, mode, padding


def torch_model(collection, batch, mode, padding):
    """The result, and the float64 leaves that it follows from."""
    floats = {
        name: torch.from_numpy(t.dequantize("float64")).requires_grad_()
        for name, t in collection.tables.items()
    }
    weights = (
        None if batch.weights is None else torch.from_numpy(batch.weights).double().requires_grad_()
    )
    blocks = []
    for name, table in collection.features.items():
        key, part = batch.keys.index(name), batch[name]
        own = None if weights is None else weights[slice(*batch.offset_per_key[key : key + 2])]
        block = torch_bags(
            floats[table],
            part.values,
            np.cumsum(part.lengths) - part.lengths,
            mode[name],
            own,
            padding.get(name),
        )
        blocks.append(block if batch.inverse_indices is None else block[batch.inverse_indices[key]])
    is_even = len({len(block) for block in blocks}) == 1
    return (
        torch.cat(blocks, 1) if is_even else torch.cat([b.ravel() for b in blocks]),
        floats,
        weights,
    )


@given(models(DTYPES))
def test_collections_and_their_gradients(tier, model):
    collection, batch = model[:2]
    expected, floats, weights = torch_model(*model)
    assert_close(collection(batch), expected, np.clip(batch.lengths.max(initial=0), 128, 1024))
    grad = normal(*expected.shape)
    expected.backward(torch.from_numpy(grad).double())
    found = collection.gradients(batch, grad, weights_gradient=True)
    for name, (rows, sums) in found.tables.items():
        dense = np.zeros(collection.tables[name].shape, np.float32)
        dense[rows] = sums
        assert (np.diff(rows) > 0).all()
        np.testing.assert_allclose(
            dense, floats[name].grad, rtol=0, atol=2e-5 * max(floats[name].grad.abs().max(), 10)
        )
    if weights is not None and weights.grad is not None:
        assert_close(found.weights, weights.grad)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(collection))(batch), collection(batch))


@given(models(DTYPES[:3]), st.sampled_from([SGD, Adagrad, RowwiseAdagrad]))
def test_steps_follow_their_formulas_on_any_threads(tier, model, kind):
    collection, batch = model[:2]
    twin, optimizers = pickle.loads(pickle.dumps(collection)), [kind(0.25, 0.5), kind(0.25, 0.5)]
    grad = normal(*collection(batch).shape)
    squares = {name: np.zeros(table.shape) for name, table in collection.tables.items()}
    for _ in range(2):
        expected = {name: table.dequantize("float64") for name, table in collection.tables.items()}
        for name, (rows, sums) in collection.gradients(batch, grad).tables.items():
            g = sums.astype(np.float64)
            squares[name][rows] += g * g if kind is Adagrad else (g * g).mean(1, keepdims=True)
            expected[name][rows] -= (
                0.25 * g / (1 if kind is SGD else np.sqrt(squares[name][rows]) + 0.5)
            )
        for each, optimizer, isa, threads in zip(
            (twin, collection), optimizers, ("scalar", tier), (1, 3), strict=True
        ):
            bevel.set_isa(isa)
            bevel.set_num_threads(threads)
            each.step(batch, grad, optimizer)
        for name, table in collection.tables.items():
            spacing = {"float32": 1e-6, "float16": 2.0**-10, "bfloat16": 2.0**-7}[table.dtype]
            np.testing.assert_allclose(table.dequantize(), expected[name], rtol=spacing, atol=1e-6)
            assert table.rows.tobytes() == twin.tables[name].rows.tobytes()


@pytest.mark.parametrize(
    ("dtype", "start", "change"),
    [("float16", 1, 1e-5), ("bfloat16", -3, 2e-4), ("float16", 2.0**-20, 2.0**-30)],
)
def test_stochastic_rounding_is_unbiased_and_ignores_sharding(tier, dtype, start, change):
    def trained(first, count, **options):
        table = Table(np.full((count, 100), float(start)), dtype, id=3, first_row=first)
        collection, optimizer = Collection({"t": table}, {"f": "t"}), SGD(change, **options)
        for _ in range(20):
            collection.step(
                KeyedJagged(["f"], np.arange(count), [count]), np.ones((1, 100)), optimizer
            )
        return table.dequantize("float64")

    whole = trained(0, 1000)
    assert (start - whole.mean()) / change == pytest.approx(20, rel=0.03)
    np.testing.assert_array_equal(trained(600, 50), whole[600:650])
    assert not np.array_equal(trained(0, 50, seed=1), whole[:50])
    assert (trained(0, 50, stochastic_rounding=False) == start).all()


def test_bad_ids():
    table = Table(W)
    batch = KeyedJagged.from_lists({"a": [[0], [1]], "b": [[1, 2], [2, 7, -1]]})
    grad, tables, features = np.ones((2, 4)), {"t": table, "same": table}, {"a": "t", "b": "same"}
    strict = Collection(tables, features, "mean")
    for call in (lambda: strict(batch), lambda: strict.step(batch, grad, SGD(1))):
        with pytest.raises(IndexError, match="position 3 of feature 'b' is 7, but the table has 3"):
            call()
    np.testing.assert_array_equal(table.rows, W)
    for policy, last in [("skip", [100, 200]), ("row0", [34, 68])]:
        lenient = Collection(tables, features, "mean", policy)
        assert (lenient(batch)[1, 2:].tolist(), lenient.bad_ids) == (last, 2)
    Collection(tables, features, "sum", "skip").step(batch, grad, SGD(1))
    np.testing.assert_array_equal(W - table.rows, [[1, 1], [2, 2], [2, 2]])
    with pytest.raises(IndexError, match="remap gives row 5 of 3"):
        bag(W, [1], [0], remap=np.array([0, 5]))


def test_refusals():
    batch, tables = KeyedJagged(["f", "g"], [0, 1], [1, 1]), {"t": Table(W), "q": Table(W, "int8")}
    mixed, grad = Collection(tables, {"f": "t", "g": "q"}), np.ones((1, 4))
    for call, error, message in [
        (lambda: mixed.step(batch, grad, SGD(1)), TypeError, "table 'q'.*freeze"),
        (lambda: mixed.step(batch, grad[:, :3], SGD(1, frozen=["q"])), ValueError, "grad_out"),
        (lambda: mixed(batch.permute(["f"])), ValueError, r"lacks the keys \['g'\]"),
        (lambda: Collection(tables, {"f": "x"}), ValueError, "table 'x'"),
        (lambda: bag(W, [0], [0], "max", [1]), ValueError, "max pooling takes no weights"),
        (lambda: bag(W, [0], [0], "sum", [1, 2]), ValueError, "weights"),
        (lambda: bag(W, [0, 1], [1]), ValueError, "offsets run from 1"),
        (lambda: bag(W, [-1], [0]), IndexError, "position 0 is -1"),
        (lambda: bag(W, [0.5], [0]), TypeError, "ids"),
        (lambda: bag(W, [0]), ValueError, "offsets"),
        (lambda: bag(W, [0], [0], padding_idx=3), IndexError, "padding_idx"),
    ]:
        with pytest.raises(error, match=message):
            call()
    np.testing.assert_array_equal(tables["t"].rows, W)
    mixed.step(batch, grad, SGD(1, frozen=["q"]))
    assert tables["t"].rows[0].tolist() == [0, 1]


def test_one_array_under_two_names_is_one_table():
    rows, features = W.copy(), {"f": "a", "g": "b"}
    batch, grad = KeyedJagged(["f", "g"], [0, 0], [1, 1]), np.ones((1, 4))
    twin = pickle.loads(pickle.dumps(Collection({"a": rows, "b": rows}, features)))
    twin.step(batch, grad, Adagrad(1))
    assert twin.tables["b"].rows[0].tolist() == [0, 1]
    assert not twin.gradients(batch, grad, frozen=["b"]).tables
    with pytest.raises(ValueError, match="overlap"):
        Collection({"a": rows, "b": rows[:2]}, features).step(batch, grad, SGD(1))


def test_many_tables():
    tables = {str(i): Table([[i]]) for i in range(300)}
    batch = KeyedJagged(list(tables), np.zeros(300, int), np.ones(300, int))
    assert Collection(tables, {name: name for name in tables})(batch).tolist() == [list(range(300))]


def test_training_resumes_from_a_file(tmp_path):
    ids, lengths, _, _ = draw_bags(0, 20, 30)
    batch, grad = KeyedJagged(["f"], ids, lengths), normal(30, 9)
    tables, optimizer = {"t": Table(normal(20, 9), "float16")}, RowwiseAdagrad(0.1, seed=2**63)
    Collection(tables, {"f": "t"}).step(batch, grad, optimizer)
    embedding.save(tmp_path / "file", tables, optimizer)
    loaded = embedding.load(tmp_path / "file")
    for each in ((tables, optimizer), (loaded, loaded.optimizer)):
        Collection(each[0], {"f": "t"}).step(batch, grad, each[1])
    assert loaded["t"].rows.tobytes() == tables["t"].rows.tobytes()


@pytest.mark.filterwarnings("ignore")
def test_purchase_histories_against_fbgemm(data):
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as inference
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
    from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType

    with gzip.open(data / "completejourney" / "transactions_sample.csv.gz", "rt") as file:
        rows = sorted(
            [int(r[c]) for c in ("household_id", "product_id", "store_id")]
            for r in csv.DictReader(file)
        )
    households, *columns = np.transpose(rows)
    lengths = np.unique(households, return_counts=True)[1]
    ids = [np.unique(column, return_inverse=True)[1] for column in columns]
    batch = KeyedJagged(
        ["product", "store"],
        torch.from_numpy(np.concatenate(ids)),
        torch.from_numpy(np.tile(lengths, 2)),
    )
    weights, features = (
        [normal(ids[0].max() + 1, 32), normal(ids[1].max() + 1, 8)],
        {k: k for k in batch.keys},
    )
    host = training.EmbeddingLocation.HOST

    for dtype in ("int8", "int4", "float16"):
        tables = {
            k: Table(w, dtype, layout="fbgemm") for k, w in zip(features, weights, strict=True)
        }
        kind = SparseType[dtype.replace("float", "fp").upper()]
        specs = [("", *w.shape, kind, host) for w in weights]
        theirs = inference.IntNBitTableBatchedEmbeddingBagsCodegen(
            specs, device="cpu", output_dtype=SparseType.FP32, row_alignment=16
        )
        theirs.initialize_weights()
        for (packed, _), table in zip(
            theirs.split_embedding_weights(False), tables.values(), strict=True
        ):
            packed.copy_(torch.from_numpy(table.to_packed(row_alignment=16)))
        assert_close(
            Collection(tables, features)(batch), theirs(batch.values.int(), batch.offsets.int())
        )

    grad = torch.from_numpy(normal(len(lengths), 40))
    for ours, name in [(SGD, "SGD"), (Adagrad, "ADAGRAD"), (RowwiseAdagrad, "ROWWISE_ADAGRAD")]:
        specs = [(*w.shape, host, training.ComputeDevice.CPU) for w in weights]
        theirs = training.SplitTableBatchedEmbeddingBagsCodegen(
            specs, optimizer=EmbOptimType[f"EXACT_{name}"], learning_rate=0.1, eps=0.01
        )
        for rows, w in zip(theirs.split_embedding_weights(), weights, strict=True):
            rows.copy_(torch.from_numpy(w))
        tables = {k: Table(w) for k, w in zip(features, weights, strict=True)}
        Collection(tables, features).step(batch, grad, ours(0.1, 0.01))
        theirs(batch.values, batch.offsets).backward(grad)
        for table, rows in zip(tables.values(), theirs.split_embedding_weights(), strict=True):
            assert_close(table.rows, rows)


@pytest.mark.large
def test_a_table_past_2_31_values():
    table = Table.wrap(bevel.memory.empty((2**25 + 1, 64), "float16", prefault=False))
    collection, batch = (
        Collection({"t": table}, {"f": "t"}),
        KeyedJagged(["f"], np.int32([2**25]), [1]),
    )
    collection.step(batch, np.ones((1, 64)), SGD(1))
    assert (collection(batch) == -1).all()
    assert (table.rows[-1] == -1).all()


def test_a_list_of_indices_needs_offsets():
    with pytest.raises(ValueError, match="give offsets, or a matrix"):
        bag(np.ones((3, 2), np.float32), [0, 1])


@pytest.mark.parametrize("by_chance", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_step_saturates_16_bit_rows(tier, dtype, by_chance):
    largest = torch.finfo(dtype).max
    table = Table(np.float32([[largest, -largest, 1, 1] * 5]), dtype)
    gradient = np.float32([[-largest / 300, largest / 300, np.inf, 0] * 5])
    optimizer = SGD(1, stochastic_rounding=by_chance)
    batch = KeyedJagged.from_lists({"f": [[0]]})
    Collection({"t": table}, {"f": "t"}).step(batch, gradient, optimizer)
    assert table.dequantize().tolist() == [[largest, -largest, -np.inf, 1] * 5]
