"""Whole models in int8.

A model is traced and translated as for ``to_network``, and what Bevel lacks stays with torch. Its
networks are then converted as ``Network.quantize`` does, unless it has roundings of its own.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, fx, nn

from bevel.network import Network
from bevel.torch._conversion import skipped_modules
from bevel.torch._static import capture, legacy, roundings, saving
from bevel.torch._static.assembly import Assembly
from bevel.torch._static.conversion import Conversion
from bevel.torch._static.model import QuantizedModel
from bevel.torch._static.runner import Runner
from bevel.torch._static.summary import LayerSummary, Summary, summarize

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
    return isinstance(model, fx.GraphModule) and roundings.has_pt2e_roundings(model.graph)


def _finished(
    model: nn.Module, assembly: Assembly, networks: list[Network], error: float | None
) -> QuantizedModel:
    program = assembly.with_networks(networks)
    summary = summarize(program, [x.layers for x in networks], assembly.operators(), error)
    converted = saving.Model(program, summary, assembly.weight_shapes())
    return QuantizedModel(saving.saved_form(converted, model))


@_in_plain_float32()
def quantize_static(
    model: nn.Module,
    calibration_batches: Iterable[Any],
    *,
    max_error: float = 0.1,
    skip: Collection[str] = (),
    ranges: str = "mse",
    progress: bool = True,
) -> QuantizedModel:
    """An int8 version of a float32 model, as it runs in evaluation mode. ``model`` is not changed.

    A batch is a tensor, or a tuple or dict of the model's arguments. Each is read once. Each layer
    takes the fastest form that keeps every output within ``max_error``, as in ``Network.quantize``.
    ``skip`` names modules, as ``named_modules()`` does, to leave in float with all they contain. A
    static range is the one of least squared error, or with ``ranges="minmax"`` all that was seen.
    A model that is quantized already keeps its scales, as in ``from_quantized``.
    """
    from tqdm.auto import tqdm

    _check_model(model)
    modules, skipped = model.named_modules(remove_duplicate=False), skipped_modules(model, skip)
    paths = [path for path, module in modules if id(module) in skipped]
    if "" in paths:
        raise ValueError("skip names the whole model, so there is nothing to convert")
    if not max_error >= 0:
        raise ValueError(f"max_error is {max_error}, expected 0 or more")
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
        assembly = Assembly(capture.trace(model, first))
        conversion = Conversion(Runner(assembly.program, assembly.networks), ranges)
        conversion.expect_same(model, first, max_error)
        conversion.observe(chain([first], calls))
    with tqdm(desc="Converting", leave=False, disable=not progress) as bar:

        def report(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        return _finished(model, assembly, *conversion.finish(max_error, paths, report))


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
        model = model.module()
    _check_model(model)
    if _is_pt2e(model) and capture.is_exported(model):
        traced = capture.read_exported(model)
    elif not _is_pt2e(model) and not legacy.is_legacy(model):
        raise ValueError("the model has no quantized layers: use quantize_static")
    elif example is None:
        raise TypeError("this model needs an example batch, to be captured on")
    else:
        call = capture.bound_call(model, example, "example")
        traced = capture.trace(legacy.float_twin(model), call)
        legacy.read_roundings(traced.captured)
    roundings.keep_nans(traced.captured)
    assembly = Assembly(traced)
    return _finished(model, assembly, assembly.networks, None)
