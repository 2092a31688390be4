"""A baseline from the release before balanced routing still passes."""

import json
from dataclasses import replace

from analyzer import Report
from analyzer.cli import main
from analyzer.files.report_json import encode

MODEL = """
import torch
from torch import nn

class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(7, 4), nn.ModuleList(nn.Linear(7, 5) for _ in range(4))

    def forward(self, x):
        chosen = self.router(x).topk(2).indices
        return [expert(x[(chosen == at).any(-1)]) for at, expert in enumerate(self.experts)]

def build():
    return Routed(), (torch.ones(12, 7),)
"""


def test_experts_that_real_weights_routed(tmp_path):
    (tmp_path / "routed.py").write_text(MODEL)
    model, baseline = f"{tmp_path / 'routed.py'}:build", tmp_path / "baseline.json"
    assert main([model, "--real-weights", "-o", str(baseline)]) == 0
    report = Report.load(baseline)
    assert sorted(report.total(module=f"experts.{at}") for at in range(4)) == [0, 0, 12 * 7 * 5, 12 * 7 * 5]
    baseline.write_text(json.dumps(encode(replace(report, _active_params=None))))
    assert main(["check", model, "--baseline", str(baseline)]) == 0
