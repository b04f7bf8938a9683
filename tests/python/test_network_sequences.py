"""Sequences of tensors, Scan, and the rarer operators that exporters write."""

import numpy as np
import onnx
import pytest
from onnx_support import (
    assert_close,
    assert_same_bits,
    check,
    load,
    node,
    run,
    run_everywhere,
    run_ort,
)

X = np.random.default_rng(0).normal(size=(2, 7, 3)).astype(np.float32)


def parse(body, inputs="float[b, n, 3] x", outputs="float[] y"):
    text = f'<ir_version: 10, opset_import: ["": 20]> g ({inputs}) => ({outputs}) {{ {body} }}'
    return onnx.parser.parse_model(text)


def number(name, value):
    return f"{name} = Constant<value_int{'s' * (type(value) is list)} = {value}>()\n"


def agrees(proto, **inputs):
    net, got = run_everywhere(proto, inputs)
    assert_close(got, run_ort(proto, inputs))
    return net, got


@pytest.mark.parametrize(
    ("split", "options"), [(None, ""), (None, ", keepdims = 0"), (3, ""), ([4, 0, 2, 1], "")]
)
@pytest.mark.parametrize("position", [0, 2, -1])
def test_a_split_is_indexed(split, options, position):
    body = number("i", position) + (number("sizes", split) if split else "")
    body += f"s = SplitToSequence<axis = -2{options}>(x{', sizes' * bool(split)})"
    body += " y = SequenceAt(s, i) n = SequenceLength(s)"
    agrees(parse(body, outputs="float[] y, int64 n"), x=X)


def test_sequences_that_share_items_stay_apart(tmp_path):
    body = (
        number("one", 1)
        + """
        a = Neg(x) b = Exp(x) c = Abs(x)
        first = SequenceConstruct(x) stem = SequenceInsert(first, a)
        left = SequenceInsert(stem, b) right = SequenceInsert(stem, c)
        middle = SequenceInsert(left, c, one) short = SequenceErase(right, one)
        y = ConcatFromSequence<axis = 1>(middle)
        z = ConcatFromSequence<axis = -1, new_axis = 1>(short)"""
    )
    net, got = agrees(parse(body, outputs="float[] y, float[] z"), x=X)
    net.save(tmp_path / "net")
    assert_same_bits(run(type(net)(tmp_path / "net"), {"x": X}), got)


def test_an_item_is_not_overwritten_while_its_sequence_lives():
    body = (
        number("zero", 0)
        + """
        a = Exp(x) s = SequenceConstruct(a) b = Add(a, x) where = NonZero(b)
        c = Sin(b) kept = SequenceAt(s, zero) y = Mul(kept, c)"""
    )
    agrees(parse(body, outputs="float[] y, int64[] where"), x=X)


def test_a_loop_appends_in_linear_work():
    """A copy of the list on each trip would pass the limit on a plan's size."""
    body = """
        rows = SplitToSequence<axis = 1>(x) n = SequenceLength(rows) none = SequenceEmpty()
        all = Loop<body = trip (int64 i, bool go, seq(float[]) s) => (bool on, seq(float[]) t) {
            on = Identity(go) row = SequenceAt(rows, i) item = Neg(row) t = SequenceInsert(s, item)
        }>(n, "", none)
        y = ConcatFromSequence<axis = 1>(all)"""
    net, _ = agrees(parse(body), x=X)
    long = np.tile(X, (1, 400, 1))
    assert_same_bits(run(net, {"x": long}), [-long])


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("y = Relu(s)", TypeError, "'s' is a sequence, expected a tensor"),
        ("y = Identity(s)", TypeError, "is a sequence|is declared as"),
        ("t = SequenceInsert(s, s) y = SequenceAt(t, i)", TypeError, "'s' is a sequence"),
        ("y = SequenceAt(x, i)", TypeError, "'x' is not a sequence"),
        ("y = SequenceAt(s, i)", IndexError, "index 5, out of range for a size of 2"),
        ("t = SplitToSequence(x, sizes) y = SequenceAt(t, i)", ValueError, "do not add up"),
        ("t = SequenceEmpty() y = ConcatFromSequence<axis = 0>(t)", ValueError, "'t' is empty"),
    ],
)
def test_refusals(body, error, message):
    proto = parse(number("i", 5) + number("sizes", [1, 2]) + "s = SplitToSequence(x) " + body)
    with pytest.raises(error, match=message):
        run(load(proto), {"x": X})


@pytest.mark.parametrize("reverses", [[0, 0], [1, 0], [0, 1]])
def test_scan_along_any_axis(reverses):
    body = f"""
        start = ReduceSum<keepdims = 0>(x, axes)
        last, y = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [-1],
            scan_input_directions = {reverses[:1]}, scan_output_directions = {reverses[1:]},
            body = step (float[b, 3] s, float[b, 3] row) => (float[b, 3] t, float[b, 3] out) {{
                sum = Add(s, row) t = Tanh(sum) out = Neg(t)
            }}>(start, x)"""
    agrees(parse(number("axes", [1]) + body, outputs="float[] last, float[] y"), x=X)


def test_col2im_adds_overlapping_blocks():
    x = np.random.default_rng(1).normal(size=(2, 19 * 6, 4 * 7)).astype(np.float32)
    fold = node("Col2Im", "x image block", "y", strides=[2, 1], dilations=[1, 2], pads=[1] * 4)
    check([fold], {"x": x}, {"image": np.int64([7, 7]), "block": np.int64([3, 2])})
