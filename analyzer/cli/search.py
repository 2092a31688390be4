"""The estimate on each GPU that is asked for, at the given sizes or, for one that is ``max``, the largest that fits."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import NamedTuple

from analyzer.analysis.counts import depends_on_data
from analyzer.cli.loop import Loop
from analyzer.cli.models import Loader, memory
from analyzer.cli.models.importing import ImportFailed
from analyzer.cli.options import Request
from analyzer.errors import AnalysisError
from analyzer.estimates import Estimate
from analyzer.largest import largest_batch, largest_size
from analyzer.predict.gpu import Gpu
from analyzer.progress import progress_stage
from analyzer.remedies import without_remedies
from analyzer.render.units import format_bytes
from analyzer.render.verdict import advice_on_room, is_close

_SIZE_NAMES = {"batch": "batch", "seq": "text", "generate": "reply", "past": "context"}
_LONGEST, _TOLERANCE = 2**20, 0.01  # for a number of tokens


class Found(NamedTuple):
    estimate: Estimate
    heading: str  # names the model and its input
    largest_batch: int | None = None  # where it was searched for; 0 if none fits
    most_tokens: int | None = None  # likewise
    finding: str = ""  # the same as a sentence


class Runner:
    """One MODEL in one loop, for any GPU. The model is loaded once, unless its code asks which GPU there is."""

    def __init__(self, name: str, request: Request, loop: Loop, *, searches: str | None) -> None:
        """``searches`` is the option whose largest value is wanted."""
        self._name, self._request, self._loop, self._searches = name, request, loop, searches
        self._loader: Loader | None = None
        self._refusal: AnalysisError | None = None  # why it cannot be loaded for any GPU

    def on(self, gpu: Gpu, *, remedies: bool = True) -> Found:
        request, loop = replace(self._request, gpu=gpu), self._loop._replace(gpu=gpu)
        loader = self._loaded(request)
        with contextlib.nullcontext() if remedies else without_remedies():
            if self._searches:
                return _at_largest(self._searches, loader, request, loop)
            return Found(*loader.estimate(request, loop))

    def _loaded(self, request: Request) -> Loader:
        if self._refusal is not None:
            raise self._refusal
        if self._loader is None or self._loader.depends_on_gpu:
            try:
                self._loader = Loader(self._name, request)
            except AnalysisError as error:
                self._refusal = None if isinstance(error, ImportFailed) else error  # a file may insist on some GPU
                raise
        return self._loader


def _at_largest(option: str, loader: Loader, request: Request, loop: Loop) -> Found:
    """If no size fits, the smallest's estimate."""
    fitting: dict[int, tuple[Estimate, str]] = {}
    misses: list[int] = []  # a batch norm may refuse a batch of 1, so the smallest may be 2
    what = _SIZE_NAMES[option]

    def at(size: int) -> tuple[Estimate, str]:
        return loader.estimate(replace(request, **{option: size}), loop)  # type: ignore[arg-type]

    def run(size: int) -> Estimate:
        best = max(fitting, default=0)
        try:
            if best:
                _check_room(fitting[best][0], size / best)
            with progress_stage(f"trying --{option}", size):
                estimate, heading = at(size)
        except AnalysisError as error:
            if not best:
                raise
            raise AnalysisError(f"a {what} of {best:,} fits, but one of {size:,} cannot be tried: {error}") from error
        if estimate.fits:
            fitting[size] = estimate, heading
        else:
            misses.append(size)
        return estimate

    size = largest_batch(run) if option == "batch" else largest_size(run, _LONGEST, _TOLERANCE)
    estimate, heading = fitting[size] if size else at(min(misses))
    finding = _finding(what, size) if size else f"No {what} is predicted to fit; this is {option} {min(misses)}."
    if size and is_close(estimate.memory.reserved, estimate.gpu):
        spare = format_bytes(estimate.gpu.memory - estimate.memory.reserved)
        finding += f" That leaves only {spare} spare. {advice_on_room(estimate)}"
    found = Found(estimate, heading, finding=finding)
    return found._replace(largest_batch=size) if option == "batch" else found._replace(most_tokens=size)


def _finding(what: str, size: int) -> str:
    if what == "batch":
        return f"The largest batch that is predicted to fit is {size}."
    if size == _LONGEST:
        return f"A {what} of {size:,} tokens, the most that are tried, is predicted to fit."
    return f"The longest {what} that is predicted to fit has {size:,} tokens, to within {_TOLERANCE:.0%}."


def _check_room(known: Estimate, growth: float) -> None:
    """A model that needs values is run on this machine, which may have far less memory than the GPU."""
    sizes = known.report.memory
    needed = int((sizes.peak - sizes.params) * growth)
    if depends_on_data(known.report) and needed > memory.free_memory():
        raise AnalysisError(f"the model has to run for real, and this machine has not the {format_bytes(needed)} free")
