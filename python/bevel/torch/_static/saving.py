"""A program as a state_dict of tensors alone, since safetensors keeps nothing else."""

import zlib
from collections.abc import Mapping
from dataclasses import astuple

import torch
from torch import Tensor, nn

from bevel._formats import check_format, printable
from bevel.torch._conversion import stand_in
from bevel.torch._static.program import DTYPES, Program, dumps, loads
from bevel.torch._static.runner import Runner
from bevel.torch._static.summary import LayerSummary, Summary
from bevel.torch._static.validation import check_structure, try_out
from bevel.torch._watch import bytes_of

FORMAT_VERSION = 2
CONSTANT = "constant_"  # before a buffer's name, which then hides no attribute
_SAVED = ("arguments", "positional", "inputs", "guards", "steps", "result")
_MAX_GRAPH_BYTES = 2**25
_MAX_ELEMENTS = 2**33

State = dict[str, Tensor]


def is_buffer(name: str) -> bool:
    return name in ("format_version", "graph") or name.startswith(CONSTANT)


def checksum(state: Mapping[str, Tensor], are_watched: bool = False) -> Tensor:
    """The CRC-32 of each tensor's name, type, shape and bytes, in the order of their names."""
    crc = 0
    for name in sorted(state):
        tensor = state[name]
        crc = zlib.crc32(f"{name!a} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(bytes_of(tensor.clone() if are_watched else tensor).data, crc)
    return torch.tensor(crc, device="cpu")


def saved_form(program: Program, summary: Summary, source: nn.Module) -> State:
    try:
        check_structure(program)
    except ValueError as error:
        raise ValueError(f"the model cannot be converted: {error}") from error
    graph = dumps([[getattr(program, key) for key in _SAVED], [list(astuple(r)) for r in summary]])
    state = {
        "format_version": torch.tensor(FORMAT_VERSION),
        "graph": torch.frombuffer(bytearray(graph), dtype=torch.uint8),
        **{CONSTANT + name: tensor for name, tensor in program.constants.items()},
    }
    for name, parameter in source.named_parameters():
        if not is_buffer(name) and name != "checksum":
            state[name] = stand_in(parameter.dim())
            break
    return state | {"checksum": checksum(state)}


def version_of(state: Mapping[str, Tensor]) -> int:
    if not {"format_version", "graph"} <= state.keys():
        raise ValueError("this is not the state_dict of a QuantizedModel: it has no graph")
    for name, tensor in state.items():
        if type(name) is not str or not _is_plain(tensor):
            raise ValueError(f"{name!r} in the state_dict is not a dense tensor of a usual type")
    if state["format_version"].shape != () or state["format_version"].dtype != torch.int64:
        raise ValueError("the format_version of this model is not an integer")
    version = int(state["format_version"])
    check_format(FORMAT_VERSION if version == 1 else version, FORMAT_VERSION, "model")
    return version


def _is_plain(tensor: object) -> bool:
    if not isinstance(tensor, Tensor) or type(tensor) not in (Tensor, nn.Parameter):
        return False
    is_dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_meta
    return is_dense and tensor.dtype in DTYPES and tensor.numel() <= _MAX_ELEMENTS


def verified_copy(saved: Mapping[str, Tensor]) -> State:
    """A state without its checksum, in memory that the caller cannot change afterwards."""
    version = version_of(saved)
    with torch.inference_mode(False):
        state = {
            name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in saved.items()
        }
    if version == 1:
        if extra := [name for name in state if not is_buffer(name)]:
            raise ValueError(f"the state_dict holds {extra}, which are no part of this model")
        return state
    stored, found = state.pop("checksum", None), checksum(state)
    if stored is None or stored.dtype != found.dtype or not torch.equal(stored, found):
        raise ValueError(
            "the state_dict does not match its checksum: a tensor is damaged, changed, missing or "
            "extra"
        )
    return state


def _summary_row(name: str, operator: str, int8: bool, reason: str, *errors: float) -> LayerSummary:
    is_typed = all(type(text) is str for text in (name, operator, reason)) and type(int8) is bool
    if not is_typed or not all(isinstance(error, float | None) for error in errors):
        raise ValueError("its summary is malformed")
    return LayerSummary(printable(name), printable(operator), int8, printable(reason), *errors)


def read(buffers: Mapping[str, Tensor], needs_trial: bool) -> tuple[Runner, Summary]:
    constants = {n.removeprefix(CONSTANT): t for n, t in buffers.items() if n.startswith(CONSTANT)}
    graph = buffers["graph"]
    try:
        if graph.dtype != torch.uint8 or graph.dim() != 1 or len(graph) > _MAX_GRAPH_BYTES:
            raise ValueError(f"it is not a uint8 vector of up to {_MAX_GRAPH_BYTES} bytes")
        parts, rows = loads(graph.clone().numpy().tobytes())
        program = Program(**dict(zip(_SAVED, parts, strict=True)), constants=constants)
        program.zero_empty_tensors(only_overwritten=True)
        check_structure(program)
        runner, summary = Runner(program), Summary(_summary_row(*row) for row in rows)
        if needs_trial:
            try_out(runner)
    except MemoryError:
        raise
    except Exception as error:  # operators raise all kinds for arguments of the wrong type
        reason = " ".join([str(error)[:500], *getattr(error, "__notes__", ())])
        raise ValueError(f"cannot load this model's graph: {printable(reason)}") from None
    return runner, summary
