"""--tokens, --samples, --price and --measured, on a saved step of 800 ms with 4,000 tokens in 8 samples."""

import json
from dataclasses import replace

import pytest

from analyzer.estimates import Estimate
from tests.render.estimate_samples import fitting, timed


@pytest.fixture
def ask(cli):
    timed().save("step.json")

    def ask(options):
        cli.last = cli(f"estimate step.json {options} -o asked.json")
        assert cli.last.status == 0, cli.last.err
        return json.loads((cli.folder / "asked.json").read_text())["asked"]

    return ask


@pytest.mark.parametrize(
    ("field", "value", "option", "spellings"),
    [
        ("predicted_gpu_hours", 2e12 / 5000 / 3600, "--tokens", ["2T", "2t", "2e12", "2000B", "2 T tokens"]),
        ("predicted_gpu_hours", 1.28e6 / 10 / 3600, "--samples", ["1.28M", "1,280,000", "1_280_000", "1280k"]),
        ("predicted_cost", 2.5, "--samples 36000 --price", ["2.5", "$2.50", "2.5/h", "My Card = 2.5"]),
        ("measured_mfu", 28.4 / 71 / 0.85, "--measured", ["850ms", "850 MS", ".85s", "850000us", "8.5e5µs"]),
    ],
)
def test_spellings_agree(ask, field, value, option, spellings):
    assert [ask(f"{option} '{text}'")[field] for text in spellings] == pytest.approx([value] * len(spellings))


def test_the_answers_are_printed_and_saved_but_are_no_part_of_the_estimate(cli, ask):
    ask("--tokens 36B --price 2 --measured 1s --depth 1 -o a.md -o a.tex -o a.csv -o a.html")
    for text in (cli.last.out, *(path.read_text(encoding="utf-8") for path in cli.folder.glob("a.*"))):
        assert "2,000 GPU-hours" in text and "4,000 (range" in text and "From the measured time: MFU 40.0" in text
    assert "layers " in cli.last.out and "down" not in cli.last.out
    assert Estimate.load("asked.json") == timed()


@pytest.mark.parametrize(
    ("estimate", "options", "said"),
    [
        (timed(tokens=None), "--tokens 1B", "--tokens does not apply to saved.json"),
        (timed(samples=None), "--samples 1M", "shows no batch"),
        (fitting(), "--measured 1s", "the estimate for my card has none"),
        (replace(timed(), compiled=False), "--compile", "--compile does not apply to saved.json"),
    ],
    ids=["tokens", "samples", "no time", "compile"],
)
def test_a_question_without_an_answer_is_refused(cli, estimate, options, said):
    estimate.save("saved.json")
    assert said in cli.error(f"estimate saved.json {options} -o out.md")
    assert not (cli.folder / "out.md").exists()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--price 2", "add --tokens or --samples"),
        ("--tokens 1B --samples 1M", "not allowed with"),
        ("--tokens 0", "1 or more"),
        ("--tokens 1,500B", "not a clear number of tokens"),
        ("--samples 1M --price 2,50", "2 prices for 1 GPU;"),
        ("--samples 1M --price t4=2,50", "write 2.5, not 2,5"),
        ("--samples 1M --price free", "cannot read the price 'free'"),
        ("--samples 1M --price h100=2", "not among the GPUs"),
        ("--samples 1M --price t4=2 --price 'Tesla T4=3'", "gives t4 twice"),
        ("--measured 850", "with its unit"),
        ("--measured 0s", "above 0"),
        ("--measured 1s --gpu l4", "the time on one GPU"),
        ("--measured 1s --batch max", "the time at one batch"),
        ("--depth 2 --gpu l4", "shown for one GPU"),
    ],
)
def test_bad_options_are_refused_before_the_model_is_looked_for(cli, options, said):
    assert said in cli.error(f"estimate absent.py:build --gpu t4 {options}")


def test_what_the_names_show_is_refused_at_once(cli):
    cli.write("bare.json", {"name": "bare", "memory": "8GiB"})
    assert "peak_flops and bandwidth of bare" in cli.error("estimate absent.py:build --gpu bare.json --samples 1M")
    for model in ("resnet50", "timm:absent"):
        assert "use --samples" in cli.error(f"estimate {model} --gpu t4 --tokens 1B")
