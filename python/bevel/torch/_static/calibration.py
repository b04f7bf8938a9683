"""Chooses which values of a float program become codes, and their grids."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from bevel.quantized import choose_parameters, quantize
from bevel.torch._static.capture import Call
from bevel.torch._static.program import Grid, Program, Ref, Step, encode_step
from bevel.torch._static.rules import Kind, Rule, rule_for
from bevel.torch._static.runner import Runner

_BINS = 8192
_CANDIDATES = 100


class Histogram:
    """Counts values in one pass. Its bins span -reach to reach, and merge when that must grow."""

    def __init__(self) -> None:
        self.low = self.high = self.reach = 0.0
        self.nonzero = 0
        self.counts = torch.zeros(_BINS, dtype=torch.float64)

    def add(self, x: Tensor) -> None:
        # In the order of memory, since these operators would copy a channels-last tensor.
        x = x.permute(sorted(range(x.dim()), key=x.stride, reverse=True)).reshape(-1)
        low, high = map(float, x.aminmax())
        if not math.isfinite(low) or not math.isfinite(high):
            raise FloatingPointError
        self.low, self.high = min(self.low, low), max(self.high, high)
        if low == high == 0:
            return
        self.reach = self.reach or max(-low, high, 1e-30)
        while self.reach < max(-low, high):
            merged = self.counts.view(-1, 2).sum(1)
            self.counts = torch.nn.functional.pad(merged, (_BINS // 4, _BINS // 4))
            self.reach *= 2
        for part in torch.split(x, 2**24):  # float32 counts no further
            self.counts += torch.histc(part, _BINS, -self.reach, self.reach)
        self.nonzero += int(x.count_nonzero())

    def grid(self, ranges: str) -> Grid:
        low, high = self._least_squares() if ranges == "mse" else (self.low, self.high)
        # ONNX's rule has no least scale, so that small activations keep all their codes.
        return Grid(*choose_parameters(torch.tensor([low, high]), convention="onnx"))

    def _least_squares(self) -> tuple[float, float]:
        """The range with the least squared error from clipping and rounding. Zeros have none."""
        centres = (torch.arange(_BINS, dtype=torch.float64) + 0.5) * (2 * self.reach / _BINS)
        used = self.counts > 0
        centres, counts = (centres - self.reach)[used], self.counts[used]
        centres = centres.clamp(self.low, self.high)
        shares = torch.linspace(1, 1 / _CANDIDATES, _CANDIDATES, dtype=torch.float64)[:, None]
        lows, highs = shares * self.low, shares * self.high
        below = (lows - centres).clamp(min=0).square() @ counts
        above = (centres - highs).clamp(min=0).square() @ counts
        rounding = self.nonzero * ((highs.T - lows) / 255).square() / 12
        i, j = divmod(int((below[:, None] + above + rounding).argmin()), _CANDIDATES)
        return float(lows[i]), float(highs[j])


def plan(program: Program, is_skipped: Callable[[Step], bool]) -> dict[str, Rule]:
    """The steps to run in int8: layers with weights, and whatever lies wholly between two."""
    possible: dict[str, Rule] = {}
    for step in program.steps:
        rule = None if is_skipped(step) else rule_for(step, program)
        if rule and (rule.kind is Kind.WEIGHTED or possible.keys() >= set(rule.operands)):
            possible[step.name] = rule
    chosen: dict[str, Rule] = {}
    wanted: set[str] = set()
    for name, rule in reversed(possible.items()):
        if rule.kind is Kind.WEIGHTED or name in wanted:
            chosen[name] = rule
            wanted.update(rule.operands)
    return chosen


class Calibration:
    """What the batches show of the values that a plan's steps read."""

    def __init__(self, program: Program, rules: dict[str, Rule]) -> None:
        self._program, self._rules = program, rules
        inherit = {n for n, rule in rules.items() if rule.kind in (Kind.EXACT, Kind.AVERAGING)}
        operands = {name for rule in rules.values() for name in rule.operands}
        self._histograms = {name: Histogram() for name in operands - inherit}
        self._readers: dict[str, list[Step]] = {}
        self._sums: dict[str, tuple[Tensor, int]] = {}  # over all but the channels of an input
        for step in program.steps:
            if step.name in rules and rules[step.name].kind is Kind.WEIGHTED:
                self._readers.setdefault(step.args[0].name, []).append(step)

    def observe(self, runner: Runner, calls: Iterable[Call]) -> None:
        for number, call in enumerate(calls):
            try:
                values = runner.start(*call)
                for name, value in values.items():
                    self._watch(name, value)
                runner.finish(values, self._watch)
            except (TypeError, ValueError) as error:
                raise type(error)(f"calibration batch {number}: {error}") from error

    def _watch(self, name: str, x: Any) -> None:
        if not isinstance(x, Tensor) or x.numel() == 0:
            return
        try:
            if name in self._histograms:
                self._histograms[name].add(x)
        except FloatingPointError:
            layer = next((s.layer for s in self._program.steps if s.name == name), "")
            where = f"the output of {layer!r}" if layer else repr(name)
            raise ValueError(f"{where} holds a NaN or an infinity") from None
        for step in self._readers.get(name, []):
            channels = 1 if step.op == "float.conv" else x.dim() - 1
            others = [dim for dim in range(x.dim()) if dim != channels]
            total, count = self._sums.get(step.name, (0, 0))
            total = total + (x.sum(others) if others else x).double()
            self._sums[step.name] = total, count + x.numel() // x.shape[channels]

    def apply(self, program: Program, ranges: str) -> None:
        """Put the roundings and the int8 weights into a copy of the program."""
        grids = {name: histogram.grid(ranges) for name, histogram in self._histograms.items()}
        encoded: dict[str, str] = {}  # each value's codes
        replaced: dict[str, str] = {}  # those that have no float form left
        steps = []
        for step in program.steps:
            rule = self._rules.get(step.name)
            for name in rule.operands if rule else []:
                if name not in encoded:
                    encoded[name] = f"{name}:int8"
                    steps.append(encode_step(name, encoded[name], grids[name]))
            step.rename(encoded if rule else replaced)
            steps.append(step)
            if rule is None:
                continue
            if rule.kind is Kind.WEIGHTED:
                self._quantize_weight(step, program)
            elif rule.kind is not Kind.RESCALING:
                grids[step.name] = grids[rule.operands[0]]
            if rule.kind is Kind.EXACT:
                encoded[step.name] = step.name
            elif step.name in grids:
                encoded[step.name] = replaced[step.name] = f"{step.name}:int8"
                steps.append(encode_step(step.name, encoded[step.name], grids[step.name], step))
        program.steps = steps
        program.rename_result(replaced)

    def _quantize_weight(self, step: Step, program: Program) -> None:
        """Round a weight, and take the mean error that this causes out of the bias."""
        name = step.kwargs["weight"].name
        weight = program.constants[name]
        try:
            scales, _ = choose_parameters(weight, "int8", axis=0, symmetric=True)
        except ValueError as error:
            raise ValueError(f"cannot quantize the weight of {step.layer!r}: {error}") from error
        zeros = torch.zeros(len(weight), dtype=torch.int32)
        codes = program.weights[name] = quantize(weight, scales, zeros, "int8", axis=0)
        if step.name not in self._sums:
            return
        total, count = self._sums[step.name]
        groups = step.kwargs.get("groups", 1)
        excess = (codes.dequantize() - weight).reshape(*weight.shape[:2], -1).sum(2)
        means = (total / count).float().view(groups, -1, 1)
        shift = (excess.view(groups, -1, weight.shape[1]) @ means).flatten()
        bias = step.kwargs["bias"]
        corrected = f"{step.name}_corrected_bias"
        program.constants[corrected] = program.constants[bias.name] - shift if bias else -shift
        step.kwargs["bias"] = Ref(corrected)
