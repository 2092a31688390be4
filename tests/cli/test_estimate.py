"""``estimate``, and ``check --gpu``. The figures are held to the library's, which has tests of its own."""

import runpy

import pytest
import torch

from analyzer.cli import limits
from analyzer.estimates import Estimate
from analyzer.estimator import estimate
from analyzer.predict.training import Training

NETS = """
    from torch import nn

    class Block(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512))

    def blocks():
        return nn.Sequential(Block(), Block())
"""
PARAMS = 2 * (2 * 512 * 2048 + 2048 + 512)
MODEL = "nets.py:blocks --seq 256"
SMALL = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 50}


@pytest.fixture
def predict(cli):
    cli.write("nets.py", NETS)
    cli.write("small.json", {"name": "small", "memory": "256MiB", "context": 0})
    cli.write("tiny.json", {"name": "tiny", "memory": "48MiB", "context": 0})

    def predict(line):
        cli.last = cli(f"estimate {line} -o last.json")
        assert cli.last.status == 0, cli.last.err
        return Estimate.load("last.json")

    return predict


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ("", {}),
        ("--autocast fp16", {"autocast": "float16"}),
        ("--train", {"training": Training("adamw")}),
        ("--train --optimizer none", {"training": Training(None)}),
        ("--optimizer adamw_bnb_8bit --accumulate 3", {"training": Training("adamw-8bit", accumulate=3)}),
        ("--checkpoint", {"training": Training(checkpoint=True)}),
        ("--checkpoint-modules 0,GELU", {"training": Training(checkpoint=("0", "GELU"))}),
        ("--master-weights --dtype bf16", {"training": Training(master_weights=True)}),
    ],
)
def test_the_options_are_the_librarys_arguments(cli, predict, options, settings):
    found = predict(f"--gpu 'A100 40GB' {options} {MODEL}")
    dtype = torch.bfloat16 if "--dtype" in options else torch.float32
    with torch.device("meta"):
        model, x = runpy.run_path("nets.py")["blocks"]().to(dtype), torch.ones(1, 256, 512, dtype=dtype)
    expected = estimate(model, x, gpu="a100-40gb", **settings)
    assert (found.training, found.autocast) == (expected.training, settings.get("autocast"))
    assert (found.memory.at_peak, found.memory.reserved) == (expected.memory.at_peak, expected.memory.reserved)
    assert ("so this is --train" in cli.last.err) == ("training" in settings and "--train" not in options)


def test_a_misfit_is_no_failure_but_for_check(cli, predict):
    found = predict(f"{MODEL} --gpu tiny.json --train")
    assert 4 * 4 * PARAMS > 48 * 2**20 and not found.fits and "Predicted not to fit on tiny" in cli.last.out
    status, out, _ = cli(f"check {MODEL} --gpu tiny.json --train")
    assert status == 1 and "FAILED: Predicted not to fit on tiny" in out and "optimizer state" in out
    assert found.remedies and all(remedy.change.split()[0] in out for remedy in found.remedies)
    status, out, _ = cli(f"check {MODEL} --gpu small.json --train")
    assert status == 0 and "ok: Predicted to fit on small" in out


def test_budgets_beside_a_gpu(cli, predict):
    found = predict(f"{MODEL} --gpu t4 --train")
    assert found.report.memory.peak < found.memory.peak
    for name in (f"{MODEL} --gpu t4 --train", "last.json"):
        assert cli(f"check {name} --params {PARAMS} --peak-memory {found.memory.peak}").status == 0
        assert cli(f"check {name} --params {PARAMS - 1}").status == 1
        status, out, _ = cli(f"check {name} --peak-memory {found.memory.peak - 1}")
        assert status == 1 and "FAILED: Predicted peak" in out


def test_an_unknown_operator_fails_strict_and_check(cli):
    lines = ("estimate", "estimate --strict", "check")
    assert [cli(f"{line} models.py:mystery --gpu t4").status for line in lines] == [0, 1, 1]


def test_the_largest_batch_fits_and_the_next_does_not(cli, predict):
    found = predict(f"{MODEL} --gpu small.json --train --batch max")
    batch = found.report.inputs[0].shape[0]
    assert batch > 2 and found.fits and cli.last.out.count(f"is predicted to fit is {batch}.") == 1
    assert found.notes[-1].startswith(f"The largest batch that is predicted to fit is {batch}.")
    assert not predict(f"{MODEL} --gpu small.json --train --batch {batch + 1}").fits


def test_where_no_batch_fits_the_first_is_shown_with_remedies(cli, predict):
    found = predict(f"{MODEL} --gpu tiny.json --train --batch max")
    assert "No batch is predicted to fit" in cli.last.out
    assert found.report.inputs[0].shape[0] == 1 and found.remedies


def test_a_search_stops_at_the_commands_limits(cli, predict, monkeypatch):
    monkeypatch.setitem(limits._SIZES, "batch", 4)
    assert "cannot be tried: --batch" in cli.error(f"estimate {MODEL} --gpu h100 --batch max")


def test_the_commands_notes_and_name_reach_the_estimate(cli, predict):
    found = predict("torch.nn:Linear --arg in_features=7 --arg out_features=5 --gpu t4")
    assert found.report.model_name == "torch.nn:Linear"
    assert found.notes.count("The model is built with in_features=7, out_features=5.") == 1


def test_a_saved_estimate_is_shown_converted_or_taken_for_its_report(cli, predict):
    table = predict(f"{MODEL} --gpu t4").table() + "\n"
    assert cli("last.json").out == cli("estimate last.json -o page.html").out == table
    assert "Predicted to fit" in (cli.folder / "page.html").read_text(encoding="utf-8")
    assert f"{256 * 4 * 512 * 2048:,}" in cli("last.json --by operator").out
    assert cli(f"diff last.json {MODEL}").status == 0
    for line in ("estimate last.json --gpu h100", "estimate last.json --checkpoint", "check last.json --gpu t4"):
        assert "does not apply to last.json" in cli.error(line)
    assert "flop-analyzer estimate" in cli.error("profile last.json")
    cli.report("models.py:mlp")
    assert "is a saved flop-analyzer report" in cli.error("estimate last.json --gpu t4")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("estimate", "--gpu is missing"),
        ("estimate --gpu rtx409", "rtx4090"),
        ("estimate --gpu t4 -o a.png", "the extension chooses the format"),
        ("estimate --gpu small.json -o ./small.json", "overwrite the file of --gpu"),
        ("estimate --gpu t4 --optimizer lion", "no optimizer named 'lion'"),
        ("estimate --gpu t4 --autocast float32", "autocast runs in bfloat16 or float16"),
        ("estimate --gpu t4 --accumulate 0", "at least 1"),
        ("estimate --gpu t4 --master-weights --optimizer none", "name one with --optimizer"),
        ("estimate --gpu t4 --lora-targets q_proj", "--lora-targets needs --lora"),
        ("estimate --gpu t4 --lora 8 --lora-dropout 1", "from 0 up to 1"),
        ("estimate --gpu t4 --lora 100000", "over the limit"),
        ("estimate --gpu t4 --past 9 --checkpoint", "--checkpoint is for training"),
        ("check --macs 1G --checkpoint", "--checkpoint needs --gpu"),
        ("check --macs 1G --train --optimizer adafactor", "adafactor needs --gpu"),
        ("check --gpu t4 --device cpu", "does not go with --gpu"),
        ("check --gpu rtx409", "rtx4090"),
    ],
)
def test_bad_options_are_refused_before_the_model_is_looked_for(cli, predict, line, said):
    assert said in cli.error(f"{line} absent.py:build")


@pytest.mark.parametrize(
    ("head", "given"),
    [
        ("MaskedLM", "labels=3x9:int64"),
        ("SequenceClassification", "labels=3:int64"),
        ("SequenceClassification --arg num_labels=1", "labels=3x1:float32"),
        ("TokenClassification", "labels=3x9:int64"),
        ("QuestionAnswering", "end_positions=3:int64"),
    ],
)
def test_a_model_of_transformers_computes_its_own_loss(cli, predict, head, given):
    pytest.importorskip("transformers")
    head, _, options = head.partition(" ")
    cli.write("bert/config.json", {**SMALL, "model_type": "bert", "architectures": [f"BertFor{head}"]})
    found = predict(f"bert --gpu t4 --train --batch 3 --seq 9 {options}")
    assert given in cli.last.out and "is given no" not in cli.last.err
    assert any("loss" in name or "entropy" in name for name in found.report.by_operator("flops"))


@pytest.mark.parametrize(
    ("options", "untried"),
    [
        ("--train", "LoRA (--lora), LoRA on quantized weights (--quantize), more GPUs (see plan)"),
        ("", "quantized weights (--quantize), more GPUs (--tp or --pp)"),
        ("--quantize int8", "more GPUs (--tp or --pp)"),
        ("--lora 2", "quantized weights (--quantize), more GPUs (see plan)"),
        ("--lora 2 --quantize nf4", "more GPUs (see plan)"),
        ("--input 1x2000000:int64", "more GPUs (--tp or --pp)"),  # the activations alone are too large
    ],
)
def test_a_misfit_names_what_was_not_tried(cli, predict, options, untried):
    """The embedding stays in float32, so the weights' bytes do not show that the Linear is quantized."""
    if "--lora" in options:
        pytest.importorskip("peft")
    cli.write("wide.py", "from torch import nn\nmodel = nn.Sequential(nn.Embedding(2**17, 256), nn.Linear(256, 256))")
    cli.write("card.json", {"name": "card", "memory": "60MiB", "context": 0})
    given = "" if "--input" in options else "--input 1x4:int64"
    assert f"Not tried: {untried}." in predict(f"wide.py:model --gpu card.json {given} {options}").table(width=None)


def test_a_smaller_input_is_named_where_the_weights_fit(predict):
    assert "Not tried: a smaller input, more GPUs" in predict("nets.py:blocks --seq 16384 --gpu tiny.json").table(
        width=None
    )


@pytest.mark.parametrize(("spare", "is_close"), [(2**20, True), (2**24, False)])
def test_a_largest_batch_that_is_close_gets_advice(cli, predict, spare, is_close):
    model = "nets.py:blocks --seq 4096"  # a sample takes over 64 MiB
    memory = predict(f"{model} --gpu h100").memory
    cli.write(
        "card.json",
        {"name": "card", "memory": memory.reserved - memory.context + spare, "context": 0, "capability": 9.0},
    )
    advice = "choose a smaller size that leaves a tenth of the memory spare"
    assert (advice in predict(f"{model} --gpu card.json --batch max").notes[-1]) == is_close
    assert (advice in cli(f"estimate {model} --gpu card.json,tiny.json --batch max").out) == is_close
