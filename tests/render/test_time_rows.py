from dataclasses import replace

import pytest

from analyzer.predict.times import TimeEntry
from analyzer.render.time_rows import AUTO, milliseconds, module_time_rows, operator_rows, phase_rows, time_sheet
from tests.render.estimate_samples import timed
from tests.render.samples import module, report_of


def listed(rows):
    return [(row.label, milliseconds(row.amounts)) for row in rows]


def time_of(*entries):
    """From (module, operator, ms)."""
    return timed(entries=tuple(TimeEntry(at, name, "forward", 1, 0, 0, ms, 0, 0) for at, name, ms in entries)).time


def assert_they_add_up(rows):
    for at, row in enumerate(rows):
        end = next((later for later in range(at + 1, len(rows)) if rows[later].depth <= row.depth), len(rows))
        if under := [other.amounts for other in rows[at + 1 : end] if other.depth == row.depth + 1]:
            assert tuple(map(sum, zip(*under))) == row.amounts


@pytest.mark.parametrize("depth", [0, 1, 2, None, AUTO])
def test_rows_add_up(depth):
    estimate = timed()
    time = estimate.time
    for rows in (phase_rows(time), operator_rows(time), module_time_rows(estimate.report, time, depth)):
        assert milliseconds(rows[0].amounts) == 800
        assert_they_add_up(rows)


def test_blocks_fold_though_their_times_differ_and_idle_modules_are_left_out():
    assert listed(module_time_rows(timed().report, timed().time, None))[1:] == [
        ("stem", 60),
        ("layers.0-3", 140 + 3 * 160),
        ("up", 70 + 3 * 90),
        ("down", 4 * 60),
        ("(own)", 4 * 10),
        ("head", 70),
        ("(optimizer)", 50),
    ]


def test_rounding_makes_no_time_of_a_modules_own():
    report = report_of(module(""), module("a"), module("b"), module("c"))
    rows = module_time_rows(report, time_of((1, "x", 0.1), (2, "x", 0.2), (3, "x", 0.3)), None)
    assert [row.label for row in rows] == ["(total)", "a", "b", "c"]


def test_a_model_of_one_module_has_a_row_beside_the_optimizer():
    entries = (*time_of((0, "linear", 3)).entries, TimeEntry(0, "sgd", "optimizer", 1, 0, 0, 0, 1, 0))
    rows = module_time_rows(report_of(module("", kind="Linear")), replace(timed().time, entries=entries), AUTO)
    assert listed(rows) == [("(total)", 4), ("Linear", 3), ("(optimizer)", 1)]


@pytest.mark.parametrize(("parts", "length"), [(7, 2 + 2 * 7), (8, 2)])
def test_the_default_depth_is_the_deepest_that_is_short(parts, length):
    names = [name for top in "ab" for name in (top, *(f"{top}.{'x' * (n + 1)}" for n in range(parts)))]
    time = time_of(*((at, "x", 1) for at, name in enumerate(names, 1) if "." in name))
    assert len(module_time_rows(report_of(module(""), *map(module, names)), time, AUTO)) == 1 + length


def test_many_siblings_or_operators_end_in_one_row():
    report = report_of(module(""), module("wrap"), *(module(f"wrap.{n}", macs=n) for n in range(1, 41)))
    time = time_of((1, "own", 0.5), *((1 + n, f"op{n}", n) for n in range(1, 41)))
    rows = module_time_rows(report, time, AUTO)
    assert listed(rows)[2:] == [*((f"wrap.{n}", n) for n in range(26, 41)), ("(26 others)", 25 * 26 / 2 + 0.5)]
    assert_they_add_up(rows)
    assert listed(operator_rows(time))[-2:] == [("op33", 33), ("(33 others)", 32 * 33 / 2 + 0.5)]


def test_a_small_time_does_not_read_as_none():
    sheet = time_sheet("operator", operator_rows(time_of((0, "a", 12.5), (0, "b", 0.001))))
    assert [row[1:3] for row in sheet.rows] == [["12.50", "100%"], ["12.50", ">99.9%"], ["<0.01", "<0.1%"]]
