"""From a module to a program of ATen operators that write to none of their arguments."""

import inspect
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from bevel.torch._conversion import evaluating
from bevel.torch._static import branches
from bevel.torch._static.operators import torch_operator
from bevel.torch._static.program import Input, Program, Ref, Step, plain
from bevel.torch._static.signature import formula_of

Call = tuple[tuple[Any, ...], dict[str, Any]]

_ENUMERATIONS = {"dtype", "layout", "memory_format"}  # whose defaults a schema gives as numbers
_DROPOUTS = {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"}
# With no writes left, and with reshape for view, these change nothing.
_COPIES = {"alias", "clone", "contiguous", "detach", "lift_fresh_copy"}


def as_call(batch: Any, what: str) -> Call:
    if isinstance(batch, Tensor):
        return (batch,), {}
    if isinstance(batch, tuple | list):
        return tuple(batch), {}
    if isinstance(batch, Mapping):
        return (), dict(batch)
    raise TypeError(
        f"{what} is a {type(batch).__name__}, expected a tensor, or a tuple or dict of arguments"
    )


def bound_call(model: nn.Module, batch: Any, what: str) -> Call:
    """The arguments in a batch, by position wherever they can be."""
    args, kwargs = as_call(batch, what)
    try:
        bound = inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(
            f"{what} does not fit the model's forward: {error}. If batches come with labels, leave "
            "those out, as in (images for images, _ in loader)"
        ) from None
    return bound.args, bound.kwargs


def copied(call: Call) -> Call:
    copy: Call = pytree.tree_map_only(Tensor, torch.clone, call)
    return copy


def _export(model: nn.Module, call: Call, widen: bool) -> torch.export.ExportedProgram:
    sizes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]

    def example(tensor: Tensor) -> Tensor:
        copies = 2 if widen and tensor.shape[:1] == (1,) else 1
        copy = torch.cat([tensor.detach()] * copies) if tensor.dim() else tensor.detach().clone()
        copy = copy.contiguous()
        sizes[copy] = dict.fromkeys(range(copy.dim()), torch.export.Dim.AUTO)
        return copy

    args, kwargs = pytree.tree_map_only(Tensor, example, call)
    return torch.export.export(model, args, kwargs, dynamic_shapes=sizes, strict=False)


def capture(model: nn.Module, call: Call) -> Program:
    """The model in evaluation mode, for every size of input that takes the same path through it."""
    tensors = [leaf for leaf in pytree.tree_leaves(call) if isinstance(leaf, Tensor)]
    if not tensors:
        raise TypeError("the model's arguments hold no torch.Tensor")
    if any(tensor.numel() == 0 for tensor in tensors):
        raise ValueError("the model cannot be captured on an empty tensor")
    # torch.export fixes every size of 1, so a batch of one is first tried as a batch of two.
    attempts = [True, False] if tensors[0].shape[:1] == (1,) else [False]
    with evaluating(model):
        for widen in attempts:
            try:
                with branches.recording() as conditions:
                    exported = _export(model, call, widen)
            except Exception as error:  # the model's own code may raise anything
                if widen:
                    continue
                shapes = ", ".join(f"{t.dtype} {list(t.shape)}" for t in tensors)
                reason = str(error).strip().partition("\n")[0]
                raise ValueError(
                    f"torch.export cannot capture the model on {shapes}: "
                    f"{type(error).__name__}: {reason}"
                ) from error
            program = translate(functional_module(exported))
            if branches.add_guards(program, conditions, model, call):
                break
    return program


def _returns_its_input(node: Any) -> bool:
    """Though its schema declares no alias."""
    name = str(node.target).removeprefix("aten.").removesuffix(".default")
    if name == "type_as":
        return bool(node.meta["val"].dtype == node.args[0].meta["val"].dtype)
    return name in _DROPOUTS and not node.args[2]


def functional_module(
    exported: torch.export.ExportedProgram, is_callers: bool = False
) -> fx.GraphModule:
    if any(map(_returns_its_input, exported.graph.nodes)):
        exported = deepcopy(exported) if is_callers else exported
        for node in filter(_returns_its_input, exported.graph.nodes):
            node.target, node.args = torch.ops.aten.alias.default, node.args[:1]
        exported.graph_module.recompile()
    module = exported.module()
    if any(map(_is_shared_write, module.graph.nodes)):  # the general way takes twice as long
        module = exported.run_decompositions({}).module()
    return module


def is_exported(model: object) -> bool:
    return isinstance(model, fx.GraphModule) and hasattr(model.graph._codegen, "pytree_info")


def _schema(node: fx.Node) -> Any:
    return getattr(node.target, "_schema", None)


def _is_view(node: fx.Node) -> bool:
    if _schema(node) is None:
        return node.op == "call_function" and any(map(_is_view, node.all_input_nodes))  # getitem
    return any(r.alias_info and not r.alias_info.is_write for r in _schema(node).returns)


def _pure_name(node: fx.Node) -> str | None:
    """The name of a node's operator, or of the twin that returns what it would write."""
    schema = _schema(node)
    if not schema.is_mutable:
        return str(node.target)
    namespace, name, overload = str(node.target).split(".")
    packet = getattr(getattr(torch.ops, namespace), name.removesuffix("_"), None)
    twin = getattr(packet, overload, None)
    return None if twin is None or twin._schema.is_mutable else str(twin)


def _is_shared_write(node: fx.Node) -> bool:
    """Whether a node writes to memory that has another name, so that its twin will not do."""
    if _schema(node) is None or not _schema(node).is_mutable:
        return False
    target = node.args[0]
    if _pure_name(node) is None or not isinstance(target, fx.Node):
        return True
    values = [n.meta.get("val") for n in node.all_input_nodes]
    if len({value.dtype for value in values if isinstance(value, Tensor)}) > 1:
        return True  # the twin would promote the type
    while True:
        if target.op == "get_attr" or _is_view(target) or any(map(_is_view, target.users)):
            return True
        if _schema(target) is None or not _schema(target).is_mutable:
            return False
        target = target.all_input_nodes[0]


def _inputs(values: dict[str, Tensor]) -> tuple[list[Input], list[Any]]:
    """The inputs, and the conditions on their sizes that the captured path depends on."""
    sizes: list[Any] = [size for value in values.values() for size in value.shape]
    nodes: list[Any] = [size.node for size in sizes if isinstance(size, torch.SymInt)]
    symbols = {node._expr for node in nodes if node._expr.is_Symbol}
    fixed = {node._expr: node.expr for node in nodes if node.expr.is_Integer}
    guards = []
    for guard in nodes[0].shape_env.guards if nodes else []:
        condition = guard.expr.xreplace(fixed)
        # torch notes that a size is not 1 whenever it works out strides.
        is_stride_note = type(condition).__name__ == "Unequality" and condition.rhs == 1
        if condition.free_symbols and condition.free_symbols <= symbols and not is_stride_note:
            try:
                guards.append(formula_of(condition))
            except NotImplementedError:  # then only the example's sizes are known to be right
                hints = {node._expr: node.hint for node in nodes}
                guards += [["Equality", str(s), hints[s]] for s in condition.free_symbols]

    def size(given: Any) -> int | str:
        if isinstance(given, int):
            return given
        return int(given.node.expr) if given.node.expr.is_Integer else str(given.node._expr)

    return [Input(name, v.dtype, list(map(size, v.shape))) for name, v in values.items()], guards


def _shape(value: Any) -> tuple[str, ...] | None:
    if isinstance(value, list | tuple):
        return () if value and all(_shape(item) is not None for item in value) else None
    if isinstance(value, Tensor) and value.dtype == torch.float32:
        return tuple(map(str, value.shape))
    return None


def _step(node: fx.Node, values: dict[fx.Node, Any]) -> Step:
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    layer = stack[-1][0] if stack else ""
    where = f"{node.target} in {layer!r}" if layer else str(node.target)
    if _is_shared_write(node):
        raise ValueError(
            f"the model changes a buffer or a view in place, with {where}. Only a model without "
            "state can be converted, and an exported one may need run_decompositions({})"
        )
    if _schema(node) is not None:
        op = str(_pure_name(node))
    else:
        op = f"{getattr(node.target, '__module__', '')}.{getattr(node.target, '__name__', '')}"
        op = op.removeprefix("_")
    try:
        if node.op != "call_function" or op.startswith("aten.as_strided"):
            raise LookupError(op)
        torch_operator(op)
    except LookupError:
        raise ValueError(f"the model uses {where}, which cannot be converted") from None

    args, kwargs = plain(fx.node.map_arg((node.args, node.kwargs), values.__getitem__))
    if _schema(node) is not None:
        formal = _schema(node).arguments
        defaults = {
            a.name: a.default_value
            for a in formal[1:]
            if a.has_default_value() and a.name not in _ENUMERATIONS
        }
        named = {a.name: value for a, value in zip(formal[1:], args[1:], strict=False)}
        args, kwargs = args[:1], defaults | named | kwargs
    if op in ("aten.view.default", "aten._unsafe_view.default"):  # layouts are about to change
        op, kwargs = "aten.reshape.default", {"shape": kwargs["size"]}
    return Step(node.name, op, list(args), kwargs, layer=layer, shape=_shape(node.meta.get("val")))


def _is_copy(step: Step) -> bool:
    namespace, name, *_ = step.op.split(".")
    return namespace == "aten" and (
        name in _COPIES or (name in _DROPOUTS and not step.kwargs["train"])
    )


def translate(module: fx.GraphModule) -> Program:
    """The program of a module that ``torch.export`` made. It shares the module's tensors."""
    values: dict[fx.Node, Any] = {}
    inputs, constants, steps = {}, {}, []
    for node in module.graph.nodes:
        values[node] = Ref(node.name)
        if node.op == "placeholder":
            if "val" not in node.meta:
                raise ValueError("this graph has lost the shapes that torch.export noted in it")
            if isinstance(node.meta["val"], Tensor):
                inputs[node.name] = node.meta["val"]
            else:
                values[node] = node.meta["val"]
        elif node.op == "get_attr":
            owner, _, name = node.target.rpartition(".")
            if isinstance(tensor := getattr(module.get_submodule(owner), name), Tensor):
                constants[node.name] = tensor.detach()
        elif node.op == "output":
            outputs = fx.node.map_arg(node.args[0], values.__getitem__)
        elif node.target not in ("_guards_fn", torch.ops.aten._assert_tensor_metadata.default):
            step = _step(node, values)
            if _is_copy(step):
                values[node] = step.args[0]
            else:
                steps.append(step)

    trees = module.graph._codegen.pytree_info  # type: ignore[attr-defined]
    leaves = [values[node] for node in module.graph.find_nodes(op="placeholder")]
    args, kwargs = plain(pytree.tree_unflatten(leaves, trees.in_spec))
    arguments = dict(zip(trees.orig_args, args, strict=False)) | kwargs
    result = plain(pytree.tree_unflatten(outputs, trees.out_spec))
    program = Program(arguments, len(args), *_inputs(inputs), steps, result, constants)
    program.prune()
    program.zero_empty_tensors()
    return program
