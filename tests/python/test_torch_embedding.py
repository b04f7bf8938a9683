import copy
import io

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

import bevel.torch
from bevel.embedding import Adagrad, Table
from bevel.jagged import KeyedJagged
from bevel.torch import EmbeddingBag, EmbeddingBagCollection

IDS, OFFSETS = torch.tensor([4, 1, 1, 0, 7, 2, 4]), torch.tensor([0, 3, 3, 5])
GRAD = torch.linspace(-1, 2, 4 * 12).view(4, 12)

served_from_c = pytest.mark.skipif(torch.__version__ < "2.13", reason="needs torch 2.13")


@pytest.mark.parametrize(
    ("mode", "sparse"), [("sum", False), ("sum", True), ("mean", True), ("max", False)]
)
def test_the_module_equals_torchs(mode, sparse):
    theirs = nn.EmbeddingBag(8, 12, mode=mode, sparse=sparse, padding_idx=2)
    ours = EmbeddingBag(8, 12, mode=mode, sparse=sparse, padding_idx=2)
    assert not ours.weight[2].any()
    ours.load_state_dict(theirs.state_dict(), assign=True)
    results = []
    for module in (copy.deepcopy(ours), theirs):
        weights = torch.linspace(1, 2, 7).requires_grad_() if mode == "sum" else None
        out = module(IDS, OFFSETS, weights)
        out.backward(GRAD)
        assert module.weight.grad.is_sparse == sparse
        results.append(
            (
                out,
                module.weight.grad.to_dense(),
                weights is None or weights.grad,
                module(IDS[:6].view(2, 3)),
            )
        )
    torch.testing.assert_close(*results)


def test_a_fused_optimizer_equals_torchs_and_resumes():
    theirs = nn.EmbeddingBag(8, 12)
    ours, optimizer = (
        EmbeddingBag.from_torch(theirs, optimizer=Adagrad(0.1)),
        torch.optim.Adagrad(theirs.parameters(), 0.1, eps=1e-8),
    )
    for _ in range(3):
        for module in (ours, theirs):
            module(IDS, OFFSETS).backward(GRAD)
        optimizer.step()
        optimizer.zero_grad()
        assert ours.weight.grad is None
        state, ours = ours.state_dict(), EmbeddingBag(8, 12, optimizer=Adagrad(0.1))
        ours.load_state_dict(state)
    torch.testing.assert_close(ours.weight, theirs.weight)
    assert ours.optimizer_steps == 3


def test_the_optimizers_state_goes_in_and_out():
    optimizer, batch = Adagrad(1), KeyedJagged(["f"], [0], [1])
    optimizer.state["items"], optimizer.steps = torch.full((1, 1), 99.0), 99
    module = EmbeddingBagCollection({"items": Table([[0]])}, {"f": "items"}, optimizer=optimizer)
    module.half()(batch).sum().backward()
    assert module.collection.tables["items"].copy().rows.item() == pytest.approx(-0.1, abs=1e-4)
    assert (optimizer.steps, optimizer.state["items"].item()) == (100, 100)


def test_a_fused_step_never_spoils_a_later_gradient_silently():
    module = EmbeddingBag(8, 12, optimizer=Adagrad(1))
    (module(IDS, OFFSETS) + module(IDS, OFFSETS)).backward(GRAD)
    module.mode = "max"
    with pytest.raises(RuntimeError, match="inplace"):
        (module(IDS, OFFSETS) + module(IDS, OFFSETS)).backward(GRAD)


def test_quantized_modules():
    theirs = nn.EmbeddingBag(8, 12)
    ours, file = EmbeddingBag.from_torch(theirs, "int8"), io.BytesIO()
    torch.testing.assert_close(ours(IDS, OFFSETS), theirs(IDS, OFFSETS), rtol=0, atol=0.02)
    torch.save(ours, file)
    file.seek(0)
    assert torch.equal(
        torch.load(file, weights_only=False).share_memory()(IDS, OFFSETS), ours(IDS, OFFSETS)
    )
    for other in (EmbeddingBag(8, 20), EmbeddingBag(8, 32, dtype="int4")):
        with pytest.raises(ValueError, match="packed as"):
            other.load_state_dict(ours.state_dict())


def test_changed_ids_are_noticed():
    ids = IDS.clone()
    out = EmbeddingBag(8, 12)(ids, OFFSETS)
    ids += 0
    with pytest.raises(RuntimeError, match="inplace"):
        out.backward(GRAD)


@pytest.mark.filterwarnings("ignore")
def test_the_collection_equals_torchrecs():
    import torchrec

    configs = [
        torchrec.EmbeddingBagConfig(
            name="a", num_embeddings=8, embedding_dim=4, feature_names=["f", "g"]
        ),
        torchrec.EmbeddingBagConfig(
            name="b", num_embeddings=8, embedding_dim=4, feature_names=["h"]
        ),
    ]
    theirs = torchrec.EmbeddingBagCollection(configs, is_weighted=True)
    ours = EmbeddingBagCollection(
        {"a": (8, 4), "b": Table(torch.ones(8, 4))}, {"f": "a", "g": "a", "h": "b"}, weighted=True
    )
    ours.load_state_dict(theirs.state_dict())
    results = []
    for module in (ours, theirs):
        weights = torch.linspace(1, 2, 7).requires_grad_()
        out = module(
            torchrec.KeyedJaggedTensor(
                ["h", "f", "g"], IDS, weights, torch.tensor([1, 2, 0, 1, 2, 1])
            )
        )
        out = out if module is ours else out.values()
        out.backward(GRAD[:2])
        results.append((out, weights.grad, [p.grad for p in module.parameters()]))
    torch.testing.assert_close(*results)
    ones = {key: [[1]] for key in "fgh"}
    assert ours(KeyedJagged.from_lists(ones, ones)).requires_grad


def _with_and_without(function, operator, outcome="served"):
    expected = function()
    bevel.torch.enable()
    bevel.torch.stats(reset=True)
    actual = function()
    assert bevel.torch.stats()[operator][outcome] > 0
    bevel.torch.disable()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("mode", [0, 1, 2])
@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("padding", [None, 1])
@pytest.mark.parametrize(
    ("dtype", "id_type"), [(torch.float32, torch.int64), (torch.bfloat16, torch.int32)]
)
@served_from_c
def test_atens_operators(mode, closed, padding, dtype, id_type):
    weight, ids = torch.randint(-9, 9, (8, 12), dtype=dtype), IDS.to(id_type)
    offsets = torch.tensor([0, 3, 3, 5, 7][: 4 + closed], dtype=torch.int32)
    weights = torch.arange(7, dtype=dtype) if mode == 0 and closed else None

    def bag(table):
        return torch.embedding_bag(
            table, ids, offsets, False, mode, False, weights, closed, padding
        )

    def trained():
        results = bag(leaf := weight.clone().requires_grad_())
        return results, torch.autograd.grad(results[0], leaf, GRAD)

    outcome = "fell_back" if mode == 2 else "served"
    _with_and_without(trained, "aten::_embedding_bag", outcome)
    _with_and_without(lambda: bag(weight), "aten::_embedding_bag_forward_only", outcome)


@pytest.mark.parametrize(
    ("weight", "ids", "offsets", "outcome"),
    [
        (GRAD, IDS[:0], OFFSETS[:1], "served"),
        (GRAD[:, 2:7], (IDS % 4)[::2], OFFSETS[::2], "served"),
        (GRAD, IDS[:0], OFFSETS[:0], "served"),
        (GRAD.T, IDS, OFFSETS, "fell_back"),
        (GRAD.double(), IDS % 4, OFFSETS, "fell_back"),
    ],
    ids=["no ids", "strided", "no bags", "column-major", "float64"],
)
@served_from_c
def test_atens_unusual_calls(weight, ids, offsets, outcome):
    _with_and_without(
        lambda: F.embedding_bag(ids, weight, offsets), "aten::_embedding_bag_forward_only", outcome
    )


@pytest.mark.parametrize("kind", ["byte", "4bit", "2bit"])
@served_from_c
def test_quantized_operators(kind):
    def call(suffix, *args):
        name = f"embedding_bag_{kind}_{suffix}"
        _with_and_without(lambda: getattr(torch.ops.quantized, name)(*args), f"quantized::{name}")
        return getattr(torch.ops.quantized, name)(*args)

    rows = call("prepack", torch.randn(8, 12))
    call("unpack", rows)
    call("rowwise_offsets", rows, IDS, OFFSETS)
    call("rowwise_offsets", rows, IDS[:6].view(2, 3), None, False, 0, False, torch.rand(6))
    call(
        "rowwise_offsets",
        rows,
        IDS,
        OFFSETS,
        False,
        0,
        True,
        torch.rand(7),
        torch.arange(-1, 7).int(),
    )
    bags = getattr(torch.ops.quantized, f"embedding_bag_{kind}_rowwise_offsets")
    bevel.torch.enable()
    with pytest.raises(RuntimeError, match="position 4 is 8"):
        bags(rows, IDS + 1, OFFSETS)
    with pytest.raises(RuntimeError, match="weights"):
        bags(rows, IDS, OFFSETS, per_sample_weights=torch.ones(6))
    with pytest.raises(RuntimeError, match=r"offsets\[2\] is 1"):
        bags(rows, IDS, torch.tensor([0, 2, 1]), include_last_offset=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "config"), [("byte", ""), ("4bit", "_4bit")])
@served_from_c
def test_torchs_quantized_modules(kind, config):
    float_module = nn.EmbeddingBag(8, 12, mode="sum", include_last_offset=True)
    float_module.qconfig = getattr(
        torch.ao.quantization, f"float_qparams_weight_only_qconfig{config}"
    )
    module, offsets = (
        torch.ao.nn.quantized.EmbeddingBag.from_float(float_module),
        torch.tensor([0, 3, 7]),
    )
    _with_and_without(
        lambda: [module(IDS, offsets), module(IDS, offsets)], f"quantized::embedding_bag_{kind}"
    )
    bevel.torch.enable()
    traced = torch.jit.trace(module, (IDS, offsets), check_trace=False)
    graph = make_fx(lambda ids: module(ids, offsets))(IDS)
    recorded = [torch.jit.script(module), traced, torch.compile(module, backend="eager")]
    for program in traced.code, recorded[0].code, graph.code:
        assert f"embedding_bag_{kind}" in program
        assert "rowwise" not in program
    for model in recorded:
        assert torch.equal(model(IDS, offsets), module(IDS, offsets))
