"""A model's graph, with the arguments that it takes and the structure that it returns."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from bevel.torch._aten import Capture, capture, conditions
from bevel.torch._aten.nodes import DTYPE_OF_SYMBOLIC, SYMBOLIC, fake_of, is_check, written_by
from bevel.torch._aten.translation import faking
from bevel.torch._aten.writes import remove_writes
from bevel.torch._static.program import LEAVES, Input, Ref, plain
from bevel.torch._static.signature import formula_of

Call = tuple[tuple[Any, ...], dict[str, Any]]


class Graph(Capture):
    """A capture that torch.export did not just make. Its last node returns ``outputs``."""

    def __init__(
        self, graph: fx.Graph, weights: dict[fx.Node, Tensor], inputs: dict[str, fx.Node]
    ) -> None:
        self.graph, self.weights, self.inputs, self.branches = graph, weights, inputs, []
        results: Any = graph.output_node().args[0]
        self.outputs = {"output" + f".{i}" * (len(results) > 1): y for i, y in enumerate(results)}


@dataclass
class Traced:
    """In the two trees, a Ref has the name of an input or an output of ``captured``."""

    captured: Capture
    arguments: dict[str, Any]
    positional: int
    result: Any
    numbers: frozenset[str] = frozenset()
    """The outputs that stand for Python's numbers."""

    def sizes(self) -> tuple[list[Input], list[Any]]:
        """The inputs and the guards, which a translation may add to."""
        nodes = list(self.captured.inputs.values())
        free = [n.node for x in nodes for n in fake_of(x).shape if isinstance(n, torch.SymInt)]
        hints = {size._expr: size.hint for size in free}
        guards = []
        for condition in conditions.of(nodes, self.captured.branches):
            try:
                guards.append(formula_of(condition))
            except NotImplementedError:  # then only the example's sizes are known to be right
                guards += [["Equality", str(s), hints[s]] for s in condition.free_symbols]

        def size(n: Any) -> int | str:
            is_fixed = isinstance(n, int) or n.node.expr.is_Integer
            return int(n) if is_fixed else str(n.node._expr)

        return [
            Input(x.name, fake_of(x).dtype, [*map(size, fake_of(x).shape)]) for x in nodes
        ], guards


def bound_call(model: nn.Module, batch: Any, what: str) -> Call:
    """The arguments in a batch, by position wherever they can be."""
    if not isinstance(batch, Tensor | tuple | list | Mapping):
        kind = type(batch).__name__
        raise TypeError(f"{what} is a {kind}, expected a tensor, or a tuple or dict of arguments")
    args = (batch,) if isinstance(batch, Tensor) else () if isinstance(batch, Mapping) else batch
    kwargs = batch if isinstance(batch, Mapping) else {}
    try:
        bound = inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(
            f"{what} does not fit the model's forward: {error}. If batches come with labels, leave "
            "those out, as in (images for images, _ in loader)"
        ) from None
    return bound.args, bound.kwargs


def _expect_stateless(captured: Capture) -> None:
    if write := next(filter(written_by, captured.graph.nodes), None):
        raise ValueError(
            f"the model changes a buffer or a view in place, with {write.target}. Only a model "
            "without state can be converted, and an exported one may need run_decompositions({})"
        )


def _fixed(leaf: Any) -> Any:
    """A part of the result that is no tensor. A cache becomes None, as with ``use_cache=False``."""
    kind = type(leaf)
    if kind.__module__.startswith("transformers.") and kind.__name__.endswith("Cache"):
        return None
    if not isinstance(leaf, (str, *LEAVES)):
        raise ValueError(
            f"the model returns a {kind.__name__}, which is neither a tensor, a number, a text nor "
            "a container that torch's pytrees know"
        )
    return leaf


def trace(model: nn.Module, call: Call) -> Traced:
    """The model in evaluation mode, for every size of input that takes the same path through it."""
    tensors = [leaf for leaf in pytree.tree_leaves(call) if isinstance(leaf, Tensor)]
    if not tensors:
        raise TypeError("the model's arguments hold no torch.Tensor")
    if any(tensor.numel() == 0 for tensor in tensors):
        raise ValueError("the model cannot be captured on an empty tensor")
    parameters = inspect.signature(model.forward).parameters.values()
    keys = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "")
    args, kwargs = call
    keys += [f"{rest}_{i}" for i in range(len(args) - len(keys))]
    arguments = dict(zip(keys, args, strict=False)) | kwargs
    results = []

    def as_tensor(number: Any) -> Tensor:
        return torch.scalar_tensor(number, dtype=DTYPE_OF_SYMBOLIC[type(number)])

    def on_result(result: Any) -> Any:
        if torch.compiler.is_exporting():
            results.append(pytree.tree_flatten(result))
        return pytree.tree_map_only(SYMBOLIC, as_tensor, result)

    captured = capture(model, arguments if kwargs else args, on_result)
    _expect_stateless(captured)
    (leaves, spec), names = results[-1], iter(captured.outputs)
    named = [Ref(next(names)) if isinstance(x, (Tensor, *SYMBOLIC)) else _fixed(x) for x in leaves]
    numbers = (ref.name for ref, x in zip(named, leaves, strict=True) if isinstance(x, SYMBOLIC))
    ports = iter(captured.inputs)
    arguments = plain(pytree.tree_map_only(Tensor, lambda _: Ref(next(ports)), arguments))
    result = plain(pytree.tree_unflatten(named, spec))
    return Traced(captured, arguments, len(args), result, frozenset(numbers))


def is_exported(model: object) -> bool:
    return isinstance(model, fx.GraphModule) and hasattr(model.graph._codegen, "pytree_info")


def read_exported(module: Any) -> Traced:
    """A module from ``torch.export``, whose fake results a quantizer has left out of date."""
    graph, copies = fx.Graph(), dict[fx.Node, Any]()
    weights: dict[fx.Node, Tensor] = {}
    inputs: dict[str, fx.Node] = {}
    given = []
    for node in module.graph.find_nodes(op="placeholder"):
        if "val" not in node.meta:
            raise ValueError("this graph has lost the shapes that torch.export noted in it")
        is_tensor = isinstance(fake_of(node), Tensor)
        copies[node] = graph.node_copy(node) if is_tensor else fake_of(node)
        inputs |= {node.name: copies[node]} if is_tensor else {}
        given.append(Ref(node.name) if is_tensor else fake_of(node))
    for node in module.graph.find_nodes(op="get_attr"):
        owner, _, name = node.target.rpartition(".")
        if not isinstance(tensor := getattr(module.get_submodule(owner), name), Tensor):
            raise ValueError(f"the model uses {node.target}, which cannot be converted")
        copies[node] = graph.placeholder(f"weight_{node.name}")
        copies[node].meta["is_weight"] = True
        weights[copies[node]] = tensor.detach()
    with faking(graph):
        for node, tensor in weights.items():
            node.meta["val"] = torch.empty(tensor.shape, dtype=tensor.dtype)
        for node in module.graph.nodes:
            if node.op == "call_function" and not is_check(node):
                copy = copies[node] = graph.node_copy(node, copies.__getitem__)
                args, kwargs = fx.node.map_arg((copy.args, copy.kwargs), fake_of)
                copy.meta["val"] = node.target(*args, **kwargs)
    leaves = fx.node.map_arg(module.graph.output_node().args[0], copies.__getitem__)
    graph.output([leaf for leaf in leaves if isinstance(leaf, fx.Node)])
    remove_writes(graph, may_copy_inputs=True)
    captured, trees = Graph(graph, weights, inputs), module.graph._codegen.pytree_info
    _expect_stateless(captured)

    names = iter(captured.outputs)
    leaves = [Ref(next(names)) if isinstance(leaf, fx.Node) else leaf for leaf in leaves]
    args, kwargs = plain(pytree.tree_unflatten(given, trees.in_spec))
    arguments = dict(zip(trees.orig_args, args, strict=False)) | kwargs
    return Traced(
        captured, arguments, len(args), plain(pytree.tree_unflatten(leaves, trees.out_spec))
    )
