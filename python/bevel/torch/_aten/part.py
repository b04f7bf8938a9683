"""Some translated nodes as a network."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from bevel._graph import Graph, Shape
from bevel.network import Network
from bevel.torch._aten.nodes import DTYPE_OF_SYMBOLIC, evaluate, fake_of
from bevel.torch._aten.translation import Translation, leaves_of
from bevel.torch._aten.values import Fold, Operation, Symbol, Value


def dtype_of(node: fx.Node) -> torch.dtype:
    """As an input of a network. A number goes in as a tensor without dimensions."""
    fake = fake_of(node)
    return fake.dtype if isinstance(fake, Tensor) else DTYPE_OF_SYMBOLIC[type(fake)]


def _expressions(fake: Any) -> list[Any]:
    """Of its sizes."""
    return [n if isinstance(n, int) else n.node.expr for n in getattr(fake, "shape", ())]


class Part:
    """What computes ``outputs`` from the nodes that are not ``inside``.

    It serves any weights of the traced shapes. ``ports`` names inputs, used or not, and a weight
    among them is read in each run.
    """

    def __init__(
        self,
        translation: Translation,
        inside: Sequence[fx.Node],
        outputs: Mapping[str, Value],
        ports: Mapping[fx.Node, str] = {},
    ) -> None:
        self.inputs = dict(ports)
        """The names of the network's inputs."""
        self._outputs = outputs
        self._weights = translation.weights
        self._constants: dict[str, Fold | np.ndarray[Any, Any]] = {}
        self._nodes: list[tuple[Operation, list[str], list[str]]] = []
        self._names: dict[Any, list[str]] = {node: [name] for node, name in ports.items()}

        needed: set[fx.Node] = set()
        order, own = [], set(inside)

        def need(values: Any) -> None:
            for leaf in leaves_of(values):
                if isinstance(leaf, fx.Node):
                    needed.add(leaf)
                elif leaf.node in own:
                    needed.add(leaf.node)

        need(list(outputs.values()))
        for node in reversed(inside):
            if node in needed:
                need(translation.values[node])
                order.append(node)
        for node in sorted(needed - own):
            self._name_of(Value(node))
        for node in reversed(order):
            self._names[node] = [self._name_of(translation.values[node])]
        for name, value in outputs.items():
            self._nodes.append((Operation("Identity", (), {}), [self._name_of(value)], [name]))

    def network(
        self,
        weights: Mapping[fx.Node, Tensor],
        size_names: Mapping[Any, str] = {},
        skip_padding: bool = False,
    ) -> Network:
        """It copies the weights, and reads them only with torch's operators."""

        def shape_of(fake: Any) -> Shape:
            sizes = _expressions(fake)
            return [size_names.get(n) if getattr(n, "free_symbols", 0) else int(n) for n in sizes]

        graph = Graph(skip_padding)
        for node, name in self.inputs.items():
            graph.add_input(name, dtype_of(node), shape_of(fake_of(node)))
        with torch.no_grad():
            for name, constant in self._constants.items():
                if isinstance(constant, Fold):
                    tensor = constant.function(*evaluate(constant.inputs, weights))
                    constant = tensor.detach().clone().numpy()
                graph.add_constant(name, constant)
        for operation, inputs, outputs in self._nodes:
            graph.add_node(operation.kind, inputs, outputs, operation.name, **operation.attributes)
        for name, value in self._outputs.items():
            graph.add_output(name, value.dtype, shape_of(value.fake))
        return graph.finish()

    def _name_of(self, value: Value | None) -> str:
        if value is None:
            return ""
        origin = value.origin
        key = id(origin) if isinstance(origin, np.ndarray) else origin
        if key not in self._names:
            self._names[key] = self._define(origin)
        return self._names[key][value.index]

    def _define(self, origin: Any) -> list[str]:
        """The colon keeps a name apart from the ports'."""
        if isinstance(origin, Symbol):
            return [self._name_of(self._read(origin))]
        if isinstance(origin, Operation):
            inputs = [self._name_of(x) for x in origin.inputs]
            stem = f"{origin.name or origin.kind}:{len(self._nodes)}"
            outputs = [stem, *(f"{stem}.{i}" for i in range(1, origin.output_count))]
            self._nodes.append((origin, inputs, outputs))
            return outputs
        if isinstance(origin, fx.Node) and origin not in self._weights:
            self.inputs[origin] = origin.name
            return [origin.name]
        name = f"{getattr(origin, 'name', 'constant')}:c{len(self._constants)}"
        self._constants[name] = Fold(lambda x: x, [origin]) if type(origin) is fx.Node else origin
        return [name]

    def _read(self, symbol: Symbol) -> Value:
        """From an input's shape if it can be, since a further use keeps a value from fusing."""
        node, axis = symbol.node, symbol.axis
        for candidate in self.inputs if node not in self.inputs else ():
            if symbol.symbol in (sizes := _expressions(fake_of(candidate))):
                node, axis = candidate, sizes.index(symbol.symbol)
                break
        if axis is None:
            return Value(Operation("Reshape", [Value(node), Value(np.array([1]))], {}))
        return Value(Operation("Shape", [Value(node)], {"start": axis, "end": axis + 1}))
