"""A generation whose steps are left out, against one that traces them all and against a real one."""

import functools

import pytest
import torch
from torch import nn

from analyzer import AnalysisError, FlopAnalyzer, analyze
from analyzer.trace.generation import schedule
from benchmarks.oracle import reference_macs
from tests.decoders import CONFIGS, decoder, prompt, without_weights

NEW = 45  # after a prompt of 7, which crosses the sliding windows' edge at 29
LEFT_OUT = "steps of decoding were traced"


def generated(model, ids=None, new=NEW, device=None, **options):
    ids = prompt(2, 7) if ids is None else ids
    return analyze(model, ids, {"max_new_tokens": new, **options}, method="generate", device=device)


def left_steps_out(report):
    return any(LEFT_OUT in note for note in report.notes)


@pytest.fixture
def step_by_step(monkeypatch):
    def run(*args, **kwargs):
        with monkeypatch.context() as patch:
            patch.setattr(schedule.Stops, "gap_from", lambda self, length: range(0))
            report = generated(*args, **kwargs)
        assert not left_steps_out(report)
        return report

    return run


def assert_alike(report, expected):
    assert sorted(report.entries) == sorted(expected.entries)
    assert (report.modules, report.unknown, report.generation) == (expected.modules, (), expected.generation)
    assert (report.memory.peak, report.memory.cache) == (expected.memory.peak, expected.memory.cache)


class Generating(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, new):
        return self.model.generate(ids, max_new_tokens=new, eos_token_id=None, pad_token_id=0)


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_count_is_that_of_a_real_run_and_of_every_step(kind, step_by_step):
    model = decoder(kind)
    real = reference_macs(Generating(model), (prompt(2, 7), NEW), {})
    report = generated(without_weights(model))
    assert left_steps_out(report)
    assert report.macs == real
    assert_alike(report, step_by_step(model))


@pytest.mark.parametrize("new", [1, 2, 7, 8, 9, 10, 21, 22, 23, 24, 25, 26, 27])
def test_any_length_around_the_edge_of_a_window(new, step_by_step):
    model = without_weights(decoder("sliding", num_hidden_layers=1))
    assert_alike(generated(model, new=new), step_by_step(model, new=new))


PADDED = torch.tensor([[0, 0, 1, 1, 1, 1, 1], [1] * 7])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"attention_mask": PADDED}),
        ("sliding", {"attention_mask": PADDED}),
        ("llama", {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2, "num_return_sequences": 3}),
        ("llama", {"min_new_tokens": 20}),
        ("llama", {"cache_implementation": "static"}),
        ("half sliding", {"cache_implementation": "static"}),
        ("llama", {"device": "cuda"}),
        ("llama", {"device": "cuda", "cache_implementation": "static"}),
    ],
    ids=lambda value: value if isinstance(value, str) else " ".join(value),
)
def test_options_of_generate(kind, options, step_by_step):
    model = without_weights(decoder(kind))
    report = generated(model, **options)
    assert left_steps_out(report)
    assert_alike(report, step_by_step(model, **options))


def test_a_prompt_of_embeddings_is_part_of_the_text(step_by_step):
    model, options = without_weights(decoder("sliding")), {"inputs_embeds": torch.empty(2, 7, 24, device="meta")}
    report = generated(model, (), **options)
    assert left_steps_out(report) and report.generation == (2, 7, NEW)
    assert_alike(report, step_by_step(model, (), **options))


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 2}, {"use_cache": False}, {"return_dict_in_generate": True, "output_scores": True}],
    ids=" ".join,
)
def test_a_loop_with_state_of_its_own_is_traced_whole(options):
    report = generated(without_weights(decoder("llama", num_hidden_layers=1)), new=16, **options)
    assert not left_steps_out(report) and report.generation == (2, 7, 16)
    assert report.modules[0].calls == 16


def test_too_many_steps_to_trace_are_refused_at_once():
    with pytest.raises(AnalysisError, match="over the limit of 10,000,000 operators"):
        generated(without_weights(decoder("llama")), new=200_000, num_beams=2)


def with_extra_work(model, applies):
    """One more product of 2 x 24 x 53 in each step whose position it ``applies`` to."""

    def hook(_module, _args, kwargs, output):
        cache = kwargs.get("cache") or kwargs["past_key_values"]
        if applies(cache.get_seq_length()):
            output.logits.new_empty(2, 24) @ output.logits.new_empty(24, 53)

    model.register_forward_hook(hook, with_kwargs=True)
    return model


@pytest.mark.parametrize(
    ("applies", "fields"),
    [
        (lambda length: length > 77, {}),
        (lambda length: length % 32 == 0, {}),
        (lambda length: length % 23 == 0, {"compress_rate": 23}),
        (lambda length: length == 71, {"switch_position": 71}),
    ],
    ids=["from a length that nothing names", "at a round period", "at a named period", "once, at a named length"],
)
def test_work_that_only_some_steps_have_is_found(applies, fields):
    plain = generated(without_weights(decoder("llama", num_hidden_layers=1)), new=120)
    model = with_extra_work(without_weights(decoder("llama", num_hidden_layers=1, **fields)), applies)
    assert generated(model, new=120).macs == plain.macs + sum(map(applies, range(7, 127))) * 2 * 24 * 53


class Counting(nn.Module):
    """Has a product of 2 x 53 x 3 in its 18th call alone."""

    calls = 0

    def forward(self, *args):
        self.calls += 1
        if self.calls == 18:
            args[-1].new_empty(2, 53) @ args[-1].new_empty(53, 3)
        return args[-1]


def test_a_module_or_a_processor_that_counts_the_steps_sees_them_all():
    model = without_weights(decoder("llama", num_hidden_layers=1))
    plain = generated(model, new=22)
    assert left_steps_out(plain)
    assert generated(model, new=22, logits_processor=[Counting()]).macs == plain.macs + 2 * 53 * 3
    model.model.norm = nn.Sequential(model.model.norm, Counting())
    assert generated(model, new=22).macs == plain.macs + 2 * 53 * 3


def test_the_clock_ends_no_text():
    report = generated(without_weights(decoder("llama", num_hidden_layers=1)), max_time=1e-9)
    assert report.generation == (2, 7, NEW)


def test_no_token_that_is_left_out_is_padding():
    model, head = without_weights(decoder("llama", num_hidden_layers=1)), nn.Linear(1, 3, device="meta")

    def scored(ids):
        text = model.generate(ids, max_new_tokens=200)
        return head(text[text != 0][:, None].float())

    assert analyze(scored, prompt(1, 7)).total(module="head") == (7 + 200) * 3


def test_prompt_tuning_which_replaces_a_method_of_the_loop():
    peft = pytest.importorskip("peft")
    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5)
    model = peft.get_peft_model(decoder("llama", num_hidden_layers=1), tuning).eval()
    real = reference_macs(Generating(model), (prompt(2, 7), 20), {})
    report = generated(without_weights(model), new=20)
    assert (report.macs, report.generation) == (real, (2, 7, 20))


def test_a_window_that_the_config_does_not_name_is_found(monkeypatch, step_by_step):
    monkeypatch.setattr("analyzer.trace.generation.watch.lengths_named_in", lambda settings: ())
    model = without_weights(decoder("sliding", num_hidden_layers=1, sliding_window=43))
    report = generated(model, new=90)
    assert left_steps_out(report)
    assert_alike(report, step_by_step(model, new=90))


def test_an_error_in_a_late_step_is_the_models():
    def refuse(length):
        if length > 90:
            raise ValueError("too long")

    with pytest.raises(AnalysisError, match="too long"):
        generated(with_extra_work(without_weights(decoder("llama", num_hidden_layers=1)), refuse), new=120)


# For a token in one layer: four projections, of which two are for half of the heads, and the three of the MLP.
LAYER = 24 * (24 + 12 + 12 + 24) + 3 * 24 * 40


def test_prefill_and_decoding_by_hand():
    report = generated(without_weights(decoder("llama")), prompt(3, 7), 100_000)
    rotary = report.total(module="model.rotary_emb")  # a product in some releases
    prefill = 3 * (2 * (7 * LAYER + 2 * 7 * 7 * 24) + 24 * 53)
    decoding = 3 * sum(2 * (LAYER + 2 * length * 24) + 24 * 53 for length in range(8, 7 + 100_000))
    assert report.macs - rotary == prefill + decoding
    assert report.total(phase="decode") - report.total(module="model.rotary_emb", phase="decode") == decoding
    assert report.by_phase() == {"forward": report.total(phase="prefill") + report.total(phase="decode")}
    assert report.generation == (3, 7, 100_000)
    assert report.memory.cache == 2 * 2 * 3 * (7 + 100_000 - 1) * 12 * 4


def test_an_encoder_is_part_of_the_prefill():
    report = generated(without_weights(decoder("t5")))
    assert report.total(module="encoder", phase="prefill") == report.total(module="encoder") > 0
    assert report.generation == (2, 1, NEW)


def test_real_weights_run_every_step_until_the_text_ends():
    model = decoder("llama")
    answer = model.generate(prompt(1, 7), max_new_tokens=12, eos_token_id=None)[0, 7:].tolist()
    report = generated(model, prompt(1, 7), eos_token_id=answer[-1])
    assert not left_steps_out(report) and report.generation == (1, 7, answer.index(answer[-1]) + 1)


def test_generate_inside_a_function_with_other_work():
    model, head = without_weights(decoder("llama")), nn.Linear(7 + NEW, 3, device="meta")

    def twice(ids):
        answer = functools.partial(model.generate, max_new_tokens=NEW)
        return head(answer(ids).float()), answer(ids)

    report, once = analyze(twice, prompt(2, 7)), generated(model)
    assert left_steps_out(report)
    assert report.macs == 2 * once.macs + 2 * (7 + NEW) * 3
    assert [report.total(phase=stage) for stage in ("prefill", "decode")] == [
        2 * once.total(phase=stage) for stage in ("prefill", "decode")
    ]


def test_fvcores_names_count_every_step():
    model, inputs = Generating(decoder("llama", num_hidden_layers=1)), (prompt(2, 7), 20)
    real = reference_macs(model, inputs, {})
    without_weights(model.model)
    assert FlopAnalyzer(model, inputs).total() == real


def test_the_model_is_left_as_it_was():
    model = without_weights(decoder("llama"))
    before = dict(vars(model))
    generated(model, cache_implementation="static")
    assert vars(model) == before


@pytest.mark.parametrize("kind", ["latent", "llama", "experts", "t5"])
def test_a_layer_that_works_on_the_whole_cache_gets_a_note(kind):
    report = generated(without_weights(decoder(kind)), new=200)
    expected = report.total(module="model.layers.0.self_attn.kv_b_proj", phase="decode") if kind == "latent" else 0
    notes = [note for note in report.notes if "computes again on the whole cache" in note]
    if expected > 200 * 2 * 20 * 4 * 16:  # older releases keep the expanded keys and values
        assert "kv_b_proj" in notes[0] and f"{100 * 2 * expected // report.total(phase='decode')}%" in notes[0]
    else:
        assert notes == []
