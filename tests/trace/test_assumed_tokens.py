"""Generation on meta weights: no token ends the text, so it runs to the length asked for."""

import pytest
import torch
from torch import nn

from analyzer import AnalysisError, analyze, estimate
from analyzer.trace.standins import tokens
from benchmarks.oracle import reference_macs
from tests.nets import Net, dense

VOCABULARY, NOTE = 40, "None was taken to end the text"
IDS = torch.arange(3, 13).view(2, 5)
PADDED = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]])
SEQ2SEQ = {"d_model": 8, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 12, "decoder_ffn_dim": 12}
SEQ2SEQ |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "pad_token_id": 1}
MODELS = {
    "LlamaForCausalLM": {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2},
    "T5ForConditionalGeneration": {"d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 1, "decoder_start_token_id": 0},
    "BartForConditionalGeneration": SEQ2SEQ,
    "WhisperForConditionalGeneration": SEQ2SEQ
    | {"max_source_positions": 10, "decoder_start_token_id": 31, "eos_token_id": 30, "begin_suppress_tokens": [30]},
}
LLAMA, T5, BART, WHISPER = MODELS


def real_and_meta(name):
    cls = getattr(pytest.importorskip("transformers"), name)
    real = cls(cls.config_class(vocab_size=VOCABULARY, **MODELS[name])).eval()
    with torch.device("meta"):
        return real, cls(cls.config_class(vocab_size=VOCABULARY, **MODELS[name])).eval()


def real_macs(model, options):
    held_to_length = {**options, "min_new_tokens": options["max_new_tokens"]}
    return reference_macs(Net(lambda m: m.model.generate(**held_to_length), model=model), (), {})


CALLS = {
    "greedy": (LLAMA, {}),
    "one token": (LLAMA, {"max_new_tokens": 1}),
    "padded": (LLAMA, {"attention_mask": PADDED}),
    "sampled": (LLAMA, {"do_sample": True, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "num_return_sequences": 3}),
    "penalties": (LLAMA, {"repetition_penalty": 1.2, "no_repeat_ngram_size": 2}),
    "most ids end the text": (LLAMA, {"eos_token_id": list(range(3, VOCABULARY)), "pad_token_id": 1}),
    "embeddings": (LLAMA, {"input_ids": None, "inputs_embeds": torch.ones(2, 5, 8)}),
    "static cache": (LLAMA, {"cache_implementation": "static", "return_dict_in_generate": True}),
    "sampled beams": (LLAMA, {"num_beams": 2, "do_sample": True}),
    "encoder and decoder": (T5, {}),
    "summary": (BART, {"num_beams": 3, "early_stopping": True, "no_repeat_ngram_size": 3, "forced_bos_token_id": 0}),
}


@pytest.mark.parametrize("call", CALLS)
def test_generate_equals_a_real_run_of_that_length(call):
    name, options = CALLS[call]
    real, meta = real_and_meta(name)
    options = {"input_ids": IDS, "max_new_tokens": 4, **options}
    expected = real_macs(real, options)
    for device in ("cpu", "meta"):
        moved = {key: value.to(device) if torch.is_tensor(value) else value for key, value in options.items()}
        report = analyze(meta, (), moved, method="generate")
        assert (report.macs, report.unknown_ops) == (expected, {})
        assert any(NOTE in note for note in report.notes)


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"cache_implementation": "static"}], ids=str)
def test_generate_as_on_a_gpu(options):
    real, meta = real_and_meta(LLAMA)
    options = {"input_ids": IDS, "max_new_tokens": 3, **options}
    assert estimate(meta, (), options, method="generate", gpu="h100").report.macs == real_macs(real, options)


@pytest.mark.parametrize("timestamps", [False, True])
def test_whisper_detects_the_language_and_transcribes(timestamps):
    real, meta = real_and_meta(WHISPER)
    for config in (real.generation_config, meta.generation_config):
        config.lang_to_id, config.task_to_id = {"<|en|>": 32, "<|de|>": 33}, {"transcribe": 34}
        config.is_multilingual, config.no_timestamps_token_id, config._from_model_config = True, 35, False
    options = {"input_features": torch.ones(2, 80, 20), "max_new_tokens": 3, "return_timestamps": timestamps}
    expected = real_macs(real, {**options, "force_unique_generate_call": True})
    assert analyze(meta, (), options, method="generate").macs == expected


def test_a_prompt_on_meta_is_not_taken_for_padding():
    _, meta = real_and_meta(LLAMA)
    options = {"max_new_tokens": 2, "pad_token_id": 1}
    on_meta, real = (analyze(meta, ids, options, method="generate") for ids in (IDS.to("meta"), IDS))
    assert on_meta.total("flops") == real.total("flops")  # a mask for padding would be built, and applied


def test_no_stop_string_is_met():
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = [*"abcdef", *(f"x{number}" for number in range(VOCABULARY - 6))]
    model = tokenizers.models.BPE({word: number for number, word in enumerate(words)}, [])
    backend = tokenizers.Tokenizer(model)
    backend.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    real, meta = real_and_meta(LLAMA)
    options = {"input_ids": IDS, "max_new_tokens": 3}
    report = analyze(meta, (), {**options, "stop_strings": ["x", "ax1"], "tokenizer": tokenizer}, method="generate")
    assert report.macs == real_macs(real, options)


def nucleus(scores):
    ranked, order = scores.softmax(-1).sort(descending=True)
    return order.gather(-1, torch.multinomial(ranked, 1))


def among_the_best(scores):
    best, ids = scores.topk(5)
    return ids.gather(-1, torch.multinomial(best.softmax(-1), 1))


SAMPLERS = {
    "argmax": lambda scores: scores.argmax(-1, keepdim=True),
    "max": lambda scores: scores.max(-1, keepdim=True).indices,
    "categorical": lambda scores: torch.distributions.Categorical(logits=scores).sample()[:, None],
    "nucleus": nucleus,
    "among the best": among_the_best,
}
ENDS = {
    "tensor": lambda token, eos: token == eos,
    "item": lambda token, eos: token.item() == eos,
    "list": lambda token, eos: token[0].tolist() == [eos],
}


def writer(sample, ends):
    def write(m, ids, count, eos):
        while count is None or ids.shape[1] < 3 + count:
            token = sample(m.head(m.embed(ids)[:, -1]))
            if ends(token, eos):
                break
            ids = torch.cat([ids, token], 1)

    return Net(write, embed=nn.Embedding(12, 7), head=dense(7, 12)).to("meta")


@pytest.mark.parametrize("ends", ENDS)
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_loop_of_ones_own_whichever_id_ends_it(sampler, ends):
    for eos in range(12):
        report = analyze(writer(SAMPLERS[sampler], ENDS[ends]), (IDS[:1, :3], 4, eos))
        assert (report.macs, [NOTE in note for note in report.notes]) == (4 * 7 * 12, [True])


def test_a_loop_with_more_steps_than_ids():
    def write(m, ids):
        for _step in range(30):
            if m.head(m.embed(ids)).argmax().item() == 0:
                break

    model = Net(write, embed=nn.Embedding(12, 7), head=dense(7, 12)).to("meta")
    assert analyze(model, IDS[0, :1]).macs == 30 * 7 * 12


def test_a_loop_without_a_length_is_refused(monkeypatch):
    monkeypatch.setattr(tokens, "MOST_TOKENS", 20)
    with pytest.raises(AnalysisError, match="the end of a text that goes on for over 20 tokens"):
        analyze(writer(SAMPLERS["argmax"], ENDS["tensor"]), (IDS[:1, :3], None, 0))


def confident(m, ids):
    return m.head(m.embed(ids)).softmax(-1).max(-1).values.min() > 0.9 or m.other(m.embed(ids))


def drafts(m, ids):
    draft, checked = (head(m.embed(ids)).argmax(-1) for head in (m.head, m.other))
    return m.head(m.embed(draft[:, : (draft == checked).sum()]))


def merges_repeats(m, ids):
    return m.other(m.embed(m.head(m.embed(ids)).argmax(-1).unique_consecutive()))


def classifies_and_goes_on(m, ids):
    hidden = m.embed(ids)
    return m.head(hidden[0, 0]).argmax() == 1 or m.other(hidden)


def classifies_and_stops(m, ids):
    hidden = m.embed(ids)
    return m.head(hidden[0, 0]).argmax() == 1 and m.other(hidden)


@pytest.mark.parametrize("body", [confident, drafts, merges_repeats, classifies_and_goes_on, classifies_and_stops])
def test_other_decisions_on_logits_are_refused(body):
    model = Net(body, embed=nn.Embedding(12, 7), head=dense(7, 12), other=dense(7, 12)).to("meta")
    with pytest.raises(AnalysisError, match="needs values"):
        analyze(model, IDS[:1])


def test_an_assumed_token_does_not_outlive_the_analysis():
    kept = []
    analyze(writer(SAMPLERS["argmax"], lambda token, eos: kept.append(token)), (IDS[:1, :3], 1, 0))
    with pytest.raises(AnalysisError, match="stand-in without values"):
        kept[0].item()
