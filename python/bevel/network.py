"""Whole networks, from ONNX files. This needs neither onnx nor torch."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from bevel import _native
from bevel._arguments import expect_dicts
from bevel._arrays import Array
from bevel._regions import Path

__all__ = ["Network", "Node", "Port"]


class Port(NamedTuple):
    """An input or an output, as the file declares it. What it leaves open is None."""

    name: str
    dtype: str | None
    shape: tuple[int | str | None, ...] | None
    """A dynamic size may have a name, such as "batch"."""


class Node(NamedTuple):
    """A node after fusion."""

    name: str
    kind: str


class Network:
    """A network, which threads may share.

    ``skip_padding`` skips the tokens that an attention mask hides, and outputs are zero there.
    ``memory_limit`` is the most bytes that the weights, or the values of one run, may take.
    """

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    nodes: tuple[Node, ...]
    """In the order in which they run."""

    def __init__(
        self, path: Path, skip_padding: bool = False, *, memory_limit: int | None = None
    ) -> None:
        self._handle, inputs, outputs, nodes = _native.network_open(
            os.fsencode(path), skip_padding, memory_limit or 0
        )
        self.inputs = tuple(Port(*port) for port in inputs)
        self.outputs = tuple(Port(*port) for port in outputs)
        self.nodes = tuple(Node(*node) for node in nodes)

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """The outputs by name, in the file's order."""
        expect_dicts(inputs=inputs)
        arrays = _native.network_run(self._handle, tuple(inputs.items()))
        return {port.name: array for port, array in zip(self.outputs, arrays, strict=True)}
