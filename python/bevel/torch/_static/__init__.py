"""Whole models in int8.

A model is captured as a program of ATen steps, and fused. Calibration, or the model's own scales,
then says where values are rounded, and lowering replaces the steps between two roundings.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, fx, nn

from bevel.torch._conversion import skipped_modules
from bevel.torch._static import capture, fusion, legacy, pt2e
from bevel.torch._static.calibration import Calibration, plan
from bevel.torch._static.lowering import lower
from bevel.torch._static.model import QuantizedModel
from bevel.torch._static.program import Program, Step
from bevel.torch._static.runner import Runner
from bevel.torch._static.saving import saved_form
from bevel.torch._static.summary import LayerSummary, Summary, measure, summarize

__all__ = ["LayerSummary", "QuantizedModel", "Summary", "from_quantized", "quantize_static"]


@contextmanager
def _in_plain_float32() -> Iterator[None]:
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module")
    if any(isinstance(module, QuantizedModel) for module in model.modules()):
        raise TypeError("the model is, or holds, a QuantizedModel already")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("a TorchScript model cannot be captured: pass the module it was made from")
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if not tensor.is_cpu:
            raise ValueError(f"{name} is on {tensor.device}: move the model to the CPU")
    for name, tensor in model.named_parameters():
        if tensor.is_floating_point() and tensor.dtype != torch.float32:
            raise TypeError(f"{name} is {tensor.dtype}: convert the model with float()")


def _is_pt2e(model: nn.Module) -> bool:
    return isinstance(model, fx.GraphModule) and pt2e.has_roundings(model.graph)


def _skipper(model: nn.Module, skip: Collection[str]) -> Callable[[Step], bool]:
    modules, skipped = model.named_modules(remove_duplicate=False), skipped_modules(model, skip)
    paths = {path for path, module in modules if id(module) in skipped}
    return lambda step: step.layer in paths


def _copy(program: Program) -> Program:
    steps = [replace(step) for step in program.steps]
    return replace(program, steps=steps, constants=dict(program.constants), weights={})


@_in_plain_float32()
def quantize_static(
    model: nn.Module,
    calibration_batches: Iterable[Any],
    *,
    skip: Collection[str] = (),
    ranges: str = "mse",
    progress: bool = True,
) -> QuantizedModel:
    """An int8 version of a float32 model, as it runs in evaluation mode. ``model`` is not changed.

    A batch is a tensor, or a tuple or dict of the model's arguments. Each is read once. ``skip``
    names modules, as ``named_modules()`` does, to leave in float with all they contain. An
    activation's range is the one of least squared error, or with ``ranges="minmax"`` all that was
    seen. A model that is quantized already keeps its scales, as in ``from_quantized``.
    """
    from tqdm.auto import tqdm

    _check_model(model)
    is_skipped = _skipper(model, skip)
    if ranges not in ("mse", "minmax"):
        raise ValueError(f"ranges is {ranges!r}, expected 'mse' or 'minmax'")
    if isinstance(calibration_batches, Tensor | Mapping):
        calibration_batches = [calibration_batches]
    if not isinstance(calibration_batches, Iterable) and not hasattr(
        calibration_batches, "__getitem__"
    ):
        kind = type(calibration_batches).__name__
        raise TypeError(f"calibration_batches is a {kind}, expected an iterable of batches")
    if _is_pt2e(model) or legacy.is_legacy(model):
        return from_quantized(model, next(iter(calibration_batches), None))

    with tqdm(calibration_batches, "Calibrating", unit="batch", disable=not progress) as batches:
        calls = (
            capture.bound_call(model, batch, f"calibration batch {number}")
            for number, batch in enumerate(batches)
        )
        if (first := next(calls, None)) is None:
            raise ValueError("calibration_batches is empty")
        first = capture.copied(first)  # a loader may fill the same tensors again
        program = capture.capture(model, first)
        fusion.fold_constants(program)
        fusion.fuse(program, is_skipped)
        reference = Runner(_copy(program))
        calibration = Calibration(program, plan(program, is_skipped))
        calibration.observe(reference, chain([first], calls))
    calibration.apply(program, ranges)
    reasons = lower(program, is_skipped)
    errors = measure(reference, Runner(program), first)
    return QuantizedModel(saved_form(program, summarize(program, reasons, errors), model))


@_in_plain_float32()
def from_quantized(
    model: nn.Module | torch.export.ExportedProgram, example: Any = None
) -> QuantizedModel:
    """A model that is statically quantized already, on Bevel, with its own weights and scales.

    ``model`` comes from torchao's ``convert_pt2e``, perhaps exported again, or from ``convert`` or
    ``convert_fx`` in ``torch.ao.quantization``. Those two need an ``example`` batch, whose values
    do not matter. ``model`` is not changed.
    """
    if isinstance(model, torch.export.ExportedProgram):
        model = capture.functional_module(model, is_callers=True)
    _check_model(model)
    if _is_pt2e(model) and capture.is_exported(model):
        program = capture.translate(model)  # type: ignore[arg-type]
    elif not _is_pt2e(model) and not legacy.is_legacy(model):
        raise ValueError("the model has no quantized layers: use quantize_static")
    elif example is None:
        raise TypeError("this model needs an example batch, to be captured on")
    else:
        call = capture.bound_call(model, example, "example")
        program = capture.capture(legacy.float_twin(model), call)
        legacy.read_roundings(program)
    fusion.fold_constants(program)
    pt2e.read_roundings(program)
    fusion.fuse(program)
    reasons = lower(program)
    return QuantizedModel(saved_form(program, summarize(program, reasons, {}), model))
