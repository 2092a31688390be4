"""``profile`` takes real memory, so it says so first, and refuses what would not fit."""

import pytest
import torch

from analyzer.cli.models import memory, weights
from analyzer.cli.models.memory import free_memory
from analyzer.measure import Profile

QUICK = "--warmup 0 --repeats 1 --peak-flops 1T --bandwidth 1G"
NETS = """
    import sys
    from torch import nn

    def build(width):
        model = nn.Linear(width, width, bias=False)
        print("weightless" if model.weight.is_meta else "allocated", file=sys.stderr)
        return model

    def read(width):
        model = build(width)
        model.weight[0, 0].item()
        return model
"""


@pytest.fixture(autouse=True)
def nets(cli, monkeypatch):
    cli.write("nets.py", NETS)
    monkeypatch.setattr(weights, "UNASKED_LIMIT", 2**20)
    monkeypatch.setattr(memory, "free_memory", lambda: 8 * 2**20)


def test_a_small_model_is_built_once_without_a_word(cli):
    assert cli(f"profile nets.py:build --arg width=8 {QUICK}")[::2] == (0, "allocated\n")


@pytest.mark.parametrize(("name", "size"), [("build", "about 4"), ("read", "over 1 MiB")])
def test_a_large_model_is_announced_before_it_is_allocated(cli, name, size):
    status, _, err = cli(f"profile nets.py:{name} --arg width=1024 {QUICK} -o p.json")
    assert status == 0 and err.index(f"is given {size}") < err.index("allocated")
    assert any(size in note for note in Profile.load("p.json").report.notes)


@pytest.mark.parametrize("options", ["--arg width=2048", "--arg width=1024 --batch 1024"])
def test_weights_or_activations_that_do_not_fit_are_not_allocated(cli, options):
    status, _, err = cli(f"profile nets.py:build {options}")
    assert status == 2 and "only 8 MiB of this machine's memory is free" in err and "allocated" not in err


def test_a_small_model_on_too_large_an_input_is_not_run(cli, monkeypatch):
    monkeypatch.setattr("analyzer.measure.profile", pytest.fail)
    assert "memory is free" in cli.error("profile models.py:conv --resolution 1024")


def test_on_a_gpu_the_pass_must_fit_there(cli, monkeypatch):
    monkeypatch.setattr("analyzer.measure.clocks.find_device", torch.device)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**20, 2**30))
    assert "only 1 MiB is free on cuda:0" in cli.error("profile models.py:conv --resolution 512 --device cuda:0")


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 9000 * 1024),
        ({"memory.max": "max\n", "memory.stat": "anon 5\n"}, 9000 * 1024),
        ({"memory.max": "7000\n", "memory.stat": "anon 500\nfile 6000\n"}, 6500),
        ({"memory/memory.limit_in_bytes": "7000\n", "memory/memory.stat": "rss 1\ntotal_rss 500\n"}, 6500),
    ],
)
def test_free_memory_is_the_machines_or_the_containers(cli, monkeypatch, files, free):
    for name, text in {"meminfo": "MemFree: 10 kB\nMemAvailable:    9000 kB\n", **files}.items():
        cli.write(name, text)
    monkeypatch.setattr(memory, "_MEMINFO", cli.folder / "meminfo")
    monkeypatch.setattr(memory, "_CGROUP", cli.folder)
    assert free_memory() == free
