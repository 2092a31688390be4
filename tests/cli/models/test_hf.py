import json

import pytest
import torch

library = pytest.importorskip("transformers")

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
LLAVA = {"model_type": "llava", "text_config": TINY, "vision_config": {**SMALL, "model_type": "clip_vision_model"}}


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


@pytest.mark.parametrize(("kind", "extra"), [("dinov2", 1), ("yolos", 1 + 100)])
def test_a_model_that_interpolates_positions_keeps_its_parameters(count, kind, extra):
    sizes = {"image_size": [16, 24]} if kind == "yolos" else {"image_size": 16, "mlp_ratio": 2}
    config = {**SMALL, **sizes, "model_type": kind, "patch_size": 8, "intermediate_size": 48}
    params = library.AutoModel.from_config(library.AutoConfig.for_model(**config)).num_parameters()
    for options in ("--resolution 32x53", "--input 1x3x32x53"):
        report = count(config, options)
        assert (report.params, report.notes) == (params, ())
        pooler = 24 * 24 if kind == "yolos" else 0
        assert report.macs == 4 * 6 * 3 * 64 * 24 + 2 * block_macs(4 * 6 + extra, inner=48) + pooler


def test_a_model_of_one_size_says_how_it_took_another(count):
    vit = {**SMALL, "model_type": "vit", "image_size": 16, "patch_size": 8}
    plain, larger = count(vit, "--resolution 16"), count(vit, "--resolution 24")
    assert (plain.notes, larger.params) == ((), plain.params + (9 - 4) * 24)
    assert "built for the size asked" in larger.notes[0]
    clip = {**vit, "model_type": "clip_vision_model"}
    oblong = count(clip, "--resolution 16x24")
    assert oblong.macs == 6 * 3 * 64 * 24 + 2 * block_macs(7) and oblong.params == count(clip).params
    assert len(oblong.notes) == 1 and "interpolate its positions" in oblong.notes[0]


@pytest.mark.parametrize("experts", [1, 3])
def test_vitpose_gets_its_backbones_size_and_a_data_set(count, experts):
    backbone = {**SMALL, "model_type": "vitpose_backbone", "num_experts": experts, "part_features": 8}
    backbone |= {"image_size": [64, 48], "out_indices": [2]}
    report = count({"model_type": "vitpose", "backbone_config": backbone}, "--batch 2")
    assert [spec.shape for spec in report.inputs] == [(2, 3, 64, 48), (2,)][: 1 + (experts > 1)]
    assert report.total(module="backbone.embeddings") == 2 * 64 * 48 * 3 * 24


@pytest.mark.parametrize("fusion", [False, True])
def test_clap_gets_text_and_what_its_processor_makes_of_audio(count, fusion):
    audio = {"depths": [1, 1, 1, 1], "enable_fusion": fusion, "fusion_type": "aff_2d"}
    report = count({"model_type": "clap", "text_config": SMALL, "audio_config": audio}, "--seq 9")
    shapes = [(1, 4, 1001, 64), (1, 1)] if fusion else [(1, 1, 1001, 64)]
    assert [spec.shape for spec in report.inputs] == [(1, 9), *shapes]
    assert report.total(module="audio_model.audio_encoder.patch_embed.proj") == 256 * 256 * 96


def test_a_dtype_and_quantization_in_the_text_config_alone(count):
    text = {**TINY, "torch_dtype": "bfloat16", "quantization_config": {"quant_method": "awq", "bits": 4}}
    report = count({**LLAVA, "text_config": text})
    quantized, rows = 2 * (2 * 24 * 24 + 2 * 12 * 24 + 3 * 40 * 24), 2 * (3 * 24 + 2 * 12 + 2 * 40)  # a group to a row
    assert report.memory.params == 2 * (report.params - quantized) + quantized // 2 + rows * 2.5
    widened = count({**LLAVA, "text_config": text, "dtype": "float32"})
    assert widened.memory.params == report.memory.params + 2 * (report.params - quantized)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("strict", [False, True])
def test_weights_stay_in_float32_where_from_pretrained_keeps_them(cli, monkeypatch, dtype, strict):
    cls = library.T5ForConditionalGeneration
    if strict:
        monkeypatch.setattr(cls, "_keep_in_fp32_modules_strict", ["wo"])
    cls(library.AutoConfig.for_model(**T5)).save_pretrained("model")
    loaded = cls.from_pretrained("model", dtype=getattr(torch, dtype))
    size = sum(weight.nbytes for weight in loaded.parameters())
    assert size == 2 * loaded.num_parameters() + (2 * 4 * 40 * 24 if strict or dtype == "float16" else 0)
    cli.write(
        "t5.py", f"import transformers as t\nbuild = lambda: t.{cls.__name__}(t.T5Config.from_pretrained('model'))"
    )
    for name in ("model", "t5.py:build"):
        assert cli.report(f"{name} --seq 4 --dtype {dtype}").memory.params == size


def test_arguments_change_fields_of_the_config(cli, count):
    changed = {**TINY, "num_hidden_layers": 3, "hidden_size": 32}
    report = count(TINY, "--seq 9 --arg num_hidden_layers=3 --arg hidden_size=32")
    assert without_rotary(report) == llama_macs(changed, 9, 9)
    gpt2 = {"model_type": "gpt2", "n_embd": 24, "n_head": 4, "n_layer": 5, "n_inner": 40, "vocab_size": 50}
    assert count(gpt2, "--seq 9 --arg num_hidden_layers=1").macs == block_macs(9) + 9 * 24 * 50
    tagger = {**SMALL, "model_type": "bert", "id2label": {"0": "a"}, "label2id": {"a": 0}}
    options = "--seq 9 --arg num_labels=3 --arg architectures=[BertForTokenClassification]"
    assert count(tagger, options).macs == 2 * block_macs(9) + 9 * 24 * 3
    assert count(LLAVA, "--arg text_config.vocab_size=70").total(module="lm_head") == 128 * 24 * 70


@pytest.mark.parametrize("layers", [1, 5])
def test_a_list_for_each_layer_follows_their_number(count, layers):
    qwen = {**TINY, "model_type": "qwen2", "layer_types": ["full_attention"] * 2}
    report = count(qwen, f"--seq 9 --arg num_hidden_layers={layers}")
    assert without_rotary(report) == llama_macs({**TINY, "num_hidden_layers": layers}, 9, 9)


def test_eager_attention_is_kept(count):
    config = {**TINY, "num_key_value_heads": TINY["num_attention_heads"]}  # torch 2.6 fuses no grouped heads on a CPU
    eager, flash = (count({**config, "attn_implementation": name}) for name in ("eager", "flash_attention_2"))
    assert eager.macs == flash.macs and eager.memory.peak > flash.memory.peak == count(config).memory.peak
    assert count(config, "--arg attn_implementation=eager").memory == eager.memory
    assert "in place of flash_attention_2" in flash.notes[-1]


def test_the_largest_real_sizes_are_within_the_limits(count):
    sizes = {"hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 126, "num_attention_heads": 128}
    config = {**LLAMA_70B, **sizes}
    report = count(config, f"--seq {2**20}")
    assert (report.params, without_rotary(report)) == (405_853_388_800, llama_macs(config, 2**20, 2**20))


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
        ({**TINY, "hidden_size": "24"}, "", 'hidden_size should be a whole number, but is "24"'),
        ({**TINY, "num_hidden_layers": 2.5}, "", "num_hidden_layers should be a whole number, but is 2.5"),
        ({**TINY, "intermediate_size": None}, "", "intermediate_size should be a whole number, but is null"),
        ({**TINY, "vocab_size": [50]}, "", "vocab_size should be a whole number"),
        ({**TINY, "num_key_value_heads": "2"}, "", "num_key_value_heads should be a number"),
        ({**TINY, "mlp_bias": "false"}, "", "mlp_bias should be true or false"),
        ({**LLAVA, "text_config": {**TINY, "hidden_size": "24"}}, "", "text_config.hidden_size should be"),
        ({**TINY, "torch_dtype": "bf16"}, "", "torch_dtype is 'bf16'"),
        ({**TINY, "architectures": "LlamaModel"}, "", "architectures"),
        (SMALL, "", 'no "model_type"'),
        (TINY, "--arg hiden_size=8", "did you mean 'hidden_size'"),
        (TINY, "--arg hidden_size.x=8", "no config field named"),
        (TINY, "--arg hidden_size=wide", "hidden_size should be a whole number"),
        (LLAVA, "--arg num_hidden_layers=1", "text_config.num_hidden_layers"),
        ({**LLAVA, "vocab_size": 50}, "--arg vocab_size=70", "text_config.vocab_size"),
        (TINY, "--revision main", "not on the hub"),
        ({**TINY, "num_hidden_layers": 10**7}, "", "10,000,000 layers, over the limit of 10,000"),
        ({**LLAVA, "text_config": {**TINY, "num_hidden_layers": 10**7}}, "", "text_config.num_hidden_layers asks"),
        ({"model_type": "swin", "depths": [2, 2, 10**7, 2]}, "", "over the limit"),
        ({**TINY, "model_type": "mixtral", "num_local_experts": 10**7}, "", "experts, over the limit"),
        (TINY, "--input input_ids=1x100000000", "over the limit of 16,777,216"),
        (TINY, "--seq 1000000 --batch 1000", "over the limit of 134,217,728"),
        ("{", "", "cannot read the config"),
    ],
)
def test_bad_configs_and_options(cli, config, options, advice):
    cli.write("model/config.json", config)
    assert advice in cli.error(f"hf:model {options}")
