import json
import subprocess
import sys
from pathlib import Path

import pytest

from analyzer.estimates import as_gpu
from analyzer.predict.catalog import GPUS


def test_it_lists_every_gpu_and_how_to_describe_another(cli):
    status, out, _ = cli("gpus")
    rows = {line.split()[0]: line.split()[1:] for line in out.splitlines() if line}
    assert status == 0 and rows.keys() >= GPUS.keys()
    assert rows["h100"] == ["79.2", "GiB", "9.0", "989.4", "3350", "450"]
    assert rows["t4"][-1] == "-"
    assert '{"name": "my card", "memory": "24GiB"}' in out


def test_it_shows_what_a_file_means(cli):
    Path("card.json").write_text(json.dumps({"name": "mine\x1b[31m", "like": "rtx3090", "memory": "24GB"}))
    rows = [line.split() for line in cli("gpus card.json").out.splitlines()]
    assert rows[:3] == [["name", r"mine\x1b[31m"], ["memory", f"{24e9 / 2**30:.2f}", "GiB"], ["capability", "8.6"]]
    assert ["bandwidth", "936", "GB/s"] in rows


def test_it_shows_the_measured_figures(cli):
    cli.write("card.json", {"name": "x", "memory": "1GiB", "watts": 350, "efficiency": {"tensor": 0.7}, "launch_us": 6})
    assert [" ".join(line.split()) for line in cli("gpus card.json").out.splitlines()[-5:]] == [
        "watts 350 W",
        "efficiency, tensor 70%",
        "efficiency, float32 -",
        "efficiency, memory -",
        "launch_us 6 us",
    ]


def test_it_writes_a_file_to_edit(cli):
    assert cli("gpus 'NVIDIA GeForce RTX 4090' -o card.json").status == 0
    assert as_gpu("card.json") == GPUS["rtx4090"]


@pytest.mark.parametrize(
    ("line", "message"),
    [("gpus h1000", "did you mean 'h100'"), ("gpus -o card.json", "name the GPU"), ("gpus t4 -o t4.csv", "use .json")],
)
def test_bad_input(cli, line, message):
    status, out, err = cli(line)
    assert (status, out) == (2, "") and message in err


def test_it_does_not_import_torch():
    code = "import sys; from analyzer.cli import main; assert main(['gpus']) == 0 and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True, capture_output=True)
