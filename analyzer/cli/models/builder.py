"""Build a MODEL without its weights where it allows that, and with them only if there is room."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import nn

from analyzer.cli.limits import MOST_PARTS
from analyzer.cli.models import memory, weights
from analyzer.cli.models.lora import add_adapters
from analyzer.cli.models.modes import set_mode
from analyzer.cli.models.quantization import quantize
from analyzer.cli.models.source import Built, Source
from analyzer.cli.options import Request
from analyzer.errors import AnalysisError, NeedsRealWeights
from analyzer.progress import report_progress
from analyzer.render.units import format_bytes
from analyzer.trace.torch_internals import clues


class _Kept(NamedTuple):
    key: Hashable
    built: Built
    notes: list[str]


class Builder:
    """It keeps the last model that it built, for the next analysis."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._config_notes = list(source.notes)
        self._kept: _Kept | None = None
        self._bytes = 0  # of the weights, where a build without them has shown it
        self._loads = False  # the factory loads trained weights, which is as good as asking for them
        self.real = source.stored or source.needs_values  # no analysis can do without the weights
        # For a model that is to be run: the bytes that a pass takes in all, asked before a large one is allocated.
        self.run_bytes: Callable[[Built], int] | None = None

    def built(self, request: Request, real: bool) -> Built:
        """The source's notes are then those that hold for this model."""
        variant = self._source.variant(request), request.train
        if self._kept is None or self._kept.key != (variant, real or self.real):
            self._kept = None
            self._source.notes = list(self._config_notes)
            report_progress("building the model")
            built = self._build(request, real or self.real)
            self._kept = _Kept((variant, real or self.real), built, self._source.notes)
        self._source.notes = list(self._kept.notes)
        return self._kept.built

    def refusal(self, request: Request) -> str | None:
        """Why the weights may not be allocated, if they may not."""
        return self._too_large(request) if self._bytes > self._limit(request) else None

    def _build(self, request: Request, real: bool) -> Built:
        source = self._source
        if source.stored:
            return self._allocated(self._attempt(request))
        # A user's function is called no more often than need be, and most models are small enough to try.
        if real and source.users_code and self._bytes <= weights.UNASKED_LIMIT:
            with contextlib.suppress(weights.TooLarge):
                limit = min(weights.UNASKED_LIMIT, memory.free_memory())
                return self._allocated(self._with_weights(request, limit))
        needed = 0
        try:
            built = self._without_weights(request)
        except AnalysisError as error:
            if not values_may_help(error):
                raise
            self.real = True
        else:
            self._bytes = weights.weight_bytes(built.model)
            if not real:
                return built
            if self._loads and not any(weight.is_meta for weight in built.model.parameters()):
                return self._allocated(built)
            if not self.refusal(request):
                needed = max(self._bytes, self.run_bytes(built) if self.run_bytes else 0)
            del built
        if refusal := self.refusal(request):
            raise AnalysisError(refusal)
        self._make_room(needed)
        try:
            built = self._with_weights(request, self._limit(request))
        except weights.TooLarge:
            raise AnalysisError(self._too_large(request)) from None
        return built if needed else self._allocated(built)

    def _without_weights(self, request: Request) -> Built:
        with weights.weightless() as mode, weights.at_most(memory.free_memory(), self._growing):
            try:
                return self._attempt(request)
            except weights.TooLarge:
                raise AnalysisError(
                    f"{self._source.name} loads more weights than this machine's memory holds; "
                    "build the model from its config, or name it as hf:ID"
                ) from None
            finally:
                self._loads = mode.loads

    def _with_weights(self, request: Request, limit: float) -> Built:
        with weights.at_most(limit, None if self._bytes else self._growing):
            built = self._attempt(request)
        if not (request.real_weights or self._loads):
            self._source.note("is built with real weights, since this analysis needs values")
        return built

    def _attempt(self, request: Request) -> Built:
        source = self._source
        try:
            with weights.at_most_parts(MOST_PARTS):
                built = source.build(request)
        except weights.TooManyParts:
            raise AnalysisError(f"{source.name} has over {MOST_PARTS:,} modules or parameter tensors") from None
        except AnalysisError:
            raise
        except Exception as error:
            raise AnalysisError(f"cannot build {source.name}: {type(error).__name__}: {error}") from error
        if not isinstance(built.model, nn.Module):
            source.refuse(request, "dtype", why="an exported program keeps the dtypes it was exported with")
            source.refuse(request, "lora", why="an exported program has no layers to adapt")
            source.refuse(request, "quantize", why="an exported program has no layers to quantize")
            return built
        for name in set_mode(built.model, request.train):
            source.note(f"had its mode set without {name}.train, which does not look like torch's mode switch")
        if request.dtype:
            source.cast(built.model, getattr(torch, request.dtype))
        quantize(source, built, request, is_run=self.run_bytes is not None)
        if request.lora:  # after the cast, since peft keeps adapters in float32
            add_adapters(source, built.model, request)
        return built

    def _allocated(self, built: Built) -> Built:
        """A model that has its weights already may still lack the room to run."""
        if self.run_bytes:
            self._make_room(self.run_bytes(built), held=weights.weight_bytes(built.model))
        return built

    def _make_room(self, needed: int, held: int = 0) -> None:
        if needed > (free := memory.free_memory() + held):
            raise AnalysisError(
                f"running {self._source.name} takes {format_bytes(needed)}, but only {format_bytes(int(free))} of "
                "this machine's memory is free; try a smaller input or --dtype, or count it without running it"
            )
        if needed > weights.UNASKED_LIMIT:
            self._source.note(f"is given about {format_bytes(needed)} of real memory")

    def _growing(self) -> None:
        self._source.note(f"is given over {format_bytes(weights.UNASKED_LIMIT)} of real memory")

    def _limit(self, request: Request) -> float:
        free = memory.free_memory()
        return free if request.real_weights or self._loads else min(free, weights.UNASKED_LIMIT)

    def _too_large(self, request: Request) -> str:
        name, limit = self._source.name, self._limit(request)
        size = format_bytes(self._bytes) if self._bytes else f"over {format_bytes(int(limit))}"
        if limit == weights.UNASKED_LIMIT:
            return f"This needs real weights, and those of {name} take {size}; add --real-weights to allocate them"
        return (
            f"the weights of {name} take {size}, but only {format_bytes(int(limit))} of this machine's memory is free"
        )


def values_may_help(error: BaseException) -> bool:
    """Whether a failure without weights is worth another try with them. Kernels fail on meta in many ways."""
    while not isinstance(error, NeedsRealWeights) and error.__cause__ is not None:
        error = error.__cause__
    if isinstance(error, AnalysisError):
        return isinstance(error, NeedsRealWeights)
    if clues.ABOUT_DEVICES.search(str(error)):
        return True
    return isinstance(error, (RuntimeError, AssertionError)) and not clues.ABOUT_SHAPES.search(str(error))
