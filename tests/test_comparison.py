from collections import OrderedDict

import pytest
import torch
from torch import nn

from analyzer import AnalysisError, analyze, compare


def report(**children):
    return analyze(nn.Sequential(OrderedDict(children)), torch.ones(2, 4))


def block(inner):
    return nn.Sequential(nn.Linear(4, inner, bias=False), nn.Linear(inner, 4, bias=False))


@pytest.fixture(scope="module")
def pair():
    return report(same=block(3), grown=block(5), gone=block(1)), report(same=block(3), grown=block(8), new=block(7))


def summary(changes):
    return [(change.module, change.status, change.delta()) for change in changes]


def test_changes_are_largest_first_and_add_up(pair):
    result = compare(*pair)
    assert summary(result.changes()) == [
        ("new", "added", 2 * 2 * 4 * 7),
        ("grown.0", "changed", 2 * 4 * 3),
        ("grown.1", "changed", 2 * 3 * 4),
        ("gone", "removed", -2 * 2 * 4 * 1),
    ]
    for depth in (None, 0, 1):
        for metric in ("macs", "flops", "activations", "params"):
            assert sum(change.delta(metric) for change in result.changes(max_depth=depth)) == result.delta(metric)
    assert summary(result.changes(max_depth=1))[1] == ("grown", "changed", 2 * 2 * 4 * 3)


def test_delta_of_a_module_that_one_side_lacks(pair):
    result = compare(*pair)
    assert (result.delta("params", module="new.1"), result.delta("params", module="gone")) == (7 * 4, -2 * 4)
    with pytest.raises(AnalysisError, match="no module named 'nwe'"):
        result.delta(module="nwe")


def test_changes_that_cancel_are_listed():
    result = compare(report(a=block(3), b=block(5)), report(a=block(5), b=block(3)))
    assert result.delta() == 0
    assert {change.module: change.delta() for change in result.changes()} == {
        "a.0": 16,
        "a.1": 16,
        "b.0": -16,
        "b.1": -16,
    }


def test_a_change_without_macs_gets_a_column():
    text = compare(report(act=nn.Identity()), report(act=nn.ReLU())).table()
    assert "FLOPs +/-" in text and ["act", "changed", "0", "0", "0", "0", "+8"] in map(str.split, text.splitlines())


def test_runs_are_folded_and_the_rest_is_summed():
    a, b = (report(**{f"layer_{i}": block(inner + (i == 5)) for i in range(6)}) for inner in (2, 4))
    rows = [line.split() for line in compare(a, b).table(top=1).splitlines()]
    assert ["layer_0-4.0", "x5", "changed", "80", "160", "+80", "+40"] in rows
    assert ["(3", "more)", "128", "240", "+112", "+56"] in rows


def test_equal_reports_and_saved_ones(pair, tmp_path):
    pair[0].save(tmp_path / "a.json")
    result = compare(tmp_path / "a.json", pair[0])
    assert result.changes() == [] and "No module's counts differ." in str(result) and "a.json" in result.markdown()


def test_names_stay_text(tmp_path):
    result = compare(report(a=block(1)), report(**{"x|<b>\x1b[31m": block(1)}), names=("*old*", "new"))
    result.save(tmp_path / "diff.MD")
    assert r"x\|\<b\>" in (tmp_path / "diff.MD").read_text() and r"\*old\*" in result.markdown()
    assert "\x1b" not in result.markdown() + result.table()


def test_bad_arguments(pair):
    with pytest.raises(AnalysisError, match="got a Linear"):
        compare(pair[0], nn.Linear(1, 1))
    with pytest.raises(AnalysisError, match="names must be two"):
        compare(*pair, names="ab")
    with pytest.raises(AnalysisError, match="no convention named 'mac'"):
        compare(*pair).table(convention="mac")
    with pytest.raises(AnalysisError, match=r"use \.md or \.txt"):
        compare(*pair).save("diff.json")
