"""Try an installed copy that has no extras. scripts/test-install runs this in a scratch directory."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import torch

import analyzer
import handles


def command(*arguments):
    return subprocess.run([Path(sys.executable).with_name("flop-analyzer"), *arguments], capture_output=True, text=True)


assert importlib.util.find_spec("torchvision") is None
for package in (analyzer, handles):
    assert Path(package.__file__).is_relative_to(sys.prefix)
    assert Path(package.__file__).with_name("py.typed").exists()
assert all(getattr(analyzer, name) for name in analyzer.__all__)

model, x = torch.nn.Sequential(torch.nn.Linear(7, 5)), torch.ones(3, 7)
report = analyzer.analyze(model, x, backward=True)
assert report.by_phase() == {"forward": 3 * 7 * 5, "backward": 3 * 7 * 5}
assert analyzer.FlopAnalyzer(model, x).total() == 3 * 7 * 5
report.save("page.html")
assert all(part in Path("page.html").read_text(encoding="utf-8") for part in ("addEventListener", "color-scheme"))

Path("net.py").write_text("import torch\ndef build():\n    return torch.nn.Linear(7, 5)\n")
done = command("net.py:build", "--input", "3x7")
assert done.returncode == 0 and str(3 * 7 * 5) in done.stdout and not done.stderr, done
done = command("resnet50")
assert done.returncode != 0 and "vision" in done.stderr and len(done.stderr.splitlines()) == 1, done
