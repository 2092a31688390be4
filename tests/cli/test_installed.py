"""The installed command, in a process of its own. Those that need torch take seconds each, so they are few."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from analyzer import Report

PROFILE = Path(__file__).parents[1] / "files" / "profile_v1.json"
COMMAND = shutil.which("flop-analyzer", path=sysconfig.get_path("scripts")) or shutil.which("flop-analyzer")


def run(line, *, start=None, stdout=subprocess.PIPE, **env):
    assert start or COMMAND, "flop-analyzer is not installed; run pip install -e ."
    words = [*(start or [COMMAND]), *shlex.split(line)]
    return subprocess.run(words, stdout=stdout, stderr=subprocess.PIPE, text=True, env=os.environ | env, timeout=300)


@pytest.mark.parametrize(
    "line",
    [
        *(f"{command} --help" for command in ("", "diff", "scale", "check", "profile", "estimate", "gpus")),
        "--version",
        "last.json -o a.md -o a.html",
        "profile.json -o a.html",
        "profile profile.json --sort",
        "diff last.json last.json",
        "check last.json --macs 1K --baseline last.json",
        "estimate.json -o a.html",
    ],
)
def test_help_and_saved_reports_need_no_torch(cli, line):
    cli.report("models.py:mlp")
    shutil.copy(PROFILE, "profile.json")
    shutil.copy(PROFILE.with_name("samples") / "estimate-v1.json", "estimate.json")
    done = run(line, PYTHONPROFILEIMPORTTIME="1")
    imported = {entry.rpartition("|")[2].strip() for entry in done.stderr.splitlines()}
    assert done.returncode == 0 and done.stdout, done.stderr[-500:]
    assert "analyzer.cli" in imported and "torch" not in imported


def test_a_torchvision_name_to_a_table_and_a_file(cli):
    pytest.importorskip("torchvision")
    done = run("resnet50 --strict -o resnet50.json", TORCH_HOME=str(cli.folder / "downloads"))
    assert (done.returncode, done.stderr) == (0, "")
    assert "4,089,184,256" in done.stdout and Report.load("resnet50.json").params == 25_557_032
    assert not (cli.folder / "downloads").exists()


def test_gpt2_from_the_hub(cli):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("openai-community/gpt2", "config.json", cache_dir=cli.folder / "probe")
    except hub.errors.LocalEntryNotFoundError as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    done = run("hf:openai-community/gpt2 --seq 1024", HF_HUB_CACHE=str(cli.folder / "hub"))
    macs = 1024 * (12 * (12 * 768**2 + 2 * 1024 * 768) + 768 * 50257)
    assert done.returncode == 0, done.stderr
    assert f"{macs:,}" in done.stdout and "input_ids=1x1024:int64" in done.stdout and "h.0-11 x12" in done.stdout
    assert [path.name for path in (cli.folder / "hub").glob("*/snapshots/*/*")] == ["config.json"]


def test_a_training_step_of_a_factory_on_an_ascii_terminal(cli):
    cli.write("named.py", "from torch import nn\nclass Réseau(nn.Linear): pass\nbuild = lambda: Réseau(7, 5)")
    line = "named.py:build --input '(2, 7)' --train --optimizer adam --memory"
    done = run(line, start=[sys.executable, "-m", "analyzer"], PYTHONIOENCODING="ascii")
    assert (done.returncode, done.stderr) == (0, "")
    assert r"R\xe9seau, training step" in done.stdout and f"optimizer state {2 * 40 * 4} B" in done.stdout


def test_scale_with_a_plot(cli):
    pytest.importorskip("matplotlib")
    done = run("scale models.py:attention --input 1x4x8 --vary seq=4,8,16,32 -o plot.png")
    assert done.returncode == 0 and "MACs = 16*seq**2 + 512*seq" in done.stdout
    assert (cli.folder / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_diff_and_check_by_exit_status(cli):
    cli.report("models.py:wider").save("wider.json")
    cli.report("models.py:mlp")
    assert "| 3      | added " in run("diff last.json wider.json --markdown").stdout
    assert run("check models.py:mlp --macs 50 --baseline last.json").returncode == 0
    assert run("check wider.json --baseline last.json").returncode == 1
    done = run("check last.json --macs lots")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)


def test_a_checkpoint_gets_one_line(cli):
    import torch

    torch.save({"weight": torch.ones(3)}, "weights.pt")
    done = run("weights.pt")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1) and "state_dict" in done.stderr


@pytest.mark.skipif(os.name == "nt", reason="Windows reports a closed pipe differently")
def test_a_closed_pipe_costs_no_file_and_prints_no_error(cli):
    cli.report("models.py:mlp")
    read, write = os.pipe()
    os.close(read)
    done = run("last.json -o kept.md", stdout=write)
    os.close(write)
    assert (done.returncode, done.stderr) == (141, "")
    assert (cli.folder / "kept.md").exists()
