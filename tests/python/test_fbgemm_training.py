"""FBGEMM's training module under enable(), against its own kernels."""

import os
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import (
    BoundsCheckMode,
    EmbeddingLocation,
    PoolingMode,
)
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
    WeightDecayMode,
)
from fbgemm_support import assert_identical, compare, offsets_of
from processes import output_of

import bevel.torch

OPTIMIZERS = ["sgd", "adagrad", "rowwise_adagrad"]
ROWS, TABLE_OF_FEATURE = [50, 7, 300], [0, 1, 1, 2]


@pytest.fixture(autouse=True)
def stock_afterwards():
    yield
    bevel.torch.disable()


def module_of(optimizer="rowwise_adagrad", pooling="SUM", **options):
    torch.manual_seed(0)
    widths = [12] * 3 if pooling == "NONE" else [8, 20, 68]
    place = EmbeddingLocation.HOST, ComputeDevice.CPU
    return SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, width, *place) for rows, width in zip(ROWS, widths, strict=True)],
        TABLE_OF_FEATURE,
        optimizer=EmbOptimType["EXACT_" + optimizer.upper()],
        pooling_mode=PoolingMode[pooling],
        **{"learning_rate": 0.05, "eps": 1e-3, **options},
    )


def batch_of(samples, dtype=torch.int64):
    lengths = [torch.randint(5, [count]) for count in samples]
    ids = [
        torch.randint(ROWS[t], [n.sum()]) for t, n in zip(TABLE_OF_FEATURE, lengths, strict=True)
    ]
    return torch.cat(ids).to(dtype), offsets_of(torch.cat(lengths)).to(dtype)


def everything_of(module):
    return module.split_embedding_weights(), module.split_optimizer_states()


def train(weighted=False, by_rank=None, learns=None, samples=9, dtype=torch.int64, **options):
    module, seen = module_of(**options), []
    for step in range(4):
        module.set_learning_rate(0.05 / (1 + step))
        ids, offsets = batch_of([sum(n) for n in by_rank] if by_rank else [samples] * 4, dtype)
        weights = torch.rand(len(ids), requires_grad=True) if weighted else None
        out = module(ids, offsets, weights, learns, by_rank)
        out.backward(torch.randn(out.shape).to(out.dtype))
        seen += [out.detach(), weights.grad if weighted else None]
    return seen, everything_of(module)


def agrees(fell_back=(), tolerance=1e-5, **options):
    check = partial(torch.testing.assert_close, rtol=tolerance, atol=tolerance)
    return compare(partial(train, **options), fell_back, check)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("pooling", ["SUM", "MEAN", "NONE"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_steps(optimizer, pooling, dtype):
    bag = "nobag_" * (pooling == "NONE")
    assert agrees(optimizer=optimizer, pooling=pooling, dtype=dtype) == {
        "bounds_check_indices",
        f"split_embedding_{bag}codegen_forward_cpu",
        f"split_embedding_{bag}backward_codegen_{optimizer}_cpu",
    }


@pytest.mark.parametrize("optimizer", ["sgd", "rowwise_adagrad"])
@pytest.mark.parametrize("by_rank", [None, [[3, 1], [0, 5], [2, 2], [7, 0]]])
@pytest.mark.parametrize("learns", [None, torch.tensor([1, 0, 1, 0], dtype=torch.int32)])
def test_weights_and_variable_batches(optimizer, by_rank, learns):
    served = agrees(optimizer=optimizer, weighted=True, by_rank=by_rank, learns=learns)
    assert "split_embedding_codegen_grad_indice_weights_cpu" in served


@pytest.mark.parametrize("mode", ["NONE", "L2", "DECOUPLE"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pooling": "NONE"},
        {"weights_precision": SparseType.FP16},
        {"output_dtype": SparseType.FP16},
    ],
    ids=["pooled", "unpooled", "half rows", "half results"],
)
def test_weight_decay_and_clipping(mode, options):
    decay = {"weight_decay": 0.7, "weight_decay_mode": WeightDecayMode[mode], "max_norm": 0.1}
    tolerance = 2**-10 if SparseType.FP16 in options.values() else 1e-5  # a step of float16
    agrees(tolerance=tolerance, gradient_clipping=True, max_gradient=0.5, **decay, **options)


def test_an_empty_batch():
    agrees(samples=0)


def test_what_is_left_to_fbgemm():
    backward = "split_embedding_backward_codegen_rowwise_adagrad_cpu"
    agrees([backward], eps=0.0)
    agrees([backward, "split_embedding_codegen_forward_cpu"], pooling="MEAN", weighted=True)


def test_threads_change_no_bit():
    bevel.torch.enable()
    results, before = [], torch.get_num_threads()
    for threads in 1, 3, before:
        torch.set_num_threads(threads)
        results.append(train(samples=3000, weighted=True))
    assert_identical(results[0], results[1])


@pytest.mark.parametrize("decay", [0, 0.5])
def test_a_refused_step_changes_nothing(decay):
    bevel.torch.enable()
    options = {"weight_decay": decay, "weight_decay_mode": WeightDecayMode.L2}
    module = module_of(bounds_check_mode=BoundsCheckMode.NONE, **options)
    ids, offsets = batch_of([9] * 4)
    out = module(ids, offsets)
    ids.numpy()[offsets[18]] = ROWS[1]  # in the shared table, whose step comes second
    with pytest.raises(RuntimeError, match="is 7, but the table has 7 rows"):
        out.sum().backward()
    assert_identical(everything_of(module), everything_of(module_of(**options)))
    with pytest.raises(RuntimeError, match="is 7, but the table has 7 rows"):
        module(ids, offsets)


def test_torchrec_trains_alike_on_one_and_two_ranks():
    script = Path(__file__).with_name("torchrec_ranks.py")
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    output_of(sys.executable, script, env=loopback, timeout=600)
