"""Calibrates a program's networks side by side, and holds the whole model to ``max_error``."""

import math
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from bevel.network import Network, _Calibration
from bevel.torch._aten.nodes import is_random
from bevel.torch._conversion import evaluating
from bevel.torch._static.capture import Call
from bevel.torch._static.limits import elements
from bevel.torch._static.operators import target_of
from bevel.torch._static.program import Step
from bevel.torch._static.runner import Runner, run_network

_KEPT_ELEMENTS = 2**23  # of the inputs on which a model of several steps is measured
_MOST_TRIES = 8
_MASKED = -1e9  # a logit
_NOISE = 1e-2  # past what float32 in another order explains


def _floats(tree: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, Tensor) and x.is_floating_point()]


def _error(result: Any, exact: Any) -> float:
    """Of the worst output, as ``Network.quantize`` measures it."""
    errors = [0.0]
    for y, expected in zip(_floats(result), _floats(exact), strict=True):
        if y.shape == expected.shape:  # which may depend on the values
            y, expected = (
                x[expected.isfinite() & (expected > _MASKED)].double() for x in (y, expected)
            )
            spread = (expected - expected.mean()).norm() or expected.norm() or 1
            errors.append(float(((y - expected).norm() / spread).nan_to_num(torch.inf)))
    return max(errors)


def _seeded(runner: Runner, inputs: dict[str, Tensor], *run: Any) -> Any:
    """A model that samples gets the same draws in float and in int8."""
    with torch.random.fork_rng([]):
        return runner.finish(inputs, *run)


def _worst(network: Network) -> float:
    return max([0.0, *network.errors.values()])


class Conversion:
    def __init__(self, reference: Runner, ranges: str) -> None:
        self._reference = reference
        self._is_one_network = len(reference.program.steps) == 1
        self._calibrations: dict[Network, _Calibration] = {}  # of those with layers
        for network in reference.networks:
            try:
                self._calibrations[network] = _Calibration(network, ranges)
            except ValueError as error:
                if "nothing to convert" not in str(error):
                    raise
        if not self._calibrations:
            raise ValueError(
                "the model has nothing to convert: no matrix product, convolution or embedding "
                "table with constant weights that Bevel runs"
            )
        self._kept: list[tuple[dict[str, Tensor], Any]] = []

    def expect_same(self, model: nn.Module, call: Call, max_error: float) -> None:
        """Errors are measured against the float networks, so those must be the model."""
        steps = [step for step in self._reference.program.steps if isinstance(step, Step)]
        if any(is_random(target_of(step.op)) for step in steps):
            return
        ours = self._reference.finish(self._bind(call))
        args, kwargs = pytree.tree_map_only(Tensor, torch.clone, call)
        with evaluating(model):
            error = _error(ours, model(*args, **kwargs))
        if error > max(max_error, _NOISE):
            raise ValueError(
                f"the captured graph differs from the model by {error:.3g} before any rounding: "
                "the model may keep a state, or compute outside torch"
            )

    def _bind(self, call: Call) -> dict[str, Tensor]:
        """Copies, since a loader may fill the same tensors again."""
        return {
            name: x.detach().clone() for name, x in self._reference.signature.bind(*call).items()
        }

    def observe(self, calls: Iterable[Call]) -> None:
        def run(network: Network, inputs: tuple[tuple[str, Tensor], ...]) -> list[Any]:
            if network in self._calibrations:
                self._calibrations[network].add(dict(inputs))
            if self._is_one_network:
                return [None] * len(network.outputs)
            return run_network(network, inputs)

        for number, call in enumerate(calls):
            try:
                inputs = self._bind(call)
                result = _seeded(self._reference, inputs, run)
            except (TypeError, ValueError) as error:
                reason = re.sub(r"^sample \d+: ", "", str(error))
                raise type(error)(f"calibration batch {number}: {reason}") from error
            if not self._is_one_network and elements(self._kept) < _KEPT_ELEMENTS:
                self._kept.append((inputs, result))

    def _measure(self, networks: list[Network]) -> float:
        if self._is_one_network:
            return _worst(networks[0])
        runner = Runner(self._reference.program, networks)
        return max(_error(_seeded(runner, inputs), exact) for inputs, exact in self._kept)

    def finish(
        self, max_error: float, skip: Collection[str], progress: Callable[[int, int], object]
    ) -> tuple[list[Network], float]:
        """The networks, and the model's error.

        The errors of several networks add up, and may grow in the operators between them. So each
        gets a share of ``max_error``, and those that take more are converted again, more finely.
        """
        floats = self._reference.networks
        networks = [
            self._calibrations[x].quantize(max_error, skip, progress)
            if x in self._calibrations
            else x
            for x in floats
        ]
        share = max_error / math.sqrt(len(self._calibrations))
        for _ in range(_MOST_TRIES):
            layers = [layer for network in networks for layer in network.layers]
            if all(layer.form == "float" for layer in layers):
                raise ValueError(f"no layer converts to int8. For the first, {layers[0].reason}")
            if (error := self._measure(networks)) <= max_error or self._is_one_network:
                return networks, error
            share *= 0.8
            for i, network in enumerate(networks):
                alone = (
                    self._measure([*floats[:i], network, *floats[i + 1 :]]) if network.layers else 0
                )
                if alone > share:
                    allowed = _worst(network) * share / alone
                    networks[i] = self._calibrations[floats[i]].quantize(allowed, skip, progress)
        raise ValueError(f"in int8 the model's error stays at {error:.3g}, past {max_error=}")
