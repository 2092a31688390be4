"""The files in samples/ are never rewritten: each must open in every later release."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from analyzer.errors import AnalysisError
from analyzer.files.report_json import decode, encode
from analyzer.render.table import View
from analyzer.report import FORMATS, Report
from handles import TensorSpec
from tests.render.samples import awkward, module, report_of, stack

SAMPLE = Path(__file__).with_name("samples") / "report-v1.json"
RAGGED = (TensorSpec((2, 3), "int64", stored=0), TensorSpec((2, 5), stored=8, parts=((3,), (5,))), TensorSpec(()))


def test_version_1_opens():
    report = Report.load(SAMPLE)
    assert report.by_phase() == {"forward": 10_000, "backward": 20_000, "recompute": 1_000}
    assert (report.params, report.trainable_params, report.total("flops", module="layers.2")) == (2_100, 2_030, 12_300)
    assert (report.unknown_ops, report.uncalled_modules) == ({"mylib::scan": 2}, {"spare"})
    assert (report.memory.peak, report.memory.peak_module, report.inputs) == (10_472, "head", RAGGED)
    assert report.notes == ("count depends on the data",)


def test_what_is_written_today_is_version_1():
    assert encode(Report.load(SAMPLE)) == json.loads(SAMPLE.read_text())


@pytest.mark.parametrize(
    "report",
    [stack(train=True), awkward(), report_of(module("", macs=2**90 + 1)), replace(stack(), inputs=RAGGED)],
    ids=["training", "awkward", "huge", "ragged"],
)
def test_a_saved_report_loads_equal(report, tmp_path):
    report.save(tmp_path / "a.json")
    loaded = Report.load(tmp_path / "a.json")
    assert loaded == report and hash(loaded) == hash(report)


def test_fields_that_a_later_release_adds_are_ignored():
    data = encode(stack())
    data["comment"] = data["modules"][0]["colour"] = "blue"
    assert decode(data) == decode(encode(stack()))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data["operators"].pop(0), "totals.macs is 10000, but the rows add up to 9000"),
        (lambda data: data["modules"].clear(), "modules is empty"),
        (lambda data: data["modules"].pop(0), r"modules\[0\] must be the root"),
        (lambda data: data["modules"].pop(2), r"modules\[2\].parent must be the name of a listed module"),
        (lambda data: data["modules"].append(data["modules"].pop(4)), r"modules\[17\] is out of order"),
        (lambda data: data["modules"][2].update(name="stem"), r"modules\[2\].name must be unique"),
        (lambda data: data["modules"][1].update(trainable_params=71), "at most params"),
        (lambda data: data["operators"][0].update(phase="sideways"), "phase must be one of forward"),
        (lambda data: data["operators"][0].update(calls=True), r"operators\[0\].calls must be a whole number"),
        (lambda data: data["memory"].update(peak_module="gone"), "memory.peak_module must be the name"),
    ],
)
def test_damage_is_named(damage, cause):
    data = encode(stack())
    damage(data)
    with pytest.raises(AnalysisError, match=cause):
        decode(data)


def places(value):
    if isinstance(value, (dict, list)):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def test_any_value_anywhere_gives_a_working_report_or_a_clear_error():
    small = report_of(module(""), module("a", macs=2, backward=4), notes=["n"], unknown=[("a", "x::y", 1)])
    data, outcomes = encode(replace(small, inputs=RAGGED)), set()
    for owner, key in places(data):
        original = owner[key]
        for owner[key] in (None, True, -1, 0, 0.5, 2**127, "", "a", [], [[]], {}):
            try:
                counts = decode(data)
            except AnalysisError:
                outcomes.add("refused")
                continue
            outcomes.add("read")
            assert decode(encode(counts)) == counts
            assert all(FORMATS[extension](counts, View(memory=True)) for extension in (".csv", ".md", ".tex"))
        owner[key] = original
    assert outcomes == {"read", "refused"}
