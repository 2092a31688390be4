"""The audio that a transformers model is given: ten seconds or its own window, or as many as ``--seconds`` says."""

from __future__ import annotations

import inspect
import math
from typing import Any

import torch

from analyzer.cli.models.hf_processors import Settings, processor_class
from analyzer.cli.models.hf_prompts import Media, count_features, require_placeholder
from analyzer.cli.models.source import Source
from analyzer.cli.models.tensors import Maker
from analyzer.cli.options import Request
from analyzer.cli.shapes import InputSpec
from analyzer.errors import AnalysisError

_SAMPLES = 160_000  # ten seconds at 16 kHz
_FRAMES = 1000  # the same, as frames of 10 ms
_USUAL_RATE = 16_000
_FRAMES_A_SECOND = 100  # in the spectrograms of Whisper, AST and CLAP
_CLAP_FRAMES = 1001  # its processor pads or cuts every clip to this
_LONGEST_EXTRACTED = 3600  # seconds; a feature extractor works on real samples
_IN_A_PROMPT = ("qwen2_audio", "voxtral")  # the audio-language models whose layout is known


def audio_input(source: Source, model: Any, main: str, request: Request, stored: Settings | None) -> InputSpec:
    """For a model whose main input is ``input_values`` or ``input_features``."""
    config, batch, seconds = model.config, request.batch or 1, request.seconds
    bins = getattr(config, "num_mel_bins", None)
    if main == "input_values" and bins and not hasattr(config, "conv_stride"):  # AST; SpeechT5 speaks in such bins
        frames = vars(config).get("max_length", 1024)
        _note_fixed_length(source, seconds, frames, "; --arg max_length=FRAMES builds it for another")
        return InputSpec(main, (batch, frames, bins))
    if main == "input_values":
        is_codec = hasattr(config, "audio_channels") or hasattr(config, "codebook_size")
        channels = (getattr(config, "audio_channels", 1),) if is_codec else ()
        return InputSpec(main, (batch, *channels, _samples(source, config, seconds, stored) if seconds else _SAMPLES))
    if bins and hasattr(config, "max_source_positions"):
        windows, frames = _windows(config, seconds)
        if seconds:
            several = f", so {seconds} s are {windows} windows, each an item of the batch" if windows > 1 else ""
            source.note(f"always works on windows of {_duration(frames)}, to which audio is padded{several}")
        return InputSpec(main, (batch * windows, bins, frames))
    if seconds:
        frames, features = _extracted(source, config, seconds, stored)
        return InputSpec(main, (batch, frames, _feature_size(config) or features))
    return InputSpec(main, (batch, _FRAMES, _feature_size(config) or 80))


def clap_inputs(source: Source, audio: Any, request: Request) -> list[InputSpec]:
    """With fusion, the processor makes four views of each clip, and marks at least one clip as longer."""
    batch, frames = request.batch or 1, min(_CLAP_FRAMES, audio.spec_size * (audio.spec_size // audio.num_mel_bins))
    _note_fixed_length(source, request.seconds, frames - 1)
    features = InputSpec("input_features", (batch, 4 if audio.enable_fusion else 1, frames, audio.num_mel_bins))
    if not audio.enable_fusion:
        return [features]
    source.note("is told that every clip is a long one, so its fusion layers count for each")
    return [features, InputSpec("is_longer", (batch, 1), "bool")]


def hears_prompts(config: Any) -> bool:
    """Whether ``audio_in_prompt`` can serve it."""
    return config.model_type in _IN_A_PROMPT


def audio_in_prompt(source: Source, model: Any, request: Request, maker: Maker) -> Media:
    """For a language model with Whisper's encoder."""
    source.refuse(request, "past", why="a step of decoding takes no audio, whose tokens are in the cache already")
    require_placeholder(source, model.config, "audio_token_id")
    audio, seconds = model.config.audio_config, request.seconds or 0
    windows, frames = _windows(audio, seconds)
    tensors = {"input_features": torch.empty(windows, audio.num_mel_bins, frames, device="meta")}
    if "feature_attention_mask" in inspect.signature(model.forward).parameters:  # Qwen2-Audio drops the padding
        heard = torch.arange(windows * frames) < math.ceil(round(seconds * _FRAMES_A_SECOND, 6))
        tensors["feature_attention_mask"] = mask = heard.view(windows, frames).int()
        tokens = int((((mask.sum(1) + 1) // 2) // 2).sum())  # a convolution halves the frames, and then a pooling
    else:
        tokens = count_features(model, "audio", tensors, maker)
    if tokens < 2:  # Qwen2-Audio would take one placeholder for a prompt that is still to be expanded
        source.refuse(request, "seconds", why=f"{seconds} s is too short for it")
    source.note(
        f"is given {seconds} s of audio in each prompt, padded to {windows} window{'s' * (windows > 1)} of "
        f"{_duration(frames)}; that adds {tokens:,} tokens to the text"
    )
    return Media("audio", tensors, [tokens])


def _windows(config: Any, seconds: float | None) -> tuple[int, int]:
    """How many of Whisper's windows, and the frames of each. Its convolutions halve the frames."""
    frames = 2 * config.max_source_positions
    return max(1, math.ceil(round((seconds or 0) * _FRAMES_A_SECOND / frames, 9))), frames


def _samples(source: Source, config: Any, seconds: float, stored: Settings | None) -> int:
    parts = (config, getattr(config, "encoder", None))
    rates = [(stored or {}).get("sampling_rate")]
    rates += [getattr(part, name, None) for part in parts for name in ("sampling_rate", "sample_rate")]
    if not (rate := next(filter(None, rates), None)):
        rate = _USUAL_RATE
        source.note(f"is taken to hear {rate:,} samples a second, since its files name no sampling_rate")
    if not (samples := round(seconds * rate)):
        raise AnalysisError(f"--seconds {seconds:f} is less than one sample, at {rate:,} a second")
    return samples


def _extracted(source: Source, config: Any, seconds: float, stored: Settings | None) -> tuple[int, int]:
    """The frames and features that the model's own feature extractor makes of so much sound."""
    if seconds > _LONGEST_EXTRACTED:
        raise AnalysisError(f"--seconds {seconds} is over the limit of {_LONGEST_EXTRACTED:,} for {source.name}")
    try:
        if (cls := processor_class("audio", config, stored)) is None:
            raise LookupError(f"transformers has no feature extractor for {config.model_type}")
        extractor = cls(**(stored or {}))
        sound = torch.rand(round(seconds * extractor.sampling_rate), generator=torch.Generator().manual_seed(0))
        made = extractor(sound.numpy(), sampling_rate=extractor.sampling_rate, return_tensors="pt")
        _, frames, features = made["input_features"].shape
    except Exception as error:
        said = " ".join(str(error).split()).rstrip(".")
        raise AnalysisError(
            f"cannot tell the frames in {seconds} s of audio for {source.name} ({said}); "
            "give them with --input input_features=1xFRAMESxFEATURES"
        ) from error
    if frames == getattr(extractor, "feature_size", None) != features:  # the features come first
        raise AnalysisError(f"cannot tell how {source.name} takes its features; give them with --input")
    return frames, features


def _feature_size(config: Any) -> int | None:
    names = ("input_feat_per_channel", "feature_projection_input_dim", "num_mel_bins")
    parts = (config, getattr(config, "encoder_config", None))
    return next(filter(None, (getattr(part, name, None) for part in parts for name in names)), None)


def _note_fixed_length(source: Source, seconds: float | None, frames: int, advice: str = "") -> None:
    if seconds:
        source.note(f"takes {_duration(frames)} of audio, to which its processor pads or cuts every clip{advice}")


def _duration(frames: int) -> str:
    return f"{frames / _FRAMES_A_SECOND:g} s"
