"""The input of a transformers model that takes an image or a video by itself."""

from __future__ import annotations

from typing import Any

from analyzer.cli.models.hf_config import parts
from analyzer.cli.models.source import Source, pair
from analyzer.cli.options import Request


def built_for_frames(config: Any) -> list[Any]:
    """The parts of a config that fix the number of frames. TimeSformer would run on others, but group them wrongly."""
    return [part for part in parts(config) if getattr(part, "num_frames", None) and hasattr(part, "image_size")]


def pixels_shape(source: Source, config: Any, request: Request) -> tuple[int, ...]:
    """Without the batch."""
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    backbone = getattr(config, "backbone_config", None)
    # A backbone's one side is only what it was pretrained on, but two sides, as ViTPose's, are those of the task.
    if not hasattr(vision, "image_size") and isinstance(getattr(backbone, "image_size", None), (list, tuple)):
        vision = backbone
    own = getattr(vision, "crop_size" if hasattr(vision, "frames_per_clip") else "image_size", None)
    size = request.resolution or own or (800 if hasattr(config, "num_queries") else 224)
    return (*_frames(source, vision, request), getattr(vision, "num_channels", 3), *pair(size))


def _frames(source: Source, vision: Any, request: Request) -> tuple[int, ...]:
    if usual := getattr(vision, "frames_per_clip", None):  # V-JEPA's rotary positions take any number
        return (request.frames or usual,)
    if fixed := getattr(vision, "num_frames", None):
        if request.frames not in (None, fixed):  # a factory has built it
            source.refuse(request, "frames", why=f"it is built for {fixed} frames, by num_frames in its config")
        if request.frames:
            source.note(f"takes one number of frames, so it is built for {fixed}; its parameters may depend on that")
        return (fixed,)
    source.refuse(request, "frames", why="it takes no video")
    return ()
