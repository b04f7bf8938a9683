"""Jagged arithmetic against torch on each segment, and the gradients of every jagged function."""

import re
import runpy
import sys
import warnings
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.nn.functional import scaled_dot_product_attention

import bevel
import bevel.torch
from bevel import jagged
from bevel.jagged import KeyedJagged

LENGTHS = torch.tensor([2, 0, 4, 1])
OFFSETS, INNER = torch.tensor([0, 2, 2, 6, 7]), torch.tensor([1, 3, 3, 6], dtype=torch.int32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def keyed(values, weights):
    return KeyedJagged(["a", "b"], values, LENGTHS, weights)


def floats(batch):
    return batch.values, batch.weights


REGROUP = jagged.Regroup([{"a": 2, "b": 1}, {"c": 2}], [["c", "a", "c"], ["b"]])
IDS = torch.tensor([5, 0, 3, 7, 1, 6, 2])
FUNCTIONS = {
    "sum": (lambda x: jagged.segment_sum(x, INNER), (7, 3)),
    "sum of batches": (lambda x: jagged.segment_sum(x, INNER, 2), (13,)),
    "mean": (lambda x: jagged.segment_mean(x, INNER), (7, 2, 2)),
    "min": (lambda x: jagged.segment_min(x, OFFSETS), (7,)),
    "max": (lambda x: jagged.segment_max(x, INNER), (7, 3)),
    "softmax": (lambda x: jagged.segment_softmax(x, jagged.lengths_to_offsets(LENGTHS)), (7, 2)),
    "to padded": (lambda x: jagged.to_padded_dense(x, OFFSETS, 3, 0.5), (7, 2)),
    "some to padded": (lambda x: jagged.to_padded_dense(x, INNER, 2), (7,)),
    "from padded": (lambda x: jagged.from_padded_dense(x, OFFSETS), (4, 3, 2)),
    "add": (lambda x, y: jagged.add_dense(x, OFFSETS, y), (7, 2), (4, 3, 2)),
    "add shared": (lambda x, y: jagged.add_dense(x, OFFSETS, y.expand(4, 5, 2)), (7, 2), (5, 2)),
    "multiply": (lambda x, y: jagged.multiply_dense(x, OFFSETS, y), (7, 2), (4, 3, 2)),
    "dense bmm": (lambda x, y: jagged.dense_bmm(x, OFFSETS, y), (7, 2), (4, 2, 3)),
    "jagged bmm": (lambda x, y: jagged.jagged_bmm(x, OFFSETS, y), (7, 2), (7, 3)),
    "regroup": (lambda x, y: tuple(REGROUP([x, y])), (2, 3), (2, 2)),
    "attention": (lambda *x: jagged.attention(*x, OFFSETS), (7, 2), (7, 2), (7, 3)),
    "causal attention": (
        lambda *x: jagged.attention(*x, OFFSETS, causal=True, scale=0.9),
        *[(7, 2, 2)] * 3,
    ),
}
MOVES = {
    "index_select": (
        lambda x, w: floats(jagged.index_select(x, LENGTHS, [2, 0, 2], w)),
        (7, 2),
        (7,),
    ),
    "bucketize": (lambda w: jagged.block_bucketize(IDS, LENGTHS[None], [4], 2, w).weights, (7,)),
    "permute": (lambda x, w: floats(keyed(x, w).permute(["b", "a", "b"])), (7,), (7,)),
    "select": (lambda w: keyed(IDS.numpy(), w).select([1, 1, 0]).weights, (7,)),
    "split and concat": (
        lambda w: KeyedJagged.concat(keyed(IDS, w).split([1, 1])[::-1]).weights,
        (7,),
    ),
}
ALL = FUNCTIONS | MOVES


def inputs_of(shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def results_and_gradients(function, inputs):
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    loss = sum((y * torch.arange(1, y.numel() + 1).view(y.shape).cos()).sum() for y in results)
    return results, torch.autograd.grad(loss, inputs)


@pytest.mark.parametrize("name", ALL)
def test_gradcheck(name):
    function, *shapes = ALL[name]
    inputs = inputs_of(shapes)
    assert gradcheck(function, inputs)
    if "attention" not in name:
        assert gradgradcheck(function, inputs, fast_mode=True)
    with torch.no_grad():
        plain = function(*inputs)
    as_tensors = torch.utils._pytree.tree_map(torch.as_tensor, plain)
    torch.testing.assert_close(function(*inputs), as_tensors, rtol=0, atol=0)


@pytest.mark.parametrize("name", ALL)
def test_compiled_code_has_the_same_gradients(name):
    function, *shapes = ALL[name]
    inputs = inputs_of(shapes, torch.float32)
    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=name in FUNCTIONS)
    with warnings.catch_warnings(action="ignore"):  # that a move breaks the graph
        found = results_and_gradients(compiled, inputs)
    torch.testing.assert_close(found, results_and_gradients(function, inputs))


def test_ties_share_the_gradient_as_in_torch():
    x = torch.tensor([3.0, 3, 1, 5, 5, 5, 0], requires_grad=True)
    ours = results_and_gradients(lambda x: jagged.segment_max(x, [0, 2, 6, 7]), [x])
    stock = results_and_gradients(
        lambda x: torch.stack([y.amax() for y in x.split([2, 4, 1])]), [x]
    )
    torch.testing.assert_close(ours, stock)


def by_segment(function, offsets, *jagged_operands):
    spans = enumerate(pairwise(offsets.tolist()))
    return [function(i, *(x[begin:end] for x in jagged_operands)) for i, (begin, end) in spans]


LONG = jagged.lengths_to_offsets(torch.tensor([1, 0, 0, 33, 7, 150, 32, 0, 64, 2]))
TOTAL, SEGMENTS = int(LONG[-1]), len(LONG) - 1


def agree(ours, oracle, shapes):
    inputs = inputs_of(shapes, torch.float32)
    expected = results_and_gradients(oracle, [x.detach().double().requires_grad_() for x in inputs])
    found = []
    for threads in 1, 3:
        bevel.set_num_threads(threads)
        found.append(results_and_gradients(ours, inputs))
    torch.testing.assert_close(found[0], found[1], rtol=0, atol=0)
    torch.testing.assert_close(found[0], expected, rtol=1e-4, atol=1e-4, check_dtype=False)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("heads", "size", "value_size"), [(1, 32, 32), (3, 5, 19), (2, 130, 8)])
def test_attention_is_torchs_on_each_segment(causal, heads, size, value_size):
    def one(_, *operands):
        by_head = (x.transpose(0, 1) for x in operands)
        return scaled_dot_product_attention(*by_head, is_causal=causal).transpose(0, 1)

    agree(
        lambda *x: jagged.attention(*x, LONG, causal=causal),
        lambda *x: torch.cat(by_segment(one, LONG, *x)),
        [(TOTAL, heads, n) for n in (size, size, value_size)],
    )


@pytest.mark.parametrize(("m", "n"), [(1, 1), (13, 21), (140, 32)])
def test_products_are_torchs_on_each_segment(m, n):
    agree(
        lambda x, y: jagged.dense_bmm(x, LONG, y),
        lambda x, y: torch.cat(by_segment(lambda i, x: x @ y[i], LONG, x)),
        [(TOTAL, m), (SEGMENTS, m, n)],
    )
    agree(
        lambda x, y: jagged.jagged_bmm(x, LONG, y),
        lambda *x: torch.stack(by_segment(lambda _, x, y: x.T @ y, LONG, *x)),
        [(TOTAL, m), (TOTAL, n)],
    )


@pytest.mark.parametrize("max_length", [0, 20, 9000])
def test_a_dense_operand_counts_as_zero_past_its_length(max_length):
    offsets, random = np.array([0, 3, 3, 8003]), np.random.default_rng(0)
    x, y = random.random((8003, 3, 2), np.float32), random.random((3, max_length, 3, 2), np.float32)
    beside = np.zeros_like(x)
    for segment, (begin, end) in enumerate(pairwise(offsets)):
        beside[begin : min(end, begin + max_length)] = y[segment, : end - begin]
    assert np.array_equal(jagged.add_dense(x, offsets, y), x + beside)
    assert np.array_equal(jagged.multiply_dense(x, offsets, y), x * beside)


def test_a_nan_stays_in_its_segment():
    x = np.ones((TOTAL, 8), np.float32)
    x[40] = np.nan
    assert np.flatnonzero(np.isnan(jagged.attention(x, x, x, LONG)[:, 0])).tolist() == [
        *range(34, 41)
    ]


X = np.zeros((7, 2), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: jagged.attention(X, X, X, INNER), ValueError, "offsets"),
        (lambda: jagged.attention(X, X[:, :1], X, OFFSETS), ValueError, "k has"),
        (lambda: jagged.attention(X, X, X[1:], OFFSETS), ValueError, "v has"),
        (lambda: jagged.attention(X, X, np.float64(X), OFFSETS), TypeError, "v has"),
        (lambda: jagged.add_dense(X, OFFSETS, np.zeros((3, 2, 2), "f")), ValueError, "dense has"),
        (lambda: jagged.dense_bmm(X, OFFSETS, np.zeros((4, 3, 2), "f")), ValueError, "dense has"),
        (lambda: jagged.jagged_bmm(X, OFFSETS, X[1:]), ValueError, "other has"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


# ---- As a network ----


class Everything(torch.nn.Module):
    def forward(self, x, lengths, dense):
        offsets = jagged.lengths_to_offsets(lengths)
        heads = x.unflatten(1, (2, 2))
        reductions = jagged.segment_sum, jagged.segment_mean, jagged.segment_min, jagged.segment_max
        return (
            jagged.attention(heads, heads.cos(), heads.sin(), offsets, causal=True, scale=0.7),
            jagged.attention(x, x.cos(), x[:, :3], offsets),
            jagged.add_dense(x, offsets, dense),
            jagged.multiply_dense(x, offsets, dense),
            jagged.dense_bmm(x, offsets, dense),
            jagged.jagged_bmm(x, offsets, x.cos()),
            jagged.segment_softmax(x, offsets),
            jagged.from_padded_dense(jagged.to_padded_dense(x, offsets, 3, 0.5), offsets),
            *(reduce(x, offsets) for reduce in reductions),
        )


def test_a_network_has_every_operator():
    def arguments(lengths):
        return torch.randn(int(lengths.sum()), 4), lengths, torch.randn(len(lengths), 4, 4)

    net = bevel.torch.to_network(Everything(), arguments(torch.tensor([2, 0, 5])))
    for lengths in LONG.diff(), torch.tensor([0, 0]), torch.tensor([1, 1, 1]):
        x, lengths, dense = given = arguments(lengths)
        found = list(net.run({"x": x, "lengths": lengths, "dense": dense}).values())
        expected = list(Everything()(*given))
        torch.testing.assert_close(
            list(map(torch.as_tensor, found)), expected, rtol=1e-4, atol=1e-4
        )
    with pytest.raises(IndexError, match="offsets that rise from 0 to 2"):
        net.run({"x": x[:2], "lengths": lengths, "dense": dense})


def test_the_sequence_example(root, data, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(sys, "argv", ["", str(data / "completejourney"), "--out", str(tmp_path)])
    runpy.run_path(str(root / "examples/train_sequences.py"), run_name="__main__")
    popular, trained, served = map(float, re.findall(r"([\d.]+)% of last", capfd.readouterr().out))
    assert trained > popular
    assert served == pytest.approx(trained, abs=1)
