"""A program as a state_dict of tensors alone, since safetensors keeps nothing else."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bevel._formats import check_format, printable
from bevel.torch._conversion import stand_in
from bevel.torch._static import migration
from bevel.torch._static.program import DTYPES, Program, dumps, loads
from bevel.torch._static.runner import Runner
from bevel.torch._static.summary import LayerSummary, Summary
from bevel.torch._static.validation import check_structure
from bevel.torch._watch import bytes_of

FORMAT_VERSION = 2
CONSTANT = "constant_"  # before a buffer's name, which then hides no attribute
_SAVED = ("arguments", "positional", "inputs", "guards", "steps", "result")
_MAX_GRAPH_BYTES = 2**25
_MAX_ELEMENTS = 2**33

State = dict[str, Tensor]


class StateError(ValueError, RuntimeError):
    """Damage is a ValueError, and torch's modules raise RuntimeError for keys that do not fit."""


class Model(NamedTuple):
    program: Program
    summary: Summary
    weight_shapes: list[list[int]]
    """Of the float model's layers. They tell one architecture from another."""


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


def _buffers_of(model: Model) -> State:
    program = [getattr(model.program, key) for key in _SAVED]
    graph = dumps([program, [list(astuple(row)) for row in model.summary], model.weight_shapes])
    return {
        "format_version": torch.tensor(FORMAT_VERSION, device="cpu"),
        "graph": torch.frombuffer(bytearray(graph), dtype=torch.uint8),
        **{CONSTANT + name: tensor for name, tensor in model.program.constants.items()},
    }


def saved_form(model: Model, source: nn.Module) -> State:
    state = _buffers_of(model)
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


def _copied(state: Mapping[str, Tensor]) -> State:
    with torch.inference_mode(False):
        return {
            name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in state.items()
        }


def verified_copy(saved: Mapping[str, Tensor]) -> State:
    """In today's format, without its checksum, and in memory that the caller cannot change."""
    if version_of(saved) == 1:
        return migrated(saved)
    state = _copied(saved)
    stored, found = state.pop("checksum", None), checksum(state)
    if stored is None or stored.dtype != found.dtype or not torch.equal(stored, found):
        raise StateError(
            "the state_dict does not match its checksum: a tensor is damaged, changed, missing or "
            "extra"
        )
    return state


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # operators raise all kinds for arguments of the wrong type
        reason = " ".join([str(error)[:500], *getattr(error, "__notes__", ())])
        raise ValueError(f"cannot load this model's graph: {printable(reason)}") from None


def _summary_row(name: str, operator: str, int8: bool, reason: str, *rest: Any) -> LayerSummary:
    fields: Any = rest if len(rest) == 3 else (*rest, "")  # format 1 had no forms
    error, total_error, form = fields
    texts = name, operator, reason, form
    is_typed = all(type(text) is str for text in texts) and type(int8) is bool
    if not is_typed or not all(isinstance(x, float | None) for x in (error, total_error)):
        raise ValueError("its summary is malformed")
    name, operator, reason, form = map(printable, texts)
    return LayerSummary(name, operator, int8, reason, error, total_error, form)


def _parse(buffers: Mapping[str, Tensor], **classes: type) -> list[Any]:
    constants = {n.removeprefix(CONSTANT): t for n, t in buffers.items() if n.startswith(CONSTANT)}
    graph = buffers["graph"]
    if graph.dtype != torch.uint8 or graph.dim() != 1 or len(graph) > _MAX_GRAPH_BYTES:
        raise ValueError(f"it is not a uint8 vector of up to {_MAX_GRAPH_BYTES} bytes")
    parts, rows, *rest = loads(graph.clone().numpy().tobytes(), **classes)
    program = Program(**dict(zip(_SAVED, parts, strict=True)), constants=constants)
    return [program, Summary(_summary_row(*row) for row in rows), *rest]


def migrated(old: Mapping[str, Tensor]) -> State:
    if extra := [name for name in old if not is_buffer(name)]:
        raise ValueError(f"the state_dict holds {extra}, which are no part of this model")
    with _reading():
        program, summary = _parse(_copied(old), Step=migration.OldStep)
        program, weight_shapes = migration.migrate(program)
        return _copied(_buffers_of(Model(program, summary, weight_shapes)))


def read(buffers: Mapping[str, Tensor]) -> tuple[Model, Runner]:
    with _reading():
        model = Model(*_parse(buffers))
        check_structure(model.program)
        return model, Runner(model.program)
