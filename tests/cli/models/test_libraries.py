"""Models of other libraries, named with no code of the user's."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from analyzer import Report
from benchmarks.oracle import reference_macs
from tests.nets import torchscript

# In a process of its own, since importing ultralytics patches torch.
YOLO = """
import sys, torch
from analyzer.cli import main
from benchmarks.oracle import reference_macs
from ultralytics import YOLO

YOLO.train = lambda self, trainer=None, **settings: sys.exit("a job was started")
image = ["--input", "1x3x640x640"]
assert main(["ultralytics:YOLO", "--arg", "model=yolov8n.yaml", *image, "--strict", "-o", "class.json"]) == 0
assert main(["yolo.py:build", *image, "-o", "factory.json"]) == 0
assert main(["yolo.py:build", "--resolution", "64", "--batch", "2", "--train", "-o", "train.json"]) == 0
print(reference_macs(YOLO("yolov8n.yaml").model.eval(), (torch.rand(1, 3, 640, 640),), {}))
"""


@pytest.mark.skipif(not find_spec("ultralytics"), reason="ultralytics is not installed")
def test_yolov8n(cli):
    cli.write("yolo.py", "from ultralytics import YOLO\nbuild = lambda: YOLO('yolov8n.yaml')")
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[3])]))
    env = os.environ | {"YOLO_OFFLINE": "1", "YOLO_CONFIG_DIR": str(cli.folder), "PYTHONPATH": path}
    done = subprocess.run([sys.executable, "-c", YOLO], env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    for name in ("class.json", "factory.json"):
        report = Report.load(name)
        # yolov8.yaml gives the parameters, and ultralytics' table of models gives 8.7 GFLOPs at two to a MAC.
        assert (report.params, round(2 * report.macs / 1e9, 1), report.mode) == (3_157_200, 8.7, "eval")
        assert report.macs == int(done.stdout.split()[-1])
        assert any("network inside its YOLO" in note for note in report.notes)
    assert Report.load("train.json").total(phase="backward")
    assert not (cli.folder / "runs").exists()


@pytest.mark.filterwarnings("ignore")
def test_a_monai_network_by_its_class(cli):
    torchscript("interface")  # MONAI does not import without it
    nets = pytest.importorskip("monai.networks.nets")
    options = "--arg spatial_dims=3 --arg in_channels=1 --arg out_channels=2 --arg channels=4,8,16 --arg strides=[2,2]"
    report = cli.report(f"monai.networks.nets:UNet {options} --arg act=relu --input 1x1x16x24x32 --strict")
    model = nets.UNet(3, 1, 2, (4, 8, 16), (2, 2), act="relu").eval()
    half, quarter = 8 * 12 * 16, 4 * 6 * 8
    macs = 27 * (half * (1 * 4 + 8 * 2) + quarter * (4 * 8 + 8 * 16 + 24 * 4))
    assert report.macs == macs == reference_macs(model, (torch.ones(1, 1, 16, 24, 32),), {})
    assert report.params == sum(weight.numel() for weight in model.parameters())
