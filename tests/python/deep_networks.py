"""Narrow networks of any depth, which between them take in most passes and kinds of plan.

Each family is a model of so many blocks, and a function that draws its inputs.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx import helper
from onnx_support import OPSET, graph, model, node

WIDTH = 32


class Family(NamedTuple):
    model: Callable  # of a depth
    inputs: Callable  # of a batch, a length and a seed


def _normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _stack(block, depth, **shapes):
    """The nodes and weights from x0 to y. In a block, # is its number, and + the next."""
    nodes, weights = [], {}
    for i in range(depth):

        def numbered(kind, inputs, outputs, i=i, **attributes):
            names = [x.replace("#", str(i)).replace("+", str(i + 1)) for x in (inputs, outputs)]
            return node(kind, *names, **attributes)

        nodes += block(numbered)
        for j, (name, shape) in enumerate(shapes.items()):
            fan_in = np.prod(shape[1:]) if len(shape) > 2 else shape[0]
            weights[f"{name}{i}"] = _normal([i, j], *shape) / np.float32(np.sqrt(fan_in))
    return [*nodes, node("Identity", f"x{depth}", "y")], weights


# ---- A transformer with padded texts, whose blocks call a function ----


def _tokens(batch, length, seed):
    random = np.random.default_rng(seed)
    mask = np.arange(length) < random.integers(length // 2, length, (batch, 1))
    return {"ids": random.integers(0, 2048, (batch, length)), "mask": np.int64(mask)}


def _attention_block(n):
    orders = {"q": [0, 2, 1, 3], "k": [0, 2, 3, 1], "v": [0, 2, 1, 3]}
    nodes = [n("LayerNormalization", "x# gain", "h#")]
    for name, order in orders.items():
        nodes += [
            n("MatMul", f"h# w{name}#", f"{name}p#"),
            n("Reshape", f"{name}p# split", f"{name}s#"),
            n("Transpose", f"{name}s#", f"{name}#", perm=order),
        ]
    return [
        *nodes,
        n("MatMul", "q# k#", "s#"),
        n("Div", "s# four", "scaled#"),
        n("Add", "scaled# bias", "masked#"),
        n("Softmax", "masked#", "p#"),
        n("MatMul", "p# v#", "a#"),
        n("Transpose", "a#", "at#", perm=[0, 2, 1, 3]),
        n("Shape", "x#", "shape#"),
        n("Reshape", "at# shape#", "joined#"),
        n("MatMul", "joined# wo#", "o#"),
        n("Add", "o# x#", "r#"),
        n("LayerNormalization", "r# gain", "g#"),
        n("MatMul", "g# up#", "u#"),
        n("Add", "u# b#", "biased#"),
        n("SpelledGelu", "biased#", "e#", domain="local"),
        n("MatMul", "e# down#", "d#"),
        n("Add", "d# r#", "x+"),
    ]


def _transformer(depth):
    gelu = [
        *(
            node("Constant", "", k, value_float=v)
            for k, v in {"r": 2**0.5, "1": 1.0, "h": 0.5}.items()
        ),
        node("Div", "x r", "a"),
        node("Erf", "a", "b"),
        node("Add", "b 1", "c"),
        node("Mul", "x c", "d"),
        node("Mul", "d h", "y"),
    ]
    function = helper.make_function(
        "local", "SpelledGelu", ["x"], ["y"], gelu, [helper.make_opsetid("", OPSET)]
    )
    nodes, weights = _stack(
        _attention_block,
        depth,
        **dict.fromkeys(["wq", "wk", "wv", "wo"], (WIDTH, WIDTH)),
        up=(WIDTH, 2 * WIDTH),
        b=(2 * WIDTH,),
        down=(2 * WIDTH, WIDTH),
    )
    start = [
        node("Gather", "table ids", "x0"),
        node("Cast", "mask", "visible", to=1),
        node("Unsqueeze", "visible middle", "keys"),
        node("Sub", "one keys", "hidden"),
        node("Mul", "hidden lowest", "bias"),
    ]
    weights |= {
        "table": _normal(0, 2048, WIDTH),
        "gain": np.ones(WIDTH, np.float32),
        "split": [0, 0, 2, -1],
        "middle": [1, 2],
        "one": np.float32(1),
        "four": np.float32(4),
        "lowest": np.finfo(np.float32).min,
    }
    return model(start + nodes, _tokens(1, 2, 0), weights, functions=[function])


# ---- Convolutions: full, expanding, depthwise and gated ----


def _images(batch, length, seed):
    return {"image": _normal(seed, batch, 3, 4, length)}


def _conv_block(n):
    return [
        n("Conv", "x# full#", "c#", pads=[1] * 4),
        n("BatchNormalization", "c# ones b# b# ones", "normal#"),
        n("Relu", "normal#", "r#"),
        n("Conv", "r# expand#", "e#"),
        n("HardSwish", "e#", "h#"),
        n("Conv", "h# depthwise#", "d#", pads=[1] * 4, group=2 * WIDTH),
        n("GlobalAveragePool", "d#", "mean#"),
        n("Conv", "mean# excite#", "logit#"),
        n("Sigmoid", "logit#", "gate#"),
        n("Mul", "d# gate#", "gated#"),
        n("Conv", "gated# project#", "p#"),
        n("Add", "p# x#", "x+"),
    ]


def _convnet(depth):
    nodes, weights = _stack(
        _conv_block,
        depth,
        full=(WIDTH, WIDTH, 3, 3),
        b=(WIDTH,),
        expand=(2 * WIDTH, WIDTH, 1, 1),
        depthwise=(2 * WIDTH, 1, 3, 3),
        excite=(2 * WIDTH, 2 * WIDTH, 1, 1),
        project=(WIDTH, 2 * WIDTH, 1, 1),
    )
    start = [
        node("Conv", "image stem", "half", pads=[1] * 4),
        node("MaxPool", "half", "pooled", kernel_shape=[3, 3], pads=[1] * 4),
        node("Concat", "half pooled", "x0", axis=1),
    ]
    weights |= {"stem": _normal(0, WIDTH // 2, 3, 3, 3) / 5, "ones": np.ones(WIDTH, np.float32)}
    # Without samples, conversion would guess 256 for a dynamic height.
    return model(start + nodes, _images(1, 1, 0), weights, shapes={"image": [None, 3, 4, None]})


# ---- Branches and loops that follow the data, and recurrent layers ----


def _sequences(batch, length, seed):
    return {"x0": _normal(seed, batch, length, WIDTH), "flag": np.array(seed % 2 == 0)}


def _control_block(n):
    like = np.zeros((1, 1, 1), np.float32)

    def subgraph(*nodes, inputs=None):
        return graph(nodes, inputs, outputs=[name for x in nodes[-2:] for name in x.output])

    yes = graph([n("MatMul", "x# left#", "l#"), n("Tanh", "l#", "yes#")])
    no = graph([n("MatMul", "x# right#", "no#")])
    body = subgraph(
        n("MatMul", "v inner#", "m#"),
        n("Identity", "go", "again#"),
        n("Tanh", "m#", "next#"),
        inputs={"i": np.int64(0), "go": np.True_, "v": like},
    )
    return [
        n("If", "flag", "chosen#", then_branch=yes, else_branch=no),
        n("Loop", "two _ chosen#", "looped#", body=body),
        n("GRU", "looped# w# r#", "states#", hidden_size=WIDTH, layout=1),
        n("Squeeze", "states# third", "s#"),
        n("Add", "s# x#", "x+"),
    ]


def _control(depth):
    nodes, weights = _stack(
        _control_block,
        depth,
        **dict.fromkeys(["left", "right", "inner"], (WIDTH, WIDTH)),
        **dict.fromkeys("wr", (1, 3 * WIDTH, WIDTH)),
    )
    return model(nodes, _sequences(1, 1, 0), weights | {"two": np.int64(2), "third": [2]})


# ---- A file that is quantized already, but for its last layer ----


def _quantized_block(n):
    def rounded(x, y):
        return [
            n("QuantizeLinear", f"{x} step middle", f"{x}.q"),
            n("DequantizeLinear", f"{x}.q step middle", y),
        ]

    return [
        *rounded("x#", "a#"),
        n("DequantizeLinear", "filter# fine", "f#"),
        n("Conv", "a# f#", "c#", pads=[1] * 4),
        *rounded("c#", "d#"),
        n("Add", "d# a#", "sum#"),
        *rounded("sum#", "s#"),
        n("Transpose", "s#", "rows#", perm=[0, 2, 3, 1]),
        n("DynamicQuantizeLinear", "rows#", "codes# scale# zero#"),
        n("MatMulInteger", "codes# matrix# zero#", "sums#"),
        n("Cast", "sums#", "floats#", to=1),
        n("Mul", "scale# fine", "both#"),
        n("Mul", "floats# both#", "m#"),
        n("Transpose", "m#", "x+", perm=[0, 3, 1, 2]),
    ]


def _quantized(depth):
    nodes, weights = _stack(
        _quantized_block, depth, filter=(WIDTH, WIDTH, 3, 3), matrix=(WIDTH, WIDTH)
    )
    weights = {name: np.int8(np.clip(w * 100, -127, 127)) for name, w in weights.items()}
    weights |= {
        "stem": _normal(0, WIDTH, 3, 1, 1),
        "head": _normal(1, WIDTH, WIDTH),
        "step": np.float32(0.05),
        "middle": np.uint8(128),
        "fine": np.float32(0.007),
    }
    nodes = [
        node("Conv", "image stem", "x0"),
        *nodes,
        node("ReduceMean", "y sides", "mean", keepdims=0),
        node("MatMul", "mean head", "logits"),
    ]
    shapes = {"image": [None, 3, 4, None]}
    return model(nodes, _images(1, 1, 0), weights | {"sides": [2, 3]}, shapes=shapes)


FAMILIES = {
    "transformer": Family(_transformer, _tokens),
    "convnet": Family(_convnet, _images),
    "control": Family(_control, _sequences),
    "quantized": Family(_quantized, _images),
}
