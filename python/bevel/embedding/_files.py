"""Tables, and an optimizer's state, in safetensors files."""

import json
import os
from collections.abc import Mapping
from typing import Any

from bevel import _native
from bevel._arrays import Array
from bevel._files import flatten, open_file
from bevel._formats import check_format
from bevel._regions import Path
from bevel.embedding._optimizers import SGD, Adagrad, Optimizer, RowwiseAdagrad
from bevel.embedding._table import BITS, LAYOUTS, Table

_OPTIMIZER_FORMAT = 1
_OPTIMIZER_KEY = "bevel.optimizer"
_STATE_PREFIX = "bevel.optimizer."
_KINDS = {kind.__name__: kind for kind in (SGD, Adagrad, RowwiseAdagrad)}
_SETTINGS = ("lr", "eps", "stochastic_rounding", "seed")


class Checkpoint(dict[str, Table]):
    """The tables of a file by name, and what was saved with them."""

    optimizer: Optimizer | None
    metadata: dict[str, str]


def save(
    path: Path,
    tables: Mapping[str, Table],
    optimizer: Optimizer | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Replace the file in one step. After a failure or a crash the old one is whole."""
    if not isinstance(tables, Mapping) or not all(isinstance(t, Table) for t in tables.values()):
        raise TypeError("tables is not a dict of Table")
    if len(set(map(id, tables.values()))) < len(tables):
        raise ValueError("a table has several names, which the file would make separate tables")
    metadata, states = dict(metadata or {}), {}
    if _OPTIMIZER_KEY in metadata:
        raise ValueError(f"the metadata key {_OPTIMIZER_KEY!r} is taken")
    if optimizer is not None:
        states = {_STATE_PREFIX + name: state for name, state in optimizer.state.items()}
        kind, lr, eps, stochastic, seed, steps = optimizer._parts()
        settings = float(lr), float(eps), bool(stochastic), seed
        metadata[_OPTIMIZER_KEY] = json.dumps(
            {
                "format": _OPTIMIZER_FORMAT,
                "kind": list(_KINDS)[kind],
                "steps": steps,
                "states": list(optimizer.state),
                "frozen": sorted(optimizer.frozen),
            }
            | dict(zip(_SETTINGS, settings, strict=True))
        )
    parts = tuple(table._parts(name) for name, table in tables.items())
    _native.tables_save(os.fsencode(path), parts, *flatten(states, metadata))


def _read_optimizer(text: str, arrays: dict[str, Array]) -> Optimizer:
    try:
        saved = json.loads(text)
        if saved["format"] == _OPTIMIZER_FORMAT:
            settings = {name: saved[name] for name in (*_SETTINGS, "frozen")}
            optimizer = _KINDS[saved["kind"]](**settings)
            optimizer.steps = int(saved["steps"])
            optimizer.state = {name: arrays[_STATE_PREFIX + name] for name in saved["states"]}
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"the file's {_OPTIMIZER_KEY!r} is damaged: {error!r}") from None
    check_format(saved["format"], _OPTIMIZER_FORMAT, "optimizer")
    return optimizer


def load(path: Path, mode: str = "copy_on_write", **memory_options: Any) -> Checkpoint:
    """The file's tables, mapped without a copy unless ``mode`` is "copy". No write reaches it.

    The arguments are those of ``bevel.io.load``. A damaged file raises ValueError.
    """
    file, arrays, metadata = open_file(path, mode, **memory_options)
    checkpoint, dtypes = Checkpoint(), {bits: name for name, bits in BITS.items()}
    for name, bits, layout, dim, id, first_row in _native.file_tables(file):
        rows = arrays.pop(name)
        checkpoint[name] = (
            Table.from_packed(
                rows, dim, dtypes[bits], LAYOUTS[layout], copy=False, id=id, first_row=first_row
            )
            if bits
            else Table.wrap(rows, id=id, first_row=first_row)
        )
    text = metadata.pop(_OPTIMIZER_KEY, None)
    checkpoint.optimizer = None if text is None else _read_optimizer(text, arrays)
    checkpoint.metadata = {k: v for k, v in metadata.items() if not k.startswith("bevel.table")}
    return checkpoint
