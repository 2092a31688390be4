"""Effective MACs, active parameters, the cache and the stages of generation, in every rendering and file."""

import csv
import io
import json
import pickle
from dataclasses import replace
from pathlib import Path

import pytest

from analyzer.analysis.counts import Entry
from analyzer.comparison import compare
from analyzer.errors import AnalysisError, AnalysisWarning
from analyzer.files.report_json import decode, encode
from analyzer.graph import Generation
from analyzer.render import growth
from analyzer.render.page_data import script_data
from analyzer.render.table import View
from analyzer.report import FORMATS, Report
from analyzer.testing import assert_budget, assert_unchanged
from tests.render.samples import module, report_of

SAMPLES = Path(__file__).parent.parent / "files" / "samples"


def generated(masked=300, active=250):
    report = report_of(module(""), module("attention", params=100), module("experts", params=1000))
    entries = (
        Entry(1, "scaled_dot_product_attention", "attention", "forward", 1, 700, 1400, 0, 0, 0, 0, masked, "prefill"),
        Entry(2, "linear", "matmul", "forward", 1, 5000, 10000, 0, 0, 0, 0, stage="prefill"),
        Entry(2, "linear", "matmul", "forward", 3, 1500, 3000, 0, 0, 0, 0, stage="decode"),
    )
    memory = replace(report.memory, inputs=2072, outputs=4120, cache=4096, cache_overlap=(0, 2048, 4096))
    figures = {"generation": Generation(2, 10, 4), "_active_params": (0, 100, active)}
    return replace(report, entries=entries, memory=memory, **figures)


@pytest.mark.parametrize("extension", [".md", ".tex", ".html"])
def test_the_headline(extension):
    text = FORMATS[extension](generated(), View())
    names = ("Effective MACs", "Prefill MACs", "Decode MACs per token", "Active params")
    assert all(name in text for name in names) and "4 KiB" in text
    assert "generating 4 tokens for each of 2 sequences" in text
    assert text.count("forward pass") == text.count("in the forward pass")  # which only places the peak


def test_the_table():
    lines = [" ".join(line.split()) for line in generated().table(memory=True, width=None).splitlines()]
    assert {"Effective MACs 6.900K 6,900", "Decode MACs per token 250 250", "Active params 350 350"} <= set(lines)
    assert any(line.startswith("Module Type Params Active Prefill Decode MACs Share Effective") for line in lines)
    assert any("1.000K 250 5.000K 1.500K 6.500K 90.3% 6.500K" in line for line in lines)
    assert any(line.endswith("inputs 24 B, outputs 24 B, cache 4 KiB.") for line in lines)
    assert "attention 700 0 700 9.7% 400 1.400K" in " ".join(generated().table(by="operator").split())


def test_csv_and_the_pages_data():
    total = next(csv.DictReader(io.StringIO(FORMATS[".csv"](generated(), View()))))
    expected = {"effective_macs": 6900, "active_params": 350, "prefill_macs": 5700, "decode_macs": 1500}
    assert {name: int(total[name]) for name in expected} == expected
    metrics = script_data(generated(), "macs")["metrics"]
    drawn = {metric["key"]: metric["totals"][0] for metric in (*metrics, *metrics[0]["phases"])}
    assert [drawn[key] for key in ("effective_macs", "active_params", "prefill", "decode")] == [*expected.values()]


def test_they_move_no_column_of_a_csv():
    plain = replace(generated(masked=0, active=1000), generation=None)
    plain = replace(plain, memory=replace(plain.memory, cache=0))
    for write in (
        lambda report: FORMATS[".csv"](report, View()),
        lambda report: FORMATS[".csv"](report, View(by="operator")),
        lambda report: growth.as_csv([{"n": 1}], [report]),
    ):
        before, after = (write(report).splitlines()[0] for report in (plain, generated()))
        assert before.endswith(",notes") and after.startswith(f"{before},effective_macs,")


def test_a_figure_that_is_the_plain_one_is_not_shown():
    for extension in (".csv", ".md", ".tex"):
        text = FORMATS[extension](generated(masked=0, active=1000), View()).lower()
        assert "effective" not in text and "active" not in text


def test_they_are_saved():
    stored = Report.load(SAMPLES / "report-v1-generation.json")
    for report in (stored, decode(json.loads(json.dumps(encode(generated())))), pickle.loads(pickle.dumps(stored))):
        assert (report.total("effective_macs"), report.active_params, report.total(phase="decode")) == (6900, 350, 1500)
        assert (report.memory.cache, report.memory.cache_overlap) == (4096, (0, 2048, 4096))
        assert report.generation == Generation(2, 10, 4)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data["operators"][0].pop("effective_macs"), "totals.effective_macs is 6900"),
        (lambda data: data["operators"][0].update(effective_macs=701), "at most macs"),
        (lambda data: data["modules"][1].update(active_params=101), "at most params"),
        (lambda data: data["operators"][0].update(stage="later"), "stage must be one of prefill"),
        (lambda data: data["memory"]["cache_within"].update(inputs=9999), "at most inputs"),
    ],
)
def test_damage_is_named(damage, cause):
    data = encode(generated())
    damage(data)
    with pytest.raises(AnalysisError, match=cause):
        decode(data)


@pytest.mark.parametrize("name", ["report-v1.json", "report-v1.pickle"])
def test_an_older_report_says_that_it_lacks_them(name):
    old = Report.load(SAMPLES / name) if name.endswith(".json") else pickle.loads((SAMPLES / name).read_bytes())
    with pytest.warns(AnalysisWarning, match="before effective_macs was counted, so macs is given"):
        assert old.total("effective_macs") == old.macs
    with pytest.warns(AnalysisWarning, match="before active_params was counted"):
        assert old.active_params == old.params
    assert old.memory.cache is None
    for metric in ("effective_macs", "active_params", "cache"):
        with pytest.raises(AnalysisError, match="analyze the model again"):
            assert_budget(old, **{metric: 10**9})


def test_budgets():
    assert_budget(generated(), effective_macs="6.9K", active_params=350, cache="4KiB")
    for limit, words in (({"effective_macs": 6899}, "Effective MACs"), ({"cache": "4kB"}, "Cache 4 KiB")):
        with pytest.raises(AssertionError, match=f"{words} .* is over"):
            assert_budget(generated(), **limit)


def test_a_baseline_holds_them_if_it_has_them():
    with pytest.raises(AssertionError, match="attention changed: effective_macs 400 -> 700"):
        assert_unchanged(generated(masked=0), generated())
    assert_unchanged(generated(), replace(generated(masked=0), _active_params=None))


def test_a_comparison_and_a_scaling():
    result = compare(generated(), generated(masked=0, active=500))
    assert (result.delta("effective_macs"), result.delta("active_params"), result.delta("cache")) == (300, 250, 0)
    assert [change.module for change in result.changes("active_params")] == ["experts", "attention"]
    for text in (result.table(), growth.as_text([{"n": 1}], [generated()], View(), None)):
        assert all(name in text for name in ("Effective MACs", "Active params", "Cache"))
