"""A folder with a file of tables from each rank, and an index that says which files count.

A save writes files of new names, and then replaces the index. That one step is what commits it.
Only files that a claim names are ever removed: those of a failed save, or of a replaced one.
"""

import json
import operator
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import BytesIO
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, NamedTuple

import numpy as np
import torch

from bevel import embedding, io
from bevel._arguments import integers
from bevel._arrays import Array
from bevel._files import verify
from bevel._formats import check_format
from bevel._regions import Path as PathName
from bevel.embedding import Table
from bevel.embedding._files import _KINDS
from bevel.torch._sharded import spool
from bevel.torch._sharded.holder import Holder, view
from bevel.torch._sharded.link import Link
from bevel.torch._sharded.plan import Form, Shard

_FORMAT = 1
_INDEX, _KEY = "index.safetensors", "bevel.sharded"
_SHARD_KEY = "bevel.shard"
_SHARD_FILE = re.compile(r"shard-([0-9a-f]{16})-\d+\.safetensors")
_CLAIM_FILE = re.compile(r"claim-([0-9a-f]{16})")


class _Index(NamedTuple):
    save: str
    """Names the files of one save."""
    steps: int
    optimizer: str | None
    forms: dict[str, Form]
    shards: dict[str, list[Shard]]
    origin: int
    """As ``Holder.origin``."""


class _Piece(NamedTuple):
    """Mapped rows of a file, and the rows of this rank's shard that they become."""

    name: str
    place: slice
    table: Table
    state: Array | None


def _shard_file(folder: Path, save: str, rank: int) -> Path:
    return folder / f"shard-{save}-{rank}.safetensors"


def _read_index(folder: Path) -> tuple[_Index, Array]:
    arrays, metadata = io.load(folder / _INDEX, "copy")
    try:
        saved = json.loads(metadata[_KEY])
        if (version := operator.index(saved["format"])) == _FORMAT:
            forms = {name: Form(*form) for name, form in saved["forms"].items()}
            shards = {
                name: [Shard(*integers("a shard", shard)) for shard in saved["shards"][name]]
                for name in forms
            }
            for name, own in shards.items():
                starts, stops = [s.start for s in own], [s.stop for s in own]
                if not own or stops != sorted(stops) or [*starts, forms[name].rows] != [0, *stops]:
                    raise ValueError(f"the shards of {name!r} do not make up its rows")
            if not re.fullmatch("[0-9a-f]{16}", saved["save"]) or not 0 <= saved["steps"] < 2**32:
                raise ValueError("the save's name or its steps")
            origin = operator.index(saved.get("origin", int(saved["save"][:15], 16)))
            if saved["optimizer"] not in (None, *_KINDS) or not 0 <= origin < 2**63:
                raise ValueError("the kind of optimizer or the origin")
            steps = int(saved["steps"])
            index = _Index(saved["save"], steps, saved["optimizer"], forms, shards, origin)
            extra = arrays["extra"]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{folder / _INDEX} is damaged: {error!r}") from None
    check_format(version, _FORMAT, "sharded checkpoint")
    return index, extra


def _claim(folder: Path, save: str) -> None:
    """Lets ``_sweep`` remove that save's files, unless the index names it then."""
    (folder / f"claim-{save}").touch()


def _sweep(folder: Path, is_over: bool = True) -> None:
    """With an index in doubt, it keeps all. Claims stay while a rank may still be writing."""
    with suppress(OSError, ValueError):
        kept = _read_index(folder)[0].save if os.path.lexists(folder / _INDEX) else None
        paths = list(folder.iterdir())
        claims = {match[1]: path for path in paths if (match := _CLAIM_FILE.fullmatch(path.name))}
        for path in paths:
            if (match := _SHARD_FILE.fullmatch(path.name)) and match[1] in claims.keys() - {kept}:
                path.unlink()
        for path in claims.values() if is_over else ():
            path.unlink()


@contextmanager
def _saving_into(folder: Path, link: Link) -> Iterator[None]:
    """Keeps other saves out, and sweeps before and after."""
    if os.name != "posix":
        raise NotImplementedError("saving a sharded checkpoint needs flock, which Windows lacks")
    import fcntl

    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        stack.callback(os.close, lock := os.open(folder, os.O_RDONLY))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RuntimeError(f"another save into {folder} is under way") from None
        stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # a forked child may hold a copy
        _sweep(folder)  # what a crash left may be taking the space
        is_over = link.ranks == 1
        try:
            yield
            is_over = True
        except Exception:
            is_over = not link.is_broken
            raise
        finally:
            _sweep(folder, is_over)


def _unpack_extra(packed: Array) -> Any:
    return torch.load(BytesIO(packed), map_location="cpu", weights_only=True)


def _read_extra(folder: Path, packed: Array) -> Any:
    try:
        return _unpack_extra(packed)
    except (UnpicklingError, RuntimeError, EOFError) as error:
        raise ValueError(f"the extra in {folder / _INDEX} does not load: {error!r}") from None


def _pack_extra(extra: Any) -> Array:
    torch.save(extra, file := BytesIO())
    packed = np.frombuffer(file.getbuffer(), np.uint8)
    try:
        _unpack_extra(packed)
    except UnpicklingError as error:
        raise TypeError(
            "extra would not load again: keep to tensors, numbers, strings, lists and dicts"
        ) from error
    return packed


def _kind(holder: Holder) -> str | None:
    optimizer = holder.optimizer
    return None if optimizer is None else list(_KINDS)[optimizer._kind]


def _check_replaces(folder: Path, old: _Index, holder: Holder) -> None:
    """Whether this save has something in place of each of the old one's tables and states."""
    for name, form in old.forms.items():
        if name not in holder.plan._forms or holder.plan._forms[name][:2] != form[:2]:
            raise ValueError(
                f"{folder} has the checkpoint of another collection, whose table {name!r} of shape "
                f"{list(form[:2])} would be lost: save to another folder"
            )
    had_state, has_state = (
        kind and _KINDS[kind]._state_shape(0, 0) for kind in (old.optimizer, _kind(holder))
    )
    if had_state and not has_state:
        raise ValueError(
            f"{folder} has the state of {old.optimizer}, which would be lost: save to another "
            "folder, or from a module that has that optimizer"
        )


def _prepare(folder: Path, holder: Holder, extra: Any) -> Array:
    """Claims the save that this one replaces, and gives the bytes of ``extra``."""
    if not os.path.lexists(folder / _INDEX):
        return _pack_extra(extra)
    try:
        old, packed = _read_index(folder)
    except ValueError as error:
        raise ValueError(f"{error}. A save would replace it: remove it first") from None
    _check_replaces(folder, old, holder)
    if extra is not None:
        packed = _pack_extra(extra)
    elif old.steps != holder.steps and _read_extra(folder, packed) is not None:
        raise ValueError(
            f"{folder} has an extra of step {old.steps}, which would be lost or out of date: "
            "pass a new one, or extra={} to discard it"
        )
    _claim(folder, old.save)
    return packed


def save(link: Link, holder: Holder, path: PathName, extra: Any) -> None:
    with ExitStack() as stack:
        with link.round("the start of a save") as start:
            holder.check_whole()
            folder, name = Path(os.fsdecode(path)), secrets.token_hex(8)
            if link.rank == 0:
                stack.enter_context(_saving_into(folder, link))
                packed = _prepare(folder, holder, extra)
                _claim(folder, name)
            start.announce(name)
        name, plan = start.announcements()[0], holder.plan
        with link.round("a save"):
            file = _shard_file(folder, name, link.rank)
            embedding.save(
                file, holder.collection.tables, holder.optimizer, {_SHARD_KEY: file.name}
            )
        with link.round("the end of a save"):
            if link.rank == 0:
                for rank in range(link.ranks):
                    if not (file := _shard_file(folder, name, rank)).exists():
                        raise FileNotFoundError(
                            f"{file} of rank {rank} is not there: all ranks need the same folder, "
                            "on a file system that they share"
                        )
                tables = plan._forms, plan.shards, holder.origin
                index = _Index(name, holder.steps, _kind(holder), *tables)
                text = json.dumps({"format": _FORMAT, **index._asdict()})
                io.save(folder / _INDEX, {"extra": packed}, {_KEY: text})
                _sweep(folder)  # before any rank returns


def _check_fit(index: _Index, holder: Holder) -> None:
    forms = holder.plan._forms
    for name in index.forms | forms:
        saved, own = (tuple(each.get(name, ())) or "missing" for each in (index.forms, forms))
        if saved != own:
            raise ValueError(f"table {name!r} is {saved} in the checkpoint, but {own} here")
    if (kind := _kind(holder)) and index.optimizer not in (None, kind):
        raise ValueError(f"the checkpoint has the state of {index.optimizer}, but this is {kind}")


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def _map_shard_file(path: Path) -> embedding.Checkpoint:
    with _blaming(path):
        file = embedding.load(path, "read_only")
    # Files of the same shapes could have been swapped, and each still be whole.
    if (saved_as := file.metadata.get(_SHARD_KEY, path.name)) != path.name:
        raise ValueError(f"{path} has the rows that were saved as {saved_as!r}")
    return file


def _expect_form(path: Path, name: str, table: Table | None, form: Form) -> Table:
    if table is None or (*table.shape, table.dtype, table.layout) != form:
        raise ValueError(f"{path} has {table} for {name!r}, expected {tuple(form)}")
    return table


def _map_pieces(folder: Path, index: _Index, holder: Holder) -> list[_Piece]:
    """Opens only the files that have some of this rank's rows, and verifies those tensors."""
    files: dict[int, embedding.Checkpoint] = {}
    pieces = []
    for name, own in holder.held.items():
        for rank, start, stop in index.shards[name]:
            first, end = max(start, own.start), min(stop, own.stop)
            if first >= end:
                continue
            path = _shard_file(folder, index.save, rank)
            if rank not in files:
                files[rank] = _map_shard_file(path)
            table, optimizer = files[rank].get(name), files[rank].optimizer
            form = index.forms[name]._replace(rows=stop - start)
            table = _expect_form(path, name, table, form)
            state = None
            if index.optimizer and name in holder.states:
                state = optimizer.state.get(name) if optimizer else None
                shape = form.state_shape(holder.optimizer)
                if state is None or (state.shape, state.dtype) != (shape, np.float32):
                    raise ValueError(f"{path} lacks the optimizer's state for {name!r}")
                state = state[first - start : end - start]
            with _blaming(path):
                verify([table.rows, state])
            part = view(
                table, first - start, end - start, table.id, table.first_row + first - start
            )
            pieces.append(_Piece(name, slice(first - own.start, end - own.start), part, state))
    return pieces


def load(link: Link, holder: Holder, path: PathName) -> Any:
    with link.round("a load") as check:
        folder = Path(os.fsdecode(path))
        index, packed = _read_index(folder)
        check.purpose = f"a load of save {index.save}"
        _check_fit(index, holder)
        extra = _read_extra(folder, packed)
        pieces = _map_pieces(folder, index, holder)
    with holder.changing(), link.round("the end of a load"):
        tables = dict(holder.collection.tables)
        for name, place, saved, state in pieces:
            tables[name].rows[place] = saved.rows
            if name in holder.states:
                holder.states[name][place] = 0 if state is None else state
            if place.start == 0:  # rounding goes on by the saved table's random numbers
                tables[name] = view(tables[name], 0, len(tables[name]), saved.id, saved.first_row)
        holder.adopt(tables)
        holder.note_change(index.steps)
        holder.origin, holder.was_loaded = index.origin, True
    return extra


def _copy_shard(path: Path, name: str, form: Form, to: Table) -> None:
    table = _expect_form(path, name, _map_shard_file(path).get(name), form)
    with _blaming(path):
        verify([table.rows])
    to.rows[...] = table.rows


def map_checkpoint(path: PathName, scratch: PathName | None = None) -> tuple[dict[str, Table], Any]:
    """The whole tables of a sharded checkpoint, and its ``extra``, in one process of any size.

    The tables are copies in temporary files, by default in the checkpoint's folder. An
    ``EmbeddingBagCollection`` uses them in place, so a model around one can be exported.
    """
    folder = Path(os.fsdecode(path))
    index, packed = _read_index(folder)
    extra, tables = _read_extra(folder, packed), {}
    with spool.unmapping_pages():
        for name, form in index.forms.items():
            shards = [shard for shard in index.shards[name] if shard.start < shard.stop]
            for rank, start, stop in shards:  # before a damaged index can fill the disk
                file = _shard_file(folder, index.save, rank)
                saved = _map_shard_file(file).get(name)
                _expect_form(file, name, saved, form._replace(rows=stop - start))
            rows = spool.empty_rows(form, folder if scratch is None else scratch)
            tables[name] = spool.table_of(form, rows)
            for rank, start, stop in shards:
                file, part = _shard_file(folder, index.save, rank), form._replace(rows=stop - start)
                _copy_shard(file, name, part, spool.table_of(part, rows[start:stop]))
    return tables, extra
