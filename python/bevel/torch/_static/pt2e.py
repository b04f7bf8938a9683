"""Reads the roundings out of a graph from torchao's PT2E flow."""

from dataclasses import replace

import torch

from bevel.torch._static.program import Grid, Program, Ref, Step, encode_step

_QUANTIZE = "quantized_decomposed.quantize_per_tensor.default"
_DEQUANTIZE = "quantized_decomposed.dequantize_per_tensor.default"


def has_roundings(graph: torch.fx.Graph) -> bool:
    return any(str(node.target).startswith("quantized_decomposed.") for node in graph.nodes)


def _grid(step: Step) -> Grid:
    dtype = str(step.kwargs["dtype"]).removeprefix("torch.")
    return Grid(float(step.kwargs["scale"]), int(step.kwargs["zero_point"]), dtype)


def _is_paired(step: Step, users: list[Step | None]) -> bool:
    """Whether a step gives 8-bit codes that are only turned back into the floats they stand for."""
    return (
        step.op == _QUANTIZE
        and step.kwargs["dtype"] in (torch.uint8, torch.int8)
        and all(
            user
            and user.op == _DEQUANTIZE
            and _grid(user) == _grid(step)
            and user.kwargs.get("out_dtype") in (None, torch.float32)
            for user in users
        )
    )


def read_roundings(program: Program) -> None:
    """Make one step of each quantize with its dequantizes. Other kinds stay torch's to run."""
    users = program.users()
    shapes = {step.name: step.shape for step in program.steps}
    aliases: dict[str, str] = {}
    steps = []
    for step in program.steps:
        step.rename(aliases)
        if step.name in aliases:
            continue
        if not _is_paired(step, users[step.name]):
            steps.append(step)
            continue
        source, grid = step.args[0].name, _grid(step)
        step.shape = shapes[step.name] = shapes.get(source) or ()
        limits, full = (
            (step.kwargs["quant_min"], step.kwargs["quant_max"]),
            torch.iinfo(step.kwargs["dtype"]),
        )
        if limits != (full.min, full.max):
            low, high = ((code - grid.zero_point) * grid.scale for code in limits)
            rounded, clamped = f"{step.name}_rounded", f"{step.name}_clamped"
            steps.append(encode_step(source, rounded, grid, step))
            clamp = Step(clamped, "aten.clamp.default", [Ref(rounded)], {"min": low, "max": high})
            steps.append(replace(clamp, layer=step.layer, shape=step.shape))
            source = clamped
        steps.append(encode_step(source, step.name, grid, step))
        aliases |= {user.name: step.name for user in users[step.name] if user}
    program.steps = steps
    program.rename_result(aliases)
