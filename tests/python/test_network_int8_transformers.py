"""Converting linear layers and tables, and the chains that run them."""

import numpy as np
import pytest
from onnx_support import assert_same_bits, kinds, load, model, node, run, run_everywhere

import bevel


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def error_of(net, converted, inputs):
    (expected,), (got,) = run(net, inputs), run(converted, inputs)
    return np.linalg.norm(got - expected) / np.linalg.norm(expected - expected.mean())


def forms(net):
    return [layer.form for layer in net.layers]


def test_outliers_in_a_norm_need_no_samples():
    rng = np.random.default_rng(0)
    c = {"gain": np.ones(384, np.float32), "w": normal(rng, 384, 200)}
    c["gain"][[7, 300]] = 500
    c["w"][[7, 300]] /= 500
    x = {"x": normal(rng, 20, 384)}
    nodes = [node("LayerNormalization", "x gain", "h"), node("MatMul", "h w", "y")]
    net = load(model(nodes, x, c))
    converted = net.quantize()
    assert forms(converted) == ["rotated"]
    assert error_of(net, converted, x) < 0.02


def test_raw_columns_are_centred_with_samples_and_stay_float_without():
    rng = np.random.default_rng(1)
    spread = np.geomspace(1e-3, 1e5, 64, dtype=np.float32)
    w = normal(rng, 64, 96) / spread[:, None]
    samples = [{"x": (normal(rng, 64, 64) + 50) * spread} for _ in range(5)]
    nodes = [node("Gemm", "x w b", "y")]
    net = load(model(nodes, samples[0], {"w": w, "b": -50 * spread @ w}))
    with pytest.warns(UserWarning, match="columns may have any scales"):
        assert forms(net.quantize()) == ["float"]
    converted = net.quantize(samples[1:])
    assert forms(converted) == ["rotated, centred"]
    assert error_of(net, converted, samples[0]) < 0.02


def test_a_tied_table_is_stored_once(tmp_path):
    """As in GPT-2, a huge feature meets a column that is nearly constant."""
    rng = np.random.default_rng(2)
    c = {"table": normal(rng, 4100, 64), "gain": np.ones(64, np.float32), "w": normal(rng, 64, 64)}
    c["table"][:, 5] = c["table"][:, 5] / 300 - 2
    c["gain"][5] = 300
    ids = {"ids": rng.integers(0, 4100, (2, 9))}
    nodes = [
        node("Gather", "table ids", "e"),
        node("MatMul", "e w", "h"),
        node("LayerNormalization", "h gain", "n"),
        node("Transpose", "table", "head"),
        node("MatMul", "n head", "scores"),
        node("LogSoftmax", "scores", "y"),
    ]
    net = load(model(nodes, ids, c))
    converted = net.quantize()
    assert forms(converted) == ["precise"] * 3
    assert error_of(net, converted, ids) < 0.04
    converted.save(tmp_path / "tied.bevel")
    assert (tmp_path / "tied.bevel").stat().st_size < 1.2 * c["table"].size
    assert_same_bits(run(bevel.Network(tmp_path / "tied.bevel"), ids), run(converted, ids))


def test_attention_is_int16_only_before_an_int8_layer(tmp_path):
    rng = np.random.default_rng(7)
    x = {"x": normal(rng, 1, 2, 9, 32)}
    nodes = [
        node("Attention", "x x x", "heads"),
        node("Transpose", "heads", "tokens", perm=[0, 2, 1, 3]),
        node("Reshape", "tokens shape", "joined"),
        node("LayerNormalization", "joined gain", "normed"),
        node("MatMul", "normed w", "mixed"),
        node("Reshape", "mixed split", "h"),
        node("Attention", "h h h", "again"),
        node("Reshape", "again shape", "last"),
        node("MatMul", "last w", "y"),
    ]
    c = {"shape": [1, 9, 64], "split": [1, 1, 9, 64], "gain": np.ones(64, np.float32)}
    net = load(model(nodes, x, c | {"w": normal(rng, 64, 64) / 8}, "heads h again y"))
    net.quantize().save(tmp_path / "attention.bevel")
    first, h, again, _ = run(bevel.Network(tmp_path / "attention.bevel"), x)
    assert_same_bits([first], run(net, x)[:1])
    alone = model([node("Attention", "h h h", "y", int16=1)], {"h": h})
    assert_same_bits([again], run(load(alone), {"h": h}))


def test_the_column_of_a_lone_huge_weight_is_finer():
    rng = np.random.default_rng(3)
    w = normal(rng, 256, 1536)
    w[3, 100] = 25
    noise = bevel._native.unrotate_weights(*bevel._native.rotate_weights(w, True)) - w
    assert np.delete(noise, 3, 0)[:, 100].std() < noise.std() / 3


@pytest.mark.parametrize("outputs", ["y", "y gated normed"])
def test_chains_give_each_row_the_bits_that_it_has_alone(outputs, tmp_path):
    rng = np.random.default_rng(4)
    c = {name: normal(rng, 48, 160) / 7 for name in ("w_gate", "w_up")}
    c |= {"gain": normal(rng, 48), "w_down": normal(rng, 160, 48), "w_next": normal(rng, 48, 48)}
    nodes = [
        node("RMSNormalization", "x gain", "normed"),
        node("MatMul", "normed w_gate", "gate"),
        node("MatMul", "normed w_up", "up"),
        node("Sigmoid", "gate", "opening"),
        node("Mul", "opening up", "gated"),
        node("MatMul", "gated w_down", "down"),
        node("Add", "down x", "sum"),
        node("LayerNormalization", "sum gain", "h"),
        node("Mul", "h row_weights", "weighed"),
        node("MatMul", "weighed w_next", "y"),
    ]
    inputs = {"x": normal(rng, 3, 67, 48), "row_weights": normal(rng, 3, 67, 1)}
    net = load(model(nodes, inputs, c, outputs)).quantize()
    assert "Linear" not in kinds(net)
    net.save(tmp_path / "chain.bevel")
    _, together = run_everywhere((tmp_path / "chain.bevel").read_bytes(), inputs)
    for sample, first in [(0, 0), (1, 30), (2, 62)]:
        few = np.s_[sample : sample + 1, first : first + 5]
        alone = run(net, {name: x[few] for name, x in inputs.items()})
        assert_same_bits(alone, [y[few] for y in together])
    assert all(t.seconds > 0 for t in net.profile(inputs, 1) if t.kind == "Int8Linear")


def test_a_chain_keeps_its_inner_values_out_of_the_arena(tmp_path):
    rng = np.random.default_rng(5)
    c = {"gain": normal(rng, 32), "up": normal(rng, 32, 1024), "down": normal(rng, 1024, 32)}
    nodes = [
        node("LayerNormalization", "x gain", "h"),
        node("MatMul", "h up", "wide"),
        node("Gelu", "wide", "active"),
        node("MatMul", "active down", "y"),
    ]
    x = {"x": normal(rng, 4096, 32)}
    load(model(nodes, x, c)).quantize().save(tmp_path / "wide.bevel")
    before = bevel.info()["threads"]
    bevel.set_num_threads(2)
    try:
        bevel.Network(tmp_path / "wide.bevel", memory_limit=4096 * 1024 * 4).run(x)
    finally:
        bevel.set_num_threads(before)


@pytest.mark.parametrize("turn", ["Slice", "Transpose"])
def test_steps_that_read_other_rows_are_not_chained(turn):
    rng = np.random.default_rng(6)
    c = {"gain": normal(rng, 192), "w": normal(rng, 192, 192)}
    c |= {"last": [-1], "past": [-999], "axis": [0]}
    nodes = [
        node("LayerNormalization", "x gain", "n"),
        node("MatMul", "n w", "h"),
        node(turn, "h last past axis last" if turn == "Slice" else "h", "turned"),
        node("Sub", "h turned", "y"),
    ]
    x = {"x": normal(rng, 192, 192)}
    (y,), (h,) = (run(load(model(nodes, x, c, name)).quantize(), x) for name in "yh")
    assert_same_bits([y], [h - (h[::-1] if turn == "Slice" else h.T)])
