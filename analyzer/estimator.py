"""``estimate``: a model, its inputs and a GPU to an Estimate."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from analyzer.api import report_of, split_handles
from analyzer.caveats import has_quantized_weights, notes_on_loop, notes_on_time, why_unlike_measured
from analyzer.errors import AnalysisError
from analyzer.estimates import Estimate, as_gpu
from analyzer.graph import Graph
from analyzer.notes import Note, NoteKind
from analyzer.predict.gpu import Gpu
from analyzer.predict.loop import loop_memory
from analyzer.predict.loop_time import loop_time
from analyzer.predict.optimizers import plain_name
from analyzer.predict.parallel import Parallel
from analyzer.predict.ranks.memory import RankMemory
from analyzer.predict.ranks.replica import Replica
from analyzer.predict.ranks.timing import RankTime
from analyzer.predict.records import GpuMemory
from analyzer.predict.speed.chip import has_rates
from analyzer.predict.times import Time
from analyzer.predict.training import Training
from analyzer.progress import report_progress
from analyzer.remedies import remedies_for
from analyzer.report import Report
from analyzer.spreading import (
    check_is_on_cuda,
    notes_on_layout,
    one_rank_of,
    replica_of,
    why_no_pipeline,
    with_communicators,
)
from analyzer.tensor_parallel import notes_on_split
from analyzer.trace import AssumedGpu, Job, as_arguments, guarded_interrupts, no_collection, trace
from analyzer.trace.isolation.sharded import ranks_in_a_replica
from analyzer.trace.scopes.blocks import chosen_blocks, repeated_blocks
from analyzer.trace.torch_internals.objects import is_compiled
from handles.registry import Handle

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
    parallel: Parallel | None = None,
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
        parallel: how the run is spread over many such GPUs. The inputs are then one replica's micro-batch, and the
            memory is the worst rank's.
    """
    gpu = as_gpu(gpu)
    check_choices(training, compiled)
    parallel = _many_gpus(parallel, training)
    job = job_for(model, inputs, kwargs, gpu=gpu, autocast=autocast, training=training, method=method, handles=handles)
    compiled = compiled or (job.method is None and isinstance(job.model, nn.Module) and is_compiled(job.model))
    job.static_cache = compiled  # with which transformers compiles the steps of decoding by itself
    if training is not None:
        kinds = dict.fromkeys(type(job.tree.objects[index]).__name__ for index in job.checkpointed)
        training = replace(training, loss=None, checkpoint=tuple(kinds))  # plain data
    with guarded_interrupts(), no_collection, one_rank_of(job, parallel) if parallel else nullcontext(job) as job:
        graph = trace(job)
        check_is_on_cuda(graph)
        report = report_of(graph, job.handles, plain_name(training.optimizer) if training else None)
        report_progress("predicting")
        compiled = compiled and not graph.compiles_decoding  # the whole pass, that is
        sharers = ranks_in_a_replica(job.tree.objects) if report.world_size > 1 and not parallel else 0
        own_gpu = with_communicators(gpu, sharers, report.world_size) if sharers else gpu
        replica = replica_of(job, graph, own_gpu, compiled, by_block=parallel is not None)
        graph = replica.graph
        memory, time = _on_many(replica, training, parallel) if parallel else _on_one(replica, report, training)
        notes = [*notes_on_loop(job, graph, gpu, training, compiled), *_notes_on_generation(graph, compiled)]
        if sharers:
            time = time and replace(time, gpus=sharers)
            notes.append(Note(NoteKind.ONE_REPLICA, detail=f"{sharers:,} of the {report.world_size:,} GPUs"))
        if time is not None:
            notes += notes_on_time(job, graph, time, replica.cost_of)
            time = replace(time, extrapolated=(*time.extrapolated, *why_unlike_measured(job, graph, notes)))
        quantized = has_quantized_weights(job)
        needs_remedies = memory.reserved > gpu.memory and not parallel
        remedies = remedies_for(job, graph, own_gpu, training, memory, compiled) if needs_remedies else ()
    return Estimate(
        report=report,
        gpu=gpu,
        memory=memory,
        time=time,
        training=training,
        autocast=graph.lifetimes.autocast,
        compiled=compiled or graph.compiles_decoding,
        parallel=parallel and replace(parallel, tensor_plan=None),
        remedies=remedies,
        _quantized=quantized,
        notes=(
            *report.notes,
            *notes_on_split(job),
            *(notes_on_layout(replica, training, parallel) if parallel else ()),
            *(note.text(graph.modules[note.module].place) for note in notes),
        ),
    )


def check_choices(training: Training | None, compiled: bool) -> None:
    if training is not None and not isinstance(training, Training):
        raise AnalysisError(f'training= takes a Training, such as Training("adamw"), or None; got {training!r}')
    if not isinstance(compiled, bool):
        raise AnalysisError(f"compiled= must be True or False, not {compiled!r}; it is torch.compile's default mode")


def _many_gpus(parallel: Parallel | None, training: Training | None) -> Parallel | None:
    """None for one GPU, however that was said."""
    if parallel is not None and not isinstance(parallel, Parallel):
        raise AnalysisError(f"parallel= takes a Parallel, such as Parallel(data=8), or None; got {parallel!r}")
    if parallel is not None and parallel.shard == "optimizer" and not (training and training.optimizer):
        raise AnalysisError('shard="optimizer" divides an optimizer\'s state; train with one, or leave that out')
    return parallel if parallel is not None and parallel.gpus > 1 else None


def _on_one(replica: Replica, report: Report, training: Training | None) -> tuple[GpuMemory, Time | None]:
    graph, gpu = replica.graph, replica.gpu
    settings: dict[str, Any] = {"compiled": replica.compiled, "batch": replica.batch, "cost_of": replica.cost_of}
    memory = loop_memory(graph, gpu, training)
    return memory, loop_time(graph, report, gpu, training, **settings) if has_rates(gpu) else None


def _on_many(replica: Replica, training: Training | None, parallel: Parallel) -> tuple[GpuMemory, Time | None]:
    if replica.graph.generation and (parallel.pipeline > 1 or (parallel.shard and parallel.data > 1)):
        raise AnalysisError("a generation can have tensor parallelism and plain replicas, but no pipeline or sharding")
    if parallel.pipeline > 1 and (reason := why_no_pipeline(replica)):
        raise AnalysisError(f"a pipeline needs repeated blocks that run one after another, but {reason}")
    memory = RankMemory(replica).of(training, parallel)
    if not has_rates(replica.gpu):
        return memory, None
    return memory, replace(RankTime(replica).of(training, parallel), gpus=parallel.gpus)


def _notes_on_generation(graph: Graph, is_all_compiled: bool) -> list[Note]:
    kinds = {
        NoteKind.NOT_A_SERVING_ENGINE: graph.generation,
        NoteKind.COMPILED_DECODING: graph.compiles_decoding,
        NoteKind.COMPILED_GENERATION: graph.generation and is_all_compiled,
    }
    return [Note(kind) for kind, holds in kinds.items() if holds]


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
        job.backward, job.loss, job.checkpointed = True, training.loss, checkpointed(job, training)
    return job


def _autocast_dtype(given: torch.dtype | str | None) -> torch.dtype | None:
    dtype = _AUTOCAST_DTYPES.get(str(given).strip().lower().removeprefix("torch."))
    if dtype is None and given is not None:
        raise AnalysisError(f"autocast= takes torch.bfloat16, torch.float16 or None, not {given!r}")
    return dtype


def checkpointed(job: Job, training: Training) -> list[int]:
    if not training.checkpoint:
        return []
    if not isinstance(job.model, nn.Module) or isinstance(job.model, torch.fx.GraphModule):
        raise AnalysisError("a graph has no modules to checkpoint; pass the model that it was made from")
    if isinstance(training.checkpoint, tuple):
        return chosen_blocks(job.tree, training.checkpoint)
    if blocks := repeated_blocks(job.tree):
        return blocks
    raise AnalysisError("the model has no repeated blocks to checkpoint; name the modules, or their classes")
