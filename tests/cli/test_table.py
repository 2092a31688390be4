import csv
import sys
import weakref

import pytest
import torch

from analyzer import Estimate
from analyzer.cli.entries import read_entries, split_name
from analyzer.cli.options import add_input_arguments

MLP, WIDER = 7 * 5 + 5 * 3, 7 * 6 + 6 * 3 + 3 * 2  # MACs for a sample
MORE = """
    import os
    import sys
    import torch
    from torch import nn

    def broken():
        raise ValueError("no weights here")

    def words():
        return nn.Sequential(nn.Embedding(11, 4), nn.Linear(4, 3))

    def sized(width=2, outputs=1):
        return nn.Sequential(nn.Linear(7, width), nn.Linear(width, outputs))

    def watched():
        sys.alive_at_build.append(len(sys.watched))
        model = nn.Linear(7, 5)
        model.cycle = [model]
        sys.watched.add(model)
        return model

    class Branching(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y[y > 0]

    def branching():
        return Branching(7, 5)

    def with_example():
        return nn.Linear(7, 5), torch.ones(2, 7)

    def meddling():
        torch.set_default_dtype(torch.float16)
        torch.set_float32_matmul_precision("high")
        os.chdir("..")
        return nn.Linear(7, 5)

    class Leaving(nn.Linear):
        def forward(self, x):
            sys.exit(0)

    def leaving():
        return Leaving(7, 5)
"""


@pytest.fixture
def table(cli):
    """The rows of the CSV file, with the command's result in ``cli.last``."""
    cli.write("more.py", MORE)

    def run(line, status=0):
        cli.last = cli(f"table {line} -o t.csv")
        assert cli.last.status == status, cli.last.err
        with open("t.csv", encoding="utf-8-sig", newline="") as stream:
            return list(csv.DictReader(stream))

    return run


def picked(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


def test_each_format_from_one_command(cli, table):
    rows = table("models.py:mlp Wide=models.py:wider --batch 3 --unit 1 -o t.tex -o t.md -o t.txt")
    assert picked(rows, "model", "input", "macs") == [
        ("models.py:mlp", "3x7", str(3 * MLP)),
        ("Wide", "3x7", str(3 * WIDER)),
    ]
    assert f"{3 * MLP}*" in cli.last.out and f"{3 * MLP}*" in (cli.folder / "t.txt").read_text()
    assert rf"\textbf{{{3 * MLP}}}" in (cli.folder / "t.tex").read_text()
    assert cli("table models.py:mlp Wide=models.py:wider --batch 3 --unit 1 --markdown").out == (
        (cli.folder / "t.md").read_text()
    )


@pytest.mark.parametrize(
    ("names", "expected"), [("--names 'A, B'", ["A", "B"]), ("--names 'A, 1' --names B", ["A, 1", "B"])]
)
def test_names_in_a_list(table, names, expected):
    assert [row["model"] for row in table(f"{names} models.py:mlp models.py:wider")] == expected


def test_an_equals_sign_in_a_path_or_a_name(cli):
    cli.write("lr=0.1/net.py", "")
    assert split_name("lr=0.1/net.py:build") == ("", "lr=0.1/net.py:build")
    assert split_name("A=lr=0.1/net.py:build") == ("A", "lr=0.1/net.py:build")
    assert split_name("Net (k=3) = resnet18") == ("Net (k=3)", "resnet18")
    assert split_name("nets.small:build(k=3)") == ("", "nets.small:build(k=3)")


def test_a_row_has_options_of_its_own(table):
    rows = table("more.py:sized 'more.py:sized --batch 5 --arg width=4' --batch 2 --arg width=3 --arg outputs=6")
    assert picked(rows, "input", "macs") == [("2x7", str(2 * (7 * 3 + 3 * 6))), ("5x7", str(5 * (7 * 4 + 4 * 6)))]
    assert picked(rows, "model") == [("more.py:sized",), ("more.py:sized --batch 5 width=4",)]
    rows = table("models.py:conv 'models.py:conv --input 1x3x5x6' --resolution 8")
    assert picked(rows, "input") == [("1x3x8x8",), ("1x3x5x6",)]


def test_a_secret_is_not_put_into_a_name():
    rows = ["net.py:build", "net.py:build --arg hf_token=abc --arg=weights=/home/me/w.pt --dtype float16"]
    entries = read_entries(rows, None, add_input_arguments)
    assert entries[1].name == "net.py:build --dtype float16 hf_token='...', weights='w.pt'"


def test_a_shared_size_is_for_the_models_that_take_it(cli, table):
    rows = table("models.py:conv more.py:words --seq 9 --resolution 6")
    assert picked(rows, "input", "macs") == [("1x3x6x6", str(6 * 6 * 4 * 3 * 3 * 3)), ("1x9", str(9 * 4 * 3))]
    assert "--seq does not apply to models.py:conv" in cli.last.err
    assert table("models.py:conv --seq 9", status=2) == rows  # the file is as it was
    assert "--seq applies to none of these models" in cli.last.err
    rows = table("models.py:conv more.py:with_example --resolution 6")
    assert picked(rows, "input") == [("1x3x6x6",), ("2x7",)]
    assert table("'models.py:conv --seq 9' more.py:words", status=2)[0]["status"] == "failed"


def test_a_model_that_fails_is_reported_with_the_others(cli, table):
    rows = table(f"{cli.folder}/more.py:broken models.py:mlp absent.json", status=2)
    assert picked(rows, "status", "macs") == [("failed", ""), ("ok", str(MLP)), ("failed", "")]
    assert "no weights here" in rows[0]["notes"] and "No such file" in rows[2]["notes"]
    assert "no weights here" in cli.last.err and str(cli.folder) not in cli.last.out


def test_a_model_that_exits_fails_and_passes_no_check(cli, table):
    rows = table("more.py:leaving models.py:mlp", status=2)
    assert picked(rows, "status") == [("failed",), ("ok",)] and "called sys.exit(0)" in rows[0]["notes"]
    status, _, err = cli("check more.py:leaving --macs 1")
    assert status == 2 and "called sys.exit(0)" in err


def test_a_factory_changes_nothing_for_later_rows(table):
    before, meddling, after = table("A=models.py:mlp more.py:meddling B=models.py:mlp --gpu h100 --batch 10000000")
    assert meddling["input"] == "10000000x7 float16" and after["input"] == "10000000x7"
    assert after["predicted_ms"] == before["predicted_ms"]
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize("sibling", ["parts.py", "parts/__init__.py"])
def test_two_projects_have_modules_of_one_name(cli, table, sibling):
    for project, width in (("old", 5), ("new", 9)):
        cli.write(f"{project}/{sibling}", f"WIDTH = {width}")
        cli.write(f"{project}/net.py", "import torch, parts\nbuild = lambda: torch.nn.Linear(7, parts.WIDTH)")
    cli.write(
        "wrap.py",
        """
        import sys

        def build(project):
            sys.path.append(project)
            import net
            return net.build()
        """,
    )
    wrapped = "'wrap.py:build --arg project=old' 'wrap.py:build --arg project=new'"
    rows = table(f"old/net.py:build new/net.py:build {wrapped}")
    assert [int(row["macs"]) for row in rows] == [7 * 5, 7 * 9, 7 * 5, 7 * 9]
    assert f"MACs {7 * 5} {7 * 9}" in " ".join(cli("diff old/net.py:build new/net.py:build").out.split())


def test_a_module_sets_its_dtype_for_each_of_its_rows(cli, table):
    cli.write(
        "doubled.py", "import torch\ntorch.set_default_dtype(torch.float64)\nbuild = lambda: torch.nn.Linear(7, 5)"
    )
    rows = table("doubled:build models.py:mlp doubled:build")
    assert [row["input"] for row in rows] == ["1x7 float64", "1x7", "1x7 float64"]


def test_a_file_that_registers_something_can_have_several_rows(cli, table, monkeypatch):
    monkeypatch.setattr("handles.registry._registered", {})
    registers = "import handles\nhandles.register('table_test::{}')(lambda op: handles.Cost())\n"
    cli.write("ops.py", registers.format("first"))
    cli.write("net.py", f"import ops, torch\n{registers.format('second')}build = lambda n: torch.nn.Linear(7, n)")
    rows = table("'net.py:build --arg n=5' net.py:build --arg n=9 --gpu t4,h100")
    assert [int(row["macs"]) for row in rows] == [7 * 5, 7 * 5, 7 * 9, 7 * 9]
    assert "net.py cannot be imported twice" in cli.last.err


def test_no_file_is_lost_if_all_fail(cli, table):
    before = table("models.py:mlp")
    assert table("more.py:broken", status=2) == before and "there is no table" in cli.last.err


def test_incomplete_and_data_dependent_counts(table):
    rows = table("models.py:mystery more.py:branching models.py:mlp --strict", status=1)
    assert picked(rows, "status", "best") == [("incomplete", "params"), ("ok", "macs"), ("ok", "")]
    assert "depends on the data" in rows[1]["notes"]


def test_predictions_are_those_of_estimate(cli, table):
    loop = "--batch 4 --train --autocast float16"
    rows = table(f"models.py:mlp --gpu t4,h100 --memory {loop}")
    assert cli(f"estimate models.py:mlp --gpu h100 {loop} -o e.json").status == 0
    expected = Estimate.load("e.json")
    assert picked(rows, "gpu", "pass") == [("t4", "training step"), ("h100", "training step")]
    assert picked(rows, "predicted_ms", "predicted_peak_memory")[1] == (str(expected.ms), str(expected.memory.peak))
    assert picked(table("e.json models.py:mlp"), "predicted_ms") == [(str(expected.ms),), ("",)]


def test_latency_beside_a_prediction(cli, table):
    [row] = table("models.py:mlp --latency --repeats 3 --warmup 0 --gpu t4")
    assert float(row["measured_ms"]) > 0 and float(row["predicted_ms"]) > 0 and row["measured_on"].startswith("cpu")
    assert "median of 3 passes" in row["notes"]


def test_one_pass_has_no_spread(table):
    assert picked(table("models.py:mlp --latency --repeats 1 --warmup 0"), "measured_spread_ms") == [("",)]


def test_a_saved_profile_can_be_compared_and_checked(cli):
    assert cli("profile models.py:mlp --repeats 1 --peak-flops 1T --bandwidth 1G -o p.json").status == 0
    assert f"MACs {MLP} {WIDER}" in " ".join(cli("diff p.json models.py:wider").out.split())
    assert [cli(f"check p.json --macs {limit}").status for limit in (MLP, MLP - 1)] == [0, 1]


def test_a_model_that_cannot_be_run_keeps_its_counts(table, monkeypatch):
    monkeypatch.setattr("analyzer.cli.models.memory.free_memory", lambda: 2**20)
    [row] = table("models.py:mlp --batch 100000 --latency", status=2)
    assert row["macs"] == str(100_000 * MLP) and "no latency" in row["notes"] and "measured_ms" not in row


def test_a_model_is_freed_before_the_next_is_built(table, monkeypatch):
    monkeypatch.setattr(sys, "watched", weakref.WeakSet(), raising=False)
    monkeypatch.setattr(sys, "alive_at_build", [], raising=False)
    table("more.py:watched more.py:watched more.py:watched")
    assert sys.alive_at_build == [0, 0, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o t.json", "use .txt, .md, .csv or .tex"),
        ("-o absent/t.tex", "does not exist"),
        ("-o folder.tex", "it is a directory"),
        ("--unit GB", "no unit named 'GB'"),
        ("models.py:mlp --names A,B,C", "3 names for 2 models"),
        ("B=models.py:mlp --names A,B", "keep one"),
        ("B=", "lacks a MODEL"),
        ("'models.py:mlp --batch x'", "in the row 'models.py:mlp --batch x'"),
        ("'models.py:mlp --memory'", "unrecognized arguments: --memory"),
        ("--gpu h1000", "h100"),
        ("--autocast float16", "--autocast needs --gpu"),
        ("--gpu t4 --device cpu", "does not go with --gpu"),
        ("--repeats 3", "--repeats needs --latency"),
        ("--latency --train", "--train does not go with --latency"),
        ("--latency --gpu t4 --compile", "only the prediction would have it"),
        ("--latency --device cuda:99", "cuda:99"),
    ],
)
def test_bad_options_are_refused_before_any_model_is_built(cli, options, message):
    cli.write("loud.py", "open('built', 'w').close()")
    (cli.folder / "folder.tex").mkdir()
    assert message in cli.error(f"table loud.py:build {options}")
    assert not (cli.folder / "built").exists()


def test_options_do_not_apply_to_saved_results(cli):
    cli.report("models.py:mlp")
    assert "--gpu does not apply to last.json" in cli.error("table last.json --gpu t4")
    assert "--batch does not apply to last.json" in cli.error("table 'last.json --batch 2' models.py:mlp")
