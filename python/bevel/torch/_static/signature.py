"""Holds a call's arguments to what the model was captured for."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from bevel.torch._static.program import Program, Record, Ref, plain

_NUMBERS = {bool, int, float}


def bounded(function: Callable[..., Any], *numbers: Any) -> Any:
    """Python's operators would also repeat lists, format strings and grow integers without end."""
    if not _NUMBERS.issuperset(map(type, numbers)):
        raise ValueError("arithmetic on sizes takes only numbers")
    result = function(*numbers)
    if type(result) is int and result.bit_length() > 64:
        raise OverflowError("a size has more than 64 bits")
    return result


def power(base: Any, exponent: Any) -> Any:
    return base**exponent if abs(exponent) <= 64 else math.pow(base, exponent)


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
    "RoundToInt": lambda x: round(x),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], operator.floordiv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], operator.truediv),
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], power),
    **dict.fromkeys(["floor", "FloorToInt"], math.floor),
    **dict.fromkeys(["ceiling", "CeilToInt"], math.ceil),
}


def formula_of(expression: Any, name_of: Callable[[Any], str] = str) -> Any:
    """A SymPy expression as plain data."""
    if expression.is_Symbol:
        return name_of(expression)
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    function = type(expression).__name__
    if function not in FUNCTIONS:
        raise NotImplementedError(function)
    return [function, *(formula_of(term, name_of) for term in expression.args)]


def evaluate(formula: Any, sizes: dict[str, Any]) -> Any:
    """The sizes may be torch's symbols."""
    if isinstance(formula, list):
        result = FUNCTIONS[formula[0]](*[evaluate(term, sizes) for term in formula[1:]])
        if type(result) in _NUMBERS and not -1e38 < result < 1e38:
            raise OverflowError
        return result
    return sizes[formula] if isinstance(formula, str) else formula


def guards_hold(guards: list[Any], sizes: dict[str, int]) -> bool:
    try:
        return all(evaluate(guard, sizes) for guard in guards)
    except ArithmeticError:
        return False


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
        is_flat = all(type(value) is Ref for value in program.arguments.values())
        flat = program.arguments.items() if is_flat else ()
        self._flat = [(key, self._inputs[ref.name]) for key, ref in flat]

    def _bind_again(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> dict[str, Tensor] | None:
        """The usual call: tensors alone, and of the shapes that the last call had."""
        shapes, count = self._accepted, len(args)
        if not shapes or count > len(self._positional) or count + len(kwargs) != len(self._flat):
            return None
        inputs = {}
        for index, (key, item) in enumerate(self._flat):
            x = args[index] if index < count else kwargs.get(key)
            if type(x) is not Tensor or x.dtype is not item.dtype or x.shape != shapes[index]:
                return None
            if not x.is_cpu or x.layout is not torch.strided:
                return None
            inputs[item.name] = x
        return inputs

    def _match(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[tuple[str, str, Tensor]]:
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
        return found

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
        """The tensors of a call, by the names that the steps know them by."""
        if inputs := self._bind_again(args, kwargs):
            return inputs
        found = self._match(args, kwargs)
        shapes = [tensor.shape for _, _, tensor in found]
        if shapes != self._accepted:
            self._check_sizes([(name, path, list(tensor.shape)) for name, path, tensor in found])
            self._accepted = shapes
        return {name: tensor for name, _, tensor in found}

    def bind_traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
        """Likewise for tensors whose sizes are symbols. It checks the example, and fixes none."""
        found = self._match(args, kwargs)
        hints = ([n if isinstance(n, int) else n.node.hint for n in x.shape] for _, _, x in found)
        sized = [(name, path, shape) for (name, path, _), shape in zip(found, hints, strict=True)]
        if not any(None in shape for _, _, shape in sized):
            self._check_sizes(sized)
        return {name: tensor for name, _, tensor in found}

    def _check_sizes(self, found: list[tuple[str, str, list[int]]]) -> None:
        symbols: dict[str, int] = {}
        for name, path, shape in found:
            sizes = self._inputs[name].sizes
            expected = [symbols.get(size, "any") if type(size) is str else size for size in sizes]
            if len(sizes) != len(shape) or any(
                wanted not in ("any", size) for wanted, size in zip(expected, shape, strict=True)
            ):
                raise ValueError(
                    f"{path} has shape {shape}, but the model was captured for "
                    f"[{', '.join(map(str, expected))}]"
                )
            symbols |= {s: n for s, n in zip(sizes, shape, strict=True) if type(s) is str}
        if not guards_hold(self._guards, symbols):
            shapes = ", ".join(f"{path} of shape {shape}" for _, path, shape in found)
            raise ValueError(
                f"the captured graph does not hold for {shapes}: the sizes do not fit together, or "
                "the model may take another path for them. Calibrate it on inputs of that size"
            )
