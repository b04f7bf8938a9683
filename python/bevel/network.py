"""Whole networks, from ONNX files or Bevel's own. This needs neither onnx nor torch."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from bevel import _native
from bevel._arguments import choose, expect_dicts
from bevel._arrays import Array, Handle
from bevel._progress import ProgressBar
from bevel._regions import Path

__all__ = ["Layer", "Network", "Node", "Port", "Timing"]

_PLAIN = (list, tuple, range, int, float, np.generic)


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


class Timing(NamedTuple):
    """A node's share of one run."""

    name: str
    kind: str
    seconds: float


class Layer(NamedTuple):
    """What ``quantize`` made of a layer. An error that it did not measure is None.

    The errors of a layer in float are those of the finest int8 form that was tried.
    """

    name: str
    kind: str
    """Of the float node."""
    form: str
    """An int8 form such as "static", or "float"."""
    reason: str
    """Why it is in float, or ""."""
    local_error: float | None
    """Of its own result."""
    error: float | None
    """Of the worst output, with all other layers in float."""


class Network:
    """An ONNX file, or one that ``save`` wrote. Threads may share it, and run it at once.

    ``skip_padding`` skips the tokens that an attention mask hides, and outputs are zero there.
    ``memory_limit`` is the most bytes that the weights, or the values of one run, may take.
    Bevel's own file is mapped and held to its checksums, but for embedding tables of over 128 MiB.
    ``verify`` reads those too.
    """

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    nodes: tuple[Node, ...]
    """In the order in which they run."""
    layers: tuple[Layer, ...]
    """Those of a network that ``quantize`` made, also once it is saved and opened."""
    errors: dict[str, float]
    """What ``quantize`` measured for each output, on the samples that it held out."""

    def __init__(
        self,
        path: Path,
        skip_padding: bool = False,
        *,
        memory_limit: int | None = None,
        verify: bool = False,
    ) -> None:
        self._hold(
            *_native.network_open(os.fsencode(path), skip_padding, memory_limit or 0, verify)
        )

    @classmethod
    def _of(cls, parts: tuple[Any, ...]) -> Self:
        """From what the extension gives for a network that it has made."""
        network = cls.__new__(cls)
        network._hold(*parts)
        return network

    def _hold(self, handle: Handle, inputs: Any, outputs: Any, nodes: Any) -> None:
        self._handle = handle
        self.inputs = tuple(Port(*port) for port in inputs)
        self.outputs = tuple(Port(*port) for port in outputs)
        self.nodes = tuple(Node(*node) for node in nodes)
        self._output_names = tuple(port.name for port in self.outputs)
        layers, errors = _native.network_report(handle)
        self.layers = tuple(Layer(*layer) for layer in layers)
        self.errors = dict(zip(self._output_names, errors, strict=False))

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """The outputs by name, in the file's order: new arrays, of the first input's kind.

        An input may be any array, with any strides, or a list or a number. Floats of another width
        are converted, and so are integers whose values fit. The calling thread keeps its plans for
        the last few shapes, and one arena, until ``bevel.trim()``.
        """
        arrays = _native.network_run(self._handle, self._named_arrays(inputs))
        return dict(zip(self._output_names, arrays, strict=False))

    def profile(self, inputs: Mapping[str, Array], runs: int = 10) -> list[Timing]:
        """Each node's median time over so many warm runs, in the order of ``nodes``."""
        if runs < 1:
            raise ValueError(f"runs is {runs}, expected 1 or more")
        named = self._named_arrays(inputs)
        times = [_native.network_profile(self._handle, named) for _ in range(1 + runs)]
        medians = np.median(times[1:], axis=0)
        return [Timing(*node, float(time)) for node, time in zip(self.nodes, medians, strict=True)]

    def quantize(
        self,
        samples: Iterable[Mapping[str, Array]] | None = None,
        max_error: float = 0.1,
        *,
        skip: str | Iterable[str] = (),
        ranges: str = "mse",
        progress: bool | Callable[[int, int], object] | None = None,
    ) -> "Network":
        """A new network in int8, whose ``summary`` gives each layer's form and the measured error.

        ``samples`` are inputs as for ``run``, in batches of any size, and are read once. Each layer
        takes the fastest form that keeps every output within ``max_error``: the norm of its
        difference from this network's, over the norm of that less its mean. Without samples no
        error is known, and layers take only forms that withstand outliers.

        ``skip`` leaves layers in float, by the first whole words of their names. ``ranges`` is
        "mse" or "minmax", for static scales of whole tensors. ``progress`` is called with the work
        done and its total, or says whether to show a bar. By default a terminal gets one.
        """
        if isinstance(samples, Mapping):
            samples = [samples]
        bar = ProgressBar("int8", asked=progress is True)
        report = progress if callable(progress) else None if progress is False else bar
        if not max_error >= 0:  # before the samples are spent
            raise ValueError(f"max_error is {max_error}, expected 0 or more")
        calibration = _Calibration(self, ranges, has_samples=samples is not None)
        try:
            for count, sample in enumerate(() if samples is None else samples, 1):
                calibration.add(sample)
                if report is bar:
                    bar.count(count, "samples")
            network = calibration.quantize(max_error, skip, report)
        finally:
            bar.close()
        if all(layer.form == "float" for layer in network.layers):
            reason = network.layers[0].reason
            warnings.warn(f"every layer stays in float. For the first, {reason}", stacklevel=2)
        return network

    def save(self, path: Path) -> None:
        """Write Bevel's own file, which opens without fusing or packing, on any processor.

        It replaces another such network in one step, but no other kind of file.
        """
        _native.network_save(self._handle, os.fsencode(path))

    def summary(self) -> str:
        """The inputs, outputs and weights, what was fused and what is in int8, for printing."""
        return _native.network_summary(self._handle).rstrip("\n")

    def _named_arrays(self, inputs: Mapping[str, Array]) -> tuple[tuple[str, Array], ...]:
        if type(inputs) is not dict:
            expect_dicts(inputs=inputs)
        for given in inputs.values():
            if type(given) is not np.ndarray and isinstance(given, _PLAIN):
                return tuple((name, self._as_array(name, x)) for name, x in inputs.items())
        return tuple(inputs.items())

    def _as_array(self, name: str, given: Any) -> Array:
        """Python's numbers have no type of their own, so whole ones serve as floats too."""
        if not isinstance(given, _PLAIN):
            return given
        try:
            array = np.asarray(given)
        except ValueError:
            raise ValueError(f"the input {name!r} has rows of several lengths: pad them") from None
        wanted = next((port.dtype for port in self.inputs if port.name == name), None) or ""
        if "float" in wanted and array.dtype.kind in "iub":
            return array.astype(np.float64)
        return array.astype(np.int64) if array.size == 0 and "float" not in wanted else array

    def __repr__(self) -> str:
        inputs = [port.name for port in self.inputs]
        return f"Network({inputs} to {list(self._output_names)}, {len(self.nodes)} nodes)"

    def __reduce__(self) -> Any:
        raise TypeError(
            "a Network cannot be pickled or copied: save it, and open the file in each process"
        )


class _Calibration:
    """A conversion in steps, for one thread. ``quantize`` may be called several times."""

    def __init__(self, network: Network, ranges: str = "mse", has_samples: bool = True) -> None:
        self._network = network
        self._ranges = choose("ranges", ranges, ("mse", "minmax"))
        self._handle = _native.calibration_create(network._handle) if has_samples else None

    def add(self, sample: Mapping[str, Array]) -> None:
        if not isinstance(sample, Mapping):
            raise TypeError(f"a sample is a {type(sample).__name__}, expected a dict of inputs")
        _native.calibration_add(self._handle, self._network._named_arrays(sample))

    def quantize(
        self,
        max_error: float,
        skip: str | Iterable[str] = (),
        progress: Callable[[int, int], object] | None = None,
        only_safe: bool = False,
    ) -> Network:
        """With ``only_safe`` the samples are measured on, but set no ranges."""
        names = (skip,) if isinstance(skip, str) else tuple(skip)
        return Network._of(
            _native.network_quantize(
                self._network._handle,
                self._handle,
                max_error,
                names,
                self._ranges,
                only_safe,
                progress=progress,
            )
        )
