"""Vision-language models, against real runs on what transformers' whole processors make of real pictures."""

import json
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from analyzer.measure.result import Profile
from benchmarks.oracle import reference_macs

library = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
Image = pytest.importorskip("PIL.Image")

SMALL = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {**SMALL, "num_key_value_heads": 1, "head_dim": 12, "vocab_size": 2000, "pad_token_id": 0}
LLAMA = {**TEXT, "model_type": "llama"}
TOWER = {**SMALL, "image_size": 32, "patch_size": 8}
CLIP, SIGLIP = {**TOWER, "model_type": "clip_vision_model"}, {**TOWER, "model_type": "siglip_vision_model"}
SQUARE, CROPPED = {"height": 32, "width": 32}, {"size": {"shortest_edge": 32}, "crop_size": 32}
GRIDS = [[32, 64], [64, 32], [64, 64], [96, 32]]
PLAIN_ROPE = {"rope_scaling": {"rope_type": "default"}}
MROPE = {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 2, 2]}}
QWEN = {"depth": 2, "num_heads": 2, "hidden_size": 24, "intermediate_size": 40, "out_hidden_size": 24}
IMAGE, VIDEO, START = 3, 4, 5
IDS = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START}
INDEX = {"image_token_index": IMAGE}


def tokenizer():
    """One token for each word."""
    words = ["<pad>", "<s>", "</s>", "<image>", "<video>", "<start>", "<end>", "<unk>", "[IMG_BREAK]", "[IMG_END]"]
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, unk_token="<unk>"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    model.add_special_tokens(words)
    names = dict.fromkeys(("image_token", "context_image_token"), "<image>") | {"video_token": "<video>"}
    names |= dict.fromkeys(("boi_token", "start_image_token", "vision_start_token"), "<start>")
    names |= dict.fromkeys(("eoi_token", "end_image_token", "vision_end_token"), "<end>")
    usual = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    inputs = ["input_ids", "attention_mask"]
    return library.PreTrainedTokenizerFast(
        tokenizer_object=model, extra_special_tokens=names, model_input_names=inputs, **usual
    )


class Family(NamedTuple):
    """The processor's settings are written out as a checkpoint's files would have them."""

    config: dict
    processor: str
    settings: dict
    image: tuple
    video: tuple = ()
    marker: str = "<image>"

    def process(self, **inputs):
        parts = {"image_processor": self.image, **({"video_processor": self.video} if self.video else {})}
        parts = {key: getattr(library, name)(**settings) for key, (name, settings) in parts.items()}
        cls = getattr(library, self.processor)
        with mock.patch.object(cls, "check_argument_for_proper_class"):  # transformers 4 insists on its own tokenizer
            processor = cls(**parts, tokenizer=tokenizer(), **self.settings)
        if self.processor == "Blip2Processor":  # it takes a tokenizer's own image token for an object
            processor.image_token = tokenizers.AddedToken("<image>")
        return processor(**inputs, return_tensors="pt")


def qwen(kind, vision, generation, patch):
    config = {"model_type": kind, "text_config": {**TEXT, **MROPE}, "vision_config": vision, **IDS}
    settings = {"patch_size": patch, "size": {"shortest_edge": 16 * patch**2, "longest_edge": 10**7}}
    processors = ("Qwen2VLImageProcessor", settings), (f"Qwen{generation[0]}VLVideoProcessor", settings)
    return Family(config, f"Qwen{generation}VLProcessor", {}, *processors, "<start><image><end>")


LLAVA = {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
PIXTRAL = {**TOWER, "model_type": "pixtral", "image_size": 64, "head_dim": 12}
MLLAMA = {"attention_heads": 2, "num_global_layers": 1, "intermediate_layers_indices": [0], "vision_output_dim": 48}
FAMILIES = {
    "llava": Family(
        {"model_type": "llava", "text_config": LLAMA, "vision_config": CLIP, **INDEX},
        "LlavaProcessor",
        LLAVA,
        ("CLIPImageProcessor", CROPPED),
    ),
    "llava_next": Family(
        {"model_type": "llava_next", "text_config": LLAMA, "vision_config": CLIP, **INDEX}
        | {"image_grid_pinpoints": GRIDS},
        "LlavaNextProcessor",
        LLAVA,
        ("LlavaNextImageProcessor", {**CROPPED, "image_grid_pinpoints": GRIDS}),
    ),
    "llava_onevision": Family(
        {"model_type": "llava_onevision", "text_config": LLAMA, "vision_config": SIGLIP, **INDEX}
        | {"image_grid_pinpoints": GRIDS, "video_token_index": VIDEO},
        "LlavaOnevisionProcessor",
        {"num_image_tokens": 16, "vision_feature_select_strategy": "full"},
        ("LlavaOnevisionImageProcessor", {"size": SQUARE, "image_grid_pinpoints": GRIDS}),
        ("LlavaOnevisionVideoProcessor", {"size": SQUARE}),
    ),
    "qwen2_vl": qwen("qwen2_vl", {"depth": 1, "num_heads": 2, "embed_dim": 16, "hidden_size": 24}, "2", 14),
    "qwen2_5_vl": qwen("qwen2_5_vl", {**QWEN, "window_size": 56, "fullatt_block_indexes": [1]}, "2_5_", 14),
    "qwen3_vl": qwen("qwen3_vl", {**QWEN, "deepstack_visual_indexes": [0], "num_position_embeddings": 16}, "3", 16),
    "gemma3": Family(
        {"model_type": "gemma3", "text_config": TEXT, "vision_config": TOWER, "mm_tokens_per_image": 4, **INDEX},
        "Gemma3Processor",
        {"image_seq_length": 4},
        ("Gemma3ImageProcessor", {"size": SQUARE}),
        marker="<start>",
    ),
    "paligemma": Family(
        {"model_type": "paligemma", "text_config": {**TEXT, "model_type": "gemma"}, "vision_config": SIGLIP, **INDEX}
        | {"projection_dim": 24, "hidden_size": 24},
        "PaliGemmaProcessor",
        {},
        ("SiglipImageProcessor", {"size": SQUARE, "image_seq_length": 16}),
    ),
    "idefics3": Family(
        {"model_type": "idefics3", "text_config": LLAMA, "vision_config": TOWER, "image_token_id": IMAGE}
        | {"pad_token_id": 0},
        "Idefics3Processor",
        {"image_seq_len": 4},
        ("Idefics3ImageProcessor", {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 32}}),
    ),
    "internvl": Family(
        {"model_type": "internvl", "text_config": LLAMA, "vision_config": TOWER, "image_token_id": IMAGE},
        "InternVLProcessor",
        {"image_seq_length": 4},
        ("GotOcr2ImageProcessor", {"size": SQUARE}),
        ("InternVLVideoProcessor", {"size": SQUARE}),
    ),
    "mistral3": Family(
        {"model_type": "mistral3", "text_config": LLAMA, "vision_config": PIXTRAL, **INDEX},
        "PixtralProcessor",
        {"patch_size": 8, "spatial_merge_size": 2, "image_token": "<image>"},
        ("PixtralImageProcessor", {"size": {"longest_edge": 64}, "patch_size": 8}),
    ),
    "pixtral": Family(
        {"model_type": "llava", "text_config": LLAMA, "vision_config": PIXTRAL, **INDEX}
        | {"vision_feature_layer": -1, "vision_feature_select_strategy": "full"},
        "PixtralProcessor",
        {"patch_size": 8, "image_token": "<image>"},
        ("PixtralImageProcessor", {"size": {"longest_edge": 64}, "patch_size": 8}),
    ),
    "mllama": Family(
        {"model_type": "mllama", "vision_config": {**TOWER, **MLLAMA}, **INDEX}
        | {"text_config": {**TEXT, "cross_attention_layers": [1], "num_hidden_layers": 2, **PLAIN_ROPE}},
        "MllamaProcessor",
        {},
        ("MllamaImageProcessor", {"size": SQUARE}),
    ),
    "blip-2": Family(
        {"model_type": "blip-2", "text_config": LLAMA, "vision_config": TOWER, "num_query_tokens": 5, **INDEX}
        | {"qformer_config": {**SMALL, "encoder_hidden_size": 24}},
        "Blip2Processor",
        {"num_query_tokens": 5},
        ("BlipImageProcessor", {"size": SQUARE}),
        marker="",
    ),
}
LATEST = pytest.mark.skipif(not hasattr(library.ProcessorMixin, "replace_image_token"), reason="needs transformers 5")


def built(cli, family):
    cli.write("model/config.json", FAMILIES[family].config)
    config = library.AutoConfig.from_pretrained("model")
    return library.AutoModelForImageTextToText.from_config(config).eval()


def processed(family, images, height, width, batch=1):
    picture = Image.effect_noise((width, height), 64).convert("RGB")
    text = "look " + f"{FAMILIES[family].marker} and " * images + "say what is there"
    return FAMILIES[family].process(images=[[picture] * images] * batch, text=[text] * batch)


def text_tokens(inputs):
    return int((~torch.isin(inputs["input_ids"][0], torch.tensor([IMAGE, VIDEO]))).sum())


@pytest.mark.parametrize("family", FAMILIES)
def test_images_cost_what_a_real_run_does(cli, family):
    images, batch = (1, 2) if family in ("blip-2", "paligemma", "llava_onevision", "llava_next") else (2, 2)
    model, inputs = built(cli, family), processed(family, images, 70, 117, batch)
    report = cli.report(f"model --images {images} --resolution 70x117 --seq {text_tokens(inputs)} --batch {batch}")
    assert (report.macs, report.unknown_ops) == (reference_macs(model, (), dict(inputs)), {})
    assert "real weights" not in cli.last.err
    assert f"input_ids={batch}x{inputs['input_ids'].shape[1]}:" in cli.last.out


@pytest.mark.parametrize(
    "family", ["qwen2_5_vl", "qwen3_vl", "internvl", pytest.param("llava_onevision", marks=LATEST)]
)
def test_a_video_costs_what_a_real_run_does(cli, family):
    video = torch.randint(256, (5, 3, 70, 117), dtype=torch.uint8)
    marker = FAMILIES[family].marker.replace("image", "video")
    inputs = FAMILIES[family].process(videos=[video], text=[f"look {marker} and say"], do_sample_frames=False)
    model = built(cli, family)
    report = cli.report(f"model --frames 5 --resolution 70x117 --seq {text_tokens(inputs)}")
    assert (report.macs, report.unknown_ops) == (reference_macs(model, (), dict(inputs)), {})


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl"])
def test_an_answer_costs_what_a_real_one_does(cli, family):
    model, inputs = built(cli, family), processed(family, 1, 56, 84)
    report = cli.report(f"model --resolution 56x84 --seq {text_tokens(inputs)} --generate 9")
    answering = torch.nn.Module()
    answering.forward = lambda: model.generate(**inputs, max_new_tokens=9, min_new_tokens=9, do_sample=False)
    assert (report.macs, report.unknown_ops) == (reference_macs(answering, (), {}), {})


def test_llava_and_qwen_at_full_size(cli):
    def blocks(layers, tokens, d, products, inner, keys, kv):
        return layers * tokens * (2 * d * d + 2 * d * kv + products * d * inner + 2 * keys * d)

    def without_rotary(report):  # some releases of transformers make its table with a product
        return report.macs - report.total(module="model.language_model.rotary_emb")

    cli.write("llava/config.json", {"model_type": "llava", "image_token_index": 3})
    report, n = cli.report("llava --images 1 --strict"), 576 + 128
    tower = 576 * 3 * 14 * 14 * 1024 + blocks(24, 577, 1024, 2, 4096, 577, 1024) + 576 * (1024 + 4096) * 4096
    assert without_rotary(report) == tower + blocks(32, n, 4096, 3, 11008, n, 4096) + n * 4096 * 32000

    text = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "num_attention_heads": 28}
    text |= {"num_key_value_heads": 4, "rope_scaling": {"rope_type": "default", "mrope_section": [16, 24, 24]}}
    cli.write(
        "qwen/config.json", {"model_type": "qwen2_5_vl", "text_config": text, "vision_config": {"hidden_size": 1280}}
    )
    report, n = cli.report("qwen --images 1 --resolution 448 --strict"), 256 + 128
    # Of the tower's layers, 28 attend within windows of 8x8 patches and 4 over all 32x32.
    tower = 1024 * 1176 * 1280 + blocks(28, 1024, 1280, 3, 3420, 64, 1280) + blocks(4, 1024, 1280, 3, 3420, 1024, 1280)
    merger = 256 * 5120 * (5120 + 3584)
    assert without_rotary(report) == tower + merger + blocks(28, n, 3584, 3, 18944, n, 512) + n * 3584 * 152064


def test_training_reaches_the_tower_and_an_estimate_counts_prompts(cli):
    cli.write("model/config.json", FAMILIES["qwen2_5_vl"].config)
    options = "--images 2 --resolution 56 --seq 7 --batch 3 --train"
    report = cli.report(f"model {options}")
    assert "labels=3x15:int64" in cli.last.out
    # The first layer has no input to pass a gradient to.
    assert report.total(module="model.visual.patch_embed") == 2 * (3 * 2 * 16) * (3 * 2 * 14 * 14) * 24
    status, out, _ = cli(f"estimate model --gpu h100 {options}")
    assert status == 0 and "pixel_values=96x1176" in out


def test_the_notes_say_what_the_processor_did(cli):
    cli.write("llava/config.json", FAMILIES["llava"].config)
    notes = " ".join(cli.report("llava --resolution 100").notes)
    assert "1 image of 100x100 in each prompt, which its processor brings to 32x32; that adds 16 tokens" in notes
    assert "no preprocessor_config.json" in notes and "built for the size" not in notes
    assert "text alone" in (said := cli("llava").err) and "--images" in said
    cli.write("next/config.json", FAMILIES["llava_next"].config)
    assert "into 10 tiles of 32x32" in cli("next --images 2 --resolution 64").err


def test_the_limits_on_pixels_are_the_checkpoints(cli):
    cli.write("model/config.json", FAMILIES["qwen2_vl"].config)
    assert "brings to 1036x1036; that adds 1,369 tokens" in cli("model --resolution 1024").err
    for name, settings in {
        "preprocessor_config.json": {"min_pixels": 56**2, "max_pixels": 112**2},
        "processor_config.json": {"image_processor": {"size": {"shortest_edge": 56**2, "longest_edge": 112**2}}},
    }.items():
        cli.write(f"model/{name}", "\ufeff" + json.dumps(settings))
        said = cli("model --resolution 1024").err
        assert "brings to 112x112; that adds 16 tokens" in said and "no preprocessor_config" not in said
        (cli.folder / "model" / name).unlink()
    cli.write("model/preprocessor_config.json", "{")
    assert "preprocessor_config.json (it is not JSON" in cli.error("model --images 1")


def test_scale_varies_the_images(cli):
    cli.write("model/config.json", FAMILIES["llava"].config)
    # Attention, of two products over 24 features, is all that is quadratic in an image's 16 tokens.
    assert f"MACs = {2 * 24 * 16**2}*images**2 + " in cli("scale model --vary images=1,2,3,4").out


@pytest.mark.parametrize(
    ("config", "options", "said"),
    [
        (LLAMA, "--images 1", "it is given no image"),
        (LLAMA, "--frames 4", "it takes no video"),
        ({"model_type": "vit", **TOWER}, "--images 2", "--batch gives more"),
        ({"model_type": "git", **SMALL, "vision_config": TOWER}, "--images 1", "cannot lay out its images"),
        (FAMILIES["blip-2"].config, "--images 2", "one image with each prompt"),
        ({**FAMILIES["blip-2"].config, "image_token_index": None}, "--images 1", "add --arg image_token_index=N"),
        (FAMILIES["blip-2"].config, "--seconds 4 --resolution 32x48", "it is given no audio"),
        ({"model_type": "git", **SMALL, "vision_config": TOWER}, "--images 1 --resolution 32x48", "cannot lay out its"),
        (FAMILIES["qwen2_vl"].config, "--images 1 --arg vision_config.hidden_size=8", "vision_config.hidden_size=24"),
        (FAMILIES["qwen2_5_vl"].config, "--frames 2 --arg vision_config.out_hidden_size=8", "out_hidden_size=24"),
        (FAMILIES["llava"].config, "--frames 4", "no video processor"),
        (FAMILIES["llava"].config, "--seconds 4", "it is given no audio"),
        (FAMILIES["llava"].config, "--images 1 --past 9", "in the cache already"),
        (FAMILIES["llava"].config, "--images 1 --input 1x9", "--input gives its whole input"),
        (FAMILIES["llava"].config, "--images 5 --seq 4", "--seq is 4; raise it"),
        (FAMILIES["qwen2_vl"].config, "--resolution 28x9000", "aspect ratio"),
        (FAMILIES["idefics3"].config, "--resolution 60000", "needs values"),
    ],
)
def test_what_cannot_be_laid_out_is_refused(cli, config, options, said):
    cli.write("model/config.json", config)
    assert said in cli.error(f"model {options}")


def test_profile_runs_on_real_pictures(cli):
    cli.write("model/config.json", FAMILIES["qwen2_vl"].config)
    options = "--images 2 --resolution 56 --batch 2"
    assert cli(f"profile model {options} --repeats 1 --warmup 0 --peak-flops 1T --bandwidth 1T -o p.json").status == 0
    assert Profile.load("p.json").report.macs == cli.report(f"model {options}").macs


def test_a_factorys_model_under_peft_takes_images(cli):
    pytest.importorskip("peft")
    cli.write("model/config.json", FAMILIES["llava"].config)
    cli.write(
        "adapted.py",
        """
        import peft, transformers

        def build():
            model = transformers.LlavaForConditionalGeneration(transformers.AutoConfig.from_pretrained("model"))
            settings = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["lm_head"])
            return peft.get_peft_model(model, settings)
        """,
    )
    adapter = (128 + 2 * 16) * 2 * (24 + 2000)
    assert cli.report("adapted.py:build --images 2").macs == cli.report("model --images 2").macs + adapter
