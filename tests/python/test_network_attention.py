"""Attention in networks: ONNX's operators, and the spellings of torch's exporters."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_support import (
    assert_close,
    assert_same_bits,
    check,
    kinds,
    load,
    model,
    node,
    run,
    run_everywhere,
)

LOWEST = np.finfo(np.float32).min


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def heads(batch, count, queries, keys, size, value_size=None, shared=None):
    return {
        "q": normal(batch, count, queries, size),
        "k": normal(batch, shared or count, keys, size)[..., ::-1].copy(),
        "v": normal(batch, shared or count, keys, value_size or size) + 1,
    }


def check_reference(nodes, inputs):
    proto = model(nodes, inputs, opset=25)
    _, got = run_everywhere(proto, inputs)
    assert_close(got, ReferenceEvaluator(proto).run(None, inputs))
    return got


@pytest.mark.parametrize(
    ("queries", "keys", "size", "value_size"),
    [(n, 13 - n, 3 * n, 5 * n) for n in range(1, 13)]
    + [(16, 16, 32, 32), (25, 97, 64, 64), (57, 200, 8, 24), (70, 7, 128, 1)],
)
def test_sizes(queries, keys, size, value_size):
    check_reference([node("Attention", "q k v", "y")], heads(2, 3, queries, keys, size, value_size))


@pytest.mark.parametrize("shape", [(45,), (40, 45), (2, 1, 1, 45), (4, 40, 45), (2, 4, 40, 30)])
@pytest.mark.parametrize("is_boolean", [False, True])
def test_masks_with_grouped_heads(shape, is_boolean):
    mask = normal(*shape)
    mask[..., :3] = mask[..., -5:] = mask[mask < -1] = -np.inf
    if len(shape) > 1 and shape[-2] > 1:
        mask[..., 35, :] = -np.inf
    inputs = heads(2, 4, 40, 45, 8, shared=2) | {"m": mask > -np.inf if is_boolean else mask}
    check_reference([node("Attention", "q k v m", "y", scale=0.2)], inputs)


@pytest.mark.parametrize(
    "attributes",
    [
        {"is_causal": 1},
        {"is_causal": 1, "left_window_size": 5},
        {"left_window_size": 0, "right_window_size": 3},
        {"softcap": 1.5},
    ],
)
@pytest.mark.parametrize("cache", ["none", "past", "lengths"])
def test_windows_and_caches(attributes, cache):
    inputs = heads(3, 2, 70, 80, 8)
    names, outputs = "q k v", "y"
    if cache == "past":
        inputs |= {"pk": normal(3, 2, 9, 8), "pv": normal(3, 2, 9, 8) * 2, "m": normal(70, 89)}
        names, outputs = "q k v m pk pv", "y k2 v2"
    elif cache == "lengths":
        inputs["n"] = np.array([80, 41, 0])
        names = "q k v _ _ _ n"
    check_reference([node("Attention", names, outputs, **attributes)], inputs)


@pytest.mark.parametrize("mode", range(4))
def test_merged_heads_and_the_scores(mode):
    inputs = {"q": normal(2, 5, 16), "k": normal(2, 7, 8), "v": normal(2, 7, 6), "m": normal(5, 7)}
    inputs["m"][2] = -np.inf
    attributes = {"q_num_heads": 4, "kv_num_heads": 2, "qk_matmul_output_mode": mode}
    if mode > 0:
        attributes["softcap"] = 2.0
    check_reference([node("Attention", "q k v m", "y k2 v2 s", **attributes)], inputs)


@pytest.mark.parametrize("int16", [0, 1])
@pytest.mark.parametrize("fill", [-np.inf, LOWEST, -10000])
def test_hidden_keys_change_no_bit(fill, int16):
    inputs = heads(1, 2, 20, 150, 16)
    visible = np.zeros(150, bool)
    visible[3:20] = visible[31:120:2] = True
    short = inputs | {name: inputs[name][:, :, visible] for name in "kv"}
    inputs["m"] = np.where(visible, 0, fill).astype(np.float32)
    expected = run(load(model([node("Attention", "q k v", "y", int16=int16)], short)), short)
    _, got = run_everywhere(model([node("Attention", "q k v m", "y", int16=int16)], inputs), inputs)
    assert_same_bits(got, expected)


def in_float_and_int16(inputs, before=(), names="q k v", **attributes):
    exact, rounded = (
        model([*before, node("Attention", names, "y", int16=int16, **attributes)], inputs)
        for int16 in (0, 1)
    )
    return run(load(exact), inputs)[0], run_everywhere(rounded, inputs)[1][0]


@pytest.mark.parametrize(
    ("queries", "keys", "size", "value_size", "attributes"),
    [
        (1, 1, 1, 1, {}),
        (7, 9, 5, 3, {"softcap": 1.5}),
        (16, 16, 32, 32, {}),
        (33, 201, 64, 64, {}),
        (70, 70, 80, 20, {"is_causal": 1, "left_window_size": 5}),
    ],
)
def test_int16_is_close_at_any_scale_of_each_token(queries, keys, size, value_size, attributes):
    inputs = heads(2, 4, queries, keys, size, value_size, shared=2)
    inputs["q"] *= 1e-9
    inputs["k"] *= 1e9
    inputs["v"] *= np.geomspace(1e-12, 1e12, keys, dtype=np.float32)[:, None]
    exact, rounded = in_float_and_int16(inputs, **attributes)
    errors = abs(rounded - exact).max(-1) / abs(exact).max(-1)
    assert errors.max() < 3e-3
    assert size == 1 or np.median(errors) > 1e-5


def test_int16_takes_keys_whose_features_lie_apart():
    inputs = heads(1, 2, 5, 40, 8)
    turned = inputs | {"k": inputs["k"].swapaxes(2, 3).copy()}
    back = [node("Transpose", "k", "kt", perm=[0, 1, 3, 2])]
    assert_same_bits(in_float_and_int16(turned, back, "q kt v"), in_float_and_int16(inputs))


@pytest.mark.parametrize("keys", [15, 16, 4096, 4097])
def test_int16_sums_of_equal_codes_do_not_overflow(keys):
    ones = np.ones((1, 1, keys, 6), np.float32)
    inputs = {"q": ones[:, :, :2] * 3, "k": ones * 3, "v": -ones}
    inputs["k"][:, :, 0], inputs["v"][:, :, 0] = -3, 1
    exact, rounded = in_float_and_int16(inputs)
    np.testing.assert_allclose(rounded, exact, rtol=4e-3 if keys <= 4096 else 0)


@pytest.mark.parametrize("name", "qkv")
@pytest.mark.parametrize("wild", [np.nan, np.inf])
def test_int16_hides_nothing_that_is_not_finite(name, wild):
    inputs = heads(2, 1, 3, 5, 4)
    inputs[name][0, 0, 1, 2] = wild
    _, rounded = in_float_and_int16(inputs)
    assert np.isnan(rounded[0, 0, 1]).all()
    assert np.isfinite(rounded[1]).all()


def test_no_keys_give_zeros():
    inputs = heads(2, 2, 3, 0, 4)
    (y,) = run(load(model([node("Attention", "q k v", "y")], inputs)), inputs)
    np.testing.assert_array_equal(y, np.zeros((2, 2, 3, 4), np.float32), strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": normal(2, 3, 6, 8), "v": normal(2, 3, 6, 8)}, "cannot share 3 heads"),
        ({"k": normal(2, 4, 6, 7)}, "head size"),
        ({"v": normal(2, 4, 5, 8)}, "heads and tokens"),
        ({"m": normal(4, 6)}, "broadcast"),
        ({"q": normal(2, 5, 32)}, "q_num_heads is 0"),
    ],
)
def test_refusals(change, message):
    inputs = heads(2, 4, 5, 6, 8) | {"m": normal(5, 6)} | change
    with pytest.raises(ValueError, match=message):
        run(load(model([node("Attention", "q k v m", "y")], inputs)), inputs)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("rotated", [4, 8])
@pytest.mark.parametrize("shape", [(2, 3, 5, 8), (2, 5, 24)])
def test_rotary_embedding(interleaved, rotated, shape):
    angles = normal(9, rotated // 2)
    inputs = {"x": normal(*shape), "c": np.cos(angles), "s": np.sin(angles)}
    inputs["p"] = np.arange(10).reshape(2, 5) % 9
    attributes = {"interleaved": interleaved, "rotary_embedding_dim": rotated, "num_heads": 3}
    check([node("RotaryEmbedding", "x c s p", "y", **attributes)], inputs)


# ---- Spelled out. The steps go from "s", the product, to "t". ----

NUMBERS = {"two": 2, "zero": 0, "inf": -np.inf, "lowest": LOWEST, "mild": -3}
CONSTANTS = {name: np.float32(x) for name, x in NUMBERS.items()} | {
    "windows": np.array([1, 2, 3, 35, 37]),
    "flat": np.array([-1, 3, 35, 37]),
}
SPELLINGS = {
    "plain": ["Div s two t"],
    "masked": ["Mul two s a", "Add keys a b", "Add b bias t"],
    "masked twice": ["Add s keys a", "Add a keys t"],
    "all hidden": ["Where hidden lowest zero m", "Add s m t"],
    "filled": ["Where hidden inf s t"],
    "filled mildly": ["Where hidden s mild t"],
    "filled, then masked": ["Where hidden lowest s a", "Add a keys t"],
    "biased, then filled": ["Add s bias a", "Add a keys b", "Where hidden lowest b t"],
    "filled like the scores": ["Shape s n", "Expand hidden n m", "Where m lowest s t"],
    "in windows": ["Add s bias a", "Reshape a windows b", "Add b shifts c", "Reshape c flat t"],
    # These are planned node by node.
    "scaled late": ["Add s bias a", "Div a two t"],
    "scaled by a tensor": ["Mul s bias t"],
    "biased, then filled mildly": ["Add s bias a", "Where hidden mild a t"],
    "widened": ["Add s wide t"],
}


def spell(*lines):
    return [node(words[0], words[1:-1], words[-1:]) for words in map(str.split, lines)]


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("zeroes_nan", [False, True])
def test_spellings(name, zeroes_nan):
    hidden = normal(2, 1, 35, 37) > 0.5
    hidden[1, 0, 4] = hidden[..., 30:] = True
    inputs = heads(2, 3, 35, 37, 8) | {
        "keys": np.where(normal(2, 1, 1, 37) > 0, LOWEST, np.float32(0)),
        "bias": normal(3, 35, 37),
        "shifts": normal(2, 1, 35, 37),
        "wide": normal(2, 1, 1, 1, 37),
        "hidden": hidden,
    }
    guard = ["IsNaN w nan", "Where nan zero w p"] if zeroes_nan else []
    nodes = [
        node("Transpose", "k", "kt", perm=[0, 1, 3, 2]),
        *spell("Div q two qs", "Mul two kt ks", "MatMul qs ks s", *SPELLINGS[name]),
        *spell("Softmax t w", *guard, f"MatMul {'p' if zeroes_nan else 'w'} v y"),
    ]
    net, _ = check(nodes, inputs, CONSTANTS)
    assert kinds(net)[-1] == "FusedAttention"
    assert not {"MatMul", "Softmax"} & set(kinds(net))


@pytest.mark.parametrize(
    ("q", "k", "v", "axis"),
    [
        ((5, 4), (4, 6), (6, 3), 1),
        ((7, 5, 4), (7, 4, 6), (6, 3), 2),
        ((2, 3, 2, 5, 4), (2, 3, 1, 4, 6), (3, 1, 6, 3), -1),
        ((1, 5, 4), (2, 3, 4, 6), (3, 6, 3), -1),
        ((3, 5, 4), (3, 4, 6), (3, 6, 3), 1),
        ((3, 5, 4), (3, 4, 6), (2, 1, 6, 3), -1),
        ((4,), (3, 4, 6), (6,), -1),
        ((0, 5, 4), (0, 4, 6), (0, 6, 3), -1),
    ],
)
@pytest.mark.parametrize("opset", [11, 23])
def test_any_ranks(q, k, v, axis, opset):
    nodes = [*spell("MatMul q k s", "Add s m t"), node("Softmax", "t", "w", axis=axis)]
    inputs = {"q": normal(*q), "k": normal(*k), "v": normal(*v), "m": normal(6)}
    net, _ = check(nodes + spell("MatMul w v y"), inputs, opset=opset)
    assert kinds(net) == ["FusedAttention"]


@pytest.mark.parametrize("merged", [(-1, 6, 4), (-1, 4, 6)])
def test_keys_transposed_between_reshapes(merged):
    nodes = [
        node("Reshape", "k merged", "a"),
        node("Transpose", "a", "b", perm=[0, 2, 1]),
        *spell("Reshape b shape kt", "MatMul q kt s", "Softmax s w", "MatMul w v y"),
    ]
    shapes = {"merged": np.array(merged), "shape": np.array([2, 3, 4, 6])}
    net, _ = check(nodes, heads(2, 3, 5, 6, 4), shapes)
    assert kinds(net) == ["TransposeMatrices", "FusedAttention"]


def test_heads_in_one_batch_axis():
    """As nn.MultiheadAttention has them, in [tokens, batch * heads, size]."""
    nodes = [
        node("Transpose", "q", "qt", perm=[1, 0, 2]),
        node("Transpose", "k", "kt", perm=[1, 2, 0]),
        node("Transpose", "v", "vt", perm=[1, 0, 2]),
        *spell("MatMul qt kt s", "Add m s t", "Softmax t w", "MatMul w vt y"),
    ]
    inputs = {
        "q": normal(9, 6, 8),
        "k": normal(7, 6, 8),
        "v": normal(7, 6, 4),
        "m": normal(6, 1, 7),
    }
    net, _ = check(nodes, inputs)
    assert kinds(net)[-1] == "FusedAttention"


def test_weights_that_are_an_output_stay():
    nodes = spell("MatMul q k s", "Softmax s w", "MatMul w v y")
    net, _ = check(nodes, heads(2, 3, 5, 4, 4), outputs="y w")
    assert "Softmax" in kinds(net)


def test_nan_stays_in_its_row():
    inputs = heads(2, 1, 20, 20, 20)
    inputs["q"][0, 0, 7, 2] = np.nan
    _, (y,) = check(spell("MatMul q k s", "Softmax s w", "MatMul w v y"), inputs)
    assert np.isnan(y[0, 0, 7]).all()
    assert np.isnan(y).sum() == 20
