"""A rank that holds the whole of its stage's weights: alone, under DDP, or under ZeRO-1."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property

from analyzer.predict.loop import IN_OPTIMIZER
from analyzer.predict.optimizers import master_copies, step_of
from analyzer.predict.parallel import Parallel
from analyzer.predict.ranks.memory.pieces import COMMUNICATION, Piece, Request, Turn, undone
from analyzer.predict.ranks.memory.stages import DividedPass, Stage
from analyzer.predict.training import Training
from handles import TensorSpec


class ReplicatedRank:
    def __init__(self, divided: DividedPass, stage: Stage, training: Training | None, parallel: Parallel) -> None:
        self._divided, self._stage, self._training, self._parallel = divided, stage, training, parallel
        self._weights = weights = divided.lifetimes.weights
        self._trained = [index for index in stage.weights if weights[index].gradient is not None]
        self._updated = self._trained
        if parallel.shard == "optimizer":
            self._updated = _largest_share({index: weights[index].spec.numel for index in self._trained}, parallel.data)
        self._specs = [weights[index].spec for index in self._updated]
        self._tied = tied_gradients(divided, stage)
        self.params = sum(weights[index].nbytes for index in stage.weights)
        self.gradients = sum(request.nbytes for request in (*stage.gradients.values(), *self._tied.values()))

    def set_up(self) -> Iterator[Turn]:
        weights = self._weights
        requests = [Request(("weight", index), weights[index].nbytes, "parameters") for index in self._stage.weights]
        requests += self._stage.resident
        if self._parallel.data > 1:
            # DDP starts with one bucket for each dtype, and later cuts its memory into smaller ones.
            buckets: Counter[str] = Counter()
            for index in self._trained:
                buckets[weights[index].spec.dtype] += weights[index].nbytes
            requests += [Request(("buckets", dtype), nbytes, COMMUNICATION) for dtype, nbytes in buckets.items()]
        if self._training and self._training.master_weights:
            masters = master_copies(self._specs).items()
            requests += [Request(("master", index), spec.nbytes, "optimizer state") for index, spec in masters]
        yield Piece(requests), 0

    def forward(self, number: int) -> list[Turn]:
        return [(stretch.adding if number else stretch.keeping, number) for stretch in self._stage.forward]

    def backward(self, number: int) -> list[Turn]:
        turns = [(stretch.adding if number else stretch.keeping, number) for stretch in self._stage.backward]
        return turns if number else [*turns, (Piece(self._tied.values()), 0)]

    def update(self, first: bool) -> Iterator[Turn]:
        yield self._update if first else without_state(self._update), 0

    @cached_property
    def _update(self) -> Piece:
        """The first ``optimizer.step()`` and ``zero_grad()``."""
        held: dict[Hashable, Request] = {**self._stage.gradients, **{r.name: r for r in self._tied.values()}}
        names = {i: self._tied[i].name if i in self._tied else self._divided.gradient_of(i) for i in self._trained}
        users = Counter(names.values())  # several gradients can be views of one storage

        def drop_gradient(position: int) -> list[Request]:
            name = names[self._updated[position]]
            users[name] -= 1
            return [] if users[name] else [held.pop(name).undone()]

        masters = self._training is not None and self._training.master_weights
        requests = optimizer_step(self._training, self._specs, drop_gradient if masters else None)
        return Piece([*requests, *undone(held.values())])


def tied_gradients(divided: DividedPass, stage: Stage) -> dict[int, Request]:
    """By weight, the gradients that the traced pass completes in another stage. This stage keeps its own part."""
    return {
        index: Request(("gradient", index), divided.lifetimes.weights[index].nbytes, "gradients", (0, "backward"))
        for index in stage.weights
        if (storage := divided.gradient_of(index)) is not None and storage not in stage.gradients
    }


def optimizer_step(
    training: Training | None,
    specs: Sequence[TensorSpec],
    drop_gradient: Callable[[int], list[Request]] | None = None,
) -> list[Request]:
    """The first. With ``drop_gradient`` there are master weights, whose gradients replace those of ``specs``."""
    if training is None or training.optimizer is None:
        return []
    requests = []
    step = step_of(training.optimizer, specs, first=True, master_weights=drop_gradient is not None)
    for tensor, nbytes, holder in step.changes:
        if tensor >= len(specs):
            requests.append(Request(("step", tensor), nbytes, holder, IN_OPTIMIZER))
        elif drop_gradient:
            requests += drop_gradient(tensor)
    return requests


def without_state(update: Piece) -> Piece:
    """A later step of the optimizer, which has its state already."""
    return Piece(request for request in update.requests if request.holder != "optimizer state")


def _largest_share(elements: dict[int, int], ranks: int) -> list[int]:
    """ZeroRedundancyOptimizer gives each whole weight, the largest first, to the rank that has the fewest elements."""
    shares: list[tuple[int, int, list[int]]] = [(0, rank, []) for rank in range(min(ranks, len(elements)))]
    for index in sorted(elements, key=lambda index: -elements[index]):
        size, rank, share = shares[0]
        share.append(index)
        heapq.heapreplace(shares, (size + elements[index], rank, share))
    return sorted(max(shares)[2]) if shares else []
