"""All-to-all rounds that succeed on every rank or raise on every rank."""

import json
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from bevel._arrays import Array

_PROTOCOL = 1
_LONGEST_TIMEOUT = 1e6
# What another rank's error is raised as. A subclass comes before its base.
_ERRORS = (
    IndexError,
    TypeError,
    ValueError,
    OverflowError,
    MemoryError,
    FileNotFoundError,
    PermissionError,
    OSError,
    RuntimeError,
)


def split(array: Array, sizes: Sequence[int]) -> list[Array]:
    return [array[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]


class Round:
    """What this rank sends, and after the round what it has received: by default nothing."""

    def __init__(self, purpose: str, ranks: int) -> None:
        self.purpose = purpose
        """Ranks that differ in this are out of step."""
        self.data: Array = np.empty(0, np.uint8)
        self.sizes = [0] * ranks

    def send(self, data: Array, counts: Sequence[int]) -> None:
        """So many of the elements of a dense array to each rank in turn."""
        self.data = data.reshape(-1).view(np.uint8)
        self.sizes = [count * data.itemsize for count in counts]

    def announce(self, value: Any) -> None:
        """The same JSON to every rank."""
        text = np.frombuffer(json.dumps(value).encode(), np.uint8)
        self.send(np.tile(text, len(self.sizes)), [len(text)] * len(self.sizes))

    def parts(self, dtype: Any = np.uint8) -> list[Array]:
        return [part.view(dtype) for part in split(self.data, self.sizes)]

    def announcements(self) -> list[Any]:
        return [json.loads(part.tobytes()) for part in self.parts()]


class Link:
    """The ranks of a group. Without torch.distributed this process is the only one."""

    def __init__(self, group: Any, timeout: float) -> None:
        if group is None and dist.is_available() and dist.is_initialized():
            group = dist.group.WORLD
        if group is None and os.environ.get("WORLD_SIZE", "1") != "1":
            raise RuntimeError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but there is no process group: "
                "call torch.distributed.init_process_group('gloo') first"
            )
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group is {group!r}, expected a process group that has this rank")
        if group is not None and "cpu:" not in dist.get_backend_config(group):
            raise ValueError("group has no back end for the CPU: pass new_group(backend='gloo')")
        if not 0.001 <= timeout <= _LONGEST_TIMEOUT:
            raise ValueError(f"timeout is {timeout}, expected 0.001 to 1e6 seconds")
        self.rank, self.ranks = (0, 1) if group is None else (group.rank(), group.size())
        self._group: Any = group
        self._timeout = timeout
        self.name = ""
        """Tells apart the links of one group."""
        self.bytes_sent = 0
        self.is_broken = False

    def members(self) -> set[int]:
        """By their ranks in the whole job."""
        if self._group is None:
            return {dist.get_rank() if dist.is_available() and dist.is_initialized() else 0}
        return set(dist.get_process_group_ranks(self._group))

    @contextmanager
    def patiently(self) -> Iterator[None]:
        """For rounds in which one rank reads or writes whole tables, once all are known to take
        part. A rank that dies is still noticed at once."""
        usual, self._timeout = self._timeout, _LONGEST_TIMEOUT
        try:
            yield
        finally:
            self._timeout = usual

    @contextmanager
    def round(self, purpose: str) -> Iterator[Round]:
        """Runs the block, and then exchanges what it gave to send.

        If the block fails on any rank, all raise the error of the first such rank.
        """
        if self.is_broken:
            raise RuntimeError("an earlier exchange broke off: restart from the last checkpoint")
        current = Round(purpose, self.ranks)
        try:
            yield current
        except Exception as error:
            self._finish(Round(purpose, self.ranks), error)
        else:
            self._finish(current, None)

    def _finish(self, current: Round, error: Exception | None) -> None:
        purpose = f"{current.purpose} ({self.name or 'new'} collection, protocol {_PROTOCOL})"
        if self._exchange(current, zlib.crc32(ascii(purpose).encode()) if error is None else -1):
            return
        kind = next((i for i, kind in enumerate(_ERRORS) if isinstance(error, kind)), -1)
        report = Round(current.purpose, self.ranks)
        report.announce([purpose, None if error is None else [kind, str(error) or repr(error)]])
        self._exchange(report, 0)
        purposes, errors = zip(*report.announcements(), strict=True)
        for rank, found in enumerate(errors):
            if found:
                raise _ERRORS[found[0]](f"rank {rank}: {found[1]}") from error
        other = next(rank for rank, found in enumerate(purposes) if found != purposes[0])
        raise RuntimeError(
            f"the ranks must make the same calls, but rank 0 is at {purposes[0]} "
            f"and rank {other} at {purposes[other]}"
        )

    def _exchange(self, current: Round, code: int) -> bool:
        """Sends the data only if all ranks give the same code, and it is not negative."""
        self.is_broken = True  # until the end, since a rank that leaves early cannot rejoin
        header = np.array([(code, size, len(current.data)) for size in current.sizes], np.int64)
        even = [header[0].nbytes] * self.ranks
        headers = self._all_to_all(current.purpose, header.reshape(-1).view(np.uint8), even, even)
        codes, sizes, totals = headers.view(np.int64).reshape(self.ranks, -1).T.tolist()
        agreed = code >= 0 and set(codes) == {code}
        if agreed and any(totals):
            current.data = self._all_to_all(current.purpose, current.data, current.sizes, sizes)
            current.sizes = sizes
        self.is_broken = False
        return agreed

    def _all_to_all(self, purpose: str, data: Array, sent: list[int], wanted: list[int]) -> Array:
        if self.ranks == 1:
            return data
        received = np.empty(sum(wanted), np.uint8)
        # The group's own method, since all_to_all_single cannot set a time limit.
        options = dist.AllToAllOptions()
        options.timeout = timedelta(seconds=self._timeout)
        tensors = torch.from_numpy(received), torch.from_numpy(data)
        try:
            self._group.alltoall_base(*tensors, wanted, sent, options).wait()
        except RuntimeError as error:
            raise RuntimeError(
                f"during {purpose}, a rank has died or was silent for {self._timeout} s: "
                "restart from the last checkpoint"
            ) from error
        self.bytes_sent += len(data) - sent[self.rank]
        return received
