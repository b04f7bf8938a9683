"""A whole model as a graph of ATen operators, by ``torch.export``, and as a network."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from bevel.network import Network
from bevel.torch._aten import conditions, free_sizes, nodes, recurrences
from bevel.torch._aten.nodes import fake_of
from bevel.torch._aten.part import Part
from bevel.torch._aten.translation import Translation
from bevel.torch._aten.values import Call, Rule, Unsupported, Value
from bevel.torch._aten.writes import remove_writes
from bevel.torch._conversion import evaluating

Modes = Sequence[AbstractContextManager[Any]]

_MOST_REFUSALS = 8
_IMAGE_NDIM, _BATCH_AND_CHANNELS = 4, 2
_AXES = {2: ["sequence"], 3: ["sequence"], 4: ["channels", "height", "width"]}


def _key_text(key: Any) -> str:
    return str(next(getattr(key, name) for name in ("key", "name", "idx") if hasattr(key, name)))


def _unique(name: str, taken: Any) -> str:
    while name in taken:
        name += "_"
    return name


def _tensors_by_name(tree: Any, stem: str) -> dict[str, Tensor]:
    """By their keys and fields, as "logits" or "hidden_states.0"."""
    named: dict[str, Tensor] = {}
    for path, leaf in pytree.tree_flatten_with_path(tree)[0]:
        if isinstance(leaf, Tensor):
            keys = list(map(_key_text, path))
            is_unnamed = not path or isinstance(path[0], pytree.SequenceKey)
            named[_unique(".".join([stem] * is_unnamed + keys), named)] = leaf
    return named


def _same(result: Any) -> Any:
    return result


class _Flat:
    """Takes and returns only tensors, so that no other argument or result stops an export."""

    def __init__(self, model: Callable[..., Any], example: Any, on_result: Rule = _same) -> None:
        self._on_result = on_result
        self.model = model = getattr(model, "_orig_mod", model)  # of torch.compile
        if isinstance(example, Mapping):
            args, kwargs = (), dict(example)
        elif isinstance(example, Tensor | tuple | list):
            args, kwargs = (example,) if isinstance(example, Tensor) else tuple(example), {}
        else:
            raise TypeError(
                f"example is a {type(example).__name__}, expected a tuple or a dict of arguments"
            )
        signature = inspect.signature(getattr(model, "forward", model))
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"example does not fit the model's forward: {error}") from None
        names = []
        for name, given in bound.arguments.items():
            is_rest = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
            names += [f"{name}.{i}" for i in range(len(given))] if is_rest else [name]
        self.inputs = _tensors_by_name(dict(zip(names, args, strict=False)) | kwargs, "input")
        self._leaves, self._spec = pytree.tree_flatten((args, kwargs))
        self.output_names: list[str] = []

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        rest = iter(tensors)
        leaves = [next(rest) if isinstance(x, Tensor) else x for x in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._spec)
        outputs = _tensors_by_name(self._on_result(self.model(*args, **kwargs)), "output")
        self.output_names = list(outputs)
        return list(outputs.values())


def _run_under(modes: Modes, flat: _Flat, tensors: Sequence[Tensor]) -> list[Tensor]:
    with ExitStack() as stack:
        for mode in modes:
            stack.enter_context(mode)
        return flat.run(tensors)


class _Exportable(nn.Module):
    """It owns the model, so that its weights are found, and nothing else that export would save."""

    def __init__(self, flat: _Flat, modes: Modes = ()) -> None:
        super().__init__()
        self.model = flat.model
        self._run = partial(_run_under, modes, flat)

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        return self._run(tensors)


def _inline(graph: fx.Graph, module: Any, inputs: list[Any]) -> Any:
    """Copies a module's nodes, and those of the bodies that it runs with other gradient modes."""
    copies: dict[fx.Node, Any] = dict(
        zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False)
    )
    for node in module.graph.nodes:
        name = nodes.operator_name(node) if node.op == "call_function" else ""
        if node.op == "output":
            return fx.node.map_arg(node.args[0], copies.__getitem__)
        if name == "wrap_with_set_grad_enabled" or (
            name == "wrap_with_autocast" and not node.args[2]
        ):
            body, *given = node.args[1 if "grad" in name else 4 :]
            given = list(fx.node.map_arg(given, copies.__getitem__))
            copies[node] = _inline(graph, module.get_submodule(body.target), given)
        elif nodes.is_selection(node) and not isinstance(copies[node.args[0]], fx.Node):
            copies[node] = copies[node.args[0]][node.args[1]]
        elif node not in copies and not nodes.is_check(node):
            copies[node] = graph.node_copy(node, copies.__getitem__)


class Capture:
    """An exported program without in-place operators, whose placeholders are ``weights`` and
    ``inputs``. The program itself is left as it is."""

    def __init__(self, exported: ExportedProgram) -> None:
        self.graph = fx.Graph()
        self.weights: dict[fx.Node, Tensor] = {}
        self.inputs: dict[str, fx.Node] = {}
        self.in_spec, self.out_spec = exported.call_spec
        stored = {**exported.state_dict, **exported.constants}
        given: list[Any] = []
        placeholders = exported.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True):
            if not isinstance(fake_of(node), (Tensor, *nodes.SYMBOLIC)):
                given.append(fake_of(node))
                continue
            given.append(copy := self.graph.node_copy(node))
            if spec.kind is InputKind.USER_INPUT:
                self.inputs[node.name] = copy
            else:
                self.weights[copy] = stored[spec.target].detach()
                copy.meta["is_weight"] = True
        results = _inline(self.graph, exported.graph_module, given)
        tensors = []
        for result, spec in zip(results, exported.graph_signature.output_specs, strict=True):
            if spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
                name = str(spec.target).removeprefix("model.")  # of _Exportable
                raise Unsupported(f"the model writes to {name!r}, and a network has no state")
            if spec.kind is OutputKind.USER_OUTPUT and isinstance(result, fx.Node):
                tensors += [result] * isinstance(fake_of(result), Tensor)
        output = self.graph.output(tensors)
        remove_writes(self.graph, may_copy_inputs=True)
        self.outputs: dict[str, fx.Node] = {
            "output" + f".{i}" * (len(tensors) > 1): node for i, node in enumerate(output.args[0])
        }
        self.branches: list[Any] = []
        """Conditions on sizes, beyond those that torch noted."""

    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        """By torch."""
        known = self.weights | dict(zip(self.inputs.values(), tensors, strict=True))
        return nodes.evaluate(list(self.outputs.values()), known)

    def network(self, rules: Mapping[Any, Rule] = {}, skip_padding: bool = False) -> Network:
        """``rules`` come before the registered ones. Raises ``Unsupported``."""
        if not self.outputs:
            raise ValueError("the model returns no tensor")
        weights = {node: x for node, x in self.weights.items() if not node.meta.get("is_written")}
        translation = Translation(self.graph, weights, weights, is_whole=True, rules=rules)
        self._expect_translated(translation)
        outputs = {
            _unique(name, self.inputs): Value(node, 0, fake_of(node))
            for name, node in self.outputs.items()
        }
        name, first = next(iter(outputs.items()))
        call, checked = Call(translation, "sizes", None), first
        for condition in conditions.of(list(self.inputs.values()), self.branches):
            holds = call.reshape(translation.size(condition), [])
            what = f"sizes for which {conditions.text(condition, self.inputs)}"
            checked = call.node("Require", checked, holds, what=what)
        outputs[name] = Value(checked.origin, 0, first.fake)
        inside = [node for node in self.graph.nodes if node in translation.values]
        ports = {node: name for name, node in self.inputs.items()}
        part = Part(translation, inside, outputs, ports)
        return part.network(weights, self._size_names(), skip_padding)

    def _expect_translated(self, translation: Translation) -> None:
        live: set[fx.Node] = set()
        for node in reversed(self.graph.nodes):
            if node.op == "output" or nodes.written_by(node) or not live.isdisjoint(node.users):
                live.add(node)
        first: dict[str, fx.Node] = {}
        for node in translation.refusals:
            if node in live and not nodes.is_selection(node):
                first.setdefault(nodes.operator_name(node), node)
        if first:
            reasons = [translation.refusal_of(node) for node in first.values()]
            rest = [f"and {len(reasons) - _MOST_REFUSALS} more"] * (len(reasons) > _MOST_REFUSALS)
            raise Unsupported(
                f"the model uses what Bevel lacks: {', '.join(reasons[:_MOST_REFUSALS] + rest)}"
            )

    def _size_names(self) -> dict[Any, str]:
        """Sizes that were equal on one axis, as those of ids and of their mask, share a name."""
        names: dict[Any, str] = {}
        first_sizes: dict[str, Any] = {}
        for port, node in self.inputs.items():
            shape = getattr(fake_of(node), "shape", ())
            usual = dict(enumerate(["batch", *_AXES.get(len(shape), [])]))
            for axis, size in enumerate(shape):
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    name, hint = usual.get(axis), size.node.hint
                    is_usual = name and first_sizes.setdefault(name, hint) == hint
                    names.setdefault(
                        size.node.expr, name if name and is_usual else f"{port}_{axis}"
                    )
        return names


@contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except Unsupported:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"torch.export cannot capture the model: {type(error).__name__}: {reason}"
        ) from error


def _export(flat: _Flat, tensors: list[Tensor], free_axes: int) -> Capture:
    """``free_axes`` is for images. Other tensors have all theirs free, if it is over 1."""
    counts = (
        x.ndim if x.ndim < _IMAGE_NDIM and free_axes > 1 else min(x.ndim, free_axes)
        for x in tensors
    )
    sizes = tuple(dict.fromkeys(range(count), Dim.AUTO) for count in counts)
    modes: list[Any] = [free_sizes.Budget()] if free_axes >= _IMAGE_NDIM else []
    if any(isinstance(module, nn.RNNBase) for module in _Exportable(flat).modules()):
        modes.append(recurrences.StandIns())
    exportable = _Exportable(flat, modes)
    with conditions.recording() as branches, free_sizes.symbolic_len(exportable):
        exported = torch.export.export(
            exportable, tuple(tensors), dynamic_shapes=(sizes,), strict=False
        )
    captured = Capture(exported)
    if any(map(nodes.written_by, captured.graph.nodes)):
        captured = Capture(exported.run_decompositions({}))
    recurrences.restore(captured.graph)
    for node in captured.graph.nodes:  # without the wrapper
        stack = list((node.meta.get("nn_module_stack") or {}).items())[1:]
        node.meta["nn_module_stack"] = {
            key: (path.partition(".")[2], kind) for key, (path, kind) in stack
        }
    captured.inputs = dict(zip(flat.inputs, captured.inputs.values(), strict=True))
    captured.outputs = dict(zip(flat.output_names, captured.outputs.values(), strict=True))
    captured.branches = [*branches, *conditions.of_squeezes(captured.graph)]
    return captured


def _agrees(captured: Capture, flat: _Flat, tensors: list[Tensor]) -> bool:
    with suppress(Exception):  # the model's own code may raise anything
        ours, theirs = (run([x.clone() for x in tensors]) for run in (captured.run, flat.run))
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4, equal_nan=True)
        return True
    return False


def _with_free_sizes(flat: _Flat, tensors: list[Tensor]) -> Capture:
    ndim = max(x.ndim for x in tensors)
    if ndim >= _IMAGE_NDIM:
        with suppress(free_sizes.TooCostly):
            return _export(flat, tensors, ndim)
    return _export(flat, tensors, _BATCH_AND_CHANNELS)


def _capture(flat: _Flat, has_free_sizes: bool) -> Capture:
    tensors = [
        x.detach().clone(memory_format=torch.contiguous_format) for x in flat.inputs.values()
    ]
    # torch.export fixes every size of 1, so a batch of one is first tried as a batch of two.
    if has_free_sizes and tensors[0].shape[:1] == (1,):
        doubled = [torch.cat([x, x]) if x.shape[:1] == (1,) else x for x in tensors]
        with suppress(Exception):
            captured = _with_free_sizes(flat, doubled)
            inputs = list(captured.inputs.values())
            if conditions.admit(inputs, tensors) and _agrees(captured, flat, tensors):
                return captured
    if has_free_sizes:
        with suppress(Exception):
            return _with_free_sizes(flat, tensors)
    with _explaining_failure():
        return _export(flat, tensors, 0)


def capture(
    model: Callable[..., Any], example: Any, on_result: Rule = _same, *, has_free_sizes: bool = True
) -> Capture:
    """The model in evaluation mode, for every size of input that takes the same path through it.

    The outputs are the tensors in what ``on_result`` makes of the model's result.
    """
    flat = _Flat(model, example, on_result)
    if not flat.inputs:
        raise TypeError("example holds no torch.Tensor")
    with evaluating(_Exportable(flat)):
        captured = _capture(flat, has_free_sizes)
        captured.branches = conditions.without_shortcuts(
            captured.branches,
            list(captured.inputs.values()),
            list(flat.inputs.values()),
            lambda tensors: _agrees(captured, flat, tensors),
        )
    return captured


def to_network(model: Callable[..., Any], example: Any, *, skip_padding: bool = False) -> Network:
    """A model in evaluation mode as a network, which ``save`` writes for C. It copies the weights.

    ``example`` is the arguments, as a tuple or a dict. Its tensors become inputs, named after the
    parameters of ``forward``, and the rest is fixed. The tensors in the result become outputs,
    named after their keys or fields. Sizes are free where the model allows, and the network
    refuses those for which the model would take another path.

    An operator that Bevel lacks is refused with a ``ValueError`` that names it.
    """
    if hasattr(model, "_as_network"):  # it is one inside
        return cast(Network, model._as_network())
    captured = capture(model, example)
    try:
        network = captured.network(skip_padding=skip_padding)
    except Unsupported:  # torch folds what Bevel lacks, if that follows from fixed sizes alone
        network = capture(model, example, has_free_sizes=False).network(skip_padding=skip_padding)
    # Bevel checks shapes and types when it plans.
    tensors = _Flat(model, example).inputs
    network.run({name: tensor.detach() for name, tensor in tensors.items()})
    return network
