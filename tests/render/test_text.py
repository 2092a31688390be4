import builtins
import subprocess
import sys
from pathlib import Path

import pytest
from rich import box
from rich.table import Table

from analyzer.render.text import printable, to_string


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("layer 1/卷积\u00a0é", "layer 1/卷积\u00a0é"),
        ("a\x1b[2Jb", r"a\x1b[2Jb"),
        ("a\r\n\tb", r"a\r\n\tb"),
        ("\x9b\x7f\x00", r"\x9b\x7f\x00"),
        ("a\u202eb\u2028", r"a\u202eb\u2028"),
        ("\udc80", r"\udc80"),
        ("a\u200db", "a\u200db"),
    ],
)
def test_printable(text, shown):
    assert printable(text) == shown


@pytest.mark.parametrize(
    "environment",
    [{}, {"COLUMNS": "10", "LINES": "2"}, {"FORCE_COLOR": "1", "TTY_COMPATIBLE": "1"}, {"TERM": "dumb"}],
)
def test_string_ignores_the_environment(environment, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(builtins, "get_ipython", type("ZMQInteractiveShell", (), {}), raising=False)
    monkeypatch.setattr("rich.console.detect_legacy_windows", lambda: True)
    name = "[bold]x :smile: " + "y" * 300
    table = Table("h", box=box.ROUNDED)
    table.add_row(name, style="red")
    rule = "─" * (len(name) + 2)
    assert to_string(table) == f"╭{rule}╮\n│ {'h':{len(name)}} │\n├{rule}┤\n│ {name} │\n╰{rule}╯\n"


def test_width_wraps():
    assert to_string("ab cd", width=2).split() == ["ab", "cd"]
    assert to_string("ab cd", width=2).count("\n") == 2


def test_loading_and_drawing_leave_a_seeded_script_its_numbers():
    code = """
import random
before = random.getstate()
from analyzer.render.text import to_string
to_string("x")
assert random.getstate() == before
"""
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)
