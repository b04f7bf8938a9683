"""Writes standard nodes, by a rule for each kind that is Bevel's own."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from bevel.torch._static.contents import Contents, Operation

Rule = TypeVar("Rule", bound=Callable[..., Any])

_RULES: dict[str, Callable[..., Any]] = {}
_FUSED = "activation", "activation_parameters"
_ROUNDINGS = "int16", "multiplies"  # attributes that only choose how a node rounds


def spells(*kinds: str) -> Callable[[Rule], Rule]:
    """A rule takes the writer, the names of the node's inputs, and its attributes, as lists."""

    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


class Writer:
    def __init__(self, source: Contents) -> None:
        self.constants = {name: np.asarray(array) for name, array in source.constants.items()}
        self.codes = source.codes()
        self.nodes: list[Operation] = []
        self.source: Operation
        self._count = 0

    def _new_name(self) -> str:
        self._count += 1
        return f"{self.source.outputs[0]}%{self._count}"

    def constant(self, value: Any) -> str:
        """Python's floats are float32, and its integers int64."""
        array = np.asarray(value)
        is_plain = not isinstance(value, np.ndarray | np.generic) and array.dtype.kind == "f"
        self.constants[name := self._new_name()] = array.astype(np.float32) if is_plain else array
        return name

    def node(self, kind: str, *inputs: Any, count: int = 1, **attributes: Any) -> Any:
        """An input that is not a name is a constant. It gives a name, or a tuple of ``count``."""
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        while names and not names[-1]:
            names.pop()
        outputs = tuple(self._new_name() for _ in range(count))
        lists = {k: v if isinstance(v, str | list) else [v] for k, v in attributes.items()}
        self.nodes.append(Operation(kind, self.source.name, tuple(names), outputs, lists))
        return outputs if count > 1 else outputs[0]

    def optional(self, kind: str, x: str, other: str) -> str:
        return str(self.node(kind, x, other)) if other else x

    def activate(self, x: str, attributes: dict[str, Any], key: str = "activation") -> str:
        """Applies the activation that a node has fused, and takes it out of ``attributes``."""
        kind, parameters = attributes.pop(key, "None"), attributes.pop(f"{key}_parameters", (0, 0))
        return str(self.function(kind, x, *parameters))

    def function(self, kind: str, x: str, alpha: float = 0, beta: float = 0) -> Any:
        """A function of one value, with the parameters that activations and chains give it."""
        node = self.node
        match kind:
            case "None":
                return x
            case "Clip" if (alpha, beta) == (0, math.inf):
                return node("Relu", x)
            case "Clip":
                return node(kind, x, *(b if math.isfinite(b) else "" for b in (alpha, beta)))
            case "Gelu" | "GeluTanh":
                return node("Gelu", x, approximate="none" if kind == "Gelu" else "tanh")
            case "Swish":
                return node("Mul", x, node("Sigmoid", x if alpha == 1 else node("Mul", x, alpha)))
            case "LeakyRelu" | "Elu" | "Celu" | "ThresholdedRelu":
                return node(kind, x, alpha=alpha)
            case "HardSigmoid":
                return node(kind, x, alpha=alpha, beta=beta)
            case "Selu":
                return node(kind, x, alpha=alpha, gamma=beta)
            case "Shrink":
                return node(kind, x, lambd=alpha, bias=beta)
        return node(kind, x)

    def add(self, source: Operation) -> None:
        self.source = source
        attributes = {k: v for k, v in source.attributes.items() if k not in _ROUNDINGS}
        if rule := _RULES.get(source.kind):
            results = rule(self, *source.inputs, **attributes)
        else:
            fused = {key: attributes.pop(key) for key in _FUSED if key in attributes}
            count = len(source.outputs)
            results = self.node(source.kind, *source.inputs, count=count, **attributes)
            results = self.activate(results, fused) if fused else results
        results = [results] if isinstance(results, str) else results
        for result, name in zip(results, source.outputs, strict=True):
            self.nodes.append(Operation("Identity", source.name, (result,), (name,), {}))


def spelled_out(contents: Contents) -> Contents:
    """The same computation. Its nodes are of ONNX's latest opset, unless a kind has no rule."""
    writer = Writer(contents)
    for node in contents.nodes:
        writer.add(node)
    needed, nodes = {port.name for port in contents.outputs}, []
    for node in reversed(writer.nodes):
        if needed.intersection(node.outputs):
            needed.update(node.inputs)
            nodes.append(node)
    constants = {name: array for name, array in writer.constants.items() if name in needed}
    return Contents(contents.inputs, dict(constants), nodes[::-1], contents.outputs)
