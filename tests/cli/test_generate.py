"""``--generate``, the searches for a length, and ``--past`` for recurrent models."""

import csv
import re

import pytest

from analyzer import Estimate
from analyzer.cli.models import hf_cache
from benchmarks.oracle import reference_macs
from tests.decoders import config_of, decoder, prompt
from tests.trace.generation.test_steps import Generating


@pytest.fixture
def config(cli):
    def saved(kind, **fields):
        config_of(kind, **fields).save_pretrained(kind.replace(" ", "_"))
        return kind.replace(" ", "_")

    return saved


@pytest.mark.parametrize("kind", ["sliding", "t5"])
def test_the_count_is_that_of_a_real_run(cli, config, kind):
    report = cli.report(f"{config(kind)} --batch 2 --seq 7 --generate 45")
    assert report.macs == reference_macs(Generating(decoder(kind)), (prompt(2, 7), 45), {})
    assert "Prefill" in cli.last.out and "Decode" in cli.last.out and "real weights" not in cli.last.out


def test_only_the_last_logits_are_kept(cli, config):
    assert cli.report(f"{config('llama')} --seq 9 --generate 1").total(module="lm_head") == 24 * 53


def test_random_weights_do_not_end_the_text(cli, config):
    name = config("llama", vocab_size=3)  # so that the end token is soon chosen
    assert cli.report(f"{name} --seq 3 --generate 12 --real-weights").generation == (1, 3, 12)


def test_a_text_beyond_the_positions_gets_a_note(cli, config):
    name, said = config("llama", max_position_embeddings=20), "made for 20 positions"
    assert said not in cli(f"{name} --seq 10 --generate 11").err
    assert said in cli(f"{name} --seq 10 --generate 12").err


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("llama --generate 4 --train", "--train does not apply"),
        ("llama --generate 4 --past 8", "--past does not apply"),
        ("llama --generate 4 --tracer fx", "fx cannot follow"),
        ("llama --generate 0", "at least 1"),
        ("llama --generate 2000000", "over the limit"),
        ("llama --generate max", "not a whole number"),
        ("models.py:mlp --generate 4", "only models of transformers generate"),
        ("estimate llama --gpu h100 --generate 4 --lora 2", "--lora is for training"),
        ("estimate llama --gpu h100 --generate max --batch max", "both max"),
        ("estimate llama --gpu h100 --seq max --measured 1s", "in place of --seq max"),
    ],
)
def test_refusals(cli, config, line, said):
    config("llama")
    assert said in cli.error(line)


def test_a_model_that_does_not_generate(cli, config):
    assert "does not generate" in cli.error(f"{config('llama', architectures=['LlamaModel'])} --generate 4")


@pytest.fixture
def card(cli):
    cli.write("card.json", {"name": "card", "memory": "64MiB", "context": 0})
    return "--gpu card.json"


@pytest.mark.parametrize(
    "sizes", ["--batch 64 --seq {} --generate 2", "--batch 4096 --seq 5 --generate {}", "--batch 64 --past {}"]
)
def test_the_longest_text_fits_and_a_longer_one_does_not(cli, config, card, sizes):
    line = f"estimate {config('llama', num_hidden_layers=1)} {card}"
    found = int(re.search(r"has ([\d,]+) tokens", cli(f"{line} {sizes.format('max')}").out)[1].replace(",", ""))
    for length, fits in ((found, True), (found + found // 100 + 1, False)):
        assert cli(f"{line} {sizes.format(length)} -o e.json").status == 0
        assert Estimate.load("e.json").fits is fits


def test_memory_sets_no_limit_to_a_recurrent_models_context(cli, config, card):
    assert "the most that are tried" in cli(f"estimate {config('recurrent')} {card} --past max").out


def test_several_gpus_each_have_their_first_token(cli, config):
    out = cli(f"estimate {config('llama')} --gpu t4,h100 --seq 5 --generate 3 -o e.csv").out
    with open("e.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert "First token" in out and len(rows) == 2
    for row in rows:
        total = float(row["predicted_first_token_ms"]) + 2 * float(row["predicted_ms_per_token"])
        assert total == pytest.approx(float(row["predicted_ms"]))


@pytest.mark.parametrize("kind", ["recurrent", "hybrid", "sliding"])
def test_a_grown_cache_is_the_one_that_the_prompt_leaves(cli, config, kind, monkeypatch):
    line = f"{config(kind)} --batch 2 --past 300"
    grown = cli.report(line)
    monkeypatch.setattr(hf_cache, "_SHORT", 300)
    assert grown == cli.report(line)
