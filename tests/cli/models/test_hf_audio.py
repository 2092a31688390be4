"""--seconds, against real runs on what transformers' feature extractors make of real sound."""

import pytest
import torch

from benchmarks.oracle import reference_macs

library = pytest.importorskip("transformers")

SMALL = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
ENCODER = {"d_model": 24, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 40}
DECODER = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 40, "vocab_size": 50}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
WINDOW = {"num_mel_bins": 16, "max_source_positions": 100}  # of two seconds
WHISPER = {"model_type": "whisper", **ENCODER, **DECODER, **TOKENS, **WINDOW, "begin_suppress_tokens": None}
WAV2VEC2 = {"model_type": "wav2vec2", **SMALL, "conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2}
ENCODEC = {"model_type": "encodec", "hidden_size": 8, "num_filters": 2, "codebook_size": 16, "num_lstm_layers": 1}
QWEN2_AUDIO = {
    "model_type": "qwen2_audio",
    "architectures": ["Qwen2AudioForConditionalGeneration"],
    "audio_config": {**ENCODER, **WINDOW},
    "text_config": {**SMALL, "num_key_value_heads": 1, "vocab_size": 50},
    "audio_token_index": 3,
}


def features(extractor, seconds, clips=1, **settings):
    sound = torch.rand(clips, round(seconds * 16_000)).numpy()
    return dict(extractor(list(sound), sampling_rate=16_000, return_tensors="pt", **settings))


def windows():
    return library.WhisperFeatureExtractor(feature_size=16, chunk_length=2)


def built(cli, config, auto="AutoModel"):
    cli.write("model/config.json", config)
    return getattr(library, auto).from_config(library.AutoConfig.from_pretrained("model")).eval()


@pytest.mark.parametrize(
    ("config", "extractor", "settings"),
    [
        (WAV2VEC2, "Wav2Vec2FeatureExtractor", {}),
        ({"model_type": "wav2vec2-bert", **SMALL, "output_hidden_size": 24}, "SeamlessM4TFeatureExtractor", {}),
        (
            {"model_type": "audio-spectrogram-transformer", **SMALL, "max_length": 64, "num_mel_bins": 32},
            "ASTFeatureExtractor",
            {"max_length": 64, "num_mel_bins": 32},
        ),
    ],
)
def test_an_encoder_costs_what_a_real_run_does(cli, config, extractor, settings):
    model, inputs = built(cli, config), features(getattr(library, extractor)(**settings), 1.3, clips=2)
    report = cli.report("model --seconds 1.3 --batch 2")
    assert (report.macs, report.unknown_ops) == (reference_macs(model, (), inputs), {})


def test_speech2text_gets_the_frames_of_its_extractor(cli):
    cli.write("model/config.json", {"model_type": "speech_to_text", **ENCODER, **DECODER, "conv_channels": 8})
    # Frames are 400 samples long and start every 160.
    assert cli.report("model --seconds 2.5").inputs[0].shape == (1, 1 + (40_000 - 400) // 160, 80)
    assert "over the limit of 3,600" in cli.error("model --seconds 4000")


def test_the_sampling_rate_is_from_the_files_or_else_assumed(cli):
    cli.write("model/config.json", WAV2VEC2)
    assert cli.report("model --seconds 2").inputs[0].shape == (1, 32_000) and "16,000 samples" in cli.last.err
    cli.write("model/preprocessor_config.json", {"sampling_rate": 8000})
    assert cli.report("model --seconds 2").inputs[0].shape == (1, 16_000) and not cli.last.err
    assert "less than one sample" in cli.error("model --seconds 0.00001")
    cli.write("codec/config.json", {**ENCODEC, "sampling_rate": 24_000})
    assert cli.report("codec --seconds 0.5").inputs[0].shape == (1, 1, 12_000)


@pytest.mark.parametrize(("seconds", "count"), [(0.5, 1), (2, 1), (4.01, 3)])
def test_a_transcription_costs_what_a_real_one_does(cli, seconds, count):
    model, inputs = built(cli, WHISPER, "AutoModelForSpeechSeq2Seq"), features(windows(), min(seconds, 2), count)
    transcribing = torch.nn.Module()
    transcribing.forward = lambda: model.generate(**inputs, max_new_tokens=9, min_new_tokens=9)
    report = cli.report(f"model --seconds {seconds} --generate 9")
    assert (report.macs, report.unknown_ops) == (reference_macs(transcribing, (), {}), {})
    assert "windows of 2 s" in cli.last.err and ("are 3 windows" in cli.last.err) == (count == 3)
    assert "real weights" not in cli.last.err


def test_audio_in_a_prompt_costs_what_a_real_run_does(cli):
    model = built(cli, QWEN2_AUDIO, "AutoModelForSeq2SeqLM")
    inputs = features(windows(), 1.234, return_attention_mask=True)
    inputs["feature_attention_mask"] = mask = inputs.pop("attention_mask")
    tokens = int(model.get_submodule(_tower(model))._get_feat_extract_output_lengths(mask.sum())[1])
    inputs["input_ids"] = torch.tensor([[5, *[3] * tokens, 6, 7, 8]])
    report = cli.report("model --seconds 1.234 --seq 4")
    assert (report.macs, report.unknown_ops) == (reference_macs(model, (), inputs), {})
    assert f"adds {tokens} tokens" in cli.last.err and "real weights" not in cli.last.err
    assert "--seconds S adds audio" in cli("model").err


def test_voxtral_keeps_the_tokens_of_the_padding(cli):
    audio = {**SMALL, **WINDOW, "intermediate_size": 4 * 24}  # the projector takes four frames together
    config = {"model_type": "voxtral", "audio_config": audio, "audio_token_id": 3}
    config["text_config"] = {**QWEN2_AUDIO["text_config"], "head_dim": 12}
    model, inputs = built(cli, config, "AutoModelForSeq2SeqLM"), features(windows(), 2, clips=2)
    inputs["input_ids"] = torch.tensor([[5, *[3] * (2 * 100 // 4), 6, 7, 8]])
    assert cli.report("model --seconds 2.1 --seq 4").macs == reference_macs(model, (), inputs)


def _tower(model):
    return next(name for name, _ in model.named_modules() if name.endswith("audio_tower"))


def test_scale_says_for_which_lengths_a_formula_holds(cli):
    cli.write("model/config.json", WAV2VEC2)
    out = cli("scale model --vary seconds=0.5,1,1.5,2.5").out
    # The encoder has 50 frames a second, and attention is two products over 24 features.
    assert f"MACs = {2 * 24 * 50**2}*seconds**2" in out.replace(".0*", "*") and "a multiple of 0.5" in out
    cli.write("whisper/config.json", WHISPER)
    assert "MACs: no exact polynomial" in cli("scale whisper --vary seconds=1,2,3,4").out


def test_seconds_are_refused_where_they_do_not_apply(cli):
    cli.write("bert/config.json", {"model_type": "bert", **SMALL})
    cli.write("model/config.json", WAV2VEC2)
    assert "it is given no audio" in cli.error("bert --seconds 3")
    assert "--input gives its whole input" in cli.error("model --seconds 3 --input 1x8000")
    assert "it takes no video" in cli.error("model --frames 3")
