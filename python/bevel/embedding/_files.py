"""Tables, and an optimizer's state, in safetensors files."""

import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from bevel import _native
from bevel._arrays import Array
from bevel._files import flatten, open_file, verify
from bevel._formats import check_format
from bevel._regions import Path
from bevel.embedding._optimizers import SGD, Adagrad, Adam, Optimizer, RowwiseAdagrad, RowwiseAdam
from bevel.embedding._table import BITS, LAYOUTS, Table

_OPTIMIZER_FORMAT = 2
_OPTIMIZER_KEY = "bevel.optimizer"
_MODEL_KEY = "bevel.model"
_STATE_PREFIX = "bevel.optimizer."
_KINDS = {kind.__name__: kind for kind in (SGD, Adagrad, RowwiseAdagrad, Adam, RowwiseAdam)}
_SETTINGS = ("lr", "eps", "stochastic_rounding", "seed", "frozen")
_SETTINGS_SINCE_FORMAT_2 = ("weight_decay", "decoupled", "betas")


class _ModelParts(NamedTuple):
    """What a model's file has beside its tables, which a save of them all takes along."""

    shapes: dict[str, tuple[int, int]]
    arrays: dict[str, Array]
    metadata: dict[str, str]

    def fit(self, tables: Mapping[str, Table]) -> bool:
        return tables.keys() == self.shapes.keys() and all(
            len(tables[name]) >= rows and tables[name].dim == dim
            for name, (rows, dim) in self.shapes.items()
        )


class Checkpoint(dict[str, Table]):
    """The tables of a file by name, and what was saved with them."""

    optimizer: Optimizer | None
    metadata: dict[str, str]
    _model: "_ModelParts | None" = None


def save(
    path: Path,
    tables: Mapping[str, Table],
    optimizer: Optimizer | None = None,
    metadata: Mapping[str, str] | None = None,
    *,
    replace: bool = False,
) -> None:
    """Write these, and keep what else the file holds unless ``replace`` is set.

    So saving a model's tables updates the model. The file changes in one step: after a failure or a
    crash the old one is whole.
    """
    if not isinstance(tables, Mapping) or not all(isinstance(t, Table) for t in tables.values()):
        raise TypeError("tables is not a dict of Table")
    if len(set(map(id, tables.values()))) < len(tables):
        raise ValueError("a table has several names, which the file would make separate tables")
    metadata, states = dict(metadata or {}), {}
    if _OPTIMIZER_KEY in metadata:
        raise ValueError(f"the metadata key {_OPTIMIZER_KEY!r} is taken")
    if optimizer is not None:
        states = {_STATE_PREFIX + name: state for name, state in optimizer.state.items()}
        metadata[_OPTIMIZER_KEY] = json.dumps(
            {
                "format": _OPTIMIZER_FORMAT,
                "kind": list(_KINDS)[optimizer._kind],
                "steps": optimizer.steps,
                "states": list(optimizer.state),
            }
            | optimizer._settings()
        )
    if isinstance(tables, Checkpoint) and tables._model and tables._model.fit(tables):
        states, metadata = tables._model.arrays | states, tables._model.metadata | metadata
    verify(table.rows for table in tables.values())
    parts = tuple(table._parts(name) for name, table in tables.items())
    _native.tables_save(os.fsencode(path), parts, *flatten(states, metadata), replace)


def _read_optimizer(text: str, arrays: dict[str, Array]) -> Optimizer:
    try:
        saved = json.loads(text)
        if saved["format"] in (1, _OPTIMIZER_FORMAT):
            settings = {name: saved[name] for name in _SETTINGS}
            settings |= {name: saved[name] for name in _SETTINGS_SINCE_FORMAT_2 if name in saved}
            optimizer = _KINDS[saved["kind"]](**settings)
            optimizer.steps = int(saved["steps"])
            optimizer.state = {name: arrays[_STATE_PREFIX + name] for name in saved["states"]}
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"the file's {_OPTIMIZER_KEY!r} is damaged: {error!r}") from None
    check_format(saved["format"], _OPTIMIZER_FORMAT, "optimizer")
    return optimizer


def load(path: Path, mode: str = "auto", **memory_options: Any) -> Checkpoint:
    """The file's tables, which may be a model's. No write reaches the file.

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
    own = ("bevel.table", _MODEL_KEY)
    checkpoint.metadata = {k: v for k, v in metadata.items() if not k.startswith(own)}
    if _MODEL_KEY in metadata:
        checkpoint._model = _ModelParts(
            {name: table.shape for name, table in checkpoint.items()},
            {name: array for name, array in arrays.items() if not name.startswith(_STATE_PREFIX)},
            {k: v for k, v in metadata.items() if k.startswith(_MODEL_KEY)},
        )
    return checkpoint
