"""The inputs of a lone UNet, diffusion transformer or autoencoder, by its config and the names of its parameters."""

from __future__ import annotations

import math
from typing import Any

from analyzer.cli.models.source import Source, pair, parameters_of
from analyzer.cli.models.tensors import Arguments, Maker
from analyzer.cli.options import Request
from analyzer.cli.shapes import InputSpec
from analyzer.errors import AnalysisError

# A denoiser's config does not name its autoencoder. Nearly all divide an image's sides, and a video's frames, by these.
_SPACE_FACTOR, _TIME_FACTOR = 8, 4
_PACKED = 2  # FLUX takes squares of so many latents a side as its tokens
_USUAL_SIDE, _USUAL_PACKED_SIDE, _USUAL_FRAMES = 512, 1024, 17
_TIME_IDS = 6  # SDXL's sizes and crop
# The field that gives the text's width, and the length that such models' pipelines pad a prompt to.
_TEXT_FIELDS = {
    "caption_channels": 120,
    "joint_attention_dim": 77 + 256,
    "text_dim": 512,
    "text_embed_dim": 226,
    "encoder_hid_dim": 77,
    "cross_attention_dim": 77,
}
_FILLED = {"sample", "hidden_states", "timestep", "encoder_hidden_states", "pooled_projections", "img_ids", "txt_ids"}


def model_inputs(source: Source, model: Any, request: Request, maker: Maker) -> Arguments:
    accepted, config, batch = parameters_of(model.forward), model.config, request.batch or 1
    named = (p for p in accepted.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    first, unknown = next(iter(accepted)), [p.name for p in named if p.default is p.empty and p.name not in _FILLED]
    if unknown or first not in _FILLED or "img_shapes" in accepted or "1D" in type(model).__name__:
        raise AnalysisError(f"cannot tell what input {source.name} takes; name its pipeline, or pass it with --input")
    shapes = {first: (batch, *_sample_shape(source, model, request))}
    if "timestep" in accepted:
        shapes["timestep"] = (batch,)
    field = next((name for name in _TEXT_FIELDS if config.get(name)), None)
    if field and "encoder_hidden_states" in accepted:
        usual = 512 if "txt_ids" in accepted else config.get("max_text_seq_length") or _TEXT_FIELDS[field]
        shapes["encoder_hidden_states"] = (batch, request.seq or usual, pair(config[field])[0])
    else:
        source.refuse(request, "seq", why="it takes no text")
    if "pooled_projections" in accepted:
        shapes["pooled_projections"] = (batch, config["pooled_projection_dim"])
    if "guidance" in accepted and config.get("guidance_embeds"):
        shapes["guidance"] = (batch,)
    if "txt_ids" in accepted:
        axes = len(config["axes_dims_rope"])
        shapes |= {"img_ids": (shapes[first][1], axes), "txt_ids": (shapes["encoder_hidden_states"][1], axes)}
    specs = [InputSpec(name, shape, request.dtype or "float32") for name, shape in shapes.items()]
    if "class_labels" in accepted and (config.get("num_class_embeds") or config.get("norm_type") == "ada_norm_zero"):
        specs.append(InputSpec("class_labels", (batch,), "int64"))
    arguments = maker.arguments(specs)
    if added := _added_conditions(model, batch):
        arguments.kwargs["added_cond_kwargs"] = {name: maker.tensor(InputSpec(name, added[name])) for name in added}
    return arguments


def _sample_shape(source: Source, model: Any, request: Request) -> tuple[int, ...]:
    """Of one sample. --resolution and --frames are those of the picture, also where the model takes its latents."""
    config, accepted = model.config, parameters_of(model.forward)
    channels, is_packed = config.get("in_channels") or 3, "img_ids" in accepted
    is_latent = "timestep" in accepted and ("encoder_hidden_states" in accepted or channels > 3)
    factor = (_SPACE_FACTOR if is_latent else 1) * (_PACKED if is_packed else 1)
    stored = config.get("sample_size") or (config.get("sample_height"), config.get("sample_width"))
    usual = _USUAL_PACKED_SIDE if is_packed else _USUAL_SIDE
    size = request.resolution or [side * factor if side else usual for side in pair(stored)]
    if any(side % factor for side in size):
        raise AnalysisError(f"{source.name} takes latents, so --resolution must be a multiple of {factor}")
    if is_latent:
        source.note(
            f"is given the latents of a picture of {size[0]}x{size[1]}, whose sides are taken as {factor} times theirs"
        )
    sides = [side // factor for side in size]
    if not _takes_video(model):
        source.refuse(request, "frames", why="it takes no video")
        return (math.prod(sides), channels) if is_packed else (channels, *sides)
    frames = request.frames or config.get("sample_frames") or _USUAL_FRAMES
    if is_latent and "hidden_states" in accepted:  # a UNet for video has a latent for each frame
        source.note(f"is given one latent frame for each {_TIME_FACTOR} of {frames} frames, and one for the first")
        frames = (frames - 1) // _TIME_FACTOR + 1
    return (frames, channels, *sides) if is_latent and "sample_frames" in config else (channels, frames, *sides)


def _takes_video(model: Any) -> bool:
    return "3D" in type(model).__name__ or any("Conv3d" in type(module).__name__ for module in model.modules())


def _added_conditions(model: Any, batch: int) -> dict[str, tuple[int, ...]]:
    config = model.config
    if config.get("addition_embed_type") == "text_time":
        pooled = config["projection_class_embeddings_input_dim"] - _TIME_IDS * config["addition_time_embed_dim"]
        return {"text_embeds": (batch, pooled), "time_ids": (batch, _TIME_IDS)}
    if getattr(model, "use_additional_conditions", False):  # PixArt at 1024
        return {"resolution": (batch, 2), "aspect_ratio": (batch, 1)}
    return {}
