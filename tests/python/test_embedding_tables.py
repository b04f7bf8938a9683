"""Rows in and out of tables, against torch's and FBGEMM's bytes."""

import copy
import pickle

import fbgemm_gpu  # noqa: F401
import numpy as np
import pytest
import safetensors
import torch
from hypothesis import given
from hypothesis import strategies as st
from random_model import philox, unit32
from support import LAYOUTS, normal

import bevel
from bevel import embedding
from bevel.embedding import Table

DTYPES = ["float32", "float16", "bfloat16", "int8", "int4", "int2"]
KINDS = {"int8": "byte", "int4": "4bit", "int2": "2bit"}


@given(
    st.sampled_from(list(KINDS)), st.integers(1, 20), st.sampled_from([1e-7, 1, 300]), st.booleans()
)
def test_bytes_are_torchs_and_fbgemms(tier, dtype, eights, spread, ties):
    x = normal(300, 8 * eights)
    x = torch.from_numpy((np.round(x * 4) + 0.0 if ties else x) * np.float32(spread))
    theirs = getattr(torch.ops.quantized, f"embedding_bag_{KINDS[dtype]}_prepack")(x)
    table = Table(x, dtype)
    np.testing.assert_array_equal(table.to_packed(), theirs)
    unpacked = getattr(torch.ops.quantized, f"embedding_bag_{KINDS[dtype]}_unpack")(theirs)
    np.testing.assert_allclose(table.dequantize(), unpacked, rtol=0, atol=x.abs().max() * 2.0**-22)

    last = torch.ops.fbgemm.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(x, int(dtype[3:]))
    np.testing.assert_array_equal(Table(x, dtype, layout="sbhalf").rows, last)
    np.testing.assert_array_equal(Table(x, dtype, layout="fbgemm").rows, last.roll(4, 1))


@pytest.mark.parametrize(
    ("row", "dtype", "expected"),
    [
        ([0, 1, 2, 3], "int8", "00 55 aa ff c1 c0 40 3c 00 00 00 00"),
        ([0, 1, 2, 3], "int4", "50 fa 66 32 00 00"),
        ([0, 1, 2, 3], "int2", "e4 00 3c 00 00"),
        ([0.1] * 4, "int4", "ff ff 1b 00 66 2e"),
        ([1000.3] * 4, "int4", "ff ff d4 a2 d1 63"),
        ([0, 1, 3], "int2", "34 00 3c 00 00"),
    ],
)
def test_known_rows(tier, row, dtype, expected):
    assert Table([row], dtype).to_packed().tobytes().hex(" ") == expected


@given(st.sampled_from(DTYPES), st.integers(1, 70))
def test_any_width_comes_back_within_half_a_step(tier, dtype, dim):
    x = normal(9, dim)
    steps = 2 ** int(dtype[3:]) - 1 if dtype in KINDS else np.inf
    bound = np.ptp(x, axis=1, keepdims=True) / steps / 2 + np.abs(x).max() * 2.0**-8
    assert (np.abs(Table(x, dtype).dequantize() - x) <= bound * (dtype != "float32")).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_layouts_and_padding_keep_the_values(dtype):
    table = Table(normal(7, 10), dtype, layout="fbgemm")
    for layout, alignment in [("fbgemm", 1), ("fbgemm", 16), ("torch", 1), ("sbhalf", 1)]:
        packed = table.to_packed(layout, alignment)
        assert packed.shape[1] % alignment == 0
        for rows in (packed, torch.from_numpy(packed), np.asfortranarray(packed)):
            twin = Table.from_packed(rows, 10, dtype, layout)
            np.testing.assert_array_equal(twin.dequantize(), table.dequantize())
            np.testing.assert_array_equal(twin.to_packed(row_alignment=alignment), packed)
    for twin in (pickle.loads(pickle.dumps(table)), copy.deepcopy(table), table.copy()):
        np.testing.assert_array_equal(twin.to_packed(), table.to_packed())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_awkward_weights(layout):
    x = normal(6, 20)
    np.testing.assert_array_equal(Table(LAYOUTS[layout](x), "int4").rows, Table(x, "int4").rows)
    assert bevel.memory.residency(Table(x).rows) == 1


@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_are_replaced_in_place(tier, dtype):
    x, ids = normal(5000, 33), np.random.default_rng(0).integers(5000, size=4000)
    packed = Table(x, dtype).to_packed()
    table, values = Table.from_packed(packed, 33, dtype, copy=False), normal(4000, 33)
    table.set_rows(ids, values)
    for row, new in zip(ids, values, strict=True):
        x[row] = new
    np.testing.assert_array_equal(packed, Table(x, dtype).to_packed())


def test_rows_may_come_from_the_table_itself():
    x = normal(4, 3)
    table = Table(x)
    table.set_rows([3, 2, 1, 0], table.rows)
    np.testing.assert_array_equal(table.rows, x[::-1])


def test_initial_values_follow_the_documented_counter(tier):
    first = 2**32 - 2
    table = Table.random(4, 7, seed=-5, uniform=(0, 1), id=9, first_row=first)
    row, column = np.meshgrid(first + np.arange(4), np.arange(7), indexing="ij")
    words = philox(2**64 - 5, row % 2**32, 9 << 32 | row >> 32 << 16 | column // 4)
    np.testing.assert_array_equal(table.rows, unit32(np.choose(column % 4, words)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_shards_equal_the_whole(tier, dtype):
    whole = Table.random(3000, 37, dtype, seed=1, id="items")
    shard = Table.random(1000, 37, dtype, seed=1, id="items", first_row=1234)
    np.testing.assert_array_equal(shard.to_packed(), whole.to_packed()[1234:2234])
    floats = Table.random(3000, 37, seed=1, id="items").rows
    np.testing.assert_array_equal(whole.to_packed(), Table(floats, dtype).to_packed())
    assert (floats.mean(), floats.std()) == pytest.approx((0, 1), abs=0.012)
    assert not np.array_equal(floats, Table.random(3000, 37, seed=1, id="users").rows)


REFUSED = [
    (lambda t: t.set_rows([0, 3], normal(2, 4)), IndexError, r"ids\[1\] is 3"),
    (lambda t: t.set_rows([0, 1], [[1] * 4, [0, np.nan, 0, 0]]), ValueError, "row 1.*not finite"),
    (lambda t: t.set_rows([0, 1], [[1] * 4, [-70000, 0, 1, 2]]), ValueError, "row 1.*too large"),
    (lambda t: t.set_rows([0], normal(1, 5)), ValueError, "shape"),
    (lambda t: Table([[0, np.inf]], "int8"), ValueError, "row 0"),
    (lambda t: Table(normal(2, 4), "int3"), ValueError, "dtype is 'int3'"),
    (lambda t: Table(normal(2, 0)), ValueError, "width is 0"),
    (lambda t: Table(normal(4)), ValueError, "shape"),
    (lambda t: Table(normal(2, 4), "int8").to_packed("fbgemm"), ValueError, "float32 scales"),
    (lambda t: Table.from_packed(t.rows, 6, "int4"), ValueError, "have 6 bytes.*take 7"),
    (
        lambda t: Table.from_packed(t.to_packed("fbgemm", 16), 40, "int4", "fbgemm"),
        ValueError,
        "16 bytes",
    ),
    (lambda t: Table.random(2, 2, "float16", seed=0, uniform=(0, 1e6)), ValueError, "can hold"),
    (lambda t: Table.random(2**40, 64, seed=0), MemoryError, "bytes"),
    (lambda t: setattr(t, "rows", None), AttributeError, "cannot be replaced"),
]


@pytest.mark.parametrize("layout", ["torch", "fbgemm"])
@pytest.mark.parametrize("dtype", list(KINDS))
def test_every_width_has_the_references_bytes(tier, dtype, layout):
    """Rows far from 0 lie outside their float16 bias and scale, and so are clamped."""
    spreads, centres = np.float32([[1], [1e-4], [0]]), np.float32([[[0]], [[3.3]], [[-16000.7]]])
    rows = [
        (normal(2, 3, 3, dim) * spreads + centres).reshape(-1, dim)
        for dim in [*range(1, 140), 5000]
    ]

    def packed():
        tables = [Table(values, dtype, layout=layout) for values in rows]
        return [(table.to_packed().tobytes(), table.dequantize().tobytes()) for table in tables]

    actual = packed()
    bevel.set_isa("scalar")
    assert actual == packed()


@pytest.mark.parametrize("bad", [np.nan, -np.inf, 3e38])
def test_a_new_table_names_its_first_bad_row(tier, bad):
    values = normal(3000, 37)
    values[[1234, 2999], 35:] = bad, -3e38
    with pytest.raises(ValueError, match="row 1234 of the values"):
        Table(values, "int8")


@pytest.mark.parametrize(("call", "error", "message"), REFUSED)
def test_a_refusal_changes_nothing(tier, call, error, message):
    table = Table(normal(3, 4), "int4")
    before = table.to_packed()
    with pytest.raises(error, match=message):
        call(table)
    np.testing.assert_array_equal(table.rows, before)


@pytest.mark.parametrize("mode", ["copy_on_write", "read_only", "copy"])
def test_files(tmp_path, mode):
    path = tmp_path / "tables.safetensors"
    tables = {
        f'{dtype} "é"': Table(normal(5, 7), dtype, layout="fbgemm", id=7, first_row=2**40)
        for dtype in DTYPES
    }
    tables |= {"empty": Table(normal(0, 3), "int8"), "strided": Table.wrap(normal(3, 5).T)}
    embedding.save(path, tables, metadata={"note": "hello"})
    loaded = embedding.load(path, mode)
    assert (list(loaded), loaded.metadata, loaded.optimizer) == (
        list(tables),
        {"note": "hello"},
        None,
    )
    for name, table in tables.items():
        assert (repr(loaded[name]), loaded[name].id, loaded[name].first_row) == (
            repr(table),
            table.id,
            table.first_row,
        )
        np.testing.assert_array_equal(loaded[name].dequantize(), table.dequantize())
    assert (str(path) in open("/proc/self/maps").read()) == (mode != "copy")  # noqa: SIM115
    with safetensors.safe_open(path, "pt") as file:
        assert (
            file.metadata()['bevel.table.int4 "é"']
            == f"bits=4 layout=fbgemm dim=7 id=7 first_row={2**40}"
        )
        np.testing.assert_array_equal(file.get_tensor("strided"), tables["strided"].rows)

    if mode == "read_only":
        with pytest.raises(ValueError, match="read-only"):
            loaded["strided"].set_rows([0], [[1, 2, 3]])
    else:
        loaded["strided"].set_rows([0], [[1, 2, 3]])
        np.testing.assert_array_equal(embedding.load(path)["strided"].rows, tables["strided"].rows)
        embedding.save(path, loaded)
        assert embedding.load(path)["strided"].rows[0].tolist() == [1, 2, 3]


GOOD = {
    "bevel.tables": "1",
    "bevel.tables.count": "1",
    "bevel.table.t": "bits=4 layout=torch dim=4 id=0 first_row=0",
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bevel.tables": "2"}, "format 2.*later Bevel"),
        ({"bevel.tables": None}, "not saved as tables"),
        ({"bevel.table.u": GOOD["bevel.table.t"]}, "table 'u'.*no such tensor"),
        ({"bevel.table.t": "bits=4 layout=torch dim=400 id=0 first_row=0"}, "table 't'.*damaged"),
        ({"bevel.table.t": "bits=0 layout=torch dim=6 id=0 first_row=0"}, "damaged"),
        ({"bevel.table.t": "bits=4 layout=other dim=4 id=0 first_row=0"}, "damaged"),
        ({"bevel.table.t": ""}, "damaged"),
        ({"bevel.table.t": None}, "describes 0 tables"),
        ({"bevel.optimizer": "{"}, "optimizer.*damaged"),
        ({"bevel.optimizer": '{"format": 3}'}, "format 3"),
    ],
)
def test_damaged_files(tmp_path, change, message):
    path, arrays = tmp_path / "t", {"t": Table([[0, 1, 2, 3]], "int4").rows}
    bevel.io.save(path, arrays, GOOD)
    assert embedding.load(path)["t"].shape == (1, 4)
    bevel.io.save(
        path,
        arrays,
        {key: value for key, value in (GOOD | change).items() if value is not None},
        replace=True,
    )
    with pytest.raises(ValueError, match=message):
        embedding.load(path)


@pytest.mark.parametrize(
    ("dtype", "given", "largest", "too_large"),
    [
        ("float16", torch.float32, 65519, 65520),
        ("float16", torch.bfloat16, 65280, 65536),
        ("bfloat16", torch.float32, 3.39e38, 3.4e38),
        ("float32", torch.float64, 3.4e38, 3.5e38),
    ],
)
@pytest.mark.parametrize("beside", [1, np.inf, np.nan])
def test_a_finite_value_never_becomes_infinite(dtype, given, largest, too_large, beside):
    table = Table(torch.tensor([[1, 2], [beside, -largest]], dtype=given), dtype)
    before = table.dequantize()
    np.testing.assert_allclose(before, [[1, 2], [beside, -largest]], rtol=2**-8)
    values = torch.tensor([[3, 4], [beside, -too_large]], dtype=given)
    for write in (
        lambda: Table(values, dtype),
        lambda: table.set_rows([0, 1], values),
        lambda: table.set_rows([0, 1], values.tolist()),
    ):
        with pytest.raises(ValueError, match=f"row 1 of the values is too large for {dtype}"):
            write()
    np.testing.assert_array_equal(table.dequantize(), before)
