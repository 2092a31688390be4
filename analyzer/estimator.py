"""``estimate``: a model, its inputs and a GPU to an Estimate."""

from __future__ import annotations

import os
from collections.abc import Mapping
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
from analyzer.notes import Note, NoteKind
from analyzer.predict.fusion import compiled_pass
from analyzer.predict.gpu import Gpu
from analyzer.predict.loop import loop_memory
from analyzer.predict.loop_time import loop_time
from analyzer.predict.optimizers import plain_name
from analyzer.predict.speed.chip import has_rates
from analyzer.predict.training import Training
from analyzer.progress import report_progress
from analyzer.remedies import remedies_for
from analyzer.trace import AssumedGpu, Job, as_arguments, guarded_interrupts, no_collection, trace
from analyzer.trace.scopes.blocks import chosen_blocks, repeated_blocks
from analyzer.trace.torch_internals.objects import is_compiled
from handles import Cost, Op
from handles.registry import Handle, as_cost

_AUTOCAST_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
}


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
            is compiled already gets this by itself. ``generate`` is given a static cache, and compiles its decoding.
        training: the training loop. Without it, the loop is inference under ``torch.no_grad()``.
    """
    gpu = as_gpu(gpu)
    if training is not None and not isinstance(training, Training):
        raise AnalysisError(f'training= takes a Training, such as Training("adamw"), or None; got {training!r}')
    if not isinstance(compiled, bool):
        raise AnalysisError(f"compiled= must be True or False, not {compiled!r}; it is torch.compile's default mode")
    job = job_for(model, inputs, kwargs, gpu=gpu, autocast=autocast, training=training, method=method, handles=handles)
    compiled = compiled or (job.method is None and isinstance(job.model, nn.Module) and is_compiled(job.model))
    job.static_cache = compiled  # with which transformers compiles the steps of decoding by itself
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
        report_progress("predicting")
        compiled = compiled and not graph.compiles_decoding  # the whole pass, that is
        if compiled:
            graph = replace(graph, lifetimes=compiled_pass(graph.lifetimes))
        memory = loop_memory(graph, gpu, training)
        notes, time = list(notes_on_loop(job, graph, gpu, training, compiled)), None
        notes += _notes_on_generation(graph, compiled)
        if has_rates(gpu):
            cost_of, batch = partial(_cost_of, job, graph), batch_of(job, graph.nodes)
            time = loop_time(graph, report, gpu, training, compiled=compiled, batch=batch, cost_of=cost_of)
            notes += notes_on_time(job, graph, time, cost_of)
            time = replace(time, extrapolated=(*time.extrapolated, *why_unlike_measured(job, graph, notes)))
        remedies = remedies_for(job, graph, gpu, training, memory, compiled) if memory.reserved > gpu.memory else ()
    return Estimate(
        report=report,
        gpu=gpu,
        memory=memory,
        time=time,
        training=training,
        autocast=graph.lifetimes.autocast,
        compiled=compiled or graph.compiles_decoding,
        remedies=remedies,
        notes=(*report.notes, *(note.text(graph.modules[note.module].place) for note in notes)),
    )


def _notes_on_generation(graph: Graph, is_all_compiled: bool) -> list[Note]:
    kinds = {
        NoteKind.NOT_A_SERVING_ENGINE: graph.generation,
        NoteKind.COMPILED_DECODING: graph.compiles_decoding,
        NoteKind.COMPILED_GENERATION: graph.generation and is_all_compiled,
    }
    return [Note(kind) for kind, holds in kinds.items() if holds]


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
