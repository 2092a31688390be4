"""transformers' processors for images, video and audio, made from a model's config and from their files, if any."""

from __future__ import annotations

import importlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from analyzer.cli.models.hf_hub import parse_address
from analyzer.cli.models.source import pair
from analyzer.cli.options import Request
from analyzer.errors import AnalysisError

Settings = dict[str, Any]

# For each kind: the module and the name of transformers' table of classes, and the setting that names a class.
_TABLES = {
    "image": ("image_processing_auto", "IMAGE_PROCESSOR_MAPPING_NAMES", "image_processor_type"),
    "video": ("video_processing_auto", "VIDEO_PROCESSOR_MAPPING_NAMES", "video_processor_type"),
    "audio": ("feature_extraction_auto", "FEATURE_EXTRACTOR_MAPPING_NAMES", "feature_extractor_type"),
}
# Families that those tables lack, or list under a processor that does not make their input.
_PROCESSED_LIKE = {
    "image": {"internvl": "got_ocr2", "aya_vision": "got_ocr2", "qwen3_vl_moe": "qwen3_vl", "glm4v_moe": "glm4v"},
    "video": {"glm4v_moe": "glm4v"},
    "audio": {"wav2vec2-bert": "seamless_m4t"},
}
# A processor's setting, and the field of the vision config that it has to equal.
_TIED = {
    "patch_size": "patch_size",
    "temporal_patch_size": "temporal_patch_size",
    "merge_size": "spatial_merge_size",
    "max_image_tiles": "max_num_tiles",
}
# The fewest and the most squares of merged patches in Qwen's checkpoints. The classes' defaults are far narrower.
_QWEN_SQUARES = {
    "Qwen2VLImageProcessor": (4, 16_384),
    "Qwen2VLVideoProcessor": (4, 16_384),
    "Qwen3VLVideoProcessor": (4, 24_576),  # in all frames together
}
_OF_MANY_MODELS = ("CLIP", "Siglip", "Blip")  # so the default size of these processors says nothing
_TILES_A_SIDE = 4  # Idefics3 and SmolVLM enlarge an image to so many


class ProcessorFiles(NamedTuple):
    """The settings of each kind of processor, as a checkpoint has them. None stands for a missing file."""

    image: Settings | None = None
    video: Settings | None = None
    audio: Settings | None = None


NO_FILES = ProcessorFiles()


def read_processor_files(config: Any, location: str, request: Request) -> ProcessorFiles:
    """Those beside the config. The hub is asked only if an option needs a processor."""
    is_prompted = placeholder(config, "image") is not None or placeholder(config, "video") is not None
    if not (request.seconds or (is_prompted and (request.images or request.frames or request.resolution))):
        return NO_FILES
    whole, plain = (_read(name, location, request) for name in ("processor_config.json", "preprocessor_config.json"))
    parts = whole or {}
    video = _read("video_preprocessor_config.json", location, request) if request.frames else None
    return ProcessorFiles(
        parts.get("image_processor") or plain,
        parts.get("video_processor") or video or plain,
        parts.get("feature_extractor") or plain,
    )


def placeholder(config: Any, kind: str) -> int | None:
    """The id that holds the place of an image's, a video's or a sound's tokens in a prompt."""
    ids = (getattr(config, f"{kind}_token_{suffix}", None) for suffix in ("id", "index"))
    return next((token for token in ids if isinstance(token, int)), None)


def processor_class(kind: str, config: Any, stored: Settings | None) -> Any:
    """None if transformers has none for the model."""
    module, table, key = _TABLES[kind]
    family = _PROCESSED_LIKE[kind].get(config.model_type, config.model_type)
    if getattr(getattr(config, "vision_config", None), "model_type", "") == "pixtral":  # inside a plain LLaVA too
        family = "pixtral"
    listed = getattr(importlib.import_module(f"transformers.models.auto.{module}"), table).get(family)
    if isinstance(listed, dict):  # a class for each backend
        listed = listed.get("torchvision"), *listed.values()
    names = [(stored or {}).get(key), *(listed if isinstance(listed, tuple) else [listed])]
    library = importlib.import_module("transformers")
    # In transformers 4 the classes that work on tensors, and so on meta, have a suffix.
    spellings = (name + suffix for name in names if isinstance(name, str) for suffix in ("Fast", ""))
    classes = [found for name in spellings if (found := getattr(library, name, None))]
    usable = next((found for found in classes if not getattr(found, "is_dummy", False)), None)
    if classes and usable is None:
        raise AnalysisError(f"transformers' {classes[0].__name__} needs the 'vision' extra: pip install torchvision")
    return usable


def vision_processor(kind: str, config: Any, stored: Settings | None, request: Request) -> Any:
    """For images or video; None if there is none. The file's settings win, unless --arg has changed the tower."""
    if (cls := processor_class(kind, config, stored)) is None:
        return None
    derived, usual = _from_config(cls(), config)
    if stored is None and "size" not in derived and cls.__name__.startswith(_OF_MANY_MODELS):
        raise AnalysisError("its config has no image_size, and no preprocessor_config.json lies beside it")
    stored = {name: value for name, value in (stored or {}).items() if not name.endswith(("_type", "_class"))}
    if stored.keys() & {"min_pixels", "max_pixels"}:  # these are the limits, whatever size says
        stored.pop("size", None)
    changed = any(setting.name.startswith(("vision_config.", "image_grid")) for setting in request.arg)
    return cls(**{**usual, **derived, **stored, **(derived if changed else {})})


def call_settings(kind: str, config: Any) -> Settings:
    """What the model's whole processor would pass to its processor for images or video."""
    vision = getattr(config, "vision_config", None)
    if kind == "video":
        return {"do_sample_frames": False}
    if vision is not None and vision.model_type == "pixtral":
        return {"patch_size": vision.patch_size * getattr(config, "spatial_merge_size", 1)}
    module = importlib.import_module("transformers.models.auto.processing_auto")
    name = module.PROCESSOR_MAPPING_NAMES.get(config.model_type)
    whole = getattr(importlib.import_module("transformers"), name, None) if name else None
    if whole is None:
        return {}
    if hasattr(whole, "images_kwargs"):
        return dict(whole.images_kwargs or {})
    older = vars(importlib.import_module(whole.__module__)).get(f"{name}Kwargs")  # where they were kept before
    return dict(getattr(older, "_defaults", {}).get("images_kwargs", {}))


def _from_config(default: Any, config: Any) -> tuple[Settings, Settings]:
    """The settings that follow from the config, and those that are only usual. ``default`` has its class's own."""
    vision = getattr(config, "vision_config", None)
    tied = {setting: getattr(vision, field, None) for setting, field in _TIED.items()}
    derived = {name: value for name, value in tied.items() if value and isinstance(getattr(default, name, None), int)}
    if hasattr(default, "image_grid_pinpoints") and getattr(config, "image_grid_pinpoints", None):
        derived["image_grid_pinpoints"] = config.image_grid_pinpoints
    if squares := _QWEN_SQUARES.get(type(default).__name__.removesuffix("Fast")):
        area = (derived.get("patch_size", default.patch_size) * derived.get("merge_size", default.merge_size)) ** 2
        return derived, {"size": {"shortest_edge": squares[0] * area, "longest_edge": squares[1] * area}}
    if not getattr(vision, "image_size", None):
        return derived, {}
    height, width = pair(vision.image_size)  # type: ignore[union-attr]
    edges = {name for name, value in dict(getattr(default, "size", None) or {}).items() if value}
    if edges == {"longest_edge"} and getattr(default, "max_image_size", None):
        derived["max_image_size"] = {"longest_edge": height}
        return derived, {"size": {"longest_edge": _TILES_A_SIDE * height}}
    if edges == {"height", "width"}:
        derived["size"] = {"height": height, "width": width}
    elif len(edges) == 1:
        derived["size"] = dict.fromkeys(edges, height)
    if getattr(default, "crop_size", None):
        derived["crop_size"] = {"height": height, "width": width}
    return derived, {}


def _read(name: str, location: str, request: Request) -> Settings | None:
    path = Path(location).expanduser()
    if path.is_dir() or (path.name == "config.json" and path.is_file()):
        file: Path | None = (path if path.is_dir() else path.parent) / name
    else:  # a config under another name may lie among those of other models
        file = None if path.is_file() else _fetch(name, location, request)
    if file is None or not file.is_file():
        return None
    try:
        settings = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise AnalysisError(f"cannot read {file} (it is not JSON: {error}); correct it or remove it") from error
    if not isinstance(settings, dict):
        raise AnalysisError(f"cannot read {file} (it has no fields); correct it or remove it")
    return settings


def _fetch(name: str, location: str, request: Request) -> Path | None:
    address = parse_address(location, request.revision)
    cached_file = importlib.import_module("transformers.utils").cached_file
    try:
        found = cached_file(address.id, name, revision=address.revision, subfolder=address.subfolder)
    except OSError:  # a note says that the file's settings are missing
        return None
    return Path(found) if found else None
