"""The images and the video in the prompt of a vision-language model.

transformers' own processor lays out a blank picture, and the model's own tower tells how many tokens that makes.
"""

from __future__ import annotations

import inspect
import math
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from analyzer.cli.models.hf_processors import ProcessorFiles, call_settings, placeholder, vision_processor
from analyzer.cli.models.hf_prompts import Media, count_features
from analyzer.cli.models.source import Source, pair
from analyzer.cli.models.tensors import Maker, check_room
from analyzer.cli.options import Request
from analyzer.errors import AnalysisError

_ANY_SIZE = 448  # for a tower that takes any; patches of 14 and of 16, merged in pairs, both divide it
_OPTIONS = {"image": "images", "video": "frames"}
# Models with a grid of patches keep a video in one run of tokens if named so; later ones put a time before each frame.
_VIDEO_IN_ONE_RUN = ("qwen2", "exaone", "llava")


def is_vision_language(model_class: Any, config: Any) -> bool:
    """Whether its prompt has placeholders for images or video."""
    accepted = inspect.signature(model_class.forward).parameters
    takes_pixels = any(name.startswith("pixel_values") for name in accepted)
    return "input_ids" in accepted and takes_pixels and any(placeholder(config, kind) is not None for kind in _OPTIONS)


def has_image_processor(model_class: Any, config: Any, request: Request) -> bool:
    """Whether this request's pictures go through a processor. BLIP-2 has an image anyway, and so has to be asked."""
    implied = request.resolution and model_class.main_input_name != "pixel_values"
    asked = (request.images or request.frames or implied) and not request.input
    return bool(asked) and is_vision_language(model_class, config)


def pictures(source: Source, model: Any, request: Request, maker: Maker, files: ProcessorFiles) -> list[Media]:
    """The images of one prompt, and then its video."""
    source.refuse(request, "past", why="a step of decoding takes no images, whose tokens are in the cache already")
    if model.main_input_name == "pixel_values" and (request.images or 1) > 1:
        source.refuse(request, "images", why="it takes one image with each prompt (--batch gives more)")
    _check_widths(source, model.config)
    counts = {"image": request.images or (None if request.frames else 1), "video": request.frames}
    media = []
    for kind, count in counts.items():
        try:
            media += [_media(source, model, request, maker, files, kind, count)] if count else []
        except Exception as error:
            said = str(error) if isinstance(error, AnalysisError) else f"{type(error).__name__}: {error}"
            raise AnalysisError(
                f"cannot lay out {_OPTIONS[kind]} for {source.name} ({said.rstrip('. ')}); "
                "check the sizes in its config and its processor's file, or return the inputs from a factory"
            ) from error
    if len(media) > 1 and media[0].kind == media[1].kind:
        source.refuse(request, "images", why="it takes the frames of a video as its images")
    return media


def _check_widths(source: Source, config: Any) -> None:
    """The defaults of Qwen's config classes differ so, and transformers' error blames the number of tokens."""
    if not config.model_type.startswith("qwen"):
        return
    field = "hidden_size" if config.model_type == "qwen2_vl" else "out_hidden_size"
    width = config.get_text_config().hidden_size
    if (made := getattr(config.vision_config, field, width)) != width:
        raise AnalysisError(
            f"the vision tower of {source.name} makes tokens of {made} features, but its language model takes {width}; "
            f"correct its config, or add --arg vision_config.{field}={width}"
        )


def _media(
    source: Source, model: Any, request: Request, maker: Maker, files: ProcessorFiles, kind: str, count: int
) -> Media:
    config, accepted = model.config, inspect.signature(model.forward).parameters
    stored = files.image if kind == "image" else files.video
    if (processor := vision_processor(kind, config, stored, request)) is None:
        raise AnalysisError(f"transformers has no {kind} processor for a {type(model).__name__}")
    size = request.resolution or pair(getattr(getattr(config, "vision_config", None), "image_size", 0) or _ANY_SIZE)
    made = _processed(processor, kind, count, size, call_settings(kind, config))
    change = _change(processor, made, count, size)
    given = f"{count} image{'s' * (count > 1)}" if kind == "image" else f"a video of {count} frame{'s' * (count > 1)}"
    if kind == "video" and "pixel_values_videos" not in accepted:  # InternVL and SmolVLM take frames as images
        kind = "image"
        made = {"pixel_values": made["pixel_values_videos"][0]} if "pixel_values_videos" in made else made
    tensors = {name: tensor for name, tensor in made.items() if name in accepted}
    if next(iter(made)) not in tensors or placeholder(config, kind) is None:
        raise AnalysisError(f"a {type(model).__name__} does not take what its processor makes, {', '.join(made)}")
    if "cross_attention_mask" in accepted:  # Mllama
        runs, effect = [1] * count, "the text attends to it, and each image adds 1 token"
    else:
        if config.model_type.startswith("qwen2"):  # a token for each square of patches; its tower is slow to ask
            tokens = len(next(iter(tensors.values()))) // processor.merge_size**2
        else:
            tokens = count_features(model, kind, tensors, maker)
        runs = _runs(config, kind, tensors, tokens, count)
        effect = f"that adds {tokens:,} tokens to the text, not counting any markers around them"
    source.note(f"is given {given} of {size[0]}x{size[1]} in each prompt{change}; {effect}")
    if stored is None:
        source.note("has no preprocessor_config.json, so its processor follows the config and the family's defaults")
    return Media(kind, tensors, runs)


def _processed(processor: Any, kind: str, count: int, size: tuple[int, ...], settings: dict) -> dict[str, Tensor]:
    """What the processor makes of white pictures, the pixels first. They are on meta, unless values are needed."""

    def process(count: int, device: str) -> dict[str, Tensor]:
        picture = torch.full((3, *size), 255, dtype=torch.uint8, device=device)
        batch = [[picture] * count] if kind == "image" else [picture.expand(count, -1, -1, -1)]
        made = processor(batch, **{**settings, "return_tensors": "pt", "input_data_format": "channels_first"})
        tensors = {name: value for name, value in made.items() if isinstance(value, Tensor)}
        return dict(sorted(tensors.items(), key=lambda item: not item[0].startswith("pixel_values")))

    with suppress(Exception):  # a processor may work on arrays; what else is wrong shows below
        made = process(count, "meta")
        if not any(
            tensor.is_meta and ("mask" in name or not tensor.is_floating_point()) for name, tensor in made.items()
        ):
            return made
    check_room(f"{kind} of {size[0]}x{size[1]}", (1 if kind == "image" else count) * 3 * math.prod(size) * 4)
    if kind == "image" and count > 1:
        check_room(f"of {count} images", count * sum(tensor.nbytes for tensor in process(1, "cpu").values()))
    made = process(count, "cpu")
    if "pixel_attention_mask" in made:  # such a model tells padding from images by their pixels
        return made
    return {name: tensor.to("meta") if name.startswith("pixel_values") else tensor for name, tensor in made.items()}


def _change(processor: Any, made: dict[str, Tensor], count: int, size: tuple[int, ...]) -> str:
    """What the processor did to the size, as a clause."""
    pixels, tiles = next(iter(made.values())), 1
    if (grid := _grid(made)) is not None and isinstance(getattr(processor, "patch_size", None), int):
        new = tuple(side * processor.patch_size for side in grid[1:])
    elif pixels.dim() >= 4 and pixels.shape[-3] == 3:
        new, tiles = tuple(pixels.shape[-2:]), math.prod(pixels.shape[:-3]) // count
    else:
        return f", which its processor turns into {'x'.join(map(str, pixels.shape))} values"
    if tiles > 1:
        return f", which its processor turns into {tiles * count} tiles of {new[0]}x{new[1]}"
    return "" if new == tuple(size) else f", which its processor brings to {new[0]}x{new[1]}"


def _runs(config: Any, kind: str, tensors: dict[str, Tensor], tokens: int, count: int) -> list[int]:
    if kind == "video":
        grid = _grid(tensors)
        count = 1 if grid is None or config.model_type.startswith(_VIDEO_IN_ONE_RUN) else grid[0]
    return [tokens] if tokens % count else [tokens // count] * count


def _grid(tensors: dict[str, Tensor]) -> list[int] | None:
    """The patches of the first picture in time, height and width, where the processor gives them."""
    return next((tensor[0].tolist() for name, tensor in tensors.items() if name.endswith("grid_thw")), None)
