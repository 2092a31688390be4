import csv
from collections import OrderedDict
from dataclasses import replace

import pytest
import torch
from torch import nn

from analyzer import AnalysisError, analyze, compare
from analyzer.analysis.counts import Entry
from analyzer.testing import assert_budget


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


def test_csv_has_every_change_exactly(pair, tmp_path):
    result = compare(*pair)
    result.save(tmp_path / "diff.csv", top=1)
    total, *rows = csv.DictReader((tmp_path / "diff.csv").read_text().splitlines())
    assert [int(total[f"macs_{side}"]) for side in ("a", "b", "change")] == [16 * 9, 16 * 18, 16 * 9]
    assert [(row["module"], row["status"], int(row["macs_change"])) for row in rows] == summary(result.changes())
    assert int(total["peak_memory_b"]) == pair[1].memory.peak and rows[0]["peak_memory_b"] == ""
    pytest.importorskip("pandas")
    assert list(result.to_pandas()["params_change"]) == [8 * 9, 8 * 7, 4 * 3, 4 * 3, -8 * 1]


def test_latex_and_notebooks(pair, tmp_path):
    result = compare(*pair, names=("old_1", "<new>"))
    result.save(tmp_path / "diff.tex")
    text = (tmp_path / "diff.tex").read_text()
    assert r"A: old\_1" in text and rf"MACs & {16 * 9} & {16 * 18} & +{16 * 9} & +100\% \\" in text
    compare(*pair[::-1]).save(tmp_path / "back.tex")
    assert rf"& $-${16 * 9} & $-$50.0\% \\" in (tmp_path / "back.tex").read_text()
    assert repr(result.table()) == str(result) and "&lt;new&gt;" in result._repr_html_()


def test_communication_is_compared_and_budgeted(pair):
    gather = Entry(1, "all_gather", "communication", "forward", 1, 0, 0, 0, 0, 0, 0, comm_bytes=3 * 2**20, group_size=2)
    sharded = replace(pair[0], entries=(*pair[0].entries, gather))
    result = compare(pair[0], sharded)
    assert [(change.module, change.delta("comm_bytes")) for change in result.changes()] == [("same", 3 * 2**20)]
    assert "Comm bytes 0 B 3 MiB +3 MiB" in " ".join(result.table().split())
    assert "Comm" not in compare(*pair).table()
    assert_budget(sharded, comm_bytes="3MiB")
    with pytest.raises(AssertionError, match=r"(?s)over the budget of 2 MiB.*same: 3 MiB"):
        assert_budget(sharded, comm_bytes="2MiB")
    older = replace(pair[0], _active_params=None)
    assert "Comm" not in compare(older, sharded).table()
    with pytest.raises(AnalysisError, match="saved before comm_bytes was counted"):
        assert_budget(older, comm_bytes="2MiB")


def test_bad_arguments(pair):
    with pytest.raises(AnalysisError, match="got a Linear"):
        compare(pair[0], nn.Linear(1, 1))
    with pytest.raises(AnalysisError, match="names must be two"):
        compare(*pair, names="ab")
    with pytest.raises(AnalysisError, match="no convention named 'mac'"):
        compare(*pair).table(convention="mac")
    with pytest.raises(AnalysisError, match=r"use \.txt, \.md, \.csv or \.tex"):
        compare(*pair).save("diff.json")
