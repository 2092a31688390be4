"""The storages of one traced pass, divided among the stages of a pipeline. Without one, there is a single stage."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from analyzer.graph import Lifetimes
from analyzer.predict.ranks.memory.pieces import Piece, Request, Turn, undone
from analyzer.predict.ranks.replica import Replica
from analyzer.predict.traced_pass import START, Place, TracedPass, calls_cublas, thread_of

_NO_UNIT = -1
_BACKWARD = ("backward", "recompute")


class Stretch:
    """The requests while the pass stays in one unit. Each new gradient is taken, and freed when it is stored."""

    def __init__(self, unit: int, backward: bool, in_loss: bool = False, requests: list[Request] | None = None) -> None:
        self.unit, self.backward = unit, backward
        self.in_loss = in_loss  # of a loss that is worked out after the model has returned
        self.requests = requests or []

    @cached_property
    def keeping(self) -> Piece:
        """The gradients stay, as in the first micro-batch."""
        return Piece(request for request in self.requests if request.nbytes > 0 or request.holder != "gradients")

    @cached_property
    def adding(self) -> Piece:
        """Each gradient is added to the one that is there."""
        if all(request.holder != "gradients" for request in self.requests):
            return self.keeping
        return Piece(r._replace(holder="temporaries") if r.holder == "gradients" else r for r in self.requests)

    def with_only(self, requests: list[Request]) -> Stretch:
        return Stretch(self.unit, self.backward, self.in_loss, requests)


class Stage(NamedTuple):
    units: range
    blocks: int  # how many of those are blocks
    forward: list[Stretch]
    backward: list[Stretch]
    weights: list[int]  # their places in ``Lifetimes.weights``. One that is tied is in each stage that uses it
    gradients: dict[Hashable, Request]  # those that the backward pass leaves, by storage
    resident: list[Request]  # all that is there before the loop, but for the weights


class DividedPass:
    """A storage belongs to the unit that makes it. A stage that reads one of another stage's receives a copy."""

    def __init__(self, replica: Replica, traced: TracedPass, is_training: bool) -> None:
        self.replica, self.lifetimes = replica, traced.lifetimes
        self._traced, self._is_training = traced, is_training
        self._stretches: list[Stretch] = []
        self._taken: dict[Hashable, Request] = {}
        self._owners: dict[Hashable, tuple[int, int]] = {}  # the first and last unit; they differ for a tied gradient
        self._divide()
        # For each stretch, the requests on storages that are not its unit's alone.
        shared = {name for names in self._reads.values() for name in names}
        self._shared = [
            [r for r in stretch.requests if r.name in shared or self._owners[r.name] != (stretch.unit, stretch.unit)]
            for stretch in self._stretches
        ]
        self._stages: dict[int, dict[int, Stage]] = {}

    @cached_property
    def units_of_weights(self) -> list[set[int]]:
        unit_of_module = self.replica.unit_of_module
        return [{unit_of_module[module] for module in weight.modules} or {0} for weight in self.lifetimes.weights]

    @cached_property
    def blocks_of_weights(self) -> list[int]:
        """The unit of the block that each weight is in. It is 0 if anything outside that block holds the weight."""
        units, blocks = {module: unit for unit, module in enumerate(self.replica.called_blocks, 1)}, list[int]()
        for index, module in enumerate(self.replica.graph.modules):
            blocks.append(units.get(index, blocks[module.parent] if module.parent >= 0 else 0))
        holders = ({blocks[module] for module in weight.modules} for weight in self.lifetimes.weights)
        return [found.pop() if len(found) == 1 else 0 for found in holders]

    @cached_property
    def calls_of_blocks(self) -> dict[int, int]:
        """A call of each block, by its unit."""
        calls = {module: index for index, (module, _) in enumerate(self.replica.graph.calls)}
        return {unit: calls[module] for unit, module in enumerate(self.replica.called_blocks, 1)}

    def maker_of(self, storage: Hashable) -> int:
        return self._owners[storage][0]

    def gradient_of(self, weight: int) -> int | None:
        """The storage of its gradient, if it is trained."""
        place = self.lifetimes.weights[weight].gradient
        return None if place is None else self.lifetimes.stored[place].storage

    def stages(self, count: int) -> dict[int, Stage]:
        """By number. One that is just like an earlier stage is left out, since it has fewer micro-batches in flight."""
        if count not in self._stages:
            unlike: dict[Hashable, tuple[int, Stage]] = {}
            for number, stage in enumerate(map(self._stage, self.replica.stages(count))):
                unlike.setdefault(self._sizes_of(stage), (number, stage))
            self._stages[count] = dict(unlike.values())
        return self._stages[count]

    def with_workspaces(self, turns: Iterable[Turn]) -> Iterator[Turn]:
        """A thread takes its workspace in its first product. It stays for good, and pins the segment that it is in."""
        waiting, nodes, makers = set(self._traced.products), self.lifetimes.nodes, self._made_by
        for piece, scope in turns:
            requests = piece.requests
            for position, (name, nbytes, _, place) in enumerate(requests) if waiting else ():
                is_new = nbytes > 0 and name in makers and (thread := thread_of(place[1])) in waiting
                if is_new and calls_cublas(nodes[makers[name]]):
                    waiting.remove(thread)
                    after = position + 1 + len(requests) - len(piece.requests)
                    workspace = Request(thread, self._traced.workspace, "workspace", place)
                    requests = [*requests[:after], workspace, *requests[after:]]
            yield piece if requests is piece.requests else Piece(requests), scope

    @cached_property
    def _made_by(self) -> dict[Hashable, int]:
        return {storage: node for nbytes, storage, node in self.lifetimes.events if nbytes > 0 and node >= 0}

    def _sizes_of(self, stage: Stage) -> Hashable:
        weights = (self.lifetimes.weights[index] for index in stage.weights)
        return (
            tuple((weight.spec, weight.nbytes, weight.gradient is None) for weight in weights),
            tuple((stretch.keeping.net, stretch.keeping.rise) for stretch in (*stage.forward, *stage.backward)),
            sum(request.nbytes for request in stage.resident),
        )

    def _divide(self) -> None:
        lifetimes, traced, unit_of_node = self.lifetimes, self._traced, self.replica.unit_of_node
        nodes, stretches, alive = lifetimes.nodes, self._stretches, dict[Hashable, Request]()
        loss = _external_loss(lifetimes) if self._is_training and not self.replica.compiled else range(0)
        backward_from = max((at + 1 for at, node in enumerate(nodes) if node.phase not in _BACKWARD), default=0)
        stored_at: dict[int, list[int]] = defaultdict(list)
        for storage, position in traced.gradients.items():
            stored_at[position].append(storage)
        grown = _readers_of_grown(lifetimes, unit_of_node) if self.replica.graph.generation else {}
        stretches.append(current := Stretch(0, backward=False))
        for position, (nbytes, storage, node) in enumerate(lifetimes.events):
            if position in stored_at:
                current.requests += [alive.pop(name).undone() for name in stored_at[position] if name in alive]
            if nbytes > 0:
                place = START
                if node >= 0:
                    place, backward = nodes[node][1:3], current.backward or node >= backward_from
                    where = grown.get(storage, unit_of_node[node]), backward, position in loss
                    if where != (current.unit, current.backward, current.in_loss):
                        stretches.append(current := Stretch(*where))
                request = self._taken[storage] = Request(storage, nbytes, self._holder(storage, place), place)
                self._owners[storage] = current.unit, current.unit
                current.requests.append(request)
                if storage in traced.kept:  # it takes the place of the last pass's, which is resident
                    current.requests.append(request.undone())
                else:
                    alive[storage] = request
            elif storage in alive:
                current.requests.append(alive.pop(storage).undone())
            elif storage in traced.replaced:
                self._taken[storage] = Request(storage, -nbytes, "inputs")
                self._owners[storage] = current.unit, current.unit
                current.requests.append(self._taken[storage].undone())
        stretches.append(Stretch(_NO_UNIT, self._is_training, requests=undone(alive.values())))
        for weight, units in enumerate(self.units_of_weights):
            if len(units) > 1 and (tied := self.gradient_of(weight)) in self._owners:
                self._owners[tied] = min(units), max(units)

    def _holder(self, storage: int, place: Place) -> str:
        if storage in self._traced.gradients:
            return "gradients"
        return "temporaries" if place[1] == "backward" else "activations"

    @cached_property
    def _reads(self) -> dict[tuple[int, bool], dict[Hashable, None]]:
        """By unit, and whether in the backward pass: the storages of other units that it reads."""
        weights = zip(self.lifetimes.weights, self.units_of_weights)
        # Each stage keeps its own part of a tied weight's gradient.
        tied = {weight.spec.numel for weight, units in weights if len(units) > 1}
        reads: dict[tuple[int, bool], dict[Hashable, None]] = defaultdict(dict)
        for node, unit in zip(self.lifetimes.nodes, self.replica.unit_of_node):
            for kernel in node.kernels:
                for spec, _, _, _, storage in kernel.inputs:
                    if storage >= 0 and storage in self._owners and self._owners[storage][0] != unit:
                        holder = self._taken[storage].holder
                        if holder == "activations" or (holder == "temporaries" and spec.numel not in tied):
                            reads[unit, node.phase in _BACKWARD][storage] = None
        return reads

    def _stage(self, units: range) -> Stage:
        def owns(name: Hashable) -> bool:
            first, last = self._owners[name]
            return first in units and last in units

        inputs = [self._taken[name] for name in self._traced.replaced if name in self._taken and owns(name)]
        sent = {name for (unit, _), names in self._reads.items() if unit not in units for name in names}
        read = {name for (unit, _), names in self._reads.items() if unit in units for name in names}

        def holds(name: Hashable) -> bool:
            """In inference, a copy that the stage receives lasts as long as the original."""
            return owns(name) or (not self._is_training and name in read)

        stretches, held_back = [Stretch(_NO_UNIT, False, requests=inputs)], list[Request]()
        for stretch, shared in zip(self._stretches, self._shared):
            is_own, own = stretch.unit in units, [request for request in shared if holds(request.name)]
            # A stage holds its outputs until its backward pass is over.
            ends = (request for request in own if request.nbytes < 0 and request.holder == "activations")
            late = [request for request in ends if self._is_training and (request.name in sent or not is_own)]
            held_back += late
            if is_own and len(own) == len(shared) and not late:
                stretches.append(stretch)
            elif is_own:
                stretches.append(stretch.with_only([r for r in stretch.requests if holds(r.name) and r not in late]))
            elif left := [request for request in own if request not in late]:
                stretches.append(Stretch(stretches[-1].unit, stretch.backward, stretches[-1].in_loss, left))
        stretches.append(Stretch(_NO_UNIT, self._is_training, requests=held_back))
        if self._is_training and len(units) < self.replica.units:
            stretches = self._with_received(stretches, units)
        kept = [self._taken[name]._replace(name=("kept", name)) for name in self._traced.kept if owns(name)]
        blocks = len(range(max(units.start, 1), min(units.stop, self.replica.units - 1)))
        return Stage(
            units,
            blocks,
            forward=[stretch for stretch in stretches if not stretch.backward],
            backward=[stretch for stretch in stretches if stretch.backward],
            weights=[index for index, holders in enumerate(self.units_of_weights) if not holders.isdisjoint(units)],
            gradients={name: self._taken[name] for name in self._traced.gradients if owns(name)},
            resident=[*self._resident(blocks), *kept],
        )

    def _with_received(self, stretches: list[Stretch], units: range) -> list[Stretch]:
        """In training, a copy lasts until the backward pass is over."""
        result: list[Stretch] = []
        received: dict[Hashable, Request] = {}
        for stretch in stretches:
            reads = self._reads.get((stretch.unit, stretch.backward), ())
            if new := [name for name in reads if self._owners[name][0] not in units and name not in received]:
                received |= {name: self._taken[name]._replace(name=("received", name)) for name in new}
                result.append(stretch.with_only([received[name] for name in new]))
            result.append(stretch)
        result.append(Stretch(_NO_UNIT, backward=True, requests=undone(received.values())))
        return result

    def _resident(self, own_blocks: int) -> list[Request]:
        """Buffers and inputs have no module. A size that there is one of for each block is taken to be the blocks'."""
        replaced = {name for name, _ in self._traced.replaced.values()}
        alike: dict[tuple[str, int], list[Hashable]] = defaultdict(list)
        for index, (holder, nbytes) in enumerate(self.lifetimes.resident):
            if holder != "parameters" and ("resident", index) not in replaced:
                alike[holder, nbytes].append(("resident", index))
        blocks = self.replica.units - 2
        requests = []
        for (holder, nbytes), names in alike.items():
            each, rest = divmod(len(names), blocks) if blocks else (0, len(names))
            requests += [Request(name, nbytes, holder) for name in names[: each * own_blocks + rest]]
        return requests


def _readers_of_grown(lifetimes: Lifetimes, unit_of_node: list[int]) -> dict[int, int]:
    """Where steps of decoding are left out, no kernel makes the grown cache. Each entry is its first reader's."""
    made, readers = set[int](), dict[int, int]()
    for node, unit in zip(lifetimes.nodes, unit_of_node):
        for kernel in node.kernels:
            for place in kernel.inputs:
                if place.storage not in made:
                    readers.setdefault(place.storage, unit)
            made.update(place.storage for place in kernel.outputs)
    return readers


def _external_loss(lifetimes: Lifetimes) -> range:
    """The positions of the events from the model's return until the backward pass is in one of its modules."""
    returned, nodes = set(lifetimes.returned), lifetimes.nodes
    made = [
        (position, event) for position, event in enumerate(lifetimes.events) if event.nbytes > 0 and event.node >= 0
    ]
    start = max((position + 1 for position, event in made if event.storage in returned), default=len(lifetimes.events))
    after = [(position, nodes[event.node]) for position, event in made if position >= start]
    if not after or after[0][1].phase != "forward":
        return range(0)
    return range(start, next((at for at, node in after if node.phase != "forward" and node.call), start))
