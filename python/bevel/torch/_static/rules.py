"""Which of torch's operators Bevel runs on codes, and how."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from bevel.torch._static.program import Program, Ref, Step, names_in


class Kind(Enum):
    WEIGHTED = auto()  # gives codes on any grid, or floats
    RESCALING = auto()  # gives codes on any grid
    AVERAGING = auto()  # rounds to its input's grid
    EXACT = auto()  # keeps its input's grid, and rounds nothing


@dataclass
class Rule:
    """The int8 form of a step, less the grid of its result. ``operands`` must come as codes."""

    kind: Kind
    op: str
    kwargs: dict[str, Any]
    operands: list[str]


def _named_alike(kind: Kind, names: str, arguments: str = "") -> dict[str, tuple[Kind, list[str]]]:
    return dict.fromkeys(names.split(), (kind, arguments.split()))


_WINDOW = "kernel_size stride padding ceil_mode"

# Operators that bevel.quantized has under the same name, with the arguments that it takes over.
_ALIKE = {
    **_named_alike(Kind.EXACT, "relu"),
    **_named_alike(Kind.EXACT, "max_pool1d max_pool2d max_pool3d", f"{_WINDOW} dilation"),
    **_named_alike(
        Kind.AVERAGING,
        "avg_pool1d avg_pool2d avg_pool3d",
        f"{_WINDOW} count_include_pad",
    ),
    **_named_alike(
        Kind.AVERAGING, "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d", "output_size"
    ),
    **_named_alike(Kind.RESCALING, "hardsigmoid hardswish sigmoid silu tanh"),
    **_named_alike(Kind.RESCALING, "clamp", "min max"),
    **_named_alike(Kind.RESCALING, "threshold", "threshold value"),
    **_named_alike(Kind.RESCALING, "leaky_relu", "negative_slope"),
    **_named_alike(Kind.RESCALING, "elu", "alpha"),
    **_named_alike(Kind.RESCALING, "gelu", "approximate"),
    **_named_alike(Kind.RESCALING, "prelu", "weight"),
    **_named_alike(Kind.RESCALING, "softmax cat", "dim"),
    **_named_alike(Kind.RESCALING, "mean", "dim keepdim"),
    **_named_alike(Kind.RESCALING, "batch_norm", "running_mean running_var weight bias eps"),
    **_named_alike(Kind.RESCALING, "group_norm", "num_groups weight bias eps"),
    **_named_alike(Kind.RESCALING, "instance_norm", "weight bias eps"),
    **_named_alike(Kind.RESCALING, "layer_norm", "normalized_shape weight bias eps"),
}
# The arguments that they lack, and the value that each must have.
_REQUIRED = {"training": False, "use_input_stats": True, "scale": 1, "input_scale": 1}

MOVES = {
    *("reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"),
    *("permute", "transpose", "t", "flip", "roll", "pixel_shuffle", "pixel_unshuffle"),
    *("slice", "select", "narrow", "chunk", "split", "split_with_sizes", "unbind"),
}
_RESIZES = {
    **{f"upsample_nearest{n}d": "nearest" for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": "nearest-exact" for n in (1, 2, 3)},
    "upsample_linear1d": "linear",
    "upsample_bilinear2d": "bilinear",
}
TAKE_RELU = {
    *("bevel.linear", "bevel.add", "bevel.mul", "bevel.cat"),
    *("bevel.batch_norm", "bevel.group_norm", "bevel.instance_norm", "bevel.layer_norm"),
}


def operator_name(step: Step) -> str:
    return step.op.split(".")[1]


def _are_constants(step: Step, program: Program, keys: list[str]) -> bool:
    return all(name in program.constants for name in names_in([step.kwargs[k] for k in keys]))


def _arithmetic(step: Step, name: str, operands: list[str]) -> Rule | None:
    other = step.kwargs["other"]
    if step.kwargs.get("alpha", 1) != 1 or step.kwargs.get("rounding_mode") is not None:
        return None
    if name in ("sub", "div"):
        if isinstance(other, Ref) or other == 0:
            return None
        name, other = ("add", -other) if name == "sub" else ("mul", 1 / other)
    other = other if isinstance(other, Ref) else float(other)
    return Rule(Kind.RESCALING, f"bevel.{name}", {"b": other}, operands + names_in(other))


def rule_for(step: Step, program: Program) -> Rule | None:
    """None if Bevel has no such operator, or not with these arguments."""
    name, operands, given = operator_name(step), names_in(step.args[:1]), step.kwargs
    if name in ("sym_size", "sym_numel"):
        return Rule(Kind.EXACT, f"codes.{step.op}", given, operands)
    if step.shape is None or not operands:
        return None
    if step.op in ("float.conv", "aten.linear.default"):
        if not _are_constants(step, program, ["weight", "bias"]):
            return None
        weight = program.constants[given["weight"].name]
        if weight.dim() < 2 or weight.numel() == 0:
            return None
        operands += names_in(given.get("residual"))
        return Rule(Kind.WEIGHTED, f"bevel.{name}", given, operands)
    if step.op == "operator.getitem":
        return Rule(Kind.EXACT, step.op, given, operands)
    if not step.op.startswith("aten."):
        return None
    if name in MOVES or (name == "pad" and not given["value"]):
        return Rule(Kind.EXACT, f"codes.{step.op}", given, operands)
    if name in ("add", "sub", "mul", "div") and "other" in given:
        return _arithmetic(step, name, operands)
    if name in _RESIZES and step.op.endswith(".vec"):
        # torch's float kernel ignores a factor that happens to keep or double a side.
        if any(1 < factor < 1.5 or 2 < factor < 2.5 for factor in given["scale_factors"] or ()):
            return None
        options = {
            "size": given["output_size"],
            "scale_factor": given["scale_factors"],
            "mode": _RESIZES[name],
            "align_corners": given.get("align_corners"),
        }
        kind = Kind.AVERAGING if "align_corners" in given else Kind.EXACT
        return Rule(kind, "bevel.interpolate", options, operands)
    if given.get("divisor_override") is not None:  # a sum outgrows its input's grid
        return None
    if name in _ALIKE and all(given.get(key, value) == value for key, value in _REQUIRED.items()):
        kind, keys = _ALIKE[name]
        options = {key: given[key] for key in keys if given.get(key) not in (None, [])}
        tensors = [key for key, value in options.items() if isinstance(value, Ref)]
        if not step.op.endswith(".Tensor") and _are_constants(step, program, tensors):
            return Rule(kind, f"bevel.{name}", options, operands)
    return None
