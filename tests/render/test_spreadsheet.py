import csv

import pytest

from analyzer.render.text import printable
from tests.render.samples import AWKWARD_NAMES, awkward, module, report_of, stack


@pytest.fixture
def saved(tmp_path):
    def rows(report, **options):
        report.save(tmp_path / "report.csv", **options)
        with open(tmp_path / "report.csv", newline="", encoding="utf-8-sig") as stream:
            return list(csv.DictReader(stream, strict=True))

    return rows


def test_every_module_has_a_row_of_exact_integers(saved):
    rows = saved(report_of(module(""), module("0", macs=2**70 + 1), module("1", macs=2**70 + 1)))
    assert [(row["module"], int(row["macs"])) for row in rows] == [("", 2**71 + 2), ("0", 2**70 + 1), ("1", 2**70 + 1)]


@pytest.mark.parametrize(("max_depth", "length"), [("auto", 18), (0, 1), (1, 6), (2, 10)])
def test_own_columns_add_up_at_any_depth(saved, max_depth, length):
    rows = saved(stack(), max_depth=max_depth, convention="flops")
    assert len(rows) == length
    assert sum(int(row["own_flops"]) for row in rows) == 2 * 10_000 + 6
    assert sum(int(row["own_params"]) for row in rows) == 70 + 4 * 500 + 9 + 21


def test_uncalled_modules_and_unknown_operators_are_marked(saved):
    rows = saved(stack())
    assert [row["module"] for row in rows if row["uncalled"] == "1"] == ["spare"]
    assert [row["module"] for row in rows if row["unknown_calls"] == "2"] == ["", "head"]


def test_by_category(saved):
    rows = saved(stack(train=True), by="category")
    assert [(row["category"], row["flops"], row["backward_macs"]) for row in rows] == [
        ("(total)", "62006", "20000"),
        ("matmul", "62000", "20000"),
        ("activation", "6", "0"),
    ]


def test_names_stay_text(saved, tmp_path):
    expected = ["'" + name for name in AWKWARD_NAMES[:6]] + list(map(printable, AWKWARD_NAMES[6:]))
    rows = saved(awkward())[1:]
    assert [row["module"] for row in rows] == [row["type"] for row in rows] == expected
    assert (tmp_path / "report.csv").read_bytes().startswith(b"\xef\xbb\xbfmodule,")
