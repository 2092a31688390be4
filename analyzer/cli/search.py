"""``--batch max``: the largest batch that is predicted to fit."""

from __future__ import annotations

from dataclasses import replace

from analyzer.analysis.counts import depends_on_data
from analyzer.cli.loop import Loop
from analyzer.cli.models import Loader, memory
from analyzer.cli.options import Request
from analyzer.errors import AnalysisError
from analyzer.estimates import Estimate
from analyzer.estimator import largest_batch
from analyzer.render.units import format_bytes


def at_largest_batch(loader: Loader, request: Request, loop: Loop) -> tuple[Estimate, str]:
    """The estimate at that batch, and what to print above it. If none fits, the smallest's, with its remedies."""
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
    return replace(estimate, notes=(*estimate.notes, found)), f"{heading}\n\n{found}"


def _check_room(known: Estimate, growth: float) -> None:
    """A model that needs values is run on this machine, which may have far less memory than the GPU."""
    sizes = known.report.memory
    needed = int((sizes.peak - sizes.params) * growth)
    if depends_on_data(known.report) and needed > memory.free_memory():
        raise AnalysisError(f"the model has to run for real, and this machine has not the {format_bytes(needed)} free")
