"""The arguments of a pipeline's call. Its own defaults hold wherever no option says otherwise."""

from __future__ import annotations

import importlib
import math
import sys
from collections.abc import Mapping
from typing import Any

from analyzer.cli.limits import check_size
from analyzer.cli.models.source import Source, pair, parameters_of
from analyzer.cli.models.tensors import Arguments
from analyzer.cli.options import Request, flag
from analyzer.errors import AnalysisError, unknown_name

# For each option, the parameters that pipelines have for it.
_PARAMETERS = {
    "steps": ("num_inference_steps",),
    "seq": ("max_sequence_length",),
    "frames": ("num_frames", "video_length"),
    "seconds": ("audio_length_in_s", "audio_end_in_s"),
}
_LACKS = {
    "steps": "its call has no num_inference_steps",
    "seq": "it pads every prompt to the length of its tokenizer",
    "frames": "it makes no video",
    "seconds": "it makes no audio",
}
_SHOWN = ("height", "width", "guidance_scale", "true_cfg_scale", "strength")  # other defaults that change the cost
_PICTURES = ("image", "mask_image", "control_image")
_BATCHES = ("prompt", "class_labels", "batch_size")
_PROMPT = "a photo"
_ONE_STEP = (
    "PixArt's own code takes a single step only with a scheduler that also gives the clean sample; add "
    "--arg scheduler=[diffusers,DDPMScheduler], or take more steps"
)


def is_pipeline(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("diffusers.pipelines.pipeline_utils"), "DiffusionPipeline", ()))


def call_arguments(
    source: Source, pipeline: Any, request: Request, settings: Mapping[str, Any], examples: Arguments | None = None
) -> Arguments:
    """``settings`` are from --arg. Options take the place of the ``examples`` that came with the pipeline."""
    source.refuse(request, "train", "lora", why="a pipeline runs without gradients; name its unet or transformer")
    source.refuse(request, "input", "past", "images", why="a pipeline makes its own inputs")
    if request.tracer == "fx":
        source.refuse(request, "tracer", why="torch.export cannot follow a pipeline's scheduler")
    accepted = parameters_of(pipeline.__call__)
    for name in settings:
        if name not in accepted:
            raise unknown_name(f"argument of {type(pipeline).__name__}", name, accepted)
    asked = _from_options(source, request, accepted)
    if twice := [name for name in asked if name in settings and _option_for(name)]:
        raise AnalysisError(f"--arg {twice[0]} and {flag(_option_for(twice[0]))} set the same thing; keep one")
    for name, value in settings.items():
        if isinstance(value, (int, float)) and (option := _option_for(name)):
            check_size(option, value)
    if given := [name for name in _BATCHES if name in settings]:
        source.refuse(request, "batch", why=f"--arg {given[0]} sets the batch")
    if examples is not None:
        source.refuse(request, "batch", why="it gives the pipeline's prompts itself")
        return Arguments((), {**dict(zip(accepted, examples.args)), **examples.kwargs, **asked})
    shown = (name for name in accepted if name in _SHOWN or _option_for(name))
    defaults = {name: accepted[name].default for name in shown if isinstance(accepted[name].default, (int, float))}
    kwargs = {**_batch(source, request, accepted), **defaults, **asked, **settings}
    if "output_type" in accepted:
        kwargs.setdefault("output_type", "pt")  # so that the report has the result's shape
    if (kwargs.get("true_cfg_scale") or 1) > 1 and kwargs.get("negative_prompt") is None:
        source.note(
            "is given no negative prompt, so true_cfg_scale has no effect; --arg negative_prompt=blurry turns it on, "
            "which runs the denoiser twice a step"
        )
    if kwargs.get("num_inference_steps") == 1 and "PixArt" in type(pipeline).__name__:
        source.advice = _ONE_STEP
    for name in _PICTURES:
        if name in accepted and name not in kwargs:
            source.note(f"is given a blank {name} of the size that it makes")
            kwargs[name] = [_blank_picture(pipeline, request, kwargs)] * (request.batch or 1)
    return Arguments((), kwargs)


def describe_call(arguments: Arguments) -> str:
    def describe(value: Any) -> str:
        if isinstance(value, list):
            shown = list(map(describe, value))
            return f"[{len(shown)} of {shown[0]}]" if len(set(shown)) == 1 < len(shown) else f"[{', '.join(shown)}]"
        if isinstance(value, str):
            return repr(value)
        is_picture = type(value).__module__.startswith("PIL")
        return f"<{value.height}x{value.width}>" if is_picture else str(Arguments((value,), {}))

    return " ".join(f"{name}={describe(value)}" for name, value in arguments.kwargs.items())


def _option_for(parameter: str) -> str:
    options = {**_PARAMETERS, "resolution": ("height", "width")}
    return next((option for option, names in options.items() if parameter in names), "")


def _from_options(source: Source, request: Request, accepted: Mapping[str, Any]) -> dict[str, Any]:
    kwargs: dict[str, Any] = {}
    for option, names in _PARAMETERS.items():
        name = next((name for name in names if name in accepted), None)
        if name is None:
            source.refuse(request, option, why=_LACKS[option])
        elif getattr(request, option) is not None:
            kwargs[name] = getattr(request, option)
    if request.resolution and "height" in accepted:
        kwargs["height"], kwargs["width"] = request.resolution
        # Without these, some pipelines work at the nearest size that they were trained on.
        exact = {"use_resolution_binning": False, "_auto_resize": False, "max_area": math.prod(request.resolution)}
        kwargs |= {name: value for name, value in exact.items() if name in accepted}
    elif "image" not in accepted:
        source.refuse(request, "resolution", why="it makes only the size in its denoiser's config (sample_size)")
    return kwargs


def _batch(source: Source, request: Request, accepted: Mapping[str, Any]) -> dict[str, Any]:
    batch = request.batch or 1
    if "prompt" in accepted:
        return {"prompt": [_PROMPT] * batch if batch > 1 else _PROMPT}
    if "class_labels" in accepted:
        return {"class_labels": [0] * batch}
    if "batch_size" in accepted:
        return {"batch_size": batch}
    if "image" not in accepted:
        source.refuse(request, "batch", why="its call takes no prompts, labels or batch size")
    return {}


def _blank_picture(pipeline: Any, request: Request, kwargs: Mapping[str, Any]) -> Any:
    if request.resolution or not {"height", "width"} <= kwargs.keys():
        height, width = request.resolution or _usual_size(pipeline)
    else:
        height, width = kwargs["height"], kwargs["width"]
    return importlib.import_module("PIL.Image").new("RGB", (width, height))


def _usual_size(pipeline: Any) -> tuple[int, ...]:
    denoiser = getattr(pipeline, "unet", None) or getattr(pipeline, "transformer", None)
    size = getattr(pipeline, "default_sample_size", None) or getattr(denoiser, "config", {}).get("sample_size")
    if not size or not hasattr(pipeline, "vae_scale_factor"):
        raise AnalysisError(f"{type(pipeline).__name__} takes an image, whose size is not known; add --resolution")
    return tuple(side * pipeline.vae_scale_factor for side in pair(size))
