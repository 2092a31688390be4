"""The GPU's memory over a loop of inference or training, from the storages of one traced pass.

The loop moves the weights, buffers and inputs to the GPU, and runs two steps. The first makes the optimizer's state and
the workspaces; the second is like every later one.

    for _ in range(accumulate):                      # for inference, a step is model(*inputs)
        loss_of(model(*inputs)).backward()
    optimizer.step()
    optimizer.zero_grad()
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from analyzer.analysis.memory import timeline_of
from analyzer.errors import AnalysisError
from analyzer.graph import Graph, Lifetimes
from analyzer.predict.allocator import Allocator
from analyzer.predict.gpu import Gpu
from analyzer.predict.optimizers import master_copies, plain_name, state_bytes, step_of
from analyzer.predict.records import HOLDERS, GpuMemory
from analyzer.predict.traced_pass import MAIN_THREAD, START, Place, Script, TracedPass
from analyzer.predict.training import Training

# Later micro-batches have the second's peak and reuse its blocks. Those past the third are not replayed.
_MICRO_BATCHES_REPLAYED = 3
IN_OPTIMIZER: Place = (0, "optimizer")


def loop_memory(graph: Graph, gpu: Gpu, training: Training | None, context: int | None = None) -> GpuMemory:
    """``graph`` is one pass as on CUDA, with its backward if there is ``training``.

    The peak and the timeline are those of the second step. The run fits if ``reserved`` is at most ``gpu.memory``.
    ``context`` is what lies outside torch's allocator, where that is more than ``gpu.context``.
    """
    context = context or gpu.context
    loop = _Loop(TracedPass(with_stages(graph), gpu, training is not None), gpu.memory - context, training)
    reserved = loop.allocator.most_reserved + context
    history = History(loop.changes, loop.holders, loop.places, loop.settled)
    return memory_from(graph, history, reserved, context, _optimizer_bytes(graph.lifetimes, training))


class History(NamedTuple):
    """For each request of a loop: the change in allocated bytes, its holder, and the place where a block is taken."""

    changes: list[int]
    holders: list[str]
    places: list[Place | None]
    settled: int  # the requests before the second step


def memory_from(graph: Graph, history: History, reserved: int, context: int, optimizer: int) -> GpuMemory:
    lifetimes, (changes, holders, places, settled) = graph.lifetimes, history
    levels = list(accumulate(changes))
    rises = [(level, *place) for level, place in zip(levels[settled:], places[settled:]) if place]
    timeline = timeline_of(graph, [(sum(changes[:settled]), *START), *rises])
    peak = max(timeline, key=lambda moment: moment.bytes)
    until_peak = levels.index(peak.bytes, max(settled - 1, 0)) + 1 if peak.bytes else 0
    return GpuMemory(
        params=lifetimes.params,
        buffers=lifetimes.buffers,
        inputs=lifetimes.inputs,
        outputs=lifetimes.outputs,
        saved=sum(lifetimes.saved.values()),
        gradients=lifetimes.gradients,
        optimizer=optimizer,
        peak=peak.bytes,
        peak_module=graph.modules[peak.module].name,
        device="cuda",
        timeline=timeline,
        cache=lifetimes.cache,
        cache_overlap=lifetimes.cache_overlap,
        reserved=reserved,
        context=context,
        peak_phase=peak.phase,
        at_peak=_by_holder(zip(holders, changes[:until_peak])),
    )


def with_stages(graph: Graph) -> Lifetimes:
    """Its lifetimes, with prefill and decoding as the phases of a generation."""
    if graph.generation is None:
        return graph.lifetimes
    nodes = graph.lifetimes.nodes
    staged = [node._replace(phase=span.stage or node.phase) for span in graph.spans for node in nodes[span.nodes]]
    return replace(graph.lifetimes, nodes=staged)


def peak_and_reserved(
    traced: TracedPass, gpu: Gpu, training: Training | None, context: int | None = None
) -> tuple[int, int]:
    """Those two figures of ``loop_memory`` alone. Loops that differ only in their ``training`` can share a pass."""
    context = context or gpu.context
    loop = _Loop(traced, gpu.memory - context, training)
    levels = list(accumulate(loop.changes, initial=0))
    return max(levels[loop.settled :]), loop.allocator.most_reserved + context


def least_memory(graph: Graph, training: Training | None) -> int:
    """What the loop needs however small its batch is: weights, buffers, gradients and the optimizer's state."""
    lifetimes = graph.lifetimes
    gradients = lifetimes.gradients if training else 0
    return lifetimes.params + lifetimes.buffers + gradients + _optimizer_bytes(lifetimes, training)


def check_loop(lifetimes: Lifetimes, training: Training | None) -> None:
    lacks_storages = lifetimes.params + lifetimes.buffers + lifetimes.inputs and not lifetimes.resident
    if lacks_storages or len(lifetimes.stored) != len(lifetimes.trained):
        raise AnalysisError("the GPU's memory can only be told from a graph that was traced as on CUDA")
    is_sparse = any(gradient.spec.stored is not None for gradient in lifetimes.stored)
    if is_sparse and training and training.optimizer and plain_name(training.optimizer) not in ("sgd", "sgd-momentum"):
        raise AnalysisError(
            f"{training.optimizer} cannot take a sparse gradient, such as that of an embedding with sparse=True; "
            "choose 'sgd', or make the gradient dense"
        )


def _optimizer_bytes(lifetimes: Lifetimes, training: Training | None) -> int:
    if training is None or training.optimizer is None:
        return 0
    return state_bytes(training.optimizer, lifetimes.trained, master_weights=training.master_weights)


def _by_holder(changes: Iterable[tuple[str, int]]) -> tuple[tuple[str, int], ...]:
    held = dict.fromkeys(HOLDERS, 0)
    for holder, change in changes:
        held[holder] += change
    return tuple(sorted((item for item in held.items() if item[1]), key=lambda item: -item[1]))


class _Loop:
    """Two steps on an allocator. For each request it lists the change in allocated bytes, the holder and the place."""

    def __init__(self, traced: TracedPass, capacity: int, training: Training | None) -> None:
        lifetimes = traced.lifetimes
        check_loop(lifetimes, training)
        self.allocator = Allocator(capacity)
        self.changes: list[int] = []
        self.holders: list[str] = []
        self.places: list[Place | None] = []
        self._pass, self._training = traced, training
        script = Script()
        for index, (holder, nbytes) in enumerate(lifetimes.resident):
            script.take(("resident", index), nbytes, holder)
        if training and training.master_weights:
            for index, master in master_copies(lifetimes.trained).items():
                script.take(("master", index), master.nbytes, "optimizer state")
        self._run(script)
        self._step(first=True)
        self.settled = len(self.changes)  # the requests before the second step
        self._step(first=False)

    def _step(self, *, first: bool) -> None:
        self._run(self._pass.first if first else self._pass.later)
        for _ in range(1, min(self._training.accumulate, _MICRO_BATCHES_REPLAYED) if self._training else 1):
            segments = self.allocator.segments_taken
            self._run(self._pass.accumulating)
            if self.allocator.segments_taken == segments:  # the allocator is as it was, so the next would be the same
                break
        self._run(self._update(first))

    def _update(self, first: bool) -> Script:
        """``optimizer.step()`` and ``zero_grad()``."""
        script, training, stored = Script(), self._training, self._pass.lifetimes.stored
        users = Counter(storage for _, storage, _ in stored if storage in self._pass.gradients)
        if training and training.optimizer:
            trained = self._pass.lifetimes.trained
            step = step_of(training.optimizer, trained, first=first, master_weights=training.master_weights)
            needs_workspace = first and MAIN_THREAD not in self._pass.products
            for position, (tensor, nbytes, holder) in enumerate(step.changes):
                if needs_workspace and position == step.first_product:
                    script.take(MAIN_THREAD, self._pass.workspace, "workspace", IN_OPTIMIZER)
                if nbytes > 0:
                    script.take(("step", first, tensor), nbytes, holder, IN_OPTIMIZER)
                elif nbytes < 0 and tensor >= len(trained):
                    script.free(("step", first, tensor), holder)
                elif nbytes < 0 and (storage := stored[tensor].storage) in users:
                    users[storage] -= 1
                    if not users[storage]:
                        script.free(storage, holder)
        for storage in +users:
            script.free(storage, "gradients")
        return script

    def _run(self, script: Script) -> None:
        self.changes += self.allocator.run(script.requests)
        self.holders += script.holders
        self.places += script.places
