"""Format 1, whose steps were ATen's operators and those of ``bevel.quantized``.

Each step on codes becomes the float operator that it stood for, and then its rounding. That graph
is translated like any other that is quantized already, so weights keep their codes and scales.
"""

import ast
import math
import operator
import random
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from bevel.torch._aten.nodes import is_random
from bevel.torch._aten.translation import faking
from bevel.torch._static.assembly import Assembly
from bevel.torch._static.capture import Graph, Traced
from bevel.torch._static.limits import Budget, TooLargeError, elements
from bevel.torch._static.operators import (
    CHECK_VALUES,
    SIZED_BY_VALUES,
    fill_with_zeros,
    target_of,
    torch_operator,
)
from bevel.torch._static.program import Program, Ref, Step, names_in, substitute
from bevel.torch._static.roundings import average_codes, keep_nans
from bevel.torch._static.runner import Runner
from bevel.torch._static.signature import guards_hold
from bevel.torch._static.validation import check_structure

_MAX_TRIAL_INPUT = 2**24
_SIZE_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_GRID = {"scale": "scale", "zero_point": "zero_point", "dtype": "codes"}
_RESIZES = {
    "nearest": "upsample_nearest{}d",
    "nearest-exact": "_upsample_nearest_exact{}d",
    "linear": "upsample_linear1d",
    "bilinear": "upsample_bilinear2d",
}
# The overloads of the operators whose own is not the default, and the arguments that format 1
# left out where they were None, or had only one value.
_OVERLOADS = {"add": "Tensor", "mul": "Tensor", "softmax": "int", "mean": "dim"}
_AFFINE = {"weight": None, "bias": None}
_NORM = _AFFINE | {"momentum": 0.1, "cudnn_enabled": False}
_IMPLIED: dict[str, dict[str, Any]] = {
    "mean": {"dim": None},
    "batch_norm": _NORM | {"training": False},
    "instance_norm": _NORM | {"running_mean": None, "running_var": None, "use_input_stats": True},
}


@dataclass
class OldStep:
    """``op(*args, **kwargs)``, then ``clamp``. Only a float32 result has a ``shape``."""

    name: str
    op: str
    args: list[Any]
    kwargs: dict[str, Any]
    clamp: tuple[float, float] | None
    layer: str
    shape: tuple[str, ...] | None
    fused: tuple[str, ...]


class _Spelling:
    """A program of format 1 in torch's float operators, and the shapes that it recorded."""

    def __init__(self, old: Program) -> None:
        self.program = replace(old, steps=[])
        self.shapes: dict[str, tuple[str, ...] | None] = {}
        self._grids: dict[str, dict[str, Any]] = {}  # of the values that were codes
        self._names = {name: name for name in (*old.constants, *(x.name for x in old.inputs))}
        self._step: OldStep
        for step in list[Any](old.steps):
            if type(step) is not OldStep or step.name in self._names:
                raise ValueError("the list of steps is malformed")
            self._names[step.name] = self._spell(step).name
        self.program.result = self._renamed(old.result)

    def _renamed(self, tree: Any) -> Any:
        if absent := sorted(set(names_in(tree)) - self._names.keys()):
            raise ValueError(f"it reads {absent}, which are missing")
        return substitute(tree, lambda name: Ref(self._names[name]))

    def _add(self, op: str, args: list[Any], shape: Any, /, **kwargs: Any) -> Ref:
        step = Step(f"{self._step.name}:{len(self.shapes)}", op, args, kwargs, self._step.layer)
        fill_with_zeros(step)
        self.program.steps.append(step)
        self.shapes[step.name] = shape
        return Ref(step.name)

    def _spell(self, step: OldStep) -> Ref:
        self._step = step
        (args, given), shape = self._renamed([step.args, step.kwargs]), step.shape
        family, _, name = step.op.partition(".")
        is_own = family in ("bevel", "float") and "." not in name
        grid = next((self._grids[x] for x in names_in(step.args) if x in self._grids), None)
        clamp = step.clamp
        if is_own:
            clamp = given.pop("clamp", (0.0, None) if given.pop("relu", False) else clamp)
            rounding = {new: given.pop(old) for old, new in _GRID.items() if old in given}
            is_float = family == "float" or name == "dequantize"
            if is_float or (name in ("conv", "linear") and not rounding):
                grid = None
            else:
                grid = (grid or {}) | rounding
            y = self._own(name, args, given)
        else:
            if family == "codes" and ".pad." in name and given["mode"] == "constant":
                given["value"] = None  # it was the zero point
            y = self._add(step.op.removeprefix("codes."), args, shape, **given)
            grid = grid if shape is not None else None
        if clamp:
            y = self._add("aten.clamp.default", [y], shape, min=clamp[0], max=clamp[1])
        if grid is not None and (is_own or shape):  # and not a list of tensors
            y = self._add("bevel.round_to_codes.default", [y], self.shapes.get(y.name), **grid)
        if grid is not None:
            self._grids[step.name] = grid
        return y

    def _own(self, name: str, args: list[Any], given: dict[str, Any]) -> Ref:
        shape = self._step.shape
        if name in ("quantize", "requantize", "dequantize"):
            return Ref(*names_in(args))
        if name in ("conv", "linear"):
            if "codes" in given:
                codes, qparams = given.pop("codes"), ("scales", "zero_points")
                terms = {key: given.pop(key) for key in qparams}
                given["weight"] = self._add(
                    "bevel.dequantize_weight.default", [codes], None, **terms, axis=0
                )
            residual = given.pop("residual", None)
            name = name if name == "linear" else f"conv{len(shape or ()) - 2}d"
            overload = "padding" if isinstance(given.get("padding"), str) else "default"
            y = self._add(f"aten.{name}.{overload}", args, shape, **given)
            return self._add("aten.add.Tensor", [y], shape, other=residual) if residual else y
        if name == "interpolate":
            name = _RESIZES[given.pop("mode")].format(len(shape or ()) - 2)
            sizes = {"output_size": given.pop("size"), "scale_factors": given.pop("scale_factor")}
            aligns = {key: value for key, value in given.items() if value is not None}
            return self._add(f"aten.{name}.vec", args, shape, **sizes, **aligns)
        given = {"other" if key == "b" else key: value for key, value in given.items()}
        op = f"aten.{name}.{_OVERLOADS.get(name, 'default')}"
        return self._add(op, args, shape, **_IMPLIED.get(name, {}) | given)


def _traced(spelling: _Spelling) -> Traced:
    """Free sizes have no example, so what could be translated for only some stays with torch."""
    program, graph, sizes = spelling.program, fx.Graph(), ShapeEnv()
    mode = FakeTensorMode(shape_env=sizes)
    weights: dict[fx.Node, Tensor] = {}
    nodes: dict[str, fx.Node] = {}

    @cache
    def symbol(text: str) -> Any:
        with sizes.ignore_fresh_unbacked_symbols():
            size = sizes.create_unbacked_symint()
        torch._check(size >= 0)
        return size

    def size_of(tree: ast.expr) -> Any:
        if isinstance(tree, ast.BinOp) and type(tree.op) in _SIZE_OPERATORS:
            return _SIZE_OPERATORS[type(tree.op)](size_of(tree.left), size_of(tree.right))
        is_number = isinstance(tree, ast.Constant) and type(tree.value) is int
        return ast.literal_eval(tree) if is_number else symbol(ast.unparse(tree))

    @cache
    def model_of(shape: tuple[str, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty([size_of(ast.parse(n, mode="eval").body) for n in shape], dtype=dtype)

    def add_weight(name: str, tensor: Tensor) -> None:
        nodes[name] = graph.placeholder(f"weight_{len(weights)}")
        with mode:
            nodes[name].meta["val"] = torch.empty(tensor.shape, dtype=tensor.dtype)
        weights[nodes[name]] = tensor

    for item in program.inputs:
        nodes[item.name] = graph.placeholder(f"input_{len(nodes)}")
        with mode:
            nodes[item.name].meta["val"] = model_of(tuple(map(str, item.sizes)), item.dtype).clone()
    for name, tensor in program.constants.items():
        add_weight(name, tensor)
    budget = Budget(2**28 + 4 * elements(program.constants))
    for step in list[Any](program.steps):
        args, kwargs = substitute((step.args, step.kwargs), nodes.__getitem__)
        target = target_of(step.op)
        is_fixed = all(nodes[name] in weights for name in step.reads()) and not is_random(target)
        if is_fixed and not step.op.startswith("bevel.dequantize_weight"):
            # Here, and not in the translator, which trusts its graph.
            given = fx.node.map_arg((args, kwargs), weights.__getitem__)
            budget.check(step.op, *given, list(weights.values()))
            if isinstance(value := torch_operator(step.op)(*given[0], **given[1]), Tensor):
                add_weight(step.name, value)
                continue
        node = nodes[step.name] = graph.call_function(target, tuple(args), kwargs)
        node.meta["nn_module_stack"] = {"": (step.layer, "")}
        with faking(graph), suppress(Exception):  # without a result it stays with torch
            if shape := spelling.shapes[step.name]:
                node.meta["val"] = torch.empty_like(model_of(shape, torch.float32))
            elif not is_fixed or step.op.startswith("bevel."):
                fakes = fx.node.map_arg((args, kwargs), lambda x: x.meta["val"])
                node.meta["val"] = target(*fakes[0], **fakes[1])

    made = list(dict.fromkeys(names_in(program.result)))
    graph.output([nodes[name] for name in made])
    keys = {ref.name: key for key, ref in program.arguments.items() if type(ref) is Ref}
    ports = {x.name: keys.get(x.name, x.name) for x in program.inputs}
    captured = Graph(graph, weights, {port: nodes[name] for name, port in ports.items()})
    average_codes(graph)
    keep_nans(captured)
    outputs = dict(zip(made, captured.outputs, strict=True))
    arguments = substitute(program.arguments, lambda name: Ref(ports[name]))
    result = substitute(program.result, lambda name: Ref(outputs[name]))
    return Traced(captured, arguments, program.positional, result)


def _trial_shapes(program: Program) -> Iterator[list[list[int]]]:
    """Small shapes for the inputs that the guards accept, each at least twice the last."""
    symbols = sorted({n for item in program.inputs for n in item.sizes if type(n) is str})
    batches = {item.sizes[0] for item in program.inputs if item.sizes}
    draw = random.Random(0).uniform
    squares = ({s: 2 if s in batches else n for s in symbols} for n in range(2, 1025))
    cubes = (dict.fromkeys(symbols, n) for n in range(3, 257))
    others = ({s: int(2 ** draw(1, 3 if s in batches else 9)) for s in symbols} for _ in range(999))
    least = 0
    for sizes in chain(squares, cubes, others):
        shapes = [[sizes.get(size, size) for size in item.sizes] for item in program.inputs]
        total = sum(map(math.prod, shapes))
        if least <= total <= _MAX_TRIAL_INPUT and guards_hold(program.guards, sizes):
            least = 2 * total + 1
            yield shapes


def _run(runner: Runner, tensors: list[Tensor]) -> Any:
    program = runner.program
    budget = Budget(2**28 + 4 * elements(program.constants) + 2**8 * elements(tensors))
    inputs = {item.name: x for item, x in zip(program.inputs, tensors, strict=True)}
    with torch.random.fork_rng([]):
        return runner.finish(inputs, budget=budget)


def _inputs_that_run(program: Program) -> list[Tensor] | None:
    """Made-up ones. None if none fit the guards, or a failure may have come from their values."""
    runner, failure = Runner(program), None
    names = {step.op.split(".")[1] for step in list[Any](program.steps)}
    for shapes in islice(_trial_shapes(program), 8):
        types = (item.dtype for item in program.inputs)
        tensors = [torch.ones(shape, dtype=t) for shape, t in zip(shapes, types, strict=True)]
        try:
            _run(runner, tensors)
            return tensors
        except TooLargeError:
            raise
        except (ValueError, RuntimeError, IndexError) as error:
            failed = getattr(error, "__notes__", [""])[-1].rpartition("(")[2].split(".")[1:2]
            if CHECK_VALUES.intersection(failed) or names & {*SIZED_BY_VALUES, "nms", "roi_align"}:
                return None
            failure = failure or error
    if failure is not None:
        raise failure
    return None


def migrate(old: Program) -> tuple[Program, list[list[int]]]:
    """The program, and the shapes of its weights.

    Format 1 has no checksum, so it is tried on a small input, before its translation and after.
    """
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        spelling = _Spelling(old)
        check_structure(spelling.program)
        tensors = _inputs_that_run(spelling.program)
        traced = _traced(spelling)
        nodes = traced.captured.inputs.values()
        inputs = [replace(x, name=node.name) for x, node in zip(old.inputs, nodes, strict=True)]
        assembly = Assembly(traced, (inputs, old.guards))
        if tensors:
            _run(Runner(assembly.program, assembly.networks), tensors)
    return assembly.with_networks(assembly.networks), assembly.weight_shapes()
