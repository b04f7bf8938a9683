"""Under enable(), input on which a stock kernel crashes or is wrong gets an answer or an error."""

import threading

import fbgemm_gpu  # noqa: F401
import pytest
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)
from fbgemm_support import integers as ints
from torch.nn import functional as F
from torchvision.ops import deform_conv2d

import bevel.torch

ops, quantized = torch.ops.fbgemm, torch.ops.quantized
FAR = 10**9
W = torch.tensor([[1.0, 2], [10, 20], [100, 200]])
VALUES = torch.arange(5.0)
MATRIX = torch.ones(2, 2)

BAGS = {
    "sum": (W, {"mode": "sum"}),
    "mean": (W, {"mode": "mean"}),
    "padding": (W, {"mode": "sum", "padding_idx": 0}),
    "max": (W, {"mode": "max"}),
    "float64": (W.double(), {"mode": "sum"}),
    "column-major": (W.T.contiguous().T, {"mode": "sum"}),
    "trained": (W.clone().requires_grad_(), {"mode": "sum"}),
}


def bag(form, ids, offsets, closed=False):
    table, options = BAGS[form]
    return F.embedding_bag(ints(ids), table, ints(offsets), include_last_offset=closed, **options)


def assert_raises_as_stock(call):
    with pytest.raises((RuntimeError, IndexError, ValueError)) as stock:
        call()
    bevel.torch.enable()
    with pytest.raises(stock.type) as ours:
        call()
    assert ours.type is stock.type
    assert str(ours.value).startswith(str(stock.value).splitlines()[0])


@pytest.mark.parametrize("form", BAGS)
@pytest.mark.parametrize(
    ("ids", "offsets"), [([0, 3], [0]), ([1, -1], [0]), ([0, 1], [1]), ([0, 1], [0, 9])]
)
def test_a_bag_raises_torchs_error(form, ids, offsets):
    assert_raises_as_stock(lambda: bag(form, ids, offsets))


@pytest.mark.parametrize("form", ["mean", "padding", "max", "float64"])
def test_a_bad_middle_offset_is_torchs_index_error(form):
    assert_raises_as_stock(lambda: bag(form, [], [0, 2, 0]))


@pytest.mark.parametrize("form", BAGS)
@pytest.mark.parametrize("offsets", [[0, 2, 1, 3], [0, -FAR], [0, FAR, 3]])
def test_offsets_that_do_not_rise_are_refused(form, offsets):
    bevel.torch.enable()
    with pytest.raises((RuntimeError, IndexError), match=r"offsets\[\d\] is"):
        bag(form, [0, 1, 2], offsets)


@pytest.mark.parametrize("form", BAGS)
@pytest.mark.parametrize(
    ("offsets", "closed", "rows"), [([], False, []), ([0], True, []), ([0, 1, 2], True, [1, 1])]
)
def test_ids_in_no_bag_are_left_out_or_refused(form, offsets, closed, rows):
    bevel.torch.enable()
    if form in ("sum", "mean", "padding"):
        assert torch.equal(bag(form, [1, 1, 2], offsets, closed), W[rows])
    else:
        with pytest.raises(RuntimeError, match="of the 3 ids"):
            bag(form, [1, 1, 2], offsets, closed)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("hidden", [False, True], ids=["rows", "object"])
def test_quantized_bags(hidden):
    floats = torch.tensor([[0.0, 85, 170, 255], [255, 170, 85, 0]])
    op, rows = (
        quantized.embedding_bag_byte_rowwise_offsets,
        quantized.embedding_bag_byte_prepack(floats),
    )
    if hidden:
        codes = torch.quantize_per_channel(floats, torch.ones(2), torch.zeros(2), 0, torch.quint8)
        op, rows = quantized.embedding_bag_byte, quantized.embedding_bag_prepack(codes)

    def pool(ids, offsets, mode=0, remap=None):
        return op(rows, ints(ids), ints(offsets), False, mode, remap is not None, None, remap, True)

    assert_raises_as_stock(lambda: pool([0, 2], [0, 2]))
    assert pool([0, 1], [0, 2], mode=1).tolist() == [[127.5] * 4]
    assert pool([0, 1], [0, 2], mode=2).tolist() == [[255, 170, 170, 255]]
    assert pool([0, 1, 1], [0, 2], mode=1).tolist() == [[127.5] * 4]
    with pytest.raises(RuntimeError, match="remap"):
        pool([0], [0, 1], remap=ints([[FAR, 0]]))


def bucketize(lengths, ids=(1, 2), sizes=(5,), shards=2, **options):
    return ops.block_bucketize_sparse_features(
        ints(lengths), ints(ids), False, False, ints(sizes), shards, **options
    )


def float8_lookup(ids, offsets, *weights):
    specs = [("", 4, 16, SparseType.FP8, EmbeddingLocation.HOST)] * 2
    module = IntNBitTableBatchedEmbeddingBagsCodegen(
        specs, device="cpu", bounds_check_mode=BoundsCheckMode.NONE
    )
    module.initialize_weights()
    return module(ints(ids), ints(offsets), *weights)


def reorder(starts, order):
    return ops.permute_pooled_embs(VALUES[None], *[ints(starts).long(), ints(order).long()] * 2)


def move(row, *reverse):
    op = ops.permute_multi_embedding_function if reverse else ops.permute_multi_embedding
    return op([VALUES[None]], ints([row]), ints([5]), ints([5]), [5], *reverse)


def check_bounds(rows, offsets, warning, *more):
    rows, warning = ints(rows).long(), ints(warning).long()
    return ops.bounds_check_indices(rows, ints([9]), ints(offsets), 1, warning, *more)


def convolve(offset, stride):
    image, kernel = torch.ones(1, 1, 2, 2), torch.ones(1, 1, 3, 3)
    return deform_conv2d(image, torch.full((1, 18, 1, 1), offset), kernel, stride=stride)


def freed(tensor):
    tail = torch.cat([tensor, tensor])[len(tensor) :]
    tail.untyped_storage().resize_(0)
    return tail


HUGE_ROW = torch.tensor([[-7e4, 0, 1, 2]])
REFUSALS = {
    "overflows int32": [
        lambda: ops.asynchronous_complete_cumsum(ints([2**31 - 1, 1])),
        lambda: ops.asynchronous_complete_cumsum(ints([[1, 1], [2**31 - 1, 1]])),
        lambda: ops.segment_sum_csr(1, ints([0, 2]), ints([2**31 - 1, 1])),
    ],
    f"is -?{FAR}, expected": [
        lambda: ops.segment_sum_csr(1, ints([0, FAR]), VALUES.half()),
        lambda: ops.segment_sum_csr(1, ints([[0, FAR]]), VALUES),
        lambda: ops.offsets_range(ints([1, FAR]), 4),
        lambda: ops.permute_1D_sparse_data(ints([FAR]), ints([5]), VALUES.cfloat()),
        lambda: ops.permute_2D_sparse_data(ints([FAR]), ints([[5]]), VALUES[:, None]),
        lambda: ops.jagged_to_padded_dense(
            VALUES[:, None, None], [ints([0, 1]), ints([0, FAR])], [1, 9]
        ),
        lambda: ops.jagged_to_padded_dense(VALUES[:, None, None], [ints([FAR, FAR + 2])], [2]),
        lambda: ops.dense_to_jagged(torch.ones(1, 4, 1), [ints([-FAR, 2])]),
        lambda: ops.jagged_dense_elementwise_mul(MATRIX, [ints([-FAR, 2])], MATRIX[None]),
        lambda: ops.jagged_dense_elementwise_mul_backward(
            MATRIX, [ints([FAR, FAR + 2])], MATRIX[None], MATRIX
        ),
        lambda: ops.jagged_dense_bmm(MATRIX, ints([0, FAR]), MATRIX[None], FAR),
        lambda: ops.jagged_jagged_bmm(MATRIX, MATRIX, ints([0, FAR]), FAR),
        lambda: ops.jagged_softmax(MATRIX, ints([0, FAR]), FAR),
        lambda: float8_lookup([0, 0], [0, FAR, 2]),
        lambda: reorder([0, 2, 5], [FAR]),
        lambda: reorder([0, FAR, 5], [1, 0]),
        lambda: check_bounds([3], [0, 1], [0], None, ints([0, FAR]), FAR),
    ],
    "do not start at 0": [
        lambda: ops.offsets_range(ints([1, 2]), 4),
        lambda: ops.offsets_range(ints([]), 4),
    ],
    "weights": [
        lambda: ops.permute_2D_sparse_data(ints([0]), ints([[2, 2]]), VALUES, VALUES[:1]),
        lambda: ops.permute_1D_sparse_data(ints([1, 0]), ints([2, 3]), VALUES, torch.ones(5, 2)),
        lambda: float8_lookup([0, 0], [0, 1, 2], torch.ones(1)),
    ],
    "permuted_lengths_sum": [
        lambda: ops.permute_2D_sparse_data(ints([0]), ints([[2, 2]]), VALUES, None, 1)
    ],
    "block_bucketize_pos": [
        lambda: bucketize([2], block_bucketize_pos=[ints([2, 5, 9])]),
        lambda: bucketize([2], block_bucketize_pos=[ints([])]),
    ],
    "feature": [
        lambda: bucketize([2], keep_orig_idx_per_feature=ints([]).bool()),
        lambda: bucketize([1, 1, 0], sizes=[5, 5]),
        lambda: float8_lookup([0, 0, 0], [0, 1, 2, 3]),
    ],
    "columns": [
        lambda: move([0, 0, 0, FAR, 5, 0]),
        lambda: move([0, FAR, 0, 0, 5, 0]),
        lambda: move([0, 0, FAR, 0, 2, 0]),
        lambda: move([0, 0, 0, FAR, 5, 0], True),
        lambda: move([0, 0]),
    ],
    "is empty": [
        lambda: ops.jagged_to_padded_dense(VALUES, [], []),
        lambda: check_bounds([], [0, 1], [0]),
        lambda: check_bounds([3], [], [0]),
        lambda: check_bounds([3], [0, 1], []),
    ],
    "too large": [
        lambda: ops.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(HUGE_ROW, 4),
        lambda: quantized.embedding_bag_4bit_prepack(HUGE_ROW),
    ],
    "bit_rate": [lambda: ops.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(torch.ones(1, 4), 0)],
    "flatten": [lambda: torch.embedding_bag(W, ints([[0, 1], [1, 2]]), ints([0, 2]), False, 2)],
    "no storage": [
        lambda: F.embedding_bag(ints([0]), freed(W), ints([0]), mode="sum"),
        lambda: F.embedding_bag(freed(ints([0])), W, ints([0]), mode="max"),
        lambda: ops.jagged_to_padded_dense(VALUES, [freed(ints([0, 5]))], [2]),
    ],
    "NaN": [lambda: convolve(torch.nan, 2)],
    "strides": [lambda: convolve(0.0, 0)],
}


@pytest.mark.parametrize(
    ("words", "call"), [(words, call) for words, calls in REFUSALS.items() for call in calls]
)
def test_what_a_stock_kernel_cannot_take_is_refused(words, call):
    bevel.torch.enable()
    with pytest.raises(RuntimeError, match=words):
        call()


@pytest.mark.parametrize(
    "call",
    [
        lambda: ops.dense_to_jagged(torch.ones(1, 4, 1), [ints([0, 2])], -1),
        lambda: ops.segment_sum_csr(1, ints([0, 2]), VALUES.byte()),
        lambda: bucketize([2], total_num_blocks=ints([3])),
        lambda: bucketize([3]),
    ],
    ids=["ValueError", "NotImplementedError", "blocks", "lengths"],
)
def test_an_operator_raises_fbgemms_error(call):
    assert_raises_as_stock(call)


def test_room_after_the_permuted_values_is_zeroed():
    bevel.torch.enable()
    _, *parts = ops.permute_1D_sparse_data(ints([1, 0]), ints([2, 3]), VALUES, -VALUES, 7)
    assert [part.abs().tolist() for part in parts] == [[2, 3, 4, 0, 1, 0, 0]] * 2


@pytest.mark.parametrize(
    "pack",
    [
        lambda row: ops.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(row, 4),
        lambda row: quantized.embedding_bag_4bit_prepack(row),
    ],
    ids=["FBGEMM", "torch"],
)
def test_a_row_that_is_not_finite_quantizes_as_before(pack):
    row = torch.tensor([[torch.inf, 0, 1, 2]])
    expected = pack(row)
    bevel.torch.enable()
    assert torch.equal(pack(row), expected)


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_a_loader_may_refill_its_offsets_during_a_call(mode):
    bags, count = 5000, 50_000
    even, skewed = torch.arange(bags + 1) * 10, torch.tensor([0] * bags + [count])
    ids, offsets, done = torch.zeros(count, dtype=torch.int64), even.clone(), threading.Event()

    def refill():
        while not done.is_set():
            offsets.copy_(skewed).copy_(even)

    def call():
        return F.embedding_bag(ids, W, offsets, mode=mode, include_last_offset=True)

    bevel.torch.enable()
    (loader := threading.Thread(target=refill)).start()
    try:
        for _ in range(100):
            try:
                assert call().shape == (bags, 2)
            except RuntimeError as error:
                assert "offsets[" in str(error)  # noqa: PT017
    finally:
        done.set()
        loader.join()
    assert torch.equal(call(), (W[0] * (10 if mode == "sum" else 1)).expand(bags, 2))
