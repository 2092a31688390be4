"""A whole graph from one pass, or for a training step from more.

With autograd on, the dispatcher shows only the pieces of operators. So the forward counts come from a pass without it,
and a second pass gives the other phases and the memory. Counts are the same on every device, so where CUDA's kernels
in that pass differ from the CPU's, the other phases come from a third, which has the CPU's.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from dataclasses import replace

import torch

from analyzer.graph import Call, Graph, Node
from analyzer.notes import Note, NoteKind
from analyzer.trace.devices.assumed import AssumedGpu
from analyzer.trace.devices.cuda_attention import HEAD_ALIGNMENT
from analyzer.trace.dispatch.one_pass import run_pass
from analyzer.trace.job import Job
from analyzer.trace.outcomes import Settings
from analyzer.trace.pretence.autocast_blocks import dropped_autocast
from analyzer.trace.retry import run_until_whole
from analyzer.trace.standins.shape_rules import ATTENTION
from handles import TensorSpec
from handles.loss import early_gradients

_FLASH = ("aten::_scaled_dot_product_flash_attention", "aten::_scaled_dot_product_flash_attention_backward")
_CHUNKED_LOSS = "torch_nn::_linear_cross_entropy_batch_chunked"


def trace_dispatch(job: Job) -> Graph:
    job, settings = _first_settings(job)
    graph = _run(job, settings, backward=False)
    if job.backward:
        device, step = settings.device, _run(job, settings, backward=True)
        if settings.device != device:  # only the training pass asked for CUDA
            graph = _run(job, settings, backward=False)
        counted = (
            _run(job, replace(settings, fuses=False, notes=[]), backward=True)
            if step.lifetimes.differs_from_cpu
            else step
        )
        _add_backward(graph, counted)
        if counted is not step:
            take_lifetimes(graph, step)
        graph.notes += step.notes
        graph.rank = graph.rank or step.rank
    found, graph.notes = graph.notes, []
    for note in (*settings.notes, *found):
        graph.add_note(note)
    return graph


def trace_memory(job: Job) -> Graph:
    """The one pass that gives the memory, for a variant of a job that was traced whole. Only its totals are right."""
    job, settings = _first_settings(job)
    return _run(job, replace(settings, totals_only=True), backward=job.backward)


def trace_lifetimes(job: Job) -> Graph:
    """That same pass, with each operator's call. Its ``lifetimes`` are those of a whole graph, and its counts not."""
    job, settings = _first_settings(job)
    graph = _run(job, settings, backward=job.backward)
    lifetimes = graph.lifetimes
    if repeats := lifetimes.repeats:
        lifetimes.nodes = [Node(node.op, repeats.get(node.call, node.call), *node[2:]) for node in lifetimes.nodes]
    for note in settings.notes:
        graph.add_note(note)
    return graph


def _first_settings(job: Job) -> tuple[Job, Settings]:
    """A caller that asks for CUDA's autocast gets CUDA, and the job has that autocast if torch turned it off."""
    settings = Settings(device=job.device, gpu=job.gpu or AssumedGpu())
    is_dropped = job.autocast is None and dropped_autocast()
    if is_dropped is None:
        settings.notes.append(Note(NoteKind.DROPPED_AUTOCAST))
    elif is_dropped and job.device == "cpu":
        settings.notes.append(Note(NoteKind.OTHER_DEVICES_AUTOCAST, detail="CUDA"))
    elif is_dropped:
        settings.device, job = "cuda", copy.copy(job)
        job.autocast = torch.get_autocast_dtype("cuda")
        settings.notes.append(Note(NoteKind.RESTORED_AUTOCAST))
    return job, settings


def _run(job: Job, settings: Settings, *, backward: bool) -> Graph:
    return run_until_whole(lambda now: run_pass(job, now, backward=backward), settings)


def _add_backward(graph: Graph, step: Graph) -> None:
    forward_calls = len(graph.calls)
    take_lifetimes(graph, step)
    graph.formulas.update(step.formulas)
    widths = {node.call: node.op.args["query"].shape[-1] for node in graph.nodes if node.op.name == ATTENTION}
    for node in graph.lifetimes.nodes:
        if node.phase != "forward":
            graph.nodes.append(_unpadded(node, widths.get(node.call, 0)) if node.op.name in _FLASH else node)
        elif node.op.name == _CHUNKED_LOSS:  # it makes its gradients in the forward pass
            graph.nodes.append(Node(node.op, node.call, "backward"))
            graph.formulas[node.op] = early_gradients
    if len(graph.calls) > forward_calls:
        graph.notes.append(Note(NoteKind.ONLY_WITH_GRADIENTS, graph.calls[forward_calls].module))


def _unpadded(node: Node, width: int) -> Node:
    """In a real run on a GPU, flash attention pads the heads before autograd sees them. They were ``width`` wide."""
    operands = {name: node.op.args[name] for name in ("query", "key", "value")}
    if not 0 < operands["query"].shape[-1] - width < HEAD_ALIGNMENT:
        return node
    narrowed = {name: TensorSpec((*spec.shape[:-1], width), spec.dtype) for name, spec in operands.items()}
    return node._replace(op=replace(node.op, args={**node.op.args, **narrowed}))


def take_lifetimes(graph: Graph, other: Graph) -> None:
    """Give ``graph`` the memory of another run of the same model. A module's calls are matched in their order."""
    own_calls: dict[int, list[int]] = defaultdict(list)
    for call, (module, _) in enumerate(graph.calls):
        own_calls[module].append(call)
    matched: list[int] = []
    for call, (module, _) in enumerate(other.calls):
        if call in other.lifetimes.repeats:
            matched.append(matched[other.lifetimes.repeats[call]])
            continue
        candidates = own_calls[module]
        if not candidates:
            candidates.append(len(graph.calls))
            graph.calls.append(Call(module, 0))
        matched.append(candidates.pop(0) if len(candidates) > 1 else candidates[0])
    graph.lifetimes = other.lifetimes
    graph.lifetimes.nodes = [Node(node.op, matched[node.call], *node[2:]) for node in other.lifetimes.nodes]
