"""--compile, --tf32 and --channels-last are what the same choices are in Python."""

import pytest
import torch

from analyzer.estimates import Estimate
from analyzer.trace.devices.tf32 import allows_tf32

SPY = """
    import sys
    import torch

    class Spy(torch.nn.Conv2d):
        def forward(self, x):
            last = [t.is_contiguous(memory_format=torch.channels_last) for t in (self.weight, x)]
            print("channels last:", *last, file=sys.stderr)
            return super().forward(x)

    def spy():
        return Spy(3, 4, 3)
"""


def predict(cli, line):
    cli.last = cli(f"estimate {line} -o last.json")
    assert cli.last.status == 0, cli.last.err
    return Estimate.load("last.json")


def test_compile(cli):
    assert [predict(cli, f"models.py:mlp --gpu l4 {option}").compiled for option in ("", "--compile")] == [False, True]
    assert "compiled with torch.compile" in cli.last.out
    assert cli("check models.py:mlp --gpu l4 --compile").status == 0
    assert "--compile needs --gpu" in cli.error("check models.py:mlp --macs 1G --compile")


def test_tf32_is_allowed_for_the_estimate_alone(cli):
    found = [predict(cli, f"models.py:mlp --gpu a100-80gb {option}") for option in ("--tf32", "")]
    assert [each.time.peak_dtype for each in found] == ["tf32", "float32"]
    assert ["TF32 is allowed" in each.table() for each in found] == [True, False]
    cli.error("estimate models.py:mlp --gpu a100-80gb --tf32 --input 1x9")
    assert not allows_tf32("matmul") and torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize(
    ("options", "last"), [("", False), ("--channels-last", True), ("--channels-last --train", True)]
)
def test_channels_last_reaches_the_weights_and_the_input(cli, options, last):
    cli.write("spy.py", SPY)
    found = predict(cli, f"spy.py:spy --gpu l4 --resolution 8 {options}")
    assert f"channels last: {last} {last}" in cli.last.err
    assert ("channels-last layout" in found.table()) == last


def test_channels_last_is_refused_where_it_changes_nothing(cli):
    assert "no 4-d weight or input" in cli.error("estimate models.py:mlp --gpu l4 --channels-last")
