"""A QuantizedModel under torch's ONNX exporter. It traces each network as one operator."""

import importlib
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from bevel.network import Network
from bevel.torch._static.contents import Contents, Operation
from bevel.torch._static.program import Part
from bevel.torch._static.runner import Runner, run_network
from bevel.torch._static.signature import evaluate
from bevel.torch._static.spelling import spelled_out

_NETWORKS: ContextVar[list[Network]] = ContextVar("networks")


@torch.library.custom_op("bevel::network", mutates_args=())
def _network(inputs: list[Tensor], index: int, sizes: list[int]) -> list[Tensor]:
    """``sizes`` joins the shapes of the outputs, with -1 for a size that the values decide."""
    network = _NETWORKS.get()[index]
    return run_network(
        network, tuple(zip((port.name for port in network.inputs), inputs, strict=True))
    )


@_network.register_fake
def _network_fake(inputs: list[Tensor], index: int, sizes: list[int]) -> list[Tensor]:
    fresh = torch.library.get_ctx().new_dynamic_size
    rest = (fresh() if type(size) is int and size < 0 else size for size in sizes)
    return [
        torch.empty([next(rest) for _ in port.shape or ()], dtype=getattr(torch, str(port.dtype)))
        for port in _NETWORKS.get()[index].outputs
    ]


def is_active() -> bool:
    return _NETWORKS.get(None) is not None


def record(runner: Runner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    program, tensors = runner.program, runner.signature.bind_traced(args, kwargs)
    symbols: dict[str, Any] = {}
    for item in program.inputs:
        symbols |= zip(item.sizes, tensors[item.name].shape, strict=True)
    parts = (step for step in program.steps if isinstance(step, Part))

    def run(network: Network, inputs: tuple[tuple[str, Tensor], ...]) -> Any:
        formulas = chain.from_iterable(next(parts).shapes)
        sizes = [-1 if size is None else evaluate(size, symbols) for size in formulas]
        return _network([x for _, x in inputs], _NETWORKS.get().index(network), sizes)

    return runner.finish(tensors, run)


def _schema(node: Operation, opset: int) -> Any:
    """None unless that opset has the node, with the meaning of the latest."""
    definitions = importlib.import_module("onnx.defs")
    if definitions.has(node.kind, opset) and (node.kind != "GridSample" or opset >= 20):
        schema = definitions.get_schema(node.kind, opset)
        return schema if node.attributes.keys() <= schema.attributes.keys() else None
    return None


def _write(contents: Contents, inputs: Sequence[Any], opset: int) -> list[Any]:
    """Adds the nodes to the graph that the exporter is recording."""
    ir = importlib.import_module("onnx_ir")
    recorded = importlib.import_module("onnxscript.evaluator").default().nodes
    values = {port.name: x for port, x in zip(contents.inputs, inputs, strict=True)} | {"": None}

    def add(kind: str, reads: Sequence[str], makes: Sequence[str], attributes: list[Any]) -> None:
        operands = [values[name] for name in reads]
        recorded.append(
            ir.Node("", kind, operands, attributes, num_outputs=len(makes), version=opset)
        )
        values.update(zip(makes, recorded[-1].outputs, strict=True))

    for name, array in contents.constants.items():
        add("Constant", [], [name], [ir.AttrTensor("value", ir.tensor(array.copy()))])
    for node in contents.nodes:
        attributes, formal = [], _schema(node, opset).attributes
        for key, value in node.attributes.items():
            kind = ir.AttributeType(int(formal[key].type))
            if kind.name in ("INT", "FLOAT"):
                [value] = value
            attributes.append(
                ir.Attr(key, kind, value.split() if kind.name == "STRINGS" else value)
            )
        add(node.kind, node.inputs, node.outputs, attributes)
    return [values[port.name] for port in contents.outputs]


class _Named(nn.Module):
    """The exporter takes the names of inputs, and of ``dynamic_shapes``, from ``forward``."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.training = model, False

        def forward(*args: Any, **kwargs: Any) -> Any:
            return self.model(*args, **kwargs)

        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(name, kind) for name in names]
        vars(forward)["__signature__"] = inspect.Signature(parameters)
        self.forward = forward


@contextmanager
def exporting(
    model: Any, runners: list[Runner], options: dict[str, Any], least: int
) -> Iterator[Any]:
    """Completes the options of ``torch.onnx.export``, and gives the module to export.

    ``runners`` are those of the QuantizedModels in ``model``, and ``least`` the usual opset.
    """
    networks = [network for runner in runners for network in runner.networks]
    spelled = [spelled_out(Contents.of(network)) for network in networks]
    asked, latest = (
        options.get("opset_version"),
        importlib.import_module("onnx.defs").onnx_opset_version(),
    )
    opset = asked or least
    for node in (node for contents in spelled for node in contents.nodes):
        needed = next((n for n in range(opset, latest + 1) if _schema(node, n)), None)
        if needed is None:
            raise ValueError(f"ONNX has no {node.kind} like that of {node.name!r}")
        if asked and needed > asked:
            raise ValueError(f"opset_version is {asked}, but {node.kind} needs {needed} or later")
        opset = needed

    def network(inputs: Any, index: int, sizes: Any) -> Any:
        return _write(spelled[index], inputs, opset)

    table = {torch.ops.bevel.network.default: network} | (
        options.get("custom_translation_table") or {}
    )
    options.update(opset_version=opset, dynamo=True, custom_translation_table=table)
    is_bare = getattr(model, "_loaded", None) is not None
    token = _NETWORKS.set(networks)
    try:
        yield _Named(model, list(runners[0].program.arguments)) if is_bare else model
    finally:
        _NETWORKS.reset(token)
