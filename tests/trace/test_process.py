"""What torch does once in a process is no part of a count."""

import subprocess
import sys
from pathlib import Path

FIRST_ANALYSIS = """
import importlib
import torch
from analyzer import analyze

class Late(torch.nn.Linear):
    def forward(self, x):
        importlib.import_module("torch._dynamo")  # as vmap does
        return super().forward(x)

report = analyze(Late(7, 5, bias=False), torch.ones(3, 7))
print(report.macs, report.flops)
"""


def test_loading_the_compiler_inside_forward_is_not_counted():
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", FIRST_ANALYSIS], cwd=root, capture_output=True, text=True, check=True)
    assert done.stdout.split() == [str(3 * 7 * 5), str(2 * 3 * 7 * 5)]
