import json

import pytest

pytest.importorskip("transformers")

SMALL = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
TINY = {**SMALL, "model_type": "llama", "num_key_value_heads": 2, "vocab_size": 50}
LLAMA_70B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "torch_dtype": "bfloat16",
}
T5 = {"model_type": "t5", "d_model": 24, "d_kv": 6, "d_ff": 40, "num_layers": 2, "num_heads": 4, "vocab_size": 50}


def llama_macs(config, tokens, keys):
    d, heads = config["hidden_size"], config["num_attention_heads"]
    layer = 2 * d * d + 2 * d * (d // heads * config["num_key_value_heads"]) + 3 * d * config["intermediate_size"]
    return tokens * (config["num_hidden_layers"] * (layer + 2 * keys * d) + d * config["vocab_size"])


def block_macs(tokens, d=24, inner=40):
    return tokens * (4 * d * d + 2 * d * inner + 2 * tokens * d)


def without_rotary(report):
    """Some releases of transformers make the rotary table with a product."""
    return report.macs - report.total(module="model.rotary_emb")


@pytest.fixture
def count(cli):
    def count(config, options=""):
        cli.write("model/config.json", config)
        return cli.report(f"hf:model {options}")

    return count


def test_a_decoding_step_of_70b_parameters(cli, count):
    report = count(LLAMA_70B, "--past 8191 --batch 3")
    assert without_rotary(report) == 3 * llama_macs(LLAMA_70B, 1, 8192)
    assert report.memory.params == 2 * report.params == 2 * 70_553_706_496
    assert report.memory.inputs == 3 * (80 * 2 * 8 * 8191 * 128 * 2 + 8)
    assert "layers.0-79 x80" in cli.last.out and max(map(len, cli.last.out.splitlines())) <= 100


@pytest.mark.parametrize(
    ("options", "tokens", "keys"),
    [
        ("", 128, 128),
        ("--seq 9 --batch 2", 18, 9),
        ("--input input_ids=2x9:int64 --input attention_mask=2x9", 18, 9),
        ("--input 2x9", 18, 9),
        ("--past 0", 1, 1),
        ("--past 9", 1, 10),
        ("--past 9 --real-weights", 1, 10),
        ("--past 9 --seq 3", 3, 12),
        ("--past 9 --input input_ids=2x1 --input attention_mask=2x10", 2, 10),
    ],
)
def test_a_causal_model(count, options, tokens, keys):
    assert without_rotary(count(TINY, options)) == llama_macs(TINY, tokens, keys)


@pytest.mark.parametrize(("past", "keys"), [(5, 6), (30, 8)])
def test_a_sliding_window_bounds_the_cache(count, past, keys):
    report = count({**TINY, "model_type": "mistral", "sliding_window": 8}, f"--past {past}")
    assert without_rotary(report) == llama_macs(TINY, 1, keys)
    assert not [note for note in report.notes if "no fused kernel" not in note]


def test_a_language_model_trains_on_labels(cli, count):
    report = count(TINY, "--seq 9 --train --dtype bfloat16")
    assert report.total(phase="backward") == 2 * llama_macs(TINY, 9, 9)
    assert "labels=1x9:int64" in cli.last.out and report.memory.gradients == 2 * report.params


def test_an_encoder_decoder_and_its_decoding_step(count):
    cross = 4 * 9 * 24 * 24 + 2 * 9 * 9 * 24
    assert count(T5, "--seq 9").macs == 2 * (2 * block_macs(9) + cross) + 9 * 24 * 50
    step = 4 * 24 * 24 + 2 * 6 * 24 + (2 * 24 * 24 + 2 * 9 * 24) + 2 * 24 * 40
    assert count(T5, "--seq 9 --past 5").macs == 2 * step + 24 * 50


def test_the_class_is_the_one_that_the_config_names(count):
    bert = {**SMALL, "model_type": "bert", "vocab_size": 50}
    assert count(bert, "--seq 9").macs == 2 * block_macs(9) + 24 * 24
    tagger = {**bert, "architectures": ["BertForTokenClassification"], "num_labels": 3}
    assert count(tagger, "--seq 9").macs == 2 * block_macs(9) + 9 * 24 * 3


def test_images_audio_and_two_towers(count):
    vit = {**SMALL, "model_type": "vit", "image_size": 16, "patch_size": 8}
    assert count(vit, "--resolution 24").macs == 9 * 3 * 64 * 24 + 2 * block_macs(10) + 24 * 24
    text = {**SMALL, "max_position_embeddings": 7}
    clip = count({"model_type": "clip", "text_config": text, "vision_config": {**SMALL, "image_size": 64}}, "--batch 2")
    assert [spec.shape for spec in clip.inputs] == [(2, 7), (2, 3, 64, 64)]
    assert clip.total(module="text_model") == 2 * 2 * block_macs(7)
    whisper = count({"model_type": "whisper", "num_mel_bins": 128}, "--seq 9")
    assert [spec.shape for spec in whisper.inputs] == [(1, 128, 3000), (1, 9)]


def test_the_ways_to_name_a_config_agree(cli, count):
    report = count(TINY)
    (cli.folder / "edited.json").write_text(json.dumps(TINY, indent=1), encoding="utf-8-sig", newline="\r\n")
    for name in ("model", "model/config.json", "hf:model/config.json", "edited.json"):
        assert cli.report(name) == report


def test_too_few_positions_are_noted(cli, count):
    count({"model_type": "gpt2", "n_embd": 24, "n_head": 4, "n_layer": 1, "n_positions": 16}, "--seq 17")
    assert "has learned 16 positions" in cli.last.err


@pytest.mark.parametrize("known", [False, True])
def test_remote_code_is_never_run(cli, known):
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
    config = {**TINY, "model_type": "llama" if known else "own", "architectures": ["OwnModel"], "auto_map": auto_map}
    cli.write("model/config.json", config)
    cli.write("model/own.py", "open('ran', 'w').close()")
    assert "never run" in cli.error("hf:model")
    assert not (cli.folder / "ran").exists()


@pytest.mark.parametrize(
    ("config", "options", "advice"),
    [
        (TINY, "--resolution 8", "--resolution does not apply"),
        (TINY, "--past 4 --train", "not of training"),
        (TINY, "--input input_idz=1x4", "'input_ids'"),
        ({**SMALL, "model_type": "bert"}, "--past 4", "a BertModel does not decode"),
        ({**SMALL, "model_type": "vit"}, "--seq 4", "--seq does not apply"),
        ({"model_type": "not_yet_invented"}, "", "upgrade transformers"),
        ("{", "", "cannot read the config"),
    ],
)
def test_bad_configs_and_options(cli, config, options, advice):
    cli.write("model/config.json", config)
    assert advice in cli.error(f"hf:model {options}")
