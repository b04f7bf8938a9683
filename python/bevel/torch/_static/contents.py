"""A finished network as plain data, which builds the same network again."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from bevel import _native
from bevel._arrays import Array
from bevel._graph import Graph
from bevel.network import Network, Port

# The input that holds the scale of a kind's result, if that is codes. Its zero point is the next.
_OUT_SCALES = {
    "QuantizeLinear": 1,
    "Int8Linear": 8,
    "Int8Conv": 7,
    "Int8DeformConv": 7,
    "Int8Expansion": 7,
    "QuantizedAdd": 6,
    "QuantizedMul": 6,
    "QuantizedMean": 3,
}
_OTHER_TYPE = {"DequantizeLinear", "Cast", "CastLike", "Shape", "Size", "MatMulInteger"}
_ZERO = np.uint8(0)


class Operation(NamedTuple):
    """A node. An attribute is a text or a list of numbers, and an input that is left out is ""."""

    kind: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]


@dataclass
class Contents:
    inputs: list[Port]
    constants: dict[str, Array]
    nodes: list[Operation]
    outputs: list[Port]

    @classmethod
    def of(cls, network: Network) -> Self:
        items = _native.network_contents(network._handle)
        constants = {item[0]: item[1] for item in items if len(item) == 2}
        nodes = [Operation(*item) for item in items[len(constants) :]]
        return cls(list(network.inputs), constants, nodes, list(network.outputs))

    def codes(self) -> dict[str, Any]:
        """The values that are 8-bit codes, with the type of each."""
        types: dict[str, Any] = {}
        for node in self.nodes:
            if node.kind in _OUT_SCALES:
                scale, zero_point = (*node.inputs[_OUT_SCALES[node.kind] :], "", "")[:2]
                if scale:
                    types[node.outputs[0]] = np.asarray(self.constants.get(zero_point, _ZERO)).dtype
            elif node.kind == "Lookup":
                types[node.outputs[0]] = np.asarray(self.constants[node.inputs[1]]).dtype
            elif node.kind not in _OTHER_TYPE and node.inputs[0] in types:
                types |= dict.fromkeys(node.outputs, types[node.inputs[0]])
        return types

    def build(self) -> Network:
        graph = Graph()
        for port in self.inputs:
            graph.add_input(*port)
        for name, array in self.constants.items():
            graph.add_constant(name, array)
        for node in self.nodes:
            graph.add_node(node.kind, node.inputs, node.outputs, name=node.name, **node.attributes)
        for port in self.outputs:
            graph.add_output(*port)
        return graph.finish()
