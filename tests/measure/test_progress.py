import io
import itertools
import sys
import threading
from types import SimpleNamespace

import pytest

from analyzer.measure import progress


@pytest.mark.parametrize(
    ("terminal", "enabled", "step_seconds", "shown"),
    [(True, True, 1, True), (False, True, 1, False), (True, False, 1, False), (True, True, 0.01, False)],
)
def test_a_bar_needs_a_terminal_and_a_long_run(monkeypatch, terminal, enabled, step_seconds, shown):
    stream = type("Stream", (io.StringIO,), {"isatty": lambda self: terminal})()
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=itertools.count(0, step_seconds).__next__))
    monkeypatch.setenv("TERM", "xterm")
    threads = threading.active_count()
    with progress.progress_bar(5, enabled=enabled) as advance:
        for _ in range(5):
            advance()
            assert threading.active_count() == threads
    assert "60%" in stream.getvalue() if shown else stream.getvalue() == ""
