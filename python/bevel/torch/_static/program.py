"""A captured model as plain data: a list of steps, and the tensors that they read."""

import inspect
import json
import sys
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from bevel.quantized import QTensor

ENCODE = "bevel.quantize"
"""The step that rounds a value to a grid. Until lowering, its result counts as a float."""

DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.cfloat, torch.cdouble),
}
_ZEROED = {
    "aten.empty.memory_format": "aten.zeros.default",
    "aten.empty_like.default": "aten.zeros_like.default",
    "aten.new_empty.default": "aten.new_zeros.default",
}
_OVERWRITING = {
    *("copy", "fill", "zero", "normal_functional", "uniform", "bernoulli", "exponential"),
    *("slice", "select", "slice_scatter", "select_scatter", "index_put", "scatter", "sym_size"),
}


@dataclass(frozen=True)
class Ref:
    """An input, a constant or the result of a step."""

    name: str


class Grid(NamedTuple):
    scale: float
    zero_point: int
    dtype: str = "uint8"


@dataclass
class Record:
    """A named tuple or a dataclass, by the name of its class."""

    module: str
    name: str
    items: dict[str, Any]

    def build(self, items: dict[str, Any]) -> Any:
        """Nothing is imported, and only a class that was registered as a container is called.

        Without such a class, a record becomes a named tuple.
        """
        kind: Any = inspect.getattr_static(sys.modules.get(self.module), self.name, None)
        if isinstance(kind, type) and is_dataclass(kind) and kind in pytree.SUPPORTED_NODES:
            return kind(**items)
        is_tuple = isinstance(kind, type) and issubclass(kind, tuple)
        if not is_tuple or getattr(kind, "_fields", None) != tuple(items):
            kind = _named_tuple(self.name, tuple(items))
        return tuple.__new__(kind, items.values())


@lru_cache
def _named_tuple(name: str, keys: tuple[str, ...]) -> type:
    return namedtuple(name, keys)


@dataclass
class Step:
    """``op(*args, **kwargs)``, then ``clamp``. An ATen operator's first argument alone is in args.

    ``name`` is that of a value of the float model, or that with a colon and a suffix for the same
    value in another form. ``shape``, in symbols, is None unless the result is float32.
    """

    name: str
    op: str
    args: list[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    clamp: tuple[float, float] | None = None
    layer: str = ""
    shape: tuple[str, ...] | None = None
    fused: tuple[str, ...] = ()

    def reads(self) -> list[str]:
        return names_in([self.args, self.kwargs])

    def rename(self, names: dict[str, str]) -> None:
        self.args, self.kwargs = renamed([self.args, self.kwargs], names)


@dataclass
class Input:
    """A tensor that the model takes. A size is a number or a formula, as in ``Program.guards``."""

    name: str
    dtype: torch.dtype
    sizes: list[Any]


@dataclass
class Program:
    arguments: dict[str, Any]  # what the model takes, with a Ref for each tensor
    positional: int  # how many arguments may come without their names
    inputs: list[Input]
    guards: list[Any]  # formulas of sizes that must hold: a number, a symbol or [function, *terms]
    steps: list[Step]
    result: Any
    constants: dict[str, Tensor] = field(default_factory=dict)
    weights: dict[str, QTensor] = field(default_factory=dict)  # the codes behind some constants

    def users(self) -> dict[str, list[Step | None]]:
        """The steps that read each value, with None for the model's caller."""
        users: dict[str, list[Step | None]] = {step.name: [] for step in self.steps}
        for step in self.steps:
            for name in step.reads():
                users.setdefault(name, []).append(step)
        for name in names_in(self.result):
            users.setdefault(name, []).append(None)
        return users

    def rename_result(self, names: dict[str, str]) -> None:
        self.result = renamed(self.result, names)

    def zero_empty_tensors(self, only_overwritten: bool = False) -> None:
        """Models fill ``torch.empty`` piece by piece. Zeros show nothing where they do not."""
        if empties := [step for step in self.steps if step.op in _ZEROED]:
            users = self.users()
            for step in empties:
                readers = {user and user.op.split(".")[1] for user in users[step.name]}
                if not only_overwritten or readers <= _OVERWRITING:
                    step.op = _ZEROED[step.op]
                    step.kwargs.pop("memory_format", None)

    def prune(self) -> None:
        """Drop the steps and constants that the result does not need."""
        needed, kept = set(names_in(self.result)), []
        for step in reversed(self.steps):
            if step.name in needed or step.op == "aten._assert_scalar.default":
                needed.update(step.reads())
                kept.append(step)
        self.steps = kept[::-1]
        self.constants = {name: t for name, t in self.constants.items() if name in needed}
        self.weights = {name: q for name, q in self.weights.items() if name in needed}


def encode_step(source: str, name: str, grid: Grid, like: Step | None = None) -> Step:
    layer, shape = (like.layer, like.shape) if like else ("", ())
    return Step(name, ENCODE, [Ref(source)], grid._asdict(), layer=layer, shape=shape)


def origin(name: str) -> str:
    return name.partition(":")[0]


def _fields(value: Any) -> dict[str, Any]:
    return {item.name: getattr(value, item.name) for item in fields(value)}


def plain(tree: Any) -> Any:
    """The same tree of lists, tuples, dicts and Records alone."""
    kind = type(tree)
    if kind is not Ref and (is_dataclass(tree) or hasattr(tree, "_asdict")):
        items = _fields(tree) if is_dataclass(tree) else tree._asdict()
        return Record(kind.__module__, kind.__name__, plain(items))
    if isinstance(tree, dict):
        items = {key: plain(item) for key, item in tree.items()}
        return OrderedDict(items) if kind is OrderedDict else items
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(map(plain, tree))
    return tree


def substitute(tree: Any, value_of: Callable[[str], Any], build: bool = False) -> Any:
    """``tree`` with a value for each Ref. With ``build``, Records become what they stand for."""
    kind = type(tree)
    if kind is Ref:
        return value_of(tree.name)
    if kind is list or kind is tuple:
        return kind([substitute(item, value_of, build) for item in tree])
    if kind is dict or kind is OrderedDict:
        return kind({key: substitute(item, value_of, build) for key, item in tree.items()})
    if kind is Record:
        items = substitute(tree.items, value_of, build)
        return tree.build(items) if build else Record(tree.module, tree.name, items)
    return tree


def names_in(tree: Any) -> list[str]:
    names: list[str] = []
    substitute(tree, names.append)
    return names


def renamed(tree: Any, names: dict[str, str]) -> Any:
    return substitute(tree, lambda name: Ref(names.get(name, name)))


def last_uses(program: Program) -> Iterator[list[str]]:
    """For each step, the values that nothing needs after it."""
    users = program.users()
    for step in program.steps:
        yield [
            name
            for name in dict.fromkeys(step.reads())
            if users[name][-1] is step and name not in program.constants
        ]


# In JSON, a list is itself, and every other container is {tag: contents}.
_CLASSES = {kind.__name__: kind for kind in (Ref, Record, Step, Input)}
_FORMATS = (
    torch.contiguous_format,
    torch.preserve_format,
    torch.channels_last,
    torch.channels_last_3d,
)
_TORCH_NAMES = {str(x).removeprefix("torch."): x for x in (*DTYPES, *_FORMATS, torch.strided)}
_CONTAINERS = {kind.__name__: kind for kind in (tuple, dict, OrderedDict)}
_MAX_DEPTH = 64


def _to_json(value: Any) -> Any:
    kind = type(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if kind is list:
        return [_to_json(item) for item in value]
    if kind is tuple:
        return {"tuple": _to_json(list(value))}
    if kind is dict or kind is OrderedDict:
        return {kind.__name__: [_to_json([key, item]) for key, item in value.items()]}
    if kind in _CLASSES.values():
        return {kind.__name__: _to_json(list(_fields(value).values()))}
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format | torch.device):
        name = str(value).removeprefix("torch.")
        if name in _TORCH_NAMES or name == "cpu":
            return {"device" if name == "cpu" else "torch": name}
        raise TypeError(f"the model uses {value}, which cannot be saved")
    raise TypeError(f"the model passes a {kind.__name__} around, which cannot be saved")


def _from_json(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind is int and not -(2**63) <= value < 2**63:
        raise ValueError("it holds a number of more than 64 bits")
    if kind is not list and kind is not dict:
        return value
    if depth > _MAX_DEPTH:
        raise ValueError(f"it is nested more than {_MAX_DEPTH} deep")
    if kind is list:
        return [_from_json(item, depth + 1) for item in value]
    [(tag, contents)] = value.items()
    if tag == "torch" and contents in _TORCH_NAMES:
        return _TORCH_NAMES[contents]
    if tag == "device" and contents == "cpu":
        return torch.device("cpu")
    if type(contents) is list and tag in _CLASSES:
        return _CLASSES[tag](*_from_json(contents, depth))
    if type(contents) is list and tag in _CONTAINERS:
        return _CONTAINERS[tag](_from_json(contents, depth))
    raise ValueError(f"it names {value!r:.80}, which no model may")


def dumps(value: Any) -> bytes:
    return json.dumps(_to_json(value), separators=(",", ":")).encode()


def loads(text: bytes) -> Any:
    return _from_json(json.loads(text), 0)
