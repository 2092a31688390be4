"""``plan``, and the options of ``estimate`` for many GPUs."""

import csv

import pytest

from analyzer import Estimate, Parallel
from tests.decoders import config_of
from tests.tensor_parallel.ranks import needs_dtensor

PLAN = "plan llama --gpu h100 --gpus 2 --global-batch 4 --seq 16"


@pytest.fixture(autouse=True)
def llama(cli):
    config_of("llama", vocab_size=64).save_pretrained("llama")


def test_each_row_can_be_run_as_an_estimate(cli):
    out = cli(f"{PLAN} --tokens 1T --price 2.5 --master-weights --dtype bf16 --top=3 -o plans.csv").out
    with open("plans.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert "fastest 3" in out and any(
        {"DP", "Checked", "Days", "Cost"} <= set(line.split()) for line in out.splitlines()
    )
    hours = 2 * 1e12 / float(rows[0]["predicted_tokens_per_second"]) / 3600
    assert float(rows[0]["predicted_cost"]) == pytest.approx(2.5 * hours)
    lines = {next(line for line in out.splitlines() if "flop-analyzer estimate" in line).split(maxsplit=1)[1]: rows[0]}
    for row in {(row["shard"], row["tensor"], row["pipeline"]): row for row in rows}.values():
        sizes = (
            "--dp {data} --shard {shard} --tp {tensor} --pp {pipeline} --batch {micro_batch} --accumulate {accumulate}"
        )
        line = f"estimate llama --gpu h100 --seq 16 --master-weights --dtype bf16 {sizes.format(**row)}"
        lines[line + " --checkpoint" * int(row["checkpoint"])] = row
    for line, row in lines.items():
        assert cli(f"{line} -o e.json").status == 0
        found = Estimate.load("e.json")
        assert (found.ms, found.memory.reserved) == (
            pytest.approx(float(row["predicted_ms"])),
            int(row["predicted_reserved"]),
        )


@needs_dtensor
def test_the_printed_command_runs_where_an_option_of_the_cluster_has_no_effect(cli):
    cluster = "--gpus 1 --network 1Gb/s --tp-plan 0=colwise,2=rowwise"
    out = cli(f"plan models.py:wider --gpu h100 --global-batch 1 {cluster}").out
    assert cli(out.split("flop-analyzer ")[1].splitlines()[0]).status == 0


def test_the_printed_command_leaves_an_input_alone_whose_batch_is_second(cli):
    with open("recurrent.py", "w", encoding="utf-8") as file:
        file.write("import torch\nmodel = torch.nn.GRU(8, 8)\n")
    out = cli("plan recurrent.py:model --input 5x2x8 --gpu h100 --gpus 2 --global-batch 4").out
    assert "Input: 5x2x8" in cli(out.split("flop-analyzer ")[1].splitlines()[0]).out


def test_the_options_make_a_parallel_and_gpu_hours_are_of_all(cli):
    line = "estimate llama --gpu h100 --seq 16 --train --dp 4 --shard FSDP --pp 2 --gpus-per-node 4 --network 100Gb/s"
    assert "fewer micro-batches than stages" in cli(f"{line} --tokens 1B -o e.json -o e.csv").out
    found = Estimate.load("e.json")
    assert found.parallel == Parallel(data=4, shard="full", pipeline=2, gpus_per_node=4, network=12.5e9)
    with open("e.csv", encoding="utf-8-sig") as file:
        [row] = csv.DictReader(file)
    assert float(row["predicted_gpu_hours"]) == pytest.approx(8 * 1e9 / found.tokens_per_second / 3600)


@needs_dtensor
def test_a_plan_for_tensor_parallelism_of_ones_own(cli):
    line = "estimate models.py:wider --gpu h100 --tp 2 --tp-plan 0=colwise,2=rowwise -o e.json"
    assert cli(line).status == 0
    assert Estimate.load("e.json").report.macs == 7 * 3 + 3 * 3 + 3 * 2


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (f"{PLAN} --batch 2", "chooses --batch itself"),
        (f"{PLAN} --accumulate 2", "chooses --accumulate itself"),
        (f"{PLAN} --generate 2", "--generate is inference"),
        (f"{PLAN} --past 0", "plan is for training"),
        (f"{PLAN} --price 2", "add --tokens"),
        (f"{PLAN} --tokens 1B --price 2,3", "2 prices for 1 GPU"),
        (f"{PLAN} --gpu l4", "one GPU"),
        (f"{PLAN} -o plans.json", ".csv"),
        ("plan llama --gpu h100 --gpus 2", "--global-batch"),
        ("estimate llama --gpu h100 --shard full", "add --dp"),
        ("estimate llama --gpu h100 --tp 2 --shard full", "--shard needs --dp"),
        ("estimate llama --gpu h100 --dp 2 --network 400", "400Gb/s"),
        pytest.param("estimate llama --gpu h100 --tp 3", "3", marks=needs_dtensor),
        ("estimate llama --gpu h100 --pp 2 --generate 3", "no pipeline"),
        pytest.param("estimate models.py:mlp --gpu h100 --tp 2", "--tp-plan", marks=needs_dtensor),
    ],
)
def test_refusals(cli, line, said):
    assert said in cli.error(line)


def test_the_help_names_no_option_that_plan_refuses(cli):
    words = set(cli("plan --help").out.replace(",", " ").replace(")", " ").split())
    assert "--price" in words and not words & {"--train", "--batch", "--accumulate", "--generate", "--past", "--steps"}
