"""Two steps of each stage's loop, and the allocator of the stage whose peak is highest."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from analyzer.predict.allocator import Allocator
from analyzer.predict.loop import History, check_loop, loop_memory, memory_from, peak_and_reserved, with_stages
from analyzer.predict.parallel import Parallel
from analyzer.predict.ranks.memory.pieces import Turn
from analyzer.predict.ranks.memory.replicated import ReplicatedRank
from analyzer.predict.ranks.memory.sharded import ShardedRank
from analyzer.predict.ranks.memory.stages import DividedPass, Stage
from analyzer.predict.ranks.replica import Replica
from analyzer.predict.records import GpuMemory
from analyzer.predict.traced_pass import TracedPass
from analyzer.predict.training import Training

# What NCCL takes outside torch's allocator for each group that a rank is in. It is an allowance, not a measurement: the
# real figure depends on NCCL's version and on the number of its channels.
COMMUNICATOR_BYTES = 2**29
_TIGHT = 0.85  # a stage whose peak is below this share of the memory is taken to fit, if a higher one does


class _Served(NamedTuple):
    changes: list[int]  # in the allocated bytes, for each request
    settled: int  # the requests before the second step
    peak: int
    reserved: int  # by torch's allocator


@dataclass(frozen=True)
class _Loop:
    """One rank's."""

    number: int  # of its stage
    stage: Stage
    rank: ReplicatedRank | ShardedRank
    first: list[Turn]  # the set-up, and the step that makes the optimizer's state
    second: list[Turn]  # which is like every later one

    @cached_property
    def least_peak(self) -> int:
        """Without the remainders that the allocator leaves on its blocks."""
        level = peak = sum(piece.net for piece, _ in self.first)
        for piece, _ in self.second:
            peak, level = max(peak, level + piece.rise), level + piece.net
        return peak

    def serve(self, capacity: int) -> _Served:
        changes, settled = list[int](), sum(len(piece.requests) for piece, _ in self.first)
        if self.least_peak > capacity:  # no allocator can make it fit, and many plans of a search end here
            for piece, _ in (*self.first, *self.second):
                changes += piece.changes
            return _Served(changes, settled, self.least_peak, self.least_peak)
        allocator = Allocator(capacity)
        for piece, scope in (*self.first, *self.second):
            changes += allocator.run(piece.for_allocator, stream=piece.stream, scope=scope)
        peak = max(accumulate(changes[settled:], initial=sum(changes[:settled])))
        return _Served(changes, settled, peak, allocator.most_reserved)


class RankMemory:
    """``training`` is None if and only if the replica has no backward pass."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        lifetimes = replica.graph.lifetimes
        self._is_training = bool(lifetimes.trained) or any(node.phase != "forward" for node in lifetimes.nodes)
        self._figures: dict[Hashable, tuple[int, int]] = {}

    def of(self, training: Training | None, parallel: Parallel) -> GpuMemory:
        """All its figures are that rank's, and its ``context`` includes NCCL's buffers."""
        graph, context = self._replica.graph, self._context(training, parallel)
        if _is_plain(training, parallel):
            return loop_memory(graph, self._replica.gpu, training, context)
        loop, (changes, settled, _, reserved) = self._worst(training, parallel)
        requests = [request for piece, _ in (*loop.first, *loop.second) for request in piece.requests]
        places = [request.place if request.nbytes > 0 else None for request in requests]
        history = History(changes, [request.holder for request in requests], places, settled)
        state = sum(request.nbytes for request in requests if request.holder == "optimizer state")
        units, saved = self._replica.unit_of_node, graph.lifetimes.saved
        resident = loop.stage.resident
        return replace(
            memory_from(graph, history, reserved + context, context, state),
            params=loop.rank.params,
            buffers=sum(request.nbytes for request in resident if request.holder == "buffers"),
            gradients=loop.rank.gradients,
            saved=sum(nbytes for node, nbytes in saved.items() if units[node] in loop.stage.units),
            **self._cache_of(loop.stage),
        )

    def figures(self, training: Training | None, parallel: Parallel) -> tuple[int, int]:
        """The ``peak`` and ``reserved`` of ``of``."""
        step = training and (
            training.optimizer,
            training.master_weights,
            min(training.accumulate, parallel.pipeline + 2),
        )
        key = step, parallel.data, parallel.shard, parallel.pipeline, parallel.tensor
        if key not in self._figures:
            context = self._context(training, parallel)
            if _is_plain(training, parallel):
                self._figures[key] = peak_and_reserved(self._traced, self._replica.gpu, training, context)
            else:
                served = self._worst(training, parallel)[1]
                self._figures[key] = served.peak, served.reserved + context
        return self._figures[key]

    def worst_stage(self, training: Training | None, parallel: Parallel) -> int:
        """The stage, from 0, whose memory is given."""
        return self._worst(training, parallel)[0].number if parallel.pipeline > 1 else 0

    @cached_property
    def _traced(self) -> TracedPass:
        return TracedPass(with_stages(self._replica.graph), self._replica.gpu, self._is_training)

    @cached_property
    def _divided(self) -> DividedPass:
        return DividedPass(self._replica, self._traced, self._is_training)

    def _context(self, training: Training | None, parallel: Parallel) -> int:
        shares_data = parallel.data > 1 and (training is not None or parallel.shard == "full")
        groups = shares_data + (parallel.tensor > 1) + (parallel.pipeline > 1)
        return self._replica.gpu.context + groups * COMMUNICATOR_BYTES

    def _cache_of(self, stage: Stage) -> dict[str, Any]:
        """Each block is taken to have an equal part."""
        lifetimes, blocks = self._replica.graph.lifetimes, max(self._replica.units - 2, 1)
        own = stage.blocks or blocks
        overlap = tuple(nbytes * own // blocks for nbytes in lifetimes.cache_overlap)
        elsewhere = [whole - part for whole, part in zip(lifetimes.cache_overlap, overlap)]
        return {
            "cache": lifetimes.cache * own // blocks,
            "cache_overlap": overlap,
            "inputs": lifetimes.inputs - elsewhere[1],
            "outputs": lifetimes.outputs - elsewhere[2],
        }

    def _worst(self, training: Training | None, parallel: Parallel) -> tuple[_Loop, _Served]:
        """The stage with the highest peak. If that fits, one that fails for want of a whole block is worse."""
        check_loop(self._replica.graph.lifetimes, training)
        kind = ShardedRank if parallel.shard == "full" and parallel.data > 1 else ReplicatedRank
        loops = []
        for number, stage in self._divided.stages(parallel.pipeline).items():
            rank, depth = kind(self._divided, stage, training, parallel), parallel.pipeline - number
            first = [*rank.set_up(), *self._divided.with_workspaces(_step(rank, training, depth, first=True))]
            loops.append(_Loop(number, stage, rank, first, [*_step(rank, training, depth, first=False)]))
        highest, *others = sorted(loops, key=lambda loop: -loop.least_peak)
        capacity = self._replica.gpu.memory - self._context(training, parallel)
        served = highest.serve(capacity)
        for loop in others if served.reserved <= capacity else ():
            if loop.least_peak > _TIGHT * capacity and (other := loop.serve(capacity)).reserved > capacity:
                return loop, other
        return highest, served


def _is_plain(training: Training | None, parallel: Parallel) -> bool:
    """Whether a rank runs the traced pass as a single GPU would."""
    return parallel.pipeline == 1 and (parallel.data == 1 or (training is None and parallel.shard != "full"))


def _step(rank: ReplicatedRank | ShardedRank, training: Training | None, depth: int, *, first: bool) -> Iterator[Turn]:
    """1F1B, for the stage that is ``depth`` from the end: that many forward passes, then backward and forward in turn.

    One micro-batch more than that has the peak of any number. The first step is only there to leave the optimizer's
    state among the allocator's segments, for which one is enough.
    """
    if training is None:
        yield from rank.forward(0)
        return
    count = 1 if first else min(training.accumulate, depth + 1)
    for number in range(count + depth - 1):
        if number < count:
            yield from rank.forward(number)
        if number >= depth - 1:
            yield from rank.backward(number - depth + 1)
    yield from rank.update(first)
