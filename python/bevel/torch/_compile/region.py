"""A group of nodes as one differentiable operator, which keeps a network for each set of weights.

Dynamo passes weights as arguments, and shares compiled code between the instances of a class.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from bevel._locks import LOCK
from bevel.network import Network
from bevel.torch._aten import nodes
from bevel.torch._aten.nodes import fake_of
from bevel.torch._aten.part import Part, dtype_of
from bevel.torch._aten.partition import Group
from bevel.torch._aten.translation import Translation
from bevel.torch._aten.values import Call, Value
from bevel.torch._compile.int8 import Converting, Options
from bevel.torch._compile.running import Program
from bevel.torch._compile.weights import Snapshot, key_of, move_from_files
from bevel.torch._dropin import Tally
from bevel.torch._int8_operators import settle_among

log = logging.getLogger("bevel")

_REFUSALS = TypeError, ValueError, IndexError, OverflowError
_MOST_CHANGES = 4  # of weights in successive calls, after which building does not pay
_SHAPE_READERS = "zeros_like", "ones_like", "empty_like", "full_like", "new_"


def _memory_order(fake: Tensor) -> list[int]:
    """Its axes from the outermost, which a later ``view`` may rely on."""
    strides = [n if isinstance(n, int) else n.node.hint for n in fake.stride()]
    if None in strides:
        return list(range(fake.ndim))
    long = [axis for axis, size in enumerate(fake.shape) if not nodes.same(size, 1)]
    ranked = iter(sorted(long, key=lambda axis: -strides[axis]))
    return [next(ranked) if axis in long else axis for axis in range(fake.ndim)]


def _gradient_sources(group: Group, arguments: Sequence[fx.Node]) -> list[set[int]]:
    """For each output, the arguments to which it passes a gradient."""
    sources = {
        node: {index} if isinstance(fake_of(node), Tensor) else set()
        for index, node in enumerate(arguments)
    }
    for node in group.nodes:
        name, fake = nodes.base_name(node.target), fake_of(node)
        is_float = isinstance(fake, list | tuple) or (
            isinstance(fake, Tensor) and fake.is_floating_point()
        )
        is_cut = node.meta.get("no_grad") or name.startswith(("detach", *_SHAPE_READERS))
        is_unary = name.endswith("_as") or name == "to"
        passing = node.all_input_nodes[: 1 if is_unary else None] if is_float and not is_cut else []
        sources[node] = set().union(*(sources[x] for x in passing))
    return [sources[node] for node in group.outputs]


@dataclass
class _Built:
    snapshot: Snapshot
    network: Network | Converting | None = None
    ports: Sequence[tuple[str, int]] = ()
    """Each input's index among the weights and the inputs."""
    has_failed: bool = False


class Region:
    """Whatever Bevel refuses, on building or in a run, torch runs or refuses in its own words."""

    def __init__(self, translation: Translation, group: Group, options: Options) -> None:
        self.weights = [node for node in group.inputs if node in translation.weights]
        self.inputs = [node for node in group.inputs if node not in translation.weights]
        self._translation, self._options = translation, options
        self._arguments = [*self.weights, *self.inputs]
        self._inside = [node for node in group.nodes if node in translation.values]
        self._outputs: dict[str, Value] = {}
        self._permutations: list[tuple[int, list[int]]] = []
        for index, node in enumerate(group.outputs):
            order = _memory_order(fake_of(node))
            value = Call(translation, "", None).permute(Value(node), order)
            self._outputs[f"{node.name}.out"] = Value(value.origin, 0, fake_of(node).permute(order))
            if order != sorted(order):
                self._permutations.append((index, [order.index(d) for d in range(len(order))]))
        self._numbers = {
            index: dtype_of(node)
            for index, node in enumerate(self._arguments)
            if isinstance(fake_of(node), nodes.SYMBOLIC)
        }

        program = Program(self._arguments)
        for node in group.nodes:
            program.copy(node)
        program.give(group.outputs)
        self.by_torch = program.function()
        self.gradient_sources = _gradient_sources(group, self._arguments)
        self._differentiable = sorted(set().union(*self.gradient_sources))
        self.is_trained = False
        operators = (node for node in self._inside if not nodes.is_selection(node))
        self._tally = Tally(map(nodes.operator_name, operators))
        self._built: dict[tuple[int, ...], _Built] = {}
        self._changes = 0

    def run(self, weights: tuple[Tensor, ...], inputs: tuple[Any, ...]) -> Sequence[Tensor]:
        if torch.is_grad_enabled():
            arguments = weights + inputs
            if any(arguments[index].requires_grad for index in self._differentiable):
                if self.is_trained:
                    return self._fall_back(weights, inputs)
                # Copies, since a later write to an input must not spoil what was saved.
                copies = (x.clone() if isinstance(x, Tensor) else x for x in inputs)
                return _Recomputed.apply(self, *weights, *copies)  # type: ignore[no-any-return]
            with torch.no_grad():
                return self.forward(weights, inputs)
        return self.forward(weights, inputs)

    def forward(self, weights: tuple[Tensor, ...], inputs: tuple[Any, ...]) -> Sequence[Tensor]:
        settle_among(weights)
        built = self._built.get(key_of(weights))
        if built is None or built.network is None or not built.snapshot.holds(weights):
            with LOCK:
                built = self._refreshed(weights)
            if built.network is None:
                return self._fall_back(weights, inputs)
        else:
            self._changes = 0
        arguments = weights + inputs
        named: dict[str, Any] = {name: arguments[index] for name, index in built.ports}
        for name, index in built.ports if self._numbers else ():
            if index in self._numbers:
                named[name] = torch.scalar_tensor(named[name], dtype=self._numbers[index])
        try:
            outputs = list(built.network.run(named).values())
        except _REFUSALS as refusal:
            log.info("torch runs a region, since Bevel refuses this call: %s", refusal)
            return self._fall_back(weights, inputs)
        self._tally.served += 1
        for index, order in self._permutations:
            outputs[index] = outputs[index].permute(order).detach()  # no view, to autograd
        return outputs

    def _fall_back(self, weights: tuple[Tensor, ...], inputs: tuple[Any, ...]) -> Sequence[Tensor]:
        self._tally.fall_back()
        results: Sequence[Tensor] = self.by_torch(*weights, *inputs)
        return results

    def _refreshed(self, weights: tuple[Tensor, ...]) -> _Built:
        built = self._built.get(key_of(weights))
        if built is not None and built.snapshot.holds(weights):
            self._changes = 0
        else:
            self._changes += 1
            move_from_files(weights)
            key, forget = key_of(weights), self._built.pop
            built = self._built[key] = _Built(Snapshot(weights, lambda _: forget(key, None)))
        if built.network is None and not built.has_failed and self._changes <= _MOST_CHANGES:
            try:
                self._build(built, weights)
            except _REFUSALS as refusal:
                log.info("torch runs a region, since Bevel cannot build it: %s", refusal)
                built.has_failed = True
        return built

    def _build(self, built: _Built, weights: tuple[Tensor, ...]) -> None:
        """A weight that cannot be watched is read in each run, as an input is."""
        exposed = {self.weights[i]: self.weights[i].name for i in sorted(built.snapshot.exposed)}
        part = Part(self._translation, self._inside, self._outputs, exposed)
        pairs = zip(self.weights, weights, strict=True)
        network = part.network({node: weight for node, weight in pairs if node not in exposed})
        if log.isEnabledFor(logging.DEBUG):
            log.debug("a region is built:\n%s", network.summary())
        built.ports = [(name, self._arguments.index(node)) for node, name in part.inputs.items()]
        built.network = Converting(network, self._options) if self._options.int8 else network


class _Recomputed(torch.autograd.Function):
    """Forward by Bevel. The backward pass runs the region again by torch, as a checkpoint does."""

    @staticmethod
    def forward(context: Any, region: Region, *arguments: Any) -> tuple[Tensor, ...]:
        count = len(region.weights)
        outputs = region.forward(arguments[:count], arguments[count:])
        context.region = region
        context.numbers = {i: arguments[i] for i in region._numbers}
        context.save_for_backward(*(x for x in arguments if isinstance(x, Tensor)))
        context.set_materialize_grads(False)
        needed = context.needs_input_grad
        pairs = zip(outputs, region.gradient_sources, strict=True)
        context.mark_non_differentiable(
            *(y for y, own in pairs if not any(needed[1 + i] for i in own))
        )
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        context.region.is_trained = True
        saved, needed = iter(context.saved_tensors), context.needs_input_grad[1:]
        is_differentiated = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            # Through views, or a gradient would also count the ways from one argument to another.
            arguments = [
                context.numbers[i] if i in context.numbers else torch.ops.aten.alias(next(saved))
                for i in range(len(needed))
            ]
            pairs = zip(context.region.by_torch(*arguments), gradients, strict=True)
            live = [
                (y, gradient) for y, gradient in pairs if gradient is not None and y.requires_grad
            ]
        if not live:
            return (None,) * (1 + len(needed))
        found = iter(
            torch.autograd.grad(
                [y for y, _ in live],
                [x for x, is_needed in zip(arguments, needed, strict=True) if is_needed],
                [gradient for _, gradient in live],
                create_graph=is_differentiated,
                allow_unused=True,
            )
        )
        return None, *(next(found) if is_needed else None for is_needed in needed)
