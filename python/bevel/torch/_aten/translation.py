"""Applies the rules to each node of a graph, and decomposes the operators that have none."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from bevel.torch._aten import nodes
from bevel.torch._aten.nodes import NUMBERS, SYMBOLIC, fake_of, plain
from bevel.torch._aten.sizes import Sizes
from bevel.torch._aten.values import (
    DECOMPOSITIONS,
    ONNX_TYPES,
    RULES,
    Call,
    Fold,
    Operation,
    Rule,
    Symbol,
    Unsupported,
    Value,
)


@contextmanager
def faking(graph: fx.Graph) -> Iterator[None]:
    """In which operators run on the graph's fake tensors, and reach a dispatch mode whole."""
    fakes = (x for node in graph.nodes for x in pytree.tree_leaves(fake_of(node)))
    mode = next((x.fake_mode for x in fakes if isinstance(x, FakeTensor)), None)
    sizes = mode and mode.shape_env
    with (
        mode or nullcontext(),
        sizes.ignore_fresh_unbacked_symbols() if sizes else nullcontext(),
        enable_python_dispatcher(),
        torch.no_grad(),
        torch._C._AutoDispatchBelowAutograd(),
    ):
        yield


def leaves_of(values: Any) -> Iterator[fx.Node | Symbol]:
    """What some values are made from."""
    waiting, seen = pytree.tree_leaves(values), set()
    while waiting:
        origin = getattr(waiting.pop(), "origin", None)
        if isinstance(origin, fx.Node | Symbol):
            yield origin
        elif isinstance(origin, Operation) and origin not in seen:
            seen.add(origin)
            waiting += origin.inputs


def _is_held(fake: Tensor) -> bool:
    return fake.dtype in ONNX_TYPES and fake.device.type == "cpu" and fake.layout == torch.strided


def _expect_held(fakes: Any) -> None:
    for x in pytree.tree_leaves(fakes):
        if isinstance(x, Tensor) and not _is_held(x):
            trait = x.dtype if x.dtype not in ONNX_TYPES else x.layout if x.is_cpu else x.device
            raise Unsupported(f"it has a tensor of {trait}")


def _as_lists(arguments: Any, value_of: Callable[[fx.Node], Any]) -> Any:
    """``fx.node.map_arg``, with lists that a decomposition may change."""
    if isinstance(arguments, dict):
        return {name: _as_lists(x, value_of) for name, x in arguments.items()}
    if isinstance(arguments, list | tuple):
        return [_as_lists(x, value_of) for x in arguments]
    return value_of(arguments) if isinstance(arguments, fx.Node) else arguments


def _described(values: Any, fakes: Any) -> Any:
    if isinstance(fakes, list | tuple):
        return [_described(value, fake) for value, fake in zip(values, fakes, strict=True)]
    return values and Value(values.origin, values.index, fakes)


class Translation:
    """Each node's value, or why it has none.

    ``weights`` are the nodes that no run changes. ``contents`` has their tensors, as far as those
    are final. ``is_whole`` says that nothing can stay with torch.
    """

    def __init__(
        self,
        graph: fx.Graph,
        weights: Collection[fx.Node],
        contents: Mapping[fx.Node, Tensor],
        *,
        is_whole: bool,
        rules: Mapping[Any, Rule] = {},
    ) -> None:
        self.graph, self.weights, self.is_whole = graph, set(weights), is_whole
        self.values: dict[fx.Node, Any] = {}
        self.refusals: dict[fx.Node, str] = {}
        self.constants = set(weights)
        """The weights, and what follows from them alone."""
        self._contents = contents
        self._rules = RULES | {str(op): rule for op, rule in rules.items()}
        self._symbols: dict[Any, Symbol] = {}
        self._sizes = Sizes(self._value_of_symbol)
        self._decomposing: list[OpOverload] = []
        with faking(graph):
            for node in graph.nodes:
                if node.op == "call_function" and not nodes.is_check(node):
                    self._add(node)
                self._note_symbols(node)

    def size(self, number: Any) -> Value:
        """A number, which may be symbolic or an expression, as a vector of one."""
        return self._sizes.of(
            number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)
        )

    def constant_node(self, weight: Value) -> fx.Node:
        if not isinstance(weight.origin, fx.Node) or weight.origin not in self.constants:
            raise Unsupported("its weights are not constant")
        return weight.origin

    def contents(self, weight: Value) -> Tensor:
        try:
            with unset_fake_temporarily():
                tensor: Tensor = nodes.evaluate([self.constant_node(weight)], self._contents)[0]
        except TypeError:  # it came to a placeholder
            raise Unsupported("it needs the contents of a tensor that may change") from None
        return tensor

    def refusal_of(self, node: fx.Node) -> str:
        """For a person."""
        where = f" in {path!r}" if (path := nodes.module_path(node)) else ""
        why = self.refusals[node]
        return f"{nodes.operator_name(node)}{where}" + (f" ({why})" if why else "")

    def _note_symbols(self, node: fx.Node) -> None:
        fake = fake_of(node)
        numbers: Any = enumerate(fake.shape) if isinstance(fake, Tensor) else [(None, fake)]
        for axis, number in numbers:
            for symbol in (number.node._expr, number.node.expr) if type(number) in SYMBOLIC else ():
                if symbol.is_Symbol:
                    self._symbols.setdefault(symbol, Symbol(symbol, node, axis))

    def _value_of_symbol(self, symbol: Any) -> Value:
        if symbol not in self._symbols:
            raise Unsupported(f"nothing before it has the size {symbol}")
        return Value(self._symbols[symbol])

    def _add(self, node: fx.Node) -> None:
        fake = fake_of(node)
        is_constant = self._is_constant(node)
        if is_constant:
            self.constants.add(node)
        if nodes.is_size(node):
            return
        try:
            self.values[node] = self._translate(node)
        except Unsupported as refusal:
            if not is_constant:
                self.refusals[node] = str(refusal)
            elif isinstance(fake, Tensor):
                self.values[node] = Value(Fold(lambda x: x, [node]), 0, fake)

    def _is_constant(self, node: fx.Node) -> bool:
        return (
            (isinstance(node.target, OpOverload) or nodes.is_selection(node))
            and isinstance(fake_of(node), Tensor | list | tuple)
            and not (nodes.is_random(node.target) or nodes.written_by(node))
            and not node.meta.get("is_written")
            and self.constants.issuperset(node.all_input_nodes)
        )

    def _translate(self, node: fx.Node) -> Any:
        if nodes.is_selection(node):
            source, index = node.all_input_nodes[0], node.args[1]
            if source not in self.values:
                raise Unsupported("")
            return self.values[source][index]
        if not isinstance(node.target, OpOverload) or fake_of(node) is None:
            raise Unsupported("")
        if nodes.written_by(node):
            raise Unsupported("it writes to an input, a buffer or a view")

        def value_of(argument: fx.Node) -> Any:
            fake = fake_of(argument)
            if isinstance(fake, NUMBERS):
                return plain(fake)
            if not isinstance(fake, Tensor):
                raise Unsupported(f"it takes {argument.name}, which is not a tensor")
            return Value(argument, 0, fake)

        args, kwargs = _as_lists(node.args, value_of), _as_lists(dict(node.kwargs), value_of)
        call = Call(self, nodes.module_path(node) or node.name, fake_of(node))
        try:
            values = self.apply(call, node.target, args, kwargs)
        except Exception as error:  # torch's decompositions may raise anything
            raise Unsupported(str(error).partition("\n")[0]) from error
        for user in node.users:
            if nodes.is_selection(user) and user.users and values[user.args[1]] is None:
                raise Unsupported(f"its result {user.args[1]} is used")
        return values

    def apply(self, call: Call, op: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        """The operator's result, as values that know their shapes."""
        fakes = pytree.tree_map_only(Value, lambda x: x.fake, (args, kwargs))
        _expect_held((fakes, call.result))
        names = str(op), str(op.overloadpacket)
        rule = next((self._rules[name] for name in names if name in self._rules), None)
        values = rule(call, *nodes.in_schema_order(op, args, kwargs)) if rule else NotImplemented
        if values is NotImplemented:
            values = self._decompose(call, op, args, kwargs)
        return _described(values, call.result)

    def _decompose(self, call: Call, op: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        decomposition = DECOMPOSITIONS.get(str(op)) or DECOMPOSITIONS.get(str(op.overloadpacket))
        if decomposition:
            args, kwargs = nodes.in_schema_order(op, args, kwargs), {}
        elif op._can_decompose():
            decomposition = op.decompose
        elif not nodes.is_random(op):
            decomposition = decomposition_table.get(op)
        if decomposition is None or op in self._decomposing:
            is_inner = self._decomposing and op is not self._decomposing[0]
            why = "it is random" if nodes.is_random(op) else ""
            raise Unsupported(f"it needs {op._schema.name}" if is_inner else why)
        mode = _Translating(call)
        args, kwargs = pytree.tree_map_only(Value, mode.remember, (args, kwargs))
        self._decomposing.append(op)
        try:
            with mode:
                result = decomposition(*args, **kwargs)
        finally:
            self._decomposing.pop()
        if result is NotImplemented or isinstance(result, NUMBERS):
            raise Unsupported("")
        if isinstance(result, Tensor):
            return mode.value_of(result)
        return [None if x is None else mode.values.get(id(x)) for x in result]


class _Translating(TorchDispatchMode):
    """Translates the operators that a decomposition calls."""

    def __init__(self, call: Call) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._call = call
        self.values: dict[int, Value] = {}
        """By the ids of their fakes, which they keep alive."""

    def remember(self, value: Value) -> Tensor:
        self.values[id(value.fake)] = value
        fake: Tensor = value.fake
        return fake

    def value_of(self, tensor: Tensor) -> Value:
        if id(tensor) in self.values:
            return self.values[id(tensor)]
        if isinstance(tensor, FakeTensor):
            raise Unsupported("it needs a result that Bevel lacks")
        with unset_fake_temporarily():
            return Value(tensor.numpy().copy(), 0, tensor)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        pure = nodes.pure_twin(op) if op._schema.is_mutable else op
        if pure is None or (pure is not op and self._has_aliases(args[0])):
            raise Unsupported(f"it needs {op._schema.name}")
        result = pure(*args, **kwargs)
        if not any(isinstance(x, Tensor) for x in pytree.tree_leaves(result)):
            return result  # a size or a device, or an item, whose symbol nothing defines
        call = Call(self._call.translation, self._call.name, result)
        given = pytree.tree_map_only(SYMBOLIC, plain, (args, kwargs))
        values = call.translation.apply(
            call, pure, *pytree.tree_map_only(Tensor, self.value_of, given)
        )
        if pure is not op:
            result = op(*args, **kwargs)
            values = _described(call.cast(values, result.dtype), result)
        for value in filter(None, pytree.tree_leaves(values)):
            self.remember(value)
        return result

    def _has_aliases(self, tensor: Tensor) -> bool:
        storage = tensor.untyped_storage()
        others = (value.fake for value in self.values.values() if value.fake is not tensor)
        return any(other.untyped_storage() is storage for other in others)
