"""What an fx node of an ATen graph says about itself."""

import operator
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
DTYPE_OF_SYMBOLIC = dict(zip(SYMBOLIC, (torch.int64, torch.float64, torch.bool), strict=True))
NUMBERS = int, float, bool, *SYMBOLIC

# Their schemas do not say that they update running statistics. The flag that makes them do so:
_UPDATING = {"batch_norm": 5, "native_batch_norm": 5, "instance_norm": 5}


def fake_of(node: fx.Node) -> Any:
    """Its result in the trace: a fake tensor, a number, a list of those, or None."""
    return node.meta.get("val")


def plain(number: Any) -> Any:
    """An ordinary number for a symbolic one that is fixed."""
    if isinstance(number, torch.SymInt) and number.node.expr.is_Integer:
        return int(number.node.expr)
    return number


def same(a: Any, b: Any) -> bool:
    """Whether two sizes, or two lists of them, are equal in every run. It adds no guard."""
    if isinstance(a, Sequence):
        return len(a) == len(b) and all(map(same, a, b))
    return statically_known_true(a == b)


def base_name(target: Any) -> str:
    """Such as "add" for aten.add.Tensor, and "" for anything that is not ATen's."""
    is_aten = isinstance(target, OpOverload) and target.namespace == "aten"
    return str(target._opname) if is_aten else ""


def operator_name(node: fx.Node) -> str:
    """As ``stats`` names operators."""
    if isinstance(node.target, OpOverload):
        return str(node.target._schema.name)
    return str(getattr(node.target, "__name__", node.target))


def module_path(node: fx.Node) -> str:
    """As in ``named_modules``. It is empty for the model's own ``forward``."""
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    return re.sub(r"^[LG]\['\w+'\]\.?", "", stack[-1][0]) if stack else ""


def in_schema_order(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Every argument by position, with the defaults filled in."""
    rest = op._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(formal.name, formal.default_value) for formal in rest)]


def written_by(node: fx.Node) -> list[fx.Node]:
    """The arguments that it changes."""
    if not isinstance(op := node.target, OpOverload):
        return []
    given = in_schema_order(op, node.args, node.kwargs)
    if (flag := _UPDATING.get(base_name(op))) and given[flag]:
        changed = given[3:5]
    else:
        aliases = (formal.alias_info for formal in op._schema.arguments)
        changed = [x for x, alias in zip(given, aliases, strict=True) if alias and alias.is_write]
    found: list[fx.Node] = []
    fx.node.map_arg(changed, found.append)
    return found


def is_random(op: Any) -> bool:
    return isinstance(op, OpOverload) and torch.Tag.nondeterministic_seeded in op.tags


def is_check(node: fx.Node) -> bool:
    """Whether all that it can do is to raise."""
    return base_name(node.target).startswith(("_assert", "sym_constrain_range"))


def is_size(node: fx.Node) -> bool:
    """Whether it reads a shape, or computes with numbers."""
    if node.op != "call_function" or not isinstance(fake_of(node), NUMBERS):
        return False
    reads_tensors = any(not isinstance(fake_of(x), NUMBERS) for x in node.all_input_nodes)
    return not reads_tensors or base_name(node.target).startswith("sym_")


def is_selection(node: fx.Node) -> bool:
    """Whether it picks one of an operator's several results."""
    return node.target is operator.getitem


@cache
def pure_twin(op: OpOverload) -> OpOverload | None:
    """The operator that returns what ``op`` writes to its first argument."""

    def formals(overload: OpOverload) -> list[tuple[str, str]]:
        return [(formal.name, str(formal.type)) for formal in overload._schema.arguments]

    name = base_name(op)
    name = "__" + name[3:] if name.startswith("__i") else name.removesuffix("_")
    if name == base_name(op) or is_random(op) or name in ("resize", "resize_as", "set"):
        return None
    packet = getattr(aten, name, None)
    twins = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((x for x in twins if formals(x) == formals(op) and not x._schema.is_mutable), None)


def assigned(old: Tensor, new: Tensor) -> Tensor:
    """``aten.copy``, which has no derivative."""
    return old.clone().copy_(new)


def callable_of(node: fx.Node) -> Any:
    return assigned if node.target is aten.copy.default else node.target


def evaluate(nodes: Sequence[fx.Node], known: Mapping[fx.Node, Any]) -> list[Any]:
    """Run by torch what those nodes need, from the ``known`` ones."""
    needed, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in needed and node not in known:
            needed.add(node)
            waiting += node.all_input_nodes
    values = dict(known)
    for node in sorted(needed):
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = callable_of(node)(*args, **kwargs)
    return [values[node] for node in nodes]
