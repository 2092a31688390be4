"""The user's own model: ``file.py:factory`` or ``package.module:factory``."""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from analyzer.cli.models import memory, weights
from analyzer.cli.models.diffusion.call import call_arguments, describe_call, is_pipeline
from analyzer.cli.models.flash.imports import flash_attn_provided
from analyzer.cli.models.flash.uses import Use
from analyzer.cli.models.hf_dtypes import keep_in_float32
from analyzer.cli.models.hf_generation import for_generate
from analyzer.cli.models.hf_inputs import inputs_for, is_transformers
from analyzer.cli.models.importing import explain, import_module
from analyzer.cli.models.source import DEFAULT_SEQ, GIVEN_VALUES, Built, Source, modules_of, parameters_of
from analyzer.cli.models.tensors import Arguments, Maker
from analyzer.cli.options import SIZES, WORKLOAD_SIZES, Request
from analyzer.cli.shapes import InputSpec
from analyzer.errors import AnalysisError, unknown_name
from analyzer.progress import report_progress
from analyzer.render.units import format_bytes
from analyzer.trace import AssumedGpu, as_arguments
from analyzer.trace.pretence.building import building_without_gpu

_MODELS = (nn.Module, ExportedProgram)
_PASSED_ON = (*SIZES, "steps", "images", "seconds", "frames")  # to a factory with a parameter of that name
_DEFAULT_RESOLUTION = (224, 224)


class _WatchedGpu(AssumedGpu):
    """Shows whether code has asked about the GPU, as it does to choose a dtype by the capability."""

    was_read = False

    def __getattribute__(self, name: str) -> Any:
        if name in AssumedGpu._fields:
            self.was_read = True
        return super().__getattribute__(name)

    def __iter__(self) -> Iterator[Any]:
        self.was_read = True
        return super().__iter__()


class Factory(Source):
    """Code that is counted can use a GPU and flash_attn, whether or not they are here. ``timed`` code cannot."""

    users_code = True
    values_note = GIVEN_VALUES

    def __init__(self, name: str, request: Request, *, timed: bool) -> None:
        super().__init__(name)
        self._timed = timed
        where, _, attribute = name.removesuffix("()").rpartition(":")
        if "(" in attribute:
            raise AnalysisError(f"{name} passes arguments; leave out the brackets, and give each as --arg NAME=VALUE")
        if name.endswith(".py") and (not where or Path(name).is_file()):
            raise AnalysisError(f"name the function in {name} that returns the model, such as {name}:build")
        with redirect_stdout(sys.stderr), self.confined():
            self._factory: Any = self._import(where, request)
        for part in attribute.split("."):
            if not hasattr(self._factory, part):
                public = [key for key, value in vars(self._factory).items() if callable(value) and key[0] != "_"]
                if not public:
                    raise AnalysisError(f"{where} has no function {attribute!r}; add one that returns the model")
                raise unknown_name(f"function in {where}", part, public)
            self._factory = getattr(self._factory, part)
        self.stored = isinstance(self._factory, _MODELS) or is_pipeline(self._factory) or not callable(self._factory)
        self.takes = WORKLOAD_SIZES if self.stored else ("arg", *WORKLOAD_SIZES)
        self._sizes = [] if self.stored else [key for key in parameters_of(self._factory) if key in _PASSED_ON]
        self._gives_pipeline = False

    def _import(self, where: str, request: Request) -> ModuleType:
        """A model that is made on import cannot be made again, so it keeps its weights unless they are large."""
        report_progress(f"importing {where}")
        wants_weights = self._timed or request.real_weights or request.tracer == "jit"
        limit = math.inf if wants_weights else min(weights.UNASKED_LIMIT, memory.free_memory())
        with suppress(weights.TooLarge), weights.at_most(limit), self._as_if_on_a_gpu(request):
            return import_module(where)
        self.note(
            f"makes over {format_bytes(int(limit))} of weights on import, so it is imported again without them; "
            "--real-weights keeps them"
        )
        with weights.weightless(), self._as_if_on_a_gpu(request):
            return import_module(where)

    @contextmanager
    def _as_if_on_a_gpu(self, request: Request) -> Iterator[None]:
        if self._timed:
            yield
            return
        gpu = None if request.gpu is None else _WatchedGpu(*AssumedGpu.of(request.gpu))
        with building_without_gpu(available=request.device == "cuda" or gpu is not None, gpu=gpu) as requests:
            yield
        if requests.asked:
            self.cuda_reason = "asks for CUDA"
        if gpu is not None and gpu.was_read:
            self.depends_on_gpu = True

    @contextmanager
    def confined(self) -> Iterator[None]:
        if self._timed:
            yield
            return
        uses: set[Use] = set()
        with flash_attn_provided(uses):
            yield
        for use in Use:
            if use in uses:
                self.note(use.value)
        if uses and not self.cuda_reason:
            self.cuda_reason = "calls flash_attn"

    def variant(self, request: Request) -> Hashable:
        return tuple(self._settings(request).items())

    def _arguments(self, request: Request) -> dict[str, Any]:
        accepted, arguments = parameters_of(self._factory), self._settings(request)
        named = [key for key, p in accepted.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        for name, value in request.arg:
            if name in arguments:
                raise AnalysisError(f"--arg {name} and --{name} both set the {name} of {self.name}; keep one")
            if name not in named and not any(p.kind is p.VAR_KEYWORD for p in accepted.values()):
                if not named:
                    self.refuse(request, "arg", why="it takes no arguments")
                raise unknown_name(f"argument of {self.name}", name, named)
            arguments[name] = value
        if missing := [key for key in _required(self._factory) if key not in arguments]:
            raise AnalysisError(f"{self.name} needs a value for {', '.join(missing)}; add --arg {missing[0]}=VALUE")
        return arguments

    def _settings(self, request: Request) -> dict[str, Any]:
        """A factory with a parameter named as a size option is given that option."""
        settings = {key: getattr(request, key) for key in self._sizes if getattr(request, key) is not None}
        if (size := settings.get("resolution")) and size[0] == size[1]:
            settings["resolution"] = size[0]
        return settings

    def build(self, request: Request) -> Built:
        result = self._factory
        if not self.stored:
            arguments = self._arguments(request)
            try:
                with self._as_if_on_a_gpu(request):
                    result = self._factory(**copy.deepcopy(arguments))  # it may change a list, and be called again
            except (Exception, SystemExit) as error:
                raise AnalysisError(f"{self.name} raised {explain(error)}") from error
        model, *rest = result if isinstance(result, (tuple, list)) and result else (result,)
        if isinstance(model, type) or not (isinstance(model, _MODELS) or callable(model)):
            raise AnalysisError(
                f"{self.name} gave a {type(model).__name__}; it must return a torch.nn.Module, a function or a "
                "pipeline, or (model, inputs)"
            )
        if (network := _inside_ultralytics(model)) is not None:
            self.note(f"is counted as the network inside its {type(model).__name__}, without pre- and post-processing")
            model = network
        examples = examples_of(model) if isinstance(model, ExportedProgram) else None
        if rest:
            kwargs = rest.pop() if isinstance(rest[-1], Mapping) and _are_keywords(model, rest[-1]) else None
            examples = Arguments(*as_arguments(rest[0] if len(rest) == 1 else tuple(rest), kwargs))
        self._gives_pipeline = is_pipeline(model)
        if isinstance(model, _MODELS):
            return Built(model, examples)
        return Built(modules_of(model, *(examples or ((), {}))), examples, function=model)

    def cast(self, model: Any, dtype: Any) -> None:
        super().cast(model, dtype)
        keep_in_float32(model, dtype)

    def inputs(self, built: Built, request: Request, maker: Maker) -> Arguments:
        generates = built.function is None and is_transformers(built.model)
        if not generates:
            self.refuse(request, "generate", why="only models of transformers generate tokens")
        if built.examples is not None and not request.input:
            request = replace(request, **dict.fromkeys(self._sizes))  # type: ignore[arg-type]
        if self._gives_pipeline:
            return call_arguments(self, built.function, request, {}, built.examples)
        is_chosen_here = generates and built.examples is None
        others = ("steps",) if is_chosen_here else ("steps", "images", "seconds", "frames")
        self.refuse(request, *(key for key in others if key not in self._sizes), why="it has no parameter of that name")
        if is_chosen_here:
            args, kwargs = inputs_for(self, built.model, request, maker)
        elif built.function is not None and built.examples is None and not request.input:
            args, kwargs = self._inputs_of_function(built.function, request)
        else:
            args, kwargs = super().inputs(built, request, maker)
        return Arguments(args, for_generate(self, built.model, request, kwargs) if request.generate else kwargs)

    def _inputs_of_function(self, function: Any, request: Request) -> Arguments:
        if _required(function):
            raise AnalysisError(
                f"cannot tell what input the function from {self.name} takes; return (function, inputs)"
            )
        self.refuse(request, *(key for key in SIZES if key not in self._sizes), why="its function takes no input")
        return Arguments((), {})

    def describe(self, arguments: Arguments) -> str:
        return describe_call(arguments) if self._gives_pipeline else str(arguments)

    def default_inputs(self, model: Any, request: Request, maker: Maker) -> Arguments:
        modules = model.modules() if isinstance(model, nn.Module) and len(_required(model.forward)) == 1 else ()
        first = next((module for module in modules if next(module.parameters(recurse=False), None) is not None), None)
        batch = request.batch or 1
        if isinstance(first, nn.Conv2d) and first.in_channels:
            self.refuse(request, "seq", why="its first layer takes images")
            spec = InputSpec(None, (batch, first.in_channels, *(request.resolution or _DEFAULT_RESOLUTION)))
        elif isinstance(first, nn.Embedding):
            self.refuse(request, "resolution", why="its first layer takes tokens")
            spec = InputSpec(None, (batch, request.seq or DEFAULT_SEQ), "int64")
        elif isinstance(first, nn.Linear) and first.in_features:
            self.refuse(request, "resolution", why="its first layer takes vectors")
            spec = InputSpec(None, (batch, *([request.seq] if request.seq else []), first.in_features))
        elif isinstance(model, nn.Module) and not parameters_of(model.forward):
            return Arguments((), {})
        else:
            return super().default_inputs(model, request, maker)
        self.advice = f"The input {spec} was a guess from the first layer; pass the right one with --input"
        return maker.arguments([spec])


def examples_of(program: ExportedProgram) -> Arguments | None:
    return Arguments(*program.example_inputs) if program.example_inputs else None


def _inside_ultralytics(model: Any) -> nn.Module | None:
    """``YOLO`` and its like have no forward. Calling one reads images, rewrites the network and may save files."""
    bases = {(cls.__module__, cls.__name__) for cls in type(model).__mro__}
    return next(model.children(), None) if ("ultralytics.engine.model", "Model") in bases else None


def _are_keywords(model: Any, mapping: Mapping) -> bool:
    """A dictionary is keyword arguments, unless ``forward`` cannot take it so: then it is a batch."""
    if isinstance(model, ExportedProgram):
        return True
    accepted = parameters_of(model.forward if isinstance(model, nn.Module) else model)
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    return open_ended or all(key in accepted for key in mapping)


def _required(function: Any) -> list[str]:
    named = (p for p in parameters_of(function).values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return [parameter.name for parameter in named if parameter.default is parameter.empty]
