"""The conditions on sizes under which a traced graph is the model.

torch notes a guard for each branch on a size. But it assumes that a free size is at least 2, so
``x.shape[0] == 1`` is simply false to it, and leaves none.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from bevel.torch._aten.nodes import base_name, fake_of, in_schema_order


@contextmanager
def recording() -> Iterator[list[Any]]:
    """Each condition that code outside torch branches on, in the form that held."""
    conditions: list[Any] = []
    decide, thread = torch.SymBool.__bool__, threading.get_ident()

    def note(condition: torch.SymBool) -> bool:
        outcome: bool = decide(condition)
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if threading.get_ident() == thread and caller.partition(".")[0] != "torch":
            conditions.append(condition.node.expr if outcome else sympy.Not(condition.node.expr))
        return outcome

    try:
        torch.SymBool.__bool__ = note  # type: ignore[method-assign, assignment]
        yield conditions
    finally:
        torch.SymBool.__bool__ = decide  # type: ignore[method-assign]


def of_squeezes(graph: fx.Graph) -> Iterator[Any]:
    """``squeeze`` is such a branch too."""
    for node in graph.nodes:
        if base_name(node.target) == "squeeze":
            x, *given = in_schema_order(node.target, node.args, node.kwargs)
            shape = fake_of(x).shape
            axes = range(len(shape)) if not given else given[0]
            for axis in [axes] if isinstance(axes, int) else axes:
                if shape and isinstance(shape[axis], torch.SymInt):
                    yield sympy.Ne(shape[axis].node.expr, 1)


def _free_sizes(inputs: Sequence[fx.Node]) -> Iterator[tuple[int, int, Any]]:
    """Of each: its input's index, its axis, and torch's node for it."""
    for index, node in enumerate(inputs):
        for axis, size in enumerate(getattr(fake_of(node), "shape", ())):
            if isinstance(size, torch.SymInt):
                yield index, axis, size.node


def of(inputs: Sequence[fx.Node], branches: Sequence[Any] = ()) -> list[Any]:
    """What the inputs' sizes must satisfy, beyond the sizes that are fixed."""
    sizes = [size for _, _, size in _free_sizes(inputs)]
    symbols = {size._expr for size in sizes}
    fixed = {size._expr: size.expr for size in sizes if size.expr.is_Integer}
    guards = [guard.expr for guard in sizes[0].shape_env.guards] if sizes else []
    # torch notes that a size is not 1 whenever it works out strides.
    guards = [x for x in guards if not (isinstance(x, sympy.Ne) and x.rhs == 1)]
    conditions = dict.fromkeys(x.xreplace(fixed) for x in (*guards, *branches))
    return [x for x in conditions if x.free_symbols and x.free_symbols <= symbols]


def admit(inputs: Sequence[fx.Node], tensors: Sequence[Tensor]) -> bool:
    """Whether torch's guards hold for those tensors."""
    values = {}
    for index, axis, size in _free_sizes(inputs):
        values[size._expr] = sympy.Integer(tensors[index].shape[axis])
    shapes = ([n if isinstance(n, int) else n.node.expr for n in fake_of(x).shape] for x in inputs)
    for shape, tensor in zip(shapes, tensors, strict=True):
        if [sympy.sympify(n).xreplace(values) for n in shape] != list(tensor.shape):
            return False
    return all(condition.xreplace(values) for condition in of(inputs))


def without_shortcuts(
    branches: Sequence[Any],
    inputs: Sequence[fx.Node],
    tensors: Sequence[Tensor],
    agrees: Callable[[list[Tensor]], bool],
) -> list[Any]:
    """Lets sizes be 1 where the model's branch for that is only a shortcut to the same result."""
    free = [(index, axis, n) for index, axis, n in _free_sizes(inputs) if n.expr.is_Symbol]
    traced = {size.expr: sympy.Integer(size.hint) for _, _, size in free}
    replace = free[0][2].shape_env.replace if free else lambda x: x
    branches = [x for x in dict.fromkeys(map(replace, branches)) if x.free_symbols <= traced.keys()]
    for group in dict.fromkeys([*((symbol,) for symbol in traced), tuple(traced)]):
        ones = traced | dict.fromkeys(group, sympy.Integer(1))
        broken = [x for x in branches if not x.xreplace(ones)]
        cut = list(tensors)
        for index, axis, size in free:
            if size.expr in group:
                cut[index] = cut[index].narrow(axis, 0, 1)
        if broken and agrees(cut):
            are_ones = sympy.And(*(sympy.Eq(symbol, 1) for symbol in group))
            branches = [sympy.Or(x, are_ones) if x in broken else x for x in branches]
    return branches


def text(condition: Any, inputs: Mapping[str, fx.Node]) -> str:
    """For a person."""
    ports = list(inputs)
    names = {
        size._expr: f"{ports[index]}.shape[{axis}]"
        for index, axis, size in _free_sizes(list(inputs.values()))
    }

    class Printer(sympy.printing.StrPrinter):  # type: ignore[misc]
        def _print_Symbol(self, symbol: Any) -> str:
            return names[symbol]

        def _print_Relational(self, relation: Any) -> str:
            return f"{self.doprint(relation.lhs)} {relation.rel_op} {self.doprint(relation.rhs)}"

    return str(Printer().doprint(condition))
