import errno
import re
import subprocess
import sys
from pathlib import Path

import pytest

from analyzer.cli import main
from analyzer.measure import Profile

SAMPLE = str(Path(__file__).parents[1] / "files" / "profile_v1.json")
QUICK = ["--resolution", "32", "--warmup", "0", "--repeats", "1", "--peak-flops", "1.5T", "--bandwidth", "20 GB/s"]


def rows(text):
    return [line.split() for line in text.split("---\n")[1].split("\n\n")[0].splitlines()]


def test_resnet18s_convolutions_slowest_first(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    files = ["-o", tmp_path / "p.json", "-o", tmp_path / "p.svg"]
    words = ["profile", "resnet18", "--device", "cpu", "--only", "Conv2d", "--sort", *QUICK, *files]
    done = subprocess.run([sys.executable, "-m", "analyzer", *words], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert [row[1] for row in rows(done.stdout)] == ["Conv2d"] * 20
    times = [float(row[2].replace(",", "")) for row in rows(done.stdout)]
    assert times == sorted(times, reverse=True)
    saved = Profile.load(tmp_path / "p.json")
    assert (len(saved["tops_list"]), saved.timings.roof[:2], saved.timings.repeats) == (20, (1.5e12, 20e9), 1)
    assert "<svg" in (tmp_path / "p.svg").read_text()


@pytest.mark.parametrize(
    ("words", "names"),
    [
        (["--sort", SAMPLE, "--top", "2"], ["stem", "block.twice"]),
        ([SAMPLE, "--sort", "flops", "--top", "1"], ["block.twice"]),
        ([SAMPLE, "--only", "Block, GRU", "--depth", "1"], ["(total)", "block"]),
    ],
)
def test_a_saved_profile_is_a_model(capsys, words, names):
    assert main(["profile", *words]) == 0
    assert [row[0] for row in rows(capsys.readouterr().out)] == names


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["resnet18", "--device", "cuda:99"], "'cuda:99' is not available"),
        (["resnet18", "--only", "Conv2D"], "'Conv2d'"),
        (["resnet18", "--sort", "speed"], "no sort order named 'speed'"),
        (["resnet18", "--repeats", "0"], "--repeats"),
        (["resnet18", "--bandwidth", "fast"], "cannot read the rate"),
        (["resnet18", "-o", "p.xlsx"], "the extension chooses the format"),
        ([SAMPLE, "--repeats", "3"], "--repeats does not apply"),
        ([SAMPLE, "--sort", "--depth", "1"], "keep one"),
    ],
)
def test_bad_input_gets_one_line_before_any_run(capsys, monkeypatch, words, message):
    monkeypatch.setattr("analyzer.measure.profile", pytest.fail)
    assert main(["profile", *words]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


@pytest.mark.parametrize("extension", ["txt", "md", "tex", "csv"])
def test_a_file_has_the_rows_that_were_asked_for(tmp_path, extension):
    def written(*options):
        assert main(["profile", SAMPLE, *options, "-o", str(tmp_path / f"p.{extension}")]) == 0
        text = (tmp_path / f"p.{extension}").read_text()
        assert "Measured on cpu" in text
        return re.findall("stem|twice|head", text)

    assert written() == ["stem", "twice", "head"]
    assert written("--depth", "1") == ["stem", "head"]
    assert written("--sort", "flops", "--top", "2") == ["twice", "stem"]
    assert written("--only", "Block") == ["twice"]
    assert written("--only", "GRU") == []


def test_the_table_is_shown_even_if_a_file_cannot_be_written(capsys, monkeypatch, tmp_path):
    def fill_the_disk(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.replace", fill_the_disk)
    assert main(["profile", SAMPLE, "-o", str(tmp_path / "p.json")]) == 2
    assert "Plain latency" in capsys.readouterr().out


@pytest.mark.parametrize("option", ["--generate 4", "--steps 4", "--quantize int8"])
def test_what_is_not_one_real_pass_is_refused(cli, option):
    assert f"{option.split()[0]} does not apply to profile" in cli.error(f"profile models.py:mlp {option}")
