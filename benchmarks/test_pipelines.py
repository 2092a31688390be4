"""Pipelines at full size, from the command."""

import time

import pytest

from analyzer import Report
from analyzer.cli import main
from analyzer.trace.dispatch import one_pass
from benchmarks.pipelines import PIPELINES, write

pytest.importorskip("diffusers")


def report_of(folder, *options):
    assert main([str(folder), *options, "--strict", "-o", str(folder / "report.json")]) == 0
    return Report.load(folder / "report.json")


@pytest.mark.timing
@pytest.mark.parametrize("name", PIPELINES)
def test_no_operator_is_unknown(tmp_path, name):
    assert report_of(write(tmp_path, name), "--steps", "3", "--dtype", "bf16").macs > 0


@pytest.mark.timing
@pytest.mark.parametrize("name", ["sdxl", "flux"])
def test_steps_are_cheap_and_exact(tmp_path, monkeypatch, capsys, name):
    folder = write(tmp_path, name)

    def timed(steps):
        start = time.process_time()
        return report_of(folder, "--steps", str(steps)), time.process_time() - start

    timed(1)  # the imports
    (_, one), (_, thirty), (replayed, fifty) = map(timed, (1, 30, 50))
    monkeypatch.setattr(one_pass, "replay_repeated_calls", lambda *args: None)
    traced, whole = timed(50)
    with capsys.disabled():
        print(
            f"\n{name}: 1, 30 and 50 steps take {one:.1f}, {thirty:.1f} and {fifty:.1f} s; all 50 traced, {whole:.1f} s"
        )
    assert (replayed.by_module(), replayed.memory) == (traced.by_module(), traced.memory)
    assert fifty < whole / 2
