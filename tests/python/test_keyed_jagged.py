import copy
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from torchrec import KeyedJaggedTensor

from bevel import jagged
from bevel.jagged import KeyedJagged


@st.composite
def torchrec_batches(draw):
    torch.manual_seed(draw(st.integers(0, 999)))
    keys = [f"f{i}" for i in range(draw(st.integers(1, 6)))]
    variable, ranks = draw(st.booleans()), draw(st.integers(1, 3))
    strides = torch.randint(0, 4, (len(keys), ranks)) if variable else None
    segments = int(strides.sum()) if variable else len(keys) * draw(st.integers(1, 5))
    lengths = torch.randint(
        0, 5, (segments,), dtype=draw(st.sampled_from([torch.int32, torch.int64]))
    )
    total = int(lengths.sum())
    return KeyedJaggedTensor(
        keys,
        torch.randint(99, (total,)),
        torch.rand(total) if draw(st.booleans()) else None,
        lengths,
        stride_per_key_per_rank=strides.tolist() if variable else None,
    )


def assert_matches(ours, theirs):
    assert ours.keys == theirs.keys()
    assert ours.length_per_key == theirs.length_per_key()
    assert ours.offset_per_key == theirs.offset_per_key()
    assert ours.stride_per_key == theirs.stride_per_key()
    for name in ("values", "lengths", "offsets"):
        assert_array_equal(getattr(ours, name), getattr(theirs, name)())
    assert_array_equal(ours.weights, theirs.weights_or_none())
    if ours.variable_stride:
        assert ours.stride_per_key_per_rank == theirs.stride_per_key_per_rank()


@given(torchrec_batches(), st.data())
def test_every_operation_matches_torchrec(theirs, data):
    ours, count = KeyedJagged.from_torchrec(theirs), len(theirs.keys())
    assert_matches(ours, theirs)
    assert ours.stride == theirs.stride()
    assert_matches(ours, ours.to_torchrec())
    assert ours.to_torchrec().values().data_ptr() == theirs.values().data_ptr()
    assert ours.to_torchrec().lengths().data_ptr() == theirs.lengths().data_ptr()
    for key in ours:
        assert torch.equal(ours[key].values, theirs[key].values())
        assert torch.equal(ours[key].lengths, theirs[key].lengths())

    order = data.draw(st.lists(st.integers(0, count - 1), min_size=1, max_size=8))
    assert_matches(ours.permute(order), theirs.permute(order))
    assert_matches(ours.permute([ours.keys[i] for i in order]), theirs.permute(order))
    if count > 1:
        cut = data.draw(st.integers(1, count - 1))
        parts = ours.split([cut, count - cut])
        for mine, other in zip(parts, theirs.split([cut, count - cut]), strict=True):
            assert_matches(mine, other)
        assert_matches(KeyedJagged.concat(parts), theirs)


FEATURES = {"a": [[1, 2], [], [3]], "b": [[], [4], [5, 6, 7]]}


def as_lists(batch):
    return {
        key: [
            part.tolist()
            for part in np.split(batch[key].values, np.cumsum(batch[key].lengths))[:-1]
        ]
        for key in batch
    }


def test_from_lists_select_and_repr():
    weights = {key: [[v / 2 for v in ids] for ids in lists] for key, lists in FEATURES.items()}
    batch = KeyedJagged.from_lists(FEATURES, weights)
    assert as_lists(batch) == FEATURES
    chosen = batch.select([2, 0, 2])
    assert as_lists(chosen) == {
        key: [lists[i] for i in (2, 0, 2)] for key, lists in FEATURES.items()
    }
    assert_array_equal(chosen.weights, chosen.values / 2)
    assert np.shares_memory(batch.to_torchrec().values().numpy(), batch.values)
    assert repr(batch) == (
        "KeyedJagged({\n    'a': [[1, 2], [], [3]],\n    'b': [[], [4], [5, 6, 7]],\n"
        "}, stride=3, dtype=int64, weighted)"
    )
    large = KeyedJagged(list("abcdefghij"), np.zeros(10**6, int), np.full(10**4, 100))
    assert len(repr(large)) < 1500
    by_offsets = KeyedJagged(batch.keys, batch.values, offsets=batch.offsets)
    assert as_lists(by_offsets) == FEATURES


def test_permute_moves_lengths_and_values():
    """torchrec#2957"""
    moved = KeyedJagged(["a", "b"], [1, 2, 3, 4], [[1, 1], [2, 0]]).permute([1, 0])
    assert (moved.lengths.tolist(), moved.values.tolist()) == ([2, 0, 1, 1], [3, 4, 1, 2])


def test_inverse_indices_follow_their_keys():
    inverse = np.array([[0, 1, 0], [0, 0, 0]])
    batch = KeyedJagged(
        ["a", "b"], np.arange(6), [1, 2, 3], None, [2, 1], (["b", "a"], inverse[::-1])
    )
    assert (batch.length_per_key, batch.stride, batch.to_torchrec().stride()) == ([3, 3], 3, 3)
    assert_array_equal(batch.permute([1, 0]).inverse_indices, inverse[::-1])
    assert_array_equal(batch.select([1, 1]).inverse_indices, inverse[:, [1, 1]])
    for twin in (
        KeyedJagged.concat(batch.split([1, 0, 1])),
        KeyedJagged.from_torchrec(batch.to_torchrec()),
        pickle.loads(pickle.dumps(batch)),
        copy.deepcopy(batch),
    ):
        assert_array_equal(twin.inverse_indices, inverse)
        assert repr(twin) == repr(batch)


def test_empty_batches_keys_and_segments():
    nothing = KeyedJagged([], [], [])
    assert (nothing.length_per_key, nothing.offset_per_key, nothing.stride) == ([], [0], 0)
    assert len(nothing.permute([])) == len(KeyedJagged.from_lists({})) == 0
    no_samples = KeyedJagged.from_lists(FEATURES).select([])
    assert (no_samples.length_per_key, no_samples.offsets.tolist()) == ([0, 0], [0])
    assert no_samples.permute([1]).keys == ["b"]
    assert as_lists(KeyedJagged.from_lists({"a": [[], []], "b": []})) == {"a": [[], []], "b": []}


@pytest.mark.parametrize(
    "make",
    [
        lambda lists: pa.array(lists, pa.list_(pa.int32())),
        lambda lists: pa.array([part or None for part in lists], pa.large_list(pa.int64())),
        lambda lists: pa.array([[9], *lists, [9]]).slice(1, len(lists)),
        lambda lists: pa.chunked_array([lists[:1], lists[1:]], pa.list_(pa.uint64())),
        lambda lists: pa.array(lists, pa.list_view(pa.int64())),
    ],
)
def test_arrow_arrays_as_people_have_them(make):
    columns = {key: make(lists) for key, lists in FEATURES.items()}
    for source in (columns, pa.table(columns)):
        assert as_lists(KeyedJagged.from_arrow(source).permute([0, 1])) == FEATURES


def test_the_type_from_arrow_follows_the_schema():
    columns = {
        "a": pa.array([[]], pa.list_(pa.int64())),
        "b": pa.array([[1]], pa.list_(pa.int32())),
    }
    assert KeyedJagged.from_arrow(columns).values.dtype == np.int64
    assert KeyedJagged.from_arrow(columns | {"a": pa.array([[]])}).values.dtype == np.int32


def test_torchrec_keeps_the_samples_of_inverse_indices():
    assert (
        KeyedJagged(["a"], [1, 2], [1, 1], inverse_indices=[[0, 1, 1]]).to_torchrec().stride() == 3
    )


def test_bad_arguments_are_named():
    ids, batch = np.arange(3), KeyedJagged.from_lists(FEATURES)
    for call, error, words in [
        (lambda: KeyedJagged(["a"], ids, [1, 1]), ValueError, "add up to 2, but values"),
        (lambda: KeyedJagged(["a"], ids, [3], np.ones(2)), ValueError, "but weights"),
        (lambda: KeyedJagged(["a"], ids, [4, -1]), ValueError, r"lengths\[1\] is -1"),
        (lambda: KeyedJagged(["a", "b"], ids, [1, 1, 1]), ValueError, "cannot share equally"),
        (
            lambda: KeyedJagged(["a"], ids, [3], None, [2]),
            ValueError,
            "adds up to 2, but lengths has 1",
        ),
        (lambda: KeyedJagged(["a"], ids, [3], None, [1, 0]), ValueError, "has 2 entries"),
        (
            lambda: KeyedJagged(["a", "b"], ids, [3], None, [2, -1]),
            ValueError,
            r"stride_per_key\[1\]",
        ),
        (lambda: KeyedJagged(["a"], ids, [3], None, [[2, -1]]), ValueError, r"stride_per_key\[0\]"),
        (lambda: KeyedJagged(["a"], ids, [3], None, [1], [[0, 1]]), IndexError, r"\[0\]\[1\] is 1"),
        (lambda: KeyedJagged(["a"], ids, offsets=[1, 4]), ValueError, r"offsets\[0\] is 1"),
        (lambda: KeyedJagged("ab", ids, [1, 2]), TypeError, "keys is the string"),
        (lambda: KeyedJagged(["a"], ids), TypeError, "either lengths or offsets"),
        (lambda: batch["c"], KeyError, "c"),
        (lambda: batch.permute([0, 0])["a"], ValueError, "several keys"),
        (lambda: batch.permute([0, 2]), IndexError, r"indices\[1\] is 2"),
        (lambda: batch.permute("ba"), TypeError, "a string or a mask"),
        (lambda: batch.permute(np.array([True, False])), TypeError, "a string or a mask"),
        (
            lambda: KeyedJagged.from_lists({"a": [[1]]}, {"a": [[None]]}),
            TypeError,
            "value 0 is None",
        ),
        (lambda: batch.select([3]), IndexError, r"indices\[0\] is 3"),
        (lambda: batch.split([1]), ValueError, "add up to 2 keys"),
        (lambda: KeyedJagged.concat([batch, batch.select([0])]), ValueError, "stride is 3"),
        (lambda: KeyedJagged.from_lists({"a": [[1.5]]}), ValueError, "'a' is not a list of lists"),
        (lambda: KeyedJagged.from_lists({"a": [1]}), TypeError, "'a' is not a list of lists"),
        (lambda: KeyedJagged.from_lists({"a": [[1]]}, {"a": [[]]}), ValueError, "weights of 'a'"),
        (
            lambda: KeyedJagged.from_arrow({"a": pa.array([[1, None]])}),
            ValueError,
            "null at position 1",
        ),
        (lambda: KeyedJagged.from_arrow({"a": pa.array([1])}), TypeError, "'a' has type int64"),
        (
            lambda: KeyedJagged.from_arrow({"a": pa.array([[1]]), "b": pa.array([[0.5]])}),
            TypeError,
            "cannot join",
        ),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_real_purchase_histories(data):
    table = pyarrow.csv.read_csv(data / "completejourney/transactions_sample.csv.gz")
    columns = ["product_id", "store_id", "sales_value"]
    wanted = [(name, "list") for name in columns] + [("sales_value", how) for how in ("sum", "max")]
    households = table.group_by("household_id", use_threads=False).aggregate(wanted)
    batch = KeyedJagged.from_arrow(households.select(["product_id_list", "store_id_list"]))
    assert (batch.stride, batch.length_per_key) == (2377, [75_000, 75_000])
    assert_matches(batch.permute([1, 0]), batch.to_torchrec().permute([1, 0]))

    sales = KeyedJagged.from_arrow(households.select(["sales_value_list"]))
    assert_allclose(jagged.segment_sum(sales.values, sales.offsets), households["sales_value_sum"])
    assert_array_equal(
        jagged.segment_max(sales.values, sales.offsets), households["sales_value_max"]
    )

    lengths, blocks = batch.lengths.astype(np.int64), np.array([5_000_000, 10_000])
    ours = jagged.block_bucketize(batch.values, lengths.reshape(2, -1), blocks, 4, inverse=True)
    theirs = torch.ops.fbgemm.block_bucketize_sparse_features(
        torch.tensor(lengths), torch.tensor(batch.values), False, True, torch.tensor(blocks), 4
    )
    for mine, other in [
        (ours.lengths.ravel(), theirs[0]),
        (ours.values, theirs[1]),
        (ours.inverse, theirs[4]),
    ]:
        assert_array_equal(mine, other)
