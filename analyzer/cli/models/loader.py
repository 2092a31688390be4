"""From a MODEL and its options to a call that is ready to run, or to its report."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from analyzer.analysis.counts import depends_on_data
from analyzer.api import analyze
from analyzer.cli.loop import Loop
from analyzer.cli.models.archives import archive
from analyzer.cli.models.builder import Builder, values_may_help
from analyzer.cli.models.diffusion.call import is_pipeline
from analyzer.cli.models.diffusion.files import on_disk, on_hub
from analyzer.cli.models.diffusion.sources import diffusers_source
from analyzer.cli.models.factory import Factory
from analyzer.cli.models.hf import Transformers
from analyzer.cli.models.hf_hub import HUB_PAGE
from analyzer.cli.models.hf_inputs import is_transformers
from analyzer.cli.models.source import Built, Fit, Source, modules_of
from analyzer.cli.models.speedups import CHANNELS_LAST_NOTE, TF32_NOTE, tf32_allowed, to_channels_last
from analyzer.cli.models.targets import empty_target
from analyzer.cli.models.tensors import Arguments, Maker, swapped
from analyzer.cli.models.vision import Timm, Torchvision
from analyzer.cli.names import public_name, public_settings
from analyzer.cli.options import WORKLOAD_SIZES, Request
from analyzer.cli.terminal import width
from analyzer.errors import AnalysisError, ModelError
from analyzer.estimates import Estimate
from analyzer.estimator import estimate
from analyzer.planner import plan
from analyzer.plans import Plans
from analyzer.render.sheet import text_paragraph
from analyzer.render.units import format_bytes
from analyzer.report import Report
from analyzer.trace.torch_internals import clues

_PREFIXES = {"timm": Timm, "torchvision": Torchvision}
_ADVICE = {clues.BATCH_OF_ONE: "Try --batch 2", clues.NO_BATCH_DIMENSION: "A shape starts with the batch size"}
_TAKEN_BY = {
    "generate": "only models of transformers generate tokens",
    "steps": "it is not a pipeline of diffusers",
    "images": "it is not a vision-language model of transformers",
    "seconds": "it is not known to take audio (--input sets any shape)",
    "frames": "it is not known to take video (--input sets any shape)",
}

T = TypeVar("T")


class Call(NamedTuple):
    """``model(*args, **kwargs)`` is ready to run. ``heading`` names the model and its input, for the terminal."""

    model: Any
    args: tuple
    kwargs: dict[str, Any]
    heading: str


class Loader:
    """One MODEL, kept between analyses at several sizes. ``request`` has the options that do not change among them.

    A model that is to be ``timed`` is built for this machine as it is, with nothing standing in for what that lacks.
    """

    def __init__(self, name: str, request: Request, *, timed: bool = False) -> None:
        self._source = source = _source_of(name, request, timed)
        if "revision" not in source.takes:
            source.refuse(request, "revision", why="it is not on the Hugging Face hub")
        if "arg" not in source.takes:
            source.refuse(request, "arg", why="it is built already")
        self._builder = Builder(source)
        self._name = public_name(name) + (f"@{request.revision}" if request.revision and "@" not in name else "")
        self._settings = public_settings(request.arg)

    @property
    def depends_on_gpu(self) -> bool:
        """Whether the model, as it was loaded, may be right for one GPU only."""
        return self._source.depends_on_gpu

    def analyze(self, request: Request) -> tuple[Report, str]:
        """The report and its heading."""
        return self._with_weights_if_needed(request, lambda real: self._analyze(request, real=real))

    def estimate(self, request: Request, loop: Loop) -> tuple[Estimate, str]:
        """The estimate and its heading."""
        return self._with_weights_if_needed(request, lambda real: self._estimate(request, loop, real=real))

    def plan(self, request: Request, loop: Loop, cluster: dict[str, Any]) -> tuple[Plans, str]:
        """The plans and their heading. ``cluster`` has the further arguments of ``plan``."""
        plans, _, heading = self._with_weights_if_needed(
            request, lambda real: self._in_loop(partial(plan, **cluster), request, loop, real=real)
        )
        notes = (*plans.notes, *self._model_notes(), *_speedup_notes(loop))
        return replace(plans, model_name=self._name, notes=notes), heading

    def _with_weights_if_needed(self, request: Request, attempt: Callable[[bool], T]) -> T:
        builder = self._builder
        self._choose_fit(request)
        real = builder.real or request.real_weights or request.tracer == "jit"
        try:
            return attempt(real)
        except AnalysisError as error:
            if real or builder.real or not values_may_help(error):
                raise
            if refusal := builder.refusal(request):
                raise AnalysisError(f"{error}. {refusal}") from error
        builder.real = True
        return attempt(True)

    @contextlib.contextmanager
    def running(self, request: Request, device: torch.device | None) -> Iterator[Call]:
        """A call with real weights and inputs, to be run inside the block. It is refused if it would not fit."""
        request = replace(request, real_weights=True)
        self._choose_fit(request)
        self._builder.run_bytes = lambda built: self._run_bytes(built, request, device)
        call = self._call(request, real=True)
        with self._source.confined():
            yield call

    def annotated(self, report: Report, *, real: bool = True) -> Report:
        """The report with the model's name, and with all that the command has said about it, for any file to keep."""
        source, notes = self._source, self._model_notes()
        if real and (source.needs_values or depends_on_data(report)):
            notes.append(source.values_note)
        return replace(report, model_name=self._name, notes=(*report.notes, *notes))

    def _model_notes(self) -> list[str]:
        built = [f"The model is built with {self._settings}."] if self._settings else []
        return [*built, *(f"The model {fact}." for fact in self._source.notes)]

    def _choose_fit(self, request: Request) -> None:
        """Only a pass shows whether a model takes another size of image as it is, so each way is tried in turn."""
        source = self._source
        fits = source.fits(request)
        source.fit = fits[0]
        if len(fits) == 1:
            return
        trial = replace(request, train=False, optimizer=None, tracer=None, real_weights=False, lora=None)
        undecided, refused = [], []
        for source.fit in fits:
            try:
                with source.muted():
                    self._analyze(trial, real=False)
                return
            except AnalysisError as error:
                if values_may_help(error):
                    undecided.append(source.fit)
                elif error.__cause__ is None and not isinstance(error, ModelError):  # the command's own
                    refused.append(source.fit)
        # If none works, the error to show is not that the size is new.
        source.fit = (*undecided, *refused, Fit.REBUILT)[0]

    def _call(self, request: Request, *, real: bool) -> Call:
        source = self._source
        for option in WORKLOAD_SIZES:
            if option not in source.takes:
                source.refuse(request, option, why=_TAKEN_BY[option])
        with self._model_code():
            built = self._builder.built(request, real)
            arguments = self._inputs(built, request, real=real or self._builder.real)
        if source.fit is not Fit.AS_IT_IS:
            source.note(source.fit.value)
        # A factory's own inputs are taken to be meant, but a loss of transformers is too large to go missing unsaid.
        own_inputs = built.examples is not None and not request.input
        is_meant = own_inputs and not (request.gpu and is_transformers(built.model))
        if request.train and not is_meant and (target := empty_target(built.model, arguments)):
            source.note(
                f"is given no {target}, so its own loss and any work that it does only with them are not counted; "
                "pass them with --input, or return them from a factory"
            )
        mode = f"{'train' if request.train else 'eval'} mode" if isinstance(built.model, nn.Module) else "as exported"
        cache = "" if request.past is None else f", one decoding step over a cache of {request.past} tokens"
        cache += f", generating {request.generate} token{'s' * (request.generate > 1)}" if request.generate else ""
        lines = f"Model: {source.title(built.model)}, {mode}{cache}", f"Input: {source.describe(arguments)}"
        heading = "\n".join(text_paragraph(line, width=width()) for line in lines)
        return Call(built.model if built.function is None else built.function, *arguments, heading)

    def _inputs(self, built: Built, request: Request, *, real: bool) -> Arguments:
        return self._source.inputs(built, request, Maker(built.model, request.dtype or built.dtype, real=real))

    def _analyze(self, request: Request, *, real: bool) -> tuple[Report, str]:
        model, args, kwargs, heading = self._call(request, real=real)
        real = real or self._builder.real
        tracer = request.tracer or "auto"
        if tracer == "fx" and not real and isinstance(modules := modules_of(model, args, kwargs), nn.Module):
            modules.to("meta")  # torch.export wants all tensors on one device
            args, kwargs = swapped((args, kwargs), torch.Tensor, lambda tensor: tensor.to("meta"))

        def count(device: str | None) -> Report:
            with self._advised(), self._model_code():
                settings: dict[str, Any] = {"backward": request.train, "optimizer": request.optimizer}
                return analyze(model, args, kwargs, tracer=tracer, method=_method(request), device=device, **settings)

        report = count(device := self._device(request))
        if self._device(request) != device:  # only the pass showed that the model calls flash_attn
            report = count(self._device(request))
        return self.annotated(report, real=real), heading + _output_line(model, report)

    def _device(self, request: Request) -> str | None:
        """None leaves the choice to ``analyze``, which sees what forward asks for."""
        source = self._source
        if request.device or not source.cuda_reason:
            return request.device
        source.note(f"{source.cuda_reason}, so it is counted as with --device cuda")
        return "cuda"

    def _estimate(self, request: Request, loop: Loop, *, real: bool) -> tuple[Estimate, str]:
        predict = partial(estimate, method=_method(request), parallel=loop.parallel)
        result, model, heading = self._in_loop(predict, request, loop, real=real)
        report = self.annotated(result.report, real=real or self._builder.real)
        added = report.notes[len(result.report.notes) :]
        notes = (*result.notes, *added, *_speedup_notes(loop))
        return replace(result, report=report, notes=notes), heading + _output_line(model, report)

    def _in_loop(self, predict: Callable[..., T], request: Request, loop: Loop, *, real: bool) -> tuple[T, Any, str]:
        """What ``estimate`` or ``plan`` gives, the model, and the heading."""
        model, args, kwargs, heading = self._call(request, real=real)
        if loop.channels_last:
            args, kwargs = to_channels_last(modules_of(model, args, kwargs), Arguments(args, kwargs))
        with self._advised(), self._model_code(), tf32_allowed() if loop.tf32 else contextlib.nullcontext():
            settings: dict[str, Any] = {"autocast": loop.autocast, "compiled": loop.compiled, "training": loop.training}
            return predict(model, args, kwargs, gpu=loop.gpu, **settings), model, heading

    @contextlib.contextmanager
    def _advised(self) -> Iterator[None]:
        """Add to the error of a forward pass which option may mend it."""
        try:
            yield
        except AnalysisError as error:
            advice = next((text for sign, text in _ADVICE.items() if sign.search(str(error))), self._source.advice)
            if not advice or not (isinstance(error, ModelError) and error.in_forward):
                raise
            raise AnalysisError(f"{str(error).rstrip('. ')}. {advice}") from error

    def _run_bytes(self, built: Built, request: Request, device: torch.device | None) -> int:
        """What a pass takes of the machine's own memory, or zero if that cannot be told without running it."""
        if built.function is not None:
            raise AnalysisError(f"{self._source.name} is a pipeline or a function, and only a module can be timed")
        passes = [request]
        if request.past and not request.input:  # a pass over the whole prompt fills the cache first
            passes.append(replace(request, past=None, seq=request.past))
        kind = "cuda" if device is not None and device.type == "cuda" else None
        try:
            with self._source.muted():
                inputs = (self._inputs(built, each, real=False) for each in passes)
                peak = max(analyze(built.model, *each, device=kind).memory.peak for each in inputs)
        except AnalysisError:
            return 0
        if kind is None:
            return peak
        if peak > (free := torch.cuda.mem_get_info(device)[0]):
            raise AnalysisError(
                f"running {self._source.name} takes {format_bytes(peak)}, but only {format_bytes(free)} is free on "
                f"{device}; try a smaller input or --dtype, or count it without running it"
            )
        return 0

    @contextlib.contextmanager
    def _model_code(self) -> Iterator[None]:
        """What a model prints is no part of the result, and a count that depends on chance is the same on each run."""
        with contextlib.redirect_stdout(sys.stderr), torch.random.fork_rng(devices=[]), self._source.confined():
            torch.default_generator.manual_seed(0)
            yield


def _output_line(model: Any, report: Report) -> str:
    """A pipeline's own code chooses the size of what it makes, and may round the one that was asked for."""
    shapes = report.modules[0].output_shapes
    return f"\nOutput: {'x'.join(map(str, shapes[0]))}" if shapes and is_pipeline(model) else ""


def _speedup_notes(loop: Loop) -> list[str]:
    return [note for note, given in ((TF32_NOTE, loop.tf32), (CHANNELS_LAST_NOTE, loop.channels_last)) if given]


def _method(request: Request) -> str | None:
    return "generate" if request.generate else None


def _hugging_face(name: str, location: str, request: Request) -> Source:
    if checkpoint := on_disk(location):
        return diffusers_source(name, checkpoint, request)
    try:
        return Transformers(name, location, request)
    except AnalysisError:  # the hub is asked a second time only now, since most of its models are of transformers
        if (checkpoint := on_hub(location, request.revision)) is None:
            raise
    return diffusers_source(name, checkpoint, request)


def _source_of(name: str, request: Request, timed: bool) -> Source:
    prefix, colon, rest = name.partition(":")
    if colon and prefix.lower() in ("hf", *_PREFIXES):
        if not rest.strip():
            raise AnalysisError(f"{name} lacks a model's name after the colon")
        return _PREFIXES.get(prefix.lower(), _hugging_face)(name, rest.strip(), request)
    if HUB_PAGE.match(name) or on_disk(name):
        return _hugging_face(name, name, request)
    path = Path(name).expanduser()
    if (path / "config.json").is_file() or (path.suffix.lower() == ".json" and path.is_file()):
        return Transformers(name, name, request)
    if path.is_file() and path.suffix != ".py":
        return archive(name, path)
    if path.suffix == ".py" or (re.fullmatch(r"[\w.]+(\(.*\))?", name.rpartition(":")[2]) and colon):
        return Factory(name, request, timed=timed)
    if re.fullmatch(r"[\w-]+", name):
        return Torchvision(name, name, request)
    if path.is_dir():
        raise AnalysisError(
            f"the folder {name!r} has no config.json or model_index.json; name a model's folder, or file.py:factory"
        )
    if re.fullmatch(r"[\w-]+/[\w.-]+(@.+)?", name) and not path.parent.is_dir():
        raise AnalysisError(f"no file named {name!r}; for a model on the Hugging Face hub, write hf:{name}")
    raise AnalysisError(f"no file named {name!r}; MODEL may also be timm:NAME, hf:ID or package.module:factory")
