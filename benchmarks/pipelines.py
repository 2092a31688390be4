"""Folders of configs in the shapes of well-known pipelines, and small versions of them that can run for real.

python -m benchmarks.pipelines FOLDER     writes the full-size ones, for the command
"""

# ruff: noqa: C408  (configs read better without quotes)

import json
import sys
from pathlib import Path

CLIP_L = dict(hidden_size=768, intermediate_size=3072, num_hidden_layers=12, num_attention_heads=12, projection_dim=768)
CLIP_G = dict(hidden_size=1280, intermediate_size=5120, num_hidden_layers=32, num_attention_heads=20, hidden_act="gelu")
CLIP_G |= dict(projection_dim=1280)
VIT_L = dict(hidden_size=1024, intermediate_size=4096, num_hidden_layers=24, num_attention_heads=16, patch_size=14)
T5_XXL = dict(d_model=4096, d_ff=10240, d_kv=64, num_heads=64, num_layers=24, feed_forward_proj="gated-gelu")
SMALL_CLIP = dict(hidden_size=12, intermediate_size=20, num_hidden_layers=2, num_attention_heads=2, projection_dim=12)
SMALL_T5 = dict(d_model=24, d_ff=20, d_kv=4, num_heads=2, num_layers=1, vocab_size=9)
PLAIN_DOWN, TEXT_DOWN, PLAIN_UP, TEXT_UP = "DownBlock2D", "CrossAttnDownBlock2D", "UpBlock2D", "CrossAttnUpBlock2D"
BETAS = dict(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", steps_offset=1)


def part(kind, file="config.json", library="diffusers", **fields):
    return library, kind, file, {"_class_name": kind, **fields} if library == "diffusers" else fields


def scheduler(kind, **fields):
    return part(kind, "scheduler_config.json", **fields)


def text(suffix, kind, model_type, fields):
    """An encoder and its tokenizer. Only the index names the tokenizer."""
    encoder = part(kind, library="transformers", model_type=model_type, **fields)
    tokenizer = "CLIPTokenizer" if "CLIP" in kind else "T5TokenizerFast"
    return {f"text_encoder{suffix}": encoder, f"tokenizer{suffix}": ("transformers", tokenizer, None, None)}


def clip(suffix, fields, small, kind="CLIPTextModel"):
    return text(suffix, kind, "clip_text_model", {**SMALL_CLIP, "vocab_size": 9} if small else fields)


def t5(suffix, small):
    return text(suffix, "T5EncoderModel", "t5", SMALL_T5 if small else T5_XXL)


def vae(small, latents=4, **fields):
    widths = [4, 8] if small else [128, 256, 512, 512]
    blocks = dict(
        down_block_types=["DownEncoderBlock2D"] * len(widths), up_block_types=["UpDecoderBlock2D"] * len(widths)
    )
    sizes = (
        dict(layers_per_block=1, norm_num_groups=2, sample_size=16)
        if small
        else dict(layers_per_block=2, sample_size=1024)
    )
    return part("AutoencoderKL", block_out_channels=widths, latent_channels=latents, **blocks, **sizes, **fields)


def small_unet(**fields):
    blocks = dict(down_block_types=[PLAIN_DOWN, TEXT_DOWN], up_block_types=[TEXT_UP, PLAIN_UP], layers_per_block=1)
    sizes = dict(block_out_channels=[8, 12], norm_num_groups=2, attention_head_dim=2, sample_size=8)
    return part("UNet2DConditionModel", **blocks, **sizes, **fields)


def sd15(small):
    unet = part("UNet2DConditionModel", sample_size=64, cross_attention_dim=768)
    tower = {**SMALL_CLIP, "patch_size": 112} if small else VIT_L
    checker = dict(model_type="clip", projection_dim=12 if small else 768, vision_config=tower)
    return "StableDiffusionPipeline", {
        **clip("", CLIP_L, small),
        "unet": small_unet(cross_attention_dim=12) if small else unet,
        "vae": vae(small),
        "scheduler": scheduler("PNDMScheduler", **BETAS, skip_prk_steps=True),
        "safety_checker": part("StableDiffusionSafetyChecker", library="stable_diffusion", **checker),
        "feature_extractor": ("transformers", "CLIPImageProcessor", None, None),
    }


def sdxl(small):
    added = dict(addition_embed_type="text_time", use_linear_projection=True)
    if small:
        sizes = dict(addition_time_embed_dim=4, projection_class_embeddings_input_dim=6 * 4 + 12)
        unet = small_unet(cross_attention_dim=24, **sizes, **added)
    else:
        blocks = dict(down_block_types=[PLAIN_DOWN, TEXT_DOWN, TEXT_DOWN], up_block_types=[TEXT_UP, TEXT_UP, PLAIN_UP])
        blocks |= dict(block_out_channels=[320, 640, 1280], transformer_layers_per_block=[1, 2, 10])
        sizes = dict(addition_time_embed_dim=256, projection_class_embeddings_input_dim=6 * 256 + 1280)
        sizes |= dict(attention_head_dim=[5, 10, 20], cross_attention_dim=2048, sample_size=128)
        unet = part("UNet2DConditionModel", **blocks, **sizes, **added)
    return "StableDiffusionXLPipeline", {
        **clip("", CLIP_L, small),
        **clip("_2", CLIP_G, small, "CLIPTextModelWithProjection"),
        "unet": unet,
        "vae": vae(small),
        "scheduler": scheduler("EulerDiscreteScheduler", **BETAS, timestep_spacing="leading"),
    }


def flux(small):
    sizes = dict(num_layers=1, num_single_layers=2, num_attention_heads=2, attention_head_dim=8, in_channels=16)
    sizes |= dict(axes_dims_rope=[2, 2, 4], joint_attention_dim=24, pooled_projection_dim=12)
    return "FluxPipeline", {
        **clip("", CLIP_L, small),
        **t5("_2", small),
        "transformer": part("FluxTransformer2DModel", guidance_embeds=True, **(sizes if small else {})),
        "vae": vae(small, 4 if small else 16, shift_factor=0.1, use_quant_conv=False, use_post_quant_conv=False),
        "scheduler": scheduler("FlowMatchEulerDiscreteScheduler", use_dynamic_shifting=True),
    }


def sd3(small):
    sizes = dict(num_layers=24, num_attention_heads=24, caption_projection_dim=1536, pos_embed_max_size=192)
    if small:
        sizes = dict(num_layers=2, num_attention_heads=2, attention_head_dim=4, caption_projection_dim=8, sample_size=8)
        sizes |= dict(joint_attention_dim=24, pooled_projection_dim=24, pos_embed_max_size=16)
    return "StableDiffusion3Pipeline", {
        **clip("", CLIP_L, small, "CLIPTextModelWithProjection"),
        **clip("_2", CLIP_G, small, "CLIPTextModelWithProjection"),
        **t5("_3", small),
        "transformer": part("SD3Transformer2DModel", **sizes),
        "vae": vae(small, 16, shift_factor=0.1, use_quant_conv=False, use_post_quant_conv=False),
        "scheduler": scheduler("FlowMatchEulerDiscreteScheduler", shift=3.0),
    }


def pixart(small):
    sizes = dict(num_layers=2, num_attention_heads=2, attention_head_dim=6, cross_attention_dim=12, sample_size=32)
    transformer = {**sizes, "caption_channels": 24} if small else {"caption_channels": 4096}
    return "PixArtAlphaPipeline", {
        **t5("", small),
        "transformer": part("PixArtTransformer2DModel", **transformer),
        "vae": vae(small),
        "scheduler": scheduler("DPMSolverMultistepScheduler"),
    }


def dit(small):
    sizes = dict(num_layers=2, num_attention_heads=2, attention_head_dim=4, sample_size=8) if small else {}
    transformer = part("DiTTransformer2DModel", out_channels=8, **sizes)
    return "DiTPipeline", {"transformer": transformer, "vae": vae(small), "scheduler": scheduler("DDIMScheduler")}


def wan(small):
    sizes = dict(num_layers=30, num_attention_heads=12, ffn_dim=8960)
    if small:
        sizes = dict(num_layers=2, num_attention_heads=2, attention_head_dim=12, ffn_dim=20, text_dim=24, freq_dim=8)
    return "WanPipeline", {
        **text("", "UMT5EncoderModel", "umt5", SMALL_T5 if small else {**T5_XXL, "vocab_size": 256384}),
        "transformer": part("WanTransformer3DModel", **sizes),
        "vae": part("AutoencoderKLWan", **(dict(base_dim=2, dim_mult=[1, 1, 1, 1], num_res_blocks=1) if small else {})),
        "scheduler": scheduler("UniPCMultistepScheduler", prediction_type="flow_prediction", use_flow_sigmas=True),
    }


def cogvideox(small):
    sizes = dict(num_layers=1, num_attention_heads=2, attention_head_dim=8, text_embed_dim=24, time_embed_dim=4)
    sizes |= dict(sample_height=2, sample_width=4, sample_frames=9)
    decoder = dict(block_out_channels=[4, 4, 4, 4], norm_num_groups=2, layers_per_block=1)
    return "CogVideoXPipeline", {
        **t5("", small),
        "transformer": part("CogVideoXTransformer3DModel", **(sizes if small else {})),
        "vae": part("AutoencoderKLCogVideoX", **(decoder if small else {})),
        "scheduler": scheduler("CogVideoXDDIMScheduler"),
    }


def ddpm(small):
    down = [PLAIN_DOWN, "AttnDownBlock2D"] + [PLAIN_DOWN] * (0 if small else 2)
    blocks = dict(down_block_types=down, up_block_types=[name.replace("Down", "Up") for name in reversed(down)])
    sizes = dict(block_out_channels=[128, 256, 256, 256], sample_size=32, attention_head_dim=None)
    if small:
        sizes = dict(block_out_channels=[4, 8], sample_size=8, norm_num_groups=2, layers_per_block=1)
    return "DDPMPipeline", {"unet": part("UNet2DModel", **blocks, **sizes), "scheduler": scheduler("DDPMScheduler")}


PIPELINES = {make.__name__: make for make in (sd15, sdxl, flux, sd3, pixart, dit, wan, cogvideox, ddpm)}


def write(folder, name, *, small=False):
    """Gives the new folder."""
    kind, parts = PIPELINES[name](small)
    index = {"_class_name": kind, **{key: entry[:2] for key, entry in parts.items()}}
    files = {f"{key}/{file}": fields for key, (_, _, file, fields) in parts.items() if file}
    for file, fields in {"model_index.json": index, **files}.items():
        path = Path(folder, name, file)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(fields), encoding="utf-8")
    return Path(folder, name)


if __name__ == "__main__":
    print(*(write(sys.argv[1], name) for name in PIPELINES), sep="\n")
