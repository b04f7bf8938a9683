"""From Dynamo's graph of torch functions to one of ATen operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.source import LocalSource
from torch._dynamo.symbolic_convert import TensorifyState
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from bevel.torch._aten import Unsupported, nodes

# A trace records only operators. These other calls lose nothing by that.
_IGNORED = {
    "_log_api_usage_once",
    "_backend_from_string",
    "_sdpa_kernel",
    "_exit_autocast",
    "_check",
    "_check_with",
    "_check_is_size",
    "_check_tensor_all_with",
}
_VMAP = {"lazy_load_decompositions", "_vmap_increment_nesting", "_vmap_decrement_nesting"}
_GRADIENT_MODES = {"_set_grad_enabled", "_enter_inference_mode"}
_RECORDED = {"setitem", "__setitem__", "_set_grad_enabled", "_assert", "_assert_async"}
# These have a tensor for a result, and yet do what no operator does.
_REFUSED = {"requires_grad_", "register_hook", "retain_grad", "grad", "trace_wrapped", "_make_dual"}


def fix_floats(module: fx.GraphModule) -> None:
    """Has Dynamo start again with constants for floats that are settings, such as a norm's ``eps``.

    With ``dynamic=True`` it passes each as a tensor. A function's own arguments stay free.
    """
    restarts = False
    for node in module.graph.find_nodes(op="placeholder"):
        number = getattr(node.meta["example_value"], "item_memo", None)
        if isinstance(number, torch.SymFloat) and node.meta["grapharg"].pass_arg_as_tensor:
            name, source = str(number.node._expr), node.meta["grapharg"].source
            if not (TensorifyState.should_specialize(name) or isinstance(source, LocalSource)):
                TensorifyState.specialize(name)
                restarts = True
    if restarts:
        raise TensorifyScalarRestartAnalysis


class _Tracer(fx.Interpreter):
    """Runs Dynamo's graph. What torch's tracer would miss, it spells otherwise or refuses."""

    def run_node(self, node: fx.Node) -> Any:
        if not node.op.startswith("call"):
            return super().run_node(node)
        name = nodes.operator_name(node)
        args, _ = self.fetch_args_kwargs_from_env(node)
        if name in _IGNORED or (name == "_enter_autocast" and args[2] is False):
            return None
        if name == "_get_data_attr":
            return args[0].detach()
        if name == "_enter_inference_mode" and args[0]:
            return torch.set_grad_enabled(False)
        if name == "_exit_inference_mode":
            return args[0].__exit__(None, None, None)
        if isinstance(node.target, HigherOrderOperator) or name in _REFUSED:
            raise Unsupported(name)
        is_known = name in _RECORDED | _VMAP or name.startswith(("aten::", "getattr"))
        # A switch of global state is refused without being run, since nothing would undo it.
        is_switch = not node.all_input_nodes and "example_value" not in node.meta
        result = super().run_node(node) if is_known or not is_switch else None
        is_data = any(isinstance(x, (Tensor, *nodes.NUMBERS)) for x in pytree.tree_leaves(result))
        if not (is_data or is_known):
            raise Unsupported("autocast" if "autocast" in name else name)
        return result


def _interpret(module: fx.GraphModule, *inputs: Any) -> Any:
    transforms: Any = torch._C._functorch
    depth = transforms.get_dynamic_layer_stack_depth()
    try:
        return _Tracer(module).run(*inputs)
    finally:  # a refusal may come from inside a vmap
        transforms.pop_dynamic_layer_stack_and_undo_to_depth(depth)


def _expect_plain(inputs: Sequence[Any]) -> None:
    if torch.is_autocast_enabled("cpu"):
        raise Unsupported("autocast")
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        raise Unsupported("torch.func")
    for x in inputs:
        if not (type(x) in (Tensor, nn.Parameter) or isinstance(x, nodes.NUMBERS)):
            raise Unsupported(type(x).__name__)


def _has_vmap(graph: fx.Graph) -> bool:
    """Then it is traced after dispatch, where batching is done, but what autograd needs is lost."""
    names = {nodes.operator_name(node) for node in graph.nodes}
    if names & _VMAP and (torch.is_grad_enabled() or names & _GRADIENT_MODES):
        raise Unsupported("torch.func")
    return bool(names & _VMAP)


def _note_gradient_modes(graph: fx.Graph, has_gradients: bool) -> None:
    """In place of the nodes that switch them, which would tie down the others' order."""
    is_enabled = has_gradients
    for node in list(graph.nodes):
        if node.target is torch._C._set_grad_enabled:
            is_enabled = bool(node.args[0])
            graph.erase_node(node)
        elif is_enabled and not has_gradients and node.op != "output":
            raise Unsupported("enable_grad")
        else:
            node.meta["no_grad"] = has_gradients and not is_enabled
    if is_enabled != has_gradients:
        raise Unsupported("set_grad_enabled")


def _is_weight(node: fx.Node) -> bool:
    """Whether it is a module's parameter or buffer, of a fixed shape."""
    is_static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return bool(is_static) and all(type(n) is int for n in node.meta["example_value"].shape)


def trace(module: fx.GraphModule, inputs: Sequence[Any]) -> tuple[fx.GraphModule, list[fx.Node]]:
    """With the placeholders that are weights. ``Unsupported`` names what keeps it with torch."""
    _expect_plain(inputs)
    placeholders = module.graph.find_nodes(op="placeholder")
    fakes = [node.meta["example_value"] for node in placeholders]
    mode: Any = next((x.fake_mode for x in fakes if isinstance(x, FakeTensor)), None)
    if mode is None:
        raise Unsupported("a graph without tensors")
    has_gradients = torch.is_grad_enabled()
    pre_dispatch = not _has_vmap(module.graph)
    try:
        with (
            mode,
            mode.shape_env.ignore_fresh_unbacked_symbols(),
            enable_python_dispatcher(),
            fx.traceback.preserve_node_meta(),
            torch.set_grad_enabled(has_gradients),
        ):
            traced = make_fx(lambda *xs: _interpret(module, *xs), pre_dispatch=pre_dispatch)(*fakes)
    except Unsupported as refusal:
        raise Unsupported(refusal.args[0].partition("\n")[0]) from None
    except RuntimeError as error:  # torch will run it, or raise the error in its own words
        raise Unsupported("a graph that cannot be traced") from error
    _note_gradient_modes(traced.graph, has_gradients)
    for node in list(traced.graph.nodes):
        if node.op == "get_attr" and type(getattr(traced, node.target)) is not Tensor:
            raise Unsupported("a graph that cannot be traced")
        is_guarded = nodes.base_name(node.target) == "_assert_tensor_metadata"  # by Dynamo
        is_unused_result = nodes.is_selection(node) and not node.users  # which Bevel may lack
        if is_guarded or is_unused_result:
            traced.graph.erase_node(node)
        elif node.op == "call_function" and not (
            isinstance(node.target, OpOverload) or nodes.is_selection(node) or nodes.is_size(node)
        ):
            raise Unsupported(nodes.operator_name(node))
    pairs = zip(placeholders, traced.graph.find_nodes(op="placeholder"), strict=True)
    return traced, [ours for theirs, ours in pairs if _is_weight(theirs)]
