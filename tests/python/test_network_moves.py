"""Gathers, scatters, padding and the other nodes that move data, against NumPy or ONNX Runtime."""

import numpy as np
import pytest
from onnx_support import assert_same_bits, check, load, model, node, run, run_everywhere

TYPES = ["float32", "int64", "uint8", "bool", "int16", "float64"]


def sample(shape, dtype="float32", seed=0):
    x = np.random.default_rng(seed).normal(0, 20, shape)
    return (
        x > 0 if dtype == "bool" else np.abs(x).astype(dtype) if "u" in dtype else x.astype(dtype)
    )


def ints(*values):
    return np.array(values, np.int64)


def expect(kind, x, *rest, gives, known=True, **attributes):
    """With x dense, and again with its axes reversed in memory."""
    names = [f"a{i}" if value is not None else "" for i, value in enumerate(rest)]
    given = {name: value for name, value in zip(names, rest, strict=True) if name}
    gives = list(gives) if type(gives) is tuple else [gives]
    last = node(kind, ["x", *names], ["y", "z"][: len(gives)], **attributes)
    for nodes, inputs in [
        ([last], {"x": x}),
        ([node("Transpose", "t", "x"), last], {"t": x.T.copy()}),
    ]:
        inputs |= {} if known else given
        _, got = run_everywhere(model(nodes, inputs, given if known else {}), inputs)
        assert_same_bits(got, [np.asarray(y) for y in gives])


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize(
    "indices",
    [
        2,
        -1,
        [0, 2],
        [3, 2, 1],
        [1, 1],
        [0, 1, 3],
        [[0, 1], [2, 3]],
        [[3], [0], [-2]],
        [[0, 1], [1, 0]],
        [],
    ],
)
def test_gather(indices, axis, known):
    x, indices = sample((4, 5, 6)), np.array(indices, np.int64)
    expect("Gather", x, indices, axis=axis, known=known, gives=np.take(x, indices, axis))


@pytest.mark.parametrize("dtype", TYPES)
def test_gathers_take_every_type(dtype):
    x = sample((300, 96), dtype)
    ids = np.random.default_rng(1).integers(-96, 96, (20, 90)).astype(np.int32)
    expect("Gather", x, ids, known=False, gives=x[ids])
    expect("GatherElements", x, ids, gives=np.take_along_axis(x[:, :90], ids, 0))
    expect("GatherElements", x, ids, axis=1, gives=np.take_along_axis(x[:20], ids, 1))
    expect("GatherND", x, ids[:, :2].astype(np.int64), gives=x[ids[:, 0], ids[:, 1]])


def test_gather_elements_of_expanded_indices():
    x, ids = sample((2, 50, 16)), np.random.default_rng(0).integers(0, 50, (2, 7, 1))
    nodes = [node("Tile", "ids repeats", "wide"), node("GatherElements", "x wide", "y", axis=1)]
    check(nodes, {"x": x, "ids": ids}, {"repeats": ints(1, 1, 16)})


@pytest.mark.parametrize(("batch_dims", "shape"), [(0, (5, 1)), (1, (3, 2, 2)), (2, (3, 4, 1))])
def test_gather_nd(batch_dims, shape):
    indices = np.random.default_rng(0).integers(-3, 3, shape)
    check(
        [node("GatherND", "x i", "y", batch_dims=batch_dims)],
        {"x": sample((3, 4, 5, 2)), "i": indices},
    )


@pytest.mark.parametrize("index", [4, -5, 2**62, -(2**63)])
@pytest.mark.parametrize(
    "kind", ["Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"]
)
def test_an_index_out_of_range_is_named(kind, index):
    inputs = {"x": sample((4, 1)), "i": ints([0], [index])}
    if "Scatter" in kind:
        inputs["u"] = sample((2, 1))
    net = load(model([node(kind, list(inputs), "y")], inputs))
    with pytest.raises(IndexError, match=f"'i' holds the index {index}, .* size of 4"):
        run(net, inputs)


@pytest.mark.parametrize("dtype", ["float32", "int64", "uint8"])
@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatters(reduction, dtype):
    def scattered(where, updates):
        y = x.copy()
        if reduction == "none":
            y[where] = updates
        else:
            ufunc = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
            ufunc[reduction].at(y, where, updates)
        return y

    x, rows = sample((5, 4, 3), dtype), ints([1, 2], [-1, 0], [1, 2])
    u = sample((3, 3), dtype, 1)
    expect("ScatterND", x, rows, u, reduction=reduction, gives=scattered(tuple(rows.T), u))
    ids, u = np.random.default_rng(2).integers(-4, 4, (2, 6, 3)), sample((2, 6, 3), dtype, 3)
    i, _, k = np.indices(ids.shape)
    expect(
        "ScatterElements", x, ids, u, axis=1, reduction=reduction, gives=scattered((i, ids, k), u)
    )


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@pytest.mark.parametrize(
    "pads", [[0, 1, 2, 0, 2, 1], [3, 11, 0, 2, 14, 21], [0, -1, 2, 1, 3, -2], [0, -1, 0, 0, 0, -3]]
)
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_pad(mode, pads, dtype):
    x, pairs = sample((1, 4, 5), dtype), np.reshape(pads, (2, 3)).T
    kept = x[tuple(slice(max(-a, 0), min(b, 0) or None) for a, b in pairs)]
    more = {"constant_values": 7} if mode == "constant" else {}
    padded = np.pad(kept, np.maximum(pairs, 0), mode, **more)
    expect("Pad", x, ints(*pads), np.array(7, dtype), mode=mode, gives=padded)


def test_pad_axes_and_empty_data():
    x = sample((2, 3, 4))
    expect("Pad", x, ints(1, 0, 2, 3), None, ints(-1, 0), gives=np.pad(x, [(0, 3), (0, 0), (1, 2)]))
    expect("Pad", x[0, 0], ints(-5, 3), gives=np.zeros(2, np.float32))
    with pytest.raises(ValueError, match="remove more than the 4"):
        expect("Pad", x[0, 0], ints(-5, 0), gives=x)


@pytest.mark.parametrize("repeats", [(1, 1, 1), (2, 3, 5), (1, 4, 1), (2, 0, 1)])
def test_tile(repeats):
    x = sample((2, 1, 3), "int16")
    expect("Tile", x, ints(*repeats), gives=np.tile(x, repeats))


@pytest.mark.parametrize("perm", [(0, 2, 1, 3), (2, 0, 3, 1), (3, 0, 1, 2)])
@pytest.mark.parametrize("shape", [(5, 17, 2, 2), (1500, 3, 6, 3), (9, 4, 1, 4)])
def test_transposes_of_short_axes(shape, perm):
    x = sample(shape)
    expect("Transpose", x, perm=perm, gives=x.transpose(perm))


@pytest.mark.parametrize("dtype", ["float32", "int64", "uint8"])
@pytest.mark.parametrize("axis", [1, 2])
def test_concat_of_rows_in_any_layout(axis, dtype):
    """Its parts are dense, a slice of each row, transposed, and empty."""
    a, b = sample((300, 20, 20), dtype), sample((300, 20, 20), dtype, seed=1)
    nodes = [
        node("Slice", "b three ten axis", "s"),
        node("Transpose", "b", "t", perm=[0, 2, 1]),
        node("Slice", "b three three axis", "e"),
        node("Concat", "a s t e b", "y", axis=axis),
    ]
    constants = {"three": ints(3), "ten": ints(10), "axis": ints(axis)}
    _, (y,) = run_everywhere(model(nodes, {"a": a, "b": b}, constants), {"a": a, "b": b})
    parts = [a, b.take(range(3, 10), axis), b.transpose(0, 2, 1), b]
    np.testing.assert_array_equal(y, np.concatenate(parts, axis), strict=True)


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_depth_and_space(mode):
    x = sample((2, 18, 3, 6))
    _, (wide,) = check([node("DepthToSpace", "x", "y", blocksize=3, mode=mode)], {"x": x})
    expect("DepthToSpace", x, blocksize=3, mode=mode, gives=wide)
    if mode == "DCR":
        expect("SpaceToDepth", wide, blocksize=3, gives=x)


@pytest.mark.parametrize("k", [0, 2, -1, 9, -(2**63)])
def test_trilu(k):
    x, near = sample((2, 4, 5)), max(k, -9)
    expect("Trilu", x, np.int64(k), gives=np.triu(x, near))
    expect("Trilu", x, np.int64(k), upper=0, gives=np.tril(x, near))


@pytest.mark.parametrize(
    ("dtype", "bounds"),
    [
        ("int64", (2, 11, 3)),
        ("int32", (5, -4, -2)),
        ("int64", (3, 3, 1)),
        ("float32", (0.5, 3, 0.75)),
        ("float32", (1, 0, 1)),
    ],
)
def test_range(dtype, bounds):
    check([node("Range", "a b c", "y")], dict(zip("abc", np.array(bounds, dtype), strict=True)))


def test_range_over_all_of_int64():
    low = -(2**63)
    expect(
        "Range",
        np.array(low),
        np.int64(2**63 - 1),
        np.int64(2**62),
        gives=ints(low, low // 2, 0, 2**62),
    )
    with pytest.raises(ValueError, match="in steps of 0"):
        expect("Range", np.array(0), np.int64(5), np.int64(0), gives=ints())


def test_constant_of_shape():
    check([node("ConstantOfShape", "s", "y", value=np.array([7], np.int32))], {"s": ints(2, 3)})
    check([node("ConstantOfShape", "s", "y")], {"s": ints(2, 0)})


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_one_hot(axis):
    constants = {"depth": np.int64(4), "values": np.float32([-1, 3])}
    check(
        [node("OneHot", "i depth values", "y", axis=axis)],
        {"i": ints([0, -1, 9], [3, 2, -5])},
        constants,
    )


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("reverse", [0, 1])
def test_cum_sum(dtype, axis, exclusive, reverse):
    nodes = [node("CumSum", "x axis", "y", exclusive=exclusive, reverse=reverse)]
    check(nodes, {"x": sample((3, 1, 5), dtype)}, {"axis": np.int64(axis)})


@pytest.mark.parametrize("dtype", ["float32", "int64", "uint8"])
@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize(("axis", "k"), [(1, 300), (1, 1), (0, 3), (1, 0)])
def test_top_k_puts_the_lower_index_first(dtype, largest, axis, k):
    x = sample((3, 8400), dtype).round()
    order = np.argsort(x.astype(float) * (-1 if largest else 1), axis, kind="stable")
    order = np.take(order, np.arange(k), axis)
    expect(
        "TopK",
        x,
        ints(k),
        axis=axis,
        largest=largest,
        gives=(np.take_along_axis(x, order, axis), order),
    )


def test_top_k_ranks_nan_highest():
    x = np.float32([1, -np.nan, np.inf, -np.inf, np.nan])
    expect("TopK", x, ints(4), gives=(x[[1, 4, 2, 0]], ints(1, 4, 2, 0)))


def test_scatter_of_means():
    x, ids, u = np.float32([1, 2, 3]), ints(0, 2, 0), np.float32([2, 4, 6])
    expect("ScatterElements", x, ids, u, axis=0, reduction="mean", gives=np.float32([3, 2, 3.5]))
    expect("ScatterND", x, ids[:, None], u, reduction="mean", gives=np.float32([3, 2, 3.5]))


def test_eye_like():
    check([node("EyeLike", "x", "y", k=1)], {"x": sample((3, 4), "int64")})
    check([node("EyeLike", "x", "y", k=-1, dtype=1)], {"x": sample((3, 2), "int64")})


def test_bytes_are_interpolated_as_floats():
    x, sizes = np.uint8([[0, 10, 255]]), ints(1, 6)
    expect("Resize", x, None, None, sizes, mode="linear", gives=np.uint8([[0, 2, 8, 71, 194, 255]]))


@pytest.mark.parametrize("reduction", ["none", "add"])
def test_scatter_of_whole_slices(reduction):
    nodes = [
        node("Expand", "i shape", "wide"),
        node("ScatterElements", "x wide u", "y", reduction=reduction),
    ]
    inputs = {"x": sample((5, 4, 3)), "i": ints([[3]], [[-5]]), "u": sample((2, 4, 3), seed=1)}
    check(nodes, inputs, {"shape": ints(2, 4, 3)})
