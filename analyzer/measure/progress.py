"""A progress bar that appears only on a terminal, and only once a run has proved long."""

from __future__ import annotations

import itertools
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

from analyzer.progress import is_shown, report_progress, report_timed_progress

_LONG_SECONDS = 2.0


@contextmanager
def progress_bar(steps: int, *, enabled: bool, label: str = "Profiling") -> Iterator[Callable[[], None]]:
    """Gives the function to call after each step. Only that draws: a thread would disturb what is being timed."""
    if enabled and is_shown():  # by the command, on its own line
        done_so_far = itertools.count(1)
        report_timed_progress(label.lower(), 0, steps)
        yield lambda: report_timed_progress(label.lower(), next(done_so_far), steps)
        report_progress("finishing")
        return
    if not (enabled and getattr(sys.stderr, "isatty", bool)()):
        yield lambda: None
        return
    bar = Progress(
        console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
    )
    task = bar.add_task(label, total=steps)
    began, done = time.monotonic(), 0

    def advance() -> None:
        nonlocal done
        done += 1
        if done < steps and (time.monotonic() - began) / done * steps > _LONG_SECONDS:
            bar.start()
        bar.update(task, completed=done, refresh=bar.live.is_started)

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
