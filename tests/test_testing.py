from collections import OrderedDict
from dataclasses import replace

import pytest
import torch
from torch import nn

from analyzer import AnalysisError, Report, analyze
from analyzer.analysis.counts import Unknown
from analyzer.testing import assert_budget, assert_unchanged


def report(small=10, large=100, **more):
    blocks = {
        name: nn.Sequential(nn.Linear(4, inner, bias=False), nn.Linear(inner, 4, bias=False))
        for name, inner in (("small", small), ("large", large))
    }
    return analyze(nn.Sequential(OrderedDict(blocks, **more)), torch.ones(2, 4))


@pytest.fixture(autouse=True)
def no_update(monkeypatch):
    monkeypatch.delenv("FLOP_ANALYZER_UPDATE", raising=False)


@pytest.mark.parametrize(
    ("metric", "amount"),
    [
        *((metric, 2 * 8 * 110) for metric in ("macs", "fvcore", "thop")),
        ("flops", 2 * 2 * 8 * 110),
        ("activations", 2 * (10 + 4 + 100 + 4)),
        ("params", 8 * 110),
        ("trainable_params", 8 * 110),
    ],
)
def test_a_budget_is_exact_and_its_failure_names_the_largest_module_first(metric, amount):
    assert_budget(report(), **{metric: f"{amount / 1000}K"})
    with pytest.raises(AssertionError, match=rf"\({amount:,}\) is over the budget .* by 1\.\n.*\n +large: "):
        assert_budget(report(), **{metric: amount - 1})


def test_every_overrun_is_reported_and_memory_names_its_peak():
    with pytest.raises(AssertionError, match=r"(?s)^Params.*Peak memory .* in large\.1") as failure:
        assert_budget(report(), macs="1G", params=1, peak_memory="1KiB")
    assert "MACs" not in str(failure.value)
    assert_budget(report(), peak_memory=report().memory.peak)


def test_a_budget_for_one_module():
    assert_budget(report(), module="small", params=80)
    with pytest.raises(AssertionError, match=r"small\.0: 40 \(50\.0%\)") as failure:
        assert_budget(report(), module="small", params=79)
    assert "large" not in str(failure.value)


def test_unknown_operators_fail_both(tmp_path):
    partial = replace(report(), unknown=(Unknown(1, "mylib::op", 3),))
    with pytest.raises(AssertionError, match="mylib::op x3 in 'small'"):
        assert_budget(partial, macs="1T")
    for baseline, update in ((partial, None), (tmp_path / "new.json", True)):
        with pytest.raises(AssertionError, match="mylib::op x3 in 'small'"):
            assert_unchanged(partial, baseline, update=update)
    assert not list(tmp_path.iterdir())


def test_bad_arguments_are_no_assertion_failures(tmp_path):
    (tmp_path / "damaged.json").write_text("{")
    for call, cause in [
        (lambda: assert_budget(report()), "no limit"),
        (lambda: assert_budget(report(), macs="2GiB"), "not a clear budget"),
        (lambda: assert_budget(nn.ReLU(), macs=1), "expected a Report"),
        (lambda: assert_budget(report(), module="small", peak_memory=1), "whole model"),
        (lambda: assert_unchanged(report(), report(), tolerance=-0.1), "not a tolerance"),
        (lambda: assert_unchanged(report(), tmp_path / "damaged.json"), "damaged"),
        (lambda: assert_unchanged(report(), tmp_path / "baseline.csv", update=True), r"use \.json"),
    ]:
        with pytest.raises(AnalysisError, match=cause):
            call()


def test_a_baseline_is_made_and_updated_only_on_request(tmp_path, monkeypatch):
    path = tmp_path / "baselines" / "net.json"
    with pytest.raises(AssertionError, match=r"no file for the baseline .* FLOP_ANALYZER_UPDATE=1"):
        assert_unchanged(report(), path)
    assert_unchanged(report(), path, update=True)
    assert_unchanged(report(), str(path))
    monkeypatch.setenv("FLOP_ANALYZER_UPDATE", "0")
    with pytest.raises(AssertionError, match=r"small\.0 changed: macs, fvcore, thop 80 -> 88 \(\+10\.0%\)") as failure:
        assert_unchanged(report(small=11), path)
    assert "large" not in str(failure.value) and Report.load(path) == report()
    monkeypatch.setenv("FLOP_ANALYZER_UPDATE", "1")
    assert_unchanged(report(small=11), path)
    assert Report.load(path) == report(small=11)


@pytest.mark.parametrize("metric", ["macs", "flops", "fvcore", "thop", "activations", "params"])
def test_drift_in_any_one_count_is_seen_though_the_totals_cancel(metric):
    old = report()
    field = "modules" if metric == "params" else "entries"
    *others, first, second = getattr(old, field)
    moved = (row._replace(**{metric: getattr(row, metric) + n}) for row, n in ((first, 1), (second, -1)))
    with pytest.raises(AssertionError, match=rf"Totals: the same\n +large\.0 changed: {metric} .*\n +large\.1 changed"):
        assert_unchanged(replace(old, **{field: (*others, *moved)}), old)


def test_the_tolerance_is_for_each_module_in_both_directions():
    for small in (7, 13):
        assert_unchanged(report(small), report(), 0.3)
        with pytest.raises(AssertionError, match=r"(?s)by more than 29%.*small\.0") as failure:
            assert_unchanged(report(small, large=101), report(), tolerance="29%")
        assert "large" not in str(failure.value)


def test_a_new_module_is_drift_only_if_it_costs_something():
    assert_unchanged(report(extra=nn.Identity()), report())
    with pytest.raises(AssertionError, match="extra added: flops 0 -> 8"):
        assert_unchanged(report(extra=nn.ReLU()), report(), tolerance=0.5)
    with pytest.raises(AssertionError, match="extra removed"):
        assert_unchanged(report(), report(extra=nn.ReLU()), tolerance=0.5)
