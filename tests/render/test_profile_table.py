from dataclasses import replace
from pathlib import Path

import pytest
from torch import nn

from analyzer import AnalysisError
from analyzer.measure import Profile
from analyzer.render.profile_table import figure, profile_table
from tests.measure.virtual import Timed, virtual_profile

SAMPLE = Profile.load(Path(__file__).parents[1] / "files" / "profile_v1.json")


def labels(table):
    return [line.strip().split("  ")[0] for line in table.split("---\n")[1].split("\n\n")[0].splitlines()]


def test_the_tree():
    assert SAMPLE.table() + "\n" == Path(__file__).with_name("profile_tree.txt").read_text()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"sort": True}, ["stem", "block.twice", "block (own)", "head", "(root) (own)"]),
        ({"sort": " Time "}, ["stem", "block.twice", "block (own)", "head", "(root) (own)"]),
        ({"sort": "flops", "top": 3}, ["block.twice", "stem", "head"]),
        ({"sort": "tops", "top": 3}, ["stem", "head", "block.twice"]),
        ({"top": 1}, ["stem"]),
        ({"max_depth": 1}, ["(total)", "stem", "block", "head"]),
    ],
)
def test_orders(options, expected):
    assert labels(SAMPLE.table(**options)) == expected


def test_rows_that_are_left_out_are_accounted_for():
    assert "Not shown: 3 more, with 4.00 ms." in SAMPLE.table(top=2)


def test_a_narrow_terminal_keeps_the_times_and_the_verdict():
    table = SAMPLE.table(width=72)
    assert max(map(len, table.splitlines())) <= 72
    assert all(word in table for word in ("Own ms", "TOPS", "Bound"))


def test_a_sum_far_from_the_plain_latency_is_noted():
    assert "more than 10%" in profile_table(SAMPLE.report, replace(SAMPLE.timings, plain_ms=18.0))
    assert "more than 10%" not in profile_table(SAMPLE.report, replace(SAMPLE.timings, plain_ms=19.0))


def test_names_stay_text():
    model = nn.Sequential()
    model.add_module("\x1b[2J\n<b>", Timed(7, 5, 1))
    result = virtual_profile(model)
    assert labels(result.table())[1] == r"\x1b[2J\n<b>"
    assert "<b>" not in result._repr_html_()


@pytest.mark.parametrize(("options", "message"), [({"sort": "tim"}, "'time'"), ({"top": 0}, "top must be")])
def test_bad_options(options, message):
    with pytest.raises(AnalysisError, match=message):
        SAMPLE.table(**options)


def test_figures():
    expected = {None: "", 0: "0", 0.00012345: "0.000123", 0.9996: "1.00", 12.34: "12.3", 12345.6: "12,346"}
    assert {value: figure(value) for value in expected} == expected
