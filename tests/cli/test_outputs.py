"""No subcommand writes over a file of the model."""

import os

import pytest

CONFIG = {"model_type": "llama"}


@pytest.mark.parametrize(
    ("line", "own"),
    [
        ("model -o model/config.json", "model/config.json"),
        ("hf:model -o ./model/../model/config.json", "model/config.json"),
        ("model/config.json -o link.json", "model/config.json"),
        ("model -o ~/model/config.json", "model/config.json"),
        ("model -o hard.md", "model/config.json"),
        ("model -o model/tokenizer.json", "model/tokenizer.json"),
        ("models.py:mlp -o model/config.json", "model/config.json"),
        ("models.py:mlp -o code.md", "models.py"),
        ("models:mlp -o code.md", "models.py"),
        ("models.py:mlp --arg sizes=sizes.json -o sizes.json", "sizes.json"),
        ("net.pt -o archive.csv", "net.pt"),
        ("last.json -o last.json", "last.json"),
        ("profile model -o link.json", "model/config.json"),
        ("scale net.pt --vary batch=1,2 -o archive.csv", "net.pt"),
        ("diff last.json models.py:mlp -o code.md", "models.py"),
        ("check model --baseline link.json --update", "model/config.json"),
    ],
)
def test_a_models_own_file_is_not_overwritten(cli, monkeypatch, line, own):
    monkeypatch.setenv("HOME", str(cli.folder))
    cli.report("models.py:mlp")
    for name, text in {
        "model/config.json": CONFIG,
        "model/tokenizer.json": {},
        "sizes.json": {},
        "net.pt": "PK",
    }.items():
        cli.write(name, text)
    for link, target in {"link.json": "model/config.json", "code.md": "models.py", "archive.csv": "net.pt"}.items():
        os.symlink(target, link)
    os.link("model/config.json", "hard.md")
    before = (cli.folder / own).read_bytes()
    assert "overwrite a model's own file" in cli.error(line)
    assert (cli.folder / own).read_bytes() == before


def test_an_older_result_beside_the_model_is_overwritten(cli):
    pytest.importorskip("transformers")
    cli.write("model/config.json", {"model_type": "gpt2", "n_embd": 8, "n_head": 2, "n_layer": 1})
    assert [cli("model -o model/cost.json").status for _ in range(2)] == [0, 0]
