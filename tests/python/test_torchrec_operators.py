"""Each FBGEMM operator that bevel.torch.enable() serves, against FBGEMM's own kernel."""

import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import (
    BoundsCheckMode,
    EmbeddingLocation,
    PoolingMode,
)
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)
from fbgemm_support import LOOKUP, assert_identical, compare, integers, offsets_of, take_counts

import bevel.torch

ops = torch.ops.fbgemm
INDEX_TYPES = [torch.int32, torch.int64]
ROW_TYPES = [SparseType.FP32, SparseType.FP16, SparseType.INT8, SparseType.INT4, SparseType.INT2]
ROWS = 50


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["boxed", "stable"])
def interface(request, monkeypatch):
    """Each way from torch to a kernel. Any other torch than the tested one takes the second."""
    assert bevel._native.served_can_be_boxed("fbgemm::offsets_range"), "check boxed.c's layouts"
    if request.param == "stable":
        monkeypatch.setattr(bevel._native, "served_can_be_boxed", lambda operator: False)


def served(name, *args, **options):
    assert compare(lambda: getattr(ops, name)(*args, **options)) == {name}


def falls_back(name, *args, check=assert_identical, **options):
    assert not compare(lambda: getattr(ops, name)(*args, **options), [name], check)


def tables(types, dims, rows=ROWS, **options):
    specs = [
        ("", rows, dim, kind, EmbeddingLocation.HOST) for kind, dim in zip(types, dims, strict=True)
    ]
    options.setdefault("output_dtype", SparseType.FP32)
    module = IntNBitTableBatchedEmbeddingBagsCodegen(specs, device="cpu", **options)
    module.initialize_weights()
    for kind, dim, (codes, scales) in zip(
        types, dims, module.split_embedding_weights(), strict=True
    ):
        if scales is not None:
            codes.random_(256)
            scales.copy_(torch.randn(len(scales), 2).half().view(torch.uint8))
        elif kind == SparseType.FP8:
            codes.random_(100)
        else:
            codes.copy_(torch.randn(len(codes), dim).to(kind.as_dtype()).view(torch.uint8))
    return module


def bags(count, dtype=torch.int32, least=-1, longest=8):
    offsets = offsets_of(torch.randint(longest, (count,), dtype=dtype))
    return torch.randint(least, ROWS, (offsets[-1],), dtype=dtype), offsets


@pytest.mark.parametrize("output", [SparseType.FP32, SparseType.FP16, SparseType.BF16])
@pytest.mark.parametrize("pooling", [PoolingMode.SUM, PoolingMode.MEAN, PoolingMode.NONE])
@pytest.mark.parametrize("alignment", [1, 16])
def test_the_lookup_has_fbgemms_bits(output, pooling, alignment):
    features = [0, 1, 1, 2, 3, 4, 4]
    module = tables(
        ROW_TYPES,
        [48] * 5 if pooling == PoolingMode.NONE else [4, 136, 128, 24, 80],
        feature_table_map=features,
        output_dtype=output,
        pooling_mode=pooling,
        row_alignment=alignment,
    )
    for samples, dtype in [(0, torch.int32), (1, torch.int64), (300, torch.int32)]:
        ids, offsets = bags(samples * len(features), dtype)
        for weights in None, torch.randn(len(ids)):
            assert compare(partial(module, ids, offsets, weights)) == {
                LOOKUP,
                "bounds_check_indices",
            }


@pytest.mark.parametrize("as_array", [True, False])
def test_ids_that_a_remapping_prunes(as_array):
    remap = torch.full((ROWS,), -1, dtype=torch.int32)
    remap[torch.randperm(ROWS)[:20]] = torch.arange(20, dtype=torch.int32)
    module = tables(
        [SparseType.INT8, SparseType.INT4],
        [16, 32],
        rows=20,
        index_remapping=[remap, remap.flip(0)],
        use_array_for_index_remapping=as_array,
        pooling_mode=PoolingMode.MEAN,
    )
    assert LOOKUP in compare(partial(module, *bags(80, least=0)))


def test_a_long_bag_is_within_rounding():
    ids, offsets = bags(3, longest=5000)
    assert offsets.diff().max() > 1024
    module = tables([SparseType.FP32], [8], pooling_mode=PoolingMode.MEAN)
    check = partial(torch.testing.assert_close, rtol=0, atol=1e-6)
    assert LOOKUP in compare(partial(module, ids, offsets), check=check)


@pytest.mark.parametrize("features", [[0, 2, 1], [2, 1, 0], [1, 0, 2, 0]])
def test_a_table_ends_where_the_next_starts_in_any_order_of_features(features):
    module = tables(
        [SparseType.FP32] * 3,
        [32] * 3,
        feature_table_map=features,
        bounds_check_mode=BoundsCheckMode.NONE,
    )
    last = torch.full((len(features),), ROWS - 1, dtype=torch.int32)
    offsets = offsets_of(torch.ones_like(last))
    assert compare(partial(module, last, offsets)) == {LOOKUP}
    for one_more in torch.eye(len(features), dtype=torch.int32):
        with pytest.raises(RuntimeError, match=f"is {ROWS}, but the table has {ROWS}"):
            module(last + one_more, offsets)


def test_lookups_that_are_left_to_fbgemm():
    ids, offsets = bags(5, least=0)
    unchecked = partial(tables, dims=[16], bounds_check_mode=BoundsCheckMode.NONE)
    codes = {"output_dtype": SparseType.INT8, "pooling_mode": PoolingMode.NONE}
    for call in [
        partial(unchecked([SparseType.FP8]), ids, offsets),
        partial(unchecked([SparseType.INT8], **codes), ids, offsets),
        partial(unchecked([SparseType.INT8]), ids.repeat(2), offsets),
    ]:
        assert not compare(call, [LOOKUP])


@pytest.mark.parametrize("mode", [BoundsCheckMode.WARNING, BoundsCheckMode.IGNORE])
def test_bad_ids_are_repaired_and_counted_as_before(mode):
    module = tables([SparseType.INT8], [16], bounds_check_mode=mode)

    def run(*ids):
        ids = integers(ids)
        return module(ids, integers([0, 1, 3])), ids, module.bounds_check_warning.clone()

    assert compare(partial(run, 3, ROWS, -2), ["bounds_check_indices"]) == {LOOKUP}
    module.bounds_check_warning.fill_(7)
    assert run(3, 4, -1)[2] == (0 if mode == BoundsCheckMode.WARNING else 7)
    assert take_counts() == [{LOOKUP, "bounds_check_indices"}, set()]


def test_bounds_of_a_variable_batch():
    def check(*ids):
        ids, warnings = integers(ids), integers([0], torch.int64)
        rows, offsets = integers([5, 9], torch.int64), integers([0, 1, 1, 2, 4])
        ops.bounds_check_indices(rows, ids, offsets, 1, warnings, None, integers([0, 3, 4]), 3)
        return ids, warnings

    assert compare(partial(check, 0, 4, 8, 8)) == {"bounds_check_indices"}
    assert not compare(partial(check, 0, 5, 8, 8), ["bounds_check_indices"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("bits", [8, 4, 2])
def test_the_quantizer(dtype, bits):
    rows = torch.cat([torch.randn(500, 40), torch.full((1, 40), 0.1), torch.zeros(1, 40)])
    served("FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf", rows.to(dtype), bits)


@pytest.mark.parametrize("dtype", INDEX_TYPES)
@pytest.mark.parametrize("count", [0, 1, 90, 40_000])
def test_sums_and_positions(dtype, count):
    lengths = torch.randint(4, (count,), dtype=dtype)
    offsets = offsets_of(lengths)
    total = int(offsets[-1])
    served("asynchronous_complete_cumsum", lengths)
    served("asynchronous_complete_cumsum", lengths[::3])
    served("offsets_range", offsets[:-1], total)
    served("segment_sum_csr", 2, offsets, torch.randint(9, (total * 2 + 1,), dtype=dtype))
    for batch, kind in (1, dtype), (3, torch.float32):  # whole numbers, which no order rounds
        served("segment_sum_csr", batch, offsets, torch.randint(-9, 9, (total * batch,)).to(kind))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("shape", [(3, 40), (1, 0), (0, 2)])
def test_sums_of_matrices_and_inverse_permutations(dtype, shape):
    lengths = torch.randint(9, shape, dtype=dtype)
    for name in "asynchronous_complete_cumsum", "asynchronous_batched_complete_cumsum":
        served(name, lengths)
        served(name, lengths.T.contiguous().T)
    served("invert_permute", torch.randperm(lengths.numel(), dtype=dtype))
    for order, words in ([0, 2], r"permute\[1\] is 2"), ([1, 1], "repeats"):
        with pytest.raises(RuntimeError, match=words):
            ops.invert_permute(integers(order, dtype))


def test_a_short_sum_that_wraps_to_a_small_number_is_refused():
    bevel.torch.enable()
    with pytest.raises(RuntimeError, match="overflows int32"):
        ops.segment_sum_csr(1, integers([0, 4096]), integers([1 << 20] * 4096))


@pytest.mark.parametrize("dtype", INDEX_TYPES)
@pytest.mark.parametrize("odd", [-1, 1 << 24])
@pytest.mark.parametrize("at", [0, 1, 18])
def test_short_sums_of_negative_and_large_values(dtype, odd, at):
    """In each half of a pair, and after the last vector."""
    values = torch.randint(9, (256,), dtype=dtype)
    values[at] = odd
    values[at + 2 :: 2] = abs(odd) // 2
    served("segment_sum_csr", 1, integers([0, 19, 19, 256]), values)


def test_sums_that_are_left_to_fbgemm():
    for lengths in [[1, 2], [3, -4]], [1, -2]:
        falls_back("asynchronous_complete_cumsum", integers(lengths))
    falls_back("segment_sum_csr", 1, integers([0, 3]), torch.tensor([2048, 1, 1.0]).half())


@pytest.mark.parametrize("dtype", INDEX_TYPES)
@pytest.mark.parametrize("order", [[], [2, 0, 1], [1, 1, 2, 1]])
@pytest.mark.parametrize("samples", [0, 1, 5, 700])
def test_permutes(dtype, order, samples):
    lengths, order = torch.randint(5, (3, samples), dtype=dtype), integers(order)
    values, total = torch.randint(99, (lengths.sum(),)), int(lengths[order].sum())
    for weights, hint in (None, None), (torch.randn(len(values)), total):
        served("permute_2D_sparse_data", order, lengths, values, weights, hint)
        served("permute_1D_sparse_data", order, lengths.sum(1).to(dtype), values, weights, hint)
        if samples:
            flat = lengths.flatten()
            served("permute_2D_sparse_data_input1D", order, flat, values, samples, weights, hint)


@pytest.mark.parametrize("count", [9, 900])
def test_a_permutes_promised_size_may_be_wrong(count):
    order, lengths = torch.randperm(count).int(), torch.randint(1, 5, (count,))
    values = torch.randint(1, 99, (lengths.sum(),))
    permute = partial(ops.permute_1D_sparse_data, order, lengths, values, values.float())
    expected = permute()
    bevel.torch.enable()
    padded = [torch.nn.functional.pad(x, (0, 3)) for x in expected[1:]]
    assert_identical(permute(len(values) + 3), (expected[0], *padded))
    for too_few in len(values) - 1, -1:
        with pytest.raises(RuntimeError, match="permuted_lengths_sum is less"):
            permute(too_few)


def test_values_past_the_lengths_are_left_to_fbgemm():
    falls_back("permute_2D_sparse_data", integers([1, 0]), integers([[1], [2]]), torch.arange(5))


BUCKET_RULES = {
    "even": {},
    "unchanged ids": {"keep_orig_idx": True},
    "several blocks": {"total_num_blocks": [3, 6, 12]},
    "uneven": {"block_bucketize_pos": [[0, 4, 4, 30], [0, 1, 9, 10], [0, 20, 25]]},
    "uneven blocks": {
        "block_bucketize_pos": [[0, 8, 20, 30], [0, 0, 9, 12], [0, 20, 25, 60]],
        "total_num_blocks": [6, 6, 12],
    },
    "variable batch": {"batch_size_per_feature": [599, 0, 1201], "max_B": 1201},
}


@pytest.mark.parametrize("dtype", INDEX_TYPES)
@pytest.mark.parametrize("rule", BUCKET_RULES)
def test_bucketize(dtype, rule):
    options = {
        name: [integers(row, dtype) for row in value]
        if name == "block_bucketize_pos"
        else integers(value, dtype)
        if isinstance(value, list)
        else value
        for name, value in BUCKET_RULES[rule].items()
    }
    lengths = torch.randint(9, (1800,), dtype=dtype)
    lengths[7] = 5000
    ids = torch.randint(-5, 70, (lengths.sum(),), dtype=dtype)
    for sizes, extras in itertools.product([[10, 1, 7], [0, 4, 0]], [False, True]):
        weights = torch.randn(len(ids)) if extras else None
        arguments = lengths, ids, extras, extras, integers(sizes, dtype), 3, weights
        served("block_bucketize_sparse_features", *arguments, **options)
        for mapping in {False, extras}:  # FBGEMM fills it only for a sequence
            name = "block_bucketize_sparse_features_inference"
            served(name, *arguments, return_bucket_mapping=mapping, **options)


@pytest.mark.parametrize("dtype", INDEX_TYPES)
@pytest.mark.parametrize("samples", [1, 7])
def test_bucketize_one_request(dtype, samples):
    """With every id in a block, and then with one that is past them."""
    lengths, sizes = torch.randint(1, 9, (3 * samples,), dtype=dtype), integers([10, 8, 30], dtype)
    ids = torch.randint(24, (lengths.sum(),), dtype=dtype)
    for last, extras, keeps in itertools.product([89, 90], [False, True], [False, True]):
        ids[-1] = last
        weights = torch.randn(len(ids)) if extras else None
        arguments = lengths, ids, extras, extras, sizes, 3, weights
        served("block_bucketize_sparse_features", *arguments, keep_orig_idx=keeps)
        served(
            "block_bucketize_sparse_features_inference", *arguments, return_bucket_mapping=extras
        )


def test_bucketize_an_empty_batch_and_what_is_left_to_fbgemm(interface):
    name, settings = "block_bucketize_sparse_features", (True, True, integers([5]), 2)
    served(name, integers([]), integers([]), *settings)
    batch = integers([2]), integers([7, 3])
    falls_back(name, *batch, *settings, keep_orig_idx_per_feature=torch.tensor([True]))
    falls_back(name, *batch, *settings, block_bucketize_pos=[integers([2, 5, 9])])
    far = integers([1]), integers([2**31 - 2]), False, False, integers([2**30])
    served(name, *far, 3)
    falls_back(name, *far, 5)
    falls_back(name, *far, 1, total_num_blocks=integers([5]))


@pytest.mark.parametrize("dtype", [*INDEX_TYPES, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [(), (1,), (5,)])
def test_padding(dtype, width):
    cases = [([3, 0, 9, 1], 4, padding) for padding in (-1.7, 0)]
    for lengths, limit, padding in *cases, ([2], 0, 0), ([0, 0], 2, 3), ([], 2, 0):
        offsets = [offsets_of(integers(lengths))]
        values = torch.randint(99, (sum(lengths), *width)).to(dtype)
        served("jagged_to_padded_dense_forward", values, offsets, [limit], padding)
    for total in None, 13:
        dense = torch.randint(99, (4, 4, *(width or [2]))).to(dtype)
        served("dense_to_jagged_forward", dense, [integers([0, 3, 3, 12, 13])], total)


NESTED = [integers([0, 2, 2, 5]), integers([0, 1, 3, 3, 4, 7]), integers([0, 2, 3, 3, 7, 8, 8, 9])]


@pytest.mark.parametrize("levels", [2, 3])
def test_nested_padding(levels):
    offsets, rows = NESTED[:levels], int(NESTED[levels - 1][-1])
    for lengths in [3, 3, 4], [2, 2, 2]:
        for width in [], [3]:
            values = torch.randn(rows, *width)
            served("jagged_to_padded_dense_forward", values, offsets, lengths[:levels], -2)
            dense = torch.randn(3, *lengths[:levels], *width)
            served("jagged_to_padded_dense_backward", dense, offsets, rows)
        served("dense_to_jagged_forward", dense, offsets)


def test_nested_padding_that_is_mostly_cut_is_left_to_fbgemm():
    offsets = [integers([0, 1000]), torch.arange(1001, dtype=torch.int32)]
    falls_back("jagged_to_padded_dense_forward", torch.randn(1000), offsets, [1, 50])


def with_gradients(function, *inputs):
    def call():
        leaves = [x.clone().requires_grad_() for x in inputs]
        outputs = function(*leaves)
        loss = sum((y * torch.arange(y.numel()).view(y.shape)).sum() for y in outputs)
        return outputs, torch.autograd.grad(loss, leaves)

    return call


def test_gradients(interface):
    offsets, lengths, order = integers([0, 3, 3, 9]), integers([[3], [0], [6]]), integers([2, 0, 1])
    forward, backward = "jagged_to_padded_dense_forward", "jagged_to_padded_dense_backward"
    for values in torch.randn(9), torch.randn(9, 2):
        pad = with_gradients(lambda x: [ops.jagged_to_padded_dense(x, [offsets], [4])], values)
        assert compare(pad) == {forward, backward}
    unpad = with_gradients(lambda x: [ops.dense_to_jagged(x, [offsets])[0]], torch.randn(3, 6, 2))
    assert compare(unpad) == {"dense_to_jagged_forward", forward}
    permute = with_gradients(
        lambda *floats: ops.permute_2D_sparse_data(order, lengths, *floats)[1:], *torch.randn(2, 9)
    )
    assert compare(permute) == {"permute_2D_sparse_data", "invert_permute"}
    plan = [x.long() for x in (offsets, order, integers([0, 6, 9, 9]), integers([1, 2, 0]))]
    for form in "", "_split":
        op = getattr(ops, f"permute_pooled_embs_auto_grad{form}")
        reorder = with_gradients(lambda x, op=op: [op(x, *plan)], torch.randn(5, 9))
        assert compare(reorder) == {f"permute_pooled_embs{form}"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("lengths", [[3], [2], [3, 3], [2, 2, 3]])
def test_arithmetic_with_a_dense_operand(dtype, lengths):
    offsets = NESTED[: len(lengths)]
    x, (y, z) = torch.randn(offsets[-1][-1], 5).to(dtype), torch.randn(2, 3, *lengths, 5).to(dtype)
    add, multiply = "jagged_dense_elementwise_add_jagged_output", "jagged_dense_elementwise_mul"
    add_two = "jagged_dense_dense_elementwise_add_jagged_output"
    for name, operands, kernel in [
        (add, [y], add),
        (add_two, [y, z], f"{add_two}_forward"),
        (multiply, [y], f"{multiply}_backward"),
    ]:
        op = getattr(ops, name)
        train = with_gradients(lambda x, *rest, op=op: op(x, offsets, *rest)[:1], x, *operands)
        assert kernel in compare(train)
        with torch.inference_mode():
            assert compare(partial(op, x, offsets, *operands))


def test_no_served_operator_returns_a_tensor_beside_a_list():
    """torch would swap their types on the way back from the stock kernel."""
    results = [kinds[1] for _, kinds in bevel._native.served_operators()]
    assert {kinds for kinds in results if "[" in kinds} == {"[T"}


def test_batched_products():
    offsets = integers([0, 3, 3, 40, 41])
    x, other, dense = (torch.randint(-9, 9, s).float() for s in ((41, 7), (41, 20), (4, 7, 20)))
    both = {"jagged_dense_bmm_forward", "jagged_jagged_bmm_forward"}

    def calls(limit):
        yield with_gradients(lambda x, y: ops.jagged_dense_bmm(x, offsets, y, limit)[:1], x, dense)
        yield with_gradients(lambda *xy: [ops.jagged_jagged_bmm(*xy, offsets, limit)], x, other)

    assert [compare(call) for call in calls(37)] == [both, both]
    assert not any(compare(call, both) for call in calls(36))


def test_softmax():
    name, offsets, x = "jagged_softmax_forward", integers([0, 3, 3, 40, 41]), torch.randn(41, 11)
    train = with_gradients(lambda x: ops.jagged_softmax(x, offsets, 37)[:1], x)
    assert compare(train, check=partial(torch.testing.assert_close, rtol=1e-5, atol=1e-4)) == {name}
    assert not compare(lambda: ops.jagged_softmax_forward(x, offsets, 36)[:39], [name])
    falls_back(name, x.half(), offsets, 37)


def test_a_sum_that_bevel_does_not_fuse_is_guarded():
    add, x = ops.jagged_dense_elementwise_add_jagged_output, torch.randint(9, (3, 2))
    with torch.inference_mode():
        assert "dense_to_jagged_forward" in compare(partial(add, x, [integers([0, 3])], x[None]))
        with pytest.raises(RuntimeError, match="offsets"):
            add(x.float(), [integers([0, 9, 3])], torch.ones(2, 3, 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("samples", [0, 1, 70])
def test_regrouping(dtype, samples):
    matrices = [torch.randn(samples, 9).to(dtype), torch.randn(20, samples).to(dtype).T]
    names = [["a", "b"], ["c", "d"]], [[4, 5], [1, 19]], [["d", "a"], ["c", "b", "a"]]
    with torch.inference_mode():
        regroup = partial(ops.regroup_keyed_tensor, matrices, *names)
        assert compare(regroup) == {"regroup_keyed_tensor", "permute_multi_embedding"}
    train = with_gradients(lambda *given: ops.regroup_keyed_tensor(given, *names), *matrices)
    name = "permute_multi_embedding_function"
    assert compare(train, fell_back=[name]) == {name}


def _lookup(ids, offsets, mode=BoundsCheckMode.NONE):
    return tables([SparseType.INT8], [16], bounds_check_mode=mode)(integers(ids), integers(offsets))


def _permute(order, lengths, *optional):
    return ops.permute_2D_sparse_data(
        integers(order), integers(lengths), torch.arange(3), *optional
    )


def _bucketize(lengths, shards, **options):
    ids, sizes = integers([1, 2]), integers([5])
    return ops.block_bucketize_sparse_features(
        integers(lengths), ids, False, False, sizes, shards, **options
    )


BAD_CALLS = {
    "is 1000000, but the table has": lambda: _lookup([1, 10**6], [0, 2]),
    r"offsets\[2\] is 1, less than": lambda: _lookup([1, 2, 3], [0, 2, 1, 3]),
    r"offsets\[1\] is 9, past the end": lambda: _lookup([1, 2], [0, 9]),
    r"indices\[0\] is 2": lambda: _permute([2], [[1], [2]]),
    "add up to 9, but values has 3": lambda: _permute([1], [[1], [8]]),
    "weights has 2": lambda: _permute([1], [[1], [2]], torch.ones(2)),
    "permuted_lengths_sum": lambda: _permute([1], [[1], [2]], None, 1),
    "add up to 3": lambda: _bucketize([3], 2),
    "my_size": lambda: _bucketize([2], 0),
    "multiple of the 2 shards": lambda: _bucketize([2], 2, total_num_blocks=integers([3])),
    "lacks a feature's count": lambda: _bucketize([2], 2, total_num_blocks=integers([])),
    "do not rise": lambda: _bucketize([2], 2, block_bucketize_pos=[integers([0, 5, 4])]),
    "past the end": lambda: ops.segment_sum_csr(2, integers([0, 2]), torch.ones(3)),
    "is 7": lambda: ops.jagged_to_padded_dense(torch.ones(3), [integers([0, 7])], [9]),
    "not there": lambda: ops.permute_multi_embedding(
        [torch.ones(1, 4)], integers([[0, 0, 2, 0, 4, 0]]), integers([4]), integers([4]), [4]
    ),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_raises_and_says_why(message):
    bevel.torch.enable()
    with pytest.raises(RuntimeError, match=message):
        BAD_CALLS[message]()
    assert ops.asynchronous_complete_cumsum(integers([2])).tolist() == [0, 2]


def test_an_error_of_fbgemms_keeps_its_words():
    def message():
        with pytest.raises(RuntimeError) as error:
            _lookup([ROWS], [0, 1], BoundsCheckMode.FATAL)
        return str(error.value)

    expected = message()
    bevel.torch.enable()
    assert message() == expected


@pytest.mark.parametrize(
    ("count", "boundaries", "outcome"),
    [
        (2, [0, 5, 9], nullcontext),
        (2, [1, 5, 9], nullcontext),
        (1, [0, 5, 9], partial(pytest.raises, RuntimeError)),
    ],
    ids=["served", "declined", "refused"],
)
def test_no_tensor_is_kept(interface, count, boundaries, outcome):
    bevel.torch.enable()
    tensors = [*map(integers, [[count], [1, 2], [5], boundaries]), torch.ones(2)]
    with outcome():
        tensors += ops.block_bucketize_sparse_features(
            *tensors[:2], True, True, tensors[2], 2, tensors[4], None, -1, tensors[3:4]
        )
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
    assert all(storage() is not None for storage in storages)
    del tensors
    assert all(storage() is None for storage in storages)


@pytest.mark.parametrize("first", [0, 1], ids=["served", "declined"])
def test_torchscript_keeps_its_arguments(interface, first):
    name = "dense_to_jagged_forward"
    script = torch.jit.CompilationUnit(
        "def unpad(dense: Tensor, offsets: List[Tensor]):\n"
        f"    return torch.ops.fbgemm.{name}(dense, offsets)[{first}:], dense, offsets\n"
    )
    with torch.inference_mode():
        compare(lambda: script.unpad(torch.ones(1, 3, 2), [integers([first, 3])]), [name] * first)


def test_a_loop_reuses_the_memory_of_its_results(interface):
    bevel.torch.enable()
    pad = partial(ops.jagged_to_padded_dense, torch.ones(1, 16), [integers([0, 1])], [1 << 16])
    assert len({pad().data_ptr() for _ in range(100)}) < 12


def test_many_threads_are_served_and_counted():
    module, batches = tables([SparseType.INT4], [64]), [bags(500) for _ in range(40)]
    expected = [module(*batch) for batch in batches]
    bevel.torch.enable()
    take_counts()
    with ThreadPoolExecutor(4) as pool:
        assert_identical(list(pool.map(lambda batch: module(*batch), batches)), expected)
    assert bevel.torch.stats()[f"fbgemm::{LOOKUP}"] == {"served": 40, "fell_back": 0}
