"""What Bevel's operators are spelled with, on their way to ONNX."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Value = Any
FLOAT, UINT8, INT32, INT64 = 1, 2, 6, 7  # ONNX's types


class Writer(Protocol):
    """Adds nodes to a graph."""

    def __call__(self, kind: str, *inputs: Value | NDArray[Any] | None, **attributes: Any) -> Value:
        """Add a node. Arrays become constants."""


class TypedWriter(Writer, Protocol):
    """That of one of torch's exporters, which knows its values."""

    def size(self, x: Value, axis: int) -> int:
        """A size that must be fixed."""

    def rank(self, x: Value) -> int: ...

    def is_float32(self, x: Value) -> bool: ...


def ints(*values: int) -> NDArray[np.int64]:
    return np.array(values, np.int64)
