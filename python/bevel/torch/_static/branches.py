"""Guards for the branches on a size of 1, which ``torch.export`` takes without leaving one.

It assumes that every free size is at least 2, so ``x.shape[0] == 1`` is simply false to it.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from bevel.torch._static.program import Program
from bevel.torch._static.runner import Runner
from bevel.torch._static.signature import formula_of, guards_hold


@contextmanager
def recording() -> Iterator[list[tuple[Any, bool]]]:
    """Each condition on sizes that code outside torch branches on, and how it came out."""
    conditions = []
    decide, thread = torch.SymBool.__bool__, threading.get_ident()

    def note(condition: torch.SymBool) -> bool:
        outcome: bool = decide(condition)
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if threading.get_ident() == thread and caller.partition(".")[0] != "torch":
            conditions.append((condition.node, outcome))
        return outcome

    try:
        torch.SymBool.__bool__ = note  # type: ignore[method-assign, assignment]
        yield conditions
    finally:
        torch.SymBool.__bool__ = decide  # type: ignore[method-assign]


def _agrees(program: Program, model: nn.Module, call: Any, symbols: set[str]) -> bool:
    """Whether the captured path gives the model's result with some sizes cut down to 1."""
    inputs = iter(program.inputs)

    def cut(x: Tensor) -> Tensor:
        return x[tuple(slice(1 if n in symbols else None) for n in next(inputs).sizes)].clone()

    args, kwargs = pytree.tree_map_only(Tensor, cut, call)
    runner = Runner(program)
    with suppress(Exception):  # the model's own code may raise anything
        ours = pytree.tree_leaves(runner.finish(runner.start(args, kwargs)))
        theirs = pytree.tree_leaves(model(*args, **kwargs))
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
        return True
    return False


def _groups(program: Program, sizes: dict[str, int]) -> list[set[str]]:
    """The sizes that may be 1 together: each alone, equal ones such as two lengths, or all."""
    alike: dict[tuple[int, int], set[str]] = {}
    for item in program.inputs:
        for axis, symbol in enumerate(item.sizes):
            if symbol in sizes:
                alike.setdefault((axis, sizes[symbol]), set()).add(symbol)
    return [*({symbol} for symbol in sizes), *alike.values(), set(sizes)]


def add_guards(
    program: Program, conditions: list[tuple[Any, bool]], model: nn.Module, call: Any
) -> bool:
    """Refuse the sizes that take another branch, unless it is a shortcut to the same result.

    Return whether the guards accept ``call`` itself.
    """
    tensors = [leaf for leaf in pytree.tree_leaves(call) if isinstance(leaf, Tensor)]
    sizes = {
        symbol: size
        for item, tensor in zip(program.inputs, tensors, strict=True)
        for symbol, size in zip(item.sizes, tensor.shape, strict=True)
        if type(symbol) is str
    }
    guards = []
    for node, outcome in conditions:
        symbols = set(map(str, node.expr.free_symbols))
        if symbols and symbols <= sizes.keys():
            try:
                guard = formula_of(node.expr) if outcome else ["Not", formula_of(node.expr)]
            except NotImplementedError:
                guard = ["And", *(["Equality", symbol, sizes[symbol]] for symbol in symbols)]
            if guard not in guards and guard not in program.guards:
                guards.append(guard)
    captured = {symbol: max(size, 2) for symbol, size in sizes.items()}
    for group in _groups(program, captured):
        ones = captured | dict.fromkeys(group, 1)
        broken = [guard for guard in guards if not guards_hold([guard], ones)]
        if broken and _agrees(program, model, call, group):
            are_ones = ["And", *(["Equality", symbol, 1] for symbol in sorted(group))]
            guards = [["Or", g, are_ones] if g in broken else g for g in guards]
    program.guards += guards
    return guards_hold(guards, sizes)
