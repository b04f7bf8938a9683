"""Times contenders against each other, in alternating blocks.

Each contender lives in a process of its own. One that crashes loses only that case, and all but
the one being timed are stopped, so that no library's spinning threads slow another's.
"""

import math
import multiprocessing
import operator
import os
import signal
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Values = NDArray[Any]


@dataclass
class Prepared:
    """One case, ready to run. Only ``run`` is timed."""

    run: Callable[[], Any]
    to_numpy: Callable[[Any], Values] = np.asarray


Contender = Callable[[Any, int], Prepared | None]
"""Takes a case and a thread count, and gives None for a case that it does not cover."""


@dataclass
class Result:
    """One case: each contender's output and seconds a call in each round, or why it has none."""

    outputs: dict[str, Values] = field(default_factory=dict)
    rounds: dict[str, list[float]] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)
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
            if peer in self.rounds
        ]
        return min(ratios, default=math.nan)


def time_block(run: Callable[[], Any], duration: float) -> float:
    """The median of a block's calls. A short call is first repeated to warm caches and threads."""
    times: list[float] = []
    start = now = time.perf_counter()
    while now - start < duration:
        run()
        before, now = now, time.perf_counter()
        times.append(now - before)
    return statistics.median(times[len(times) // 4 :])


def _memory(name: str) -> int:
    """A size from the kernel's account of this process, in bytes."""
    return int(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0]) * 1024


def _first_call(prepared: Prepared) -> tuple[Values, float, int]:
    """Its output, its seconds, and how far it raised the resident memory."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    resident, start = _memory("VmRSS"), time.perf_counter()
    output = prepared.run()
    seconds, peak = time.perf_counter() - start, _memory("VmHWM") - resident
    return prepared.to_numpy(output), seconds, peak


def _serve(pipe: Connection, contender: Contender, threads: int) -> None:
    warnings.simplefilter("ignore")
    prepared = None
    while True:
        command, argument = pipe.recv()
        try:
            if command == "prepare":
                prepared = None  # frees the last case first
                prepared = contender(argument, threads)
                pipe.send(prepared and _first_call(prepared))
            elif prepared:
                pipe.send(time_block(prepared.run, argument))
        except Exception as error:  # a peer's failure is a result
            pipe.send(RuntimeError(f"{type(error).__name__}: {error}".splitlines()[0]))


class _Worker:
    def __init__(self, contender: Contender, threads: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end, contender, threads))
        self.process.start()
        far_end.close()

    def ask(self, command: str, argument: Any) -> Any:
        assert self.process.pid is not None
        try:
            os.kill(self.process.pid, signal.SIGCONT)
            self.pipe.send((command, argument))
            answer = self.pipe.recv()
        except (EOFError, ConnectionError, ProcessLookupError):
            self.process.join()
            raise RuntimeError(f"crashed with status {self.process.exitcode}") from None
        os.kill(self.process.pid, signal.SIGSTOP)
        if isinstance(answer, RuntimeError):
            raise answer
        return answer


class Race:
    """A set of contenders at one thread count. Use it as a context manager.

    One that uses up ``seconds_a_case`` gets fewer rounds, and a very slow one just its first call.
    """

    def __init__(
        self,
        contenders: Mapping[str, Contender],
        threads: int,
        rounds: int = 15,
        block: float = 0.012,
        seconds_a_case: float = 3,
    ) -> None:
        self._contenders, self._threads = contenders, threads
        self._rounds, self._block, self._budget = rounds, block, seconds_a_case
        self._workers = {
            name: _Worker(contender, threads) for name, contender in contenders.items()
        }

    def __enter__(self) -> "Race":
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers.values():
            worker.process.kill()
            worker.process.join()

    def _ask(self, name: str, command: str, argument: Any, result: Result) -> Any:
        try:
            return self._workers[name].ask(command, argument)
        except RuntimeError as error:
            result.failures[name] = str(error)
            if not self._workers[name].process.is_alive():
                self._workers[name] = _Worker(self._contenders[name], self._threads)
            return None

    def run(self, case: Any) -> Result:
        result = Result()
        blocks: dict[str, list[float]] = {}
        for name in self._workers:
            if answer := self._ask(name, "prepare", case, result):
                result.outputs[name], seconds, result.peak_bytes[name] = answer
                blocks[name] = [seconds] if seconds > self._budget else []
        for _ in range(self._rounds):
            for name, times in blocks.items():
                if name not in result.failures and sum(times) < self._budget:
                    times.append(self._ask(name, "time", self._block, result))
        result.rounds = {name: blocks[name] for name in blocks if name not in result.failures}
        for name, reason in result.failures.items():
            print(f"<!-- {name} failed on {case}: {reason} -->")
        return result


def relative_error(values: Values, reference: Values) -> float:
    """The largest difference, as a share of the largest reference value."""
    difference = np.abs(values.astype(np.float64) - reference).max()
    return float(difference / np.abs(reference).max())


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def three_digits(value: float) -> str:
    if math.isnan(value):
        return "-"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}"


def summarise(title: str, ratios: Sequence[float]) -> None:
    known = [ratio for ratio in ratios if not math.isnan(ratio)]
    if known:
        print(
            f"\n{title}: geometric mean {statistics.geometric_mean(known):.2f}x, "
            f"from {min(known):.2f}x to {max(known):.2f}x over {len(known)} cases."
        )
