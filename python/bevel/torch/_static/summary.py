"""What became of each layer, and how far its result moved."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from bevel._formats import printable
from bevel.quantized import QTensor, quantize
from bevel.torch._static.capture import Call
from bevel.torch._static.program import Program, origin
from bevel.torch._static.runner import Runner


@dataclass(frozen=True)
class LayerSummary:
    """One step of a converted model.

    The errors are the norm of the difference from the float model's value, over the norm of that
    value. ``error`` is the step's own, when it is fed the float model's values, and ``total_error``
    includes that of all before it. They are None if there was no float model to compare with.
    """

    name: str
    operator: str
    int8: bool
    reason: str
    error: float | None
    total_error: float | None


class Summary(tuple[LayerSummary, ...]):
    """The layers in the order in which they run. It prints as a table."""

    @property
    def float_layers(self) -> list[LayerSummary]:
        """Those that do not run in int8."""
        return [layer for layer in self if not layer.int8]

    def __repr__(self) -> str:
        def percent(error: float | None) -> str:
            return "-" if error is None else f"{error:.2%}"

        rows: list[tuple[str, ...]] = [("Layer", "Operator", "Runs in", "Error", "Total error")]
        rows += [
            (
                *(layer.name, layer.operator),
                "int8" if layer.int8 else f"float ({layer.reason})",
                *(percent(layer.error), percent(layer.total_error)),
            )
            for layer in self
        ]
        rows = [tuple(map(printable, row)) for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map("{:{}{}}".format, row, "<<<>>", widths)) for row in rows]
        floats = len(self.float_layers)
        return "\n".join([*lines, f"{len(self) - floats} in int8, {floats} in float"])


Errors = dict[str, tuple[float, float]]


def _relative_error(value: Any, exact: Tensor) -> float:
    value = value.dequantize() if isinstance(value, QTensor) else value
    if value.shape != exact.shape:  # a size that depends on the values
        return math.nan
    difference = (value - exact).nan_to_num(0.0).norm()  # masks hold the same infinities
    return float(difference / exact.nan_to_num(0.0, 0.0, 0.0).norm()) if difference else 0.0


def _in_form_of(value: Any, exact: Any) -> Any:
    if isinstance(value, QTensor):
        return quantize(exact, value.scale, value.zero_point, value.dtype)
    return list(map(_in_form_of, value, exact)) if isinstance(value, list) else exact


def measure(reference: Runner, converted: Runner, call: Call) -> Errors:
    """Run the two side by side, so that no more values are kept than one of them needs."""
    exact, values = reference.start(*call), converted.start(*call)
    pending = iter(reference.calls)
    uses = Counter(origin(n) for step, _, _ in converted.calls for n in (step.name, *step.reads()))
    kept = dict(exact)
    errors = {}
    for step, run, dead in converted.calls:
        while origin(step.name) not in kept:
            float_step, run_float, float_dead = next(pending)
            kept[float_step.name] = exact[float_step.name] = run_float(exact)
            for name in float_dead:
                del exact[name]
        expected = kept[origin(step.name)]
        values[step.name] = run(values)
        if step.shape is not None and isinstance(expected, Tensor):
            reads = [name for name in step.reads() if name not in converted.program.constants]
            fed = {name: _in_form_of(values[name], kept[origin(name)]) for name in reads}
            alone = _relative_error(run(converted.program.constants | fed), expected)
            errors[step.name] = alone, _relative_error(values[step.name], expected)
        for name in map(origin, (step.name, *step.reads())):
            uses[name] -= 1
            if uses[name] == 0:
                kept.pop(name, None)
        for name in dead:
            del values[name]
    return errors


def summarize(program: Program, reasons: dict[str, str], errors: Errors) -> Summary:
    layers = []
    for step in program.steps:
        if step.shape is not None and step.op != "operator.getitem":
            operator = "+".join([step.op.removeprefix("codes.").split(".")[1], *step.fused])
            layers.append(
                LayerSummary(
                    step.layer or origin(step.name),
                    operator,
                    step.name not in reasons,
                    reasons.get(step.name, ""),
                    *errors.get(step.name, (None, None)),
                )
            )
    return Summary(layers)
