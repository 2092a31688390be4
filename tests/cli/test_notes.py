"""What the command says about a model is in its report, and so in every file."""

import pytest

from analyzer.cli.names import public_name

GPT2 = {"model_type": "gpt2", "n_embd": 8, "n_head": 2, "n_layer": 1, "n_positions": 16, "vocab_size": 11}
NANO = """
    import torch
    from torch import nn

    class GPT(nn.Module):
        def __init__(self, token=None, path=None):
            super().__init__()
            self.table, self.head = nn.Embedding(11, 7), nn.Linear(7, 11)

        def forward(self, idx, targets=None):
            if targets is None:
                return self.head(self.table(idx)[:, -1])
            return nn.functional.cross_entropy(self.head(self.table(idx)).flatten(0, 1), targets.flatten())
"""


@pytest.mark.parametrize(
    ("line", "extensions"),
    [
        ("aqlm", "json csv md tex html"),
        ("profile aqlm --repeats 1 --peak-flops 1T --bandwidth 1G", "json html"),
        ("scale aqlm --vary seq=2,4", "csv md txt"),
        ("diff aqlm aqlm", "md txt"),
    ],
)
def test_a_note_reaches_every_file(cli, line, extensions):
    pytest.importorskip("transformers")
    cli.write("aqlm/config.json", {**GPT2, "quantization_config": {"quant_method": "aqlm"}})
    files = [cli.folder / f"out.{extension}" for extension in extensions.split()]
    status, _, err = cli(line + "".join(f" -o {file.name}" for file in files))
    assert status == 0 and "built unquantized" in err
    assert all("built unquantized" in file.read_text(encoding="utf-8") for file in files)


def test_each_point_of_a_scale_has_the_notes_that_hold_for_it(cli):
    pytest.importorskip("transformers")
    cli.write("model/config.json", GPT2)
    assert cli("scale model --vary seq=17,4,18 -o out.csv").err.count("learned 16 positions") == 1
    rows = (cli.folder / "out.csv").read_text().splitlines()[1:]
    assert ["learned 16 positions" in row for row in rows] == [True, False, True]


def test_notes_about_the_build_are_kept(cli):
    assert "built with real weights" in cli.report("models.py:mlp --tracer jit").notes[-1]
    cli.write("job.py", "from torch import nn\nclass Job(nn.Linear):\n    def train(self, data=None): 1 / 0")
    assert "Job.train" in cli.report("job.py:Job --arg in_features=7 --arg out_features=5").notes[-1]


def test_a_training_step_without_targets_is_noted(cli):
    cli.write("nano.py", NANO)
    for options in ("--seq 9", "--input 1x9:int64"):
        assert "is given no targets" in cli.report(f"nano.py:GPT --train {options}").notes[-1]
    assert not cli.report("nano.py:GPT").notes
    for targets in ("1x9:int64", "targets=1x9:int64"):
        report = cli.report(f"nano.py:GPT --train --input 1x9:int64 --input {targets}")
        assert (report.notes, report.total(phase="forward")) == ((), 9 * 7 * 11)


def test_a_classifier_of_transformers_without_labels_is_noted(cli):
    pytest.importorskip("transformers")
    cli.write("model/config.json", {**GPT2, "architectures": ["GPT2ForTokenClassification"]})
    assert "is given no labels" in cli.report("model --train").notes[-1]
    cli.write("model/config.json", GPT2)
    assert not any("is given no" in note for note in cli.report("model --train").notes)


def test_a_report_names_its_model_and_arguments_without_folders_or_secrets(cli):
    cli.write("nano.py", NANO)
    assert cli.report("./nano.py:GPT").model_name == "./nano.py:GPT"
    report = cli.report(f"'{cli.folder}/nano.py:GPT' --arg token=hf_abc --arg 'path={cli.folder}/a.yaml'")
    assert (report.model_name, report.notes) == (
        "nano.py:GPT",
        ("The model is built with token='...', path='a.yaml'.",),
    )
    assert cli.folder.name not in (cli.folder / "last.json").read_text()


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("timm:resnet18.a1_in1k", "timm:resnet18.a1_in1k"),
        ("hf:https://huggingface.co/a/b", "hf:https://huggingface.co/a/b"),
        ("hf:/data/me/llama/", "hf:llama"),
        ("~/private/net.pt2", "net.pt2"),
        ("~/config.json", "config.json"),
        (r"C:\Users\me\net.py:build", "net.py:build"),
    ],
)
def test_names(typed, name):
    assert public_name(typed) == name
