"""What DDP, ZeRO-1 and FSDP add to the time of one stage, which is the whole model where there is no pipeline."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from analyzer.predict.ranks.stretches import Held, Stretch
from analyzer.predict.speed import host, optimizers
from analyzer.predict.speed.demand import Demand, ceil_div
from analyzer.predict.speed.evidence import Factors
from analyzer.predict.speed.exchanges import COMMUNICATION
from analyzer.predict.speed.links import CONTENTION, Group
from analyzer.predict.speed.timeline import Machine
from analyzer.predict.training import Training
from handles import TensorSpec

_FIRST_BUCKET, _BUCKET = 2**20, 25 * 2**20  # DDP's defaults
_ROOT = 0  # FSDP's group of all the weights outside the blocks


class Item(NamedTuple):
    """What some added seconds are shown as."""

    operator: str
    phase: str = COMMUNICATION
    bound: str = "waiting"


_COPIES, _HOOKS = Item("copy", bound="memory"), Item("hooks", bound="host")
_ADDING = Item("add", "backward", "memory")


class Seconds(defaultdict[Item, float]):
    def __init__(self) -> None:
        super().__init__(float)

    def add(self, other: Seconds, times: float = 1) -> None:
        for item, seconds in other.items():
            self[item] += times * seconds

    def total(self) -> float:
        return sum(self.values())


class Added(NamedTuple):
    """Over a whole step."""

    forward: Seconds
    backward: Seconds
    tail: Seconds  # after the last backward pass


class Sizes(NamedTuple):
    """Of some weights together."""

    tensors: int = 0
    nbytes: int = 0
    trained_bytes: int = 0
    gradient_bytes: int = 0
    gradient_elements: int = 0

    @staticmethod
    def of(weights: Sequence[Held]) -> Sizes:
        trained = [(weight.nbytes, weight.gradient) for weight in weights if weight.gradient]
        sums = map(sum, zip(*((nbytes, spec.nbytes, spec.numel) for nbytes, spec in trained)))
        return Sizes(len(weights), sum(weight.nbytes for weight in weights), *sums)


class Stage:
    """The weights of some units."""

    def __init__(self, units: range, weights: Sequence[Held], last_unit: int) -> None:
        self.units, self._last_unit = units, last_unit
        self._weights = weights
        self.sizes = Sizes.of(weights)
        self._updates: dict[tuple, Counter[Demand]] = {}

    def group_of(self, unit: int) -> int:
        return _ROOT if unit == self._last_unit else unit

    def _first_unit(self, weight: Held) -> int:
        return next(unit for unit in weight.units if unit in self.units)

    @cached_property
    def groups(self) -> dict[int, Sizes]:
        """What FSDP gathers with one call."""
        members = defaultdict(list)
        for weight in self._weights:
            members[self.group_of(self._first_unit(weight))].append(weight)
        return {group: Sizes.of(weights) for group, weights in members.items()}

    @cached_property
    def buckets(self) -> dict[int, list[tuple[float, int]]]:
        """DDP's, by the unit whose backward pass fills them: the share of that pass by then, and their bytes."""
        gradients = defaultdict(list)
        for weight in reversed(self._weights):
            if weight.gradient:
                gradients[self._first_unit(weight)].append(weight.gradient.nbytes)
        buckets: dict[int, list[tuple[float, int]]] = defaultdict(list)
        filled, limit = 0, _FIRST_BUCKET
        for unit in sorted(gradients, reverse=True):
            ready, whole = 0, sum(gradients[unit])
            for nbytes in gradients[unit]:
                ready, filled = ready + nbytes, filled + nbytes
                if filled >= limit:
                    buckets[unit].append((ready / whole, filled))
                    filled, limit = 0, _BUCKET
        if filled:
            buckets[min(gradients)].append((1.0, filled))
        return dict(buckets)

    @cached_property
    def tied_bytes(self) -> int:
        """Of the gradients that another stage has a part of."""
        shared = (weight for weight in self._weights if any(unit not in self.units for unit in weight.units))
        return sum(weight.gradient.nbytes for weight in shared if weight.gradient)

    def update(self, optimizer: str, master_weights: bool, shards: int, is_fsdp: bool) -> Counter[Demand]:
        """The kernels of the optimizer's step. FSDP keeps only float32 shards, and so has no master weights to cast."""
        if (key := (optimizer, master_weights, shards, is_fsdp)) not in self._updates:
            kinds = [(weight.gradient, weight.is_narrowed) for weight in self._weights if weight.gradient]
            parts = {}
            for spec, is_narrowed in set(kinds):
                is_widened = is_narrowed or (is_fsdp and master_weights and spec.nbytes < 4 * spec.numel)
                part = TensorSpec((ceil_div(spec.numel, shards),), spec.dtype)
                parts[spec, is_narrowed] = replace(part, dtype="float32") if is_widened else part
            specs = [parts[kind] for kind in kinds]
            self._updates[key] = Counter(optimizers.step(optimizer, specs, master_weights=master_weights))
        return self._updates[key]


class _Streams:
    """The GPU's stream of kernels and NCCL's beside it, through one pass."""

    def __init__(self, replicas: Replicas) -> None:
        self.now = self._link_free = 0.0
        self._replicas, self._added, self._started = replicas, Seconds(), Seconds()

    def start(self, kind: str, nbytes: int, at: float | None = None) -> float:
        """Gives the time at which the collective is done."""
        seconds = self._replicas.exchanging(kind, nbytes)
        self._started[Item(kind)] += seconds
        self._link_free = max(self._link_free, self.now if at is None else at) + seconds
        return self._link_free

    def wait(self, kind: str, until: float) -> None:
        if until > self.now:
            self._added[Item(kind)] += until - self.now
            self.now = until

    def stream_through(self, nbytes: float, item: Item = _COPIES, launches: int = 1) -> None:
        seconds = self._replicas.streaming(nbytes, launches)
        self._added[item] += seconds
        self.now += seconds

    def added(self) -> Seconds:
        """With what the hidden part of each collective took from the kernels beside it."""
        for item, seconds in self._started.items():
            self._added[item] += CONTENTION * max(0.0, seconds - self._added[item])
        return self._added


@dataclass
class Replicas:
    """The GPUs that have the same stage."""

    machine: Machine
    group: Group
    shard: str | None
    in_pipeline: bool
    autocasts: bool
    factors: Factors

    def __post_init__(self) -> None:
        self._exchanges: dict[tuple[str, int], float] = {}
        self._is_fsdp = self.shard == "full" and self.group.size > 1
        self._launch = self.machine.launch * self.factors.host

    def exchanging(self, kind: str, nbytes: int) -> float:
        if (seconds := self._exchanges.get((kind, nbytes))) is None:
            seconds = self._exchanges[kind, nbytes] = self.machine.links.seconds(kind, nbytes, self.group)
        return self.factors.links * seconds

    def streaming(self, nbytes: float, launches: int = 1) -> float:
        """For kernels that only read and write that much."""
        demand = Demand("element-wise", nbytes, launches=launches)
        return self.factors.gpu * sum(self.machine.busy((demand,))) if nbytes else 0.0

    def to_inference(self, stage: Stage, stretches: Sequence[Stretch]) -> Seconds:
        return self._sharded(stage, stretches) if self._is_fsdp else Seconds()

    def to_training(self, stage: Stage, stretches: Sequence[Stretch], training: Training) -> Added:
        added, count = Added(Seconds(), Seconds(), Seconds()), training.accumulate
        forward, backward = ([x for x in stretches if x.is_backward == side] for side in (False, True))
        if self._is_fsdp and not self.in_pipeline:
            added.forward.add(self._sharded(stage, forward), count)
            added.backward.add(self._sharded(stage, backward, reduces=training), count)
            shard_bytes = self._reduced_bytes(stage.sizes, training) / self.group.size
            added.backward[_ADDING] += (count - 1) * self.streaming(3 * shard_bytes, stage.sizes.tensors)
        elif self._is_fsdp:
            self._sharded_in_pipeline(stage, forward, backward, training, added)
        else:
            added.backward[_ADDING] += (count - 1) * self.streaming(3 * stage.sizes.gradient_bytes, stage.sizes.tensors)
            if self.group.size > 1:
                added.tail.add(self._bucketed(stage, backward))
        lead = sum(stretch.seconds - stretch.host for stretch in stretches) + added.tail.total()
        self._update(stage, training, max(0.0, lead), added.tail)
        return added

    def _sharded(self, stage: Stage, stretches: Sequence[Stretch], reduces: Training | None = None) -> Seconds:
        """One pass under FSDP. A block's gather starts when the block before it does, and a reduction when it ends.

        The root is gathered at the start of the forward pass, and stays whole until its gradients are reduced.
        """
        streams, groups = _Streams(self), stage.groups
        visits = [groups.get(group) if (group := stage.group_of(x.unit)) != _ROOT else None for x in stretches]
        root, is_backward = groups.get(_ROOT), any(stretch.is_backward for stretch in stretches[:1])
        steps = [(None if is_backward else root, 0.0), *zip(visits, (stretch.seconds for stretch in stretches))]
        gathers = (streams.start("all_gather", sizes.nbytes) for sizes, _ in steps if sizes)
        arrived, reduced = next(gathers, 0.0), 0.0
        for sizes, seconds in steps:
            if sizes:
                streams.wait("all_gather", arrived)
                streams.stream_through(2 * sizes.nbytes)
                arrived = next(gathers, 0.0)
            streams.now += seconds
            if sizes and reduces:
                reduced = self._reduce(streams, sizes, reduces, reduced)
        if root and reduces:
            reduced = self._reduce(streams, root, reduces, reduced)
        streams.wait("reduce_scatter", reduced)
        hooks = sum(host.FSDP_UNIT + host.FSDP_WEIGHT * sizes.tensors for sizes, _ in steps if sizes)
        issuing = self._launch * hooks + sum(stretch.host for stretch in stretches)
        added = streams.added()
        added[_HOOKS] += max(0.0, min(self._launch * hooks, issuing - streams.now))
        return added

    def _reduce(self, streams: _Streams, sizes: Sizes, training: Training, earlier: float) -> float:
        """The gradients are copied into one buffer, once the ``earlier`` reduction has given up its own."""
        if not sizes.gradient_bytes:
            return earlier
        nbytes = self._reduced_bytes(sizes, training)
        streams.wait("reduce_scatter", earlier)
        streams.stream_through(sizes.gradient_bytes + nbytes)
        return streams.start("reduce_scatter", nbytes)

    def _reduced_bytes(self, sizes: Sizes, training: Training) -> int:
        in_float32 = self.autocasts or training.master_weights
        return max(sizes.gradient_bytes, 4 * sizes.gradient_elements * in_float32)

    def _sharded_in_pipeline(
        self, stage: Stage, forward: list[Stretch], backward: list[Stretch], training: Training, added: Added
    ) -> None:
        """Torch's schedule keeps the weights whole after a backward pass, and reduces only after the last one."""
        count, sizes = training.accumulate, stage.sizes
        added.forward.add(self._sharded(stage, forward))
        added.backward.add(self._sharded(stage, backward), count)
        summing = sizes.gradient_bytes + 2 * self._reduced_bytes(sizes, training)
        added.backward[_ADDING] += (count - 1) * self.streaming(summing, sizes.tensors)
        streams, reduced = _Streams(self), 0.0
        for group in stage.groups.values():
            reduced = self._reduce(streams, group, training, reduced)
        streams.wait("reduce_scatter", reduced)
        added.tail.add(streams.added())

    def _bucketed(self, stage: Stage, backward: Sequence[Stretch]) -> Seconds:
        """The last backward pass under DDP. Each gradient is copied into its bucket, and in the end back."""
        streams, buckets, reduced = _Streams(self), dict(stage.buckets), 0.0
        last_visits = {stretch.unit: place for place, stretch in enumerate(backward)}
        for place, (unit, _, seconds, _) in enumerate(backward):
            for share, nbytes in buckets.pop(unit, ()) if last_visits[unit] == place else ():
                reduced = streams.start("all_reduce", nbytes, at=streams.now + share * seconds)
            streams.now += seconds
        for _, nbytes in (bucket for left in buckets.values() for bucket in left):
            reduced = streams.start("all_reduce", nbytes)
        streams.wait("all_reduce", reduced)
        streams.stream_through(4 * stage.sizes.gradient_bytes, launches=2 * stage.sizes.tensors)
        return streams.added()

    def _update(self, stage: Stage, training: Training, lead: float, tail: Seconds) -> None:
        """The optimizer's step, which the host begins ``lead`` seconds before the GPU."""
        if training.optimizer is None:
            return
        shards = self.group.size if self.shard else 1
        busy = issuing = 0.0
        for demand, times in stage.update(training.optimizer, training.master_weights, shards, self._is_fsdp).items():
            busy += times * self.factors.gpu * sum(self.machine.busy((demand,)))
            issuing += times * self._launch * host.issuing([demand])
        tail[Item(training.optimizer, "optimizer", "memory")] += busy
        tail[Item(training.optimizer, "optimizer", "host")] += max(0.0, issuing - lead - busy)
        if self.shard == "optimizer":
            tail[Item("all_gather")] += self.exchanging("all_gather", stage.sizes.trained_bytes)
