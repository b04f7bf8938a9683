"""What a rule works with. It makes values of values, and nothing is built until a part is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor, fx

from bevel._arrays import dtype_name
from bevel.torch._aten.nodes import SYMBOLIC, plain

if TYPE_CHECKING:
    from bevel.torch._aten.translation import Translation

ONNX_TYPES = {
    torch.float32: 1,
    torch.uint8: 2,
    torch.int8: 3,
    torch.int16: 5,
    torch.int32: 6,
    torch.int64: 7,
    torch.bool: 9,
    torch.float64: 11,
}
END = 2**63 - 1
"""Of a slice."""

Size = int | torch.SymInt
Rule = Callable[..., Any]
AnyRule = TypeVar("AnyRule", bound=Rule)


class Unsupported(ValueError):
    """Bevel lacks an operator, or this use of it."""


@dataclass(eq=False)
class Operation:
    """A node for the builder."""

    kind: str
    inputs: Sequence["Value | None"]
    attributes: dict[str, Any]
    name: str = ""
    output_count: int = 1


@dataclass(eq=False)
class Fold:
    """A constant that torch computes from others, when the network is built."""

    function: Callable[..., Tensor]
    inputs: Sequence[fx.Node]


@dataclass(frozen=True)
class Symbol:
    """A size or another number that varies, as a vector of one. It is a result of ``node``, or one
    of its dimensions."""

    symbol: Any
    node: fx.Node
    axis: int | None


@dataclass(eq=False)
class Value:
    """A tensor of the network. Only a rule's arguments know their shapes and types."""

    origin: Operation | Fold | Symbol | fx.Node | np.ndarray[Any, Any]
    index: int = 0
    fake: Any = field(default=None, repr=False)

    @property
    def shape(self) -> list[Size]:
        return list(map(plain, self.fake.shape))

    @property
    def ndim(self) -> int:
        return int(self.fake.ndim)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.fake.dtype
        return dtype


def literal(numbers: Any, dtype: torch.dtype) -> Value:
    with np.errstate(over="ignore"):  # float64's lowest is float32's -inf, as in torch
        return Value(np.array(numbers, dtype_name(dtype)))


@dataclass
class Call:
    """One call of an operator, which a rule gets before its arguments."""

    translation: "Translation"
    name: str
    """For its nodes."""
    result: Any
    """A fake tensor, or a list of them."""

    def node(self, kind: str, /, *inputs: Value | None, **attributes: Any) -> Value:
        return Value(Operation(kind, inputs, attributes, self.name))

    def nodes(self, count: int, kind: str, /, *inputs: Value | None, **attributes: Any) -> Any:
        """The list of a node's outputs."""
        operation = Operation(kind, inputs, attributes, self.name, count)
        return [Value(operation, index) for index in range(count)]

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        if x.fake is not None and x.dtype == dtype:
            return x
        return self.node("Cast", x, to=ONNX_TYPES[dtype])

    def constant(self, x: Any, dtype: torch.dtype) -> Value:
        """A number, which may be symbolic, or a list of plain ones. A value is only cast."""
        if isinstance(x, Value):
            return self.cast(x, dtype)
        if isinstance(x, SYMBOLIC):
            return self.cast(self.reshape(self.translation.size(x), []), dtype)
        return literal(x, dtype)

    def ints(self, sizes: Sequence[Size]) -> Value:
        if all(isinstance(size, int) for size in sizes):
            return literal(sizes, torch.int64)
        return self.node("Concat", *map(self.translation.size, sizes), axis=0)

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        return self.node("Reshape", x, self.ints(shape), allowzero=1)

    def expand(self, x: Value, shape: Sequence[Size]) -> Value:
        return self.node("Expand", x, self.ints(shape))

    def unsqueeze(self, x: Value, *axes: int) -> Value:
        return self.node("Unsqueeze", x, self.ints(axes)) if axes else x

    def squeeze(self, x: Value, *axes: int) -> Value:
        return self.node("Squeeze", x, self.ints(axes)) if axes else x

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        is_plain = list(order) == sorted(order)
        return x if is_plain else self.node("Transpose", x, perm=list(order))

    def slice(self, x: Value, axis: int, start: Size, end: Size = END, step: Size = 1) -> Value:
        return self.node("Slice", x, *(self.ints([n]) for n in (start, end, axis, step)))

    def fold(self, function: Callable[..., Tensor], *weights: Value) -> Value:
        """What torch makes of tensors that no run changes."""
        return Value(Fold(function, [self.translation.constant_node(x) for x in weights]))

    def contents(self, weight: Value) -> Tensor:
        """Of a tensor that no run changes. Under ``torch.compile`` only literals have any."""
        return self.translation.contents(weight)

    def expect_float32(self, *values: Value) -> None:
        for x in values:
            if x.dtype != torch.float32:
                raise Unsupported(f"it has {x.dtype}, and Bevel's takes torch.float32")

    def expect_whole_model(self, why: str) -> None:
        """For a translation that is worth having only where torch is not there to run it."""
        if not self.translation.is_whole:
            raise Unsupported(why)


RULES: dict[str, Rule] = {}
DECOMPOSITIONS: dict[str, Rule] = {}


def _registering(table: dict[str, Rule], operators: Sequence[Any]) -> Callable[[AnyRule], AnyRule]:
    def register(rule: AnyRule) -> AnyRule:
        for name in (name for operator in operators for name in str(operator).split()):
            table[name if "." in name else f"aten.{name}"] = rule
        return rule

    return register


def translates(*operators: Any) -> Callable[[AnyRule], AnyRule]:
    """Registers ``rule(call, *arguments)``, for operators or for their names: "aten.max.dim" is one
    overload, "aten.max" all of them, and "max min" short for ATen's two.

    Arguments come in the schema's order, with tensors as values. The rule returns a value, or a
    list in which those that Bevel lacks are None. ``NotImplemented`` asks for a decomposition.
    """
    return _registering(RULES, operators)


def decomposes(*operators: Any) -> Callable[[AnyRule], AnyRule]:
    """Likewise for a function of fake tensors, which spells an operator in others of torch's."""
    return _registering(DECOMPOSITIONS, operators)
