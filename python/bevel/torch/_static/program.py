"""A converted model as plain data: its networks, and any operators that stay with torch."""

import inspect
import json
import sys
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from bevel.network import Port
from bevel.torch._static.contents import Operation

DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.cfloat, torch.cdouble),
}
LEAVES = type(None), bool, int, float, torch.dtype, torch.layout, torch.memory_format, torch.device


@dataclass(frozen=True)
class Ref:
    """An input, a constant or the result of a step."""

    name: str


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
    """A call of one of torch's operators, whose first argument alone is in ``args``."""

    name: str
    op: str
    args: list[Any]
    kwargs: dict[str, Any]
    layer: str

    def reads(self) -> list[str]:
        return names_in([self.args, self.kwargs])

    def makes(self) -> list[str]:
        return [self.name]

    def computes(self) -> bool:
        """Whether it does more than pass sizes to a network, or numbers from one."""
        plumbing = "aten.sym_", "aten.scalar_tensor.", "aten.item."
        return self.op.count(".") == 2 and not self.op.startswith(plumbing)


@dataclass
class Part:
    """A network, with the program's value for each of its ports and constants."""

    inputs: dict[Port, Ref]
    constants: dict[str, Ref]
    nodes: list[Operation]
    outputs: dict[Port, Ref]
    shapes: list[list[Any]]
    """Of the outputs, in formulas as ``Program.guards`` has them, or None where values decide."""

    def reads(self) -> list[str]:
        return names_in([self.inputs, self.constants])

    def makes(self) -> list[str]:
        return names_in(self.outputs)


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
    steps: list[Step | Part]
    result: Any
    constants: dict[str, Tensor] = field(default_factory=dict)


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


# In JSON, a list is itself, and every other container is {tag: contents}.
_CLASSES = {kind.__name__: kind for kind in (Ref, Record, Step, Part, Input, Port, Operation)}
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
        items = value if isinstance(value, tuple) else _fields(value).values()
        return {kind.__name__: _to_json(list(items))}
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format | torch.device):
        name = str(value).removeprefix("torch.")
        if name in _TORCH_NAMES or name == "cpu":
            return {"device" if name == "cpu" else "torch": name}
        raise TypeError(f"the model uses {value}, which cannot be saved")
    raise TypeError(f"the model passes a {kind.__name__} around, which cannot be saved")


def _from_json(value: Any, depth: int, classes: Mapping[str, type]) -> Any:
    kind = type(value)
    if kind is int and not -(2**63) <= value < 2**63:
        raise ValueError("it holds a number of more than 64 bits")
    if kind is not list and kind is not dict:
        return value
    if depth > _MAX_DEPTH:
        raise ValueError(f"it is nested more than {_MAX_DEPTH} deep")
    if kind is list:
        return [_from_json(item, depth + 1, classes) for item in value]
    [(tag, contents)] = value.items()
    if tag == "torch" and contents in _TORCH_NAMES:
        return _TORCH_NAMES[contents]
    if tag == "device" and contents == "cpu":
        return torch.device("cpu")
    if type(contents) is list and tag in classes:
        return classes[tag](*_from_json(contents, depth, classes))
    if type(contents) is list and tag in _CONTAINERS:
        return _CONTAINERS[tag](_from_json(contents, depth, classes))
    raise ValueError(f"it names {value!r:.80}, which no model may")


def dumps(value: Any) -> bytes:
    return json.dumps(_to_json(value), separators=(",", ":")).encode()


def loads(text: bytes, **classes: type) -> Any:
    return _from_json(json.loads(text), 0, _CLASSES | classes)
