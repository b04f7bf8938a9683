"""From a float program with roundings in it to one that passes codes between Bevel's operators.

Calibrated models and those that came quantized both end here.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from bevel.torch._static.program import ENCODE, Grid, Program, Ref, Step, names_in
from bevel.torch._static.rules import Kind, Rule, operator_name, rule_for

_UNROUNDED = "not between int8 layers"


class _Lowering:
    def __init__(self, program: Program, is_skipped: Callable[[Step], bool]) -> None:
        self.program, self.is_skipped = program, is_skipped
        self.users = program.users()
        self.steps: list[Step] = []
        self.grids: dict[str, Grid] = {}  # of the values that are codes
        self.aliases: dict[str, str] = {}
        self.dequantized: dict[str, str] = {}
        self.reasons: dict[str, str] = {}

    def floats(self, names: list[str]) -> dict[str, str]:
        """The float form of each value that is codes."""
        for name in names:
            if name in self.grids and name not in self.dequantized:
                self.dequantized[name] = f"{name}:float"
                self.steps.append(Step(self.dequantized[name], "bevel.dequantize", [Ref(name)]))
        return self.dequantized

    def target(self, step: Step) -> Grid | None:
        """The grid that every reader of a step rounds its result to."""
        grids = {
            Grid(**user.kwargs) if user and user.op == ENCODE else None
            for user in self.users[step.name]
            if user is None or operator_name(user) != "sym_size"
        }
        return grids.pop() if len(grids) == 1 else None

    def encode(self, step: Step) -> None:
        source, grid = step.args[0].name, Grid(**step.kwargs)
        if self.grids.get(source) == grid:
            self.aliases[step.name] = source
        else:
            op = "bevel.requantize" if source in self.grids else ENCODE
            self.steps.append(replace(step, op=op))
            self.grids[step.name] = grid

    def obstacle(self, step: Step, rule: Rule | None) -> str | None:
        """Why a step stays in float."""
        if self.is_skipped(step):
            return "skipped"
        if rule is None:
            return "no int8 operator"
        if rule.kind is Kind.WEIGHTED and rule.kwargs["weight"].name not in self.program.weights:
            return "float weights"
        if any(name not in self.grids for name in rule.operands):
            return _UNROUNDED
        if rule.kind in (Kind.WEIGHTED, Kind.EXACT):
            return None
        source, target = self.grids[rule.operands[0]], self.target(step)
        if target is None or target.dtype != source.dtype:
            return _UNROUNDED
        return (
            "its output has another grid"
            if rule.kind is Kind.AVERAGING and target != source
            else None
        )

    def weight_arguments(self, step: Step) -> dict[str, Any]:
        name = step.kwargs["weight"].name
        weight = self.program.weights[name]
        # A QTensor with one output keeps its zero point as a number.
        zero_points = torch.as_tensor(weight.zero_point, dtype=torch.int32).reshape(-1)
        parts = {"codes": weight.values, "scales": weight.scale, "zero_points": zero_points}
        self.program.constants |= {f"{name}_{key}": part for key, part in parts.items()}
        return {key: Ref(f"{name}_{key}") for key in parts}

    def int8(self, step: Step, rule: Rule) -> None:
        kwargs, grid = dict(rule.kwargs), self.grids[rule.operands[0]]
        if rule.kind is Kind.WEIGHTED:
            del kwargs["weight"]
            kwargs |= self.weight_arguments(step)
        if operator_name(step) == "pad" and kwargs["mode"] == "constant":
            kwargs["value"] = grid.zero_point
        if step.clamp:
            kwargs |= {"clamp": step.clamp} if rule.op == "bevel.conv" else {"relu": True}
        if rule.kind in (Kind.EXACT, Kind.AVERAGING):
            if step.shape is not None:  # and not a size
                self.grids[step.name] = grid
        elif target := self.target(step):
            self.grids[step.name] = target
            kwargs |= {"scale": target.scale, "zero_point": target.zero_point}
            if target.dtype != grid.dtype:
                kwargs["dtype"] = target.dtype
        self.steps.append(replace(step, op=rule.op, kwargs=kwargs, clamp=None))

    def add(self, step: Step) -> None:
        step.rename(self.aliases)
        if step.op == ENCODE:
            return self.encode(step)
        rule = rule_for(step, self.program)
        reason = self.obstacle(step, rule)
        if rule and reason is None:
            return self.int8(step, rule)
        if step.shape is not None and reason:
            self.reasons[step.name] = reason
        step.rename(self.floats(step.reads()))
        self.steps.append(step)


def lower(program: Program, is_skipped: Callable[[Step], bool] = lambda _: False) -> dict[str, str]:
    """Rewrite a program, and return the reason for each step that stays in float."""
    lowering = _Lowering(program, is_skipped)
    for step in program.steps:
        lowering.add(step)
    program.rename_result(lowering.aliases)
    program.rename_result(lowering.floats(names_in(program.result)))
    program.steps = lowering.steps
    program.prune()
    return lowering.reasons
