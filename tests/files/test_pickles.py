"""Results that were pickled with an earlier release still open."""

import pickle
from pathlib import Path

SAMPLES = Path(__file__).with_name("samples")


def load(name):
    return pickle.loads((SAMPLES / name).read_bytes())


def test_a_report():
    report = load("report-v1.pickle")
    assert report.by_phase() == {"forward": 3 * (7 * 5 + 5 * 2), "backward": 3 * (7 * 5 + 2 * 5 * 2)}
    assert (report.params, report.memory.optimizer) == (40 + 12, 2 * 4 * (40 + 12))
    assert "depends on the data" in report.table()
    assert pickle.loads(pickle.dumps(report)) == report


def test_a_profile():
    result = load("profile-v1.pickle")
    assert (result.report.macs, result["layer_name_list"]) == (3 * (7 * 5 + 5 * 2), ["0", "2"])
    assert "Linear" in result.table()
