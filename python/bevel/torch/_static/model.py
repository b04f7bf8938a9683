"""The module that conversions return, and its saved form."""

from collections.abc import Callable, Mapping
from dataclasses import astuple
from typing import Any, Self

import torch
from torch import Tensor, nn

from bevel._arguments import expect_dicts
from bevel._formats import check_format
from bevel.torch._static.program import Program, dumps, loads
from bevel.torch._static.runner import Runner
from bevel.torch._static.summary import LayerSummary, Summary

_FORMAT_VERSION = 1
_SAVED = ("arguments", "positional", "inputs", "guards", "steps", "result")
_CONSTANT = "constant_"  # before a buffer's name, which then hides no attribute


def saved_form(program: Program, summary: Summary) -> dict[str, Tensor]:
    """Tensors alone, since safetensors keeps nothing else of a state_dict."""
    graph = dumps(
        [[getattr(program, key) for key in _SAVED], [list(astuple(row)) for row in summary]]
    )
    return {
        "format_version": torch.tensor(_FORMAT_VERSION),
        "graph": torch.frombuffer(bytearray(graph), dtype=torch.uint8),
        **{_CONSTANT + name: tensor for name, tensor in program.constants.items()},
    }


def _check_version(state: Mapping[str, Tensor]) -> None:
    if "format_version" in state:
        check_format(int(state["format_version"]), _FORMAT_VERSION, "model")


class QuantizedModel(nn.Module):
    """A model that runs in int8 on Bevel, for inference on the CPU. Threads may share one.

    ``quantize_static`` and ``from_quantized`` make one, and ``QuantizedModel(state_dict)`` makes
    one again from what was saved of it, without the float model.
    """

    def __init__(self, state_dict: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.training = False
        expect_dicts(state_dict=state_dict)
        self._adopt(state_dict)

    def _adopt(self, state: Mapping[str, Tensor], copy: bool = True) -> None:
        """Become the model in ``state``, or raise and stay the same."""
        _check_version(state)
        if not {"format_version", "graph"} <= state.keys():
            raise ValueError("this is not the state_dict of a QuantizedModel: it has no graph")
        with torch.inference_mode(False):
            buffers = {
                name: tensor.detach().to("cpu", copy=copy, memory_format=torch.contiguous_format)
                for name, tensor in state.items()
            }
        constants = {name.removeprefix(_CONSTANT): tensor for name, tensor in buffers.items()}
        del constants["format_version"], constants["graph"]
        try:
            parts, rows = loads(buffers["graph"].numpy().tobytes())
            program = Program(**dict(zip(_SAVED, parts, strict=True)), constants=constants)
            program.check()
            runner, summary = Runner(program), Summary(LayerSummary(*row) for row in rows)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise ValueError(f"cannot load this model's graph: {error}") from error
        self._buffers = dict(buffers)
        self._runner, self._summary = runner, summary

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Take the arguments that the first batch had, and return what the float model does."""
        if torch.compiler.is_exporting() or torch._C._is_tracing():
            raise RuntimeError("a QuantizedModel cannot be exported or traced: save its state_dict")
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._run)(args, kwargs)  # type: ignore[no-untyped-call]
        return self._run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        runner = self._runner
        return runner.finish(runner.start(args, kwargs))

    def summary(self) -> Summary:
        """Each layer, whether it runs in int8, and its error on the first calibration batch."""
        return self._summary

    def extra_repr(self) -> str:
        floats = len(self._summary.float_layers)
        return f"{len(self._summary) - floats} layers in int8, {floats} in float"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        probe = fn(torch.empty(0, dtype=torch.float32))
        if probe.dtype != torch.float32 or not probe.is_cpu:
            raise TypeError(
                f"a QuantizedModel takes float32 on the CPU, not {probe.dtype} on {probe.device}"
            )
        return self

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """All or nothing, since weights are of no use with another graph's scales."""
        state = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        _check_version(state)
        own: dict[str, Any] = self._buffers
        missing_keys += [prefix + name for name in own if name not in state]
        unexpected_keys += [prefix + name for name in state if name not in own]
        state = {name: state[name] for name in own if name in state}
        mismatches = [
            f"size mismatch for {prefix}{name}: {list(saved.shape)} was saved, and the model has "
            f"{list(own[name].shape)}"
            for name, saved in state.items()
            if name != "graph" and saved.shape != own[name].shape
        ]
        if mismatches:
            error_msgs += mismatches
        elif len(state) == len(own):
            self._adopt(state)
        elif state:
            error_msgs.append("a QuantizedModel cannot load a part of its state")

    # Packed weights suit one processor, so a pickle holds the plain ones.
    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {key: value for key, value in state.items() if key not in ("_runner", "_summary")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._adopt(state["_buffers"], copy=False)
