"""Build a MODEL as cheaply as it allows, feed it, and analyse it."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Hashable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from analyzer.analysis.counts import depends_on_data
from analyzer.api import analyze
from analyzer.cli.models import weights
from analyzer.cli.models.archives import archive
from analyzer.cli.models.factory import Factory
from analyzer.cli.models.hf import Transformers
from analyzer.cli.models.source import Built, Source
from analyzer.cli.models.tensors import Maker, swapped
from analyzer.cli.models.vision import Timm, Torchvision
from analyzer.cli.options import Request
from analyzer.cli.terminal import width
from analyzer.errors import AnalysisError, ModelError, NeedsRealWeights
from analyzer.render.sheet import text_paragraph
from analyzer.render.units import format_bytes
from analyzer.report import Report
from analyzer.trace.torch_internals import clues

_PREFIXES = {"hf": Transformers, "timm": Timm, "torchvision": Torchvision}
_ADVICE = {clues.BATCH_OF_ONE: "Try --batch 2", clues.NO_BATCH_DIMENSION: "A shape starts with the batch size"}


class Call(NamedTuple):
    """``model(*args, **kwargs)`` is ready to run. ``heading`` names the model and its input, for the terminal."""

    model: Any
    args: tuple
    kwargs: dict[str, Any]
    heading: str


class Loader:
    """One MODEL, kept between analyses at several sizes."""

    def __init__(self, name: str) -> None:
        self._source = _source_of(name)
        self._real = self._source.stored or self._source.needs_values
        self._kept: tuple[Hashable, Built] | None = None
        self._bytes = 0
        self._loads = False  # its builder loads trained weights, which is as good as asking for them

    def analyze(self, request: Request) -> tuple[Report, str]:
        """The report and its heading."""
        real = self._real or request.real_weights or request.tracer == "jit"
        try:
            return self._analyze(request, real=real)
        except AnalysisError as error:
            if real or self._real or not _values_may_help(error):
                raise
            if self._bytes > weights.UNASKED_LIMIT and not self._loads:
                raise AnalysisError(f"{error}. {self._too_large(request)}") from error
        self._real = True
        return self._analyze(request, real=True)

    def call(self, request: Request, *, real: bool) -> Call:
        source = self._source
        with _model_code():
            built = self._built(request, real)
            real = real or self._real
            arguments = source.inputs(built, request, Maker(built.model, request.dtype, real=real))
        mode = f"{'train' if request.train else 'eval'} mode" if isinstance(built.model, nn.Module) else "as exported"
        cache = "" if request.past is None else f", one decoding step over a cache of {request.past} tokens"
        lines = f"Model: {source.title(built.model)}, {mode}{cache}", f"Input: {arguments}"
        heading = "\n".join(text_paragraph(line, width=width()) for line in lines)
        return Call(built.model, *arguments, heading)

    def annotated(self, report: Report) -> Report:
        """The report of a run on real weights. If their values shaped it, it says which they were, in any file too."""
        if self._source.needs_values or depends_on_data(report):
            return replace(report, notes=(*report.notes, self._source.values_note))
        return report

    def _analyze(self, request: Request, *, real: bool) -> tuple[Report, str]:
        model, args, kwargs, heading = self.call(request, real=real)
        tracer = request.tracer or "auto"
        if tracer == "fx" and not (real or self._real) and isinstance(model, nn.Module):
            model.to("meta")  # torch.export wants all tensors on one device
            args, kwargs = swapped((args, kwargs), torch.Tensor, lambda tensor: tensor.to("meta"))
        try:
            with _model_code():
                report = analyze(
                    model, args, kwargs, tracer=tracer, backward=request.train, optimizer=request.optimizer
                )
        except AnalysisError as error:
            advice = next((text for sign, text in _ADVICE.items() if sign.search(str(error))), self._source.advice)
            if not advice or not (isinstance(error, ModelError) and error.in_forward):
                raise
            raise AnalysisError(f"{str(error).rstrip('. ')}. {advice}") from error
        return self.annotated(report) if real or self._real else report, heading

    def _built(self, request: Request, real: bool) -> Built:
        variant = self._source.variant(request)
        if self._kept is None or self._kept[0] != (variant, real or self._real):
            self._kept = None
            built = self._build(request, real)
            self._kept = (variant, real or self._real), built
        return self._kept[1]

    def _build(self, request: Request, real: bool) -> Built:
        source = self._source
        if source.stored:
            return self._attempt(request)
        if not (real and source.users_code):
            try:
                built = self._without_weights(request)
            except AnalysisError as error:
                if not _values_may_help(error):
                    raise
                self._real = True
            else:
                self._bytes = weights.weight_bytes(built.model)
                if not real:
                    return built
        asked = request.real_weights or self._loads
        limit = weights.physical_memory() if asked else weights.UNASKED_LIMIT
        if self._bytes > limit:
            raise AnalysisError(self._too_large(request))
        if not asked:
            source.note("is built with real weights, since this analysis needs values")
        try:
            with weights.at_most(limit):
                return self._attempt(request)
        except weights.TooLarge:
            raise AnalysisError(self._too_large(request)) from None

    def _without_weights(self, request: Request) -> Built:
        with weights.weightless() as mode:
            try:
                return self._attempt(request)
            except weights.TooLarge:
                raise AnalysisError(
                    f"{self._source.name} loads more weights than this machine's memory holds; "
                    "build the model from its config, or name it as hf:ID"
                ) from None
            finally:
                self._loads = mode.loads

    def _attempt(self, request: Request) -> Built:
        try:
            built = self._source.build(request)
        except AnalysisError:
            raise
        except Exception as error:
            raise AnalysisError(f"cannot build {self._source.name}: {type(error).__name__}: {error}") from error
        model = built.model
        if not isinstance(model, nn.Module):
            self._source.refuse(request, "dtype", why="an exported program keeps the dtypes it was exported with")
            return built
        with contextlib.suppress(NotImplementedError):  # the module of an exported program has one mode
            model.train(request.train)
        if request.dtype:
            self._source.cast(model, getattr(torch, request.dtype))
        return built

    def _too_large(self, request: Request) -> str:
        name = self._source.name
        size = format_bytes(self._bytes) if self._bytes else None
        if request.real_weights or self._loads:
            return f"the weights of {name} take {size or 'more'}, which is more than this machine's memory"
        size = size or f"over {format_bytes(weights.UNASKED_LIMIT)}"
        return f"This needs real weights, and those of {name} take {size}; add --real-weights to allocate them"


@contextlib.contextmanager
def _model_code() -> Iterator[None]:
    """What a model prints is no part of the result, and a count that depends on chance is the same on each run."""
    with contextlib.redirect_stdout(sys.stderr), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def _values_may_help(error: BaseException) -> bool:
    """Whether a failure without weights is worth another try with them. Kernels fail on meta in many ways."""
    while not isinstance(error, NeedsRealWeights) and error.__cause__ is not None:
        error = error.__cause__
    if isinstance(error, AnalysisError):
        return isinstance(error, NeedsRealWeights)
    if clues.ABOUT_DEVICES.search(str(error)):
        return True
    return isinstance(error, (RuntimeError, AssertionError)) and not clues.ABOUT_SHAPES.search(str(error))


def _source_of(name: str) -> Source:
    prefix, colon, rest = name.partition(":")
    if colon and prefix.lower() in _PREFIXES:
        if not rest.strip():
            raise AnalysisError(f"{name} lacks a model's name after the colon")
        return _PREFIXES[prefix.lower()](name, rest.strip())
    path = Path(name).expanduser()
    if (path / "config.json").is_file() or (path.suffix.lower() == ".json" and path.is_file()):
        return Transformers(name, name)
    if path.is_file() and path.suffix != ".py":
        return archive(name, path)
    if path.suffix == ".py" or (re.fullmatch(r"[\w.]+(\(.*\))?", name.rpartition(":")[2]) and colon):
        return Factory(name)
    if re.fullmatch(r"[\w-]+", name):
        return Torchvision(name, name)
    if path.is_dir():
        raise AnalysisError(f"the folder {name!r} has no config.json; name a model's folder, or file.py:factory")
    if re.fullmatch(r"[\w-]+/[\w.-]+", name) and not path.parent.is_dir():
        raise AnalysisError(f"no file named {name!r}; for a model on the Hugging Face hub, write hf:{name}")
    raise AnalysisError(f"no file named {name!r}; MODEL may also be timm:NAME, hf:ID or package.module:factory")
