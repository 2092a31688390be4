import json
from pathlib import Path

import pytest

from analyzer import AnalysisError
from analyzer.measure import Profile

SAMPLE = Path(__file__).with_name("profile_v1.json")


def test_version_1_opens():
    result = Profile.load(SAMPLE)
    assert result["layer_name_list"] == ["stem", "block.twice", "head"]
    assert result["latency_list"] == [10, 2 * 3, 1]
    assert result["flops_list"] == [3 * 7 * 50, 2 * 3 * 50 * 50, 3 * 50 * 2]
    assert result["input_shape_list"][0] == [[[3, 7]]]
    assert (result.timings.plain_ms, result.timings.roof) == (20, (1e6, 1e6, "float32", ()))


def test_a_file_that_an_editor_saved_again_is_the_same(tmp_path):
    data = json.loads(SAMPLE.read_text())
    data["modules"].reverse()
    text = json.dumps(data, indent=1, sort_keys=True).replace("\n", "\r\n")
    (tmp_path / "p.json").write_bytes(text.encode("utf-8-sig"))
    assert Profile.load(tmp_path / "p.json").timings == Profile.load(SAMPLE).timings


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data.update(version=99), "newer"),
        (lambda data: data.update(data["report"]), "not a flop-analyzer profile"),
        (lambda data: data["modules"].pop(), "each module of the report once"),
        (lambda data: data["modules"].append(data["modules"][1]), "each module of the report once"),
        (lambda data: data["modules"][1].update(name="nose"), r"modules\[1\].name"),
        (lambda data: data["modules"][1].update(own_ms=-1), r"modules\[1\].own_ms"),
        (lambda data: data["modules"][1].update(input_shapes=json.loads("[" * 99 + "]" * 99)), "too deeply"),
        (lambda data: data["modules"][0].update(calls=0), "never called"),
        (lambda data: data["roof"].update(bandwidth=0), "roof.bandwidth must be from 1 to"),
        (lambda data: data["roof"].update(peak_flops=5e-324), "roof.peak_flops"),
        (lambda data: data["modules"][1].update(own_ms=5e-324), r"modules\[1\].own_ms"),
        (lambda data: data["modules"][1].update(own_ms=1e308), r"modules\[1\].own_ms"),
        (lambda data: data.update(plain_ms=float("nan")), "plain_ms"),
        (lambda data: data.update(kept=["nose"]), r"kept\[0\]"),
        (lambda data: data.pop("report"), "report is missing"),
    ],
)
def test_damage_is_refused_with_its_cause(tmp_path, damage, message):
    data = json.loads(SAMPLE.read_text())
    damage(data)
    (tmp_path / "p.json").write_text(json.dumps(data))
    with pytest.raises(AnalysisError, match=message):
        Profile.load(tmp_path / "p.json")
