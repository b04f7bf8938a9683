"""Unchanged TorchRec models under bevel.torch.enable()."""

import subprocess
import sys
import warnings
from functools import partial

import pytest
import torch
import torchrec
from fbgemm_support import LOOKUP, assert_identical, compare, take_counts
from processes import python_output
from torch import nn
from torch._subclasses import FakeTensorMode
from torchrec import KeyedJaggedTensor, KeyedTensor, PoolingType
from torchrec.distributed import global_settings, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.inference.modules import (
    DEFAULT_SHARDERS,
    quantize_inference_model,
    shard_quant_model,
)
from torchrec.models.dlrm import DLRM_DCN
from torchrec.modules.regroup import KTRegroupAsDict
from torchrec.pt2.utils import deregister_fake_classes, register_fake_classes
from torchrec.quant.embedding_modules import quant_prep_enable_quant_state_dict_split_scale_bias

import bevel.torch

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

KEYS, ROWS, DIM, SAMPLES = ["c", "unused", "a", "b"], 60, 32, 9
CUMSUM, BOUNDS = "asynchronous_complete_cumsum", "bounds_check_indices"
PERMUTE, BUCKETIZE = "permute_2D_sparse_data", "block_bucketize_sparse_features_inference"
PAD = "jagged_to_padded_dense_forward"


@pytest.fixture(autouse=True)
def _settings():
    torch.manual_seed(0)
    global_settings.set_propogate_device(True)  # or else shards go to a GPU
    register_fake_classes()  # which torch.compile needs
    yield
    deregister_fake_classes()
    global_settings.set_propogate_device(False)


def configs(kind, **second):
    return [
        kind(ROWS, DIM, "first", feature_names=["a", "c"]),
        kind(ROWS, DIM, "second", feature_names=["b"], **second),
    ]


def bag_collection(weighted=False, pooling=PoolingType.SUM):
    tables = configs(torchrec.EmbeddingBagConfig, pooling=pooling)
    return torchrec.EmbeddingBagCollection(tables, is_weighted=weighted)


def batch_maker(weighted=False, strides=None, least=0, **options):
    """A KeyedJaggedTensor keeps what it works out, so each run needs a new one."""
    lengths = torch.randint(6, (sum(strides or [SAMPLES] * len(KEYS)),), dtype=torch.int32)
    values = torch.randint(least, ROWS, (lengths.sum(),))
    if strides:
        options["stride_per_key_per_rank"] = [[stride] for stride in strides]
    weights = torch.rand(len(values)) if weighted else None
    return partial(KeyedJaggedTensor, KEYS, values, weights, lengths, **options)


def parts(batch):
    return batch.values(), batch.lengths(), batch.offsets(), batch.weights_or_none()


def test_a_quantized_dlrm():
    def quantized():
        torch.manual_seed(0)
        return quantize_inference_model(DLRM_DCN(bag_collection(), 5, [DIM], [8, 1], 2, 4))

    dense, batch = torch.rand(SAMPLES, 5), batch_maker(least=-1)
    with torch.inference_mode():
        assert compare(lambda: quantized()(dense, batch())) == {
            "FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf",
            *[PERMUTE, CUMSUM, BOUNDS, LOOKUP],
        }


@pytest.mark.parametrize(
    ("rows", "output", "weighted", "pooling"),
    [
        (torch.int8, torch.float16, True, PoolingType.SUM),
        (torch.quint4x2, torch.float32, False, PoolingType.MEAN),
        (torch.quint2x4, torch.bfloat16, True, PoolingType.SUM),
        (torch.float16, torch.float32, False, PoolingType.MEAN),
    ],
)
def test_quantized_bags(rows, output, weighted, pooling):
    model = nn.Sequential(bag_collection(weighted, pooling))
    quantize_inference_model(model, quantization_dtype=rows, output_dtype=output)
    batch = batch_maker(weighted, least=-1)
    assert LOOKUP in compare(lambda: model(batch()).values())


PLANS = {
    "table-wise": sharding_plan.table_wise(rank=1),
    "column-wise": sharding_plan.column_wise(ranks=[1, 0]),
    "row-wise": sharding_plan.row_wise(),
    "uneven": sharding_plan.row_wise(([ROWS - 11, 11], "cpu")),
}


def sharded(collection, plan):
    quant_prep_enable_quant_state_dict_split_scale_bias(collection)
    model = quantize_inference_model(nn.Sequential(collection))
    weights = model.state_dict()
    placement = sharding_plan.construct_module_sharding_plan(
        model[0],
        {"first": PLANS[plan], "second": PLANS[plan]},
        sharder=next(s for s in DEFAULT_SHARDERS if isinstance(model[0], s.module_type)),
        local_size=2,
        world_size=2,
        device_type="cpu",
    )
    model, _ = shard_quant_model(
        model, 2, "cpu", "cpu", sharding_plan=ShardingPlan({"0": placement})
    )
    model.load_state_dict({k: v for k, v in weights.items() if "tbes" not in k}, strict=False)
    return model


@pytest.mark.parametrize("plan", PLANS)
def test_sharded_bags(plan):
    floats, batch = bag_collection(weighted=True), batch_maker(weighted=True)
    expected, model = floats(batch()).to_dict(), sharded(floats, plan)
    torch.testing.assert_close(model(batch()).to_dict(), expected, rtol=0, atol=0.01)
    with torch.inference_mode():
        served = compare(lambda: model(batch()).values())
    assert served >= {PERMUTE, CUMSUM, LOOKUP}
    assert ("permute_pooled_embs_auto_grad_split" in served) == (plan == "column-wise")
    assert (BUCKETIZE in served) == (plan in ("row-wise", "uneven"))


@pytest.mark.parametrize("plan", [None, "row-wise", "uneven"])
def test_sequences(plan):
    collection, batch = (
        torchrec.EmbeddingCollection(configs(torchrec.EmbeddingConfig)),
        batch_maker(),
    )
    model = (
        sharded(collection, plan) if plan else quantize_inference_model(nn.Sequential(collection))
    )
    served = compare(lambda: {k: rows.to_padded_dense(4) for k, rows in model(batch()).items()})
    assert served >= {LOOKUP, PAD}
    assert (BUCKETIZE in served) == bool(plan)


def test_a_variable_batch():
    strides = [3, 1, 5, 2]
    inverse = torch.stack([torch.randint(stride, (SAMPLES,)) for stride in strides])
    batch = batch_maker(True, strides, inverse_indices=(KEYS, inverse))
    served = compare(lambda: parts(batch().permute([3, 0, 0, 2])))
    assert served == {CUMSUM, "segment_sum_csr", "permute_1D_sparse_data"}
    model = bag_collection(weighted=True)
    assert "segment_sum_csr" in compare(lambda: model(batch()).values())


def test_training_with_weights_by_position():
    from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
    from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

    model = FeatureProcessedEmbeddingBagCollection(
        bag_collection(weighted=True), PositionWeightedModuleCollection(dict.fromkeys(KEYS, 6))
    )
    batch, regroup = batch_maker(), KTRegroupAsDict([["b", "a"], ["c"]], ["left", "right"])

    def step():
        groups = regroup([model(batch())])
        loss = groups["left"].square().sum() + groups["right"].sum()
        return torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)

    assert "offsets_range" in compare(step, fell_back=["permute_multi_embedding_function"])


def test_regrouping_keyed_tensors():
    tensors = [
        KeyedTensor(["a", "b"], [3, 4], torch.randn(SAMPLES, 7)),
        KeyedTensor(["c"], [5], torch.randn(SAMPLES, 5)),
    ]
    with torch.inference_mode():
        groups = [["c", "a"], ["b"]]
        regroup = partial(KeyedTensor.regroup, tensors, groups)
        assert compare(regroup) == {"permute_pooled_embs_auto_grad"}
        regroup = partial(KTRegroupAsDict(groups, ["left", "right"]), tensors)
        assert compare(regroup) == {"permute_multi_embedding"}


class Serving(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = bag_collection()

    def forward(self, values: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        batch = KeyedJaggedTensor(["c", "unused", "a", "b"], values, lengths=lengths)
        return self.bags(batch).values()


@pytest.mark.parametrize(
    "capture",
    [
        lambda model: torch.jit.script(torchrec.fx.symbolic_trace(model)),
        lambda model: torch.compile(model, backend="aot_eager"),
    ],
    ids=["script", "compile"],
)
def test_a_captured_model_is_served(capture):
    model, batch = quantize_inference_model(Serving()), batch_maker()()
    inputs = batch.values(), batch.lengths()
    expected = model(*inputs)
    bevel.torch.enable()
    captured = capture(model)
    assert_identical(captured(*inputs), expected)
    assert LOOKUP in compare(lambda: captured(*inputs))


@pytest.mark.parametrize("mode", [partial(torch.device, "meta"), FakeTensorMode])
def test_tensors_without_values_are_not_served(mode):
    bevel.torch.enable()
    take_counts()
    with mode():
        offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(torch.ones(3, dtype=torch.int32))
        dense = torch.ops.fbgemm.jagged_to_padded_dense(torch.ones(5, 7), [offsets], [2])
    assert dense.shape == (3, 2, 7)
    assert take_counts() == [set(), set()]


def test_disable_puts_fbgemm_back():
    with warnings.catch_warnings(action="error"):
        bevel.torch.enable()
    bevel.torch.disable()
    take_counts()
    assert batch_maker()().offsets()[0] == 0
    assert take_counts() == [set(), set()]


def test_disable_removes_the_kernels_where_no_other_thread_exists():
    names = [f"fbgemm::{name}" for name in (CUMSUM, PAD, "regroup_keyed_tensor")]
    python_output(f"""
import torch, fbgemm_gpu, bevel.torch
dump = lambda: [torch._C._dispatch_dump(name) for name in {names}]
before = dump()
bevel.torch.enable()
assert not set(before) & set(dump())
bevel.torch.disable()
assert dump() == before
""")


def test_the_libraries_may_be_imported_after_enable():
    program = f"""
import importlib.util, sys, torch, bevel.torch
bevel.torch.enable()
bevel.torch.disable()
bevel.torch.enable()
for package in "fbgemm_gpu", "torchvision":
    assert importlib.util.find_spec(package) and package not in sys.modules
import fbgemm_gpu, torchvision
assert not any("bevel" in repr(x) for x in [*sys.meta_path, fbgemm_gpu.__spec__.loader])
print(torch.ops.fbgemm.{CUMSUM}(torch.tensor([2, 3])).tolist())
torchvision.ops.deform_conv2d(*(torch.ones(1, channels, 1, 1) for channels in (1, 2, 1)))
print(*(bevel.torch.stats()[name] for name in ("fbgemm::{CUMSUM}", "torchvision::deform_conv2d")))
"""
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    once = {"served": 1, "fell_back": 0}
    assert result.stdout == f"[0, 2, 5]\n{once} {once}\n"
    assert "Overriding" not in result.stderr
