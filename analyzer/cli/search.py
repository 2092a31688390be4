"""The estimate on each GPU that is asked for, at the given batch or, for ``--batch max``, the largest that fits."""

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
from analyzer.estimator import largest_batch, without_remedies
from analyzer.predict.gpu import Gpu
from analyzer.render.units import format_bytes


class Found(NamedTuple):
    estimate: Estimate
    heading: str  # names the model and its input
    largest_batch: int | None = None  # where it was searched for; 0 if none fits
    finding: str = ""  # the same as a sentence


class Runner:
    """One MODEL in one loop, for any GPU. The model is loaded once, unless its code asks which GPU there is."""

    def __init__(self, name: str, request: Request, loop: Loop, *, searches: bool) -> None:
        self._name, self._request, self._loop, self._searches = name, request, loop, searches
        self._loader: Loader | None = None
        self._refusal: AnalysisError | None = None  # why it cannot be loaded for any GPU

    def on(self, gpu: Gpu, *, remedies: bool = True) -> Found:
        request, loop = replace(self._request, gpu=gpu), self._loop._replace(gpu=gpu)
        loader = self._loaded(request)
        with contextlib.nullcontext() if remedies else without_remedies():
            if self._searches:
                return _at_largest_batch(loader, request, loop)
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


def _at_largest_batch(loader: Loader, request: Request, loop: Loop) -> Found:
    """If none fits, the smallest's estimate."""
    fitting: dict[int, tuple[Estimate, str]] = {}
    misses: list[int] = []  # a batch norm may refuse a batch of 1, so the smallest may be 2

    def run(batch: int) -> Estimate:
        best = max(fitting, default=0)
        try:
            if best:
                _check_room(fitting[best][0], batch / best)
            estimate, heading = loader.estimate(replace(request, batch=batch), loop)
        except AnalysisError as error:
            if not best:
                raise
            raise AnalysisError(f"a batch of {best:,} fits, but one of {batch:,} cannot be tried: {error}") from error
        if estimate.fits:
            fitting[batch] = estimate, heading
        else:
            misses.append(batch)
        return estimate

    if batch := largest_batch(run):
        estimate, heading = fitting[batch]
        found = f"The largest batch that is predicted to fit is {batch}."
    else:
        estimate, heading = loader.estimate(replace(request, batch=min(misses)), loop)
        found = f"No batch is predicted to fit; this is batch {min(misses)}."
    return Found(estimate, heading, batch, found)


def _check_room(known: Estimate, growth: float) -> None:
    """A model that needs values is run on this machine, which may have far less memory than the GPU."""
    sizes = known.report.memory
    needed = int((sizes.peak - sizes.params) * growth)
    if depends_on_data(known.report) and needed > memory.free_memory():
        raise AnalysisError(f"the model has to run for real, and this machine has not the {format_bytes(needed)} free")
