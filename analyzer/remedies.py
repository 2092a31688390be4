"""The usual ways to make a run fit, each tried for its figure."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from analyzer.batches import batch_of, is_batch_first, with_batch
from analyzer.errors import AnalysisError
from analyzer.graph import Graph, Lifetimes
from analyzer.predict.fusion import compiled_pass
from analyzer.predict.gpu import Gpu
from analyzer.predict.loop import least_memory, peak_and_reserved
from analyzer.predict.optimizers import plain_name
from analyzer.predict.records import GpuMemory, Remedy
from analyzer.predict.traced_pass import TracedPass
from analyzer.predict.training import Training
from analyzer.progress import progress_stage
from analyzer.trace import Job
from analyzer.trace.dispatch.tracer import trace_memory
from analyzer.trace.scopes.blocks import repeated_blocks
from analyzer.trace.tensors import tensors_in, torch_name

_searching = ContextVar("searching", default=False)


@dataclass(eq=False)
class _Change:
    """New values for fields of the Job, which take another pass over the model, and of the Training, which do not."""

    words: str
    job: dict[str, Any]
    training: dict[str, Any]


@contextmanager
def without_remedies() -> Iterator[None]:
    """For a search over sizes or GPUs, which has no use for them."""
    token = _searching.set(True)
    try:
        yield
    finally:
        _searching.reset(token)


def remedies_for(
    job: Job, graph: Graph, gpu: Gpu, training: Training | None, memory: GpuMemory, compiled: bool
) -> tuple[Remedy, ...]:
    """The changes that help by themselves, and if none is enough, several at once. ``memory`` is the run's as it is."""
    if _searching.get():
        return ()
    trials = _Trials(replace(job, detail=compiled), graph, gpu, training)  # only fusing takes the kernels
    of_pass, of_optimizer = list(_changes_to_pass(job, graph, gpu)), list(_changes_to_optimizer(training))
    # Each trial takes time, so those that cannot fit are left out: by what training holds throughout, or by the peak.
    alone = [change for change in of_pass if trials.may_fit([change])]
    for change in of_optimizer:
        saving = least_memory(graph, training) - least_memory(graph, trials.training_with([change]))
        peak_after = 0 if memory.peak_phase == "optimizer" else memory.peak - saving
        if trials.may_fit([change]) and peak_after + gpu.context <= gpu.memory:
            alone.append(change)
    remedies = [remedy for change in alone if (remedy := trials.remedy([change]))]
    of_pass = [change for change in of_pass if change.words not in trials.failed]
    combined = [changes for changes in (of_pass, *([*of_pass, change] for change in of_optimizer)) if changes]
    for changes in combined:
        if any(remedy.fits for remedy in remedies):
            break
        is_new = len(changes) > 1 or changes[0] not in alone
        if is_new and (trials.may_fit(changes) or changes is combined[-1]):  # the last shows how near one can get
            remedies += filter(None, [trials.remedy(changes)])
    return tuple(remedy for remedy in remedies if remedy.fits or remedy.peak < memory.peak)


class _Trials:
    def __init__(self, job: Job, graph: Graph, gpu: Gpu, training: Training | None) -> None:
        self.failed: set[str] = set()  # the changes that the model does not take, as when its loss has a fixed batch
        self._job, self._unchanged, self._gpu, self._training = job, graph, gpu, training
        self._passes: dict[tuple[str, ...], TracedPass | None] = {(): TracedPass(graph.lifetimes, gpu, job.backward)}

    def training_with(self, changes: list[_Change]) -> Training | None:
        fields = {name: value for change in changes for name, value in change.training.items()}
        return self._training and replace(self._training, **fields)

    def may_fit(self, changes: list[_Change]) -> bool:
        least = least_memory(self._unchanged, self.training_with(changes))
        narrows = any("half_dtype" in change.job for change in changes)
        return least // (2 if narrows else 1) + self._gpu.context <= self._gpu.memory

    def remedy(self, changes: list[_Change]) -> Remedy | None:
        if (traced := self._pass([change for change in changes if change.job])) is None:
            return None
        try:
            peak, reserved = peak_and_reserved(traced, self._gpu, self.training_with(changes))
        except AnalysisError:  # this optimizer does not take these parameters
            return None
        words = " + ".join(change.words for change in changes)
        return Remedy(words, peak, reserved, reserved <= self._gpu.memory)

    def _pass(self, changes: list[_Change]) -> TracedPass | None:
        key = tuple(change.words for change in changes)
        if key not in self._passes:
            fields = {name: value for change in changes for name, value in change.job.items()}
            try:
                with progress_stage("trying remedies"):
                    lifetimes = trace_memory(replace(self._job, **fields)).lifetimes
            except AnalysisError:
                lifetimes = Lifetimes()
            is_on_gpu = lifetimes.device == "cuda"
            if is_on_gpu and self._job.detail:
                lifetimes = compiled_pass(lifetimes)
            self._passes[key] = TracedPass(lifetimes, self._gpu, self._job.backward) if is_on_gpu else None
            if self._passes[key] is None and len(key) == 1:
                self.failed.update(key)
        return self._passes[key]


def _changes_to_pass(job: Job, graph: Graph, gpu: Gpu) -> Iterator[_Change]:
    if not isinstance(job.model, nn.Module) or isinstance(job.model, torch.fx.GraphModule):
        return
    is_checkpointed = job.checkpointed or any(node.phase == "recompute" for node in graph.nodes)
    if job.backward and not is_checkpointed and (blocks := repeated_blocks(job.tree)):
        yield _Change("activation checkpointing", {"checkpointed": blocks}, {})
    if (batch := batch_of(job).samples or 1) > 1 and is_batch_first(job, graph.nodes):
        args, kwargs = with_batch(job, 1)
        # The shape is shown, since the first dimension is not the batch in every model.
        shape = "x".join(map(str, next(x.shape for x in tensors_in((args, kwargs)) if x.dim() > 1)))
        words = f"micro-batches of 1 ({shape})" if job.backward else f"batch of 1 ({shape})"
        yield _Change(words, {"args": args, "kwargs": kwargs}, {"accumulate": batch})
    half = torch.bfloat16 if gpu.capability >= (8, 0) else torch.float16
    weights = [parameter.spec for module in graph.modules for parameter in module.parameters]
    if 2 * sum(spec.nbytes for spec in weights if spec.dtype == "float32") > sum(spec.nbytes for spec in weights):
        if job.backward and not graph.lifetimes.autocast and not _is_weight_bound(graph):
            yield _Change(f"{torch_name(half)} autocast", {"autocast": half}, {})
        else:
            yield _Change(f"{torch_name(half)} weights", {"half_dtype": half}, {})


def _is_weight_bound(graph: Graph) -> bool:
    """Autocast shrinks only the activations, and adds a copy of the weights."""
    return sum(graph.lifetimes.saved.values()) < 2 * graph.lifetimes.params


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
