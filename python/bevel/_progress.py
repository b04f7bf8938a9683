"""A progress bar on standard error."""

import sys
import time

_WIDTH = 30
_QUIET_SECONDS = 1.0


class ProgressBar:
    """One line that changes on a terminal, and a line for each tenth in a log.

    Unless it is ``asked`` for, it shows only on a terminal, and only once the work takes long.
    """

    def __init__(self, title: str, asked: bool) -> None:
        self._title = title
        self._is_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._is_shown = sys.stderr is not None and (asked or self._is_terminal)
        self._start = time.monotonic() + (0 if asked else _QUIET_SECONDS)
        self._last = ""

    def count(self, done: int, things: str) -> None:
        """For a stage whose length is not known."""
        if self._is_terminal:
            self._show(f"{done} {things}")

    def __call__(self, done: int, total: int) -> None:
        percent = 100 * done // total if self._is_terminal else 10 * done // total * 10
        self._show(f"[{'#' * (_WIDTH * percent // 100):{_WIDTH}}] {percent}%")

    def close(self) -> None:
        if self._last and self._is_terminal:
            print(file=sys.stderr)

    def _show(self, line: str) -> None:
        if self._is_shown and line != self._last and time.monotonic() >= self._start:
            self._last = line
            start, end = ("\r", "") if self._is_terminal else ("", "\n")
            print(f"{start}{self._title}: {line}", end=end, file=sys.stderr, flush=True)
