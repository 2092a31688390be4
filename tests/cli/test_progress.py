"""The progress line, on a real terminal."""

import io
import os
import select
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from analyzer.cli import main, progress_line
from analyzer.cli.progress_line import showing_progress
from analyzer.cli.terminal import tell
from analyzer.progress import logger, progress_stage, report_progress, report_timed_progress

pty, termios = pytest.importorskip("pty"), pytest.importorskip("termios")


class Terminal:
    def __init__(self):
        self.reader, self.writer = pty.openpty()
        self.received = ""

    def read(self, until=None, seconds=60):
        """All that has come, once it has ``until``."""
        deadline = time.monotonic() + seconds
        while select.select([self.reader], [], [], 0.05)[0] or (until and until not in self.received):
            assert time.monotonic() < deadline, self.received
            if select.select([self.reader], [], [], 0)[0]:
                self.received += os.read(self.reader, 1 << 16).decode()
            if until and until in self.received:
                break
        return self.received

    def screen(self):
        """The rows that are left to see. A carriage return goes back, and later text overwrites."""
        rows = []
        for line in self.read().split("\n"):
            row = ""
            for part in line.split("\r"):
                row = part + row[len(part) :]
            rows.append(row.rstrip())
        return rows


@pytest.fixture
def terminal(monkeypatch):
    terminal = Terminal()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress_line, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(progress_line, "_DRAW_SECONDS", 0.01)
    with open(terminal.writer, "w", buffering=1) as stream:

        def attach(*names):  # pytest puts its own streams back between a fixture and its test
            for name in names:
                monkeypatch.setattr(sys, name, stream)

        terminal.attach = attach
        yield terminal
    os.close(terminal.reader)


def test_the_line_gives_way_to_other_text_and_leaves_nothing(terminal):
    terminal.attach("stdout", "stderr")
    threads, streams = threading.active_count(), (sys.stdout, sys.stderr)
    with showing_progress():
        with progress_stage("point", 2, 8):
            report_progress("generating", 12, 4096)
            terminal.read("point 2 of 8: generating 12 of 4,096")
        tell("note: a")
        print("half", end="", flush=True)
        time.sleep(0.05)
        print(" a row")
        report_progress("tracing\x1b[2J")
        terminal.read("tracing?[2J")
        assert threading.active_count() == threads  # or the tracer would restore less
    assert terminal.screen() == ["flop-analyzer: note: a", "half a row", ""]
    assert (sys.stdout, sys.stderr) == streams and not logger.handlers


def test_the_line_fits_the_terminal(terminal):
    terminal.attach("stderr")
    if not hasattr(termios, "tcsetwinsize"):
        pytest.skip("needs Python 3.11")
    termios.tcsetwinsize(terminal.writer, (24, 30))
    with showing_progress():
        report_progress("x" * 100)
        terminal.read("xx")
    assert max(map(len, terminal.read().split("\r"))) == 29


def test_nothing_is_drawn_during_timed_work(terminal):
    terminal.attach("stderr")
    with showing_progress():
        report_timed_progress("profiling", 3, 25)
        before = terminal.read("profiling 3 of 25") and terminal.read()
        time.sleep(0.1)
        assert terminal.read() == before
        report_progress("finishing")
        terminal.read("finishing")


@pytest.mark.parametrize("case", ["short", "dumb", "redirected"])
def test_nothing_is_drawn(terminal, monkeypatch, case):
    terminal.attach("stdout", "stderr")
    file = io.StringIO()
    if case == "short":
        monkeypatch.setattr(progress_line, "_QUIET_SECONDS", 60)
    elif case == "dumb":
        monkeypatch.setenv("TERM", "dumb")
    else:
        monkeypatch.setattr(sys, "stderr", file)
    with showing_progress():
        report_progress("tracing")
        time.sleep(0.05)
    assert terminal.read() == file.getvalue() == ""


def test_profile_counts_its_rounds_on_that_line(cli, terminal):
    terminal.attach("stderr")
    assert main("profile models.py:mlp --repeats 2 --warmup 0 --peak-flops 1T --bandwidth 1T".split()) == 0
    assert "profiling 4 of 5" in terminal.read() and "\x1b" not in terminal.received
    assert terminal.screen() == [""]


def test_ctrl_c_takes_the_line_away(tmp_path, terminal):
    (tmp_path / "slow.py").write_text("import time\ndef build():\n    time.sleep(60)\n")
    command = [sys.executable, "-m", "analyzer", f"{tmp_path / 'slow.py'}:build"]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  (a background job ignores it)
    streams = {"stdout": subprocess.PIPE, "stderr": terminal.writer}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], preexec_fn=restore, **streams) as process:
        try:
            terminal.read("building the model")
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.stdout.read(), process.wait()) == (b"", 130)
    assert terminal.screen() == ["flop-analyzer: interrupted", ""]
