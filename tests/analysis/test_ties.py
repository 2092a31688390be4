"""Which weights a report marks as counted in another module."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

from analyzer import AnalysisError, Report, analyze
from analyzer.files.report_json import decode, encode
from tests.nets import TRACERS

SAMPLES = Path(__file__).parents[1] / "files" / "samples"


def tied_pair():
    model = nn.Sequential(nn.Linear(5, 5), nn.ReLU(), nn.Linear(5, 5))
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tied_weight_names_the_module_that_counts_it(tracer):
    report = analyze(tied_pair(), torch.ones(3, 5), tracer=tracer)
    assert report._ties == (("2", "0", 5 * 5),)
    assert report.total("params", module="2") == 5
    assert "2 shares 25 parameters with 0." in report.table(width=None)


def test_a_module_that_two_parents_hold_is_a_tie_of_the_second():
    block, relu = nn.Sequential(nn.Linear(5, 5)), nn.ReLU()
    model = nn.Sequential(nn.Sequential(block, block, relu), nn.Sequential(block, relu))
    assert analyze(model, torch.ones(3, 5))._ties == (("1", "0.0", 5 * 5 + 5),)


def test_a_second_name_within_one_module_is_no_tie():
    model = nn.Sequential(nn.Linear(5, 5))
    model[0].alias = model[0].weight
    assert analyze(model, torch.ones(3, 5))._ties == ()


def test_ties_are_saved_and_pickled(tmp_path):
    report = analyze(tied_pair(), torch.ones(3, 5))
    report.save(tmp_path / "a.json")
    assert Report.load(tmp_path / "a.json")._ties == pickle.loads(pickle.dumps(report))._ties == (("2", "0", 25),)
    data = encode(report)
    data["tied"][0]["counted_in"] = "gone"
    with pytest.raises(AnalysisError, match=r"tied\[0\].counted_in must be the name of a listed module"):
        decode(data)


def test_stored_ties_open_and_are_written_the_same():
    stored = SAMPLES / "report-v1-tied.json"
    for report in (Report.load(stored), pickle.loads(stored.with_suffix(".pickle").read_bytes())):
        assert (report._ties, report.params) == ((("2", "0", 5 * 5),), 5 * 5 + 5 + 5)
        assert encode(report) == json.loads(stored.read_text())


def test_a_report_from_before_ties_has_none_and_makes_its_page(tmp_path):
    stored = SAMPLES / "report-v1.json"
    for report in (Report.load(stored), pickle.loads(stored.with_suffix(".pickle").read_bytes())):
        report.save(tmp_path / "a.html")
        assert 'id="ties"' not in (tmp_path / "a.html").read_text(encoding="utf-8") and "tied" not in encode(report)
