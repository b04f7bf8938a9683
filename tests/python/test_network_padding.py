"""Skipping padded tokens changes no bit of what an output can see."""

import numpy as np
import pytest
from onnx_support import (
    assert_close,
    assert_same_bits,
    kinds,
    load,
    model,
    node,
    run,
    run_everywhere,
    run_ort,
)

TOKENS, WIDTH, HEADS = 40, 32, 2
LOWEST = np.finfo(np.float32).min
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, dtype=np.float32)


def spell(*lines):
    """From lines such as "Transpose x y perm=0,2,1"."""
    nodes = []
    for kind, *words in map(str.split, lines):
        names = [word for word in words if "=" not in word]
        attributes = {
            key: [int(x) for x in text.split(",") if x] if "," in text else int(text)
            for key, text in (word.split("=") for word in words if "=" in word)
        }
        nodes.append(node(kind, names[:-1], names[-1:], **attributes))
    return nodes


CONSTANTS = {
    **{f"{name}{i}": normal(WIDTH, WIDTH) / 6 for name in ("wq", "wk", "wv", "wo") for i in "01"},
    "gain": normal(WIDTH),
    "positions": normal(TOKENS, WIDTH),
    "filter": normal(WIDTH, WIDTH, 3) / 10,
    "cos": normal(TOKENS, 8),
    "sin": normal(TOKENS, 8),
    "wide": normal(WIDTH, 4096) / 6,
    "narrow": normal(4096, WIDTH) / 64,
    "split": np.array([0, 0, HEADS, -1]),
    "joined": np.array([0, 0, -1]),
    "rows": np.array([-1, WIDTH]),
    "places": np.tile(np.arange(TOKENS), (4, 1)),
    "middle": np.array([1, 2]),
    "last": np.array([-1]),
    "along": np.array([1]),
    "start": np.array([0]),
    "third": np.array([2]),
    "twice": np.array([1, 1, 2, 1, 1]),
    "heads": np.array([0, HEADS, TOKENS, -1]),
    "tokens": np.array([-1, TOKENS, WIDTH]),
    "first": np.array(0),
    "fifth": np.array(4),
    "one": np.float32(1),
    "zero": np.float32(0),
    "lowest": LOWEST,
    "old": np.float32(-10000),
}
KEY_MASK = ["Unsqueeze mask middle keys", "Sub one keys hidden"]
BOOLEAN = [*KEY_MASK[:1], "Cast keys visible to=9"]
SQUARE = ["Transpose keys column perm=0,1,3,2", "Equal column column all", "And visible all square"]
# Each attends from q, k and v to a.
SPELLED = ["Transpose k# t# perm=0,1,3,2", "MatMul q# t# s#"]
STYLES = {
    "additive": (
        [*KEY_MASK, "Mul hidden lowest bias"],
        [*SPELLED, "Add s# bias b#", "Softmax b# p#", "MatMul p# v# a#"],
    ),
    "filled": (
        BOOLEAN,
        [
            *SPELLED,
            "Shape s# n#",
            "Expand visible n# m#",
            "Where m# s# lowest b#",
            "Softmax b# p#",
            "MatMul p# v# a#",
        ],
    ),
    "rotary": (
        [
            *BOOLEAN,
            *SQUARE,
        ],
        [
            "RotaryEmbedding q# cos sin places qr#",
            "RotaryEmbedding k# cos sin places kr#",
            "Attention qr# kr# v# square a# is_causal=1",
        ],
    ),
}
STYLES["grouped"] = (
    [*BOOLEAN, *SQUARE],
    [
        "Slice k# start along along shared#",
        "Unsqueeze shared# third group#",
        "Expand group# twice groups#",
        "Reshape groups# heads repeated#",
        "Attention q# repeated# v# square a#",
    ],
)

STYLES["old"] = ([*KEY_MASK, "Mul hidden old bias"], STYLES["additive"][1])


def layer(index, x, y, attention):
    lines = []
    for name in "qkv":
        lines += [
            f"MatMul {x} w{name}# {name}p#",
            f"Reshape {name}p# split {name}s#",
            f"Transpose {name}s# {name}# perm=0,2,1,3",
        ]
    lines += [
        *attention,
        "Transpose a# at# perm=0,2,1,3",
        "Reshape at# joined aj#",
        "MatMul aj# wo# o#",
        f"Add o# {x} r#",
        f"LayerNormalization r# gain {y}",
    ]
    return [line.replace("#", str(index)) for line in lines]


def encoder(inputs, style="additive", between=("Tanh h0 x1",), head=(), second=None):
    """Its hidden states are h."""
    masks, attention = STYLES[style]
    first = layer(0, "x", "h0", attention)
    # As in exports, the mask is made after the first projections.
    lines = [*first[:9], *masks, *first[9:], *between, *layer(1, "x1", "h", second or attention)]
    return model(spell(*lines, *head), inputs, CONSTANTS)


def spans(*pairs):
    places = np.arange(TOKENS)
    return np.array([(begin <= places) & (places < end) for begin, end in pairs], np.float32)


RIGHT = spans((0, 40), (0, 1), (0, 17), (0, 33))
MASKS = {
    "right": RIGHT,
    "left": spans((0, 40), (39, 40), (7, 40), (3, 21)),
    "holes": RIGHT * (np.arange(TOKENS) % 3 != 1),
    "only holes": spans(*[(0, 40)] * 4) * (np.arange(TOKENS) % 3 != 1),
    "an empty sample": spans((0, 9), (0, 0), (0, 35), (0, 0)),
    "all empty": spans(*[(0, 0)] * 4),
    "none": spans(*[(0, 40)] * 4),
}
MASKS["holes"] = MASKS["holes"].astype(np.float32)
X = normal(4, TOKENS, WIDTH)


def batch(mask):
    return {"x": X, "mask": mask}


@pytest.mark.parametrize("style", STYLES)
def test_outputs_are_zero_at_padding_and_the_same_elsewhere(style):
    proto = encoder(batch(RIGHT), style)
    whole, skipping = load(proto), load(proto, skip_padding=True)
    assert kinds(whole).count("SkipPadding") == 1
    assert_close(run(whole, batch(RIGHT)), run_ort(proto, batch(RIGHT)), atol=1e-4)
    run_everywhere(proto, batch(MASKS["left"]), skip_padding=True)
    for mask in [*MASKS.values(), RIGHT, RIGHT[::-1]]:
        (expected,) = run(whole, batch(mask))
        expected = np.where(mask[..., None] > 0, expected, np.float32(0))
        assert_same_bits(run(skipping, batch(mask)), [expected])


def assert_skips(proto, inputs, is_query_padded=True):
    (expected,) = run(load(proto), inputs)
    assert_close([expected], run_ort(proto, inputs), atol=1e-4)
    got = run(load(proto, skip_padding=True), inputs)
    np.testing.assert_array_equal(
        got[0], expected * RIGHT[..., None] if is_query_padded else expected
    )


def test_projections_of_flat_rows():
    masks, attention = STYLES["additive"]
    lines = ["Reshape x rows flat", *masks, *layer(0, "x", "h", attention)]
    for name in "qkv":
        at = lines.index(f"MatMul x w{name}0 {name}p0")
        lines[at : at + 1] = [f"Gemm flat w{name}0 {name}f", f"Reshape {name}f tokens {name}p0"]
    assert_skips(model(spell(*lines), batch(RIGHT), CONSTANTS), batch(RIGHT))


def test_a_mask_that_comes_after_its_projections():
    late = ["Shape q# n# start=3", "Div n# n# ones#", "Expand bias ones# m#", "Max m# lowest mask#"]
    attention = [*late, *SPELLED, "Add s# mask# b#", *STYLES["additive"][1][3:]]
    lines = [
        *STYLES["additive"][0],
        *layer(0, "x", "x1", attention),
        *layer(1, "x1", "h", attention),
    ]
    assert_skips(model(spell(*lines), batch(RIGHT), CONSTANTS), batch(RIGHT))


def test_queries_of_another_sequence():
    inputs = batch(RIGHT) | {"y": normal(4, 7, WIDTH)}
    masks, attention = STYLES["additive"]
    cross = layer(1, "y", "h", attention)
    for at in 3, 6:
        cross[at] = cross[at].replace(" y ", " memory ")
    lines = [*masks, *layer(0, "x", "memory", attention), *cross]
    proto = model(spell(*lines), inputs, CONSTANTS)
    assert_skips(proto, inputs, is_query_padded=False)
    for name in "left", "an empty sample":
        inputs["mask"] = MASKS[name]
        assert_same_bits(run(load(proto, skip_padding=True), inputs), run(load(proto), inputs))


def test_a_single_sample():
    inputs = {"x": X[2:3], "mask": RIGHT[2:3]}
    proto = encoder(inputs)
    (expected,) = run(load(proto, skip_padding=True), batch(RIGHT))
    assert_same_bits(run(load(proto, skip_padding=True), inputs), [expected[2:3]])


GATE = ["Unsqueeze mask last gate"]
BLIND_HEADS = {
    "classifier": ["Gather h first token axis=1", "Gemm token wq0 pooled", "Tanh pooled y"],
    "first token": ["Gather h first y axis=1"],
    "masked sum": [*GATE, "Mul h gate kept", "ReduceSum kept along y keepdims=0"],
    "expanded mask": [
        *GATE,
        "Shape h size",
        "Expand gate size gates",
        "Mul gates h kept",
        "ReduceSum kept along y",
    ],
    "masked max": [
        *GATE,
        "Cast gate live to=9",
        "Where live h lowest kept",
        "ReduceMax kept along y",
    ],
}
SEEING_HEADS = {
    "mean": ["ReduceMean h along y"],
    "another token": ["Gather h fifth y axis=1"],
    "weighted sum": [*GATE, "Add gate one weights", "Mul h weights kept", "ReduceSum kept along y"],
    "the padding's sum": [
        *GATE,
        "Cast gate live to=9",
        "Where live zero h kept",
        "ReduceSum kept along y",
    ],
    "softmax over tokens": ["Softmax h y axis=1"],
    "norm over tokens": ["LayerNormalization h positions y axis=1"],
}


@pytest.mark.parametrize("head", [*BLIND_HEADS, *SEEING_HEADS])
@pytest.mark.parametrize("skip_padding", [False, True])
def test_poolings_are_unchanged(head, skip_padding):
    lines = (BLIND_HEADS | SEEING_HEADS)[head]
    proto = encoder(batch(RIGHT), head=lines)
    net = load(proto, skip_padding=skip_padding)
    proto.graph.output.add().name = "h"  # which makes it compute every token
    whole = load(proto)
    for mask in [*MASKS.values(), RIGHT * 0.5, RIGHT * 2, RIGHT]:
        np.testing.assert_array_equal(run(net, batch(mask))[0], run(whole, batch(mask))[0])


@pytest.mark.parametrize("head", BLIND_HEADS)
def test_unseen_tokens_are_skipped_unasked(head):
    """The limit leaves no room for the widest layer of all tokens."""
    between = ["MatMul h0 wide up", "Relu up active", "MatMul active narrow x1"]
    proto = encoder(batch(RIGHT), between=between, head=BLIND_HEADS[head])
    net = load(proto, memory_limit=2500 << 10)
    inputs = batch(spans((0, 3), (0, 1), (0, 7), (0, 5)))
    assert_close(run(net, inputs), run_ort(proto, inputs), atol=1e-4)
    with pytest.raises(MemoryError):
        run(net, batch(MASKS["none"]))


@pytest.mark.parametrize(
    "changes",
    [
        {
            "between": [
                "Transpose h0 c perm=0,2,1",
                "Conv c filter f pads=1,1",
                "Transpose f x1 perm=0,2,1",
            ]
        },
        {"between": ["ReduceMean h0 along mean", "Add h0 mean x1"]},
        {"between": ["Transpose h0 c perm=0,2,1", "Shape h0 size", "Reshape c size x1"]},
        {"second": ["Attention q# k# v# a#"]},
        {"second": ["Mul keys lowest other", *SPELLED, "Add s# other b#", *STYLES["old"][1][3:]]},
    ],
    ids=["convolution", "pooling", "scrambled", "no mask", "another mask"],
)
def test_tokens_that_others_see_are_computed(changes):
    proto = encoder(batch(RIGHT), **changes)
    whole, skipping = load(proto), load(proto, skip_padding=True)
    for mask in RIGHT, MASKS["left"]:
        assert_same_bits(run(skipping, batch(mask)), run(whole, batch(mask)))
    assert_close(run(skipping, batch(RIGHT)), run_ort(proto, batch(RIGHT)), atol=1e-4)


def test_layers_that_treat_each_token_alone():
    between = [
        "Add positions h0 placed",
        "Shape placed size",
        "Reshape placed rows flat",
        "Gemm flat wv0 gain mixed",
        "Reshape mixed size x1",
    ]
    head = ["ReduceL2 h last length", "Div h length unit", "Softmax unit y"]
    proto = encoder(batch(RIGHT), between=between, head=head)
    (expected,) = run(load(proto), batch(RIGHT))
    got = run(load(proto, skip_padding=True), batch(RIGHT))
    assert_same_bits(got, [expected * RIGHT[..., None]])


def test_a_failed_check_does_not_outlast_its_inputs():
    second = ["Unsqueeze other middle bias2", *SPELLED, "Add s# bias2 b#", *STYLES["old"][1][3:]]
    agreeing = batch(RIGHT) | {"other": (1 - RIGHT) * LOWEST}
    differing = batch(RIGHT) | {"other": 0 * RIGHT}
    proto = encoder(agreeing, second=second)
    whole, skipping = load(proto), load(proto, skip_padding=True)
    for _ in range(2):
        np.testing.assert_array_equal(
            run(skipping, agreeing)[0], run(whole, agreeing)[0] * RIGHT[..., None]
        )
        assert_same_bits(run(skipping, differing), run(whole, differing))
