"""What to feed a transformers model, from its config and the signature of its forward."""

from __future__ import annotations

import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn

from analyzer.cli.limits import check_tokens
from analyzer.cli.models.hf_cache import decoding_step
from analyzer.cli.models.source import DEFAULT_SEQ, Source, pair
from analyzer.cli.models.tensors import Arguments, Maker, resized
from analyzer.cli.options import Request
from analyzer.cli.shapes import InputSpec
from analyzer.errors import AnalysisError, unknown_name

_AUDIO_SAMPLES = 160_000  # ten seconds at 16 kHz
_AUDIO_FRAMES = 1000  # the same, as frames of 10 ms
_CLAP_FRAMES = 1001  # its processor pads or cuts every clip to this
_LANGUAGE_HEADS = ("ForCausalLM", "ForMaskedLM", "LMHeadModel", "ForConditionalGeneration")
_CLASSIFIERS = ("SequenceClassification", "ImageClassification", "AudioClassification", "VideoClassification")
_ONE_LABEL = "single_label_classification"


def is_transformers(model: Any) -> bool:
    """Whether a model is called as those of transformers are. PEFT's wrappers pass these attributes through."""
    if not isinstance(model, nn.Module) or not all(hasattr(model, name) for name in ("config", "can_generate")):
        return False
    main = getattr(model, "main_input_name", None)
    return isinstance(main, str) and main in inspect.signature(model.forward).parameters


def inputs_for(source: Source, model: Any, request: Request, maker: Maker) -> Arguments:
    config, accepted = model.config, inspect.signature(model.forward).parameters
    decodes = "decoder_input_ids" in accepted and getattr(config, "is_encoder_decoder", False)
    generates = model.can_generate()
    if request.past is not None:
        if not generates:
            source.refuse(request, "past", why=f"a {type(model).__name__} does not decode")
        source.refuse(request, "train", why="--past is a step of decoding, not of training")
    specs = _given(model, request) if request.input else _chosen(source, model, request, decodes)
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
    ids = kwargs.get("decoder_input_ids" if decodes else "input_ids")
    if request.past is not None:
        kwargs = decoding_step(model, kwargs, request.past, decodes=decodes, real=maker.real)
    if ids is not None and ids.dim():
        _check_positions(source, model, ids.shape[-1] if request.past is None else request.past + 1)
    if request.train:
        if ids is not None and (generates or type(model).__name__.endswith(_LANGUAGE_HEADS)):
            kwargs.setdefault("labels", ids)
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


def _chosen(source: Source, model: Any, request: Request, decodes: bool) -> list[InputSpec]:
    config, accepted = model.config, inspect.signature(model.forward).parameters
    main = model.main_input_name if isinstance(model.main_input_name, str) else model.main_input_name[0]
    batch = request.batch or 1
    towers = "input_ids" in accepted and "pixel_values" in accepted
    # An image among a language model's tokens is laid out by its processor, which the config does not describe.
    placeholder = getattr(config, "image_token_id", None) is not None
    interleaved = towers and main != "pixel_values" and (placeholder or model.can_generate())
    specs = []
    if "input_ids" in accepted and (main == "input_ids" or towers):
        seq = request.seq or (1 if request.past is not None and not decodes else _default_seq(config))
        shape = (batch, 2, seq) if type(model).__name__.endswith("ForMultipleChoice") else (batch, seq)
        specs.append(InputSpec("input_ids", shape))
    elif not decodes:
        source.refuse(request, "seq", why="it takes no tokens (--input sets any shape)")
    if main == "pixel_values" or (towers and not interleaved):
        specs.append(InputSpec("pixel_values", (batch, *_image(config, request))))
    else:
        source.refuse(request, "resolution", why="it is given no image")
    if interleaved:
        source.note("is given text alone, so its vision tower is not counted")
    if "is_longer" in accepted:
        specs += _clap_audio(source, getattr(config, "audio_config", config), batch)
    elif main in ("input_values", "input_features"):
        specs.append(InputSpec(main, (batch, *_audio(config, main))))
    elif specs and accepted.keys() & {"input_values", "input_features"} and hasattr(config, "audio_config"):
        source.note("is given no audio, so its audio tower is not counted")
    if not specs:
        raise AnalysisError(f"cannot tell what input {source.name} takes; pass it, such as --input {main}=1x128")
    return specs


def _image(config: Any, request: Request) -> tuple[int, ...]:
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    backbone = getattr(config, "backbone_config", None)
    # A backbone's one side is only what it was pretrained on, but two sides, as ViTPose's, are those of the task.
    if not hasattr(vision, "image_size") and isinstance(getattr(backbone, "image_size", None), (list, tuple)):
        vision = backbone
    size = request.resolution or getattr(vision, "image_size", None) or (800 if hasattr(config, "num_queries") else 224)
    frames = (vision.num_frames,) if getattr(vision, "num_frames", None) else ()
    return (*frames, getattr(vision, "num_channels", 3), *pair(size))


def _audio(config: Any, main: str) -> tuple[int, ...]:
    bins = getattr(config, "num_mel_bins", None)
    if main == "input_values":
        if bins:  # a spectrogram transformer
            return vars(config).get("max_length", 1024), bins
        return (config.audio_channels, _AUDIO_SAMPLES) if hasattr(config, "audio_channels") else (_AUDIO_SAMPLES,)
    if bins:  # Whisper's convolutions halve the frames
        return bins, 2 * config.max_source_positions
    features = getattr(config, "input_feat_per_channel", None) or getattr(config, "feature_projection_input_dim", 80)
    return _AUDIO_FRAMES, features


def _clap_audio(source: Source, audio: Any, batch: int) -> list[InputSpec]:
    """With fusion, the processor makes four views of each clip, and marks at least one clip as longer."""
    frames = min(_CLAP_FRAMES, audio.spec_size * (audio.spec_size // audio.num_mel_bins))
    features = InputSpec("input_features", (batch, 4 if audio.enable_fusion else 1, frames, audio.num_mel_bins))
    if not audio.enable_fusion:
        return [features]
    source.note("is told that every clip is a long one, so its fusion layers count for each")
    return [features, InputSpec("is_longer", (batch, 1), "bool")]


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
