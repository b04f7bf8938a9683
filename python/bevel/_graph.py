"""The C library's graph builder, for the front ends that are written in Python."""

from array import array
from collections.abc import Sequence
from typing import Any

from bevel import _native
from bevel._arrays import Array, DType
from bevel.network import Network

Shape = Sequence[int | str | None] | None
"""As in a ``Port``."""

_INTS, _FLOATS, _TEXT = range(3)  # bevel_attribute_type


def _attribute(name: str, value: Any) -> tuple[str, int, bytes]:
    if isinstance(value, str):
        return name, _TEXT, value.encode()
    numbers = value if isinstance(value, Sequence) else [value]
    if any(isinstance(number, float) for number in numbers):
        return name, _FLOATS, array("f", numbers).tobytes()
    return name, _INTS, array("q", numbers).tobytes()


class Graph:
    """A network in the making. Values are known by name, and defined before their first use."""

    def __init__(self, skip_padding: bool = False) -> None:
        self._handle = _native.graph_create(skip_padding)

    def add_input(self, name: str, dtype: DType, shape: Shape = None) -> None:
        self._add_port(True, name, dtype, shape)

    def add_output(self, name: str, dtype: DType | None = None, shape: Shape = None) -> None:
        self._add_port(False, name, dtype, shape)

    def add_constant(self, name: str, values: Array) -> None:
        """The values are copied."""
        _native.graph_add_constant(self._handle, name, values)

    def add_node(
        self,
        kind: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        /,
        name: str = "",
        **attributes: Any,
    ) -> None:
        """An input of "" is left out. An attribute is text, a number or a list of numbers."""
        packed = tuple(_attribute(*item) for item in attributes.items())
        _native.graph_add_node(self._handle, kind, name, tuple(inputs), tuple(outputs), packed)

    def finish(self) -> Network:
        """Fold, fuse and pack."""
        return Network._of(_native.graph_finish(self._handle))

    def _add_port(self, is_input: bool, name: str, dtype: DType | None, shape: Shape) -> None:
        sizes = None if shape is None else [n if isinstance(n, int) else -1 for n in shape]
        names = tuple(n if isinstance(n, str) else "" for n in shape or ())
        _native.graph_add_port(self._handle, is_input, name, dtype, sizes, names)
