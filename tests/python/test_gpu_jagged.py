"""The jagged operators on device arrays, against NumPy."""

import pickle
from itertools import pairwise

import numpy as np
import pytest

import bevel
from bevel import jagged

LENGTHS = np.array([0, 3, 1, 0, 0, 5000, 17, 2, 0, 40, 1, 9])
OFFSETS = np.concatenate([[0], np.cumsum(LENGTHS)])


def segments_of(values, offsets=OFFSETS):
    return [values[begin:end] for begin, end in pairwise(offsets)]


@pytest.mark.parametrize("index", ["int32", "int64"])
@pytest.mark.parametrize("row", [(), (3, 12)])
@pytest.mark.parametrize("name", ["sum", "mean", "min", "max"])
def test_reductions_of_strided_floats(put, name, row, index):
    values = np.random.default_rng(0).random((2 * OFFSETS[-1], *row), np.float32)
    got = getattr(jagged, f"segment_{name}")(put(values)[::2], put(OFFSETS.astype(index)))
    expected = [
        getattr(np, name)(part, axis=0) if len(part) else np.zeros(row)
        for part in segments_of(values[::2].astype(np.float64))
    ]
    np.testing.assert_allclose(got.to_host(), expected, rtol=1e-6)


@pytest.mark.parametrize("row", [(), (3,), (36,)])
def test_a_segment_has_the_same_bits_wherever_it_lies(put, row):
    values = np.random.default_rng(1).standard_normal((OFFSETS[-1], *row), np.float32)
    together = jagged.segment_sum(put(values), put(OFFSETS)).to_host()
    alone = [jagged.segment_sum(put(x), put([0, len(x)])).to_host()[0] for x in segments_of(values)]
    np.testing.assert_array_equal(together, alone)


def test_padding_and_back(put):
    values = np.arange(OFFSETS[-1] * 2, dtype=np.int16).reshape(-1, 2)
    offsets = jagged.lengths_to_offsets(put(LENGTHS.astype(np.int32)), "int64")
    np.testing.assert_array_equal(offsets.to_host(), OFFSETS)
    expected, kept = np.full((len(LENGTHS), 4, 2), -7, np.int16), values.copy()
    for row, part in zip(expected, segments_of(kept), strict=True):
        row[: len(part)] = part[:4]
        part[4:] = 0
    dense = jagged.to_padded_dense(put(values), offsets, 4, -7)
    np.testing.assert_array_equal(dense.to_host(), expected)
    np.testing.assert_array_equal(jagged.from_padded_dense(dense, offsets).to_host(), kept)


@pytest.mark.parametrize("strides", [None, [2, 7, 3]])
@pytest.mark.parametrize("order", [[2, 0, 2, 1], []])
def test_a_keyed_batch_is_permuted_on_its_device(put, gpu, strides, order):
    values = np.arange(OFFSETS[-1])
    batch = jagged.KeyedJagged(list("abc"), put(values), put(LENGTHS), put(values / 2), strides)
    bounds = np.cumsum([0, *(strides or [4, 4, 4])])
    lengths, parts = segments_of(LENGTHS, bounds), segments_of(values, OFFSETS[bounds])
    assert batch.length_per_key == [len(part) for part in parts]
    permuted = pickle.loads(pickle.dumps(batch.permute(order)))
    assert permuted.values.device == gpu
    assert permuted.lengths.to_host().tolist() == [n for key in order for n in lengths[key]]
    assert permuted.values.to_host().tolist() == [x for key in order for x in parts[key]]
    np.testing.assert_array_equal(permuted.weights.to_host(), permuted.values.to_host() / 2)


def test_a_keyed_batch_from_offsets_with_inverse_indices(put):
    inverse = put([[0, 1, 0], [0, 0, 0]])
    batch = jagged.KeyedJagged(
        ["a", "b"], put([5, 6, 7]), None, None, [2, 1], inverse, offsets=put([0, 1, 1, 3])
    )
    assert "'b': [[6, 7]]" in repr(batch)
    chosen = batch.permute(["b", "a"]).select([1])
    assert chosen.inverse_indices.to_host().tolist() == [[0], [1]]
    with pytest.raises(ValueError, match=r"offsets\[0\] is 1"):
        jagged.KeyedJagged(["a"], put([5, 6]), offsets=put([1, 3]))


def test_nothing_at_all(put):
    nothing, zeros = put(np.zeros(0, np.int64)), put([0, 0, 0])
    floats = put(np.zeros(0, np.float32))
    assert jagged.lengths_to_offsets(nothing).to_host().tolist() == [0]
    assert jagged.offsets_to_lengths(zeros[:1]).to_host().tolist() == []
    assert jagged.segment_max(floats, zeros).to_host().tolist() == [0, 0]
    assert jagged.segment_sum(floats, zeros[:1]).to_host().tolist() == []
    assert jagged.to_padded_dense(nothing, zeros, 1, 4).to_host().tolist() == [[4], [4]]
    assert jagged.to_padded_dense(nothing, zeros, 0).to_host().shape == (2, 0)
    assert jagged.index_select(nothing, zeros, [1, 1]).lengths.to_host().tolist() == [0, 0]
    assert jagged.KeyedJagged([], nothing, nothing).length_per_key == []


def test_bad_contents_raise_at_the_next_wait(put):
    values = put(np.ones(4, np.float32))
    jagged.segment_sum(values, put([0, 3, 2]))
    with pytest.raises(ValueError, match=r"offsets\[2\] is 2, less than 3"):
        bevel.gpu.synchronize()
    with pytest.raises(ValueError, match=r"offsets\[0\] is 1, expected 0"):
        jagged.from_padded_dense(values.reshape(2, 2), put([1, 2, 3])).to_host()
    with pytest.raises(ValueError, match=r"lengths\[1\] is -1"):
        jagged.KeyedJagged(["a"], values, put([5, -1]))
    with pytest.raises(OverflowError, match="overflows int64 at position 1"):
        jagged.KeyedJagged(["a"], values, put([2**62, 2**62]))
    with pytest.raises(IndexError, match=r"indices\[0\] is 2"):
        jagged.index_select(values, put([1, 3]), put([2]))
    bevel.gpu.synchronize()


def test_what_cannot_run_there_is_refused(put):
    values, offsets = np.ones(4, np.float32), np.array([0, 4])
    for pair in (put(values), offsets), (values, put(offsets)):
        with pytest.raises(RuntimeError, match="move them to one device"):
            jagged.segment_sum(*pair)
    with pytest.raises(RuntimeError, match="runs only on the CPU"):
        jagged.segment_softmax(put(values), put(offsets))
