"""Python functions that run some nodes of a traced graph by torch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from bevel.torch._aten.nodes import callable_of
from bevel.torch._dropin import Tally


def _without_gradients(operator: Callable[..., Any]) -> Callable[..., Any]:
    def without_gradients(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return operator(*args, **kwargs)

    return without_gradients


class Program:
    """A function in the making, of the nodes ``arguments``."""

    def __init__(
        self, arguments: Sequence[fx.Node], literals: Mapping[fx.Node, Tensor] = {}
    ) -> None:
        self._graph = fx.Graph()
        self._copies = {node: self._graph.placeholder(node.name) for node in arguments}
        self._literals = {node.name: tensor for node, tensor in literals.items()}
        self._copies |= {node: self._graph.get_attr(node.name) for node in literals}

    def copy(self, node: fx.Node) -> None:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._copies.__getitem__)
        if node.op == "output":
            self._graph.output(*args)
            return
        target = callable_of(node)
        target = _without_gradients(target) if node.meta.get("no_grad") else target
        self._copies[node] = self._graph.call_function(target, args, kwargs)

    def call(
        self,
        function: Callable[..., Sequence[Any]],
        lists: Sequence[Sequence[fx.Node]],
        results: Sequence[fx.Node],
    ) -> None:
        """It gets a tuple for each of the lists."""
        args = tuple(tuple(self._copies[node] for node in nodes) for nodes in lists)
        returned: Any = fx.Proxy(self._graph.call_function(function, args))
        self._copies |= {node: returned[index].node for index, node in enumerate(results)}

    def count(self, tally: Tally) -> None:
        self._graph.call_function(tally.fall_back)

    def give(self, results: Sequence[fx.Node]) -> None:
        self._graph.output([self._copies[node] for node in results])

    def function(self) -> Callable[..., Any]:
        return fx.GraphModule(self._literals, self._graph).forward
