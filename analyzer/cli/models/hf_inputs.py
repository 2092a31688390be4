"""What to feed a transformers model, from its config and the signature of its forward."""

from __future__ import annotations

import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn

from analyzer.cli.limits import check_tokens
from analyzer.cli.models.hf_audio import audio_in_prompt, audio_input, clap_inputs, hears_prompts
from analyzer.cli.models.hf_cache import decoding_step
from analyzer.cli.models.hf_images import has_image_processor, is_vision_language, pictures
from analyzer.cli.models.hf_processors import NO_FILES, ProcessorFiles
from analyzer.cli.models.hf_prompts import Media, require_placeholder, with_media, without_placeholders
from analyzer.cli.models.hf_video import pixels_shape
from analyzer.cli.models.source import DEFAULT_SEQ, Source
from analyzer.cli.models.tensors import Arguments, Maker, resized
from analyzer.cli.options import Request
from analyzer.cli.shapes import InputSpec
from analyzer.errors import AnalysisError, unknown_name

_LANGUAGE_HEADS = ("ForCausalLM", "ForMaskedLM", "LMHeadModel", "ForConditionalGeneration")
_CLASSIFIERS = ("SequenceClassification", "ImageClassification", "AudioClassification", "VideoClassification")
_ONE_LABEL = "single_label_classification"


def is_transformers(model: Any) -> bool:
    """Whether a model is called as those of transformers are. PEFT's wrappers pass these attributes through."""
    if not isinstance(model, nn.Module) or not all(hasattr(model, name) for name in ("config", "can_generate")):
        return False
    main = getattr(model, "main_input_name", None)
    return isinstance(main, str) and main in inspect.signature(model.forward).parameters


def inputs_for(
    source: Source, model: Any, request: Request, maker: Maker, files: ProcessorFiles = NO_FILES
) -> Arguments:
    config, accepted = model.config, inspect.signature(model.forward).parameters
    decodes = "decoder_input_ids" in accepted and getattr(config, "is_encoder_decoder", False)
    generates = model.can_generate()
    if request.past is not None:
        if not generates:
            source.refuse(request, "past", why=f"a {type(model).__name__} does not decode")
        source.refuse(request, "train", why="--past is a step of decoding, not of training")
    if request.input:
        source.refuse(request, "images", "seconds", "frames", why="--input gives its whole input")
    media = _in_the_prompt(source, _inner(model), request, maker, files)
    specs = _given(model, request) if request.input else _chosen(source, model, request, decodes, files)
    names = {spec.name for spec in specs}
    if decodes and not names & {"decoder_input_ids", "decoder_inputs_embeds"}:
        first = specs[0]
        length = first.shape[-1] if first.name == "input_ids" else request.seq or _default_seq(config)
        specs.append(InputSpec("decoder_input_ids", (*first.shape[:1], length)))
    for spec in specs:
        if spec.name in ("input_ids", "decoder_input_ids") and spec.shape:
            check_tokens(math.prod(spec.shape[:-1]), spec.shape[-1])
    # ViTPose+ has an expert for each data set, and runs them all whichever is named.
    experts = getattr(getattr(config, "backbone_config", config), "num_experts", 1)
    if "dataset_index" in accepted.keys() - names and experts > 1:
        specs.append(InputSpec("dataset_index", specs[0].shape[:1], "int64"))
    kwargs: dict[str, Any] = maker.arguments(specs).kwargs
    for name in kwargs.keys() & {"input_ids", "decoder_input_ids"}:
        _fill_ids(kwargs[name], config)
    if media:
        kwargs = with_media(_inner(model), kwargs, media, maker)
    ids = kwargs.get("decoder_input_ids" if decodes else "input_ids")
    if request.past is not None:
        kwargs = decoding_step(model, kwargs, request.past, decodes=decodes, real=maker.real)
    if ids is not None and ids.dim():
        _check_positions(source, model, ids.shape[-1] if request.past is None else request.past + 1)
    if request.train:
        if ids is not None and (generates or type(model).__name__.endswith(_LANGUAGE_HEADS)):
            kwargs.setdefault("labels", without_placeholders(ids, config) if media else ids)
        elif request.gpu:
            kwargs = {**kwargs, **_answers(model, specs[0].shape), **kwargs}
        if "return_loss" in accepted:
            kwargs["return_loss"] = True
    # Training keeps no cache, and torch.export cannot return one.
    if generates and request.past is None and (request.train or request.tracer == "fx"):
        kwargs["use_cache"] = False
    return Arguments((), kwargs)


def _answers(model: Any, shape: tuple[int, ...]) -> dict[str, Tensor]:
    """What a Trainer gives a classifier, for its own loss. ``shape`` is that of its first input."""
    task, config = type(model).__name__.rpartition("For")[2], model.config
    for_each_example = torch.zeros(shape[:1], dtype=torch.int64)
    if task == "QuestionAnswering" and "start_positions" in inspect.signature(model.forward).parameters:
        return {"start_positions": for_each_example, "end_positions": for_each_example.clone()}
    if task == "TokenClassification":
        return {"labels": torch.zeros(shape[:2], dtype=torch.int64)}
    if task in _CLASSIFIERS and (config.num_labels == 1 or config.problem_type not in (None, _ONE_LABEL)):
        return {"labels": torch.zeros(*shape[:1], config.num_labels)}  # numbers to regress on, or several labels
    return {"labels": for_each_example} if task in (*_CLASSIFIERS, "MultipleChoice") else {}


def _given(model: Any, request: Request) -> list[InputSpec]:
    """Inputs without a name take those of forward's parameters, in order."""
    accepted = inspect.signature(model.forward).parameters
    named = [name for name, p in accepted.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    free = (name for name in named if name not in {spec.name for spec in request.input})
    specs = [spec._replace(name=spec.name or next(free, "?")) for spec in request.input]
    for spec in specs:
        if spec.name not in named:  # **kwargs would swallow it
            raise unknown_name(f"input of {type(model).__name__}", spec.name, named)
    return resized(specs, request)


def _in_the_prompt(source: Source, model: Any, request: Request, maker: Maker, files: ProcessorFiles) -> list[Media]:
    if has_image_processor(type(model), model.config, request):
        return pictures(source, model, request, maker, files)
    return [audio_in_prompt(source, model, request, maker)] if request.seconds and hears_prompts(model.config) else []


def _chosen(source: Source, model: Any, request: Request, decodes: bool, files: ProcessorFiles) -> list[InputSpec]:
    """All but what goes among the tokens of the prompt."""
    config, accepted = model.config, inspect.signature(model.forward).parameters
    main = model.main_input_name if isinstance(model.main_input_name, str) else model.main_input_name[0]
    batch, specs = request.batch or 1, []
    if "input_ids" in accepted and (main == "input_ids" or "pixel_values" in accepted):
        seq = request.seq or (1 if request.past is not None and not decodes else _default_seq(config))
        shape = (batch, 2, seq) if type(model).__name__.endswith("ForMultipleChoice") else (batch, seq)
        specs.append(InputSpec("input_ids", shape))
    elif not decodes:
        source.refuse(request, "seq", why="it takes no tokens (--input sets any shape)")
    if not has_image_processor(type(_inner(model)), config, request):
        specs += _pixels(source, model, main, request)
    specs += _audio(source, model, main, request, files)
    if not specs:
        raise AnalysisError(f"cannot tell what input {source.name} takes; pass it, such as --input {main}=1x128")
    return specs


def _pixels(source: Source, model: Any, main: str, request: Request) -> list[InputSpec]:
    """An image or a video that is an input of its own."""
    config, accepted = model.config, inspect.signature(model.forward).parameters
    towers = "input_ids" in accepted and "pixel_values" in accepted
    prompted = is_vision_language(type(_inner(model)), config)
    interleaved = towers and main != "pixel_values" and (prompted or model.can_generate())
    if main in ("pixel_values", "pixel_values_videos") or (towers and not interleaved):
        if request.images != 1 or not model.can_generate():
            source.refuse(request, "images", why="it takes one image in each sample (--batch gives more)")
        if model.can_generate():
            require_placeholder(source, config, "image_token_index")
        if prompted:  # BLIP-2
            source.note("has no place for the image's tokens in this prompt; --images 1 adds them")
        name = main if main.startswith("pixel_values") else "pixel_values"
        return [InputSpec(name, (request.batch or 1, *pixels_shape(source, config, request)))]
    if hasattr(config, "vision_config"):
        why = "the command cannot lay out its images (a factory can return its processor's inputs)"
        source.refuse(request, "images", "frames", "resolution", why=why)
    source.refuse(request, "images", "resolution", why="it is given no image")
    source.refuse(request, "frames", why="it takes no video")
    if interleaved or prompted:
        advice = "; --images N adds images" if prompted and request.past is None else ""
        source.note(f"is given text alone, so its vision tower is not counted{advice}")
    return []


def _audio(source: Source, model: Any, main: str, request: Request, files: ProcessorFiles) -> list[InputSpec]:
    """Audio that is an input of its own."""
    config, accepted = model.config, inspect.signature(model.forward).parameters
    if "is_longer" in accepted:
        return clap_inputs(source, getattr(config, "audio_config", config), request)
    if main in ("input_values", "input_features"):
        return [audio_input(source, model, main, request, files.audio)]
    takes_audio = accepted.keys() & {"input_values", "input_features"}
    if not hears_prompts(config):
        unknown = "the command cannot lay out its audio (a factory can return its processor's inputs)"
        source.refuse(request, "seconds", why=unknown if takes_audio else "it is given no audio")
    if takes_audio and getattr(config, "audio_config", None) and not request.seconds:
        advice = "; --seconds S adds audio" if hears_prompts(config) and request.past is None else ""
        source.note(f"is given no audio, so its audio tower is not counted{advice}")
    return []


def _inner(model: Any) -> Any:
    """The model inside a wrapper of PEFT, whose own forward names no images or audio."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _text(config: Any) -> Any:
    return getattr(config, "text_config", None) or getattr(config, "decoder", None) or config


def _positions(config: Any) -> int | None:
    text = _text(config)
    limit = getattr(text, "max_target_positions", None) or getattr(text, "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def _default_seq(config: Any) -> int:
    return min(DEFAULT_SEQ, _positions(config) or DEFAULT_SEQ)


def _check_positions(source: Source, model: Any, length: int) -> None:
    """Without weights nothing is looked up, so a table of positions that is too short would go unnoticed."""
    limit = _positions(model.config)
    tables = (module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding))
    if limit and length > limit and any(limit <= rows <= limit + 2 for rows in tables):
        source.note(f"has learned {limit} positions, so it could not really run on more tokens than that")


def _fill_ids(ids: Tensor, config: Any) -> None:
    """Ordinary tokens: no padding, and no placeholder for an image. A classifier may look for the end token."""
    if ids.is_floating_point() or not ids.dim():
        return
    text = _text(config)
    special = {value for key, value in {**vars(config), **vars(text)}.items() if "token" in key and type(value) is int}
    vocabulary = min(getattr(text, "vocab_size", None) or 2, 128)
    ordinary = torch.tensor([token for token in range(vocabulary) if token not in special] or [0])
    ids.copy_(ordinary[torch.arange(ids.shape[-1]) % len(ordinary)])
    end = getattr(text, "eos_token_id", None)
    if isinstance(end, int) and ids.shape[-1] > 1 and end != getattr(text, "pad_token_id", None):
        ids[..., -1] = end if end < getattr(text, "vocab_size", 0) else ids[..., -1]
