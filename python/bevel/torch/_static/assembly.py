"""From a traced graph to a program: networks for all that Bevel has, and steps for the rest."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from bevel.network import Network
from bevel.torch._aten import Unsupported, Value, nodes, part
from bevel.torch._aten.partition import Group, partition
from bevel.torch._aten.translation import Translation
from bevel.torch._static.capture import Traced
from bevel.torch._static.contents import Contents
from bevel.torch._static.operators import fill_with_zeros, name_of
from bevel.torch._static.program import Input, Part, Program, Ref, Step, plain, substitute
from bevel.torch._static.signature import formula_of
from bevel.torch._static.validation import check_structure

_WEIGHTED = ("conv1d", "conv2d", "convolution", "linear")


class Assembly:
    """The program's parts have no nodes until ``with_networks`` gives them those."""

    def __init__(self, traced: Traced, sizes: tuple[Any, Any] | None = None) -> None:
        """``sizes`` has the inputs and the guards, where the graph does not."""
        self.networks: list[Network] = []
        self._captured = captured = traced.captured
        self._steps: list[Step | Part] = []
        self._constants: dict[str, Tensor] = {}
        self._fixed: set[fx.Node] = set()
        self._output_fakes: list[list[Tensor]] = []  # of each part
        results = self._as_one_network() or self._partitioned()
        for name in sorted(traced.numbers):
            results[name] = self._add_step(f"{name}:item", "aten.item.default", results[name])
        arguments = substitute(traced.arguments, lambda name: Ref(captured.inputs[name].name))
        result = substitute(traced.result, results.__getitem__)
        inputs, guards = sizes or traced.sizes()
        self._note_shapes(inputs)
        self.program = Program(
            arguments, traced.positional, inputs, guards, self._steps, result, self._constants
        )
        try:
            check_structure(self.program)
        except ValueError as error:
            raise ValueError(f"the model cannot be converted: {error}") from error

    def weight_shapes(self) -> list[list[int]]:
        """What any two conversions of an architecture share."""
        layers = [x for x in self._captured.graph.nodes if nodes.base_name(x.target) in _WEIGHTED]
        weights = [nodes.in_schema_order(x.target, x.args, x.kwargs)[1] for x in layers]
        shapes = [list(getattr(nodes.fake_of(weight), "shape", ())) for weight in weights]
        return sorted(shape for shape in shapes if all(type(size) is int for size in shape))

    def operators(self) -> dict[str, str]:
        """torch's operator, for the names that stand for only one."""
        found: dict[str, set[str]] = {}
        for node in self._captured.graph.nodes:
            if (name := nodes.base_name(node.target)) and not nodes.is_size(node):
                found.setdefault(nodes.module_path(node) or node.name, set()).add(name)
        return {path: names.pop() for path, names in found.items() if len(names) == 1}

    def _as_one_network(self) -> dict[str, Ref] | None:
        captured = self._captured
        if not all(isinstance(nodes.fake_of(y), Tensor) for y in captured.outputs.values()):
            return None
        with suppress(Unsupported):
            network = captured.network()
            results = {name: Ref(f"{name}:result") for name in captured.outputs}
            inputs = [Ref(node.name) for node in captured.inputs.values()]
            self._add_part(network, inputs, list(results.values()), captured.outputs.values())
            return results
        return None

    def _partitioned(self) -> dict[str, Ref]:
        graph, weights = self._captured.graph, self._captured.weights
        for node in reversed(graph.nodes):
            if node.op == "call_function" and not node.users and not nodes.is_check(node):
                graph.erase_node(node)
        translation = Translation(graph, weights, weights, is_whole=True)
        self._fixed = translation.constants
        for item in partition(translation):
            if isinstance(item, Group):
                outputs = {y.name: Value(y, 0, nodes.fake_of(y)) for y in item.outputs}
                group = part.Part(translation, item.nodes, outputs)
                inputs = list(map(self._as_tensor, group.inputs))
                self._add_part(
                    group.network(weights), inputs, list(map(Ref, outputs)), item.outputs
                )
            elif item.op == "call_function" and item not in self._fixed:
                self._steps.append(self._step_of(item))
        return {name: self._ref(node) for name, node in self._captured.outputs.items()}

    def _ref(self, node: fx.Node) -> Ref:
        if node in self._fixed and node.name not in self._constants:
            self._constants[node.name] = nodes.evaluate([node], self._captured.weights)[0]
        return Ref(node.name)

    def _as_tensor(self, node: fx.Node) -> Ref:
        if isinstance(nodes.fake_of(node), Tensor):
            return self._ref(node)
        name, op = f"{node.name}:{len(self._steps)}", "aten.scalar_tensor.default"
        return self._add_step(name, op, self._ref(node), dtype=part.dtype_of(node))

    def _add_step(self, name: str, op: str, x: Ref, **kwargs: Any) -> Ref:
        self._steps.append(Step(name, op, [x], kwargs, ""))
        return Ref(name)

    def _add_part(
        self, network: Network, inputs: list[Ref], outputs: list[Ref], made: Iterable[fx.Node]
    ) -> None:
        self.networks.append(network)
        self._output_fakes.append(list(map(nodes.fake_of, made)))
        reads = dict(zip(network.inputs, inputs, strict=True))
        self._steps.append(
            Part(reads, {}, [], dict(zip(network.outputs, outputs, strict=True)), [])
        )

    def _note_shapes(self, inputs: list[Input]) -> None:
        names: dict[Any, str] = {}
        for item, node in zip(inputs, self._captured.inputs.values(), strict=True):
            for name, size in zip(item.sizes, nodes.fake_of(node).shape, strict=True):
                names |= {size.node.expr: name} if isinstance(name, str) else {}

        def formula(size: Any) -> Any:
            with suppress(KeyError, NotImplementedError):
                return size if type(size) is int else formula_of(size.node.expr, names.__getitem__)
            return None

        parts = [step for step in self._steps if isinstance(step, Part)]
        for own, fakes in zip(parts, self._output_fakes, strict=True):
            own.shapes = [list(map(formula, fake.shape)) for fake in fakes]

    def _step_of(self, node: fx.Node) -> Step:
        args, kwargs = plain(pytree.tree_map_only(fx.Node, self._ref, (node.args, node.kwargs)))
        if schema := getattr(node.target, "_schema", None):
            named = {formal.name: x for formal, x in zip(schema.arguments, args, strict=False)}
            args, kwargs = args[:1], dict(list(named.items())[1:]) | kwargs
        step = Step(node.name, name_of(node.target), list(args), kwargs, nodes.module_path(node))
        if step.op in ("aten.view.default", "aten._unsafe_view.default"):  # layouts differ here
            step.op, step.kwargs = "aten.reshape.default", {"shape": kwargs["size"]}
        fill_with_zeros(step)
        return step

    def with_networks(self, networks: list[Network]) -> Program:
        """Constants are named after the first node that reads them, and their place there."""
        parts = [step for step in self._steps if isinstance(step, Part)]
        taken = {node.name for node in self._captured.graph.nodes}
        for own, contents in zip(parts, map(Contents.of, networks), strict=True):
            own.nodes = contents.nodes
            places = {
                name: f"{node.name}_{index}"
                for node in reversed(contents.nodes)
                for index, name in enumerate(node.inputs)
            }
            for name, array in contents.constants.items():
                key = re.sub(r"\W", "_", places.get(name, name), flags=re.ASCII)
                key += f"_{len(self._constants)}" * (key in self._constants or key in taken)
                own.constants[name], self._constants[key] = Ref(key), torch.from_numpy(array)
        return self.program
