"""Passes over a float program that leave its result as it is."""

from collections.abc import Callable
from dataclasses import replace
from math import inf

import torch
from torch import Tensor

from bevel.quantized import QTensor
from bevel.torch._static.operators import is_random
from bevel.torch._static.program import ENCODE, Program, Ref, Step, names_in
from bevel.torch._static.rules import TAKE_RELU, Kind, operator_name, rule_for
from bevel.torch._static.runner import bind

_ARITHMETIC = {f"aten.{name}.Tensor" for name in ("add", "sub", "mul", "div")}
_WINDOW = ("weight", "bias", "stride", "padding", "dilation", "groups")


def _given_codes(step: Step, constants: dict[str, Tensor]) -> QTensor | None:
    """What a constant is dequantized from, if a layer could use that as its weight."""
    if operator_name(step) not in ("dequantize_per_tensor", "dequantize_per_channel"):
        return None
    codes = constants[step.args[0].name]
    if codes.dtype not in (torch.int8, torch.uint8) or step.kwargs.get("axis", 0) != 0:
        return None
    if codes.dim() < 2:
        return None

    def per_output(key: str, dtype: torch.dtype) -> Tensor:
        value = step.kwargs.get(key, step.kwargs.get(f"{key}s")) or 0
        value = constants[value.name] if isinstance(value, Ref) else torch.tensor(value)
        return value.to(dtype).reshape(-1).expand(len(codes)).contiguous()

    return QTensor(
        codes, per_output("scale", torch.float32), per_output("zero_point", torch.int32), 0
    )


def fold_constants(program: Program) -> None:
    behind_weights: set[str] = set()
    for step in reversed(program.steps):
        is_behind = step.name in behind_weights
        behind_weights.update(step.reads() if is_behind else names_in(step.kwargs.get("weight")))
    for step in list(program.steps):
        reads = step.reads()
        if step.op == ENCODE or any(name not in program.constants for name in reads):
            continue
        # A mask made from nothing is smaller as a step. A parametrisation's eye() must go.
        if is_random(step.op) or not (reads or step.name in behind_weights):
            continue
        if isinstance(value := bind(step, program.constants)(program.constants), Tensor):
            if (codes := _given_codes(step, program.constants)) is not None:
                program.weights[step.name] = codes
            program.constants[step.name] = value
            program.steps.remove(step)


def _normalize(step: Step, program: Program) -> Step:
    """One spelling for what torch has several for."""
    name, given = operator_name(step), step.kwargs
    if step.shape is None or not step.op.startswith("aten."):
        return step
    if name in ("conv1d", "conv2d", "convolution") and not given.get("transposed"):
        weight = program.constants.get(given["weight"].name)
        if weight is not None and weight.dim() == len(step.shape) <= 4:
            options = {key: given[key] for key in _WINDOW}
            for key in ("stride", "padding", "dilation"):
                if isinstance(options[key], list) and len(options[key]) == 1:
                    options[key] = options[key] * (weight.dim() - 2)
            return replace(step, op="float.conv", kwargs=options)
    bounds = {
        "relu6": (0.0, 6.0),
        "hardtanh": (given.get("min_val"), given.get("max_val")),
        "clamp_min": (given.get("min"), None),
        "clamp_max": (None, given.get("max")),
        "clip": (given.get("min"), given.get("max")),
    }
    if name in bounds and step.op.endswith(".default"):
        low, high = bounds[name]
        return replace(step, op="aten.clamp.default", kwargs={"min": low, "max": high})
    if name in ("concat", "concatenate"):
        return replace(step, op="aten.cat.default")
    if name.startswith("adaptive_avg_pool") and all(size == 1 for size in given["output_size"]):
        # Unlike pooling, a mean can have a finer grid than its input.
        dims = list(range(len(step.shape)))[-len(given["output_size"]) :]
        return replace(step, op="aten.mean.dim", kwargs={"dim": dims, "keepdim": True})
    return step


def _unwrap_batch_norms(program: Program) -> None:
    """In a decomposed graph, batch norm returns a tuple."""
    makers = {step.name: step for step in program.steps}
    for step in program.steps:
        if step.op == "operator.getitem" and step.args[1] == 0:
            norm = makers.get(step.args[0].name)
            if norm and operator_name(norm) == "_native_batch_norm_legit_no_training":
                step.op, step.args = "aten.batch_norm.default", norm.args
                step.kwargs = norm.kwargs | {"training": False, "cudnn_enabled": False}


def _constant(value: Ref | float | None, program: Program, absent: float = 0) -> Tensor:
    if isinstance(value, Ref):
        return program.constants[value.name].double()
    return torch.tensor(absent if value is None else value, dtype=torch.float64)


def _affine(first: Step, step: Step, program: Program) -> tuple[Tensor, Tensor] | None:
    """The gain and the shift, if all that ``step`` does is apply those to each output channel."""
    name, given, rank = operator_name(step), step.kwargs, len(first.shape or ())
    axis = 1 if first.op == "float.conv" else rank - 1
    if name == "batch_norm" and axis == 1 and rule_for(step, program):
        gain = (_constant(given["running_var"], program) + given["eps"]).rsqrt()
        gain = gain * _constant(given["weight"], program, 1)
        mean = _constant(given["running_mean"], program)
        return gain, _constant(given["bias"], program) - mean * gain
    if step.op not in _ARITHMETIC or step.shape != first.shape or given.get("alpha", 1) != 1:
        return None
    is_left = step.args[0] == Ref(first.name)
    other = given["other"] if is_left else step.args[0]
    if isinstance(other, Ref) and other.name not in program.constants:
        return None
    value = _constant(other, program)
    sizes = (1,) * (rank - value.dim()) + value.shape
    if sizes[axis] != value.numel() or not (is_left or name in ("add", "mul")):
        return None
    value = {"sub": -value, "div": 1 / value}.get(name, value).flatten()
    if not value.isfinite().all():
        return None
    return (value, torch.zeros(1)) if name in ("mul", "div") else (torch.ones(1), value)


def _fold_affine(first: Step, step: Step, program: Program) -> Step | None:
    rule = rule_for(first, program)
    if rule is None or rule.kind is not Kind.WEIGHTED or first.clamp or "residual" in first.kwargs:
        return None
    is_rounded = first.kwargs["weight"].name in program.weights
    if is_rounded or (affine := _affine(first, step, program)) is None:
        return None
    (gain, shift), weight = affine, _constant(first.kwargs["weight"], program)
    bias = _constant(first.kwargs["bias"], program).expand(len(weight))
    folded = {
        "weight": weight * gain.reshape(-1, *[1] * (weight.dim() - 1)),
        "bias": bias * gain + shift,
    }
    program.constants |= {f"{step.name}_folded_{k}": t.float() for k, t in folded.items()}
    return replace(first, kwargs=first.kwargs | {k: Ref(f"{step.name}_folded_{k}") for k in folded})


def _fuse_clamp(first: Step, step: Step, program: Program) -> Step | None:
    if step.op == "aten.relu.default":
        low, high = 0.0, inf
    elif step.op == "aten.clamp.default" and len(step.reads()) == 1:
        low, high = step.kwargs["min"], step.kwargs["max"]
        low, high = -inf if low is None else float(low), inf if high is None else float(high)
    else:
        return None
    if first.clamp:
        low, high = max(low, first.clamp[0]), min(high, first.clamp[1])
    rule = rule_for(first, program)
    if rule is None or not low <= high:
        return None
    if rule.op == "bevel.conv" or (rule.op in TAKE_RELU and (low, high) == (0, inf)):
        return replace(first, clamp=(low, high))
    return None


def _fuse_residual(first: Step, add: Step, program: Program) -> Step | None:
    if add.op != "aten.add.Tensor" or add.kwargs["alpha"] != 1 or len(add.reads()) != 2:
        return None
    if first.op != "float.conv" or first.clamp or "residual" in first.kwargs:
        return None
    [other] = [name for name in add.reads() if name != first.name]
    makers = {step.name: step for step in program.steps}
    if other not in makers or not makers[other].shape == first.shape == add.shape:
        return None
    return replace(first, kwargs=first.kwargs | {"residual": Ref(other)})


def fuse(program: Program, is_skipped: Callable[[Step], bool] = lambda _: False) -> None:
    """Merge batch norms and the like, residual adds and clamps into the step before them."""
    _unwrap_batch_norms(program)
    program.prune()
    program.steps = [_normalize(step, program) for step in program.steps]
    users = program.users()
    done: dict[str, Step] = {}
    for step in program.steps:
        done[step.name] = step
        for name in step.reads():
            first = done.get(name)
            if first is None or len(users[name]) != 1 or is_skipped(step) > is_skipped(first):
                continue
            mergers = _fold_affine, _fuse_residual, _fuse_clamp
            if merged := next(filter(None, (m(first, step, program) for m in mergers)), None):
                del done[name]
                fused = (*first.fused, operator_name(step))
                done[step.name] = replace(merged, name=step.name, fused=fused)
                break
    program.steps = list(done.values())
    program.prune()
