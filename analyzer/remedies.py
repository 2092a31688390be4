"""The usual ways to make a run fit, each tried for its figure."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from analyzer.errors import AnalysisError
from analyzer.graph import Graph
from analyzer.predict.gpu import Gpu
from analyzer.predict.loop import least_memory, loop_memory
from analyzer.predict.optimizers import plain_name
from analyzer.predict.records import Remedy
from analyzer.predict.training import Training
from analyzer.trace import Job, no_collection
from analyzer.trace.dispatch.tracer import trace_memory
from analyzer.trace.scopes.blocks import repeated_blocks
from analyzer.trace.tensors import swap, tensors_in, torch_name


class _Change(NamedTuple):
    """New values for fields of the Job, which take another pass over the model, and of the Training, which do not."""

    words: str
    job: dict[str, Any]
    training: dict[str, Any]


def remedies_for(job: Job, graph: Graph, gpu: Gpu, training: Training | None) -> tuple[Remedy, ...]:
    """Each change by itself, and if none is enough, several at once."""
    trials = _Trials(job, graph, gpu, training)
    of_pass, of_optimizer = list(_changes_to_pass(job, graph, gpu)), list(_changes_to_optimizer(training))
    # A pass takes time, and none can help by itself if what training holds throughout is too much already.
    is_hopeless = training is not None and least_memory(graph, training) + gpu.context > gpu.memory
    singles = [trials.remedy([change]) for change in (*(() if is_hopeless else of_pass), *of_optimizer)]
    remedies = [remedy for remedy in singles if remedy]
    of_pass = [change for change in of_pass if change.words not in trials.failed]
    for changes in (of_pass, *([*of_pass, change] for change in of_optimizer)):
        if len(changes) > 1 and not any(remedy.fits for remedy in remedies):
            remedies += filter(None, [trials.remedy(changes)])
    return tuple(remedies)


class _Trials:
    def __init__(self, job: Job, graph: Graph, gpu: Gpu, training: Training | None) -> None:
        self.failed: set[str] = set()  # the changes that the model does not take, as when its loss has a fixed batch
        self._job, self._gpu, self._training = job, gpu, training
        self._graphs: dict[tuple[str, ...], Graph | None] = {(): graph}

    def remedy(self, changes: list[_Change]) -> Remedy | None:
        graph, training = self._graph([change for change in changes if change.job]), self._training
        if graph is None:
            return None
        for change in changes:
            training = training and replace(training, **change.training)
        try:
            with no_collection:
                memory = loop_memory(graph, self._gpu, training)
        except AnalysisError:  # this optimizer does not take these parameters
            return None
        words = " + ".join(change.words for change in changes)
        return Remedy(words, memory.peak, memory.reserved, memory.reserved <= self._gpu.memory)

    def _graph(self, changes: list[_Change]) -> Graph | None:
        key = tuple(change.words for change in changes)
        if key not in self._graphs:
            fields = {name: value for change in changes for name, value in change.job.items()}
            try:
                graph = trace_memory(replace(self._job, **fields))
            except AnalysisError:
                graph = None
            self._graphs[key] = graph if graph and graph.lifetimes.device == "cuda" else None
            if self._graphs[key] is None and len(key) == 1:
                self.failed.update(key)
        return self._graphs[key]


def _changes_to_pass(job: Job, graph: Graph, gpu: Gpu) -> Iterator[_Change]:
    if not isinstance(job.model, nn.Module) or isinstance(job.model, torch.fx.GraphModule):
        return
    is_checkpointed = job.checkpointed or any(node.phase == "recompute" for node in graph.nodes)
    if job.backward and not is_checkpointed and (blocks := repeated_blocks(job.tree)):
        yield _Change("activation checkpointing", {"checkpointed": blocks}, {})
    if (batch := _batch_of(job)) > 1:
        args, kwargs = swap((job.args, job.kwargs), Tensor, lambda tensor: _first_sample(tensor, batch))
        if job.backward:
            yield _Change("micro-batch of 1, accumulated", {"args": args, "kwargs": kwargs}, {"accumulate": batch})
        else:
            yield _Change("batch of 1", {"args": args, "kwargs": kwargs}, {})
    half = torch.bfloat16 if gpu.capability >= (8, 0) else torch.float16
    weights = [parameter.spec for module in graph.modules for parameter in module.parameters]
    if 2 * sum(spec.nbytes for spec in weights if spec.dtype == "float32") > sum(spec.nbytes for spec in weights):
        if job.backward and not graph.lifetimes.autocast and not _is_weight_bound(graph):
            yield _Change(f"{torch_name(half)} autocast", {"autocast": half}, {})
        else:
            yield _Change(f"{torch_name(half)} weights", {"narrowed": half}, {})


def _is_weight_bound(graph: Graph) -> bool:
    """Autocast shrinks only the activations, and adds a copy of the weights."""
    return sum(graph.lifetimes.saved.values()) < 2 * graph.lifetimes.params


def _batch_of(job: Job) -> int:
    """The first dimension of the first input that has more than one."""
    return next((x.shape[0] for x in tensors_in((job.args, job.kwargs)) if x.dim() > 1 and not x.is_nested), 1)


def _first_sample(tensor: Tensor, batch: int) -> Tensor:
    is_batched = tensor.dim() and tensor.layout is torch.strided and not tensor.is_nested and len(tensor) == batch
    return tensor.detach()[:1].requires_grad_(tensor.requires_grad) if is_batched else tensor


def _changes_to_optimizer(training: Training | None) -> Iterator[_Change]:
    """From the one that changes training least."""
    name = training.optimizer if training else None
    family = plain_name(name)
    if name in ("adam", "adamw"):
        yield _Change("fused optimizer", {}, {"optimizer": f"{family}-fused"})
    if family in ("adam", "adamw") and name != f"{family}-8bit":
        yield _Change("8-bit optimizer", {}, {"optimizer": f"{family}-8bit"})
    if name is not None and name.startswith("adam"):
        yield _Change("Adafactor", {}, {"optimizer": "adafactor"})
