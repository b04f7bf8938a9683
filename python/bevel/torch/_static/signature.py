"""Holds a call's arguments to what the model was captured for."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from bevel.torch._static.program import Program, Record, Ref, plain

# The functions of torch's symbolic sizes, by the names of their classes.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "And": lambda *terms: all(terms),
    "Or": lambda *terms: any(terms),
    "Not": operator.not_,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "Max": max,
    "Min": min,
    "Abs": abs,
    "ToFloat": float,
    "TruncToInt": math.trunc,
    "RoundToInt": round,
    **dict.fromkeys(["FloorDiv", "CleanDiv"], operator.floordiv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], operator.truediv),
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], operator.pow),
    **dict.fromkeys(["floor", "FloorToInt"], math.floor),
    **dict.fromkeys(["ceiling", "CeilToInt"], math.ceil),
}


def _evaluate(formula: Any, sizes: dict[str, int]) -> Any:
    if isinstance(formula, list):
        return FUNCTIONS[formula[0]](*[_evaluate(term, sizes) for term in formula[1:]])
    return sizes[formula] if isinstance(formula, str) else formula


def _tensors(expected: Any, given: Any, path: str) -> Iterator[tuple[str, str, Tensor]]:
    """The name, the path and the value of each tensor in an argument."""
    if isinstance(expected, Ref):
        if not isinstance(given, Tensor):
            raise TypeError(f"{path} is a {type(given).__name__}, expected a torch.Tensor")
        yield expected.name, path, given
    elif isinstance(expected, Record):
        record = plain(given)
        yield from _tensors(expected.items, getattr(record, "items", None), path)
    elif isinstance(expected, dict):
        if not isinstance(given, dict) or given.keys() != expected.keys():
            raise TypeError(f"{path} should have the entries {list(expected)}")
        for key, item in expected.items():
            yield from _tensors(item, given[key], f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        if not isinstance(given, list | tuple) or len(given) != len(expected):
            raise TypeError(f"{path} should be a list or a tuple of length {len(expected)}")
        for index, item in enumerate(expected):
            yield from _tensors(item, given[index], f"{path}[{index}]")
    elif isinstance(given, Tensor) or given != expected:
        raise ValueError(f"the model was captured with {path}={expected!r}, and takes no other")


class Signature:
    def __init__(self, program: Program) -> None:
        self._arguments = program.arguments
        self._positional = list(program.arguments)[: program.positional]
        self._inputs = {item.name: item for item in program.inputs}
        self._guards = program.guards
        self._accepted: list[torch.Size] | None = None

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
        """The tensors of a call, by the names that the steps know them by."""
        given = dict(zip(self._positional, args, strict=False), **kwargs)
        if len(given) != len(args) + len(kwargs) or given.keys() != self._arguments.keys():
            raise TypeError(
                f"the model was captured with the arguments ({', '.join(self._arguments)}), but "
                f"got {len(args)} by position and {list(kwargs) or 'none'} by name"
            )
        found = [
            entry
            for name, expected in self._arguments.items()
            for entry in _tensors(expected, given[name], name)
        ]
        for name, path, tensor in found:
            if tensor.dtype != self._inputs[name].dtype:
                raise TypeError(f"{path} is {tensor.dtype}, expected {self._inputs[name].dtype}")
            if not tensor.is_cpu or tensor.layout != torch.strided:
                raise TypeError(f"{path} should be a dense tensor on the CPU")
        shapes = [tensor.shape for _, _, tensor in found]
        if shapes != self._accepted:
            self._check_sizes(found)
            self._accepted = shapes
        return {name: tensor.detach() for name, _, tensor in found}

    def _check_sizes(self, found: list[tuple[str, str, Tensor]]) -> None:
        symbols: dict[str, int] = {}
        for name, path, tensor in found:
            sizes = self._inputs[name].sizes
            expected = [symbols.get(size, "any") if type(size) is str else size for size in sizes]
            if len(sizes) != tensor.dim() or any(
                wanted not in ("any", size)
                for wanted, size in zip(expected, tensor.shape, strict=True)
            ):
                raise ValueError(
                    f"{path} has shape {list(tensor.shape)}, but the model was captured for "
                    f"[{', '.join(map(str, expected))}]"
                )
            symbols |= {s: n for s, n in zip(sizes, tensor.shape, strict=True) if type(s) is str}
        if not all(_evaluate(guard, symbols) for guard in self._guards):
            shapes = ", ".join(f"{path} of shape {list(t.shape)}" for _, path, t in found)
            raise ValueError(
                f"the captured graph does not hold for {shapes}: the sizes do not fit together, or "
                "the model may take another path for them. Calibrate it on inputs of that size"
            )
