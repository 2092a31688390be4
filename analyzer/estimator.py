"""``estimate``: a model, its inputs and a GPU to an Estimate."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from analyzer.api import report_of, split_handles
from analyzer.batches import batch_of
from analyzer.caveats import notes_on_loop, notes_on_time, why_unlike_measured
from analyzer.errors import AnalysisError
from analyzer.estimates import Estimate, as_gpu
from analyzer.graph import Graph
from analyzer.notes import NoteKind
from analyzer.predict.fusion import compiled_pass
from analyzer.predict.gpu import Gpu
from analyzer.predict.loop import loop_memory
from analyzer.predict.loop_time import loop_time
from analyzer.predict.optimizers import plain_name
from analyzer.predict.speed.chip import has_rates
from analyzer.predict.training import Training
from analyzer.remedies import remedies_for
from analyzer.trace import AssumedGpu, Job, as_arguments, guarded_interrupts, no_collection, trace
from analyzer.trace.scopes.blocks import chosen_blocks, repeated_blocks
from analyzer.trace.torch_internals.clues import BATCH_OF_ONE
from analyzer.trace.torch_internals.objects import is_compiled
from handles import Cost, Op
from handles.registry import Handle, as_cost

LARGEST_BATCH = 2**24
_GROWTH = 8  # of the batch, while nothing better is known
_AUTOCAST_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
}
_searching = ContextVar("searching", default=False)


def estimate(
    model: Any,
    inputs: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    gpu: Gpu | str | os.PathLike[str],
    autocast: torch.dtype | str | None = None,
    compiled: bool = False,
    training: Training | None = None,
    method: str | None = None,
    handles: Mapping[Any, Handle] | None = None,
) -> Estimate:
    """Predict whether a loop of inference or training fits on a GPU, and its time. It takes no GPU, and no weights.

    >>> import torch
    >>> layer = torch.nn.Linear(65536, 65536, device="meta")
    >>> x = torch.empty(8, 65536, device="meta")
    >>> estimate(layer, x, gpu="rtx4090").fits, estimate(layer, x, gpu="rtx4090", training=Training("adamw")).fits
    (True, False)

    Args:
        model, inputs, kwargs, method, handles: as for ``analyze``. In training, the inputs are one micro-batch.
        gpu: the name of a built-in GPU, the path of a GPU's file, or a ``Gpu``.
        autocast: ``torch.bfloat16`` or ``torch.float16``, to run the forward pass and the loss under autocast.
        compiled: as under ``torch.compile``, whose fused kernels change both the time and the memory. A model that
            is compiled already gets this by itself.
        training: the training loop. Without it, the loop is inference under ``torch.no_grad()``.
    """
    gpu = as_gpu(gpu)
    if training is not None and not isinstance(training, Training):
        raise AnalysisError(f'training= takes a Training, such as Training("adamw"), or None; got {training!r}')
    if not isinstance(compiled, bool):
        raise AnalysisError(f"compiled= must be True or False, not {compiled!r}; it is torch.compile's default mode")
    job = job_for(model, inputs, kwargs, gpu=gpu, autocast=autocast, training=training, method=method, handles=handles)
    compiled = compiled or (method is None and isinstance(model, nn.Module) and is_compiled(model))
    if training is not None:
        kinds = dict.fromkeys(type(job.tree.objects[index]).__name__ for index in job.checkpointed)
        training = replace(training, loss=None, checkpoint=tuple(kinds))  # plain data
    with guarded_interrupts(), no_collection:
        graph = trace(job)
        if graph.lifetimes.device != "cuda":
            raise AnalysisError(
                f"the model cannot be traced as on CUDA without a GPU, since it has to run for real. {_cause(graph)} "
                "Leave that part out of the model or its loss, or estimate with the model on a GPU"
            )
        report = report_of(graph, job.handles, plain_name(training.optimizer) if training else None)
        if compiled:
            graph = replace(graph, lifetimes=compiled_pass(graph.lifetimes))
        memory = loop_memory(graph, gpu, training)
        notes, time = list(notes_on_loop(job, graph, gpu, training, compiled)), None
        if has_rates(gpu):
            cost_of, batch = partial(_cost_of, job, graph), batch_of(job, graph.nodes)
            time = loop_time(graph, report, gpu, training, compiled=compiled, batch=batch, cost_of=cost_of)
            notes += notes_on_time(job, graph, time, cost_of)
            time = replace(time, extrapolated=(*time.extrapolated, *why_unlike_measured(job, graph, notes)))
        needs_remedies = memory.reserved > gpu.memory and not _searching.get()
        remedies = remedies_for(job, graph, gpu, training, memory, compiled) if needs_remedies else ()
    return Estimate(
        report=report,
        gpu=gpu,
        memory=memory,
        time=time,
        training=training,
        autocast=graph.lifetimes.autocast,
        compiled=compiled,
        remedies=remedies,
        notes=(*report.notes, *(note.text(graph.modules[note.module].place) for note in notes)),
    )


def _cost_of(job: Job, graph: Graph, op: Op) -> Cost | None:
    return as_cost(graph.formulas[op](op)) if op in graph.formulas else job.handles.cost(op)


def job_for(
    model: Any,
    inputs: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    gpu: Gpu,
    autocast: torch.dtype | str | None = None,
    training: Training | None = None,
    method: str | None = None,
    handles: Mapping[Any, Handle] | None = None,
) -> Job:
    """What ``estimate`` traces: one micro-batch as on this GPU, with its kernels."""
    handle_set, module_handles = split_handles(handles)
    job = Job(model, *as_arguments(inputs, kwargs), handle_set, method, module_handles, detail=True)
    job.device, job.gpu, job.autocast = "cuda", AssumedGpu.of(gpu), _autocast_dtype(autocast)
    if training is not None:
        job.backward, job.loss, job.checkpointed = True, training.loss, _checkpointed(job, training)
    return job


def largest_batch(run: Callable[[int], Estimate]) -> int:
    """The largest batch that fits, or 0. ``run(batch)`` gives the estimate for a batch.

    >>> import torch
    >>> layer = torch.nn.Linear(4096, 4096, device="meta")
    >>> batch = largest_batch(lambda n: estimate(layer, torch.empty(n, 4096, 4096, device="meta"), gpu="t4"))
    >>> 100 < batch < 15 * 2**30 / (2 * 4 * 4096**2)
    True

    The batch that it gives fits, and the next one does not.
    """
    with without_remedies():
        return _search(run)


@contextmanager
def without_remedies() -> Iterator[None]:
    """For a search over batches or GPUs, which has no use for them."""
    token = _searching.set(True)
    try:
        yield
    finally:
        _searching.reset(token)


def _search(run: Callable[[int], Estimate]) -> int:
    """Memory is nearly a straight line in the batch, so a line through two estimates says where to look next."""
    fits, misses = 0, None  # the largest batch known to fit, and the smallest known not to
    tried: list[tuple[int, int]] = []  # (batch, bytes to spare)
    batch = 1
    while True:
        try:
            found = run(batch)
        except AnalysisError as error:
            if batch > 1 or not BATCH_OF_ONE.search(str(error)):  # a batch norm cannot train on one sample
                raise
            fits, batch = 1, 2
            continue
        if not isinstance(found, Estimate):
            raise AnalysisError(f"run(batch) must return an Estimate, but it returned a {type(found).__name__}")
        if not found.fits and not tried:
            return 0
        fits, misses = (batch, misses) if found.fits else (fits, batch)
        if misses == fits + 1:
            return fits
        if fits >= LARGEST_BATCH:
            raise AnalysisError(f"a batch of {fits:,} still fits; does run(batch) make its inputs for that batch?")
        tried.append((batch, found.gpu.memory - found.gpu.context - found.memory.peak))
        batch = _next_batch(tried, fits, misses)


def _next_batch(tried: list[tuple[int, int]], fits: int, misses: int | None) -> int:
    if misses is not None:
        # The first miss is usually just too large, by the allocator's cache. So look a little below it, and then halve.
        is_first_miss = all(batch <= fits for batch, _ in tried[:-1])
        return max((fits + misses) // 2, misses * 7 // 8 if is_first_miss else 0)
    (earlier, room_then), (last, room) = tried[0], tried[-1]
    if room >= room_then:  # there is no line yet
        return min(_GROWTH * fits, LARGEST_BATCH)
    full_at = last + room * (last - earlier) // (room_then - room)  # where the allocated bytes would fill the GPU
    return min(max(full_at, fits + 1), _GROWTH**2 * fits, LARGEST_BATCH)


def _cause(graph: Graph) -> str:
    kinds = (NoteKind.RAN_FOR_REAL, NoteKind.DEPENDS_ON_DATA)
    causes = (note for note in graph.notes if note.kind in kinds)
    return " ".join(f"The cause is in {graph.modules[note.module].place}: {note.detail}." for note in causes)


def _autocast_dtype(given: torch.dtype | str | None) -> torch.dtype | None:
    dtype = _AUTOCAST_DTYPES.get(str(given).strip().lower().removeprefix("torch."))
    if dtype is None and given is not None:
        raise AnalysisError(f"autocast= takes torch.bfloat16, torch.float16 or None, not {given!r}")
    return dtype


def _checkpointed(job: Job, training: Training) -> list[int]:
    if not training.checkpoint:
        return []
    if not isinstance(job.model, nn.Module) or isinstance(job.model, torch.fx.GraphModule):
        raise AnalysisError("a graph has no modules to checkpoint; pass the model that it was made from")
    if isinstance(training.checkpoint, tuple):
        return chosen_blocks(job.tree, training.checkpoint)
    if blocks := repeated_blocks(job.tree):
        return blocks
    raise AnalysisError("the model has no repeated blocks to checkpoint; name the modules, or their classes")
