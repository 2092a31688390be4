"""What ``estimate`` and ``plan`` share for many GPUs: the job of one rank, and its trace as a Replica."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch
from torch import nn

from analyzer.batches import batch_of
from analyzer.errors import AnalysisError
from analyzer.graph import Graph
from analyzer.notes import NoteKind
from analyzer.predict.fusion import compiled_pass
from analyzer.predict.gpu import Gpu
from analyzer.predict.parallel import TOO_FEW_FOR_1F1B, Parallel
from analyzer.predict.ranks.memory.worst import COMMUNICATOR_BYTES
from analyzer.predict.ranks.replica import Replica
from analyzer.predict.training import Training
from analyzer.tensor_parallel import notes_on_split, split_across
from analyzer.trace import Job, no_collection
from analyzer.trace.dispatch.tracer import trace_lifetimes
from analyzer.trace.isolation.sharded import is_sharded
from analyzer.trace.scopes.blocks import repeated_blocks
from handles import Cost, Op
from handles.registry import as_cost

NO_BLOCKS = "the model has no repeated blocks (modules of one class that have layers inside)"


def gathers_in_half(job: Job, parallel: Parallel) -> bool:
    """FSDP with autocast is taken to have torch's MixedPrecisionPolicy, under which the model runs on half weights."""
    return parallel.shard == "full" and parallel.data > 1 and job.autocast is not None and bool(_in_float32(job))


def one_rank_of(job: Job, parallel: Parallel) -> AbstractContextManager[Job]:
    """The job of one GPU of a replica, to be traced inside the block."""
    if isinstance(job.model, nn.Module) and is_sharded(job.tree.objects):
        raise AnalysisError("the model is sharded already; estimate it as it is, or pass it from before it was sharded")
    if gathers_in_half(job, parallel):
        job = replace(job, half_dtype=job.autocast)
    return split_across(job, parallel) if parallel.tensor > 1 else nullcontext(job)


def with_communicators(gpu: Gpu, sharers: int, world_size: int) -> Gpu:
    """For a model that is sharded already. NCCL takes memory for the ``sharers`` of a replica, and for the replicas."""
    return replace(gpu, context=gpu.context + ((sharers > 1) + (world_size > sharers)) * COMMUNICATOR_BYTES)


def replica_of(job: Job, graph: Graph, gpu: Gpu, compiled: bool, *, by_block: bool = True) -> Replica:
    """From an eager graph. On many GPUs people compile each block by itself, and leave the ends and the loss eager."""
    blocks = repeated_blocks(job.tree) if isinstance(job.model, nn.Module) else []
    narrowed = _in_float32(job) if job.half_dtype else frozenset()
    replica = Replica(graph, gpu, blocks, compiled, batch_of(job, graph.nodes), partial(cost_of, job, graph), narrowed)
    if not compiled:
        return replica
    if by_block and replica.called_blocks:
        units = [unit if unit < replica.units - 1 else 0 for unit in replica.unit_of_node]
        return replace(replica, graph=replace(graph, lifetimes=compiled_pass(graph.lifetimes, units)))
    return replace(replica, graph=replace(graph, lifetimes=compiled_pass(graph.lifetimes)))


def why_no_pipeline(replica: Replica) -> str | None:
    """A stage runs once for each micro-batch, so the forward pass must never come back to an earlier block."""
    if not replica.called_blocks:
        return NO_BLOCKS
    units = (unit for node, unit in zip(replica.graph.lifetimes.nodes, replica.unit_of_node) if node.phase == "forward")
    blocks = (unit for unit in units if 0 < unit < replica.units - 1)
    if again := next((unit for earlier, unit in pairwise(blocks) if unit < earlier), None):
        return f"{replica.graph.modules[replica.called_blocks[again - 1]].place} runs again after a later block"
    return None


def notes_on_layout(replica: Replica, training: Training | None, parallel: Parallel) -> Iterator[str]:
    if training and training.accumulate < parallel.pipeline:
        yield TOO_FEW_FOR_1F1B
    if parallel.shard == "full" and parallel.data > 1 and not replica.called_blocks:
        yield f"FSDP gathers all the weights at once, since {NO_BLOCKS}."
    if 1 < parallel.tensor < parallel.gpus:
        yield (
            "The rank, the collectives and the comm bytes that are counted are those of one tensor-parallel group. "
            "What replicas and stages exchange is in the predicted time and memory alone."
        )


def _in_float32(job: Job) -> frozenset[int]:
    weights = job.model.parameters() if isinstance(job.model, nn.Module) else ()
    return frozenset(place for place, weight in enumerate(weights) if weight.dtype is torch.float32)


def traced_replica(job: Job, gpu: Gpu, compiled: bool, *, by_block: bool = True) -> tuple[Replica, list[str]]:
    """From the one pass that a plan's figures need, with the notes that a reader of them should have."""
    with no_collection:
        graph = trace_lifetimes(job)
        check_is_on_cuda(graph)
        notes = [*graph.worded_notes(), *notes_on_split(job)]
        if unknown := sorted({op.name for op in {node.op for node in graph.nodes} if cost_of(job, graph, op) is None}):
            notes.append(f"The times are lower bounds, since these operators are unknown: {', '.join(unknown)}.")
        return replica_of(job, graph, gpu, compiled, by_block=by_block), notes


def cost_of(job: Job, graph: Graph, op: Op) -> Cost | None:
    return as_cost(graph.formulas[op](op)) if op in graph.formulas else job.handles.cost(op)


def check_is_on_cuda(graph: Graph) -> None:
    if graph.lifetimes.device != "cuda":
        causes = (note for note in graph.notes if note.kind in (NoteKind.RAN_FOR_REAL, NoteKind.DEPENDS_ON_DATA))
        cause = " ".join(f"The cause is in {graph.modules[note.module].place}: {note.detail}." for note in causes)
        raise AnalysisError(
            f"the model cannot be traced as on CUDA without a GPU, since it has to run for real. {cause} "
            "Leave that part out of the model or its loss, or estimate with the model on a GPU"
        )
