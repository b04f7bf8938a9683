"""Times contenders against each other, in alternating blocks.

Each contender lives in a process of its own. One that crashes loses only that case, and all but
the one being timed are stopped, so that no library's spinning threads slow another's.
"""

import math
import multiprocessing
import operator
import os
import pickle
import signal
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from bench import machine
from bench.tables import Row, Table

Values = NDArray[Any]
T = TypeVar("T")

_SLOW_SECONDS, _HUNG_SECONDS = 1, 300
_LEAST_ROUNDS = 3


@dataclass
class Prepared:
    """One case, ready to run. Only ``run`` is timed."""

    run: Callable[[], Any]
    to_numpy: Callable[[Any], Values] = np.asarray
    tables: Sequence[Values] = ()  # matrices that are too large for a first call to reach


Contender = Callable[[Any, int], Prepared | None]
"""Takes a case and a thread count, and gives None for a case that it does not cover."""


@dataclass
class Result:
    """One case: each contender's output and seconds a call in each round, or why it has none."""

    outputs: dict[str, Values] = field(default_factory=dict)
    rounds: dict[str, list[float]] = field(default_factory=dict)
    saturated: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)

    def seconds(self, name: str) -> float:
        return statistics.median(self.rounds[name]) if name in self.rounds else math.nan

    def speedup(self, name: str, peers: Iterable[str]) -> float:
        """Over the best peer. Rounds are compared in pairs, since a machine's pace drifts."""
        ratios = [
            statistics.median(map(operator.truediv, self.rounds[peer], self.rounds[name]))
            if len(self.rounds[peer]) == len(self.rounds[name])
            else self.seconds(peer) / self.seconds(name)
            for peer in peers
            if {name, peer} <= self.rounds.keys()
        ]
        return min(ratios, default=math.nan)

    def compare(
        self, names: Iterable[str], distance: Callable[[Values, Values], float], bound: float
    ) -> None:
        """Fails Bevel if its output is further than ``bound`` from that of any of these."""
        for name in (name for name in names if {name, "Bevel"} <= self.outputs.keys()):
            ours, theirs = self.outputs["Bevel"], self.outputs[name]
            apart = distance(ours, theirs) if ours.shape == theirs.shape else math.inf
            if not apart <= bound:
                self.failures["Bevel"] = f"its output is {apart:.2g} from that of {name}"

    def row(self, table: Table, case: object, **figures: float) -> Row:
        """A case that Bevel failed has no times, and so is in no mean."""
        row = Row(table.title, str(case), getattr(case, "group", ""), failures=self.failures)
        if "Bevel" not in self.failures:
            row.seconds = {name: self.seconds(name) for name in self.rounds}
            row.speedups = {n: self.speedup("Bevel", [n]) for n in self.rounds if n != "Bevel"}
            row.figures, row.saturated = figures, self.saturated
        return row


def time_block(run: Callable[[], Any], duration: float) -> float:
    """The median of a block's calls. A short call is first repeated to warm caches and threads."""
    machine.move_to_first_core()
    times: list[float] = []
    start = now = time.perf_counter()
    while now - start < duration:
        run()
        before, now = now, time.perf_counter()
        times.append(now - before)
    return statistics.median(times[len(times) // 4 :])


def _first_call(prepared: Prepared) -> tuple[Values, float]:
    """Its output and its seconds."""
    start = time.perf_counter()
    output = prepared.run()
    seconds = time.perf_counter() - start
    return prepared.to_numpy(output), seconds


def _touch(tables: Iterable[Values]) -> None:
    """Reads each page, since a virtual machine's host may have taken some away in the meantime."""
    for table in tables:
        table[:: max(1, 4096 // table.strides[0]), 0].max()


def _serve(pipe: Connection, contender: Contender, threads: int) -> None:
    warnings.simplefilter("ignore")
    if isinstance(contender, OtherBuild):
        sys.path.insert(0, str(contender.folder))
    prepared = None
    while True:
        command, argument = pipe.recv()
        try:
            if command == "prepare":
                prepared = None  # frees the last case first
                prepared = contender(argument, threads)
                pipe.send(prepared and _first_call(prepared))
            elif prepared:
                if command == "touch":
                    _touch(prepared.tables)
                pipe.send(time_block(prepared.run, argument))
        except Exception as error:  # a peer's failure is a result
            pipe.send(RuntimeError(f"{type(error).__name__}: {error}".splitlines()[0]))


class _Worker:
    def __init__(self, contender: Contender, threads: int) -> None:
        context = multiprocessing.get_context("forkserver")  # which has imported torch
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end, contender, threads))
        self.process.start()
        far_end.close()

    def ask(self, command: str, argument: Any) -> Any:
        assert self.process.pid is not None
        try:
            os.kill(self.process.pid, signal.SIGCONT)
            self.pipe.send((command, argument))
            if not self.pipe.poll(_HUNG_SECONDS):
                self.process.kill()
                self.process.join()
                raise RuntimeError(f"gave no answer in {_HUNG_SECONDS} s")
            answer = self.pipe.recv()
        except (EOFError, ConnectionError, ProcessLookupError):
            self.process.join()
            raise RuntimeError(f"crashed with status {self.process.exitcode}") from None
        os.kill(self.process.pid, signal.SIGSTOP)
        if isinstance(answer, RuntimeError):
            raise answer
        return answer


@dataclass(frozen=True)
class OtherBuild:
    """A contender on the ``bevel`` package in ``folder``, which its worker has yet to import."""

    folder: Path
    pickled: bytes

    def __call__(self, case: Any, threads: int) -> Prepared | None:
        import bevel

        if not Path(bevel.__file__).is_relative_to(self.folder):
            raise RuntimeError(f"bevel came from {bevel.__file__}, not from {self.folder}")
        contender: Contender = pickle.loads(self.pickled)
        return contender(case, threads)


class Race:
    """A set of contenders at one thread count. Use it as a context manager.

    A case whose rounds have used up ``seconds_a_case`` ends early. Of a contender that is named in
    ``slow``, a first call that takes over a second is the only one.
    """

    def __init__(
        self,
        contenders: Mapping[str, Contender],
        threads: int,
        rounds: int,
        block: float = 0.006,
        seconds_a_case: float = 1,
        slow: Collection[str] = (),
    ) -> None:
        self._contenders, self._threads, self._slow = contenders, threads, slow
        self._rounds, self._block, self._budget = rounds, block, seconds_a_case
        self._workers: dict[str, _Worker] = {}

    def __enter__(self) -> "Race":
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers.values():
            worker.process.kill()
            worker.process.join()

    def _ask(self, name: str, command: str, argument: Any, result: Result) -> Any:
        # A worker is replaced only between cases, since a new one has nothing to time.
        worker = self._workers.get(name)
        if worker is None or (command == "prepare" and not worker.process.is_alive()):
            self._workers[name] = _Worker(self._contenders[name], self._threads)
        try:
            return self._workers[name].ask(command, argument)
        except RuntimeError as error:
            result.failures[name] = str(error)
            return None

    def run(self, case: Any) -> Result:
        result = Result()
        blocks: dict[str, list[float]] = {}
        for name in self._contenders:
            if answer := self._ask(name, "prepare", case, result):
                result.outputs[name], seconds = answer
                blocks[name] = [seconds] if name in self._slow and seconds > _SLOW_SECONDS else []
        in_turns = [name for name, times in blocks.items() if not times]
        deadline = time.perf_counter() + self._budget
        for done in range(self._rounds):
            if done >= _LEAST_ROUNDS and time.perf_counter() > deadline:
                break
            for name in in_turns:
                if name not in result.failures:
                    command = "time" if done else "touch"
                    blocks[name].append(self._ask(name, command, self._block, result))
        result.rounds = {name: blocks[name] for name in blocks if name not in result.failures}
        return result


def in_new_process(function: Callable[..., T], *arguments: Any, method: str = "forkserver") -> T:
    """For work that settles a library's state, or would leave its threads spinning."""
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        return pool.submit(function, *arguments).result()


def side_by_side(calls: Iterable[Callable[[], None]]) -> None:
    """For untimed work that is mostly Python, such as converting models."""
    with ProcessPoolExecutor(2, multiprocessing.get_context("forkserver")) as pool:
        for future in [pool.submit(call) for call in calls]:
            future.result()


def largest_difference(values: Values, reference: Values) -> float:
    return float(np.abs(values.astype(np.float64) - reference).max(initial=0))


def relative_error(values: Values, reference: Values) -> float:
    """The largest difference, as a share of the largest reference value."""
    if np.array_equal(values, reference):
        return 0
    return float(largest_difference(values, reference) / np.abs(reference).max())
