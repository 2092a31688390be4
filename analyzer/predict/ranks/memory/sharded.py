"""A rank under FSDP2: ``fully_shard`` on each repeated block, and then on the root.

A group's weights are gathered into one buffer, and copied out of it into a storage each. The forward pass frees that
buffer only when the next group's is copied out. The backward pass frees it at once, and starts on the next group's. A
group's gradients are copied into one buffer to be reduced, which is freed just before the next group's is taken.

Under torch's schedules for a pipeline, a backward pass leaves the weights gathered and the gradients whole. Those are
reduced after the last micro-batch.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from analyzer.graph import Weight
from analyzer.predict.parallel import Parallel
from analyzer.predict.ranks.memory.pieces import COMMUNICATION, GATHERED, Piece, Request, Turn, undone
from analyzer.predict.ranks.memory.replicated import optimizer_step, tied_gradients, without_state
from analyzer.predict.ranks.memory.stages import DividedPass, Stage
from analyzer.predict.traced_pass import Place
from analyzer.predict.training import Training
from handles import TensorSpec

_ROOT = 0  # a block's group has the number of its unit
_GATHERING, _REDUCING = "all-gather", "reduce-scatter"  # FSDP's streams
_FLOAT32 = 4


class _Shard(NamedTuple):
    """One rank's part of a weight. Its rows are padded, so that all ranks have as many."""

    weight: int
    spec: TensorSpec  # as it is kept and updated
    nbytes: int  # as it is kept
    sent: int  # bytes, as it is gathered
    reduced: int  # bytes, as its gradient is reduced; 0 if it has none


def _shard_of(index: int, weight: Weight, ranks: int, *, is_narrowed: bool, masters: bool, mixed: bool) -> _Shard:
    rows, *row = weight.spec.shape or (1,)
    spec = TensorSpec((-(-rows // ranks), *row), weight.spec.dtype)
    if weight.nbytes < weight.spec.nbytes:  # quantized, and gathered as it is stored
        nbytes = -(-weight.nbytes // ranks)
        return _Shard(index, spec, nbytes, nbytes, 0 if weight.gradient is None else spec.nbytes)
    is_trained, wide = weight.gradient is not None, max(spec.nbytes, spec.numel * _FLOAT32)
    is_wider = wide > spec.nbytes and (is_narrowed or (masters and is_trained))
    kept = TensorSpec(spec.shape, "float32") if is_wider else spec
    return _Shard(index, kept, kept.nbytes, spec.nbytes, (wide if mixed else spec.nbytes) if is_trained else 0)


class _Group:
    """The pieces for the weights that are gathered together. ``gradients`` are those that the pass leaves for them."""

    def __init__(self, unit: int, call: int, shards: list[_Shard], gradients: list[Request], ranks: int) -> None:
        self._unit, self._call, self.shards, self.gradients, self._ranks = unit, call, shards, gradients, ranks
        self._buffer = Request(("all-gather", unit), sum(shard.sent for shard in shards) * ranks, COMMUNICATION)
        self._whole = [Request(("whole", shard.weight), shard.sent * ranks, GATHERED) for shard in shards]
        self._reduced = sum(shard.reduced for shard in shards)
        self._input = Request(("reduce-scatter", unit), self._reduced * ranks, COMMUNICATION, (call, "backward"))
        kept = sum(shard.nbytes for shard in shards if shard.reduced)
        self.sharded_gradient = Request(("sharded gradient", unit), kept, "gradients", (call, "backward"))
        self.gather = {phase: self._gather((call, phase)) for phase in ("forward", "backward")}
        self.drop_buffer, self.reshard = Piece([self._buffer.undone()]), Piece(undone(self._whole))
        self.take_input, self.drop_input = Piece([self._input]), Piece([self._input.undone()])
        self.drop_gradients = Piece(undone(gradients))

    def _gather(self, place: Place) -> tuple[Piece, Piece]:
        """Into the buffer, by way of a cast of the shards, and out of it."""
        narrowed = sum(shard.sent for shard in self.shards if shard.sent != shard.nbytes)
        cast = Request("cast", narrowed, COMMUNICATION, place)
        into = Piece([cast, self._buffer._replace(place=place), cast.undone()], _GATHERING)
        return into, Piece(Request(name, nbytes, holder, place) for name, nbytes, holder, _ in self._whole)

    def reduce(self, accumulates: bool) -> Piece:
        """The result is cast to the dtype of the shards, and becomes their gradient or is added to it."""
        kept = self.sharded_gradient
        result = kept._replace(name="result", holder=COMMUNICATION) if accumulates else kept
        wide = result._replace(name="wide result", nbytes=self._reduced * (self._reduced != kept.nbytes))
        return Piece([wide, result, wide.undone(), *([result.undone()] if accumulates else [])], _REDUCING)

    @cached_property
    def widened(self) -> list[Request]:
        """The whole gradients in the dtype of the reduction."""
        place = self._call, "backward"
        return [Request(("wide", s.weight), s.reduced * self._ranks, "gradients", place) for s in self.shards]


class ShardedRank:
    """It follows which groups are gathered, so its methods are called in the order of the loop."""

    def __init__(self, divided: DividedPass, stage: Stage, training: Training | None, parallel: Parallel) -> None:
        replica, lifetimes, groups = divided.replica, divided.lifetimes, divided.blocks_of_weights
        self._stage, self._training, self._in_pipeline = stage, training, parallel.pipeline > 1
        masters = training is not None and training.master_weights
        mixed = masters or lifetimes.autocast is not None
        shards: dict[int, list[_Shard]] = defaultdict(list, {_ROOT: []})
        for index in stage.weights:
            options = {"is_narrowed": index in replica.narrowed, "masters": masters, "mixed": mixed}
            shards[groups[index]].append(_shard_of(index, lifetimes.weights[index], parallel.data, **options))
        self._tied = tied_gradients(divided, stage)
        gradients, calls = _gradients_by_group(divided, stage), divided.calls_of_blocks
        self._groups = {
            unit: _Group(unit, calls.get(unit, 0), own, gradients[unit], parallel.data) for unit, own in shards.items()
        }
        self._root = self._groups[_ROOT]
        self._shards = [shard for group in self._groups.values() for shard in group.shards]
        self._widens = any(shard.reduced > shard.sent for shard in self._shards)
        self.params = sum(shard.nbytes for shard in self._shards)
        self.gradients = sum(group.sharded_gradient.nbytes for group in self._groups.values())
        self._gathered: set[_Group] = set()
        self._buffered: list[_Group] = []  # those whose all-gather buffer is alive
        self._reducing: list[_Group] = []  # the one whose reduce-scatter buffer is

    def set_up(self) -> Iterator[Turn]:
        shards = [Request(("weight", shard.weight), shard.nbytes, "parameters") for shard in self._shards]
        yield Piece([*shards, *self._stage.resident]), 0

    def forward(self, number: int) -> Iterator[Turn]:
        """The root stays gathered for the backward pass, and in inference for good."""
        yield from self._unshard_forward(self._root)
        adds = self._adds(number)
        for group, stretches in groupby(self._stage.forward, lambda stretch: self._block(stretch.unit)):
            if group:
                yield from self._unshard_forward(group)
            for stretch in stretches:
                if stretch.in_loss:
                    yield from self._drop_buffers()
                yield stretch.adding if adds else stretch.keeping, number
            if group:
                yield from self._reshard(group)
        yield from self._drop_buffers()

    def backward(self, number: int) -> Iterator[Turn]:
        order = [
            *dict.fromkeys(filter(None, (self._block(stretch.unit) for stretch in self._stage.forward))),
            self._root,
        ]
        prefetched = dict(zip(order[1:], order))
        visits = [(group, [*some]) for group, some in groupby(self._stage.backward, lambda s: self._block(s.unit))]
        last_visits = {group: index for index, (group, _) in enumerate(visits)}
        adds, has_begun = self._adds(number), False
        for index, (group, stretches) in enumerate(visits):
            if group:
                if group not in self._gathered:
                    yield from self._start_gathering(group, "backward")
                    yield from ((group.gather["backward"][1], 0), (group.drop_buffer, 0))
                    self._buffered.remove(group)
                    self._gathered.add(group)
                has_begun = True
                yield from self._start_gathering(prefetched.get(group), "backward")
            for stretch in stretches:
                if not has_begun and not stretch.in_loss:
                    has_begun = True
                    yield from self._start_gathering(prefetched.get(self._root), "backward")
                yield stretch.adding if adds else stretch.keeping, number
            if group and last_visits[group] == index:
                yield from self._finish(group, number)
            elif group and not self._in_pipeline:
                yield from self._reshard(group)
        for group in self._groups.values():
            if group not in last_visits:
                yield from self._finish(group, number)
        if not number and not self._widens:
            yield Piece(self._tied.values()), 0
        yield from self._drop_input()
        yield from self._drop_buffers()

    def update(self, first: bool) -> Iterator[Turn]:
        if self._in_pipeline and self._training:
            for group in self._groups.values():
                tied = [self._tied[shard.weight] for shard in group.shards if shard.weight in self._tied]
                whole = group.widened if self._widens else [*group.gradients, *tied]
                yield from self._reduce(group, (Piece(undone(whole)), 0), accumulates=False)
            yield from self._drop_input()
        yield self._update if first else without_state(self._update), 0

    @cached_property
    def _update(self) -> Piece:
        specs = [shard.spec for shard in self._shards if shard.reduced]
        gradients = (group.sharded_gradient for group in self._groups.values())
        return Piece([*optimizer_step(self._training, specs), *undone(gradients)])

    def _block(self, unit: int) -> _Group | None:
        return None if unit == _ROOT else self._groups.get(unit)

    def _adds(self, number: int) -> bool:
        """Whether autograd finds a gradient to add each new one to. Otherwise FSDP has taken that away."""
        return number > 0 and self._in_pipeline and not self._widens

    def _start_gathering(self, group: _Group | None, phase: str) -> Iterator[Turn]:
        if group and group not in self._gathered and group not in self._buffered:
            self._buffered.append(group)
            yield group.gather[phase][0], 0

    def _unshard_forward(self, group: _Group) -> Iterator[Turn]:
        if group not in self._gathered:
            yield from self._start_gathering(group, "forward")
            yield group.gather["forward"][1], 0
            yield from ((earlier.drop_buffer, 0) for earlier in self._buffered if earlier is not group)
            self._buffered = [group]
            self._gathered.add(group)

    def _reshard(self, group: _Group) -> Iterator[Turn]:
        if group in self._gathered:
            self._gathered.remove(group)
            yield group.reshard, 0

    def _finish(self, group: _Group, number: int) -> Iterator[Turn]:
        """After a group's backward pass."""
        if not self._in_pipeline:
            yield from self._reduce(group, (group.drop_gradients, number), accumulates=number > 0)
        elif self._widens:
            if not number:
                yield Piece(group.widened), 0
            yield group.drop_gradients, number

    def _reduce(self, group: _Group, drop_gradients: Turn, *, accumulates: bool) -> Iterator[Turn]:
        yield from self._reshard(group)
        yield from self._drop_input()
        yield from ((group.take_input, 0), drop_gradients, (group.reduce(accumulates), 0))
        self._reducing.append(group)

    def _drop_input(self) -> Iterator[Turn]:
        while self._reducing:
            yield self._reducing.pop().drop_input, 0

    def _drop_buffers(self) -> Iterator[Turn]:
        while self._buffered:
            yield self._buffered.pop().drop_buffer, 0


def _gradients_by_group(divided: DividedPass, stage: Stage) -> dict[int, list[Request]]:
    """A storage goes with its weights' block if the block's backward pass makes it. The root's turn comes last."""
    found: dict[Hashable, set[int]] = defaultdict(set)
    for index in stage.weights:
        found[divided.gradient_of(index)].add(divided.blocks_of_weights[index])
    by_group = defaultdict(list)
    for name, request in stage.gradients.items():
        maker = divided.maker_of(name)
        by_group[maker if found[name] == {maker} else _ROOT].append(request)
    return by_group
