"""The operators on plain jagged arrays, against FBGEMM, torch and Python's own integers."""

import math
import pickle
from itertools import pairwise

import fbgemm_gpu  # noqa: F401  (registers the operators)
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import LAYOUTS

import bevel
from bevel import jagged

FBGEMM = torch.ops.fbgemm
seeds = st.integers(0, 2**32 - 1)
index_types = st.sampled_from([torch.int32, torch.int64])
# Around the vector widths, and the blocks at which segments are cut.
segment_lengths = (
    st.integers(0, 9) | st.integers(0, 70) | st.sampled_from([256, 257, 4096, 4097, 40_000])
)
length_lists = st.lists(segment_lengths, max_size=40)
row_shapes = st.sampled_from([(), (), (1,), (3,), (16,), (2, 35)])


def offsets_of(lengths, dtype=torch.int64):
    return torch.tensor([0, *np.cumsum(lengths)], dtype=dtype)


def rows_for(seed, lengths, shape, dtype=torch.float32):
    """Whole numbers, so that any order of summing gives the same result."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-99, 100, (int(sum(lengths)), *shape), generator=generator).to(dtype)


def assert_same(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert a is b is None or (a.dtype == b.dtype and torch.equal(a.flatten(), b.flatten()))


@given(
    seeds,
    length_lists,
    st.integers(1, 3),
    index_types,
    st.sampled_from([torch.int32, torch.int64, torch.float32]),
)
def test_sum_matches_fbgemm(tier, seed, lengths, batch_size, index_type, dtype):
    values, offsets = (
        rows_for(seed, lengths * batch_size, (), dtype),
        offsets_of(lengths, index_type),
    )
    assert_same(
        [jagged.segment_sum(values, offsets, batch_size)],
        [FBGEMM.segment_sum_csr(batch_size, offsets, values)],
    )


@given(
    seeds,
    length_lists.filter(len),
    row_shapes,
    st.sampled_from([torch.int32, torch.int64, torch.float32, torch.float64, torch.bfloat16]),
)
def test_reductions_match_torch(tier, seed, lengths, shape, dtype):
    values, offsets = rows_for(seed, lengths, shape, dtype), offsets_of(lengths)
    for name in ("sum", "mean", "min", "max"):
        actual = getattr(jagged, f"segment_{name}")(values, offsets)
        expected = torch.segment_reduce(values.double(), name, offsets=offsets)
        expected[torch.tensor(lengths) == 0] = 0
        assert actual.dtype == (
            torch.float64 if name == "mean" and not dtype.is_floating_point else dtype
        )
        rounding = torch.finfo(actual.dtype).eps if name == "mean" else 0
        assert_allclose(actual.double(), expected.to(actual.dtype).double(), rtol=rounding)


@given(seeds, length_lists, row_shapes, st.sampled_from([torch.float32, torch.float64]))
def test_softmax_matches_torch(tier, seed, lengths, shape, dtype):
    values = rows_for(seed, lengths, shape, dtype) / 2 + 1000
    values.view(-1)[1::97] = -math.inf
    expected = torch.cat(
        [values[:0].double(), *(part.double().softmax(0) for part in values.split(lengths))]
        if lengths
        else [values.double()]
    )
    # torch sums rows one after another, so in float64 its own error grows with the length.
    rtol = 16 * 2.0**-23 if dtype == torch.float32 else max([16, *lengths]) * 2.0**-52
    assert_allclose(
        jagged.segment_softmax(values, offsets_of(lengths)), expected, rtol=rtol, atol=1e-37
    )


@pytest.mark.parametrize("shape", [(), (5,)])
@pytest.mark.parametrize("length", [3, 100, 100_001])
def test_a_segment_depends_on_neither_its_neighbours_nor_the_threads(tier, shape, length):
    random = np.random.default_rng(0)
    segment = random.standard_normal((length, *shape), np.float32)
    alone = jagged.segment_sum(segment, [0, length]), jagged.segment_softmax(segment, [0, length])
    for threads, before in [(1, [1]), (2, [0, 7, 0] * 3000), (5, [70_001, 2])]:
        bevel.set_num_threads(threads)
        start = sum(before)
        values = np.full((start + length + 9, *shape), np.nan, np.float32)
        values[start : start + length] = segment
        offsets = offsets_of([*before, length, 9]).numpy()
        assert_array_equal(jagged.segment_sum(values, offsets)[-2], alone[0][0])
        assert_array_equal(jagged.segment_softmax(values, offsets)[start:-9], alone[1])


def test_long_float_sums_stay_accurate(tier):
    tenths = np.full(30_000_000, 0.1, np.float32)
    assert_allclose(jagged.segment_sum(tenths, [0, len(tenths)]), 3e6, rtol=3e-6)
    assert_allclose(jagged.segment_mean(tenths.reshape(-1, 3), [0, 10_000_000]), 0.1, rtol=3e-6)


@pytest.mark.parametrize("reduce", [jagged.segment_min, jagged.segment_max, jagged.segment_sum])
@pytest.mark.parametrize("length", [1, 9, 70, 10_000])
def test_a_nan_anywhere_gives_nan(tier, reduce, length):
    for at in {0, length // 2, length - 1}:
        values = np.ones(length + 1)
        values[at] = np.nan
        assert_array_equal(reduce(values, [0, length, length + 1]), [np.nan, 1])


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("padding", [0, 10_000])
def test_an_integer_sum_is_exact_or_refused(tier, dtype, padding):
    most = np.iinfo(dtype).max

    def total(*values):
        spread = np.zeros((len(values), padding + 1), dtype)
        spread[:, 0] = values
        return jagged.segment_sum(spread.ravel(), [0, 0, spread.size])[1]

    assert total(most, most, -most, -most, 5) == 5  # only on the way is it too large
    assert total(-most, -1) == -most - 1
    for values in [(most, 1), (-most, -2), (most, most, 2)]:
        with pytest.raises(OverflowError, match="segment 1 overflows"):
            total(*values)
    assert jagged.segment_mean(np.full(3, most, dtype), [0, 3]) == float(most)


def test_a_few_huge_segments():
    """torchrec#1489"""
    sums = jagged.segment_sum(np.ones(10**7, np.float32), [0, 0, 9_999_999, 10**7])
    assert sums.tolist() == [0, 9_999_999, 1]


@pytest.mark.large
def test_positions_past_2_to_the_31():
    """FBGEMM#5877 and pytorch#129191"""
    values = np.zeros(2**31 + 2, np.int32)
    values[[0, 2**31 - 1, -1]] = 1, 10, 100
    assert jagged.segment_sum(values, np.int32([0, 2**30 + 1]), batch_size=2) == 111
    assert jagged.index_select(values, [2**31, 2], [1]).values.tolist() == [0, 100]
    del values
    dense = jagged.to_padded_dense(np.ones((1025, 1024), np.uint8), np.arange(1026), 2048, 7)
    assert (dense[-1, 0] == 1).all()
    assert (dense[-1, 1:] == 7).all()


@given(st.lists(st.integers(0, 99), max_size=50), st.sampled_from([1, 2000]), index_types)
def test_offsets_and_positions_match_fbgemm(tier, lengths, repeats, dtype):
    lengths = torch.tensor([*lengths * repeats, *[50_000] * (repeats > 1)], dtype=dtype)
    offsets = jagged.lengths_to_offsets(lengths)
    assert_same(
        [offsets, jagged.offsets_to_lengths(offsets)],
        [FBGEMM.asynchronous_complete_cumsum(lengths), lengths],
    )
    if len(lengths):
        assert_same(
            [jagged.segment_positions(offsets)], [FBGEMM.offsets_range(offsets[:-1], offsets[-1])]
        )


def test_no_segments_have_one_offset():
    """torchrec#4638"""
    assert jagged.lengths_to_offsets([]).tolist() == [0]
    assert jagged.segment_sum(np.ones(0), [0]).shape == jagged.segment_positions([0]).shape == (0,)
    assert jagged.lengths_to_offsets(np.int32([2**31 - 1, 1]), "int64")[-1] == 2**31


@given(
    seeds,
    length_lists.filter(len),
    st.sampled_from([(), (3,), (40,)]),
    st.sampled_from([1, 5, 600]),
    st.sampled_from([0, -1.0]),
    st.sampled_from([torch.float16, torch.float32, torch.int64]),
)
def test_padding_matches_fbgemm(tier, seed, lengths, shape, width, padding, dtype):
    values, offsets = rows_for(seed, lengths, shape, dtype), offsets_of(lengths)
    dense = jagged.to_padded_dense(values, offsets, width, padding)
    assert dense.shape == (len(lengths), width, *shape)
    assert_same([dense], [FBGEMM.jagged_to_padded_dense(values, [offsets], [width], padding)])
    expected = FBGEMM.dense_to_jagged(dense.reshape(len(lengths), width, -1), [offsets])[0]
    assert_same([jagged.from_padded_dense(dense, offsets)], [expected])


def test_padding_small_cases():
    """pytorch#129191"""
    assert jagged.to_padded_dense([5, 3, 7, 1], [0, 1, 1, 4], 2, -1).tolist() == [
        [5, -1],
        [-1, -1],
        [3, 7],
    ]
    assert jagged.to_padded_dense(np.uint64([1]), [0, 1], 2, 2**64 - 1).tolist() == [[1, 2**64 - 1]]
    assert jagged.to_padded_dense([False], [0, 1], 20_000 * 4, True).sum() == 79_999
    assert jagged.from_padded_dense(np.ones((2, 0)), [0, 1, 3]).tolist() == [0, 0, 0]


def draw_keyed(seed, keys, samples, dtype):
    """Lengths [keys, samples] with a giant among them now and then, ids and weights."""
    torch.manual_seed(seed)
    lengths = torch.randint(0, 1 + seed % 23, (keys, samples), dtype=dtype)
    if seed % 4 == 0:
        lengths.view(-1)[:1] = 30_000
    total = int(lengths.sum())
    return (
        lengths,
        torch.randint(0, 1000, (total,), dtype=dtype),
        torch.rand(total) if seed % 3 else None,
    )


@given(seeds, st.integers(1, 6), st.sampled_from([1, 7, 900]), st.integers(1, 9), index_types)
def test_selection_matches_fbgemm(tier, seed, keys, samples, count, dtype):
    lengths, values, weights = draw_keyed(seed, keys, samples, dtype)

    def expect(ours, theirs):
        assert_same([ours.lengths, ours.values, ours.weights], theirs)

    order = torch.randint(keys, (count,), dtype=torch.int32)
    by_key = FBGEMM.permute_2D_sparse_data(order, lengths, values, weights)
    expect(jagged.index_select(values, lengths, order, weights), by_key)
    flat = lengths.view(-1)
    expect(
        jagged.index_select(values, flat, order, weights, stride_per_key=[samples] * keys), by_key
    )

    order = torch.randint(samples, (count * samples // 3 + 1,), dtype=torch.int32)
    segments = (order + samples * torch.arange(keys)[:, None]).flatten().int()
    by_segment = FBGEMM.permute_1D_sparse_data(segments, flat, values, weights)
    expect(jagged.index_select(values, flat, segments, weights), by_segment)
    expect(jagged.index_select(values, lengths, order, weights, axis=1), by_segment)
    rows = torch.rand(len(values), 3)
    assert_same(
        jagged.index_select(rows, flat, segments)[:2],
        FBGEMM.jagged_index_select(rows, flat, segments),
    )


@given(
    seeds,
    st.integers(1, 4),
    st.sampled_from([1, 7, 900]),
    st.sampled_from([1, 2, 7, 300]),
    index_types,
)
def test_bucketize_matches_fbgemm(tier, seed, keys, samples, shards, dtype):
    lengths, values, weights = draw_keyed(seed, keys, samples, dtype)
    values[::11] -= 500
    blocks = torch.randint(1, 2 + 1000 // shards, (keys,), dtype=dtype)
    ours = jagged.block_bucketize(
        values, lengths, blocks, shards, weights, inverse=True, positions=True
    )
    assert ours.lengths.shape == (shards, keys, samples)
    theirs = FBGEMM.block_bucketize_sparse_features(
        lengths.view(-1), values, True, True, blocks, shards, weights
    )
    assert_same([ours.lengths, ours.values, ours.weights, ours.positions, ours.inverse], theirs)


def test_keys_without_samples_cost_nothing():
    assert jagged.index_select(
        np.zeros(0), np.zeros((2**40, 0), np.int64), [0, 5]
    ).lengths.shape == (2, 0)


def test_a_repair_leaves_no_id_unchecked():
    ids, offsets = np.array([99, 99, 1]), np.array([77, 1, 3])
    assert jagged.check_bounds(ids, offsets, [5], repair=True) == 3
    assert (ids.tolist(), offsets.tolist()) == ([0, 0, 1], [0, 1, 3])


def test_very_wide_rows_are_cut_sooner(tier):
    values = np.arange(40 * 5000, dtype=np.float32).reshape(40, 5000)
    assert_array_equal(jagged.segment_sum(values, [0, 40])[0], values.sum(0))


def test_bucketize_into_uneven_shards():
    batch = [0, 7, 1, 9, 8], [[3], [2]], [1, 1], 2
    buckets = jagged.block_bucketize(*batch, boundaries=[[0, 1, 8], [0, 9, 10]])
    assert buckets.lengths.ravel().tolist() == [1, 1, 2, 1]
    assert buckets.values.tolist() == [0, 8, 6, 0, 0]
    with pytest.raises(ValueError, match="boundaries has 1 lists"):
        jagged.block_bucketize(*batch, boundaries=[[0, 1, 8]])


def test_bucketize_small_cases():
    """FBGEMM#1122 and FBGEMM#3750"""
    buckets = jagged.block_bucketize([0, 7, 4, 5, 13], [[3, 2]], [5], 2)
    assert (buckets.lengths.ravel().tolist(), buckets.values.tolist()) == (
        [2, 0, 1, 2],
        [0, 4, 2, 0, 6],
    )
    nothing = np.zeros(0, np.int64)
    assert jagged.block_bucketize(nothing, nothing.reshape(1, 0), [5], 2).lengths.shape == (2, 1, 0)
    assert jagged.block_bucketize([], [[0, 0]], [5], 2).lengths.ravel().tolist() == [0] * 4


@given(seeds, st.integers(1, 4), st.sampled_from([1, 7, 900]), index_types)
def test_repair_matches_fbgemm(tier, seed, keys, samples, dtype):
    lengths, ids, _ = draw_keyed(seed, keys, samples, dtype)
    ids[::13] -= 3
    offsets, rows = offsets_of(lengths.view(-1).tolist(), dtype), torch.randint(900, 1100, (keys,))
    expected, count = ids.clone(), torch.zeros(1, dtype=torch.int64)
    FBGEMM.bounds_check_indices(rows, expected, offsets.clone(), 1, count)
    assert jagged.check_bounds(ids, offsets, rows, repair=True) == count
    assert torch.equal(ids, expected)
    assert jagged.check_bounds(ids, offsets, rows) == 0


def test_offsets_are_repaired_in_place_whatever_their_strides():
    ids, offsets = (
        LAYOUTS["every other"](np.array([0, 9, -1, 9])),
        LAYOUTS["reversed"](np.array([-1, 2, 1, 7, 3])),
    )
    assert jagged.check_bounds(ids, offsets, [10, 5], repair=True) == 5
    assert (ids.tolist(), offsets.tolist()) == ([0, 9, -1, 0], [0, 2, 2, 4, 4])


@given(
    seeds,
    st.lists(
        st.lists(st.sampled_from([1, 4, 33, 20_000]), min_size=1, max_size=3),
        min_size=1,
        max_size=4,
    ),
    st.integers(1, 9),
)
def test_regroup_matches_fbgemm(tier, seed, widths, samples):
    inputs = [
        {f"{m}.{b}": width for b, width in enumerate(blocks)} for m, blocks in enumerate(widths)
    ]
    names = [name for blocks in inputs for name in blocks]
    groups = [np.random.default_rng(seed + g).choice(names, 3).tolist() for g in range(2)]
    matrices = [torch.rand(samples, sum(blocks)) for blocks in widths]
    regroup = pickle.loads(pickle.dumps(jagged.Regroup(inputs, groups)))
    assert_same(
        regroup(matrices),
        FBGEMM.regroup_keyed_tensor(matrices, [list(b) for b in inputs], widths, groups),
    )


def test_regroup_borrows_a_matrix_only_for_the_groups_that_use_it(monkeypatch):
    names, borrowed, native = [str(i) for i in range(50)], [], bevel._native.regroup
    monkeypatch.setattr(
        bevel._native, "regroup", lambda *args: borrowed.extend(args[0]) or native(*args)
    )
    regroup = jagged.Regroup([{name: 1} for name in names], [[name, name] for name in names])
    results = regroup([np.full((1, 1), i) for i in range(50)])
    assert [result.tolist() for result in results] == [[[i, i]] for i in range(50)]
    assert len(borrowed) <= 2 * len(names)


def test_regroup_takes_any_number_of_matrices():
    regroup = jagged.Regroup(
        [{str(i): 1} for i in range(300)], [[str(i) for i in range(299, -1, -1)], []]
    )
    reverse, nothing = regroup([np.full((2, 1), i) for i in range(300)])
    assert (reverse[1].tolist(), nothing.shape) == (list(range(299, -1, -1)), (2, 0))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts_give_the_same_results(layout):
    values, offsets = np.arange(60.0).reshape(20, 3), np.int32([0, 4, 4, 20])
    lengths, ids = np.int64([[4, 0], [6, 10]]), np.arange(20)
    for function, arrays, settings in [
        (jagged.segment_mean, (values, offsets), ()),
        (jagged.segment_softmax, (values, offsets), ()),
        (jagged.to_padded_dense, (values, offsets), (5, -1)),
        (lambda *a: jagged.index_select(*a).values, (values, lengths, np.int32([1, 0])), ()),
        (lambda *a: jagged.block_bucketize(*a).values, (ids, lengths, np.int32([3, 4])), (3,)),
    ]:
        assert_array_equal(function(*map(layout, arrays), *settings), function(*arrays, *settings))


THREE, PAIR = np.ones(3), jagged.Regroup([{"a": 1}, {"b": 2}], [["b", "a"]])


@pytest.mark.parametrize(
    ("function", "arguments", "error", "words"),
    [
        (jagged.segment_sum, (THREE, [0, 2, 1, 3]), ValueError, r"offsets\[2\] is 1, less than"),
        (
            jagged.segment_sum,
            (THREE[:0], [0, 2, 0]),
            ValueError,
            r"offsets\[1\] is 2, past the end",
        ),
        (jagged.segment_sum, (THREE, [-1, 3]), ValueError, r"offsets\[0\] is -1"),
        (jagged.segment_sum, (THREE, []), ValueError, "offsets is empty"),
        (jagged.segment_sum, (THREE, [0, 2], 2), ValueError, r"offsets\[1\] is 2, past the end"),
        (jagged.segment_sum, (THREE, [0, 1], 0), ValueError, "batch_size is 0"),
        (jagged.segment_sum, (THREE, [0.0, 3.0]), TypeError, "offsets has type float64"),
        (jagged.segment_sum, (np.float32(1), [0]), ValueError, "values is a scalar"),
        (
            jagged.segment_softmax,
            (THREE, [0, 2]),
            ValueError,
            "run from 0 to 2, expected 0 to the 3",
        ),
        (jagged.segment_softmax, ([1, 2], [0, 2]), TypeError, "values has type int64"),
        (jagged.lengths_to_offsets, ([1, -2],), ValueError, r"lengths\[1\] is -2"),
        (
            jagged.lengths_to_offsets,
            (np.int32([2**31 - 1, 0, 1]),),
            OverflowError,
            "int32 at position 2",
        ),
        (jagged.lengths_to_offsets, ([2**62] * 4,), OverflowError, "int64 at position 1"),
        (jagged.offsets_to_lengths, ([0, 5, 4],), ValueError, r"offsets\[2\]"),
        (jagged.segment_positions, ([0, -4],), ValueError, r"offsets\[1\] is -4"),
        (jagged.segment_positions, ([0, 2**55, 2**54],), ValueError, r"offsets\[2\]"),
        (jagged.to_padded_dense, (THREE, [0, 3], -1), ValueError, "max_length is -1"),
        (jagged.to_padded_dense, ([1], [0, 1], 2, 0.5), ValueError, "which int64 cannot hold"),
        (jagged.from_padded_dense, (np.ones((2, 2)), [0, 1]), ValueError, "dimension 0 differs"),
        (jagged.index_select, (THREE, [1, 2], [0, 2]), IndexError, r"indices\[1\] is 2"),
        (jagged.index_select, (THREE, [1, 2], [-1]), IndexError, r"indices\[0\] is -1"),
        (jagged.index_select, (THREE, [1, 1], [0]), ValueError, "add up to 2, but values has 3"),
        (jagged.index_select, (THREE, [1, 2**55], [1]), ValueError, "but values has 3"),
        (jagged.index_select, (THREE, [4, -1], [0]), ValueError, r"lengths\[1\] is -1"),
        (
            jagged.index_select,
            ([1, 2, 3, 4], [[1, 1], [2, 0]], [1, 0], THREE),
            ValueError,
            "weights has 3",
        ),
        (jagged.block_bucketize, ([1], [[1]], [5], 0), ValueError, "shards is 0"),
        (jagged.block_bucketize, ([1], [[1]], [5, 5], 2), ValueError, "block_sizes has 2 entries"),
        (jagged.block_bucketize, ([1], [[1]], [-5], 2), ValueError, r"block_sizes\[0\] is -5"),
        (jagged.check_bounds, ([0, 1, 7], [0, 1, 3], [9, 7]), IndexError, r"ids\[2\] is 7.*key 1"),
        (jagged.check_bounds, ([0, 1, 2], [0, 1, 2], [3]), ValueError, "run from 0 to 2"),
        (jagged.check_bounds, ([99, 99, 1], [2, 3], [5]), ValueError, "run from 2 to 3"),
        (
            jagged.check_bounds,
            (torch.tensor([7]).expand(2), torch.arange(3), [5, 9], True),
            ValueError,
            "overlap",
        ),
        (
            jagged.block_bucketize,
            ([1], [[1], [0]], [2**63 - 1, -1], 2),
            ValueError,
            r"block_sizes\[1\]",
        ),
        (jagged.Regroup, ([{"a": 1}], ["a"]), TypeError, "holds a string"),
        (jagged.check_bounds, ([0], [0, 1], [3, 3]), ValueError, "multiple of the 2 keys"),
        (jagged.check_bounds, ([0], [0, 1], [3], True), TypeError, "ids is a list"),
        (jagged.Regroup, ([{"a": 1}], [["b"]]), ValueError, "which no input has"),
        (jagged.Regroup, ([{"a": 1}, {"a": 2}], []), ValueError, "in two inputs"),
        (PAIR, ([np.ones((2, 1)), np.ones((2, 3))],), ValueError, r"\[1, 3\] columns"),
        (PAIR, ([np.ones((2, 1)), np.ones((3, 2))],), ValueError, "matrix 1 has 3 rows"),
    ],
)
def test_bad_arguments_are_named(function, arguments, error, words):
    with pytest.raises(error, match=words):
        function(*arguments)


def test_values_outside_the_offsets_are_left_out():
    bounds = [2, 3, 5]
    assert jagged.segment_sum(np.arange(9), bounds).tolist() == [
        sum(range(*p)) for p in pairwise(bounds)
    ]
