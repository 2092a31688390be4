"""Read the config of each part of a pipeline, and build that part as ``from_pretrained`` would, but for its weights."""

from __future__ import annotations

import copy
import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from analyzer.cli.limits import check_counts
from analyzer.cli.models.diffusion.files import CLASS, CONFIG, Checkpoint
from analyzer.cli.models.diffusion.tokenizer import PaddingTokenizer
from analyzer.cli.models.hf_config import ConfigFile, parts
from analyzer.cli.models.hf_dtypes import keep_in_float32
from analyzer.cli.models.source import Source, parameters_of, require
from analyzer.cli.options import Request
from analyzer.cli.settings import Setting
from analyzer.errors import AnalysisError, unknown_name

REMOTE = "is not in {library}, and other code is never run; upgrade {library}, or pass file.py:function"
_USUAL_TEXT_LENGTH = 512  # of T5's tokenizer, whose model has no limit of its own
_CLIP_LENGTH = 77
_NO_LIMIT = 10**9  # a tokenizer without a limit stores a huge number


class Component(NamedTuple):
    build: Callable[[torch.dtype], Any]
    quantization: Any = None  # its quantization_config


def diffusers_class(name: Any, what: str) -> Any:
    if not name:
        raise AnalysisError(f"the config of {what} names no class; add its {CLASS}")
    found = getattr(importlib.import_module("diffusers"), name, None) if isinstance(name, str) else None
    if not isinstance(found, type):
        raise AnalysisError(f"the class {name!r} of {what} {REMOTE.format(library='diffusers')}")
    return found


def read_component(
    source: Source, checkpoint: Checkpoint, name: str, entry: list[str], settings: Sequence[Setting]
) -> Component:
    """``entry`` is the library and the class, as the index has them. ``settings`` change fields of the config."""
    library, kind = entry
    is_tokenizer = "Tokenizer" in kind or (kind.endswith("Processor") and not kind.endswith("ImageProcessor"))
    if is_tokenizer and library == "transformers":
        length = _text_length(checkpoint, name, settings)
        return Component(lambda dtype: PaddingTokenizer(length, source.note))
    cls = _class_of(library, kind, name)
    if issubclass(cls, importlib.import_module("diffusers").ConfigMixin):
        # The oldest checkpoints have no folders.
        fields = checkpoint.read(f"{name}/{cls.config_name}") or checkpoint.read(cls.config_name)
        if fields is None:
            raise _missing(name, cls.config_name)
        return diffusers_component(cls, fields, name, settings)
    if issubclass(cls, torch.nn.Module):
        return _transformers_model(checkpoint, cls, name, settings)
    stored = checkpoint.read(f"{name}/preprocessor_config.json") or {}
    processor = cls.from_dict(_changed(stored, settings, cls().to_dict(), name))
    return Component(lambda dtype: processor)


def diffusers_component(cls: Any, fields: dict[str, Any], name: str, settings: Sequence[Setting]) -> Component:
    fields = _changed(fields, settings, parameters_of(cls), name)
    check_counts(fields)
    quantization = fields.pop("quantization_config", None)

    def build(dtype: torch.dtype) -> Any:
        if not issubclass(cls, torch.nn.Module):
            return cls.from_config(fields)
        with _default_dtype(dtype):
            model = cls.from_config(fields)
        kept = getattr(model, "_keep_in_fp32_modules", None) or ()  # diffusers has no public list
        kept = {kept} if isinstance(kept, str) else set(kept)
        for key, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(dtype if kept.isdisjoint(key.split(".")) else torch.float32)
        return model

    return Component(build, quantization)


def _class_of(library: str, kind: str, name: str) -> Any:
    if library == "diffusers":
        return diffusers_class(kind, name)
    if library == "transformers":
        home: Any = require("transformers", "diffusers", f"the pipeline's {name}")
    else:  # a class that one family of pipelines has for itself, such as the safety checker
        home = getattr(importlib.import_module("diffusers.pipelines"), library, None)
        home = home if getattr(home, "__name__", "").startswith("diffusers.pipelines.") else None
    found = getattr(home, kind.replace("FeatureExtractor", "ImageProcessor"), None) or getattr(home, kind, None)
    if not isinstance(found, type):
        expected = "transformers" if library == "transformers" else "diffusers"
        raise AnalysisError(f"the class {library}.{kind} of {name} {REMOTE.format(library=expected)}")
    return found


def _transformers_model(checkpoint: Checkpoint, cls: Any, name: str, settings: Sequence[Setting]) -> Component:
    if (file := checkpoint.path(f"{name}/{CONFIG}")) is None:
        raise _missing(name, CONFIG)
    library, fields = require("transformers", "diffusers", name), checkpoint.read(f"{name}/{CONFIG}") or {}
    if fields.get("model_type") in library.CONFIG_MAPPING:
        config = ConfigFile(library, name, str(file), Request(arg=tuple(settings))).config
    else:
        check_counts(fields)
        config = cls.config_class.from_dict(_changed(fields, settings, cls.config_class().to_dict(), name))
    if not isinstance(config, cls.config_class or object):  # one tower of a model that the config describes whole
        config = next((part for part in parts(config) if isinstance(part, cls.config_class)), config)

    def build(dtype: torch.dtype) -> Any:
        own = copy.deepcopy(config)
        for part in parts(own):
            setattr(part, "dtype" if hasattr(part, "dtype") else "torch_dtype", dtype)
        with _default_dtype(dtype):
            model = cls(own)
        keep_in_float32(model, dtype)
        return model

    return Component(build, fields.get("quantization_config"))


def _text_length(checkpoint: Checkpoint, name: str, settings: Sequence[Setting]) -> int:
    """A tokenizer without a length of its own has that of its text encoder's positions."""
    stored = checkpoint.read(f"{name}/tokenizer_config.json") or {}
    length = _changed(stored, settings, ["model_max_length"], name).get("model_max_length", _NO_LIMIT)
    if not isinstance(length, (int, float)) or length < 1:
        raise AnalysisError(f"the model_max_length of {name} should be a number of tokens, but is {length!r}")
    if length >= _NO_LIMIT:
        encoder = checkpoint.read(f"{name.replace('tokenizer', 'text_encoder')}/{CONFIG}") or {}
        length = encoder.get(
            "max_position_embeddings", _CLIP_LENGTH if "clip" in str(encoder.get("model_type")) else None
        )
    return int(length or _USUAL_TEXT_LENGTH)


def _changed(fields: dict[str, Any], settings: Sequence[Setting], known: Any, name: str) -> dict[str, Any]:
    for setting in settings:
        if setting.name not in known:
            raise unknown_name(f"field in the config of {name}", setting.name, [key for key in known if key != CLASS])
    changed = {**fields, **dict(settings)}
    changed.pop("_use_default_values", None)  # from_config would drop the fields that this lists
    return changed


def _missing(name: str, file: str) -> AnalysisError:
    return AnalysisError(f"the pipeline lists a {name}, but has no {name}/{file}; add it, or pass --arg {name}=None")


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
