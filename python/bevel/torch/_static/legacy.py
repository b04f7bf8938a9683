"""Models on torch's quantized dtypes, from eager mode or FX, which ``torch.export`` cannot capture.

Each quantized layer gets a float twin that marks its roundings with the operators here. Nothing of
``torch.ao`` is imported, so this works on whatever the installed torch still has.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional
from torch.utils import _pytree as pytree

from bevel.torch._aten import Capture
from bevel.torch._aten.nodes import base_name, fake_of, module_path
from bevel.torch._aten.translation import faking
from bevel.torch._conversion import deep_copy
from bevel.torch._static.roundings import adder, average_codes, dequantize_weight

Grid = tuple[float, int, str]
"""A scale, a zero point and the type of the codes."""

_PACKAGES = ("torch.ao.nn.quantized.modules", "torch.ao.nn.intrinsic.quantized.modules")
_OTHER_PACKAGES = ("torch.ao.nn.quantized.dynamic", "torch.ao.nn.intrinsic.quantized.dynamic")


@torch.library.custom_op("bevel::mark_codes", mutates_args=())
def _mark_codes(x: Tensor, scale: float, zero_point: int, dtype: str) -> Tensor:
    """From here on, ``x`` is a quantized tensor. An empty ``dtype`` stands for its sources'."""
    return x.clone()


@torch.library.custom_op("bevel::mark_floats", mutates_args=())
def _mark_floats(x: Tensor) -> Tensor:
    return x.clone()


_mark_codes.register_fake(lambda x, *_: torch.empty_like(x))
_mark_floats.register_fake(torch.empty_like)


def _is_legacy_class(kind: type) -> bool:
    return kind.__module__.startswith(_PACKAGES + _OTHER_PACKAGES) and not kind.__name__.endswith(
        "FloatFunctional"
    )


def is_legacy(model: nn.Module) -> bool:
    return any(
        _is_legacy_class(type(module))
        or any(
            map(_is_legacy_call, module.graph.nodes if isinstance(module, fx.GraphModule) else [])
        )
        for module in model.modules()
    )


def _round(x: Tensor, scale: Any, zero_point: Any, dtype: Any = "") -> Tensor:
    name = str(dtype).removeprefix("torch.q")
    if name not in ("", "uint8", "int8"):
        raise ValueError(f"the model quantizes to {dtype}, expected quint8 or qint8")
    result: Tensor = _mark_codes(x, scale, zero_point, name)
    return result


class _Weighted(nn.Module):
    """A convolution or a linear layer, from its packed parameters."""

    def __init__(self, packed: Any, axes: int = 0, reflect: Sequence[int] = ()) -> None:
        """A linear layer has no ``axes``. One axis is packed as two, the first of them trivial."""
        super().__init__()
        weight, bias = packed.unpack() if axes else torch.ops.quantized.linear_unpack(packed)
        if weight.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
            scales, self.axis = torch.tensor([weight.q_scale()]), 0
            zero_points = torch.tensor([weight.q_zero_point()])
        else:
            scales, self.axis = weight.q_per_channel_scales(), weight.q_per_channel_axis()
            zero_points = weight.q_per_channel_zero_points()
        self.codes = nn.Buffer(weight.int_repr().squeeze(2) if axes == 1 else weight.int_repr())
        self.scales, self.zero_points = nn.Buffer(scales.float()), nn.Buffer(zero_points.int())
        self.bias = None if bias is None else nn.Buffer(bias.detach())
        self.pad = [side for side in reversed(reflect) for _ in range(2)]
        self.function: Callable[..., Tensor] = functional.linear
        if axes:
            keys = ["stride", "padding", "dilation"] + ["output_padding"] * packed.transpose()
            window = {key: list(getattr(packed, key)())[-axes:] for key in keys}
            name = f"conv_transpose{axes}d" if packed.transpose() else f"conv{axes}d"
            self.function = partial(getattr(functional, name), groups=packed.groups(), **window)

    def forward(self, x: Tensor) -> Tensor:
        weight = dequantize_weight(self.codes, self.scales, self.zero_points, self.axis)
        x = functional.pad(x, self.pad, "reflect") if self.pad else x
        return self.function(x, weight, self.bias)


class _Twin(nn.Module):
    """``after(inner(x) + residual)``, rounded to ``grid`` if there is one."""

    def __init__(
        self,
        inner: Callable[[Tensor], Tensor],
        grid: tuple[Any, ...] | None,
        after: Callable[[Tensor], Tensor] = lambda x: x,
    ) -> None:
        super().__init__()
        self.inner, self.grid, self.after = inner, grid, after

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = self.inner(_mark_floats(x))
        y = self.after(y if residual is None else y + _mark_floats(residual))
        return y if self.grid is None else _round(y, *self.grid)


# torch.ops.quantized, where each takes the scale and the zero point of its result last.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "mul": torch.mul,
    "matmul": torch.matmul,
    "cat": torch.cat,
    "softmax": torch.softmax,
    "hardswish": functional.hardswish,
    "sigmoid": torch.sigmoid,
    "layer_norm": functional.layer_norm,
    "group_norm": functional.group_norm,
    "instance_norm": lambda x, weight, bias, eps: functional.instance_norm(
        x, weight=weight, bias=bias, eps=eps
    ),
    "leaky_relu": lambda x, negative_slope, inplace=False: functional.leaky_relu(x, negative_slope),
}


def _call(name: str, *args: Any, **kwargs: Any) -> Tensor:
    """``torch.ops.quantized.<name>`` in float."""
    base = name.removesuffix("_relu") if name != "leaky_relu" else name
    grid = [kwargs.pop(key) for key in list(kwargs) if key.endswith(("scale", "zero_point"))]
    with_number = base in ("add", "mul") and not isinstance(args[1], Tensor)
    if not grid and not with_number:
        args, grid = args[:-2], list(args[-2:])
    args, kwargs = pytree.tree_map_only(Tensor, _mark_floats, (args, kwargs))
    y = _FUNCTIONS[base](*args, **kwargs)
    y = y if base == name else y.relu()
    # With a number, torch moves the grid along with the values, and rounds next to nothing.
    return y if with_number else _round(y, *grid)


class _Functional(nn.Module):
    """The twin of ``QFunctional``."""

    def __init__(self, scale: float, zero_point: int) -> None:
        super().__init__()
        grid = {"scale": scale, "zero_point": zero_point}
        for name in ("add", "add_relu", "mul", "matmul", "cat"):
            setattr(self, name, partial(_call, name, **grid))
        self.add_scalar, self.mul_scalar = partial(_call, "add"), partial(_call, "mul")


def _twin(module: Any, path: str) -> nn.Module:
    kind = type(module)
    name = kind.__name__
    if kind.__module__.startswith(_OTHER_PACKAGES):
        raise ValueError(
            f"{path!r} is quantized dynamically: use quantize_dynamic on the float model"
        )
    if name == "DeQuantize":
        return _Twin(nn.Identity(), None)
    if name == "Dropout":
        return nn.Identity()
    if name == "ReLU6":
        return nn.ReLU6()
    keys = ("output_scale", "output_zero_point") if name == "Sigmoid" else ("scale", "zero_point")
    if not all(hasattr(module, key) for key in keys):
        raise ValueError(f"{path!r} is a quantized {name}, which cannot be converted")
    grid = float(getattr(module, keys[0])), int(getattr(module, keys[1]))
    if name == "Quantize":
        return _Twin(nn.Identity(), (*grid, module.dtype))
    if name == "QFunctional":
        return _Functional(*grid)

    after: Callable[[Tensor], Tensor] = nn.Identity()
    if name == "LinearLeakyReLU":
        after = nn.LeakyReLU(module.negative_slope)
    elif name == "LinearTanh":
        after = torch.tanh
    elif "ReLU" in name and name not in ("LeakyReLU", "PReLU"):
        after = torch.relu
    if name.startswith("Linear"):
        return _Twin(_Weighted(module._packed_params._packed_params), grid, after)
    if name.startswith("Conv"):
        reflect = module.padding if module.padding_mode == "reflect" else ()
        conv = _Weighted(module._packed_params, len(module.kernel_size), reflect)
        return _Twin(conv, grid, after)
    if name == "PReLU":
        prelu = nn.PReLU(module.num_parameters)
        prelu.weight = nn.Parameter(module.weight.dequantize())
        return _Twin(prelu, grid)
    # The rest are subclasses of their float layers, with the same attributes.
    base = next(base for base in kind.__mro__ if base.__module__.startswith("torch.nn."))
    if base is nn.Module:
        raise ValueError(f"{path!r} is a quantized {name}, which cannot be converted")
    inner = copy.copy(module)
    inner.__class__ = getattr(nn, f"BatchNorm{name[-2:]}") if "BatchNorm" in base.__name__ else base
    inner.inplace = False
    return _Twin(inner, grid, after)


def _is_legacy_call(node: fx.Node) -> bool:
    return node.op == "call_function" and (
        node.target is getattr(torch, "quantize_per_tensor", None)
        or str(node.target).startswith("quantized.")
    )


def _rewrite(module: fx.GraphModule) -> None:
    """Replace the quantized functions that an FX graph calls."""

    def number(node: fx.Node) -> Any:
        """Scales and zero points are attributes, and capturing would hide their values."""
        if node.op == "get_attr" and any(
            key in str(node.target) for key in ("scale_", "zero_point_")
        ):
            value = attrgetter(str(node.target))(module)
            return value.item() if value.dim() == 0 else node
        return node

    for node in list(module.graph.nodes):
        if node.op == "call_method" and node.target == "dequantize":
            node.op, node.target = "call_function", torch.ops.bevel.mark_floats.default
        if not _is_legacy_call(node):
            continue
        node.args, node.kwargs = fx.node.map_arg((node.args, node.kwargs), number)
        name = node.target.__name__.partition(".")[0]
        if name == "quantize_per_tensor":
            node.target = _round
        elif name in _FUNCTIONS or name.removesuffix("_relu") in _FUNCTIONS:
            node.target, node.args = _call, (name, *node.args)
        elif name.removesuffix("_relu") in ("linear", "conv1d", "conv2d", "conv3d"):
            x, packed, *grid = list[Any]([*node.args, *node.kwargs.values()])
            layer = _Weighted(
                attrgetter(packed.target)(module), 0 if "linear" in name else int(name[4])
            )
            after = nn.ReLU() if name.endswith("_relu") else nn.Identity()
            module.add_submodule(f"{node.name}_twin", _Twin(layer, tuple(grid), after))
            node.op, node.target, node.args, node.kwargs = (
                "call_module",
                f"{node.name}_twin",
                (x,),
                {},
            )
        else:
            raise ValueError(f"the model uses {node.target}, which cannot be converted")
    for node in module.graph.find_nodes(op="get_attr"):
        if not node.users:
            module.graph.erase_node(node)
    for name, value in list(vars(module).items()):
        if isinstance(value, torch.ScriptObject):
            delattr(module, name)
    module.recompile()


def float_twin(model: nn.Module) -> nn.Module:
    """A copy of the model that ``torch.export`` can capture."""
    memo: dict[int, Any] = {}  # deepcopy takes these in place of the quantized layers

    def visit(module: nn.Module, path: str) -> None:
        if _is_legacy_class(type(module)):
            twin = memo[id(module)] = _twin(module, path)
            for key, hooks in vars(module).items():
                if key.startswith("_forward_") and "hooks" in key:
                    setattr(twin, key, hooks.copy())
            return
        memo.update({id(v): v for v in vars(module).values() if isinstance(v, torch.ScriptObject)})
        for name, child in module.named_children():
            visit(child, f"{path}.{name}".lstrip("."))

    visit(model, "")
    twin = deep_copy(model, memo)
    for module in list(twin.modules()):
        if isinstance(module, fx.GraphModule):
            _rewrite(module)
    return twin


def _implied_grid(node: fx.Node, source: Grid) -> Grid:
    """The grid that torch gives the result of a function of a quantized tensor."""
    name, dtype = base_name(node.target), source[2]
    lowest = -128 if dtype == "int8" else 0
    if name in ("sigmoid", "hardsigmoid"):
        return 1 / 256, lowest, dtype
    return (2 / 256, lowest + 128, dtype) if name == "tanh" else source


def read_roundings(captured: Capture) -> None:
    """Turn the marks into roundings, and add those that quantized tensors imply."""
    graph, marks = captured.graph, torch.ops.bevel
    grids: dict[fx.Node, Grid] = {}  # of the values that are quantized tensors in the original
    dtype = "uint8"
    for node in list(graph.nodes):
        for key, (path, kind) in (stack := node.meta.get("nn_module_stack") or {}).items():
            stack[key] = path.removesuffix(".inner").removesuffix(".after"), kind
        source = next((grids[x] for x in node.all_input_nodes if x in grids), None)
        fake = fake_of(node)
        if node.target is marks.mark_codes.default:
            x, scale, zero_point, given = list[Any](node.args)
            grids[node] = scale, zero_point, (dtype := given or dtype)
            node.target, node.args = marks.round_to_codes.default, (x, *grids[node])
        elif source is None or node.target is marks.mark_floats.default:
            continue
        elif isinstance(fake, list | tuple):
            grids[node] = source
        elif isinstance(fake, Tensor) and fake.dtype == torch.float32:
            grid, users = _implied_grid(node, source), set(node.users)
            with faking(graph), graph.inserting_after(node):
                rounded = adder(graph, module_path(node))(marks.round_to_codes.default, node, *grid)
            node.replace_all_uses_with(rounded, users.__contains__)
            grids[rounded] = grid
    for node in graph.find_nodes(op="call_function", target=marks.mark_floats.default):
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.erase_node(node)
    average_codes(graph)
    results: Any = graph.output_node().args[0]
    captured.outputs = dict(zip(captured.outputs, results, strict=True))
