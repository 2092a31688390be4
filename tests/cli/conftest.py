import json
import shlex
import sys
import textwrap
from typing import NamedTuple

import pytest

from analyzer import Report
from analyzer.cli import main

MODELS = """
    import torch
    from torch import nn

    def mlp():
        return nn.Sequential(nn.Linear(7, 5), nn.ReLU(), nn.Linear(5, 3))

    def wider():
        return nn.Sequential(nn.Linear(7, 6), nn.ReLU(), nn.Linear(6, 3), nn.Linear(3, 2))

    def conv():
        return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4))

    def attention():
        return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    class Mystery(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 4)

        def forward(self, x):
            return torch.ops.cli_test.mystery(self.fc(x))

    def mystery():
        if not hasattr(torch.ops.cli_test, "mystery"):
            torch.library.define("cli_test::mystery", "(Tensor x) -> Tensor")
            torch.library.impl("cli_test::mystery", ("cpu", "meta"), lambda x: torch.empty_like(x))
        return nn.Sequential(Mystery())
"""


class Result(NamedTuple):
    status: int
    out: str
    err: str


class Command:
    """The command, in this process, in a folder of its own that has models.py."""

    def __init__(self, folder, capsys):
        self.folder, self._capsys = folder, capsys
        self.write("models.py", MODELS)

    def __call__(self, line):
        self._capsys.readouterr()
        return Result(main(shlex.split(line)), *self._capsys.readouterr())

    def report(self, line):
        self.last = self(f"{line} -o last.json")
        assert self.last.status == 0, self.last.err
        return Report.load("last.json")

    def error(self, line):
        """Bad input gets one line and status 2."""
        status, out, err = self(line)
        lines = [line for line in err.splitlines() if not line.startswith("flop-analyzer: note:")]
        assert (status, out, len(lines)) == (2, "", 1), err
        assert lines[0].startswith("flop-analyzer: error: ") and "--debug" not in err
        return lines[0]

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(text) if isinstance(text, dict) else textwrap.dedent(text), encoding="utf-8")


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.delenv("FLOP_ANALYZER_UPDATE", raising=False)
    return Command(tmp_path, capsys)
