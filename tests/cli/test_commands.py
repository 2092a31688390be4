"""The subcommands, in this process."""

import csv
import importlib.util

import pytest

from analyzer import Report

MLP = 7 * 5 + 5 * 3


def test_the_default_view_names_the_input_and_labels_both_counts(cli):
    status, out, err = cli("models.py:mlp --input 2x7")
    assert (status, err) == (0, "")
    assert out.startswith("Model: models.py:mlp, eval mode\nInput: 2x7:float32\n")
    rows = [line.split() for line in out.splitlines()]
    assert ["MACs", str(2 * MLP), str(2 * MLP)] in rows
    assert ["0", "Linear", "40", "70", "70.0%"] in rows
    assert any(row[:1] == ["FLOPs"] for row in rows)


@pytest.mark.parametrize(
    ("options", "view"),
    [
        ("--depth 0", {"max_depth": 0}),
        ("--depth all", {"max_depth": None}),
        ("--by operator", {"by": "operator"}),
        ("--by Category --convention FLOPs", {"by": "category", "convention": "flops"}),
        ("--memory", {"memory": True}),
    ],
)
def test_view_options_reach_the_table_of_a_model_and_of_a_saved_report(cli, options, view):
    report = cli.report(f"models.py:attention --input 2x5x8 {options}")
    assert cli.last.out.endswith(report.table(**view) + "\n")
    assert cli(f"{options} last.json") == (0, report.table(**view) + "\n", "")


def test_train_counts_the_backward_pass_in_train_mode(cli):
    report = cli.report("models.py:mlp --train --optimizer AdamW --dtype bf16")
    assert report.by_phase() == {"forward": MLP, "backward": 7 * 5 + 2 * 5 * 3}
    assert (report.memory.params, report.memory.optimizer) == (2 * 58, 2 * 2 * 58)
    norm = {mode: cli.report(f"models.py:conv --resolution 8 {mode}") for mode in ("", "--train")}
    per_element = {mode: r.total("fvcore", module="1", phase="forward") // (4 * 8 * 8) for mode, r in norm.items()}
    assert per_element == {"": 2, "--train": 5}


@pytest.mark.parametrize("tracer", ["dispatch", "fx", "jit"])
def test_each_tracer(cli, tracer):
    report = cli.report(f"models.py:conv --resolution 8x6 --tracer {tracer}")
    assert (report.tracer_used, report.macs) == (tracer, 4 * 3 * 9 * 8 * 6)


def test_files_are_written_by_extension(cli):
    report = cli.report("models.py:mlp -o a.csv -o a.md -o a.tex")
    for name in ("a.csv", "a.md", "a.tex"):
        report.save(f"library-{name}")
        assert (cli.folder / name).read_bytes() == (cli.folder / f"library-{name}").read_bytes()


def test_strict_and_check_fail_on_an_unknown_operator(cli):
    status, out, err = cli("models.py:mystery")
    assert (status, err) == (0, "") and "cli_test::mystery" in out
    for line in ("models.py:mystery", "diff models.py:mystery models.py:mlp", "scale models.py:mystery --vary batch=1"):
        status, _, err = cli(f"{line} --strict")
        assert status == 1 and "cli_test::mystery x1 in '0'" in err
    status, out, _ = cli("check models.py:mystery --macs 1G")
    assert status == 1 and "cli_test::mystery" in out
    assert cli("models.py:mlp --strict").status == 0


def test_a_saved_profile_is_a_model(cli):
    assert cli("profile models.py:mlp --repeats 1 --peak-flops 1G --bandwidth 1G -o timed.json").status == 0
    assert cli("timed.json") == cli("profile timed.json")
    assert cli("timed.json --depth 0 -o again.json").status == 0
    assert (cli.folder / "again.json").read_text() == (cli.folder / "timed.json").read_text()
    assert "does not apply to a saved profile" in cli.error("timed.json --by operator")


def test_diff_of_a_saved_report_and_a_model(cli):
    cli.report("models.py:mlp --batch 2")
    status, out, _ = cli("diff last.json models.py:wider --batch 2 -o diff.md")
    rows = [line.split() for line in out.splitlines()]
    assert status == 0 and out.startswith("A: last.json (models.py:mlp: Sequential")
    assert "B: models.py:wider (Sequential" in out
    changed = [row for row in rows if row[1:2] in (["changed"], ["added"])]
    assert changed == [
        ["0", "changed", "70", "84", "+14", "+8", "+30"],
        ["3", "added", "12", "+12", "+8", "+28"],
        ["2", "changed", "30", "36", "+6", "+3", "+12"],
        ["1", "changed", "0", "0", "0", "0", "+2"],
    ]
    assert cli("diff last.json models.py:wider --batch 2 --markdown").out == (cli.folder / "diff.md").read_text()


def test_scale_prints_the_points_and_the_formula(cli):
    status, out, _ = cli("scale models.py:attention --input 1x9x8 --vary seq=4,8,16,32 --vary batch=1,2 -o p.csv")
    assert status == 0 and f"MACs = 16*batch*seq**2 + {4 * 8 * 8 + 2 * 8 * 16}*batch*seq\n" in out
    rows = list(csv.DictReader((cli.folder / "p.csv").read_text().splitlines()))
    assert [int(row["macs"]) for row in rows] == [b * (16 * s * s + 512 * s) for s in (4, 8, 16, 32) for b in (1, 2)]


def test_scale_says_where_a_formula_holds_or_that_there_is_none(cli):
    cli.write("strided.py", "from torch import nn\nbuild = lambda: nn.Conv2d(1, 3, 4, stride=4)")
    out = cli("scale strided.py:build --vary resolution=8,16,32,64").out
    assert "MACs = 3*resolution**2\n" in out and "where resolution is a multiple of 8" in out
    assert "MACs: no exact polynomial" in cli("scale strided.py:build --vary resolution=5,9,14,23,31").out


def test_check_a_budget(cli):
    assert cli(f"check models.py:mlp --macs {MLP} --params 0.058K --peak-memory 1KiB").status == 0
    status, out, _ = cli(f"check models.py:mlp --macs {MLP - 1} --params 1M")
    assert status == 1 and "FAILED: MACs 50" in out and "0: 35 (70.0%)" in out
    assert [cli(f"check models.py:mlp --module 2 --macs {limit}").status for limit in (15, 14)] == [0, 1]


def test_check_a_baseline(cli, monkeypatch):
    assert "--update" in cli.error("check models.py:mlp --baseline cost.json")
    assert cli("check models.py:mlp --baseline cost.json --update").status == 0
    assert cli("check models.py:mlp --baseline cost.json").status == 0
    monkeypatch.setenv("FLOP_ANALYZER_UPDATE", "1")  # the command has its flag, and is not swayed
    status, out, _ = cli("check models.py:wider --baseline cost.json")
    assert status == 1 and "3 added" in out
    assert [
        cli(f"check models.py:mlp --batch 2 --baseline cost.json --tolerance {t}").status for t in ("1", "99%")
    ] == [0, 1]
    assert cli("check models.py:wider --baseline cost.json --update --macs 1").status == 1
    assert Report.load("cost.json").macs == MLP


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("", "MODEL"),
        ("models.py:mlp --input 1x", "--input: cannot read the shape '1x'; write it like"),
        ("models.py:mlp --input 1x8", "forward failed in module '0' (Linear) on inputs float32[1, 8]"),
        ("models.py:mlp --input a=1x7 --input a=1x7", "twice"),
        ("models.py:mlp --batch 0", "at least 1"),
        ("models.py:mlp --dtype int8", "choose from float32"),
        ("models.py:mlp --optimizer adam", "add --train"),
        ("models.py:mlp --past 4", "--past does not apply"),
        ("models.py:mlp --input 1x7 --resolution 8", "--resolution does not apply"),
        ("models.py:mlp --by layer", "choose from"),
        ("models.py:mlp --dept 1", "unrecognized arguments"),
        ("absent.py:mlp -o report.xlsx", "use .json, .txt, .csv"),
        ("absent.py:mlp -o absent/report.json", "does not exist"),
        ("absent.json", "No such file"),
        ("other.json", "neither"),
        ("last.json --batch 2", "saved result"),
        ("scale last.json --vary seq=1,2", "name the model"),
        ("scale models.py:mlp", "--vary"),
        ("scale models.py:mlp --vary sek=1,2", "choose from 'batch'"),
        ("scale models.py:mlp --vary seq=1,2,...", "write out each value"),
        ("scale models.py:mlp --vary batch=1,2 --batch 3", "given twice"),
        ("check models.py:mlp", "nothing to check"),
        ("check models.py:mlp --peak-memory 2G", "2GiB"),
        ("check models.py:mlp --macs 1G --update", "needs --baseline"),
        ("check models.py:mlp --macs 1G --module 7", "no module named '7'"),
        ("check models.py:mlp --baseline other.json", "not a flop-analyzer report"),
    ],
)
def test_bad_input_gets_one_line_that_says_what_to_do(cli, line, advice):
    cli.write("other.json", {"name": "something else"})
    cli.report("models.py:mlp")
    assert advice in cli.error(line)


def test_a_plot_without_its_extra_is_refused_before_any_work(cli, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "matplotlib" else find(name))
    assert "pip install matplotlib" in cli.error("scale absent.py:mlp --vary batch=1,2 -o plot.png")


def test_ctrl_c_and_debug(cli):
    cli.write("bad.py", "def stop():\n    raise KeyboardInterrupt\ndef fail():\n    return 1 / 0")
    assert cli("bad.py:stop") == (130, "", "flop-analyzer: interrupted\n")
    assert "ZeroDivisionError at bad.py:4" in cli.error("bad.py:fail")
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        cli("bad.py:fail --debug")


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("models.py:mlp --batch-size 2", "did you mean --batch?"),
        ("models.py:mlp --max_depth=2", "did you mean --depth?"),
        ("models.py:mlp --input 1 7", "write a shape without spaces"),
        ("compare a.json b.json", "start with a command: estimate, plan, gpus, calibrate"),
        ("models.py:mlp --train --tracer jit", "use --tracer dispatch"),
        ("models.py:conv --input 3x8x8", "starts with the batch size"),
        ("'models.py:mlp(3)'", "passes arguments"),
    ],
)
def test_near_misses_get_the_commands_own_spelling(cli, line, advice):
    assert advice in cli.error(line)


def test_help_as_a_word(cli):
    assert cli("help diff") == cli("diff --help") != cli("help") == cli("--help")
