"""Tensor parallelism for a model that is not sharded: a weightless copy of it is divided with torch's DTensor.

The other modules here import torch.distributed, which is slow to import and which some builds lack.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from analyzer.errors import AnalysisError
from analyzer.predict.parallel import Parallel
from analyzer.trace import Job, guarded_interrupts
from analyzer.trace.torch_internals.fake_mesh import require_fake_mesh

__all__ = ["notes_on_split", "split_across", "tensor_sizes"]


@contextmanager
def split_across(job: Job, parallel: Parallel) -> Iterator[Job]:
    """The job of the first of ``parallel.tensor`` ranks, which has the largest share. Trace it inside the block.

    Its modules have the numbers that they have in ``job``. It may be traced many times, also with other inputs.
    """
    if parallel.tensor == 1:
        yield job
        return
    require_fake_mesh()
    from analyzer.tensor_parallel.splitting import split

    with guarded_interrupts(), split(job, parallel.tensor_plan, parallel.tensor) as rank_job:
        yield rank_job


def notes_on_split(job: Job) -> tuple[str, ...]:
    """For a job that ``split_across`` gave: what was added to the plan, and what the plan leaves whole."""
    return getattr(job, "notes", ())


def tensor_sizes(job: Job, tensor_plan: Mapping[str, Any] | None, most: int) -> list[int]:
    """The numbers of ranks, up to ``most``, that the model can be divided among. A fault in a given plan is raised."""
    if most == 1 and tensor_plan is None:
        return [1]
    try:
        require_fake_mesh()
        from analyzer.tensor_parallel.plans import plan_for
        from analyzer.tensor_parallel.widths import sizes_that_divide, widths_of

        return sizes_that_divide(widths_of(job.tree, plan_for(job, tensor_plan).entries), most)
    except AnalysisError:
        if tensor_plan is not None:
            raise
        return [1]
