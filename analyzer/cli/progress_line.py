"""One line on a terminal that says what the command is doing, once that has taken a while."""

from __future__ import annotations

import _thread
import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

from analyzer import progress
from analyzer.cli.terminal import PROGRAM

_QUIET_SECONDS = 1.0  # before the first drawing; loading torch's libraries can hold that up by another second
_DRAW_SECONDS = 0.2
_SPINNER = "|/-\\"


@contextmanager
def showing_progress() -> Iterator[None]:
    """Show what is reported to ``analyzer.progress`` inside the block, if standard error is a terminal."""
    if not _is_terminal(sys.stderr) or os.environ.get("TERM") == "dumb":
        yield
        return
    line, logger = _Line(sys.stderr), progress.logger
    level, propagates = logger.level, logger.propagate
    try:
        logger.setLevel(logging.DEBUG)
        logger.propagate = False  # a user's file may have set up logging for itself
        logger.addHandler(line)
        line.start()
        with redirect_stdout(_Stream(sys.stdout, line)), redirect_stderr(_Stream(sys.stderr, line)):  # type: ignore[type-var]
            yield
    finally:
        line.stop()
        logger.removeHandler(line)
        logger.setLevel(level)
        logger.propagate = propagates


class _Line(logging.Handler):
    """It is drawn with carriage returns and ASCII alone, which every console has, and hides no cursor."""

    def __init__(self, terminal: TextIO) -> None:
        super().__init__()
        self._terminal = terminal
        self._began = time.monotonic()
        self._doing = "starting"
        self._width = 0  # of what is on the screen
        self._timed = self._stopped = False
        self._line_is_open = False  # other text has no end yet, and would be drawn over
        self._screen = _thread.RLock()  # type: ignore[attr-defined]
        self._wake = _thread.allocate_lock()  # released to wake the drawing thread

    def start(self) -> None:
        """Only a thread can draw during an import. The tracer restores less of the process while ``threading`` counts
        other threads, since those may be the user's; it does not count one that is started so."""
        self._wake.acquire()
        _thread.start_new_thread(self._keep_drawing, ())

    def stop(self) -> None:
        self._stopped = True
        with self._screen:
            self._erase()
            self._wake_thread()

    def emit(self, record: logging.LogRecord) -> None:
        with self._screen:
            self._doing, was_timed, self._timed = record.getMessage(), self._timed, getattr(record, "timed", False)
            if self._timed:
                self._draw()
            elif was_timed:
                self._wake_thread()

    def write_beside(self, stream: TextIO, text: str) -> int:
        """Other text takes the line's place, and the line comes back below it."""
        with self._screen:
            self._erase()
            written = stream.write(text)
            if text:
                self._line_is_open = not text.endswith("\n")
            return written

    def _keep_drawing(self) -> None:
        while not self._stopped:
            self._wake.acquire(timeout=-1 if self._timed else _DRAW_SECONDS)
            with self._screen:
                if not self._timed:
                    self._draw()

    def _wake_thread(self) -> None:
        if self._wake.locked():
            self._wake.release()

    def _draw(self) -> None:
        seconds = time.monotonic() - self._began
        is_early = seconds < _QUIET_SECONDS and not self._timed  # timed work may be long, and allows no drawing
        if self._stopped or self._line_is_open or is_early or _in_background(self._terminal):
            return
        spinner = _SPINNER[int(seconds / _DRAW_SECONDS) % len(_SPINNER)]
        doing = "".join(letter if " " <= letter <= "~" else "?" for letter in self._doing)
        room = _columns(self._terminal) - 1  # a full row would wrap, and could not be erased
        text = f"{spinner} {PROGRAM}, {seconds:.0f} s: {doing}".ljust(self._width)[:room]
        self._width = len(text)
        self._put(text)

    def _erase(self) -> None:
        if self._width:
            self._put(" " * min(self._width, _columns(self._terminal) - 1))
            self._width = 0

    def _put(self, text: str) -> None:
        """The cursor is left at the start, so that what C code prints overwrites the line rather than follows it."""
        with suppress(OSError, ValueError):  # the terminal is gone
            self._terminal.write(f"\r{text}\r")
            self._terminal.flush()


class _Stream:
    """Standard output or error, which erases the line before anything is written."""

    def __init__(self, stream: TextIO, line: _Line) -> None:
        self._stream, self._line = stream, line

    def write(self, text: str) -> int:
        return self._line.write_beside(self._stream, text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _is_terminal(stream: Any) -> bool:
    return stream is not None and stream.isatty()


def _columns(terminal: TextIO) -> int:
    try:
        return os.get_terminal_size(terminal.fileno()).columns or 80
    except (OSError, ValueError):
        return 80


def _in_background(terminal: TextIO) -> bool:
    """A job that was started with & must not draw over the shell's prompt. Windows has no such jobs."""
    try:
        return os.tcgetpgrp(terminal.fileno()) != os.getpgrp()
    except (AttributeError, OSError, ValueError):
        return False
