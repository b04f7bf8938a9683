"""The embedding modules under what torch does to modules. test_sharded.py has several ranks."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from bevel.embedding import SGD, Adagrad, Table
from bevel.jagged import KeyedJagged
from bevel.torch import EmbeddingBag, EmbeddingBagCollection, ShardedEmbeddingBagCollection

IDS, OFFSETS = torch.tensor([4, 1, 1, 0, 7, 2, 4]), torch.tensor([0, 3, 3, 5])
LENGTHS, WEIGHTS = torch.tensor([3, 0, 2, 2]), torch.linspace(1, 2, 7)
ROWS = torch.linspace(-1, 2, 8 * 4).view(8, 4)
COLLECTIONS = EmbeddingBagCollection, ShardedEmbeddingBagCollection

every_kind = pytest.mark.parametrize("kind", [EmbeddingBag, *COLLECTIONS])


class Model(nn.Module):
    """Any of the modules, as the child of another."""

    def __init__(self, kind, optimizer=None, **options):
        super().__init__()
        table = Table(ROWS.numpy())
        if kind is EmbeddingBag:
            self.bags = kind(8, 4, mode="sum", table=table, optimizer=optimizer, **options)
        else:
            self.bags = kind({"t": table}, {"f": "t"}, optimizer=optimizer, **options)

    def forward(self, weights=None, ids=IDS):
        if isinstance(self.bags, EmbeddingBag):
            return self.bags(ids, OFFSETS, weights)
        return self.bags(KeyedJagged(["f"], ids, LENGTHS, weights))


def oracle(weights=None, rows=ROWS):
    return nn.functional.embedding_bag(IDS, rows, OFFSETS, mode="sum", per_sample_weights=weights)


def assert_untrained(model):
    with torch.no_grad():
        torch.testing.assert_close(model(), oracle())
    assert model.bags.optimizer.steps == 0


@every_kind
def test_freezing_stops_a_fused_optimizer(kind):
    model = Model(kind, SGD(1)).requires_grad_(False)
    assert not model().requires_grad
    ours, theirs = (WEIGHTS.clone().requires_grad_() for _ in range(2))
    (model(ours) + oracle(theirs)).sum().backward()
    torch.testing.assert_close(ours.grad, theirs.grad)
    out = model.requires_grad_(True)()
    model.requires_grad_(False)
    out.sum().backward()
    assert_untrained(model)
    model.requires_grad_(True)().sum().backward()
    torch.testing.assert_close(model(), oracle(rows=ROWS - IDS.bincount()[:, None]))


@every_kind
def test_a_gradient_of_something_else_trains_nothing(kind):
    model, weights = Model(kind, SGD(1)), WEIGHTS.clone().requires_grad_()
    [found] = torch.autograd.grad(model(weights).sum(), weights)
    torch.testing.assert_close(found, ROWS[IDS].sum(1))
    model(weights).sum().backward(inputs=[weights])
    with pytest.raises(RuntimeError, match="no gradient to return"):
        torch.autograd.grad(model().sum(), list(model.parameters()))
    assert_untrained(model)


@every_kind
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(kind, reentrant):
    def block(model, scale):
        return checkpoint(lambda x: model() * x, scale, use_reentrant=reentrant).sum()

    model, plain = Model(kind, SGD(0.1)), Model(kind, SGD(0.1))
    ours, theirs = (torch.ones(4, requires_grad=True) for _ in range(2))
    for _ in range(2):
        block(model, ours).backward()
        (plain() * theirs).sum().backward()
    torch.testing.assert_close((ours.grad, model()), (theirs.grad, plain()))
    with pytest.raises(RuntimeError, match="repeats a lookup after its rows were updated"):
        (block(model, ours) + block(model, ours)).backward()


class Doubled(nn.Module):
    def forward(self, rows):
        return 2 * rows


def test_a_parametrized_table():
    ours, theirs = Model(EmbeddingBag).bags, nn.EmbeddingBag(8, 4, mode="sum", _weight=ROWS.clone())
    for module in ours, theirs:
        parametrize.register_parametrization(module, "weight", Doubled())
        optimizer = torch.optim.SGD(module.parameters(), 0.01)
        for _ in range(3):
            module(IDS, OFFSETS).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(ours(IDS, OFFSETS), theirs(IDS, OFFSETS))


@pytest.mark.parametrize(
    ("wrap", "words"),
    [
        (lambda m: parametrize.register_parametrization(m, "weight", Doubled()), "is computed"),
        (lambda m: m.weight.register_hook(torch.sign), "has a hook"),
        (lambda m: m.weight.register_post_accumulate_grad_hook(print), "has a hook"),
    ],
)
def test_a_fused_update_that_would_miss_its_aim_is_refused(wrap, words):
    model = Model(EmbeddingBag, SGD(1))
    wrap(model.bags)
    with pytest.raises(RuntimeError, match=words):
        model()


@pytest.mark.parametrize("kind", [EmbeddingBag, EmbeddingBagCollection])
def test_writes_copies_and_conversions(kind):
    model = Model(kind, Adagrad(1))
    model()
    twin, [weight] = copy.deepcopy(model), model.parameters()
    twin().sum().backward()
    assert_untrained(model)
    weight.data.mul_(2)
    torch.testing.assert_close(model(), 2 * oracle())
    weight.data = ROWS[:, :3].clone()
    torch.testing.assert_close(model(), oracle()[:, :3])
    torch.testing.assert_close(model.bfloat16()().float(), oracle()[:, :3], rtol=0.01, atol=0.02)


@pytest.mark.parametrize("kind", [EmbeddingBag, EmbeddingBagCollection])
@pytest.mark.parametrize("assign", [False, True])
def test_a_load_reaches_the_given_optimizer(kind, assign):
    trained, fresh = Model(kind, Adagrad(1)), Model(kind, optimizer := Adagrad(1))
    trained().sum().backward()
    fresh.load_state_dict(copy.deepcopy(trained.state_dict()), assign=assign)
    assert optimizer.steps == 1
    torch.testing.assert_close(optimizer.state, trained.bags.optimizer.state)
    for model in trained, fresh:
        model().sum().backward()
    assert torch.equal(fresh(), trained())
    with pytest.raises(RuntimeError, match="Unexpected key"):
        Model(kind).load_state_dict(trained.state_dict())


def test_packed_rows_load_after_to_empty():
    saved = EmbeddingBag(8, 4, dtype="int8")
    fresh = EmbeddingBag(8, 4, dtype="int8").to("meta")
    assert fresh(IDS.to("meta"), OFFSETS.to("meta")).shape == (4, 4)
    fresh.to_empty(device="cpu").load_state_dict(saved.state_dict())
    assert torch.equal(fresh(IDS, OFFSETS), saved(IDS, OFFSETS))


# ---- Sharded rows ----


@pytest.mark.parametrize("optimizer", [None, SGD(1)])
def test_a_state_dict_never_passes_for_other_sharded_rows(optimizer):
    def make(rows):
        table = Table(rows.numpy()) if isinstance(rows, torch.Tensor) else rows
        return ShardedEmbeddingBagCollection({"t": table}, {"f": "t"}, optimizer=optimizer)

    state, written = make(ROWS).state_dict(), make(ROWS)
    written.load_state_dict(state)
    written.shards["t"].set_rows([3], np.zeros((1, 4), np.float32))
    for other in make(ROWS + 1), make((8, 4)), written:
        with pytest.raises(ValueError, match="other rows than these"):
            other.load_state_dict(state, strict=False)


def test_sharded_rows_that_trained_apart_differ_at_the_same_step():
    first, second = (Model(ShardedEmbeddingBagCollection, SGD(lr)) for lr in (1, 2))
    (first() + second()).sum().backward()
    first.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="other rows than these"):
        second.load_state_dict(first.state_dict())


def test_sharded_rows_refuse_a_conversion():
    model = Model(ShardedEmbeddingBagCollection, SGD(1)).float().cpu()
    for convert in model.half, model.double, model.share_memory:
        with pytest.raises(TypeError, match="cannot be converted or shared"):
            convert()
    assert_untrained(model)


# ---- Weights ----


@pytest.mark.parametrize("kind", COLLECTIONS)
def test_weights_have_one_meaning(kind):
    import torchrec

    theirs = torchrec.KeyedJaggedTensor(["f"], IDS, WEIGHTS, LENGTHS)
    unstated, applies, ignores = (Model(kind, weighted=x) for x in (None, True, False))
    for found in unstated(WEIGHTS), applies(WEIGHTS), applies.bags(theirs):
        torch.testing.assert_close(found, oracle(WEIGHTS))
    for found in unstated(), ignores(), ignores(WEIGHTS), ignores.bags(theirs):
        torch.testing.assert_close(found, oracle())
    with pytest.raises(ValueError, match="weighted=True to apply them"):
        unstated.bags(theirs)
    with pytest.raises(ValueError, match="the batch has no weights"):
        applies()


# ---- Tracing, and other kinds of autograd ----

CAPTURES = [torch.jit.trace, lambda module, inputs: make_fx(module)(*inputs)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("capture", CAPTURES)
@pytest.mark.parametrize("dtype", ["float32", "float16", "int4"])
def test_a_traced_bag_follows_its_input(capture, dtype):
    module = EmbeddingBag(8, 4, mode="sum", padding_idx=2, dtype=dtype)
    traced = capture(module, (IDS, OFFSETS, WEIGHTS))
    results = []
    for each in traced, module:
        weights = WEIGHTS[:5].clone().requires_grad_()
        out = each(7 - IDS[:5], OFFSETS[:2], weights)
        wanted = [weights, *module.parameters()]
        results.append((out, torch.autograd.grad(out.square().sum(), wanted)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("capture", CAPTURES)
@pytest.mark.parametrize("kind", COLLECTIONS)
def test_what_a_trace_would_miss_is_refused(capture, kind):
    module, batch = Model(kind).bags, KeyedJagged(["f"], IDS, LENGTHS)
    with pytest.raises(RuntimeError, match="a collection cannot be traced"):
        capture(lambda x: x + module(batch), (ROWS[:4],))
    fused = Model(EmbeddingBag, SGD(1)).bags
    with pytest.raises(RuntimeError, match="optimizer= cannot be traced"):
        capture(fused, (IDS, OFFSETS))
    with torch.no_grad():
        assert torch.equal(capture(fused, (7 - IDS, OFFSETS))(IDS, OFFSETS), fused(IDS, OFFSETS))


@every_kind
def test_a_compiled_model_trains_alike(kind):
    model, plain = Model(kind, SGD(0.1)), Model(kind, SGD(0.1))
    batch = (IDS, OFFSETS) if kind is EmbeddingBag else (KeyedJagged(["f"], IDS, LENGTHS),)
    compiled = torch.compile(model.bags, backend="eager")
    for module in compiled, plain.bags, compiled, plain.bags:
        module(*batch).square().sum().backward()
    assert torch.equal(model(), plain())


def test_a_bag_compiles_and_exports_whole():
    module = EmbeddingBag(8, 4)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    exported = torch.export.export(module, (7 - IDS, OFFSETS)).module()
    expected = torch.autograd.grad(out := module(IDS, OFFSETS), module.weight, ROWS[:4])
    assert torch.equal(exported(IDS, OFFSETS), out)
    assert torch.equal(
        *torch.autograd.grad(compiled(IDS, OFFSETS), module.weight, ROWS[:4]), *expected
    )


@every_kind
@pytest.mark.parametrize("learns", [False, True])
def test_a_tangent_is_never_dropped(kind, learns):
    model = Model(kind)
    with torch.set_grad_enabled(learns), forward_ad.dual_level():
        weights = forward_ad.make_dual(WEIGHTS, WEIGHTS)
        with pytest.raises((RuntimeError, TypeError), match=r"forward.mode|tangent"):
            model(weights)


def test_a_second_derivative_is_never_dropped():
    weights = WEIGHTS.clone().requires_grad_()
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(Model(EmbeddingBag)(weights).sum(), weights, create_graph=True)
