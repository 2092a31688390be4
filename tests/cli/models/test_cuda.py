"""Factories that are written for a GPU."""

import pytest
import torch

from analyzer.cli.models import weights

without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="it tests what happens without a GPU")

NETS = """
    import sys
    import torch
    from torch import nn

    device = "cuda" if torch.cuda.is_available() else "cpu"

    def careful():
        print("on", device, file=sys.stderr)
        model = nn.Sequential(nn.Linear(7, 500), nn.Dropout(0.5)).to(device)
        return model, torch.ones(3, 7, device=device)

    def blunt():
        return nn.Linear(7, 5).cuda(), torch.ones(3, 7, device="cuda")

    def huge():
        model = nn.Sequential(*(nn.Linear(2**15, 2**15, bias=False, device="cuda") for _ in range(64)))
        assert not any(weight.untyped_storage().device.type == "cpu" for weight in model.parameters())
        return model.to(torch.device("cuda:0")), torch.ones(3, 2**15).cuda()

    class Late(nn.Linear):
        def forward(self, x):
            return super().forward(x.cuda())

    def late():
        return Late(7, 5)
"""


@pytest.fixture(autouse=True)
def nets(cli):
    cli.write("nets.py", NETS)


@without_a_gpu
def test_a_gpu_is_available_only_where_one_was_asked_for(cli):
    on_cpu = cli.report("nets.py:careful --train")
    assert (cli.last.err, on_cpu.memory.device) == ("on cpu\n", "cpu")
    on_cuda = cli.report("nets.py:careful --train --device cuda")
    assert (cli.last.err, on_cuda.memory.device) == ("on cuda\n", "cuda")
    # Dropout keeps a mask of floats on the CPU, and one of booleans on CUDA.
    assert on_cpu.memory.saved - on_cuda.memory.saved == 3 * 500 * (4 - 1)
    for line in ("estimate nets.py:careful --gpu t4", "check nets.py:careful --gpu t4"):
        assert cli(line)[::2] == (0, "on cuda\n")
    assert not torch.cuda.is_available()


@pytest.mark.parametrize("name", ["blunt", "late --batch 3"])
def test_a_model_that_asks_for_cuda_gets_it_with_a_note(cli, name):
    report = cli.report(f"nets.py:{name}")
    assert (report.macs, report.memory.device) == (3 * 7 * 5, "cuda")
    assert sum("CUDA" in note for note in report.notes) == 1


def test_the_cpu_can_be_insisted_on(cli):
    assert cli.report("nets.py:blunt --device cpu").memory.device == "cpu"
    assert "but --device cpu was given" in cli.error("nets.py:late --device cpu")


def test_weights_on_the_gpu_are_not_allocated(cli):
    assert cli.report("nets.py:huge").memory.params == 64 * 2**30 * 4


def test_the_other_counting_commands_take_the_device(cli):
    for line in ("diff nets.py:careful nets.py:blunt", "scale nets.py:careful --vary batch=1,2,3"):
        status, _, err = cli(f"{line} --device cuda")
        assert status == 0 and "on cuda" in err
    assert cli("check nets.py:careful --macs 11K --device cuda")[::2] == (0, "on cuda\n")


def test_a_large_model_that_is_made_on_import_loses_its_weights(cli, monkeypatch):
    monkeypatch.setattr(weights, "UNASKED_LIMIT", 2**20)
    cli.write("made.py", "from torch import nn\nmodel = nn.Linear(700, 500).cuda()\nprint(model.weight.is_meta)")
    report = cli.report("made.py:model")
    assert (report.macs, report.memory.device) == (700 * 500, "cuda") and "True" in cli.last.err
    assert any("imported again without them" in note for note in report.notes)
    assert cli.report("made.py:model --real-weights").macs == 700 * 500 and "False" in cli.last.err


@without_a_gpu
def test_profile_gets_no_pretence(cli):
    quick = "--warmup 0 --repeats 1 --peak-flops 1T --bandwidth 1G"
    assert cli(f"profile nets.py:careful {quick}")[::2] == (0, "on cpu\n")
    for name in ("blunt", "late"):
        assert "torch finds no GPU here" in cli.error(f"profile nets.py:{name} {quick}")
