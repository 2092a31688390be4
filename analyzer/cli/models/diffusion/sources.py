"""The two kinds of MODEL from diffusers: a whole pipeline, and one model."""

from __future__ import annotations

import importlib
import importlib.util
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from analyzer.cli.models.diffusion.call import call_arguments, describe_call
from analyzer.cli.models.diffusion.components import Component, diffusers_class, diffusers_component, read_component
from analyzer.cli.models.diffusion.files import CLASS, Checkpoint
from analyzer.cli.models.diffusion.model_inputs import model_inputs
from analyzer.cli.models.hf_hub import without_hub
from analyzer.cli.models.source import Built, Source, parameters_of, require
from analyzer.cli.models.tensors import Arguments, Maker
from analyzer.cli.options import Request
from analyzer.cli.settings import Setting
from analyzer.errors import AnalysisError, unknown_name
from analyzer.progress import report_progress
from analyzer.trace.torch_internals.objects import PYTREE_LOGGER


def diffusers_source(name: str, checkpoint: Checkpoint, request: Request) -> Source:
    require("diffusers", "diffusers", name)
    with _quiet():
        return (Pipeline if checkpoint.is_pipeline else DiffusersModel)(name, checkpoint, request)


class _Diffusers(Source):
    def __init__(self, name: str, checkpoint: Checkpoint, request: Request) -> None:
        super().__init__(name)
        if checkpoint.is_local:
            self.refuse(request, "revision", why="it is not on the hub")
        self._fields = checkpoint.read(checkpoint.main) or {}
        self._class = diffusers_class(self._fields.get(CLASS), name)
        self._dtype = request.dtype or "float32"  # as from_pretrained has it

    @contextmanager
    def confined(self) -> Iterator[None]:
        with _quiet(), without_hub():
            yield

    def cast(self, model: Any, dtype: Any) -> None:
        """It was built in that dtype."""

    def title(self, model: Any) -> str:
        return f"{self.name} ({self._class.__name__}, {self._dtype})"


class DiffusersModel(_Diffusers):
    takes = ("arg", "revision", "frames")

    def __init__(self, name: str, checkpoint: Checkpoint, request: Request) -> None:
        super().__init__(name, checkpoint, request)
        if not issubclass(self._class, nn.Module):
            raise AnalysisError(f"{name} is a {self._class.__name__}, which is no model; name its pipeline's folder")
        self._component = diffusers_component(self._class, self._fields, name, request.arg)

    def build(self, request: Request) -> Built:
        model, quantization = self._component.build(getattr(torch, self._dtype)), self._component.quantization
        return Built(model, dtype=self._dtype, quantization={"": quantization} if quantization else {})

    def inputs(self, built: Built, request: Request, maker: Maker) -> Arguments:
        if request.input:
            self.refuse(request, "frames", why="--input gives the whole shapes")
        return super().inputs(built, request, maker)

    def default_inputs(self, model: Any, request: Request, maker: Maker) -> Arguments:
        self.advice = "The input was a guess from the config; name the model's pipeline, or pass it with --input"
        return model_inputs(self, model, request, maker)


class Pipeline(_Diffusers):
    """``--arg`` sets an argument of its call, or ``unet.sample_size`` a field, and ``vae=None`` leaves a part out."""

    takes = ("arg", "revision", "steps", "frames", "seconds")

    def __init__(self, name: str, checkpoint: Checkpoint, request: Request) -> None:
        super().__init__(name, checkpoint, request)
        accepted = parameters_of(self._class)
        changes = {key: value for key, value in request.arg if key in accepted}
        listed = {**{key: value for key, value in self._fields.items() if key in accepted}, **changes}
        entries = {key: value for key, value in listed.items() if isinstance(value, list) and _names_a_class(value)}
        self._plain = {key: None if _is_absent(value) else value for key, value in listed.items() if key not in entries}
        self._call_settings = {key: value for key, value in request.arg if "." not in key and key not in changes}
        inner = [(*key.split(".", 1), value) for key, value in request.arg if "." in key]
        if wrong := [part for part, _, _ in inner if part not in entries]:
            raise unknown_name("component", wrong[0], entries)
        self._components: dict[str, Component] = {}
        for key, entry in entries.items():
            report_progress(f"reading the config of {key}")
            settings = [Setting(field, value) for part, field, value in inner if part == key]
            self._components[key] = read_component(self, checkpoint, key, entry, settings)
        # An index from before a part was added to its pipeline does not list it.
        self._plain |= {key: None for key, p in accepted.items() if p.default is p.empty and key not in listed}
        if left_out := [key for key in changes if self._plain.get(key, "") is None]:
            self.advice = f"Its code may need the {left_out[0]} that was left out"
        if any("tokenizer" in key for key in entries):
            self.note("is given prompts of the greatest length that it takes, in place of a tokenizer's")

    def build(self, request: Request) -> Built:
        parts = {}
        for key, component in self._components.items():
            report_progress(f"building {key}")
            parts[key] = component.build(getattr(torch, self._dtype))
        modules = nn.ModuleDict({key: part for key, part in parts.items() if isinstance(part, nn.Module)})
        quantization = {key: part.quantization for key, part in self._components.items() if part.quantization}
        return Built(modules, None, self._dtype, quantization, self._class(**parts, **self._plain))

    def inputs(self, built: Built, request: Request, maker: Maker) -> Arguments:
        return call_arguments(self, built.function, request, self._call_settings)

    def describe(self, arguments: Arguments) -> str:
        return describe_call(arguments)


def _names_a_class(entry: list) -> bool:
    return len(entry) == 2 and all(isinstance(item, str) for item in entry)


def _is_absent(value: Any) -> bool:
    """An index has two nulls for a part that is left out."""
    return value in ([None, None], "none")


@contextmanager
def _quiet() -> Iterator[None]:
    """The libraries warn of loading, of deprecated names and of faster kernels, for which the command has no use."""
    with ExitStack() as restore, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"diffusers|transformers")
        warnings.filterwarnings("ignore", message="In CPU autocast")  # of code that is written for a GPU
        warnings.filterwarnings("ignore", category=FutureWarning)
        for package in filter(importlib.util.find_spec, ("diffusers", "transformers")):
            own = importlib.import_module(f"{package}.utils.logging")
            restore.callback(own.set_verbosity, own.get_verbosity())
            own.set_verbosity_error()
        logger = logging.getLogger(PYTREE_LOGGER)  # torchao sets it off, and diffusers imports that if it can
        restore.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        yield
