"""``estimate`` with a row for each GPU. The rows are held to the estimates for one GPU."""

import csv

import pytest

from analyzer.predict.catalog import GPUS

NETS = """
    import sys
    import torch
    from torch import nn

    def plain():
        print("building", file=sys.stderr)
        return nn.Linear(512, 2048).cuda()

    def by_capability():
        return nn.Linear(512, 2048).to(torch.float16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float32)

    def by_properties():
        major = torch.cuda.get_device_properties(0).major
        return nn.Linear(512, 2048).to(torch.float16 if major >= 8 else torch.float32)
"""
PICKY = """
    import torch
    assert torch.cuda.get_device_capability() >= (8, 0), "needs Ampere"
    model = torch.nn.Linear(7, 5)
"""


@pytest.fixture
def rows(cli):
    cli.write("nets.py", NETS)
    for name, memory in (("tiny", "2MiB"), ("small", "64MiB"), ("large", "128MiB")):
        cli.write(f"{name}.json", {"name": name, "like": "l4", "memory": memory, "context": 0})

    def rows(line, status=0):
        cli.last = cli(f"estimate {line} -o rows.csv")
        assert cli.last.status == status, cli.last.err
        with open("rows.csv", encoding="utf-8") as stream:
            return [row for row in csv.DictReader(stream) if not row["remedy"]]

    return rows


def test_each_row_is_that_gpus_estimate_and_the_model_is_built_once(cli, rows, monkeypatch):
    model = "nets.py:plain --batch 64 --samples 1M"
    alone = [*rows(f"{model} --gpu t4 --price 2"), *rows(f"{model} --gpu tiny.json --price 3")]
    monkeypatch.setattr("analyzer.remedies._Trials", None)
    assert rows(f"{model} --gpu 'T4, tiny.json' --price 2,3 -o rows.md") == alone
    assert [(row["predicted_fits"], row["price"]) for row in alone] == [("1", "2.0"), ("0", "3.0")]
    assert cli.last.err.count("building") == 1
    assert "| tiny " in (cli.folder / "rows.md").read_text(encoding="utf-8")


def test_all_gpus_with_a_price_for_some(rows):
    found = rows("models.py:mlp --gpu all --gpu small.json --gpu t4 --samples 1M --price 'RTX 4090=0.4,small=1'")
    assert [row["gpu"] for row in found] == [*GPUS, "small"]
    assert {row["gpu"]: row["price"] for row in found if row["predicted_cost"]} == {"rtx4090": "0.4", "small": "1.0"}


def test_each_gpu_has_its_own_largest_batch(rows):
    model = "nets.py:plain --seq 256 --batch max"
    found = [int(row["predicted_largest_batch"]) for row in rows(f"{model} --gpu tiny.json,small.json,large.json")]
    assert 0 == found[0] < found[1] < found[2] == int(rows(f"{model} --gpu large.json")[0]["predicted_largest_batch"])


@pytest.mark.parametrize("factory", ["by_capability", "by_properties"])
def test_a_model_that_asks_about_the_gpu_is_built_for_each(rows, factory):
    sizes = [int(row["predicted_parameters"]) for row in rows(f"nets.py:{factory} --gpu t4,l4")]
    assert sizes == [4 * 513 * 2048, 2 * 513 * 2048]


def test_a_gpu_that_fails_does_not_lose_the_others(cli, rows):
    cli.write("picky.py", PICKY)
    found = rows(f"{cli.folder}/picky.py:model --gpu t4,l4,v100", status=2)
    assert [row["predicted_fits"] for row in found] == ["", "1", ""]
    assert "No estimate for t4: importing picky.py raised AssertionError" in cli.last.out
    assert "error: there is no estimate for t4, v100" in cli.last.err
    assert "needs Ampere" in cli.error("estimate picky.py:model --gpu t4,v100")
    assert "use --samples" in cli.error("estimate models.py:mlp --gpu t4,l4 --tokens 1B")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("estimate --gpu t4,l4", "no file named 'absent.py'"),
        ("estimate --gpu t4,,l4", "a comma between each two"),
        ("estimate --gpu t4,rtx409", "rtx4090"),
        ("estimate --gpu t4,mine.json", "two different GPUs named 't4'"),
        ("estimate --gpu t4,l4 -o a.json", "for several, use .txt, .csv, .md or .tex"),
        ("estimate --gpu all -o a.html", "for several, use .txt, .csv, .md or .tex"),
        ("estimate --gpu l4,mine.json -o mine.json", "overwrite the file of --gpu"),
        ("estimate --gpu t4,l4,h100 --samples 1M --price 1 --price 2", "2 prices for 3 GPUs"),
        ("check --gpu t4 --gpu l4", "check holds a model to one GPU"),
    ],
)
def test_bad_input_is_refused(cli, line, said):
    cli.write("mine.json", {"name": "t4", "memory": "8GiB"})
    assert said in cli.error(f"{line} absent.py:build")
