import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from torch import nn

from analyzer import AnalysisError, filter_modules
from analyzer.measure import Profile
from analyzer.render.profile_table import figure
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
    assert "more than 10%" in Profile(SAMPLE.report, replace(SAMPLE.timings, plain_ms=18.0)).table()
    assert "more than 10%" not in Profile(SAMPLE.report, replace(SAMPLE.timings, plain_ms=19.0)).table()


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


def test_the_headline_is_the_whole_models_whatever_the_filter():
    lines = [" ".join(line.split()) for line in filter_modules(SAMPLE, "Block").table().splitlines()]
    assert f"MACs {3 * (7 * 50 + 2 * 50 * 50 + 50 * 2) / 1000:.3f}K whole model, counted" in lines
    assert f"Kept by the filter 9.00 ms 45.0% of the sum, with {3 * 2 * 50 * 50 / 1000:.3f}K MACs" in lines


@pytest.fixture(scope="module")
def awkward():
    model = nn.Sequential()
    for name in ("=a|b", "<b>*_x_*", "$&%#{\\", "层"):
        model.add_module(name, Timed(7, 7, 1))
    return virtual_profile(model)


def test_names_stay_text_in_files(awkward, tmp_path):
    for extension in ("md", "csv"):
        awkward.save(tmp_path / f"p.{extension}")
    assert r"=a\|b" in (markdown := (tmp_path / "p.md").read_text(encoding="utf-8")) and "<b>" not in markdown
    assert '"\'=a|b"' in (tmp_path / "p.csv").read_text(encoding="utf-8")
    assert awkward.to_pandas()["module"][1] == "=a|b"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
def test_the_latex_compiles(awkward, tmp_path):
    awkward.save(tmp_path / "a.tex")
    SAMPLE.save(tmp_path / "b.tex", top=2)
    filter_modules(SAMPLE, "GRU").save(tmp_path / "c.tex")
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
        r"\input{a}\begin{table}\input{b}\end{table}\input{c}\end{document}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace", timeout=120)
    assert done.returncode == 0 and "Overfull" not in done.stdout, done.stdout


def test_figures():
    expected = {None: "", 0: "0", 0.00012345: "0.000123", 0.9996: "1.00", 12.34: "12.3", 12345.6: "12,346"}
    assert {value: figure(value) for value in expected} == expected
