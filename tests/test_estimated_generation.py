"""``estimate`` of a generation: its time by stage, its memory, and the command's ``--generate``."""

import csv
import gc
import itertools
import os
import pickle

import pytest
import torch

from analyzer import Estimate, estimate
from analyzer.trace.generation import schedule
from tests.decoders import config_of, decoder, prompt, without_weights
from tests.mock_gpu import needs_mock_gpu, needs_modelled_torch, on_mock_gpu

WIDE = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8, "num_key_value_heads": 8}


def wide(**fields):
    transformers = pytest.importorskip("transformers")
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config_of("llama", **WIDE, **fields)).bfloat16().eval()


def predicted(model, batch=2, length=7, new=40, options=None, **settings):
    kwargs = {"max_new_tokens": new, **(options or {})}
    return estimate(model, prompt(batch, length), kwargs, method="generate", **{"gpu": "a100-80gb", **settings})


@pytest.fixture(scope="module")
def eager():
    return predicted(wide())


def test_the_time_is_the_first_token_and_then_the_others(eager):
    assert eager.by_phase().keys() == {"prefill", "decode"}
    assert eager.first_token_ms == pytest.approx(eager.by_phase()["prefill"])
    assert eager.ms == pytest.approx(eager.first_token_ms + 39 * eager.ms_per_token)
    assert eager.tokens_per_second == pytest.approx(2 * 40 / eager.ms * 1e3)
    assert any("not a serving engine" in note for note in eager.notes)


def test_one_token_has_no_decoding_and_a_forward_pass_no_first_token():
    one, plain = predicted(wide(), new=1), estimate(wide(), prompt(2, 7), gpu="h100")
    assert one.first_token_ms == pytest.approx(one.ms) and one.ms_per_token is None
    assert (plain.first_token_ms, plain.ms_per_token) == (None, None)
    assert not any("serving engine" in note for note in plain.notes)


def test_the_time_is_close_to_that_of_every_step(monkeypatch):
    """At this batch the host sets the pace at first, and the cache later on."""
    model = wide(num_hidden_layers=1)
    found = predicted(model, batch=1024, new=100)
    monkeypatch.setattr(schedule.Stops, "gap_from", lambda self, length: range(0))
    expected = predicted(model, batch=1024, new=100)
    assert found.ms == pytest.approx(expected.ms, rel=0.02)
    assert found.memory.peak == pytest.approx(expected.memory.peak, rel=0.01)
    assert found.memory.peak_phase == "decode"


def test_compiled_decoding_has_a_static_cache_and_does_not_wait_for_the_host(eager, monkeypatch):
    monkeypatch.delenv("TOKENIZERS_PARALLELISM", raising=False)
    fused = predicted(wide(), compiled=True)
    assert "TOKENIZERS_PARALLELISM" not in os.environ
    assert fused.compiled and "fused" in fused.by_operator(phase="decode")
    assert "fused" not in fused.by_operator(phase="prefill")
    assert fused.ms_per_token < 0.6 * eager.ms_per_token
    # Each of the 39 steps attends to the cache's whole length of 46, in 2 layers and for 2 sequences.
    assert fused.report.by_category(phase="decode")["attention"] == 39 * 2 * 2 * 2 * 46 * 1024


def test_a_static_cache_is_compiled_without_asking_unless_that_is_turned_off():
    model, static = wide(num_hidden_layers=1), {"cache_implementation": "static"}
    assert predicted(model, new=4, options=static).ms == predicted(model, new=4, compiled=True).ms
    assert not predicted(model, new=4, options={**static, "disable_compile": True}).compiled


def test_generate_inside_a_function_is_compiled_too():
    model = wide(num_hidden_layers=1)
    found = estimate(lambda ids: model.generate(ids, max_new_tokens=40), prompt(2, 7), gpu="a100-80gb", compiled=True)
    assert found.ms == pytest.approx(predicted(model, compiled=True).ms, rel=0.01)


def test_several_calls_add_their_sequences_and_their_steps():
    model = wide(num_hidden_layers=1)
    found = estimate(lambda: [model.generate(prompt(batch, 7), max_new_tokens=3) for batch in (1, 4)], (), gpu="l4")
    assert found.report.generation == (1 + 4, 7, 3)
    assert found.ms_per_token == pytest.approx(found.by_phase()["decode"] / (2 + 2))
    assert found.tokens_per_second == pytest.approx(5 * 3 / found.ms * 1e3)


def test_a_generation_that_transformers_would_not_compile_gets_a_note():
    found = predicted(wide(num_hidden_layers=1), new=3, options={"num_beams": 2}, compiled=True)
    assert any("does not compile this generation" in note for note in found.notes)


@pytest.mark.parametrize("kind", ["t5", "recurrent", "hybrid", "experts"])
@pytest.mark.parametrize("compiled", [False, True])
def test_other_kinds_of_model(kind, compiled):
    found = predicted(without_weights(decoder(kind)), new=12, compiled=compiled)
    assert found.fits and found.ms == pytest.approx(found.first_token_ms + 11 * found.ms_per_token)


def test_it_is_saved_and_shown(eager, tmp_path):
    for extension in ("json", "csv", "html", "md", "tex"):
        eager.save(tmp_path / f"e.{extension}")
    for loaded in (Estimate.load(tmp_path / "e.json"), pickle.loads(pickle.dumps(eager))):
        assert (loaded.first_token_ms, loaded.ms_per_token) == (eager.first_token_ms, eager.ms_per_token)
        assert loaded.table() == eager.table()
    [row] = csv.DictReader((tmp_path / "e.csv").read_text(encoding="utf-8-sig").splitlines())
    assert float(row["predicted_first_token_ms"]) == pytest.approx(eager.first_token_ms)
    for extension in ("html", "md", "tex"):
        assert "time to the first token" in (tmp_path / f"e.{extension}").read_text(encoding="utf-8")


def peaks_of_generate(sizes):
    return [peak_of_generate(*each) for each in sizes]


def peak_of_generate(batch, length, new):
    """The mock's kernels give no values, so the loop is told when to end."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    model = wide().to_empty(device="cuda")
    ids, rounds = prompt(batch, length).cuda(), itertools.count()
    model._has_unfinished_sequences = lambda *_, **__: next(rounds) < new
    model._prepare_attention_mask_for_generation = lambda ids, *_, **__: torch.ones_like(ids)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "__bool__", lambda self: True)  # every test of a mask finds no padding
        model.generate(ids, max_new_tokens=new, pad_token_id=0)
    return torch.cuda.max_memory_allocated()


@needs_mock_gpu
@needs_modelled_torch
def test_the_peak_is_that_of_torchs_allocator():
    sizes = [(64, 5, 200), (16, 600, 20)]  # the first has its peak in the last step, and the second in the prefill
    expected = on_mock_gpu(peaks_of_generate, sizes, sm=80)
    assert [predicted(wide(), *each).memory.peak for each in sizes] == pytest.approx(expected, rel=0.02)
