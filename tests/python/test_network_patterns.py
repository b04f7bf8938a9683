"""Cleanup, spelled-out activations and norms, and elementwise chains."""

import ast
import itertools

import numpy as np
import pytest
from onnx_support import (
    assert_same_bits,
    check,
    kinds,
    load,
    model,
    node,
    run,
    run_everywhere,
)

F = np.float32
OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Div: "Div", ast.Pow: "Pow"}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(F)


def spell(text):
    """Nodes and constants for an expression. Nothing is shared, as in an export."""
    nodes, constants, names = [], {}, (f"v{i}" for i in itertools.count())

    def visit(e):
        if isinstance(e, ast.Name):
            return e.id
        name = next(names)
        if isinstance(e, ast.BinOp):
            nodes.append(node(OPERATORS[type(e.op)], [visit(e.left), visit(e.right)], name))
        elif isinstance(e, ast.Call):
            attributes = {k.arg: ast.literal_eval(k.value) for k in e.keywords}
            nodes.append(node(e.func.id, [visit(a) for a in e.args], name, **attributes))
        else:
            constants[name] = np.array(
                ast.literal_eval(e), np.int64 if isinstance(e, ast.List) else F
            )
        return name

    visit(ast.parse(text, mode="eval").body)
    return nodes, constants


def fused(text, inputs, weights=None):
    nodes, constants = spell(text)
    return kinds(check(nodes, inputs, constants | (weights or {}), opset=20)[0])


TANH = "Tanh(0.7978845608 * (x + 0.044715 * x ** 3))"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x * (Erf(x / 1.41421356) + 1) * 0.5", "Gelu"),
        ("x * 0.5 * (1 + Erf(x / 1.41421356))", "Gelu"),
        ("x * (0.5 * (Erf(x * 0.70710678) + 1))", "Gelu"),
        (f"0.5 * x * (1 + {TANH})", "Gelu"),
        ("x * (0.5 * (1 + Tanh(0.7978845608 * (x + 0.044715 * (x * (x * x))))))", "Gelu"),
        ("0.5 * x * (1 + Tanh(x * 0.7978845608 * (1 + 0.044715 * x * x)))", "Gelu"),
        ("x * Sigmoid(x)", "Swish"),
        ("Sigmoid(1.702 * x) * x", "Swish"),
        ("x * HardSigmoid(x, alpha=0.16666667)", "HardSwish"),
        ("x * Clip(x + 3, 0, 6) / 6", "HardSwish"),
        ("x * (Clip(x + 3, 0, 6) / 6)", "HardSwish"),
        ("Clip(x + 3, 0, 6) / 6", "HardSigmoid"),
        ("x * (Erf(x / 1.41) + 1) * 0.5", "Elementwise"),
        ("x * (Erf(z / 1.41421356) + 1) * 0.5", "Elementwise"),
        ("x * Sigmoid(x + 1)", "Elementwise"),
        ("x * HardSigmoid(x)", "Elementwise"),
        ("x * Clip(x + 3, 0, 5) / 6", "Elementwise"),
    ],
)
def test_activations(text, expected):
    assert fused(text, {"x": 3 * normal(5, 33), "z": normal(33, seed=1)}) == [expected]


def test_an_activation_of_a_product():
    inputs = {"x": normal(5, 33), "z": normal(33, seed=1)}
    nodes, constants = spell("x * z * 0.5 * (1 + Erf(x * z / 1.41421356))")
    _, got = check(nodes, inputs, constants)
    assert_same_bits(got, check(spell("Gelu(x * z)")[0], inputs)[1])


def layer_norm(axes, other=None):
    d = f"(x - ReduceMean(x, {other or axes}))"
    return f"{d} / Sqrt(ReduceMean({d} ** 2, {axes}) + 1e-3)"


def group_norm(groups, shape="Shape(x)"):
    grouped = f"Reshape(x, [0, {groups}, -1])"
    return f"Reshape(InstanceNormalization({grouped}, one{groups}, zero{groups}), {shape})"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (layer_norm([-1]) + " * w + b", "LayerNormalization"),
        (layer_norm([-2, -1]) + " * w", "LayerNormalization"),
        (layer_norm([-1]) + " * c + d", "LayerNormalization"),
        (layer_norm([-1]), "Normalize"),
        ("c * (" + layer_norm([1]) + ") + d", "Normalize"),
        (layer_norm([-1], [1]) + " * w", "ReduceMean Sub RMSNormalization"),
        (
            "w * Cast(Cast(x, to=1) * (1 / Sqrt(ReduceMean(x ** 2, [-1]) + 1e-6)), to=1)",
            "RMSNormalization",
        ),
        ("Reciprocal(Sqrt(1e-6 + ReduceMean(x * x, [-1]))) * x * w", "RMSNormalization"),
        ("x * (ReduceMean(x * x, [-1]) + 1e-6) ** -0.5 * w + b", "Normalize"),
        (f"Relu({group_norm(3)} * c + d)", "Shape NormalizeGroups"),
        (f"Relu({group_norm(4)} * c + d)", "Shape NormalizeGroups"),
        (f"{group_norm(3, [2, 6, 4, 19])} * w + b", "NormalizeGroups"),
        (f"Relu({group_norm(3, [0, 0, 8, -1])})", "NormalizeGroups"),
        ("Relu(InstanceNormalization(x, one6, one6))", "InstanceNormalization"),
        ("Tanh(Relu(BatchNormalization(x, one6, one6, one6, one6)))", "BatchNormalization Tanh"),
    ],
)
def test_norms(text, expected):
    weights = {
        "w": normal(19),
        "b": normal(19, seed=1),
        "c": normal(6, 1, 1),
        "d": normal(6, 1, 1, seed=1),
    }
    for n in (3, 4, 6):
        weights |= {f"one{n}": np.ones(n, F), f"zero{n}": np.zeros(n, F)}
    assert fused(text, {"x": 1 + normal(2, 6, 4, 19)}, weights) == expected.split()


def test_only_exact_identities_go():
    x = {"x": F([-0.0, 0, 1, np.inf])}
    assert fused("Neg(Identity(1 * x / 1 - 0))", x) == ["Neg"]
    assert fused("Identity(x)", x) == []
    assert fused("x + 0", x) == ["Add"]
    assert fused("x * one", x, {"one": np.ones((1, 1), F)}) == ["Mul"]
    assert fused("Cast(Cast(Cast(x, to=9), to=1), to=1)", x) == ["Cast", "Cast"]


def test_only_equal_nodes_merge():
    x = {"x": normal(4, 4)}
    assert fused("Concat(Softmax(x * 2), Softmax(x * 2), axis=0)", x) == [
        "Mul",
        "Softmax",
        "Concat",
    ]
    assert fused("Concat(Softmax(x, axis=0), Softmax(x, axis=1), x * 2, x * 3, axis=0)", x) == [
        "Softmax",
        "Softmax",
        "Mul",
        "Mul",
        "Concat",
    ]


@pytest.mark.parametrize("seed", range(30))
def test_a_chain_has_the_bits_of_its_nodes(seed):
    random = np.random.default_rng(seed)
    dtype = np.int32 if seed % 5 == 0 else F
    unary = ["Neg", "Abs", "Relu"] + (
        [] if dtype is np.int32 else ["Sigmoid", "Elu", "Gelu", "Floor"]
    )
    shapes = [(3, 50, 37), (37,), (3, 1, 1), (50, 1), (), (3, 50, 37)]
    arrays = {f"a{i}": np.asarray(3 * normal(*shapes[i % 6], seed=i), dtype) for i in range(12)}
    constants = {name: arrays.pop(name) for name in ("a1", "a5", "a10")}

    def expression(size):
        if size == 0:
            return f"a{random.integers(12)}"
        if random.random() < 0.3:
            return f"{random.choice(unary)}({expression(size - 1)})"
        kind, left = random.choice(["Add", "Sub", "Mul", "Max"]), random.integers(size)
        return f"{kind}({expression(left)}, {expression(size - 1 - left)})"

    nodes, _ = spell(f"Abs({expression(random.integers(1, 14))} - a0)")
    net, got = run_everywhere(model(nodes, arrays, constants), arrays)
    apart = load(model(nodes, arrays, constants, [n.output[0] for n in nodes]))
    assert "Elementwise" in kinds(net)
    assert "Elementwise" not in kinds(apart)
    assert_same_bits(got, run(apart, arrays)[-1:])


@pytest.mark.parametrize(
    ("names", "sources", "parameters"),
    [
        ("Neg", [0, 0, 0], 2),
        ("Not ", [0, 0, 0], 2),
        ("Neg ", [1, 0, 0], 2),
        ("Neg ", [8, 0, 0], 2),
        ("Add ", [0, -1, 0], 2),
        ("Neg ", [0, 0], 2),
        ("Neg ", [0, 0, 0], 1),
        ("Neg ", [0] * 6, 4),
        ("Neg " * 9, [0] * 27, 18),
    ],
)
def test_a_damaged_chain_is_refused(names, sources, parameters):
    x = {"x": normal(3)}
    chain = node(
        "Elementwise", "x", "y", kinds=names, sources=sources, parameters=[0.0] * parameters
    )
    with pytest.raises(ValueError, match="do not make a chain"):
        run(load(model([chain], x)), x)
