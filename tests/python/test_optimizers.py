"""Weight decay, Adam and schedulers, against torch's optimizers."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import bevel
from bevel import embedding
from bevel.embedding import Collection, Table
from bevel.jagged import KeyedJagged
from bevel.torch import EmbeddingBag, FusedOptimizer

ROWS, DIM = 12, 19


def train(bag, *steppers, steps=30, every_row=False):
    random = torch.Generator().manual_seed(0)
    for _ in range(steps):
        ids = torch.randint(ROWS, (4, 3), generator=random)
        ids = torch.randperm(ROWS, generator=random).view(4, 3) if every_row else ids
        bag.zero_grad()
        (bag(ids) - torch.randn(4, DIM, generator=random)).square().sum().backward()
        for stepper in steppers:
            stepper.step()
    return bag.weight.detach()


def pair(optimizer, sparse=False):
    torch.manual_seed(0)
    stock = torch.nn.EmbeddingBag(ROWS, DIM, sparse=sparse)
    return EmbeddingBag.from_torch(stock, optimizer=optimizer), stock


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.0, 0.5)])
def test_adam_is_sparse_adam(betas):
    ours, stock = pair(embedding.Adam(0.05, 1e-3, betas=betas), sparse=True)
    oracle = torch.optim.SparseAdam(stock.parameters(), 0.05, betas, 1e-3)
    torch.testing.assert_close(train(ours), train(stock, oracle))
    moments = [oracle.state[stock.weight][name] for name in ("exp_avg", "exp_avg_sq")]
    torch.testing.assert_close(ours.optimizer_state, torch.cat(moments, 1))


@pytest.mark.parametrize(
    ("name", "decoupled", "oracle"),
    [
        ("SGD", False, "SGD"),
        ("SGD", True, "SGD"),
        ("Adagrad", False, "Adagrad"),
        ("Adam", False, "Adam"),
        ("Adam", True, "AdamW"),
    ],
)
def test_weight_decay_is_torchs_where_every_row_is_used(name, decoupled, oracle):
    ours, stock = pair(getattr(embedding, name)(0.05, 1e-12, weight_decay=0.3, decoupled=decoupled))
    options = {} if name == "SGD" else {"eps": 1e-12}
    oracle = getattr(torch.optim, oracle)(stock.parameters(), 0.05, weight_decay=0.3, **options)
    torch.testing.assert_close(train(ours, every_row=True), train(stock, oracle, every_row=True))


def test_rowwise_adam_and_rows_that_no_batch_has():
    random = np.random.default_rng(0)
    table = Table.random(ROWS, DIM, "float32", seed=0)
    w, m, h = table.rows.astype(np.float64), np.zeros((ROWS, DIM)), np.zeros((ROWS, 1))
    optimizer = embedding.RowwiseAdam(0.1, betas=(0.8, 0.9), weight_decay=0.2)
    for t in range(1, 9):
        rows, grad = random.permutation(ROWS - 1)[:5], random.normal(size=(5, DIM))
        batch = KeyedJagged(["a"], rows, np.ones(5, int))
        Collection({"t": table}, {"a": "t"}).step(batch, grad, optimizer)
        g = grad + 0.2 * w[rows]
        m[rows] += 0.2 * (g - m[rows])
        h[rows] += 0.1 * ((g * g).mean(1, keepdims=True) - h[rows])
        w[rows] -= 0.1 * (1 - 0.9**t) ** 0.5 / (1 - 0.8**t) * m[rows] / (h[rows] ** 0.5 + 1e-8)
    np.testing.assert_allclose(table.rows, w, atol=2e-6)
    np.testing.assert_allclose(optimizer.state["t"], np.hstack([m, h]), atol=2e-6)


@pytest.mark.parametrize("kind", [embedding.Adam, embedding.RowwiseAdam])
def test_threads_change_no_bit(kind):
    ids = np.random.default_rng(0).zipf(1.2, 20_000) % 3000
    batch, grad = (
        KeyedJagged(["a"], ids, np.full(2000, 10)),
        np.random.default_rng(1).random((2000, 40)),
    )
    results = []
    for threads in 1, 3:
        bevel.set_num_threads(threads)
        table, optimizer = Table.random(3000, 40, "bfloat16", seed=0), kind(weight_decay=0.1)
        Collection({"t": table}, {"a": "t"}).step(batch, grad, optimizer)
        results.append(table.rows.tobytes() + optimizer.state["t"].tobytes())
    assert len(set(results)) == 1


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("weight_decay", -1, "decay is -1"),
        ("betas", (0.9, 1), "betas .* 1"),
        ("weight_decay", np.nan, "decay is nan"),
    ],
)
def test_bad_settings_change_nothing(name, value, words):
    with pytest.raises(ValueError, match=words):
        embedding.Adam(**{name: value})
    ours, stock = pair(embedding.Adam())
    setattr(ours.optimizer, name, value)
    with pytest.raises(ValueError, match=words):
        train(ours)
    assert torch.equal(ours.weight, stock.weight)
    assert not ours.optimizer_state.any()


SCHEDULES = {
    "step": lambda o: lr_scheduler.StepLR(o, 4, 0.5),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.2, total_steps=40),
    "warm-up": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.01), lr_scheduler.CosineAnnealingLR(o, 30)], [5]
    ),
}


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_schedulers_drive_a_fused_optimizer_also_after_resuming(schedule):
    ours, stock = pair(embedding.Adam(0.05), sparse=True)
    fused, oracle = FusedOptimizer(ours.optimizer), torch.optim.SparseAdam(stock.parameters(), 0.05)
    parts, scheduler = [ours, fused, schedule(fused)], schedule(oracle)
    torch.testing.assert_close(train(*parts, steps=12), train(stock, oracle, scheduler, steps=12))

    resumed = pair(embedding.Adam(9))[0]
    fused = FusedOptimizer(resumed.optimizer)
    loaded = [resumed, fused, schedule(fused)]
    for new, old in zip(loaded, parts, strict=True):
        new.load_state_dict(pickle.loads(pickle.dumps(old.state_dict())))
    copied = copy.deepcopy((ours, parts[1]))
    expected = train(stock, oracle, scheduler, steps=12)
    torch.testing.assert_close(train(*loaded, steps=12), expected)
    copied[1].param_groups[0]["lr"] = 7
    assert copied[0].optimizer.lr == 7 != ours.optimizer.lr


def test_a_fused_optimizer_takes_no_parameters():
    with pytest.raises(TypeError, match="trains no parameters"):
        FusedOptimizer(embedding.SGD(1)).add_param_group({"params": [torch.zeros(1)]})
