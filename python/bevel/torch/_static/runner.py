"""Calls a program's networks, and between them the operators that stayed with torch."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from bevel import _native
from bevel.network import Network
from bevel.torch._static.contents import Contents
from bevel.torch._static.limits import Budget, elements
from bevel.torch._static.operators import torch_operator
from bevel.torch._static.program import Part, Program, Ref, Step, names_in, substitute
from bevel.torch._static.signature import Signature

Values = dict[str, Any]
RunNetwork = Callable[[Network, tuple[tuple[str, Tensor], ...]], list[Any]]


def run_network(network: Network, inputs: tuple[tuple[str, Tensor], ...]) -> list[Any]:
    outputs = _native.network_run(network._handle, inputs)
    return outputs if inputs else list(map(torch.from_numpy, outputs))


def _network_of(part: Part, constants: Mapping[str, Tensor]) -> Network:
    # A native read of the model's own tensors would count as a write to them.
    weights = {name: constants[ref.name].clone() for name, ref in part.constants.items()}
    return Contents(list(part.inputs), weights, part.nodes, list(part.outputs)).build()


class Runner:
    """Threads may share one. Without ``networks``, it builds one for each part."""

    def __init__(self, program: Program, networks: list[Network] | None = None) -> None:
        self.program, self.signature = program, Signature(program)
        parts = [step for step in program.steps if isinstance(step, Part)]
        if networks is None:
            networks = [_network_of(part, program.constants) for part in parts]
        self.networks = networks
        steps = [step for step in program.steps if isinstance(step, Step)]
        read = names_in([[step.args, step.kwargs] for step in steps] + [program.result])
        read += names_in([part.inputs for part in parts])
        self._constants = {
            name: program.constants[name] for name in program.constants.keys() & read
        }

        last_use = {name: step for step in program.steps for name in step.reads()}
        kept, take = {*names_in(program.result), *program.constants}, iter(networks).__next__
        self._calls: list[tuple[Any, Any, Any, list[str], list[str]]] = []
        for step in program.steps:
            dead = [name for name in {*step.reads()} - kept if last_use[name] is step]
            if isinstance(step, Part):
                ports = [(port.name, ref.name) for port, ref in step.inputs.items()]
                self._calls.append((step, take(), ports, step.makes(), dead))
            else:
                self._calls.append((step, torch_operator(step.op), None, step.makes(), dead))
        # Inputs of up to this many elements run without a budget. Networks have their own limits.
        self._trusted = -1 if steps else 2**63

    def run(self, inputs: Values) -> Any:
        """The first input is run on a budget, and so is each of twice the size."""
        size = 0
        for x in inputs.values():
            size += x.numel()
        if size <= self._trusted:
            return self.finish(inputs)
        weights = elements(self.program.constants)
        result = self.finish(inputs, budget=Budget(min(2**28 + 4 * weights + 2**20 * size, 2**36)))
        self._trusted = 2 * size
        return result

    def finish(
        self, inputs: Values, run: RunNetwork = run_network, budget: Budget | None = None
    ) -> Any:
        """Run every step, and free each value after its last use."""
        values = self._constants | inputs
        for step, callee, ports, made, dead in self._calls:
            if ports is not None:
                outputs = run(callee, tuple([(port, values[name]) for port, name in ports]))
                values.update(zip(made, outputs, strict=False))
            else:
                args, kwargs = substitute((step.args, step.kwargs), values.__getitem__)
                try:
                    if budget is not None:
                        budget.check(step.op, args, kwargs, values)
                    values[step.name] = callee(*args, **kwargs)
                except (ValueError, RuntimeError, IndexError) as error:
                    error.add_note(f"in {step.layer or step.name!r} ({step.op})")
                    raise
            for name in dead:
                del values[name]

        def output(name: str) -> Any:
            value = values[name]
            if name in self._constants:
                return value.clone()
            return value.contiguous() if isinstance(value, Tensor) else value

        result = self.program.result
        return (
            output(result.name) if type(result) is Ref else substitute(result, output, build=True)
        )
